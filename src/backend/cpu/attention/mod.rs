//! Fused attention. As in FlashAttention, the score matrix is never stored: a block of queries goes through
//! `Q · Kᵀ`, the score body, the softmax and `P · V` while its scores are in the cache.
//!
//! A block takes all the keys that any of its queries sees, so the softmax needs no online rescaling. Both matmuls use
//! the GEMM's micro-kernel, on a head's packed keys and values. Where the queries are few, those are read in place,
//! heads that share them take turns while they are in L1, and as in Flash-Decoding the keys are split into chunks of a fixed size, whose results are merged.

mod softmax;

use std::ops::Range;

use fusegraph_codegen::ir::{self, Access, Kernel, Op, Role, Value, ZeroedRows};

use self::softmax::{Softmax, Totals, merge};
use super::context::part;
use super::contract::micro::{MR, MicroArgs, MicroKernel};
use super::contract::pack::Matrix;
use super::contract::register_epilogue::RegisterEpilogue;
use super::contract::unpacked::{self, Product};
use super::contract::{Strides, extent, seek, stride};
use super::simd::Compiled;
use super::tile::{self, Builder, Frame, Loop, Operands, Program, Sequence, Slot, Tiling, View};
use super::{Context, Machine, Needs, Runnable, Scratch};
use crate::DType;

/// The multiply-adds that make a task worth handing to another thread.
const TASK_WORK: usize = 64 << 10;

/// The maximum queries in a block, and the number of scores that a block aims to stay under.
const MAX_BLOCK_ROWS: usize = 4 * MR;
const BLOCK_SCORES: usize = 2560;
/// Up to this many queries, the keys are split into chunks, each of which fits L1 when it is packed.
const FEW_ROWS: usize = 4;
const CHUNK_KEYS: usize = 128;

/// A matrix for each point of the batch.
struct Matrices {
    buffer: usize,
    dtype: DType,
    offset: isize,
    batch: Strides,
    /// In elements.
    row: isize,
    lane: isize,
}

impl Matrices {
    fn new(kernel: &Kernel<i64>, Access { buffer, index }: &Access<i64>, [row, lane]: [usize; 2]) -> Self {
        Self {
            buffer: *buffer,
            dtype: kernel.buffers[*buffer].dtype,
            offset: index.offset as isize,
            batch: Strides::of(kernel, index, kernel.axes_with(Role::Batch)),
            row: stride(index, row),
            lane: stride(index, lane),
        }
    }

    fn view(&self, context: &Context<'_>, batch: usize) -> View {
        let size = self.dtype.size() as isize;
        let start =
            context.buffer(self.buffer).wrapping_offset((self.offset + self.batch.offset(batch)) * size);
        View { start, row: self.row * size, lane: self.lane * size }
    }

    /// Whether the micro-kernels can use the rows where they are.
    fn is_plain(&self) -> bool {
        self.dtype == DType::F32 && self.lane == 1
    }
}

/// A tile program, and the slots of its results.
struct Formula<const N: usize> {
    program: Program,
    body: Sequence,
    results: [Slot; N],
}

pub(super) struct Attention {
    query: Matrices,
    key: Matrices,
    value: Matrices,
    output: Matrices,
    /// All the keys, transposed, and all the values as right operands.
    keys: Matrix,
    values: Matrix,
    /// The loops that copy the queries, round the weights and write the results, where they are needed.
    read_queries: Option<Loop>,
    round_weights: Option<Loop>,
    write_results: Loop,
    kernel: Compiled<MicroArgs>,
    /// The routines that read the keys and the values in place, if both can be.
    in_place: Option<[Compiled<Product>; 2]>,
    softmax: Compiled<Softmax>,
    zeroed: ZeroedRows,
    /// It gives the scores from `raw_scores`.
    scoring: Formula<1>,
    raw_scores: Slot,
    /// It gives each query's first key, and the one after its last.
    range: Option<Formula<2>>,
    /// Axes, with their extents.
    batch: Vec<(usize, usize)>,
    rows: (usize, usize),
    key_axis: usize,
    /// The neighbouring heads that one task takes, as they have the same keys and values.
    group: usize,
    /// The tasks that a head's blocks of queries are shared among.
    cuts: usize,
    block_rows: usize,
    /// The most keys that a task takes. If that is not all of them, the results of its chunk go to the shared memory.
    chunk: usize,
}

