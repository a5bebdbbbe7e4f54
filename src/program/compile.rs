//! The way from a graph to a program, stage by stage.

use std::sync::{Arc, LazyLock, OnceLock};

use rustc_hash::FxHashMap;

use super::explain::{Unfused, describe};
use super::fallback::Version;
use super::host::{HostProgram, Segments, is_never_runnable};
use super::signature::Signature;
use super::{Compiled, Engine, Explanation, Inputs, KernelInfo, Options, Outputs, Program, Source};
use crate::backend::{cpu, cuda, reference};
use crate::device::{Device, DeviceKind};
use crate::error::{Result, bail, ensure, error};
use crate::fuse::{Work, fuse};
use crate::graph::{Dag, Graph, NodeId};
use crate::optimize::{Evaluate, compress, optimize, optimize_primitives, segment};
use crate::schedule::{Concurrency, Plan, donate, schedule};

const CUDA_STREAMS: usize = 4;

impl Graph {
    /// Runs the graph on the [best](Device::best) device. It is compiled on the first call, and
    /// again only after an input or an output has been added.
    pub fn run<'a>(&self, inputs: impl Into<Inputs<'a>>) -> Result<Outputs> {
        self.check()?;
        let (cached, revision) = {
            let store = self.store();
            (store.compiled.clone().and_then(|compiled| compiled.downcast().ok()), store.revision)
        };
        let program = match cached {
            Some(compiled) => Program(compiled),
            None => self.compile(&Device::best(), Options::new())?,
        };
        // Another thread may have changed the graph meanwhile.
        if let Some(mut store) = Some(self.store()).filter(|store| store.revision == revision) {
            store.compiled = Some(program.0.clone());
        }
        program.run(inputs)
    }

    /// Optimises and fuses the graph, and prepares it to run on `device`.
    ///
    /// ```
    /// # use fusegraph::{DType, Device, Graph, Options};
    /// let graph = Graph::new();
    /// graph.output("y", (graph.input("x", DType::F32, ()) * 2.0).relu());
    /// let program = graph.compile(&Device::cpu(), Options::new())?;
    /// assert_eq!(program.explain().kernels.len(), 1);
    /// assert_eq!(program.run([("x", 4.0)])?.get("y")?.item::<f32>()?, 8.0);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn compile(&self, device: &Device, options: Options) -> Result<Program> {
        Program::new(Source::new(self.snapshot(&options)?, options)?, device)
    }

    /// What [`Program::explain`] would give after [`compile`](Self::compile). It reads no weights.
    pub fn explain(&self, device: &Device, options: Options) -> Result<Explanation> {
        explain(&Source::new(self.snapshot(&options)?, options)?, device)
    }

    /// The graph as it stands, with the outputs that `options` asks for.
    pub(super) fn snapshot(&self, options: &Options) -> Result<Dag> {
        self.check()?;
        let (mut dag, assignments, imported_nodes) = {
            let store = self.store();
            (store.dag.clone(), store.assignments.clone(), store.imported_nodes)
        };
        if let Some(names) = &options.outputs {
            let declared: FxHashMap<_, _> = dag.outputs.iter().cloned().collect();
            let find = |name: &String| {
                let declared = declared.get(name.as_str()).copied();
                let id = declared.or_else(|| self.find(name)).filter(|id| id.index() < dag.len());
                let id = id.ok_or_else(|| error!(Input, "{}", self.lacks(name)))?;
                ensure!(
                    dag[id].scopes.is_empty(),
                    Input,
                    "{name:?} is in a scan's body, so it cannot be an output: return it from the body"
                );
                Ok((name.as_str().into(), id))
            };
            dag.outputs = names.iter().map(find).collect::<Result<_>>()?;
        }
        for state in &mut dag.states {
            if let Some(&value) = assignments.get(&state.input) {
                state.output = Some(dag.outputs.len());
                dag.outputs.push((dag.inputs[state.input].name.clone(), value));
            }
        }
        ensure!(!dag.outputs.is_empty(), Graph, "the graph has no outputs: declare one with `Graph::output`");
        dag.outputs.iter().try_for_each(|&(_, id)| self.store().require_usable(id))?;
        // A fallback has the model's values by their names, and nothing that was added to the graph since.
        let is_imported =
            |(name, id): &(Arc<str>, NodeId)| id.index() < imported_nodes && self.find(name) == Some(*id);
        if !dag.fallbacks.is_empty() && (!dag.states.is_empty() || !dag.outputs.iter().all(is_imported)) {
            dag.fallbacks.clear();
        }
        Ok(segment(dag))
    }
}

