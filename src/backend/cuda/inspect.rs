//! What NVRTC makes of a plan's kernels, with no GPU.

use fusegraph_codegen::cuda::Hardware;

use super::{Lowered, lower};
use crate::backend::formula::{Formulas, Values};
use crate::device::cuda::Nvrtc;
use crate::error::{Result, error};
use crate::schedule::Plan;
use crate::tensor::{ShapeEnv, Sizes};

/// A launch's kernel as compiled for one architecture.
pub(crate) struct KernelCode {
    /// The kernel alone, without the templates that all kernels share.
    pub source: String,
    pub registers: u32,
    pub spill_bytes: u32,
}

/// The code of each launch on `hardware`, compiled for `architecture`. It needs NVRTC but no GPU.
pub(crate) fn inspect(
    plan: &Plan,
    architecture: u32,
    hardware: Hardware,
    sizes: &Sizes,
) -> Result<Vec<KernelCode>> {
    let Lowered { plan, sources, .. } = lower(plan, hardware, Formulas::new(ShapeEnv::default()))?;
    let values = Values::new(&plan.run.formulas, sizes);
    let functions =
        (0..plan.variants.len()).map(|launch| Ok(plan.variant(launch, &values)?.calls[0].function));
    let functions = functions.collect::<Result<Vec<_>>>()?;
    let units = sources.compile(&plan, &functions.iter().copied().collect(), Nvrtc::get()?, architecture)?;
    let code = |function: usize| {
        let name = &plan.functions[function].name;
        let unit = units.iter().find(|unit| unit.functions.contains(&function));
        let usage = unit.and_then(|unit| unit.binary.usage(name));
        let (registers, spill_bytes) = usage.ok_or_else(|| error!(Internal, "NVRTC's log omits a kernel"))?;
        Ok(KernelCode { source: sources.definition(function, name), registers, spill_bytes })
    };
    functions.into_iter().map(code).collect()
}
