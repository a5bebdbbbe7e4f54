//! Arithmetic, logic, casts and activation functions.

use super::{Operator, one};
use crate::error::{Result, error};
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim};

/// An operator with no attributes that is a function of its first inputs.
macro_rules! plain {
    ($name:literal, |$($input:ident),+| $value:expr) => {
        one($name, "", |call| {
            let [$($input),+] = call.first_inputs()?;
            Ok($value)
        })
    };
}

pub const OPERATORS: &[Operator] = &[
    plain!("Abs", |x| x.abs()),
    plain!("Acos", |x| x.acos()),
    plain!("Acosh", |x| x.acosh()),
    plain!("Add", |a, b| a + b),
    plain!("And", |a, b| a & b),
    plain!("Asin", |x| x.asin()),
    plain!("Asinh", |x| x.asinh()),
    plain!("Atan", |x| x.atan()),
    plain!("Atanh", |x| x.atanh()),
    plain!("BitwiseAnd", |a, b| a & b),
    plain!("BitwiseNot", |x| !x),
    plain!("BitwiseOr", |a, b| a | b),
    plain!("BitwiseXor", |a, b| a ^ b),
    plain!("Ceil", |x| x.ceil()),
    plain!("Cos", |x| x.cos()),
    plain!("Cosh", |x| x.cosh()),
    plain!("Div", |a, b| a / b),
    plain!("Equal", |a, b| a.equal(b)),
    plain!("Erf", |x| in_floats(x, |x| Ok(x.erf()))?),
    plain!("Exp", |x| x.exp()),
    plain!("Expm1", |x| x.expm1()),
    plain!("Floor", |x| x.floor()),
    plain!("Greater", |a, b| a.greater(b)),
    plain!("GreaterOrEqual", |a, b| a.greater_equal(b)),
    plain!("HardSwish", |x| x * hard_sigmoid(x, 1.0 / 6.0, 0.5)),
    plain!("IsNaN", |x| x.is_nan()),
    plain!("Less", |a, b| a.less(b)),
    plain!("LessOrEqual", |a, b| a.less_equal(b)),
    plain!("Log", |x| x.log()),
    plain!("Log1p", |x| x.log1p()),
    plain!("Mish", |x| x * x.softplus().tanh()),
    plain!("Mul", |a, b| a * b),
    plain!("Neg", |x| -x),
    plain!("Not", |x| !x),
    plain!("Or", |a, b| a | b),
    one("Pow", "", power),
    plain!("Reciprocal", |x| 1 / x),
    plain!("Relu", |x| x.relu()),
    plain!("Round", |x| x.round()),
    plain!("Sigmoid", |x| x.sigmoid()),
    plain!("Sign", |x| x.sign()),
    plain!("Sin", |x| x.sin()),
    plain!("Sinh", |x| x.sinh()),
    plain!("Softplus", |x| x.softplus()),
    plain!("Softsign", |x| softsign(x)),
    plain!("Sqrt", |x| x.sqrt()),
    plain!("Sub", |a, b| a - b),
    plain!("Tan", |x| x.tan()),
    plain!("Tanh", |x| x.tanh()),
    plain!("Where", |condition, a, b| condition.select(a, b)),
    plain!("Xor", |a, b| a ^ b),
    one("Max", "", |call| combined(call, Node::maximum)),
    one("Min", "", |call| combined(call, Node::minimum)),
    one("Sum", "", |call| combined(call, |a, b| a + b)),
    one("Mean", "", |call| Ok(combined(call, |a, b| a + b)? / Dim::from(call.inputs.len()))),
    one("BitShift", "direction:string=LEFT|RIGHT", |call| {
        let (x, count) = (call.input(0)?, call.input(1)?);
        Ok(if call.required("direction")?.text == "LEFT" { x << count } else { x >> count })
    }),
    one("Mod", "fmod=0|1", |call| {
        let (a, b) = (call.input(0)?, call.input(1)?);
        Ok(if call.flag("fmod") { a % b } else { modulo(a, b) })
    }),
    // `saturate` and `round_mode` concern 8-bit floats only.
    one("Cast", "to=type saturate round_mode:string", |call| {
        let dtype = call.element_type("to")?.ok_or_else(|| error!(Format, "the attribute to is missing"))?;
        Ok(call.input(0)?.cast(dtype))
    }),
    one("CastLike", "saturate round_mode:string", |call| Ok(call.input(0)?.cast(call.input(1)?.dtype()))),
    one("Clip", "min:float max:float", clip),
    one("IsInf", "detect_negative detect_positive", |call| {
        let x = call.input(0)?;
        Ok(match [call.integer("detect_negative", 1), call.integer("detect_positive", 1)] {
            [0, 0] => call.graph().full(DType::Bool, x.shape(), false),
            [0, _] => x.equal(f64::INFINITY),
            [_, 0] => x.equal(f64::NEG_INFINITY),
            _ => x.abs().equal(f64::INFINITY),
        })
    }),
    one("Celu", "alpha:float", |call| {
        let (x, alpha) = (call.input(0)?, call.float("alpha", 1.0));
        Ok(x.relu() + ((x / alpha).expm1() * alpha).minimum(0))
    }),
    one("Elu", "alpha:float", |call| Ok(elu(call.input(0)?, call.float("alpha", 1.0)))),
    one("Selu", "alpha:float gamma:float", |call| {
        Ok(elu(call.input(0)?, call.float("alpha", 1.673_263_192)) * call.float("gamma", 1.050_701_022))
    }),
    one("Gelu", "approximate:string=none|tanh", |call| {
        let x = call.input(0)?;
        Ok(if call.choice("approximate", "none") == "tanh" { x.gelu_tanh() } else { x.gelu() })
    }),
    one("HardSigmoid", "alpha:float beta:float", |call| {
        Ok(hard_sigmoid(call.input(0)?, call.float("alpha", 0.2), call.float("beta", 0.5)))
    }),
    one("LeakyRelu", "alpha:float", |call| Ok(call.input(0)?.leaky_relu(call.float("alpha", 0.01)))),
    one("PRelu", "", |call| {
        let [x, slope] = call.first_inputs()?;
        // Before opset 7 brought broadcasting, a vector had a slope for each channel.
        let is_per_channel = call.opset < 7 && slope.rank() == 1 && x.rank() > 2;
        Ok(x.leaky_relu(if is_per_channel { x.per_channel(slope)? } else { slope }))
    }),
    one("Shrink", "bias:float lambd:float", |call| {
        let (bias, limit) = (call.float("bias", 0.0), call.float("lambd", 0.5));
        in_floats(call.input(0)?, |x| {
            Ok(x.less(-limit).select(x + bias, x.greater(limit).select(x - bias, 0)))
        })
    }),
    one("Swish", "alpha:float", |call| {
        let (x, alpha) = (call.input(0)?, call.float("alpha", 1.0));
        Ok(if alpha == 1.0 { x.swish() } else { x * (x * alpha).sigmoid() })
    }),
    one("ThresholdedRelu", "alpha:float", |call| Ok(thresholded(call.input(0)?, call.float("alpha", 1.0)))),
];

