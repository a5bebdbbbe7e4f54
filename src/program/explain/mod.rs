//! What a program's kernels are and what they cost, for people.
//!
//! `cost` and `unfused` give formulas over the named sizes, for the kernels and for the user's ops.
//! `text` and `html` show their values.

mod cost;
mod html;
mod text;
mod unfused;

use std::sync::Arc;
use std::time::Duration;

use cost::{Cost, Footprint, value};
use fusegraph_codegen::cuda::Hardware;
use fusegraph_codegen::ir::{Kernel, Role};
pub(super) use unfused::Unfused;

use crate::backend::cuda;
use crate::device::{Device, DeviceKind};
use crate::error::{Result, error};
use crate::fuse::{Launch, StorageClass};
use crate::schedule::Plan;
use crate::tensor::{Dim, Sizes};

/// The kernels of a [`Program`](crate::Program), and what they cost. It prints as a table.
///
/// ```
/// # use fusegraph::{DType, Device, Graph, Options};
/// let graph = Graph::new();
/// let x = graph.input("x", DType::F32, [graph.dim("length")]);
/// graph.output("y", x.exp().sqrt());
/// let explanation = graph.compile(&Device::cpu(), Options::new())?.explain().at([("length", 1000)])?;
/// assert_eq!((explanation.before_fusion.kernels, explanation.before_fusion.bytes), (2, 16_000));
/// assert_eq!((explanation.after_fusion.kernels, explanation.after_fusion.bytes), (1, 8_000));
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Explanation {
    /// The device or CUDA architecture that the kernels are for.
    pub target: String,
    /// One entry for each fused group, in the order that they are launched.
    pub kernels: Vec<KernelInfo>,
    /// The value of each named size that the figures are for: 64, or as near as its range allows,
    /// until [`at`](Self::at) gives another.
    pub sizes: Vec<(String, usize)>,
    /// What a run would cost if each of the user's ops were one kernel.
    pub before_fusion: Totals,
    /// What a run costs.
    pub after_fusion: Totals,
    /// What a run holds in memory.
    pub memory: MemoryUse,
    formulas: Arc<Formulas>,
}

/// One fused group of ops.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelInfo {
    /// A name that is unique in the program.
    pub name: String,
    /// `map`, `row`, `contract`, `attention`, `scatter` or `sweep`.
    pub kind: &'static str,
    /// The user's ops that it computes.
    pub ops: Vec<String>,
    /// For each of those ops, its line in the user's code or its node in their model.
    pub places: Vec<String>,
    /// The type and shape of each value that it stores.
    pub results: Vec<String>,
    /// The extents of its loops, for people, such as `rows 128, columns 64, depth 512`.
    pub extents: String,
    /// The stream that it runs on.
    pub stream: usize,
    /// How many scans it runs inside.
    pub loop_depth: usize,
    /// Why fusion went no further.
    pub cut: String,
    /// How many times a run launches it: once for each step of the scans that it is in.
    pub launches: u64,
    /// The bytes that those launches read and write, counting an element once in each launch.
    pub bytes: u64,
    /// The floating-point operations of those launches. A multiply-add is two, and a function one.
    pub flops: u64,
    /// From [`Program::profile`](crate::Program::profile), the time that those launches took.
    pub time: Option<Duration>,
    /// For a CUDA target, the registers that each thread uses.
    pub registers: Option<u32>,
    /// For a CUDA target, the bytes that each thread spills.
    pub spill_bytes: Option<u32>,
    /// For a CUDA target, its CUDA C++.
    pub source: Option<String>,
    /// Its number in the plan.
    pub(super) launch: usize,
    cost: Cost,
    /// What it computes and its parameters, from which the page prints source that no target has given.
    code: Option<(Arc<Kernel>, Vec<Dim>)>,
    /// The plan's buffers that it uses, each with whether it is written.
    buffers: Vec<(usize, bool)>,
}

/// The work of one run, summed over its kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// The kernels. One in a scan counts once.
    pub kernels: usize,
    /// As [`KernelInfo::bytes`].
    pub bytes: u64,
    /// As [`KernelInfo::flops`].
    pub flops: u64,
}

/// The bytes that a run's tensors take. A back end adds a little scratch memory and padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The constants, which all runs share.
    pub weights: u64,
    /// The inputs, the outputs and the states.
    pub inputs_and_outputs: u64,
    /// The values between kernels, which take turns in the same memory.
    pub workspace: u64,
    /// All of these together.
    pub peak: u64,
}

