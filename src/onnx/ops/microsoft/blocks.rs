//! `MatMulNBits` and `GatherBlockQuantized`: weights in a few bits each, with a scale for each block.

use super::{count, integer_input, plus_input};
use crate::Precision;
use crate::error::Result;
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::onnx::ops::{Operator, one};
use crate::tensor::{DType, Dim};

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.GatherBlockQuantized", "bits=2|4|8 block_size gather_axis quantize_axis", gather),
    one("com.microsoft.MatMulNBits", "K N accuracy_level bits=2|4|8 block_size weight_prepacked=0", matmul),
];

/// The `accuracy_level` that lets the activations be rounded to 8 bits.
const INT8_LEVEL: i64 = 4;

fn matmul<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (graph, x, bits) = (call.graph(), call.input(0)?, call.integer("bits", 4) as u32);
    let (depth, columns, block) = (count(call, "K")?, count(call, "N")?, count(call, "block_size")?);
    let (blocks, by_column) = ((depth + block - 1) / block, |node: Node<'g>| node.reshape((columns, -1)));
    let zero_points = match call.optional(3).map(by_column) {
        Some(packed) if packed.dtype() == DType::U8 => packed.unpack(bits)?.slice(1, ..blocks),
        Some(floats) => floats,
        None => graph.full(DType::U8, (columns, blocks), 1 << (bits - 1)),
    };
    // With `g_idx`, each element says which block it is in.
    let spread = |values: Node<'g>| match call.optional(4) {
        Some(_) => Ok(values.take(1, integer_input(call, 4)?.slice(0, ..depth))),
        None => values.per_element(1, block, depth.into()),
    };
    let codes = by_column(call.input(1)?).unpack(bits)?.slice(1, ..depth);
    let weights =
        codes.dequantize(spread(by_column(call.input(2)?).widened()?)?, Some(spread(zero_points)?))?;
    let y = plus_input(call, x.matmul(weights.cast(x.dtype()).transpose(0, 1)), 5);
    Ok(if call.integer("accuracy_level", 0) == INT8_LEVEL { y.hold(Precision::INT8) } else { y })
}

fn gather<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let ([data, indices, scales], bits) = (call.first_inputs()?, call.integer("bits", 4) as u32);
    let (axis, block) = (
        call.integer("quantize_axis", 1) as isize,
        call.node.attribute("block_size").map_or(Ok(128), |_| count(call, "block_size"))?,
    );
    // Codes of a 4-bit type have been unpacked already, and are centred on 0 by default.
    let (codes, zero_points) = if call.context.nibbles.borrow().contains(&data.id) {
        (data, call.optional(3))
    } else {
        let given = call
            .optional(3)
            .map(|packed| Ok::<_, crate::Error>(packed.unpack(bits)?.slice(-1, ..scales.dim(-1))));
        (
            data.unpack(bits)?,
            Some(given.unwrap_or(Ok(call.graph().full(DType::U8, scales.shape(), 1 << (bits - 1))))?),
        )
    };
    let length: Dim = codes.dim(axis);
    let zero_points = zero_points.map(|it| it.per_element(axis, block, length)).transpose()?;
    let table = codes.dequantize(scales.widened()?.per_element(axis, block, length)?, zero_points)?;
    Ok(table.take(call.integer("gather_axis", 0) as isize, indices).cast(scales.dtype()))
}
