//! Loop fission of a reduction kernel: each reduction is taken in two levels, and each level is a kernel of its own.
//!
//! An `Inner` axis, or its major part, becomes an `Outer` axis of *parts*. For each stage of reductions, one kernel
//! reduces each part and a second combines the parts. The stores follow in kernels that load the totals.
//!
//! That gives the sum of a whole tensor enough rows for all threads. And in a channels-last group norm, where the
//! parts are a group's channels, they merge with the groups into one contiguous axis for the lanes.

use std::cmp::Reverse;

use fusegraph_codegen::ir::{
    Access, Atom, Axis, Buffer, Index, Inst, Kernel, KernelKind, Op, Role, Store, Type, Value,
};

use super::interchange::{in_memory_order, merged, sorted};
use super::{indices, peel, points, without_dead_values};
use crate::backend::cpu::Scratch;
use crate::backend::cpu::simd::MAX_LANES;
use crate::backend::cpu::tiling::{accesses, choose_tiling};

/// The fewest points that a part is given, and the most parts.
const PART_POINTS: i64 = 64 << 10;
const MAX_PARTS: i64 = 64;
/// A kernel with fewer tiles of rows leaves threads idle.
const FEW_TILES: i64 = 4;
/// The fewest points of a part that pay for the further kernels of interleaved rows.
const MIN_INTERLEAVED_POINTS: i64 = 64;

/// The kernels, and where each temporary buffer ends, in bytes. `None` if the kernel is better left whole.
pub(super) fn stages(kernel: &Kernel<i64>) -> Option<(Vec<Kernel<i64>>, Vec<usize>)> {
    let (axis, step) = choose(kernel)?;
    let (extent, rows) = (kernel.axes[axis].extent, kernel.axes_with(Role::Outer).len());
    let parts = (extent + step - 1) / step;

    // Each reduction has a buffer of partial results and one of totals, with an element for each row and part.
    let (mut kernel, stages, mut ends) = (kernel.clone(), kernel.stages(), Vec::new());
    let (mut reductions, elements) = (Vec::new(), points(&kernel, Role::Outer) * parts);
    for (value, inst) in kernel.body.iter().enumerate() {
        let (Op::Reduce(op, _), Type::Data(dtype)) = (&inst.op, inst.ty) else { continue };
        reductions.push((Value(value), *op, kernel.buffers.len()));
        for _ in 0..2 {
            kernel.buffers.push(Buffer {
                dtype,
                written: false,
                alignment: 1,
                packable: false,
                packed: false,
            });
            ends.push(ends.last().unwrap_or(&0) + Scratch::bytes::<u8>(elements as usize * dtype.size()));
        }
    }
    let mut grid = kernel.axes[..rows].to_vec();
    grid.push(Axis { extent: parts, role: Role::Inner });
    let stride = |axis: usize| grid[axis + 1..].iter().map(|it| it.extent).product();
    let terms: Vec<_> = (0..=rows).map(|axis| (Atom::Axis(axis), stride(axis))).collect();
    let temporary = |buffer, offset| Access { buffer, index: Index { offset, terms: terms.clone() } };

    // The whole parts, and a shorter last one, each with its first part's number.
    let whole = extent / step * step;
    let ranges = [0..whole, whole..extent].into_iter().filter(|range| !range.is_empty());
    let pieces: Vec<_> = ranges
        .map(|range| (range.start / step, promoted(peel::shifted(&kernel, axis, range), axis, step)))
        .collect();
    // A piece with these stores, in which the reductions before `stage` are loaded.
    let reading = |(first, piece): &(i64, Kernel<i64>), stage: usize, stores: Vec<Store<i64>>| {
        let mut piece = Kernel { stores, ..piece.clone() };
        for &(value, _, buffer) in reductions.iter().filter(|it| stages[it.0.0] < stage) {
            piece.body[value.0].op = Op::Load { source: temporary(buffer + 1, *first), guard: None };
        }
        without_dead_values(piece)
    };

    let mut kernels = Vec::new();
    for stage in 1..=stages.iter().copied().max()? {
        let reductions = || reductions.iter().filter(|it| stages[it.0.0] == stage);
        for piece in &pieces {
            let store =
                |&(value, _, buffer): &_| Store { target: temporary(buffer, piece.0), value, per_row: true };
            kernels
                .push(in_memory_order(reading(piece, stage, reductions().map(store).collect()), Role::Outer));
        }
        for &(value, op, buffer) in reductions() {
            let body = [Op::Load { source: temporary(buffer, 0), guard: None }, Op::Reduce(op, Value(0))];
            let body = body.map(|op| Inst { op, ty: kernel.body[value.0].ty }).into();
            let stores = vec![Store { target: temporary(buffer + 1, 0), value: Value(1), per_row: false }];
            kernels.push(Kernel { axes: grid.clone(), body, stores, ..kernel.clone() });
        }
    }
    for (piece, per_row) in pieces.iter().map(|piece| (piece, false)).chain([(&pieces[0], true)]) {
        let stores = piece.1.stores.iter().filter(|store| store.per_row == per_row);
        let mut last =
            reading(piece, usize::MAX, stores.map(|it| Store { per_row: false, ..it.clone() }).collect());
        let Some(target) = last.stores.first().map(|store| store.target.index.clone()) else { continue };
        last.axes[rows..].iter_mut().filter(|_| per_row).for_each(|axis| axis.extent = 1);
        last.axes.iter_mut().for_each(|axis| axis.role = Role::Outer);
        last.kind = KernelKind::Pointwise;
        kernels.push(sorted(last, |axis| Reverse(target.stride(axis).map(i64::unsigned_abs))));
    }
    Some((kernels.into_iter().map(merged).collect(), ends))
}

