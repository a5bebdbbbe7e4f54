//! Interpolation along spatial axes.

use super::{Interpolation, last_axes};
use crate::error::Result;
use crate::graph::views::positive;
use crate::graph::{Node, PerAxis};
use crate::tensor::{DType, Dim, Shape};

/// Up to this many taps are added one by one, which fuses with the ops around. More are a reduction.
const UNROLLED_TAPS: i64 = 4;

/// How much each element near a point counts in the value interpolated there.
#[derive(Clone, Copy)]
pub(crate) struct Filter {
    /// The parameter of Keys' cubic. If it is `None`, the filter is linear.
    pub cubic: Option<f64>,
    /// What distances are multiplied by. Below 1, the filter widens to smooth what is shrunk.
    pub sharpness: f64,
    /// The same as a ratio of sizes, which may be named: distances are multiplied by the second over the first.
    pub shrinking: Option<[Dim; 2]>,
    /// Whether elements past the ends count for nothing, where otherwise the ends repeat.
    pub inside_only: bool,
}

impl Filter {
    const LINEAR: Self = Self { cubic: None, sharpness: 1.0, shrinking: None, inside_only: false };

    /// How many elements on each side of a point count.
    fn radius(self) -> Dim {
        let radius = (if self.cubic.is_some() { 2.0 } else { 1.0 } / self.sharpness).ceil() as i64;
        self.shrinking.map_or(radius.into(), |[old, new]| (old * radius + new - 1) / new)
    }

    pub(super) fn weights(self, distance: Node<'_>) -> Node<'_> {
        let x = distance.abs() * self.sharpness;
        let x = self.shrinking.map_or(x, |[old, new]| x * new / old);
        let Some(a) = self.cubic else { return (1.0 - x).relu() };
        let near = (x * (a + 2.0) - (a + 3.0)) * x * x + 1.0;
        let far = (((x - 5.0) * x + 8.0) * x - 4.0) * a;
        x.less_equal(1).select(near, x.less(2).select(far, 0))
    }
}

impl<'g> Node<'g> {
    /// Repeats each element of `[batch, channels, ..]` `factor` times along each spatial axis.
    #[track_caller]
    pub fn upsample_nearest(self, factor: impl Into<PerAxis>) -> Self {
        self.graph.op("upsample_nearest", || {
            self.upsample(factor.into(), |node, axis, factor| node.repeat_each(axis, factor.into()))
        })
    }

    /// Enlarges each spatial axis of `[batch, channels, ..]` by `factor`, interpolating linearly
    /// between the centres of elements, as PyTorch does with `align_corners=False`.
    #[track_caller]
    pub fn upsample_linear(self, factor: impl Into<PerAxis>) -> Self {
        self.graph.op("upsample_linear", || {
            let enlarged = self.widened()?.upsample(factor.into(), |node, axis, factor| {
                let places = self.graph.iota(node.dim(axis) * factor).cast(DType::F64);
                node.interpolate(axis, (places + 0.5) / factor - 0.5, Filter::LINEAR)
            })?;
            Ok(enlarged.cast(self.dtype()))
        })
    }

    /// Gives the last axes the sizes `to`, as Pillow does, and PyTorch with `antialias=True`: what shrinks is smoothed.
    /// Integers, such as the bytes of an image, are interpolated as floats and rounded.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph, Interpolation};
    /// # let graph = Graph::new();
    /// let photo = graph.input("photo", DType::U8, (graph.dim("height"), graph.dim("width"), 3));
    /// let small = photo.permute([2, 0, 1]).resize((224, 224), Interpolation::Linear);
    /// assert_eq!(small.shape(), [3, 224, 224].into());
    /// ```
    #[track_caller]
    pub fn resize(self, to: impl Into<Shape>, interpolation: Interpolation) -> Self {
        self.graph.op("resize", || {
            let (to, dtype) = (to.into(), self.dtype());
            let is_nearest = interpolation == Interpolation::Nearest;
            let is_rounded = !is_nearest && !dtype.is_float();
            let wide =
                if dtype.size() > 2 && is_rounded || dtype == DType::F64 { DType::F64 } else { DType::F32 };
            let mut resized = if is_nearest { self } else { self.cast(wide) };
            for (axis, &new) in
                last_axes(to.len()).into_iter().zip(to.iter()).filter(|it| self.dim(it.0) != *it.1)
            {
                let (old, places) = (self.dim(axis), self.graph.iota(new));
                self.graph.require(Dim::ONE, old, || format!("axis {axis} of {self:?} is empty"))?;
                let cubic = (interpolation == Interpolation::Cubic).then_some(-0.5);
                let filter = Filter {
                    cubic,
                    shrinking: Some([old.max(new), new.max(1)]),
                    inside_only: true,
                    ..Filter::LINEAR
                };
                resized = match is_nearest {
                    true => resized.take(axis, (places * 2 + 1) * old / (new * 2)),
                    false => resized.interpolate(
                        axis,
                        (places.cast(DType::F64) + 0.5) * old / new - 0.5,
                        filter,
                    )?,
                };
            }
            Ok(if is_rounded { resized.round() } else { resized }.cast(dtype))
        })
    }

    fn upsample(self, factors: PerAxis, enlarge: impl Fn(Self, isize, i64) -> Result<Self>) -> Result<Self> {
        let factors = factors.spread("factor", self.spatial()?.len())?;
        (2..factors.len() as isize + 2).zip(factors).rev().try_fold(self, |node, (axis, factor)| {
            match positive("factor", factor)? {
                1 => Ok(node),
                factor => enlarge(node, axis, factor),
            }
        })
    }

    /// Each element along an axis `count` times in a row.
    pub(crate) fn repeat_each(self, axis: isize, count: Dim) -> Result<Self> {
        let (axis, shape) = (self.axis(axis)?, self.shape());
        let repeated = [&shape[..=axis], &[count], &shape[axis + 1..]].concat();
        Ok(self.unsqueeze(axis as isize + 1).expand(repeated).reshape(shape.with(axis, shape[axis] * count)))
    }

    /// The values along an axis at `points`, a vector of floats in which element `i` lies at `i`.
    pub(crate) fn interpolate(self, axis: isize, points: Self, filter: Filter) -> Result<Self> {
        let (later_axes, last) = (self.axes_after(axis)?, self.dim(axis) - 1);
        let taps = filter.radius() * 2;
        // Both are `[taps, points]`.
        let places =
            (self.graph.iota(taps) + (-filter.radius() + 1)).trailed(1) + points.floor().cast(DType::I64);
        let mut weights = filter.weights(places.cast(points.dtype()) - points);
        let inside = places.clamp(0, last);
        if filter.inside_only {
            weights = inside.equal(places).select(weights, 0);
        }
        if filter.inside_only || filter.sharpness != 1.0 {
            weights = weights / weights.sum_keepdims(0);
        }
        let terms = |places: Self, weights: Self| {
            self.take(axis, places) * weights.cast(self.dtype()).trailed(later_axes)
        };
        let term =
            |tap: i64| terms(inside.slice(0, tap..=tap).squeeze(0), weights.slice(0, tap..=tap).squeeze(0));
        Ok(match taps.known() {
            Some(taps @ ..=UNROLLED_TAPS) => (1..taps).fold(term(0), |sum, tap| sum + term(tap)),
            _ => terms(inside, weights).sum(self.axis(axis)? as isize),
        })
    }
}
