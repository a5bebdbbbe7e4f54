//! Operators that slide a window over spatial axes: convolutions and pooling.

use super::{Operator, many, one, product};
use crate::error::{Result, ensure};
use crate::graph::{Node, PoolAxis, Sliding, last_axes, positive};
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim};

/// The attributes that all of these operators have, and then those given.
macro_rules! attributes {
    ($more:literal) => {
        concat!("auto_pad:string=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations:ints kernel_shape:ints pads:ints strides:ints ", $more)
    };
}

pub(super) use attributes;

pub const OPERATORS: &[Operator] = &[
    one("AveragePool", attributes!("ceil_mode count_include_pad"), average_pool),
    one("Conv", attributes!("group"), conv),
    one("ConvTranspose", attributes!("group output_padding:ints output_shape:ints"), conv_transpose),
    one("GlobalLpPool", "p", |call| {
        let x = call.input(0)?;
        lp_norm(call, x, x.spatial()?.len()).map(|norms| norms.trailed(x.rank() - 2))
    }),
    one("LpPool", attributes!("ceil_mode p"), |call| {
        let axes = pool_axes(call)?;
        lp_norm(call, call.input(0)?.padded_windows(&axes, 0), axes.len())
    }),
    many("MaxPool", attributes!("ceil_mode storage_order"), max_pool),
];

pub fn groups(call: &Call<'_, '_, '_>) -> Result<i64> {
    positive("group", call.integer("group", 1).try_into().unwrap_or(0))
}

fn with_bias<'g>(call: &Call<'_, '_, 'g>, convolved: Node<'g>) -> Result<Node<'g>> {
    call.optional(2).map_or(Ok(convolved), |bias| Ok(convolved + convolved.per_channel(bias)?))
}

/// An attribute that must have `count` values, none below `min`, which is also the default.
pub fn per_axis(call: &Call<'_, '_, '_>, name: &str, count: usize, min: i64) -> Result<Vec<i64>> {
    let values = call.integers(name).filter(|values| !values.is_empty()).map_or(vec![min; count], Vec::from);
    let fits = values.len() == count && values.iter().all(|value| (min..1 << 31).contains(value));
    ensure!(fits, Graph, "the {name} {values:?} must be {count} numbers from {min} to 2^31");
    Ok(values)
}

/// How a window of `taps` slides along each axis, with the paddings before and after as written.
pub fn written_axes(call: &Call<'_, '_, '_>, taps: &[Dim]) -> Result<Vec<(Sliding, Dim)>> {
    let (x, count) = (call.input(0)?, taps.len());
    ensure!(x.spatial()?.len() == count, Graph, "a window of {taps:?} does not fit {x:?}");
    let (strides, dilations) = (per_axis(call, "strides", count, 1)?, per_axis(call, "dilations", count, 1)?);
    if let Some(given) = call.integers("kernel_shape").filter(|given| !given.is_empty()) {
        let message = || format!("the kernel_shape {given:?} is not the weight's {taps:?}");
        ensure!(given.len() == count, Graph, "{}", message());
        given
            .iter()
            .zip(taps)
            .try_for_each(|(&it, &taps)| call.graph().require_equal(it.into(), taps, message).map(drop))?;
    }
    let is_written = has_written_pads(call);
    let pads = if is_written { per_axis(call, "pads", 2 * count, 0)? } else { vec![0; 2 * count] };
    let axis = |axis: usize| {
        let sliding =
            Sliding { stride: strides[axis], dilation: dilations[axis], padding: pads[axis].into() };
        (sliding, pads[count + axis].into())
    };
    Ok((0..count).map(axis).collect())
}

fn has_written_pads(call: &Call<'_, '_, '_>) -> bool {
    matches!(call.choice("auto_pad", ""), "" | "NOTSET")
}

fn pads_to_same(call: &Call<'_, '_, '_>) -> bool {
    call.choice("auto_pad", "NOTSET").starts_with("SAME")
}

/// Shares out a total padding between an axis's ends.
fn shared(call: &Call<'_, '_, '_>, sliding: Sliding, total: Dim) -> (Sliding, Dim) {
    let padding =
        if call.choice("auto_pad", "NOTSET") == "SAME_UPPER" { total / 2 } else { total - total / 2 };
    (Sliding { padding, ..sliding }, total - padding)
}

/// [`written_axes`], with the paddings that `auto_pad` asks for.
fn padded_axes(call: &Call<'_, '_, '_>, taps: &[Dim]) -> Result<Vec<(Sliding, Dim)>> {
    let mut axes = written_axes(call, taps)?;
    if pads_to_same(call) {
        for ((axis, size), &taps) in axes.iter_mut().zip(call.input(0)?.spatial()?).zip(taps) {
            let Sliding { stride, dilation, .. } = axis.0;
            *axis = shared(call, axis.0, ((taps - 1) * dilation - (size - 1) % stride).max(0));
        }
    }
    Ok(axes)
}

