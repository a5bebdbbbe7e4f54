//! `GroupQueryAttention`: a decoder's attention, with its rotary embedding and the update of its KV cache.
//!
//! How much of the cache is filled is data, and may differ from row to row of the batch. With a cache of 6, two new
//! tokens and a `seqlens_k` of 4, which is the position of the last token:
//!
//! ```text
//! past      a b c ? ? ?
//! present   a b c x y 0     x sees a to x, and y sees a to y
//! ```

use super::attention::{past, scaled};
use super::rotary::rotated_to;
use super::{count, integer_input, split_heads, split_qkv};
use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::onnx::ops::attention::merge_heads;
use crate::onnx::ops::{Operator, many};
use crate::tensor::Dim;

pub const OPERATORS: &[Operator] = &[many(
    "com.microsoft.GroupQueryAttention",
    "causal=0|1 do_rotary k_norm_epsilon:float k_quant_type:string=NONE kv_num_heads local_window_size num_heads \
     q_norm_epsilon:float qk_norm_epsilon:float qk_output=0 rotary_interleaved scale:float sliding_window_cache=0 \
     smooth_softmax softcap:float v_quant_type:string=NONE",
    group_query_attention,
)];

// The numbers of the inputs that follow the query, key and value.
const PAST_KEY: usize = 3;
const SEQLENS_K: usize = 5;
const TOTAL_LENGTH: usize = 6;
const COS_CACHE: usize = 7;
const POSITION_IDS: usize = 9;
const BIAS: usize = 10;
const HEAD_SINK: usize = 11;
const CACHE_SCALES: [usize; 2] = [12, 13];
const QUERY_NORM: usize = 14;
const KEY_NORM: usize = 15;

fn group_query_attention<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    for input in CACHE_SCALES {
        ensure!(
            call.optional(input).is_none(),
            Unsupported,
            "input {input} of com.microsoft.GroupQueryAttention"
        );
    }
    let (graph, [mut query, mut key, value], past) = (call.graph(), operands(call)?, past(call, PAST_KEY)?);
    let (batch, tokens) = (query.dim(0), query.dim(2));
    // A past that is as long as the total is a buffer of fixed capacity. If the total is data, the cache grows.
    let past_length = past.map_or(Dim::ZERO, |[keys, _]| keys.dim(2));
    let total = call.try_size(call.input(TOTAL_LENGTH)?);
    let capacity = total.map_or(past_length + tokens, |total| total.max(past_length));
    graph.require(tokens, capacity, || format!("{tokens} new tokens do not fit a cache of {capacity}"))?;

    // The lookup fails a run in which the last token lies past the cache.
    let last = integer_input(call, SEQLENS_K)?.reshape([batch]);
    let last = graph.iota(capacity).take(0, last).minimum(last).trailed(1);
    // A first prompt may be padded on the right, and then has fewer tokens than there are queries.
    let first = (last + 1 - tokens).maximum(0);
    let positions = first + graph.iota(tokens);
    if call.flag("do_rotary") {
        let positions = call.optional(POSITION_IDS).unwrap_or(positions).trailed(1);
        // As heads of one tensor, the queries and the keys turn in one kernel.
        let (both, heads) = (graph.concat(1, [query, key]), query.dim(1));
        let both = rotated_to(call, both, positions, COS_CACHE, call.flag("rotary_interleaved"))?;
        (query, key) = (both.slice(1, ..heads), both.slice(1, heads..));
    }
    let present = [(0, key), (1, value)].map(|(part, new)| {
        let past = past.map(|past| past[part]);
        let in_place =
            past.and_then(|past| call.context.caches.written(past, positions.unsqueeze(1), new, capacity));
        in_place.unwrap_or_else(|| appended(past, new, first, capacity))
    });
    let output = attend(call, query, present, positions.unsqueeze(1).trailed(1), last.trailed(2))?;
    Ok(vec![merge_heads(output, key.dim(1)), present[0], present[1]])
}

