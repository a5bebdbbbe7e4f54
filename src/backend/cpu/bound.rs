//! A plan bound to one set of sizes: its kernels tiled, its arguments placed, and the walk over its tasks.

use std::sync::Arc;
use std::time::Instant;

use fusegraph_codegen::ir::{Atom, Index, Kernel, Op, Skeleton};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::attention::Attention;
use super::context::{Failure, Fault};
use super::contract::{self, Prepacked};
use super::nest::{self, Nest};
use super::{Context, Machine, Needs, Runnable, Scratch, Weights};
use crate::backend::Stopwatch;
use crate::error::Result;
use crate::fuse::{Home, Motion};
use crate::schedule::{Plan, Step, Task};
use crate::tensor::Sizes;

/// A loop whose step has fewer multiply-adds than this gains little from more than one thread.
const LIGHT_STEP: usize = 4 << 20;

pub(super) struct Bound {
    actions: Vec<Action>,
    threads: usize,
    /// The workspace is the plan's buffers, then the kernels' shared memory, then each thread's scratch.
    buffer_bytes: usize,
    shared_bytes: usize,
    scratch_bytes: usize,
}

enum Action {
    /// With its number in the plan.
    Launch(usize, Arc<dyn Runnable>, Vec<Pointer>),
    Loop {
        scope: usize,
        steps: usize,
        body: Vec<Action>,
    },
    /// Independent loops, each on a thread of its own.
    Together(Vec<Action>),
}

/// An argument of a launch.
struct Pointer {
    base: Base,
    /// For each loop that moves it: the scope, and the stride in bytes.
    cursors: SmallVec<[(usize, isize, Motion); 1]>,
}

enum Base {
    Input(usize),
    Output(usize),
    Workspace(usize),
    Constant(*const u8),
}

// SAFETY: a constant is never written, and lives as long as the program.
unsafe impl Send for Base {}
// SAFETY: as above.
unsafe impl Sync for Base {}

/// Where one run's tensors are, and where its times go.
struct Addresses<'a> {
    inputs: &'a [*mut u8],
    outputs: &'a [*mut u8],
    workspace: *mut u8,
    stopwatch: Option<&'a Stopwatch>,
}

// SAFETY: the plan lets tasks run side by side only if neither writes what the other touches.
unsafe impl Sync for Addresses<'_> {}

/// The step that each enclosing loop is at, by scope.
type Steps = SmallVec<[(usize, usize); 4]>;

impl Bound {
    pub fn new(plan: &Plan, weights: &Weights, machine: Machine, sizes: &Sizes) -> Result<Self> {
        let workspace = plan.workspace(sizes)?;
        let offsets = workspace.offsets;
        let mut binder = Binder { plan, weights, machine, sizes, offsets, kernels: FxHashMap::default() };
        let mut actions = Vec::with_capacity(plan.tasks.len());
        let mut next = 0;
        while next < plan.tasks.len() {
            let tasks = &plan.tasks[next..][..independent_loops(&plan.tasks, next).max(1)];
            next += tasks.len();
            let group = binder.bind_all(tasks.iter().map(|task| &task.step))?;
            let is_light = |action: &Action| action.needs().work < LIGHT_STEP;
            if group.len() > 1 && (machine.threads == group.len() || group.iter().all(is_light)) {
                actions.push(Action::Together(group));
            } else {
                actions.extend(group);
            }
        }
        let needs = total_needs(&actions);
        Ok(Self {
            actions,
            threads: machine.threads,
            buffer_bytes: workspace.bytes,
            shared_bytes: Scratch::bytes::<u8>(needs.shared),
            scratch_bytes: Scratch::bytes::<u8>(needs.scratch),
        })
    }

    pub fn workspace_bytes(&self) -> usize {
        let scratch = self.scratch_bytes.saturating_mul(self.threads);
        self.buffer_bytes.saturating_add(self.shared_bytes).saturating_add(scratch)
    }

