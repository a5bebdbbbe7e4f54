//! Views: ops that rearrange a value without computing. They cost nothing once fused.

use std::ops::{Bound, RangeBounds};

use super::limits::STRIDES;
use super::op::{AxisList, Op, View};
use super::rules::is_addressable;
use super::{Axes, Node};
use crate::error::{Result, ensure, error};
use crate::tensor::{Dim, Element, Shape};

impl<'g> Node<'g> {
    pub(crate) fn view(self, view: View, shape: Shape) -> Result<Self> {
        self.graph.push(Op::View(view), &[self], self.dtype(), shape)
    }

    /// The same elements in another shape. One size may be -1, to be worked out from the others.
    #[track_caller]
    pub fn reshape(self, shape: impl Into<Shape>) -> Self {
        self.graph.op("reshape", || {
            let (asked, old) = (shape.into(), self.shape());
            let message = || format!("cannot reshape {old} to {asked}");
            let shape = match asked.iter().position(|size| size.known() == Some(-1)) {
                Some(axis) => asked.with(axis, old.elements() / asked.with(axis, 1).elements()),
                None => asked.clone(),
            };
            shape.iter().try_for_each(|&size| self.graph.require(Dim::ZERO, size, message))?;
            self.graph.require_equal(old.elements(), shape.elements(), message)?;
            if shape == old { Ok(self) } else { self.view(View::Reshape, shape) }
        })
    }

    /// Merges the axes from `first` on into one.
    #[track_caller]
    pub fn flatten(self, first: isize) -> Self {
        self.graph.op("flatten", || {
            let (first, shape) = (self.axis(first)?, self.shape());
            let merged = shape[first..].iter().copied().product();
            Ok(self.reshape([&shape[..first], &[merged]].concat()))
        })
    }

    /// Removes axes of size 1.
    #[track_caller]
    pub fn squeeze(self, axes: impl Axes) -> Self {
        self.graph.op("squeeze", || {
            let (axes, shape) = (self.axes(axes)?, self.shape());
            for &axis in &axes {
                self.graph
                    .require_equal(shape[axis], Dim::ONE, || format!("axis {axis} of {shape} is not 1"))?;
            }
            let kept = (0..shape.len()).filter(|axis| !axes.contains(axis));
            Ok(self.reshape(kept.map(|axis| shape[axis]).collect::<Shape>()))
        })
    }

