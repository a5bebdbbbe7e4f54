//! The blocked GEMM, after BLIS. With the indirection buffer it is also the implicit-GEMM conv.
//!
//! A task is a range of rows by a range of panels (NC columns). It loops over KC blocks of the sum, and within
//! each over MC blocks of its rows, which the micro-kernel takes MR rows at a time. The order of each sum does not
//! depend on how tasks are cut, so the number of threads does not change the result's bits.

use std::ops::Range;

use super::blocks::Encoded;
use super::dot::Widen;
use super::epilogue::{Epilogue, MC_SUMS};
use super::grouped::Groups;
use super::indirection::Indirection;
use super::micro::{self, MR, MicroArgs};
use super::register_epilogue::RegisterEpilogue;
use super::{Format, Layout, Multiply, Operands, Problem, Strides, TASK_WORK, Worker, extent, l2_block};
use crate::backend::cpu::context::part;
use crate::backend::cpu::simd::{Compiled, MAX_LANES};
use crate::backend::cpu::tile::View;
use crate::backend::cpu::{Context, Needs, Scratch};

/// The maximum packed rows of a KC block. Blocking also keeps long sums accurate.
const KC: usize = 1024;
/// The maximum columns and rows of a task.
const MAX_NC: usize = 256;
const MAX_TASK_ROWS: usize = 44 * MR;
/// Up to this many leftover rows of a task join the last MC block.
const MAX_TAIL_ROWS: usize = 2;

/// From this many rows on, 16-bit weights are widened once for each KC block, and not in each register tile.
const MIN_ROWS_TO_WIDEN: usize = 4 * MR;

/// A range of K: whole segments, or a part of one.
struct KcBlock {
    segments: Range<usize>,
    depth: Range<usize>,
}