    /// # Safety
    /// The inputs and outputs have the sizes that the plan was bound to, and its weights are alive.
    /// The workspace is large enough, and starts on a cache line.
    pub unsafe fn run(
        &self,
        inputs: &[*mut u8],
        outputs: &[*mut u8],
        workspace: &mut [u8],
        stopwatch: Option<&Stopwatch>,
    ) -> Result<(), Fault> {
        let addresses = Addresses { inputs, outputs, workspace: workspace.as_mut_ptr(), stopwatch };
        let shared = addresses.workspace.wrapping_add(self.buffer_bytes);
        let context = Context {
            buffers: &[],
            shared,
            threads: self.threads,
            scratch: shared.wrapping_add(self.shared_bytes),
            scratch_bytes: self.scratch_bytes,
            launch: 0,
            failure: &Failure::default(),
        };
        for action in &self.actions {
            // SAFETY: the caller's promise.
            unsafe { action.run(&addresses, &context, &mut Steps::new()) };
            context.failure.check()?;
        }
        Ok(())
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

fn total_needs(actions: &[Action]) -> Needs {
    actions.iter().map(Action::needs).fold(Needs::default(), Needs::then)
}

impl Action {
    /// Of a loop, the needs of one step.
    fn needs(&self) -> Needs {
        match self {
            Self::Launch(_, kernel, _) => kernel.needs(),
            Self::Loop { body, .. } => total_needs(body),
            Self::Together(loops) => {
                let Needs { scratch, shared, work } = total_needs(loops);
                Needs { scratch: Scratch::bytes::<u8>(shared) + scratch, shared: 0, work }
            }
        }
    }

    /// # Safety
    /// As [`Bound::run`].
    unsafe fn run(&self, addresses: &Addresses<'_>, context: &Context<'_>, at: &mut Steps) {
        match self {
            Self::Launch(launch, kernel, pointers) => {
                let started = addresses.stopwatch.map(|stopwatch| (stopwatch, Instant::now()));
                let buffers: SmallVec<[_; 16]> =
                    pointers.iter().map(|pointer| pointer.get(addresses, at)).collect();
                // SAFETY: the caller's promise; the plan gives each kernel the buffers that it was lowered for.
                unsafe { kernel.run(&Context { buffers: &buffers, launch: *launch, ..*context }) };
                if let Some((stopwatch, start)) = started {
                    stopwatch.add(*launch, start.elapsed());
                }
            }
            Self::Loop { scope, steps, body } => {
                for step in 0..*steps {
                    at.push((*scope, step));

                    // SAFETY: the caller's promise.
                    body.iter().for_each(|action| unsafe { action.run(addresses, context, at) });
                    at.pop();
                }
            }
            Self::Together(loops) => context.split(loops.len(), 1, &|range, scratch| {
                let context = context.alone(scratch, total_needs(loops).shared);
                // SAFETY: the caller's promise; the loops are independent.
                loops[range]
                    .iter()
                    .for_each(|action| unsafe { action.run(addresses, &context, &mut Steps::new()) });
            }),
        }
    }
}

impl Pointer {
    fn get(&self, addresses: &Addresses<'_>, at: &Steps) -> *mut u8 {
        let base = match self.base {
            Base::Input(input) => addresses.inputs[input],
            Base::Output(output) => addresses.outputs[output],
            Base::Workspace(offset) => addresses.workspace.wrapping_add(offset),
            Base::Constant(start) => start.cast_mut(),
        };
        self.cursors.iter().fold(base, |pointer, &(scope, stride, motion)| {
            let step = at.iter().find(|(other, _)| *other == scope).map_or(0, |&(_, step)| step);
            pointer.wrapping_offset(stride * motion.position(step) as isize)
        })
    }
}

/// A kernel's number, its arguments, whether its weight is packed, and which weight if it is in Winograd's form.
type Key = (usize, Vec<i64>, bool, Option<usize>);

struct Binder<'a> {
    plan: &'a Plan,
    weights: &'a Weights,
    machine: Machine,
    sizes: &'a Sizes,
    offsets: Vec<usize>,
    /// `None` for a kernel that has nothing to do.
    kernels: FxHashMap<Key, Option<Arc<dyn Runnable>>>,
}

impl Binder<'_> {
    fn bind_all<'s>(&mut self, steps: impl Iterator<Item = &'s Step>) -> Result<Vec<Action>> {
        steps.filter_map(|step| self.bind(step).transpose()).collect()
    }

    fn bind(&mut self, step: &Step) -> Result<Option<Action>> {
        let work = &self.plan.work;
        let index = match *step {
            Step::Launch(index) => index,
            Step::Loop(scope, ref body) => {
                let steps = self.sizes.count(work.loops[scope].steps)?;
                return Ok(Some(Action::Loop { scope, steps, body: self.bind_all(body.iter())? }));
            }
        };
        let (launch, weight) = (&work.launches[index], self.weights.of(index));
        let packed = weight.map(|weight| self.weights.get(weight));
        let params = launch.params.iter().map(|&param| self.sizes.eval(param)).collect::<Result<_>>()?;
        let is_winograd = packed.is_some_and(|(form, _)| form.winograd.is_some());
        let key = (launch.kernel, params, packed.is_some(), weight.filter(|_| is_winograd));
        let kernel = self.kernels.entry(key).or_insert_with_key(|(kernel, params, ..)| {
            runnable(work.kernels[*kernel].bind(params), packed.map(|(form, _)| form), self.machine)
        });
        let Some(kernel) = kernel.clone() else { return Ok(None) };

        let mut pointers = Vec::with_capacity(launch.arguments.len());
        for (argument, formal) in launch.arguments.iter().zip(&work.kernels[launch.kernel].buffers) {
            let buffer = &work.buffers[argument.buffer];
            let base = match (packed.filter(|_| formal.packable), &buffer.home) {
                (Some((_, start)), _) => Base::Constant(start),
                (None, Home::Constant(tensor)) => Base::Constant(tensor.bytes()?.as_ptr()),
                (None, Home::Input(input)) => Base::Input(*input),
                (None, Home::Output(output)) => Base::Output(*output),
                (None, Home::Workspace) => Base::Workspace(self.offsets[argument.buffer]),
            };
            let cursors = argument.cursors.iter().map(|cursor| {
                Ok((
                    cursor.scope,
                    self.sizes.eval(cursor.stride * buffer.dtype.size())? as isize,
                    cursor.motion,
                ))
            });
            pointers.push(Pointer { base, cursors: cursors.collect::<Result<_>>()? });
        }
        Ok(Some(Action::Launch(index, kernel, pointers)))
    }
}

fn runnable(
    mut kernel: Kernel<i64>,
    packed: Option<&Prepacked>,
    machine: Machine,
) -> Option<Arc<dyn Runnable>> {
    if nest::is_idle(&kernel) {
        return None;
    }
    // Terms that turn out to be 0 would hide that a value is uniform.
    let prune = |index: &mut Index<i64>| {
        let is_single = |atom| matches!(atom, Atom::Axis(axis) if kernel.axes[axis].extent == 1);
        index
            .terms
            .retain(|&(atom, stride)| !is_single(atom) && (stride != 0 || matches!(atom, Atom::Value(_))));
    };
    kernel.stores.iter_mut().for_each(|store| prune(&mut store.target.index));
    for inst in &mut kernel.body {
        match &mut inst.op {
            Op::Load { source, .. } => prune(&mut source.index),
            Op::Position(index) | Op::Quotient(index, _) | Op::Within(index, _) => prune(index),
            _ => {}
        }
    }
    Some(match &kernel.skeleton {
        Skeleton::Contract(product) => contract::bind(&kernel, product, packed, machine),
        Skeleton::Attention(attention) => Arc::new(Attention::new(&kernel, attention, machine)),
        _ => Arc::new(Nest::new(&kernel, machine)),
    })
}
