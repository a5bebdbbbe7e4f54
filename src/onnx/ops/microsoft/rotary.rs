//! Rotary position embeddings (RoPE), with their cosines and sines in tables that positions index.

use super::{count, integer_input, split_heads};
use crate::error::{Result, bail, ensure};
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::onnx::ops::attention::merge_heads;
use crate::onnx::ops::{Operator, one};
use crate::tensor::{Dim, Tensor};

pub const OPERATORS: &[Operator] = &[
    one(
        "com.microsoft.MRotaryEmbedding",
        "interleaved is_packed_batching=0 mrope_layout=0|1 mrope_section:ints num_heads rotary_embedding_dim scale:float",
        |call| rotary_embedding(call, |_| multimodal_positions(call)),
    ),
    one(
        "com.microsoft.RotaryEmbedding",
        "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale:float",
        |call| {
            rotary_embedding(call, |tokens| {
                // A single number is the position of the first token.
                let given = integer_input(call, 1)?;
                Ok(if given.rank() < 2 { given.reshape(()) + call.graph().iota(tokens) } else { given }
                    .trailed(1))
            })
        },
    ),
];

/// Rotates `x`, of `[batch, heads, tokens, length]`, to `positions`, which broadcast to `[batch, tokens, pairs]`.
/// The tables are the inputs from `first_table` on, and have a column for each pair of features that turns.
pub fn rotated_to<'g>(
    call: &Call<'_, '_, 'g>,
    x: Node<'g>,
    positions: Node<'g>,
    first_table: usize,
    interleaved: bool,
) -> Result<Node<'g>> {
    let (cos, sin) = (call.input_of_rank(first_table, 2)?, call.input_of_rank(first_table + 1, 2)?);
    let shape = (x.dim(0), 1, x.dim(2), positions.dim(-1));
    let positions = positions.unsqueeze(-3).expand(shape);
    let rows = |table: Node<'g>| table.expand((x.dim(0), 1, cos.dim(0), cos.dim(1))).gather(2, positions);
    Ok(x.rotated(cos.dim(1) * 2, [cos, sin].map(rows), interleaved))
}

/// `positions` is given the count of tokens.
fn rotary_embedding<'g>(
    call: &Call<'_, '_, 'g>,
    positions: impl Fn(Dim) -> Result<Node<'g>>,
) -> Result<Node<'g>> {
    let scale = call.float("scale", 1.0);
    ensure!(scale == 1.0, Unsupported, "com.microsoft.{} with scale = {scale}", call.node.operator);
    let (input, turning) = (call.input(0)?, call.input_of_rank(2, 2)?.dim(1) * 2);
    call.agrees("rotary_embedding_dim", turning)?;
    let is_partial = call.flag("rotary_embedding_dim");
    let x = match input.rank() {
        3 if is_partial => split_heads(input, count(call, "num_heads")?),
        3 => split_heads(input, input.dim(2) / turning),
        _ => call.input_of_rank(0, 4)?,
    };
    if !is_partial {
        let message = || format!("the tables turn {turning} features, but a head has {}", x.dim(3));
        call.graph().require_equal(turning, x.dim(3), message)?;
    }
    let output = rotated_to(call, x, positions(x.dim(2))?, 2, call.flag("interleaved"))?;
    Ok(if input.rank() == 3 { merge_heads(output, Dim::ONE) } else { output })
}

/// M-RoPE: a token has a position in time, in height and in width, and each pair of features follows one of them.
fn multimodal_positions<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (sections, pairs) = (&call.required("mrope_section")?.integers[..], call.input(2)?.dim(1));
    let &[time @ 0..=0xffff, height @ 0..=0xffff, width @ 0..=0xffff] = sections else {
        bail!(Graph, "the mrope_section {sections:?} must be three sizes")
    };
    let total = time + height + width;
    let message = || format!("the mrope_section {sections:?} must add up to {pairs}");
    call.graph().require_equal(total.into(), pairs, message)?;
    let section = |pair: i64| match call.flag("mrope_layout") {
        false => i64::from(pair >= time) + i64::from(pair >= time + height),
        // The sections take turns, and time has what the other two leave.
        true if pair / 3 < sections[pair as usize % 3] => pair % 3,
        true => 0,
    };
    let choices = Tensor::from_vec((0..total).map(section).collect(), [total as usize])?;
    Ok(integer_input(call, 1)?.permute([1, 2, 0]).take(2, call.graph().tensor(&choices)?))
}
