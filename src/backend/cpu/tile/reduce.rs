//! The steps that compute functions of whole rows: reductions, prefix sums and top-k.

use fusegraph_codegen::ir::{BinaryOp, KernelKind, Op, ReduceOp, Scalar, Type, Value};

use super::assemble::Simple;
use super::builder::Instruction;
use super::chain::Operation;
use super::program::{Slot, Span};
use super::{Builder, Class, fold, rows, scalar};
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
    /// Starts the rows of a prefix sum, whose totals are kept in 64 bits.
    pub fn begin_running_sum(&mut self) {
        let zero = match self.dtype(self.kernel.stores[0].value).is_float() {
            true => Scalar { dtype: DType::F64, bits: (-0.0_f64).to_bits() },
            false => Scalar { dtype: DType::I64, bits: 0 },
        };
        let zero = self.constant(zero);
        self.carry = self.copy(zero, self.outer());
    }

    pub(super) fn whole_row(&mut self, row: Slot) -> (Slot, Span) {
        let (dtype, tile) = (self.info[row.0].dtype, self.tile());
        let wide = if matches!(Class::of(dtype), Class::Mask | Class::Word) || dtype == DType::U32 {
            DType::I64
        } else {
            dtype
        };
        let row = self.cast(row, wide);
        let row = self.spread(row, tile);
        match self.kernel.kind {
            KernelKind::CumSum => {
                let run = rows::cumulative_sum(
                    self.simd,
                    Class::of(wide),
                    self.outer().rows < tile.rows || self.outer() == tile,
                );
                let sums = self.apply_over(tile, run, wide, &[row, self.carry]);
                (self.cast(sums, dtype), tile)
            }
            KernelKind::TopK { count, largest } => {
                let inputs = [row, self.integer(count), self.integer(-i64::from(largest))];
                let run = rows::rank(self.simd, wide, u32::try_from(tile.width).is_ok());
                (self.apply_over(tile, run, DType::I64, &inputs), Span { width: count as usize, ..tile })
            }
            _ => unreachable!("no other kernel stores a function of the whole row"),
        }
    }

    /// A register that holds the identity of `op` for each row of the kernel in the tile.
    fn empty_total(&mut self, op: ReduceOp, dtype: DType) -> Slot {
        // Truth values are combined as the numbers 0 and 1.
        let number = if dtype == DType::Bool { DType::I32 } else { dtype };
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
        } else if self.outer().width < tile.width {
            self.emit(scalar::fold(self.simd, op, dtype), total, &[total, x], tile);
        } else {
            self.emit(scalar::binary(self.simd, op.combiner(), dtype), total, &[total, x], tile);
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
                scalar::binary(self.simd, BinaryOp::Add, DType::F64),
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

    pub(super) fn dtype(&self, value: Value) -> DType {
        match self.kernel.body[value.0].ty {
            Type::Index => DType::I64,
            Type::Data(dtype) => dtype,
        }
    }
}
