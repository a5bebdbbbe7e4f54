//! The BLIS-style micro-kernel: an MR x NR tile of sums in registers, updated by one outer product for each K.
//!
//! NR is the width of a packed panel. Each MR tile of rows goes through all the panels before the next starts.

use std::marker::PhantomData;

use super::dot::{Dot, Floats};
use super::grouped::Groups;
use super::register_epilogue::RegisterEpilogue;
use crate::backend::cpu::simd::{CACHE_LINE, Routine, Vector, prefetch};
use crate::backend::cpu::tile::{Combine, Sum};

/// The rows of a register tile. With four vectors of columns it takes 29 of 32 registers; with two, 15 of 16.
pub(in crate::backend::cpu) const MR: usize = 6;

/// The arguments of a micro-kernel. All that they point at can be read, and the output written.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct MicroArgs {
    /// The indirection buffer: where each row starts, segment by segment.
    pub pointers: *const *const f32,
    pub rows: usize,
    pub segments: usize,
    /// The packed rows of each segment to skip, and then to use.
    pub skip: usize,
    pub depth: usize,
    /// The first panel, the rows that each panel has, and the first of them to use.
    pub rhs: *const f32,
    pub rhs_rows: usize,
    pub first_row: usize,
    /// In lanes.
    pub columns: usize,
    pub epilogue: RegisterEpilogue,
    /// The address to prefetch from, and the bytes by which it advances for each K.
    pub prefetch_at: (*const u8, usize),
    pub groups: Groups,
}

impl MicroArgs {
    /// Multiplies whole rows of `depth` elements by a whole packed matrix, with no prefetching.
    pub fn dense(
        pointers: &[*const f32],
        depth: usize,
        rhs: *const f32,
        columns: usize,
        epilogue: RegisterEpilogue,
    ) -> Self {
        let (pointers, rows, prefetch_at) = (pointers.as_ptr(), pointers.len(), (rhs.cast(), 0));
        Self {
            pointers,
            rows,
            segments: 1,
            skip: 0,
            depth,
            rhs,
            rhs_rows: depth,
            first_row: 0,
            columns,
            epilogue,
            prefetch_at,
            groups: Groups::default(),
        }
    }
}

/// The bytes to prefetch for each K, so that the MR tiles of `rows` rows together prefetch as much as one reads.
/// A single tile prefetches half, and leaves the rest to the hardware prefetcher.
pub(super) fn prefetch_stride(panel: usize, rows: usize) -> usize {
    (panel * size_of::<f32>()).div_ceil(rows.div_ceil(MR).max(2))
}

pub(in crate::backend::cpu) struct MicroKernel<D = Floats>(PhantomData<D>);

impl<D: Dot> Routine for MicroKernel<D> {
    type Arguments = MicroArgs;

    #[inline(always)]
    unsafe fn run<V: Vector>(args: &MicroArgs) {
        let (mut row, mut prefetch_at) = (0, args.prefetch_at.0);
        while row < args.rows {
            // A last tile of one or two rows would be bound by its loads.
            let left = args.rows - row;
            let height = if left == MR + 1 || left == MR + 2 { MR - 2 } else { left.min(MR) };
            let height = (D::HEIGHTS & ((2 << height) - 1)).ilog2() as usize;
            // SAFETY: the caller's promise.
            prefetch_at = unsafe {
                match height {
                    6 if const { D::HEIGHTS >> 6 & 1 == 1 } => Self::row_tile::<V, 6>(args, row, prefetch_at),
                    5 if const { D::HEIGHTS >> 5 & 1 == 1 } => Self::row_tile::<V, 5>(args, row, prefetch_at),
                    4 if const { D::HEIGHTS >> 4 & 1 == 1 } => Self::row_tile::<V, 4>(args, row, prefetch_at),
                    3 if const { D::HEIGHTS >> 3 & 1 == 1 } => Self::row_tile::<V, 3>(args, row, prefetch_at),
                    2 if const { D::HEIGHTS >> 2 & 1 == 1 } => Self::row_tile::<V, 2>(args, row, prefetch_at),
                    _ => Self::row_tile::<V, 1>(args, row, prefetch_at),
                }
            };
            row += height;
        }
    }
}

