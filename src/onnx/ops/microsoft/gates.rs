//! The gates around linear attention and shared experts.

use crate::onnx::ops::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.GatedAdd", "", |call| {
        let [x, addend, gate] = call.first_inputs()?;
        Ok(x + addend * gate)
    }),
    // An RMS norm of each head, whose length is that of `gamma`, and then a gate.
    one("com.microsoft.GatedRMSNorm", "activation:string=silu|swish|sigmoid epsilon:float", |call| {
        let (x, gamma, gate) =
            (call.input(0)?, call.input_of_rank(1, 1)?.widened()?, call.input(2)?.widened()?);
        let heads = x.widened()?.reshape((x.shape().elements() / gamma.dim(0), gamma.dim(0)));
        let normal = heads.rms_norm(gamma, call.float("epsilon", 1e-5)).reshape(x.shape());
        let gate = if call.choice("activation", "silu") == "sigmoid" { gate.sigmoid() } else { gate.swish() };
        Ok((normal * gate).cast(x.dtype()))
    }),
    // The logarithm of the state's decay, and the rate of its update.
    many("com.microsoft.LinearAttentionGate", "", |call| {
        let [x, bias, scale] = call.first_inputs()?;
        let decay = ((x.widened()? + bias).softplus() * scale).cast(x.dtype());
        Ok([decay].into_iter().chain(call.optional(3).map(|rate| rate.sigmoid())).collect())
    }),
];
