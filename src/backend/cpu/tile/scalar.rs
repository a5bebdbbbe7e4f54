//! Which loop computes each op that no [chain](super::chain) has: those on integers and `f64`, and the rarer functions.

use fusegraph_codegen::ir::{BinaryOp, ReduceOp, UnaryOp};

use super::lanewise::{fold_lanes, lanewise, routine};
use super::{Class, Loop, Operands};
use crate::DType;
use crate::backend::cpu::simd::{Simd, scalar as functions};

/// The [`Loop`] that evaluates a closure one point at a time, for what cannot be vectorised.
macro_rules! pointwise {
    (|$($input:ident: $type:ty),*| $body:expr) => {
        (|operands: &Operands| {
            let Operands { out, inputs: [$($input,)* ..], rows, width } = *operands;
            for row in 0..rows {
                for lane in 0..width {
                    // SAFETY: the loop's caller promises that the inputs hold these types over the tile.
                    let ($($input,)*) = unsafe { ($(*$input.at::<$type>(row, lane),)*) };
                    let result = $body;
                    // SAFETY: and that the output holds the result's.
                    unsafe { *out.at(row, lane) = result };
                }
            }
        }) as Loop
    };
}

#[inline(always)]
pub(super) fn mask(set: bool) -> u32 {
    u32::from(set).wrapping_neg()
}

macro_rules! float_functions {
    ($unary:ident, $binary:ident, $float:ty) => {
        fn $unary(simd: Simd, op: UnaryOp) -> Loop {
            type Math = libm::Libm<$float>;
            match op {
                UnaryOp::Not => unreachable!("floats have no bitwise ops"),
                UnaryOp::Neg => lanewise!(simd, |x: $float| -x),
                UnaryOp::Abs => lanewise!(simd, |x: $float| x.abs()),
                UnaryOp::Sign => lanewise!(simd, |x: $float| if x == 0.0 { x } else { x.signum() }),
                UnaryOp::Floor => lanewise!(simd, |x: $float| x.floor()),
                UnaryOp::Ceil => lanewise!(simd, |x: $float| x.ceil()),
                UnaryOp::Round => lanewise!(simd, |x: $float| x.round_ties_even()),
                UnaryOp::Sqrt => lanewise!(simd, |x: $float| x.sqrt()),
                UnaryOp::Exp => pointwise!(|x: $float| x.exp()),
                UnaryOp::Expm1 => pointwise!(|x: $float| x.exp_m1()),
                UnaryOp::Log => pointwise!(|x: $float| x.ln()),
                UnaryOp::Log1p => pointwise!(|x: $float| x.ln_1p()),
                UnaryOp::Sigmoid => pointwise!(|x: $float| 1.0 / (1.0 + (-x).exp())),
                UnaryOp::Erf => pointwise!(|x: $float| Math::erf(x)),
                UnaryOp::Sin => pointwise!(|x: $float| x.sin()),
                UnaryOp::Cos => pointwise!(|x: $float| x.cos()),
                UnaryOp::Tan => pointwise!(|x: $float| x.tan()),
                UnaryOp::Asin => pointwise!(|x: $float| x.asin()),
                UnaryOp::Acos => pointwise!(|x: $float| x.acos()),
                UnaryOp::Atan => pointwise!(|x: $float| x.atan()),
                UnaryOp::Sinh => pointwise!(|x: $float| x.sinh()),
                UnaryOp::Cosh => pointwise!(|x: $float| x.cosh()),
                UnaryOp::Tanh => pointwise!(|x: $float| x.tanh()),
                UnaryOp::Asinh => pointwise!(|x: $float| Math::asinh(x)),
                UnaryOp::Acosh => pointwise!(|x: $float| Math::acosh(x)),
                UnaryOp::Atanh => pointwise!(|x: $float| Math::atanh(x)),
            }
        }

        fn $binary(simd: Simd, op: BinaryOp) -> Loop {
            match op {
                BinaryOp::Add => lanewise!(simd, |a: $float, b: $float| a + b),
                BinaryOp::Sub => lanewise!(simd, |a: $float, b: $float| a - b),
                BinaryOp::Mul => lanewise!(simd, |a: $float, b: $float| a * b),
                BinaryOp::Div => lanewise!(simd, |a: $float, b: $float| a / b),
                BinaryOp::Rem => pointwise!(|a: $float, b: $float| a % b),
                BinaryOp::Pow => pointwise!(|a: $float, b: $float| a.powf(b)),
                BinaryOp::Max => {
                    lanewise!(simd, |a: $float, b: $float| if a < b || b.is_nan() { b } else { a })
                }
                BinaryOp::Min => {
                    lanewise!(simd, |a: $float, b: $float| if a > b || b.is_nan() { b } else { a })
                }
                BinaryOp::Equal => lanewise!(simd, |a: $float, b: $float| mask(a == b)),
                BinaryOp::NotEqual => lanewise!(simd, |a: $float, b: $float| mask(a != b)),
                BinaryOp::Less => lanewise!(simd, |a: $float, b: $float| mask(a < b)),
                BinaryOp::LessEqual => lanewise!(simd, |a: $float, b: $float| mask(a <= b)),
                BinaryOp::And | BinaryOp::Or | BinaryOp::Xor | BinaryOp::ShiftLeft | BinaryOp::ShiftRight => {
                    unreachable!("floats have no bitwise ops")
                }
            }
        }
    };
}

