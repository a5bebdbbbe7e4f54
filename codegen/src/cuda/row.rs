//! Row kernels: which team of threads takes each row.
//!
//! A short row stays in its team's registers. Where memory runs across the rows, as in pooling and
//! in sums of columns, a team takes a vector of them. A few long rows are each split among blocks.

use super::choice::{BLOCK, Choice, Count, Strategy};
use super::passes::passes;
use super::printer::{Printer, emit};
use super::turns::can_unroll;
use super::vector::{Vector, accesses, is_contiguous, width};
use crate::ir::{Kernel, Op, Role};

pub(super) const WARP: i64 = 32;
/// The most points of a row that a thread unrolls its loops over.
const POINTS_PER_THREAD: i64 = 32;
/// The most points of a row that one thread takes alone, however few the rows are.
const WINDOW: i64 = 16;
/// A row that takes each thread more turns than this is worth the extra launches of a split.
const LONG_TURNS: i64 = 32;
/// With no more blocks than this, a large GPU has too few loads in flight to fill its memory bus.
const FEW_BLOCKS: i64 = 256;

/// The threads that share a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Team {
    /// How many are in one block.
    pub threads: i64,
    /// Neighbouring threads take neighbouring rows, and not neighbouring points of one.
    strided: bool,
    /// The blocks that share a row.
    pub parts: i64,
    /// Across the rows if the team is strided, and else along them.
    pub vector: Option<Vector>,
    /// The vectors that a thread takes at most, if its loops are unrolled whole.
    pub turns: Option<i64>,
}

impl Team {
    pub fn of(threads: i64) -> Self {
        Self { threads, strided: false, parts: 1, vector: None, turns: None }
    }

    pub fn across(self) -> Option<Vector> {
        self.vector.filter(|_| self.strided)
    }

    pub fn along(self) -> Option<Vector> {
        self.vector.filter(|_| !self.strided)
    }

    /// The turns that a thread should have in flight at once.
    pub fn batch(self) -> i64 {
        if self.vector.is_some() { 4 } else { 8 }
    }

    /// The points of a row that the whole team takes in one turn.
    fn stride(self) -> i64 {
        self.parts * self.threads * width(self.along())
    }

    /// The choice for rows of any length.
    pub fn choice(self, kernel: &Kernel) -> Choice {
        self.unrolled(kernel, Count::points(kernel, &[Role::Inner]).fixed())
    }

    /// The choice for rows of up to `most` points.
    fn short(self, kernel: &Kernel, most: i64) -> Choice {
        let length = Count::points(kernel, &[Role::Inner]);
        self.unrolled(kernel, length.fixed().or(Some(most))).up_to(&length, most)
    }

    /// Loops are unrolled whole if the rows have a longest `length`, and it and the body are short enough.
    fn unrolled(self, kernel: &Kernel, length: Option<i64>) -> Choice {
        let turns = length.map(|length| (length - 1).max(0) / self.stride() + 1).filter(|&turns| {
            let points = turns.saturating_mul(width(self.vector));
            (points <= POINTS_PER_THREAD || self.threads == 1 && turns <= WINDOW)
                && can_unroll(kernel, points)
        });
        let rows_per_block = BLOCK / self.threads * width(self.across());
        let blocks = Count::groups(kernel, &[Role::Outer], rows_per_block) * self.parts.into();
        let mut choice = Choice::new(Strategy::Teams(Self { turns, ..self }), blocks, BLOCK);
        if self.parts > 1 {
            let reductions = kernel.body.iter().filter(|inst| matches!(inst.op, Op::Reduce(..))).count();
            choice.geometry.passes = passes(kernel).len() as u32;
            choice.geometry.scratch_per_block = reductions * rows_per_block as usize * size_of::<u64>();
        }
        choice
    }

