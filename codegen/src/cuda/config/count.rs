//! Counts of points, tiles, blocks and cycles as formulas of a kernel's parameters, and limits on them.

use std::ops::{Add, Div, Mul, Sub};
use std::sync::Arc;

use super::arithmetic::{Arithmetic, Intervals, Saturating};
use crate::ir::{Kernel, Role, Size};

/// The condition `count <= max`.
#[derive(Clone, Debug)]
pub struct Limit {
    pub count: Count,
    pub max: i64,
}

/// An integer formula of a kernel's parameters. Operations on constants are folded as it is built.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Count(Term);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Term {
    Size(Size),
    Binary(Operation, Arc<[Count; 2]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Operation {
    Add,
    Multiply,
    Divide,
    Min,
    Max,
}

impl Operation {
    fn apply<A: Arithmetic>(self, math: &mut A, a: A::Number, b: A::Number) -> A::Number {
        match self {
            Self::Add => math.add(a, b),
            Self::Multiply => math.multiply(a, b),
            Self::Divide => math.divide(a, b),
            Self::Min => math.min(a, b),
            Self::Max => math.max(a, b),
        }
    }
}

impl Count {
    /// The points in the box of the axes that have one of `roles`.
    pub(crate) fn points(kernel: &Kernel, roles: &[Role]) -> Self {
        Self::groups(kernel, roles, 1)
    }

    /// The groups of `size` that it takes to cover those points.
    pub(crate) fn groups(kernel: &Kernel, roles: &[Role], size: i64) -> Self {
        Self::along(kernel, &kernel.axes_among(roles), size)
    }

    /// As [`Self::groups`], for any axes.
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
        match (operation, self.fixed(), other.fixed()) {
            (_, Some(a), Some(b)) => operation.apply(&mut Saturating(&[]), a, b).into(),
            (Operation::Add, _, Some(0)) | (Operation::Multiply | Operation::Divide, _, Some(1)) => self,
            (Operation::Add, Some(0), _) | (Operation::Multiply, Some(1), _) => other,
            _ => Self(Term::Binary(operation, Arc::new([self, other]))),
        }
    }

    /// Evaluates the count with `math`.
    pub fn express<A: Arithmetic>(&self, math: &mut A) -> A::Number {
        match &self.0 {
            Term::Size(size) => math.size(*size),
            Term::Binary(operation, operands) => {
                let (a, b) = (operands[0].express(math), operands[1].express(math));
                operation.apply(math, a, b)
            }
        }
    }

    /// The value, which saturates, given the kernel's arguments.
    pub fn get(&self, params: &[i64]) -> i64 {
        self.express(&mut Saturating(params))
    }

    /// The value, if it depends on no parameter.
    pub(crate) fn fixed(&self) -> Option<i64> {
        if let Term::Size(size) = self.0 { size.fixed() } else { None }
    }

    /// A lower bound on the value in a launch that is not empty.
    pub(crate) fn lower_bound(&self) -> i64 {
        self.express(&mut Intervals)[0]
    }
}

impl From<Size> for Count {
    fn from(size: Size) -> Self {
        Self(Term::Size(size))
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
        self.combine(Operation::Add, other.into())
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
        self.combine(Operation::Multiply, other.into())
    }
}

/// Rounds down. The divisor is positive.
impl Div<i64> for Count {
    type Output = Self;

    fn div(self, divisor: i64) -> Self {
        self.combine(Operation::Divide, divisor.into())
    }
}
