//! A launch plan's functions on a GPU: loaded from binaries, or compiled in few rounds as sizes call for them.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::plan::LaunchPlan;
use super::sources::{Sources, Unit};
use crate::device::cuda::{Function, Gpu, Module};
use crate::error::{Result, error};

pub(super) struct Functions {
    gpu: Gpu,
    /// Numbered as in the plan.
    loaded: Vec<OnceLock<Function>>,
    /// Held during a round, so that threads that miss together compile once. A saved program has none.
    sources: Mutex<Option<Sources>>,
    rounds: AtomicUsize,
}

impl Functions {
    pub fn new(gpu: Gpu, plan: &LaunchPlan, sources: Option<Sources>) -> Self {
        let loaded = plan.functions.iter().map(|_| OnceLock::new()).collect();
        Self { gpu, loaded, sources: Mutex::new(sources), rounds: AtomicUsize::new(0) }
    }

    pub fn rounds(&self) -> usize {
        self.rounds.load(Ordering::Relaxed)
    }

    /// A function that has been [prepared](Self::prepare) or [loaded](Self::load).
    pub fn get(&self, function: usize) -> Result<&Function> {
        self.loaded[function].get().ok_or_else(|| error!(Internal, "a kernel has not been compiled"))
    }

    /// Compiles those of `wanted` that are not loaded.
    ///
    /// The first round compiles only what is asked for, as many programs see one size alone. A later
    /// miss shows that sizes vary, so that round compiles every variant, and no third is needed until
    /// a kernel outgrows 32-bit indices.
    pub fn prepare(&self, plan: &LaunchPlan, wanted: BTreeSet<usize>) -> Result<()> {
        let is_missing = |function: &usize| self.loaded[*function].get().is_none();
        if !wanted.iter().any(is_missing) {
            return Ok(());
        }
        let sources = self.sources.lock();
        let Some(sources) = sources.as_ref().filter(|_| wanted.iter().any(is_missing)) else { return Ok(()) };
        let mut wanted = if self.rounds() == 0 { wanted } else { sources.with_siblings(&wanted) };
        wanted.retain(is_missing);
        let (nvrtc, architecture) = self.gpu.compiler()?;
        self.load(plan, &sources.compile(plan, &wanted, nvrtc, architecture)?)?;
        self.rounds.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    pub fn load(&self, plan: &LaunchPlan, units: &[Unit]) -> Result<()> {
        for unit in units {
            let module = Module::load(self.gpu, &unit.binary)?;
            for &number in &unit.functions {
                let function = &plan.functions[number];
                let function = module.function(&function.name, function.shared_bytes)?;
                self.loaded[number].get_or_init(|| function);
            }
        }
        Ok(())
    }
}
