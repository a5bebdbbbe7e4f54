//! The steps that compute a body's arithmetic: which loop each op takes for each type.

use fusegraph_codegen::ir::{BinaryOp, Scalar, UnaryOp};

use super::program::{Home, Place, Slot, Span};
use super::scalar::{mask, pointwise};
use super::{Builder, Class, Loop, Operands, memory, scalar, vector};
use crate::DType;

impl Builder<'_> {
    pub(super) fn constant(&mut self, Scalar { dtype, bits }: Scalar) -> Slot {
        // A 32-bit value is in both halves, so that it comes first in either byte order.
        let twice = |half: u32| u64::from(half) << 32 | u64::from(half);
        let spare = 64 - 8 * dtype.size();
        let bytes = match Class::of(dtype) {
            Class::Mask => twice(mask(bits != 0)),
            Class::Single => twice(bits as u32),
            Class::Integer if dtype.is_signed() => ((bits << spare) as i64 >> spare) as u64,
            Class::Integer | Class::Double => bits,
        };
        self.slot(dtype, Span::POINT, Place { home: Home::Constant(bytes), row: 0, lane: 0 })
    }

    pub(super) fn integer(&mut self, value: i64) -> Slot {
        self.constant(Scalar { dtype: DType::I64, bits: value as u64 })
    }

    /// An integer brought back into its type's range.
    pub(super) fn wrap(&mut self, x: Slot) -> Slot {
        let dtype = self.facts[x.0].dtype;
        scalar::wrap(dtype).map_or(x, |run| self.apply(run, dtype, &[x]))
    }

    pub(super) fn unary(&mut self, op: UnaryOp, x: Slot) -> Slot {
        let dtype = self.facts[x.0].dtype;
        let run = match Class::of(dtype) {
            Class::Mask if op != UnaryOp::Not => return x,
            Class::Mask | Class::Single => vector::unary(self.simd, op),
            Class::Double | Class::Integer => None,
        };
        let result = self.apply(run.unwrap_or_else(|| scalar::unary(op, dtype)), dtype, &[x]);
        self.wrap(result)
    }

    pub(super) fn binary_loop(&self, op: BinaryOp, dtype: DType) -> Loop {
        let vector = vector::binary(self.simd, op).filter(|_| Class::of(dtype).size() == 4);
        vector.unwrap_or_else(|| scalar::binary(op, dtype))
    }

    pub(super) fn binary(&mut self, op: BinaryOp, a: Slot, b: Slot) -> Slot {
        let dtype = self.facts[a.0].dtype;
        if dtype == DType::Bool && !matches!(op, BinaryOp::And | BinaryOp::Or | BinaryOp::Xor) {
            let (a, b) = (self.cast(a, DType::I64), self.cast(b, DType::I64));
            let result = self.binary(op, a, b);
            return self.cast(result, DType::Bool);
        }
        let result =
            self.apply(self.binary_loop(op, dtype), if op.compares() { DType::Bool } else { dtype }, &[a, b]);
        self.wrap(result)
    }

    pub(super) fn select(&mut self, operands: [Slot; 3]) -> Slot {
        let dtype = self.facts[operands[1].0].dtype;
        let run = match Class::of(dtype).size() {
            4 => vector::each::<vector::Select>(self.simd),
            _ => pointwise!(|mask: u32, set: u64, clear: u64| if mask != 0 { set } else { clear }),
        };
        self.apply(run, dtype, &operands)
    }

    pub(super) fn cast(&mut self, x: Slot, to: DType) -> Slot {
        let from = self.facts[x.0].dtype;
        let run = match (Class::of(from), to) {
            _ if from == to => return x,
            (_, DType::Bool) => {
                let zero = self.constant(Scalar { dtype: from, bits: 0 });
                return self.binary(BinaryOp::NotEqual, x, zero);
            }
            (Class::Mask, _) => {
                let dtype = to.widened();
                let one = fusegraph_codegen::ir::ReduceOp::Product.identity(dtype);
                let operands = [x, self.constant(one), self.constant(Scalar { dtype, bits: 0 })];
                return self.select(operands);
            }
            (Class::Double, _) => scalar::from_double(to),
            (Class::Single, DType::F16 | DType::BF16) => memory::read(from, to),
            (Class::Single, DType::F64) => pointwise!(|x: f32| f64::from(x)),
            (Class::Integer, DType::F32) if from.is_signed() => pointwise!(|x: i64| x as f32),
            (Class::Integer, DType::F32) => pointwise!(|x: u64| x as f32),
            (Class::Integer, DType::F64) if from.is_signed() => pointwise!(|x: i64| x as f64),
            (Class::Integer, DType::F64) => pointwise!(|x: u64| x as f64),
            (Class::Integer, _) if to.is_integer() => scalar::wrap(to).unwrap_or(memory::write(DType::U64)),
            (Class::Single | Class::Integer, _) => {
                let double = self.cast(x, DType::F64);
                return self.cast(double, to);
            }
        };
        self.apply(run, to.widened(), &[x])
    }
}
