//! Constant folding: everything that is fixed at compile time is computed once, as one program.

use rustc_hash::FxHashMap;

use super::Evaluate;
use super::rewrite::{constants, rewrite};
use crate::error::Result;
use crate::graph::{Dag, NodeId, Op, View};
use crate::tensor::Dim;

/// A value larger than the weights that it is made from is folded only up to this many elements.
const MAX_GROWTH: i64 = 1 << 20;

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
    }

    let mut wanted = vec![false; dag.len()];
    dag.outputs.iter().for_each(|(_, id)| wanted[id.index()] = true);
    let mut folded = Vec::new();
    for id in dag.ids().rev().filter(|id| live[id.index()]) {
        if constant[id.index()] && (!wanted[id.index()] || free[id.index()]) {
            continue;
        }
        let grows =
            dag[id].op == Op::View(View::Expand) || elements(id) > weights[id.index()].max(MAX_GROWTH);
        if constant[id.index()] && !grows {
            folded.push(id);
        } else {
            dag[id].operands.iter().for_each(|operand| wanted[operand.index()] = true);
        }
    }
    folded
}
