//! Matmuls of one input by constant weights, as attention's Q, K and V are, become one matmul.

use fusegraph_codegen::ir::BinaryOp;
use rustc_hash::FxHashMap;

use super::rewrite::{constants, rewrite};
use super::simplify::expanded;
use crate::error::Result;
use crate::graph::{Dag, Map, NodeId, Op, View};
use crate::tensor::Dim;

/// `input · weight + bias`, where the weight is one constant matrix and the bias one constant row.
struct Projection {
    matmul: NodeId,
    weight: NodeId,
    bias: Option<NodeId>,
    result: NodeId,
}

pub(super) fn merge_matmuls(dag: &Dag) -> Result<Dag> {
    let (constant, returned) = (constants(dag), dag.returned());
    let mut families = FxHashMap::<(NodeId, bool), Vec<Projection>>::default();
    for projection in dag.ids().filter_map(|id| projection(dag, &constant, &returned, id)) {
        let key = (dag[projection.matmul].operands[0], projection.bias.is_some());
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
                graph.concat(-1, family.iter().filter_map(part).map(|id| rewriter.get(id)))
            };
            let nodes = family.iter().flat_map(|member| [member.matmul, member.result]);
            let whole =
                crate::graph::with_origins(nodes.flat_map(|id| dag[id].origins.clone()).collect(), || {
                    let matmul = rewriter.get(key.0).matmul(joined(|member| Some(member.weight)));
                    if key.1 {
                        expanded(joined(|member| member.bias), &matmul.shape()).map(|bias| matmul + bias)
                    } else {
                        Ok(matmul)
                    }
                })?;
            merged.insert(key, whole.id);
        }
        graph.at(merged[key]).strided(last, start, 1, dag[id].shape[last]).map(Some)
    })
}

/// The matmul `id` as a projection, if merging it would not cost it an epilogue: only views read it.
fn projection(dag: &Dag, constant: &[bool], returned: &[bool], id: NodeId) -> Option<Projection> {
    let node = Some(&dag[id])
        .filter(|node| node.op == Op::MatMul && node.held_precision().is_none() && !constant[id.index()])?;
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
