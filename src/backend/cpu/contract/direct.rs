//! A product computed as it is written, cut into tasks whose operands stay in the cache.
//!
//! Each sum is taken in the same order however the work is cut, so the threads do not change its bits.

use std::ops::Range;

use fusegraph_codegen::ir::{Contract, Kernel};

use super::epilogue::{Epilogue, Finisher};
use super::micro::{self, Finish, ROWS, Strip};
use super::rows::Rows;
use super::{Axes, Layout, Multiply, Operands, Strides};
use crate::backend::cpu::context::part;
use crate::backend::cpu::tile::View;
use crate::backend::cpu::{Context, Machine, Needs, Scratch};

/// The elements of the right operand that a task uses again and again, from the second-level cache.
const RESIDENT: usize = 64 << 10;
/// The rows of the right operand that are summed in one go. This also keeps long sums accurate.
const SECTION: usize = 1024;
/// The most columns and rows of a task.
const WIDEST: usize = 256;
const TALLEST: usize = 44 * ROWS;
/// The sums that the rest of the epilogue is given at a time, if the strips are small.
const FLUSH: usize = 1536;
/// The multiply-adds that make a task worth handing to another thread.
const TASK_WORK: usize = 96 << 10;

/// A part of the sum: whole segments, or a part of one.
struct Section {
    segments: Range<usize>,
    depth: Range<usize>,
}

pub(super) struct Direct {
    lhs: Rows,
    rhs_batch: Strides,
    /// The rows of the right operand: the depth of every tap.
    depth: usize,
    columns: usize,
    depthwise: bool,
    sections: Vec<Section>,
    kernels: micro::Kernels,
    panel: usize,
    epilogue: Epilogue,
    /// A task is one block of rows by one group of panels.
    blocks: usize,
    groups: usize,
    /// The most rows of a block, columns of a group, and rows that are flushed together.
    height: usize,
    width: usize,
    flush_rows: usize,
    /// Whether neighbouring tasks share their columns rather than their rows.
    by_columns: bool,
}

impl Direct {
    pub fn new(
        kernel: &Kernel<i64>,
        contract: &Contract<i64>,
        axes: &Axes,
        layout: &Layout,
        machine: Machine,
    ) -> Self {
        let (lhs, rhs_batch) = (Rows::new(kernel, contract, axes), layout.strides(kernel, &axes.batch));
        let (rows, depth, columns) = (lhs.count(), layout.matrix.rows(), layout.matrix.columns.0);
        let (panel, panels) = (machine.simd.panel(), layout.matrix.panels());
        // The larger operand is read once, and the smaller once for each part of it.
        let by_columns = !axes.depthwise && columns * lhs.segments.len() > rows;
        let fitting = (RESIDENT / depth.clamp(1, SECTION)).min(WIDEST) / panel;
        let (mut blocks, mut groups) = (rows.div_ceil(TALLEST), panels.div_ceil(fitting.max(1)));

        // Tasks are cut smaller until the threads get nearly equal shares.
        let is_balanced = |blocks: usize, groups: usize| {
            let tasks = rhs_batch.count() * blocks * groups;
            let is_even =
                tasks % machine.threads == 0 && panels % groups == 0 && (groups == 1 || columns % panel == 0);
            machine.threads == 1 || tasks >= 8 * machine.threads || (is_even && tasks >= 2 * machine.threads)
        };
        while !is_balanced(blocks, groups) && rows / blocks * (columns / groups) * depth > TASK_WORK {
            match (groups < panels, rows / (blocks + 1) >= 2 * ROWS) {
                (true, can_cut_rows) if by_columns || !can_cut_rows => groups += 1,
                (_, true) => blocks += 1,
                _ => break,
            }
        }
        let (height, width) = (rows.div_ceil(blocks), (panels.div_ceil(groups) * panel).min(columns));
        let flush_rows = (FLUSH / width).max(ROWS).min(height);
        Self {
            sections: sections(lhs.segments.len(), lhs.depth),
            kernels: micro::kernels(machine.simd, axes.depthwise),
            epilogue: Epilogue::new(kernel, axes, (flush_rows, width), machine.simd),
            depthwise: axes.depthwise,
            lhs,
            rhs_batch,
            depth,
            columns,
            panel,
            blocks,
            groups,
            height,
            width,
            flush_rows,
            by_columns,
        }
    }