pub fn conv<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let [x, weight] = call.first_inputs()?;
    with_bias(call, x.convolve(weight, &padded_axes(call, &weight.spatial()?)?, groups(call)?)?)
}

fn conv_transpose<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let [x, weight] = call.first_inputs()?;
    let (sizes, taps) = (x.spatial()?, weight.spatial()?);
    let mut axes = written_axes(call, &taps)?;
    let extras = per_axis(call, "output_padding", axes.len(), 0)?;
    // Some exporters put the batch and the channels in front.
    let wanted = call.integers("output_shape").unwrap_or_default();
    let is_whole = wanted.is_empty() || wanted.len() >= axes.len();
    ensure!(is_whole, Graph, "the output_shape {wanted:?} has fewer than {} axes", axes.len());
    let wanted = wanted.get(wanted.len().wrapping_sub(axes.len())..);
    for (number, axis) in axes.iter_mut().enumerate() {
        let Sliding { stride, dilation, .. } = axis.0;
        let whole = (sizes[number] - 1) * stride + (taps[number] - 1) * dilation + 1 + extras[number];
        let same = pads_to_same(call).then(|| sizes[number] * stride);
        if let Some(size) = wanted.map(|wanted| wanted[number].into()).or(same) {
            // An output that is larger than the whole grows at its end.
            *axis = shared(call, axis.0, (whole - size).max(0));
            axis.1 = axis.1 + (whole - size).min(0);
        }
        axis.1 = axis.1 - extras[number];
    }
    with_bias(call, x.convolve_transposed(x.alike(weight)?, &axes, groups(call)?)?)
}

fn pool_axes(call: &Call<'_, '_, '_>) -> Result<Vec<PoolAxis>> {
    let count = call.required("kernel_shape")?.integers.len();
    let taps: Vec<Dim> = per_axis(call, "kernel_shape", count, 1)?.into_iter().map(Dim::from).collect();
    let ceil = call.flag("ceil_mode") && has_written_pads(call);
    let axis = |((sliding, after), &taps)| PoolAxis { taps, sliding, after, ceil };
    Ok(padded_axes(call, &taps)?.into_iter().zip(&taps).map(axis).collect())
}

pub fn average_pool<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let mut axes = pool_axes(call)?;
    // Runtimes disagree on whether a last window's overhang is padding. To PyTorch, whose models depend on
    // it, it is not; to the standard's reference it is. The standard is followed where PyTorch has no op.
    if axes.iter().any(|axis| axis.sliding.dilation > 1) {
        axes.iter_mut().for_each(|axis| (axis.after, axis.ceil) = (axis.overhang(), false));
    }
    call.input(0)?.window_means(&axes, call.flag("count_include_pad"))
}

/// The norm over the last `count` axes. Scaling by the largest element keeps the powers from overflowing.
fn lp_norm<'g>(call: &Call<'_, '_, 'g>, x: Node<'g>, count: usize) -> Result<Node<'g>> {
    let (p, axes) = (positive("p", call.integer("p", 2).try_into().unwrap_or(0))?, &last_axes(count)[..]);
    let magnitudes = x.widened()?.abs();
    let largest = magnitudes.max_keepdims(axes);
    let scale = (largest.greater(0) & largest.less(f64::INFINITY)).select(largest, 1);
    let norms = (magnitudes / scale).pow(p).sum_keepdims(axes).pow(1.0 / p as f64) * scale;
    Ok(norms.squeeze(axes).cast(x.dtype()))
}

fn max_pool<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let (x, axes) = (call.input(0)?, pool_axes(call)?);
    let windows = x.lowest_padded_windows(&axes)?;
    let largest = windows.max(last_axes(axes.len()));
    if !call.wants(1) {
        return Ok(vec![largest]);
    }
    let (shape, first_tap) = (x.shape(), x.rank() as isize);
    let mut order: Vec<isize> = (0..first_tap).collect();
    if call.flag("storage_order") {
        order[2..].reverse();
    }
    let numbers = call.graph().iota(product(&shape)).reshape(x.permute(&order[..]).shape()).permute(order);
    let numbers = numbers.padded_windows(&axes, -1).flatten(first_tap);
    // The first tap that has the maximum and is not padding.
    let values = windows.flatten(first_tap);
    let is_largest = (values.equal(largest.unsqueeze(-1)) | values.is_nan()) & numbers.greater_equal(0);
    Ok(vec![largest, numbers.gather(-1, is_largest.cast(DType::I32).argmax(-1).unsqueeze(-1)).squeeze(-1)])
}
