//! SIMD loops that reduce a tile of `f32` along its lanes or its rows.

use std::marker::PhantomData;

use fusegraph_codegen::ir::ReduceOp;

use super::{Loop, Operands};
use crate::backend::cpu::simd::{MAX_LANES, Routine, Simd, Vector};

/// A way to combine two vectors, lane by lane.
pub(in crate::backend::cpu) trait Combine {
    fn combine<V: Vector>(a: V, b: V) -> V;

    /// All lanes combined, in every lane.
    #[inline(always)]
    fn across<V: Vector>(mut lanes: V) -> V {
        for level in 0..V::LANES.ilog2() {
            lanes = Self::combine(lanes, lanes.exchange(1 << level));
        }
        lanes
    }

    /// In each lane, the bits that [`Self::across`] gives for that one of the vectors.
    #[inline(always)]
    fn across_each<V: Vector>(mut vectors: [V; MAX_LANES]) -> V {
        Self::pair_up::<V, 1>(&mut vectors);
        Self::pair_up::<V, 2>(&mut vectors);
        Self::pair_up::<V, 4>(&mut vectors);
        Self::pair_up::<V, 8>(&mut vectors);
        vectors[0]
    }

    /// Halves the vectors: each pair becomes one, in which lanes that were `DISTANCE` apart are combined.
    #[inline(always)]
    fn pair_up<V: Vector, const DISTANCE: usize>(vectors: &mut [V; MAX_LANES]) {
        let is_first = vectors[0].with_words(|lane| -i32::from(lane & DISTANCE == 0));
        for pair in 0..V::LANES / DISTANCE / 2 {
            let (a, b) = (vectors[2 * pair], vectors[2 * pair + 1]);
            vectors[pair] = Self::combine(is_first.select(a, b), is_first.select(b, a).exchange(DISTANCE));
        }
    }
}

macro_rules! combiners {
    (|$a:ident, $b:ident| $($name:ident => $body:expr),*) => {$(
        pub(in crate::backend::cpu) struct $name;

        impl Combine for $name {
            #[inline(always)]
            fn combine<V: Vector>($a: V, $b: V) -> V {
                $body
            }
        }
    )*};
}

combiners!(|a, b| Sum => a + b, Product => a * b, Max => a.max(b), Min => a.min(b));

/// The loop that combines its second input into `out`, along whichever of its strides are 0.
/// The first input is `out` itself, and the third is the identity.
pub(super) fn fold(simd: Simd, op: ReduceOp) -> Loop {
    match op {
        ReduceOp::Sum => simd.compiled::<Fold<Sum>>(),
        ReduceOp::Product => simd.compiled::<Fold<Product>>(),
        ReduceOp::Max => simd.compiled::<Fold<Max>>(),
        ReduceOp::Min => simd.compiled::<Fold<Min>>(),
    }
}

struct Fold<F>(PhantomData<F>);

impl<F: Combine> Routine for Fold<F> {
    type Arguments = Operands;

    #[inline(always)]
    unsafe fn run<V: Vector>(operands: &Operands) {
        let Operands { out, inputs: [_, input, identity], rows, width } = *operands;
        // SAFETY: the caller's promise covers every point of the tile, and no other is touched.
        unsafe {
            let identity = V::splat(*identity.at(0, 0));
            if out.lane != 0 {
                let wide = width - width % (4 * V::LANES);
                for lane in (0..wide).step_by(4 * V::LANES) {
                    Self::down([identity; 4], operands, lane, V::LANES);
                }
                for lane in (wide..width).step_by(V::LANES) {
                    Self::down([identity], operands, lane, V::LANES.min(width - lane));
                }
                return;
            }
            let together = if out.row == 4 { rows - rows % V::LANES } else { 0 };
            for first in (0..together).step_by(V::LANES) {
                let mut totals = [identity; MAX_LANES];
                for (row, total) in (first..).zip(&mut totals[..V::LANES]) {
                    *total = Self::along(identity, input.at(row, 0), width);
                }
                F::combine(V::load(out.at(first, 0)), F::across_each(totals)).store(out.at(first, 0));
            }
            for row in together..rows {
                let (target, total) = (out.at::<f32>(row, 0), Self::along(identity, input.at(row, 0), width));
                *target = F::combine(V::splat(*target), F::across(total)).lanes()[0];
            }
        }
    }
}

impl<F: Combine> Fold<F> {
    /// Combines the vectors of a row, in blocks that keep a sum's rounding error small.
    ///
    /// # Safety
    /// The row can be read.
    #[inline(always)]
    unsafe fn along<V: Vector>(identity: V, source: *const f32, width: usize) -> V {
        const BLOCK: usize = 1024;
        // SAFETY: the caller's promise.
        unsafe {
            let mut total = Self::block(identity, source, width.min(BLOCK));
            for first in (BLOCK..width).step_by(BLOCK) {
                total = F::combine(total, Self::block(identity, source.add(first), BLOCK.min(width - first)));
            }
            total
        }
    }

    /// # Safety
    /// As for [`Self::along`].
    #[inline(always)]
    unsafe fn block<V: Vector>(identity: V, mut source: *const f32, width: usize) -> V {
        // Four chains hide the latency, and keep the sums short.
        let mut totals = [identity; 4];
        // SAFETY: the caller's promise.
        unsafe {
            for _ in 0..width / (4 * V::LANES) {
                for total in &mut totals {
                    *total = F::combine(*total, V::load(source));
                    source = source.wrapping_add(V::LANES);
                }
            }
            let ([a, b, c, d], rest) = (totals, width % (4 * V::LANES));
            let mut total = F::combine(F::combine(a, b), F::combine(c, d));
            for lane in (0..rest).step_by(V::LANES) {
                let count = V::LANES.min(rest - lane);
                total = F::combine(
                    total,
                    total.first_lanes(count).select(V::load_first(source.add(lane), count), identity),
                );
            }
            total
        }
    }

    /// Combines the rows of some vectors of `count` lanes, which start as the identity, from `lane` on.
    ///
    /// # Safety
    /// `operands` must be valid, and have these lanes.
    #[inline(always)]
    unsafe fn down<V: Vector, const VECTORS: usize>(
        mut totals: [V; VECTORS],
        operands: &Operands,
        lane: usize,
        count: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            for row in 0..operands.rows {
                let source = operands.inputs[1].at::<f32>(row, lane);
                for (vector, total) in totals.iter_mut().enumerate() {
                    *total = F::combine(*total, V::load_first(source.add(vector * V::LANES), count));
                }
            }
            for (vector, &total) in totals.iter().enumerate() {
                let target = operands.out.at::<f32>(0, lane + vector * V::LANES);
                F::combine(V::load_first(target, count), total).store_first(target, count);
            }
        }
    }
}
