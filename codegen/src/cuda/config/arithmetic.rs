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

/// Arithmetic on the numbers that a function gives for sizes.
pub(crate) struct Saturating<F>(pub F);

impl<F: Fn(Size) -> i64> Arithmetic for Saturating<F> {
    type Number = i64;

    fn size(&mut self, size: Size) -> i64 {
        self.0(size)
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

    fn max(&mut self, a: i64, b: i64) -> i64 {
        a.max(b)
    }
}
