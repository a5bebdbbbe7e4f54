//! The experimental operators that left the standard in 2019, and that exporters of that time wrote.

use super::layout::slice;
use super::{Operator, one};
use crate::error::{Result, bail};
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim, Tensor};

pub const OPERATORS: &[Operator] = &[
    one("Affine", "alpha:float beta:float", |call| {
        Ok(call.input(0)? * call.float("alpha", 1.0) + call.float("beta", 0.0))
    }),
    one("ConstantFill", "dtype=type extra_shape:ints input_as_shape shape:ints value:float", constant_fill),
    one("Crop", "border:ints scale:ints", crop),
    one("DynamicSlice", "", slice),
    one("ImageScaler", "bias:floats scale:float", |call| {
        let scaled = call.input(0)? * call.float("scale", 1.0);
        let Some(bias) = call.node.attribute("bias") else { return Ok(scaled) };
        Ok(scaled + scaled.per_channel(Tensor::from_vec(bias.floats.clone(), [bias.floats.len()])?)?)
    }),
    one("ParametricSoftplus", "alpha:float beta:float", |call| {
        Ok((call.input(0)? * call.float("beta", 1.0)).softplus() * call.float("alpha", 1.0))
    }),
    one("ScaledTanh", "alpha:float beta:float", |call| {
        Ok((call.input(0)? * call.float("beta", 1.0)).tanh() * call.float("alpha", 1.0))
    }),
];

fn constant_fill<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let written = |name| call.integers(name).unwrap_or_default().iter().map(|&size| Dim::from(size));
    let mut shape = match call.optional(0) {
        Some(sizes) if call.flag("input_as_shape") => call.sizes(sizes)?,
        Some(x) => x.shape().to_vec(),
        None => written("shape").collect(),
    };
    shape.extend(written("extra_shape"));
    Ok(call.graph().full(call.element_type("dtype")?.unwrap_or(DType::F32), shape, call.float("value", 0.0)))
}

fn crop<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let x = call.input_of_rank(0, 4)?;
    let [left, top, right, bottom] = call.required("border")?.integers[..] else {
        bail!(Graph, "the border must be four numbers")
    };
    let [height, width] = match *call.integers("scale").unwrap_or_default() {
        [] => [x.dim(2) - top - bottom, x.dim(3) - left - right],
        [height, width] => [height.into(), width.into()],
        _ => bail!(Graph, "the scale must be a height and a width"),
    };
    call.graph().require_sizes(&(top, left, height, width).into())?;
    Ok(x.slice(2, top.into()..height + top).slice(3, left.into()..width + left))
}
