//! Matmul and conv, through ndarray's GEMM. A conv is im2col and a GEMM.

use std::num::Wrapping;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, LinalgScalar, s};

use super::collected;
use super::views::{advance, broadcast, expand, offset};
use crate::error::{Result, error};
use crate::graph::Convolution;
use crate::tensor::{DType, Sizes, Tensor};

/// How many of a conv's output places have their patches in memory at once.
const PLACES_AT_ONCE: usize = 1024;

/// What products are summed in.
pub(super) trait Sum: LinalgScalar + bytemuck::Pod {
    const DTYPE: DType;
}

impl Sum for f64 {
    const DTYPE: DType = DType::F64;
}

impl Sum for Wrapping<i32> {
    const DTYPE: DType = DType::I32;
}

/// Matrix `number` of those of one size that follow one another in a tensor of `T`, which may be empty.
fn matrix<T: Sum>(tensor: &Tensor, number: usize, rows: usize, columns: usize) -> Result<ArrayView2<'_, T>> {
    let elements = &bytemuck::try_cast_slice(tensor.bytes()?).unwrap_or(&[])[number * rows * columns..];
    ArrayView2::from_shape((rows, columns), elements).map_err(|why| error!(Internal, "{why}"))
}

/// A tensor, not empty, made of matrices of `size` elements, which `compute` gives by number.
fn stack<T: Sum>(
    dtype: DType,
    shape: &[usize],
    size: usize,
    compute: impl Fn(usize) -> Result<Array2<T>>,
) -> Result<Tensor> {
    let sums = Tensor::build(T::DTYPE, shape, |bytes| {
        for (number, targets) in bytemuck::cast_slice_mut::<_, T>(bytes).chunks_mut(size).enumerate() {
            targets.iter_mut().zip(&compute(number)?).for_each(|(target, &sum)| *target = sum);
        }
        Ok(())
    });
    sums?.cast(dtype.widened())
}

/// The operands may have yet to be broadcast. A matrix that a batch shares stays one matrix.
pub(super) fn matmul<T: Sum>(lhs: &Tensor, rhs: &Tensor, depth: usize, shape: &[usize]) -> Result<Tensor> {
    let (batch, rows, columns) = (&shape[..shape.len() - 2], shape[shape.len() - 2], shape[shape.len() - 1]);
    let dtype = lhs.dtype();
    let prepared = |operand: &Tensor, matrix: [usize; 2]| -> Result<_> {
        let own = &operand.shape()[..batch.len()];
        let numbers = collected(batch.iter().product(), broadcast(own, batch))?;
        Ok((expand(&operand.cast(T::DTYPE)?, &[own, &matrix].concat())?, numbers))
    };
    let ((lhs, left), (rhs, right)) = (prepared(lhs, [rows, depth])?, prepared(rhs, [depth, columns])?);
    stack(dtype, shape, rows * columns, |number| {
        let mut sums = zeros(rows, columns)?;
        let (a, b) = (matrix(&lhs, left[number], rows, depth)?, matrix(&rhs, right[number], depth, columns)?);
        general_mat_mul(T::one(), &a, &b, T::zero(), &mut sums);
        Ok(sums)
    })
}

fn zeros<T: Sum>(rows: usize, columns: usize) -> Result<Array2<T>> {
    let elements = collected(rows * columns, std::iter::repeat(T::zero()))?;
    Array2::from_shape_vec((rows, columns), elements).map_err(|why| error!(Internal, "{why}"))
}

pub(super) fn conv<T: Sum>(
    geometry: &Convolution,
    image: &Tensor,
    weight: &Tensor,
    shape: &[usize],
    sizes: &Sizes,
) -> Result<Tensor> {
    let (dtype, image, weight) = (image.dtype(), image.cast(T::DTYPE)?, weight.cast(T::DTYPE)?);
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
    stack(dtype, shape, filters * places, |number| {
        let planes = matrix(&image, number, channels, pixels)?;
        let weights = matrix(&weight, number % groups, filters, channels * taps)?;
        let mut sums = zeros(filters, places)?;
        for first in (0..places).step_by(PLACES_AT_ONCE) {
            let count = PLACES_AT_ONCE.min(places - first);
            let patches = Array2::from_shape_fn((channels * taps, count), |(row, place)| {
                reads[(first + place) * taps + row % taps]
                    .map_or(T::zero(), |pixel| planes[[row / taps, pixel]])
            });
            sums.slice_mut(s![.., first..first + count]).assign(&weights.dot(&patches));
        }
        Ok(sums)
    })
}
