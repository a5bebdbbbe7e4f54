//! Floating-point formats and rounding modes. Every format passes through `f64`.

use crate::ptx::{Class, Type};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
    NearestAway,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn parse(word: &str) -> Option<Self> {
        Some(match word {
            "rn" => Self::NearestEven,
            "rna" => Self::NearestAway,
            "rz" => Self::Zero,
            "rm" => Self::Down,
            "rp" => Self::Up,
            _ => return None,
        })
    }

    #[inline(always)]
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::NearestEven => value.round_ties_even(),
            Self::NearestAway => value.round(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }

    /// Whether this mode takes an inexact result of the given sign toward zero.
    fn shrinks(self, value: f64) -> bool {
        self == Self::Zero || self == if value < 0.0 { Self::Up } else { Self::Down }
    }
}

/// A real number, as the nearest `f64` and a residue with the sign of what that lacks.
#[derive(Clone, Copy)]
pub struct Real {
    pub nearest: f64,
    pub residue: f64,
}

impl From<f64> for Real {
    fn from(nearest: f64) -> Self {
        Self { nearest, residue: 0.0 }
    }
}

impl Real {
    pub fn sum(a: f64, b: f64) -> Self {
        let nearest = a + b;
        let from_b = nearest - a;
        Self { nearest, residue: (a - (nearest - from_b)) + (b - from_b) }
    }

    pub fn product(a: f64, b: f64) -> Self {
        Self { nearest: a * b, residue: a.mul_add(b, -(a * b)) }
    }

    /// `a * b + c`, with the residue by Boldo and Muller's method.
    pub fn fused(a: f64, b: f64, c: f64) -> Self {
        let (nearest, product) = (a.mul_add(b, c), Self::product(a, b));
        let low = Self::sum(c, product.residue);
        let high = Self::sum(product.nearest, low.nearest);
        Self { nearest, residue: ((high.nearest - nearest) + high.residue) + low.residue }
    }

    pub fn quotient(a: f64, b: f64) -> Self {
        Self { nearest: a / b, residue: (a / b).mul_add(-b, a) * b.signum() }
    }

    pub fn root(a: f64) -> Self {
        Self { nearest: a.sqrt(), residue: a.sqrt().mul_add(-a.sqrt(), a) }
    }

    /// The `f64` on the other side of an inexact number.
    fn neighbour(self) -> Option<f64> {
        match self.residue {
            _ if !self.nearest.is_finite() => None,
            residue if residue > 0.0 => Some(self.nearest.next_up()),
            residue if residue < 0.0 => Some(self.nearest.next_down()),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Half,
    Brain,
    Tensor,
    Single,
    Double,
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Widens the half in the low bits, with no branch and no subnormal arithmetic.
#[inline(always)]
fn half_to_single(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    let widened = match magnitude {
        0..0x400 => (magnitude as i32 as f32 / (1 << 24) as f32).to_bits(),
        0x7c00.. => magnitude << 13 | 0x7f80_0000,
        _ => (magnitude << 13) + (112 << 23),
    };
    f32::from_bits(widened | (bits & 0x8000) << 16)
}

impl Format {
    pub fn of(element: Type) -> Self {
        match (element.class, element.bits) {
            (Class::BrainFloat, _) => Self::Brain,
            (Class::TensorFloat, _) => Self::Tensor,
            (_, 16) => Self::Half,
            (_, 32) => Self::Single,
            _ => Self::Double,
        }
    }

    /// The bits after the point, and the largest exponent.
    #[inline(always)]
    fn shape(self) -> (i32, i32) {
        match self {
            Self::Half => (10, 15),
            Self::Brain => (7, 127),
            Self::Tensor => (10, 127),
            Self::Single => (23, 127),
            Self::Double => (52, 1023),
        }
    }

    #[inline(always)]
    pub fn largest(self) -> f64 {
        let (fraction_bits, exponent) = self.shape();
        (2.0 - power_of_two(-fraction_bits)) * power_of_two(exponent)
    }

    /// Zero in place of a subnormal number.
    #[inline(always)]
    pub fn flush(self, value: f64) -> f64 {
        if value.abs() < power_of_two(1 - self.shape().1) { 0f64.copysign(value) } else { value }
    }

    /// The value in the low bits, for formats that fit in an `f32`.
    #[inline(always)]
    pub fn to_single(self, bits: u32) -> f32 {
        match self {
            Self::Half => half_to_single(bits),
            Self::Brain => f32::from_bits(bits << 16),
            Self::Tensor => f32::from_bits(bits & !0x1fff),
            Self::Single | Self::Double => f32::from_bits(bits),
        }
    }

    #[inline(always)]
    pub fn decode(self, bits: u64) -> f64 {
        if self == Self::Double { f64::from_bits(bits) } else { self.to_single(bits as u32).into() }
    }

    /// The bits of a value that the format holds exactly.
    #[inline(always)]
    pub fn encode(self, value: f64) -> u64 {
        let single = if value.is_nan() { 0x7fff_ffff } else { (value as f32).to_bits() };
        let magnitude = match value.abs() {
            small if small < power_of_two(-14) => (small * power_of_two(24)) as u32,
            finite if finite.is_finite() => ((single & 0x7fff_ffff) >> 13).wrapping_sub(112 << 10),
            _ => single >> 13 & 0x7fff,
        };
        match self {
            Self::Half => (single >> 16 & 0x8000 | magnitude).into(),
            Self::Brain => (single >> 16).into(),
            Self::Tensor | Self::Single => single.into(),
            Self::Double => value.to_bits(),
        }
    }

    /// The number of this format that `real` rounds to.
    #[inline(always)]
    pub fn round(self, real: Real, rounding: Rounding) -> f64 {
        let Real { nearest, .. } = real;
        if self == Self::Double {
            return match (real.neighbour(), rounding) {
                (None, _) | (_, Rounding::NearestEven | Rounding::NearestAway) => nearest,
                (Some(other), _) if (other.abs() < nearest.abs()) == rounding.shrinks(nearest) => other,
                _ => nearest,
            };
        }
        // Rounding to odd first makes the second rounding as good as a single one.
        let value = real.neighbour().filter(|_| nearest.to_bits() & 1 == 0).unwrap_or(nearest);
        let (fraction_bits, largest_exponent) = self.shape();
        let exponent = (value.to_bits() >> 52 & 0x7ff) as i32 - 1023;
        let unit = exponent.max(1 - largest_exponent) - fraction_bits;
        match rounding.to_integer(value * power_of_two(-unit)) * power_of_two(unit) {
            rounded if rounded.abs() <= self.largest() || !value.is_finite() => rounded,
            _ if rounding.shrinks(value) => self.largest().copysign(value),
            _ => f64::INFINITY.copysign(value),
        }
    }
}
