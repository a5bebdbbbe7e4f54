//! What is known of a value's derivatives before any run, from which the bounds of a gradient follow.

use crate::bounds::{Bounds, Format};

/// How a value changes with the float leaves of its graph.
#[derive(Clone, Copy)]
pub struct Slope {
    /// Of the sum, over the value's elements, of the sizes of their derivatives by any one element of a leaf.
    total: Bounds,
    /// How the way back to the leaves rounds: its coarsest format, with the errors of all its steps.
    format: Format,
    /// A bit for each leaf that it depends on.
    pub leaves: u64,
}

impl Slope {
    pub const FLAT: Self = Self { total: Bounds::whole(0.0), format: Format::EXACT, leaves: 0 };
    /// Of a value whose gradient may be NaN, or may have a step where rounding decides the side.
    pub const UNKNOWN: Self =
        Self { total: Bounds { special: true, ..Bounds::whole(1.0) }, format: Format::EXACT, leaves: 0 };

    pub fn of_leaf(number: usize) -> Self {
        Self { total: Bounds::whole(1.0), leaves: 1 << number, ..Self::FLAT }
    }

    /// After a step that multiplies by `factor`. It counts as 1 at least, so that no part of the way
    /// back is larger or finer than the whole.
    pub fn times(self, factor: Bounds) -> Self {
        match self.total.times(factor.either(Bounds::whole(1.0))) {
            _ if self.total.magnitude == 0.0 => self,
            Some(total) => Self { total, ..self },
            None => Self::UNKNOWN,
        }
    }

    /// After a step that uses each element up to `count` times.
    pub fn repeated(self, count: usize) -> Self {
        self.times(Bounds::whole(count as f64)).rounded(Format::of_sum(count))
    }

    /// After a step whose derivative is at most `magnitude`, and is known to within `error`.
    pub fn curved(self, magnitude: f64, error: f64) -> Self {
        self.times(Bounds::whole(magnitude).off_by(error))
    }

    /// After a step whose derivative jumps at some value of an operand with these bounds.
    pub fn kinked(self, operand: Bounds) -> Self {
        self.times(Bounds::whole(1.0).special_if(operand.special || !operand.is_exact()))
    }

    pub fn plus(self, other: Self) -> Self {
        let (total, leaves) = (self.total.plus(other.total), self.leaves | other.leaves);
        Self { total, leaves, ..self.rounded(other.format) }
    }

    pub fn rounded(self, format: Format) -> Self {
        Self { format: self.format.then(format), ..self }
    }

    /// The bounds of a leaf's gradient, given those of the value's own.
    pub fn gradient(self, upstream: Bounds) -> Option<Bounds> {
        let bounds = self.total.times(upstream.either(Bounds::whole(1.0)))?;
        (!bounds.special).then(|| bounds.rounded(self.format))
    }
}
