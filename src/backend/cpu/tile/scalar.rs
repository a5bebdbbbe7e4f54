//! Plain loops over a tile, for what has no SIMD loop: integers, `f64` and the rarer functions.
//!
//! They visit the points in order, so an output that is also an input, and has a stride of 0, accumulates.

use std::cmp::Ordering;

use fusegraph_codegen::ir::{BinaryOp, UnaryOp};

use super::{Class, Loop, Operands};
use crate::DType;

/// The [`Loop`] that evaluates a closure at each point, its parameters being the inputs in order.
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
pub(super) use pointwise;

#[inline(always)]
pub(super) fn mask(set: bool) -> u32 {
    u32::from(set).wrapping_neg()
}

macro_rules! float_functions {
    ($unary:ident, $binary:ident, $float:ty) => {
        fn $unary(op: UnaryOp) -> Loop {
            type Math = libm::Libm<$float>;
            match op {
                UnaryOp::Not => unreachable!("floats have no bitwise ops"),
                UnaryOp::Neg => pointwise!(|x: $float| -x),
                UnaryOp::Abs => pointwise!(|x: $float| x.abs()),
                UnaryOp::Sign => pointwise!(|x: $float| if x == 0.0 { x } else { x.signum() }),
                UnaryOp::Floor => pointwise!(|x: $float| x.floor()),
                UnaryOp::Ceil => pointwise!(|x: $float| x.ceil()),
                UnaryOp::Round => pointwise!(|x: $float| x.round_ties_even()),
                UnaryOp::Sqrt => pointwise!(|x: $float| x.sqrt()),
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

        fn $binary(op: BinaryOp) -> Loop {
            match op {
                BinaryOp::Add => pointwise!(|a: $float, b: $float| a + b),
                BinaryOp::Sub => pointwise!(|a: $float, b: $float| a - b),
                BinaryOp::Mul => pointwise!(|a: $float, b: $float| a * b),
                BinaryOp::Div => pointwise!(|a: $float, b: $float| a / b),
                BinaryOp::Rem => pointwise!(|a: $float, b: $float| a % b),
                BinaryOp::Pow => pointwise!(|a: $float, b: $float| a.powf(b)),
                BinaryOp::Max => pointwise!(|a: $float, b: $float| if a < b || b.is_nan() { b } else { a }),
                BinaryOp::Min => pointwise!(|a: $float, b: $float| if a > b || b.is_nan() { b } else { a }),
                BinaryOp::Equal => pointwise!(|a: $float, b: $float| mask(a == b)),
                BinaryOp::NotEqual => pointwise!(|a: $float, b: $float| mask(a != b)),
                BinaryOp::Less => pointwise!(|a: $float, b: $float| mask(a < b)),
                BinaryOp::LessEqual => pointwise!(|a: $float, b: $float| mask(a <= b)),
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
pub(super) fn unary(op: UnaryOp, dtype: DType) -> Loop {
    match (Class::of(dtype), op) {
        (Class::Single, _) => single_unary(op),
        (Class::Double, _) => double_unary(op),
        (_, UnaryOp::Not) => pointwise!(|x: i64| !x),
        (_, UnaryOp::Neg) => pointwise!(|x: i64| x.wrapping_neg()),
        (_, UnaryOp::Abs) if dtype.is_signed() => pointwise!(|x: i64| x.wrapping_abs()),
        (_, UnaryOp::Sign) if dtype.is_signed() => pointwise!(|x: i64| x.signum()),
        (_, UnaryOp::Abs) => pointwise!(|x: u64| x),
        (_, UnaryOp::Sign) => pointwise!(|x: u64| x.min(1)),
        _ => unreachable!("{op:?} takes floats only"),
    }
}

/// The loop of a function of two numbers. A narrow integer's result has yet to be [wrapped](wrap).
pub(super) fn binary(op: BinaryOp, dtype: DType) -> Loop {
    macro_rules! by_sign {
        (|$a:ident, $b:ident| $body:expr) => {
            if dtype.is_signed() {
                pointwise!(|$a: i64, $b: i64| $body)
            } else {
                pointwise!(|$a: u64, $b: u64| $body)
            }
        };
    }
    match (Class::of(dtype), op) {
        (Class::Single, _) => single_binary(op),
        (Class::Double, _) => double_binary(op),
        (_, BinaryOp::Add) => pointwise!(|a: i64, b: i64| a.wrapping_add(b)),
        (_, BinaryOp::Sub) => pointwise!(|a: i64, b: i64| a.wrapping_sub(b)),
        (_, BinaryOp::Mul) => pointwise!(|a: i64, b: i64| a.wrapping_mul(b)),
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
        (_, BinaryOp::And) => pointwise!(|a: u64, b: u64| a & b),
        (_, BinaryOp::Or) => pointwise!(|a: u64, b: u64| a | b),
        (_, BinaryOp::Xor) => pointwise!(|a: u64, b: u64| a ^ b),
        (_, BinaryOp::ShiftLeft) => pointwise!(|a: u64, b: u64| a.unbounded_shl(b.min(64) as u32)),
        (_, BinaryOp::ShiftRight) => by_sign!(|a, b| a.unbounded_shr(u32::try_from(b).unwrap_or(64))),
        (_, BinaryOp::Equal) => pointwise!(|a: u64, b: u64| mask(a == b)),
        (_, BinaryOp::NotEqual) => pointwise!(|a: u64, b: u64| mask(a != b)),
        (_, BinaryOp::Less) => by_sign!(|a, b| mask(a < b)),
        (_, BinaryOp::LessEqual) => by_sign!(|a, b| mask(a <= b)),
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

/// The loop that brings a 64-bit integer into the range of `dtype`, if that is a narrower integer.
pub(super) fn wrap(dtype: DType) -> Option<Loop> {
    Some(match dtype {
        DType::U8 => pointwise!(|x: i64| i64::from(x as u8)),
        DType::U16 => pointwise!(|x: i64| i64::from(x as u16)),
        DType::U32 => pointwise!(|x: i64| i64::from(x as u32)),
        DType::I8 => pointwise!(|x: i64| i64::from(x as i8)),
        DType::I16 => pointwise!(|x: i64| i64::from(x as i16)),
        DType::I32 => pointwise!(|x: i64| i64::from(x as i32)),
        _ => return None,
    })
}

/// The loop of a cast from `f64` to a number.
pub(super) fn from_double(dtype: DType) -> Loop {
    match dtype {
        DType::U8 => pointwise!(|x: f64| i64::from(x as u8)),
        DType::U16 => pointwise!(|x: f64| i64::from(x as u16)),
        DType::U32 => pointwise!(|x: f64| i64::from(x as u32)),
        DType::U64 => pointwise!(|x: f64| x as u64),
        DType::I8 => pointwise!(|x: f64| i64::from(x as i8)),
        DType::I16 => pointwise!(|x: f64| i64::from(x as i16)),
        DType::I32 => pointwise!(|x: f64| i64::from(x as i32)),
        DType::I64 => pointwise!(|x: f64| x as i64),
        DType::F16 => pointwise!(|x: f64| half::f16::from_f64(x).to_f32()),
        DType::BF16 => pointwise!(|x: f64| half::bf16::from_f64(x).to_f32()),
        DType::F32 => pointwise!(|x: f64| x as f32),
        _ => unreachable!("a cast to {dtype} needs no loop of its own"),
    }
}

/// The loop that counts from its first input, by the second along the rows and the third along the lanes.
///
/// # Safety
/// The inputs are three uniform integers, and the output is of integers.
pub(super) unsafe fn count(operands: &Operands) {
    let Operands { out, inputs: [first, row_stride, lane_stride], rows, width } = *operands;
    // SAFETY: the caller's promise.
    unsafe {
        let [first, row_stride, lane_stride] =
            [first, row_stride, lane_stride].map(|view| *view.at::<i64>(0, 0));
        for row in 0..rows {
            let start = first.wrapping_add(row_stride.wrapping_mul(row as i64));
            for lane in 0..width {
                *out.at(row, lane) = start.wrapping_add(lane_stride.wrapping_mul(lane as i64));
            }
        }
    }
}

/// The loop of running sums along the lanes, of `f64` or of integers.
pub(super) fn cumulative_sum(class: Class) -> Loop {
    unsafe fn run<T: Copy + std::ops::Add<Output = T>>(operands: &Operands) {
        let Operands { out, inputs: [input, ..], rows, width } = *operands;
        for row in 0..rows {
            // SAFETY: the caller's promise; a tile has at least one lane.
            unsafe {
                let mut sum: T = *input.at(row, 0);
                *out.at(row, 0) = sum;
                for lane in 1..width {
                    sum = sum + *input.at(row, lane);
                    *out.at(row, lane) = sum;
                }
            }
        }
    }
    if class == Class::Double { run::<f64> } else { run::<std::num::Wrapping<i64>> }
}

/// The loop that ranks the lanes of its first input, which is `f64` or a 64-bit integer. Its other
/// inputs are how many of the best to put first, in order, and whether the largest is best.
pub(super) fn rank(dtype: DType) -> Loop {
    unsafe fn run<T: Copy + PartialOrd>(operands: &Operands) {
        let Operands { out, inputs: [input, count, largest], rows, width } = *operands;
        // SAFETY: the caller's promise.
        let (count, largest) = unsafe { (*count.at::<i64>(0, 0) as usize, *largest.at::<u32>(0, 0) != 0) };
        for row in 0..rows {
            let order = |&a: &i64, &b: &i64| {
                // SAFETY: `a` and `b` are lanes of the tile.
                let [x, y] = [a, b].map(|lane| unsafe { *input.at::<T>(row, lane as usize) });
                let is_nan = |x: T| x.partial_cmp(&x).is_none();
                let ascending = x.partial_cmp(&y).unwrap_or_else(|| is_nan(x).cmp(&is_nan(y)));
                Ordering::then(if largest { ascending.reverse() } else { ascending }, a.cmp(&b))
            };
            // SAFETY: the output's lanes are contiguous, and overlap no input.
            let lanes = unsafe { std::slice::from_raw_parts_mut(out.at::<i64>(row, 0), width) };
            lanes.iter_mut().zip(0..).for_each(|(lane, position)| *lane = position);
            lanes.select_nth_unstable_by(count - 1, order);
            lanes[..count].sort_unstable_by(order);
        }
    }
    match dtype {
        DType::F64 => run::<f64>,
        DType::U64 => run::<u64>,
        _ => run::<i64>,
    }
}