float_functions!(single_unary, single_binary, f32);
float_functions!(double_unary, double_binary, f64);

/// The loop of a function of one number. A narrow integer's result has yet to be [wrapped](wrap).
pub(super) fn unary(simd: Simd, op: UnaryOp, dtype: DType) -> Loop {
    match (Class::of(dtype), op) {
        (Class::Single, UnaryOp::Expm1) => lanewise!(simd, |x: f32| functions::expm1(x)),
        (Class::Single, UnaryOp::Atan) => lanewise!(simd, |x: f32| functions::atan(x)),
        (Class::Single, UnaryOp::Log) => lanewise!(simd, |x: f32| functions::log(x), else x.ln()),
        (Class::Single, UnaryOp::Log1p) => lanewise!(simd, |x: f32| functions::log1p(x), else x.ln_1p()),
        (Class::Single, UnaryOp::Sin) => lanewise!(simd, |x: f32| functions::sin(x), else x.sin()),
        (Class::Single, UnaryOp::Cos) => lanewise!(simd, |x: f32| functions::cos(x), else x.cos()),
        (Class::Single, UnaryOp::Tan) => lanewise!(simd, |x: f32| functions::tan(x), else x.tan()),
        (Class::Single, _) => single_unary(simd, op),
        (Class::Double, _) => double_unary(simd, op),
        (Class::Word, UnaryOp::Neg) => lanewise!(simd, |x: i32| x.wrapping_neg()),
        (Class::Word, UnaryOp::Abs) => lanewise!(simd, |x: i32| x.wrapping_abs()),
        (Class::Word, UnaryOp::Sign) => lanewise!(simd, |x: i32| x.signum()),
        (_, UnaryOp::Not) => lanewise!(simd, |x: i64| !x),
        (_, UnaryOp::Neg) => lanewise!(simd, |x: i64| x.wrapping_neg()),
        (_, UnaryOp::Abs) if dtype.is_signed() => lanewise!(simd, |x: i64| x.wrapping_abs()),
        (_, UnaryOp::Sign) if dtype.is_signed() => lanewise!(simd, |x: i64| x.signum()),
        (_, UnaryOp::Abs) => lanewise!(simd, |x: u64| x),
        (_, UnaryOp::Sign) => lanewise!(simd, |x: u64| x.min(1)),
        _ => unreachable!("{op:?} takes floats only"),
    }
}

