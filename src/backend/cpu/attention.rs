//! Fused attention. As in FlashAttention, the score matrix is never stored: a block of queries goes through
//! `Q · Kᵀ`, the score body, the softmax and `P · V` while its scores are in the cache.
//!
//! Unlike FlashAttention it does not tile the keys, so the softmax takes whole rows and needs no online rescaling.
//! Both matmuls use the GEMM's micro-kernel, on a head's packed keys and values.

use std::ops::Range;

use fusegraph_codegen::ir::{self, Access, Kernel, Op, Role, Value, ZeroedRows};

use super::context::part;
use super::contract::micro::{MR, MicroArgs, MicroKernel};
use super::contract::pack::Matrix;
use super::contract::register_epilogue::RegisterEpilogue;
use super::contract::{Strides, extent, seek, stride};
use super::simd::{Compiled, Routine, Vector, math};
use super::tile::{
    self, Builder, Combine, Frame, Loop, Max, Operands, Program, Sequence, Slot, Sum, Tiling, View,
};
use super::{Context, Machine, Needs, Runnable, Scratch};
use crate::DType;

/// The multiply-adds that make a task worth handing to another thread.
const TASK_WORK: usize = 64 << 10;

/// The maximum queries in a block, and the number of scores that a block aims to stay under.
const MAX_BLOCK_ROWS: usize = 4 * MR;
const BLOCK_SCORES: usize = 2560;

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

