//! The integer algebra of launch geometry: counts of points, tiles, blocks and cycles, and limits on them.
//!
//! [`Operation`] defines the arithmetic. A [`Count`] is a tree of operations over one kernel's parameters. A
//! launch plan substitutes each launch's arguments, and stores the same operations as a flat list.

use std::ops::{Add, Div, Mul, Sub};
use std::sync::Arc;

use crate::ir::{Kernel, Role, Size};

/// An operation on two 64-bit integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Sum,
    Product,
    /// Rounds down.
    Quotient,
    Min,
    Max,
}

impl Operation {
    /// The exact result, or `None` on overflow or division by zero.
    pub fn checked(self, a: i64, b: i64) -> Option<i64> {
        match self {
            Self::Sum => a.checked_add(b),
            Self::Product => a.checked_mul(b),
            Self::Quotient if b < 0 => a.checked_neg()?.checked_div_euclid(b.checked_neg()?),
            Self::Quotient => a.checked_div_euclid(b),
            Self::Min => Some(a.min(b)),
            Self::Max => Some(a.max(b)),
        }
    }

    /// The result where `i64::MAX` stands for infinity, and a divisor is positive.
    fn saturating(self, a: i64, b: i64) -> i64 {
        match self {
            Self::Sum if a.max(b) == i64::MAX => i64::MAX,
            Self::Sum => a.saturating_add(b),
            Self::Product => a.saturating_mul(b),
            Self::Quotient if a == i64::MAX => a,
            Self::Quotient => a.div_euclid(b.max(1)),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
        }
    }

    /// Interval arithmetic: the saturating minimum and maximum of the result, given those of the operands.
    pub fn range(self, (a0, a1): (i64, i64), (b0, b1): (i64, i64)) -> (i64, i64) {
        if self == Self::Quotient && b0 < 0 {
            return (i64::MIN, i64::MAX);
        }
        // Each operation is monotonic in each operand, so its extremes are at the corners.
        let corners = [(a0, b0), (a0, b1), (a1, b0), (a1, b1)].map(|(a, b)| self.saturating(a, b));
        corners.into_iter().fold((i64::MAX, i64::MIN), |(min, max), value| (min.min(value), max.max(value)))
    }

    /// Which operand the result equals, if the other is known to be the operation's identity.
    pub fn passes_through(self, a: Option<i64>, b: Option<i64>) -> Option<usize> {
        match (self, a, b) {
            (Self::Sum, _, Some(0)) | (Self::Product | Self::Quotient, _, Some(1)) => Some(0),
            (Self::Sum, Some(0), _) | (Self::Product, Some(1), _) => Some(1),
            _ => None,
        }
    }
}

/// A dispatch predicate: the condition `count <= max`.
#[derive(Clone, Debug)]
pub struct Limit {
    pub count: Count,
    pub max: i64,
}

/// A symbolic integer: a formula of a kernel's parameters. Operations on constants are folded as it is built.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Count {
    Size(Size),
    Binary(Operation, Arc<[Count; 2]>),
}

impl Count {
    /// The points in the box of the axes that have one of `roles`.
    pub(crate) fn points(kernel: &Kernel, roles: &[Role]) -> Self {
        Self::tiles(kernel, roles, 1)
    }

    /// The tiles of `size` that cover those points: `ceil(points / size)`.
    pub(crate) fn tiles(kernel: &Kernel, roles: &[Role], size: i64) -> Self {
        Self::along(kernel, &kernel.axes_among(roles), size)
    }

    /// As [`Self::tiles`], for any axes.
    pub(crate) fn along(kernel: &Kernel, axes: &[usize], size: i64) -> Self {
        axes.iter().fold(Self::from(1), |points, &axis| points * kernel.axes[axis].extent).div_ceil(size)
    }

    pub(crate) fn div_ceil(self, divisor: i64) -> Self {
        (self + (divisor - 1)) / divisor
    }

    pub(crate) fn min(self, other: impl Into<Self>) -> Self {
        self.combine(Operation::Min, other.into())
    }

    pub(crate) fn max(self, other: impl Into<Self>) -> Self {
        self.combine(Operation::Max, other.into())
    }

    fn combine(self, operation: Operation, other: Self) -> Self {
        let (a, b) = (self.fixed(), other.fixed());
        match (a.zip(b), operation.passes_through(a, b)) {
            (Some((a, b)), _) => operation.saturating(a, b).into(),
            (_, Some(0)) => self,
            (_, Some(_)) => other,
            _ => Self::Binary(operation, Arc::new([self, other])),
        }
    }

    /// The value, which saturates, given the kernel's arguments.
    pub fn get(&self, params: &[i64]) -> i64 {
        match self {
            Self::Size(size) => size.get(params),
            Self::Binary(operation, of) => operation.saturating(of[0].get(params), of[1].get(params)),
        }
    }

    /// The value, if it depends on no parameter.
    pub(crate) fn fixed(&self) -> Option<i64> {
        if let Self::Size(size) = self { size.fixed() } else { None }
    }

    /// The minimum and the maximum in a launch that is not empty.
    pub(crate) fn range(&self) -> (i64, i64) {
        match self {
            Self::Size(size) => size.fixed().map_or((1, i64::MAX), |size| (size, size)),
            Self::Binary(operation, of) => operation.range(of[0].range(), of[1].range()),
        }
    }
}

impl From<Size> for Count {
    fn from(size: Size) -> Self {
        Self::Size(size)
    }
}

impl From<i64> for Count {
    fn from(count: i64) -> Self {
        Size::Fixed(count).into()
    }
}

impl<T: Into<Self>> Add<T> for Count {
    type Output = Self;

    fn add(self, other: T) -> Self {
        self.combine(Operation::Sum, other.into())
    }
}

impl<T: Into<Self>> Sub<T> for Count {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self.add(other.into().mul(-1))
    }
}

impl<T: Into<Self>> Mul<T> for Count {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        self.combine(Operation::Product, other.into())
    }
}

/// Rounds down. The divisor is positive.
impl<T: Into<Self>> Div<T> for Count {
    type Output = Self;

    fn div(self, divisor: T) -> Self {
        self.combine(Operation::Quotient, divisor.into())
    }
}
