//! Shapes, and the values of named sizes during a run.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Dim, DimForm};
use crate::error::{Result, error};

/// The sizes of a value's axes, outermost first. It dereferences to a slice of [`Dim`].
///
/// Functions take `impl Into<Shape>`: a tuple that mixes sizes and integers, an array, a slice or
/// a vector. `()` is the shape of a scalar.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Shape(pub(crate) SmallVec<[Dim; 4]>);

impl Shape {
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Dim> {
        self.0.iter_mut()
    }

    /// The number of elements.
    pub fn elements(&self) -> Dim {
        self.iter().copied().product()
    }

    /// The sizes as numbers, if none depends on a named size.
    pub fn known(&self) -> Option<Vec<usize>> {
        self.iter().map(|dim| dim.known()?.try_into().ok()).collect()
    }

    /// This shape with the size of one axis changed.
    pub(crate) fn with(&self, axis: usize, size: impl Into<Dim>) -> Self {
        let mut shape = self.clone();
        shape.0[axis] = size.into();
        shape
    }
}

impl Deref for Shape {
    type Target = [Dim];

    fn deref(&self) -> &[Dim] {
        &self.0
    }
}

impl<T: Into<Dim>> FromIterator<T> for Shape {
    fn from_iter<I: IntoIterator<Item = T>>(dims: I) -> Self {
        Self(dims.into_iter().map(Into::into).collect())
    }
}

impl<T: Into<Dim>, const N: usize> From<[T; N]> for Shape {
    fn from(dims: [T; N]) -> Self {
        dims.into_iter().collect()
    }
}

impl<T: Into<Dim> + Copy> From<&[T]> for Shape {
    fn from(dims: &[T]) -> Self {
        dims.iter().copied().collect()
    }
}

impl<T: Into<Dim>> From<Vec<T>> for Shape {
    fn from(dims: Vec<T>) -> Self {
        dims.into_iter().collect()
    }
}

impl From<&Shape> for Shape {
    fn from(shape: &Shape) -> Self {
        shape.clone()
    }
}

macro_rules! shape_from_tuples {
    ($(($($dim:ident: $kind:ident),*))*) => {$(
        impl<$($kind: Into<Dim>),*> From<($($kind,)*)> for Shape {
            fn from(($($dim,)*): ($($kind,)*)) -> Self {
                Self(smallvec::smallvec![$($dim.into()),*])
            }
        }
    )*};
}

shape_from_tuples! {
    ()
    (a: A)
    (a: A, b: B)
    (a: A, b: B, c: C)
    (a: A, b: B, c: C, d: D)
    (a: A, b: B, c: C, d: D, e: E)
    (a: A, b: B, c: C, d: D, e: E, f: F)
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<String> = self.iter().map(Dim::to_string).collect();
        write!(f, "[{}]", dims.join(", "))
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The values of named sizes. Equal bindings made in the same order are equal, so this is a cache key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Sizes(SmallVec<[(Arc<str>, i64); 2]>);

impl Sizes {
    /// For a message: these without the derived sizes, such as `nonzero#3`, that are not among `names`.
    pub fn given_and(&self, names: &[Arc<str>]) -> Self {
        Self(self.0.iter().filter(|(name, _)| !name.contains('#') || names.contains(name)).cloned().collect())
    }

    pub fn get(&self, name: &str) -> Option<i64> {
        self.0.iter().find(|(other, _)| **other == *name).map(|&(_, value)| value)
    }

    pub fn insert(&mut self, name: Arc<str>, value: i64) {
        self.0.push((name, value));
    }

    /// Gives each axis of `declared` that is a bare name with no value yet its size in `given`.
    pub fn learn(&mut self, declared: &Shape, given: &[usize]) {
        for (dim, &size) in declared.iter().zip(given) {
            if let DimForm::Name(name) = dim.form()
                && self.get(&name).is_none()
            {
                self.insert(name, size as i64);
            }
        }
    }

    /// `dim` with the names that have a value replaced by it.
    pub fn apply(&self, dim: Dim) -> Dim {
        dim.substitute(&|name| self.get(name).map(Dim::from))
    }

    /// The value of a stride or an offset.
    pub fn eval(&self, dim: Dim) -> Result<i64> {
        self.apply(dim).known().ok_or_else(|| error!(Input, "the size {dim} has no value when {self}"))
    }

    /// The value of an extent or a count.
    pub fn count(&self, dim: Dim) -> Result<usize> {
        self.eval(dim)?.try_into().map_err(|_| error!(Input, "the size {dim} is negative when {self}"))
    }

    pub fn shape(&self, shape: &Shape) -> Result<SmallVec<[usize; 4]>> {
        shape.iter().map(|&dim| self.count(dim)).collect()
    }
}

impl FromIterator<(Arc<str>, i64)> for Sizes {
    fn from_iter<I: IntoIterator<Item = (Arc<str>, i64)>>(pairs: I) -> Self {
        Self(pairs.into_iter().collect())
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<String> = self.0.iter().map(|(name, value)| format!("{name} = {value}")).collect();
        f.write_str(&if pairs.is_empty() { "no named size is given".to_owned() } else { pairs.join(", ") })
    }
}
