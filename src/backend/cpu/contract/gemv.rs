//! A matmul with one row, whose right operand is not packed, as a reduction.
//!
//! Each element of that operand is used once, so packing it would cost more than the multiplication.

use fusegraph_codegen::ir::{
    Access, BinaryOp, Contract, Inst, Kernel, KernelKind, Op, ReduceOp, Role, Type, Value,
};

use crate::DType;

/// The reduction kernel that stands for a Contract, if that is of this kind.
pub(in crate::backend::cpu) fn as_reduction(
    kernel: &Kernel<i64>,
    contract: &Contract<i64>,
) -> Option<Kernel<i64>> {
    let is_unrounded = |access: &Access<i64>| {
        [DType::F32, kernel.buffers[access.buffer].dtype].contains(&contract.precision.storage())
    };
    let has_one_row = kernel.axes_with(Role::Row).all(|axis| kernel.axes[axis].extent == 1);
    let operands = [&contract.lhs, &contract.rhs];
    (has_one_row && contract.windows.is_empty() && operands.into_iter().all(is_unrounded)).then_some(())?;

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
            body.extend(ops.map(|op| Inst { op, ty: Type::Data(DType::F32) }));
        } else {
            body.push(inst);
        }
        Some(Value(body.len() - 1))
    });
    Some(reduction)
}