impl<D: Dot> MicroKernel<D> {
    /// Multiplies `HEIGHT` rows by each panel. Returns how far the prefetching has come.
    ///
    /// # Safety
    /// As for `run`, and the rows must lie in `args`.
    #[inline(always)]
    unsafe fn row_tile<V: Vector, const HEIGHT: usize>(
        args: &MicroArgs,
        row: usize,
        mut prefetch_at: *const u8,
    ) -> *const u8 {
        let mut column = 0;
        // One or two rows take several panels at once, to hide the latency of the FMAs.
        // SAFETY: the caller's promise.
        unsafe {
            while HEIGHT == 1 && !D::IS_ALONG_DEPTH && column + 8 * V::LANES <= args.columns {
                Self::tile::<V, HEIGHT, 8>(args, (row, column), V::LANES, prefetch_at);
                column += 8 * V::LANES;
            }
            while HEIGHT <= 2 && V::PANEL_VECTORS < 4 && column + 4 * V::LANES <= args.columns {
                prefetch_at = Self::tile::<V, HEIGHT, 4>(args, (row, column), V::LANES, prefetch_at);
                column += 4 * V::LANES;
            }
        }
        while column < args.columns {
            let width = (args.columns - column).min(V::LANES * V::PANEL_VECTORS);
            let (at, last) = ((row, column), (width - 1) % V::LANES + 1);
            // SAFETY: the caller's promise.
            prefetch_at = unsafe {
                match width.div_ceil(V::LANES) {
                    4 if const { V::PANEL_VECTORS == 4 } => {
                        Self::tile::<V, HEIGHT, 4>(args, at, last, prefetch_at)
                    }
                    3 if const { V::PANEL_VECTORS == 4 } => {
                        Self::tile::<V, HEIGHT, 3>(args, at, last, prefetch_at)
                    }
                    2 => Self::tile::<V, HEIGHT, 2>(args, at, last, prefetch_at),
                    _ => Self::tile::<V, HEIGHT, 1>(args, at, last, prefetch_at),
                }
            };
            column += width;
        }
        prefetch_at
    }

    /// # Safety
    /// As for `run`, and the tile, whose last vector has `last` lanes, must lie in `args`.
    #[inline(always)]
    unsafe fn tile<V: Vector, const HEIGHT: usize, const VECTORS: usize>(
        args: &MicroArgs,
        (first, column): (usize, usize),
        last: usize,
        prefetch_at: *const u8,
    ) -> *const u8 {
        // SAFETY: the caller's promise.
        unsafe {
            if !D::IS_ALONG_DEPTH {
                args.epilogue.prefetch::<V, HEIGHT, VECTORS>(first, column);
            }
            let mut tile = Tile::<V, HEIGHT, VECTORS> {
                sums: [[V::splat(0.0); VECTORS]; HEIGHT],
                rhs: args.rhs.wrapping_add(
                    column * args.rhs_rows + args.first_row * Tile::<V, HEIGHT, VECTORS>::WIDTH,
                ),
                next_panel: args.rhs_rows * V::PANEL_VECTORS * V::LANES,
                prefetch_at: (prefetch_at, args.prefetch_at.1),
            };
            let end = args.skip + args.depth;
            // With 16 registers a step is so short that the loop's own instructions take a twentieth of the time.
            let unrolls = const { V::REGISTERS == 16 && HEIGHT >= 4 && D::PARTS == 1 };
            let unrolled = if unrolls { end - args.depth % 4 } else { args.skip };
            for segment in 0..args.segments {
                let rows = *args.pointers.add(segment * args.rows + first).cast::<[*const f32; HEIGHT]>();
                let mut depth = args.skip;
                while unrolls && depth != unrolled {
                    tile.prefetch(2);
                    tile.step::<D>(&rows, depth);
                    tile.step::<D>(&rows, depth + 1);
                    tile.prefetch(2);
                    tile.step::<D>(&rows, depth + 2);
                    tile.step::<D>(&rows, depth + 3);
                    depth += 4;
                }
                for depth in unrolled..end {
                    tile.prefetch(1);
                    tile.step::<D>(&rows, depth);
                }
            }
            match D::SUMS_FLOATS {
                _ if D::IS_ALONG_DEPTH => {
                    let mut totals = [[V::splat(0.0)]; HEIGHT];
                    for ([totals], sums) in totals.iter_mut().zip(tile.sums) {
                        for (column, sum) in sums.into_iter().enumerate() {
                            *totals = sum.first_lanes(column).select(*totals, Sum::across(sum));
                        }
                    }
                    args.epilogue.apply(totals, HEIGHT, (first, column / V::LANES), VECTORS);
                }
                true => args.epilogue.apply(tile.sums, HEIGHT, (first, column), last),
                false => args.epilogue.store(tile.sums, HEIGHT, (first, column), last),
            }
            tile.prefetch_at.0
        }
    }
}

