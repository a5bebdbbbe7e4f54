//! The blocked GEMM, after BLIS. With the indirection buffer it is also the implicit-GEMM conv.
//!
//! A task is a range of rows by a range of panels (NC columns). It loops over KC blocks of the sum, and within
//! each over MC blocks of its rows, which the micro-kernel takes MR rows at a time. The order of each sum does not
//! depend on how tasks are cut, so the number of threads does not change the result's bits.

use std::ops::Range;

use super::epilogue::{Epilogue, MC_SUMS};
use super::indirection::Indirection;
use super::micro::{self, MR, MicroArgs, MicroKernel};
use super::register_epilogue::RegisterEpilogue;
use super::{Layout, Multiply, Operands, Problem, Strides, TASK_WORK, Worker, l2_block};
use crate::backend::cpu::context::part;
use crate::backend::cpu::simd::Compiled;
use crate::backend::cpu::tile::View;
use crate::backend::cpu::{Context, Needs, Scratch};

/// The maximum depth of a KC block. Blocking also keeps long sums accurate.
const KC: usize = 1024;
/// The maximum columns and rows of a task.
const MAX_NC: usize = 256;
const MAX_TASK_ROWS: usize = 44 * MR;
/// Up to this many leftover rows of a task join the last MC block.
const MAX_TAIL_ROWS: usize = 2;

/// A range of K: whole segments, or a part of one.
struct KcBlock {
    segments: Range<usize>,
    depth: Range<usize>,
}

pub(super) struct Gemm {
    lhs: Indirection,
    rhs_batch: Strides,
    /// K: the rows of the right operand, over all taps.
    depth: usize,
    columns: usize,
    kc_blocks: Vec<KcBlock>,
    kernel: Compiled<MicroArgs>,
    panel: usize,
    epilogue: Epilogue,
    /// A task is one block of rows by one group of panels.
    blocks: usize,
    groups: usize,
    /// The maximum rows and columns of a task.
    height: usize,
    width: usize,
    /// The rows of an MC block.
    mc: usize,
    /// Whether neighbouring tasks share their columns rather than their rows.
    by_columns: bool,
    /// Whether the left operand is the larger, and too large for L2, so that it is the one to prefetch.
    streams_rows: bool,
}

impl Gemm {
    pub fn new(Problem { kernel, contract, axes, machine }: Problem<'_>, layout: &Layout) -> Self {
        let (lhs, rhs_batch) =
            (Indirection::new(kernel, contract, axes), layout.strides(kernel, &axes.batch));
        let (rows, depth, columns) = (lhs.count(), layout.matrix.rows(), layout.matrix.columns.0);
        let (panel, panels) = (machine.simd.panel(), layout.matrix.panels());
        // The larger operand is read once, and the smaller once for each part of it.
        let by_columns = columns * lhs.segments.len() > rows;

        // With at most MR rows, no part of the right operand is reused.
        let reused = (l2_block(machine) / depth.clamp(1, KC)).min(MAX_NC);
        let fitting = if rows <= MR { MC_SUMS / rows / panel } else { reused / panel };
        let (mut blocks, mut groups) = (rows.div_ceil(MAX_TASK_ROWS), panels.div_ceil(fitting.max(1)));

        // Tasks are cut smaller until the threads get nearly equal shares.
        let is_balanced = |blocks: usize, groups: usize| {
            let tasks = rhs_batch.count() * blocks * groups;
            let is_even = tasks.is_multiple_of(machine.threads)
                && panels % groups == 0
                && (groups == 1 || columns % panel == 0);
            machine.threads == 1 || tasks >= 8 * machine.threads || (is_even && tasks >= 2 * machine.threads)
        };
        while !is_balanced(blocks, groups) && rows / blocks * (columns / groups) * depth > TASK_WORK {
            match (groups < panels, rows / (blocks + 1) >= 2 * MR) {
                (true, can_cut_rows) if by_columns || !can_cut_rows => groups += 1,
                (_, true) => blocks += 1,
                _ => break,
            }
        }
        let (height, width) = (rows.div_ceil(blocks), (panels.div_ceil(groups) * panel).min(columns));
        let mc = (MC_SUMS / width / MR).clamp(1, 16) * MR;
        Self {
            streams_rows: !by_columns && rows.saturating_mul(lhs.pitch()) > machine.caches.second,
            kc_blocks: kc_blocks(lhs.segments.len(), lhs.depth),
            kernel: machine.simd.compiled::<MicroKernel>(),
            epilogue: Epilogue::new(kernel, axes, ((mc + MAX_TAIL_ROWS).min(height), width), machine),
            lhs,
            rhs_batch,
            depth,
            columns,
            panel,
            blocks,
            groups,
            height,
            width,
            mc,
            by_columns,
        }
    }

    /// The maximum length of the indirection buffer of an MC block.
    fn indirection_len(&self) -> usize {
        (self.mc + MAX_TAIL_ROWS).min(self.height) * self.kc_blocks[0].segments.len()
    }

    /// The rows of sums that a thread holds in memory.
    fn held_rows(&self) -> usize {
        match self.kc_blocks.len() {
            1 if self.epilogue.is_direct() => 0,
            1 => self.mc + MAX_TAIL_ROWS,
            _ => self.height,
        }
    }

