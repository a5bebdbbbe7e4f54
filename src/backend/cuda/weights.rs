//! A launch plan's weights: made from their tensors, and uploaded once.

use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::plan::{ALIGNMENT, PackedAxis, Packing, Weight};
use crate::device::cuda::{Gpu, GpuMemory};
use crate::device::weight_on_gpu;
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// Only one weight at a time is made on the host.
pub(super) fn upload(weights: &[Weight], tensors: &[Tensor], gpu: Gpu) -> Result<Vec<Arc<GpuMemory>>> {
    weights.iter().map(|weight| weight_on_gpu(gpu, weight.make(tensors)?.bytes()?)).collect()
}

impl Weight {
    /// Where each weight starts in one block of them all, and where that ends.
    pub fn offsets(weights: &[Self], tensors: &[Tensor]) -> (Vec<usize>, usize) {
        let mut end = 0;
        let place = |Self { tensor, packing }: &Self| {
            let bytes =
                packing.as_ref().map_or(tensors[*tensor].byte_len(), |it| it.elements * it.dtype.size());
            let start = end;
            end = bytes.next_multiple_of(ALIGNMENT).saturating_add(start);
            start
        };
        (weights.iter().map(place).collect(), end)
    }

    /// What goes on the device, as a tensor on the host.
    pub fn make(&self, tensors: &[Tensor]) -> Result<Tensor> {
        let source = tensors[self.tensor].to_host()?;
        let Some(packing) = &self.packing else { return Ok(source) };
        let source = convert(&source, packing.dtype)?;
        let source = source.bytes()?;
        Tensor::build(packing.dtype, &[packing.elements], |target| {
            target.fill(0);
            match packing.dtype.size() {
                1 => pack::<1>(packing, source, target),
                2 => pack::<2>(packing, source, target),
                4 => pack::<4>(packing, source, target),
                _ => pack::<8>(packing, source, target),
            }
            Ok(())
        })
    }
}

/// A cast, with vector instructions for the two that nearly all weights take.
fn convert(source: &Tensor, dtype: DType) -> Result<Tensor> {
    if source.dtype() != DType::F32 || !matches!(dtype, DType::F16 | DType::BF16) || source.elements() == 0 {
        return source.cast(dtype);
    }
    let floats = source.as_slice()?;
    Tensor::build(dtype, source.shape(), |bytes| {
        match dtype {
            DType::F16 => bytemuck::cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(floats),
            _ => bytemuck::cast_slice_mut::<_, bf16>(bytes).convert_from_f32_slice(floats),
        }
        Ok(())
    })
}

/// Copies elements of `N` bytes.
fn pack<const N: usize>(packing: &Packing, source: &[u8], target: &mut [u8]) {
    if packing.axes.iter().all(|axis| axis.extent > 0) {
        copy(source.as_chunks::<N>().0, packing.offset, target.as_chunks_mut().0, 0, &packing.axes);
    }
}

/// Recurses once for each axis, of which a kernel has at most 64.
fn copy<T: Copy>(source: &[T], from: i64, target: &mut [T], to: i64, axes: &[PackedAxis]) {
    let Some((axis, inner)) = axes.split_first() else { return target[to as usize] = source[from as usize] };
    for step in 0..axis.extent {
        let (from, to) = (from + step * axis.source_stride, to + step * axis.target_stride);
        match inner {
            [] => target[to as usize] = source[from as usize],
            _ => copy(source, from, target, to, inner),
        }
    }
}
