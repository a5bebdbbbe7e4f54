//! 3x3 convs by Lavin and Gray's Winograd algorithm, F(2x2, 3x3) or F(4x4, 3x3): up to 4x fewer multiplications.
//!
//! A tile of the input is [transformed](transforms) into *points*. Each point of a block of tiles
//! is a matmul with that point of the transformed filter, and the sums transform back into output pixels.
//! A tile that the [guard] rejects is computed directly, from the untransformed filter.

mod filters;
mod fixed_point;
mod guard;
mod transforms;

use std::ops::Range;

use fusegraph_codegen::ir::{Contract, Kernel, Window};
use smallvec::SmallVec;

pub(in crate::backend::cpu) use self::filters::Filters;
use self::guard::Measure;
use self::transforms::{Input, MAX_SIDE, Output, Pixels, Transform};
use super::epilogue::{Epilogue, EpilogueRunner};
use super::micro::{self, MR, MicroArgs, MicroKernel};
use super::register_epilogue::RegisterEpilogue;
use super::{Axes, Multiply, Operands, Problem, Strides, extent, l2_block};
use crate::DType;
use crate::backend::cpu::context::part;
use crate::backend::cpu::simd::{CACHE_LINE, Compiled, MAX_LANES, prefetch};
use crate::backend::cpu::tile::View;
use crate::backend::cpu::{Context, Machine, Needs, Scratch};

/// With fewer channels than this, in or out, the transforms cost more than they save.
const MIN_CHANNELS: usize = 24;
/// Fetching a weight from memory takes as long as multiplying it by this many rows.
const FETCH_ROWS: usize = 20;
/// Transforming a point of an input, with its guard, and of an output takes as long as so many multiply-adds.
const TRANSFORM_COSTS: [usize; 2] = [56, 12];
/// The maximum tiles of a task.
const BLOCK: usize = 5 * MR;

/// The side of the input tiles that suit a conv, if any do. Extents that are not known yet are 0.
pub(in crate::backend::cpu) fn choose_side(kernel: &Kernel<i64>, contract: &Contract<i64>) -> Option<usize> {
    let axes = Axes::new(kernel, contract);
    let [y, x] = contract.windows[..] else { return None };
    let is_plain =
        |window: Window<i64>| (extent(kernel, window.tap), window.stride, window.dilation) == (3, 1, 1);
    let is_suited = is_plain(y)
        && is_plain(x)
        && y.tap < x.tap
        && axes.rows.ends_with(&[y.row, x.row])
        && axes.batch.iter().all(|&axis| extent(kernel, axis) == 1)
        && extent(kernel, axes.depth).min(extent(kernel, axes.column)) >= MIN_CHANNELS
        && contract.precision.storage() == DType::F32
        && kernel.buffers[contract.rhs.buffer].dtype == DType::F32;
    // A side of 3 stands for the direct conv.
    let cost = |side: &usize| {
        let tiles = |row| if extent(kernel, row) == 0 { 64 } else { extent(kernel, row) }.div_ceil(side - 2);
        let tiles = tiles(y.row).saturating_mul(tiles(x.row)).min(1 << 24);
        let [input, output] = [axes.column, axes.depth].map(|axis| extent(kernel, axis).max(1));
        let transforms = tiles * TRANSFORM_COSTS[0] / input + tiles * TRANSFORM_COSTS[1] / output;
        side * side * (tiles.max(FETCH_ROWS) + if *side > 3 { transforms } else { 0 })
    };
    [3, 4, 6].into_iter().min_by_key(cost).filter(|&side| is_suited && side > 3)
}

/// One of the image's two axes.
#[derive(Clone, Copy)]
struct Direction {
    outputs: usize,
    tiles: usize,
    window: Window<i64>,
}

/// The output pixels of a tile that are in the image.
#[derive(Clone, Copy)]
struct Patch {
    image: usize,
    top: usize,
    left: usize,
    lines: usize,
    pixels: usize,
}

pub(super) struct Winograd {
    filters: Filters,
    side: usize,
    offset: isize,
    images: Strides,
    y: Direction,
    x: Direction,
    channels: usize,
    columns: usize,
    zeros: Vec<f32>,
    measure: Compiled<Measure>,
    input: Compiled<Input>,
    kernel: Compiled<MicroArgs>,
    output: Compiled<Output>,
    panel: usize,
    /// The elements of a point's packed weights.
    matrix: usize,
    epilogue: Epilogue,
    /// A task is one block of tiles by one group of panels.
    blocks: usize,
    groups: usize,
    /// The maximum columns of a group.
    width: usize,
    /// The columns whose weights for one point stay in the cache together.
    l2_block: usize,
}

