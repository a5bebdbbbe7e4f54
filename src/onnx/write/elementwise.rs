//! Elementwise primitives. Where ONNX leaves a result undefined, as for a division by 0, more operators give the graph's.

use fusegraph_codegen::ir::{BinaryOp, UnaryOp};

use super::file::Attribute;
use super::patterns::{literal, unbroadcast};
use super::{Source, Writer, held};
use crate::error::Result;
use crate::graph::{Map, NodeId};
use crate::tensor::{DType, Number};

impl Writer {
    pub(super) fn map(&mut self, source: &Source<'_>, id: NodeId, map: Map) -> Result<String> {
        let (dag, node) = (source.dag, &source.dag[id]);
        // ONNX broadcasts by itself.
        let operands = Vec::from_iter(node.operands.iter().map(|&operand| unbroadcast(dag, operand)));
        let (names, last) =
            (Vec::from_iter(operands.iter().map(|id| &*source.names[id])), operands[operands.len() - 1]);
        let dtype = dag[last].dtype;
        let result = match map {
            Map::Unary(op) => self.unary(op, names[0], dtype),
            Map::Binary(BinaryOp::Max) if dtype.is_float() && literal(dag, last) == Some(0.0) => {
                self.op("Relu", &names[..1])
            }
            Map::Binary(BinaryOp::Div | BinaryOp::Rem) if dtype.is_integer() => {
                let is_safe = literal(dag, last).is_some_and(|divisor| divisor > 0.0);
                self.divide(map == Map::Binary(BinaryOp::Rem), [names[0], names[1]], dtype, is_safe)
            }
            Map::Binary(op) => self.binary(op, [names[0], names[1]], dtype),
            Map::Select => self.as_numbers(dtype, [names[1], names[2]], |writer, [a, b]| {
                Ok(writer.op("Where", &[names[0], a, b]))
            })?,
            Map::Cast => self.convert(names[0], dtype, node.dtype),
        };
        let rank = node.shape.len();
        let has = |id: &NodeId, axis: usize| {
            (axis + dag[*id].shape.len())
                .checked_sub(rank)
                .is_some_and(|own| dag[*id].shape[own] == node.shape[axis])
        };
        if (0..rank).all(|axis| operands.iter().any(|id| has(id, axis))) {
            Ok(result)
        } else {
            self.expand(&result, &node.shape)
        }
    }

    /// Applies an operator that moves or compares elements. Truth values go through it as integers.
    pub(super) fn as_numbers<const N: usize>(
        &mut self,
        dtype: DType,
        values: [&str; N],
        apply: impl FnOnce(&mut Self, [&str; N]) -> Result<String>,
    ) -> Result<String> {
        let number = if dtype == DType::Bool { DType::I32 } else { dtype };
        let values = values.map(|value| self.cast(value, dtype, number));
        apply(self, values.each_ref().map(String::as_str)).map(|result| self.cast(&result, number, dtype))
    }

    /// A value that compares as `dtype` does, though it is held as signed. Doing this twice undoes it.
    pub(super) fn ordered(&mut self, value: &str, dtype: DType) -> String {
        if dtype == DType::U64 {
            self.with_scalar("BitwiseXor", value, DType::I64, i64::MIN)
        } else {
            value.to_owned()
        }
    }

    /// The result of arithmetic, brought back into the range of a narrow integer.
    pub(super) fn wrapped(&mut self, value: &str, dtype: DType) -> String {
        if dtype.is_float() || dtype == DType::U64 {
            value.to_owned()
        } else {
            self.through(value, held(dtype), dtype)
        }
    }

