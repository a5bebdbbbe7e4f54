//! SIMD loops that copy tiles of `f32` and `f16`.

use super::shuffle::{MAX_SPAN, deinterleave, interleave};
use super::{Operands, View};
use crate::backend::cpu::simd::{MAX_LANES, Routine, Vector};

/// The loop that copies between views with any strides, transposing in registers where it can.
pub(super) struct CopyFloats;

impl Routine for CopyFloats {
    type Arguments = Operands;

    #[inline(always)]
    unsafe fn run<V: Vector>(operands: &Operands) {
        let Operands { mut out, inputs: [mut input, ..], mut rows, mut width } = *operands;
        if out.lane != 4 && out.row == 4 && rows >= V::LANES / 2 {
            let transposed = |view: View| View { row: view.lane, lane: view.row, ..view };
            (out, input, rows, width) = (transposed(out), transposed(input), width, rows);
        }
        // SAFETY: the caller's promise covers every point of the tile, and no other is touched.
        unsafe {
            if out.lane == 4 && input.lane == 4 {
                for row in 0..rows {
                    for lane in (0..width).step_by(V::LANES) {
                        let count = V::LANES.min(width - lane);
                        V::load_first(input.at(row, lane), count).store_first(out.at(row, lane), count);
                    }
                }
            } else if out.lane == 4 && input.row == 4 && rows.min(width) >= V::LANES / 2 {
                for lane in (0..width).step_by(V::LANES) {
                    for row in (0..rows).step_by(V::LANES) {
                        let (height, count) = (V::LANES.min(rows - row), V::LANES.min(width - lane));
                        transpose::<V>(out.from(row, lane), input.from(row, lane), height, count);
                    }
                }
            } else if out.lane == 4 && input.lane.unsigned_abs() <= 4 * MAX_SPAN {
                deinterleave::<V>(out, input, rows, width);
            } else if input.lane == 4 && (out.row, out.lane) == (4, 4 * rows as isize) && rows <= MAX_SPAN {
                match rows {
                    2 => interleave::<V, 2>(out.at(0, 0), input, width),
                    3 => interleave::<V, 3>(out.at(0, 0), input, width),
                    _ => interleave::<V, MAX_SPAN>(out.at(0, 0), input, width),
                }
            } else {
                for row in 0..rows {
                    for lane in 0..width {
                        *out.at::<f32>(row, lane) = *input.at(row, lane);
                    }
                }
            }
        }
    }
}

/// Copies a block of at most `LANES` by `LANES` whose input is contiguous along the rows.
///
/// # Safety
/// Both views must have `rows` rows of `width` lanes, and at least one lane.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the array in registers")]
unsafe fn transpose<V: Vector>(out: View, input: View, rows: usize, width: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut block = [V::splat(0.0); MAX_LANES];
        for lane in 0..V::LANES {
            block[lane] = V::load_first(input.at(0, lane.min(width - 1)), rows);
        }
        swap_corners::<V, 1>(&mut block);
        swap_corners::<V, 2>(&mut block);
        swap_corners::<V, 4>(&mut block);
        swap_corners::<V, 8>(&mut block);
        for row in 0..V::LANES {
            if row < rows {
                block[row].store_first(out.at(row, 0), width);
            }
        }
    }
}

/// In each square of twice `SIZE`, swaps the two corners that are off the diagonal.
#[inline(always)]
fn swap_corners<V: Vector, const SIZE: usize>(block: &mut [V; MAX_LANES]) {
    if const { SIZE >= V::LANES } {
        return;
    }
    let is_left = const {
        let mut mask = [0.0; MAX_LANES];
        let mut lane = 0;
        while lane < MAX_LANES {
            mask[lane] = if lane & SIZE == 0 { 1.0 } else { 0.0 };
            lane += 1;
        }
        mask
    };
    let is_left = block[0].constant(0.0).less(block[0].with_lanes(&is_left));
    for pair in 0..V::LANES / 2 {
        let upper = pair / SIZE * 2 * SIZE + pair % SIZE;
        let (a, b) = (block[upper], block[upper + SIZE]);
        block[upper] = is_left.select(a, b.exchange(SIZE));
        block[upper + SIZE] = is_left.select(a.exchange(SIZE), b);
    }
}

/// The loop that copies the rows of its first input in which the second is set, and fills the others
/// with the third. The first has contiguous lanes, and the others uniform ones.
pub(super) struct MaskRows;

impl Routine for MaskRows {
    type Arguments = Operands;

    #[inline(always)]
    unsafe fn run<V: Vector>(&Operands { out, inputs: [source, guard, fill], rows, width }: &Operands) {
        for row in 0..rows {
            // SAFETY: the caller's promise, which covers the source only where the guard is set.
            unsafe {
                let (is_open, fill) = (*guard.at::<u32>(row, 0) != 0, V::splat(*fill.at(row, 0)));
                for lane in (0..width).step_by(V::LANES) {
                    let count = V::LANES.min(width - lane);
                    let values = if is_open { V::load_first(source.at(row, lane), count) } else { fill };
                    values.store_first(out.at(row, lane), count);
                }
            }
        }
    }
}

/// The loop that rounds to `f16`. Its input and its output are each `f16` if so marked, and else `f32`.
pub(super) struct Halves<const INPUT: bool, const OUTPUT: bool>;

impl<const INPUT: bool, const OUTPUT: bool> Routine for Halves<INPUT, OUTPUT> {
    type Arguments = Operands;

    #[inline(always)]
    unsafe fn run<V: Vector>(&Operands { out, inputs: [input, ..], rows, width }: &Operands) {
        let (mut floats, mut halves) = ([0.0; MAX_LANES], [0; MAX_LANES]);
        for row in 0..rows {
            for first in (0..width).step_by(V::LANES) {
                let (out, input, count) =
                    (out.from(row, first), input.from(row, first), V::LANES.min(width - first));
                // SAFETY: the caller's promise covers every point of the tile, and the arrays are as wide as any vector.
                unsafe {
                    let rounded = if INPUT {
                        contiguous::<V, _>(input, count, &mut halves)
                    } else {
                        V::load(contiguous::<V, _>(input, count, &mut floats))
                            .store_half(halves.as_mut_ptr());
                        halves.as_ptr()
                    };
                    if OUTPUT {
                        store_lanes::<V, _>(rounded, count, out);
                    } else {
                        V::load_half(rounded).store(floats.as_mut_ptr());
                        store_lanes::<V, _>(floats.as_ptr(), count, out);
                    }
                }
            }
        }
    }
}

/// A vector's worth of elements that start with a view's first `count` lanes: in place, or copied to `spare`.
///
/// # Safety
/// Those lanes can be read.
#[inline(always)]
unsafe fn contiguous<V: Vector, T: Copy>(view: View, count: usize, spare: &mut [T; MAX_LANES]) -> *const T {
    if count == V::LANES && view.lane == size_of::<T>() as isize {
        return view.at(0, 0);
    }
    // SAFETY: the caller's promise.
    (0..count).for_each(|lane| spare[lane] = unsafe { *view.at(0, lane) });
    spare.as_ptr()
}

/// # Safety
/// There are `count` values, and the view's first `count` lanes can be written.
#[inline(always)]
unsafe fn store_lanes<V: Vector, T: Copy>(values: *const T, count: usize, view: View) {
    // SAFETY: the caller's promise.
    unsafe {
        if count == V::LANES && view.lane == size_of::<T>() as isize {
            view.at::<T>(0, 0).copy_from_nonoverlapping(values, V::LANES);
        } else {
            (0..count).for_each(|lane| *view.at(0, lane) = *values.add(lane));
        }
    }
}