/// A thread's memory.
struct Worker<'a> {
    /// For each tile, a *slot* for each point and one before them. A point's sums go to the slot before
    /// its inputs, which the point before has just left in the cache.
    slots: *mut f32,
    /// One tile's pixels, on their way to the rest of the epilogue. Its lines are `side` pixels apart.
    results: *mut f32,
    runner: EpilogueRunner<'a>,
}

impl Winograd {
    pub fn new(Problem { kernel, contract, axes, machine }: Problem<'_>, filters: &Filters) -> Self {
        let Machine { simd, threads, .. } = machine;
        let Filters { side, ref matrix, .. } = *filters;
        let [y, x] = [0, 1].map(|window| {
            let (window, outputs) = (contract.windows[window], extent(kernel, contract.windows[window].row));
            Direction { outputs, tiles: outputs.div_ceil(side - 2), window }
        });
        let images =
            Strides::of(kernel, &contract.lhs.index, axes.rows[..axes.rows.len() - 2].iter().copied());
        let (channels, columns) = (matrix.depth.0, matrix.columns.0);
        // Each group transforms its block's input anew, so the tiles are shared out first.
        let (tiles, panels) = (images.count() * y.tiles * x.tiles, matrix.panels());
        let mut blocks = tiles.div_ceil(BLOCK);
        let groups = if blocks >= threads { 1 } else { threads.div_ceil(blocks).min(panels) };
        blocks = blocks.next_multiple_of(threads.div_ceil(groups)).min(tiles.div_ceil(MR));
        let width = (panels.div_ceil(groups) * simd.panel()).min(columns);
        let (input, output) = match side {
            4 => (simd.compiled::<Transform<Input, 4>>(), simd.compiled::<Transform<Output, 4>>()),
            _ => (simd.compiled::<Transform<Input, 6>>(), simd.compiled::<Transform<Output, 6>>()),
        };
        Self {
            offset: contract.lhs.index.offset as isize,
            filters: filters.clone(),
            zeros: vec![0.0; channels],
            measure: simd.compiled::<Measure>(),
            kernel: simd.compiled::<MicroKernel>(),
            panel: simd.panel(),
            epilogue: Epilogue::new(kernel, axes, (side - 2, width), machine),
            matrix: matrix.elements() / 9,
            width,
            l2_block: (l2_block(machine) / channels / simd.panel()).max(1) * simd.panel(),
            side,
            images,
            y,
            x,
            channels,
            columns,
            input,
            output,
            blocks,
            groups,
        }
    }

    fn tiles(&self) -> usize {
        self.images.count() * self.y.tiles * self.x.tiles
    }

    fn points(&self) -> usize {
        self.side * self.side
    }

    /// The elements of a slot. It has an odd number of cache lines, as a tile has of slots, so that both
    /// spread over the cache.
    fn slot(&self) -> usize {
        (self.channels.max(self.width).div_ceil(MAX_LANES) | 1) * MAX_LANES
    }

    /// The elements of a tile's slots.
    fn tile_stride(&self) -> usize {
        (self.points() + 1) * self.slot()
    }

    /// The elements of a worker's slots and results.
    fn pieces(&self) -> [usize; 2] {
        [self.tiles().div_ceil(self.blocks) * self.tile_stride(), self.points() * self.width]
    }

    fn patch(&self, tile: usize) -> Patch {
        let (line, step) = (tile / self.x.tiles, self.side - 2);
        let (image, top, left) =
            (line / self.y.tiles, line % self.y.tiles * step, tile % self.x.tiles * step);
        let (lines, pixels) = ((self.y.outputs - top).min(step), (self.x.outputs - left).min(step));
        Patch { image, top, left, lines, pixels }
    }

    /// The row of the output that a line of a patch starts at.
    fn row(&self, patch: Patch, line: usize) -> usize {
        (patch.image * self.y.outputs + patch.top + line) * self.x.outputs + patch.left
    }

    /// The input tile of a patch. What lies in the padding, or in none of the patch's windows, is zeros.
    fn inputs(&self, lhs: *const f32, Patch { image, top, left, lines, pixels: across }: Patch) -> Pixels {
        let start = lhs.wrapping_offset(self.offset + self.images.offset(image));
        let offset = |Window { padding, size, step, .. }: Window<i64>, position: usize| {
            let position = position as i64 - padding;
            (0..size).contains(&position).then_some((position * step) as isize)
        };
        let mut pixels = [[self.zeros.as_ptr(); MAX_SIDE]; MAX_SIDE];
        for (y, line) in pixels[..lines + 2].iter_mut().enumerate() {
            let Some(down) = offset(self.y.window, top + y) else { continue };
            for (x, pixel) in line[..across + 2].iter_mut().enumerate() {
                *pixel = offset(self.x.window, left + x)
                    .map_or(*pixel, |along| start.wrapping_offset(down + along));
            }
        }
        pixels
    }