    /// A bilinear operator that takes only floats, on integers. Its sums of products of 16-bit limbs are exact in `f64`.
    pub(super) fn in_limbs(
        &mut self,
        operands: [&str; 2],
        dtype: DType,
        apply: impl Fn(&mut Self, [&str; 2]) -> String,
    ) -> String {
        let count = dtype.size().div_ceil(2);
        let [left, right] = operands.map(|value| {
            let mut rest = self.cast(value, held(dtype), DType::I64);
            Vec::from_iter((0..count).map(|_| {
                let limb = self.with_scalar("BitwiseAnd", &rest, DType::I64, 0xffff);
                let above = self.op("Sub", &[&rest, &limb]);
                rest = self.with_scalar("Div", &above, DType::I64, 1 << 16);
                self.cast(&limb, DType::I64, DType::F64)
            }))
        });
        let mut total = self.scalar(DType::I64, 0);
        for (a, b) in (0..count).flat_map(|a| (0..count - a).map(move |b| (a, b))) {
            let sums = apply(self, [&left[a], &right[b]]);
            let sums = self.cast(&sums, DType::F64, DType::I64);
            let sums = self.with_scalar("Mul", &sums, DType::I64, 1 << (16 * (a + b)));
            total = self.op("Add", &[&total, &sums]);
        }
        self.through(&total, DType::I64, dtype)
    }

    /// A value cast to `dtype`, as that is held.
    fn through(&mut self, value: &str, from: DType, dtype: DType) -> String {
        let value = self.cast(value, from, dtype);
        self.cast(&value, dtype, held(dtype))
    }

    fn with_scalar(&mut self, kind: &str, value: &str, dtype: DType, number: i64) -> String {
        let scalar = self.scalar(held(dtype), number);
        self.op(kind, &[value, &scalar])
    }

    /// `number` where `condition` holds, and elsewhere `value`.
    fn unless(&mut self, value: &str, condition: &str, dtype: DType, number: i64) -> String {
        let scalar = self.scalar(held(dtype), number);
        self.op("Where", &[condition, &scalar, value])
    }

    fn convert(&mut self, value: &str, from: DType, to: DType) -> String {
        if !from.is_float() || !to.is_integer() {
            let native = if from == DType::U64 { from } else { held(from) };
            let value = self.cast(value, held(from), native);
            return self.through(&value, native, to);
        }
        let wide = self.cast(value, held(from), DType::F64);
        let (is_nan, mut result) = (self.op("IsNaN", &[&wide]), self.through(&wide, DType::F64, to));
        for (beyond, end) in [("LessOrEqual", f64::NEG_INFINITY), ("GreaterOrEqual", f64::INFINITY)] {
            let bound = Number::Float(end).cast(to);
            let [limit, saturated] = [DType::F64, held(to)].map(|dtype| self.constant(dtype, &[], [bound]));
            let is_beyond = self.op(beyond, &[&wide, &limit]);
            result = self.op("Where", &[&is_beyond, &saturated, &result]);
        }
        self.unless(&result, &is_nan, to, 0)
    }

    fn unary(&mut self, op: UnaryOp, x: &str, dtype: DType) -> String {
        use UnaryOp::*;
        let kind = match op {
            Abs if dtype == DType::U64 => return x.to_owned(),
            Sign if dtype == DType::U64 => return self.through_bool(x),
            // `tanh(x / 2) (exp(x) + 1)` keeps the digits of a small `x`.
            Expm1 => {
                let (half, exponential) = (self.with_scalar("Div", x, dtype, 2), self.op("Exp", &[x]));
                let (tangent, sum) =
                    (self.op("Tanh", &[&half]), self.with_scalar("Add", &exponential, dtype, 1));
                return self.op("Mul", &[&tangent, &sum]);
            }
            // What `1 + x` has lost in rounding is added back, to first order.
            Log1p => {
                let sum = self.with_scalar("Add", x, dtype, 1);
                let (kept, logarithm) = (self.with_scalar("Sub", &sum, dtype, 1), self.op("Log", &[&sum]));
                let lost = self.op("Sub", &[x, &kept]);
                let correction = self.op("Div", &[&lost, &sum]);
                let is_at_an_end = self.op("IsNaN", &[&correction]);
                let correction = self.unless(&correction, &is_at_an_end, dtype, 0);
                return self.op("Add", &[&logarithm, &correction]);
            }
            Not if dtype == DType::Bool => "Not".into(),
            Not => "BitwiseNot".into(),
            _ => format!("{op:?}"),
        };
        let result = self.op(&kind, &[x]);
        self.wrapped(&result, dtype)
    }

    fn through_bool(&mut self, x: &str) -> String {
        let truth = self.cast(x, DType::I64, DType::Bool);
        self.cast(&truth, DType::Bool, DType::I64)
    }

