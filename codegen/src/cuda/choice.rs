//! Which strategy suits which sizes, and how it is launched, as data over a kernel's parameters.

use std::ops::Mul;

use super::arithmetic::Saturating;
use super::boxes::TensorMap;
use super::depthwise::Strip;
use super::fed::Fed;
use super::map::Share;
use super::row::Team;
use super::target::Family;
use super::tile::Tile;
use super::transpose::Square;
use crate::ir::{Kernel, Role, Size};

/// The threads in a block, unless a strategy has a number of its own.
pub(super) const BLOCK: i64 = 256;

/// One way to run a kernel.
#[derive(Clone, Debug)]
pub struct Choice {
    /// It suits the sizes for which all of these hold.
    pub limits: Vec<Limit>,
    pub geometry: Geometry,
    pub(super) strategy: Strategy,
}

/// How a kernel's points are dealt to threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strategy {
    /// Each thread takes a few points, or vectors of them.
    Points(Share),
    /// Each block takes a square of points, and turns some operands in shared memory.
    Squares(Square),
    /// Each thread takes a strip of a depthwise conv's results.
    Strips(Strip),
    /// Each row is taken by a team of threads.
    Teams(Team),
    /// Each block takes a tile of a product.
    Tiles(Tile),
    /// Each block takes many tiles of a product, whose operands the copy engine brings.
    Fed(Fed),
}

/// How a kernel is launched. Grids and blocks have one dimension.
#[derive(Clone, Debug)]
pub struct Geometry {
    /// With none, the launch is left out.
    pub blocks: Count,
    pub threads: u32,
    /// The dynamic shared memory of each block. Above 48 KiB, the function must be allowed it first.
    pub shared_bytes: u32,
    /// How many times in a row the kernel is launched.
    pub passes: u32,
    /// The bytes of scratch memory that each block needs from the first pass to the last.
    pub scratch_per_block: usize,
    /// The blocks whose registers must fit on a multiprocessor together.
    pub residents: u32,
    /// The blocks share out the work of those that are missing, so it is best to launch only as many as
    /// the GPU holds at once.
    pub is_persistent: bool,
    /// The kernel's last arguments. With any, it has no [wide](super::Variant::wide) variant.
    pub maps: Vec<TensorMap>,
}

/// The condition `count <= most`.
#[derive(Clone, Debug)]
pub struct Limit {
    pub count: Count,
    pub most: i64,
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

impl Choice {
    pub(super) fn new(strategy: Strategy, blocks: Count, threads: i64) -> Self {
        let geometry = Geometry {
            blocks,
            threads: threads as u32,
            shared_bytes: 0,
            passes: 1,
            scratch_per_block: 0,
            residents: 1,
            is_persistent: false,
            maps: Vec::new(),
        };
        Self { limits: Vec::new(), geometry, strategy }
    }

    pub fn family(&self) -> Family {
        match self.strategy {
            Strategy::Tiles(tile) | Strategy::Fed(Fed { tile, .. }) => tile.family,
            _ => Family::Plain,
        }
    }

    /// Whether it has a [wide](super::Variant::wide) variant. The copy engine's coordinates have 32 bits.
    pub fn can_widen(&self) -> bool {
        self.geometry.maps.is_empty()
    }

    /// Whether this choice suits all the sizes that `other` does, as far as their limits show it.
    fn covers(&self, other: &Self) -> bool {
        let follows =
            |limit: &Limit| other.limits.iter().any(|it| it.count == limit.count && it.most <= limit.most);
        self.limits.iter().all(follows) && (self.can_widen() || !other.can_widen())
    }

    /// This choice, only for sizes at which `count` is at most `most`.
    pub(super) fn up_to(mut self, count: &Count, most: i64) -> Self {
        self.limits.push(Limit { count: count.clone(), most });
        self
    }

    pub(super) fn suits(&self, params: &[i64], is_wide: bool) -> bool {
        (!is_wide || self.can_widen())
            && self.limits.iter().all(|limit| limit.count.get(params) <= limit.most)
    }
}

/// Settles the limits that no parameter affects, and drops the choices that can never be made.
pub(super) fn reachable(choices: Vec<Choice>) -> Vec<Choice> {
    let mut kept: Vec<Choice> = Vec::new();
    for mut choice in choices {
        if choice.limits.iter().any(|limit| limit.count.least() > limit.most) {
            continue;
        }
        choice.limits.retain(|limit| limit.count.fixed().is_none());
        if !kept.iter().any(|earlier| earlier.covers(&choice)) {
            kept.push(choice);
        }
    }
    kept
}

impl Count {
    /// The points in the box of the axes that have one of `roles`.
    pub(super) fn points(kernel: &Kernel, roles: &[Role]) -> Self {
        Self::groups(kernel, roles, 1)
    }

    /// The groups of `size` that it takes to cover those points.
    pub(super) fn groups(kernel: &Kernel, roles: &[Role], size: i64) -> Self {
        let axes = kernel.axes.iter().filter(|axis| roles.contains(&axis.role));
        Self(vec![Factor { extents: axes.map(|axis| axis.extent).collect(), divisor: size }])
    }

    /// As [`Self::groups`], for any axes.
    pub(super) fn along(kernel: &Kernel, axes: &[usize], size: i64) -> Self {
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
    pub(super) fn fixed(&self) -> Option<i64> {
        let mut extents = self.0.iter().flat_map(|factor| &factor.extents);
        extents.all(|extent| extent.fixed().is_some()).then(|| self.least())
    }

    /// The smallest value in a launch that has something to do.
    fn least(&self) -> i64 {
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
