//! Branch-free scalar functions, for loops that the compiler vectorises.
//!
//! The transcendental ones take an `f32` to `f64`, reduce its range, and sum a Taylor series there, which leaves the
//! result within one unit in the last place. Each gives NaN outside its usual domain, where libm takes over.

use std::f64::consts::{FRAC_1_PI, FRAC_1_SQRT_2, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, SQRT_2};

/// Adding this rounds a number below 2^51 to an integer, which is then in the lowest bits.
const ROUNDER: f64 = (3_u64 << 51) as f64;
/// Angles up to this size are reduced exactly enough.
const MAX_ANGLE: f64 = (1 << 26) as f64;

/// `Σ x^i / divisors[i]`.
#[inline(always)]
fn series<const TERMS: usize>(x: f64, divisors: [f64; TERMS]) -> f64 {
    let mut sum = 1.0 / divisors[TERMS - 1];
    for term in (0..TERMS - 1).rev() {
        sum = sum * x + 1.0 / divisors[term];
    }
    sum
}

#[inline(always)]
fn provided(holds: bool, value: f64) -> f32 {
    if holds { value as f32 } else { f32::NAN }
}

/// `e^x` as `scale * (1 + excess)`, for any `x` whose result an `f32` can tell from that of ±200.
#[inline(always)]
fn split_exp(x: f64) -> (f64, f64) {
    let x = x.clamp(-200.0, 200.0);
    let shifted = x * LOG2_E + ROUNDER;
    let rest = x - (shifted - ROUNDER) * LN_2;
    let scale = f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52);
    (scale, rest * series(rest, [1.0, 2.0, 6.0, 24.0, 120.0, 720.0, 5040.0, 40320.0]))
}

#[inline(always)]
pub fn expm1(x: f32) -> f32 {
    let (scale, excess) = split_exp(x.into());
    ((scale * excess + (scale - 1.0)) as f32).copysign(x)
}

/// Of a normal number above 0.
#[inline(always)]
fn wide_log(x: f64) -> f64 {
    // The exponent that leaves a fraction from √½ to √2.
    let exponent = x.to_bits().wrapping_add(1.0_f64.to_bits() - FRAC_1_SQRT_2.to_bits()) >> 52;
    let fraction = f64::from_bits(x.to_bits().wrapping_sub(exponent.wrapping_sub(1023) << 52));
    let ratio = (fraction - 1.0) / (fraction + 1.0);
    let exponent = f64::from_bits(ROUNDER.to_bits() + exponent) - (ROUNDER + 1023.0);
    exponent * LN_2 + 2.0 * ratio * series(ratio * ratio, [1.0, 3.0, 5.0, 7.0, 9.0, 11.0])
}

#[inline(always)]
pub fn log(x: f32) -> f32 {
    provided((x > 0.0) & (x < f32::INFINITY), wide_log(x.into()))
}

#[inline(always)]
pub fn log1p(x: f32) -> f32 {
    let wide = f64::from(x);
    provided((x > -1.0) & (x < f32::INFINITY), if x.abs() < 1e-8 { wide } else { wide_log(1.0 + wide) })
}

#[inline(always)]
pub fn pow(base: f32, exponent: f32) -> f32 {
    let (size, exponent) = (f64::from(base.abs()), f64::from(exponent));
    let (scale, excess) = split_exp(exponent * if size == 0.0 { f64::NEG_INFINITY } else { wide_log(size) });
    let shifted = exponent + ROUNDER;
    let is_whole = shifted - ROUNDER == exponent;
    let sign = f64::from(base).to_bits() & shifted.to_bits() << 63;
    let is_usual = (base.is_sign_positive() | is_whole) & (size < f64::INFINITY) & (exponent.abs() < 1e9);
    provided(is_usual, f64::from_bits((scale * excess + scale).to_bits() | sign))
}

/// The sine of `x + turns * π`.
#[inline(always)]
fn shifted_sin(x: f64, turns: f64) -> f64 {
    // π in three parts, the first two so short that their products with the multiple are exact.
    const PI: [f64; 3] =
        [52_707_178.0 / (1 << 24) as f64, 35_788_428.0 / (1_u64 << 50) as f64, 1.224_646_799_147_353_2e-16];
    let shifted = (x * FRAC_1_PI + turns) + ROUNDER;
    let multiple = (shifted - ROUNDER) - turns;
    let rest = x - multiple * PI[0] - multiple * PI[1] - multiple * PI[2];
    let sine =
        rest * series(rest * rest, [1.0, -6.0, 120.0, -5040.0, 362_880.0, -39_916_800.0, 6_227_020_800.0]);
    f64::from_bits(sine.to_bits() ^ shifted.to_bits() << 63)
}

#[inline(always)]
pub fn sin(x: f32) -> f32 {
    provided(f64::from(x).abs() < MAX_ANGLE, shifted_sin(x.into(), 0.0))
}

