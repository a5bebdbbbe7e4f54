//! Counts of points, tiles and blocks as functions of a kernel's parameters, and limits on them.

use std::ops::Mul;

use super::arithmetic::{Arithmetic, Saturating};
use crate::ir::{Kernel, Role, Size};

/// The condition `count <= max`.
#[derive(Clone, Debug)]
pub struct Limit {
    pub count: Count,
    pub max: i64,
}

/// A product of factors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Count(pub Vec<Factor>);

/// The product of some extents, divided by a number and rounded up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Factor {
    pub extents: Vec<Size>,
    pub divisor: i64,
}

impl Count {
    /// Evaluates the count with `math`.
    pub fn express<A: Arithmetic>(&self, math: &mut A) -> A::Number {
        self.0.iter().fold(math.constant(1), |count, Factor { extents, divisor }| {
            let points = math.product(extents.iter().copied());
            let (slack, divisor) = (math.constant(divisor - 1), math.constant(*divisor));
            let padded = math.add(points, slack);
            let groups = math.divide(padded, divisor);
            math.multiply(count, groups)
        })
    }

    /// The points in the box of the axes that have one of `roles`.
    pub(crate) fn points(kernel: &Kernel, roles: &[Role]) -> Self {
        Self::groups(kernel, roles, 1)
    }

    /// The groups of `size` that it takes to cover those points.
    pub(crate) fn groups(kernel: &Kernel, roles: &[Role], size: i64) -> Self {
        let axes = kernel.axes.iter().filter(|axis| roles.contains(&axis.role));
        Self(vec![Factor { extents: axes.map(|axis| axis.extent).collect(), divisor: size }])
    }

    /// As [`Self::groups`], for any axes.
    pub(crate) fn along(kernel: &Kernel, axes: &[usize], size: i64) -> Self {
        Self(vec![Factor {
            extents: axes.iter().map(|&axis| kernel.axes[axis].extent).collect(),
            divisor: size,
        }])
    }

    /// The value, which saturates, given the kernel's arguments.
    pub fn get(&self, params: &[i64]) -> i64 {
        self.express(&mut Saturating(|extent: Size| extent.get(params)))
    }

    /// The value, if it depends on no parameter.
    pub(crate) fn fixed(&self) -> Option<i64> {
        let mut extents = self.0.iter().flat_map(|factor| &factor.extents);
        extents.all(|extent| extent.fixed().is_some()).then(|| self.min())
    }

    /// The smallest value in a launch that is not empty.
    pub(crate) fn min(&self) -> i64 {
        self.express(&mut Saturating(|extent: Size| extent.fixed().unwrap_or(1)))
    }
}

impl From<i64> for Count {
    fn from(count: i64) -> Self {
        Self(vec![Factor { extents: vec![Size::Fixed(count)], divisor: 1 }])
    }
}

impl Mul for Count {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Self([self.0, other.0].concat())
    }
}
