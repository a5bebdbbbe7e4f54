//! The micro-kernels: *strips* of up to [`ROWS`] rows times one packed panel after another, summed in registers.

use super::finish::Finish;
use crate::backend::cpu::simd::{CACHE_LINE, Routine, Vector, prefetch};

/// The rows of a register tile. With four vectors of columns it takes 29 of 32 registers; with two, 15 of 16.
pub(in crate::backend::cpu) const ROWS: usize = 6;

/// The arguments of a micro-kernel. All that they point at can be read, and the output written.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Block {
    /// For each segment in turn, where each of the rows starts.
    pub table: *const *const f32,
    pub rows: usize,
    pub segments: usize,
    /// The elements of each segment to skip, and then to use.
    pub skip: usize,
    pub depth: usize,
    /// The first panel, the rows that each panel has, and the first of them to use.
    pub rhs: *const f32,
    pub rhs_rows: usize,
    pub first_row: usize,
    pub columns: usize,
    pub finish: Finish,
    /// Memory to bring into the cache meanwhile: its start, and the bytes to move on for each row of a panel.
    pub ahead: (*const u8, usize),
}

impl Block {
    /// Multiplies whole rows of `depth` elements by a whole packed matrix, with no prefetching.
    pub fn dense(
        table: &[*const f32],
        depth: usize,
        rhs: *const f32,
        columns: usize,
        finish: Finish,
    ) -> Self {
        let (table, rows, ahead) = (table.as_ptr(), table.len(), (rhs.cast(), 0));
        Self {
            table,
            rows,
            segments: 1,
            skip: 0,
            depth,
            rhs,
            rhs_rows: depth,
            first_row: 0,
            columns,
            finish,
            ahead,
        }
    }
}

/// The pace at which the strips of this many rows together fetch as much as each of them reads.
/// A strip alone fetches half, and leaves the rest to the processor.
pub(super) fn pace(panel: usize, rows: usize) -> usize {
    (panel * size_of::<f32>()).div_ceil(rows.div_ceil(ROWS).max(2))
}

pub(in crate::backend::cpu) struct Micro;

impl Routine for Micro {
    type Arguments = Block;

    #[inline(always)]
    unsafe fn run<V: Vector>(block: &Block) {
        let (mut row, mut ahead) = (0, block.ahead.0);
        while row < block.rows {
            // A strip of one or two rows would wait on its loads.
            let left = block.rows - row;
            let height = if left == ROWS + 1 || left == ROWS + 2 { ROWS - 2 } else { left.min(ROWS) };
            // SAFETY: the caller's promise.
            ahead = unsafe {
                match height {
                    6 => Self::strip::<V, 6>(block, row, ahead),
                    5 => Self::strip::<V, 5>(block, row, ahead),
                    4 => Self::strip::<V, 4>(block, row, ahead),
                    3 => Self::strip::<V, 3>(block, row, ahead),
                    2 => Self::strip::<V, 2>(block, row, ahead),
                    _ => Self::strip::<V, 1>(block, row, ahead),
                }
            };
            row += height;
        }
    }
}

impl Micro {
    /// Multiplies `HEIGHT` rows by each panel. Returns how far the prefetching has come.
    ///
    /// # Safety
    /// As for `run`, and the rows must lie in `block`.
    #[inline(always)]
    unsafe fn strip<V: Vector, const HEIGHT: usize>(
        block: &Block,
        row: usize,
        mut ahead: *const u8,
    ) -> *const u8 {
        let mut column = 0;
        // One or two rows take several panels at once, or each sum would wait for its last addition.
        // SAFETY: the caller's promise.
        unsafe {
            while HEIGHT == 1 && column + 8 * V::LANES <= block.columns {
                Self::tile::<V, HEIGHT, 8>(block, (row, column), V::LANES, ahead);
                column += 8 * V::LANES;
            }
            while HEIGHT <= 2 && V::PANEL_VECTORS < 4 && column + 4 * V::LANES <= block.columns {
                ahead = Self::tile::<V, HEIGHT, 4>(block, (row, column), V::LANES, ahead);
                column += 4 * V::LANES;
            }
        }
        while column < block.columns {
            let width = (block.columns - column).min(V::LANES * V::PANEL_VECTORS);
            let (at, last) = ((row, column), (width - 1) % V::LANES + 1);
            // SAFETY: the caller's promise.
            ahead = unsafe {
                match width.div_ceil(V::LANES) {
                    4 if const { V::PANEL_VECTORS == 4 } => {
                        Self::tile::<V, HEIGHT, 4>(block, at, last, ahead)
                    }
                    3 if const { V::PANEL_VECTORS == 4 } => {
                        Self::tile::<V, HEIGHT, 3>(block, at, last, ahead)
                    }
                    2 => Self::tile::<V, HEIGHT, 2>(block, at, last, ahead),
                    _ => Self::tile::<V, HEIGHT, 1>(block, at, last, ahead),
                }
            };
            column += width;
        }
        ahead
    }

