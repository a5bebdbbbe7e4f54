//! What a program's kernels are, for people.

use std::fmt;

use crate::backend::cuda;
use crate::error::Result;
use crate::schedule::{Plan, Step};
use crate::tensor::Sizes;

/// The kernels of a [`Program`](crate::Program). It prints as a table.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Explanation {
    /// The device or CUDA architecture that the kernels are for.
    pub target: String,
    /// One entry for each fused group, in the order that they are launched.
    pub kernels: Vec<KernelInfo>,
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
    /// The type and shape of each value that it stores.
    pub results: Vec<String>,
    /// The stream that it runs on.
    pub stream: usize,
    /// How many scans it runs inside.
    pub loop_depth: usize,
    /// Why fusion went no further.
    pub cut: &'static str,
    /// For a CUDA target, the registers that each thread uses.
    pub registers: Option<u32>,
    /// For a CUDA target, the bytes that each thread spills.
    pub spill_bytes: Option<u32>,
    /// For a CUDA target, its CUDA C++.
    pub source: Option<String>,
}

/// Each launch of a plan in order, with its number in the plan.
pub(super) fn describe(plan: &Plan) -> Vec<(usize, KernelInfo)> {
    let mut kernels = Vec::new();
    let mut pending: Vec<_> = plan.tasks.iter().rev().map(|task| (&task.step, task.stream, 0)).collect();
    while let Some((step, stream, loop_depth)) = pending.pop() {
        match step {
            Step::Loop(_, body) => {
                pending.extend(body.iter().rev().map(|step| (step, stream, loop_depth + 1)))
            }
            Step::Launch(number) => {
                let launch = &plan.work.launches[*number];
                let kind = plan.work.kernels[launch.kernel].skeleton.name();
                let info = KernelInfo {
                    name: format!("{kind}_{}", kernels.len()),
                    kind,
                    ops: launch.notes.ops.iter().map(|op| op.to_string()).collect(),
                    results: launch.notes.results.clone(),
                    stream,
                    loop_depth,
                    cut: launch.notes.cut,
                    registers: None,
                    spill_bytes: None,
                    source: None,
                };
                kernels.push((*number, info));
            }
        }
    }
    kernels
}

impl Explanation {
    pub(super) fn of(plan: &Plan, target: String) -> Self {
        Self { target, kernels: describe(plan).into_iter().map(|(_, info)| info).collect() }
    }

    /// Explains a plan for a CUDA architecture, with what NVRTC says of each kernel.
    pub(super) fn for_target(plan: &Plan, target: &str, sizes: &Sizes) -> Result<Self> {
        let code = cuda::inspect(plan, target, sizes)?;
        let kernels = describe(plan).into_iter().map(|(launch, info)| KernelInfo {
            registers: Some(code[launch].registers),
            spill_bytes: Some(code[launch].spill_bytes),
            source: Some(code[launch].source.clone()),
            ..info
        });
        Ok(Self { target: target.to_owned(), kernels: kernels.collect() })
    }
}

impl fmt::Display for KernelInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = format!("{}{}", "| ".repeat(self.loop_depth), self.name);
        let ops = if self.ops.is_empty() { "copy".to_owned() } else { self.ops.join(" + ") };
        // Names come from model files, and must not steer a terminal.
        let work = format!("{ops} -> {}", self.results.join(", ")).replace(char::is_control, "\u{fffd}");
        write!(f, "{name:14} stream {}  {work}  ({})", self.stream, self.cut)?;
        match (self.registers, self.spill_bytes) {
            (Some(registers), Some(spilled)) => write!(f, "  {registers} registers, {spilled} bytes spilled"),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kernels.iter().try_for_each(|kernel| writeln!(f, "{kernel}"))?;
        let plural = if self.kernels.len() == 1 { "" } else { "s" };
        write!(f, "{} kernel{plural} for {}", self.kernels.len(), self.target)
    }
}
