//! Signal processing: Fourier transforms, window functions and the mel filter bank.

use std::f64::consts::TAU;

use super::{Operator, one};
use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim};

/// The frequency in hertz at which the mel scale turns from linear to logarithmic.
const MEL_BREAK: f64 = 700.0;

pub const OPERATORS: &[Operator] = &[
    one("BlackmanWindow", "output_datatype=type periodic", |call| cosine_window(call, &[0.42, -0.5, 0.08])),
    one("DFT", "axis inverse onesided", dft),
    one("HammingWindow", "alpha:float beta:float output_datatype=type periodic", |call| {
        let alpha = if call.opset < 29 { 25.0 / 46.0 } else { 0.54 };
        cosine_window(call, &[call.float("alpha", alpha), -call.float("beta", 1.0 - alpha)])
    }),
    one("HannWindow", "output_datatype=type periodic", |call| cosine_window(call, &[0.5, -0.5])),
    one("MelWeightMatrix", "output_datatype=type", mel_weight_matrix),
    one("STFT", "onesided", stft),
];

fn as_output_type<'g>(call: &Call<'_, '_, 'g>, result: Node<'g>) -> Result<Node<'g>> {
    Ok(result.cast(call.element_type("output_datatype")?.unwrap_or(DType::F32)))
}

/// A sum of cosines, from the coefficients of the harmonics 0, 1 and so on.
fn cosine_window<'g>(call: &Call<'_, '_, 'g>, coefficients: &[f64]) -> Result<Node<'g>> {
    let (graph, size) = (call.graph(), call.size(call.input(0)?)?);
    let period = if call.integer("periodic", 1) != 0 { size } else { size - 1 };
    let angles = graph.iota(size).cast(DType::F64) * TAU / period;
    let terms = (1..).zip(&coefficients[1..]).map(|(harmonic, &factor)| (angles * harmonic).cos() * factor);
    as_output_type(call, terms.fold(graph.full(DType::F64, (), coefficients[0]), |sum, term| sum + term))
}

fn mel_weight_matrix<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let [bands, length, rate, lowest, highest] = call.first_inputs()?;
    let (bands, length) = (call.size(bands)?, call.size(length)?);
    let [rate, lowest, highest] = [rate, lowest, highest].map(|node| node.reshape(()).cast(DType::F64));
    let iota = |count: Dim| call.graph().iota(count).cast(DType::F64);
    // The scale's constant factor cancels.
    let [lowest, highest] = [lowest, highest].map(|hertz| (hertz / MEL_BREAK).log1p());
    let hertz = (iota(bands + 2) * ((highest - lowest) / (bands + 2)) + lowest).expm1() * MEL_BREAK;
    let corners = (hertz * (length + 1) / rate).floor();
    let [left, peak, right] = [0, 1, 2].map(|first| corners.slice(0, first.into()..bands + first));
    let bins = iota(length / 2 + 1).trailed(1);
    let slopes = bins.less(peak).select((bins - left) / (peak - left), (right - bins) / (right - peak));
    as_output_type(call, bins.equal(peak).select(1, slopes.relu()))
}

/// Requires the last axis to hold real numbers or complex ones.
fn require_parts(call: &Call<'_, '_, '_>, x: Node<'_>) -> Result<()> {
    let parts = call.known(x.dim(-1))?;
    ensure!(x.rank() > 1 && matches!(parts, 1 | 2), Graph, "{x:?} must end in an axis of 1 or 2 parts");
    Ok(())
}

/// The last axis cut to `length`, or filled up to it with zeros.
fn resized(x: Node<'_>, length: Dim) -> Node<'_> {
    x.pad(-1, 0, length - x.dim(-1), 0)
}

fn dft<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, inverse, is_one_sided) = (call.input(0)?, call.flag("inverse"), call.flag("onesided"));
    require_parts(call, x)?;
    let axis = match call.optional(2) {
        Some(axis) => x.axis(call.known(call.size(axis)?)? as isize)?,
        None => x.axis(call.axis(if call.opset < 20 { 1 } else { -2 }))?,
    };
    ensure!(axis + 1 < x.rank(), Graph, "the last axis of {x:?} holds the parts, and cannot be transformed");
    let (size, axis, last) = (x.shape()[axis], axis as isize, x.rank() as isize - 1);
    let length = match call.optional(1) {
        Some(length) => call.size(length)?,
        None if inverse && is_one_sided => (size - 1) * 2,
        None => size,
    };
    let signal =
        x.widened()?.permute(Vec::from_iter((0..=last).filter(|&other| other != axis).chain([axis])));
    let result = match (inverse, is_one_sided) {
        (false, false) => resized(signal, length).fft(),
        (false, true) => resized(resized(signal, length).fft(), length / 2 + 1),
        (true, false) => resized(signal, length).ifft(),
        (true, true) => {
            // A bin also stands for its conjugate, unless it is its own. Together they give twice its real part.
            let doubled = call.graph().iota(length) * 2;
            let copies = doubled.less_equal(length).cast(DType::I64)
                + (doubled.greater(0) & doubled.less(length)).cast(DType::I64);
            let half = resized(resized(signal, size.min(length / 2 + 1)), length);
            (half * copies.cast(half.dtype())).ifft().slice(-2, ..1)
        }
    };
    Ok(result.permute(Vec::from_iter((0..axis).chain([last]).chain(axis..last))).cast(x.dtype()))
}

fn stft<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    // PyTorch leaves out the axis of parts.
    let x = if call.input(0)?.rank() == 2 { call.input(0)?.unsqueeze(2) } else { call.input_of_rank(0, 3)? };
    require_parts(call, x)?;
    let (step, window) = (call.known(call.size(call.input(1)?)?)?, call.optional(2));
    let length = match call.optional(3) {
        Some(length) => call.size(length)?,
        None => window.map_or(x.dim(1), |window| window.dim(0)),
    };
    let mut frames = x.widened()?.windows(1, length, step.try_into().unwrap_or(0), 1);
    if window.is_some() {
        frames = frames * call.shaped(2, [length])?.widened()?;
    }
    let bins = if call.integer("onesided", 1) != 0 { length / 2 + 1 } else { length };
    Ok(resized(frames.fft(), bins).transpose(-1, -2).cast(x.dtype()))
}
