//! Puts a GEMM's dequantised weights in the one layout that kernels decode: a row of codes and of scales for each column.
//!
//! The rearranging is more ops on constants, for folding to do. Weights that have the layout already are taken as they
//! are, so an embedding table that is tied to them stays the same tensor.

use fusegraph_codegen::ir::{BinaryOp, Blocks, Shift};

use super::Gemm;
use super::affine::{Affine, code_range, source};
use super::strides::Strides;
use crate::error::Result;
use crate::graph::{Constant, Map, Node, Op};
use crate::tensor::{DType, Dim};

/// With fewer weights, or fewer columns or channels in a group, they are folded to floats.
const MIN_ELEMENTS: i64 = 1024;
const MIN_EXTENT: i64 = 2;
/// A row of codes is whole 32-bit words.
const WORD_CODES: i64 = 8;

pub(super) fn rewritten<'g>(gemm: &Gemm<'g>, weights: Affine<'g>) -> Result<Option<Node<'g>>> {
    let (graph, dtype) = (gemm.lhs.graph(), gemm.plain.dtype());
    let (matrix, depth_axis) =
        (weights.map(|part| gemm.by_columns(part))?, if gemm.conv.is_some() { 1 } else { -2 });
    let sizes =
        [matrix.codes.dim(-2), matrix.codes.dim(-1), gemm.rhs.dim(depth_axis), gemm.rhs.shape().elements()];
    let [Some(rows), Some(length), Some(depth), Some(elements @ MIN_ELEMENTS..)] = sizes.map(Dim::known)
    else {
        return Ok(None);
    };
    if !gemm.has_constant_rhs
        || !dtype.is_float()
        || elements != rows * length
        || depth.min(rows / gemm.groups()) < MIN_EXTENT
    {
        return Ok(None);
    }
    let matrix = matrix.map(|part| Ok(part.reshape((rows, length))))?;
    let parts = [matrix.zero_point, matrix.scale, matrix.offset].into_iter().flatten();
    let runs: Vec<i64> = parts.filter_map(|part| Strides::of(part).map_or(Some(1), |it| it.run())).collect();
    let block = runs.iter().copied().min().unwrap_or((length + WORD_CODES - 1) / WORD_CODES * WORD_CODES);
    let Some(range) = code_range(matrix.codes)
        .filter(|_| block % WORD_CODES == 0 && runs.iter().all(|run| run % block == 0))
    else {
        return Ok(None);
    };

    let (blocks, bits) = ((length + block - 1) / block, if range.end() - range.start() < 16 { 4 } else { 8 });
    // Signed nibbles are stored as unsigned ones.
    let (least, code_type) = if bits == 4 { (*range.start(), DType::U8) } else { (0, matrix.codes.dtype()) };
    let as_is = |node: Node<'g>, columns: i64, run: i64| {
        Strides::of(node).filter(|it| it.is_row_major([rows, columns], run)).map(|it| it.source)
    };
    let per_block = |node: Node<'g>| {
        as_is(node, blocks, block)
            .map_or_else(|| node.step_by(1, block as usize), |it| it.reshape((rows, blocks)))
    };
    let padded = || matrix.codes.pad(1, 0, blocks * block - length, 0);
    let codes = match (bits, as_is(matrix.codes, blocks * block, 1)) {
        (4, whole) => whole.and_then(packed_bytes).unwrap_or_else(|| (padded() - least).pack_nibbles()),
        (_, whole) => whole.unwrap_or_else(padded),
    };

    let floats = [matrix.scale, matrix.offset].into_iter().flatten().map(|part| source(part).dtype());
    let mut scale_type = floats
        .reduce(|a, b| if a == b { a } else { DType::F32 })
        .filter(|it| it.widened() == DType::F32)
        .unwrap_or(DType::F32);
    let scales = matrix.scale.map_or_else(|| graph.full(DType::F32, (rows, blocks), 1), per_block);
    let (shift, shifts) = match (matrix.offset, matrix.zero_points(), matrix.zero_point.map(per_block)) {
        (Some(offset), ..) => (Shift::Offsets, Some(per_block(offset).cast(scale_type))),
        (_, Some(range), _) if range.start() == range.end() => {
            (Shift::Constant((range.start() - least) as i32), None)
        }
        (_, Some(_), zero_points) => {
            (Shift::ZeroPoints, zero_points.map(|it| (it.cast(DType::I32) - least).cast(code_type)))
        }
        (_, None, zero_points) => {
            scale_type = DType::F32;
            (Shift::Offsets, zero_points.map(|it| (least - it.cast(DType::F32)) * scales.cast(DType::F32)))
        }
    };
    if matrix.offset.is_some() && least != 0 {
        return Ok(None);
    }
    let operands: Vec<_> =
        [codes.reshape((rows, -1)), scales.cast(scale_type)].into_iter().chain(shifts).collect();
    let decoded = graph.push(
        Op::Decode(Blocks { bits, block, shift }),
        &operands,
        dtype,
        (rows, blocks * block).into(),
    )?;
    let (decoded, shape) = (decoded.slice(1, ..length), gemm.rhs.shape());
    let rhs = match gemm.conv {
        Some(_) => decoded
            .reshape([&shape[..1], &shape[2..], &shape[1..2]].concat())
            .move_axis(shape.len() - 1, 1)?,
        None => decoded.transpose(0, 1),
    };
    gemm.apply(gemm.conv.as_ref(), gemm.lhs, rhs).map(Some)
}

/// The bytes that [`Node::unpack`] made these 4-bit codes of, before it flattened them, if it did.
fn packed_bytes(codes: Node<'_>) -> Option<Node<'_>> {
    let is = |node: Node<'_>, op| node.primitive() == Op::Map(Map::Binary(op));
    let shifted =
        is(codes, BinaryOp::And).then(|| codes.operand(0)).filter(|&it| is(it, BinaryOp::ShiftRight))?;
    let pairs = codes.shape().elements().known()? / 2;
    let [bytes, shifts] = [0, 1].map(|number| Strides::of(shifted.operand(number).reshape((pairs, 2))));
    let (bytes, shifts) = (bytes?, shifts?);
    let (Op::Constant(Constant(counts)), Op::Literal(mask)) =
        (shifts.source.primitive(), source(codes.operand(1)).primitive())
    else {
        return None;
    };
    let is_unpacking = mask.bits == 15 && counts.bytes().is_ok_and(|it| it == [0, 4]) && shifts.alternates();
    (is_unpacking && bytes.is_row_major([pairs, 1], 2)).then_some(bytes.source)
}