    /// Multiplies each point of a block of `tiles` by some columns of its weights.
    ///
    /// # Safety
    /// The worker's slots must hold `tiles` transformed tiles, and `rhs` must be the transformed filters.
    unsafe fn multiply(&self, worker: &Worker<'_>, tiles: usize, rhs: *const f32, columns: Range<usize>) {
        let slots = View::floats(worker.slots, self.tile_stride() as isize);
        let pointers: [_; BLOCK] =
            std::array::from_fn(|tile| slots.at::<f32>(tile, self.slot()).cast_const());
        let prefetch_stride = micro::prefetch_stride(self.panel, tiles);
        for point in 0..self.points() {
            for tile in 0..tiles {
                let next = slots.at::<u8>(tile, (point + 2) * self.slot());
                (0..self.channels * size_of::<f32>())
                    .step_by(CACHE_LINE)
                    .for_each(|line| prefetch(next.wrapping_add(line)));
            }
            let weights =
                |point: usize, column: usize| rhs.wrapping_add(point * self.matrix + column * self.channels);
            for first in columns.clone().step_by(self.l2_block) {
                let end = columns.end.min(first + self.l2_block);
                let next =
                    if end < columns.end { weights(point, end) } else { weights(point + 1, columns.start) };
                let epilogue =
                    RegisterEpilogue::plain(slots.from(0, point * self.slot() + first - columns.start));
                let mut block = MicroArgs::dense(
                    &pointers[..tiles],
                    self.channels,
                    weights(point, first),
                    end - first,
                    epilogue,
                );
                (block.skip, block.prefetch_at) = (point * self.slot(), (next.cast(), prefetch_stride));
                // SAFETY: the caller's promise.
                unsafe { (self.kernel)(&block) };
            }
        }
    }

    /// Where the lines of a patch wait for the rest of the epilogue.
    fn results(&self, worker: &Worker<'_>, columns: &Range<usize>, line: usize) -> View {
        View::floats(worker.results, columns.len() as isize).from(line * self.side, 0)
    }

    /// What is done to the sums of a patch's line while they are in registers.
    fn in_registers(
        &self,
        worker: &Worker<'_>,
        patch: Patch,
        columns: &Range<usize>,
        line: usize,
    ) -> RegisterEpilogue {
        worker.runner.in_registers(
            0,
            self.row(patch, line),
            columns.start,
            self.results(worker, columns, line),
        )
    }

    /// Runs the rest of the epilogue.
    ///
    /// # Safety
    /// Each line of the patch must have been through its [register epilogue](Self::in_registers), and no other
    /// thread may write it.
    unsafe fn flush(&self, worker: &mut Worker<'_>, patch: Patch, columns: &Range<usize>) {
        for line in 0..patch.lines {
            let (row, results) = (self.row(patch, line), self.results(worker, columns, line));
            // SAFETY: the caller's promise.
            unsafe { worker.runner.flush(0, row..row + patch.pixels, columns.clone(), results) };
        }
    }

    /// # Safety
    /// `source` must hold the patch's transformed sums for `columns`, whose results no other thread writes.
    unsafe fn transform_output(
        &self,
        worker: &mut Worker<'_>,
        patch: Patch,
        source: *const f32,
        columns: &Range<usize>,
    ) {
        let lines = std::array::from_fn(|line| {
            (line < patch.lines).then(|| self.in_registers(worker, patch, columns, line))
        });
        let output =
            Output { source, stride: self.slot(), columns: columns.len(), lines, pixels: patch.pixels };
        // SAFETY: the caller's promise; only the pixels in the image are stored.
        unsafe {
            (self.output)(&output);
            self.flush(worker, patch, columns);
        }
    }

