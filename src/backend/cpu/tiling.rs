//! The choice of the axes that a [nest](super::nest)'s tile spans, and of its size.

use fusegraph_codegen::ir::{Access, BinaryOp, Kernel, KernelKind, Op, Role};

use super::simd::MAX_LANES;
use super::tile::Tiling;

/// The points of a tile: with a few registers of `f32`, it fits the first-level cache.
const TILE: usize = 1024;
/// The longest row that is reduced in one piece, so that nothing is computed twice.
const WHOLE_ROW: usize = 8192;
/// The maximum rows and lanes of a tile that is reduced down its columns.
const COLUMNS: (usize, usize) = (64, 128);
/// An axis shorter than this leaves most of a vector empty.
const SHORT: usize = 8;

/// The loads, and the stores that are done at each point.
pub(super) fn accesses(kernel: &Kernel<i64>) -> impl Iterator<Item = &Access<i64>> {
    let loads = kernel.body.iter().filter_map(|inst| match &inst.op {
        Op::Load { source, .. } => Some(source),
        _ => None,
    });
    loads.chain(kernel.stores.iter().filter(|store| !store.per_row).map(|store| &store.target))
}

/// Picks the axes that a tile spans, so that most accesses are contiguous along long lanes.
pub(super) fn choose_tiling(kernel: &Kernel<i64>, threads: usize) -> Tiling {
    let extent = |axis: Option<usize>| axis.map_or(1, |axis| kernel.axes[axis].extent.max(1) as usize);
    let last_two = |role| {
        let mut axes = kernel.axes_with(role).rev().filter(|&axis| kernel.axes[axis].extent > 1);
        (axes.next(), axes.next())
    };
    let ((outer, next_outer), (inner, next_inner)) = (last_two(Role::Outer), last_two(Role::Inner));
    // The accesses that would go element by element with the lanes along an axis.
    let strided = |axis: Option<usize>| {
        let stride = |access: &Access<i64>| axis.and_then(|axis| access.index.stride(axis));
        accesses(kernel).filter_map(stride).filter(|&stride| stride != 1).count()
    };
    let ((lane_axis, row_axis), widest) = match kernel.kind {
        KernelKind::CumSum if strided(inner) > strided(outer) && extent(outer) >= SHORT => {
            ((outer, inner), extent(outer).div_ceil(threads).next_multiple_of(MAX_LANES).min(TILE))
        }
        KernelKind::CumSum => ((inner, outer), TILE),
        KernelKind::TopK { .. } => ((inner, outer), usize::MAX),
        // These take a tile's points in order, so it may hold some that collide.
        KernelKind::Scatter(None | Some(BinaryOp::Add)) if inner.is_some() && extent(outer) < SHORT => {
            ((inner, None), TILE)
        }
        KernelKind::Scatter(None | Some(BinaryOp::Add)) if inner.is_some() && strided(outer) == 0 => {
            ((outer, inner), TILE)
        }
        KernelKind::Reduction if inner.is_some() => {
            // As a stencil's taps are, unless the lanes would then be strided.
            let is_short = extent(inner) < SHORT
                || extent(inner) < extent(outer).min(2 * MAX_LANES) && strided(outer) == strided(inner);
            let is_awkward = is_short || strided(inner) > strided(outer);
            if is_awkward && extent(outer) >= SHORT.min(extent(inner)) {
                if extent(inner) >= SHORT {
                    // Long columns. The threads share the lanes, which leaves the order of each sum as it is.
                    let parts = extent(outer)
                        .div_ceil(COLUMNS.1)
                        .next_multiple_of(threads.div_ceil(extent(next_outer)));
                    let width = extent(outer).div_ceil(parts).next_multiple_of(MAX_LANES).min(extent(outer));
                    return Tiling {
                        row_axis: inner,
                        lane_axis: outer,
                        rows: extent(inner).min(COLUMNS.0),
                        width,
                    };
                }
                if next_outer.is_none() { ((outer, inner), TILE / 4) } else { ((outer, next_outer), TILE) }
            } else if next_inner.is_some() {
                ((inner, next_inner), TILE)
            } else {
                ((inner, outer), if extent(inner) <= WHOLE_ROW { WHOLE_ROW } else { TILE })
            }
        }
        KernelKind::Pointwise => free_tiling(kernel),
        _ if extent(outer) < SHORT && extent(next_outer) > extent(outer) => ((next_outer, outer), TILE),
        _ => ((outer, next_outer), TILE),
    };
    // A body of one operation needs no register, so a larger tile only spares dispatch.
    let operations = kernel.body.iter().filter(|inst| !matches!(inst.op, Op::Load { .. } | Op::Constant(_)));
    let is_light = widest >= TILE && operations.count() <= 1 && kernel.kind != KernelKind::CumSum;
    let width = extent(lane_axis).min(if is_light { widest.max(4 * TILE) } else { widest });
    // A tile of windows, as in pooling, needs few registers but evaluates its guards at every tap.
    let has_windows = inner.is_some() && (lane_axis, row_axis) == (outer, next_outer);
    // A gather looks at its indices once for all the rows of a tile.
    let gathers =
        kernel.kind == KernelKind::Pointwise && accesses(kernel).any(|it| it.index.values().next().is_some());
    let points = if has_windows || gathers || is_light { 4 * TILE } else { TILE };
    Tiling { row_axis, lane_axis, rows: extent(row_axis).min((points / width).clamp(1, 64)), width }
}

/// The lane axis, the row axis and the most lanes, for a kernel whose points may come in any order.
fn free_tiling(kernel: &Kernel<i64>) -> ((Option<usize>, Option<usize>), usize) {
    let extent = |axis: usize| kernel.axes[axis].extent.max(1) as usize;
    // The last axis that is long enough, or else the longest.
    let last_of = |length: usize, other: Option<usize>| {
        let axes = (0..kernel.axes.len()).filter(|&axis| extent(axis) > 1 && Some(axis) != other);
        axes.max_by_key(|&axis| extent(axis).min(length))
    };
    let Some(lane) = last_of(SHORT, None) else { return ((None, None), TILE) };
    // A transpose goes in tiles that use whole cache lines both ways.
    let mut strided =
        accesses(kernel).filter(|it| it.index.stride(lane).is_some_and(|stride| stride.abs() > 2));
    let contiguous = strided.find_map(|it| {
        (0..kernel.axes.len()).find(|&axis| it.index.stride(axis) == Some(1) && extent(axis) >= SHORT)
    });
    match contiguous {
        Some(row) => ((Some(lane), Some(row)), TILE / 16),
        None => ((Some(lane), last_of((TILE / 2).div_ceil(extent(lane)), Some(lane))), TILE),
    }
}
