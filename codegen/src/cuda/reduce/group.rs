//! Chooses the group of threads that reduces each row: a thread, part of a warp, a warp or a block.
//!
//! A short row stays in its group's registers. Where memory is contiguous across rows, as in pooling and
//! column sums, a group takes a vector of rows. A few long rows are each split among blocks.

use super::passes::passes;
use crate::cuda::config::{BLOCK, Config, Count, RowGroup, Strategy};
use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::emit::unroll::can_unroll;
use crate::cuda::vector::{Vector, accesses, is_contiguous, width};
use crate::ir::{Kernel, Op, Role};

pub(crate) const WARP: i64 = 32;
/// The maximum number of points per thread for which loops are fully unrolled.
const POINTS_PER_THREAD: i64 = 32;
/// Up to this length one thread takes a whole row, however few the rows are.
const WINDOW: i64 = 16;
/// A row with more items per thread than this is worth the extra launches of a split.
const LONG_ROW_ITEMS: i64 = 32;
/// Up to this many blocks, a large GPU is expected to have too few loads in flight to saturate memory.
const FEW_BLOCKS: i64 = 256;

impl RowGroup {
    pub fn of(threads: i64) -> Self {
        Self { threads, strided: false, splits: 1, vector: None, unroll: None }
    }

    pub fn across(self) -> Option<Vector> {
        self.vector.filter(|_| self.strided)
    }

    pub fn along(self) -> Option<Vector> {
        self.vector.filter(|_| !self.strided)
    }

    /// The items that a thread should have in flight at once.
    pub fn batch(self) -> i64 {
        if self.vector.is_some() { 4 } else { 8 }
    }

    /// The points of a row that the whole group covers with one item each.
    fn stride(self) -> i64 {
        self.splits * self.threads * width(self.along())
    }

    /// The configuration for rows of any length.
    pub fn config(self, kernel: &Kernel) -> Config {
        self.unrolled(kernel, Count::points(kernel, &[Role::Inner]).fixed())
    }

    /// The configuration for rows of up to `max` points.
    fn short(self, kernel: &Kernel, max: i64) -> Config {
        let length = Count::points(kernel, &[Role::Inner]);
        self.unrolled(kernel, length.fixed().or(Some(max))).up_to(&length, max)
    }

    /// Loops are fully unrolled if the rows have a maximum `length`, and it and the body are short enough.
    fn unrolled(self, kernel: &Kernel, length: Option<i64>) -> Config {
        let unroll = length.map(|length| (length - 1).max(0) / self.stride() + 1).filter(|&unroll| {
            let points = unroll.saturating_mul(width(self.vector));
            (points <= POINTS_PER_THREAD || self.threads == 1 && unroll <= WINDOW)
                && can_unroll(kernel, points)
        });
        let rows_per_block = BLOCK / self.threads * width(self.across());
        let blocks = Count::tiles(kernel, &[Role::Outer], rows_per_block) * self.splits;
        let mut config = Config::new(Strategy::Reduction(Self { unroll, ..self }), blocks, BLOCK);
        if self.splits > 1 {
            let reductions = kernel.body.iter().filter(|inst| matches!(inst.op, Op::Reduce(..))).count();
            config.geometry.passes = passes(kernel).len() as u32;
            config.geometry.scratch_per_block = reductions * rows_per_block as usize * size_of::<u64>();
        }
        config
    }

    /// Rows are split among blocks only if they are long and few: into `max_splits` when they are fewest.
    fn long(self, kernel: &Kernel, max_splits: i64) -> Vec<Config> {
        let (whole, length) = (self.config(kernel), Count::points(kernel, &[Role::Inner]));
        if passes(kernel).len() == 1 {
            return vec![whole];
        }
        let [some, many] = [16, max_splits].map(|splits| Self { splits, ..self });
        let blocks = &whole.geometry.blocks;
        vec![
            whole.clone().up_to(&length, LONG_ROW_ITEMS * self.stride()),
            some.config(kernel).up_to(blocks, FEW_BLOCKS).up_to(&length, LONG_ROW_ITEMS / 2 * some.stride()),
            many.config(kernel).up_to(blocks, FEW_BLOCKS / some.splits),
            some.config(kernel).up_to(blocks, FEW_BLOCKS),
            whole,
        ]
    }

