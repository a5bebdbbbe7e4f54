//! Finds attention among the primitives, whoever spelled it: a matmul, elementwise work on its
//! scores, a softmax along the last axis, and a second matmul, with nothing else reading any of it.

use fusegraph_codegen::ir::{BinaryOp, ReduceOp, UnaryOp, ZeroedRows};
use rustc_hash::FxHashMap;

use super::key_range;
use super::rewrite::{Rewriter, rewrite, under_views};
use super::simplify::{float_literal, reshaped};
use crate::error::Result;
use crate::graph::{Dag, Map, Node, NodeId, Op, Origins, View, with_origins};
use crate::tensor::{DType, Shape};

/// The most features in a query or a value, which a kernel holds in registers.
const MAX_FEATURES: i64 = 256;
/// The most nodes that are searched on each side of the softmax, and under a query or a key.
const MAX_SEARCH: usize = 48;
/// The smallest scale that moves from the keys to the queries.
const MIN_SCALE: f64 = 1.0 / 256.0;

struct Found {
    /// The first matmul, and then each node of the scores that depends on it, in order.
    scores: Vec<NodeId>,
    /// The nodes from the softmax on, but for the second matmul.
    softmax: Vec<NodeId>,
    zeroed: ZeroedRows,
}

pub(super) fn recognise_attention(dag: &Dag) -> Result<Dag> {
    rewrite(dag, |rewriter, id| find(rewriter, id).map(|found| build(rewriter, id, &found)).transpose())
}

fn find(rewriter: &Rewriter<'_>, second: NodeId) -> Option<Found> {
    let dag = rewriter.old;
    let operands = |id: NodeId, op: Op| (dag[id].op == op).then(|| &dag[id].operands[..]);
    let binary = |id, op| operands(id, Op::Map(Map::Binary(op)));
    let matrix = |id: NodeId| dag[id].shape.last_chunk::<2>().copied();
    let probabilities = operands(second, Op::MatMul)?[0];
    let is_transparent = |id: NodeId| match dag[id].op {
        Op::View(View::Reshape) => matrix(dag[id].operands[0]) == matrix(id),
        Op::Map(Map::Cast) => dag[dag[id].operands[0]].dtype.widened() == DType::F32,
        _ => false,
    };

    let (mut id, mut softmax, mut zeroed) = (probabilities, Vec::new(), ZeroedRows::None);
    loop {
        (softmax.len() < MAX_SEARCH).then(|| softmax.push(id))?;
        id = match operands(id, Op::Map(Map::Select)) {
            Some(&[is_nan, zero, kept])
                if binary(is_nan, BinaryOp::NotEqual)? == [kept, kept]
                    && float_literal(rewriter.get(zero)) == Some(0.0) =>
            {
                softmax.push(is_nan);
                zeroed = ZeroedRows::Nan;
                kept
            }
            _ if is_transparent(id) => dag[id].operands[0],
            _ => break,
        };
    }
    let &[exp, sum] = binary(id, BinaryOp::Div)? else { return None };
    let shifted = operands(exp, Op::Map(Map::Unary(UnaryOp::Exp)))?[0];
    let &[score, max] = binary(shifted, BinaryOp::Sub)? else { return None };
    // The floors with which `Node::attention` gives zeros to a query that sees no key.
    let mut floors = 0;
    for (spread, op, of, floor) in [(sum, ReduceOp::Sum, exp, 0.5), (max, ReduceOp::Max, score, f32::MIN)] {
        let mut reduced = operands(spread, Op::View(View::Expand))?[0];
        if let Some(&[raw, bound]) = binary(reduced, BinaryOp::Max) {
            (float_literal(rewriter.get(bound)) == Some(floor.into())).then(|| softmax.push(reduced))?;
            (reduced, floors) = (raw, floors + 1);
        }
        let last = [dag[of].shape.len() - 1].into_iter().collect();
        (operands(reduced, Op::Reduce(op, last))? == [of]).then_some(())?;
        softmax.extend([spread, reduced]);
    }
    softmax.extend([exp, shifted]);
    match floors {
        0 => {}
        2 if zeroed == ZeroedRows::None => zeroed = ZeroedRows::Masked,
        _ => return None,
    }

    // Back from the scores, through what keeps each element at its row-major place.
    let (mut searched, mut next) = (vec![score], 0);
    while let Some(&id) = searched.get(next).filter(|_| next < MAX_SEARCH) {
        if matches!(dag[id].op, Op::Map(_) | Op::View(View::Reshape)) {
            let unseen: Vec<_> =
                dag[id].operands.iter().filter(|operand| !searched.contains(operand)).collect();
            searched.extend(unseen);
        }
        next += 1;
    }
    let first =
        *searched.iter().find(|&&id| dag[id].op == Op::MatMul && matrix(id) == matrix(probabilities))?;
    searched.sort_unstable();
    searched.dedup();
    let mut scores = vec![first];
    for id in searched.into_iter().filter(|&id| matches!(dag[id].op, Op::Map(_) | Op::View(View::Reshape))) {
        if dag[id].operands.iter().any(|operand| scores.contains(operand)) {
            scores.push(id);
        }
    }

    let all = || scores.iter().chain(&softmax);
    let uses_within =
        |id: &NodeId| all().flat_map(|&user| &dag[user].operands).filter(|operand| *operand == id).count();
    let is_private =
        all().all(|id| rewriter.uses[id.index()] == uses_within(id) + usize::from(*id == probabilities));
    let fits =
        |id: NodeId| matrix(id).and_then(|[_, features]| features.known()).is_some_and(|n| n <= MAX_FEATURES);
    let is_supported = fits(dag[first].operands[0])
        && fits(second)
        && dag[first].dtype == dag[second].dtype
        && dag[first].dtype.widened() == DType::F32;
    let is_encoded = |id: NodeId| matches!(dag[under_views(dag, dag[id].operands[1])].op, Op::Decode(_));
    (is_private && is_supported && !is_encoded(first) && !is_encoded(second) && scores.last() == Some(&score))
        .then_some(Found { scores, softmax, zeroed })
}

