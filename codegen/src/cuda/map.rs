//! Map and Scatter kernels: one thread for each point, or vector of points, of the `Outer` axes.

use super::body::{Part, binary, name};
use super::choice::{BLOCK, Choice, Count, Strategy};
use super::printer::{Printer, emit};
use super::vector::{Vector, width};
use crate::ir::{BinaryOp, Kernel, Role, Skeleton};

pub(super) fn choices(kernel: &Kernel) -> Vec<Choice> {
    let fastest = kernel.axes_with(Role::Outer).last().filter(|_| kernel.skeleton == Skeleton::Map);
    let vector = fastest.and_then(|axis| Vector::along(kernel, axis, i64::MAX));
    let blocks = Count::groups(kernel, &[Role::Outer], BLOCK * width(vector));
    vec![Choice::new(Strategy::Points(vector), blocks, BLOCK)]
}

/// Defines this thread's `Outer` axes, and ends the threads that are left over.
pub(super) fn take_point(printer: &mut Printer<'_>, vector: Option<Vector>) {
    emit!(printer, "Index point = Index(blockIdx.x) * {BLOCK} + threadIdx.x;");
    emit!(printer, "if (point >= {}) return;", printer.vectors(&[Role::Outer], vector));
    printer.unravel("point", &[Role::Outer], vector);
}

pub(super) fn print(printer: &mut Printer<'_>, vector: Option<Vector>) {
    let kernel = printer.kernel;
    take_point(printer, vector);
    match kernel.skeleton {
        Skeleton::Scatter(combiner) => scatter(printer, combiner),
        _ => printer.evaluate(Part { vector, stores: kernel.stores.iter().collect(), ..Part::default() }),
    }
}

/// A thread takes the points that may collide in order, so no atomics are needed.
fn scatter(printer: &mut Printer<'_>, combiner: Option<BinaryOp>) {
    let store = &printer.kernel.stores[0];
    let update = match combiner {
        Some(op) => binary(op, &printer.loaded(&store.target, None), &name(store.value)),
        None => name(store.value),
    };
    printer.for_each_point(Role::Inner, |printer| {
        for value in printer.kernel.needed(store.target.index.values().chain([store.value]), |_| false) {
            printer.define(value, None, None);
        }
        printer.store(&store.target, &update, None);
    });
}