impl Program {
    pub(super) fn new(source: Source, device: &Device) -> Result<Self> {
        Self::with_segments(source, device, &|_, segment| Self::new(segment, device))
    }

    /// As [`Self::new`], with `compile` for each segment, if the graph has any.
    pub(super) fn with_segments(
        source: Source,
        device: &Device,
        compile: &dyn Fn(&Arc<Dag>, Source) -> Result<Self>,
    ) -> Result<Self> {
        let (dag, options) = (source.dag()?, &source.options);
        let signature = Signature::of(&dag, &options.env)?;
        if dag.is_segmented {
            let compile = &|segment: &Arc<Dag>| compile(segment, source.of_segment(segment));
            let mut segments =
                Segments { compile, device, compiled: Vec::new(), max_loop_steps: options.max_loop_steps };
            let host = HostProgram::new(&dag, &mut segments, false)?;
            let (whole, parts) = (
                Explanation::of(&Plan::default(), &Unfused::of(&dag, &signature), device),
                segments.compiled,
            );
            let explanation = whole.clone().joined(parts.iter().map(|part| &*part.0.explanation));
            let for_target = options.targets.first().map(|_| whole.joined(parts.iter().map(Self::explain)));
            let compiled = Compiled::new(device, source, signature, Engine::Host(host.into()));
            return Ok(Self::from(Compiled {
                explanation: LazyLock::new(Box::new(|| explanation)),
                for_target,
                ..compiled
            }));
        }
        if *device == Device::reference() {
            let engine = Engine::Kernels(reference::compile(dag)?);
            return Ok(Self::from(Compiled::new(device, source, signature, engine)));
        }
        drop(dag);
        let (plan, explanation, for_target) = plan(&source, &signature, device)?;
        let in_place = in_place(&plan.work.in_place, plan.work.donations.iter().map(|it| it.output));
        let engine = prepare(plan, device, options)?;
        Ok(Self::from(Compiled {
            in_place,
            explanation: LazyLock::new(Box::new(|| explanation)),
            for_target,
            ..Compiled::new(device, source, signature, engine)
        }))
    }

    pub(super) fn from(compiled: Compiled) -> Self {
        Self(Arc::new(compiled))
    }
}

impl Compiled {
    pub(super) fn new(device: &Device, source: Source, signature: Signature, engine: Engine) -> Self {
        let source = source.kept();
        let mut explanation = Explanation::default();
        explanation.target = device.to_string();
        Self {
            device: device.clone(),
            fallbacks: source.fallbacks().iter().map(Version::new).collect(),
            source,
            signature,
            engine,
            explanation: LazyLock::new(Box::new(|| explanation)),
            for_target: None,
            in_place: FxHashMap::default(),
            learnt: OnceLock::new(),
        }
    }

    /// Refuses to write out a program whose user may take it for trained.
    pub(super) fn require_own_states(&self) -> Result<()> {
        let Some(name) = self.learnt.get() else { return Ok(()) };
        let advice = "make a graph of the trained values with `Graph::freeze`";
        bail!(
            Input,
            "the program has run on a trained {name:?}, but would be written with the initial one: {advice}"
        )
    }
}

fn explain(source: &Source, device: &Device) -> Result<Explanation> {
    let dag = source.dag()?;
    let signature = Signature::of(&dag, &source.options.env)?;
    if !dag.is_segmented {
        return plan(source, &signature, device).map(|(_, own, for_target)| for_target.unwrap_or(own));
    }
    let parts = dag.segments().into_iter().map(|segment| explain(&source.of_segment(segment), device));
    let parts =
        parts.filter(|part| !part.as_ref().is_err_and(is_never_runnable)).collect::<Result<Vec<_>>>()?;
    Ok(Explanation::of(&Plan::default(), &Unfused::of(&dag, &signature), device).joined(parts.iter()))
}

