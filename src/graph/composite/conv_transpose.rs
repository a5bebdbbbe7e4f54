//! Transposed convolution, as plain convs or as a matmul.

use super::last_axes;
use crate::error::{Result, ensure};
use crate::graph::views::positive;
use crate::graph::{Conv, Node, Operand, Sliding};
use crate::tensor::{Dim, Shape};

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
        let has_whole_phases = |((sliding, _), &taps): (&(Sliding, Dim), &Dim)| {
            sliding.stride == 1 || (sliding.dilation == 1 && taps % sliding.stride == Dim::ZERO)
        };
        match axes.iter().zip(&filter[2..]).all(has_whole_phases) {
            true => self.interleaved_convs(weight, axes, groups),
            false => self.matmul_col2im(weight, axes, groups),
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
