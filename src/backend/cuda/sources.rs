//! The CUDA C++ of a launch plan's functions, and its compilation in batches.

use std::collections::BTreeSet;
use std::sync::Arc;

use fusegraph_codegen::cuda::{Candidates, Variant, translation_unit};

use super::plan::LaunchPlan;
use crate::device::cuda::{Binary, Nvrtc, compile_cached};
use crate::error::{Result, error};
use crate::fuse::Work;

/// Light kernels share a translation unit, as starting one costs as much as compiling several.
const BATCH: usize = 8;

pub(crate) struct Sources {
    candidate_sets: Vec<Candidates>,
    /// For each kernel, the ops of its first launch.
    ops: Vec<Vec<Arc<str>>>,
    /// The kernel and the variant of each of the plan's functions.
    forms: Vec<(usize, Variant)>,
}

/// A compiled translation unit.
pub(crate) struct Unit {
    /// The plan's functions that it holds.
    pub functions: Vec<usize>,
    pub binary: Binary,
}

impl Sources {
    pub(super) fn new(work: &Work, candidate_sets: Vec<Candidates>, forms: Vec<(usize, Variant)>) -> Self {
        let mut ops = vec![Vec::new(); candidate_sets.len()];
        work.launches.iter().rev().for_each(|launch| ops[launch.kernel].clone_from(&launch.notes.ops));
        Self { candidate_sets, ops, forms }
    }

    /// The definition of a function under `name`, without the templates that all functions share.
    pub fn definition(&self, function: usize, name: &str) -> String {
        let (kernel, variant) = self.forms[function];
        self.candidate_sets[kernel].source(variant, name, &self.ops[kernel])
    }

    /// A translation unit that defines these functions of `plan`.
    pub fn unit(&self, plan: &LaunchPlan, functions: impl IntoIterator<Item = usize>) -> String {
        let define = |function| self.definition(function, &plan.functions[function].name);
        let definitions: Vec<String> = functions.into_iter().map(define).collect();
        definitions.iter().for_each(|definition| tracing::trace!("\n{definition}"));
        translation_unit(definitions.iter().map(String::as_str))
    }

    /// These functions and the other forms of their kernels with the same index width.
    pub(super) fn with_siblings(&self, functions: &BTreeSet<usize>) -> BTreeSet<usize> {
        let form = |function: usize| (self.forms[function].0, self.forms[function].1.index64);
        let forms: BTreeSet<_> = functions.iter().copied().map(form).collect();
        (0..self.forms.len()).filter(|&function| forms.contains(&form(function))).collect()
    }

    /// Units that hold all of `functions`.
    pub fn compile(
        &self,
        plan: &LaunchPlan,
        functions: &BTreeSet<usize>,
        nvrtc: &Nvrtc,
        architecture: u32,
    ) -> Result<Vec<Unit>> {
        let (heavy, light): (Vec<usize>, Vec<usize>) = functions.iter().partition(|&&function| {
            let (kernel, variant) = self.forms[function];
            self.candidate_sets[kernel].is_heavy(variant)
        });
        let batches = || heavy.chunks(1).chain(light.chunks(BATCH));
        let units: Vec<String> = batches().map(|batch| self.unit(plan, batch.iter().copied())).collect();
        tracing::info!("compiling {} kernels for sm_{architecture}", functions.len());
        let binaries = compile_cached(nvrtc, &units, architecture)?;
        Ok(batches().zip(binaries).map(|(batch, binary)| Unit { functions: batch.into(), binary }).collect())
    }
}

/// The number in the name of an architecture that NVRTC compiles for: 90 for `sm_90` or `sm_90a`.
pub(crate) fn architecture(target: &str) -> Result<u32> {
    let known = Nvrtc::get()?.architectures();
    let is_named = |&number: &u32| target == format!("sm_{number}") || (number, target) == (90, "sm_90a");
    known.iter().copied().find(is_named).ok_or_else(|| {
        let names: Vec<String> = known.iter().map(|number| format!("sm_{number}")).collect();
        error!(Input, "unknown target {target:?}: expected one of {}", names.join(", "))
    })
}
