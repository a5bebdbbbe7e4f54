//! `Attention` and `RotaryEmbedding`.

use super::{Operator, many, one};
use crate::error::{Result, ensure};
use crate::graph::{Attention, Node};
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim};

pub const OPERATORS: &[Operator] = &[
    many(
        "Attention",
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode=0|1|2|3 right_window_size \
         scale:float softcap:float softmax_precision=type",
        attention,
    ),
    one("RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", rotary_embedding),
];

const TINY_SCALE: f64 = 1.0 / 65_536.0;

/// An input as `[batch, heads, tokens, length]`. One of `[batch, tokens, heads * length]` has its
/// count of heads in an attribute.
fn by_heads<'g>(call: &Call<'_, '_, 'g>, input: usize, attribute: &str) -> Result<Node<'g>> {
    let x = call.input(input)?;
    if x.rank() != 3 {
        let x = call.input_of_rank(input, 4)?;
        return call.agrees(attribute, x.dim(1)).map(|()| x);
    }
    let heads = call.required(attribute)?.integer;
    ensure!(heads > 0, Graph, "{attribute} is {heads}");
    Ok(x.reshape((x.dim(0), x.dim(1), heads, x.dim(2) / heads)).transpose(1, 2))
}

/// `[batch, heads, tokens, length]` as `[batch, tokens, heads * length]`.
///
/// Grouped heads are transposed as the two axes that attention computes them in, so that its kernel writes them in place.
pub fn merge_heads(x: Node<'_>, key_heads: Dim) -> Node<'_> {
    if [Dim::ONE, x.dim(1)].contains(&key_heads) {
        return x.transpose(1, 2).flatten(2);
    }
    x.reshape((x.dim(0), key_heads, x.dim(1) / key_heads, x.dim(2), x.dim(3)))
        .permute([0, 3, 1, 2, 4])
        .flatten(2)
}

/// A result of `[batch, heads, tokens, length]` in the layout that the first input has.
fn as_first_input<'g>(call: &Call<'_, '_, 'g>, result: Node<'g>, key_heads: Dim) -> Result<Node<'g>> {
    Ok(if call.input(0)?.rank() == 3 { merge_heads(result, key_heads) } else { result })
}

fn attention<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let (graph, query) = (call.graph(), by_heads(call, 0, "q_num_heads")?);
    let with_past = |input: usize| {
        let new = by_heads(call, input, "kv_num_heads");
        new.map(|new| {
            call.context.caches.concat(
                graph,
                2,
                &Vec::from_iter(call.optional(input + 3).into_iter().chain([new])),
            )
        })
    };
    let (key, value) = (with_past(1)?, with_past(2)?);
    let (queries, keys) = (query.dim(2), key.dim(2));

    // The values have a type of their own.
    let common = match (query.dtype(), value.dtype()) {
        (query, value) if query == value => query,
        (DType::F64, _) | (_, DType::F64) => DType::F64,
        _ => DType::F32,
    };

    let mut options = Attention::new();
    // The standard scales the operands. A tiny scale must come first, or the raw scores would overflow without it.
    let mut early = 1.0;
    if let Some(scale) = call.node.attribute("scale").map(|scale| f64::from(scale.float)) {
        early = if scale > 0.0 && scale < TINY_SCALE { scale.sqrt() } else { 1.0 };
        options = options.scale(if early == 1.0 { scale } else { 1.0 });
    }
    if call.float("softcap", 0.0) > 0.0 {
        options = options.soft_cap(call.float("softcap", 0.0));
    }
    if let Some(mask) = call.optional(3) {
        // From opset 24 on, a mask that is shorter than the keys hides the rest, even if it could broadcast.
        let mask = if mask.rank() == 0 || call.opset < 24 && mask.dim(-1) == Dim::ONE {
            mask.expand(graph.broadcast_shape(&[&mask.shape(), &[keys]])?)
        } else {
            mask
        };
        graph.require(mask.dim(-1), keys, || format!("the mask {mask:?} is longer than the {keys} keys"))?;
        let missing = keys - mask.dim(-1);
        options = options.mask(match mask.dtype() {
            DType::Bool => mask.pad(-1, 0, missing, false),
            _ => mask.cast(common).pad(-1, 0, missing, f64::NEG_INFINITY),
        });
    }
    let past = call.optional(4).map_or(Dim::ZERO, |past| past.dim(2));
    let filled = call.optional(6).map(|filled| filled.trailed(3));
    if let Some(filled) = filled {
        options = options.mask(graph.iota(keys).less(filled));
    }
    // How far each key lies ahead of each query.
    let first_query = filled.map_or(graph.constant(past), |filled| filled - queries);
    let ahead = graph.iota(keys) - (graph.iota(queries).trailed(1) + first_query);
    if call.flag("is_causal") {
        let ends_align = filled.is_none() && past + queries == keys;
        options = if ends_align { options.causal(true) } else { options.mask(ahead.less_equal(0)) };
    }
    for (attribute, distance) in [("left_window_size", -ahead), ("right_window_size", ahead)] {
        if let window @ 0.. = call.integer(attribute, -1) {
            options = options.mask(distance.less_equal(window));
        }
    }
    let [scaled_query, scaled_key] = [query, query.alike(key)?].map(|operand| operand.cast(common) * early);
    let attended = scaled_query.attend(scaled_key, value.cast(common), options)?;
    let stage = attended.stages[call.integer("qk_matmul_output_mode", 0) as usize];
    let [output, stage] = [attended.output, stage].map(|node| node.cast(query.dtype()));
    Ok(vec![as_first_input(call, output, key.dim(1))?, key, value, stage])
}

fn rotary_embedding<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let x = by_heads(call, 0, "num_heads")?;
    let length = match call.integer("rotary_embedding_dim", 0) {
        0 => x.dim(3),
        length => length.into(),
    };
    let angles = |input: usize| {
        call.input(input)
            .map(|table| call.optional(3).map_or(table, |positions| table.take(0, positions)).unsqueeze(1))
    };
    as_first_input(call, x.rotated(length, [angles(1)?, angles(2)?], call.flag("interleaved")), Dim::ONE)
}
