//! Ops along axes: reductions, running sums and ranking.

use fusegraph_codegen::ir::ReduceOp;

use super::op::Op;
use super::{Axes, Node};
use crate::error::Result;
use crate::tensor::{DType, Dim, Shape};

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident, $keep:ident: |$x:ident, $axes:ident| $build:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(self, axes: impl Axes) -> Self {
            let axes = axes.list(self.rank());
            self.graph.op(stringify!($name), || Ok(self.$keep(&axes[..]).squeeze(axes)))
        }

        #[doc = concat!("As [`", stringify!($name), "`](Self::", stringify!($name), "), but the axes stay, with size 1.")]
        #[track_caller]
        pub fn $keep(self, axes: impl Axes) -> Self {
            let ($x, $axes) = (self, &axes.list(self.rank())[..]);
            self.graph.op(stringify!($name), || $build)
        }
    )*};
}

impl<'g> Node<'g> {
    /// Combines along `axes`, which stay with size 1.
    pub(crate) fn reduce(self, op: ReduceOp, axes: impl Axes) -> Result<Self> {
        let (shape, mut axes) = (self.shape(), self.axes(axes)?);
        axes.retain(|axis| shape[*axis] != Dim::ONE);
        axes.sort_unstable();
        let (is_trivial, op) = (axes.is_empty(), Op::Reduce(op, axes));
        self.require_type_for(&op)?;
        if is_trivial { Ok(self) } else { self.graph.apply(op, &[self]) }
    }

    reductions! {
        /// The sum along `axes`.
        sum, sum_keepdims: |x, axes| x.reduce(ReduceOp::Sum, axes);
        /// The product along `axes`.
        product, product_keepdims: |x, axes| x.reduce(ReduceOp::Product, axes);
        /// The largest value along `axes`: NaN if there is one, and the type's lowest if there are no values.
        max, max_keepdims: |x, axes| x.reduce(ReduceOp::Max, axes);
        /// The smallest value along `axes`: NaN if there is one, and the type's highest if there are no values.
        min, min_keepdims: |x, axes| x.reduce(ReduceOp::Min, axes);
        /// The mean along `axes`. That of integers is truncated.
        mean, mean_keepdims: |x, axes| {
            let shape = x.shape();
            let count: Dim = x.axes(axes)?.iter().map(|&axis| shape[axis]).product();
            // Neither the sum nor the count need fit in a narrow type.
            let wide = match x.dtype() {
                narrow if narrow.is_integer() && narrow.size() < 8 => DType::I64,
                other => other.widened(),
            };
            Ok((x.cast(wide).reduce(ReduceOp::Sum, axes)? / count).cast(x.dtype()))
        };
        /// The mean squared distance of floats from their mean along axes, as NumPy's `var` has it by default.
        variance, variance_keepdims: |x, axes| {
            let wide = x.widened()?;
            let centered = wide - wide.mean_keepdims(axes);
            Ok((centered * centered).mean_keepdims(axes).cast(x.dtype()))
        };
    }

    /// The `I64` position of the first largest value along an axis. NaN counts as the largest.
    #[track_caller]
    pub fn argmax(self, axis: isize) -> Self {
        self.graph.op("argmax", || Ok(self.position_of(ReduceOp::Max, axis, false)?.squeeze(axis)))
    }

    /// The `I64` position of the first smallest value along an axis. NaN counts as the smallest.
    #[track_caller]
    pub fn argmin(self, axis: isize) -> Self {
        self.graph.op("argmin", || Ok(self.position_of(ReduceOp::Min, axis, false)?.squeeze(axis)))
    }

    /// Where the first or `last` maximum or minimum is along an axis, which stays with size 1.
    pub(crate) fn position_of(self, extreme: ReduceOp, axis: isize, last: bool) -> Result<Self> {
        let size = self.shape()[self.axis(axis)?];
        self.graph.require(Dim::ONE, size, || format!("axis {axis} of {self:?} is empty"))?;
        let op = Op::ArgReduce { axis: self.axis(axis)?, largest: extreme == ReduceOp::Max, last };
        self.graph.apply(op, &[self.rounded()?])
    }

    /// This node rounded to its own type, which a kernel would otherwise skip for 16-bit floats.
    pub(crate) fn rounded(self) -> Result<Self> {
        let dtype = self.dtype();
        if dtype == dtype.widened() {
            return Ok(self);
        }
        self.graph.push(Op::Map(super::op::Map::Cast), &[self], dtype, self.shape())
    }

    /// 0, 1, 2 and so on along `axis`, in a shape that broadcasts with this node.
    pub(crate) fn positions(self, axis: usize) -> Self {
        let shape = self.shape();
        self.graph.iota(shape[axis]).reshape(Shape::from(vec![1; shape.len()]).with(axis, shape[axis]))
    }

    /// The sum of the elements up to and including each one along an axis.
    #[track_caller]
    pub fn cumsum(self, axis: isize) -> Self {
        self.graph.op("cumsum", || {
            let op = Op::CumSum(self.axis(axis)?);
            self.require_type_for(&op)?;
            self.graph.apply(op, &[self])
        })
    }

    /// The `count` largest values along an axis, largest first, and their `I64` positions.
    #[track_caller]
    pub fn top_k(self, axis: isize, count: impl Into<Dim>) -> (Self, Self) {
        let found = self.graph.attempt("top_k", || self.ranked(axis, count.into(), true));
        found.unwrap_or_else(|| (self.graph.poisoned(), self.graph.poisoned()))
    }

    /// As [`Self::top_k`], for the largest values or the smallest.
    pub(crate) fn ranked(self, axis: isize, count: Dim, largest: bool) -> Result<(Self, Self)> {
        let (along, shape) = (self.axis(axis)?, self.shape());
        let op = Op::TopK { axis: along, largest };
        self.require_type_for(&op)?;
        for (smaller, larger) in [(Dim::ZERO, count), (count, shape[along])] {
            self.graph
                .require(smaller, larger, || format!("cannot take {count} along axis {axis} of {shape}"))?;
        }
        let positions = self.graph.push(op, &[self], DType::I64, shape.with(along, count))?;
        Ok((self.gather(axis, positions), positions))
    }
}
