//! A product computed as it is written, cut into tasks whose operands stay in the cache.
//!
//! Each sum is taken in the same order however the work is cut, so the threads do not change its bits.

use std::ops::Range;

use super::epilogue::{BAND, Epilogue};
use super::finish::Finish;
use super::micro::{self, Block, Micro, ROWS};
use super::rows::Rows;
use super::{Layout, Multiply, Operands, Problem, Strides, TASK_WORK, Worker, resident};
use crate::backend::cpu::context::part;
use crate::backend::cpu::simd::Compiled;
use crate::backend::cpu::tile::View;
use crate::backend::cpu::{Context, Needs, Scratch};

/// The rows of the right operand that are summed in one go. This also keeps long sums accurate.
const SECTION: usize = 1024;
/// The most columns and rows of a task.
const WIDEST: usize = 256;
const TALLEST: usize = 44 * ROWS;
/// So few rows at the end of a block join the band before them.
const STRAGGLERS: usize = 2;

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
    sections: Vec<Section>,
    kernel: Compiled<Block>,
    panel: usize,
    epilogue: Epilogue,
    /// A task is one block of rows by one group of panels.
    blocks: usize,
    groups: usize,
    /// The most rows of a block, and columns of a group.
    height: usize,
    width: usize,
    /// The rows of a band.
    band: usize,
    /// Whether neighbouring tasks share their columns rather than their rows.
    by_columns: bool,
}

impl Direct {
    pub fn new(Problem { kernel, contract, axes, machine }: Problem<'_>, layout: &Layout) -> Self {
        let (lhs, rhs_batch) = (Rows::new(kernel, contract, axes), layout.strides(kernel, &axes.batch));
        let (rows, depth, columns) = (lhs.count(), layout.matrix.rows(), layout.matrix.columns.0);
        let (panel, panels) = (machine.simd.panel(), layout.matrix.panels());
        // The larger operand is read once, and the smaller once for each part of it.
        let by_columns = columns * lhs.segments.len() > rows;

        // A single strip uses no part of the right operand twice.
        let reused = (resident(machine) / depth.clamp(1, SECTION)).min(WIDEST);
        let fitting = if rows <= ROWS { BAND / rows / panel } else { reused / panel };
        let (mut blocks, mut groups) = (rows.div_ceil(TALLEST), panels.div_ceil(fitting.max(1)));

        // Tasks are cut smaller until the threads get nearly equal shares.
        let is_balanced = |blocks: usize, groups: usize| {
            let tasks = rhs_batch.count() * blocks * groups;
            let is_even = tasks.is_multiple_of(machine.threads)
                && panels % groups == 0
                && (groups == 1 || columns % panel == 0);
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
        let band = (BAND / width / ROWS).clamp(1, 16) * ROWS;
        Self {
            sections: sections(lhs.segments.len(), lhs.depth),
            kernel: machine.simd.compiled::<Micro>(),
            epilogue: Epilogue::new(kernel, axes, ((band + STRAGGLERS).min(height), width), machine),
            lhs,
            rhs_batch,
            depth,
            columns,
            panel,
            blocks,
            groups,
            height,
            width,
            band,
            by_columns,
        }
    }

    /// The most pointers that a band needs.
    fn table_len(&self) -> usize {
        (self.band + STRAGGLERS).min(self.height) * self.sections[0].segments.len()
    }

    /// The rows of sums that a thread holds in memory.
    fn held_rows(&self) -> usize {
        match self.sections.len() {
            1 if self.epilogue.is_direct() => 0,
            1 => self.band + STRAGGLERS,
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
        let finish = worker.finisher.finish(batch, rows.start, columns.start, sums);
        let pace = if self.by_columns { micro::pace(self.panel, rows.len()) } else { 0 };

        for (number, section) in self.sections.iter().enumerate() {
            let is_last = number + 1 == self.sections.len();
            let first_row = section.segments.start * self.lhs.depth + section.depth.start;
            let rhs_rows = section.segments.len() * section.depth.len();
            // What follows in memory is what the next section or task will use. Each strip fetches its share.
            let next = if pace == 0 { 0 } else { (first_row + rhs_rows) * panels.len() * self.panel };
            let mut cursor = first.clone();
            let mut done = 0;
            while done < rows.len() {
                let left = rows.len() - done;
                let height = if left <= self.band + STRAGGLERS { left } else { self.band };
                self.lhs.fill(worker.table, section.segments.clone(), &mut cursor, height);
                let held = sums.from(if self.sections.len() > 1 { done } else { 0 }, 0);
                let finish = if is_last { finish.from(done) } else { Finish::plain(held) };
                let mut finish = finish.after((number > 0).then_some(held));
                if !self.epilogue.is_direct() {
                    finish.out = held;
                }
                let fetched = done / ROWS * pace * rhs_rows * panels.len();
                let block = Block {
                    table: worker.table.as_ptr(),
                    rows: height,
                    segments: section.segments.len(),
                    skip: section.depth.start,
                    depth: section.depth.len(),
                    rhs,
                    rhs_rows: self.depth,
                    first_row,
                    columns: columns.len(),
                    finish,
                    ahead: (rhs.wrapping_add(next).cast::<u8>().wrapping_add(fetched), pace),
                };
                // SAFETY: the caller's promise; the band lies within the task, and `held_rows` counted its sums.
                unsafe {
                    (self.kernel)(&block);
                    if is_last {
                        let first = rows.start + done;
                        worker.finisher.flush(batch, first..first + height, columns.clone(), held);
                    }
                }
                done += height;
            }
        }
    }
}

impl Multiply for Direct {
    fn needs(&self) -> Needs {
        let scratch = Scratch::bytes::<*const f32>(self.table_len())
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
                table: scratch.filled(self.table_len(), std::ptr::null()),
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
