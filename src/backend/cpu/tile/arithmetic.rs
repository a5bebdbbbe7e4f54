//! The steps that compute a body's arithmetic: which loop each op takes for each type.

use fusegraph_codegen::ir::{BinaryOp, ReduceOp, Scalar, UnaryOp};

use super::builder::SlotInfo;
use super::chain::{Operation, WELL_SCALED};
use super::lanewise::lanewise;
use super::program::{Slot, SlotLayout, Span, Storage};
use super::scalar::mask;
use super::{Builder, Class, memory, scalar};
use crate::DType;

impl Builder<'_> {
    pub(super) fn constant(&mut self, Scalar { dtype, bits }: Scalar) -> Slot {
        // A 32-bit value is in both halves, so that it comes first in either byte order.
        let twice = |half: u32| u64::from(half) << 32 | u64::from(half);
        let spare = 64 - 8 * dtype.size();
        let bytes = match Class::of(dtype) {
            Class::Mask => twice(mask(bits != 0)),
            Class::Word if dtype.is_signed() => twice(((bits << spare) as i64 >> spare) as u32),
            Class::Single | Class::Word => twice(bits as u32),
            Class::Integer | Class::Double => bits,
        };
        self.slot(dtype, Span::POINT, SlotLayout { storage: Storage::Constant(bytes), row: 0, lane: 0 })
    }

    pub(super) fn integer(&mut self, value: i64) -> Slot {
        self.constant(Scalar { dtype: DType::I64, bits: value as u64 })
    }

    /// An integer brought back into its type's range.
    pub(super) fn wrap(&mut self, x: Slot) -> Slot {
        let dtype = self.info[x.0].dtype;
        scalar::wrap(self.simd, dtype).map_or(x, |run| self.apply(run, dtype, &[x]))
    }

    pub(super) fn unary(&mut self, op: UnaryOp, x: Slot) -> Slot {
        let dtype = self.info[x.0].dtype;
        match (Class::of(dtype), Operation::unary(op)) {
            (Class::Mask, _) if op != UnaryOp::Not => x,
            (Class::Mask | Class::Single, Some(operation)) => self.operate(operation, dtype, x, None),
            (Class::Word, Some(Operation::Not)) => {
                let result = self.operate(Operation::Not, dtype, x, None);
                self.wrap(result)
            }
            _ => {
                let result = self.apply(scalar::unary(self.simd, op, dtype), dtype, &[x]);
                self.wrap(result)
            }
        }
    }

    /// The value of an `f32` constant.
    fn known(&self, x: Slot) -> Option<f32> {
        match self.info[x.0] {
            SlotInfo {
                dtype: DType::F32,
                layout: SlotLayout { storage: Storage::Constant(bytes), .. },
                ..
            } => Some(f32::from_bits(bytes as u32)),
            _ => None,
        }
    }

    pub(super) fn binary(&mut self, op: BinaryOp, a: Slot, b: Slot) -> Slot {
        let dtype = self.info[a.0].dtype;
        if dtype == DType::Bool && !matches!(op, BinaryOp::And | BinaryOp::Or | BinaryOp::Xor) {
            let (a, b) = (self.cast(a, DType::I32), self.cast(b, DType::I32));
            let result = self.binary(op, a, b);
            return self.cast(result, DType::Bool);
        }
        let result = if op.compares() { DType::Bool } else { dtype };
        let operation = match Class::of(dtype) {
            Class::Mask | Class::Single => Operation::binary(op),
            Class::Word => Operation::of_words(op),
            Class::Double | Class::Integer => None,
        };
        let operation = match (operation, self.known(b)) {
            (Some(Operation::Mul), _) if a == b => return self.operate(Operation::Square, dtype, a, None),
            (Some(Operation::Max), Some(bound)) if !bound.is_nan() => Operation::AtLeast,
            (Some(Operation::Min), Some(bound)) if !bound.is_nan() => Operation::AtMost,
            (Some(Operation::Div), Some(divisor)) if !WELL_SCALED.contains(&divisor) => Operation::Div,
            (Some(Operation::Div), Some(divisor)) if self.info[a.0].span.width > 1 => {
                let bits = bytemuck::cast([divisor, divisor.recip()]);
                let pair = self.constant(Scalar { dtype: DType::U64, bits });
                return self.operate(Operation::DivByConstant, dtype, a, Some(pair));
            }
            (Some(Operation::Div), _) if self.info[b.0].span.width < self.info[a.0].span.width => {
                Operation::DivByUniform
            }
            (Some(operation), _) => operation,
            (None, _) => {
                let result = self.apply(scalar::binary(self.simd, op, dtype), result, &[a, b]);
                return self.wrap(result);
            }
        };
        let result = self.operate(operation, result, a, Some(b));
        if matches!(op, BinaryOp::And | BinaryOp::Or | BinaryOp::Xor) { result } else { self.wrap(result) }
    }

    pub(super) fn select(&mut self, operands @ [mask, set, clear]: [Slot; 3]) -> Slot {
        let dtype = self.info[set.0].dtype;
        if Class::of(dtype).size() == 8 {
            let select =
                lanewise!(self.simd, |mask: u32, set: u64, clear: u64| if mask != 0 { set } else { clear });
            return self.apply(select, dtype, &operands);
        }
        if let Some(masked) = self.masked_load(operands) {
            return masked;
        }
        // On the bits, so that no operation needs three operands.
        let is_zero = |slot: Slot| self.info[slot.0].layout.storage == Storage::Constant(0);
        let (first, links) = match [set, clear].map(is_zero) {
            [_, true] => (set, &[(Operation::And, mask)][..]),
            [true, _] => (clear, &[(Operation::And, mask), (Operation::Xor, clear)][..]),
            _ => (set, &[(Operation::Xor, clear), (Operation::And, mask), (Operation::Xor, clear)][..]),
        };
        links
            .iter()
            .fold(first, |bits, &(operation, other)| self.operate(operation, dtype, bits, Some(other)))
    }

    pub(super) fn cast(&mut self, x: Slot, to: DType) -> Slot {
        let from = self.info[x.0].dtype;
        let run = match (Class::of(from), to) {
            _ if from == to => return x,
            (_, DType::Bool) => {
                let zero = self.constant(Scalar { dtype: from, bits: 0 });
                return self.binary(BinaryOp::NotEqual, x, zero);
            }
            (Class::Mask, _) => {
                let dtype = to.widened();
                let one = ReduceOp::Product.identity(dtype);
                let operands = [x, self.constant(one), self.constant(Scalar { dtype, bits: 0 })];
                return self.select(operands);
            }
            (Class::Double, _) => scalar::from_double(self.simd, to),
            (Class::Single, DType::F16) => return self.operate(Operation::RoundToHalf, from, x, None),
            (Class::Single, DType::BF16) => memory::read(self.simd, from, to),
            (Class::Single, DType::F64) => lanewise!(self.simd, |x: f32| f64::from(x)),
            (Class::Integer, DType::F32) if from.is_signed() => lanewise!(self.simd, |x: i64| x as f32),
            (Class::Integer, DType::F32) => lanewise!(self.simd, |x: u64| x as f32),
            (Class::Integer, DType::F64) if from.is_signed() => lanewise!(self.simd, |x: i64| x as f64),
            (Class::Integer, DType::F64) => lanewise!(self.simd, |x: u64| x as f64),
            (Class::Word, DType::F32) => return self.operate(Operation::ToFloat, to, x, None),
            (Class::Word, DType::F64) => lanewise!(self.simd, |x: i32| f64::from(x)),
            (Class::Single, _) if to.is_integer() && to.size() <= 2 => return self.saturate(x, to),
            (class @ (Class::Word | Class::Integer), _) if to.is_integer() => {
                let moved = match (class, Class::of(to)) {
                    (Class::Word, Class::Integer) => {
                        self.apply(lanewise!(self.simd, |x: i32| i64::from(x)), to, &[x])
                    }
                    (Class::Integer, Class::Word) => {
                        self.apply(lanewise!(self.simd, |x: i64| x as i32), to, &[x])
                    }
                    _ => self.copy(x, self.info[x.0].span),
                };
                self.info[moved.0].dtype = to;
                return self.wrap(moved);
            }
            (Class::Single | Class::Word | Class::Integer, _) => {
                let double = self.cast(x, DType::F64);
                return self.cast(double, to);
            }
        };
        self.apply(run, to.widened(), &[x])
    }

    /// Casts an `f32` to an integer whose bounds it holds exactly.
    fn saturate(&mut self, x: Slot, to: DType) -> Slot {
        let max = ((1 << (8 * to.size() - usize::from(to.is_signed()))) - 1) as f32;
        let max = self.constant(Scalar { dtype: DType::F32, bits: max.to_bits().into() });
        let operation = if to.is_signed() { Operation::ToSigned } else { Operation::ToUnsigned };
        self.operate(operation, to, x, Some(max))
    }
}
