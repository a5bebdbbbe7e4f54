//! Specialisation: sizes are simplified as far as the shape environment allows.
//!
//! With `batch` in `1..=1` and `length` in `1..=512`, the shape `[batch, min(length, 512)]` becomes `[1, length]`.

use crate::error::{Result, error};
use crate::graph::Dag;
use crate::tensor::Dim;

pub(super) fn specialize(mut dag: Dag) -> Result<Dag> {
    let env = dag.env.clone();
    if env.0.is_empty() {
        return Ok(dag);
    }
    // Shapes mean nothing where a guard fails.
    for guard in &dag.guards {
        if env.simplify(guard.margin()).known().is_some_and(|margin| margin < 0) {
            return Err(guard.origin.blame(error!(Input, "{} at every size in the ranges", guard.message)));
        }
    }
    let mut simpler = rustc_hash::FxHashMap::default();
    let mut simplify = |size: &mut Dim| *size = *simpler.entry(*size).or_insert_with(|| env.simplify(*size));
    dag.inputs.iter_mut().flat_map(|port| port.shape.iter_mut()).for_each(&mut simplify);
    dag.sizes_mut().for_each(simplify);
    match simpler.into_iter().find(|(_, size)| !size.is_defined()) {
        Some((size, _)) => Err(error!(Input, "the size {size} has no value at any size in the ranges")),
        None => Ok(dag),
    }
}
