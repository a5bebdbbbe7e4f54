//! How each kernel runs on one GPU: by the rule of the fastest family that passes its self-check or, when
//! tuning, in the way that is timed as the fastest.

use fusegraph_codegen::cuda::{Choice, Family, Recipe, Target, Variant, translation_unit};
use fusegraph_codegen::ir::Kernel;

use super::self_check::is_trusted;
use super::trial::Trial;
use crate::device::cuda::{Gpu, choose_cached};
use crate::error::Result;
use crate::fuse::{Launch, Work};

/// A choice must take less than this share of the rule's time to replace it, so that noise does not.
const CLEAR_WIN: f64 = 0.97;

/// A recipe for each kernel.
pub(super) fn recipes(work: &Work, gpu: Gpu, tunes: bool) -> Result<Vec<Recipe>> {
    let target = Target::of(gpu.compiler()?.1);
    let mut recipes =
        work.kernels.iter().map(|kernel| trusted(gpu, target, kernel)).collect::<Result<Vec<_>>>()?;
    if !tunes {
        return Ok(recipes);
    }
    let _stage = tracing::info_span!("tuning").entered();
    let mut passed_over = 0;
    for (number, (kernel, recipe)) in work.kernels.iter().zip(&mut recipes).enumerate() {
        tracing::info!("kernel {} of {}", number + 1, work.kernels.len());
        let mut launches = work.launches.iter().filter(|launch| launch.kernel == number);
        match launches.find_map(|launch| fixed_elements(work, launch)) {
            Some(elements) => *recipe = tuned(gpu, kernel, recipe.clone(), &elements)?,
            None => passed_over += 1,
        }
    }
    if passed_over > 0 {
        tracing::warn!(
            "{passed_over} of {} kernels depend on named sizes, so they are not tuned",
            recipes.len()
        );
    }
    Ok(recipes)
}

fn trusted(gpu: Gpu, target: Target, kernel: &Kernel) -> Result<Recipe> {
    let mut recipe = Recipe::new(kernel, target);
    let families = |recipe: &Recipe| recipe.choices.iter().map(Choice::family).collect::<Vec<_>>();
    // From the fastest, since a family's kernels may fall back on those of the next.
    for family in Family::Tma.and_slower() {
        if families(&recipe).contains(&family) && !is_trusted(gpu, target, kernel, family)? {
            recipe =
                recipe.limited_to(family.and_slower().nth(1).expect("the plain family is always trusted"));
        }
    }
    Ok(recipe)
}

/// The elements in each of a launch's buffers, if nothing about it depends on a named size.
fn fixed_elements(work: &Work, launch: &Launch) -> Option<Vec<usize>> {
    launch.params.is_empty().then_some(())?;
    let buffers = launch.arguments.iter().map(|argument| &work.buffers[argument.buffer]);
    buffers.map(|buffer| buffer.elements.known()?.try_into().ok()).collect()
}

fn tuned(gpu: Gpu, kernel: &Kernel, recipe: Recipe, elements: &[usize]) -> Result<Recipe> {
    // The rule's family competes with each slower one that has tensor cores. The rule's choice is first.
    let ruled = recipe.choices[0].family();
    let mut choices = Vec::new();
    for choice in recipe.legal(&[]) {
        let family = choice.family();
        let competes = family == ruled || (Family::Mma..ruled).contains(&family);
        if competes && is_trusted(gpu, recipe.target, kernel, family)? {
            choices.push(choice);
        }
    }
    // Made-up indices would be out of range in an empty table.
    if choices.len() < 2 || elements.contains(&0) {
        return Ok(recipe);
    }

    let source =
        |choice| recipe.clone().only(choice).source(Variant { choice: 0, wide: false }, "kernel", &[""]);
    let sources: Vec<String> = choices.iter().map(source).collect();
    let question = translation_unit(sources.iter().map(String::as_str));
    let best = choose_cached(gpu, &question, choices.len(), || {
        let times = Trial { gpu, kernel, recipe: &recipe, choices: &choices, elements }.times()?;
        tracing::debug!("the choices take {times:?}");
        let wins = (1..times.len()).filter(|&choice| times[choice] < times[0].mul_f64(CLEAR_WIN));
        Ok(wins.min_by_key(|&choice| times[choice]).unwrap_or(0))
    })?;
    Ok(recipe.only(&choices[best]))
}