    /// # Safety
    /// As [`Multiply::run`], and no other thread runs this task.
    unsafe fn run_task(&self, task: usize, operands: Operands, worker: &mut Worker<'_>) {
        let (batch, task) = (task / (self.blocks * self.groups), task % (self.blocks * self.groups));
        let (block, group) = match self.by_columns {
            true => (task % self.blocks, task / self.blocks),
            false => (task / self.groups, task % self.groups),
        };
        let rows = part(self.lhs.count(), self.blocks, block);
        let panels = part(self.columns.div_ceil(self.panel), self.groups, group);
        let columns = panels.start * self.panel..self.columns.min(panels.end * self.panel);
        let rhs = operands
            .rhs
            .wrapping_offset(self.rhs_batch.offset(batch))
            .wrapping_add(columns.start * self.depth);
        let first = self.lhs.cursor(operands.lhs, batch, rows.start);
        let sums = View::floats(worker.sums, columns.len() as isize);
        let epilogue = worker.runner.in_registers(batch, rows.start, columns.start, sums);
        let prefetch_stride =
            if self.by_columns { micro::prefetch_stride(self.panel, rows.len()) } else { 0 };

        for (number, kc_block) in self.kc_blocks.iter().enumerate() {
            let is_last = number + 1 == self.kc_blocks.len();
            let first_row = kc_block.segments.start * self.lhs.depth + kc_block.depth.start;
            let rhs_rows = kc_block.segments.len() * kc_block.depth.len();
            // What follows in memory is for the next KC block or task. Each MR tile prefetches its share.
            let next =
                if prefetch_stride == 0 { 0 } else { (first_row + rhs_rows) * panels.len() * self.panel };
            let mut cursor = first.clone();
            let mut done = 0;
            while done < rows.len() {
                let left = rows.len() - done;
                let height = if left <= self.mc + MAX_TAIL_ROWS { left } else { self.mc };
                self.lhs.fill(worker.pointers, kc_block.segments.clone(), &mut cursor, height);
                let held = sums.from(if self.kc_blocks.len() > 1 { done } else { 0 }, 0);
                let epilogue = if is_last { epilogue.from(done) } else { RegisterEpilogue::plain(held) };
                let mut epilogue = epilogue.after((number > 0).then_some(held));
                if !self.epilogue.is_direct() {
                    epilogue.out = held;
                }
                let fetched = done / MR * prefetch_stride * rhs_rows * panels.len();
                let prefetch_at = match self.streams_rows {
                    true => (
                        self.lhs.front(&cursor),
                        (MR * self.lhs.pitch()).div_ceil((rhs_rows * panels.len()).max(1)),
                    ),
                    false => (rhs.wrapping_add(next).cast::<u8>().wrapping_add(fetched), prefetch_stride),
                };
                let args = MicroArgs {
                    pointers: worker.pointers.as_ptr(),
                    rows: height,
                    segments: kc_block.segments.len(),
                    skip: kc_block.depth.start,
                    depth: kc_block.depth.len(),
                    rhs,
                    rhs_rows: self.depth,
                    first_row,
                    columns: columns.len(),
                    epilogue,
                    prefetch_at,
                };
                // SAFETY: the caller's promise; the MC block lies within the task, and `held_rows` counted its
                // sums.
                unsafe {
                    (self.kernel)(&args);
                    if is_last {
                        let first = rows.start + done;
                        worker.runner.flush(batch, first..first + height, columns.clone(), held);
                    }
                }
                done += height;
            }
        }
    }
}

impl Multiply for Gemm {
    fn needs(&self) -> Needs {
        let scratch = Scratch::bytes::<*const f32>(self.indirection_len())
            + Scratch::bytes::<f32>(self.held_rows() * self.width)
            + self.epilogue.scratch_bytes();
        let points = self.rhs_batch.count() * self.lhs.count() * self.columns;
        Needs { scratch, shared: 0, work: points.saturating_mul(self.depth) }
    }

    unsafe fn run(&self, context: &Context<'_>, operands: Operands) {
        // The epilogue costs about as much as 8 steps of K, and a single row as much as two.
        let grain = TASK_WORK.div_ceil(2 * self.height.max(2) * self.width * (self.depth + 8));
        let operands = &operands;
        context.split(self.rhs_batch.count() * self.blocks * self.groups, grain, &|tasks, mut scratch| {
            let mut worker = Worker {
                pointers: scratch.filled(self.indirection_len(), std::ptr::null()),
                sums: scratch.take(self.held_rows() * self.width),
                runner: self.epilogue.start(context, &mut scratch),
            };
            // SAFETY: the caller's promise; the ranges are disjoint.
            tasks.for_each(|task| unsafe { self.run_task(task, *operands, &mut worker) });
        });
    }
}

/// Cuts a sum over `segments` runs of `depth` into KC blocks of about equal size, at least one.
fn kc_blocks(segments: usize, depth: usize) -> Vec<KcBlock> {
    if segments > 0 && depth > KC {
        let parts = depth.div_ceil(KC);
        let cut = |segment| {
            (0..parts).map(move |index| KcBlock {
                segments: segment..segment + 1,
                depth: part(depth, parts, index),
            })
        };
        return (0..segments).flat_map(cut).collect();
    }
    let parts = segments.div_ceil((KC / depth.max(1)).max(1)).max(1);
    (0..parts).map(|index| KcBlock { segments: part(segments, parts, index), depth: 0..depth }).collect()
}
