//! `FlexAttention`: attention whose scores and probabilities pass through subgraphs.

use super::{Built, Operator, control};
use crate::error::{Result, bail, ensure};
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::onnx::sequence::Value;
use crate::onnx::walk::Walk;
use crate::tensor::DType;

pub const OPERATORS: &[Operator] = &[control(
    "ai.onnx.preview.FlexAttention",
    "prob_mod:graph scale:float score_mod:graph softmax_precision=type",
    |walk, call, _| Ok(Built::Values(vec![Value::Tensor(flex_attention(walk, call)?)])),
)];

fn flex_attention<'m, 'g>(walk: &mut Walk<'_, 'm, 'g>, call: &Call<'_, 'm, 'g>) -> Result<Node<'g>> {
    let query = call.input_of_rank(0, 4)?;
    let shared = |input: usize| {
        let own = call.input_of_rank(input, 4)?;
        let message = || format!("the heads of {query:?} do not share those of {own:?} evenly");
        call.graph().require_equal(query.dim(1) % own.dim(1), 0.into(), message)?;
        own.repeat_each(1, query.dim(1) / own.dim(1))
    };
    let default = if query.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let dtype = call.element_type("softmax_precision")?.unwrap_or(default);
    let scores = query.cast(dtype).matmul(shared(1)?.cast(dtype).transpose(2, 3));
    let scores = match call.node.attribute("scale") {
        Some(scale) => scores * f64::from(scale.float),
        None => scores / scores.alike(query.dim(3))?.sqrt(),
    };
    let mut modified = |name: &str, x: Node<'g>| {
        let Some(body) = call.node.attribute(name).and_then(|it| it.graph.as_deref()) else { return Ok(x) };
        let [Value::Tensor(result)] = walk.subgraph(body, vec![Value::Tensor(x)])?[..] else {
            bail!(Format, "{name} must give one tensor")
        };
        ensure!(result.rank() == x.rank(), Graph, "{name} turns {x:?} into {result:?}");
        Ok(x.alike(result)?.expand(x.shape()))
    };
    let probabilities = modified("score_mod", scores)?.softmax(-1);
    let probabilities = modified("prob_mod", probabilities)?;
    Ok(probabilities.matmul(shared(2)?.cast(dtype)).cast(query.dtype()))
}
