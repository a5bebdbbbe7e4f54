//! Autotuning: times each kernel's most promising configurations on the GPU, and keeps the fastest.

use std::collections::BTreeSet;

use fusegraph_codegen::cuda::{Candidates, Config, MmaKind, Variant, translation_unit};
use fusegraph_codegen::ir::Kernel;

use super::self_check::is_trusted;
use super::trial::Trial;
use crate::device::cuda::{Gpu, choose_cached};
use crate::error::{ErrorKind, Result};
use crate::fuse::{Launch, Work};
use crate::tensor::{Bounds, Dim, Sizes};

/// A configuration must take less than this share of the default's time to replace it, so that noise does not.
const CLEAR_WIN: f64 = 0.97;
/// The configurations of each family that are timed: those that the cost model ranks first.
const TRIED_PER_FAMILY: usize = 6;

/// A launch at one set of sizes.
struct Problem {
    params: Vec<i64>,
    /// The elements in each buffer.
    elements: Vec<usize>,
}

impl Problem {
    /// `None` if a size is undefined, or a buffer is empty: made-up indices would be out of its range.
    fn at(work: &Work, launch: &Launch, sizes: &Sizes) -> Option<Self> {
        let buffers = launch.arguments.iter().map(|argument| work.buffers[argument.buffer].elements);
        let count = |elements| sizes.eval(elements).ok()?.try_into().ok().filter(|&count| count > 0);
        Some(Self {
            params: launch.params.iter().map(|&param| sizes.eval(param).ok()).collect::<Option<_>>()?,
            elements: buffers.map(count).collect::<Option<_>>()?,
        })
    }
}

/// Tunes the candidates of each kernel, with each named size at its typical value within `bounds`.
pub(super) fn tune(work: &Work, gpu: Gpu, bounds: &Bounds, sets: Vec<Candidates>) -> Result<Vec<Candidates>> {
    let _stage = tracing::info_span!("tuning").entered();
    let params = work.launches.iter().flat_map(|launch| launch.params.iter().copied());
    let dims = params.chain(work.buffers.iter().map(|buffer| buffer.elements));
    let sizes = bounds.typical_sizes(dims.flat_map(Dim::names).collect::<BTreeSet<_>>());
    let tune_kernel = |(number, candidates): (usize, Candidates)| {
        tracing::info!("kernel {} of {}", number + 1, work.kernels.len());
        let mut launches = work.launches.iter().filter(|launch| launch.kernel == number);
        let Some(problem) = launches.find_map(|launch| Problem::at(work, launch, &sizes)) else {
            return Ok(candidates);
        };
        let winner = match fastest(gpu, &work.kernels[number], &candidates, &problem) {
            // The sizes that the program will run at may fit where the typical ones do not.
            Err(why) if why.kind() == ErrorKind::OutOfMemory && !problem.params.is_empty() => {
                tracing::warn!("kernel {} is not tuned, as it does not fit when {sizes}", number + 1);
                None
            }
            winner => winner?,
        };
        Ok(match winner {
            Some(winner) => candidates.preferring(&winner, &problem.params),
            None => candidates,
        })
    };
    sets.into_iter().enumerate().map(tune_kernel).collect()
}

/// The configuration that is timed as the fastest, if there is more than one to try.
fn fastest(gpu: Gpu, kernel: &Kernel, candidates: &Candidates, problem: &Problem) -> Result<Option<Config>> {
    let Problem { params, elements } = problem;
    let variant = candidates.choose(params);
    // The default's family competes with each slower one that has tensor cores. The default comes first.
    let default = candidates.configs[variant.config].mma();
    let mut configs: Vec<Config> = Vec::new();
    for config in candidates.legal(params) {
        let mma = config.mma();
        let competes = (mma == default || (MmaKind::Mma..default).contains(&mma))
            && configs.iter().filter(|other| other.mma() == mma).count() < TRIED_PER_FAMILY;
        if competes && is_trusted(gpu, candidates.hardware.target, kernel, mma)? {
            configs.push(config);
        }
    }
    if configs.len() < 2 {
        return Ok(None);
    }

    let source =
        |config| candidates.clone().only(config).source(Variant { config: 0, ..variant }, "kernel", &[""]);
    let sources: Vec<String> = configs.iter().map(source).chain([format!("// {params:?}")]).collect();
    let question = translation_unit(sources.iter().map(String::as_str));
    let best = choose_cached(gpu, &question, configs.len(), || {
        let times = Trial { gpu, kernel, candidates, configs: &configs, params, elements }.times()?;
        tracing::debug!("the configurations take {times:?}");
        let wins = (1..times.len()).filter(|&config| times[config] < times[0].mul_f64(CLEAR_WIN));
        Ok(wins.min_by_key(|&config| times[config]).unwrap_or(0))
    })?;
    Ok(Some(configs.swap_remove(best)))
}
