//! Matmul and conv, through ndarray's `f64` GEMM. A conv is im2col and a GEMM.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, s};

use super::collected;
use super::views::{advance, broadcast, expand, offset};
use crate::error::{Result, error};
use crate::graph::Convolution;
use crate::tensor::{DType, Sizes, Tensor};

/// How many of a conv's output places have their patches in memory at once.
const PLACES_AT_ONCE: usize = 1024;

/// Matrix `number` of those of one size that follow one another in an `f64` tensor.
fn matrix(tensor: &Tensor, number: usize, rows: usize, columns: usize) -> Result<ArrayView2<'_, f64>> {
    let elements = &tensor.as_slice()?[number * rows * columns..];
    ArrayView2::from_shape((rows, columns), elements).map_err(|why| error!(Internal, "{why}"))
}

/// An `F32` tensor, not empty, made of matrices of `size` elements, which `compute` gives by number.
fn stack(shape: &[usize], size: usize, compute: impl Fn(usize) -> Result<Array2<f64>>) -> Result<Tensor> {
    Tensor::build(DType::F32, shape, |bytes| {
        for (number, targets) in bytemuck::cast_slice_mut::<_, f32>(bytes).chunks_mut(size).enumerate() {
            targets.iter_mut().zip(&compute(number)?).for_each(|(target, &sum)| *target = sum as f32);
        }
        Ok(())
    })
}

/// The operands may have yet to be broadcast. A matrix that a batch shares stays one matrix.
pub(super) fn matmul(lhs: &Tensor, rhs: &Tensor, depth: usize, shape: &[usize]) -> Result<Tensor> {
    let (batch, rows, columns) = (&shape[..shape.len() - 2], shape[shape.len() - 2], shape[shape.len() - 1]);
    let prepared = |operand: &Tensor, matrix: [usize; 2]| -> Result<_> {
        let own = &operand.shape()[..batch.len()];
        let numbers = collected(batch.iter().product(), broadcast(own, batch))?;
        Ok((expand(&operand.cast(DType::F64)?, &[own, &matrix].concat())?, numbers))
    };
    let ((lhs, left), (rhs, right)) = (prepared(lhs, [rows, depth])?, prepared(rhs, [depth, columns])?);
    stack(shape, rows * columns, |number| {
        let mut sums = zeros(rows, columns)?;
        let (a, b) = (matrix(&lhs, left[number], rows, depth)?, matrix(&rhs, right[number], depth, columns)?);
        general_mat_mul(1.0, &a, &b, 0.0, &mut sums);
        Ok(sums)
    })
}

fn zeros(rows: usize, columns: usize) -> Result<Array2<f64>> {
    let elements = collected(rows * columns, std::iter::repeat(0.0))?;
    Array2::from_shape_vec((rows, columns), elements).map_err(|why| error!(Internal, "{why}"))
}

pub(super) fn conv(
    geometry: &Convolution,
    image: &Tensor,
    weight: &Tensor,
    shape: &[usize],
    sizes: &Sizes,
) -> Result<Tensor> {
    let (image, weight) = (image.cast(DType::F64)?, weight.cast(DType::F64)?);
    let (pixel_shape, tap_shape, place_shape) = (&image.shape()[2..], &weight.shape()[2..], &shape[2..]);
    let [pixels, taps, places] =
        [pixel_shape, tap_shape, place_shape].map(|shape| shape.iter().product::<usize>());
    let groups = geometry.groups as usize;
    let (filters, channels) = (shape[1] / groups, weight.shape()[1]);

    // For each place and then each tap, the pixel that is read, unless it is padding.
    let paddings = geometry.axes.iter().map(|axis| sizes.eval(axis.padding)).collect::<Result<Vec<_>>>()?;
    let (both_shapes, rank) = ([place_shape, tap_shape].concat(), paddings.len());
    let mut at = vec![0; 2 * rank];
    let reads = std::iter::repeat_with(|| {
        let index = geometry.axes.iter().enumerate().map(|(axis, sliding)| {
            at[axis] * sliding.stride + at[rank + axis] * sliding.dilation - paddings[axis]
        });
        let pixel = offset(index, pixel_shape);
        advance(&mut at, &both_shapes);
        pixel
    });
    let reads = collected(places.saturating_mul(taps), reads)?;

    // Each matrix is one group of one image.
    stack(shape, filters * places, |number| {
        let planes = matrix(&image, number, channels, pixels)?;
        let weights = matrix(&weight, number % groups, filters, channels * taps)?;
        let mut sums = zeros(filters, places)?;
        for first in (0..places).step_by(PLACES_AT_ONCE) {
            let count = PLACES_AT_ONCE.min(places - first);
            let patches = Array2::from_shape_fn((channels * taps, count), |(row, place)| {
                reads[(first + place) * taps + row % taps].map_or(0.0, |pixel| planes[[row / taps, pixel]])
            });
            sums.slice_mut(s![.., first..first + count]).assign(&weights.dot(&patches));
        }
        Ok(sums)
    })
}
