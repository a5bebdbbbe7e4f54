//! Transcendental functions of vectors.
//!
//! The coefficients are minimax fits for relative error. Each function gives NaN for NaN and its
//! exact limit at either infinity; the odd ones keep the sign of zero.

use super::Vector;

/// `Σ coefficients[i] * x^i`.
#[inline(always)]
fn polynomial<V: Vector, const TERMS: usize>(x: V, coefficients: [f32; TERMS]) -> V {
    let mut sum = x.constant(coefficients[TERMS - 1]);
    for term in 1..TERMS {
        sum = sum.mul_add(x, x.constant(coefficients[TERMS - 1 - term]));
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
fn saturating<V: Vector, const TERMS: usize>(x: V, limit: f32, p: [f32; TERMS], q: [f32; TERMS]) -> V {
    let (magnitude, one) = (x.abs(), x.constant(1.0));
    let square = x * x;
    let ratio = divide(magnitude * polynomial(square, p), polynomial(square, q)).at_most(one);
    x.constant(limit).less_equal(magnitude).select(one, ratio) | (x & x.constant(-0.0))
}

/// Within a relative 1.5e-7 of the true value, where that is a normal number.
#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    // ln 2 in two parts, the first so short that its product with the exponent is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = x.at_least(x.constant(-105.0)).at_most(x.constant(89.0));
    let exponent = (x * x.constant(std::f32::consts::LOG2_E)).round();
    let rest = exponent.mul_add(x.constant(-LN_2[1]), exponent.mul_add(x.constant(-LN_2[0]), x));
    polynomial(rest, [1.0, 1.0, 0.499_999_94, 0.166_665_21, 0.041_668_39, 0.008_368_736, 0.001_381_455_9])
        .scale(exponent)
}

/// Within a relative 2.5e-7 of the true value, where that is a normal number.
#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    let one = x.constant(1.0);
    divide(one, one + exp(x.neg()))
}

/// Within a relative 5e-7 of the true value.
#[inline(always)]
pub fn tanh<V: Vector>(x: V) -> V {
    let p = [1.0, 0.133_810_22, 0.003_495_584, 2.060_901_9e-5, 1.335_458_3e-8];
    let q = [1.0, 0.467_143_4, 0.025_876_965, 3.285_628_3e-4, 7.776_524e-7];
    saturating(x, 9.0, p, q)
}

/// Within a relative 5e-7 of the true value.
#[inline(always)]
pub fn erf<V: Vector>(x: V) -> V {
    let slope = std::f32::consts::FRAC_2_SQRT_PI;
    let p = [slope, 0.190_407_71, 0.052_748_892, 0.003_765_671_7, 2.848_842e-4, 2.050_081e-6];
    let q = [1.0, 0.502_077_16, 0.114_109_63, 0.014_969_326, 0.001_162_549_4, 3.809_172_6e-5];
    saturating(x, 3.92, p, q)
}
