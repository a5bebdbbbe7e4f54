//! Layers that carry a state of fixed size from call to call: `LinearAttention`, and the causal conv before it.

use super::{Operator, many};
use crate::error::{Result, ensure};
use crate::graph::{Node, Scan, Sliding, positive};
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim};

pub const OPERATORS: &[Operator] = &[
    many("CausalConvWithState", "activation:string=none|silu|swish dilation", causal_conv),
    many(
        "LinearAttention",
        "chunk_size kv_num_heads q_num_heads scale:float update_rule:string=linear|gated|delta|gated_delta \
         v_num_heads",
        linear_attention,
    ),
];

fn causal_conv<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let (x, weight) = (call.input_of_rank(0, 3)?, call.input_of_rank(1, 3)?);
    let dilation = positive("dilation", call.integer("dilation", 1).try_into().unwrap_or(0))?;
    let (length, history) = (x.dim(2), (weight.dim(2) - 1) * dilation);
    let samples = match call.optional(3) {
        Some(_) => call.graph().concat(2, [call.shaped(3, x.shape().with(2, history))?, x]),
        None => x.pad(2, history, 0, 0),
    };
    // A conv needs room for one window, which an empty input does not leave.
    let axis = (Sliding { stride: 1, dilation, padding: Dim::ZERO }, Dim::ONE - length.min(1));
    let channels = call.known(weight.dim(0))?;
    let weight = call.shaped(1, (x.dim(1), 1, weight.dim(2)))?;
    let mut y = samples.convolve(weight, &[axis], channels.max(1))?;
    if let Some(bias) = call.optional(2) {
        y = y + y.per_channel(bias)?;
    }
    let y = if call.choice("activation", "none") == "none" { y } else { y.swish() };
    Ok(vec![y.slice(2, ..length), samples.slice(2, length..)])
}

/// The recurrence as a scan over the tokens. Each head's state is a matrix of `[key length, value length]`.
fn linear_attention<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let (graph, query, rule) =
        (call.graph(), call.input_of_rank(0, 3)?, call.choice("update_rule", "gated_delta"));
    let count = |name: &str| positive(name, call.required(name)?.integer.try_into().unwrap_or(0));
    let (query_heads, key_heads) = (count("q_num_heads")?, count("kv_num_heads")?);
    let heads = if call.flag("v_num_heads") { count("v_num_heads")? } else { key_heads };
    let fits =
        query_heads % key_heads == 0 && heads % key_heads == 0 && [query_heads, heads].contains(&key_heads);
    ensure!(
        fits,
        Graph,
        "{query_heads} query heads and {heads} value heads cannot share {key_heads} key heads"
    );
    let (batch, tokens, key_length) = (query.dim(0), query.dim(1), query.dim(2) / query_heads);
    let (value_length, readers) = (call.input(2)?.dim(-1) / heads, query_heads / key_heads);

    // An input as `[tokens, batch, heads, rows, columns]`. Each of its own heads serves some adjacent ones.
    let sequence = |input: usize, own_heads: i64, rows: Dim, columns: Dim| {
        let given =
            call.shaped(input, (batch, tokens, rows * columns * own_heads))?.widened()?.cast(DType::F32);
        let by_head = given.reshape((batch, tokens, own_heads, rows, columns)).transpose(0, 1);
        by_head.repeat_each(2, (heads / own_heads).into())
    };
    let mut sequences = vec![
        sequence(0, key_heads, readers.into(), key_length)?,
        sequence(1, key_heads, key_length, Dim::ONE)?,
        sequence(2, heads, Dim::ONE, value_length)?,
    ];
    let (is_gated, is_delta) = (rule.starts_with("gated"), rule.ends_with("delta"));
    for (input, name, is_needed) in [(4, "decay", is_gated), (5, "beta", is_delta)] {
        let verb = if is_needed { "needs" } else { "takes no" };
        ensure!(call.optional(input).is_some() == is_needed, Graph, "the rule {rule} {verb} {name}");
    }
    if let Some(decay) = call.optional(4) {
        let rows = if call.known(decay.dim(-1))? == heads { Dim::ONE } else { key_length };
        sequences.push(sequence(4, heads, rows, Dim::ONE)?.exp());
    }
    if let Some(beta) = call.optional(5) {
        sequences.push(sequence(
            5,
            if call.known(beta.dim(-1))? == 1 { 1 } else { heads },
            Dim::ONE,
            Dim::ONE,
        )?);
    }
    let shape = (batch, heads, key_length, value_length);
    let past =
        if call.optional(3).is_some() { call.shaped(3, shape)? } else { graph.full(query.dtype(), shape, 0) };

    let (present, [outputs, states]) =
        graph.scan(past.cast(DType::F32), sequences, Scan::new(), |state, step| {
            let (query, key, value) = (step[0], step[1], step[2]);
            let state = if is_gated { state * step[3] } else { state };
            let update =
                if is_delta { (value - (state * key).sum_keepdims(2)) * step[step.len() - 1] } else { value };
            let state = state + key * update;
            (state, [(query.unsqueeze(4) * state.unsqueeze(2)).sum(3), state])
        });
    let outputs = match call.float("scale", 0.0) {
        0.0 => outputs / outputs.alike(key_length)?.sqrt(),
        scale => outputs * scale,
    };
    let [present, states] = [present, states.transpose(0, 1)].map(|state| state.cast(past.dtype()));
    Ok(vec![outputs.transpose(0, 1).flatten(2).cast(query.dtype()), present, states])
}