/// What the figures of the whole program are worked out from.
#[derive(Debug, Default)]
struct Formulas {
    unfused: Unfused,
    footprint: Footprint,
    terminals: Vec<Terminal>,
    /// `None` if the kernels are for the CPU.
    cuda: Option<Hardware>,
}

/// A buffer of the plan that is one of the program's inputs or outputs.
#[derive(Debug)]
struct Terminal {
    buffer: usize,
    name: Arc<str>,
    /// Its type and shape.
    layout: String,
    is_output: bool,
}

/// Each launch of a plan in order, with no figures yet.
pub(super) fn describe(plan: &Plan, narrows_weights: bool) -> Vec<KernelInfo> {
    let shared: Vec<_> = plan.work.kernels.iter().cloned().map(Arc::new).collect();
    let mut kernels = Vec::new();
    let launches =
        plan.tasks.iter().flat_map(|task| task.step.launches().into_iter().map(|it| (it, task.stream)));
    for ((launch, scopes), stream) in launches {
        let Launch { kernel, arguments, params, notes, .. } = &plan.work.launches[launch];
        let kernel = &shared[*kernel];
        let uses = arguments.iter().zip(&kernel.buffers);
        kernels.push(KernelInfo {
            ops: notes.ops.iter().map(ToString::to_string).collect(),
            places: notes.origins.iter().map(ToString::to_string).collect(),
            results: notes.results.clone(),
            extents: extents(plan, launch),
            stream,
            loop_depth: scopes.len(),
            cut: notes.cut.into(),
            cost: Cost::of(&plan.work, launch, narrows_weights),
            code: Some((kernel.clone(), params.clone())),
            buffers: uses.map(|(argument, formal)| (argument.buffer, formal.written)).collect(),
            ..KernelInfo::new(kernels.len(), launch, kernel.kind.name())
        });
    }
    kernels
}

fn extents(plan: &Plan, launch: usize) -> String {
    let Launch { kernel, params, .. } = &plan.work.launches[launch];
    let roles = plan.work.kernels[*kernel].axes.chunk_by(|a, b| a.role == b.role).map(|axes| {
        let role = match axes[0].role {
            Role::Outer => "points",
            Role::Inner => "along",
            Role::Batch => "batch",
            Role::Row => "rows",
            Role::Column => "columns",
            Role::Key => "keys",
            Role::Tap => "taps",
            Role::Depth => "depth",
        };
        let extents: Vec<_> = axes.iter().map(|axis| axis.extent.get(params).to_string()).collect();
        format!("{role} {}", extents.join(" x "))
    });
    roles.collect::<Vec<_>>().join(", ")
}

impl KernelInfo {
    /// A kernel of which nothing else is known yet. A saved plan may have a kind that this release lacks.
    pub(super) fn new(number: usize, launch: usize, kind: &str) -> Self {
        let kinds = ["map", "row", "contract", "attention", "scatter", "sweep"];
        let kind = kinds.into_iter().find(|known| *known == kind).unwrap_or("kernel");
        Self {
            name: format!("{kind}_{number}"),
            kind,
            ops: Vec::new(),
            places: Vec::new(),
            results: Vec::new(),
            extents: String::new(),
            stream: 0,
            loop_depth: 0,
            cut: String::new(),
            launches: 0,
            bytes: 0,
            flops: 0,
            time: None,
            registers: None,
            spill_bytes: None,
            source: None,
            launch,
            cost: Cost { launches: Dim::ZERO, bytes: Dim::ZERO, flops: Dim::ZERO },
            code: None,
            buffers: Vec::new(),
        }
    }
}

impl Explanation {
    /// This explanation with other kernels for the same graph.
    pub(super) fn with_kernels(self, kernels: impl Iterator<Item = KernelInfo>) -> Self {
        Self { kernels: kernels.collect(), ..self }.evaluated()
    }

