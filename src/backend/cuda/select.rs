//! Selects each kernel's configuration on one GPU: by the heuristic of the fastest family that passes its
//! self-check or, with autotuning, by timing.

use fusegraph_codegen::cuda::{Candidates, Config, MmaKind};
use fusegraph_codegen::ir::Kernel;

use super::self_check::is_trusted;
use super::tuning::tune;
use crate::device::cuda::Gpu;
use crate::error::Result;
use crate::fuse::Work;
use crate::tensor::Bounds;

/// The candidates for each kernel. If there are bounds to tune within, they are tuned.
pub(super) fn candidate_sets(work: &Work, gpu: Gpu, tune_within: Option<&Bounds>) -> Result<Vec<Candidates>> {
    let sets = work.kernels.iter().map(|kernel| trusted(gpu, kernel)).collect::<Result<Vec<_>>>()?;
    match tune_within {
        Some(bounds) => tune(work, gpu, bounds, sets),
        None => Ok(sets),
    }
}

fn trusted(gpu: Gpu, kernel: &Kernel) -> Result<Candidates> {
    let mut candidates = Candidates::new(kernel, gpu.hardware());
    let target = candidates.hardware.target;
    let mma_kinds = |candidates: &Candidates| candidates.configs.iter().map(Config::mma).collect::<Vec<_>>();
    // From the fastest, since a family's kernels may fall back on those of the next.
    for mma in MmaKind::Tma.and_slower() {
        if mma_kinds(&candidates).contains(&mma) && !is_trusted(gpu, target, kernel, mma)? {
            candidates =
                candidates.limited_to(mma.and_slower().nth(1).expect("the plain family is always trusted"));
        }
    }
    Ok(candidates)
}