    /// # Safety
    /// As for `run`, and the tile, whose last vector has `last` lanes, must lie in `block`.
    #[inline(always)]
    unsafe fn tile<V: Vector, const HEIGHT: usize, const VECTORS: usize>(
        block: &Block,
        (first, column): (usize, usize),
        last: usize,
        ahead: *const u8,
    ) -> *const u8 {
        // SAFETY: the caller's promise.
        unsafe {
            if block.finish.is_far {
                block.finish.prefetch::<V, HEIGHT, VECTORS>(first, column);
            }
            let mut tile = Tile::<V, HEIGHT, VECTORS> {
                sums: [[V::splat(0.0); VECTORS]; HEIGHT],
                rhs: block.rhs.wrapping_add(
                    column * block.rhs_rows + block.first_row * Tile::<V, HEIGHT, VECTORS>::WIDTH,
                ),
                next_panel: block.rhs_rows * V::PANEL_VECTORS * V::LANES,
                ahead: (ahead, block.ahead.1),
            };
            let end = block.skip + block.depth;
            // With 16 registers a step is so short that the loop's own instructions take a twentieth of the time.
            let unrolls = const { V::REGISTERS == 16 && HEIGHT >= 4 };
            let unrolled = if unrolls { end - block.depth % 4 } else { block.skip };
            for segment in 0..block.segments {
                let rows = *block.table.add(segment * block.rows + first).cast::<[*const f32; HEIGHT]>();
                let mut depth = block.skip;
                while unrolls && depth != unrolled {
                    tile.fetch(2);
                    tile.step(&rows, depth);
                    tile.step(&rows, depth + 1);
                    tile.fetch(2);
                    tile.step(&rows, depth + 2);
                    tile.step(&rows, depth + 3);
                    depth += 4;
                }
                for depth in unrolled..end {
                    tile.fetch(1);
                    tile.step(&rows, depth);
                }
            }
            block.finish.apply(tile.sums, HEIGHT, (first, column), last);
            tile.ahead.0
        }
    }
}

/// Sums in registers, on their way down one or more panels.
struct Tile<V, const HEIGHT: usize, const VECTORS: usize> {
    sums: [[V; VECTORS]; HEIGHT],
    /// The next row of the first panel, and the elements from there to that of the second.
    rhs: *const f32,
    next_panel: usize,
    /// As in a [`Block`].
    ahead: (*const u8, usize),
}

impl<V: Vector, const HEIGHT: usize, const VECTORS: usize> Tile<V, HEIGHT, VECTORS> {
    /// The elements of a panel's row.
    const WIDTH: usize = V::LANES * if VECTORS < V::PANEL_VECTORS { VECTORS } else { V::PANEL_VECTORS };

    /// Prefetches for this many steps, at any [`pace`].
    #[inline(always)]
    fn fetch(&mut self, steps: usize) {
        if const { HEIGHT > 1 && VECTORS > 1 } {
            for line in 0..(steps * Self::WIDTH * size_of::<f32>() / 2).div_ceil(CACHE_LINE) {
                prefetch(self.ahead.0.wrapping_add(line * CACHE_LINE));
            }
            self.ahead.0 = self.ahead.0.wrapping_add(steps * self.ahead.1);
        }
    }

    /// Adds the products of the rows' elements at `depth` and the panels' next row.
    ///
    /// # Safety
    /// Each row must have an element at `depth`, and the panels a next row.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn step(&mut self, rows: &[*const f32; HEIGHT], depth: usize) {
        let mut weights = self.sums[0];
        // SAFETY: the caller's promise.
        unsafe {
            for vector in 0..VECTORS {
                let (panel, within) = (vector / V::PANEL_VECTORS, vector % V::PANEL_VECTORS);
                weights[vector] = V::load(self.rhs.wrapping_add(panel * self.next_panel + within * V::LANES));
            }
            self.rhs = self.rhs.wrapping_add(Self::WIDTH);
            for row in 0..HEIGHT {
                let x = V::splat(*rows[row].wrapping_add(depth));
                for vector in 0..VECTORS {
                    self.sums[row][vector] = x.mul_add(weights[vector], self.sums[row][vector]);
                }
            }
        }
    }
}
