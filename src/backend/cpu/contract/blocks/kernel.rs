//! The micro-kernel that reads codes. It sums one block at a time in registers, and adds that, scaled, to the sums in L1.
//!
//! Each lane is a column, and a word of the left operand is broadcast against it, so there is no horizontal sum.

use fusegraph_codegen::ir::Shift;

use super::activations::{GROUP, Group};
use super::decode::{Panels, Place, centered};
use crate::backend::cpu::simd::{CACHE_LINE, Routine, Vector, prefetch};
use crate::backend::cpu::tile::View;

/// How far ahead the codes are prefetched, in bytes: enough to cover the latency of memory.
const PREFETCH_DISTANCE: usize = 4 << 10;

pub(super) struct Arguments {
    pub panels: Panels,
    /// Each row as `f32`, or else all rows' groups, one row after another.
    pub pointers: *const *const f32,
    pub quantized: *const Group,
    pub rows: usize,
    pub depth: usize,
    pub sums: View,
}

/// For codes of `BITS` bits, and a left operand that is `QUANTIZED` or not. The dot product of bytes may be `NATIVE`.
pub(super) struct Kernel<const BITS: u32, const QUANTIZED: bool, const NATIVE: bool>;

impl<const BITS: u32, const QUANTIZED: bool, const NATIVE: bool> Routine for Kernel<BITS, QUANTIZED, NATIVE> {
    type Arguments = Arguments;

    #[inline(always)]
    unsafe fn run<V: Vector>(arguments: &Arguments) {
        let mut row = 0;
        while row < arguments.rows {
            // SAFETY: the caller's promise.
            row += unsafe {
                match arguments.rows - row {
                    6.. if const { NATIVE && V::REGISTERS == 32 } => Self::rows::<V, 6>(arguments, row),
                    4.. => Self::rows::<V, 4>(arguments, row),
                    2.. => Self::rows::<V, 2>(arguments, row),
                    _ => Self::rows::<V, 1>(arguments, row),
                }
            };
        }
    }
}

#[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
impl<const BITS: u32, const QUANTIZED: bool, const NATIVE: bool> Kernel<BITS, QUANTIZED, NATIVE> {
    const PER_WORD: usize = 32 / BITS as usize;

    /// Multiplies `HEIGHT` rows by each panel, and returns that number.
    ///
    /// # Safety
    /// As for `run`, and the rows lie in `arguments`.
    #[inline(always)]
    unsafe fn rows<V: Vector, const HEIGHT: usize>(arguments: &Arguments, row: usize) -> usize {
        for panel in arguments.panels.each::<V>() {
            // SAFETY: the caller's promise.
            unsafe {
                match panel.width / V::LANES {
                    4 if const { V::PANEL_VECTORS == 4 } => Self::tile::<V, HEIGHT, 4>(arguments, row, panel),
                    2 if const { V::PANEL_VECTORS == 2 } => Self::tile::<V, HEIGHT, 2>(arguments, row, panel),
                    vectors => {
                        for vector in 0..vectors {
                            Self::tile::<V, HEIGHT, 1>(
                                arguments,
                                row,
                                Place { column: vector * V::LANES, ..panel },
                            );
                        }
                    }
                }
            }
        }
        HEIGHT
    }

