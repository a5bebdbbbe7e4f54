//! What is known of a value before any run: how large it is, and how far rounding can have moved it.
//!
//! Inputs are small multiples of a power of two, so most sums and products of them are exact in any
//! order and must match bit for bit. Only such values may reach a comparison, a cast to an integer or
//! any other step function. The rest carry a bound on their error, which is the test's tolerance.

use fusegraph::{DType, Precision};

/// The largest magnitude of a value, which `f16` holds.
const MAX_MAGNITUDE: f64 = 30_000.0;
/// The largest error of a value. Most elements are about 1, so more could hide a fault.
const MAX_ERROR: f64 = 0.05;

/// How finely a back end may store the values of a float type.
#[derive(Clone, Copy)]
pub struct Format {
    /// Every whole number up to this is exact.
    whole: f64,
    /// The error of one op, as a share of its result.
    pub unit: f64,
}

impl Format {
    pub const EXACT: Self = Self { whole: f64::INFINITY, unit: 0.0 };

    pub fn of(dtype: DType, precision: Precision) -> Self {
        // In 32 and 64 bits, functions such as `exp` may be off by a few units in the last place.
        let (bits, slack) = match (dtype, precision) {
            (DType::F64, _) => (53, 64.0),
            (DType::BF16, _) | (_, Precision::BF16) => (8, 1.5),
            (DType::F16, _) | (_, Precision::F16 | Precision::TF32) => (11, 1.5),
            _ => (24, 16.0),
        };
        Self { whole: 2_f64.powi(bits), unit: slack / 2_f64.powi(bits) }
    }

    /// Of a sum of up to `count` values, in any order and in 32 bits at least.
    pub fn of_sum(count: usize) -> Self {
        Self { whole: 2_f64.powi(24), unit: count as f64 / 2_f64.powi(24) }
    }

    /// Of one rounding after another.
    pub fn then(self, other: Self) -> Self {
        Self { whole: self.whole.min(other.whole), unit: self.unit + other.unit }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// No finite element is larger.
    pub magnitude: f64,
    /// How far a finite element can be from what exact arithmetic gives.
    pub error: f64,
    /// With no error, every finite element is a multiple of this power of two.
    pub grain: f64,
    /// Whether there can be a NaN or an infinity. Where they are never depends on rounding.
    pub special: bool,
}

impl Bounds {
    /// Integers and bools are always exact, however large.
    pub const INTEGER: Self = Self::whole(0.0);

    pub const fn whole(magnitude: f64) -> Self {
        Self { magnitude, error: 0.0, grain: 1.0, special: false }
    }

    pub fn is_exact(self) -> bool {
        self.error == 0.0
    }

    /// Whether a fault would show in a value with these bounds.
    pub fn is_sharp(self) -> bool {
        self.magnitude <= MAX_MAGNITUDE && self.error <= MAX_ERROR
    }

    /// Whether every value with the bounds `other` is exact, and has these bounds too.
    pub fn covers(self, other: Self) -> bool {
        let is_within = other.magnitude <= self.magnitude && other.grain >= self.grain;
        is_within && other.is_exact() && other.special <= self.special
    }

    /// After rounding to `format`, which changes nothing if it holds every multiple of the grain.
    pub fn rounded(self, format: Format) -> Self {
        let fits = self.is_exact() && self.grain >= 1e-4 && self.magnitude <= self.grain * format.whole;
        if fits { self } else { self.off_by(self.magnitude * format.unit) }
    }

    /// With more error. The least there is covers what underflows in 16 bits.
    pub fn off_by(self, error: f64) -> Self {
        Self { error: self.error + error.max(1e-7), ..self }
    }

    pub fn special_if(self, special: bool) -> Self {
        Self { special: self.special || special, ..self }
    }

    /// Of a value that takes each element from one of two.
    pub fn either(self, other: Self) -> Self {
        Self {
            magnitude: self.magnitude.max(other.magnitude),
            error: self.error.max(other.error),
            grain: self.grain.min(other.grain),
            special: self.special || other.special,
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            magnitude: self.magnitude + other.magnitude,
            error: self.error + other.error,
            ..self.either(other)
        }
    }

    /// `None` where an infinity could meet a factor whose sign depends on rounding.
    pub fn times(self, other: Self) -> Option<Self> {
        let is_sound = (!self.special || other.is_exact()) && (!other.special || self.is_exact());
        is_sound.then_some(Self {
            magnitude: self.magnitude * other.magnitude,
            error: self.error * other.magnitude + other.error * (self.magnitude + self.error),
            grain: self.grain * other.grain,
            special: self.special || other.special,
        })
    }

    /// Of a sum of up to `count` such values.
    pub fn summed(self, count: usize) -> Self {
        let terms = count.max(1) as f64;
        Self { magnitude: terms * self.magnitude, error: terms * self.error, ..self }
            .rounded(Format::of_sum(count))
    }

    /// Of a function that is computed inexactly, never exceeds `magnitude` and is never steeper than `slope`.
    pub fn through(self, magnitude: f64, slope: f64) -> Self {
        Self { magnitude, error: slope * self.error, ..self }.off_by(0.0)
    }
}