/// A thread's memory.
struct Worker<'a> {
    context: &'a Context<'a>,
    scoring: Frame<'a>,
    range: Option<Frame<'a>>,
    /// Packed keys and values, or in place of those the results in whole vectors, and a block's queries, scores and results.
    memory: [*mut f32; 5],
}

/// The keys that each query of a block sees.
type Visible = [Range<usize>; MAX_BLOCK_ROWS];

/// The shortest range that covers some others, within `limits`.
fn covering(ranges: impl IntoIterator<Item = Range<usize>>, limits: &Range<usize>) -> Range<usize> {
    let clipped = ranges.into_iter().map(|range| range.start.max(limits.start)..range.end.min(limits.end));
    clipped
        .filter(|range| !range.is_empty())
        .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
        .unwrap_or(0..0)
}

impl Attention {
    pub fn new(
        kernel: &Kernel<i64>,
        attention: &ir::Attention<i64>,
        Machine { simd, threads, .. }: Machine,
    ) -> Self {
        let [row, column, key_axis, depth] =
            [Role::Row, Role::Column, Role::Key, Role::Depth].map(|role| kernel.axes_with(role).start);
        let query = Matrices::new(kernel, &attention.query, [row, depth]);
        let key = Matrices::new(kernel, &attention.key, [depth, key_axis]);
        let value = Matrices::new(kernel, &attention.value, [key_axis, column]);
        let output = Matrices::new(kernel, &attention.output, [row, column]);
        let rounding = attention.precision.storage();
        let packed = |source: &Matrices, [row, lane]: [usize; 2]| Matrix {
            dtype: source.dtype,
            rounding,
            packed: DType::F32,
            group: 1,
            taps: Strides::default(),
            depth: (extent(kernel, row), source.row),
            columns: (extent(kernel, lane), source.lane),
            simd,
        };

        let (rows, keys) = (extent(kernel, row), extent(kernel, key_axis).max(1));
        let chunk = if rows <= FEW_ROWS { keys.min(CHUNK_KEYS) } else { keys };
        let block_rows = (BLOCK_SCORES / chunk / MR * MR).clamp(MR, MAX_BLOCK_ROWS).min(rows);
        let tiling =
            Tiling { row_axis: Some(row), lane_axis: Some(key_axis), rows: block_rows, width: chunk };
        let mut builder = Builder::new(kernel, simd, tiling);
        let raw_scores =
            builder.given(kernel.body.iter().position(|inst| inst.op == Op::Accumulator).map(Value));
        let range = attention
            .range
            .map(|range| Formula::new(Builder::new(kernel, simd, Tiling { width: 1, ..tiling }), range));

        let is_shared =
            |&axis: &usize| [&attention.key, &attention.value].iter().all(|it| stride(&it.index, axis) == 0);
        let shared_axes = kernel
            .axes_with(Role::Batch)
            .next_back()
            .filter(|axis| is_shared(axis) && rows <= MAX_BLOCK_ROWS);
        // Each task packs its keys and values, so heads are cut only if threads would otherwise be idle.
        let (heads, blocks) = (query.batch.count(), rows.div_ceil(block_rows));
        let cuts = if heads.is_multiple_of(threads) { 1 } else { (4 * threads).div_ceil(heads) };
        let rounds = rounding != DType::F32;
        let (keys, values) = (packed(&key, [depth, key_axis]), packed(&value, [key_axis, column]));
        // Any number of keys may be seen, so their axis is never taken for whole vectors.
        let [scores, results] =
            [(&keys, [keys.depth, (1, keys.columns.1)]), (&values, [(1, values.depth.1), values.columns])]
                .map(|(matrix, [depth, columns])| unpacked::routine(simd, matrix.dtype, depth, columns));
        Self {
            in_place: scores.zip(results).filter(|_| rows <= FEW_ROWS && !rounds).map(Into::into),
            keys,
            values,
            read_queries: (rounds || !query.is_plain()).then(|| tile::read(simd, query.dtype, rounding)),
            round_weights: rounds.then(|| tile::read(simd, DType::F32, rounding)),
            write_results: tile::write(simd, output.dtype),
            kernel: simd.compiled::<MicroKernel>(),
            softmax: simd.compiled::<Softmax>(),
            zeroed: attention.zeroed,
            scoring: Formula::new(builder, [attention.score]),
            batch: kernel.axes_with(Role::Batch).map(|axis| (axis, extent(kernel, axis))).collect(),
            rows: (row, rows),
            group: shared_axes.map_or(1, |axis| extent(kernel, axis)),
            cuts: cuts.min(blocks).min(rows.div_ceil(MAX_BLOCK_ROWS)),
            query,
            key,
            value,
            output,
            raw_scores,
            range,
            key_axis,
            block_rows,
            chunk,
        }
    }

