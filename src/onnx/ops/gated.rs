//! The feed-forward layers of language models: gated activations, and the matmul of a mixture of experts.

use super::{Operator, one};
use crate::error::Result;
use crate::graph::Node;
use crate::onnx::call::Call;

pub const OPERATORS: &[Operator] = &[
    one("GeGLU", "approximate:string=none|tanh", |call| {
        gated(call, if call.choice("approximate", "none") == "tanh" { Node::gelu_tanh } else { Node::gelu })
    }),
    one("GroupedMatMul", "transB", grouped_matmul),
    one("SwiGLU", "alpha:float", |call| gated(call, |x| x * (x * call.float("alpha", 1.0)).sigmoid())),
];

fn gated<'g>(call: &Call<'_, '_, 'g>, activation: impl Fn(Node<'g>) -> Node<'g>) -> Result<Node<'g>> {
    let gate = call.input(0)?;
    let value = gate.alike(call.shaped(1, gate.shape())?)?;
    Ok((activation(gate.widened()?) * value.widened()?).cast(gate.dtype()))
}

/// A matrix-vector product for each choice. The gather fuses into the sum, so no weights are copied.
fn grouped_matmul<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, groups) = (call.input_of_rank(0, 2)?, call.input_of_rank(1, 3)?.dim(0));
    let (depth, columns) = if call.flag("transB") { (2, 1) } else { (1, 2) };
    let weights = x.alike(call.shaped(1, call.input(1)?.shape().with(depth, x.dim(1)))?)?;
    let choices = call.shaped(2, (x.dim(0), call.input(2)?.dim(-1)))?;
    let [rows, chosen] = [x.unsqueeze(1).unsqueeze(columns + 1), weights.take(0, choices)];
    let wide = x.dtype().widened();
    let mut y = (rows.cast(wide) * chosen.cast(wide)).sum(depth as isize + 1);
    if call.optional(3).is_some() {
        y = y + x.alike(call.shaped(3, (groups, weights.dim(columns)))?)?.take(0, choices).cast(wide);
    }
    Ok(y.cast(x.dtype()))
}