    /// # Safety
    /// As for `run`, and the tile lies in `arguments`.
    #[inline(always)]
    unsafe fn tile<V: Vector, const HEIGHT: usize, const VECTORS: usize>(
        arguments: &Arguments,
        first: usize,
        mut place: Place,
    ) {
        let Arguments { panels, pointers, quantized, depth, sums, .. } = *arguments;
        if VECTORS > 1 {
            place.width = VECTORS * V::LANES;
        }
        let length = if QUANTIZED { panels.block.min(GROUP) } else { panels.block };
        let (steps, mut codes) = (depth / length, panels.at(0, place, 0, 4));
        let (mut block, mut left_in_block) = (0, panels.block);
        let vector_at = |vector: usize| Place { column: place.column + vector * V::LANES, ..place };
        let sums_at = |row: usize, vector: usize| {
            sums.at::<f32>(first + row, 0).wrapping_add(place.first + vector_at(vector).column)
        };
        // SAFETY: the caller's promise.
        unsafe {
            let zero = V::splat(0.0);
            for row in 0..HEIGHT {
                for vector in 0..VECTORS {
                    zero.store(sums_at(row, vector));
                }
            }
            for step in 0..steps {
                let group = |row: usize| &*quantized.add((first + row) * steps + step);
                let (mut partial, mut totals, mut zero_points) =
                    ([[zero; VECTORS]; HEIGHT], [zero; HEIGHT], [zero; VECTORS]);
                for row in 0..HEIGHT * usize::from(QUANTIZED) {
                    partial[row] = [V::splat(f32::from_bits(group(row).start as u32)); VECTORS];
                }
                for vector in 0..VECTORS * usize::from(!QUANTIZED) {
                    zero_points[vector] = panels.zero_points(vector_at(vector), block);
                }
                prefetch(panels.at(1, place, block + 8, panels.scales.size()));
                prefetch(panels.at(1, place, block + 8, panels.scales.size()).wrapping_add(CACHE_LINE));

                for word in 0..length / Self::PER_WORD {
                    for line in 0..(VECTORS * size_of::<V>()).div_ceil(CACHE_LINE) * usize::from(HEIGHT <= 4)
                    {
                        prefetch(codes.wrapping_add(PREFETCH_DISTANCE + line * CACHE_LINE));
                    }
                    for part in 0..if QUANTIZED { Self::PER_WORD / 4 } else { Self::PER_WORD } {
                        let mut weights = [zero; VECTORS];
                        for vector in 0..VECTORS {
                            let words: V = panels.codes(codes.add(vector * size_of::<V>()), BITS);
                            weights[vector] = match (QUANTIZED, BITS) {
                                (false, _) => centered(words, BITS, part as u32, zero_points[vector]),
                                (true, 4) => {
                                    words.shift_right(4 * part as u32)
                                        & zero.constant(f32::from_bits(0x0f0f_0f0f))
                                }
                                (true, _) => words,
                            };
                        }
                        for row in 0..HEIGHT {
                            let x = V::splat(match QUANTIZED {
                                true => {
                                    *group(row).codes.as_ptr().add(word * Self::PER_WORD + 4 * part).cast()
                                }
                                false => *(*pointers.add(first + row))
                                    .add(step * length + word * Self::PER_WORD + part),
                            });
                            totals[row] = totals[row] + x;
                            for vector in 0..VECTORS {
                                let sum = partial[row][vector];
                                partial[row][vector] = match (QUANTIZED, BITS) {
                                    (false, _) => x.mul_add(weights[vector], sum),
                                    (true, 4) => sum.dot_nibbles::<NATIVE>(weights[vector], x),
                                    (true, _) => sum.dot_bytes::<NATIVE>(weights[vector], x),
                                };
                            }
                        }
                    }
                    codes = codes.wrapping_add(4 * place.width);
                }

                let mut scales = [zero; VECTORS];
                for vector in 0..VECTORS {
                    scales[vector] = panels.floats(1, vector_at(vector), block);
                }
                for row in 0..HEIGHT {
                    let own = V::splat(if QUANTIZED { group(row).scale } else { 1.0 });
                    for vector in 0..VECTORS {
                        let sum = if QUANTIZED {
                            partial[row][vector].to_float() * own
                        } else {
                            partial[row][vector]
                        };
                        sum.mul_add(scales[vector], V::load(sums_at(row, vector)))
                            .store(sums_at(row, vector));
                    }
                }
                // A shift that the block's sums lack is added as a multiple of the sum of the left operand's elements.
                if panels.shift == Shift::Offsets || QUANTIZED && panels.shift == Shift::ZeroPoints {
                    for vector in 0..VECTORS {
                        let offsets = match panels.shift {
                            Shift::Offsets => panels.floats(2, vector_at(vector), block),
                            _ => (panels.zero_points::<V>(vector_at(vector), block) * scales[vector]).neg(),
                        };
                        for row in 0..HEIGHT {
                            let total = if QUANTIZED { V::splat(group(row).sum) } else { totals[row] };
                            total.mul_add(offsets, V::load(sums_at(row, vector))).store(sums_at(row, vector));
                        }
                    }
                }
                left_in_block -= length;
                if left_in_block == 0 {
                    (block, left_in_block) = (block + 1, panels.block);
                }
            }
        }
    }
}