    fn binary(&mut self, op: BinaryOp, [a, b]: [&str; 2], dtype: DType) -> String {
        use BinaryOp::*;
        let is_bool = dtype == DType::Bool;
        let kind = match op {
            Rem => return self.op_with("Mod", &[a, b], [("fmod", Attribute::Integer(1))]),
            ShiftLeft | ShiftRight => return self.shift(op == ShiftLeft, [a, b], dtype),
            NotEqual if a == b && dtype.is_float() => return self.op("IsNaN", &[a]),
            NotEqual => {
                let equal = self.op("Equal", &[a, b]);
                return self.op("Not", &[&equal]);
            }
            Equal => return self.op("Equal", &[a, b]),
            Less | LessEqual => {
                let [a, b] = [a, b].map(|it| {
                    if is_bool { self.cast(it, dtype, DType::I32) } else { self.ordered(it, dtype) }
                });
                return self.op(if op == Less { "Less" } else { "LessOrEqual" }, &[&a, &b]);
            }
            Max if is_bool => "Or".into(),
            Min if is_bool => "And".into(),
            Max | Min => {
                let [a, b] = [a, b].map(|it| self.ordered(it, dtype));
                let extreme = self.op(&format!("{op:?}"), &[&a, &b]);
                return self.ordered(&extreme, dtype);
            }
            And | Or | Xor if !is_bool => format!("Bitwise{op:?}"),
            _ => format!("{op:?}"),
        };
        let result = self.op(&kind, &[a, b]);
        self.wrapped(&result, dtype)
    }

    /// The quotient or the remainder of integers. A divisor that is not known to be safe may be 0, or -1, which can overflow.
    fn divide(&mut self, is_remainder: bool, [a, b]: [&str; 2], dtype: DType, is_safe: bool) -> String {
        let is_zero = (!is_safe).then(|| self.with_scalar("Equal", b, dtype, 0));
        let negates = (!is_safe && dtype.is_signed()).then(|| self.with_scalar("Equal", b, dtype, -1));
        let divisor = is_zero
            .iter()
            .chain(&negates)
            .fold(b.to_owned(), |divisor, is_odd| self.unless(&divisor, is_odd, dtype, 1));
        let native = if dtype == DType::U64 { dtype } else { held(dtype) };
        let operands = [a, &divisor].map(|value| self.cast(value, held(dtype), native));
        let quotient = self.op("Div", &[&operands[0], &operands[1]]);
        let quotient = self.cast(&quotient, native, held(dtype));
        if is_remainder {
            let multiple = self.op("Mul", &[&quotient, &divisor]);
            return self.op("Sub", &[a, &multiple]);
        }
        let quotient = negates.into_iter().fold(quotient, |quotient, negates| {
            let negative = self.unary(UnaryOp::Neg, a, dtype);
            self.op("Where", &[&negates, &negative, &quotient])
        });
        is_zero.into_iter().fold(quotient, |quotient, is_zero| self.unless(&quotient, &is_zero, dtype, 0))
    }

    /// `BitShift` takes unsigned integers. A negative one is shifted right between two complements.
    fn shift(&mut self, is_left: bool, [a, count]: [&str; 2], dtype: DType) -> String {
        let sign = (!is_left && dtype.is_signed()).then(|| {
            let is_negative = self.with_scalar("Less", a, dtype, 0);
            let one = self.cast(&is_negative, DType::Bool, held(dtype));
            self.op("Neg", &[&one])
        });
        let complement = |writer: &mut Self, value: String| {
            sign.iter().fold(value, |value, sign| writer.op("BitwiseXor", &[&value, sign]))
        };
        let [below, above] = [("Less", 0), ("Greater", 8 * dtype.size() as i64 - 1)]
            .map(|(kind, end)| self.with_scalar(kind, count, dtype, end));
        let (is_outside, a) = (self.op("Or", &[&below, &above]), complement(self, a.to_owned()));
        let [a, count] = [&a[..], count].map(|value| self.cast(value, held(dtype), DType::U64));
        let shifted = self.op_with(
            "BitShift",
            &[&a, &count],
            [("direction", Attribute::Text(if is_left { "LEFT" } else { "RIGHT" }))],
        );
        let shifted = self.through(&shifted, DType::U64, dtype);
        let shifted = self.unless(&shifted, &is_outside, dtype, 0);
        complement(self, shifted)
    }
}
