//! Operators that make a tensor from attributes and shapes, and read no data.

use super::{Operator, one};
use crate::error::{Result, bail, ensure};
use crate::graph::Node;
use crate::onnx::algebra::Algebra;
use crate::onnx::call::Call;
use crate::tensor::{DType, Number, Tensor};

pub const OPERATORS: &[Operator] = &[
    one("Constant", "value:tensor value_float:float value_floats:floats value_int value_ints:ints", constant),
    one("ConstantOfShape", "value:tensor", |call| {
        let value = call.tensor("value")?.unwrap_or_else(|| Tensor::scalar(0.0_f32));
        Ok(call.graph().tensor(&value)?.reshape(()).expand(call.sizes(call.input(0)?)?))
    }),
    one("EyeLike", "dtype=type k", |call| {
        let x = call.input_of_rank(0, 2)?;
        let is_one = (x.positions(1) - x.positions(0)).equal(call.integer("k", 0));
        Ok(is_one.cast(call.element_type("dtype")?.unwrap_or(x.dtype())))
    }),
    one("Range", "stash_type=type", range),
    one("Shape", "start end", shape),
    one("Size", "", |call| Ok(call.graph().constant(call.input(0)?.shape().elements()))),
];

fn constant<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let [value] = &call.node.attributes[..] else { bail!(Format, "it must have one attribute") };
    let tensor = match (call.tensor("value")?, &value.name[..]) {
        (Some(tensor), _) => tensor,
        (_, "value_float") => Tensor::scalar(value.float),
        (_, "value_int") => Tensor::scalar(value.integer),
        (_, "value_floats") => Tensor::from_vec(value.floats.clone(), [value.floats.len()])?,
        (_, "value_ints") => Tensor::from_vec(value.integers.clone(), [value.integers.len()])?,
        _ => bail!(Format, "its value is no tensor"),
    };
    call.graph().tensor(&tensor)
}

fn shape<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (graph, shape) = (call.graph(), call.input(0)?.shape());
    let rank = shape.len() as i64;
    let [start, end] = [call.integer("start", 0), call.integer("end", rank)]
        .map(|bound| if bound < 0 { bound + rank } else { bound }.clamp(0, rank) as usize);
    let sizes = &shape[start..end.max(start)];
    match sizes.iter().map(|size| size.known()).collect::<Option<Vec<i64>>>() {
        Some(known) => graph.tensor(&Tensor::from_vec(known, [sizes.len()])?),
        None => Ok(graph.stack(0, sizes.iter().map(|&size| graph.constant(size)))),
    }
}

fn range<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let dtype = call.input(0)?.dtype();
    let wide = if dtype.is_float() { DType::F64 } else { DType::I64 };
    let [start, limit, step] = call.first_inputs()?.map(|node| node.reshape(()));
    let (span, stride) = (limit.cast(wide) - start.cast(wide), step.cast(wide));
    ensure!(call.constant(step).is_none_or(|step| step.to_f64() != 0.0), Graph, "the step is 0");
    let count = match [start, limit, step].map(|node| call.constant(node)) {
        // A span and a step may each be nearly as large as their type.
        [Some(Number::Integer(start)), Some(Number::Integer(limit)), Some(Number::Integer(step))] => {
            let count = ((limit - start + step - step.signum()) / step).max(0);
            i64::try_from(count).unwrap_or(i64::MAX).into()
        }
        _ => {
            let count = if dtype.is_float() {
                (span / stride).ceil()
            } else if call.constant(step).is_some_and(|step| step.to_f64().abs() < 1e9) {
                (span + stride - stride.sign()) / stride
            } else {
                span.sign().equal(stride.sign()).select((span - stride.sign()) / stride + 1, 0)
            };
            call.try_size(count).map_or_else(|| call.size(count.cast(DType::I64).maximum(0)), Ok)?
        }
    };
    let count = Algebra(call.graph()).at_least_zero(count);
    let [counter, start, step] =
        [call.graph().iota(count), start, step].map(|node| node.cast(dtype.widened()));
    Ok((counter * step + start).cast(dtype))
}
