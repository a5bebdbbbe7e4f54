//! The loop nest of pointwise, reduction, scatter, prefix-sum and top-k kernels. It moves a tile over the
//! kernel's axes, and runs the [tile interpreter](super::tile) on each.

use std::ops::Range;

use fusegraph_codegen::ir::{Access, AxisSet, Kernel, KernelKind, Op, Role, Store, Value};
use smallvec::SmallVec;

use super::simd::{self, MAX_LANES};
use super::tile::{Builder, Frame, Program, Sequence, Tiling};
use super::tiling::{accesses, choose_tiling};
use super::{Context, Machine, Needs, Runnable};

/// A kernel with this many points streams from memory, so it prefetches each tile while it works on the one before.
const STREAMING: usize = 256 << 10;
/// The operations on a point that make a task worth handing to another thread.
const TASK_WORK: usize = 48 << 10;

/// A loop over an axis, a tile at a time.
#[derive(Clone, Copy)]
struct Level {
    axis: usize,
    extent: usize,
    step: usize,
}

impl Level {
    fn tiles(&self) -> usize {
        self.extent.div_ceil(self.step)
    }
}

/// One pass over the `Inner` axes.
struct Pass {
    before: Sequence,
    each: Sequence,
}

pub(super) struct Nest {
    program: Program,
    tiling: Tiling,
    outer: Vec<Level>,
    inner: Vec<Level>,
    /// What does not vary along the last outer loop.
    hoisted: Sequence,
    passes: Vec<Pass>,
    /// What follows the passes. If a tile holds whole rows, that is everything.
    last: Sequence,
    tiles_per_task: usize,
    /// Whether its stores bypass the caches.
    streams: bool,
}

fn tiles(levels: &[Level]) -> usize {
    levels.iter().map(Level::tiles).product()
}

/// The values that a store needs.
pub(super) fn roots(store: &Store<i64>) -> impl Iterator<Item = Value> {
    store.target.index.values().chain([store.value])
}

/// Roughly the bytes that an access touches.
fn footprint(kernel: &Kernel<i64>, access: &Access<i64>) -> usize {
    let axes = kernel.axes.iter().enumerate().filter(|&(axis, _)| access.index.stride(axis).is_some());
    let size = kernel.buffers[access.buffer].dtype.size();
    axes.fold(size, |bytes, (_, axis)| bytes.saturating_mul(axis.extent.max(0) as usize))
}

impl Nest {
    pub fn new(kernel: &Kernel<i64>, machine: Machine) -> Self {
        let tiling = choose_tiling(kernel, machine.threads);
        let gathers = kernel.kind == KernelKind::Pointwise
            && accesses(kernel).any(|it| {
                it.index.values().next().is_some()
                    && tiling.lane_axis.is_some_and(|axis| it.index.stride(axis).is_none())
            });
        let levels = |role| -> Vec<Level> {
            let level = |axis: usize| {
                let step = match Some(axis) {
                    axis if axis == tiling.lane_axis => tiling.width,
                    axis if axis == tiling.row_axis => tiling.rows,
                    _ => 1,
                };
                Level { axis, extent: kernel.axes[axis].extent as usize, step }
            };
            let mut levels: Vec<Level> = kernel.axes_with(role).map(level).collect();
            // Loops that make a single trip go outermost, where they cost least.
            // What computes indices along the lanes is hoisted out of the rows, so those go innermost.
            let is_row = |level: &Level| gathers && Some(level.axis) == tiling.row_axis;
            levels.sort_by_key(|level| (level.tiles() > 1, is_row(level)));
            levels
        };
        let (outer, inner) = (levels(Role::Outer), levels(Role::Inner));
        let variation = kernel.variation();
        let mut builder = Builder::new(kernel, machine.simd, tiling);
        // What is stored would be out of the caches before anything could use it.
        let bytes = accesses(kernel).map(|access| footprint(kernel, access)).fold(0, usize::saturating_add);
        let old_values: Vec<Value> = kernel.in_place_loads().collect();
        let streams = bytes >= machine.caches.last && tiling.width >= 8 * MAX_LANES && old_values.is_empty();
        let hoisted = builder.sequence();
        let mut passes = Vec::new();
        let last;
        if tiles(&inner) == 1 && kernel.kind != KernelKind::CumSum {
            let hoists_old =
                |level: &Level| old_values.iter().any(|it| !variation[it.0].contains(level.axis));
            if let Some(fastest) = outer.last().filter(|level| !hoists_old(level)) {
                let needed = builder.missing(kernel.stores.iter().flat_map(roots));
                for value in needed.into_iter().filter(|value| !variation[value.0].contains(fastest.axis)) {
                    builder.value(value);
                }
            }
            // A load is a view of memory, so what the tile writes over is copied first, in a pass of its own.
            if !old_values.is_empty() {
                let before = builder.sequence();
                old_values.iter().for_each(|&value| builder.snapshot(value));
                passes.push(Pass { before, each: builder.sequence() });
            }
            last = builder.sequence();
            if let Some(fastest) =
                outer.last().filter(|_| tiles(&outer) * tiling.rows * tiling.width >= STREAMING)
            {
                let is_fetched = |access: &&Access<i64>| !streams || !kernel.buffers[access.buffer].written;
                accesses(kernel)
                    .filter(is_fetched)
                    .for_each(|access| builder.prefetch(access, fastest.axis, fastest.step));
            }
            kernel.stores.iter().for_each(|store| builder.store(store));
        } else {
            (passes, last) = compile_passes(kernel, &mut builder, &variation, tiles(&inner));
        }
        let mut program = builder.finish();
        if streams {
            program.stream();
        }
        let work = program.cost(tiling.rows, tiling.width) * tiles(&inner);
        let tiles_per_task = TASK_WORK.div_ceil(work.max(1));
        Self { program, tiling, outer, inner, hoisted, passes, last, tiles_per_task, streams }
    }