/// The plan for `device` with its explanation, and the explanation for the first target if the options name one.
fn plan(
    source: &Source,
    signature: &Signature,
    device: &Device,
) -> Result<(Plan, Explanation, Option<Explanation>)> {
    let (dag, options) = (source.dag()?, &source.options);
    let unfused = Unfused::of(&dag, signature);
    let work = kernels(dag, options)?;
    let for_target = options.targets.first().map(|target| {
        let plan = schedule(work.clone(), Concurrency::Streams(CUDA_STREAMS))?;
        Explanation::for_target(&plan, &unfused, target, device)
    });
    let plan = schedule(work, concurrency(device))?;
    let explanation = Explanation::of(&plan, &unfused, device);
    Ok((plan, explanation, for_target.transpose()?))
}

/// Each output that is updated in place, with whether it is one of the `guarded`.
pub(super) fn in_place(all: &[usize], guarded: impl Iterator<Item = usize>) -> FxHashMap<usize, bool> {
    let mut outputs: FxHashMap<_, _> = all.iter().map(|&output| (output, false)).collect();
    guarded.for_each(|output| _ = outputs.entry(output).and_modify(|it| *it = true));
    outputs
}

pub(super) fn kernels(mut dag: Dag, options: &Options) -> Result<Work> {
    if let Some(origin) = dag.hosts().filter(|_| dag.is_segmented).find_map(|(id, _)| dag[id].origins.first())
    {
        let message = "it runs on the host between kernels, so the program has no one list of kernels to give or export";
        return Err(origin.blame(error!(Unsupported, "{message}")));
    }
    ensure!(
        !dag.is_segmented,
        Unsupported,
        "a program in segments has no one list of kernels to give or export"
    );
    dag.env = options.env.clone();
    let dag = optimize(quantized(dag, options)?, options.fuse, &evaluator(options))?;
    let mut work = fuse(&dag, options.precision, options.fuse);
    donate(&mut work, &dag.states);
    Ok(work)
}

/// The graph optimised as far as it can be with the primitives that users build.
pub(super) fn primitives(dag: Dag, options: &Options) -> Result<Dag> {
    optimize_primitives(quantized(dag, options)?, options.fuse, &evaluator(options))
}

fn quantized(mut dag: Dag, options: &Options) -> Result<Dag> {
    let Some(quantization) = options.quantization else { return Ok(dag) };
    dag.ids().for_each(|id| dag.set_original(id, id));
    compress(&dag, quantization, &evaluator(options))
}

pub(super) fn cuda_plan(dag: Dag, options: &Options) -> Result<Plan> {
    schedule(kernels(dag, options)?, Concurrency::Streams(CUDA_STREAMS))
}

fn concurrency(device: &Device) -> Concurrency {
    if let DeviceKind::Cuda(_) = device.0 { Concurrency::Streams(CUDA_STREAMS) } else { Concurrency::Loops }
}

fn prepare(plan: Plan, device: &Device, options: &Options) -> Result<Engine> {
    let executable = match &device.0 {
        DeviceKind::Cuda(gpu) => cuda::compile(plan, *gpu, &options.env, options.tune),
        _ => cpu::compile(plan, cpu::Settings { threads: options.threads, winograd: options.winograd }),
    };
    executable.map(Engine::Kernels)
}

/// Computes the outputs of a graph of constants on the CPU, in full precision.
fn evaluator(options: &Options) -> Evaluate {
    let options = Options { threads: options.threads, ..Options::new().winograd(false) };
    Arc::new(move |dag| {
        let (device, source) = (Device::cpu(), Source::new(Dag::default(), options.clone())?);
        let plan = schedule(fuse(dag, options.precision, true), concurrency(&device))?;
        let (signature, engine) = (Signature::of(dag, &options.env)?, prepare(plan, &device, &options)?);
        Ok(Program::from(Compiled::new(&device, source, signature, engine)).run(())?.tensors.into_vec())
    })
}

/// The nodes of `dag` that kernels store outside loops, in the order of the kernels.
pub(super) fn stored_values(
    dag: &Dag,
    device: &Device,
    options: &Options,
) -> Result<Vec<(NodeId, KernelInfo)>> {
    let plan = schedule(kernels(dag.clone(), options)?, concurrency(device))?;
    let stored = describe(&plan, false).into_iter().flat_map(|kernel| {
        plan.work.launches[kernel.launch].notes.originals.iter().map(move |&id| (id, kernel.clone()))
    });
    Ok(stored.filter(|(id, _)| dag[*id].scopes.is_empty()).collect())
}
