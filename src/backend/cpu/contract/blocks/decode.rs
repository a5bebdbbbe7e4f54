//! Reading packed codes and scales, and decoding them into panels of `f32`.

use std::ops::Range;

use fusegraph_codegen::ir::Shift;

use crate::DType;
use crate::backend::cpu::simd::{Routine, Vector};

/// With this added, an integer below it is the low bits of an `f32`.
const INTEGER_BIAS: f32 = (1 << 23) as f32;

/// Some neighbouring panels of an encoded operand.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    /// Of the codes, the scales and any shifts.
    pub starts: [*const u8; 3],
    pub column_bytes: [usize; 3],
    pub columns: usize,
    pub bits: u32,
    pub block: usize,
    pub shift: Shift,
    /// What each byte of codes or zero points is combined with, by exclusive or, to be unsigned.
    pub flip: u8,
    pub scales: DType,
}

// SAFETY: the pointers are to weights, which nothing writes.
unsafe impl Send for Panels {}
// SAFETY: as above.
unsafe impl Sync for Panels {}

/// A vector of columns in one panel.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// The panel's first column and its padded width, and the vector's first column within it.
    pub first: usize,
    pub width: usize,
    pub column: usize,
}

impl Panels {
    /// The first vector of each panel.
    #[inline(always)]
    pub fn each<V: Vector>(&self) -> impl Iterator<Item = Place> + use<V> {
        let (padded, panel) = (self.columns.next_multiple_of(V::LANES), V::LANES * V::PANEL_VECTORS);
        (0..padded).step_by(panel).map(move |first| Place {
            first,
            width: panel.min(padded - first),
            column: 0,
        })
    }

    /// Where a packed row of a part is, whose elements have this size.
    #[inline(always)]
    pub fn at(
        &self,
        part: usize,
        Place { first, width, column }: Place,
        row: usize,
        size: usize,
    ) -> *const u8 {
        self.starts[part].wrapping_add(first * self.column_bytes[part] + (row * width + column) * size)
    }

    /// A vector of words of unsigned codes.
    ///
    /// # Safety
    /// As [`Vector::load`].
    #[inline(always)]
    pub unsafe fn codes<V: Vector>(&self, source: *const u8, bits: u32) -> V {
        // SAFETY: the caller's promise.
        let words = unsafe { V::load(source.cast()) };
        if bits == 8 { words ^ words.constant(f32::from_ne_bytes([self.flip; 4])) } else { words }
    }

    /// A block's scales (part 1) or offsets (part 2).
    ///
    /// # Safety
    /// The panel has this block and this part.
    #[inline(always)]
    pub unsafe fn floats<V: Vector>(&self, part: usize, place: Place, block: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe {
            match self.scales {
                DType::F16 => V::load_half(self.at(part, place, block, 2).cast()),
                DType::BF16 => V::splat(0.0).load_bf16(self.at(part, place, block, 2).cast()),
                _ => V::load(self.at(part, place, block, 4).cast()),
            }
        }
    }

    /// What is subtracted from a block's codes.
    ///
    /// # Safety
    /// The panel has this block.
    #[inline(always)]
    pub unsafe fn zero_points<V: Vector>(&self, place: Place, block: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe {
            let flip = V::splat(f32::from_bits(self.flip.into()));
            match self.shift {
                Shift::Constant(zero) => V::splat(zero as f32),
                Shift::ZeroPoints => {
                    (flip.load_bytes::<false>(self.at(2, place, block, 1)) ^ flip).to_float()
                }
                Shift::Offsets => V::splat(0.0),
            }
        }
    }
}

/// The code with this number in each word, less the zero point, as a float.
#[inline(always)]
pub(super) fn centered<V: Vector>(words: V, bits: u32, number: u32, zero_points: V) -> V {
    let (bias, mask) = (words.constant(INTEGER_BIAS), words.constant(f32::from_bits((1 << bits) - 1)));
    (words.shift_right(bits * number) & mask | bias) - (zero_points + bias)
}

/// The routine that writes some rows of the panels as a packed matrix of `f32`.
pub(super) struct Decode {
    pub panels: Panels,
    pub rows: Range<usize>,
    pub target: *mut f32,
}

impl Routine for Decode {
    type Arguments = Self;

    #[inline(always)]
    unsafe fn run<V: Vector>(Self { panels, rows, target }: &Self) {
        let per_word = (32 / panels.bits).ilog2();
        for panel in panels.each::<V>() {
            for block in rows.start / panels.block..rows.end.div_ceil(panels.block) {
                for column in (0..panel.width).step_by(V::LANES) {
                    let place = Place { column, ..panel };
                    // SAFETY: the caller's promise.
                    unsafe {
                        let (scales, zero_points) =
                            (panels.floats::<V>(1, place, block), panels.zero_points(place, block));
                        let offsets = if panels.shift == Shift::Offsets {
                            panels.floats(2, place, block)
                        } else {
                            V::splat(-0.0)
                        };
                        for row in
                            rows.start.max(block * panels.block)..rows.end.min((block + 1) * panels.block)
                        {
                            let words: V = panels.codes(panels.at(0, place, row >> per_word, 4), panels.bits);
                            let codes =
                                centered(words, panels.bits, row as u32 & ((1 << per_word) - 1), zero_points);
                            let at = panel.first * rows.len() + (row - rows.start) * panel.width + column;
                            codes.mul_add(scales, offsets).store(target.add(at));
                        }
                    }
                }
            }
        }
    }
}
