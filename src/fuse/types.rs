//! The type that each node is stored in.
//!
//! Kernels compute in f32, and store in f32 too, since a 16-bit type might overflow. The exception is a value that
//! a GEMM would round anyway: that is stored in the GEMM's operand type, at half the bytes. So is a value that reaches
//! only GEMMs by way of a maximum or a minimum, as a conv's does through a max pool. Rounding keeps the order of
//! numbers, so it may come before the pool as well as after it.

use fusegraph_codegen::ir::ReduceOp;

use super::exact::Exact;
use super::gemm::Gemms;
use crate::graph::{Dag, Op, View};
use crate::tensor::DType;

pub(super) fn choose(dag: &Dag, gemms: &Gemms, exact: &Exact) -> Vec<DType> {
    let mut narrow = through_pools(dag, gemms);
    let mut is_operand = vec![false; dag.len()];
    for (_, (gemm, ..)) in gemms.iter().filter(|&(&id, _)| dag[id].dtype.widened() == DType::F32) {
        for base in gemm.operands.iter().map(|operand| operand.base.index()) {
            // GEMMs that want different types share an f32.
            let dtype = Some(gemm.precision.storage());
            narrow[base] = if is_operand[base] && narrow[base] != dtype { Some(DType::F32) } else { dtype };
            is_operand[base] = true;
        }
    }
    exact.full_width.iter().for_each(|id| narrow[id.index()] = None);
    // A scatter accumulates in its buffer.
    let narrow =
        dag.ids().map(|id| (&dag[id], narrow[id.index()].filter(|_| !matches!(dag[id].op, Op::Scatter(..)))));
    narrow.map(|(node, narrow)| narrow.unwrap_or(node.dtype.widened())).collect()
}

/// For each node, the 16-bit type that all its readers round it to, if there is one.
fn through_pools(dag: &Dag, gemms: &Gemms) -> Vec<Option<DType>> {
    let (returned, mut rounded) = (dag.returned(), vec![None; dag.len()]);
    for id in dag.ids().rev().filter(|&id| dag[id].dtype == DType::F32 && !returned[id.index()]) {
        let mut wanted = dag.users(id).map(|user| match dag[user].op {
            Op::MatMul | Op::Conv(_) => Some(gemms[&user].0.precision.storage()),
            Op::View(View::Col2Im { .. }) => None,
            Op::View(_) | Op::Reduce(ReduceOp::Max | ReduceOp::Min, _) => rounded[user.index()],
            _ => None,
        });
        let first = wanted.next().flatten().filter(|&dtype| dtype != DType::F32);
        rounded[id.index()] = first.filter(|_| wanted.all(|other| other == first));
    }
    rounded
}
