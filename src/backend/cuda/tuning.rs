//! Autotuning: times each kernel's most promising configurations on the GPU, and keeps the fastest.

use std::collections::BTreeSet;
use std::time::Duration;

use fusegraph_codegen::cuda::{Candidates, Config, Headers, MmaKind, Variant};
use fusegraph_codegen::ir::Kernel;

use super::health::Fault;
use super::settings::{Settings, TileChoice};
use super::trial::{time_launches, trial_plan};
use crate::device::cuda::{Gpu, choose_cached};
use crate::error::{ErrorKind, Result};
use crate::fuse::{Launch, StorageClass, Work};
use crate::tensor::{Dim, ShapeEnv, Sizes};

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
pub(super) fn tune(
    work: &Work,
    gpu: Gpu,
    env: &ShapeEnv,
    sets: Vec<Candidates>,
) -> Result<Vec<Candidates>, Fault> {
    let _stage = tracing::info_span!("tuning").entered();
    let params = work.launches.iter().flat_map(|launch| launch.params.iter().copied());
    let dims = params.chain(work.buffers.iter().map(|buffer| buffer.elements));
    let sizes = env.typical_sizes(dims.flat_map(Dim::names).collect::<BTreeSet<_>>());
    let tune_kernel = |(number, candidates): (usize, Candidates)| {
        tracing::info!("kernel {} of {}", number + 1, work.kernels.len());
        let mut launches = work.launches.iter().filter(|launch| launch.kernel == number);
        let Some(problem) = launches.find_map(|launch| Problem::at(work, launch, &sizes)) else {
            return Ok(candidates);
        };
        let winner = match fastest(gpu, &work.kernels[number], &candidates, &problem) {
            // The sizes that the program will run at may fit where the typical ones do not.
            Err(fault) if fault.error.kind() == ErrorKind::OutOfMemory && !problem.params.is_empty() => {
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
fn fastest(
    gpu: Gpu,
    kernel: &Kernel,
    candidates: &Candidates,
    problem: &Problem,
) -> Result<Option<Config>, Fault> {
    let Problem { params, elements } = problem;
    let variant = candidates.choose(params);
    // The default's family competes with each slower one that has tensor cores. The default comes first.
    let default = candidates.configs[variant.config].mma();
    let (settings, mut configs) = (Settings::get()?, Vec::<Config>::new());
    let per_family = if settings.tile == TileChoice::All { usize::MAX } else { TRIED_PER_FAMILY };
    for config in candidates.legal(params) {
        let mma = config.mma();
        let competes = mma == default || (MmaKind::Mma..default).contains(&mma);
        if competes && configs.iter().filter(|other| other.mma() == mma).count() < per_family {
            configs.push(config);
        }
    }
    if configs.len() < 2 {
        return Ok(None);
    }

    let sets: Vec<_> = configs.iter().map(|config| candidates.clone().only(config)).collect();
    let source = |only: &Candidates| only.source(Variant { config: 0, ..variant }, "kernel", &[""]);
    let sources: Vec<String> = sets.iter().map(source).chain([format!("// {params:?}")]).collect();
    let question = settings.translation_unit(Headers::Tma, &sources);
    let best = choose_cached::<Fault>(gpu, &question, configs.len(), || {
        let plan = trial_plan(kernel, params, elements, &vec![StorageClass::Workspace; configs.len()])?;
        let times = time_launches(gpu, &plan, sets)?;
        configs.iter().zip(&times).for_each(|(config, &time)| log_time(config, params, time));
        let wins = (1..times.len()).filter(|&config| times[config] < times[0].mul_f64(CLEAR_WIN));
        Ok(wins.min_by_key(|&config| times[config]).unwrap_or(0))
    })?;
    Ok(Some(configs.swap_remove(best)))
}

fn log_time(config: &Config, params: &[i64], time: Duration) {
    let microseconds = time.as_secs_f64() * 1e6;
    match (config.tile(), config.cycles.as_ref().map(|cycles| cycles.get(params))) {
        (Some(tile), Some(cycles)) => {
            tracing::debug!("tile {tile} takes {microseconds:.2} us, estimated at {cycles} cycles");
        }
        (Some(tile), None) => tracing::debug!("tile {tile} takes {microseconds:.2} us"),
        (None, _) => {
            tracing::debug!("blocks of {} threads take {microseconds:.2} us", config.geometry.threads)
        }
    }
}
