//! Quantisation in ordinary ops, in the spellings that the optimiser turns into integer and block-quantised GEMMs.

use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::tensor::{DType, Dim, Tensor};

impl<'g> Node<'g> {
    /// The unsigned codes of 1, 2, 4 or 8 bits in these bytes, along the last axis, the lowest bits first.
    pub(crate) fn unpack(self, bits: u32) -> Result<Self> {
        ensure!(
            self.dtype() == DType::U8 && self.rank() > 0,
            Graph,
            "packed codes are an array of u8, not {self:?}"
        );
        if bits == 8 {
            return Ok(self);
        }
        let shifts: Vec<u8> = (0..8).step_by(bits as usize).collect();
        let shifts = Tensor::from_vec(shifts, [8 / bits as usize])?;
        Ok((self.unsqueeze(-1) >> shifts & ((1 << bits) - 1)).flatten(-2))
    }

    /// Bytes of two of these codes each, which are from 0 to 15, along the last axis.
    pub(crate) fn pack_nibbles(self) -> Self {
        let codes = self.cast(DType::U8);
        codes.step_by(-1, 2) | codes.slice(-1, 1..).step_by(-1, 2) << 4
    }

    /// These values, one for each `block` along an axis, at each of its `length` elements. The last block may be short.
    pub(crate) fn per_element(self, axis: isize, block: i64, length: Dim) -> Result<Self> {
        let message = || {
            format!("{self:?} does not have a value along axis {axis} for each {block} of {length} elements")
        };
        let values = self.conform(self.axis(axis)?, (length + (block - 1)) / block, message)?;
        Ok(values.repeat_each(axis, block.into())?.slice(axis, ..length))
    }

    /// `(self - zero_point) * scale`, in `F32` unless the scale is wider. Both broadcast to these integers.
    pub(crate) fn dequantize(self, scale: Self, zero_point: Option<Self>) -> Result<Self> {
        ensure!(self.dtype().is_integer(), Graph, "quantised values are integers, not {self:?}");
        let scale = scale.widened()?;
        let fitted = |node: Self| node.cast(scale.dtype()).expand(self.shape());
        Ok(zero_point.map_or(fitted(self), |zero_point| fitted(self) - fitted(zero_point)) * fitted(scale))
    }

    /// `round(self / scale) + zero_point`, saturated to the zero point's type. Ties round to even.
    pub(crate) fn quantize(self, scale: Self, zero_point: Self) -> Result<Self> {
        ensure!(zero_point.dtype().is_integer(), Graph, "a zero point is an integer, not {zero_point:?}");
        let scale = scale.widened()?;
        let fitted = |node: Self| node.cast(scale.dtype()).expand(self.shape());
        Ok(((fitted(self) / fitted(scale)).round() + fitted(zero_point)).cast(zero_point.dtype()))
    }

    /// These values as `U8`, with the scale and the zero point that just cover them and 0.
    pub(crate) fn quantize_dynamically(self) -> Result<[Self; 3]> {
        let x = self.widened()?;
        // The extremes of each row come first, as those can be found by the kernel that computes it.
        let rows = if x.rank() == 0 { x.unsqueeze(0) } else { x };
        let (min, max) = (rows.min(-1).min(..).minimum(0), rows.max(-1).max(..).maximum(0));
        let scale = max.equal(min).select(1, (max - min) / 255);
        let zero_point = (0 - min / scale).round().cast(DType::U8);
        Ok([x.quantize(scale, zero_point)?, scale, zero_point])
    }
}