/// A function of floats on a tensor of any numbers. Its result has that tensor's type again.
pub fn in_floats<'g>(x: Node<'g>, function: impl FnOnce(Node<'g>) -> Result<Node<'g>>) -> Result<Node<'g>> {
    let wide = if x.dtype().is_float() { x.dtype().widened() } else { DType::F64 };
    Ok(function(x.cast(wide))?.cast(x.dtype()))
}

/// The remainder with the divisor's sign.
pub fn modulo<'g>(a: Node<'g>, b: Node<'g>) -> Node<'g> {
    let remainder = a % b;
    let has_other_sign = (remainder.less(0) ^ b.less(0)) & remainder.not_equal(0);
    let result = has_other_sign.select(remainder + b, remainder);
    if a.dtype().is_float() { result.equal(0).select(b.sign() * 0.0, result) } else { result }
}

pub fn elu(x: Node<'_>, alpha: f64) -> Node<'_> {
    x.less(0).select(x.expm1() * alpha, x)
}

pub fn hard_sigmoid(x: Node<'_>, alpha: f64, beta: f64) -> Node<'_> {
    (x * alpha + beta).clamp(0, 1)
}

pub fn softsign(x: Node<'_>) -> Node<'_> {
    x / (x.abs() + 1)
}

pub fn thresholded(x: Node<'_>, threshold: f64) -> Node<'_> {
    x.greater(threshold).select(x, 0)
}

fn combined<'g>(
    call: &Call<'_, '_, 'g>,
    combine: impl Fn(Node<'g>, Node<'g>) -> Node<'g>,
) -> Result<Node<'g>> {
    let inputs = call.all_inputs()?;
    Ok(inputs[1..].iter().copied().fold(inputs[0], combine))
}

/// The exponent may have another type than the base, whose type the result has.
fn power<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let [base, exponent] = call.first_inputs()?;
    let fits_f32 = match call.constant(exponent) {
        Some(number) => f64::from(number.to_f64() as f32) == number.to_f64(),
        None => exponent.dtype().size() <= 2 || exponent.dtype() == DType::F32,
    };
    let common = match (base.dtype(), exponent.dtype()) {
        (base, exponent) if base == exponent => base,
        (base, _) if base.is_float() && fits_f32 => base.widened(),
        (base, exponent) if base.is_float() || exponent.is_float() => DType::F64,
        _ => DType::I64,
    };
    Ok(base.cast(common).pow(exponent.cast(common)).cast(base.dtype()))
}

fn clip<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let x = call.input(0)?;
    let bound = |name: &str, input: usize| match call.node.attribute(name) {
        Some(attribute) => x.alike(attribute.float).map(Some),
        None => Ok(call.optional(input).map(|bound| bound.reshape(()))),
    };
    let raised = bound("min", 1)?.map_or(x, |low| x.maximum(low));
    Ok(bound("max", 2)?.map_or(raised, |high| raised.minimum(high)))
}