    /// Defines `Threads`, and the `Outer` axes of this thread's row.
    pub fn introduce(self, printer: &mut Printer<'_>) {
        let Self { threads, strided, splits, .. } = self;
        emit!(printer, "using Threads = RowGroup<{BLOCK}, {threads}, {strided}, {splits}>;");
        if !printer.kernel.axes_with(Role::Outer).is_empty() {
            let rows = printer.vectors(&[Role::Outer], self.across());
            emit!(printer, "Index row = Threads::row<Index>({rows});");
            printer.unravel("row", &[Role::Outer], self.across());
        }
    }
}

/// Whether at least as many accesses are contiguous across the rows as along them.
pub(crate) fn is_strided(kernel: &Kernel) -> bool {
    let inner = kernel.axes_with(Role::Inner);
    let runs_along = |axis: Option<usize>| {
        let moving = accesses(kernel).filter(|access| {
            access.index.values().next().is_some()
                || inner.clone().any(|axis| access.index.stride(axis).is_some())
        });
        moving.filter(|access| axis.is_some_and(|axis| is_contiguous(access, axis))).count()
    };
    let across = runs_along(kernel.axes_with(Role::Outer).last());
    across > 0 && across >= runs_along(inner.clone().last())
}

pub(crate) fn configs(kernel: &Kernel) -> Vec<Config> {
    if is_strided(kernel) { across_rows(kernel) } else { along_rows(kernel) }
}

fn across_rows(kernel: &Kernel) -> Vec<Config> {
    let vector = kernel.axes_with(Role::Outer).last().and_then(|axis| Vector::along(kernel, axis, 8));
    let group = |threads| RowGroup { strided: true, vector, ..RowGroup::of(threads) };
    // Enough neighbouring rows for a warp's request to fill lines of the cache, if there are so many.
    let wanted = (WARP / width(vector)).max(8);
    let rows = Count::tiles(kernel, &[Role::Outer], width(vector)).fixed().unwrap_or(wanted);
    let shared = group(BLOCK / power_of_two(rows, 1, wanted)).long(kernel, 128);

    let alone = group(1).config(kernel);
    let mut configs = vec![group(1).short(kernel, WINDOW)];
    configs.extend(shared.into_iter().map(|config| config.up_to(&alone.geometry.blocks, FEW_BLOCKS)));
    configs.push(alone);
    configs
}

fn along_rows(kernel: &Kernel) -> Vec<Config> {
    let (rows, length) = (Count::points(kernel, &[Role::Outer]), Count::points(kernel, &[Role::Inner]));
    let fastest = kernel.axes_with(Role::Inner).last();
    let vector = fastest.and_then(|axis| Vector::along(kernel, axis, 8));
    let group = |threads| RowGroup { vector, ..RowGroup::of(threads) };

    let mut configs = Vec::new();
    let is_window = fastest.is_none_or(|axis| kernel.axes[axis].extent.fixed().is_some_and(|run| run <= 8));
    if is_window && rows.fixed() != Some(1) {
        configs.push(group(1).short(kernel, 4 * WINDOW));
    }
    let held = BLOCK * POINTS_PER_THREAD;
    match length.fixed() {
        // A few rows finish soonest with one item per thread. Many need a batch of loads in flight from each
        // thread.
        Some(length) => {
            let vectors = length / width(vector);
            let spread = group(power_of_two(vectors, 1, BLOCK));
            let min_threads = spread.threads.min((WARP / width(vector)).max(8));
            let dense = group(power_of_two((vectors - 1) / spread.batch() + 1, min_threads, BLOCK));
            let spread = spread.short(kernel, held);
            configs.push(spread.clone().up_to(&spread.geometry.blocks, FEW_BLOCKS));
            configs.push(dense.short(kernel, held));
        }
        None => configs.extend(
            [(WARP, 4 * WARP), (WARP, WARP * POINTS_PER_THREAD), (BLOCK, held)]
                .map(|(threads, max)| group(threads).short(kernel, max)),
        ),
    }
    configs.extend(group(BLOCK).long(kernel, 512));
    configs
}

/// The first power of two from `count` on, within bounds that are powers of two.
fn power_of_two(count: i64, min: i64, max: i64) -> i64 {
    (count.clamp(min, max) as u64).next_power_of_two() as i64
}