    fn is_split(&self) -> bool {
        self.chunk < self.keys.columns.0
    }

    /// So many of the keys, and their values.
    fn operands(&self, keys: usize) -> [Matrix; 2] {
        let (key, value) = (self.keys.clone(), self.values.clone());
        [Matrix { columns: (keys, key.columns.1), ..key }, Matrix { depth: (keys, value.depth.1), ..value }]
    }

    /// The elements of each piece of a [`Worker::memory`].
    fn pieces(&self) -> [usize; 5] {
        let [keys, values] = self.operands(self.chunk.max(FEW_ROWS)).map(|matrix| matrix.elements());
        let [queries, scores, results] =
            [self.keys.rows(), self.keys.padded(self.chunk), self.values.columns.0]
                .map(|it| self.block_rows * it);
        [keys, values, queries, scores, results]
    }

    fn worker<'a>(&'a self, context: &'a Context<'a>, mut scratch: Scratch<'a>) -> Worker<'a> {
        let memory = self.pieces().map(|elements| scratch.take(elements));
        let scoring = Frame::new(&self.scoring.program, context, &mut scratch);
        let range = self.range.as_ref().map(|range| Frame::new(&range.program, context, &mut scratch));
        Worker { context, scoring, range, memory }
    }

    /// The rows of each of some blocks, for each of some heads.
    fn blocks(
        &self,
        heads: Range<usize>,
        blocks: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let rows =
            move |block: usize| block * self.block_rows..self.rows.1.min((block + 1) * self.block_rows);
        heads.flat_map(move |head| blocks.clone().map(move |block| (head, rows(block))))
    }

    /// # Safety
    /// As [`Runnable::run`], and `rows` are those of a block.
    unsafe fn visible(&self, worker: &mut Worker<'_>, head: usize, rows: &Range<usize>) -> Visible {
        let (Some(range), Some(frame)) = (&self.range, &mut worker.range) else {
            return std::array::from_fn(|_| 0..self.keys.columns.0);
        };
        seek(&mut frame.position, &self.batch, head);
        (frame.position[self.rows.0], frame.rows) = (rows.start as i64, rows.len());
        // SAFETY: the caller's promise, and the results are `I64` for each row.
        unsafe {
            frame.run(range.body);
            let bounds = range.results.map(|slot| *frame.view(slot));
            std::array::from_fn(|row| {
                let [start, end] =
                    bounds.map(|view| if row < rows.len() { *view.at::<i64>(row, 0) as usize } else { 0 });
                start..end
            })
        }
    }

