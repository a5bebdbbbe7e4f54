//! Layer, RMS and group norms, with the residual sums and embeddings before them. All work in `F32` at least.

use super::{channels_first, channels_last, count, integer_input, plus_input};
use crate::error::Result;
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::onnx::ops::norm::normalized_axes;
use crate::onnx::ops::{Operator, many, one};
use crate::tensor::DType;

const GROUP_NORM: &str = "activation=0|1 channels_last=0|1 epsilon:float groups";

pub const OPERATORS: &[Operator] = &[
    // An RMS norm. It is in the standard's domain, but not in the standard.
    many("SimplifiedLayerNormalization", "axis epsilon:float stash_type=type", |call| {
        let [x, gamma] = call.first_inputs()?;
        let wide = x.widened()?;
        let inverse_rms = wide.inverse_rms(&normalized_axes(call)?, call.float("epsilon", 1e-5));
        let stash = call.element_type("stash_type")?.unwrap_or(DType::F32);
        Ok(vec![scaled(wide * inverse_rms, gamma).cast(gamma.dtype()), inverse_rms.cast(stash)])
    }),
    many("com.microsoft.EmbedLayerNormalization", "epsilon:float mask_index_type=0|1", embed_layer_norm),
    one("com.microsoft.GroupNorm", GROUP_NORM, |call| group_norm(call, call.input(0)?)),
    many("com.microsoft.SkipGroupNorm", GROUP_NORM, skip_group_norm),
    many("com.microsoft.SkipLayerNormalization", "epsilon:float", |call| skip_layer_norm(call, true)),
    many("com.microsoft.SkipSimplifiedLayerNormalization", "epsilon:float", |call| {
        skip_layer_norm(call, false)
    }),
];

/// The default of the layer norms in the domain `com.microsoft`, which is BERT's.
const EPSILON: f64 = 1e-12;

fn scaled<'g>(normal: Node<'g>, gamma: Node<'g>) -> Node<'g> {
    normal * gamma.cast(normal.dtype()).expand(normal.shape())
}

/// The norm of `input + bias + skip`, its two statistics, and that sum. An RMS norm has no mean and no `beta`.
fn skip_layer_norm<'g>(call: &Call<'_, '_, 'g>, centers: bool) -> Result<Vec<Node<'g>>> {
    let [x, skip, gamma] = call.first_inputs()?;
    let biased = plus_input(call, x.widened()?, if centers { 4 } else { 3 });
    let sum = biased + skip.widened()?.expand(x.shape());
    let mean = centers.then(|| sum.mean_keepdims(-1));
    let centered = mean.map_or(sum, |mean| sum - mean);
    let inverse_deviation = centered.inverse_rms(&[-1], call.float("epsilon", EPSILON));
    let normal = scaled(centered * inverse_deviation, gamma);
    let output = if centers { plus_input(call, normal, 3) } else { normal };
    let mean = mean.unwrap_or_else(|| call.graph().full(DType::F32, inverse_deviation.shape(), 0));
    Ok(vec![
        output.cast(x.dtype()),
        mean.cast(DType::F32),
        inverse_deviation.cast(DType::F32),
        sum.cast(x.dtype()),
    ])
}

/// BERT's first layer: the norm of the word, position and segment embeddings, each row's length, and their sum.
fn embed_layer_norm<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let (graph, words, dtype) = (call.graph(), call.input_of_rank(0, 2)?, call.input(2)?.dtype());
    let lookup = |table: usize, ids: Node<'g>| call.input_of_rank(table, 2)?.take(0, ids).widened();
    let positions = call.optional(8).unwrap_or_else(|| graph.iota(words.dim(1)));
    let mut sum = lookup(2, words)? + lookup(3, positions)?;
    if let Some(segments) = call.optional(1) {
        sum = sum + lookup(4, segments)?;
    }
    let [gamma, beta] = [call.input_of_rank(5, 1)?.widened()?, call.input_of_rank(6, 1)?.widened()?];
    let lengths = match call.optional(7) {
        Some(_) => integer_input(call, 7)?.expand(words.shape()).equal(1).cast(DType::I32).sum(1),
        None => graph.full(DType::I32, [words.dim(0)], 0),
    };
    Ok(vec![
        sum.layer_norm(gamma, beta, call.float("epsilon", EPSILON)).cast(dtype),
        lengths,
        sum.cast(dtype),
    ])
}

fn is_channels_last(call: &Call<'_, '_, '_>) -> bool {
    call.integer("channels_last", 1) != 0
}

/// The group norm of `x`, which is in the node's layout, and then SiLU if the node asks for it.
fn group_norm<'g>(call: &Call<'_, '_, 'g>, x: Node<'g>) -> Result<Node<'g>> {
    let [input, gamma, beta] = call.first_inputs()?;
    let x = if is_channels_last(call) { channels_first(x) } else { x };
    let normal =
        x.widened()?.group_norm(count(call, "groups")? as usize, gamma, beta, call.float("epsilon", 1e-5));
    let output = if call.flag("activation") { normal.swish() } else { normal }.cast(input.dtype());
    Ok(if is_channels_last(call) { channels_last(output) } else { output })
}

fn skip_group_norm<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let x = call.input_of_rank(0, 4)?;
    // A skip of `[batch, channels]` and a bias of `[channels]` have no spatial axes.
    let spread = |addend: Node<'g>| match addend.rank() {
        4.. => addend,
        _ if is_channels_last(call) => addend.unsqueeze(-2).unsqueeze(-2),
        _ => addend.trailed(2),
    };
    let addends = [call.input(3)?].into_iter().chain(call.optional(4));
    let sum = addends.fold(x, |sum, addend| sum + spread(addend).expand(x.shape()));
    Ok(vec![group_norm(call, sum)?, sum])
}