pub(super) struct Gemm {
    lhs: Indirection,
    rhs_batch: Strides,
    encoded: Option<Encoded>,
    /// With the lanes of a vector.
    widen: Option<(Compiled<Widen>, usize)>,
    /// K, over all taps; the packed rows of the right operand; and those of one segment.
    depth: usize,
    packed_rows: usize,
    segment_rows: usize,
    columns: usize,
    /// The lanes of a column, when it is packed and in the sums.
    lanes: usize,
    sum_lanes: usize,
    groups_of_filters: Groups,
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
    pub fn new(
        problem @ Problem { kernel, contract, axes, machine }: Problem<'_>,
        layout: &Layout,
        format: Format,
    ) -> Self {
        let (lhs, rhs_batch) = (
            Indirection::new(kernel, contract, axes, format.operands()[0].size()),
            layout.strides(kernel, &axes.batch),
        );
        let (rows, depth, columns) = (lhs.count(), lhs.segments.len() * lhs.depth, layout.matrix.columns.0);
        let (panel, panels, lanes) =
            (layout.matrix.panel_columns(), layout.matrix.panels(), layout.matrix.column_lanes());
        let encoded = contract.encoding.map(|encoding| Encoded::new(problem, encoding, rows));
        let is_decoded = encoded.as_ref().is_some_and(|it| !it.is_direct());
        let (packed_rows, segment_rows) = match encoded {
            Some(_) if is_decoded => (depth, lhs.depth),
            Some(_) => (layout.matrix.rows(), 0),
            None => (layout.matrix.rows(), lhs.depth / layout.matrix.group),
        };
        let widen = format.widen(machine.simd).filter(|_| rows >= MIN_ROWS_TO_WIDEN);
        let growth = if widen.is_some() { 2 } else { 1 };
        // The larger operand is read once, and the smaller once for each part of it.
        let by_columns = columns * lhs.segments.len() > rows;

        // With at most MR rows, no part of the right operand is reused.
        let reused = (l2_block(machine) / lanes / (growth * packed_rows).clamp(1, KC)).min(MAX_NC);
        let fitting = if rows <= MR && !is_decoded { MC_SUMS / lanes / rows / panel } else { reused / panel };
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
        let sum_lanes = format.operands()[1].size().div_ceil(4);
        let mc = (MC_SUMS / sum_lanes / width / MR).clamp(1, 16) * MR;
        Self {
            streams_rows: !by_columns && rows.saturating_mul(lhs.pitch()) > machine.caches.second,
            kc_blocks: match format.sums_floats() {
                true => kc_blocks(&lhs, segment_rows, KC / growth),
                false => vec![KcBlock { segments: 0..lhs.segments.len(), depth: 0..segment_rows }],
            },
            kernel: if widen.is_some() { Format::F32 } else { format }.kernel(machine.simd),
            widen: widen.map(|widen| (widen, machine.simd.lanes())),
            epilogue: Epilogue::new(kernel, axes, ((mc + MAX_TAIL_ROWS).min(height), width), machine),
            lhs,
            rhs_batch,
            encoded,
            depth,
            packed_rows,
            segment_rows,
            columns,
            lanes,
            sum_lanes,
            groups_of_filters: Groups {
                columns: extent(kernel, axes.column),
                depth: segment_rows,
                first_column: 0,
            },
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
        (self.mc + MAX_TAIL_ROWS).min(self.height)
            * self.kc_blocks.iter().map(|it| it.segments.len()).max().unwrap_or(0)
    }

    /// The lanes of a row of sums, in whole vectors.
    fn pitch(&self, columns: usize) -> usize {
        if self.encoded.is_some() || self.widen.is_some() {
            columns.next_multiple_of(MAX_LANES)
        } else {
            columns * self.sum_lanes
        }
    }

    /// The lanes of sums that a thread holds in memory, and of a KC block that it decodes.
    fn held_lanes(&self) -> [usize; 2] {
        let rows = match self.kc_blocks.len() {
            1 if self.epilogue.is_direct() && self.encoded.is_none() => 0,
            1 => self.mc + MAX_TAIL_ROWS,
            _ => self.height,
        };
        let decoded = if self.widen.is_some() || self.encoded.as_ref().is_some_and(|it| !it.is_direct()) {
            self.depth.min(KC)
        } else {
            0
        };
        [rows, decoded].map(|rows| rows * self.pitch(self.width))
    }

    /// # Safety
    /// As [`Multiply::run`], and no other thread runs this task. `decoded` has room for a KC block that is to be decoded.
    unsafe fn run_task(
        &self,
        context: &Context<'_>,
        task: usize,
        operands: Operands,
        worker: &mut Worker<'_>,
        decoded: *mut f32,
    ) {
        let (batch, task) = (task / (self.blocks * self.groups), task % (self.blocks * self.groups));
        let (block, group) = match self.by_columns {
            true => (task % self.blocks, task / self.blocks),
            false => (task / self.groups, task % self.groups),
        };
        let rows = part(self.lhs.count(), self.blocks, block);
        let panels = part(self.columns.div_ceil(self.panel), self.groups, group);
        let columns = panels.start * self.panel..self.columns.min(panels.end * self.panel);
        let rhs = operands.rhs.wrapping_byte_offset(self.rhs_batch.offset(batch));
        let rhs = rhs.wrapping_add(columns.start * self.lanes * self.packed_rows);
        let first = self.lhs.cursor(operands.lhs, batch, rows.start);
        let sums = View {
            lane: 4 * self.sum_lanes as isize,
            ..View::floats(worker.sums, self.pitch(columns.len()) as isize)
        };
        let epilogue = worker.runner.in_registers(batch, rows.start, columns.start, sums);
        let (panel_lanes, direct) =
            (self.panel * self.lanes, self.encoded.as_ref().filter(|it| it.is_direct()));
        let prefetch_stride = if self.by_columns && self.encoded.is_none() {
            micro::prefetch_stride(panel_lanes, rows.len()) >> usize::from(self.widen.is_some())
        } else {
            0
        };

        for (number, kc_block) in self.kc_blocks.iter().enumerate() {
            let is_last = number + 1 == self.kc_blocks.len();
            let first_row = kc_block.segments.start * self.segment_rows + kc_block.depth.start;
            let kc_rows = kc_block.segments.len() * kc_block.depth.len();
            // What follows in memory is for the next KC block or task. Each MR tile prefetches its share.
            let next = rhs.wrapping_add(if prefetch_stride == 0 {
                0
            } else {
                (first_row + kc_rows) * panels.len() * panel_lanes
            });
            let (rhs, rhs_rows, first_row) = match self.encoded.as_ref().filter(|it| !it.is_direct()) {
                Some(encoded) => {
                    // SAFETY: the caller's promise.
                    unsafe {
                        encoded.decode(
                            context,
                            batch,
                            [first_row..first_row + kc_rows, columns.clone()],
                            decoded,
                        )
                    };
                    (decoded.cast_const(), kc_rows, 0)
                }
                None => (rhs, self.packed_rows, first_row),
            };
            let (rhs, rhs_rows, first_row, growth) = match self.widen {
                Some((widen, lanes)) => {
                    for column in (0..columns.len()).step_by(self.panel) {
                        let width = self.panel.min(columns.len() - column).next_multiple_of(lanes);
                        let source = rhs.wrapping_add(column * rhs_rows + first_row * width);
                        // SAFETY: the caller's promise.
                        unsafe {
                            widen(&Widen {
                                source,
                                target: decoded.add(column * 2 * kc_rows),
                                rows: kc_rows,
                                width,
                            })
                        };
                    }
                    (decoded.cast_const(), 2 * kc_rows, 0, 2)
                }
                None => (rhs, rhs_rows, first_row, 1),
            };
            let mut cursor = first.clone();
            let mut done = 0;
            while done < rows.len() {
                let left = rows.len() - done;
                let height = if left <= self.mc + MAX_TAIL_ROWS { left } else { self.mc };
                let own = rows.start + done..rows.start + done + height;
                self.lhs.fill(worker.pointers, kc_block.segments.clone(), &mut cursor, height);
                let held = sums.from(if self.kc_blocks.len() > 1 { done } else { 0 }, 0);
                let epilogue = if is_last { epilogue.from(done) } else { RegisterEpilogue::plain(held) };
                // After the kernel that reads codes, the micro-kernel has no rows to multiply, and only runs the epilogue.
                let mut epilogue = epilogue.after((number > 0 || direct.is_some()).then_some(held));
                if !self.epilogue.is_direct() {
                    epilogue.out = held;
                }
                let fetched = done / MR * prefetch_stride * growth * kc_rows * panels.len();
                let prefetch_at = match self.streams_rows {
                    true => (
                        self.lhs.front(&cursor),
                        (MR * self.lhs.pitch()).div_ceil((kc_rows * panels.len()).max(1)),
                    ),
                    false => (next.cast::<u8>().wrapping_add(fetched), prefetch_stride),
                };
                let args = MicroArgs {
                    pointers: worker.pointers.as_ptr(),
                    rows: height,
                    segments: kc_block.segments.len(),
                    skip: growth * kc_block.depth.start,
                    depth: growth * kc_block.depth.len(),
                    rhs,
                    rhs_rows,
                    first_row,
                    columns: columns.len() * self.lanes,
                    epilogue,
                    prefetch_at,
                    groups: Groups { first_column: columns.start, ..self.groups_of_filters },
                };
                // SAFETY: the caller's promise; the MC block lies within the task, and `held_lanes` counted its sums.
                unsafe {
                    direct.inspect(|it| {
                        it.multiply(context, worker.pointers, [own.clone(), columns.clone()], held)
                    });
                    (self.kernel)(&args);
                    if is_last {
                        worker.runner.flush(batch, own, columns.clone(), held);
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
            + self.held_lanes().map(Scratch::bytes::<f32>).iter().sum::<usize>()
            + self.epilogue.scratch_bytes();
        let points = self.rhs_batch.count() * self.lhs.count() * self.columns;
        let shared = self.encoded.as_ref().map_or(0, |it| it.shared_bytes(self.lhs.count()));
        Needs { scratch, shared, work: points.saturating_mul(self.depth) }
    }

    unsafe fn run(&self, context: &Context<'_>, operands: Operands) {
        // The epilogue costs about as much as 8 steps of K, and a single row as much as two.
        let grain = TASK_WORK.div_ceil(2 * self.height.max(2) * self.width * (self.depth + 8));
        let operands = &operands;
        if let Some(encoded) = &self.encoded {
            // SAFETY: the caller's promise.
            unsafe {
                encoded
                    .prepare(context, self.lhs.count(), &|row| self.lhs.cursor({ *operands }.lhs, 0, row).row)
            };
        }
        context.split(self.rhs_batch.count() * self.blocks * self.groups, grain, &|tasks, mut scratch| {
            let [sums, decoded] = self.held_lanes().map(|lanes| scratch.take(lanes));
            let mut worker = Worker {
                pointers: scratch.filled(self.indirection_len(), std::ptr::null()),
                sums,
                runner: self.epilogue.start(context, &mut scratch),
            };
            // SAFETY: the caller's promise; the ranges are disjoint.
            tasks.for_each(|task| unsafe { self.run_task(context, task, *operands, &mut worker, decoded) });
        });
    }
}

/// Cuts a sum over segments of `depth` packed rows into KC blocks of about equal size, up to `most`, at least one.
/// Segments that are all padding, as with a dilation wider than the image, are left out.
fn kc_blocks(lhs: &Indirection, depth: usize, most: usize) -> Vec<KcBlock> {
    let live = Vec::from_iter((0..lhs.segments.len()).filter(|&segment| !lhs.is_padding(segment)));
    let (mut blocks, cuts) = (Vec::new(), depth.div_ceil(most).max(1));
    for run in live.chunk_by(|a, b| a + 1 == *b) {
        let parts = run.len().div_ceil((most / depth.max(1)).max(1));
        for segments in (0..parts).map(|index| part(run.len(), parts, index)) {
            let segments = run[0] + segments.start..run[0] + segments.end;
            blocks.extend(
                (0..cuts)
                    .map(|index| KcBlock { segments: segments.clone(), depth: part(depth, cuts, index) }),
            );
        }
    }
    if blocks.is_empty() { vec![KcBlock { segments: 0..0, depth: 0..0 }] } else { blocks }
}
