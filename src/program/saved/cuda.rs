//! A saved program's launch plans and their code: compiling them, and choosing and loading one for a GPU.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use fusegraph_codegen::cuda::{Hardware, MmaKind, Target};

use super::decode::item;
use super::encode::Tensors;
use super::plan::Mirror;
use super::schema::{self, Code, Notes};
use crate::backend::Executable;
use crate::backend::cuda::plan::LaunchPlan;
use crate::backend::cuda::{
    self, Check, CheckSource, Fault, Lowered, Unit, Waits, fastest_family, lower, lower_on,
};
use crate::backend::formula::Formulas;
use crate::device::cuda::{Binary, Gpu, Nvrtc};
use crate::device::{Device, DeviceKind};
use crate::error::{Result, bail, ensure};
use crate::graph::Dag;
use crate::program::compile::{cuda_plan, in_place};
use crate::program::explain::{Unfused, describe};
use crate::program::signature::Signature;
use crate::program::source::PORTABLE_ARCHITECTURE;
use crate::program::{Compiled, Engine, Explanation, KernelInfo, Options, Program, Source};
use crate::schedule::Plan;
use crate::tensor::{DType, ShapeEnv, Tensor};

/// A plan for each class of GPU among `architectures`, with its code for each. If `options` ask
/// for tuning, the plan for the class of `device` is tuned there.
pub(super) fn compile(
    dag: Dag,
    options: &Options,
    architectures: &[u32],
    device: &Device,
    tensors: &mut Tensors,
) -> Result<Vec<schema::Cuda>> {
    if architectures.is_empty() {
        return Ok(Vec::new());
    }
    let mut architectures = BTreeSet::from_iter(architectures.iter().copied());
    let hopper = architectures.iter().copied().find(|&architecture| is_exclusive(architecture));
    if hopper.is_some_and(|hopper| architectures.range(PORTABLE_ARCHITECTURE..hopper).next().is_none()) {
        architectures.insert(PORTABLE_ARCHITECTURE);
    }
    // Each class's plan is made for the earliest of its architectures.
    let mut classes: Vec<Hardware> = Vec::new();
    for hardware in architectures.iter().map(|&architecture| cuda::hardware(architecture, device)) {
        classes
            .extend(Some(hardware).filter(|_| classes.iter().all(|other| other.target != hardware.target)));
    }

    let tuner = match device.0 {
        DeviceKind::Cuda(gpu) if options.tune => Some((gpu, Target::of(gpu.compiler()?.1))),
        _ => None,
    };
    if options.tune && !tuner.is_some_and(|(_, own)| classes.iter().any(|class| class.target == own)) {
        tracing::warn!("nothing is tuned, as the program is on {device}, which is like none of the targets");
    }

    let (nvrtc, scheduled) = (Nvrtc::get()?, cuda_plan(dag, options)?);
    let plan_for = |hardware: Hardware| {
        let target = hardware.target;
        let Lowered { plan, sources, tensors: weights, .. } = match tuner {
            Some((gpu, own)) if own == target => lower_on(&scheduled, gpu, &options.env, true)?,
            _ => lower(&scheduled, hardware, Formulas::new(options.env.clone()))?,
        };
        let weights = weights.iter().map(|weight| tensors.add(weight)).collect();
        let functions = (0..plan.functions.len()).collect();
        let checks = sources.probes(&functions).into_iter().map(|probe| CheckSource::new(probe, hardware));
        let checks = checks.collect::<Result<Vec<_>>>()?;
        let mut code = Vec::new();
        for &architecture in architectures.iter().filter(|&&it| Target::of(it) == target) {
            let units = sources.compile(&plan, &functions, nvrtc, architecture)?;
            let check_units = CheckSource::compile(&checks, Waits::Bounded, nvrtc, architecture)?;
            code.push(Code {
                architecture,
                exclusive: is_exclusive(architecture),
                driver: nvrtc.version().0,
                units: units.into_iter().map(|unit| store_unit(unit, tensors)).collect(),
                checks: check_units
                    .into_iter()
                    .map(|unit| Ok(store_unit(unit?, tensors)))
                    .collect::<Result<_>>()?,
            });
        }
        let notes = describe(&scheduled, true).iter().map(notes).collect();
        let checks = checks.into_iter().map(|source| store_check(source.check, tensors)).collect();
        Ok(schema::Cuda { plan: Mirror::save(&plan), tensors: weights, notes, code, checks })
    };
    classes.into_iter().map(plan_for).collect()
}

