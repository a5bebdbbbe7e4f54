//! Matmuls and convs with a fused transpose, scale, residual or activation.

use super::{channels_first, channels_last, plus_input};
use crate::error::{Result, bail, ensure};
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::onnx::ops::elementwise::{elu, hard_sigmoid, softsign, thresholded};
use crate::onnx::ops::linear::gemm;
use crate::onnx::ops::sliding::conv;
use crate::onnx::ops::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one(
        "com.microsoft.FusedConv",
        "activation:string=Relu|Tanh|Sigmoid|LeakyRelu|HardSigmoid|HardSwish|Clip activation_params:floats \
         auto_pad:string=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations:ints group kernel_shape:ints pads:ints strides:ints",
        |call| {
            let parameters = call.node.attribute("activation_params").map_or(&[][..], |list| &list.floats);
            activated(call, plus_input(call, conv(call)?, 3), parameters.iter().copied())
        },
    ),
    one(
        "com.microsoft.FusedGemm",
        "activation:string=Relu|Tanh|Sigmoid|LeakyRelu|HardSigmoid|Elu|Selu|Softplus|Softsign|ThresholdedRelu \
         activation_alpha:float activation_beta:float activation_gamma:float alpha:float beta:float transA transB",
        |call| {
            let names = ["activation_alpha", "activation_beta", "activation_gamma"];
            activated(
                call,
                gemm(call)?,
                names.iter().filter_map(|name| Some(call.node.attribute(name)?.float)),
            )
        },
    ),
    one("com.microsoft.FusedMatMul", "alpha:float transA transB transBatchA transBatchB", fused_matmul),
    one("com.microsoft.GemmFastGelu", "", |call| {
        Ok(plus_input(call, call.input(0)?.matmul(call.input(1)?), 2).gelu_tanh())
    }),
    // The weight is channels-last too.
    one(
        "com.microsoft.NhwcConv",
        "auto_pad:string=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations:ints group kernel_shape:ints pads:ints strides:ints",
        |call| {
            let [x, weight] = call.first_inputs()?.map(|input| Some(channels_first(input)));
            conv(&call.with_inputs(vec![x, weight, call.optional(2)])).map(channels_last)
        },
    ),
    one("com.microsoft.TransposeMatMul", "alpha:float transA transB", fused_matmul),
];

/// Applies the function that the attribute `activation` names.
fn activated<'g>(
    call: &Call<'_, '_, 'g>,
    x: Node<'g>,
    parameters: impl Iterator<Item = f32>,
) -> Result<Node<'g>> {
    let parameters: Vec<f64> = parameters.map(f64::from).collect();
    Ok(match (call.choice("activation", ""), &parameters[..]) {
        ("", _) => x,
        ("Relu", _) => x.relu(),
        ("Tanh", _) => x.tanh(),
        ("Sigmoid", _) => x.sigmoid(),
        ("Softplus", _) => x.softplus(),
        ("Softsign", _) => softsign(x),
        ("HardSwish", _) => x * hard_sigmoid(x, 1.0 / 6.0, 0.5),
        ("LeakyRelu", &[alpha]) => x.leaky_relu(alpha),
        ("Elu", &[alpha]) => elu(x, alpha),
        ("ThresholdedRelu", &[alpha]) => thresholded(x, alpha),
        ("Selu", &[alpha, gamma]) => elu(x, alpha) * gamma,
        ("HardSigmoid", &[alpha, beta]) => hard_sigmoid(x, alpha, beta),
        ("Clip", &[min, max]) => x.clamp(min, max),
        (name, _) => bail!(Format, "the activation {name} cannot have the parameters {parameters:?}"),
    })
}

fn fused_matmul<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let operand = |input: usize, transposes: &str, transposes_batch: &str| -> Result<Node<'g>> {
        let mut x = call.input(input)?;
        if call.flag(transposes_batch) {
            ensure!(x.rank() > 2, Graph, "{transposes_batch} needs a batch axis, but the input is {x:?}");
            // `[rows, batch.., columns]` becomes `[batch.., rows, columns]`.
            x = (0..x.rank() as isize - 2).fold(x, |x, axis| x.transpose(axis, axis + 1));
        }
        Ok(if call.flag(transposes) && x.rank() > 1 { x.transpose(-1, -2) } else { x })
    };
    let product = operand(0, "transA", "transBatchA")?.matmul(operand(1, "transB", "transBatchB")?);
    let alpha = call.float("alpha", 1.0);
    Ok(if alpha == 1.0 { product } else { product * alpha })
}