/// The `Inner` axis to cut, and the positions along it of one part.
fn choose(kernel: &Kernel<i64>) -> Option<(usize, i64)> {
    (kernel.kind == KernelKind::Reduction).then_some(())?;
    let (extent, length) = (|axis: usize| kernel.axes[axis].extent, points(kernel, Role::Inner));
    let long = |role| kernel.axes_with(role).filter(|&axis| extent(axis) > 1);
    let (first, last) = (long(Role::Inner).next()?, long(Role::Inner).next_back()?);
    let interleaves = |access: &Access<i64>| {
        let row = long(Role::Outer).next_back().and_then(|axis| access.index.stride(axis));
        (access.index.stride(last), row) == (Some(1), Some(extent(last)))
            && access.index.stride(first).is_some()
    };
    if extent(last) <= 4 * MAX_LANES as i64
        && length / extent(last) >= MIN_INTERLEAVED_POINTS
        && accesses(kernel).any(interleaves)
    {
        return Some((last, 1));
    }
    let (tiling, rows) = (choose_tiling(kernel, 1), points(kernel, Role::Outer));
    let along =
        |axis: Option<usize>, size: usize| if axis.is_some_and(|it| it < first) { size as i64 } else { 1 };
    let tiles = rows / along(tiling.lane_axis, tiling.width) / along(tiling.row_axis, tiling.rows);
    let parts =
        (length.saturating_mul(rows) / PART_POINTS).min(MAX_PARTS).min(extent(first)).min(length / MAX_PARTS);
    let unit = if first == last { MAX_LANES as i64 } else { 1 };
    (tiles < FEW_TILES && parts >= FEW_TILES)
        .then(|| (first, (extent(first) / parts + unit - 1) / unit * unit))
}

/// The kernel with a last `Outer` axis whose every step is `step` along `axis`, or all of that axis if it is shorter.
fn promoted(mut kernel: Kernel<i64>, axis: usize, step: i64) -> Kernel<i64> {
    let (new, step) = (kernel.axes.len(), step.min(kernel.axes[axis].extent));
    kernel.axes.push(Axis { extent: kernel.axes[axis].extent / step, role: Role::Outer });
    kernel.axes[axis].extent = step;
    for index in indices(&mut kernel) {
        index.terms.extend(index.stride(axis).map(|stride| (Atom::Axis(new), stride.wrapping_mul(step))));
    }
    let roles: Vec<_> = kernel.axes.iter().map(|axis| axis.role).collect();
    sorted(kernel, |axis| roles[axis])
}
