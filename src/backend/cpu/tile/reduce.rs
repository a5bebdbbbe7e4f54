//! The steps that compute functions of whole rows: reductions, prefix sums and top-k.

use fusegraph_codegen::ir::{BinaryOp, KernelKind, Op, ReduceOp, Scalar, Type, Value};

use super::assemble::Simple;
use super::builder::Instruction;
use super::chain::Operation;
use super::program::{Slot, Span};
use super::{Builder, Class, fold, scalar};
use crate::DType;

/// A sum of more tiles than this is kept in `f64`.
const SHORT_SUM: usize = 32;

/// A reduction under way.
pub(in crate::backend::cpu) struct Total {
    value: Value,
    op: ReduceOp,
    operand: Value,
    slot: Slot,
}

impl Builder<'_> {
    pub(super) fn whole_row(&mut self, row: Slot) -> (Slot, Span) {
        let (dtype, tile) = (self.info[row.0].dtype, self.tile());
        let wide = match dtype {
            DType::F32 | DType::F64 => DType::F64,
            DType::U64 => DType::U64,
            _ => DType::I64,
        };
        let row = self.cast(row, wide);
        match self.kernel.kind {
            KernelKind::CumSum => {
                let sums = self.apply_over(tile, scalar::cumulative_sum(Class::of(wide)), wide, &[row]);
                (self.cast(sums, dtype), tile)
            }
            KernelKind::TopK { count, largest } => {
                let inputs = [
                    row,
                    self.integer(count),
                    self.constant(Scalar { dtype: DType::Bool, bits: largest.into() }),
                ];
                let ranks = self.apply_over(tile, scalar::rank(wide), DType::I64, &inputs);
                (ranks, Span { width: count as usize, ..tile })
            }
            _ => unreachable!("no other kernel stores a function of the whole row"),
        }
    }

    /// A register that holds the identity of `op` for each row of the kernel in the tile.
    fn empty_total(&mut self, op: ReduceOp, dtype: DType) -> Slot {
        // Truth values are combined as the numbers 0 and 1.
        let number = if dtype == DType::Bool { DType::I64 } else { dtype };
        let identity = self.constant(Scalar { dtype: number, ..op.identity(dtype) });
        self.copy(identity, self.outer())
    }

    /// Combines `x` over the tile's `Inner` axes into `total`, which is a number.
    fn fold(&mut self, op: ReduceOp, total: Slot, x: Slot) {
        let (dtype, tile) = (self.info[total.0].dtype, self.tile());
        let x = self.cast(x, dtype);
        if dtype == DType::F32 && tile == self.outer() {
            let operation = Operation::binary(op.combiner());
            self.steps().push(Instruction::Simple(Simple {
                operation,
                out: total,
                first: total,
                second: Some(x),
                span: tile,
            }));
        } else if dtype == DType::F32 {
            let (x, identity) = (self.spread(x, tile), self.constant(op.identity(dtype)));
            self.emit(fold::fold(self.simd, op), total, &[total, x, identity], tile);
        } else {
            self.emit(scalar::binary(op.combiner(), dtype), total, &[total, x], tile);
        }
    }

    /// `x` combined over the tile's `Inner` axes.
    pub(super) fn collapse(&mut self, op: ReduceOp, x: Slot) -> Slot {
        if self.tile() == self.outer() {
            return x;
        }
        let dtype = self.info[x.0].dtype;
        let total = self.empty_total(op, dtype);
        self.fold(op, total, x);
        self.settle(total, dtype)
    }

    /// A finished total as a value of `dtype`.
    fn settle(&mut self, total: Slot, dtype: DType) -> Slot {
        let total = self.wrap(total);
        self.cast(total, dtype)
    }

    /// Starts the reduction `value`, over a row of this many tiles.
    pub fn begin(&mut self, value: Value, tiles: usize) -> Total {
        let Op::Reduce(op, operand) = self.kernel.body[value.0].op else {
            unreachable!("only reductions begin")
        };
        let dtype = match self.dtype(value) {
            DType::F32 if op == ReduceOp::Sum && tiles > SHORT_SUM => DType::F64,
            dtype => dtype,
        };
        Total { value, op, operand, slot: self.empty_total(op, dtype) }
    }

    /// Adds the tile to a reduction.
    pub fn accumulate(&mut self, total: &Total) {
        let x = self.value(total.operand);
        if self.info[x.0].dtype == DType::F32 && self.info[total.slot.0].dtype == DType::F64 {
            let part = self.collapse(total.op, x);
            let part = self.cast(part, DType::F64);
            self.emit(
                scalar::binary(BinaryOp::Add, DType::F64),
                total.slot,
                &[total.slot, part],
                self.outer(),
            );
        } else {
            self.fold(total.op, total.slot, x);
        }
    }

    /// Ends a reduction, whose value is available from now on.
    pub fn end(&mut self, total: Total) {
        self.slots[total.value.0] = Some(self.settle(total.slot, self.dtype(total.value)));
    }

    fn dtype(&self, value: Value) -> DType {
        match self.kernel.body[value.0].ty {
            Type::Index => DType::I64,
            Type::Data(dtype) => dtype,
        }
    }
}
