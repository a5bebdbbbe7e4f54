//! Pooling over regions of interest: `RoiAlign` and `MaxRoiPool`.
//!
//! What belongs to one spatial axis is kept apart for as long as it can be, as `[rois, samples, bins]`.

use super::{Operator, one};
use crate::error::{Result, bail, ensure};
use crate::graph::{Border, Interpolation, Node, Scan, positive};
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim};

/// The regions that [`adaptive_means`] takes at a time, which bounds its memory.
const CHUNK: i64 = 32;
/// Adaptive samples lie over half a pixel apart, so those that reach one pixel are among this many in a row.
const SAMPLES_PER_PIXEL: i64 = 6;

pub const OPERATORS: &[Operator] = &[
    one("MaxRoiPool", "pooled_shape:ints spatial_scale:float", max_roi_pool),
    one(
        "RoiAlign",
        "coordinate_transformation_mode:string=half_pixel|output_half_pixel mode:string=avg|max output_height \
         output_width sampling_ratio spatial_scale:float",
        roi_align,
    ),
];

/// How the regions divide into bins along one axis of `size` pixels.
#[derive(Clone, Copy)]
struct Bins<'g> {
    size: Dim,
    /// Where each bin starts: `[rois, 1, bins]`.
    starts: Node<'g>,
    /// The distance between a bin's samples, and their number: `[rois, 1, 1]`.
    spacing: Node<'g>,
    samples: Node<'g>,
}

impl<'g> Bins<'g> {
    /// The coordinates of the samples with these numbers, moved into the image, and whether each exists and was near
    /// enough to count.
    fn locate(self, numbers: Node<'g>) -> (Node<'g>, Node<'g>) {
        let coordinates = self.starts + (numbers + 0.5) * self.spacing;
        let is_near = coordinates.greater_equal(-1) & coordinates.less_equal(self.size);
        (coordinates.clamp(0, self.size - 1), is_near & numbers.less(self.samples))
    }

    /// The weight of each pixel in each bin's mean, as `[rois, bins, size]`.
    fn weights(self) -> Node<'g> {
        let Self { size, starts, spacing, samples } = self;
        let iota = |length: Dim| starts.graph().iota(length).cast(starts.dtype());
        // Regions go last, so that the axes are `[candidates, pixels, rois, 1, bins]`.
        let pixels = iota(size).trailed(3);
        let first = ((pixels - 1 - starts) / spacing - 0.5).floor().clamp(0, (samples - 1).relu());
        let (coordinates, counts) = self.locate(first + iota(SAMPLES_PER_PIXEL.into()).trailed(4));
        let shares = (1 - (coordinates - pixels).abs()).relu();
        counts.select(shares / samples, 0).sum([0, 3]).permute([1, 2, 0])
    }
}

fn bin_count(name: &str, count: i64) -> Result<i64> {
    positive(name, count.try_into().unwrap_or(0))
}

/// One column of the regions, as `[rois, 1, 1]`.
fn column(rois: Node<'_>, number: usize) -> Node<'_> {
    rois.slice(1, number..=number).trailed(1)
}

/// Lays `[rois, samples, bins]` of the two axes out as `[rois, 1, rows, columns, samples]`.
fn crossed([vertical, horizontal]: [Node<'_>; 2]) -> [Node<'_>; 2] {
    [(vertical, 3), (horizontal, 2)].map(|(node, other)| node.transpose(1, 2).unsqueeze(1).unsqueeze(other))
}

/// The pixels of each region's image at `[rois, 1, rows, columns, samples]` positions, for every channel.
fn pixels<'g>(x: Node<'g>, images: Node<'g>, positions: Node<'g>) -> Node<'g> {
    let pixels = x.flatten(2).take(0, images).gather(2, positions.flatten(2));
    pixels.reshape(positions.shape().with(1, x.dim(1)))
}

/// The largest of `counts`, and at least 1, as a size.
fn largest<'g>(call: &Call<'_, '_, 'g>, counts: Node<'g>) -> Result<Dim> {
    call.size(counts.cast(DType::I64).max(..).maximum(1))
}