pub(super) struct Attention {
    query: Matrices,
    key: Matrices,
    value: Matrices,
    output: Matrices,
    /// The keys, transposed, and the values as right operands.
    keys: Matrix,
    values: Matrix,
    /// The loops that copy the queries, round the weights and write the results, where they are needed.
    read_queries: Option<Loop>,
    round_weights: Option<Loop>,
    write_results: Option<Loop>,
    kernel: Compiled<MicroArgs>,
    softmax: Compiled<Softmax>,
    zeroed: ZeroedRows,
    program: Program,
    body: Sequence,
    raw_scores: Slot,
    scores: Slot,
    /// Axes, with their extents.
    batch: Vec<(usize, usize)>,
    rows: (usize, usize),
    /// The tasks that each point of the batch is cut into.
    blocks: usize,
    block_rows: usize,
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
            taps: Strides::default(),
            depth: (extent(kernel, row), source.row),
            columns: (extent(kernel, lane), source.lane),
            simd,
        };

        let (rows, width) = (extent(kernel, row), extent(kernel, key_axis).max(1));
        let block_rows = (BLOCK_SCORES / width / MR * MR).clamp(MR, MAX_BLOCK_ROWS).min(rows);
        let tiling = Tiling { row_axis: Some(row), lane_axis: Some(key_axis), rows: block_rows, width };
        let mut builder = Builder::new(kernel, simd, tiling);
        let raw_scores =
            builder.given(kernel.body.iter().position(|inst| inst.op == Op::Accumulator).map(Value));
        let body = builder.sequence();
        let scores = builder.result(attention.score);

        // Each task packs its keys and values, so heads are split only if threads would otherwise be idle.
        let heads = query.batch.count();
        let blocks = if heads.is_multiple_of(threads) { 1 } else { (4 * threads).div_ceil(heads) };
        let rounds = rounding != DType::F32;
        Self {
            keys: packed(&key, [depth, key_axis]),
            values: packed(&value, [key_axis, column]),
            read_queries: (rounds || !query.is_plain()).then(|| tile::read(simd, query.dtype, rounding)),
            round_weights: rounds.then(|| tile::read(simd, DType::F32, rounding)),
            write_results: (!output.is_plain()).then(|| tile::write(simd, output.dtype)),
            kernel: simd.compiled::<MicroKernel>(),
            softmax: simd.compiled::<Softmax>(),
            zeroed: attention.zeroed,
            program: builder.finish(),
            batch: kernel.axes_with(Role::Batch).map(|axis| (axis, extent(kernel, axis))).collect(),
            rows: (row, rows),
            blocks: blocks.min(rows.div_ceil(4 * MR)),
            query,
            key,
            value,
            output,
            body,
            raw_scores,
            scores,
            block_rows,
        }
    }

    /// The elements of a thread's packed keys and values, and of a block's queries, scores and results.
    fn pieces(&self) -> [usize; 5] {
        let (depth, columns) = (self.keys.rows(), self.values.columns.0);
        [
            self.keys.elements(),
            self.values.elements(),
            self.block_rows * depth,
            self.block_rows * self.score_stride(),
            self.block_rows * columns,
        ]
    }

    fn score_stride(&self) -> usize {
        self.keys.columns.0.next_multiple_of(self.keys.simd.lanes())
    }

    /// Multiplies a block by a packed matrix.
    ///
    /// # Safety
    /// `lhs` and `out` must have `rows` rows, and `rhs` must be packed as `matrix` says.
    unsafe fn multiply(&self, lhs: View, rows: usize, (matrix, rhs): (&Matrix, *const f32), out: View) {
        let pointers: [_; MAX_BLOCK_ROWS] = std::array::from_fn(|row| lhs.at::<f32>(row, 0).cast_const());
        let block = MicroArgs::dense(
            &pointers[..rows],
            matrix.rows(),
            rhs,
            matrix.columns.0,
            RegisterEpilogue::plain(out),
        );
        // SAFETY: the caller's promise.
        unsafe { (self.kernel)(&block) }
    }

    /// # Safety
    /// As [`Runnable::run`]. `memory` has the thread's pieces, and no other thread runs these rows.
    unsafe fn run_task(
        &self,
        context: &Context<'_>,
        frame: &mut Frame<'_>,
        memory: [*mut f32; 5],
        batch: usize,
        rows: Range<usize>,
    ) {
        let [keys, values, queries, scores, results] = memory;
        let (depth, width, columns) = (self.keys.rows(), self.keys.columns.0, self.values.columns.0);
        let scores = View::floats(scores, self.score_stride() as isize);
        let (all_queries, outputs) = (self.query.view(context, batch), self.output.view(context, batch));
        seek(&mut frame.position, &self.batch, batch);
        *frame.view(self.raw_scores) = scores;
        // SAFETY: the caller's promise; each piece has room for a block.
        unsafe {
            self.keys.pack(self.key.view(context, batch).start, keys);
            self.values.pack(self.value.view(context, batch).start, values);
            for row in rows.clone().step_by(self.block_rows) {
                let height = self.block_rows.min(rows.end - row);
                let mut query = all_queries.from(row, 0);
                if let Some(read) = self.read_queries {
                    let copy = View::floats(queries, depth as isize);
                    read(&Operands::unary(copy, query, height, depth));
                    query = copy;
                }
                if width > 0 {
                    self.multiply(query, height, (&self.keys, keys), scores);
                    (frame.position[self.rows.0], frame.rows, frame.width) = (row as i64, height, width);
                    frame.run(self.body);
                    let operands = Operands::unary(scores, *frame.view(self.scores), height, width);
                    (self.softmax)(&Softmax { operands, zeroed: self.zeroed });
                    self.round_weights
                        .inspect(|round| round(&Operands::unary(scores, scores, height, width)));
                }
                let (output, results) = (outputs.from(row, 0), View::floats(results, columns as isize));
                self.multiply(
                    scores,
                    height,
                    (&self.values, values),
                    self.write_results.map_or(output, |_| results),
                );
                self.write_results.inspect(|write| write(&Operands::unary(output, results, height, columns)));
            }
        }
    }
}

impl Runnable for Attention {
    fn needs(&self) -> Needs {
        let scratch =
            self.pieces().map(Scratch::bytes::<f32>).iter().sum::<usize>() + self.program.scratch_bytes();
        let queries = self.query.batch.count() * self.rows.1;
        Needs {
            scratch,
            shared: 0,
            work: queries.saturating_mul(self.keys.elements() + self.values.elements()),
        }
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let work = (self.rows.1 / self.blocks + 16) * (self.keys.elements() + self.values.elements());
        let tasks = self.query.batch.count() * self.blocks;
        context.split(tasks, TASK_WORK.div_ceil(work.max(1)), &|tasks, mut scratch| {
            let memory = self.pieces().map(|elements| scratch.take(elements));
            let mut frame = Frame::new(&self.program, context, &mut scratch);
            for task in tasks {
                let rows = part(self.rows.1, self.blocks, task % self.blocks);
                // SAFETY: the caller's promise; the tasks' rows are disjoint.
                unsafe { self.run_task(context, &mut frame, memory, task / self.blocks, rows) }
            }
        });
    }
}