    /// The keys within `limits` that any query of these blocks of these heads sees.
    ///
    /// # Safety
    /// As [`Runnable::run`].
    unsafe fn seen(
        &self,
        worker: &mut Worker<'_>,
        [heads, blocks]: [Range<usize>; 2],
        limits: &Range<usize>,
    ) -> Range<usize> {
        if self.range.is_none() {
            return limits.start..limits.end.min(self.keys.columns.0);
        }
        // SAFETY: the caller's promise.
        covering(
            self.blocks(heads, blocks)
                .map(|(head, rows)| covering(unsafe { self.visible(worker, head, &rows) }, limits)),
            limits,
        )
    }

    /// Where a query's totals and results over a chunk are kept.
    fn partial(&self, context: &Context<'_>, chunk: usize, head: usize, row: usize) -> (*mut Totals, View) {
        let (number, pitch) =
            ((chunk * self.query.batch.count() + head) * self.rows.1 + row, self.values.columns.0 + 2);
        let start = context.shared.cast::<f32>().wrapping_add(number * pitch);
        (start.cast(), View::floats(start.wrapping_add(2), pitch as isize))
    }

    /// Computes some blocks of queries of a group of heads, over one chunk of the keys.
    ///
    /// # Safety
    /// As [`Runnable::run`], and no other thread runs these.
    unsafe fn run_task(
        &self,
        worker: &mut Worker<'_>,
        heads: Range<usize>,
        blocks: Range<usize>,
        chunk: usize,
    ) {
        let (context, [keys, values, queries, scores, results]) = (worker.context, worker.memory);
        let (depth, columns, panel) = (self.keys.rows(), self.values.columns.0, self.keys.panel_columns());
        let (limits, scores) = (
            chunk * self.chunk..(chunk + 1) * self.chunk,
            View::floats(scores, self.keys.padded(self.chunk) as isize),
        );
        // SAFETY: the caller's promise; each piece has room for a block.
        unsafe {
            // Keys are taken from the start of a panel, so that each has the same lane in any task.
            let seen = self.seen(worker, [heads.clone(), blocks.clone()], &limits);
            let packed = seen.start / panel * panel..seen.end;
            let [key_matrix, value_matrix] = self.operands(packed.len());
            let [key, value] = [&self.key, &self.value].map(|it| it.view(context, heads.start));
            if self.in_place.is_none() {
                key_matrix.pack(key.at(0, packed.start), keys.cast());
                value_matrix.pack(value.at(packed.start, 0), values.cast());
            }

            for (head, rows) in self.blocks(heads, blocks) {
                let (visible, height) = (self.visible(worker, head, &rows), rows.len());
                let own = covering(visible[..height].iter().cloned(), &limits);
                let own = if own.is_empty() {
                    packed.start..packed.start
                } else {
                    own.start / panel * panel..own.end
                };
                let (mut query, mut totals) = (
                    self.query.view(context, head).from(rows.start, 0),
                    [Totals { max: f32::MIN, sum: 0.0 }; MAX_BLOCK_ROWS],
                );
                if let Some(read) = self.read_queries {
                    let copy = View::floats(queries, depth as isize);
                    read(&Operands::unary(copy, query, height, depth));
                    query = copy;
                }
                if !own.is_empty() {
                    // The micro-kernel takes a panel's width from the columns that it is given.
                    let whole = (own.end.next_multiple_of(panel)).min(packed.end) - own.start;
                    let keys = keys.wrapping_add((own.start - packed.start) * depth);
                    match self.in_place {
                        Some([multiply, _]) => multiply(&Product {
                            out: scores,
                            lhs: query,
                            rhs: key.from(0, own.start),
                            rows: height,
                            depth,
                            columns: own.len(),
                        }),
                        None => self.multiply(query, height, keys, [depth, 0, depth, whole], scores),
                    }
                    self.weigh(worker, head, &rows, (&own, &visible), &mut totals);
                }
                let output = self.output.view(context, head).from(rows.start, 0);
                let target = match self.is_split() {
                    true => self.partial(context, chunk, head, rows.start).1,
                    false if self.output.is_plain() => output,
                    false => View::floats(results, columns as isize),
                };
                if let Some([_, multiply]) = self.in_place {
                    let out = View::floats(values, self.values.padded(columns) as isize);
                    multiply(&Product {
                        out,
                        lhs: scores,
                        rhs: value.from(own.start, 0),
                        rows: height,
                        depth: own.len(),
                        columns,
                    });
                    (0..height).for_each(|row| target.at::<f32>(row, 0).copy_from(out.at(row, 0), columns));
                } else {
                    self.multiply(
                        scores,
                        height,
                        values,
                        [packed.len(), own.start - packed.start, own.len(), columns],
                        target,
                    );
                }
                if self.is_split() {
                    rows.zip(totals)
                        .for_each(|(row, totals)| self.partial(context, chunk, head, row).0.write(totals));
                    continue;
                }
                if own.is_empty() && self.zeroed == ZeroedRows::None && self.keys.columns.0 > 0 {
                    (0..height).for_each(|row| {
                        std::slice::from_raw_parts_mut(target.at(row, 0), columns).fill(f32::NAN)
                    });
                }
                if !self.output.is_plain() {
                    (self.write_results)(&Operands::unary(output, target, height, columns));
                }
            }
        }
    }