fn store_unit(Unit { functions, mut binary }: Unit, tensors: &mut Tensors) -> schema::Unit {
    // PTX is stored as text, without the zero at its end.
    binary.ptx.pop();
    let [cubin, ptx] = [binary.cubin, binary.ptx].map(|bytes| tensors.add(&Tensor::over_bytes(bytes)));
    schema::Unit { functions, cubin, ptx }
}

fn store_check(check: Check, tensors: &mut Tensors) -> schema::Check {
    let Check { name, plan, tensors: operands, expected, tolerance } = check;
    let operands = operands.iter().map(|operand| tensors.add(operand)).collect();
    schema::Check {
        name,
        plan: Mirror::save(&plan),
        tensors: operands,
        expected: tensors.add(&expected),
        tolerance,
    }
}

fn is_exclusive(architecture: u32) -> bool {
    Target::of(architecture) == Target::Hopper
}

fn notes(kernel: &KernelInfo) -> Notes {
    let &KernelInfo { launch, kind, ref ops, ref results, stream, loop_depth, .. } = kernel;
    Notes { launch, kind: kind.into(), ops: ops.clone(), results: results.clone(), stream, loop_depth }
}

/// A plan from a file, checked.
pub(super) struct SavedPlan {
    saved: schema::Cuda,
    /// All of the file's.
    tensors: Arc<[Tensor]>,
}

/// The code that suits a GPU best.
pub(super) struct Chosen<'a> {
    plan: &'a SavedPlan,
    code: &'a Code,
    gpu: Gpu,
}

impl SavedPlan {
    pub fn new(saved: schema::Cuda, dag: &Dag, tensors: &Arc<[Tensor]>) -> Result<Self> {
        let plan = Self { saved, tensors: tensors.clone() };
        let schema::Cuda { tensors: weights, notes, code, checks, .. } = &plan.saved;
        let launches = &plan.saved.plan.load();
        launches.check(dag.inputs.len(), dag.outputs.len(), &plan.pick(weights)?)?;
        checks.iter().try_for_each(|check| plan.check(check).map(drop))?;
        for code in code {
            plan.check_code(launches, &code.units)?;
            ensure!(code.checks.len() == checks.len(), Format, "some code lacks a self-check of its plan");
            checks
                .iter()
                .zip(code.checks.chunks(1))
                .try_for_each(|(check, unit)| plan.check_code(&check.plan.load(), unit))?;
        }
        let count = launches.variants.len();
        let is_noted = notes.len() == count
            && notes.iter().all(|it| {
                it.launch < count
                    && it.loop_depth <= launches.run.loops.len()
                    && it.stream < launches.run.streams
            });
        ensure!(is_noted, Format, "the notes of a launch plan are out of range");
        Ok(plan)
    }

    /// Succeeds if `units` are in the file, and hold exactly the functions of `plan`.
    fn check_code(&self, plan: &LaunchPlan, units: &[schema::Unit]) -> Result<()> {
        let held: BTreeSet<usize> = units.iter().flat_map(|unit| &unit.functions).copied().collect();
        ensure!(
            held.into_iter().eq(0..plan.functions.len()),
            Format,
            "some code lacks a function of its plan"
        );
        units.iter().try_for_each(|unit| self.pick(&[unit.cubin, unit.ptx]).map(drop))
    }

    fn pick(&self, places: &[usize]) -> Result<Vec<Tensor>> {
        places.iter().map(|&place| item(&self.tensors, place, "tensor").cloned()).collect()
    }

    fn check(&self, saved: &schema::Check) -> Result<Check> {
        let (tensors, expected) =
            (self.pick(&saved.tensors)?, item(&self.tensors, saved.expected, "tensor")?.clone());
        let plan: LaunchPlan = saved.plan.load();
        plan.check(0, 1, &tensors)?;
        ensure!(expected.dtype() == DType::F32, Format, "the result of a self-check is not f32");
        Ok(Check { name: saved.name.clone(), plan, tensors, expected, tolerance: saved.tolerance })
    }

    fn unit(&self, unit: &schema::Unit) -> Result<Unit> {
        let [cubin, ptx] = [unit.cubin, unit.ptx].map(|place| self.tensors[place].to_vec::<u8>());
        let binary = Binary { cubin: cubin?, ptx: [ptx?, vec![0]].concat(), log: Vec::new() };
        Ok(Unit { functions: unit.functions.clone(), binary })
    }