    /// This explanation of a host program, with the kernels of its segments. Those in a branch or a loop count once.
    pub(super) fn joined<'p>(mut self, parts: impl Iterator<Item = &'p Self>) -> Self {
        let (mut formulas, mut buffers) = (Formulas { cuda: self.formulas.cuda, ..Formulas::default() }, 0);
        for part in parts {
            let (first_launch, first_buffer) = (self.kernels.len(), buffers);
            for mut kernel in part.kernels.iter().cloned() {
                kernel.name = format!("{}_{}", kernel.kind, self.kernels.len());
                kernel.launch += first_launch;
                for (buffer, _) in &mut kernel.buffers {
                    *buffer += first_buffer;
                    buffers = buffers.max(*buffer + 1);
                }
                self.kernels.push(kernel);
            }
            let new = part.sizes.iter().filter(|(name, _)| self.sizes.iter().all(|known| known.0 != *name));
            self.sizes.extend(new.cloned().collect::<Vec<_>>());
            formulas.unfused.ops.extend(part.formulas.unfused.ops.iter().cloned());
            formulas.footprint.extend(&part.formulas.footprint);
            (self.target, formulas.cuda) = (part.target.clone(), part.formulas.cuda);
        }
        Self { formulas: Arc::new(formulas), ..self }.evaluated()
    }

    /// Explains a plan that was made from the graph that `unfused` describes.
    pub(super) fn of(plan: &Plan, unfused: &Unfused, device: &Device) -> Self {
        let cuda = if let DeviceKind::Cuda(gpu) = device.0 { Some(gpu.hardware()) } else { None };
        Self::new(plan, unfused, device.to_string(), cuda)
    }

    fn new(plan: &Plan, unfused: &Unfused, target: String, cuda: Option<Hardware>) -> Self {
        let terminals = plan.work.buffers.iter().enumerate().filter_map(|(buffer, data)| {
            let ((name, layout), is_output) = match data.class {
                StorageClass::Input(input) => (unfused.inputs[input].clone(), false),
                StorageClass::Output(output) => (unfused.outputs[output].clone(), true),
                _ => return None,
            };
            Some(Terminal { buffer, name, layout, is_output })
        });
        let (terminals, footprint) = (terminals.collect(), Footprint::of(plan, cuda.is_some()));
        let formulas = Arc::new(Formulas { unfused: unfused.clone(), footprint, terminals, cuda });
        Self {
            target,
            kernels: describe(plan, cuda.is_some()),
            sizes: unfused.sizes.clone(),
            formulas,
            ..Self::default()
        }
        .evaluated()
    }

    /// Explains a plan for a CUDA architecture, with what NVRTC says of each kernel.
    pub(super) fn for_target(plan: &Plan, unfused: &Unfused, target: &str, device: &Device) -> Result<Self> {
        let architecture = cuda::architecture(target)?;
        let hardware = cuda::hardware(architecture, device);
        let mut explanation = Self::new(plan, unfused, target.to_owned(), Some(hardware));
        let code = cuda::inspect(plan, architecture, hardware, &explanation.bound_sizes())?;
        for kernel in &mut explanation.kernels {
            let code = &code[kernel.launch];
            (kernel.registers, kernel.spill_bytes) = (Some(code.registers), Some(code.spill_bytes));
            kernel.source = Some(code.source.clone());
        }
        Ok(explanation)
    }

    /// The same kernels, with the figures for other values of some named sizes, and with no times.
    ///
    /// Sources, registers and spills stay those of the variants that suit the first sizes.
    pub fn at(&self, sizes: impl IntoIterator<Item = (impl AsRef<str>, usize)>) -> Result<Self> {
        let mut explanation = self.clone();
        let names: Vec<_> = self.sizes.iter().map(|(name, _)| name).collect();
        for (name, size) in sizes {
            let name = name.as_ref();
            let unknown = || error!(Input, "there is no size {name:?}; the sizes are {names:?}");
            explanation.sizes.iter_mut().find(|known| known.0 == name).ok_or_else(unknown)?.1 = size;
        }
        Ok(explanation.evaluated())
    }

    fn bound_sizes(&self) -> Sizes {
        let sizes = self.sizes.iter();
        sizes.map(|(name, size)| (name.as_str().into(), i64::try_from(*size).unwrap_or(i64::MAX))).collect()
    }

    fn evaluated(mut self) -> Self {
        let sizes = self.bound_sizes();
        for kernel in &mut self.kernels {
            (kernel.launches, kernel.time) = (value(kernel.cost.launches, &sizes), None);
            (kernel.bytes, kernel.flops) = kernel.cost.at(&sizes);
        }
        self.before_fusion = Totals::of(self.formulas.unfused.ops.iter().map(|cost| cost.at(&sizes)));
        self.after_fusion = Totals::of(self.kernels.iter().map(|kernel| (kernel.bytes, kernel.flops)));
        self.memory = self.formulas.footprint.at(&sizes);
        self
    }
}

impl Totals {
    fn of(kernels: impl Iterator<Item = (u64, u64)>) -> Self {
        kernels.fold(Self::default(), |sum, (bytes, flops)| Self {
            kernels: sum.kernels + 1,
            bytes: sum.bytes.saturating_add(bytes),
            flops: sum.flops.saturating_add(flops),
        })
    }
}