    /// The rows of sums that a thread holds in memory.
    fn held_rows(&self) -> usize {
        match self.sections.len() {
            1 if self.epilogue.is_direct() => 0,
            1 => self.flush_rows,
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
        let strips = rows.len().div_ceil(ROWS);
        let sums = View::floats(worker.sums, columns.len() as isize);
        let finish = worker.finisher.finish(batch, rows.start, columns.start, sums);

        for (number, section) in self.sections.iter().enumerate() {
            let is_last = number + 1 == self.sections.len();
            let first_row = section.segments.start * self.lhs.depth + section.depth.start;
            let rhs_rows = section.segments.len() * section.depth.len();
            // What follows in memory is what the next section or task will use. Each strip fetches its share.
            let next = rhs.wrapping_add((first_row + rhs_rows) * panels.len() * self.panel).cast::<u8>();
            let pace = if self.by_columns && strips > 1 { micro::pace(self.panel, strips) } else { 0 };
            let mut strip = Strip {
                table: std::ptr::null(),
                segments: section.segments.len(),
                skip: if self.depthwise { columns.start } else { section.depth.start },
                depth: section.depth.len(),
                rhs,
                rhs_rows: self.depth,
                first_row,
                columns: columns.len(),
                finish,
                ahead: (if pace > 0 { next } else { rhs.cast() }, pace),
            };
            let mut cursor = first.clone();
            // Rows from the block's first: those done, and those flushed.
            let (mut done, mut flushed) = (0, 0);
            for height in micro::heights(rows.len()) {
                self.lhs.fill(worker.table, &mut cursor, height);
                strip.table = worker.table[section.segments.clone()].as_ptr();
                let held = |row: usize, flushed| {
                    sums.from(if self.sections.len() > 1 { row } else { row - flushed }, 0)
                };
                strip.finish = if is_last { finish.from(done) } else { Finish::plain(sums) };
                strip.finish.addends[0] = (number > 0).then(|| held(done, flushed));
                if !is_last || !self.epilogue.is_direct() {
                    strip.finish.out = held(done, flushed);
                }
                // SAFETY: the caller's promise; the strip lies within the task, and `held_rows` counted its sums.
                unsafe { self.kernels[height - 1](&strip) };
                strip.ahead.0 = strip.ahead.0.wrapping_add(pace * rhs_rows * panels.len());
                done += height;
                if is_last && (done == rows.len() || done + ROWS > flushed + self.flush_rows) {
                    let range = rows.start + flushed..rows.start + done;
                    // SAFETY: as above; these are at most `flush_rows` rows.
                    unsafe { worker.finisher.flush(batch, range, columns.clone(), held(flushed, flushed)) };
                    flushed = done;
                }
            }
        }
    }
}

/// A thread's memory.
struct Worker<'a> {
    table: &'a mut [[*const f32; ROWS]],
    sums: *mut f32,
    finisher: Finisher<'a>,
}

impl Multiply for Direct {
    fn needs(&self) -> Needs {
        let scratch = Scratch::bytes::<[*const f32; ROWS]>(self.lhs.segments.len())
            + Scratch::bytes::<f32>(self.held_rows() * self.width)
            + self.epilogue.scratch_bytes();
        let points = self.rhs_batch.count() * self.lhs.count() * self.columns;
        Needs { scratch, shared: 0, work: points.saturating_mul(self.depth) }
    }

    unsafe fn run(&self, context: &Context<'_>, operands: Operands) {
        // A strip takes as long to finish as to go 8 deep, and one row as long as two.
        let grain = TASK_WORK.div_ceil(2 * self.height.max(2) * self.width * (self.depth + 8));
        let operands = &operands;
        context.split(self.rhs_batch.count() * self.blocks * self.groups, grain, &|tasks, mut scratch| {
            let mut worker = Worker {
                table: scratch.filled(self.lhs.segments.len(), [std::ptr::null(); ROWS]),
                sums: scratch.take(self.held_rows() * self.width),
                finisher: self.epilogue.start(context, &mut scratch),
            };
            // SAFETY: the caller's promise; the ranges are disjoint.
            tasks.for_each(|task| unsafe { self.run_task(task, *operands, &mut worker) });
        });
    }
}

/// Cuts a sum over `segments` runs of `depth` into sections of about equal size, at least one.
fn sections(segments: usize, depth: usize) -> Vec<Section> {
    if segments > 0 && depth > SECTION {
        let parts = depth.div_ceil(SECTION);
        let cut = |segment| {
            (0..parts).map(move |index| Section {
                segments: segment..segment + 1,
                depth: part(depth, parts, index),
            })
        };
        return (0..segments).flat_map(cut).collect();
    }
    let parts = segments.div_ceil((SECTION / depth.max(1)).max(1)).max(1);
    (0..parts).map(|index| Section { segments: part(segments, parts, index), depth: 0..depth }).collect()
}
