//! Vectors as plain arrays, for any processor. The compiler maps them to what SIMD it may assume.

use super::{Vector, Words, each, methods, operators, unsafe_methods};

/// Tests may build these with AVX-512's lanes and registers, to reach its tile shapes on any processor.
const IS_WIDE: bool = option_env!("FUSEGRAPH_TEST_WIDE").is_some();

type Lanes = [f32; Portable::LANES];

#[derive(Clone, Copy)]
pub struct Portable(Lanes);

#[inline(always)]
fn zip(a: Lanes, b: Lanes, f: impl Fn(f32, f32) -> f32) -> Lanes {
    each!(a, b => f(a, b))
}

#[inline(always)]
fn mask(set: bool) -> f32 {
    f32::from_bits(if set { !0 } else { 0 })
}

operators!(Portable, |a, b|
    Add::add => zip(a, b, |a, b| a + b),
    Sub::sub => zip(a, b, |a, b| a - b),
    Mul::mul => zip(a, b, |a, b| a * b),
    Div::div => zip(a, b, |a, b| a / b),
    BitAnd::bitand => zip(a, b, |a, b| f32::from_bits(a.to_bits() & b.to_bits())),
    BitOr::bitor => zip(a, b, |a, b| f32::from_bits(a.to_bits() | b.to_bits())),
    BitXor::bitxor => zip(a, b, |a, b| f32::from_bits(a.to_bits() ^ b.to_bits())),
);

// SAFETY: it is an array of at most 16 floats.
unsafe impl Words for Portable {}

impl Vector for Portable {
    const LANES: usize = if IS_WIDE { 16 } else { 4 };
    const REGISTERS: usize = if IS_WIDE { 32 } else { 16 };

    unsafe_methods! {
        fn splat(value: f32) -> Self => Self([value; Self::LANES]);
        fn load(source: *const f32) -> Self => Self(*source.cast());
        fn store(self, target: *mut f32) => *target.cast() = self.0;
    }

    methods! {
        mul_add(a, b, c) => zip(zip(a, b, |a, b| a * b), c, |product, c| product + c),
        sqrt(a) => a.map(f32::sqrt),
        floor(a) => a.map(f32::floor),
        round(a) => a.map(f32::round_ties_even),
        at_least(a, bound) => zip(a, bound, |a, bound| if a < bound { bound } else { a }),
        at_most(a, bound) => zip(a, bound, |a, bound| if a > bound { bound } else { a }),
        scale(a, exponent) => zip(a, exponent, |a, exponent| libm::scalbnf(a, exponent as i32)),
        equal(a, b) => zip(a, b, |a, b| mask(a == b)),
        less(a, b) => zip(a, b, |a, b| mask(a < b)),
        less_equal(a, b) => zip(a, b, |a, b| mask(a <= b)),
    }

    #[inline(always)]
    fn select(self, set: Self, clear: Self) -> Self {
        (self & set) | (self.not() & clear)
    }

    #[inline(always)]
    fn exchange(self, distance: usize) -> Self {
        Self(std::array::from_fn(|lane| self.0[lane ^ distance]))
    }
}