/// The loop of a function of two numbers. A narrow integer's result has yet to be [wrapped](wrap).
pub(super) fn binary(simd: Simd, op: BinaryOp, dtype: DType) -> Loop {
    macro_rules! by_sign {
        (|$a:ident, $b:ident| $body:expr) => {
            if dtype.is_signed() {
                lanewise!(simd, |$a: i64, $b: i64| $body)
            } else {
                lanewise!(simd, |$a: u64, $b: u64| $body)
            }
        };
    }
    match (Class::of(dtype), op) {
        (Class::Single, BinaryOp::Pow) => {
            lanewise!(simd, |a: f32, b: f32| functions::pow(a, b), else a.powf(b))
        }
        (Class::Single, _) => single_binary(simd, op),
        (Class::Double, _) => double_binary(simd, op),
        (Class::Word, _) => word_binary(simd, op),
        (_, BinaryOp::Add) => lanewise!(simd, |a: i64, b: i64| a.wrapping_add(b)),
        (_, BinaryOp::Sub) => lanewise!(simd, |a: i64, b: i64| a.wrapping_sub(b)),
        (_, BinaryOp::Mul) => lanewise!(simd, |a: i64, b: i64| a.wrapping_mul(b)),
        (_, BinaryOp::Div) => by_sign!(|a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
        (_, BinaryOp::Rem) => by_sign!(|a, b| if b == 0 { 0 } else { a.wrapping_rem(b) }),
        (_, BinaryOp::Pow) if dtype.is_signed() => {
            pointwise!(|a: i64, b: i64| if b < 0 && !matches!(a, -1 | 1) {
                0
            } else {
                power(a as u64, b as u64)
            })
        }
        (_, BinaryOp::Pow) => pointwise!(|a: u64, b: u64| power(a, b)),
        (_, BinaryOp::Max) => by_sign!(|a, b| a.max(b)),
        (_, BinaryOp::Min) => by_sign!(|a, b| a.min(b)),
        (_, BinaryOp::And) => lanewise!(simd, |a: u64, b: u64| a & b),
        (_, BinaryOp::Or) => lanewise!(simd, |a: u64, b: u64| a | b),
        (_, BinaryOp::Xor) => lanewise!(simd, |a: u64, b: u64| a ^ b),
        (_, BinaryOp::ShiftLeft) => lanewise!(simd, |a: u64, b: u64| a.unbounded_shl(b.min(64) as u32)),
        (_, BinaryOp::ShiftRight) => by_sign!(|a, b| a.unbounded_shr(u32::try_from(b).unwrap_or(64))),
        (_, BinaryOp::Equal) => lanewise!(simd, |a: u64, b: u64| mask(a == b)),
        (_, BinaryOp::NotEqual) => lanewise!(simd, |a: u64, b: u64| mask(a != b)),
        (_, BinaryOp::Less) => by_sign!(|a, b| mask(a < b)),
        (_, BinaryOp::LessEqual) => by_sign!(|a, b| mask(a <= b)),
    }
}

fn word_binary(simd: Simd, op: BinaryOp) -> Loop {
    match op {
        BinaryOp::Div => lanewise!(simd, |a: i32, b: i32| if b == 0 { 0 } else { a.wrapping_div(b) }),
        BinaryOp::Rem => lanewise!(simd, |a: i32, b: i32| if b == 0 { 0 } else { a.wrapping_rem(b) }),
        BinaryOp::Pow => {
            pointwise!(|a: i32, b: i32| if b < 0 && !matches!(a, -1 | 1) {
                0
            } else {
                power(a as u64, b as u64) as i32
            })
        }
        BinaryOp::Add => lanewise!(simd, |a: i32, b: i32| a.wrapping_add(b)),
        BinaryOp::Mul => lanewise!(simd, |a: i32, b: i32| a.wrapping_mul(b)),
        BinaryOp::Max => lanewise!(simd, |a: i32, b: i32| a.max(b)),
        BinaryOp::Min => lanewise!(simd, |a: i32, b: i32| a.min(b)),
        BinaryOp::ShiftLeft => lanewise!(simd, |a: i32, b: u32| a.unbounded_shl(b)),
        BinaryOp::ShiftRight => lanewise!(simd, |a: i32, b: u32| a.unbounded_shr(b)),
        BinaryOp::Equal => lanewise!(simd, |a: i32, b: i32| mask(a == b)),
        BinaryOp::NotEqual => lanewise!(simd, |a: i32, b: i32| mask(a != b)),
        BinaryOp::Less => lanewise!(simd, |a: i32, b: i32| mask(a < b)),
        BinaryOp::LessEqual => lanewise!(simd, |a: i32, b: i32| mask(a <= b)),
        BinaryOp::Sub | BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => unreachable!("a chain has {op:?}"),
    }
}

fn power(mut base: u64, mut exponent: u64) -> u64 {
    let mut result = 1_u64;
    while exponent > 0 {
        result = result.wrapping_mul(if exponent & 1 == 1 { base } else { 1 });
        (base, exponent) = (base.wrapping_mul(base), exponent >> 1);
    }
    result
}

/// The loop that brings an integer into the range of `dtype`, if that is narrower than its register.
pub(super) fn wrap(simd: Simd, dtype: DType) -> Option<Loop> {
    Some(match dtype {
        DType::U8 => lanewise!(simd, |x: i32| i32::from(x as u8)),
        DType::U16 => lanewise!(simd, |x: i32| i32::from(x as u16)),
        DType::U32 => lanewise!(simd, |x: i64| i64::from(x as u32)),
        DType::I8 => lanewise!(simd, |x: i32| i32::from(x as i8)),
        DType::I16 => lanewise!(simd, |x: i32| i32::from(x as i16)),
        _ => return None,
    })
}

/// The loop of a cast from `f64` to a number.
pub(super) fn from_double(simd: Simd, dtype: DType) -> Loop {
    match dtype {
        DType::U8 => lanewise!(simd, |x: f64| i32::from(x as u8)),
        DType::U16 => lanewise!(simd, |x: f64| i32::from(x as u16)),
        DType::U32 => lanewise!(simd, |x: f64| i64::from(x as u32)),
        DType::U64 => lanewise!(simd, |x: f64| x as u64),
        DType::I8 => lanewise!(simd, |x: f64| i32::from(x as i8)),
        DType::I16 => lanewise!(simd, |x: f64| i32::from(x as i16)),
        DType::I32 => lanewise!(simd, |x: f64| x as i32),
        DType::I64 => lanewise!(simd, |x: f64| x as i64),
        DType::F16 => pointwise!(|x: f64| half::f16::from_f64(x).to_f32()),
        DType::BF16 => pointwise!(|x: f64| half::bf16::from_f64(x).to_f32()),
        DType::F32 => lanewise!(simd, |x: f64| x as f32),
        _ => unreachable!("a cast to {dtype} needs no loop of its own"),
    }
}

/// The loop that counts from its first input, by the second along the rows and the third along the lanes.
pub(super) fn count(simd: Simd) -> Loop {
    routine!(simd, |operands| {
        let Operands { out, inputs, rows, width } = *operands;
        let [first, row_stride, lane_stride] = inputs.map(|view| *view.at::<i64>(0, 0));
        for row in 0..rows {
            let (target, start) =
                (out.at::<i64>(row, 0), first.wrapping_add(row_stride.wrapping_mul(row as i64)));
            for lane in 0..width {
                *target.add(lane) = start.wrapping_add(lane_stride.wrapping_mul(lane as i64));
            }
        }
    })
}

/// The loop that combines the lanes of its second input into its output, for `f64` and integers.
pub(super) fn fold(simd: Simd, op: ReduceOp, dtype: DType) -> Loop {
    macro_rules! folding {
        ($combine:expr) => {
            routine!(simd, |operands| fold_lanes(operands, $combine))
        };
    }
    let is_word = Class::of(dtype) == Class::Word;
    match (op, dtype) {
        (ReduceOp::Sum, DType::F64) => folding!(|a: f64, b| a + b),
        (ReduceOp::Product, DType::F64) => folding!(|a: f64, b| a * b),
        (ReduceOp::Max, DType::F64) => folding!(|a: f64, b| if a < b || b.is_nan() { b } else { a }),
        (ReduceOp::Min, DType::F64) => folding!(|a: f64, b| if a > b || b.is_nan() { b } else { a }),
        (ReduceOp::Sum, _) if is_word => folding!(i32::wrapping_add),
        (ReduceOp::Product, _) if is_word => folding!(i32::wrapping_mul),
        (ReduceOp::Max, _) if is_word => folding!(i32::max),
        (ReduceOp::Min, _) if is_word => folding!(i32::min),
        (ReduceOp::Sum, _) => folding!(i64::wrapping_add),
        (ReduceOp::Product, _) => folding!(i64::wrapping_mul),
        (ReduceOp::Max, DType::U64) => folding!(u64::max),
        (ReduceOp::Min, DType::U64) => folding!(u64::min),
        (ReduceOp::Max, _) => folding!(i64::max),
        (ReduceOp::Min, _) => folding!(i64::min),
    }
}
