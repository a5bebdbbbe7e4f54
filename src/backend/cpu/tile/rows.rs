//! The loops that are functions of a whole row: running sums and top-k.

use std::num::Wrapping;
use std::ops::Add;

use super::lanewise::{lanewise, routine};
use super::{Class, Loop, Operands};
use crate::DType;
use crate::backend::cpu::simd::Simd;

/// Top-k gathers at least this many candidates before it drops the worse ones.
const MIN_CANDIDATES: usize = 64;

/// The loop of running sums of `f64` or of integers: `down` the rows, or else along the lanes.
pub(super) fn cumulative_sum(simd: Simd, class: Class, down: bool) -> Loop {
    match (class, down) {
        (Class::Double, true) => routine!(simd, |operands| sum_down::<f64>(operands)),
        (_, true) => routine!(simd, |operands| sum_down::<Wrapping<i64>>(operands)),
        (Class::Double, false) => sum_along::<f64>,
        (_, false) => sum_along::<Wrapping<i64>>,
    }
}

/// # Safety
/// The views hold `T` over the tile, in contiguous lanes, and do not overlap.
#[inline(always)]
unsafe fn sum_down<T: Copy + Add<Output = T>>(
    &Operands { out, inputs: [input, ..], rows, width }: &Operands,
) {
    // SAFETY: the caller's promise.
    unsafe {
        out.at::<T>(0, 0).copy_from_nonoverlapping(input.at(0, 0), width);
        for row in 1..rows {
            let (sums, above, values) = (out.at::<T>(row, 0), out.at::<T>(row - 1, 0), input.at::<T>(row, 0));
            for lane in 0..width {
                *sums.add(lane) = *above.add(lane) + *values.add(lane);
            }
        }
    }
}

/// # Safety
/// The views hold `T` over the tile.
unsafe fn sum_along<T: Copy + Add<Output = T>>(
    &Operands { out, inputs: [input, ..], rows, width }: &Operands,
) {
    for row in 0..rows {
        // SAFETY: the caller's promise; a tile has at least one lane.
        unsafe {
            let mut sum: T = *input.at(row, 0);
            *out.at(row, 0) = sum;
            for lane in 1..width {
                sum = sum + *input.at(row, lane);
                *out.at(row, lane) = sum;
            }
        }
    }
}

/// The loop that turns numbers into keys: `u64` in the same order, with NaN last, which are then combined with
/// the second input by exclusive or. Those of `f32` are in the upper half.
pub(super) fn keys(simd: Simd, dtype: DType) -> Loop {
    // Adding 0 makes -0 positive.
    macro_rules! ordered {
        ($x:ident, $bits:expr) => {
            if $x.is_nan() { u64::MAX } else { $bits ^ ($bits as i64 >> 63) as u64 ^ (!$bits & 1 << 63) }
        };
    }
    match dtype {
        DType::F32 => {
            lanewise!(simd, |x: f32, flip: u64| ordered!(x, u64::from((x + 0.0).to_bits()) << 32) ^ flip)
        }
        DType::F64 => lanewise!(simd, |x: f64, flip: u64| ordered!(x, (x + 0.0).to_bits()) ^ flip),
        DType::U64 => lanewise!(simd, |x: u64, flip: u64| x ^ flip),
        _ => lanewise!(simd, |x: u64, flip: u64| x ^ 1 << 63 ^ flip),
    }
}

/// The loop that gives the positions of the least [keys] in its first input, least first. The second says how many.
/// If the upper halves alone order the keys, each is `packed` with its position, and sorted with no indirection.
pub(super) fn rank(packed: bool) -> Loop {
    if packed { rank_rows::<true> } else { rank_rows::<false> }
}

/// # Safety
/// The input and the output are contiguous rows of 64-bit integers, and do not overlap. The count is from 1 to their width.
unsafe fn rank_rows<const PACKED: bool>(
    &Operands { out, inputs: [input, count, _], rows, width }: &Operands,
) {
    const POSITION: u64 = u32::MAX as u64;
    for row in 0..rows {
        // SAFETY: the caller's promise.
        let (keys, best, count) = unsafe {
            let keys = std::slice::from_raw_parts(input.at::<u64>(row, 0), width);
            (
                keys,
                std::slice::from_raw_parts_mut(out.at::<u64>(row, 0), width),
                *count.at::<i64>(0, 0) as usize,
            )
        };
        let order = |&entry: &u64| if PACKED { (entry, 0) } else { (keys[entry as usize], entry) };
        // Once `count` keys are within the bound, no key above it can be among the least.
        let (room, mut held, mut bound) = ((2 * count).max(MIN_CANDIDATES).min(width), 0, u64::MAX);
        for (start, part) in (0..).step_by(8).zip(keys.chunks(8)) {
            if part.iter().fold(true, |all, &key| all & (key > bound)) {
                continue;
            }
            for (position, &key) in (start..).zip(part) {
                if held == room {
                    let worst = order(best[..held].select_nth_unstable_by_key(count - 1, order).1).0;
                    (held, bound) = (count, if PACKED { worst | POSITION } else { worst });
                }
                best[held] = if PACKED { key & !POSITION | position } else { position };
                held += usize::from(key <= bound);
            }
        }
        best[..held].select_nth_unstable_by_key(count - 1, order);
        best[..count].sort_unstable_by_key(order);
        best[..count].iter_mut().filter(|_| PACKED).for_each(|entry| *entry &= POSITION);
    }
}