#[inline(always)]
pub fn cos(x: f32) -> f32 {
    provided(f64::from(x).abs() < MAX_ANGLE, shifted_sin(x.into(), 0.5))
}

#[inline(always)]
pub fn tan(x: f32) -> f32 {
    provided(f64::from(x).abs() < MAX_ANGLE, shifted_sin(x.into(), 0.0) / shifted_sin(x.into(), 0.5))
}

#[inline(always)]
pub fn atan(x: f32) -> f32 {
    let size = f64::from(x.abs());
    let (start, above, below) = match (size > SQRT_2 + 1.0, size > SQRT_2 - 1.0) {
        (true, _) => (FRAC_PI_2, -1.0, size),
        (_, true) => (FRAC_PI_4, size - 1.0, size + 1.0),
        _ => (0.0, size, 1.0),
    };
    let rest = above / below;
    let angle = start + rest * series(rest * rest, [1.0, -3.0, 5.0, -7.0, 9.0, -11.0, 13.0, -15.0, 17.0]);
    (angle as f32).copysign(x)
}

/// The difference of the exponent biases of `f32` and `f16`, in an `f32`'s exponent field.
const REBIAS: u32 = (127 - 15) << 23;
/// The least normal `f16`.
const MIN_HALF: f32 = 1.0 / (1 << 14) as f32;

/// The value of an `f16`'s bits.
#[inline(always)]
pub fn from_half(bits: u16) -> f32 {
    let (sign, fields) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff) << 13);
    let size = match fields >> 23 {
        0 => (f32::from_bits(fields | MIN_HALF.to_bits()) - MIN_HALF).to_bits(),
        31 => fields + 2 * REBIAS,
        _ => fields + REBIAS,
    };
    f32::from_bits(sign | size)
}

/// The bits of the nearest `f16`, with ties to even.
#[inline(always)]
pub fn to_half(x: f32) -> u16 {
    let size = x.abs();
    // The last place of 0.5 is that of a subnormal `f16`, so the addition rounds.
    let subnormal = (size + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
    let normal = size.to_bits().wrapping_sub(REBIAS).wrapping_add(0xfff + (size.to_bits() >> 13 & 1)) >> 13;
    let finite = if size < MIN_HALF { subnormal } else { normal.min(0x7c00) };
    (x.to_bits() >> 16 & 0x8000 | if x.is_nan() { 0x7e00 | x.to_bits() >> 13 & 0x3ff } else { finite }) as u16
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    /// Floats of every sign and exponent.
    fn floats() -> impl Iterator<Item = f32> {
        (0..=u32::MAX).step_by(4099).map(f32::from_bits).chain([-0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY])
    }

    fn is_close(got: f32, exact: f64) -> bool {
        got.to_bits().abs_diff((exact as f32).to_bits()) <= 1
    }

    #[test]
    fn functions_are_within_one_unit_in_the_last_place() {
        type Case = (fn(f32) -> f32, fn(f64) -> f64);
        let cases: [Case; 7] = [
            (expm1, f64::exp_m1),
            (log, f64::ln),
            (log1p, f64::ln_1p),
            (sin, f64::sin),
            (cos, f64::cos),
            (tan, f64::tan),
            (atan, f64::atan),
        ];
        for (number, (fast, exact)) in cases.into_iter().enumerate() {
            let near_zeros = (1..100_000).map(|turns| (f64::from(turns) * FRAC_PI_2) as f32);
            for x in floats().chain(near_zeros) {
                let may_decline = !(1e-30..1e7).contains(&x);
                assert!(
                    is_close(fast(x), exact(x.into())) || may_decline && fast(x).is_nan(),
                    "function {number} at {x:e}"
                );
            }
        }
    }

    #[test]
    fn powers_are_too_and_whole_ones_are_exact() {
        for (base, exponent) in
            floats().step_by(7).flat_map(|base| [-3.0, -0.5, 0.0, 0.3, 2.0, 5.0, 80.5].map(|it| (base, it)))
        {
            let (got, may_decline) = (pow(base, exponent), !(base > 0.0 && base.is_finite()));
            assert!(
                is_close(got, f64::from(base).powf(exponent.into())) || may_decline && got.is_nan(),
                "{base:e}^{exponent}"
            );
        }
        assert_eq!(
            [pow(2.0, 10.0), pow(-3.0, 5.0), pow(10.0, 7.0), pow(49.0, 0.5)],
            [1024.0, -243.0, 1e7, 7.0]
        );
    }

    #[test]
    fn halves_convert_as_the_standard_says() {
        let agree = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        assert!((0..=u16::MAX).all(|bits| agree(from_half(bits), f16::from_bits(bits).to_f32())));
        let ties = (0..0x7c00).map(|bits| (from_half(bits) + from_half(bits + 1)) / 2.0).chain([65520.0]);
        assert!(floats().chain(ties).all(|x| agree(from_half(to_half(x)), f16::from_f32(x).to_f32())));
    }
}
