//! The CUDA back end: a launch plan, carried out on streams of one GPU.
//!
//! With no GPU, [`lower`] makes the [`plan`], whose numbers are [formulas](formula) of the named sizes,
//! and the [`sources`] of its functions. On a GPU, an [`executable`] owns the rest: [`functions`] loads or compiles those and [`weights`]
//! uploads the constants; [`binding`] works the plan out for one set of sizes, and [`runner`] submits
//! that, call by call, as a [`replay`] or with [`timing`].
//!
//! Before that, [`select`] settles how this GPU runs each kernel, by the [`settings`] and by [`tuning`]. A
//! tensor-core kernel must pass the [`self_check`] before it is loaded. Both make a [`trial`] of a kernel.
//! [`health`] records what has failed, and a program then takes its [`fallback`].

mod binding;
mod check;
mod executable;
mod fallback;
mod features;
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

use super::formula::Formulas;
use executable::CudaExecutable;
use fallback::WithFallback;
pub(crate) use features::kernel_features;
use fusegraph_codegen::cuda::Hardware;
pub(crate) use health::{Fault, Switch, fastest_family, self_check_verdict};
pub(crate) use inspect::inspect;
pub(crate) use lower::{Lowered, lower};
use plan::LaunchPlan;
pub(crate) use self_check::{Check, CheckSource, Waits};
pub(crate) use sources::{Unit, architecture};

use super::Executable;
use crate::device::cuda::Gpu;
use crate::device::{Device, DeviceKind};
use crate::error::Result;
use crate::schedule::Plan;
use crate::tensor::{ShapeEnv, Tensor};

/// The GPU that code for `architecture` is planned for: `device` if it is one, and otherwise the flagship.
pub(crate) fn hardware(architecture: u32, device: &Device) -> Hardware {
    match device.0 {
        DeviceKind::Cuda(gpu) if gpu.compiler().is_ok_and(|(_, own)| own == architecture) => gpu.hardware(),
        _ => Hardware::flagship(architecture),
    }
}

/// As [`lower`], with the kernels that `gpu` may use and, if it `tunes`, that are fastest there.
pub(crate) fn lower_on(plan: &Plan, gpu: Gpu, env: &ShapeEnv, tunes: bool) -> Result<Lowered> {
    lower::lower_with(
        plan,
        select::candidate_sets(&plan.work, gpu, tunes.then_some(env))?,
        Formulas::new(env.clone()),
    )
}

/// Uploads the weights. If every named size has bounds the kernels are compiled now, and otherwise as
/// runs call for them.
pub(crate) fn compile(plan: Plan, gpu: Gpu, env: &ShapeEnv, tunes: bool) -> Result<Box<dyn Executable>> {
    let lowered = lower_on(&plan, gpu, env, tunes)?;
    let (is_bounded, executable) = (lowered.is_bounded, CudaExecutable::upload(gpu, lowered)?);
    let executable = WithFallback::new(executable, Some((plan, env.clone())));
    executable.prepared(|it| {
        it.functions.prepare(&it.plan, (0..it.plan.functions.len()).filter(|_| is_bounded).collect())
    })?;
    Ok(Box::new(executable))
}

/// Uploads the weights of a plan that has been [checked](LaunchPlan::check), and loads all its functions.
pub(crate) fn load(
    plan: LaunchPlan,
    tensors: &[Tensor],
    units: &[Unit],
    gpu: Gpu,
) -> Result<Box<dyn Executable>> {
    // The driver may refuse the code, and that is quicker to find out than weights are to upload.
    let mut executable = CudaExecutable::new(gpu, plan, None, Vec::new());
    executable.functions.load(&executable.plan, units)?;
    executable.weights = weights::upload(&executable.plan.weights, tensors, gpu)?;
    Ok(Box::new(WithFallback::new(executable, None)))
}
