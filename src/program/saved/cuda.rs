//! A saved program's launch plans and their code: compiling them, and choosing and loading one for a GPU.

use std::collections::BTreeSet;
use std::sync::Arc;

use fusegraph_codegen::cuda::{Hardware, Target};

use super::decode::item;
use super::encode::Tensors;
use super::schema::{self, Code, Notes};
use crate::backend::cuda::formula::Formulas;
use crate::backend::cuda::{self, Lowered, Unit, lower, lower_on};
use crate::device::cuda::{Binary, Gpu, Nvrtc};
use crate::device::{Device, DeviceKind};
use crate::error::{Result, bail, ensure};
use crate::graph::Dag;
use crate::program::compile::cuda_plan;
use crate::program::explain::{Unfused, describe};
use crate::program::signature::Signature;
use crate::program::source::PORTABLE_ARCHITECTURE;
use crate::program::{Compiled, Explanation, KernelInfo, Options, Program, Source};
use crate::tensor::Tensor;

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
            Some((gpu, own)) if own == target => lower_on(&scheduled, gpu, &options.bounds, true)?,
            _ => lower(&scheduled, hardware, Formulas::new(options.bounds.clone()))?,
        };
        let weights = weights.iter().map(|weight| tensors.add(weight)).collect();
        let mut add = |bytes: Vec<u8>| tensors.add(&Tensor::over_bytes(bytes));
        let mut code = Vec::new();
        for &architecture in architectures.iter().filter(|&&it| Target::of(it) == target) {
            let units = sources.compile(&plan, &(0..plan.functions.len()).collect(), nvrtc, architecture)?;
            let unit = |Unit { functions, mut binary }| {
                // PTX is stored as text, without the zero at its end.
                binary.ptx.pop();
                schema::Unit { functions, cubin: add(binary.cubin), ptx: add(binary.ptx) }
            };
            let units = units.into_iter().map(unit).collect();
            code.push(Code {
                architecture,
                exclusive: is_exclusive(architecture),
                driver: nvrtc.version().0,
                units,
            });
        }
        let notes = describe(&scheduled, true).iter().map(notes).collect();
        Ok(schema::Cuda { plan, tensors: weights, notes, code })
    };
    classes.into_iter().map(plan_for).collect()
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
        let schema::Cuda { plan: launches, notes, code, .. } = &plan.saved;
        launches.check(dag.inputs.len(), dag.outputs.len(), &plan.weights()?)?;
        for Code { units, .. } in code {
            let held: BTreeSet<usize> = units.iter().flat_map(|unit| &unit.functions).copied().collect();
            ensure!(
                held.into_iter().eq(0..launches.functions.len()),
                Format,
                "some code lacks a function of its plan"
            );
            units
                .iter()
                .flat_map(|unit| [unit.cubin, unit.ptx])
                .try_for_each(|place| item(tensors, place, "tensor").map(drop))?;
        }
        let count = launches.launches.len();
        let is_noted = notes.len() == count
            && notes.iter().all(|it| {
                it.launch < count && it.loop_depth <= launches.loops.len() && it.stream < launches.streams
            });
        ensure!(is_noted, Format, "the notes of a launch plan are out of range");
        Ok(plan)
    }

    fn weights(&self) -> Result<Vec<Tensor>> {
        self.saved.tensors.iter().map(|&place| item(&self.tensors, place, "tensor").cloned()).collect()
    }

    pub fn architectures(&self) -> impl Iterator<Item = u32> {
        self.saved.code.iter().map(|code| code.architecture)
    }

    /// The code for the latest architecture that `gpu` runs.
    pub fn choose(plans: &[Self], gpu: Gpu) -> Result<Chosen<'_>> {
        let own = gpu.architecture();
        let all =
            plans.iter().flat_map(|plan| plan.saved.code.iter().map(move |code| Chosen { plan, code, gpu }));
        let runs =
            all.filter(|it| it.code.architecture == own || it.code.architecture < own && !it.code.exclusive);
        let Some(chosen) = runs.max_by_key(|it| it.code.architecture) else {
            bail!(Unavailable, "the program was saved with no code that sm_{own} runs")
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
    pub fn load(&self, source: Source, device: &Device) -> Result<Program> {
        let SavedPlan { saved, tensors, .. } = self.plan;
        let unit = |unit: &schema::Unit| {
            let [cubin, ptx] = [unit.cubin, unit.ptx].map(|place| tensors[place].to_vec::<u8>());
            let binary = Binary { cubin: cubin?, ptx: [ptx?, vec![0]].concat(), log: Vec::new() };
            Ok(Unit { functions: unit.functions.clone(), binary })
        };
        let units = self.code.units.iter().map(unit).collect::<Result<Vec<_>>>()?;
        let executable = cuda::load(saved.plan.clone(), &self.plan.weights()?, &units, self.gpu)?;

        // What kernels cost is worked out by fusing again, which another release may do differently.
        let dag = source.dag()?;
        let signature = Signature::of(&dag, device, &source.options.bounds)?;
        let mut explanation = Explanation::of(&source.cuda_plan()?, &Unfused::of(&dag, &signature), device);
        if !explanation.kernels.iter().map(notes).eq(saved.notes.iter().cloned()) {
            explanation = explanation.with_kernels(saved.notes.iter().enumerate().map(|(number, notes)| {
                let mut kernel = KernelInfo::uncosted(number, notes.launch, &notes.kind);
                (kernel.ops, kernel.results) = (notes.ops.clone(), notes.results.clone());
                (kernel.stream, kernel.loop_depth) = (notes.stream, notes.loop_depth);
                kernel
            }));
        }
        let in_place = saved.plan.in_place.clone();
        Ok(Program::from(Compiled {
            in_place,
            explanation,
            ..Compiled::new(device, source, signature, executable)
        }))
    }
}
