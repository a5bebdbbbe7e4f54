//! The checks that keep Winograd's results as accurate as a direct conv's.
//!
//! A direct conv's rounding error is a small share of `Σ |weight * input|` over the output's own window.
//! Winograd's is a share of that sum with the largest input of the whole tile, and the largest weight of each
//! 3x3 kernel, at every tap. The two agree if the weights are of even magnitude, which [`Guard::new`] checks
//! once, and if no pixel or single input outweighs the rest, which [`Guard::admits`] checks for each tile of each run.

use ndarray::{Array1, Array2, ArrayView3, Axis, Zip, s};

use super::fixed_point::is_fixed_point;
use super::transforms::{MAX_SIDE, Pixels};
use crate::backend::cpu::simd::{Compiled, MAX_LANES, Routine, Vector};
use crate::backend::cpu::tile::{Combine, Max, Sum};

/// A weight below this share of its filter's mean counts as absent.
const NEGLIGIBLE: f32 = 1.0 / 64.0;
/// No value inside the transforms is larger than a direct conv's largest sum times this.
const GROWTH: f32 = 4096.0;

/// A window must weigh this many times the tile's largest input. One input that stood out could meet a weight near 0
/// at its own tap, and leave that output with the rounding error of the other taps.
const MIN_TERMS: f32 = 4.0;

/// What the check of a tile needs to know of the weights.
#[derive(Clone, Debug)]
pub(in crate::backend::cpu) struct Guard {
    /// The typical magnitude of each input channel's weights, padded with zeros to whole vectors.
    importance: Vec<f32>,
    /// A larger input could overflow.
    max_input: f32,
}

impl Guard {
    /// The guard for weights that suit Winograd's algorithm, as learnt ones do. Each of `panels` has some
    /// of the filters, as `[tap, channel, filter]`.
    pub(super) fn new(panels: &[ArrayView3<'_, f32>]) -> Option<Self> {
        let norms: Vec<_> = panels.iter().map(filter_norms).collect::<Option<_>>()?;
        let mut importance = Array1::<f32>::zeros(panels[0].len_of(Axis(1)));
        for (panel, norms) in panels.iter().zip(&norms) {
            for (channel, weights) in panel.axis_iter(Axis(1)).enumerate() {
                let kernels = weights.fold_axis(Axis(0), 0.0, |sum, weight| sum + weight.abs());
                let is_pruned =
                    Zip::from(&kernels).and(norms).any(|&kernel, &norm| kernel == 0.0 && norm > 0.0);
                if is_pruned && kernels.sum() > 0.0 {
                    return None;
                }
                importance[channel] += kernels.dot(&norms.mapv(reciprocal));
            }
        }
        let largest_norm = norms.iter().flatten().fold(1.0, |largest, &norm| norm.max(largest));
        panels.iter().all(|panel| is_dense(panel, &importance)).then(|| {
            let mut importance = importance.to_vec();
            importance.resize(importance.len().next_multiple_of(MAX_LANES), 0.0);
            Self { importance, max_input: f32::MAX / GROWTH / largest_norm }
        })
    }

    /// Whether a tile is finite, and no pixel or input of it outweighs any output's window.
    /// `outputs` are the lines of the tile that are in the image, and the pixels of each.
    ///
    /// # Safety
    /// The first `side` by `side` pixels must have `channels` elements, as many as the weights have.
    pub(super) unsafe fn admits(
        &self,
        measure: Compiled<Measure>,
        (pixels, side, channels): (&Pixels, usize, usize),
        outputs: (usize, usize),
    ) -> bool {
        let mut found = Magnitudes::default();
        // SAFETY: the caller's promise, and `importance` has whole vectors.
        unsafe {
            measure(&Measure {
                pixels,
                side,
                channels,
                importance: self.importance.as_ptr(),
                found: &mut found,
            });
        }
        let Magnitudes { pixels: sizes, largest_input, largest_term } = found;
        let largest =
            sizes.as_flattened().iter().fold(largest_term * MIN_TERMS, |largest, &size| size.max(largest));
        let is_covered = |y: usize| {
            let columns: [f32; MAX_SIDE] =
                std::array::from_fn(|x| sizes[y][x] + sizes[y + 1][x] + sizes[y + 2][x]);
            (0..outputs.1).all(|x| columns[x] + columns[x + 1] + columns[x + 2] >= largest)
        };
        let is_finite = sizes.as_flattened().iter().sum::<f32>().is_finite();
        is_finite && largest_input <= self.max_input && (0..outputs.0).all(is_covered)
    }
}

/// `1 / value`, or 0 where that is not finite.
fn reciprocal(value: f32) -> f32 {
    if value.is_normal() { value.recip() } else { 0.0 }
}

/// The sum of each filter's magnitudes, unless a direct conv with one of them has a property that Winograd's
/// would lose: exact sums of fixed-point weights, or the sign of a sum of like terms.
fn filter_norms(panel: &ArrayView3<'_, f32>) -> Option<Array1<f32>> {
    let mut norms = Array1::<f32>::zeros(panel.len_of(Axis(2)));
    panel.rows().into_iter().for_each(|row| norms.zip_mut_with(&row, |norm, weight| *norm += weight.abs()));
    let is_learnt = |(filter, &norm): (usize, &f32)| {
        let weights = panel.slice(s![.., .., filter]);
        let has_both_signs = || weights.iter().any(|&it| it > 0.0) && weights.iter().any(|&it| it < 0.0);
        norm == 0.0
            || norm < f32::MAX / GROWTH && has_both_signs() && !is_fixed_point(weights.iter().copied())
    };
    norms.iter().enumerate().all(is_learnt).then_some(norms)
}

/// Whether each tap of each filter uses two thirds of the channels, leaving out those that no filter uses.
/// Masked, pruned, block-diagonal and near-identity filters do not.
fn is_dense(panel: &ArrayView3<'_, f32>, importance: &Array1<f32>) -> bool {
    let (taps, _, filters) = panel.dim();
    let scales = || importance.iter().map(|&it| reciprocal(it)).enumerate().filter(|&(_, scale)| scale > 0.0);
    let channels = scales().count() as f32;
    let mut floors = Array1::<f32>::zeros(filters);
    for (channel, scale) in scales() {
        for row in panel.index_axis(Axis(1), channel).rows() {
            floors.zip_mut_with(&row, |floor, weight| *floor += weight.abs() * scale);
        }
    }
    floors *= NEGLIGIBLE / (taps as f32 * channels.max(1.0));
    let mut used = Array2::<f32>::zeros((taps, filters));
    for (channel, scale) in scales() {
        Zip::from(&mut used)
            .and(panel.index_axis(Axis(1), channel))
            .and_broadcast(&floors)
            .for_each(|used, weight, &floor| *used += f32::from(u8::from(weight.abs() * scale >= floor)));
    }
    used.iter().all(|&used| 3.0 * used >= 2.0 * channels)
}

#[derive(Default)]
struct Magnitudes {
    /// For each pixel, the sum over its channels of `importance * |input|`.
    pixels: [[f32; MAX_SIDE]; MAX_SIDE],
    largest_input: f32,
    /// The largest `importance * |input|`.
    largest_term: f32,
}

/// Finds the [`Magnitudes`] of `side` by `side` pixels.
pub(super) struct Measure {
    pixels: *const Pixels,
    side: usize,
    channels: usize,
    importance: *const f32,
    found: *mut Magnitudes,
}

impl Routine for Measure {
    type Arguments = Self;

