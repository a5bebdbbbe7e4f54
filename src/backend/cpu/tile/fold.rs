//! SIMD loops that reduce a tile of `f32` along its lanes or its rows.

use std::marker::PhantomData;

use fusegraph_codegen::ir::ReduceOp;

use super::{Loop, Operands};
use crate::backend::cpu::simd::{Routine, Simd, Vector};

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
            for row in 0..rows {
                // Four chains hide the latency, and keep the sums short.
                let mut totals = [identity; 4];
                let mut source = input.at::<f32>(row, 0);
                for _ in 0..width / (4 * V::LANES) {
                    for total in &mut totals {
                        *total = F::combine(*total, V::load(source));
                        source = source.wrapping_add(V::LANES);
                    }
                }
                let [a, b, c, d] = totals;
                let mut total = F::combine(F::combine(a, b), F::combine(c, d));
                let rest = width % (4 * V::LANES);
                for lane in (0..rest).step_by(V::LANES) {
                    let count = V::LANES.min(rest - lane);
                    let values = V::load_first(source.add(lane), count);
                    total = F::combine(total, total.first_lanes(count).select(values, identity));
                }
                let target = out.at::<f32>(row, 0);
                *target = F::combine(V::splat(*target), F::across(total)).lanes()[0];
            }
        }
    }
}

impl<F: Combine> Fold<F> {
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