    /// Turns the raw scores of a block's queries and of these keys into weights.
    ///
    /// # Safety
    /// As [`Runnable::run`], and the worker's scores hold those.
    unsafe fn weigh(
        &self,
        worker: &mut Worker<'_>,
        head: usize,
        rows: &Range<usize>,
        (keys, visible): (&Range<usize>, &Visible),
        totals: &mut [Totals],
    ) {
        let (frame, scores) =
            (&mut worker.scoring, View::floats(worker.memory[3], self.keys.padded(self.chunk) as isize));
        seek(&mut frame.position, &self.batch, head);
        (frame.position[self.rows.0], frame.rows) = (rows.start as i64, rows.len());
        (frame.position[self.key_axis], frame.width) = (keys.start as i64, keys.len());
        *frame.view(self.raw_scores) = scores;
        // SAFETY: the caller's promise. The final scores are in the worker's own memory.
        unsafe {
            frame.run(self.scoring.body);
            let adjusted = *frame.view(self.scoring.results[0]);
            for (row, seen) in visible[..rows.len()].iter().enumerate().filter(|_| self.range.is_some()) {
                let [start, end] =
                    [seen.start, seen.end].map(|key| key.clamp(keys.start, keys.end) - keys.start);
                (0..start)
                    .chain(end..keys.len())
                    .for_each(|key| *adjusted.at::<f32>(row, 0).add(key) = f32::NEG_INFINITY);
            }
            let zeroed = if self.is_split() { ZeroedRows::Masked } else { self.zeroed };
            let operands = Operands::unary(scores, adjusted, rows.len(), keys.len());
            (self.softmax)(&Softmax { operands, zeroed, totals: totals.as_mut_ptr() });
            self.round_weights
                .inspect(|round| round(&Operands::unary(scores, scores, rows.len(), keys.len())));
        }
    }

    /// Multiplies a block by `depth` rows, from `first_row` on, of a packed matrix that has `rhs_rows`.
    ///
    /// # Safety
    /// `lhs` and `out` must have `rows` rows, and `rhs` those rows and columns.
    unsafe fn multiply(
        &self,
        lhs: View,
        rows: usize,
        rhs: *const f32,
        [rhs_rows, first_row, depth, columns]: [usize; 4],
        out: View,
    ) {
        let pointers: [_; MAX_BLOCK_ROWS] = std::array::from_fn(|row| lhs.at::<f32>(row, 0).cast_const());
        let block = MicroArgs::dense(&pointers[..rows], depth, rhs, columns, RegisterEpilogue::plain(out));
        // SAFETY: the caller's promise.
        unsafe { (self.kernel)(&MicroArgs { rhs_rows, first_row, ..block }) }
    }

