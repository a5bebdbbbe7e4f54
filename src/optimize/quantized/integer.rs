//! A GEMM of bytes as `u8` times `i8` in `i32`, with the zero points taken out in its epilogue, as in gemmlowp:
//!
//! ```text
//! Σ (a - za)(w - zw) = Σ a w  -  za Σ (w - zw)  -  zw Σ a
//! ```
//!
//! With constant weights the second sum is folded, and with symmetric ones the third is absent.

use super::Gemm;
use super::affine::{Affine, source};
use super::strides::Strides;
use crate::error::Result;
use crate::graph::{Convolution, Node};
use crate::tensor::{DType, Dim};

/// The most products of bytes whose sum always fits an `i32`, and an `f32`.
const MAX_INTEGER_TERMS: i64 = i32::MAX as i64 / (255 * 255);
const MAX_FLOAT_TERMS: i64 = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

pub(super) fn rewritten<'g>(gemm: &Gemm<'g>, weights: Affine<'g>) -> Result<Option<Node<'g>>> {
    let (graph, dtype, Some(image)) = (gemm.lhs.graph(), gemm.plain.dtype(), Affine::of(gemm.lhs)?) else {
        return Ok(None);
    };
    let (columns, channel_axes) =
        (weights.map(|part| gemm.by_columns(part))?, if gemm.conv.is_some() { [1, 1] } else { [-1, -2] });
    let is_scalar = |part: &Node<'_>| source(*part).shape().elements() == Dim::ONE;
    let is_by_column =
        |part: &Node<'_>| is_scalar(part) || Strides::of(*part).is_some_and(|it| it.run().is_none());
    let (Some(terms), Some(depth), Some(image_zero), Some(weight_zeros)) = (
        columns.codes.dim(-1).known(),
        gemm.rhs.dim(channel_axes[1]).known(),
        image.zero_points(),
        weights.zero_points(),
    ) else {
        return Ok(None);
    };
    let suits = image.offset.or(weights.offset).is_none()
        && image.scale.iter().chain(&image.zero_point).all(is_scalar)
        && columns.scale.iter().chain(&columns.zero_point).all(is_by_column)
        && (dtype == DType::I32 || gemm.has_constant_rhs && terms <= MAX_INTEGER_TERMS);
    if !suits || gemm.groups() > 1 && depth % 4 != 0 {
        // A depthwise conv has a kernel of floats, in which so few products are exact.
        let floats = [gemm.lhs, gemm.rhs].map(|operand| operand.cast(DType::F32));
        let is_exact = suits && dtype == DType::I32 && terms <= MAX_FLOAT_TERMS;
        return is_exact
            .then(|| Ok(gemm.apply(gemm.conv.as_ref(), floats[0], floats[1])?.cast(dtype)))
            .transpose();
    }

    // A value for each column, to broadcast to the result.
    let by_column = |node: Node<'g>| {
        if gemm.conv.is_some() {
            node.reshape((1, -1)).trailed(gemm.rhs.rank() - 2)
        } else {
            node.transpose(-1, -2)
        }
    };
    let first = |part: Node<'g>| by_column(part.slice(-1, ..1));
    let (a, image_shift) = converted(image.codes, DType::U8);
    let (w, weight_shift) = converted(weights.codes, DType::I8);
    let zero_point = |part: Option<Node<'g>>, shift: i64| {
        part.map_or(graph.full(DType::I32, (), 0), |it| it.cast(DType::I32)) + shift
    };
    let za = (image_zero != (-image_shift..=-image_shift))
        .then(|| zero_point(image.zero_point.map(|it| source(it).reshape(())), image_shift));
    let zw = (weight_zeros != (-weight_shift..=-weight_shift))
        .then(|| zero_point(columns.zero_point.map(first), weight_shift));

    let (a, conv) = match (gemm.conv.clone(), za) {
        (Some(conv), Some(za)) => padded_with(gemm, a, conv, za.cast(DType::U8)),
        (conv, _) => (a, conv),
    };
    // The dot products take four bytes at a time.
    let in_words = |node: Node<'g>, axis: isize| node.pad(axis, 0, -depth & 3, 0).cast(DType::I32);
    let multiply =
        |w: Node<'g>| gemm.apply(conv.as_ref(), in_words(a, channel_axes[0]), in_words(w, channel_axes[1]));
    let mut sums = multiply(w)?;
    if let Some(za) = za {
        let totals = by_column(gemm.by_columns(w)?.cast(DType::I32).sum_keepdims(-1));
        sums = sums - za * zw.map_or(totals, |zw| totals - zw * terms);
    }
    if let Some(zw) = zw {
        let totals = match conv {
            Some(_) => multiply(graph.full(DType::I8, w.shape().with(0, gemm.groups()), 1))?
                .repeat_each(1, w.dim(0) / gemm.groups())?,
            None => a.cast(DType::I32).sum_keepdims(-1),
        };
        sums = sums - zw * totals;
    }
    let scales = [image.scale.map(|it| source(it).reshape(())), columns.scale.map(first)];
    let scale = scales.into_iter().flatten().map(|it| it.cast(DType::F32)).reduce(|a, b| a * b);
    Ok(Some(scale.map_or(sums, |scale| sums.cast(DType::F32) * scale).cast(dtype)))
}

/// Bytes as the other or the same type, and what that has added to each.
fn converted(codes: Node<'_>, to: DType) -> (Node<'_>, i64) {
    match (codes.dtype(), to) {
        (DType::I8, DType::U8) => (codes.cast(to) ^ 128, 128),
        (DType::U8, DType::I8) => ((codes ^ 128).cast(to), -128),
        _ => (codes, 0),
    }
}

/// A conv's input with its padding written out as `fill`, and the conv of that.
fn padded_with<'g>(
    gemm: &Gemm<'g>,
    image: Node<'g>,
    mut conv: Convolution,
    fill: Node<'g>,
) -> (Node<'g>, Option<Convolution>) {
    // The fill may be data, so the pads are of zeros, between two exclusive ors.
    let (mut padded, mut is_padded) = (image ^ fill, false);
    for (axis, sliding) in (2..).zip(&mut conv.axes) {
        let reach =
            (gemm.plain.dim(axis) - 1) * sliding.stride + (gemm.rhs.dim(axis) - 1) * sliding.dilation + 1;
        let (before, after) = (sliding.padding, reach - sliding.padding - image.dim(axis));
        if before != Dim::ZERO || !after.at_most(Dim::ZERO) {
            (padded, sliding.padding, is_padded) = (padded.pad(axis, before, after, 0), Dim::ZERO, true);
        }
    }
    (if is_padded { padded ^ fill } else { image }, Some(conv))
}
