//! The CUDA C++ of a launch plan's functions, and its compilation in batches.

use std::collections::BTreeSet;
use std::sync::Arc;

use fusegraph_codegen::cuda::{Candidates, Config, Headers, MmaKind, Probe, Variant};

use super::health::Fault;
use super::plan::LaunchPlan;
use super::settings::Settings;
use crate::device::cuda::{Binary, Nvrtc, compile_cached};
use crate::error::{Result, ensure, error};
use crate::fuse::Work;

/// Light kernels share a translation unit, as starting one costs as much as compiling several.
const BATCH: usize = 8;

pub(crate) struct Sources {
    candidate_sets: Vec<Candidates>,
    /// For each kernel, the ops of its first launch.
    ops: Vec<Vec<Arc<str>>>,
    /// The kernel and the variant of each of the plan's functions.
    variants: Vec<(usize, Variant)>,
}

/// A compiled translation unit.
pub(crate) struct Unit {
    /// The plan's functions that it holds.
    pub functions: Vec<usize>,
    pub binary: Binary,
}

impl Sources {
    pub(super) fn new(work: &Work, candidate_sets: Vec<Candidates>, variants: Vec<(usize, Variant)>) -> Self {
        let mut ops = vec![Vec::new(); candidate_sets.len()];
        work.launches.iter().rev().for_each(|launch| ops[launch.kernel].clone_from(&launch.notes.ops));
        Self { candidate_sets, ops, variants }
    }

    /// The definition of a function under `name`, without the templates that all functions share.
    pub fn definition(&self, function: usize, name: &str) -> String {
        let (kernel, variant) = self.variants[function];
        self.candidate_sets[kernel].source(variant, name, &self.ops[kernel])
    }

    fn config(&self, function: usize) -> &Config {
        let (kernel, variant) = self.variants[function];
        &self.candidate_sets[kernel].configs[variant.config]
    }

    pub fn family(&self, function: usize) -> MmaKind {
        self.config(function).mma()
    }

    /// The distinct probes of those of `functions` that use tensor cores.
    pub fn probes(&self, functions: &BTreeSet<usize>) -> Vec<Probe> {
        let variants = functions.iter().map(|&function| self.variants[function]);
        let mut probes = Vec::new();
        for probe in variants.filter_map(|(kernel, variant)| self.candidate_sets[kernel].probe(variant)) {
            if probe.tile.mma != MmaKind::Plain && !probes.contains(&probe) {
                probes.push(probe);
            }
        }
        probes
    }

    /// A translation unit that defines these functions of `plan`.
    pub fn unit(&self, plan: &LaunchPlan, functions: &BTreeSet<usize>) -> Result<String> {
        let define = |&function: &usize| self.definition(function, &plan.functions[function].name);
        let definitions: Vec<String> = functions.iter().map(define).collect();
        definitions.iter().for_each(|definition| tracing::trace!("\n{definition}"));
        let headers = functions.iter().map(|&function| self.config(function).headers()).max();
        Ok(Settings::get()?.translation_unit(headers.unwrap_or(Headers::MemoryBound), &definitions))
    }

    /// These functions and the other variants of their kernels with the same index width.
    pub(super) fn with_other_variants(&self, functions: &BTreeSet<usize>) -> BTreeSet<usize> {
        let key = |function: usize| (self.variants[function].0, self.variants[function].1.index64);
        let keys: BTreeSet<_> = functions.iter().copied().map(key).collect();
        (0..self.variants.len()).filter(|&function| keys.contains(&key(function))).collect()
    }

    /// Units that hold all of `functions`.
    pub fn compile(
        &self,
        plan: &LaunchPlan,
        functions: &BTreeSet<usize>,
        nvrtc: &Nvrtc,
        architecture: u32,
    ) -> Result<Vec<Unit>, Fault> {
        let (heavy, light): (Vec<usize>, Vec<usize>) = functions.iter().partition(|&&function| {
            let (kernel, variant) = self.variants[function];
            self.candidate_sets[kernel].is_heavy(variant)
        });
        let batches = || heavy.chunks(1).chain(light.chunks(BATCH));
        let units = batches().map(|batch| self.unit(plan, &batch.iter().copied().collect()));
        tracing::info!("compiling {} kernels for sm_{architecture}", functions.len());
        let binaries = compile_cached(nvrtc, &units.collect::<Result<Vec<_>>>()?, architecture);
        let unit = |(batch, binary): (&[usize], Result<Binary>)| {
            let unit = binary.and_then(|binary| self.accept(plan, batch.into(), binary));
            unit.map_err(Fault::of(self.family(batch[0])))
        };
        batches().zip(binaries).map(unit).collect()
    }

    /// The unit of these functions, unless one was compiled so that it would hang.
    pub(super) fn accept(&self, plan: &LaunchPlan, functions: Vec<usize>, binary: Binary) -> Result<Unit> {
        for &function in &functions {
            let (name, needed) =
                (&plan.functions[function].name, self.config(function).geometry.min_registers);
            let registers = binary.usage(name).map_or(0, |(registers, _)| registers);
            ensure!(
                registers >= needed,
                Internal,
                "NVRTC gave {name} {registers} registers per thread, and its `setmaxnreg` needs {needed}"
            );
        }
        Ok(Unit { functions, binary })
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
