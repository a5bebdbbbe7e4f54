//! Layout: the order that a node's axes have in memory, should it be stored.
//!
//! Convs make and want channels-last values, and their neighbours inherit that. Attention writes
//! its heads in the order that a following transpose asks for. All else is row-major.

use rustc_hash::FxHashMap;

use crate::graph::{AxisList, Dag, NodeId, Op, View};
use crate::tensor::Dim;

pub(super) struct Layouts(FxHashMap<NodeId, AxisList>);

impl Layouts {
    /// Chooses layouts. Those of nodes for which `is_fixed` holds are row-major.
    pub fn choose(dag: &Dag, is_fixed: impl Fn(NodeId) -> bool) -> Self {
        let mut orders = FxHashMap::default();
        let mut channels_last = vec![false; dag.len()];
        for id in dag.ids() {
            let node = &dag[id];
            let inherited = node.operands.iter().any(|operand| channels_last[operand.index()]);
            let feeds_conv = || {
                dag.users(id).any(|user| matches!(dag[user].op, Op::Conv(_)) && dag[user].operands[0] == id)
            };
            channels_last[id.index()] = node.shape.len() > 2
                && match &node.op {
                    Op::Conv(_) => true,
                    Op::View(View::Reshape)
                        if inherited && dag[node.operands[0]].shape[..2] == node.shape[..2] =>
                    {
                        true
                    }
                    Op::View(View::Permute(order)) if inherited && order[1] == 1 => true,
                    Op::View(View::Reshape | View::Permute(_)) => feeds_conv(),
                    Op::View(_) | Op::Map(_) | Op::Concat(_) | Op::Reduce(..) | Op::Gather(_) => {
                        inherited || feeds_conv()
                    }
                    _ => false,
                };
            let order = match (&node.op, &dag.users(id).take(2).collect::<Vec<_>>()[..]) {
                _ if is_fixed(id) => continue,
                _ if channels_last[id.index()] => {
                    [0].into_iter().chain(2..node.shape.len()).chain([1]).collect()
                }
                (Op::Attention(_), &[user]) => match &dag[user].op {
                    Op::View(View::Permute(order)) if order.last() == Some(&(order.len() - 1)) => {
                        order.clone()
                    }
                    _ => continue,
                },
                _ => continue,
            };
            orders.insert(id, order);
        }
        Self(orders)
    }

    /// The elements between neighbours along each axis of a node that has a buffer to itself.
    pub fn strides(&self, dag: &Dag, id: NodeId) -> Vec<Dim> {
        let shape = &dag[id].shape;
        let (mut strides, mut stride) = (vec![Dim::ZERO; shape.len()], Dim::ONE);
        for place in (0..shape.len()).rev() {
            let axis = self.0.get(&id).map_or(place, |order| order[place]);
            strides[axis] = stride;
            stride = stride * shape[axis];
        }
        strides
    }
}
