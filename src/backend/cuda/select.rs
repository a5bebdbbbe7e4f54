//! Selects each kernel's configuration on one GPU: by the heuristic of the fastest family that passes its
//! self-check or, with autotuning, by timing.

use fusegraph_codegen::cuda::{Candidates, Config, MmaKind, Target, Variant, translation_unit};
use fusegraph_codegen::ir::Kernel;

use super::self_check::is_trusted;
use super::trial::Trial;
use crate::device::cuda::{Gpu, choose_cached};
use crate::error::Result;
use crate::fuse::{Launch, Work};

/// A configuration must take less than this share of the default's time to replace it, so that noise does
/// not.
const CLEAR_WIN: f64 = 0.97;

/// The candidates for each kernel.
pub(super) fn candidate_sets(work: &Work, gpu: Gpu, tunes: bool) -> Result<Vec<Candidates>> {
    let target = Target::of(gpu.compiler()?.1);
    let mut candidate_sets =
        work.kernels.iter().map(|kernel| trusted(gpu, target, kernel)).collect::<Result<Vec<_>>>()?;
    if !tunes {
        return Ok(candidate_sets);
    }
    let _stage = tracing::info_span!("tuning").entered();
    let mut passed_over = 0;
    for (number, (kernel, candidates)) in work.kernels.iter().zip(&mut candidate_sets).enumerate() {
        tracing::info!("kernel {} of {}", number + 1, work.kernels.len());
        let mut launches = work.launches.iter().filter(|launch| launch.kernel == number);
        match launches.find_map(|launch| fixed_elements(work, launch)) {
            Some(elements) => *candidates = tuned(gpu, kernel, candidates.clone(), &elements)?,
            None => passed_over += 1,
        }
    }
    if passed_over > 0 {
        tracing::warn!(
            "{passed_over} of {} kernels depend on named sizes, so they are not tuned",
            candidate_sets.len()
        );
    }
    Ok(candidate_sets)
}

fn trusted(gpu: Gpu, target: Target, kernel: &Kernel) -> Result<Candidates> {
    let mut candidates = Candidates::new(kernel, target);
    let mma_kinds = |candidates: &Candidates| candidates.configs.iter().map(Config::mma).collect::<Vec<_>>();
    // From the fastest, since a family's kernels may fall back on those of the next.
    for mma in MmaKind::Tma.and_slower() {
        if mma_kinds(&candidates).contains(&mma) && !is_trusted(gpu, target, kernel, mma)? {
            candidates =
                candidates.limited_to(mma.and_slower().nth(1).expect("the plain FMA is always trusted"));
        }
    }
    Ok(candidates)
}

/// The elements in each of a launch's buffers, if nothing about it depends on a named size.
fn fixed_elements(work: &Work, launch: &Launch) -> Option<Vec<usize>> {
    launch.params.is_empty().then_some(())?;
    let buffers = launch.arguments.iter().map(|argument| &work.buffers[argument.buffer]);
    buffers.map(|buffer| buffer.elements.known()?.try_into().ok()).collect()
}

fn tuned(gpu: Gpu, kernel: &Kernel, candidates: Candidates, elements: &[usize]) -> Result<Candidates> {
    // The default's family competes with each slower one that has tensor cores. The default comes first.
    let ruled = candidates.configs[0].mma();
    let mut configs = Vec::new();
    for config in candidates.legal(&[]) {
        let mma = config.mma();
        let competes = mma == ruled || (MmaKind::Mma..ruled).contains(&mma);
        if competes && is_trusted(gpu, candidates.target, kernel, mma)? {
            configs.push(config);
        }
    }
    // Made-up indices would be out of range in an empty table.
    if configs.len() < 2 || elements.contains(&0) {
        return Ok(candidates);
    }

    let source = |config| {
        candidates.clone().only(config).source(Variant { config: 0, index64: false }, "kernel", &[""])
    };
    let sources: Vec<String> = configs.iter().map(source).collect();
    let question = translation_unit(sources.iter().map(String::as_str));
    let best = choose_cached(gpu, &question, configs.len(), || {
        let times = Trial { gpu, kernel, candidates: &candidates, configs: &configs, elements }.times()?;
        tracing::debug!("the configs take {times:?}");
        let wins = (1..times.len()).filter(|&config| times[config] < times[0].mul_f64(CLEAR_WIN));
        Ok(wins.min_by_key(|&config| times[config]).unwrap_or(0))
    })?;
    Ok(candidates.only(&configs[best]))
}
