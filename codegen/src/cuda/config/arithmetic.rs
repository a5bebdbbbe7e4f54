//! Integer arithmetic that is written once, and evaluated either on numbers or as formulas of a kernel's
//! parameters.

use crate::ir::Size;

/// Integers that depend on a kernel's parameters. One that overflows must exceed every limit.
pub trait Arithmetic {
    type Number: Copy;

    fn size(&mut self, size: Size) -> Self::Number;
    fn add(&mut self, a: Self::Number, b: Self::Number) -> Self::Number;
    fn multiply(&mut self, a: Self::Number, b: Self::Number) -> Self::Number;
    /// Rounds down. The divisor is positive.
    fn divide(&mut self, a: Self::Number, b: Self::Number) -> Self::Number;
    fn min(&mut self, a: Self::Number, b: Self::Number) -> Self::Number;
    fn max(&mut self, a: Self::Number, b: Self::Number) -> Self::Number;

    fn constant(&mut self, value: i64) -> Self::Number {
        self.size(Size::Fixed(value))
    }

    fn product(&mut self, sizes: impl IntoIterator<Item = Size>) -> Self::Number {
        sizes.into_iter().fold(self.constant(1), |product, size| {
            let factor = self.size(size);
            self.multiply(product, factor)
        })
    }
}

/// Arithmetic on numbers, given the values of the parameters.
pub(crate) struct Saturating<'a>(pub &'a [i64]);

impl Arithmetic for Saturating<'_> {
    type Number = i64;

    fn size(&mut self, size: Size) -> i64 {
        size.get(self.0)
    }

    fn add(&mut self, a: i64, b: i64) -> i64 {
        a.saturating_add(b)
    }

    fn multiply(&mut self, a: i64, b: i64) -> i64 {
        a.saturating_mul(b)
    }

    fn divide(&mut self, a: i64, b: i64) -> i64 {
        a.div_euclid(b)
    }

    fn min(&mut self, a: i64, b: i64) -> i64 {
        a.min(b)
    }

    fn max(&mut self, a: i64, b: i64) -> i64 {
        a.max(b)
    }
}

/// Arithmetic on the minimum and the maximum of each number, where every parameter is positive.
pub(super) struct Intervals;

/// An operation that is monotonic in each operand has its extremes at the corners.
fn corners([a0, a1]: [i64; 2], [b0, b1]: [i64; 2], operation: fn(i64, i64) -> i64) -> [i64; 2] {
    let mut values = [operation(a0, b0), operation(a0, b1), operation(a1, b0), operation(a1, b1)];
    values.sort_unstable();
    [values[0], values[3]]
}

impl Arithmetic for Intervals {
    type Number = [i64; 2];

    fn size(&mut self, size: Size) -> [i64; 2] {
        size.fixed().map_or([1, i64::MAX], |size| [size; 2])
    }

    fn add(&mut self, a: [i64; 2], b: [i64; 2]) -> [i64; 2] {
        corners(a, b, i64::saturating_add)
    }

    fn multiply(&mut self, a: [i64; 2], b: [i64; 2]) -> [i64; 2] {
        corners(a, b, i64::saturating_mul)
    }

    fn divide(&mut self, a: [i64; 2], b: [i64; 2]) -> [i64; 2] {
        corners(a, b, i64::div_euclid)
    }

    fn min(&mut self, a: [i64; 2], b: [i64; 2]) -> [i64; 2] {
        corners(a, b, i64::min)
    }

    fn max(&mut self, a: [i64; 2], b: [i64; 2]) -> [i64; 2] {
        corners(a, b, i64::max)
    }
}
