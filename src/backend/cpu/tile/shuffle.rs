//! Loops that move words whose places are near one another by whole loads and permutes, in place of a gather or a scatter.

use super::{Operands, View};
use crate::backend::cpu::simd::{MAX_LANES, Routine, Vector, prefetch};

/// The most vectors that are loaded to fill one.
pub(super) const MAX_SPAN: usize = 4;

/// The vectors of a row whose selections a gather keeps at once.
const STRIP: usize = 16;
/// How many words ahead a gather of whole rows prefetches.
const AHEAD: usize = 512;

/// Which of some neighbouring words each lane of a vector takes.
#[derive(Clone, Copy)]
struct Selection<V> {
    /// The offset of the first of those words, and their number.
    first: isize,
    span: usize,
    lanes: V,
}

impl<V: Vector> Selection<V> {
    /// That of `count` lanes with these offsets, unless they are too far apart.
    ///
    /// # Safety
    /// The processor has `V`'s instructions.
    #[inline(always)]
    unsafe fn new(offsets: &[i64; MAX_LANES], count: usize) -> Option<Self> {
        let (mut min, mut max) = (offsets[0], offsets[0]);
        for &offset in &offsets[..V::LANES] {
            (min, max) = (min.min(offset), max.max(offset));
        }
        // SAFETY: the caller's promise.
        let lanes = unsafe { V::splat(0.0) }.with_words(|lane| offsets[lane].wrapping_sub(min) as i32);
        let span = max.abs_diff(min) as usize + 1;
        (span <= (MAX_SPAN * V::LANES).min(8 * count)).then_some(Self { first: min as isize, span, lanes })
    }

    /// # Safety
    /// The words from the least to the greatest offset can be read.
    #[inline(always)]
    unsafe fn load(self, origin: *const f32) -> V {
        let start = origin.wrapping_offset(self.first);
        // SAFETY: the caller's promise.
        unsafe {
            let mut words = V::load_first(start, self.span.min(V::LANES)).permute(self.lanes);
            for part in 1..MAX_SPAN {
                let skipped = part * V::LANES;
                if skipped < self.span {
                    let further = V::load_first(start.add(skipped), (self.span - skipped).min(V::LANES));
                    let is_earlier = self.lanes.to_float().less(words.constant(skipped as f32));
                    words = is_earlier.select(words, further.permute(self.lanes));
                }
            }
            words
        }
    }
}

/// The loop that gathers words. Its first input is displaced by the second, which is uniform along the lanes,
/// and by the third, which is uniform along the rows. So resizes and mirrored borders look at their indices once for all rows.
pub(super) struct GatherWords;

impl Routine for GatherWords {
    type Arguments = Operands;

    #[inline(always)]
    unsafe fn run<V: Vector>(&Operands { out, inputs: [source, by_row, by_lane], rows, width }: &Operands) {
        // SAFETY: the caller's promise covers every displaced point. What lies between two of them is in the same buffer.
        unsafe {
            let origin =
                |row: usize| source.at::<f32>(row, 0).wrapping_offset(*by_row.at::<i64>(row, 0) as isize);
            if by_lane.lane == 0 && source.lane == 4 {
                for row in 0..rows {
                    let (source, target) = (origin(row), out.at::<f32>(row, 0));
                    let ahead = origin((row + AHEAD.div_ceil(width)).min(rows - 1));
                    for lane in (0..width).step_by(V::LANES) {
                        let count = V::LANES.min(width - lane);
                        prefetch(ahead.wrapping_add(lane).cast());
                        V::load_first(source.add(lane), count).store_first(target.add(lane), count);
                    }
                }
                return;
            }
            let offset = |lane: usize| *by_lane.at::<i64>(0, lane) + lane as i64 * (source.lane / 4) as i64;
            // Each row of a strip is read in order, which the processor prefetches.
            for first in (0..width).step_by(STRIP * V::LANES) {
                let (lanes, mut selections) = ((first..width).step_by(V::LANES), [None; STRIP]);
                for (lane, selection) in lanes.clone().zip(&mut selections) {
                    let (count, mut offsets) = (V::LANES.min(width - lane), [0; MAX_LANES]);
                    for (at, own) in offsets[..V::LANES].iter_mut().enumerate() {
                        *own = offset(lane + at.min(count - 1));
                    }
                    *selection = if rows > 1 { Selection::<V>::new(&offsets, count) } else { None };
                }
                for row in 0..rows {
                    let (source, target) = (origin(row), out.at::<f32>(row, 0));
                    for (lane, selection) in lanes.clone().zip(&selections) {
                        let count = V::LANES.min(width - lane);
                        match selection {
                            Some(selection) => selection.load(source).store_first(target.add(lane), count),
                            None => (lane..lane + count).for_each(|lane| {
                                *target.add(lane) = *source.wrapping_offset(offset(lane) as isize)
                            }),
                        }
                    }
                }
            }
        }
    }
}

