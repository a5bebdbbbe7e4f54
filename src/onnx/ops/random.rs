//! Random operators. A node's numbers depend only on its seed, or else its output's name, so every run repeats them.

use super::{Operator, many, one};
use crate::error::Result;
use crate::graph::{Node, mix};
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim, Shape};

pub const OPERATORS: &[Operator] = &[
    one("Bernoulli", "dtype=type seed:float", |call| {
        let (dtype, chances) = (like_input(call)?.0, call.input(0)?.widened()?);
        Ok(draw(call, chances.dtype(), &chances.shape()).less(chances).cast(dtype))
    }),
    many("Dropout", "ratio:float seed", dropout),
    one("Multinomial", "dtype=type sample_size seed:float", multinomial),
    one("RandomNormal", "dtype=type mean:float scale:float seed:float shape:ints", |call| {
        normal(call, as_written(call)?)
    }),
    one("RandomNormalLike", "dtype=type mean:float scale:float seed:float", |call| {
        normal(call, like_input(call)?)
    }),
    one("RandomUniform", "dtype=type high:float low:float seed:float shape:ints", |call| {
        uniform(call, as_written(call)?)
    }),
    one("RandomUniformLike", "dtype=type high:float low:float seed:float", |call| {
        uniform(call, like_input(call)?)
    }),
];

fn as_written(call: &Call<'_, '_, '_>) -> Result<(DType, Shape)> {
    let shape = Shape::from(&call.required("shape")?.integers[..]);
    call.graph().require_sizes(&shape)?;
    Ok((call.element_type("dtype")?.unwrap_or(DType::F32), shape))
}

fn like_input(call: &Call<'_, '_, '_>) -> Result<(DType, Shape)> {
    let x = call.input(0)?;
    Ok((call.element_type("dtype")?.unwrap_or(x.dtype()), x.shape()))
}

fn draw<'g>(call: &Call<'_, '_, 'g>, dtype: DType, shape: &Shape) -> Node<'g> {
    call.graph().uniform(dtype, shape, seed(call)).cast(dtype.widened())
}

/// It differs at each step of the loops around the node.
fn seed<'g>(call: &Call<'_, '_, 'g>) -> Node<'g> {
    let seed = match call.node.attribute("seed") {
        // It is an integer for `Dropout`, and a float for the others.
        Some(seed) => seed.integer as u64 ^ u64::from(seed.float.to_bits()),
        None => call.node.outputs.concat().bytes().fold(1, |hash, byte| mix(hash ^ u64::from(byte))),
    };
    let mut seed = call.graph().full(DType::U64, (), seed);
    for &step in call.context.steps.borrow().iter() {
        seed = (seed ^ call.graph().at(step).cast(DType::U64)).random_bits(&Shape::default());
    }
    seed
}

fn uniform<'g>(call: &Call<'_, '_, 'g>, (dtype, shape): (DType, Shape)) -> Result<Node<'g>> {
    let (low, high) = (call.float("low", 0.0), call.float("high", 1.0));
    Ok((draw(call, dtype, &shape) * (high - low) + low).cast(dtype))
}

fn normal<'g>(call: &Call<'_, '_, 'g>, (dtype, shape): (DType, Shape)) -> Result<Node<'g>> {
    let standard = call.graph().normal(dtype.widened(), shape, seed(call));
    Ok((standard * call.float("scale", 1.0) + call.float("mean", 0.0)).cast(dtype))
}

/// A sample is the number of classes whose cumulative probability a uniform number has reached.
fn multinomial<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let logits = call.input_of_rank(0, 2)?.widened()?;
    let shape = Shape::from((logits.dim(0), call.integer("sample_size", 1), 1));
    call.graph().require_sizes(&shape)?;
    call.graph().require(Dim::ONE, logits.dim(1), || format!("{logits:?} has no classes"))?;
    let cumulative = (logits - logits.max_keepdims(1)).exp().cast(DType::F64).cumsum(1).unsqueeze(1);
    let thresholds = draw(call, DType::F64, &shape) * cumulative.max_keepdims(2);
    let classes = cumulative.less_equal(thresholds).cast(DType::I32).sum(2);
    Ok(classes.cast(call.element_type("dtype")?.unwrap_or(DType::I32)))
}

fn dropout<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let (graph, x, ratio) = (call.graph(), call.input(0)?, call.optional(1));
    let is_zero = |node: Node<'g>| call.constant(node).is_some_and(|number| number.to_f64() == 0.0);
    let Some(is_training) = call.optional(2).filter(|&flag| !is_zero(flag) && !ratio.is_some_and(is_zero))
    else {
        return Ok(vec![x, graph.full(if call.opset < 10 { x.dtype() } else { DType::Bool }, x.shape(), 1)]);
    };
    let wide = x.widened()?;
    let ratio = ratio.unwrap_or(graph.constant(0.5)).reshape(()).cast(wide.dtype());
    let ratio = is_training.reshape(()).select(ratio, 0);
    let is_kept = draw(call, wide.dtype(), &x.shape()).greater_equal(ratio);
    Ok(vec![is_kept.select(wide / (1 - ratio), 0).cast(x.dtype()), is_kept])
}
