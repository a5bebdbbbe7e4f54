//! The ops of neural networks that are made of primitives, so that no later stage need know them.

mod activation;
mod attention;
mod conv_transpose;
mod decoding;
mod einsum;
mod fft;
mod interpolate;
mod norm;
mod pool;
mod quantize;
mod random;
mod rearrange;
mod recurrent;
mod upsample;

pub use attention::Attention;
pub(super) use attention::Chunked;
pub use decoding::Sampling;
pub(crate) use interpolate::Border;
pub use interpolate::Interpolation;
pub use pool::Pool;
pub(crate) use pool::PoolAxis;
pub(crate) use random::{GOLDEN, mantissa_bits, mix};
pub use rearrange::Padding;
pub use recurrent::Recurrent;
pub(crate) use recurrent::{Activation, Cell};
pub(crate) use upsample::Filter;

use super::{Node, Operand};
use crate::error::{Result, ensure};
use crate::tensor::{Dim, Shape};

impl<'g> Node<'g> {
    /// This node of floats, in `F32` if it is narrower: a sum of squares overflows 16 bits.
    pub(crate) fn widened(self) -> Result<Self> {
        ensure!(self.dtype().is_float(), Graph, "it takes floats, not {self:?}");
        Ok(self.cast(self.dtype().widened()))
    }

    /// The sizes of the axes after batch and channels. There must be one at least.
    pub(crate) fn spatial(self) -> Result<Vec<Dim>> {
        ensure!(self.rank() > 2, Graph, "the input must be [batch, channels, spatial..], not {self:?}");
        Ok(self.shape()[2..].to_vec())
    }

    /// A vector with a value for each channel, or one for all, in this node's type and shaped to
    /// broadcast along its axis 1.
    pub(crate) fn per_channel(self, values: impl Operand<'g>) -> Result<Self> {
        let values = self.graph.operand(values, Some(self.dtype()))?;
        let shape = Shape::from(vec![1; self.rank()]).with(self.axis(1)?, self.dim(1));
        Ok(values.cast(self.dtype()).expand([shape[1]]).reshape(shape))
    }

    /// How many axes come after `axis`.
    pub(crate) fn axes_after(self, axis: isize) -> Result<usize> {
        self.axis(axis).map(|axis| self.rank() - 1 - axis)
    }

    /// This node with `count` more axes of size 1 at the end.
    pub(crate) fn trailed(self, count: usize) -> Self {
        self.reshape([&self.shape()[..], &vec![Dim::ONE; count]].concat())
    }
}

/// The last `count` axes.
pub(crate) fn last_axes(count: usize) -> Vec<isize> {
    (-(count as isize)..0).collect()
}
