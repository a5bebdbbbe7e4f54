//! Constant folding: everything that is fixed at compile time is computed once.
//!
//! A cheap function of a large weight, such as a cast or a concat, is *deferred*: it becomes a lazy tensor, which
//! is computed when a back end reads it. So planning reads no weights, and compiling holds one folded weight at a time.

use rustc_hash::FxHashMap;

use super::Evaluate;
use super::narrow::{self, Folding, only_changes_ones};
use super::rewrite::{constants, rewrite};
use crate::error::Result;
use crate::graph::{Dag, NodeId, Op, View};
use crate::tensor::Tensor;

/// A value larger than the weights that it is made from is folded only up to this many elements.
const MAX_GROWTH: i64 = 1 << 20;
/// The most elements by which all folded values together may outgrow their weights.
const MAX_TOTAL_GROWTH: i64 = 1 << 28;
/// A value is left to the runs if one node under it takes more steps than this, and than its weights
/// have elements. A few broadcasts could otherwise keep the compiler busy for hours.
const MAX_STEPS: i64 = 1 << 26;
/// The multiply-adds of a matmul or conv that count as one step.
const FMAS_PER_STEP: i64 = 256;
/// A value is deferred if it has this many elements, and each takes at most so many steps, shared ones included.
const MIN_DEFERRED_ELEMENTS: i64 = 1 << 12;
const MAX_DEFERRED_STEPS: i64 = 32;

pub(super) fn fold_constants(dag: &Dag, is_final: bool, evaluate: &Evaluate) -> Result<Dag> {
    let (later, eager) = choose(dag, is_final);
    if later.is_empty() && eager.is_empty() {
        return Ok(dag.clone());
    }
    let computed = if eager.is_empty() { Vec::new() } else { evaluate(&subgraph(dag, &eager))? };
    let mut values: FxHashMap<_, _> = eager.into_iter().zip(computed).collect();
    for id in later {
        values.insert(id, deferred(dag, id, evaluate)?);
    }
    rewrite(dag, |rewriter, id| values.get(&id).map(|value| rewriter.graph.tensor(value)).transpose())
}

/// A constant node as a lazy tensor.
pub(super) fn deferred(dag: &Dag, id: NodeId, evaluate: &Evaluate) -> Result<Tensor> {
    let (program, evaluate) = (subgraph(dag, &[id]), evaluate.clone());
    let shape = dag[id].shape.known().expect("a constant has no named size");
    Tensor::filled_later(dag[id].dtype, &shape, move |bytes| evaluate(&program)?[0].read(bytes))
}

/// The graph that computes these constant nodes.
fn subgraph(dag: &Dag, outputs: &[NodeId]) -> Dag {
    dag.extract(&dag.needed(0, outputs, &[]), &[], outputs).0
}

/// The constant nodes to defer, and those to compute now: the last ones, but for views that cost nothing.
fn choose(dag: &Dag, is_final: bool) -> (Vec<NodeId>, Vec<NodeId>) {
    let (constant, live) = (constants(dag), dag.live());
    let elements = |id: NodeId| dag[id].shape.elements().known().unwrap_or(i64::MAX);
    // Whether a node is a leaf or a strided view of one, and the elements of the weights under it.
    let (mut free, mut weights) = (vec![false; dag.len()], vec![0_i64; dag.len()]);
    // Whether it only rearranges a value that has other users, as the transpose of a tied embedding does.
    let mut is_alias = vec![false; dag.len()];
    let (mut is_slow, mut total_steps) = (vec![false; dag.len()], vec![0_i64; dag.len()]);
    for id in dag.ids().filter(|id| constant[id.index()]) {
        let (node, source) = (&dag[id], *dag[id].operands.first().unwrap_or(&id));
        let is_strided = match node.op {
            Op::View(View::Pad { .. } | View::Col2Im { .. }) => false,
            Op::View(View::Reshape) => only_changes_ones(dag, id),
            _ => matches!(node.op, Op::View(_)),
        };
        free[id.index()] = matches!(node.op, Op::Constant(_) | Op::Literal(_) | Op::Iota)
            || is_strided && free[source.index()];
        is_alias[id.index()] = is_strided
            && elements(id) == elements(source)
            && (is_alias[source.index()] || dag.users(source).nth(1).is_some());
        let own_steps = if is_strided { 0 } else { steps(dag, id) };
        total_steps[id.index()] = node
            .operands
            .iter()
            .map(|operand| total_steps[operand.index()])
            .fold(own_steps, i64::saturating_add);
        let below = node.operands.iter().map(|operand| weights[operand.index()]);
        weights[id.index()] = match node.op {
            Op::Constant(_) => elements(id),
            Op::Concat(_) => below.fold(0, i64::saturating_add),
            _ => below.max().unwrap_or(0),
        };
        is_slow[id.index()] = !free[id.index()] && steps(dag, id) > weights[id.index()].max(MAX_STEPS)
            || node.operands.iter().any(|operand| is_slow[operand.index()]);
    }

    let (mut wanted, mut folded, mut room) = (dag.returned(), Vec::new(), MAX_TOTAL_GROWTH);
    let folding = narrow::decide(dag, &constant, is_final);
    for id in dag.ids().rev().filter(|id| live[id.index()]) {
        let folding = folding[id.index()];
        if constant[id.index()] && (!wanted[id.index()] || free[id.index()] && folding != Folding::Always) {
            continue;
        }
        let growth = (elements(id) - weights[id.index()]).max(0);
        let fits = growth == 0 || elements(id) <= MAX_GROWTH && growth <= room;
        let is_view = is_alias[id.index()] || dag[id].op == Op::View(View::Expand);
        let is_cheap = constant[id.index()] && fits && !is_slow[id.index()] && !is_view;
        if folding == Folding::Always || folding == Folding::Free && is_cheap {
            room -= growth;
            folded.push(id);
        } else {
            dag[id].operands.iter().for_each(|operand| wanted[operand.index()] = true);
        }
    }
    folded.into_iter().partition(|&id| {
        elements(id).min(weights[id.index()]) >= MIN_DEFERRED_ELEMENTS
            && total_steps[id.index()] / elements(id) <= MAX_DEFERRED_STEPS
    })
}

/// Roughly the work of a constant node alone.
fn steps(dag: &Dag, id: NodeId) -> i64 {
    let node = &dag[id];
    let operand = |number: usize| &dag[node.operands[number]].shape;
    let steps = match node.op {
        Op::MatMul => node.shape.elements() * operand(0)[node.shape.len() - 1] / FMAS_PER_STEP,
        Op::Conv(_) => node.shape.elements() * operand(1).with(0, 1).elements() / FMAS_PER_STEP,
        Op::Reduce(..) | Op::ArgReduce { .. } | Op::TopK { .. } => operand(0).elements(),
        Op::Scatter(..) => node.shape.elements() + operand(1).elements(),
        _ => node.shape.elements(),
    };
    steps.known().unwrap_or(i64::MAX)
}
