//! Values that are compared with their own maximum or minimum, as in the gradient of max pooling.
//!
//! Some element must then be found equal to the extreme. So neither side may be stored in 16 bits for a GEMM's sake,
//! and the values are computed only once, since two kernels may round one formula differently.
//! An argmax compares within one kernel, but rounding its operand would make ties.

use fusegraph_codegen::ir::{BinaryOp, ReduceOp};

use super::layout::MAX_VIEWS;
use crate::graph::{Dag, Map, NodeId, Op};

#[derive(Default)]
pub(super) struct Exact {
    pub computed_once: Vec<NodeId>,
    pub full_width: Vec<NodeId>,
}

impl Exact {
    pub fn of(dag: &Dag) -> Self {
        let mut exact = Self::default();
        for id in dag.ids() {
            match dag[id].op {
                Op::ArgReduce { .. } => exact.full_width.extend(sources(dag, dag[id].operands[0])),
                Op::Map(Map::Binary(BinaryOp::Equal)) => exact.add_comparison(dag, id),
                _ => {}
            }
        }
        exact
    }

    fn add_comparison(&mut self, dag: &Dag, id: NodeId) {
        let sides = [0, 1].map(|side| sources(dag, dag[id].operands[side]));
        let [a, b] = sides.each_ref().map(|side| side[side.len() - 1]);
        let Some((_, searched)) = [(a, b), (b, a)].into_iter().find(|&(it, _)| is_extreme(&dag[it].op))
        else {
            return;
        };
        let values = &dag[searched];
        // ReLU's gradient looks for zeros, which every format holds.
        if values.dtype.is_float() && !matches!(values.op, Op::Literal(scalar) if scalar.bits == 0) {
            self.computed_once.extend((!values.operands.is_empty()).then_some(searched));
            self.full_width.extend(sides.concat());
        }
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
