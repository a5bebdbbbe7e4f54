//! Ops that change the size of spatial axes: interpolation and transposed convolution.

use super::last_axes;
use crate::error::{Result, ensure};
use crate::graph::views::positive;
use crate::graph::{Conv, Node, Operand, PerAxis, Sliding};
use crate::tensor::{DType, Dim, Shape};

/// Up to this many taps are added one by one, which fuses with the ops around. More are a reduction.
const UNROLLED_TAPS: i64 = 4;

/// How much each element near a point counts in the value interpolated there.
#[derive(Clone, Copy)]
pub(crate) struct Filter {
    /// The parameter of Keys' cubic. With none, the filter is linear.
    pub cubic: Option<f64>,
    /// What distances are multiplied by. Below 1, the filter widens to smooth what is shrunk.
    pub sharpness: f64,
    /// Whether elements past the ends count for nothing, where otherwise the ends repeat.
    pub inside_only: bool,
}

impl Filter {
    const LINEAR: Self = Self { cubic: None, sharpness: 1.0, inside_only: false };

    /// How many elements on each side of a point count.
    fn radius(self) -> i64 {
        (if self.cubic.is_some() { 2.0 } else { 1.0 } / self.sharpness).ceil() as i64
    }

    fn weights(self, distance: Node<'_>) -> Node<'_> {
        let x = distance.abs() * self.sharpness;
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

    fn upsample(self, factors: PerAxis, enlarge: impl Fn(Self, isize, i64) -> Result<Self>) -> Result<Self> {
        let factors = factors.spread("factor", self.spatial()?.len())?;
        (2..).zip(factors).try_fold(self, |node, (axis, factor)| match positive("factor", factor)? {
            1 => Ok(node),
            factor => enlarge(node, axis, factor),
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
        let taps = Dim::from(filter.radius()) * 2;
        // Both are `[taps, points]`.
        let places =
            (self.graph.iota(taps) + (1 - filter.radius())).trailed(1) + points.floor().cast(DType::I64);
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

    /// The adjoint of [`conv`](Self::conv) with the same options: each element of
    /// `[batch, channels, ..]` adds a copy of a `weight` of `[channels, filters / groups, ..]`.
    ///
    /// Padding crops the result, which has `(size - 1) * stride + (taps - 1) * dilation + 1` elements
    /// along an axis before that. PyTorch's `output_padding` is that much less padding after.
    #[track_caller]
    pub fn conv_transpose(self, weight: impl Operand<'g>, options: Conv) -> Self {
        self.graph.op("conv_transpose", || {
            let axes = options.axes(self.spatial()?.len())?;
            self.convolve_transposed(self.alike(weight)?, &axes, positive("groups", options.groups)?)
        })
    }

    /// A transposed conv whose paddings are sizes, and may be negative, as in [`Self::convolve`].
    pub(crate) fn convolve_transposed(
        self,
        weight: Self,
        axes: &[(Sliding, Dim)],
        groups: i64,
    ) -> Result<Self> {
        let (input, filter) = (self.shape(), weight.shape());
        let complaint = || format!("the weight {filter} does not fit the input {input} in {groups} group(s)");
        ensure!(input.len() == axes.len() + 2 && filter.len() == input.len(), Graph, "{}", complaint());
        for channels in [input[1], filter[0]] {
            self.graph.require_equal(channels, filter[0] / groups * groups, complaint)?;
        }
        let has_whole_phases = |((sliding, _), &taps): (&(Sliding, Dim), &Dim)| {
            sliding.stride == 1 || (sliding.dilation == 1 && taps % sliding.stride == Dim::ZERO)
        };
        match axes.iter().zip(&filter[2..]).all(has_whole_phases) {
            true => self.interleaved_convs(weight, axes, groups),
            false => self.overlapped_products(weight, axes, groups),
        }
    }

    /// Outputs that lie a stride apart, a phase, are a plain conv with every `stride`th tap reversed.
    /// One conv computes all the phases as filters of their own, and a view interleaves them.
    fn interleaved_convs(self, weight: Self, axes: &[(Sliding, Dim)], groups: i64) -> Result<Self> {
        let (filter, count) = (weight.shape(), axes.len() as isize);
        let (batch, depth, columns) = (self.dim(0), filter[0] / groups, filter[1]);
        let phases: Vec<Dim> = axes.iter().map(|axis| axis.0.stride.into()).collect();
        let taps: Vec<Dim> = filter[2..].iter().zip(&phases).map(|(&taps, &phases)| taps / phases).collect();
        let pairs = |outer: &[Dim]| outer.iter().zip(&phases).flat_map(|(&a, &b)| [a, b]).collect::<Vec<_>>();

        // From `[group, depth, column, (tap, phase)..]` to `[(group, phase.., column), depth, tap..]`.
        let weight = weight.reshape([&[groups.into(), depth, columns], &pairs(&taps)[..]].concat());
        let every_other = |first: isize| (0..count).map(move |axis| first + 2 * axis);
        let order: Vec<isize> =
            [0].into_iter().chain(every_other(4)).chain([2, 1]).chain(every_other(3)).collect();
        let filters = phases.iter().copied().product::<Dim>() * columns * groups;
        let weight = every_other(3).fold(weight, |weight, axis| weight.flip(axis)).permute(order);
        let weight = weight.reshape([&[filters, depth], &taps[..]].concat());

        // Whole strides of the crop are never computed.
        let plain = axes.iter().zip(&taps).map(|(&(Sliding { stride, dilation, padding }, after), &taps)| {
            let full = (taps - 1) * dilation;
            (Sliding { stride: 1, dilation, padding: full - padding / stride }, full - after / stride)
        });
        let convolved = self.convolve(weight, &plain.collect::<Vec<_>>(), groups)?;

        // From `[batch, group, phase.., column, place..]` to `[batch, (group, column), (place, phase)..]`.
        let places = convolved.spatial()?;
        let convolved =
            convolved.reshape([&[batch, groups.into()], &phases[..], &[columns], &places].concat());
        let order =
            [0, 1, count + 2].into_iter().chain((0..count).flat_map(|axis| [count + 3 + axis, 2 + axis]));
        let sizes = places.iter().zip(&phases).map(|(&places, &phases)| places * phases);
        let shape: Shape = [batch, columns * groups].into_iter().chain(sizes).collect();
        let whole = convolved.permute(order.collect::<Vec<_>>()).reshape(shape);
        Ok((2..).zip(axes).fold(whole, |node, (axis, &(Sliding { stride, padding, .. }, after))| {
            node.pad(axis, -(padding % stride), -(after % stride), 0)
        }))
    }

    /// One matmul gives each input's product with each tap, and these are added up where they land.
    fn overlapped_products(self, weight: Self, axes: &[(Sliding, Dim)], groups: i64) -> Result<Self> {
        let (places, taps, count) = (self.spatial()?, weight.spatial()?, axes.len() as isize);
        let (batch, depth, columns) = (self.dim(0), weight.dim(0) / groups, weight.dim(1));
        let product = |sizes: &[Dim]| sizes.iter().copied().product::<Dim>();
        let rows = self.reshape((batch, groups, depth, product(&places))).transpose(2, 3);
        let weight = weight.reshape((groups, depth, columns, product(&taps))).transpose(2, 3);
        let products = rows.matmul(weight.reshape((groups, depth, product(&taps) * columns)));
        let mut windows = products
            .reshape((batch, groups, product(&places), product(&taps), columns))
            .permute([0, 1, 4, 2, 3])
            .reshape([&[batch, columns * groups], &places[..], &taps].concat());
        for (number, &(Sliding { stride, dilation, padding }, after)) in axes.iter().enumerate() {
            let size = (places[number] - 1) * stride + (taps[number] - 1) * dilation + 1;
            // The axis's own taps are last while it is unwindowed.
            let (axis, tap_axis) = (number + 2, number as isize - count);
            let spread =
                windows.transpose(tap_axis, -1).unwindow(axis, size, stride as usize, dilation as usize)?;
            windows = spread.transpose(tap_axis, -1).pad(axis as isize, -padding, -after, 0);
        }
        Ok(windows.sum(last_axes(axes.len())))
    }
}
