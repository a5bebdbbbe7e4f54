//! Layout: the order that a node's axes have in memory, should it be stored.
//!
//! Convs make and want channels-last values, and their neighbours inherit that. Attention writes
//! its heads in the order that a following transpose asks for. All else is row-major. A scan's element has no
//! buffer: it is read from its sequence, with the strides that it has there.

use fusegraph_codegen::ir::Role;
use rustc_hash::FxHashMap;

use super::address::{Body, Inside, Position, combine};
use super::outputs::Outputs;
use super::space::{Mapping, Space};
use crate::graph::{AxisList, Dag, NodeId, Op, View};
use crate::tensor::Dim;

/// The most views that one direct read looks through, which keeps the work for many readers linear.
pub(super) const MAX_VIEWS: usize = 64;

pub(super) struct Layouts<'d> {
    dag: &'d Dag,
    /// The axes of each node that is not row-major, outermost first.
    orders: FxHashMap<NodeId, AxisList>,
    /// By `Element` node.
    sequences: FxHashMap<NodeId, Sequence>,
}

/// Where a scan's sequence is within a stored node.
pub(super) struct Sequence {
    pub base: NodeId,
    pub offset: Dim,
    pub strides: Vec<Dim>,
}

/// An operand that is read straight from memory, at an affine address.
#[derive(Clone)]
pub(super) struct Direct {
    /// The node that the operand is a view of, which must be stored.
    pub base: NodeId,
    /// Relative to the offset of the base's region.
    pub address: Position,
}

impl<'d> Layouts<'d> {
    pub fn choose(dag: &'d Dag, outputs: &Outputs) -> Self {
        let mut orders = FxHashMap::default();
        let mut channels_last = vec![false; dag.len()];
        let mut precedes_conv = vec![false; dag.len()];
        for id in dag.ids().rev() {
            precedes_conv[id.index()] =
                dag.users(id).any(|user| precedes_conv[user.index()] || matches!(dag[user].op, Op::Conv(_)));
        }
        // For each node, the latest channels-last value that it is made from.
        let mut images: Vec<Option<NodeId>> = vec![None; dag.len()];
        for id in dag.ids() {
            let node = &dag[id];
            let image = |&operand: &NodeId| {
                if channels_last[operand.index()] { Some(operand) } else { images[operand.index()] }
            };
            images[id.index()] = node.operands.iter().filter_map(image).max();
            let inherited = node.operands.iter().any(|operand| channels_last[operand.index()]);
            let is_image = |id: NodeId| {
                dag.users(id).any(|user| matches!(dag[user].op, Op::Conv(_)) && dag[user].operands[0] == id)
            };
            let feeds_conv = || {
                is_image(id) || dag.users(id).any(|user| dag.widened_from(user).is_some() && is_image(user))
            };
            channels_last[id.index()] = node.shape.len() > 2
                && match &node.op {
                    Op::Conv(_) => true,
                    Op::View(View::Reshape)
                        if inherited && dag[node.operands[0]].shape[..2] == node.shape[..2] =>
                    {
                        true
                    }
                    // A group norm reshapes its image, and then undoes that.
                    Op::View(View::Reshape)
                        if images[id.index()].is_some_and(|image| dag[image].shape == node.shape) =>
                    {
                        true
                    }
                    Op::View(View::Permute(order)) if inherited && order[1] == 1 => true,
                    // Tokens that become an image are so already.
                    Op::View(View::Permute(order))
                        if !inherited && precedes_conv[id.index()] && order[..2] == [0, order.len() - 1] =>
                    {
                        true
                    }
                    Op::View(View::Reshape | View::Permute(_)) => feeds_conv(),
                    // A network's last resize transposes its image while that is small.
                    Op::Gather(_) if !precedes_conv[id.index()] => false,
                    Op::View(_)
                    | Op::Map(_)
                    | Op::Concat(_)
                    | Op::Reduce(..)
                    | Op::ArgReduce { .. }
                    | Op::Gather(_) => inherited || feeds_conv(),
                    _ => false,
                };
            let order = match (&node.op, &dag.users(id).take(2).collect::<Vec<_>>()[..]) {
                _ if outputs.has(id) => continue,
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
        let mut layouts = Self { dag, orders, sequences: FxHashMap::default() };
        for element in dag.ids().filter(|&id| matches!(dag[id].op, Op::Element(_))) {
            layouts.sequences.insert(element, layouts.locate(dag[element].operands[0]));
        }
        layouts
    }

    fn locate(&self, sequence: NodeId) -> Sequence {
        let mut space = Space::default();
        let mapping: Mapping =
            self.dag[sequence].shape.iter().map(|&size| space.add_digits(size, Role::Outer, true)).collect();
        let mut body = Body::new(space, &self.dag.env);
        let at = body.positions(&mapping);
        let Direct { base, address } = self.direct(&mut body, sequence, &at, false);
        let strides = (0..at.len()).map(|axis| address.stride(axis).unwrap_or(Dim::ZERO)).collect();
        Sequence { base, offset: address.offset, strides }
    }

    pub fn sequence(&self, element: NodeId) -> &Sequence {
        &self.sequences[&element]
    }

    pub fn sequence_bases(&self) -> impl Iterator<Item = NodeId> {
        self.sequences.values().map(|sequence| sequence.base)
    }

    /// The affine address of the element `at` of `id`. It looks through as many views as keep the address affine.
    /// For a GEMM, which `widens` its operands itself, it looks through casts that do that too.
    pub fn direct(&self, body: &mut Body<'_>, mut id: NodeId, at: &[Position], widens: bool) -> Direct {
        let (dag, mut at) = (self.dag, at.to_vec());
        let address = |id, at: &[Position]| combine(Dim::ZERO, at.iter().zip(self.strides(id)));
        let mut best = Direct { base: id, address: address(id, &at) };
        for _ in 0..MAX_VIEWS {
            if let Some(narrow) = dag.widened_from(id).filter(|_| widens) {
                id = narrow;
                best = Some(Direct { base: id, address: address(id, &at) })
                    .filter(|it| it.address.values().next().is_none())
                    .unwrap_or(best);
                continue;
            }
            let Op::View(view) = &dag[id].op else { break };
            let operand = dag[id].operands[0];
            let (source, inside) = body.look_through(view, &at, &dag[id].shape, &dag[operand].shape);
            if inside != Inside::Always {
                break;
            }
            (id, at) = (operand, source);
            // Stopping above a reshape or permute costs the same copy as stopping below it, and
            // gives the reader the layout that it asked for.
            let is_rearranged = matches!(view, View::Reshape | View::Permute(_));
            let address = address(id, &at);
            if address.values().next().is_none() && (!is_rearranged || !matches!(dag[id].op, Op::View(_))) {
                best = Direct { base: id, address };
            }
        }
        best
    }

    /// The elements between neighbours along each axis of a stored node.
    pub fn strides(&self, id: NodeId) -> Vec<Dim> {
        if let Some(sequence) = self.sequences.get(&id) {
            return sequence.strides[1..].to_vec();
        }
        let shape = &self.dag[id].shape;
        let (mut strides, mut stride) = (vec![Dim::ZERO; shape.len()], Dim::ONE);
        for place in (0..shape.len()).rev() {
            let axis = self.orders.get(&id).map_or(place, |order| order[place]);
            strides[axis] = stride;
            stride = stride * shape[axis];
        }
        strides
    }
}