/// The query, key and value as `[batch, heads, tokens, length]`, with any RMS norm of each head applied.
fn operands<'g>(call: &Call<'_, '_, 'g>) -> Result<[Node<'g>; 3]> {
    let (heads, key_heads) = (count(call, "num_heads")?, count(call, "kv_num_heads")?);
    let first = call.input_of_rank(0, 3)?;
    let [query, key, value] = match call.optional(1).or(call.optional(2)) {
        Some(_) => [first, call.input_of_rank(1, 3)?, call.input_of_rank(2, 3)?],
        None => {
            let length = first.dim(2) / (heads + 2 * key_heads);
            split_qkv(first, length * heads, length * key_heads)
        }
    };
    for new in [key, value] {
        let message = || format!("{new:?} must have as many tokens as the query {query:?}");
        call.graph().require_equal(new.dim(1), query.dim(1), message)?;
    }
    let normalized = |x: Node<'g>, weight: usize, epsilon: &str| {
        let epsilon = call.float(epsilon, call.float("qk_norm_epsilon", 1e-6));
        call.optional(weight).map_or(x, |weight| x.rms_norm(weight, epsilon))
    };
    Ok([
        normalized(split_heads(query, heads), QUERY_NORM, "q_norm_epsilon"),
        normalized(split_heads(key, key_heads), KEY_NORM, "k_norm_epsilon"),
        split_heads(value, key_heads),
    ])
}

/// A cache that has the past before `first`, which is `[batch, 1]`, then the new tokens, and then zeros.
fn appended<'g>(past: Option<Node<'g>>, new: Node<'g>, first: Node<'g>, capacity: Dim) -> Node<'g> {
    let tokens = new.dim(2);
    let token = (new.graph().iota(capacity) - first).unsqueeze(1).trailed(1);
    let rest = token.less(tokens).select(new.gather(2, token.clamp(0, tokens - 1)), 0);
    match past {
        Some(past) => token.less(0).select(past.pad(2, 0, capacity - past.dim(2), 0), rest),
        None => token.less(0).select(0, rest),
    }
}

/// Attends from queries at `positions` to the keys up to `last`. Both broadcast to `[batch, heads, queries, keys]`.
fn attend<'g>(
    call: &Call<'_, '_, 'g>,
    query: Node<'g>,
    cache: [Node<'g>; 2],
    positions: Node<'g>,
    last: Node<'g>,
) -> Result<Node<'g>> {
    let (graph, capacity) = (call.graph(), cache[0].dim(2));
    // An attention sink is one more key, of zeros, that has a bias for its score and no value.
    let smooth = || (call.integer("smooth_softmax", 0) == 1).then(|| graph.full(query.dtype(), [1], 0));
    let sink = call.optional(HEAD_SINK).or_else(smooth);
    let keys = capacity + i64::from(sink.is_some());
    let [key, value] = if sink.is_some() { cache.map(|part| part.pad(2, 0, 1, 0)) } else { cache };

    let (slot, is_causal) = (graph.iota(keys), call.integer("causal", 1) != 0);
    let mut is_seen = slot.less_equal(if is_causal { positions.minimum(last) } else { last });
    if let window @ 0.. = call.integer("local_window_size", -1) {
        ensure!(
            is_causal && window > 0,
            Graph,
            "local_window_size must be positive, and needs causal attention"
        );
        is_seen = is_seen & (positions - slot).less(window);
    }
    let mut bias = call.optional(BIAS).map(|bias| bias.pad(-1, 0, keys - bias.dim(-1), 0));
    if let Some(sink) = sink.map(|sink| sink.trailed(2)) {
        let is_sink = slot.equal(capacity);
        is_seen = is_seen | is_sink;
        bias = Some(bias.map_or_else(|| is_sink.select(sink, 0), |bias| is_sink.select(sink, bias)));
    }
    let options = bias.into_iter().chain([is_seen]).fold(scaled(call), |options, mask| options.mask(mask));
    let cap = call.float("softcap", 0.0);
    Ok(query.attend(key, value, if cap > 0.0 { options.soft_cap(cap) } else { options })?.output)
}
