//! A conv's packed weights in Winograd's form: a matrix for each point, in place of one for each tap.

use ndarray::ArrayView3;

use super::guard::Guard;
use super::transforms::{Filter, Transform};
use crate::backend::cpu::Context;
use crate::backend::cpu::contract::Layout;
use crate::backend::cpu::contract::pack::Matrix;

/// Transformed filters. They lie in memory after the packed ones that they were made from.
#[derive(Clone)]
pub(in crate::backend::cpu) struct Filters {
    /// The side of an input tile.
    pub(super) side: usize,
    /// The packed filters.
    pub(super) matrix: Matrix,
    pub(super) guard: Guard,
}

impl Filters {
    /// The bytes of the packed filters and the transformed ones together.
    pub fn bytes(layout: &Layout, side: usize) -> usize {
        (layout.bytes() / 9).saturating_mul(9 + side * side)
    }

    /// Transforms the filters at the start of `memory` into the rest of it, if they suit the algorithm.
    pub fn transform(
        context: &Context<'_>,
        layout: &Layout,
        side: usize,
        memory: &mut [f32],
    ) -> Option<Self> {
        let matrix = layout.matrix.clone();
        let (packed, points) =
            memory[..Self::bytes(layout, side) / size_of::<f32>()].split_at_mut(matrix.elements());
        let panel = |panel: usize| {
            let weights = &packed[matrix.panel(panel)];
            ArrayView3::from_shape((9, matrix.depth.0, weights.len() / matrix.rows()), weights).ok()
        };
        let guard = Guard::new(&(0..matrix.panels()).map(panel).collect::<Option<Vec<_>>>()?)?;
        let transform = match side {
            4 => matrix.simd.compiled::<Transform<Filter, 4>>(),
            _ => matrix.simd.compiled::<Transform<Filter, 6>>(),
        };
        let context = &Context { buffers: &[points.as_mut_ptr().cast()], ..*context };
        context.split(matrix.panels(), 1, &|panels, _| {
            for place in panels.map(|panel| matrix.panel(panel)) {
                let target = context.buffer(0).cast::<f32>().wrapping_add(place.start / 9);
                let (block, stride) = (place.len() / 9, matrix.elements() / 9);
                // SAFETY: `points` has a matrix of `stride` elements for each point, and tasks write different
                // panels of them.
                unsafe { transform(&Filter { source: packed[place].as_ptr(), target, block, stride }) };
            }
        });
        Some(Self { side, matrix, guard })
    }
}
