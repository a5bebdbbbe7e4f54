//! A matmul with one row or one column, or a depthwise conv of a few channels, as a reduction.
//!
//! With one row, each element of a right operand that is not constant is used once, so packing it would cost more than
//! the multiplication. With one column, the micro-kernel would use one lane of each vector. A reduction's lanes run
//! along an image's lines instead.

use fusegraph_codegen::ir::{
    Access, Atom, BinaryOp, Contract, Index, Inst, Kernel, KernelKind, Op, ReduceOp, Role, Type, Value,
    Window,
};

use crate::DType;

/// A depthwise conv of more channels fills enough of a vector.
const MAX_CHANNELS: i64 = 4;

/// Whether a Contract is of this kind. For a packable operand, that depends on no extent that a run gives.
pub(in crate::backend::cpu) fn suits(kernel: &Kernel<i64>, contract: &Contract<i64>) -> bool {
    let is_unrounded = |access: &Access<i64>| {
        let dtype = kernel.buffers[access.buffer].dtype;
        dtype.is_float() && [DType::F32, dtype].contains(&contract.precision.storage())
    };
    let is_single = |role| kernel.axes_with(role).all(|axis| kernel.axes[axis].extent == 1);
    let is_thin =
        is_single(Role::Column) || is_single(Role::Row) && !kernel.buffers[contract.rhs.buffer].packable;
    let channels = kernel.axes_with(Role::Batch).filter(|&axis| contract.rhs.index.stride(axis).is_some());
    let is_stencil = is_single(Role::Column)
        && is_single(Role::Depth)
        && channels.map(|axis| kernel.axes[axis].extent).product::<i64>() <= MAX_CHANNELS;
    (if contract.windows.is_empty() { is_thin } else { is_stencil })
        && [&contract.lhs, &contract.rhs].into_iter().all(is_unrounded)
}

/// The reduction kernel that stands for such a Contract.
pub(in crate::backend::cpu) fn as_reduction(kernel: &Kernel<i64>, contract: &Contract<i64>) -> Kernel<i64> {
    let mut reduction = Kernel { kind: KernelKind::Reduction, ..kernel.clone() };
    for axis in &mut reduction.axes {
        axis.role = if matches!(axis.role, Role::Tap | Role::Depth) { Role::Inner } else { Role::Outer };
    }
    reduction.stores.iter_mut().for_each(|store| store.per_row = true);
    reduction.rewrite_body(|body, _, Inst { op, ty }| {
        let mut push = |op, ty| {
            body.push(Inst { op, ty });
            Value(body.len() - 1)
        };
        if op != Op::Accumulator {
            return Some(push(op, ty));
        }
        let (mut source, mut guard, truth) = (contract.lhs.clone(), None, Type::Data(DType::Bool));
        for &Window { row, tap, stride, dilation, padding, size, step } in &contract.windows {
            let terms = [(Atom::Axis(row), stride), (Atom::Axis(tap), dilation)];
            source.index.offset -= padding * step;
            source.index.terms.extend(terms.map(|(atom, stride)| (atom, stride * step)));
            if padding > 0
                || (kernel.axes[row].extent - 1) * stride + (kernel.axes[tap].extent - 1) * dilation - padding
                    >= size
            {
                let inside = push(Op::InBounds(Index { offset: -padding, terms: terms.into() }, size), truth);
                guard = Some(
                    guard.map_or(inside, |others| push(Op::Binary(BinaryOp::And, others, inside), truth)),
                );
            }
        }
        source.index.terms.sort_unstable();
        let [a, b] = [(source, guard), (contract.rhs.clone(), None)]
            .map(|(source, guard)| push(Op::Load { source, guard }, ty));
        let product = push(Op::Binary(BinaryOp::Mul, a, b), ty);
        Some(push(Op::Reduce(ReduceOp::Sum, product), ty))
    });
    reduction
}