/// Copies words that are at most [`MAX_SPAN`] apart, in either direction, into contiguous lanes.
///
/// # Safety
/// As for a [`Loop`](super::Loop).
#[inline(always)]
pub(super) unsafe fn deinterleave<V: Vector>(out: View, input: View, rows: usize, width: usize) {
    let whole = width - width % V::LANES;
    for (lanes, count) in [(0..whole, V::LANES), (whole..width, width - whole)] {
        let offsets = std::array::from_fn(|lane| lane.min(count.max(1) - 1) as i64 * (input.lane / 4) as i64);
        // SAFETY: the caller's promise. What lies between two points is in the same buffer.
        unsafe {
            let Some(selection) = Selection::<V>::new(&offsets, count) else { continue };
            for row in 0..rows {
                for lane in lanes.clone().step_by(V::LANES) {
                    selection.load(input.at(row, lane)).store_first(out.at(row, lane), count);
                }
            }
        }
    }
}

/// The first `count` of every second word from `source` on.
///
/// # Safety
/// The processor has `V`'s instructions, and the words from the first to the last of those can be read.
#[inline(always)]
pub(super) unsafe fn load_even<V: Vector>(source: *const f32, count: usize) -> V {
    // The two loads overlap by a word, so the second ends with the last that is wanted.
    let (span, skipped) = (2 * count - 1, V::LANES - 1);
    // SAFETY: the caller's promise.
    let (low, high) = unsafe {
        let high = V::load_first(source.wrapping_add(skipped), span.saturating_sub(skipped));
        (V::load_first(source, span.min(V::LANES)), high)
    };
    let even = low.permute(low.with_words(|lane| (2 * lane % V::LANES) as i32));
    let odd = high.permute(low.with_words(|lane| ((2 * lane + 1) % V::LANES) as i32));
    low.first_lanes(V::LANES / 2).select(even, odd)
}

/// Copies `ROWS` rows with contiguous lanes to `target`, one lane's elements after another's.
///
/// # Safety
/// The input has these rows, and `target` has room for them.
#[inline(always)]
pub(super) unsafe fn interleave<V: Vector, const ROWS: usize>(target: *mut f32, input: View, width: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let zero = V::splat(0.0);
        for lane in (0..width).step_by(V::LANES) {
            let (count, mut rows) = (V::LANES.min(width - lane), [zero; ROWS]);
            for (row, vector) in rows.iter_mut().enumerate() {
                *vector = V::load_first(input.at(row, lane), count);
            }
            for part in 0..ROWS {
                let (first, mut words) = (part * V::LANES, zero);
                let lanes = zero.with_words(|lane| ((first + lane) / ROWS) as i32);
                for (row, vector) in rows.iter().enumerate() {
                    words = zero
                        .with_words(|lane| -i32::from((first + lane) % ROWS == row))
                        .select(vector.permute(lanes), words);
                }
                words.store_first(
                    target.wrapping_add(lane * ROWS + first),
                    (count * ROWS).saturating_sub(first).min(V::LANES),
                );
            }
        }
    }
}
