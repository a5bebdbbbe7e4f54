//! The tensor maps that a kernel takes as arguments.

use super::count::{Count, Limit};
use crate::ir::Size;

/// A TMA descriptor: the layout of 16-bit elements in one of a kernel's buffers, and the box that one load
/// copies. A box's row is 64 or 128 bytes, and is swizzled over that width.
#[derive(Clone, Debug)]
pub struct TensorMap<S = Size> {
    /// The number of the kernel's pointer to that buffer.
    pub pointer: usize,
    /// How many elements after it the first is.
    pub offset: S,
    /// The extent and the stride of each axis, from the innermost, whose stride is 1.
    pub axes: Vec<[S; 2]>,
    /// A box's extent along the first axis, and its number of rows, which run along the second.
    pub box_dims: [u32; 2],
    /// Empty for a tiled map. In an im2col map a box's rows are a conv's windows, and this holds the lower
    /// corner, the upper corner and the traversal stride of each spatial axis.
    pub windows: Vec<[i32; 3]>,
}

impl TensorMap {
    /// The limits that exclude negative strides, which TMA does not take.
    pub(crate) fn limits(&self) -> impl Iterator<Item = Limit> {
        let negated = |stride: Size| Count::from(stride) * -1;
        let named = self.axes.iter().map(|&[_, stride]| stride).filter(|stride| stride.fixed().is_none());
        named.map(move |stride| Limit { count: negated(stride), max: 0 })
    }
}