    /// Writes a head's results, from those of these chunks.
    ///
    /// # Safety
    /// As [`Runnable::run`], and the chunks' tasks have ended.
    unsafe fn merge(&self, worker: &Worker<'_>, head: usize, chunks: Range<usize>) {
        let (columns, results) = (self.values.columns.0, worker.memory[4]);
        for row in 0..self.rows.1 {
            // SAFETY: the caller's promise.
            unsafe {
                let parts = chunks.clone().map(|chunk| self.partial(worker.context, chunk, head, row));
                let parts = parts.map(|(totals, results)| {
                    (*totals, std::slice::from_raw_parts(results.at(0, 0), columns))
                });
                merge(parts, self.zeroed, std::slice::from_raw_parts_mut(results, columns));
                let output = self.output.view(worker.context, head).from(row, 0);
                (self.write_results)(&Operands::unary(output, View::floats(results, 0), 1, columns));
            }
        }
    }
}

impl<const N: usize> Formula<N> {
    fn new(mut builder: Builder<'_>, values: [Value; N]) -> Self {
        let body = builder.sequence();
        let results = values.map(|value| builder.result(value));
        Self { program: builder.finish(), body, results }
    }
}

impl Runnable for Attention {
    fn needs(&self) -> Needs {
        let programs = self.scoring.program.scratch_bytes()
            + self.range.as_ref().map_or(0, |it| it.program.scratch_bytes());
        let (queries, chunks) =
            (self.query.batch.count() * self.rows.1, self.keys.columns.0.div_ceil(self.chunk));
        Needs {
            scratch: self.pieces().map(Scratch::bytes::<f32>).iter().sum::<usize>() + programs,
            shared: if self.is_split() {
                Scratch::bytes::<f32>(queries.saturating_mul(chunks * (self.values.columns.0 + 2)))
            } else {
                0
            },
            work: queries.saturating_mul(self.keys.elements() + self.values.elements()),
        }
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let (heads, blocks) = (self.query.batch.count(), self.rows.1.div_ceil(self.block_rows));
        let mut chunks = 0..1;
        if self.is_split() {
            // SAFETY: the caller's promise. No task has begun, so the first thread's memory is free.
            let seen = unsafe {
                self.seen(
                    &mut self.worker(context, context.scratch_of(0)),
                    [0..heads, 0..blocks],
                    &(0..usize::MAX),
                )
            };
            chunks = seen.start / self.chunk..seen.end.div_ceil(self.chunk);
        }
        let [keys, values, ..] = self.pieces();
        let work = (self.group * self.rows.1 / self.cuts + 16) * (keys + values);
        let each = self.cuts * chunks.len();
        context.split(heads / self.group * each, TASK_WORK.div_ceil(work.max(1)), &|tasks, scratch| {
            let mut worker = self.worker(context, scratch);
            for (first, task) in tasks.map(|task| (task / each * self.group, task % each)) {
                let own = part(blocks, self.cuts, task % self.cuts);
                // SAFETY: the caller's promise; the tasks write different results.
                unsafe {
                    self.run_task(
                        &mut worker,
                        first..first + self.group,
                        own,
                        chunks.start + task / self.cuts,
                    )
                }
            }
        });
        if self.is_split() {
            let work = self.rows.1 * chunks.len() * (self.values.columns.0 + 256);
            context.split(heads, TASK_WORK.div_ceil(work.max(1)), &|heads, scratch| {
                let worker = self.worker(context, scratch);
                // SAFETY: the caller's promise; the ranges are disjoint.
                heads.for_each(|head| unsafe { self.merge(&worker, head, chunks.clone()) });
            });
        }
    }
}
