//! The forms of GELU, and the biases that are fused with them.

use super::plus_input;
use crate::onnx::ops::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.BiasAdd", "", |call| {
        let [x, bias, skip] = call.first_inputs()?;
        Ok(x + bias + skip)
    }),
    one("com.microsoft.BiasGelu", "", |call| Ok((call.input(0)? + call.input(1)?).gelu())),
    // GEGLU: the second half of the features gates the first.
    one("com.microsoft.BiasSplitGelu", "", |call| {
        let x = call.input(0)? + call.input(1)?;
        let half = x.dim(-1) / 2;
        call.graph().require_equal(half * 2, x.dim(-1), || format!("{x:?} has no two equal halves"))?;
        Ok(x.slice(-1, ..half) * x.slice(-1, half..).gelu())
    }),
    one("com.microsoft.FastGelu", "", |call| Ok(plus_input(call, call.input(0)?, 1).gelu_tanh())),
    one("com.microsoft.Gelu", "", |call| Ok(call.input(0)?.gelu())),
    one("com.microsoft.QuickGelu", "alpha:float", |call| {
        let (x, alpha) = (call.input(0)?, call.float("alpha", 1.702));
        Ok(if alpha == 1.0 { x.swish() } else { x * (x * alpha).sigmoid() })
    }),
];