/// The accumulators, and their position along K in one or more panels.
struct Tile<V, const HEIGHT: usize, const VECTORS: usize> {
    sums: [[V; VECTORS]; HEIGHT],
    /// The next row of the first panel, and the elements from there to that of the second.
    rhs: *const f32,
    next_panel: usize,
    /// As in a [`MicroArgs`].
    prefetch_at: (*const u8, usize),
}

impl<V: Vector, const HEIGHT: usize, const VECTORS: usize> Tile<V, HEIGHT, VECTORS> {
    /// The elements of a panel's row.
    const WIDTH: usize = V::LANES * if VECTORS < V::PANEL_VECTORS { VECTORS } else { V::PANEL_VECTORS };

    /// Prefetches for this many steps, at any [`prefetch_stride`].
    #[inline(always)]
    fn prefetch(&mut self, steps: usize) {
        if const { HEIGHT > 1 && VECTORS > 1 } {
            for line in 0..(steps * Self::WIDTH * size_of::<f32>() / 2).div_ceil(CACHE_LINE) {
                prefetch(self.prefetch_at.0.wrapping_add(line * CACHE_LINE));
            }
            self.prefetch_at.0 = self.prefetch_at.0.wrapping_add(steps * self.prefetch_at.1);
        }
    }

    /// Adds the outer product of the rows' elements at `depth` and the panels' next row.
    ///
    /// # Safety
    /// Each row must have an element at `depth`, and the panels a next row.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn step<D: Dot>(&mut self, rows: &[*const f32; HEIGHT], depth: usize) {
        let mut weights = self.sums[0];
        // SAFETY: the caller's promise.
        unsafe {
            for part in 0..D::PARTS {
                for vector in 0..VECTORS {
                    let (panel, within) = (vector / V::PANEL_VECTORS, vector % V::PANEL_VECTORS);
                    weights[vector] = D::weights(
                        V::load(self.rhs.wrapping_add(panel * self.next_panel + within * V::LANES)),
                        part,
                    );
                }
                for row in 0..HEIGHT {
                    let bytes = if D::IS_ALONG_DEPTH { size_of::<V>() } else { D::LHS_BYTES };
                    let x = D::broadcast(rows[row].wrapping_byte_add((depth * D::PARTS + part) * bytes));
                    for vector in 0..VECTORS {
                        self.sums[row][vector] = D::add(self.sums[row][vector], x, weights[vector]);
                    }
                }
            }
            self.rhs = self.rhs.wrapping_add(Self::WIDTH);
        }
    }
}
