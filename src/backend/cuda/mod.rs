//! The CUDA back end: a plan's kernels, compiled by NVRTC, on streams of one GPU.
//!
//! `kernels` compiles variants as sizes call for them, `weights` uploads the constants, `binding`
//! works out a plan's numbers for one set of sizes, and `runner` submits it.

mod binding;
mod kernels;
mod runner;
mod weights;

use std::collections::VecDeque;
use std::sync::Arc;

use binding::Binding;
use fusegraph_codegen::cuda::Target;
use kernels::{Functions, Kernels};
use parking_lot::Mutex;
use runner::Runner;
use weights::Weights;

use super::{Destination, Executable, Stopwatch};
use crate::device::cuda::{Gpu, Nvrtc};
use crate::error::{Result, error};
use crate::schedule::Plan;
use crate::tensor::{Location, Sizes};

/// The most sets of sizes whose bindings are kept.
const KEPT_BINDINGS: usize = 64;

struct CudaExecutable {
    gpu: Gpu,
    plan: Plan,
    kernels: Kernels,
    functions: Functions,
    weights: Weights,
    /// The one used last is at the back.
    bindings: Mutex<VecDeque<Arc<Binding>>>,
    /// One for each run that has overlapped others.
    idle: Mutex<Vec<Runner>>,
}

/// Uploads the weights. If the plan has no named size its kernels are compiled now, and otherwise
/// by the first run.
pub(crate) fn compile(mut plan: Plan, gpu: &Gpu) -> Result<Box<dyn Executable>> {
    let functions = Functions::new(*gpu)?;
    let kernels = Kernels::new(&plan.work, Target::of(gpu.compiler()?.1));
    let weights = Weights::upload(&mut plan.work, &kernels, *gpu)?;
    let (bindings, idle) = Default::default();
    let executable = CudaExecutable { gpu: *gpu, plan, kernels, functions, weights, bindings, idle };
    let work = &executable.plan.work;
    if work.buffers.iter().all(|buffer| buffer.elements.known().is_some())
        && let Ok(uses) = executable.kernels.uses(work, &Sizes::default())
    {
        executable.functions.get(&executable.kernels, &uses)?;
    }
    Ok(Box::new(executable))
}

impl CudaExecutable {
    fn bind(&self, sizes: &Sizes) -> Result<Arc<Binding>> {
        let take = |bindings: &mut VecDeque<Arc<Binding>>| {
            bindings.remove(bindings.iter().rposition(|binding| binding.sizes == *sizes)?)
        };
        let mut bindings = self.bindings.lock();
        let binding = match take(&mut bindings) {
            Some(binding) => binding,
            None => {
                let _span = tracing::debug_span!("bind", %sizes).entered();
                // Runs at other sizes go on while this one waits for the compiler.
                let fresh = parking_lot::MutexGuard::unlocked(&mut bindings, || Binding::new(self, sizes))?;
                take(&mut bindings).unwrap_or_else(|| Arc::new(fresh))
            }
        };
        if bindings.len() == KEPT_BINDINGS {
            bindings.pop_front();
        }
        bindings.push_back(binding.clone());
        Ok(binding)
    }
}

impl Executable for CudaExecutable {
    fn run(
        &self,
        sizes: &Sizes,
        inputs: &[Location<'_>],
        outputs: &mut [Destination<'_>],
        _: Option<&Stopwatch>,
    ) -> Result<()> {
        let binding = self.bind(sizes)?;
        self.gpu.enter()?;
        let idle = self.idle.lock().pop();
        let mut runner = idle.map_or_else(|| Runner::new(self.gpu, &self.plan), Ok)?;
        // A runner that the driver failed in is in an unknown state, and is dropped.
        let outcome = runner.run(&self.plan, &binding, inputs, outputs)?;
        self.idle.lock().push(runner);
        outcome
    }

    fn compilations(&self) -> usize {
        self.functions.rounds()
    }
}

/// A launch's kernel as compiled for one architecture.
pub(crate) struct KernelCode {
    /// The kernel alone, without the templates that all kernels share.
    pub source: String,
    pub registers: u32,
    pub spill_bytes: u32,
}

/// The code of each launch for `target`, such as `sm_90`. It needs NVRTC but no GPU.
pub(crate) fn inspect(plan: &Plan, target: &str, sizes: &Sizes) -> Result<Vec<KernelCode>> {
    let nvrtc = Nvrtc::get()?;
    let names: Vec<String> = nvrtc.architectures().iter().map(|number| format!("sm_{number}")).collect();
    let unknown = || error!(Input, "unknown target {target:?}: expected one of {}", names.join(", "));
    let architecture =
        nvrtc.architectures()[names.iter().position(|name| name == target).ok_or_else(unknown)?];

    let kernels = Kernels::new(&plan.work, Target::of(architecture));
    let uses = kernels.uses(&plan.work, sizes)?;
    let binaries = kernels.compile(uses.iter().map(|used| used.form).collect(), nvrtc, architecture)?;
    let code = |form| {
        let mut holders = binaries.iter().filter(|(forms, _)| forms.contains(&form));
        let usage = holders.find_map(|(_, binary)| binary.usage(&kernels.name(form)));
        let (registers, spill_bytes) = usage.ok_or_else(|| error!(Internal, "NVRTC's log omits a kernel"))?;
        Ok(KernelCode { source: kernels.source(form), registers, spill_bytes })
    };
    uses.iter().map(|used| code(used.form)).collect()
}
