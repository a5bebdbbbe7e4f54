//! A launch plan's functions on a GPU: loaded from binaries, or compiled in a few batches as sizes call for them.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use fusegraph_codegen::cuda::MmaKind;
use parking_lot::Mutex;

use super::health::Fault;
use super::plan::LaunchPlan;
use super::self_check::self_check;
use super::sources::{Sources, Unit};
use crate::device::cuda::{Function, Gpu, Module};
use crate::error::{Result, error};

pub(super) struct Functions {
    gpu: Gpu,
    /// Numbered as in the plan.
    loaded: Vec<OnceLock<Function>>,
    /// A saved program has none.
    sources: Option<Sources>,
    /// Held during a compilation, so that threads that miss together compile once.
    compiling: Mutex<()>,
    compilations: AtomicUsize,
}

impl Functions {
    pub fn new(gpu: Gpu, plan: &LaunchPlan, sources: Option<Sources>) -> Self {
        let loaded = plan.functions.iter().map(|_| OnceLock::new()).collect();
        Self { gpu, loaded, sources, compiling: Mutex::default(), compilations: AtomicUsize::new(0) }
    }

    pub fn compilations(&self) -> usize {
        self.compilations.load(Ordering::Relaxed)
    }

    /// The family to blame if a function fails. A saved program has no other to turn to, so it blames none.
    pub fn family(&self, function: usize) -> MmaKind {
        self.sources.as_ref().map_or(MmaKind::Plain, |sources| sources.family(function))
    }

    /// A function that has been [prepared](Self::prepare) or [loaded](Self::load).
    pub fn get(&self, function: usize) -> Result<&Function> {
        self.loaded[function].get().ok_or_else(|| error!(Internal, "a kernel has not been compiled"))
    }

    /// Checks and compiles those of `wanted` that are not loaded.
    ///
    /// The first compilation has only what is asked for, as many programs see one size alone. A later
    /// miss shows that sizes vary, so that compilation has every variant, and no third is needed until
    /// a kernel outgrows 32-bit indices.
    pub fn prepare(&self, plan: &LaunchPlan, wanted: BTreeSet<usize>) -> Result<(), Fault> {
        let is_missing = |function: &usize| self.loaded[*function].get().is_none();
        let missing = || self.sources.as_ref().filter(|_| wanted.iter().any(is_missing));
        let Some((_lock, sources)) = missing().map(|_| self.compiling.lock()).zip(missing()) else {
            return Ok(());
        };
        let mut wanted = if self.compilations() == 0 { wanted } else { sources.with_other_variants(&wanted) };
        wanted.retain(is_missing);
        let (nvrtc, architecture) = self.gpu.compiler()?;
        self_check(self.gpu, sources.probes(&wanted))?;
        self.load(plan, &sources.compile(plan, &wanted, nvrtc, architecture)?)?;
        self.compilations.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    pub fn load(&self, plan: &LaunchPlan, units: &[Unit]) -> Result<(), Fault> {
        for unit in units {
            let blame = Fault::of(unit.functions.first().map_or(MmaKind::Plain, |&it| self.family(it)));
            let module = Module::load(self.gpu, &unit.binary).map_err(&blame)?;
            for &number in &unit.functions {
                let function = &plan.functions[number];
                let function = module.function(&function.name, function.shared_bytes).map_err(&blame)?;
                self.loaded[number].get_or_init(|| function);
            }
        }
        Ok(())
    }
}