    /// Inserts an axis of size 1, which is axis `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(self, axis: isize) -> Self {
        self.graph.op("unsqueeze", || {
            let (mut shape, rank) = (self.shape(), self.rank() as isize + 1);
            ensure!((-rank..rank).contains(&axis), Graph, "cannot insert axis {axis} into {shape}");
            shape.0.insert(axis.rem_euclid(rank) as usize, Dim::ONE);
            Ok(self.reshape(shape))
        })
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of `self`.
    #[track_caller]
    pub fn permute(self, order: impl Axes) -> Self {
        self.graph.op("permute", || {
            let order = self.axes(order)?;
            ensure!(order.len() == self.rank(), Graph, "{order:?} does not list every axis of {self:?}");
            self.permuted(order)
        })
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(self, a: isize, b: isize) -> Self {
        self.graph.op("transpose", || {
            let mut order: AxisList = (0..self.rank()).collect();
            order.swap(self.axis(a)?, self.axis(b)?);
            self.permuted(order)
        })
    }

    /// This node with its axis `from` as the axis `to`, and the others in their order.
    pub(crate) fn move_axis(self, from: usize, to: usize) -> Result<Self> {
        let mut order: AxisList = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.permuted(order)
    }

    pub(crate) fn permuted(self, order: AxisList) -> Result<Self> {
        if order.is_sorted() { Ok(self) } else { self.graph.apply(Op::View(View::Permute(order)), &[self]) }
    }

    /// Broadcasts to `shape`, adding leading axes and repeating along those of size 1.
    #[track_caller]
    pub fn expand(self, shape: impl Into<Shape>) -> Self {
        let (shape, old) = (shape.into(), self.shape());
        if shape == old {
            return self;
        }
        self.graph.op("expand", || {
            let message = || format!("cannot broadcast {old} to {shape}");
            let added = shape.len().checked_sub(old.len()).ok_or_else(|| error!(Graph, "{}", message()))?;
            self.graph.require_sizes(&shape)?;
            let mut node = self.reshape([&vec![Dim::ONE; added], &old[..]].concat());
            for axis in (0..old.len()).filter(|&axis| old[axis] != Dim::ONE) {
                node = node.stretch(added + axis, shape[added + axis], message)?;
            }
            if node.shape() == shape { Ok(node) } else { node.view(View::Expand, shape) }
        })
    }

    /// This node with the size of `axis` written as `size`, which it must be equal to.
    pub(crate) fn conform(self, axis: usize, size: Dim, message: impl Fn() -> String) -> Result<Self> {
        self.graph.require_equal(self.shape()[self.axis(axis as isize)?], size, message)?;
        self.strided(axis, Dim::ZERO, 1, size)
    }

    /// A part of one axis. Negative bounds count from the end, and the range must lie in the axis.
    ///
    /// ```
    /// # use fusegraph::{DType, Dim, Graph};
    /// # let graph = Graph::new();
    /// let x = graph.input("x", DType::F32, (2, 10));
    /// assert_eq!(x.slice(1, 2..-1).dim(1), Dim::from(7));
    /// ```
    #[track_caller]
    pub fn slice<T: Into<Dim> + Copy>(self, axis: isize, range: impl RangeBounds<T>) -> Self {
        self.graph.op("slice", || {
            let axis = self.axis(axis)?;
            let [start, end] = self.bounds(axis, range)?;
            self.strided(axis, start, 1, end - start)
        })
    }

    /// The start and the end of a range, which must lie within the axis.
    pub(super) fn bounds<T: Into<Dim> + Copy>(
        self,
        axis: usize,
        range: impl RangeBounds<T>,
    ) -> Result<[Dim; 2]> {
        let shape = self.shape();
        let resolve = |bound: &T| match (*bound).into() {
            bound if bound.known().is_some_and(i64::is_negative) => shape[axis] + bound,
            bound => bound,
        };
        let start = match range.start_bound().map(resolve) {
            Bound::Included(start) => start,
            Bound::Excluded(start) => start + 1,
            Bound::Unbounded => Dim::ZERO,
        };
        let end = match range.end_bound().map(resolve) {
            Bound::Included(end) => end + 1,
            Bound::Excluded(end) => end,
            Bound::Unbounded => shape[axis],
        };
        for (smaller, larger) in [(Dim::ZERO, start), (start, end), (end, shape[axis])] {
            self.graph.require(smaller, larger, || {
                format!("{start}..{end} is not within axis {axis} of {shape}")
            })?;
        }
        Ok([start, end])
    }

    /// Every `step`th element along an axis, from the first.
    #[track_caller]
    pub fn step_by(self, axis: isize, step: usize) -> Self {
        self.graph.op("step_by", || {
            let axis = self.axis(axis)?;
            let step = i64::try_from(step).ok().filter(|&step| step > 0);
            let step = step.ok_or_else(|| error!(Graph, "the step must be at least 1 and below 2^63"))?;
            self.strided(axis, Dim::ZERO, step, (self.shape()[axis] - 1) / step + 1)
        })
    }

    /// Reverses an axis.
    #[track_caller]
    pub fn flip(self, axis: isize) -> Self {
        self.graph.op("flip", || {
            let (axis, shape) = (self.axis(axis)?, self.shape());
            self.strided(axis, shape[axis] - 1, -1, shape[axis])
        })
    }

    /// `length` elements from `start` in steps of `step`. The caller knows that they are all there.
    pub(crate) fn strided(self, axis: usize, start: Dim, step: i64, length: Dim) -> Result<Self> {
        let shape = self.shape();
        // A step that is never taken may be large enough to overflow a stride.
        let step = if length.at_most(Dim::ONE) { 1 } else { step };
        ensure!(is_addressable(&shape, axis, start, step), Graph, "a slice's start or step is too large");
        if (start, step, length) == (Dim::ZERO, 1, shape[axis]) {
            return Ok(self);
        }
        self.view(View::Slice { axis, start, step }, shape.with(axis, length))
    }

    /// Adds `before` and `after` copies of `value` at the ends of an axis. A negative count crops.
    #[track_caller]
    pub fn pad(
        self,
        axis: isize,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        value: impl Element,
    ) -> Self {
        self.graph.op("pad", || {
            let (axis, before, after) = (self.axis(axis)?, before.into(), after.into());
            let (dtype, shape) = (self.dtype(), self.shape());
            ensure!(value.to_number().fits(dtype), Graph, "{value:?} is not a value of type {dtype}");
            let size = shape[axis] + before + after;
            self.graph
                .require(Dim::ZERO, size, || format!("it crops more than axis {axis} of {shape} has"))?;
            if before.at_most(Dim::ZERO) && after.at_most(Dim::ZERO) {
                return self.strided(axis, -before, 1, size);
            }
            ensure!(shape.with(axis, before).elements().is_defined(), Graph, "the padding is too large");
            self.view(
                View::Pad { axis, before, value: value.to_number().to_scalar(dtype) },
                shape.with(axis, size),
            )
        })
    }

    /// Sliding windows along an axis. The axis then counts windows, and a new last axis runs
    /// through the `size` elements of each, which are `dilation` apart.
    #[track_caller]
    pub fn windows(self, axis: isize, size: impl Into<Dim>, stride: usize, dilation: usize) -> Self {
        self.graph.op("windows", || {
            let (axis, size) = (self.axis(axis)?, size.into());
            let (stride, dilation) = (positive("stride", stride)?, positive("dilation", dilation)?);
            let mut shape = self.shape();
            shape.0[axis] = self.window_count(shape[axis], size, stride, dilation)?;
            shape.0.push(size);
            self.view(View::Window { axis, stride, dilation }, shape)
        })
    }

    /// How many windows of `taps` taps fit in `size` elements. At least one must.
    pub(crate) fn window_count(self, size: Dim, taps: Dim, stride: i64, dilation: i64) -> Result<Dim> {
        let span = (taps - 1) * dilation + 1;
        self.graph.require(Dim::ONE, taps, || format!("a window cannot have {taps} elements"))?;
        let message =
            || format!("a window that spans {span} does not fit in a padded axis of {size} of {self:?}");
        self.graph.require(span, size, message)?;
        Ok((size - span) / stride + 1)
    }

    /// Puts each element of [`windows`](Self::windows) back at its place along an axis of `size`,
    /// with zeros between. The last axis stays: summing over it adds the windows up.
    pub(crate) fn col2im(self, axis: usize, size: Dim, stride: usize, dilation: usize) -> Result<Self> {
        let (stride, dilation) = (positive("stride", stride)?, positive("dilation", dilation)?);
        ensure!(axis + 1 < self.rank(), Graph, "{self:?} has no windows along axis {axis}");
        let shape = self.shape().with(axis, size);
        self.graph.require_sizes(&shape)?;
        self.view(View::Col2Im { axis, stride, dilation }, shape)
    }
}

/// A stride, a dilation or a count of groups.
pub(crate) fn positive(what: &str, value: usize) -> Result<i64> {
    let number = i64::try_from(value).ok().filter(|number| STRIDES.contains(number));
    number.ok_or_else(|| error!(Graph, "the {what} must be at least 1 and below 2^31, not {value}"))
}