    #[inline(always)]
    unsafe fn run<V: Vector>(&Self { pixels, side, channels, importance, found }: &Self) {
        // SAFETY: `Guard::admits` points these at live values, and each pixel has `channels` elements.
        unsafe {
            let (pixels, found, zero) = (&*pixels, &mut *found, V::splat(0.0));
            let mut largest = [[zero; 2]; 2];
            for (line, sizes) in pixels.iter().zip(&mut found.pixels).take(side) {
                let mut sums = [zero; MAX_SIDE];
                let whole = channels - channels % V::LANES;
                for channel in (0..whole).step_by(V::LANES) {
                    add(&mut sums, &mut largest, line, importance, channel, V::LANES);
                }
                if whole < channels {
                    add(&mut sums, &mut largest, line, importance, whole, channels - whole);
                }
                for (size, sum) in sizes.iter_mut().zip(sums) {
                    *size = Sum::across(sum).lanes()[0];
                }
            }
            found.largest_input = Max::across(largest[0][0].at_least(largest[0][1])).lanes()[0];
            found.largest_term = Max::across(largest[1][0].at_least(largest[1][1])).lanes()[0];
        }
    }
}

/// Adds `count` channels of a line of pixels to their sums, and to the maxima of inputs and of terms.
///
/// # Safety
/// Each pixel must have those channels, and `importance` a whole vector from the first of them.
#[inline(always)]
unsafe fn add<V: Vector>(
    sums: &mut [V; MAX_SIDE],
    [inputs, terms]: &mut [[V; 2]; 2],
    line: &[*const f32; MAX_SIDE],
    importance: *const f32,
    channel: usize,
    count: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let weight = V::load(importance.add(channel));
        for x in 0..MAX_SIDE {
            let size = V::load_first(line[x].add(channel), count).abs();
            let term = size * weight;
            (sums[x], inputs[x % 2], terms[x % 2]) =
                (sums[x] + term, inputs[x % 2].at_least(size), terms[x % 2].at_least(term));
        }
    }
}
