//! Matmuls of one input by constant weights, as attention's Q, K and V are, become one matmul.

use fusegraph_codegen::ir::{BinaryOp, Blocks};
use rustc_hash::FxHashMap;

use super::narrow::only_changes_ones;
use super::rewrite::{Rewriter, constants, rewrite, under_views};
use super::simplify::expanded;
use crate::error::Result;
use crate::graph::{Dag, Map, Node, NodeId, Op, View};
use crate::tensor::{DType, Dim};

/// `input · weight + bias`, where the weight is one constant matrix and the bias one constant row.
struct Projection {
    matmul: NodeId,
    weight: NodeId,
    bias: Option<NodeId>,
    result: NodeId,
}

pub(super) fn merge_matmuls(dag: &Dag) -> Result<Dag> {
    let (constant, returned) = (constants(dag), dag.returned());
    let mut families = FxHashMap::<_, Vec<Projection>>::default();
    for projection in dag.ids().filter_map(|id| projection(dag, &constant, &returned, id)) {
        let matmul = &dag[projection.matmul];
        let key = (
            matmul.operands[0],
            projection.bias.is_some(),
            matmul.held_precision(),
            form(dag, projection.weight),
        );
        families.entry(key).or_default().push(projection);
    }
    // For each result: its family, and where its columns start.
    let mut places = FxHashMap::default();
    for (key, family) in families.iter().filter(|(_, family)| family.len() > 1) {
        family.iter().fold(Dim::ZERO, |start, member| {
            places.insert(member.result, (key, start));
            start + dag[member.result].shape[dag[member.result].shape.len() - 1]
        });
    }

    let mut merged = FxHashMap::default();
    rewrite(dag, |rewriter, id| {
        let Some(&(key, start)) = places.get(&id) else { return Ok(None) };
        let (graph, family, last) = (rewriter.graph, &families[key], dag[id].shape.len() - 1);
        if !merged.contains_key(key) {
            let joined = |part: fn(&Projection) -> Option<NodeId>| {
                joined(rewriter, &Vec::from_iter(family.iter().filter_map(part)), last)
            };
            let nodes = family.iter().flat_map(|member| [member.matmul, member.result]);
            let whole =
                crate::graph::with_origins(nodes.flat_map(|id| dag[id].origins.clone()).collect(), || {
                    let matmul = rewriter.get(key.0).matmul(joined(|member| Some(member.weight))?);
                    if key.1 {
                        expanded(joined(|member| member.bias)?, &matmul.shape()).map(|bias| matmul + bias)
                    } else {
                        Ok(matmul)
                    }
                })?;
            merged.insert(key, whole.id);
        }
        graph.at(merged[key]).strided(last, start, 1, dag[id].shape[last]).map(Some)
    })
}

/// How a weight is stored: the type under it, and for encoded ones the parts' types, the views and the encoding.
/// Weights of one form can be joined without widening them.
fn form(dag: &Dag, weight: NodeId) -> (Vec<DType>, Vec<std::mem::Discriminant<View>>, Option<Blocks>) {
    let base = under_views(dag, weight);
    let types = dag[base].operands.iter().map(|&part| dag[part].dtype).collect();
    let Op::Decode(blocks) = dag[base].op else { return (types, Vec::new(), None) };
    let chain = std::iter::successors(Some(weight), |&id| (id != base).then(|| dag[id].operands[0]));
    (
        types,
        chain
            .filter_map(|id| {
                if let Op::View(view) = &dag[id].op { Some(std::mem::discriminant(view)) } else { None }
            })
            .collect(),
        Some(blocks),
    )
}

/// Constants of one [form] side by side along `axis`. They are joined under the views, casts and decoding that they share.
fn joined<'g>(rewriter: &Rewriter<'g>, pieces: &[NodeId], axis: usize) -> Result<Node<'g>> {
    let (dag, first) = (rewriter.old, &rewriter.old[pieces[0]]);
    let operands = |number: usize| Vec::from_iter(pieces.iter().map(|&id| dag[id].operands[number]));
    let is_shared = |&id: &NodeId| {
        dag[id].op == first.op
            && dag[id]
                .operands
                .iter()
                .zip(&first.operands)
                .all(|(&a, &b)| (dag[a].dtype, dag[a].shape.len()) == (dag[b].dtype, dag[b].shape.len()))
    };
    let below = match &first.op {
        _ if !pieces.iter().all(is_shared) => None,
        Op::Decode(_) | Op::Map(Map::Cast) => Some(axis),
        Op::View(View::Permute(order)) => Some(order[axis]),
        Op::View(View::Slice { axis: along, .. }) => {
            let size = |id: NodeId| dag[dag[id].operands[0]].shape[*along];
            (*along != axis && pieces.iter().all(|&id| size(id) == size(pieces[0]))).then_some(axis)
        }
        Op::View(View::Reshape) => {
            let adds_leading_ones = |&id: &NodeId| {
                only_changes_ones(dag, id) && dag[id].shape.ends_with(&dag[dag[id].operands[0]].shape)
            };
            pieces
                .iter()
                .all(adds_leading_ones)
                .then(|| (axis + dag[first.operands[0]].shape.len()).checked_sub(first.shape.len()))
                .flatten()
        }
        _ => None,
    };
    let Some(below) = below else {
        return Ok(rewriter.graph.concat(axis as isize, pieces.iter().map(|&id| rewriter.get(id))));
    };
    let parts = (0..first.operands.len())
        .map(|number| joined(rewriter, &operands(number), below))
        .collect::<Result<Vec<_>>>()?;
    let total: Dim = pieces.iter().fold(Dim::ZERO, |total, &id| total + dag[id].shape[axis]);
    rewriter.graph.push(first.op.clone(), &parts, first.dtype, first.shape.with(axis, total))
}

/// The matmul `id` as a projection, if merging it would not cost it an epilogue: only views read it.
fn projection(dag: &Dag, constant: &[bool], returned: &[bool], id: NodeId) -> Option<Projection> {
    let node = Some(&dag[id]).filter(|node| node.op == Op::MatMul && !constant[id.index()])?;
    // The constant that a node is a broadcast of, if only its last `axes` axes are real, and whole.
    let small = |id: NodeId, axes: usize| {
        let small = if dag[id].op == Op::View(View::Expand) { dag[id].operands[0] } else { id };
        let (leading, real) = dag[small].shape.split_at(node.shape.len() - axes);
        let fits = leading.iter().all(|&size| size == Dim::ONE) && dag[id].shape.ends_with(real);
        (constant[small.index()] && fits).then_some(small)
    };
    let weight = small(node.operands[1], 2)?;
    let (bias, result) = match dag.users(id).take(2).collect::<Vec<_>>()[..] {
        [add] if dag[add].op == Op::Map(Map::Binary(BinaryOp::Add)) => {
            (Some(small(*dag[add].operands.iter().find(|&&operand| operand != id)?, 1)?), add)
        }
        _ => (None, id),
    };
    let only_viewed = dag.users(result).all(|user| matches!(dag[user].op, Op::View(_)));
    (only_viewed && !returned[id.index()] && !returned[result.index()]).then_some(Projection {
        matmul: id,
        weight,
        bias,
        result,
    })
}
