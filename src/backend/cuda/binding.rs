//! A plan at one set of sizes: every launch's function, grid and arguments, and the layout of a
//! run's memory.

use smallvec::SmallVec;

use super::CudaExecutable;
use crate::device::cuda::{Address, Function};
use crate::error::{Result, ensure, error};
use crate::fuse::{Home, Motion};
use crate::schedule::{SLOT_ALIGNMENT, Step};
use crate::tensor::Sizes;

pub(super) struct Binding {
    pub sizes: Sizes,
    pub launches: Vec<BoundLaunch>,
    /// The steps of each loop.
    pub steps: Vec<usize>,
    /// How many kernels a run launches, counting every step of every loop.
    pub launch_count: usize,
    /// Where the flags that kernels raise on a bad index are in the workspace, if any can: one for each stream.
    pub failure_flag: Option<usize>,
    /// Where each stream's scratch memory is in the workspace.
    pub scratch: Vec<usize>,
    /// The bytes of each input, by its number. One that no kernel reads may be missing.
    pub input_bytes: Vec<usize>,
    pub workspace_bytes: usize,
}

pub(super) struct BoundLaunch {
    pub function: Function,
    pub blocks: u32,
    pub threads: u32,
    pub passes: u32,
    pub pointers: Vec<Pointer>,
    pub params: Vec<i64>,
    pub can_fail: bool,
}

pub(super) struct Pointer {
    pub base: Base,
    /// For each loop that moves it: the loop, how it moves, and its stride in bytes.
    pub cursors: SmallVec<[(usize, Motion, i64); 1]>,
}

#[derive(Clone, Copy)]
pub(super) enum Base {
    Input(usize),
    Output(usize),
    /// An offset into the run's workspace.
    Workspace(usize),
    Fixed(Address),
}

/// Sets `bytes` aside after the first `end` bytes of a workspace, and returns where.
pub(super) fn reserve(end: &mut usize, bytes: usize) -> Result<usize> {
    let next = bytes.checked_next_multiple_of(SLOT_ALIGNMENT).and_then(|bytes| end.checked_add(bytes));
    Ok(std::mem::replace(end, next.ok_or_else(|| error!(OutOfMemory, "the workspace is too large"))?))
}

impl Binding {
    pub fn new(executable: &CudaExecutable, sizes: &Sizes) -> Result<Self> {
        let CudaExecutable { plan, kernels, functions, weights, .. } = executable;
        let (work, mut workspace) = (&plan.work, plan.workspace(sizes)?);
        let uses = kernels.uses(work, sizes)?;
        let functions = functions.get(kernels, &uses)?;

        let (mut launches, mut scratch_bytes) = (Vec::new(), 0);
        for (number, (used, function)) in uses.into_iter().zip(functions).enumerate() {
            let mut pointers = Vec::new();
            for (place, argument) in work.launches[number].arguments.iter().enumerate() {
                let buffer = &work.buffers[argument.buffer];
                let base = match (weights.address(number, place), &buffer.home) {
                    (Some(address), _) => Base::Fixed(address),
                    (_, &Home::Input(input)) => Base::Input(input),
                    (_, &Home::Output(output)) => Base::Output(output),
                    _ => Base::Workspace(workspace.offsets[argument.buffer]),
                };
                let cursors = argument.cursors.iter().map(|cursor| {
                    Ok((cursor.scope, cursor.motion, sizes.eval(cursor.stride * buffer.dtype.size())?))
                });
                pointers.push(Pointer { base, cursors: cursors.collect::<Result<_>>()? });
            }
            let geometry = &kernels.recipes[used.form.kernel].choices[used.form.variant.choice].geometry;
            let blocks = geometry.blocks.get(&used.params);
            ensure!(
                blocks <= i32::MAX.into(),
                Unsupported,
                "a kernel needs {blocks} blocks, more than a GPU runs"
            );
            scratch_bytes = scratch_bytes.max(blocks as usize * geometry.scratch_per_block);
            launches.push(BoundLaunch {
                function,
                blocks: blocks as u32,
                threads: geometry.threads,
                passes: geometry.passes,
                pointers,
                params: used.params,
                can_fail: work.kernels[used.form.kernel].can_fail(),
            });
        }

        let mut input_bytes = Vec::new();
        for buffer in &work.buffers {
            if let Home::Input(input) = buffer.home {
                input_bytes.resize(input_bytes.len().max(input + 1), 0);
                input_bytes[input] = sizes.count(buffer.bytes())?;
            }
        }
        let steps = work.loops.iter().map(|scan| sizes.count(scan.steps)).collect::<Result<Vec<_>>>()?;
        let can_fail = launches.iter().any(|launch| launch.can_fail);
        let end = &mut workspace.bytes;
        Ok(Self {
            sizes: sizes.clone(),
            launch_count: plan
                .tasks
                .iter()
                .map(|task| count(&task.step, &steps))
                .fold(0, usize::saturating_add),
            failure_flag: can_fail.then(|| reserve(end, plan.streams * size_of::<u32>())).transpose()?,
            scratch: (0..plan.streams).map(|_| reserve(end, scratch_bytes)).collect::<Result<_>>()?,
            workspace_bytes: *end,
            launches,
            steps,
            input_bytes,
        })
    }
}

fn count(step: &Step, steps: &[usize]) -> usize {
    match step {
        Step::Launch(_) => 1,
        Step::Loop(scope, body) => body
            .iter()
            .map(|step| count(step, steps))
            .fold(0, usize::saturating_add)
            .saturating_mul(steps[*scope]),
    }
}
