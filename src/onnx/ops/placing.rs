//! Operators that move elements to places that follow from lengths, offsets or windows.

use super::elementwise::modulo;
use super::sliding::per_axis;
use super::{Operator, one, product};
use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::tensor::Shape;

pub const OPERATORS: &[Operator] = &[
    one("CenterCropPad", "axes:ints", center_crop_pad),
    one("Col2Im", "dilations:ints pads:ints strides:ints", col2im),
    one("MaxUnpool", "kernel_shape:ints pads:ints strides:ints", max_unpool),
    one("ReverseSequence", "batch_axis=0|1 time_axis=0|1", reverse_sequence),
    one("TensorScatter", "axis mode:string=linear|circular", tensor_scatter),
];

fn center_crop_pad<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, sizes) = (call.input(0)?, call.sizes(call.input(1)?)?);
    let all = Vec::from_iter(0..x.rank() as i64);
    let axes =
        x.axes(Vec::from_iter(call.integers("axes").unwrap_or(&all).iter().map(|&axis| axis as isize)))?;
    ensure!(axes.len() == sizes.len(), Graph, "the shape {sizes:?} does not fit the axes {axes:?}");
    Ok(axes.into_iter().zip(sizes).fold(x, |y, (axis, size)| {
        let growth = size - x.shape()[axis];
        let before = growth.max(0) / 2 - (-growth).max(0) / 2;
        y.pad(axis as isize, before, growth - before, 0)
    }))
}

fn col2im<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, sizes, taps) =
        (call.input_of_rank(0, 3)?, call.sizes(call.input(1)?)?, call.sizes(call.input(2)?)?);
    let count = sizes.len();
    ensure!(taps.len() == count, Graph, "a block of {taps:?} does not fit an image of {sizes:?}");
    call.graph().require_sizes(&sizes[..].into())?;
    let (strides, dilations) = (per_axis(call, "strides", count, 1)?, per_axis(call, "dilations", count, 1)?);
    let pads = per_axis(call, "pads", 2 * count, 0)?;
    let padded = |axis: usize| sizes[axis] + pads[axis] + pads[count + axis];
    let places =
        (0..count).map(|axis| x.window_count(padded(axis), taps[axis], strides[axis], dilations[axis]));
    let (places, channels) = (places.collect::<Result<Vec<_>>>()?, x.dim(1) / product(&taps));
    let x = call.shaped(0, (x.dim(0), channels * product(&taps), product(&places)))?;
    let windows = x.reshape((x.dim(0), channels, product(&taps), x.dim(2))).transpose(2, 3);
    (0..count).try_rfold(
        windows.reshape([&[x.dim(0), channels], &places[..], &taps].concat()),
        |windows, axis| {
            let spread =
                windows.col2im(axis + 2, padded(axis), strides[axis] as usize, dilations[axis] as usize)?;
            Ok(spread.pad(axis as isize + 2, -pads[axis], -pads[count + axis], 0).sum(-1))
        },
    )
}

fn max_unpool<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let x = call.input(0)?;
    let (sizes, positions) = (x.spatial()?, call.shaped(1, x.shape())?);
    let count = sizes.len();
    call.required("kernel_shape")?;
    let (taps, strides) = (per_axis(call, "kernel_shape", count, 1)?, per_axis(call, "strides", count, 1)?);
    let pads = per_axis(call, "pads", 2 * count, 0)?;
    let unpooled =
        |axis: usize| (sizes[axis] - 1) * strides[axis] + taps[axis] - pads[axis] - pads[count + axis];
    let shape: Shape = match call.optional(2) {
        Some(shape) => call.sizes(shape)?.into(),
        None => [x.dim(0), x.dim(1)].into_iter().chain((0..count).map(unpooled)).collect(),
    };
    ensure!(shape.len() == x.rank(), Graph, "the output_shape {shape} does not fit {x:?}");
    let zeros = call.graph().full(x.dtype(), &shape, 0).flatten(0);
    Ok(zeros.scatter(0, positions.flatten(0), x.flatten(0)).reshape(shape))
}

fn reverse_sequence<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, batch, time) =
        (call.input(0)?, call.integer("batch_axis", 1) as isize, call.integer("time_axis", 0) as isize);
    ensure!(batch != time, Graph, "the batch_axis and the time_axis are both {time}");
    let (lengths, steps) =
        (call.shaped(1, [x.dim(batch)])?.trailed(x.axes_after(batch)?), x.positions(x.axis(time)?));
    Ok(x.gather(time, steps.less(lengths).select(lengths - 1 - steps, steps)))
}

fn tensor_scatter<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (cache, axis) = (call.input(0)?, call.axis(-2));
    let (along, capacity, length) = (cache.axis(axis)?, cache.dim(axis), call.input(1)?.dim(axis));
    ensure!(along > 0, Graph, "the sequence cannot lie along the batch's axis");
    let update = call.shaped(1, cache.shape().with(along, length))?;
    call.graph().require(length, capacity, || format!("{update:?} does not fit in {cache:?}"))?;
    let mut positions = update.positions(along);
    if call.optional(2).is_some() {
        positions = positions + call.shaped(2, [cache.dim(0)])?.trailed(cache.rank() - 1);
    }
    if call.choice("mode", "linear") == "circular" {
        positions = modulo(positions, call.graph().constant(capacity));
    }
    Ok(cache.scatter(axis, positions, update))
}
