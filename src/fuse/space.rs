//! A group's iteration domain (`Space`: its loop axes), and each node's index map (`Mapping`) from those axes.
//!
//! An axis can be split in two at any time. Whatever refers to it stays valid, and is resolved to
//! the finest axes, the *leaves*, when it is compared or lowered.
//!
//! A node's index along an axis is a mixed-radix number, whose *digits* are loop axes. A group that computes `x` of
//! shape `[6, 8]` has the axes `a` of 6 and `b` of 8, and the *mapping* of `x` is `[[a], [b]]`. That of its transpose is
//! `[[b], [a]]`, and of `x` flattened `[[a, b]]`. Reshaping `x` to `[6, 2, 4]` splits `b` into `c` of 2 and `d` of 4, and gives
//! `[[a], [c], [d]]`. So a view of a member joins its kernel with no index arithmetic.

use fusegraph_codegen::ir::Role;
use smallvec::{SmallVec, smallvec};

use crate::tensor::Dim;

/// Splitting stops here, well short of the 64 leaves that a kernel may have.
const MAX_AXES: usize = 60;

#[derive(Clone, Default)]
pub(super) struct Space(Vec<Axis>);

#[derive(Clone)]
pub(super) struct Axis {
    pub extent: Dim,
    pub role: Role,
    /// The kind of kernel needs this axis as it is: it is never split, merged or dropped.
    pub locked: bool,
    /// The major and the minor part.
    parts: Option<[usize; 2]>,
    is_part: bool,
}

/// A digit of a node's index along one of its axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Factor {
    Axis(usize),
    /// A broadcast: the value is the same along this many positions.
    Repeat(Dim),
}

/// The digits of an index along one axis, the major one first.
pub(super) type Digits = SmallVec<[Factor; 2]>;

/// An index map from a point of the iteration domain to a node's element: the digits of each of its axes.
pub(super) type Mapping = Vec<Digits>;

impl Space {
    pub fn add(&mut self, extent: Dim, role: Role, locked: bool) -> usize {
        self.0.push(Axis { extent, role, locked, parts: None, is_part: false });
        self.0.len() - 1
    }

    /// The digits of an axis that runs along `axis` alone.
    pub fn digits(&self, axis: usize) -> Digits {
        if self[axis].extent == Dim::ONE { Digits::new() } else { smallvec![Factor::Axis(axis)] }
    }

    /// Adds an axis and returns its digits.
    pub fn add_digits(&mut self, extent: Dim, role: Role, locked: bool) -> Digits {
        let axis = self.add(extent, role, locked);
        self.digits(axis)
    }

    /// Splits a leaf into a major part and a minor one of `minor` positions, if it divides.
    pub fn split(&mut self, axis: usize, minor: Dim) -> Option<[usize; 2]> {
        let Axis { extent, role, locked, .. } = self[axis];
        let is_proper = minor != Dim::ONE && minor != extent && Dim::ZERO.at_most(minor);
        let major =
            extent.exact_quotient(minor).filter(|_| is_proper && !locked && self.0.len() < MAX_AXES)?;
        let parts = [major, minor].map(|extent| self.add(extent, role, false));
        parts.iter().for_each(|&part| self.0[part].is_part = true);
        self.0[axis].parts = Some(parts);
        Some(parts)
    }

    /// The leaves of an axis, the major one first.
    pub fn leaves(&self, axis: usize) -> SmallVec<[usize; 4]> {
        match self[axis].parts {
            Some(parts) => parts.into_iter().flat_map(|part| self.leaves(part)).collect(),
            None => smallvec![axis],
        }
    }

    /// Every leaf that a kernel loops over, in the order that the axes were added.
    pub fn all_leaves(&self) -> Vec<usize> {
        let roots = (0..self.0.len()).filter(|&axis| !self[axis].is_part);
        roots
            .flat_map(|axis| self.leaves(axis))
            .filter(|&a| self[a].locked || self[a].extent != Dim::ONE)
            .collect()
    }

    pub fn inner_leaves(&self) -> Vec<usize> {
        self.all_leaves().into_iter().filter(|&axis| self[axis].role == Role::Inner).collect()
    }

    /// Takes away an axis that nothing refers to any more.
    pub fn retire(&mut self, axis: usize) {
        (self.0[axis].extent, self.0[axis].locked) = (Dim::ONE, false);
    }

    pub fn set_role(&mut self, leaf: usize, role: Role) {
        self.0[leaf].role = role;
    }

    pub fn extent(&self, factor: Factor) -> Dim {
        match factor {
            Factor::Axis(axis) => self[axis].extent,
            Factor::Repeat(extent) => extent,
        }
    }

    /// The one form of `digits`: leaves only, with neighbouring broadcasts merged.
    /// Axes with the role `hidden` count as broadcasts.
    pub fn resolve(&self, digits: impl IntoIterator<Item = Factor>, hidden: Option<Role>) -> Digits {
        let leaves = digits.into_iter().flat_map(|factor| match factor {
            Factor::Axis(axis) => self.leaves(axis).into_iter().map(Factor::Axis).collect(),
            repeat => Digits::from_slice(&[repeat]),
        });
        let mut resolved = Digits::new();
        for factor in leaves {
            match (factor, resolved.last_mut()) {
                (Factor::Axis(axis), _) if Some(self[axis].role) != hidden => resolved.push(factor),
                (_, Some(Factor::Repeat(extent))) => *extent = *extent * self.extent(factor),
                _ => resolved.push(Factor::Repeat(self.extent(factor))),
            }
        }
        resolved
    }

    /// Deals `digits` out to axes of the given sizes, as a reshape does, splitting where it must.
    pub fn regroup(&mut self, digits: impl IntoIterator<Item = Factor>, sizes: &[Dim]) -> Option<Mapping> {
        let mut rest = self.resolve(digits, None);
        let mut mapping = vec![Digits::new(); sizes.len()];
        for (digits, mut size) in mapping.iter_mut().zip(sizes.iter().copied()).rev() {
            while size != Dim::ONE {
                let mut factor = rest.pop()?;
                if size.exact_quotient(self.extent(factor)).is_none() {
                    let [major, minor] = match factor {
                        Factor::Axis(axis) => self.split(axis, size)?.map(Factor::Axis),
                        Factor::Repeat(extent) => [extent.exact_quotient(size)?, size].map(Factor::Repeat),
                    };
                    rest.push(major);
                    factor = minor;
                }
                size = size.exact_quotient(self.extent(factor))?;
                digits.insert(0, factor);
            }
        }
        rest.is_empty().then_some(mapping)
    }
}

impl std::ops::Index<usize> for Space {
    type Output = Axis;

    fn index(&self, axis: usize) -> &Axis {
        &self.0[axis]
    }
}
