//! Keeps other crates from implementing the traits that say what an argument may be, so that those can change.

use std::ops::RangeFull;

use ndarray::{ArrayBase, RawData};

use super::Node;
use super::node::Source;
use crate::tensor::{Dim, Element, Tensor};

pub trait Sealed {}

impl<T: Element> Sealed for T {}
impl Sealed for isize {}
impl Sealed for RangeFull {}
impl Sealed for Dim {}
impl Sealed for Node<'_> {}
impl Sealed for Source<'_> {}
impl Sealed for Tensor {}
impl Sealed for &Tensor {}
impl<S: RawData, D> Sealed for ArrayBase<S, D> {}
impl<S: RawData, D> Sealed for &ArrayBase<S, D> {}
impl<T> Sealed for &[T] {}
impl<T> Sealed for Vec<T> {}
impl<T, const N: usize> Sealed for [T; N] {}
impl Sealed for () {}
