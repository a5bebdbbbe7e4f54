//! The loops that are functions of a whole row: running sums and top-k.

use super::lanewise::routine;
use super::{Class, Loop, Operands};
use crate::DType;
use crate::backend::cpu::simd::Simd;

/// Top-k gathers at least this many candidates before it drops the worse ones.
const MIN_CANDIDATES: usize = 64;
/// The elements that top-k compares with its threshold at once.
const CHUNK: usize = 16;

/// The loop of running sums, `down` the rows or else along the lanes. Its second input holds the totals so far, in 64 bits.
pub(super) fn cumulative_sum(simd: Simd, class: Class, down: bool) -> Loop {
    macro_rules! summing {
        ($add:expr, $round:expr) => {
            match down {
                true => routine!(simd, |operands| sum_down(operands, $add, $round)),
                false => routine!(simd, |operands| sum_along(operands, $add, $round)),
            }
        };
    }
    match class {
        Class::Single => summing!(|sum: f64, x: f32| sum + f64::from(x), |sum| sum as f32),
        Class::Double => summing!(|sum: f64, x: f64| sum + x, |sum| sum),
        _ => summing!(i64::wrapping_add, |sum| sum),
    }
}

/// # Safety
/// The views hold their types over the tile, in contiguous lanes, and do not overlap.
#[inline(always)]
unsafe fn sum_down<T: Copy, S: Copy>(operands: &Operands, add: impl Fn(S, T) -> S, round: impl Fn(S) -> T) {
    let Operands { out, inputs: [input, totals, _], rows, width } = *operands;
    for row in 0..rows {
        // A tile with no `Inner` axis has a total for each row too.
        let (sums, totals, values) = (out.at::<T>(row, 0), totals.at::<S>(row, 0), input.at::<T>(row, 0));
        for lane in 0..width {
            // SAFETY: the caller's promise.
            unsafe {
                *totals.add(lane) = add(*totals.add(lane), *values.add(lane));
                *sums.add(lane) = round(*totals.add(lane));
            }
        }
    }
}

/// # Safety
/// The views hold their types over the tile.
#[inline(always)]
unsafe fn sum_along<T: Copy, S: Copy>(operands: &Operands, add: impl Fn(S, T) -> S, round: impl Fn(S) -> T) {
    let Operands { out, inputs: [input, totals, _], rows, width } = *operands;
    for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe {
            let mut total: S = *totals.at(row, 0);
            for lane in 0..width {
                total = add(total, *input.at(row, lane));
                *out.at(row, lane) = round(total);
            }
            *totals.at(row, 0) = total;
        }
    }
}

/// The loop that gives the positions of the best elements of its first input, best first. The second says how many.
/// The third has all bits set if the largest are best. A row of `f32` may be `short`: of fewer than 2^32 elements.
pub(super) fn rank(simd: Simd, dtype: DType, short: bool) -> Loop {
    // A key is an unsigned integer in the same order as the number, with NaN last. Adding 0 makes -0 positive.
    macro_rules! float_key {
        ($float:ty, $signed:ty, $unsigned:ty) => {
            |x: $float, flip: u64| {
                let bits = (x + 0.0).to_bits() as $signed;
                let key = bits ^ (bits >> (<$signed>::BITS - 1) | <$signed>::MIN);
                // A branch on NaN would keep the scan of a chunk from being vectorised.
                let key = key
                    | (<$float>::INFINITY.to_bits() as $signed - (bits & <$signed>::MAX))
                        >> (<$signed>::BITS - 1);
                key as $unsigned ^ flip as $unsigned
            }
        };
    }
    match dtype {
        DType::F32 if short => {
            routine!(simd, |operands| rank_rows::<_, _, true>(operands, float_key!(f32, i32, u32)))
        }
        DType::F32 => {
            routine!(simd, |operands| rank_rows::<_, _, false>(operands, float_key!(f32, i32, u32)))
        }
        DType::F64 => {
            routine!(simd, |operands| rank_rows::<_, _, false>(operands, float_key!(f64, i64, u64)))
        }
        DType::U64 => routine!(simd, |operands| rank_rows::<_, _, false>(operands, |x: u64, flip| x ^ flip)),
        _ => routine!(simd, |operands| rank_rows::<_, _, false>(operands, |x: u64, flip| x ^ 1 << 63 ^ flip)),
    }
}

/// Ranks by least key. If each key can be `PACKED` with its position in 64 bits, they are sorted with no indirection.
///
/// # Safety
/// The input and the output are contiguous rows of `T` and `u64`, and do not overlap. The count is from 1 to their width.
#[inline(always)]
unsafe fn rank_rows<T: Copy, K: Copy + Ord + Into<u64>, const PACKED: bool>(
    &Operands { out, inputs: [input, count, flip], rows, width }: &Operands,
    key: impl Fn(T, u64) -> K,
) {
    // SAFETY: the caller's promise.
    let (count, flip) = unsafe { (*count.at::<i64>(0, 0) as usize, *flip.at::<u64>(0, 0)) };
    for row in 0..rows {
        // SAFETY: the caller's promise.
        let (values, best) = unsafe {
            let values = std::slice::from_raw_parts(input.at::<T>(row, 0), width);
            (values, std::slice::from_raw_parts_mut(out.at::<u64>(row, 0), width))
        };
        let position = |entry: u64| if PACKED { entry as u32 as usize } else { entry as usize };
        let order = |&entry: &u64| {
            if PACKED { (entry, 0) } else { (key(values[position(entry)], flip).into(), entry) }
        };
        // Once `count` keys are within the bound, no later key that is not below it can be among the least.
        let (room, mut held, mut bound) = ((2 * count).max(MIN_CANDIDATES).min(width), 0, None);
        for (start, part) in (0..).step_by(CHUNK).zip(values.chunks(CHUNK)) {
            if let (Some(bound), Ok(part)) = (bound, <&[T; CHUNK]>::try_from(part))
                && part.iter().fold(bound, |least: K, &x| least.min(key(x, flip))) == bound
            {
                continue;
            }
            for (at, &x) in (start..).zip(part) {
                if held == room {
                    let worst = *best[..held].select_nth_unstable_by_key(count - 1, order).1;
                    (held, bound) = (count, Some(key(values[position(worst)], flip)));
                }
                best[held] = if PACKED { key(x, flip).into() << 32 | at } else { at };
                held += usize::from(bound.is_none_or(|bound| key(x, flip) < bound));
            }
        }
        best[..held].select_nth_unstable_by_key(count - 1, order);
        best[..count].sort_unstable_by_key(order);
        best[..count].iter_mut().for_each(|entry| *entry = position(*entry) as u64);
    }
}
