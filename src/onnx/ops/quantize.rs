//! The standard's operators on quantised tensors. Each dequantises, computes in floats and quantises again, and the
//! optimiser finds the integer matmuls and convs in that.

use super::sliding::{attributes, conv};
use super::{Operator, many, one};
use crate::error::{Result, ensure};
use crate::graph::{Node, positive};
use crate::onnx::call::Call;
use crate::onnx::tensors::{element_type, nibble_type};
use crate::tensor::{DType, Dim};

pub const OPERATORS: &[Operator] = &[
    one("ConvInteger", attributes!("group"), |call| {
        let [x, weight] = [(0, 1), (1, 0)].map(|(input, axis)| centered(call, input, input + 2, axis));
        conv(&call.with_inputs(vec![Some(x?), Some(weight?)]))
    }),
    one("DequantizeLinear", "axis block_size output_dtype=type", dequantize_linear),
    many("DynamicQuantizeLinear", "", |call| call.input(0)?.quantize_dynamically().map(Vec::from)),
    one("MatMulInteger", "", |call| Ok(centered(call, 0, 2, -2)?.matmul(centered(call, 1, 3, -1)?))),
    one("QLinearConv", attributes!("group"), |call| qlinear_conv(call, call.input(0)?)),
    one("QLinearMatMul", "", |call| {
        requantized(call, operand(call, 0, -2)?.matmul(operand(call, 3, -1)?), 6)
    }),
    one("QuantizeLinear", "axis block_size output_dtype precision=type saturate", quantize_linear),
];

/// A scale or a zero point, shaped to broadcast to `x`. A vector runs along `axis`.
pub fn along<'g>(x: Node<'g>, parameter: Node<'g>, axis: isize) -> Result<Node<'g>> {
    Ok(match parameter.rank() {
        _ if parameter.shape().elements() == Dim::ONE => parameter.reshape(()),
        1 => parameter.trailed(x.axes_after(axis)?),
        _ => parameter,
    })
}

/// An input less its optional zero point, as `I32`.
fn centered<'g>(call: &Call<'_, '_, 'g>, input: usize, zero_point: usize, axis: isize) -> Result<Node<'g>> {
    let x = call.input(input)?;
    ensure!(x.dtype().is_integer(), Graph, "input {input} must be integers, but is {x:?}");
    let zero_point = call.optional(zero_point).map(|it| along(x, it, axis)).transpose()?;
    Ok(zero_point.into_iter().fold(x.cast(DType::I32), |x, it| x - it.cast(DType::I32).expand(x.shape())))
}

/// `codes` dequantised by the inputs with these numbers: a scale, and an optional zero point.
pub fn dequantized<'g>(
    call: &Call<'_, '_, 'g>,
    codes: Node<'g>,
    [scale, zero_point]: [usize; 2],
    axis: isize,
) -> Result<Node<'g>> {
    let zero_point = call.optional(zero_point).map(|it| along(codes, it, axis)).transpose()?;
    codes.dequantize(along(codes, call.input(scale)?, axis)?, zero_point)
}

/// An input that its scale and its zero point follow, dequantised.
pub fn operand<'g>(call: &Call<'_, '_, 'g>, input: usize, axis: isize) -> Result<Node<'g>> {
    dequantized(call, call.input(input)?, [input + 1, input + 2], axis)
}

/// `y` quantised by the input `scale` and the zero point after it. With none, it takes the first input's type.
pub fn requantized<'g>(call: &Call<'_, '_, 'g>, y: Node<'g>, scale: usize) -> Result<Node<'g>> {
    let zero_point = call.optional(scale + 1).unwrap_or(call.graph().full(call.input(0)?.dtype(), (), 0));
    y.quantize(call.input(scale)?.reshape(()), zero_point.reshape(()))
}

/// `image` is the first input, with its channels on axis 1.
pub fn qlinear_conv<'g>(call: &Call<'_, '_, 'g>, image: Node<'g>) -> Result<Node<'g>> {
    let scales = call.input(1)?.widened()?.reshape(()) * call.input(4)?.widened()?;
    let bias = call.optional(8).map(|bias| bias.dequantize(scales, None)).transpose()?;
    let inputs = vec![Some(dequantized(call, image, [1, 2], 1)?), Some(operand(call, 3, 0)?), bias];
    requantized(call, conv(&call.with_inputs(inputs))?, 6)
}

/// The scale and the zero point of `QuantizeLinear` or `DequantizeLinear`: for the tensor, along an axis or in blocks.
fn parameters<'g>(call: &Call<'_, '_, 'g>) -> Result<(Node<'g>, Option<Node<'g>>)> {
    let (x, axis) = (call.input(0)?, call.axis(1));
    let spread = |parameter: Node<'g>| match call.integer("block_size", 0) {
        0 => along(x, parameter, axis),
        block => {
            parameter.per_element(axis, positive("block_size", block.try_into().unwrap_or(0))?, x.dim(axis))
        }
    };
    Ok((spread(call.input(1)?.widened()?)?, call.optional(2).map(spread).transpose()?))
}

pub fn dequantize_linear<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (scale, zero_point) = parameters(call)?;
    let dtype = if call.flag("output_dtype") { call.element_type("output_dtype")? } else { None };
    Ok(call.input(0)?.dequantize(scale, zero_point)?.cast(dtype.unwrap_or(call.input(1)?.dtype())))
}

pub fn quantize_linear<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let ((scale, zero_point), asked) = (parameters(call)?, call.integer("output_dtype", 0));
    let dtype =
        if asked == 0 { DType::U8 } else { nibble_type(asked).map_or_else(|| element_type(asked), Ok)? };
    let codes = call.input(0)?.quantize(scale, zero_point.unwrap_or(call.graph().full(dtype, (), 0)))?;
    let has_nibbles = call
        .optional(2)
        .map_or(nibble_type(asked).is_some(), |it| call.context.nibbles.borrow().contains(&it.id));
    Ok(match (has_nibbles, codes.dtype().is_signed()) {
        (false, _) => codes,
        (true, false) => codes.minimum(15),
        (true, true) => codes.clamp(-8, 7),
    })
}