    /// Moves the frame to this point along one axis.
    fn seek(&self, frame: &mut Frame<'_>, level: &Level, position: usize) {
        frame.position[level.axis] = position as i64;
        if Some(level.axis) == self.tiling.lane_axis {
            frame.width = level.step.min(level.extent - position);
        } else if Some(level.axis) == self.tiling.row_axis {
            frame.rows = level.step.min(level.extent - position);
        }
    }

    /// Moves the frame to the next tile, or back to the first. Returns whether only the last loop moved.
    fn advance(&self, frame: &mut Frame<'_>, levels: &[Level]) -> bool {
        for (depth, level) in levels.iter().rev().enumerate() {
            let next = frame.position[level.axis] as usize + level.step;
            self.seek(frame, level, if next < level.extent { next } else { 0 });
            if next < level.extent {
                return depth == 0;
            }
        }
        false
    }

    /// # Safety
    /// As [`Runnable::run`], and no other thread runs these tiles.
    unsafe fn run_tiles(&self, frame: &mut Frame<'_>, range: Range<usize>) {
        let mut rest = range.start;
        for level in self.outer.iter().rev() {
            self.seek(frame, level, rest % level.tiles() * level.step);
            rest /= level.tiles();
        }
        let inner_tiles = tiles(&self.inner);
        self.inner.iter().filter(|_| inner_tiles > 0).for_each(|level| self.seek(frame, level, 0));
        let mut hoisted_hold = false;
        for _ in range {
            // SAFETY: the loops keep the tile within the axes, and run the sequences in the order compiled.
            unsafe {
                if !hoisted_hold {
                    frame.run(self.hoisted);
                }
                for pass in &self.passes {
                    frame.run(pass.before);
                    for _ in 0..inner_tiles {
                        frame.run(pass.each);
                        self.advance(frame, &self.inner);
                    }
                }
                frame.run(self.last);
            }
            hoisted_hold = self.advance(frame, &self.outer);
        }
    }
}

impl Runnable for Nest {
    fn needs(&self) -> Needs {
        let work = (tiles(&self.outer) / self.tiles_per_task).saturating_mul(TASK_WORK);
        Needs { scratch: self.program.scratch_bytes(), shared: 0, work }
    }

    unsafe fn run(&self, context: &Context<'_>) {
        context.split(tiles(&self.outer), self.tiles_per_task, &|range, mut scratch| {
            let mut frame = Frame::new(&self.program, context, &mut scratch);
            // SAFETY: the caller's promise; the ranges are disjoint.
            unsafe { self.run_tiles(&mut frame, range) };
            if self.streams {
                simd::end_streaming();
            }
        });
    }
}

/// Whether a kernel has no point to store at.
pub(super) fn is_idle(kernel: &Kernel<i64>) -> bool {
    let reduces = kernel.stores.iter().any(|store| store.per_row);
    let summed =
        |role| matches!(role, Role::Tap | Role::Depth | Role::Key) || (role == Role::Inner && reduces);
    kernel.axes.iter().any(|axis| axis.extent <= 0 && !summed(axis.role))
        || matches!(kernel.kind, KernelKind::TopK { count: 0, .. })
}

/// Compiles a kernel whose rows take `tiles` tiles: a pass for each stage of reductions, and then what is left.
fn compile_passes(
    kernel: &Kernel<i64>,
    builder: &mut Builder<'_>,
    variation: &[AxisSet],
    tiles: usize,
) -> (Vec<Pass>, Sequence) {
    let inner: AxisSet = kernel.axes_with(Role::Inner).collect();
    let varies = |value: Value| variation[value.0].intersects(inner);
    let stages = kernel.stages();
    let store_stage = |store: &Store<i64>| roots(store).map(|value| stages[value.0]).max().unwrap_or(0);
    let mut reductions = builder.missing(kernel.stores.iter().flat_map(roots));
    reductions.retain(|value| matches!(kernel.body[value.0].op, Op::Reduce(..)));

    let mut passes = Vec::new();
    let mut before = builder.sequence();
    if kernel.kind == KernelKind::CumSum {
        builder.begin_running_sum();
    }
    for stage in 0..=stages.iter().copied().max().unwrap_or(0) {
        let reductions = || reductions.iter().copied().filter(|value| stages[value.0] == stage + 1);
        let stores = || kernel.stores.iter().filter(|store| !store.per_row && store_stage(store) == stage);
        if reductions().next().is_none() && stores().next().is_none() {
            continue;
        }
        let operands = reductions().flat_map(|value| kernel.body[value.0].op.operands());
        // With no tile in a row there may be no element to load, so nothing is hoisted.
        for value in builder.missing(operands.chain(stores().flat_map(roots))) {
            if tiles > 0 && !varies(value) {
                builder.value(value);
            }
        }
        let totals: SmallVec<[_; 2]> = reductions().map(|value| builder.begin(value, tiles)).collect();
        passes.push(Pass { before, each: builder.sequence() });
        if tiles > 0 {
            totals.iter().for_each(|total| builder.accumulate(total));
            stores().for_each(|store| builder.store(store));
        }
        builder.forget(varies);
        before = builder.sequence();
        totals.into_iter().for_each(|total| builder.end(total));
    }
    kernel.stores.iter().filter(|store| store.per_row).for_each(|store| builder.store(store));
    (passes, before)
}
