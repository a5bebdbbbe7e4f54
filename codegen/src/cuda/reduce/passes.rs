//! Divides a reduction kernel's body into passes over the row: one for each stage of reductions.

use std::collections::BTreeSet;

use crate::ir::{Kernel, Op, ReduceOp, Store, Value};

/// What is done during one pass over a row.
#[derive(Default)]
pub(crate) struct Pass<'k> {
    /// Each reduction's result, op and operand.
    pub reductions: Vec<(Value, ReduceOp, Value)>,
    pub stores: Vec<&'k Store>,
    /// Values that are put in registers for later passes.
    pub keeps: BTreeSet<Value>,
    /// Values that are taken from those registers.
    pub recalls: BTreeSet<Value>,
}

impl Pass<'_> {
    pub fn roots(&self) -> impl Iterator<Item = Value> {
        let operands = self.reductions.iter().map(|&(.., operand)| operand);
        operands.chain(self.stores.iter().map(|store| store.value))
    }
}

/// The last pass has no reductions, and may have nothing to do.
pub(crate) fn passes(kernel: &Kernel) -> Vec<Pass<'_>> {
    let stages = kernel.stages();
    let mut passes: Vec<Pass> =
        (0..=stages.iter().copied().max().unwrap_or(0)).map(|_| Pass::default()).collect();
    for (value, inst) in kernel.body.iter().enumerate() {
        if let Op::Reduce(op, operand) = inst.op {
            passes[stages[operand.0]].reductions.push((Value(value), op, operand));
        }
    }
    for store in kernel.stores.iter().filter(|store| !store.per_row) {
        passes[stages[store.value.0]].stores.push(store);
    }
    passes
}