    /// The fastest family in some code. The format does not say, but its PTX shows it.
    fn family(&self, units: &[schema::Unit]) -> Result<MmaKind> {
        let mut fastest = MmaKind::Plain;
        for unit in units {
            let ptx = self.tensors[unit.ptx].to_vec::<u8>()?;
            fastest = fastest.max(MmaKind::in_ptx(&String::from_utf8_lossy(&ptx)));
        }
        Ok(fastest)
    }

    pub fn architectures(&self) -> impl Iterator<Item = u32> {
        self.saved.code.iter().map(|code| code.architecture)
    }

    /// The code for the latest architecture that `gpu` runs, with no family that is disabled or has failed.
    pub fn choose(plans: &[Self], gpu: Gpu) -> Result<Chosen<'_>> {
        let own = gpu.architecture();
        let all =
            plans.iter().flat_map(|plan| plan.saved.code.iter().map(move |code| Chosen { plan, code, gpu }));
        let mut runs: Vec<_> = all
            .filter(|it| it.code.architecture == own || it.code.architecture < own && !it.code.exclusive)
            .collect();
        ensure!(!runs.is_empty(), Unavailable, "the program was saved with no code that sm_{own} runs");
        runs.sort_by_key(|it| it.code.architecture);
        let fastest = fastest_family(gpu)?;
        let chosen = loop {
            let Some(it) = runs.pop() else {
                bail!(
                    Unavailable,
                    "the program's saved code has tensor-core kernels that are disabled or have failed"
                )
            };
            if fastest == MmaKind::Tma || it.plan.family(&it.code.units)? <= fastest {
                break it;
            }
        };
        let (needed, driver) = (chosen.code.driver, gpu.driver_version()?);
        ensure!(
            needed <= driver,
            Unavailable,
            "the program's saved code needs a driver for CUDA {needed}, and this one is for CUDA {driver}"
        );
        Ok(chosen)
    }
}

impl Chosen<'_> {
    /// Runs the code's self-checks, and loads it. `None` if its family has failed, and other code must be chosen.
    pub fn load(&self) -> Result<Option<Box<dyn Executable>>> {
        let Self { plan, code, gpu } = *self;
        let contain = |error| Fault { family: plan.family(&code.units)?, error }.contain(gpu).map(|()| None);
        for (check, unit) in plan.saved.checks.iter().zip(&code.checks) {
            if let Err(error) = plan.check(check)?.run(gpu, plan.unit(unit)) {
                return contain(error);
            }
        }
        let units = code.units.iter().map(|unit| plan.unit(unit)).collect::<Result<Vec<_>>>()?;
        let loaded = cuda::load(plan.saved.plan.load(), &plan.pick(&plan.saved.tensors)?, &units, gpu);
        loaded.map(Some).or_else(contain)
    }

    /// The program that runs what [`load`](Self::load) gave. The code was compiled for the ranges in `env`.
    pub fn program(
        &self,
        executable: Box<dyn Executable>,
        source: Source,
        env: &ShapeEnv,
        device: &Device,
    ) -> Result<Program> {
        let (saved, dag) = (&self.plan.saved, source.dag()?);
        let signature = Signature::of(&dag, &source.options.env)?;
        let (unfused, run) = (Unfused::of(&dag, &signature), saved.plan.load().run);
        let compiled = Compiled::new(device, source, signature, Engine::Kernels(executable));
        let (mut source, device, saved_notes) =
            (compiled.source.clone(), device.clone(), saved.notes.clone());
        source.options.env = env.clone();
        Ok(Program::from(Compiled {
            in_place: in_place(&run.in_place, run.guarded.into_iter()),
            explanation: LazyLock::new(Box::new(move || explain(&source, &unfused, &device, &saved_notes))),
            ..compiled
        }))
    }
}

/// What kernels cost is worked out by fusing again. If that fails, or this release fuses differently, there is only
/// what the file's notes say.
fn explain(source: &Source, unfused: &Unfused, device: &Device, saved: &[Notes]) -> Explanation {
    let explanation =
        Explanation::of(&source.cuda_plan().unwrap_or_else(|_| Plan::default()), unfused, device);
    if explanation.kernels.iter().map(notes).eq(saved.iter().cloned()) {
        return explanation;
    }
    explanation.with_kernels(saved.iter().enumerate().map(|(number, notes)| {
        let mut kernel = KernelInfo::new(number, notes.launch, &notes.kind);
        kernel.cut = "another release fused it".into();
        (kernel.ops, kernel.results) = (notes.ops.clone(), notes.results.clone());
        (kernel.stream, kernel.loop_depth) = (notes.stream, notes.loop_depth);
        kernel
    }))
}
