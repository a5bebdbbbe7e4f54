//! Weight-only quantisation on request: the matrices of matmuls and embeddings, rounded to nearest in blocks of 32 along K.

use std::fmt;

use super::Evaluate;
use super::fold::deferred;
use super::rewrite::rewrite;
use crate::error::Result;
use crate::graph::{Constant, Dag, Graph, Map, NodeId, Op, View};
use crate::tensor::{DType, Dim, Tensor};

const BLOCK: i64 = 32;
/// A smaller matrix stays as it is.
const MIN_ELEMENTS: usize = 1 << 12;
/// The most views between a weight and its use.
const MAX_VIEWS: usize = 8;

/// How [`Options::quantize`](crate::Options::quantize) stores weights. Each 32 share a 16-bit scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// 8.5 bits for each weight, like GGUF's Q8_0.
    Int8,
    /// 4.5 bits for each weight, like GGUF's Q4_0.
    Int4,
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

pub(crate) fn compress(dag: &Dag, quantization: Quantization, evaluate: &Evaluate) -> Result<Dag> {
    let returned = dag.returned();
    rewrite(dag, |rewriter, id| {
        let Op::Constant(Constant(weight)) = &dag[id].op else { return Ok(None) };
        let is_matrix = weight.shape().len() == 2
            && weight.dtype().widened() == DType::F32
            && weight.elements() >= MIN_ELEMENTS;
        let axis = is_matrix.then(|| blocked_axis(dag, &returned, id, [0, 1], MAX_VIEWS)).flatten();
        let Some(axis) = axis.filter(|&axis| weight.shape()[axis] as i64 % BLOCK == 0) else {
            return Ok(None);
        };
        let [codes, scales] =
            quantized(weight, axis, quantization, evaluate)?.map(|it| rewriter.graph.constant(it));
        let (codes, zero_point) = match quantization {
            Quantization::Int8 => (codes, None),
            Quantization::Int4 => (codes.unpack(4)?, Some(rewriter.graph.full(DType::U8, (), 8))),
        };
        let rows = codes.dequantize(scales.widened()?.per_element(1, BLOCK, codes.dim(1))?, zero_point)?;
        Ok(Some(rows.transpose(axis as isize, 1).cast(weight.dtype())))
    })
}

/// The axis of a matrix that all readers of `id` sum over, or take whole rows along. Its two axes are these `axes` of `id`.
fn blocked_axis(dag: &Dag, returned: &[bool], id: NodeId, axes: [usize; 2], depth: usize) -> Option<usize> {
    let (shape, depth) = (&dag[id].shape, depth.checked_sub(1).filter(|_| !returned[id.index()])?);
    let which = |axis: usize| axes.iter().position(|&own| own == axis);
    let mut wanted = dag.users(id).map(|user| {
        let (node, onward) = (&dag[user], |axes| blocked_axis(dag, returned, user, axes, depth));
        let added = node
            .shape
            .len()
            .checked_sub(shape.len())
            .filter(|&it| node.shape[..it].iter().all(|&size| size == Dim::ONE));
        match &node.op {
            Op::MatMul if node.operands[0] != id => which(shape.len() - 2),
            Op::Gather(0) => which(1),
            Op::View(View::Expand) | Op::Map(Map::Cast) => onward(axes),
            Op::View(View::Reshape) if node.shape.ends_with(shape) => {
                onward(added.map(|added| axes.map(|axis| axis + added))?)
            }
            Op::View(View::Permute(order)) => {
                onward(axes.map(|axis| order.iter().position(|&it| it == axis).unwrap_or(axis)))
            }
            _ => None,
        }
    });
    let first = wanted.next()?;
    first.filter(|_| wanted.all(|other| other == first))
}

/// The codes and the scales, with `axis` last. They are computed when they are read.
fn quantized(
    weight: &Tensor,
    axis: usize,
    quantization: Quantization,
    evaluate: &Evaluate,
) -> Result<[Tensor; 2]> {
    let graph = Graph::new();
    let rows = graph.constant(weight).cast(DType::F32).transpose(axis as isize, 1);
    let blocks = rows.reshape((rows.dim(0), -1, BLOCK));
    let (min, max) = (blocks.min_keepdims(-1), blocks.max_keepdims(-1));
    // Of 16 codes, the one that has no opposite goes to the weight of the largest magnitude.
    let scales = match quantization {
        Quantization::Int8 => max.maximum(-min) / 127,
        Quantization::Int4 => max.greater(-min).select(max, min) / -8,
    };
    // The codes are found from the rounded scale, so its few bits cost no accuracy.
    let scales = scales.cast(DType::BF16);
    let steps = (blocks / scales.cast(DType::F32)).round().flatten(1);
    let codes = match quantization {
        Quantization::Int8 => steps.cast(DType::I8),
        Quantization::Int4 => (steps + 8).minimum(15).pack_nibbles(),
    };
    let [codes, scales] = [codes.id, scales.flatten(1).id];
    let dag = graph.into_dag()?;
    Ok([deferred(&dag, codes, evaluate)?, deferred(&dag, scales, evaluate)?])
}
