//! Operators that read an image at computed coordinates: `GridSample`, its `AffineGrid`, and `DeformConv`.

use super::elementwise::in_floats;
use super::sliding::{groups, written_axes};
use super::{Operator, one, product};
use crate::error::{Result, ensure};
use crate::graph::{Border, Interpolation, Node, Sliding, positive};
use crate::onnx::call::Call;
use crate::tensor::Dim;

pub const OPERATORS: &[Operator] = &[
    one("AffineGrid", "align_corners", affine_grid),
    one(
        "DeformConv",
        "dilations:ints group kernel_shape:ints offset_group pads:ints strides:ints",
        deform_conv,
    ),
    one(
        "GridSample",
        "align_corners mode:string=nearest|linear|bilinear|cubic|bicubic padding_mode:string=zeros|border|reflection",
        grid_sample,
    ),
];

fn affine_grid<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (graph, sizes) = (call.graph(), call.sizes(call.input(1)?)?);
    ensure!(sizes.len() > 2, Graph, "the size {sizes:?} must be [batch, channels, spatial..]");
    let count = sizes.len() - 2;
    let theta = call.shaped(0, [sizes[0], count.into(), (count + 1).into()])?;
    let matrices =
        theta.widened()?.reshape([&[sizes[0]], &vec![Dim::ONE; count][..], &theta.shape()[1..]].concat());
    let column = |number: usize| matrices.slice(-1, number..=number).squeeze(-1);
    // The first coordinate runs along the last axis.
    let grid = sizes[2..].iter().rev().enumerate().fold(column(count), |grid, (number, &size)| {
        let span = if call.flag("align_corners") { (size - 1).max(1) } else { size };
        let places = (graph.iota(size) * 2 - (size - 1)).cast(matrices.dtype()) / span;
        grid + column(number) * places.trailed(number + 1)
    });
    Ok(grid.cast(theta.dtype()))
}

fn grid_sample<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, is_aligned) = (call.input(0)?, call.flag("align_corners"));
    let interpolation = match call.choice("mode", "linear") {
        "nearest" => Interpolation::Nearest,
        "linear" | "bilinear" => Interpolation::Linear,
        _ => Interpolation::Cubic,
    };
    let border = match call.choice("padding_mode", "zeros") {
        "zeros" => Border::Zeros,
        "border" => Border::Clamp,
        _ => Border::Reflect { about_centers: is_aligned },
    };
    in_floats(x, |images| images.sample_grid(call.input(1)?, interpolation, border, is_aligned))
}

/// Samples the input into patches, as im2col would without the offsets, and multiplies them by the filters.
fn deform_conv<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (graph, [x, weight]) = (call.graph(), call.first_inputs()?);
    let (sizes, kernel, groups) = (x.spatial()?, weight.spatial()?, groups(call)?);
    let offset_groups = positive("offset_group", call.integer("offset_group", 1).try_into().unwrap_or(0))?;
    let axes = written_axes(call, &kernel)?;
    // A plain conv checks the shapes, and has those of the result.
    let shape = x.convolve(weight, &axes, groups)?.shape();
    let (batch, channels, places) = (x.dim(0), x.dim(1), &shape[2..]);
    let (tap_count, place_count) = (product(&kernel), product(places));
    // An input as `[batch, offset groups, places, taps, values]`.
    let per_tap = |input: usize, values: usize| -> Result<Node<'g>> {
        let given = call.shaped(input, shape.with(1, tap_count * offset_groups * values))?.widened()?;
        Ok(given.reshape((batch, offset_groups, tap_count, values, place_count)).permute([0, 1, 4, 2, 3]))
    };
    let offsets = per_tap(2, sizes.len())?;
    let reads = (batch, offset_groups, place_count * tap_count, 1);
    let coordinates = |axis: usize| {
        let (Sliding { stride, dilation, padding }, _) = axes[axis];
        let along =
            |sizes: &[Dim]| graph.iota(sizes[axis]).trailed(sizes.len() - 1 - axis).expand(sizes).flatten(0);
        let regular = (along(places) * stride).trailed(2) + (along(&kernel) * dilation - padding).trailed(1);
        ((offsets.slice(4, axis..=axis) + regular.cast(offsets.dtype())).reshape(reads), sizes[axis])
    };
    let mut taps =
        Interpolation::Linear.taps(&Vec::from_iter((0..sizes.len()).map(coordinates)), Border::Zeros)?;
    if call.optional(4).is_some() {
        let mask = per_tap(4, 1)?.reshape(reads);
        taps.iter_mut().for_each(|tap| tap.weight = tap.weight * mask);
    }
    // Channels go last, as they are after a conv, so that each gather reads whole vectors.
    let (shared, depth) = (channels / offset_groups, channels / groups);
    let images = x.widened()?.reshape((batch, offset_groups, shared, product(&sizes))).transpose(2, 3);
    let samples = images.sample(2, &taps).cast(x.dtype()).transpose(1, 2);
    let patches = samples.reshape((batch, place_count, tap_count, groups, depth)).permute([0, 3, 1, 2, 4]);
    let filters = weight.reshape((groups, shape[1] / groups, depth, tap_count)).permute([0, 1, 3, 2]);
    let y = patches.flatten(3).matmul(filters.flatten(2).transpose(1, 2)).transpose(2, 3).reshape(shape);
    call.optional(3).map_or(Ok(y), |bias| Ok(y + y.per_channel(bias)?))
}
