//! The optimiser: one list of passes from a graph to a simpler one with the same outputs.

mod attention;
mod compress;
mod fold;
mod key_range;
mod narrow;
mod pool;
mod quantized;
mod query_scale;
mod rewrite;
mod segment;
mod siblings;
mod simplify;
mod specialize;

use std::sync::Arc;

pub use compress::Quantization;
pub(crate) use compress::compress;
pub(crate) use segment::segment;

use crate::error::Result;
use crate::graph::{Dag, Op};
use crate::tensor::{DType, Tensor};

/// Computes the outputs of a graph that has no inputs, no named sizes and no dead nodes.
pub(crate) type Evaluate = Arc<dyn Fn(&Dag) -> Result<Vec<Tensor>> + Send + Sync>;

type Pass<'a> = (&'static str, &'a dyn Fn(&Dag) -> Result<Dag>);

/// Runs the passes. Those that merge ops are left out without `fuse`. The result has no dead nodes.
pub(crate) fn optimize(dag: Dag, fuse: bool, evaluate: &Evaluate) -> Result<Dag> {
    run_passes(specialize::specialize(dag)?, fuse, true, evaluate)
}

/// As [`optimize`], for a saved program: the result holds at any size, and has none of the optimiser's own ops.
pub(crate) fn optimize_primitives(dag: Dag, fuse: bool, evaluate: &Evaluate) -> Result<Dag> {
    run_passes(dag, fuse, false, evaluate)
}

/// Only a graph that `is_final` may get the optimiser's own ops.
fn run_passes(mut dag: Dag, fuse: bool, is_final: bool, evaluate: &Evaluate) -> Result<Dag> {
    let _stage = tracing::info_span!("optimising").entered();
    dag.ids().for_each(|id| dag.set_original(id, id));
    let has_gemms = dag.ids().any(|id| matches!(dag[id].op, Op::MatMul | Op::Conv(_)));
    let has_bytes = dag.ids().any(|id| matches!(dag[id].dtype, DType::U8 | DType::I8));
    let fold = |dag: &Dag| fold::fold_constants(dag, is_final, evaluate);
    let (simplify, cse): (Pass<'_>, Pass<'_>) =
        (("simplify", &simplify::simplify), ("CSE", &simplify::eliminate_common));
    let tidy = [("fold constants", &fold as _), simplify, cse];

    let mut passes: Vec<Pass<'_>> = vec![("separate pools", &pool::separate_pools), simplify, cse];
    if is_final && has_gemms && has_bytes {
        passes.extend([("recognise quantised GEMMs", &quantized::recognise_quantized as _), simplify, cse]);
    }
    passes.extend(tidy);
    if fuse && has_gemms {
        passes.extend(is_final.then_some(("recognise attention", &attention::recognise_attention as _)));
        passes.extend([cse, ("merge matmuls", &siblings::merge_matmuls as _), cse]);
        passes.extend([("hoist query scales", &query_scale::hoist_query_scales as _), simplify, cse]);
        passes.extend(tidy);
    }
    for (name, pass) in passes {
        dag = pass(&dag)?;
        tracing::debug!(nodes = dag.len(), "{name}");
        tracing::trace!("after {name}:\n{dag:?}");
    }
    Ok(dag)
}
