//! Selects each kernel's configurations on one GPU, within the families that it may use: by the cost model, by
//! the user's choice of a tile, or by timing.

use fusegraph_codegen::cuda::Candidates;

use super::health::fastest_family;
use super::settings::{Settings, TILE, TileChoice};
use super::tuning::tune;
use crate::device::cuda::Gpu;
use crate::error::Result;
use crate::fuse::Work;
use crate::tensor::ShapeEnv;

/// The candidates for each kernel. If there are bounds to tune within, they are tuned.
pub(super) fn candidate_sets(
    work: &Work,
    gpu: Gpu,
    tune_within: Option<&ShapeEnv>,
) -> Result<Vec<Candidates>> {
    loop {
        let (family, hardware) = (fastest_family(gpu)?, gpu.hardware());
        let sets = work.kernels.iter().map(|kernel| Candidates::new(kernel, hardware).limited_to(family));
        match (&Settings::get()?.tile, tune_within) {
            (TileChoice::Named(name), _) => return Ok(with_tile(sets, name)),
            (_, None) => return Ok(sets.collect()),
            (_, Some(env)) => match tune(work, gpu, env, sets.collect()) {
                Ok(sets) => return Ok(sets),
                Err(fault) => fault.contain(gpu)?,
            },
        }
    }
}

fn with_tile(sets: impl Iterator<Item = Candidates>, name: &str) -> Vec<Candidates> {
    let sets: Vec<_> = sets.map(|candidates| candidates.with_tile(name)).collect();
    let mut tiles = sets.iter().flat_map(|candidates| &candidates.configs).filter_map(|config| config.tile());
    if !tiles.any(|tile| tile.to_string() == name) {
        tracing::warn!("{TILE} is {name:?}, and no kernel of this program has such a tile");
    }
    sets
}
