//! The optimiser: one list of passes from a graph to a simpler one with the same outputs.

mod attention;
mod fold;
mod query_scale;
mod rewrite;
mod siblings;
mod simplify;

use crate::error::Result;
use crate::graph::Dag;
use crate::tensor::Tensor;

/// Computes the outputs of a graph that has no inputs, no named sizes and no dead nodes.
pub(crate) type Evaluate<'a> = &'a dyn Fn(Dag) -> Result<Vec<Tensor>>;

type Pass<'a> = (&'static str, &'a dyn Fn(&Dag) -> Result<Dag>);

/// Runs the passes. Those that merge ops are left out without `fuse`. The result has no dead nodes.
pub(crate) fn optimize(dag: Dag, fuse: bool, evaluate: Evaluate<'_>) -> Result<Dag> {
    run_passes(dag, fuse, &attention::recognise_attention, evaluate)
}

/// As [`optimize`], but it brings in none of the optimiser's own ops, which saved programs do not have.
pub(crate) fn optimize_primitives(dag: Dag, fuse: bool, evaluate: Evaluate<'_>) -> Result<Dag> {
    run_passes(dag, fuse, &|dag| Ok(dag.clone()), evaluate)
}

fn run_passes(
    mut dag: Dag,
    fuse: bool,
    recognise: &dyn Fn(&Dag) -> Result<Dag>,
    evaluate: Evaluate<'_>,
) -> Result<Dag> {
    let _stage = tracing::info_span!("optimising").entered();
    dag.ids().for_each(|id| dag.set_original(id, id));
    let fold = |dag: &Dag| fold::fold_constants(dag, evaluate);
    let tidy: [Pass<'_>; 5] = [
        ("simplify", &simplify::simplify),
        ("share", &simplify::share),
        ("fold constants", &fold),
        ("simplify", &simplify::simplify),
        ("share", &simplify::share),
    ];
    let merge: [Pass<'_>; 5] = [
        ("recognise attention", recognise),
        ("share", &simplify::share),
        ("merge matmuls", &siblings::merge_matmuls),
        ("share", &simplify::share),
        ("hoist query scales", &query_scale::hoist_query_scales),
    ];
    let has_products =
        dag.ids().any(|id| matches!(dag[id].op, crate::graph::Op::MatMul | crate::graph::Op::Conv(_)));
    for (name, pass) in tidy.iter().chain(merge.iter().chain(&tidy).filter(|_| fuse && has_products)) {
        dag = pass(&dag)?;
        tracing::debug!(nodes = dag.len(), "{name}");
        tracing::trace!("after {name}:\n{dag:?}");
    }
    Ok(dag)
}
