//! The self-check: before a GPU first runs a tensor-core kernel, it runs that kernel's [`Probe`] and must give
//! the CPU's answer.

use std::collections::BTreeSet;

use fusegraph_codegen::cuda::{BOUNDED_WAITS, Hardware, MmaKind, Probe, Problem};
use parking_lot::Mutex;

use super::health::Fault;
use super::lower::{Lowered, lower_with};
use super::plan::LaunchPlan;
use super::sources::{Sources, Unit};
use super::trial::trial_plan;
use crate::backend::formula::Formulas;
use crate::backend::{Destination, cpu};
use crate::device::Memory;
use crate::device::cuda::{Gpu, GpuMemory, Nvrtc, compile_cached};
use crate::error::{Result, bail, ensure};
use crate::fuse::StorageClass;
use crate::tensor::{DType, ShapeEnv, Sizes, Tensor};

/// A GEMM's sums are exact. Attention's weights are rounded differently by each family.
const ATTENTION_TOLERANCE: f32 = 1.0 / 128.0;
/// What the results hold before the kernel runs: a NaN that no instruction makes.
const POISON: u32 = 0xffa5_a5a5;

/// A probe as data, which needs neither NVRTC nor the code generator to run. Saved programs hold these.
pub(crate) struct Check {
    /// The problem and the tile, for people.
    pub name: String,
    /// It has one function, no inputs and one output.
    pub plan: LaunchPlan,
    pub tensors: Vec<Tensor>,
    /// The output, as `f32`.
    pub expected: Tensor,
    pub tolerance: f32,
}

/// A check, and the source of its function.
pub(crate) struct CheckSource {
    pub check: Check,
    sources: Sources,
}

/// Whether a kernel gives up on a wait that lasts a second. Those that programs run do not.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Waits {
    Bounded,
    Unbounded,
}

/// Runs those of `probes` that have not passed on this GPU yet. Threads that need the same probe at once each
/// run it, so that none waits for another.
pub(super) fn self_check(gpu: Gpu, mut probes: Vec<Probe>) -> Result<(), Fault> {
    static PASSED: Mutex<Vec<(Gpu, Probe)>> = Mutex::new(Vec::new());
    probes.retain(|&probe| !PASSED.lock().contains(&(gpu, probe)));
    if !probes.is_empty() {
        let _stage = tracing::info_span!("checking tensor cores").entered();
        run_probes(gpu, &probes, Waits::Bounded)?;
        PASSED.lock().extend(probes.into_iter().map(|probe| (gpu, probe)));
    }
    Ok(())
}

/// Compiles the probes in parallel, and runs them in turn until one fails.
pub(super) fn run_probes(gpu: Gpu, probes: &[Probe], waits: Waits) -> Result<(), Fault> {
    let sources = probes.iter().map(|&probe| CheckSource::new(probe, gpu.hardware()));
    let (sources, (nvrtc, architecture)) = (sources.collect::<Result<Vec<_>>>()?, gpu.compiler()?);
    let units = CheckSource::compile(&sources, waits, nvrtc, architecture)?;
    for ((source, unit), probe) in sources.iter().zip(units).zip(probes) {
        source.check.run(gpu, unit).map_err(Fault::of(probe.tile.mma))?;
    }
    Ok(())
}

impl CheckSource {
    pub fn new(probe: Probe, hardware: Hardware) -> Result<Self> {
        let (kernel, elements) = probe.kernel();
        let scheduled = trial_plan(&kernel, &[], &elements, &[StorageClass::Output(0)])?;
        let candidates = vec![probe.candidates(&kernel, hardware)];
        let Lowered { plan, sources, tensors, .. } =
            lower_with(&scheduled, candidates, Formulas::new(ShapeEnv::default()))?;
        let on_cpu = cpu::compile(scheduled, cpu::Settings { threads: Some(1), winograd: false })?;
        let expected = Tensor::build(DType::F32, &elements[elements.len() - 1..], |bytes| {
            on_cpu.run(&Sizes::default(), &[], &mut [Destination::Host(bytes)], None)
        })?;
        let tolerance =
            if matches!(probe.problem, Problem::Attention { .. }) { ATTENTION_TOLERANCE } else { 0.0 };
        Ok(Self { check: Check { name: probe.to_string(), plan, tensors, expected, tolerance }, sources })
    }

    /// The code of each check, or why it did not compile.
    pub fn compile(
        checks: &[Self],
        waits: Waits,
        nvrtc: &Nvrtc,
        architecture: u32,
    ) -> Result<Vec<Result<Unit>>> {
        let text = |Self { check, sources }: &Self| {
            let is_bounded = waits == Waits::Bounded && sources.family(0) == MmaKind::Tma;
            Ok(if is_bounded { BOUNDED_WAITS } else { "" }.to_owned()
                + &sources.unit(&check.plan, &BTreeSet::from([0]))?)
        };
        let binaries =
            compile_cached(nvrtc, &checks.iter().map(text).collect::<Result<Vec<_>>>()?, architecture);
        let unit = |(it, binary): (&Self, Result<_>)| it.sources.accept(&it.check.plan, vec![0], binary?);
        Ok(checks.iter().zip(binaries).map(unit).collect())
    }
}

impl Check {
    /// Runs it with this code. The error says how the result differs from the expected one.
    pub fn run(&self, gpu: Gpu, code: Result<Unit>) -> Result<()> {
        let outcome = code.and_then(|code| self.compare(&self.result(gpu, code)?));
        outcome.map_err(|error| error.within(format_args!("self-check failed for {}", self.name)))
    }

    fn result(&self, gpu: Gpu, code: Unit) -> Result<Vec<u32>> {
        let executable = super::load(self.plan.clone(), &self.tensors, &[code], gpu)?;
        let mut result = vec![POISON; self.expected.elements()];
        let mut memory = Memory::Cuda(GpuMemory::allocate(gpu, size_of_val(&*result))?);
        memory.write(bytemuck::cast_slice(&result))?;
        executable.run(&Sizes::default(), &[], &mut [Destination::Device(&mut memory)], None)?;
        memory.read(0, bytemuck::cast_slice_mut(&mut result))?;
        Ok(result)
    }

    fn compare(&self, result: &[u32]) -> Result<()> {
        let (unwritten, count) = (result.iter().filter(|&&bits| bits == POISON).count(), result.len());
        ensure!(
            unwritten == 0,
            Device,
            "the kernel did not finish, and left {unwritten} of {count} results unwritten"
        );
        for (got, wanted) in result.iter().copied().map(f32::from_bits).zip(self.expected.to_vec::<f32>()?) {
            if got.is_nan() || (got - wanted).abs() > self.tolerance {
                bail!(Device, "the kernel gives {got} where the CPU gives {wanted}");
            }
        }
        Ok(())
    }
}
