//! The graph before fusion: what each of the user's ops would cost as a kernel of its own.
//!
//! That is how an eager framework runs them. An op reads its operands and writes its results once,
//! however many primitives it is made of. Views are free, and so is work on constants alone.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::cost::Cost;
use crate::graph::{Dag, Map, NodeId, Op};
use crate::program::signature::Signature;
use crate::tensor::Dim;

/// What an explanation keeps of the user's graph.
#[derive(Clone, Debug, Default)]
pub(in crate::program) struct Unfused {
    pub(super) ops: Vec<Cost>,
    /// A typical value of each named size.
    pub(super) sizes: Vec<(String, usize)>,
    /// The name of each, and its type and shape.
    pub(super) inputs: Vec<(Arc<str>, String)>,
    pub(super) outputs: Vec<(Arc<str>, String)>,
}

impl Unfused {
    pub fn of(dag: &Dag, signature: &Signature) -> Self {
        let typical = signature.typical_sizes();
        let sizes =
            signature.env.0.keys().filter_map(|name| Some((name.to_string(), typical.get(name)? as usize)));
        let inputs =
            dag.inputs.iter().map(|port| (port.name.clone(), format!("{}{}", port.dtype, port.shape)));
        let outputs = dag
            .outputs
            .iter()
            .map(|(name, id)| (name.clone(), format!("{}{}", dag[*id].dtype, dag[*id].shape)));
        Self { ops: costs(dag), sizes: sizes.collect(), inputs: inputs.collect(), outputs: outputs.collect() }
    }
}

fn costs(dag: &Dag) -> Vec<Cost> {
    let (mut ops, owners) = owners(dag);
    // For each node: the value in memory that it is a view of, and how many of its elements it shows.
    let mut bases: Vec<(NodeId, Dim)> = Vec::with_capacity(dag.len());
    let (mut read, mut stored) = (FxHashSet::default(), FxHashSet::default());
    for id in dag.ids() {
        let (node, elements) = (&dag[id], dag[id].shape.elements());
        let operands = || node.operands.iter().map(|operand| bases[operand.index()]);
        if let Some(owner) = owners[id.index()] {
            let cost = &mut ops[owner];
            cost.flops = cost.flops + flops(dag, id);
            for (place, (base, shown)) in operands().enumerate() {
                let is_free = matches!(dag[base].op, Op::Literal(_) | Op::Size(_) | Op::Iota);
                if !is_free && owners[base.index()] != Some(owner) && read.insert((owner, base)) {
                    let is_table = place == 0 && matches!(node.op, Op::Gather(_));
                    let shown = if is_table { shown.min(elements) } else { shown };
                    cost.bytes = cost.bytes + shown * dag[base].dtype.size();
                    stored.insert(base);
                }
            }
        } else if let Op::Scan { .. } | Op::Carry { .. } = node.op {
            stored.extend(operands().map(|(base, _)| base));
        }
        let viewed = operands().next().filter(|_| matches!(node.op, Op::View(_) | Op::Element(_)));
        bases.push(viewed.map_or((id, elements), |(base, shown)| (base, shown.min(elements))));
    }
    stored.extend(dag.outputs.iter().map(|(_, id)| bases[id.index()].0));
    for id in stored {
        if let Some(owner) = owners[id.index()] {
            ops[owner].bytes = ops[owner].bytes + dag[id].shape.elements() * dag[id].dtype.size();
        }
    }
    ops
}

/// The ops that compute something in a run, at no cost yet, and for each node which of them computes it.
/// An op with parts both in and outside a scan is one for each.
fn owners(dag: &Dag) -> (Vec<Cost>, Vec<Option<usize>>) {
    let steps: FxHashMap<_, _> = (dag.ids())
        .filter_map(
            |id| if let Op::Scan { scan, steps, .. } = dag[id].op { Some((scan, steps)) } else { None },
        )
        .collect();
    let (live, mut varies) = (dag.live(), vec![false; dag.len()]);
    let (mut ops, mut numbers) = (Vec::new(), FxHashMap::default());
    let owners = dag.ids().map(|id| {
        let node = &dag[id];
        varies[id.index()] = matches!(node.op, Op::Input(_) | Op::Size(_))
            || !node.scopes.is_empty()
            || node.shape.iter().any(|size| size.known().is_none())
            || node.operands.iter().any(|operand| varies[operand.index()]);
        let computes = !node.operands.is_empty()
            && !matches!(
                node.op,
                Op::View(_) | Op::Carry { .. } | Op::Element(_) | Op::Scan { .. } | Op::Result(_)
            );
        let origin = node.origins.first().filter(|_| computes && live[id.index()] && varies[id.index()])?;
        Some(*numbers.entry((origin.rank, &origin.op, node.scope())).or_insert_with(|| {
            let launches = node.scopes.iter().filter_map(|scan| steps.get(scan).copied()).product();
            ops.push(Cost { launches, bytes: Dim::ZERO, flops: Dim::ZERO });
            ops.len() - 1
        }))
    });
    let owners = owners.collect();
    (ops, owners)
}

fn flops(dag: &Dag, id: NodeId) -> Dim {
    let node = &dag[id];
    let operand = |place: usize| &dag[node.operands[place]].shape;
    match node.op {
        _ if !node.dtype.is_float() => Dim::ZERO,
        Op::Map(Map::Unary(_) | Map::Binary(_)) | Op::CumSum(_) => node.shape.elements(),
        Op::Reduce(..) => operand(0).elements(),
        Op::Scatter(_, Some(_)) => operand(1).elements(),
        Op::MatMul => node.shape.elements() * operand(0)[operand(0).len() - 1] * 2,
        Op::Conv(_) => node.shape.elements() * operand(1)[1..].iter().copied().product::<Dim>() * 2,
        _ => Dim::ZERO,
    }
}