fn build<'g>(rewriter: &Rewriter<'g>, second: NodeId, found: &Found) -> Result<Node<'g>> {
    let (dag, graph, first) = (rewriter.old, rewriter.graph, found.scores[0]);
    let (result, matrices) = (&dag[second], &dag[dag[second].operands[0]].shape);
    let mut scores =
        graph.push(Op::RawScores(second.index()), &[], dag[first].dtype, dag[first].shape.clone())?;
    // Exporters scale the queries and the keys. With both scales on the queries, the keys stay a view.
    let (mut operands, mut scale) = (Vec::new(), 1.0);
    for operand in rewriter.operands(first) {
        let (operand, factor) = unscaled(operand)?;
        let batch = matrices.len() - 2;
        let shape: Shape = [&matrices[..batch], &operand.shape()[operand.rank() - 2..]].concat().into();
        operands.push(if operand.shape() == shape { operand } else { reshaped(operand, &shape)? });
        scale *= factor;
    }
    if scale != 1.0 {
        operands[0] = operands[0].binary(BinaryOp::Mul, scale)?;
    }
    let mut copies = FxHashMap::from_iter([(first, scores)]);
    for &id in &found.scores[1..] {
        let inputs = dag[id]
            .operands
            .iter()
            .map(|operand| copies.get(operand).copied().unwrap_or_else(|| rewriter.get(*operand)));
        scores =
            with_origins(dag[id].origins.clone(), || rewriter.copy_with(id, &inputs.collect::<Vec<_>>()))?;
        copies.insert(id, scores);
    }
    let (scores, range) = match scores.shape().last_chunk::<2>() == matrices.last_chunk() {
        true => key_range::extract(scores, |node| copies.values().any(|copy| copy.id == node.id))?,
        false => (scores, None),
    };
    operands.extend([rewriter.get(result.operands[1]), reshaped(scores, matrices)?]);
    for bound in range.into_iter().flatten() {
        operands.push(reshaped(bound, &matrices.with(matrices.len() - 1, 1))?);
    }
    let origins: Origins =
        [first, second].iter().chain(&found.softmax).flat_map(|&id| dag[id].origins.clone()).collect();
    with_origins(origins, || {
        graph.push(Op::Attention(found.zeroed), &operands, result.dtype, result.shape.clone())
    })
}

/// `node` without a constant scale that it has under some views, and that scale, or 1.
///
/// Only a scale that shrinks a little is taken. On the other operand it leaves each term of a score as it was, to
/// within rounding, and makes nothing overflow. No scale may move to the scores, which would then overflow first.
fn unscaled(node: Node<'_>) -> Result<(Node<'_>, f64)> {
    let (mut views, mut base) = (Vec::new(), node);
    while let Op::View(view @ (View::Reshape | View::Permute(_) | View::Expand | View::Slice { .. })) =
        base.primitive()
        && views.len() < MAX_SEARCH
    {
        views.push((view, base.shape()));
        base = base.operand(0);
    }
    let number = |side: usize| float_literal(base.operand(side));
    let found = match base.primitive() {
        Op::Map(Map::Binary(BinaryOp::Mul)) => (0..2).find_map(|side| Some((1 - side, number(side)?))),
        Op::Map(Map::Binary(BinaryOp::Div)) => number(1).map(|divisor| (0, divisor.recip())),
        _ => None,
    };
    let Some((side, scale)) = found.filter(|(_, scale)| (MIN_SCALE..=1.0).contains(&scale.abs())) else {
        return Ok((node, 1.0));
    };
    let plain =
        views.into_iter().try_rfold(base.operand(side), |node, (view, shape)| node.view(view, shape))?;
    Ok((plain, scale))
}
