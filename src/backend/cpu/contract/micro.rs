//! The micro-kernels: *strips* of up to [`ROWS`] rows times one packed panel after another, summed in registers.

use std::ops::Range;

use crate::backend::cpu::simd::{CACHE_LINE, Compiled, Routine, Simd, Vector, prefetch};
use crate::backend::cpu::tile::View;

/// The rows of a register tile. With four vectors of columns it takes 29 of 32 registers; with two, 15 of 16.
pub(in crate::backend::cpu) const ROWS: usize = 6;

/// What happens to sums before they leave the registers, and where they go.
/// Each view has contiguous lanes of `f32`.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Finish {
    /// Added in order.
    pub addends: [Option<View>; 3],
    /// Then the bounds, neither NaN, that the result is kept within.
    pub clamp: Option<[f32; 2]>,
    pub out: View,
    /// The output and the last addend are unlikely to be in the cache.
    pub is_far: bool,
}

impl Finish {
    /// Stores the sums as they are.
    pub fn plain(out: View) -> Self {
        Self { addends: [None; 3], clamp: None, out, is_far: false }
    }

    /// The same for the points from this row on.
    pub fn from(&self, row: usize) -> Self {
        let addends = self.addends.map(|addend| addend.map(|view| view.from(row, 0)));
        Self { addends, out: self.out.from(row, 0), ..*self }
    }

    /// Starts to fetch what finishing these points will touch.
    #[inline(always)]
    fn prefetch(&self, rows: Range<usize>, columns: Range<usize>) {
        let residual = self.addends[2].unwrap_or(self.out);
        for row in rows {
            for line in 0..(columns.len() * size_of::<f32>()).div_ceil(CACHE_LINE) {
                let offset = columns.start * size_of::<f32>() + line * CACHE_LINE;
                prefetch(self.out.at::<u8>(row, 0).wrapping_add(offset));
                prefetch(residual.at::<u8>(row, 0).wrapping_add(offset));
            }
        }
    }

    /// Finishes `ROWS` by `VECTORS` sums from this row and column on. The last vector has `last` lanes.
    ///
    /// # Safety
    /// The views cover those points.
    #[inline(always)]
    pub unsafe fn apply<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        mut sums: [[V; VECTORS]; ROWS],
        (first, column): (usize, usize),
        last: usize,
    ) {
        for addend in &self.addends {
            let Some(addend) = addend else { continue };
            for (row, sums) in sums.iter_mut().enumerate() {
                let source = addend.at::<f32>(first + row, 0).wrapping_add(column);
                for (vector, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the caller's promise.
                    *sum = *sum + unsafe { load::<V, VECTORS>(source, vector, last) };
                }
            }
        }
        if let Some([low, high]) = self.clamp {
            for sum in sums.as_flattened_mut() {
                *sum = sum.at_least(sum.constant(low)).at_most(sum.constant(high));
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            let target = self.out.at::<f32>(first + row, 0).wrapping_add(column);
            for (vector, sum) in sums.iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe {
                    if vector + 1 < VECTORS || last == V::LANES {
                        sum.store(target.add(vector * V::LANES));
                    } else {
                        sum.store_first(target.add(vector * V::LANES), last);
                    }
                }
            }
        }
    }
}

/// One of the `VECTORS` vectors at `source`, the last of which has `last` lanes.
#[inline(always)]
unsafe fn load<V: Vector, const VECTORS: usize>(source: *const f32, vector: usize, last: usize) -> V {
    // SAFETY: the caller's promise.
    unsafe {
        let source = source.add(vector * V::LANES);
        if vector + 1 < VECTORS { V::load(source) } else { V::load_first(source, last) }
    }
}

/// The arguments of a micro-kernel. All that they point at can be read, and the output written.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Block {
    /// For each segment in turn, where each of the rows starts.
    pub table: *const *const f32,
    pub rows: usize,
    pub segments: usize,
    /// The elements of each segment to skip, and then to use. In a depthwise conv the columns follow, and
    /// `depth` is 1.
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

pub(in crate::backend::cpu) fn kernel(simd: Simd, depthwise: bool) -> Compiled<Block> {
    if depthwise { simd.compiled::<Micro<true>>() } else { simd.compiled::<Micro<false>>() }
}

/// The pace at which the strips of this many rows together fetch as much as each of them reads.
pub(super) fn pace(panel: usize, rows: usize) -> usize {
    (panel * size_of::<f32>()).div_ceil(rows.div_ceil(ROWS)).min(2 * CACHE_LINE)
}

struct Micro<const DEPTHWISE: bool>;

impl<const DEPTHWISE: bool> Routine for Micro<DEPTHWISE> {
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

impl<const DEPTHWISE: bool> Micro<DEPTHWISE> {
    /// Multiplies `HEIGHT` rows by each panel. Returns how far the prefetching has come.
    #[inline(always)]
    unsafe fn strip<V: Vector, const HEIGHT: usize>(
        block: &Block,
        row: usize,
        mut ahead: *const u8,
    ) -> *const u8 {
        let mut column = 0;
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

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn tile<V: Vector, const HEIGHT: usize, const VECTORS: usize>(
        block: &Block,
        (first, column): (usize, usize),
        last: usize,
        mut ahead: *const u8,
    ) -> *const u8 {
        let width = VECTORS * V::LANES;
        let mut rhs = block.rhs.wrapping_add(column * block.rhs_rows + block.first_row * width);
        // SAFETY: the caller's promise.
        unsafe {
            if block.finish.is_far {
                block.finish.prefetch(first..first + HEIGHT, column..column + width);
            }
            let mut sums = [[V::splat(0.0); VECTORS]; HEIGHT];
            let mut weights = [V::splat(0.0); VECTORS];
            for segment in 0..block.segments {
                let rows = *block.table.add(segment * block.rows + first).cast::<[*const f32; HEIGHT]>();
                for depth in block.skip..block.skip + if DEPTHWISE { 1 } else { block.depth } {
                    for vector in 0..VECTORS {
                        weights[vector] = V::load(rhs.wrapping_add(vector * V::LANES));
                    }
                    rhs = rhs.wrapping_add(width);
                    if const { !DEPTHWISE && HEIGHT > 1 && VECTORS > 1 } {
                        prefetch(ahead);
                        if width * size_of::<f32>() > 2 * CACHE_LINE {
                            prefetch(ahead.wrapping_add(CACHE_LINE));
                        }
                        ahead = ahead.wrapping_add(block.ahead.1);
                    }
                    for row in 0..HEIGHT {
                        let source = rows[row].wrapping_add(depth);
                        for vector in 0..VECTORS {
                            let x = match DEPTHWISE {
                                true => load::<V, VECTORS>(source.wrapping_add(column), vector, last),
                                false => V::splat(*source),
                            };
                            sums[row][vector] = x.mul_add(weights[vector], sums[row][vector]);
                        }
                    }
                }
            }
            block.finish.apply(sums, (first, column), last);
        }
        ahead
    }
}
