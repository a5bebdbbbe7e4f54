//! Values that are searched for their own maximum or minimum, as argmax and the gradient of pooling do.
//!
//! Some element must then be found equal to the extreme. So neither side may be stored narrow for a
//! product's sake, and the values are computed only once: two kernels may round one formula differently.

use fusegraph_codegen::ir::{BinaryOp, ReduceOp};

use super::storage::{MAX_VIEWS, Storage};
use crate::graph::{Dag, Map, NodeId, Op};

pub(super) fn keep_exact(dag: &Dag, storage: &mut Storage<'_>) {
    for id in dag.ids().filter(|&id| dag[id].op == Op::Map(Map::Binary(BinaryOp::Equal))) {
        let sides = [0, 1].map(|side| sources(dag, dag[id].operands[side]));
        let [a, b] = sides.each_ref().map(|side| side[side.len() - 1]);
        let Some(searched) = [(a, b), (b, a)].into_iter().find(|&(it, _)| is_extreme(&dag[it].op)) else {
            continue;
        };
        let values = &dag[searched.1];
        // ReLU's gradient looks for zeros, which every format holds.
        if !values.dtype.is_float() || matches!(values.op, Op::Literal(scalar) if scalar.bits == 0) {
            continue;
        }
        storage.read_directly.extend((!values.operands.is_empty()).then_some(searched.1));
        storage.narrowed.extend(sides.concat().into_iter().map(|id| (id, dag[id].dtype.widened())));
    }
}

/// `id`, and in turn the nodes whose elements it only moves or rounds.
fn sources(dag: &Dag, id: NodeId) -> Vec<NodeId> {
    let source = |&id: &NodeId| {
        let operand = *dag[id].operands.first()?;
        match dag[id].op {
            Op::View(_) | Op::Gather(_) => Some(operand),
            Op::Map(Map::Cast) if dag[operand].dtype == dag[id].dtype => Some(operand),
            _ => None,
        }
    };
    std::iter::successors(Some(id), source).take(MAX_VIEWS).collect()
}

fn is_extreme(op: &Op) -> bool {
    use BinaryOp::{Max, Min};
    matches!(
        op,
        Op::Reduce(ReduceOp::Max | ReduceOp::Min, _)
            | Op::Map(Map::Binary(Max | Min))
            | Op::Scatter(_, Some(Max | Min))
    )
}
