//! Transposed convolution, as plain convs or as a matmul.
//!
//! Outputs that lie a stride apart, a *phase*, are a plain conv with every `stride`th tap reversed.

use super::last_axes;
use crate::error::{Result, ensure};
use crate::graph::views::positive;
use crate::graph::{Conv, Node, Operand, Sliding};
use crate::tensor::{Dim, Shape};

/// The maximum number of phases that get a conv each.
const MAX_PHASES: i64 = 16;

/// An axis of the conv of a phase that has `taps`, where the first phase has `most`. Whole strides of the crop are
/// never computed.
fn phase_axis(
    (Sliding { stride, dilation, padding }, after): (Sliding, Dim),
    taps: Dim,
    most: Dim,
) -> (Sliding, Dim) {
    let before = (taps - 1) * dilation - padding / stride;
    (Sliding { stride: 1, dilation, padding: before }, (most - 1) * dilation - after / stride)
}

impl<'g> Node<'g> {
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
        let message = || format!("the weight {filter} does not fit the input {input} in {groups} group(s)");
        ensure!(input.len() == axes.len() + 2 && filter.len() == input.len(), Graph, "{}", message());
        for channels in [input[1], filter[0]] {
            self.graph.require_equal(channels, filter[0] / groups * groups, message)?;
        }
        let sliding = || axes.iter().map(|axis| axis.0).zip(&filter[2..]);
        let is_even = sliding().all(|(it, &taps)| taps % it.stride == Dim::ZERO);
        let phases = sliding().fold(1, |phases, (it, _)| it.stride.saturating_mul(phases));
        let has_taps = sliding().all(|(it, taps)| taps.known().is_some_and(|taps| taps >= it.stride));
        let size = |((&(it, after), &places), &taps): ((&(Sliding, Dim), &Dim), &Dim)| {
            (places - 1) * it.stride + (taps - 1) * it.dilation + 1 - it.padding - after
        };
        let sizes: Vec<_> = axes.iter().zip(&input[2..]).zip(&filter[2..]).map(size).collect();
        if sliding().any(|(it, _)| it.stride > 1 && it.dilation > 1) {
            self.matmul_col2im(weight, axes, groups)
        } else if is_even {
            Ok(self.joint_phases(weight, axes, groups)?.interleaved(axes, &sizes))
        } else if has_taps && phases <= MAX_PHASES {
            Ok(self.separate_phases(weight, axes, groups)?.interleaved(axes, &sizes))
        } else {
            self.matmul_col2im(weight, axes, groups)
        }
    }

    /// Where the phases have equally many taps, one conv computes them all, as filters of their own.
    fn joint_phases(self, weight: Self, axes: &[(Sliding, Dim)], groups: i64) -> Result<Self> {
        let (filter, count) = (weight.shape(), axes.len() as isize);
        let (depth, columns) = (filter[0] / groups, filter[1]);
        let phases: Vec<Dim> = axes.iter().map(|axis| axis.0.stride.into()).collect();
        let taps: Vec<Dim> = filter[2..].iter().zip(&phases).map(|(&taps, &phases)| taps / phases).collect();
        let pairs: Vec<_> = taps.iter().zip(&phases).flat_map(|(&a, &b)| [a, b]).collect();

        // From `[group, depth, column, (tap, phase)..]` to `[(group, phase.., column), depth, tap..]`.
        let weight = weight.reshape([&[groups.into(), depth, columns], &pairs[..]].concat());
        let every_other = |first: isize| (0..count).map(move |axis| first + 2 * axis);
        let order: Vec<isize> =
            [0].into_iter().chain(every_other(4)).chain([2, 1]).chain(every_other(3)).collect();
        let phases = phases.iter().copied().product::<Dim>();
        let weight = every_other(3).fold(weight, |weight, axis| weight.flip(axis)).permute(order);
        let weight = weight.reshape([&[phases * columns * groups, depth], &taps[..]].concat());
        let plain = axes.iter().zip(&taps).map(|(&axis, &taps)| phase_axis(axis, taps, taps));
        let convolved = self.convolve(weight, &plain.collect::<Vec<_>>(), groups)?;
        Ok(convolved
            .reshape([&[self.dim(0), groups.into(), phases, columns], &convolved.spatial()?[..]].concat()))
    }

    /// A conv for each phase, with just the taps that it has, so that no product is of a zero.
    fn separate_phases(self, weight: Self, axes: &[(Sliding, Dim)], groups: i64) -> Result<Self> {
        let (filter, taps) = (weight.shape(), weight.spatial()?);
        let (depth, columns) = (filter[0] / groups, filter[1]);
        let weight = weight.reshape([&[groups.into(), depth, columns], &taps[..]].concat()).transpose(1, 2);
        let mut weights = vec![weight.reshape([&[columns * groups, depth], &taps[..]].concat())];
        for (axis, (Sliding { stride, .. }, _)) in (2..).zip(axes) {
            let phase = |weight: Self, first: i64| {
                weight.slice(axis, first..).step_by(axis, *stride as usize).flip(axis)
            };
            weights =
                weights.into_iter().flat_map(|it| (0..*stride).map(move |first| phase(it, first))).collect();
        }
        let convolved = weights.into_iter().map(|weight| {
            let most = axes.iter().zip(&taps).map(|(axis, &taps)| (taps - 1) / axis.0.stride + 1);
            let plain = axes
                .iter()
                .zip(weight.spatial()?)
                .zip(most)
                .map(|((&axis, own), most)| phase_axis(axis, own, most));
            let phase = self.convolve(weight, &plain.collect::<Vec<_>>(), groups)?;
            Ok(phase.reshape([&[self.dim(0), groups.into(), columns], &phase.spatial()?[..]].concat()))
        });
        Ok(self.graph.stack(2, convolved.collect::<Result<Vec<_>>>()?))
    }

    /// From `[batch, group, phase, column, place..]` to `[batch, (group, column), (place, phase)..]`, cropped to `sizes`.
    fn interleaved(self, axes: &[(Sliding, Dim)], sizes: &[Dim]) -> Self {
        let (shape, count) = (self.shape(), axes.len() as isize);
        let (phases, places) =
            (Vec::from_iter(axes.iter().map(|axis| Dim::from(axis.0.stride))), &shape[4..]);
        let order =
            [0, 1, count + 2].into_iter().chain((0..count).flat_map(|axis| [count + 3 + axis, 2 + axis]));
        let whole = places.iter().zip(&phases).map(|(&places, &phases)| places * phases);
        let whole = self
            .reshape([&shape[..2], &phases, &shape[3..]].concat())
            .permute(order.collect::<Vec<_>>())
            .reshape([shape[0], shape[1] * shape[3]].into_iter().chain(whole).collect::<Shape>());
        (2..).zip(axes).zip(sizes).fold(
            whole,
            |node, ((axis, &(Sliding { stride, padding, .. }, _)), &size)| {
                node.pad(axis, -(padding % stride), size + padding % stride - node.dim(axis), 0)
            },
        )
    }

    /// One matmul multiplies each input by each tap, and col2im adds up the results that land on one output.
    fn matmul_col2im(self, weight: Self, axes: &[(Sliding, Dim)], groups: i64) -> Result<Self> {
        let (places, taps, count) = (self.spatial()?, weight.spatial()?, axes.len() as isize);
        let (batch, depth, columns) = (self.dim(0), weight.dim(0) / groups, weight.dim(1));
        let product = |sizes: &[Dim]| sizes.iter().copied().product::<Dim>();
        let rows = self.reshape((batch, groups, depth, product(&places))).transpose(2, 3);
        let weight = weight.reshape((groups, depth, columns, product(&taps))).transpose(2, 3);
        let patches = rows.matmul(weight.reshape((groups, depth, product(&taps) * columns)));
        let mut windows = patches
            .reshape((batch, groups, product(&places), product(&taps), columns))
            .permute([0, 1, 4, 2, 3])
            .reshape([&[batch, columns * groups], &places[..], &taps].concat());
        for (number, &(Sliding { stride, dilation, padding }, after)) in axes.iter().enumerate() {
            let size = (places[number] - 1) * stride + (taps[number] - 1) * dilation + 1;
            // The axis's own taps are last while it is col2imed.
            let (axis, tap_axis) = (number + 2, number as isize - count);
            let spread =
                windows.transpose(tap_axis, -1).col2im(axis, size, stride as usize, dilation as usize)?;
            windows = spread.transpose(tap_axis, -1).pad(axis as isize, -padding, -after, 0);
        }
        Ok(windows.sum(last_axes(axes.len())))
    }
}
