//! Row kernels that reduce short windows of channels-last data, as pooling and depthwise convs do.
//! A thread takes a vector of neighbouring rows, so that its loads are as wide as a Map's.

use std::collections::BTreeMap;

use super::body::{Part, binary, constant, name};
use super::choice::{BLOCK, Choice, Count, Strategy};
use super::map::take_point;
use super::printer::{Printer, emit};
use super::row::can_unroll;
use super::vector::Vector;
use crate::ir::{Kernel, Op, Role, Type, Value};

/// The choice, if one pass is enough and the rows come in whole vectors.
pub(super) fn choice(kernel: &Kernel) -> Option<Choice> {
    let is_one_pass =
        kernel.stages().iter().all(|&stage| stage <= 1) && kernel.stores.iter().all(|store| store.per_row);
    let vector = Vector::along(kernel, kernel.axes_with(Role::Outer).last().filter(|_| is_one_pass)?, 8)?;
    let blocks = Count::groups(kernel, &[Role::Outer], BLOCK * vector.width);
    Some(Choice::new(Strategy::Windows(vector), blocks, BLOCK))
}

pub(super) fn print(printer: &mut Printer<'_>, vector: Vector) {
    let kernel = printer.kernel;
    take_point(printer, Some(vector));
    let (mut effects, mut given) = (Vec::new(), BTreeMap::new());
    for (value, inst) in kernel.body.iter().enumerate() {
        let (&Op::Reduce(op, operand), Type::Data(dtype)) = (&inst.op, inst.ty) else { continue };
        let (width, identity) = (vector.width, constant(op.identity(dtype)));
        emit!(printer, "auto reduced{value} = splat<{dtype}, {width}>({identity});");
        let running = format!("reduced{value}[lane]");
        effects.push((operand, format!("{running} = {};", binary(op.combiner(), &running, &name(operand)))));
        let varies = printer.variation[value].contains(vector.axis);
        given.insert(Value(value), if varies { running } else { format!("reduced{value}[0]") });
    }

    // Unrolled, the position in the window is a constant.
    let length = Count::points(kernel, &[Role::Inner]).fixed();
    if length.is_some_and(|length| can_unroll(kernel, length * vector.width)) {
        printer.line("#pragma unroll");
    }
    printer.for_each_point(Role::Inner, |printer| {
        printer.evaluate(Part { vector: Some(vector), effects, ..Part::default() });
    });
    let stores = kernel.stores.iter().collect();
    printer.evaluate(Part { vector: Some(vector), stores, given, ..Part::default() });
}
