//! Transcendental functions of vectors.
//!
//! The coefficients are minimax fits for relative error. Each function gives NaN for NaN and its
//! exact limit at either infinity; the odd ones keep the sign of zero.
//!
//! Each is a long chain of dependent instructions, so it takes several vectors and works on them in step.

use super::{Vector, each};

/// `Σ coefficients[i] * x^i`.
#[inline(always)]
fn polynomial<V: Vector, const N: usize, const TERMS: usize>(
    x: [V; N],
    coefficients: [f32; TERMS],
) -> [V; N] {
    let mut sum = [x[0].constant(coefficients[TERMS - 1]); N];
    for term in 1..TERMS {
        sum = each!(sum, x => sum.mul_add(x, x.constant(coefficients[TERMS - 1 - term])));
    }
    sum
}

/// The quotient by a divisor of 1 or more.
#[inline(always)]
fn divide<V: Vector>(dividend: V, divisor: V) -> V {
    dividend.quotient(divisor, divisor.rough_reciprocal())
}

/// `x * P(x²) / Q(x²)`, an odd function that rounds to ±1 from `limit` on.
#[inline(always)]
fn saturating<V: Vector, const N: usize, const TERMS: usize>(
    x: [V; N],
    limit: f32,
    [p, q]: [[f32; TERMS]; 2],
) -> [V; N] {
    let (square, one) = (each!(x => x * x), x[0].constant(1.0));
    let (q, p) = (polynomial(square, q), polynomial(square, p));
    let ratio = each!(x, p, q => divide(x.abs() * p, q));
    each!(x, ratio => x.constant(limit).less_equal(x.abs()).select(one, ratio.at_most(one)) | (x & x.constant(-0.0)))
}

/// `e^x` as a number near 1, and the power of two to multiply it by. `x` counts as `min` if it is lower.
#[inline(always)]
fn split_exp<V: Vector, const N: usize>(x: [V; N], min: f32) -> [[V; N]; 2] {
    // ln 2 in two parts, the first so short that its product with the exponent is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = each!(x => x.at_least(x.constant(min)).at_most(x.constant(89.0)));
    let exponent = each!(x => (x * x.constant(std::f32::consts::LOG2_E)).round());
    let rest = each!(x, exponent => exponent.mul_add(x.constant(-LN_2[0]), x));
    let rest = each!(rest, exponent => exponent.mul_add(rest.constant(-LN_2[1]), rest));
    let terms = [1.0, 1.0, 0.499_999_94, 0.166_665_21, 0.041_668_39, 0.008_368_736, 0.001_381_455_9];
    [polynomial(rest, terms), exponent]
}

/// Within a relative 1.5e-7 of the true value, where that is a normal number.
#[inline(always)]
pub fn exp<V: Vector, const N: usize>(x: [V; N]) -> [V; N] {
    let [fraction, exponent] = split_exp(x, -105.0);
    each!(fraction, exponent => fraction.scale(exponent))
}

/// A faster [`exp`], which may give 0 for a subnormal number, and infinity for one whose reciprocal is subnormal.
#[inline(always)]
pub fn exp_of_normal<V: Vector, const N: usize>(x: [V; N]) -> [V; N] {
    let [fraction, exponent] = split_exp(x, V::MIN_LOGARITHM);
    each!(fraction, exponent => fraction.scale_to_normal(exponent))
}

/// Within a relative 2.5e-7 of the true value, where that is a normal number.
#[inline(always)]
pub fn sigmoid<V: Vector, const N: usize>(x: [V; N]) -> [V; N] {
    let (odds, one) = (exp_of_normal(each!(x => x.neg())), x[0].constant(1.0));
    each!(odds => divide(one, one + odds))
}

/// Within a relative 5e-7 of the true value.
#[inline(always)]
pub fn tanh<V: Vector, const N: usize>(x: [V; N]) -> [V; N] {
    let p = [1.0, 0.133_810_22, 0.003_495_584, 2.060_901_9e-5, 1.335_458_3e-8];
    let q = [1.0, 0.467_143_4, 0.025_876_965, 3.285_628_3e-4, 7.776_524e-7];
    saturating(x, 9.0, [p, q])
}

/// Within a relative 5e-7 of the true value.
#[inline(always)]
pub fn erf<V: Vector, const N: usize>(x: [V; N]) -> [V; N] {
    let slope = std::f32::consts::FRAC_2_SQRT_PI;
    let p = [slope, 0.190_407_71, 0.052_748_892, 0.003_765_671_7, 2.848_842e-4, 2.050_081e-6];
    let q = [1.0, 0.502_077_16, 0.114_109_63, 0.014_969_326, 0.001_162_549_4, 3.809_172_6e-5];
    saturating(x, 3.92, [p, q])
}
