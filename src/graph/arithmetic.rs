//! The elementwise ops on single numbers, for the reference back end and for the importer's shape arithmetic.
//!
//! Numbers are wider than any element. The caller casts a result to its type, which rounds a float and wraps an
//! integer, so no function here needs to know a width.

use fusegraph_codegen::ir::{BinaryOp, Scalar, UnaryOp};

use crate::tensor::DType;
use crate::tensor::Number::{self, Float, Integer};

pub(crate) fn number(Scalar { dtype, bits }: Scalar) -> Number {
    match dtype {
        DType::F32 => Float(f32::from_bits(bits as u32).into()),
        DType::F64 => Float(f64::from_bits(bits)),
        _ => Integer(bits.into()).cast(dtype),
    }
}

fn truth(value: bool) -> Number {
    Integer(value.into())
}

pub(crate) fn unary(op: UnaryOp, operand: Number, dtype: DType) -> Number {
    use UnaryOp::*;
    let x = operand.to_f64();
    Float(match (op, operand) {
        (Not, Integer(x)) => return Integer(if dtype == DType::Bool { 1 - x } else { !x }),
        (Neg, Integer(x)) => return Integer(-x),
        (Abs, Integer(x)) => return Integer(x.abs()),
        (Sign, Integer(x)) => return Integer(x.signum()),
        (Not, _) => unreachable!("the graph refuses `not` on floats"),
        (Neg, _) => -x,
        (Abs, _) => x.abs(),
        (Sign, _) if x == 0.0 => x,
        (Sign, _) => x.signum(),
        (Floor, _) => x.floor(),
        (Ceil, _) => x.ceil(),
        (Round, _) => x.round_ties_even(),
        (Sqrt, _) => x.sqrt(),
        (Exp, _) => x.exp(),
        (Expm1, _) => x.exp_m1(),
        (Log, _) => x.ln(),
        (Log1p, _) => x.ln_1p(),
        (Sigmoid, _) => 1.0 / (1.0 + (-x).exp()),
        (Erf, _) => libm::erf(x),
        (Sin, _) => x.sin(),
        (Cos, _) => x.cos(),
        (Tan, _) => x.tan(),
        (Asin, _) => x.asin(),
        (Acos, _) => x.acos(),
        (Atan, _) => x.atan(),
        (Sinh, _) => x.sinh(),
        (Cosh, _) => x.cosh(),
        (Tanh, _) => x.tanh(),
        (Asinh, _) => libm::asinh(x),
        (Acosh, _) => libm::acosh(x),
        (Atanh, _) => libm::atanh(x),
    })
}

pub(crate) fn binary(op: BinaryOp, a: Number, b: Number) -> Number {
    match (a, b) {
        (Integer(a), Integer(b)) => Integer(on_integers(op, a, b)),
        _ => on_floats(op, a.to_f64(), b.to_f64()),
    }
}

fn on_integers(op: BinaryOp, a: i128, b: i128) -> i128 {
    use BinaryOp::*;
    // Any count from 64 on shifts every bit out of the widest element.
    let count = if (0..64).contains(&b) { b } else { 64 };
    match op {
        Add => a.wrapping_add(b),
        Sub => a.wrapping_sub(b),
        Mul => a.wrapping_mul(b),
        Div => a.checked_div(b).unwrap_or(0),
        Rem => a.checked_rem(b).unwrap_or(0),
        Pow if b < 0 && a.abs() != 1 => 0,
        Pow => (0..64).rev().fold(1, |power: i128, bit| {
            power.wrapping_mul(power).wrapping_mul(if b.abs() >> bit & 1 == 1 { a } else { 1 })
        }),
        Max => a.max(b),
        Min => a.min(b),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        ShiftLeft => a << count,
        ShiftRight => a >> count,
        Equal => (a == b).into(),
        NotEqual => (a != b).into(),
        Less => (a < b).into(),
        LessEqual => (a <= b).into(),
    }
}

fn on_floats(op: BinaryOp, a: f64, b: f64) -> Number {
    use BinaryOp::*;
    match op {
        Add => Float(a + b),
        Sub => Float(a - b),
        Mul => Float(a * b),
        Div => Float(a / b),
        Rem => Float(a % b),
        Pow => Float(a.powf(b)),
        Max | Min if a.is_nan() || b.is_nan() => Float(f64::NAN),
        Max => Float(a.max(b)),
        Min => Float(a.min(b)),
        Equal => truth(a == b),
        NotEqual => truth(a != b),
        Less => truth(a < b),
        LessEqual => truth(a <= b),
        And | Or | Xor | ShiftLeft | ShiftRight => unreachable!("the graph refuses {op:?} on floats"),
    }
}
