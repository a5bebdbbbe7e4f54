//! Loop peeling: a kernel with bounds guards is cut into its interior and its borders.
//!
//! In the interior of a pad, a pool or a stencil every guard holds, so it runs as plain vectors. Where a guard never
//! holds, as in a pad's margin or the other part of a concat, the load is gone too.

use std::ops::{Range, RangeInclusive};

use fusegraph_codegen::ir::{
    Atom, BinaryOp, Index, Inst, Kernel, KernelKind, Op, Role, Scalar, Type, UnaryOp, Value,
};

use super::{indices, pruned, without_dead_values};
use crate::DType;

/// A kernel with fewer points is not worth cutting.
const MIN_POINTS: i64 = 4096;
/// The maximum number of cuts of one kernel, each of which makes up to three pieces.
const MAX_CUTS: usize = 8;

/// Kernels that together do what this one does, in any order.
pub(super) fn pieces(kernel: Kernel<i64>) -> Vec<Kernel<i64>> {
    if !matches!(kernel.kind, KernelKind::Pointwise | KernelKind::Reduction) {
        return vec![kernel];
    }
    let (mut pending, mut done, mut cuts) = (vec![kernel], Vec::new(), 0..MAX_CUTS);
    while let Some(kernel) = pending.pop() {
        let Some((axis, inside)) = interior(&kernel).filter(|_| cuts.next().is_some()) else {
            done.push(kernel);
            continue;
        };
        // The interior comes last, so that it is cut first.
        let parts = [0..inside.start, inside.end..kernel.axes[axis].extent, inside];
        let parts = parts.into_iter().filter(|part| !part.is_empty());
        pending.extend(parts.map(|part| with_guards_decided(pruned(shifted(&kernel, axis, part)))));
    }
    done
}

/// The values that an affine index takes, apart from the term of the axis that is `left_out`.
fn bounds(kernel: &Kernel<i64>, index: &Index<i64>, left_out: Option<usize>) -> Option<RangeInclusive<i64>> {
    index.terms.iter().try_fold(index.offset..=index.offset, |range, &(atom, stride)| {
        let Atom::Axis(axis) = atom else { return None };
        let reach = if Some(axis) == left_out {
            0
        } else {
            stride.checked_mul((kernel.axes[axis].extent - 1).max(0))?
        };
        Some(range.start().checked_add(reach.min(0))?..=range.end().checked_add(reach.max(0))?)
    })
}

/// An `Outer` axis, and a part of it throughout which some guard holds.
fn interior(kernel: &Kernel<i64>) -> Option<(usize, Range<i64>)> {
    let points = kernel.axes.iter().fold(1_i64, |points, axis| points.saturating_mul(axis.extent));
    kernel.body.iter().filter(|_| points >= MIN_POINTS).find_map(|inst| {
        let Op::InBounds(index, size) = &inst.op else { return None };
        kernel.axes_with(Role::Outer).find_map(|axis| {
            let (stride, extent) =
                (i128::from(index.stride(axis).filter(|&it| it != 0)?), kernel.axes[axis].extent);
            let (min, max) = bounds(kernel, index, Some(axis))?.into_inner();
            // The guard holds where `position * stride` is from `low` to `high`.
            let (low, high) = (-i128::from(min), i128::from(*size) - 1 - i128::from(max));
            let (low, high) = if stride > 0 { (low, high) } else { (-high, -low) };
            let ends = [-(-low).div_euclid(stride.abs()), high.div_euclid(stride.abs()) + 1];
            let [start, end] = ends.map(|end| end.clamp(0, extent.into()) as i64);
            (start < end && end - start < extent).then_some((axis, start..end))
        })
    })
}

/// The kernel over a part of one axis.
pub(super) fn shifted(kernel: &Kernel<i64>, axis: usize, part: Range<i64>) -> Kernel<i64> {
    let mut kernel = kernel.clone();
    kernel.axes[axis].extent = part.end - part.start;
    for index in indices(&mut kernel) {
        index.offset = index.offset.wrapping_add(index.stride(axis).unwrap_or(0).wrapping_mul(part.start));
    }
    kernel
}

/// The kernel without the guards that hold at all its points, or at none.
pub(super) fn with_guards_decided(mut kernel: Kernel<i64>) -> Kernel<i64> {
    let old = kernel.clone();
    kernel.rewrite_body(|body, _, Inst { op, ty }| {
        let truth = |value: Value| match body[value.0].op {
            Op::Constant(Scalar { dtype: DType::Bool, bits }) => Some(bits != 0),
            _ => None,
        };
        let constant = |holds: bool| Op::Constant(Scalar { dtype: DType::Bool, bits: holds.into() });
        let op = match op {
            Op::InBounds(ref index, size) => {
                match bounds(&old, index, None).map(RangeInclusive::into_inner) {
                    Some((min, max)) if min >= 0 && max < size => constant(true),
                    Some((min, max)) if max < 0 || min >= size => constant(false),
                    _ => op,
                }
            }
            Op::Unary(UnaryOp::Not, x) => truth(x).map_or(op, |holds| constant(!holds)),
            Op::Binary(BinaryOp::And, a, b) if truth(a) == Some(true) || truth(b) == Some(false) => {
                return Some(b);
            }
            Op::Binary(BinaryOp::And, a, b) if truth(b) == Some(true) || truth(a) == Some(false) => {
                return Some(a);
            }
            Op::Select(mask, set, _) if truth(mask) == Some(true) => return Some(set),
            Op::Select(mask, _, clear) if truth(mask) == Some(false) => return Some(clear),
            Op::Load { guard: Some(guard), .. } if truth(guard) == Some(false) => {
                let Type::Data(dtype) = ty else { unreachable!("a load gives data") };
                Op::Constant(Scalar { dtype, bits: 0 })
            }
            Op::Load { source, guard } => {
                Op::Load { source, guard: guard.filter(|&it| truth(it) != Some(true)) }
            }
            op => op,
        };
        body.push(Inst { op, ty });
        Some(Value(body.len() - 1))
    });
    without_dead_values(kernel)
}
