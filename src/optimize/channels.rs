//! Folds constant per-channel scales and shifts after a conv, as batch norm is, into its weights and one bias.

use fusegraph_codegen::ir::BinaryOp;
use rustc_hash::FxHashMap;

use super::rewrite::{Rewriter, rewrite, unbroadcast};
use super::simplify::{expanded, float_literal, unexpanded};
use crate::error::Result;
use crate::graph::{Constant, Dag, Map, Node, NodeId, Op, Origins, with_origins};
use crate::tensor::{DType, Dim, Shape};

/// The most ops that are folded into one conv. Each fold copies the origins of those before it.
const MAX_FOLDED: usize = 32;

/// A value that is `conv(image, weight) + bias`. The weight and the bias are nodes of the new graph.
struct Affine {
    conv: NodeId,
    weight: NodeId,
    bias: Option<NodeId>,
    origins: Origins,
}

pub(super) fn fold_channel_scales(dag: &Dag) -> Result<Dag> {
    let mut affines = FxHashMap::<NodeId, Affine>::default();
    rewrite(dag, |rewriter, id| {
        let (node, graph) = (&dag[id], rewriter.graph);
        let op = match node.op {
            // Scaled 16-bit weights would be rounded a second time.
            Op::Conv(_) if rewriter.constant[node.operands[1].index()] && node.dtype == DType::F32 => {
                let weight = rewriter.get(node.operands[1]).id;
                affines.insert(id, Affine { conv: id, weight, bias: None, origins: node.origins.clone() });
                return Ok(None);
            }
            Op::Map(Map::Binary(op @ (BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Div))) => op,
            _ => return Ok(None),
        };
        let commutes = matches!(op, BinaryOp::Add | BinaryOp::Mul);
        let side = usize::from(commutes && !affines.contains_key(&node.operands[0]));
        let (value, other) = (node.operands[side], node.operands[1 - side]);
        let may_grow = |it: &Affine| rewriter.uses[value.index()] == 1 && it.origins.len() < MAX_FOLDED;
        let Some(mut affine) = affines.remove(&value).filter(may_grow) else {
            return Ok(None);
        };
        let Some(factor) = per_channel(rewriter, other, matches!(op, BinaryOp::Mul | BinaryOp::Div))? else {
            return Ok(None);
        };

        let (mut weight, mut bias) = (graph.at(affine.weight), affine.bias.map(|bias| graph.at(bias)));
        if matches!(op, BinaryOp::Mul | BinaryOp::Div) {
            weight = weight
                .binary(op, factor.reshape(Shape::from(vec![1; weight.rank()]).with(0, factor.dim(1))))?;
            bias = bias.map(|bias| bias.binary(op, factor)).transpose()?;
        } else {
            bias = Some(bias.unwrap_or_else(|| graph.constant(0.0)).binary(op, factor)?);
        }
        affine.origins.extend(node.origins.iter().cloned());
        let folded = with_origins(affine.origins.clone(), || {
            let conv =
                rewriter.copy_with(affine.conv, &[rewriter.get(dag[affine.conv].operands[0]), weight])?;
            bias.map_or(Ok(conv), |bias| conv.binary(BinaryOp::Add, expanded(bias, &node.shape)?))
        })?;
        affines.insert(id, Affine { weight: weight.id, bias: bias.map(|bias| bias.id), ..affine });
        Ok(Some(folded))
    })
}

/// The constant that `id` is a broadcast of, if it varies along axis 1 alone and has ordinary
/// values: moving an infinity, or a scale of 0, across a sum would change which results are NaN.
fn per_channel<'g>(rewriter: &Rewriter<'g>, id: NodeId, scales: bool) -> Result<Option<Node<'g>>> {
    let small = unexpanded(rewriter.get(id));
    if small.shape().with(1, 1).elements() != Dim::ONE {
        return Ok(None);
    }
    let is_ordinary = |value: f64| value.is_finite() && (value != 0.0 || !scales);
    let ordinary = match &rewriter.old[unbroadcast(rewriter.old, id)].op {
        Op::Constant(Constant(tensor)) => {
            tensor.to_host()?.numbers()?.all(|number| is_ordinary(number.to_f64()))
        }
        _ => float_literal(small).is_some_and(is_ordinary),
    };
    Ok(ordinary.then_some(small))
}
