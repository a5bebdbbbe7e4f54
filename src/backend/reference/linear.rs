//! Matmul and conv, as ndarray's products of `f64` matrices.

use ndarray::{Array2, ArrayView2, s};

use super::views::{advance, offset};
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

pub(super) fn matmul(lhs: &Tensor, rhs: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let (lhs, rhs, last) = (lhs.cast(DType::F64)?, rhs.cast(DType::F64)?, shape.len() - 1);
    let (rows, depth, columns) = (shape[last - 1], lhs.shape()[last], shape[last]);
    stack(shape, rows * columns, |batch| {
        Ok(matrix(&lhs, batch, rows, depth)?.dot(&matrix(&rhs, batch, depth, columns)?))
    })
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
    let reads = Array2::from_shape_simple_fn((places, taps), || {
        let index = geometry.axes.iter().enumerate().map(|(axis, sliding)| {
            at[axis] * sliding.stride + at[rank + axis] * sliding.dilation - paddings[axis]
        });
        let pixel = offset(index, pixel_shape);
        advance(&mut at, &both_shapes);
        pixel
    });

    // Each matrix is one group of one image.
    stack(shape, filters * places, |number| {
        let planes = matrix(&image, number, channels, pixels)?;
        let weights = matrix(&weight, number % groups, filters, channels * taps)?;
        let mut sums = Array2::zeros((filters, places));
        for first in (0..places).step_by(PLACES_AT_ONCE) {
            let count = PLACES_AT_ONCE.min(places - first);
            let patches = Array2::from_shape_fn((channels * taps, count), |(row, place)| {
                reads[[first + place, row % taps]].map_or(0.0, |pixel| planes[[row / taps, pixel]])
            });
            sums.slice_mut(s![.., first..first + count]).assign(&weights.dot(&patches));
        }
        Ok(sums)
    })
}