    /// Computes patches as a direct conv does, one tap after another. A patch's sums take the slots of a tile.
    ///
    /// # Safety
    /// As [`Self::run_task`]. There are no more patches than a block has tiles, and the slots are free.
    unsafe fn convolve(
        &self,
        worker: &mut Worker<'_>,
        patches: &[Patch],
        operands: Operands,
        columns: &Range<usize>,
    ) {
        let slots = View::floats(worker.slots, self.tile_stride() as isize);
        let sums = |number: usize| View::floats(slots.at(number, 0), self.slot() as isize);
        for first in columns.clone().step_by(self.l2_block) {
            for (tap, (number, &patch)) in
                (0..9).flat_map(|tap| patches.iter().enumerate().map(move |it| (tap, it)))
            {
                let inputs = self.inputs(operands.lhs, patch);
                let pointers: [_; (MAX_SIDE - 2).pow(2)] = std::array::from_fn(|row| {
                    inputs[(row / patch.pixels).min(patch.lines - 1) + tap / 3][row % patch.pixels + tap % 3]
                });
                let sums = sums(number).from(0, first - columns.start);
                let epilogue = RegisterEpilogue::plain(sums).after((tap > 0).then_some(sums));
                let (pointers, width) =
                    (&pointers[..patch.lines * patch.pixels], self.l2_block.min(columns.end - first));
                let rhs = operands.rhs.wrapping_add(first * 9 * self.channels);
                let mut block = MicroArgs::dense(pointers, self.channels, rhs, width, epilogue);
                (block.rhs_rows, block.first_row) = (9 * self.channels, tap * self.channels);
                // SAFETY: the caller's promise; each input is in the image or is zeros.
                unsafe { (self.kernel)(&block) };
            }
        }
        for (number, &patch) in patches.iter().enumerate() {
            for line in 0..patch.lines {
                let sums = sums(number).from(line * patch.pixels, 0);
                let epilogue = self.in_registers(worker, patch, columns, line).after(Some(sums));
                // With a depth of 0 the micro-kernel only runs the epilogue.
                let pointers = &[self.zeros.as_ptr(); MAX_SIDE][..patch.pixels];
                // SAFETY: the caller's promise; the views cover the line.
                unsafe {
                    (self.kernel)(&MicroArgs::dense(pointers, 0, operands.rhs, columns.len(), epilogue))
                };
            }
            // SAFETY: as above.
            unsafe { self.flush(worker, patch, columns) };
        }
    }

    /// # Safety
    /// As [`Multiply::run`], and no other thread runs this task.
    unsafe fn run_task(&self, task: usize, operands: Operands, worker: &mut Worker<'_>) {
        let panels = part(self.columns.div_ceil(self.panel), self.groups, task % self.groups);
        let columns = panels.start * self.panel..self.columns.min(panels.end * self.panel);
        let slots = View::floats(worker.slots, self.tile_stride() as isize);
        let (mut admitted, mut refused) = (SmallVec::<[_; BLOCK]>::new(), SmallVec::<[_; BLOCK]>::new());
        // SAFETY: the caller's promise; each input is in the image or is zeros, the worker's pieces have room
        // for a block, and the transformed filters follow the packed ones.
        unsafe {
            for patch in part(self.tiles(), self.blocks, task / self.groups).map(|tile| self.patch(tile)) {
                let (pixels, channels) = (self.inputs(operands.lhs, patch), self.channels);
                if self.filters.guard.admits(
                    self.measure,
                    (&pixels, self.side, channels),
                    (patch.lines, patch.pixels),
                ) {
                    let target = slots.at(admitted.len(), self.slot());
                    (self.input)(&Input { pixels, channels, target, stride: self.slot() });
                    admitted.push(patch);
                } else {
                    refused.push(patch);
                }
            }
            self.multiply(worker, admitted.len(), operands.rhs.add(9 * self.matrix), columns.clone());
            for (number, &patch) in admitted.iter().enumerate() {
                self.transform_output(worker, patch, slots.at(number, 0), &columns);
            }
            self.convolve(worker, &refused, operands, &columns);
        }
    }
}

impl Multiply for Winograd {
    fn needs(&self) -> Needs {
        let scratch =
            self.pieces().map(Scratch::bytes::<f32>).iter().sum::<usize>() + self.epilogue.scratch_bytes();
        Needs {
            scratch,
            shared: 0,
            work: (self.tiles() * self.points()).saturating_mul(self.channels * self.columns),
        }
    }

    unsafe fn run(&self, context: &Context<'_>, operands: Operands) {
        let operands = &operands;
        context.split(self.blocks * self.groups, 1, &|tasks, mut scratch| {
            let [slots, results] = self.pieces().map(|elements| scratch.take(elements));
            let mut worker = Worker { slots, results, runner: self.epilogue.start(context, &mut scratch) };
            // SAFETY: the caller's promise; the ranges are disjoint.
            tasks.for_each(|task| unsafe { self.run_task(task, *operands, &mut worker) });
        });
    }
}
