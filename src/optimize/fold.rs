//! Constant folding: everything that is fixed at compile time is computed once, as one program.

use rustc_hash::FxHashMap;

use super::Evaluate;
use super::rewrite::{constants, rewrite};
use crate::error::Result;
use crate::graph::{Dag, NodeId, Op, View};
use crate::tensor::Dim;

/// A value larger than the weights that it is made from is folded only up to this many elements.
const MAX_GROWTH: i64 = 1 << 20;
/// The most elements by which all folded values together may outgrow their weights.
const MAX_TOTAL_GROWTH: i64 = 1 << 28;
/// A value is left to the runs if one node under it takes more steps than this, and than its weights
/// have elements. A few broadcasts could otherwise keep the compiler busy for hours.
const MAX_STEPS: i64 = 1 << 26;
/// The multiply-adds of a product that count as one step.
const PRODUCTS_PER_STEP: i64 = 256;

pub(super) fn fold_constants(dag: &Dag, evaluate: Evaluate<'_>) -> Result<Dag> {
    let folded = choose(dag);
    if folded.is_empty() {
        return Ok(dag.clone());
    }
    let mut program = dag.clone();
    program.inputs.clear();
    program.states.clear();
    program.constraints.clear();
    program.outputs = folded.iter().map(|&id| ("".into(), id)).collect();
    let values = evaluate(rewrite(&program, |_, _| Ok(None))?)?;
    let values: FxHashMap<_, _> = folded.into_iter().zip(values).collect();
    rewrite(dag, |rewriter, id| values.get(&id).map(|value| rewriter.graph.tensor(value)).transpose())
}

/// The constant nodes to replace by their values: the last ones, but for views that cost nothing.
fn choose(dag: &Dag) -> Vec<NodeId> {
    let (constant, live) = (constants(dag), dag.live());
    let elements = |id: NodeId| dag[id].shape.elements().known().unwrap_or(i64::MAX);
    // Whether a node is a leaf or a strided view of one, and the elements of the weights under it.
    let (mut free, mut weights) = (vec![false; dag.len()], vec![0_i64; dag.len()]);
    let mut is_slow = vec![false; dag.len()];
    for id in dag.ids().filter(|id| constant[id.index()]) {
        let node = &dag[id];
        free[id.index()] = match node.op {
            Op::Constant(_) | Op::Literal(_) | Op::Iota => true,
            Op::View(View::Pad { .. } | View::Unwindow { .. }) => false,
            Op::View(View::Reshape) => {
                let sizes = |id: NodeId| dag[id].shape.iter().filter(|&&size| size != Dim::ONE);
                free[node.operands[0].index()] && sizes(id).eq(sizes(node.operands[0]))
            }
            Op::View(_) => free[node.operands[0].index()],
            _ => false,
        };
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
    for id in dag.ids().rev().filter(|id| live[id.index()]) {
        if constant[id.index()] && (!wanted[id.index()] || free[id.index()]) {
            continue;
        }
        let growth = (elements(id) - weights[id.index()]).max(0);
        let fits = growth == 0 || elements(id) <= MAX_GROWTH && growth <= room;
        if constant[id.index()] && fits && !is_slow[id.index()] && dag[id].op != Op::View(View::Expand) {
            room -= growth;
            folded.push(id);
        } else {
            dag[id].operands.iter().for_each(|operand| wanted[operand.index()] = true);
        }
    }
    folded
}

/// Roughly the work of a constant node alone.
fn steps(dag: &Dag, id: NodeId) -> i64 {
    let node = &dag[id];
    let operand = |number: usize| &dag[node.operands[number]].shape;
    let steps = match node.op {
        Op::MatMul => node.shape.elements() * operand(0)[node.shape.len() - 1] / PRODUCTS_PER_STEP,
        Op::Conv(_) => node.shape.elements() * operand(1).with(0, 1).elements() / PRODUCTS_PER_STEP,
        Op::Reduce(..) | Op::TopK { .. } => operand(0).elements(),
        Op::Scatter(..) => node.shape.elements() + operand(1).elements(),
        _ => node.shape.elements(),
    };
    steps.known().unwrap_or(i64::MAX)
}
