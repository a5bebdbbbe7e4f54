//! The CUDA back end: a launch plan, carried out on streams of one GPU.
//!
//! With no GPU, [`lower`] makes the [`plan`], whose numbers are [formulas](formula) of the named sizes,
//! and the [`sources`] of its functions. On a GPU, [`functions`] loads or compiles those and [`weights`]
//! uploads the constants; [`binding`] works the plan out for one set of sizes, and [`runner`] submits
//! that, call by call, as a [`replay`] or with [`timing`].
//!
//! Before that, [`select`] settles how this GPU runs each kernel, by the [`settings`] and by [`tuning`]. A
//! tensor-core kernel must pass the [`self_check`] before it is loaded. Both make a [`trial`] of a kernel.
//! [`health`] records what has failed, and a program then takes its [`fallback`].

mod binding;
mod check;
mod fallback;
mod features;
pub(crate) mod formula;
mod functions;
mod health;
mod inspect;
mod lower;
pub(crate) mod plan;
mod replay;
mod runner;
mod select;
mod self_check;
mod settings;
mod sources;
mod timing;
mod trial;
mod tuning;
mod weights;

use std::collections::VecDeque;
use std::sync::Arc;

use binding::Binding;
use fallback::WithFallback;
pub(crate) use features::kernel_features;
use formula::Formulas;
use functions::Functions;
use fusegraph_codegen::cuda::{Hardware, MmaKind};
pub(crate) use health::{Fault, Switch, fastest_family, self_check_verdict};
pub(crate) use inspect::inspect;
pub(crate) use lower::{Lowered, lower};
use parking_lot::Mutex;
use plan::LaunchPlan;
use runner::Runner;
pub(crate) use self_check::{Check, CheckSource, Waits};
use sources::Sources;
pub(crate) use sources::{Unit, architecture};
use weights::Weights;

use super::{Destination, Executable, Stopwatch};
use crate::device::cuda::Gpu;
use crate::device::{Device, DeviceKind};
use crate::error::Result;
use crate::schedule::Plan;
use crate::tensor::{Bounds, Location, Sizes, Tensor};

/// The maximum number of sets of sizes whose bindings are kept.
const KEPT_BINDINGS: usize = 64;

struct CudaExecutable {
    gpu: Gpu,
    plan: LaunchPlan,
    /// One for each concurrent run so far. Their CUDA graphs are dropped before the functions in them.
    idle: Mutex<Vec<Runner>>,
    functions: Functions,
    weights: Arc<Weights>,
    /// The one used last is at the back.
    bindings: Mutex<VecDeque<Arc<Binding>>>,
}

/// The GPU that code for `architecture` is planned for: `device` if it is one, and otherwise the flagship.
pub(crate) fn hardware(architecture: u32, device: &Device) -> Hardware {
    match device.0 {
        DeviceKind::Cuda(gpu) if gpu.compiler().is_ok_and(|(_, own)| own == architecture) => gpu.hardware(),
        _ => Hardware::flagship(architecture),
    }
}

/// As [`lower`], with the kernels that `gpu` may use and, if it `tunes`, that are fastest there.
pub(crate) fn lower_on(plan: &Plan, gpu: Gpu, bounds: &Bounds, tunes: bool) -> Result<Lowered> {
    lower::lower_with(
        plan,
        select::candidate_sets(&plan.work, gpu, tunes.then_some(bounds))?,
        Formulas::new(bounds.clone()),
    )
}

/// Uploads the weights. If every named size has bounds the kernels are compiled now, and otherwise as
/// runs call for them.
pub(crate) fn compile(plan: Plan, gpu: Gpu, bounds: &Bounds, tunes: bool) -> Result<Box<dyn Executable>> {
    let lowered = lower_on(&plan, gpu, bounds, tunes)?;
    let (is_bounded, executable) = (lowered.is_bounded, CudaExecutable::upload(gpu, lowered)?);
    let prepare = |it: &CudaExecutable| {
        it.functions.prepare(&it.plan, (0..it.plan.functions.len()).filter(|_| is_bounded).collect())
    };
    if (0..executable.plan.functions.len()).all(|it| executable.functions.family(it) == MmaKind::Plain) {
        prepare(&executable)?;
        return Ok(Box::new(executable));
    }
    let executable = WithFallback::new(executable, plan, bounds);
    executable.prepared(prepare)?;
    Ok(Box::new(executable))
}

/// Uploads the weights of a plan that has been [checked](LaunchPlan::check), and loads all its functions.
pub(crate) fn load(
    plan: LaunchPlan,
    tensors: &[Tensor],
    units: &[Unit],
    gpu: Gpu,
) -> Result<Box<dyn Executable>> {
    let weights = Arc::new(Weights::upload(&plan.weights, tensors, gpu)?);
    let executable = CudaExecutable::new(gpu, plan, None, weights);
    executable.functions.load(&executable.plan, units)?;
    Ok(Box::new(executable))
}

impl CudaExecutable {
    fn new(gpu: Gpu, plan: LaunchPlan, sources: Option<Sources>, weights: Arc<Weights>) -> Self {
        let functions = Functions::new(gpu, &plan, sources);
        Self { gpu, plan, functions, weights, bindings: Mutex::default(), idle: Mutex::default() }
    }

    fn upload(gpu: Gpu, Lowered { plan, sources, tensors, .. }: Lowered) -> Result<Self> {
        let weights = Arc::new(Weights::upload(&plan.weights, &tensors, gpu)?);
        Ok(Self::new(gpu, plan, Some(sources), weights))
    }

    fn bind(&self, sizes: &Sizes) -> Result<Arc<Binding>, Fault> {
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

    fn run_bound(
        &self,
        binding: &Binding,
        inputs: &[Location<'_>],
        outputs: &mut [Destination<'_>],
        stopwatch: Option<&Stopwatch>,
    ) -> Result<()> {
        let _entered = self.gpu.enter()?;
        let idle = self.idle.lock().pop();
        let mut runner = idle.map_or_else(|| Runner::new(self.gpu, &self.plan), Ok)?;
        // A runner that the driver failed in is in an unknown state, and is dropped.
        let outcome = runner.run(&self.plan, binding, inputs, outputs, stopwatch)?;
        self.idle.lock().push(runner);
        outcome
    }
}

impl Executable for CudaExecutable {
    fn run(
        &self,
        sizes: &Sizes,
        inputs: &[Location<'_>],
        outputs: &mut [Destination<'_>],
        stopwatch: Option<&Stopwatch>,
    ) -> Result<()> {
        self.run_bound(&*self.bind(sizes)?, inputs, outputs, stopwatch)
    }

    fn compilations(&self) -> usize {
        self.functions.rounds()
    }
}
