//! Values that reach only products, by way of a maximum or a minimum, as a conv's do through a max pool.
//!
//! Rounding keeps the order of numbers, so it may come before the search as well as after it. Such a
//! value is stored in the type of those products, at half the bytes and with the same result.

use fusegraph_codegen::ir::ReduceOp;
use rustc_hash::FxHashMap;

use super::product::Prepared;
use super::storage::Storage;
use crate::graph::{Dag, NodeId, Op, View};
use crate::tensor::DType;

pub(super) fn through_pools(dag: &Dag, products: &FxHashMap<NodeId, Prepared>, storage: &mut Storage<'_>) {
    let returned = dag.returned();
    // For each node, the 16-bit type that all its readers round it to, if there is one.
    let mut rounded = vec![None; dag.len()];
    for id in dag.ids().rev().filter(|&id| dag[id].dtype == DType::F32 && !returned[id.index()]) {
        let mut wanted = dag.users(id).map(|user| match dag[user].op {
            Op::MatMul | Op::Conv(_) => Some(products[&user].0.precision.storage()),
            Op::View(View::Unwindow { .. }) => None,
            Op::View(_) | Op::Reduce(ReduceOp::Max | ReduceOp::Min, _) => rounded[user.index()],
            _ => None,
        });
        let first = wanted.next().flatten().filter(|&dtype| dtype != DType::F32);
        if let Some(dtype) = first.filter(|_| wanted.all(|other| other == first)) {
            rounded[id.index()] = first;
            storage.narrowed.entry(id).or_insert(dtype);
        }
    }
}
