//! `Attention`, which includes its input projection, and `MultiHeadAttention`, which does not.

use super::{count, integer_input, plus_input, split_heads, split_qkv};
use crate::error::{Result, bail, ensure};
use crate::graph::{Attention, Node};
use crate::onnx::call::Call;
use crate::onnx::ops::attention::merge_heads;
use crate::onnx::ops::{Operator, many};
use crate::tensor::Dim;

pub const OPERATORS: &[Operator] = &[
    many(
        "com.microsoft.Attention",
        "do_rotary=0 mask_filter_value:float num_heads past_present_share_buffer=0 qkv_hidden_sizes:ints \
         rotary_embedding_dim scale:float unidirectional",
        self_attention,
    ),
    many(
        "com.microsoft.MultiHeadAttention",
        "mask_filter_value:float num_heads scale:float unidirectional",
        multi_head_attention,
    ),
];

/// The options with the attribute `scale`, in which 0 stands for the default.
pub fn scaled<'g>(call: &Call<'_, '_, 'g>) -> Attention<'g> {
    match call.float("scale", 0.0) {
        0.0 => Attention::new(),
        scale => Attention::new().scale(scale),
    }
}

/// The past keys and values, which are inputs that follow each other, if they are given.
pub fn past<'g>(call: &Call<'_, '_, 'g>, first: usize) -> Result<Option<[Node<'g>; 2]>> {
    let is_given = call.optional(first).or(call.optional(first + 1)).is_some();
    is_given.then(|| Ok([call.input_of_rank(first, 4)?, call.input_of_rank(first + 1, 4)?])).transpose()
}

pub fn self_attention<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let packed = plus_input(call, call.input_of_rank(0, 3)?.matmul(call.input_of_rank(1, 2)?), 2);
    let widths = match call.integers("qkv_hidden_sizes") {
        None | Some([]) => [packed.dim(2) / 3; 3],
        Some(&[query, key, value]) if query.min(key).min(value) > 0 => [query, key, value].map(Dim::from),
        Some(other) => bail!(Graph, "the qkv_hidden_sizes {other:?} must be three sizes"),
    };
    let message = || format!("the weights' {} columns do not split into {widths:?}", packed.dim(2));
    call.graph().require_equal(widths[0] + widths[1] + widths[2], packed.dim(2), message)?;
    let heads = count(call, "num_heads")?;
    let operands = split_qkv(packed, widths[0], widths[1]).map(|part| split_heads(part, heads));
    // Keys and values are stacked, in the past as in the present.
    let past =
        call.optional(4).map(|past| [past.slice(0, ..1), past.slice(0, 1..)].map(|part| part.squeeze(0)));
    let [output, key, value, _] = attend(call, operands, past, 3)?;
    Ok([output].into_iter().chain(call.wants(1).then(|| call.graph().stack(0, [key, value]))).collect())
}

fn multi_head_attention<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let (query, heads) = (call.input(0)?, count(call, "num_heads")?);
    // Packed operands are `[batch, tokens, heads, parts, length]`.
    let unpacked = |packed: Node<'g>, parts: i64, part: i64| {
        let packed = packed.expand((packed.dim(0), packed.dim(1), heads, parts, packed.dim(4)));
        packed.slice(3, part..=part).flatten(2)
    };
    let mut operands = match (call.optional(1), call.optional(2)) {
        (None, None) if query.rank() == 5 => [0, 1, 2].map(|part| unpacked(query, 3, part)),
        (Some(packed), None) if packed.rank() == 5 => [query, unpacked(packed, 2, 0), unpacked(packed, 2, 1)],
        _ => call.first_inputs()?,
    };
    let width = operands[0].dim(2);
    let biases = call.optional(3).map(|bias| split_qkv(bias, width, width));
    for (number, operand) in operands.iter_mut().enumerate() {
        *operand = match operand.rank() {
            3 => split_heads(biases.map_or(*operand, |biases| *operand + biases[number]), heads),
            // The cached keys and values of cross-attention, which have had their bias.
            4 if number > 0 => *operand,
            _ => bail!(Graph, "input {number} must be [batch, tokens, features], but is {operand:?}"),
        };
    }
    attend(call, operands, past(call, 6)?, 4).map(Vec::from)
}

/// The output, all the keys, all the values, and the scores before their softmax.
fn attend<'g>(
    call: &Call<'_, '_, 'g>,
    [query, key, value]: [Node<'g>; 3],
    past: Option<[Node<'g>; 2]>,
    mask_input: usize,
) -> Result<[Node<'g>; 4]> {
    let (graph, is_causal) = (call.graph(), call.flag("unidirectional"));
    if is_causal {
        let message = || "unidirectional attention needs as many new keys as queries".to_owned();
        graph.require_equal(query.dim(2), key.dim(2), message)?;
    }
    let [key, value] = match past {
        Some([keys, values]) => {
            [[keys, key], [values, value]].map(|pair| call.context.caches.concat(graph, 2, &pair))
        }
        None => [key, value],
    };
    let mut options = scaled(call).causal(is_causal);
    if call.optional(mask_input).is_some() {
        // Padding is not hidden but penalised, so a query that has only padding still attends to it.
        let is_kept = unpadded(call, integer_input(call, mask_input)?, query.dim(0), key.dim(2))?;
        options =
            options.mask(is_kept.select(0.0, call.float("mask_filter_value", -1e4)).cast(query.dtype()));
    }
    let options = call.optional(5).into_iter().fold(options, Attention::mask);
    let attended = query.attend(key, value, options)?;
    Ok([merge_heads(attended.output, key.dim(1)), key, value, attended.stages[2]])
}

/// Which keys are not padding, to broadcast to `[batch, heads, queries, keys]`.
///
/// A vector has where each row's keys end, and may then have where they start. Any other mask has a flag for each key.
fn unpadded<'g>(call: &Call<'_, '_, 'g>, mask: Node<'g>, batch: Dim, keys: Dim) -> Result<Node<'g>> {
    let (key, operator) = (call.graph().iota(keys), &call.node.operator);
    Ok(match mask.rank() {
        1 if mask.dim(0) == batch * 2 => {
            key.less(mask.slice(0, ..batch).trailed(3)) & key.greater_equal(mask.slice(0, batch..).trailed(3))
        }
        1 => {
            let is_cumulative = mask.dim(0) == batch * 3 + 2;
            ensure!(
                !is_cumulative,
                Unsupported,
                "com.microsoft.{operator} with a mask of cumulative lengths"
            );
            key.less(mask.trailed(3))
        }
        2 => mask.greater(0).unsqueeze(1).unsqueeze(1),
        3 => mask.greater(0).unsqueeze(1),
        rank => bail!(Unsupported, "com.microsoft.{operator} with a mask of {rank} axes"),
    })
}
