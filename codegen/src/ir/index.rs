//! Index expressions: sums of loop axes and computed indices, each times a stride.

use super::Value;

/// An extent, stride or offset: known now, or an argument of the kernel.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Size {
    Fixed(i64),
    Param(usize),
}

impl Size {
    /// The value, given the kernel's arguments, which may be numbers or symbolic sizes.
    pub fn get<T: Copy + From<i64>>(self, params: &[T]) -> T {
        match self {
            Self::Fixed(value) => value.into(),
            Self::Param(param) => params[param],
        }
    }

    /// The value, if it is known now.
    pub fn fixed(self) -> Option<i64> {
        match self {
            Self::Fixed(value) => Some(value),
            Self::Param(_) => None,
        }
    }
}

/// A variable of an index expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    /// The position along a loop axis.
    Axis(usize),
    /// A value of [`Type::Index`](super::Type::Index).
    Value(Value),
}

/// `offset + Σ atom * stride`. Terms are sorted by atom, and no atom appears twice.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Index<S = Size> {
    pub offset: S,
    pub terms: Vec<(Atom, S)>,
}

impl<S: Copy> Index<S> {
    /// The stride along `axis`, if the axis appears directly.
    pub fn stride(&self, axis: usize) -> Option<S> {
        self.terms.iter().find(|(atom, _)| *atom == Atom::Axis(axis)).map(|&(_, stride)| stride)
    }

    /// The computed indices that appear. If there are none, the expression is affine in the axes.
    pub fn values(&self) -> impl Iterator<Item = Value> + '_ {
        self.terms.iter().filter_map(|(atom, _)| match atom {
            Atom::Value(value) => Some(*value),
            Atom::Axis(_) => None,
        })
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.terms
            .iter_mut()
            .filter_map(|(atom, _)| if let Atom::Value(value) = atom { Some(value) } else { None })
    }

    pub(super) fn map_sizes<T>(&self, f: &mut impl FnMut(S) -> T) -> Index<T> {
        let terms = self.terms.iter().map(|&(atom, stride)| (atom, f(stride))).collect();
        Index { offset: f(self.offset), terms }
    }
}

/// An element of a buffer. The index counts elements, not bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Access<S = Size> {
    pub buffer: usize,
    pub index: Index<S>,
}

impl<S: Copy> Access<S> {
    pub(super) fn map_sizes<T>(&self, f: &mut impl FnMut(S) -> T) -> Access<T> {
        Access { buffer: self.buffer, index: self.index.map_sizes(f) }
    }
}
