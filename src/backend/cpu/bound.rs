//! A plan bound to one set of sizes, with its kernels tiled, and the running of its tasks.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use fusegraph_codegen::ir::{Kernel, KernelKind};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::attention::Attention;
use super::context::{Failure, Fault};
use super::contract::unpacked::Unpacked;
use super::contract::{self, Prepacked};
use super::loops::{Nests, pruned};
use super::{Context, CpuProgram, Machine, Needs, Runnable, Scratch, nest};
use crate::backend::Stopwatch;
use crate::backend::binding::Binding;
use crate::backend::formula::Values;
use crate::backend::plan::Base;
use crate::device::threads;
use crate::error::Result;
use crate::schedule::{Step, Task};
use crate::tensor::Sizes;

/// A loop whose step has fewer multiply-adds than this gains little from more than one thread.
const LIGHT_STEP: usize = 4 << 20;

/// The kernels that make binding worth handing to another thread.
const TASK_KERNELS: usize = 8;

/// `None` for a kernel that has nothing to do. It is set before the [`Bound`] is made.
type BoundKernel = OnceLock<Option<Box<dyn Runnable>>>;

pub(super) struct Bound {
    launches: Binding<BoundKernel>,
    /// The plan's tasks in order, each group with the shared memory of one task. The tasks of a group are independent
    /// loops, and each runs on a thread of its own.
    groups: Vec<(Range<usize>, usize)>,
    threads: usize,
    /// The workspace is the plan's buffers, then the kernels' shared memory, then each thread's scratch.
    shared_bytes: usize,
    scratch_bytes: usize,
}

/// Where one run's tensors are, and where its times go.
struct Run<'a> {
    program: &'a CpuProgram,
    inputs: &'a [*mut u8],
    outputs: &'a [*mut u8],
    workspace: *mut u8,
    stopwatch: Option<&'a Stopwatch>,
}

// SAFETY: the plan lets tasks run side by side only if neither writes what the other touches.
unsafe impl Sync for Run<'_> {}

impl Bound {
    /// Launches that these sizes do not change keep their kernels from `earlier`.
    pub fn new(program: &CpuProgram, sizes: &Sizes, earlier: Option<&Self>) -> Result<Self> {
        let CpuProgram { plan, machine, .. } = program;
        let (values, mut kernels) = (Values::new(&plan.formulas, sizes), FxHashMap::default());
        let bind = |number: usize| -> Result<_> {
            let (launch, kernel) = (&plan.launches[number], program.launches[number].kernel);
            let params = launch.params.iter().map(|&param| values.get(param)).collect::<Result<Vec<_>>>()?;
            let packed = launch.pointers.iter().find_map(|pointer| match plan.buffers[pointer.buffer].base {
                Base::Weight(weight) => Some((weight, program.weights[weight].packed()?)),
                _ => None,
            });
            // Winograd's guard is particular to its weights.
            let key = (kernel, params, packed.map(|(weight, form)| form.winograd.as_ref().map(|_| weight)));
            Ok(Arc::clone(
                &kernels.entry(key).or_insert_with(|| (Arc::default(), packed.map(|(_, form)| form))).0,
            ))
        };
        let launches = Binding::<BoundKernel>::new(plan, &values, earlier.map(|it| &it.launches), bind)?;
        let fresh = Vec::from_iter(kernels);
        threads::run(machine.threads, fresh.len().div_ceil(TASK_KERNELS), &|task, _| {
            for ((kernel, params, _), (bound, packed)) in
                fresh[task * TASK_KERNELS..].iter().take(TASK_KERNELS)
            {
                bound.get_or_init(|| runnable(program.kernels[*kernel].bind(params), *packed, *machine));
            }
        });

        // Of a loop, the needs of one step.
        let needs = |task: &Task| {
            let kernels = task
                .step
                .launches()
                .into_iter()
                .filter_map(|(launch, _)| launches.kernel(launch).get()?.as_ref());
            kernels.map(|kernel| kernel.needs()).fold(Needs::default(), Needs::then)
        };
        let (mut groups, mut total, mut next) = (Vec::new(), Needs::default(), 0);
        while next < plan.tasks.len() {
            let group = next..next + independent_loops(&plan.tasks, next).max(1);
            let each = || plan.tasks[group.clone()].iter().map(needs);
            let Needs { scratch, shared, work } = each().fold(Needs::default(), Needs::then);
            next = group.end;
            if group.len() > 1 && (machine.threads == group.len() || each().all(|it| it.work < LIGHT_STEP)) {
                total =
                    total.then(Needs { scratch: Scratch::bytes::<u8>(shared) + scratch, shared: 0, work });
                groups.push((group, shared));
            } else {
                total = total.then(Needs { scratch, shared, work });
                groups.extend(group.map(|task| (task..task + 1, shared)));
            }
        }
        let [shared_bytes, scratch_bytes] = [total.shared, total.scratch].map(Scratch::bytes::<u8>);
        Ok(Self { launches, groups, threads: machine.threads, shared_bytes, scratch_bytes })
    }