fn roi_align<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (graph, input, images) = (call.graph(), call.input_of_rank(0, 4)?, call.input_of_rank(2, 1)?);
    let (x, rois) = (input.widened()?, call.shaped(1, (images.dim(0), 4))?.widened()?);
    let default = if call.opset < 16 { "output_half_pixel" } else { "half_pixel" };
    let is_shifted = call.choice("coordinate_transformation_mode", default) == "half_pixel";
    let corners = rois * call.float("spatial_scale", 1.0) - if is_shifted { 0.5 } else { 0.0 };
    let ratio = call.integer("sampling_ratio", 0);
    ensure!(ratio < 1 << 31, Graph, "the sampling_ratio must be below 2^31, not {ratio}");
    let bins = |name: &str, number: usize| -> Result<Bins<'g>> {
        let (count, start) = (bin_count(name, call.integer(name, 1))?, column(corners, number));
        let extent = column(corners, number + 2) - start;
        let width = if is_shifted { extent } else { extent.maximum(1) } / count;
        let samples =
            if ratio > 0 { graph.full(x.dtype(), width.shape(), ratio) } else { width.ceil().relu() };
        let starts = start + graph.iota(count).cast(x.dtype()) * width;
        Ok(Bins { size: x.dim(3 - number as isize), starts, spacing: width / samples.maximum(1), samples })
    };
    let (vertical, horizontal) = (bins("output_height", 1)?, bins("output_width", 0)?);
    let is_mean = call.choice("mode", "avg") == "avg";
    if is_mean && ratio <= 0 {
        return Ok(adaptive_means(x, images, vertical.weights(), horizontal.weights()).cast(input.dtype()));
    }

    // A bin's samples lie along one axis, row by row. A region that has fewer than others repeats its last.
    let counts = vertical.samples * horizontal.samples;
    let most = if ratio > 0 { (ratio * ratio).into() } else { largest(call, counts)? };
    let numbers = graph.iota(most).cast(x.dtype()).trailed(1).minimum((counts - 1).relu());
    let row = (numbers / horizontal.samples.maximum(1)).floor();
    let (rows, columns) = (vertical.locate(row), horizontal.locate(numbers - row * horizontal.samples));
    let ([ys, xs], [row_counts, column_counts]) =
        (crossed([rows.0, columns.0]), crossed([rows.1, columns.1]));
    let taps = Interpolation::Linear.taps(&[(ys, x.dim(2)), (xs, x.dim(3))], Border::Clamp)?;
    let terms = taps.iter().map(|tap| pixels(x, images, tap.position) * tap.weight);
    // The standard's maximum is that of the weighted taps, and not of their sums.
    let samples = terms.reduce(if is_mean { |sum, term| sum + term } else { Node::maximum }).unwrap_or(x);
    let samples = (row_counts & column_counts).select(samples, 0);
    Ok(if is_mean { samples.mean(-1) } else { samples.max(-1) }.cast(input.dtype()))
}

/// Means over a number of samples that depends on the region, with no size that does: a bin's weights are an outer
/// product, so pooling is a matmul along each axis of the whole image.
fn adaptive_means<'g>(x: Node<'g>, images: Node<'g>, vertical: Node<'g>, horizontal: Node<'g>) -> Node<'g> {
    let (graph, [batch, channels, height, width]) = (x.graph(), [0, 1, 2, 3].map(|axis| x.dim(axis)));
    let (rois, rows, columns) = (images.dim(0), vertical.dim(1), horizontal.dim(1));
    // The images are stacked into a tall one, in which the rows of all but a region's own have no weight.
    let is_own = graph.iota(batch).take(0, images).trailed(3).equal(graph.iota(batch).trailed(1));
    let vertical = is_own.select(vertical.unsqueeze(2), 0).flatten(2);
    let stacked = x.permute([0, 2, 3, 1]).reshape((batch * height, width * channels));
    let chunk = rois.known().map_or(CHUNK, |rois| rois.clamp(1, CHUNK));
    let steps = (rois + (chunk - 1)) / chunk;
    let chunks = [vertical, horizontal].map(|weights| {
        weights.pad(0, 0, steps * chunk - rois, 0).reshape((steps, chunk, weights.dim(1), weights.dim(2)))
    });
    let ((), means) = graph.scan((), chunks, Scan::new(), |(), [vertical, horizontal]| {
        let strips = vertical.matmul(stacked).reshape((chunk, rows, width, channels));
        ((), horizontal.unsqueeze(1).matmul(strips))
    });
    means.reshape((steps * chunk, rows, columns, channels)).slice(0, ..rois).permute([0, 3, 1, 2])
}

fn max_roi_pool<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (graph, x) = (call.graph(), call.input_of_rank(0, 4)?);
    let rois = call.shaped(1, (call.input(1)?.dim(0), 5))?.widened()?;
    let [rows, columns] = call.required("pooled_shape")?.integers[..] else {
        bail!(Graph, "the pooled_shape must be two numbers")
    };
    let corners = rois * call.float("spatial_scale", 1.0);
    // Ties round away from zero.
    let corners = (corners.abs() + 0.5).floor() * corners.sign();
    // The pixels of each bin, of which the last repeats, and whether it has any.
    let bins = |count: i64, number: usize, size: Dim| -> Result<_> {
        let (count, start) = (bin_count("pooled_shape", count)?, column(corners, number));
        let width = (column(corners, number + 2) - start + 1).maximum(1) / count;
        let edges = graph.iota(count + 1).cast(rois.dtype()) * width;
        let [first, end] = [edges.slice(2, ..-1).floor(), edges.slice(2, 1..).ceil()]
            .map(|edge| (edge + start).cast(DType::I64).clamp(0, size));
        let places = first + graph.iota(largest(call, end - first)?).trailed(1);
        Ok((places.minimum(end - 1).relu(), first.less(end)))
    };
    let (vertical, horizontal) = (bins(rows, 2, x.dim(2))?, bins(columns, 1, x.dim(3))?);
    let ([ys, xs], [has_rows, has_columns]) =
        (crossed([vertical.0, horizontal.0]), crossed([vertical.1, horizontal.1]));
    let positions = (ys.unsqueeze(-1) * x.dim(3) + xs.unsqueeze(-2)).flatten(4);
    let maxima = pixels(x, column(rois, 0).flatten(0).cast(DType::I64), positions).max_keepdims(-1);
    Ok((has_rows & has_columns).select(maxima, 0).squeeze(-1))
}
