//! The softmax of a block of scores, and the merging of results over parts of the keys by their log-sum-exp.

use fusegraph_codegen::ir::ZeroedRows;

use super::MAX_BLOCK_ROWS;
use crate::backend::cpu::simd::{Routine, Vector, math};
use crate::backend::cpu::tile::{Combine, Max, Operands, Sum};

/// A row's largest score, and the sum of the exponentials of the scores less that.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub max: f32,
    pub sum: f32,
}

/// The softmax of each of at most [`MAX_BLOCK_ROWS`] rows. The output may be the input, and its rows have room
/// for whole vectors.
pub(super) struct Softmax {
    pub operands: Operands,
    pub zeroed: ZeroedRows,
    /// Gets those of each row.
    pub totals: *mut Totals,
}

impl Routine for Softmax {
    type Arguments = Self;

    #[inline(always)]
    unsafe fn run<V: Vector>(softmax: &Self) {
        let Operands { out, inputs: [input, ..], rows, width } = softmax.operands;
        let (whole, rest) = (width - width % V::LANES, width % V::LANES);
        let wide = width - width % (4 * V::LANES);
        // SAFETY: the caller's promise.
        unsafe {
            let (zero, lowest) = (V::splat(0.0), V::splat(f32::NEG_INFINITY));
            // With these floors, a row of -inf has exponentials of 0, and is divided by no 0.
            let floors =
                if softmax.zeroed == ZeroedRows::Masked { [f32::MIN, 0.5] } else { [f32::NEG_INFINITY, 0.0] };
            // Each stage goes over all the rows before the next, whose chains of dependent instructions then overlap.
            let (mut tails, mut totals) = ([zero; MAX_BLOCK_ROWS], [zero; MAX_BLOCK_ROWS]);
            for row in 0..rows {
                let source = input.at::<f32>(row, 0);
                tails[row] = zero.first_lanes(rest).select(V::load_first(source.add(whole), rest), lowest);
                // A NaN is passed over here, and spoils the sum below.
                let mut largest = tails[row];
                for lane in (0..whole).step_by(V::LANES) {
                    largest = largest.at_least(V::load(source.add(lane)));
                }
                totals[row] = Max::across(largest).at_least(V::splat(floors[0]));
            }
            for row in 0..rows {
                let (source, target, largest) = (input.at::<f32>(row, 0), out.at::<f32>(row, 0), totals[row]);
                let mut sum = zero;
                if rest > 0 {
                    [sum] = math::exp_of_normal([tails[row] - largest]);
                    sum.store(target.add(whole));
                }
                for lane in (0..wide).step_by(4 * V::LANES) {
                    sum = sum + weigh::<V, 4>(source.add(lane), target.add(lane), largest);
                }
                for lane in (wide..whole).step_by(V::LANES) {
                    sum = sum + weigh::<V, 1>(source.add(lane), target.add(lane), largest);
                }
                let sum = Sum::across(sum);
                softmax.totals.add(row).write(Totals { max: largest.lanes()[0], sum: sum.lanes()[0] });
                totals[row] = sum.at_least(V::splat(floors[1]));
            }
            for (row, &sum) in totals[..rows].iter().enumerate() {
                let keep = if softmax.zeroed == ZeroedRows::Nan { sum.equal(sum) } else { zero.not() };
                let (target, scale) = (out.at::<f32>(row, 0), V::splat(1.0) / sum);
                for lane in (0..width).step_by(V::LANES) {
                    ((V::load(target.add(lane)) * scale) & keep).store(target.add(lane));
                }
            }
        }
    }
}

/// Stores the exponentials of some vectors of scores less the largest, and gives their sum.
///
/// # Safety
/// `source` and `target` must each hold `VECTORS` vectors.
#[inline(always)]
unsafe fn weigh<V: Vector, const VECTORS: usize>(source: *const f32, target: *mut f32, largest: V) -> V {
    let (mut scores, mut sum) = ([largest; VECTORS], largest.constant(-0.0));
    // SAFETY: the caller's promise.
    unsafe {
        for (vector, score) in scores.iter_mut().enumerate() {
            *score = V::load(source.add(vector * V::LANES)) - largest;
        }
        for (vector, &weight) in math::exp_of_normal(scores).iter().enumerate() {
            weight.store(target.add(vector * V::LANES));
            sum = sum + weight;
        }
    }
    sum
}

/// Sets `merged` to a query's result, from those over parts of the keys, in order. Those were taken with
/// [`ZeroedRows::Masked`], so a part that the query does not see has a sum of 0.
pub(super) fn merge<'a>(
    parts: impl Iterator<Item = (Totals, &'a [f32])> + Clone,
    zeroed: ZeroedRows,
    merged: &mut [f32],
) {
    let max = parts.clone().fold(f32::MIN, |max, (totals, _)| max.max(totals.max));
    let mut total = 0.0;
    merged.fill(0.0);
    for (totals, results) in parts {
        let weight = totals.sum * (totals.max - max).exp();
        merged.iter_mut().zip(results).for_each(|(sum, result)| *sum += weight * result);
        total += weight;
    }
    match zeroed {
        ZeroedRows::Masked | ZeroedRows::Nan if total == 0.0 => merged.fill(0.0),
        ZeroedRows::Nan if total.is_nan() => merged.fill(0.0),
        _ => merged.iter_mut().for_each(|sum| *sum /= total),
    }
}
