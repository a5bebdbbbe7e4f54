//! The operators that ONNX Runtime's static and dynamic quantisers write, each around its float counterpart.

use super::attention::self_attention;
use super::{channels_first, channels_last, plus_input};
use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::onnx::ops::quantize::{
    dequantize_linear, dequantized, operand, qlinear_conv, quantize_linear, requantized,
};
use crate::onnx::ops::recurrent::{attributes as recurrent_attributes, lstm};
use crate::onnx::ops::sliding::{attributes, average_pool};
use crate::onnx::ops::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.DequantizeLinear", "axis", dequantize_linear),
    many("com.microsoft.DynamicQuantizeLSTM", recurrent_attributes!("input_forget"), dynamic_lstm),
    one("com.microsoft.DynamicQuantizeMatMul", "", |call| {
        let [codes, scale, zero_point] = call.input(0)?.quantize_dynamically()?;
        let weights = dequantized(call, call.input(1)?, [2, 3], -1)?;
        Ok(plus_input(call, codes.dequantize(scale, Some(zero_point))?.matmul(weights), 4))
    }),
    one("com.microsoft.MatMulIntegerToFloat", "", |call| {
        let product = dequantized(call, call.input(0)?, [2, 4], -1)?.matmul(dequantized(
            call,
            call.input(1)?,
            [3, 5],
            -1,
        )?);
        Ok(plus_input(call, product, 6).cast(call.input(2)?.dtype()))
    }),
    many(
        "com.microsoft.QAttention",
        "do_rotary=0 mask_filter_value:float num_heads past_present_share_buffer=0 scale:float unidirectional",
        |call| {
            let [x, weight] = [(0, [3, 6]), (1, [4, 7])]
                .map(|(input, parameters)| dequantized(call, call.input(input)?, parameters, -1));
            let inputs = vec![Some(x?), Some(weight?), call.optional(2), call.optional(5), call.optional(8)];
            self_attention(&call.with_inputs(inputs))
        },
    ),
    one("com.microsoft.QGemm", "alpha:float transA transB", gemm),
    one("com.microsoft.QLinearAdd", "", |call| {
        requantized(call, operand(call, 0, 0)? + operand(call, 3, 0)?, 6)
    }),
    one(
        "com.microsoft.QLinearAveragePool",
        attributes!("ceil_mode channels_last count_include_pad"),
        |call| {
            on_channels(call, operand(call, 0, 0)?, |x| {
                requantized(call, average_pool(&call.with_inputs(vec![Some(x)]))?, 3)
            })
        },
    ),
    one("com.microsoft.QLinearConcat", "axis", |call| {
        let pieces = (2..call.inputs.len()).step_by(3).map(|input| operand(call, input, 0));
        requantized(call, call.graph().concat(call.axis(0), pieces.collect::<Result<Vec<_>>>()?), 0)
    }),
    one("com.microsoft.QLinearConv", attributes!("channels_last group"), |call| {
        on_channels(call, call.input(0)?, |x| qlinear_conv(call, x))
    }),
    one("com.microsoft.QLinearGlobalAveragePool", "channels_last", |call| {
        on_channels(call, operand(call, 0, 0)?, |x| {
            requantized(call, x.mean_keepdims(Vec::from_iter(2..x.rank() as isize)), 3)
        })
    }),
    one("com.microsoft.QLinearLeakyRelu", "alpha:float", |call| {
        requantized(call, operand(call, 0, 0)?.leaky_relu(call.float("alpha", 0.01)), 3)
    }),
    one("com.microsoft.QLinearMul", "", |call| {
        requantized(call, operand(call, 0, 0)? * operand(call, 3, 0)?, 6)
    }),
    one("com.microsoft.QLinearSigmoid", "", |call| requantized(call, operand(call, 0, 0)?.sigmoid(), 3)),
    one("com.microsoft.QLinearSoftmax", "axis opset", |call| {
        // Before opset 13, the axes from `axis` on are one.
        let (x, axis) = (operand(call, 0, 0)?, call.axis(-1));
        let weights = if call.integer("opset", 13) < 13 {
            x.flatten(axis).softmax(-1).reshape(x.shape())
        } else {
            x.softmax(axis)
        };
        requantized(call, weights, 3)
    }),
    one("com.microsoft.QLinearWhere", "", |call| {
        requantized(call, call.input(0)?.select(operand(call, 1, 0)?, operand(call, 4, 0)?), 7)
    }),
    one("com.microsoft.QuantizeLinear", "axis", quantize_linear),
];

/// Applies a function of `[batch, channels, ..]` to `x`, which has its channels last if the attribute says so.
fn on_channels<'g>(
    call: &Call<'_, '_, 'g>,
    x: Node<'g>,
    function: impl Fn(Node<'g>) -> Result<Node<'g>>,
) -> Result<Node<'g>> {
    if call.flag("channels_last") { function(channels_first(x)).map(channels_last) } else { function(x) }
}

fn gemm<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let matrix = |input: usize, flag: &str| {
        let codes = call.input_of_rank(input, 2)?;
        dequantized(
            call,
            if call.flag(flag) { codes.transpose(0, 1) } else { codes },
            [input + 1, input + 2],
            -1,
        )
    };
    let (mut y, scales) =
        (matrix(0, "transA")?.matmul(matrix(3, "transB")?), call.input(1)? * call.input(4)?);
    if let Some(bias) = call.optional(6) {
        y = y + bias.expand(y.shape()).dequantize(scales, None)?;
    }
    let y = y * call.float("alpha", 1.0);
    if call.optional(8).and(call.optional(7)).is_some() { requantized(call, y, 7) } else { Ok(y) }
}

/// The weights stay in 8 bits. The inputs and the state are left as floats, which is more accurate than the operator asks.
fn dynamic_lstm<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let mut inputs: Vec<_> = (0..8).map(|input| call.optional(input)).collect();
    for (weight, first) in [(1, 8), (2, 10)] {
        // The codes are `[directions, depth, gates]`, with parameters for each direction, or for each of its gates.
        let [scale, zero_point] = [first, first + 1].map(|input| {
            let parameter = call.input(input)?;
            ensure!(parameter.rank() > 0, Graph, "input {input} must have an axis of directions");
            Ok(parameter.reshape((parameter.dim(0), 1, -1)))
        });
        inputs[weight] =
            Some(call.input_of_rank(weight, 3)?.dequantize(scale?, Some(zero_point?))?.transpose(1, 2));
    }
    lstm(&call.with_inputs(inputs))
}
