//! A matmul with one row or one column, as a reduction.
//!
//! With one row, each element of a right operand that is not constant is used once, so packing it would cost more than
//! the multiplication. With one column, the micro-kernel would use one lane of each vector.

use fusegraph_codegen::ir::{
    Access, BinaryOp, Contract, Inst, Kernel, KernelKind, Op, ReduceOp, Role, Value,
};

use crate::DType;

/// Whether a Contract is of this kind. For a packable operand, that depends on no extent that a run gives.
pub(in crate::backend::cpu) fn suits(kernel: &Kernel<i64>, contract: &Contract<i64>) -> bool {
    let is_unrounded = |access: &Access<i64>| {
        let dtype = kernel.buffers[access.buffer].dtype;
        dtype.is_float() && [DType::F32, dtype].contains(&contract.precision.storage())
    };
    let is_single = |role| kernel.axes_with(role).all(|axis| kernel.axes[axis].extent == 1);
    let is_thin =
        is_single(Role::Column) || is_single(Role::Row) && !kernel.buffers[contract.rhs.buffer].packable;
    is_thin && contract.windows.is_empty() && [&contract.lhs, &contract.rhs].into_iter().all(is_unrounded)
}

/// The reduction kernel that stands for such a Contract.
pub(in crate::backend::cpu) fn as_reduction(kernel: &Kernel<i64>, contract: &Contract<i64>) -> Kernel<i64> {
    let operands = [&contract.lhs, &contract.rhs];
    let mut reduction = Kernel { kind: KernelKind::Reduction, ..kernel.clone() };
    for axis in &mut reduction.axes {
        axis.role = if matches!(axis.role, Role::Tap | Role::Depth) { Role::Inner } else { Role::Outer };
    }
    reduction.stores.iter_mut().for_each(|store| store.per_row = true);
    reduction.rewrite_body(|body, _, inst| {
        if inst.op == Op::Accumulator {
            let (first, [a, b]) =
                (body.len(), operands.map(|it| Op::Load { source: it.clone(), guard: None }));
            let product = Op::Binary(BinaryOp::Mul, Value(first), Value(first + 1));
            let ops = [a, b, product, Op::Reduce(ReduceOp::Sum, Value(first + 2))];
            body.extend(ops.map(|op| Inst { op, ty: inst.ty }));
        } else {
            body.push(inst);
        }
        Some(Value(body.len() - 1))
    });
    reduction
}
