//! The CUDA back end: a launch plan, carried out on streams of one GPU.
//!
//! With no GPU, [`lower`] makes the [`plan`], whose numbers are [formulas](formula) of the named sizes,
//! and the [`sources`] of its functions. On a GPU, [`functions`] loads or compiles those and [`weights`]
//! uploads the constants; [`binding`] works the plan out for one set of sizes, and [`runner`] submits
//! that, call by call, as a [`replay`] or with [`timing`].
//!
//! Before that, [`select`] settles how this GPU runs each kernel, with the [`self_check`] and by [`tuning`].
//! Both make a [`trial`] of a kernel.

mod binding;
mod check;
pub(crate) mod formula;
mod functions;
mod inspect;
mod lower;
pub(crate) mod plan;
mod replay;
mod runner;
mod select;
mod self_check;
mod sources;
mod timing;
mod trial;
mod tuning;
mod weights;

use std::collections::VecDeque;
use std::sync::Arc;

use binding::Binding;
use formula::Formulas;
use functions::Functions;
use fusegraph_codegen::cuda::Hardware;
pub(crate) use inspect::inspect;
pub(crate) use lower::{Lowered, lower, lower_without_maps};
use parking_lot::Mutex;
use plan::LaunchPlan;
use runner::Runner;
pub(crate) use self_check::self_check_verdict;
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
    weights: Weights,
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

/// As [`lower`], with the kernels that pass the self-check on `gpu` and, if it `tunes`, are fastest there.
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
    let Lowered { plan, sources, tensors, is_bounded } = lower_on(&plan, gpu, bounds, tunes)?;
    let functions = Functions::new(gpu, &plan, Some(sources));
    if is_bounded {
        functions.prepare(&plan, (0..plan.functions.len()).collect())?;
    }
    CudaExecutable::start(gpu, plan, functions, &tensors)
}

/// Uploads the weights of a plan that has been [checked](LaunchPlan::check), and loads all its functions.
pub(crate) fn load(
    plan: LaunchPlan,
    tensors: &[Tensor],
    units: &[Unit],
    gpu: Gpu,
) -> Result<Box<dyn Executable>> {
    let functions = Functions::new(gpu, &plan, None);
    functions.load(&plan, units)?;
    CudaExecutable::start(gpu, plan, functions, tensors)
}

impl CudaExecutable {
    fn start(
        gpu: Gpu,
        plan: LaunchPlan,
        functions: Functions,
        tensors: &[Tensor],
    ) -> Result<Box<dyn Executable>> {
        let weights = Weights::upload(&plan.weights, tensors, gpu)?;
        Ok(Box::new(Self {
            gpu,
            plan,
            functions,
            weights,
            bindings: Mutex::default(),
            idle: Mutex::default(),
        }))
    }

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
        stopwatch: Option<&Stopwatch>,
    ) -> Result<()> {
        let binding = self.bind(sizes)?;
        let _entered = self.gpu.enter()?;
        let idle = self.idle.lock().pop();
        let mut runner = idle.map_or_else(|| Runner::new(self.gpu, &self.plan), Ok)?;
        // A runner that the driver failed in is in an unknown state, and is dropped.
        let outcome = runner.run(&self.plan, &binding, inputs, outputs, stopwatch)?;
        self.idle.lock().push(runner);
        outcome
    }

    fn compilations(&self) -> usize {
        self.functions.rounds()
    }
}