/// The softmax of each of at most [`MAX_BLOCK_ROWS`] rows. The output may be the input, and its rows have room
/// for whole vectors.
struct Softmax {
    operands: Operands,
    zeroed: ZeroedRows,
}

impl Routine for Softmax {
    type Arguments = Self;

    #[inline(always)]
    unsafe fn run<V: Vector>(softmax: &Self) {
        let Operands { out, inputs: [input, ..], rows, width } = softmax.operands;
        let (whole, rest) = (width - width % V::LANES, width % V::LANES);
        let wide = width - width % (4 * V::LANES);
        // SAFETY: the caller's promise.
        unsafe {
            let (zero, lowest) = (V::splat(0.0), V::splat(f32::NEG_INFINITY));
            // With these floors, a row of -inf has exponentials of 0, and is divided by no 0.
            let floors =
                if softmax.zeroed == ZeroedRows::Masked { [f32::MIN, 0.5] } else { [f32::NEG_INFINITY, 0.0] };
            // Each stage goes over all the rows before the next, whose chains of dependent instructions then overlap.
            let (mut tails, mut totals) = ([zero; MAX_BLOCK_ROWS], [zero; MAX_BLOCK_ROWS]);
            for row in 0..rows {
                let source = input.at::<f32>(row, 0);
                tails[row] = zero.first_lanes(rest).select(V::load_first(source.add(whole), rest), lowest);
                // A NaN is passed over here, and spoils the sum below.
                let mut largest = tails[row];
                for lane in (0..whole).step_by(V::LANES) {
                    largest = largest.at_least(V::load(source.add(lane)));
                }
                totals[row] = Max::across(largest).at_least(V::splat(floors[0]));
            }
            for row in 0..rows {
                let (source, target, largest) = (input.at::<f32>(row, 0), out.at::<f32>(row, 0), totals[row]);
                let mut sum = zero;
                if rest > 0 {
                    [sum] = math::exp_of_normal([tails[row] - largest]);
                    sum.store(target.add(whole));
                }
                for lane in (0..wide).step_by(4 * V::LANES) {
                    sum = sum + weigh::<V, 4>(source.add(lane), target.add(lane), largest);
                }
                for lane in (wide..whole).step_by(V::LANES) {
                    sum = sum + weigh::<V, 1>(source.add(lane), target.add(lane), largest);
                }
                totals[row] = Sum::across(sum).at_least(V::splat(floors[1]));
            }
            for (row, &sum) in totals[..rows].iter().enumerate() {
                let keep = if softmax.zeroed == ZeroedRows::Nan { sum.equal(sum) } else { zero.not() };
                let (target, scale) = (out.at::<f32>(row, 0), V::splat(1.0) / sum);
                for lane in (0..width).step_by(V::LANES) {
                    ((V::load(target.add(lane)) * scale) & keep).store(target.add(lane));
                }
            }
        }
    }
}

/// Stores the exponentials of some vectors of scores less the largest, and gives their sum.
///
/// # Safety
/// `source` and `target` must each hold `VECTORS` vectors.
#[inline(always)]
unsafe fn weigh<V: Vector, const VECTORS: usize>(source: *const f32, target: *mut f32, largest: V) -> V {
    let (mut scores, mut sum) = ([largest; VECTORS], largest.constant(-0.0));
    // SAFETY: the caller's promise.
    unsafe {
        for (vector, score) in scores.iter_mut().enumerate() {
            *score = V::load(source.add(vector * V::LANES)) - largest;
        }
        for (vector, &weight) in math::exp_of_normal(scores).iter().enumerate() {
            weight.store(target.add(vector * V::LANES));
            sum = sum + weight;
        }
    }
    sum
}
