//! `MatMul`, `Gemm` and `Einsum`.

use super::{Operator, one};
use crate::error::Result;
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::tensor::DType;

pub const OPERATORS: &[Operator] = &[
    one("Einsum", "equation:string", |call| {
        Ok(call
            .graph()
            .einsum(&String::from_utf8_lossy(&call.required("equation")?.text), call.all_inputs()?))
    }),
    one("Gemm", "alpha:float beta:float transA transB", gemm),
    one("MatMul", "", |call| Ok(call.input(0)?.matmul(call.input(1)?))),
];

pub fn gemm<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let matrix =
        |x: Node<'g>, flag: &str| if call.flag(flag) && x.rank() > 1 { x.transpose(-1, -2) } else { x };
    let (alpha, beta) = (call.float("alpha", 1.0), call.float("beta", 1.0));
    let result = matrix(call.input(0)?, "transA").matmul(matrix(call.input_of_rank(1, 2)?, "transB"));
    // Integers are scaled as floats, unless the factors are whole too.
    let is_whole = result.dtype().is_float() || (alpha.fract() == 0.0 && beta.fract() == 0.0);
    let scaled = |x: Node<'g>, factor: f64| match (factor == 1.0, is_whole) {
        (true, true) => x,
        (_, true) if x.dtype().is_float() => x * factor,
        (_, true) => x * call.graph().constant(factor as i64).cast(x.dtype()),
        (_, false) => x.cast(DType::F64) * factor,
    };
    let sum = match call.optional(2).filter(|_| beta != 0.0) {
        Some(addend) => scaled(result, alpha) + scaled(addend, beta).expand(result.shape()),
        None => scaled(result, alpha),
    };
    Ok(sum.cast(result.dtype()))
}
