//! The optimiser: one list of passes from a graph to a simpler one with the same outputs.

mod attention;
mod fold;
mod pool;
mod query_scale;
mod rewrite;
mod segment;
mod siblings;
mod simplify;
mod specialize;

use std::sync::Arc;

pub(crate) use segment::segment;

use crate::error::Result;
use crate::graph::Dag;
use crate::tensor::Tensor;

/// Computes the outputs of a graph that has no inputs, no named sizes and no dead nodes.
pub(crate) type Evaluate = Arc<dyn Fn(&Dag) -> Result<Vec<Tensor>> + Send + Sync>;

type Pass<'a> = (&'static str, &'a dyn Fn(&Dag) -> Result<Dag>);

/// Runs the passes. Those that merge ops are left out without `fuse`. The result has no dead nodes.
pub(crate) fn optimize(dag: Dag, fuse: bool, evaluate: &Evaluate) -> Result<Dag> {
    run_passes(specialize::specialize(dag)?, fuse, &attention::recognise_attention, evaluate)
}

/// As [`optimize`], for a saved program: the result holds at any size, and has none of the optimiser's own ops.
pub(crate) fn optimize_primitives(dag: Dag, fuse: bool, evaluate: &Evaluate) -> Result<Dag> {
    run_passes(dag, fuse, &|dag| Ok(dag.clone()), evaluate)
}

fn run_passes(
    mut dag: Dag,
    fuse: bool,
    recognise: &dyn Fn(&Dag) -> Result<Dag>,
    evaluate: &Evaluate,
) -> Result<Dag> {
    let _stage = tracing::info_span!("optimising").entered();
    dag.ids().for_each(|id| dag.set_original(id, id));
    let fold = |dag: &Dag| fold::fold_constants(dag, evaluate);
    let tidy: [Pass<'_>; 6] = [
        ("separate pools", &pool::separate_pools),
        ("simplify", &simplify::simplify),
        ("CSE", &simplify::eliminate_common),
        ("fold constants", &fold),
        ("simplify", &simplify::simplify),
        ("CSE", &simplify::eliminate_common),
    ];
    let merge: [Pass<'_>; 5] = [
        ("recognise attention", recognise),
        ("CSE", &simplify::eliminate_common),
        ("merge matmuls", &siblings::merge_matmuls),
        ("CSE", &simplify::eliminate_common),
        ("hoist query scales", &query_scale::hoist_query_scales),
    ];
    let has_gemms =
        dag.ids().any(|id| matches!(dag[id].op, crate::graph::Op::MatMul | crate::graph::Op::Conv(_)));
    for (name, pass) in tidy.iter().chain(merge.iter().chain(&tidy).filter(|_| fuse && has_gemms)) {
        dag = pass(&dag)?;
        tracing::debug!(nodes = dag.len(), "{name}");
        tracing::trace!("after {name}:\n{dag:?}");
    }
    Ok(dag)
}