    /// Whole rows, unless they are long and few. The fewest are split into `most_parts`.
    fn long(self, kernel: &Kernel, most_parts: i64) -> Vec<Choice> {
        let (whole, length) = (self.choice(kernel), Count::points(kernel, &[Role::Inner]));
        if passes(kernel).len() == 1 {
            return vec![whole];
        }
        let [some, many] = [16, most_parts].map(|parts| Self { parts, ..self });
        let blocks = &whole.geometry.blocks;
        vec![
            whole.clone().up_to(&length, LONG_TURNS * self.stride()),
            some.choice(kernel).up_to(blocks, FEW_BLOCKS).up_to(&length, LONG_TURNS / 2 * some.stride()),
            many.choice(kernel).up_to(blocks, FEW_BLOCKS / some.parts),
            some.choice(kernel).up_to(blocks, FEW_BLOCKS),
            whole,
        ]
    }

    /// Defines `Threads`, and the `Outer` axes of this thread's row.
    pub fn introduce(self, printer: &mut Printer<'_>) {
        let Self { threads, strided, parts, .. } = self;
        emit!(printer, "using Threads = Team<{BLOCK}, {threads}, {strided}, {parts}>;");
        if !printer.kernel.axes_with(Role::Outer).is_empty() {
            let rows = printer.vectors(&[Role::Outer], self.across());
            emit!(printer, "Index row = Threads::row<Index>({rows});");
            printer.unravel("row", &[Role::Outer], self.across());
        }
    }
}

/// Whether memory runs across the rows at least as much as along them.
pub(super) fn is_strided(kernel: &Kernel) -> bool {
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

pub(super) fn choices(kernel: &Kernel) -> Vec<Choice> {
    if is_strided(kernel) { across_rows(kernel) } else { along_rows(kernel) }
}

fn across_rows(kernel: &Kernel) -> Vec<Choice> {
    let vector = kernel.axes_with(Role::Outer).last().and_then(|axis| Vector::along(kernel, axis, 8));
    let team = |threads| Team { strided: true, vector, ..Team::of(threads) };
    // Enough neighbouring rows for a warp's request to fill lines of the cache, if there are so many.
    let wanted = (WARP / width(vector)).max(8);
    let rows = Count::groups(kernel, &[Role::Outer], width(vector)).fixed().unwrap_or(wanted);
    let shared = team(BLOCK / power_of_two(rows, 1, wanted)).long(kernel, 128);

    let alone = team(1).choice(kernel);
    let mut choices = vec![team(1).short(kernel, WINDOW)];
    choices.extend(shared.into_iter().map(|choice| choice.up_to(&alone.geometry.blocks, FEW_BLOCKS)));
    choices.push(alone);
    choices
}

fn along_rows(kernel: &Kernel) -> Vec<Choice> {
    let (rows, length) = (Count::points(kernel, &[Role::Outer]), Count::points(kernel, &[Role::Inner]));
    let fastest = kernel.axes_with(Role::Inner).last();
    let vector = fastest.and_then(|axis| Vector::along(kernel, axis, 8));
    let team = |threads| Team { vector, ..Team::of(threads) };

    let mut choices = Vec::new();
    let is_window = fastest.is_none_or(|axis| kernel.axes[axis].extent.fixed().is_some_and(|run| run <= 8));
    if is_window && rows.fixed() != Some(1) {
        choices.push(team(1).short(kernel, 4 * WINDOW));
    }
    let held = BLOCK * POINTS_PER_THREAD;
    match length.fixed() {
        // A few rows are done soonest in one turn. Many need a batch of loads in flight from each thread.
        Some(length) => {
            let vectors = length / width(vector);
            let spread = team(power_of_two(vectors, 1, BLOCK));
            let fewest = spread.threads.min((WARP / width(vector)).max(8));
            let dense = team(power_of_two((vectors - 1) / spread.batch() + 1, fewest, BLOCK));
            let spread = spread.short(kernel, held);
            choices.push(spread.clone().up_to(&spread.geometry.blocks, FEW_BLOCKS));
            choices.push(dense.short(kernel, held));
        }
        None => choices.extend(
            [(WARP, 4 * WARP), (WARP, WARP * POINTS_PER_THREAD), (BLOCK, held)]
                .map(|(threads, most)| team(threads).short(kernel, most)),
        ),
    }
    choices.extend(team(BLOCK).long(kernel, 512));
    choices
}

/// The first power of two from `count` on, within bounds that are powers of two.
fn power_of_two(count: i64, least: i64, most: i64) -> i64 {
    (count.clamp(least, most) as u64).next_power_of_two() as i64
}
