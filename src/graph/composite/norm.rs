//! Batch, layer, RMS and group normalisation. All work in `F32` at least.

use super::last_axes;
use crate::error::{Result, ensure};
use crate::graph::views::positive;
use crate::graph::{Node, Operand};
use crate::tensor::Dim;

impl<'g> Node<'g> {
    /// `(x - mean) / sqrt(variance + epsilon) * gamma + beta`, with the given statistics, as in
    /// inference. Each parameter is a vector with a value for each channel, on axis 1.
    #[track_caller]
    pub fn batch_norm(
        self,
        gamma: impl Operand<'g>,
        beta: impl Operand<'g>,
        mean: impl Operand<'g>,
        variance: impl Operand<'g>,
        epsilon: f64,
    ) -> Self {
        self.graph.op("batch_norm", || {
            let x = self.widened()?;
            let scale = x.per_channel(gamma)? / (x.per_channel(variance)? + epsilon).sqrt();
            // The mean goes first, or a large one would cancel against the scaled values' rounding errors.
            Ok(((x - x.per_channel(mean)?) * scale + x.per_channel(beta)?).cast(self.dtype()))
        })
    }

    /// Gives mean 0 and variance 1 to the last axes, as many as `gamma` has and one at least, then
    /// multiplies by `gamma` and adds `beta`.
    #[track_caller]
    pub fn layer_norm(self, gamma: impl Operand<'g>, beta: impl Operand<'g>, epsilon: f64) -> Self {
        self.graph.op("layer_norm", || {
            let (x, gamma) = (self.widened()?, self.alike(gamma)?);
            let normal = x.standardized(&last_axes(gamma.rank().max(1)), epsilon);
            Ok((normal.cast(self.dtype()) * gamma.expand(self.shape()))
                + self.alike(beta)?.expand(self.shape()))
        })
    }

    /// Divides by the root of the mean square over the last axes, as many as `gamma` has and one at
    /// least, then multiplies by `gamma`.
    #[track_caller]
    pub fn rms_norm(self, gamma: impl Operand<'g>, epsilon: f64) -> Self {
        self.graph.op("rms_norm", || {
            let (x, gamma) = (self.widened()?, self.alike(gamma)?);
            let normal = x * x.inverse_rms(&last_axes(gamma.rank().max(1)), epsilon);
            Ok(normal.cast(self.dtype()) * gamma.expand(self.shape()))
        })
    }

    /// Gives mean 0 and variance 1 to each of `groups` groups of channels in each item of
    /// `[batch, channels, ..]`, then applies `gamma` and `beta`, which have a value for each channel.
    #[track_caller]
    pub fn group_norm(
        self,
        groups: usize,
        gamma: impl Operand<'g>,
        beta: impl Operand<'g>,
        epsilon: f64,
    ) -> Self {
        self.graph.op("group_norm", || {
            let normal = self.standardized_groups(positive("groups", groups)?.into(), epsilon)?;
            Ok((normal * normal.per_channel(gamma)? + normal.per_channel(beta)?).cast(self.dtype()))
        })
    }

    /// [`Self::group_norm`] without its parameters, and [widened](Self::widened).
    fn standardized_groups(self, groups: Dim, epsilon: f64) -> Result<Self> {
        let shape = self.shape();
        ensure!(shape.len() >= 2, Graph, "the input must be [batch, channels, ..], not {self:?}");
        let members = shape[1] / groups;
        let message = || format!("{} channels do not make {groups} equal groups", shape[1]);
        self.graph.require_equal(members * groups, shape[1], message)?;
        let grouped = self.widened()?.reshape([&[shape[0], groups, members], &shape[2..]].concat());
        Ok(grouped.standardized(&last_axes(shape.len() - 1), epsilon).reshape(shape))
    }

    /// Takes the variance in a second pass, so that a large mean costs no accuracy.
    pub(crate) fn standardized(self, axes: &[isize], epsilon: f64) -> Self {
        let centered = self - self.mean_keepdims(axes);
        centered * centered.inverse_rms(axes, epsilon)
    }

    /// `1 / sqrt(mean(x²) + epsilon)` along `axes`, which stay with size 1.
    pub(crate) fn inverse_rms(self, axes: &[isize], epsilon: f64) -> Self {
        1.0 / ((self * self).mean_keepdims(axes) + epsilon).sqrt()
    }
}
