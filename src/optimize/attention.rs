//! Finds attention among the primitives, whoever spelled it: a matmul, elementwise work on its
//! scores, a softmax along the last axis, and a second matmul, with nothing else reading any of it.

use fusegraph_codegen::ir::{BinaryOp, ReduceOp, UnaryOp};
use rustc_hash::FxHashMap;

use super::rewrite::{Rewriter, rewrite};
use super::simplify::{expanded, float_literal, reshaped, unexpanded};
use crate::error::Result;
use crate::graph::{Dag, Map, Node, NodeId, Op, Origins, View, with_origins};
use crate::tensor::{DType, Dim, Shape};

/// The most features in a query or a value, which a kernel holds in registers.
const MAX_FEATURES: i64 = 256;
/// The most nodes that are searched on each side of the softmax, and under a query or a key.
const MAX_SEARCH: usize = 48;

struct Found {
    /// The first matmul, and then each node of the scores that depends on it, in order.
    scores: Vec<NodeId>,
    /// The nodes from the softmax on, but for the second matmul.
    softmax: Vec<NodeId>,
    zero_nan_rows: bool,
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

    let (mut id, mut softmax, mut zero_nan_rows) = (probabilities, Vec::new(), false);
    loop {
        (softmax.len() < MAX_SEARCH).then(|| softmax.push(id))?;
        id = match operands(id, Op::Map(Map::Select)) {
            Some(&[is_nan, zero, kept])
                if binary(is_nan, BinaryOp::NotEqual)? == [kept, kept]
                    && float_literal(rewriter.get(zero)) == Some(0.0) =>
            {
                softmax.push(is_nan);
                zero_nan_rows = true;
                kept
            }
            _ if is_transparent(id) => dag[id].operands[0],
            _ => break,
        };
    }
    let &[exp, sum] = binary(id, BinaryOp::Div)? else { return None };
    let shifted = operands(exp, Op::Map(Map::Unary(UnaryOp::Exp)))?[0];
    let &[score, max] = binary(shifted, BinaryOp::Sub)? else { return None };
    for (spread, op, of) in [(sum, ReduceOp::Sum, exp), (max, ReduceOp::Max, score)] {
        let reduced = operands(spread, Op::View(View::Expand))?[0];
        let last = [dag[of].shape.len() - 1].into_iter().collect();
        (operands(reduced, Op::Reduce(op, last))? == [of]).then_some(())?;
        softmax.extend([spread, reduced]);
    }
    softmax.extend([exp, shifted]);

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
    let is_supported = fits(dag[first].operands[0]) && fits(second) && dag[first].dtype == dag[second].dtype;
    (is_private && is_supported && scores.last() == Some(&score)).then_some(Found {
        scores,
        softmax,
        zero_nan_rows,
    })
}

fn build<'g>(rewriter: &Rewriter<'g>, second: NodeId, found: &Found) -> Result<Node<'g>> {
    let (dag, graph, first) = (rewriter.old, rewriter.graph, found.scores[0]);
    let (result, matrices) = (&dag[second], &dag[dag[second].operands[0]].shape);
    let mut product =
        graph.push(Op::Product(second.index()), &[], dag[first].dtype, dag[first].shape.clone())?;
    let mut operands = Vec::new();
    for operand in rewriter.operands(first) {
        // Exporters scale the queries and the keys. Scaling the scores instead leaves both as views.
        let (operand, scale) = unscaled(operand)?;
        if let Some((op, factor)) = scale {
            product = product.binary(op, expanded(factor, &product.shape())?)?;
        }
        let batch = matrices.len() - 2;
        let shape: Shape = [&matrices[..batch], &operand.shape()[operand.rank() - 2..]].concat().into();
        operands.push(if operand.shape() == shape { operand } else { reshaped(operand, &shape)? });
    }
    let mut copies = FxHashMap::from_iter([(first, product)]);
    for &id in &found.scores[1..] {
        let inputs = dag[id]
            .operands
            .iter()
            .map(|operand| copies.get(operand).copied().unwrap_or_else(|| rewriter.get(*operand)));
        product =
            with_origins(dag[id].origins.clone(), || rewriter.copy_with(id, &inputs.collect::<Vec<_>>()))?;
        copies.insert(id, product);
    }
    operands.extend([rewriter.get(result.operands[1]), reshaped(product, matrices)?]);
    let origins: Origins =
        [first, second].iter().chain(&found.softmax).flat_map(|&id| dag[id].origins.clone()).collect();
    let op = Op::Attention { zero_nan_rows: found.zero_nan_rows };
    with_origins(origins, || graph.push(op, &operands, result.dtype, result.shape.clone()))
}

/// `node` without a scalar factor or divisor that it has under some views, and that scalar.
fn unscaled(node: Node<'_>) -> Result<(Node<'_>, Option<(BinaryOp, Node<'_>)>)> {
    let (mut views, mut base) = (Vec::new(), node);
    while let Op::View(view @ (View::Reshape | View::Permute(_) | View::Expand | View::Slice { .. })) =
        base.primitive()
        && views.len() < MAX_SEARCH
    {
        views.push((view, base.shape()));
        base = base.operand(0);
    }
    let Op::Map(Map::Binary(op @ (BinaryOp::Mul | BinaryOp::Div))) = base.primitive() else {
        return Ok((node, None));
    };
    let is_scalar = |side: &usize| unexpanded(base.operand(*side)).shape().elements() == Dim::ONE;
    let Some(side) = [1, 0].into_iter().take(if op == BinaryOp::Mul { 2 } else { 1 }).find(is_scalar) else {
        return Ok((node, None));
    };
    let plain =
        views.into_iter().try_rfold(base.operand(1 - side), |node, (view, shape)| node.view(view, shape))?;
    Ok((plain, Some((op, reshaped(unexpanded(base.operand(side)), &Shape::default())?))))
}
