//! The micro-kernels: up to [`ROWS`] rows times one packed panel after another, summed in registers.

use crate::backend::cpu::simd::{Compiled, Routine, Simd, Vector, prefetch};
use crate::backend::cpu::tile::View;

/// The rows of a register tile. With four vectors of columns it takes 29 of 32 registers; with two, 15 of 16.
pub(in crate::backend::cpu) const ROWS: usize = 6;

const CACHE_LINE: usize = 64;

/// What happens to sums before they leave the registers, and where they go.
/// Each view has contiguous lanes of `f32`.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Finish {
    /// Added in order.
    pub addends: [Option<View>; 3],
    /// Then the bounds, neither NaN, that the result is kept within.
    pub clamp: Option<[f32; 2]>,
    pub out: View,
}

impl Finish {
    /// Stores the sums as they are.
    pub fn plain(out: View) -> Self {
        Self { addends: [None; 3], clamp: None, out }
    }

    /// The same for the points from this row on.
    pub fn from(&self, row: usize) -> Self {
        let addends = self.addends.map(|addend| addend.map(|view| view.from(row, 0)));
        Self { addends, clamp: self.clamp, out: self.out.from(row, 0) }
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
pub(in crate::backend::cpu) struct Strip {
    /// For each segment, where each row starts.
    pub table: *const [*const f32; ROWS],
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

/// The micro-kernel for each number of rows, from 1.
pub(in crate::backend::cpu) type Kernels = [Compiled<Strip>; ROWS];

pub(in crate::backend::cpu) fn kernels(simd: Simd, depthwise: bool) -> Kernels {
    macro_rules! each {
        ($($rows:literal)*) => {
            [$(if depthwise { simd.compiled::<Micro<$rows, true>>() } else { simd.compiled::<Micro<$rows, false>>() }),*]
        };
    }
    each!(1 2 3 4 5 6)
}

/// The heights of the fewest strips, as even as can be, that make up `rows`.
pub(in crate::backend::cpu) fn heights(rows: usize) -> impl Iterator<Item = usize> {
    let strips = rows.div_ceil(ROWS).max(1);
    let (least, taller) = (rows / strips, rows % strips);
    (0..strips).map(move |strip| least + usize::from(strip < taller))
}

/// The pace at which this many strips together fetch as much as each of them reads.
pub(super) fn pace(panel: usize, strips: usize) -> usize {
    (panel * size_of::<f32>()).div_ceil(strips).min(2 * CACHE_LINE)
}

struct Micro<const HEIGHT: usize, const DEPTHWISE: bool>;

impl<const HEIGHT: usize, const DEPTHWISE: bool> Routine for Micro<HEIGHT, DEPTHWISE> {
    type Arguments = Strip;

    #[inline(always)]
    unsafe fn run<V: Vector>(strip: &Strip) {
        let mut ahead = strip.ahead.0;
        let mut column = 0;
        while column < strip.columns {
            let width = (strip.columns - column).min(V::LANES * V::PANEL_VECTORS);
            let last = (width - 1) % V::LANES + 1;
            // SAFETY: the caller's promise.
            unsafe {
                match width.div_ceil(V::LANES) {
                    4 if const { V::PANEL_VECTORS == 4 } => {
                        Self::panel::<V, 4>(strip, column, last, &mut ahead)
                    }
                    3 if const { V::PANEL_VECTORS == 4 } => {
                        Self::panel::<V, 3>(strip, column, last, &mut ahead)
                    }
                    2 => Self::panel::<V, 2>(strip, column, last, &mut ahead),
                    _ => Self::panel::<V, 1>(strip, column, last, &mut ahead),
                }
            }
            column += width;
        }
    }
}

impl<const HEIGHT: usize, const DEPTHWISE: bool> Micro<HEIGHT, DEPTHWISE> {
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn panel<V: Vector, const VECTORS: usize>(
        strip: &Strip,
        column: usize,
        last: usize,
        ahead: &mut *const u8,
    ) {
        let width = VECTORS * V::LANES;
        let mut rhs = strip.rhs.wrapping_add(column * strip.rhs_rows + strip.first_row * width);
        // SAFETY: the caller's promise.
        unsafe {
            let mut sums = [[V::splat(0.0); VECTORS]; HEIGHT];
            let mut weights = [V::splat(0.0); VECTORS];
            for segment in 0..strip.segments {
                let rows = *strip.table.add(segment);
                for depth in strip.skip..strip.skip + if DEPTHWISE { 1 } else { strip.depth } {
                    for vector in 0..VECTORS {
                        weights[vector] = V::load(rhs.wrapping_add(vector * V::LANES));
                    }
                    rhs = rhs.wrapping_add(width);
                    if !DEPTHWISE {
                        prefetch(*ahead);
                        if width * size_of::<f32>() > 2 * CACHE_LINE {
                            prefetch(ahead.wrapping_add(CACHE_LINE));
                        }
                        *ahead = ahead.wrapping_add(strip.ahead.1);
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
            strip.finish.apply(sums, (0, column), last);
        }
    }
}