    pub fn workspace_bytes(&self) -> usize {
        let scratch = self.scratch_bytes.saturating_mul(self.threads);
        self.launches.workspace_bytes.saturating_add(self.shared_bytes).saturating_add(scratch)
    }

    /// Runs the tasks, up to the first that fails.
    ///
    /// # Safety
    /// `program` is the one that was bound, and the inputs and outputs have the sizes that it was bound to.
    /// The workspace is large enough, and starts on a cache line.
    pub unsafe fn run(
        &self,
        program: &CpuProgram,
        inputs: &[*mut u8],
        outputs: &[*mut u8],
        workspace: &mut [u8],
        stopwatch: Option<&Stopwatch>,
    ) -> Result<(), Fault> {
        let run = Run { program, inputs, outputs, workspace: workspace.as_mut_ptr(), stopwatch };
        let shared = run.workspace.wrapping_add(self.launches.workspace_bytes);
        let context = Context {
            buffers: &[],
            shared,
            threads: self.threads,
            scratch: shared.wrapping_add(self.shared_bytes),
            scratch_bytes: self.scratch_bytes,
            launch: 0,
            failure: &Failure::default(),
        };
        // SAFETY: the caller's promise, and only independent loops run at once, each with memory of its own.
        let run_task =
            |task: &Task, context: &Context<'_>| unsafe { self.run_step(&task.step, &run, context) };
        for (group, shared) in &self.groups {
            match &program.plan.tasks[group.clone()] {
                [task] => run_task(task, &context),
                loops => context.split(loops.len(), 1, &|range, scratch| {
                    let context = context.alone(scratch, *shared);
                    loops[range].iter().for_each(|task| run_task(task, &context));
                }),
            }
            context.failure.check()?;
        }
        Ok(())
    }

    /// # Safety
    /// As [`Self::run`], and the context has the memory that the step's kernels need.
    unsafe fn run_step(&self, step: &Step, run: &Run<'_>, context: &Context<'_>) {
        let address = |(base, moved): (Base, i64)| {
            let start = match base {
                Base::Input(input) => run.inputs[input],
                Base::Output(output) => run.outputs[output],
                Base::Weight(weight) => run.program.weights[weight].address().cast_mut(),
                Base::Workspace(offset) => run.workspace.wrapping_add(offset),
            };
            start.wrapping_offset(moved as isize)
        };
        let Ok(()) = self.launches.walk::<Infallible>(step, |launch| {
            let Some(Some(kernel)) = launch.kernel().get() else { return Ok(()) };
            let started = run.stopwatch.map(|stopwatch| (stopwatch, Instant::now()));
            let buffers: SmallVec<[_; 16]> = launch.pointers().map(address).collect();
            // SAFETY: the plan gives each kernel the buffers that it was lowered for, and no kernel writes a weight.
            unsafe { kernel.run(&Context { buffers: &buffers, launch: launch.number, ..*context }) };
            started.into_iter().for_each(|(stopwatch, start)| stopwatch.add(launch.number, start.elapsed()));
            Ok(())
        });
    }
}

/// How many tasks from `first` on are loops that may run side by side.
fn independent_loops(tasks: &[Task], first: usize) -> usize {
    let joins = |&index: &usize| {
        let task = &tasks[index];
        matches!(task.step, Step::Loop(..))
            && task.waits.iter().all(|&wait| wait < first)
            && tasks[first..index].iter().all(|other| other.stream != task.stream)
    };
    (first..tasks.len()).take_while(joins).count()
}

fn runnable(kernel: Kernel<i64>, packed: Option<&Prepacked>, machine: Machine) -> Option<Box<dyn Runnable>> {
    if nest::is_idle(&kernel) {
        return None;
    }
    let kernel = pruned(kernel);
    if let KernelKind::Contract(gemm) = &kernel.kind
        && let Some(unpacked) = Unpacked::new(&kernel, gemm, machine)
    {
        return Some(Box::new(unpacked));
    }
    let gemv = match &kernel.kind {
        KernelKind::Contract(gemm) if contract::gemv::suits(&kernel, gemm) => {
            Some(contract::gemv::as_reduction(&kernel, gemm))
        }
        _ => None,
    };
    let kernel = gemv.map_or(kernel, pruned);
    Some(match &kernel.kind {
        KernelKind::Contract(gemm) => contract::bind(&kernel, gemm, packed, machine),
        KernelKind::Attention(attention) => Box::new(Attention::new(&kernel, attention, machine)),
        _ => Box::new(Nests::new(kernel, machine)),
    })
}
