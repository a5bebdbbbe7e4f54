//! Decides whether 32 bits hold every index that a kernel computes.

use super::config::Arithmetic;
use crate::ir::{Atom, Index, Kernel, Op, Size, Skeleton};

/// The largest index bound for which 32-bit indices are used. It leaves room for loops and tiles that step
/// past an end before they stop.
pub const MAX_INDEX32: i64 = (1 << 31) - (1 << 20);

/// A bound on every index, size and count of points in a kernel.
pub(crate) fn index_bound<A: Arithmetic>(kernel: &Kernel, math: &mut A) -> A::Number {
    let (mut bounds, mut values) = (Vec::new(), Vec::with_capacity(kernel.body.len()));
    let (zero, one) = (math.constant(0), math.constant(1));
    for inst in &kernel.body {
        let index = inst.op.index().map_or(zero, |index| bound(kernel, index, &values, math));
        bounds.push(index);
        values.push(match inst.op {
            Op::Quotient(_, size) => {
                let size = magnitude(size, math);
                let divisor = math.max(size, one);
                math.divide(index, divisor)
            }
            Op::Lookup { size, .. } => magnitude(size, math),
            _ => zero,
        });
    }

    let mut accesses: Vec<_> = kernel.stores.iter().map(|store| &store.target).collect();
    if let Skeleton::Attention(attention) = &kernel.skeleton {
        accesses.extend([&attention.query, &attention.key, &attention.value, &attention.output]);
    }
    bounds.extend(accesses.iter().map(|access| bound(kernel, &access.index, &values, math)));
    kernel.map_sizes(&mut |size| bounds.push(magnitude(size, math)));
    let roles = kernel.axes.chunk_by(|a, b| a.role == b.role);
    bounds.extend(roles.map(|axes| math.product(axes.iter().map(|axis| axis.extent))));
    bounds.into_iter().fold(zero, |max, bound| math.max(max, bound))
}

/// The sum of the terms' magnitudes, so that partial sums fit too. `values` bounds the body's values.
fn bound<A: Arithmetic>(kernel: &Kernel, index: &Index, values: &[A::Number], math: &mut A) -> A::Number {
    let (one, minus_one) = (math.constant(1), math.constant(-1));
    index.terms.iter().fold(magnitude(index.offset, math), |sum, &(atom, stride)| {
        let max = match atom {
            Atom::Axis(axis) => {
                let extent = math.size(kernel.axes[axis].extent);
                math.add(extent, minus_one)
            }
            Atom::Value(value) => values[value.0],
        };
        let (max, stride) = (math.max(max, one), magnitude(stride, math));
        let term = math.multiply(max, stride);
        math.add(sum, term)
    })
}

fn magnitude<A: Arithmetic>(size: Size, math: &mut A) -> A::Number {
    let (value, negated) = (math.size(size), math.product([size, Size::Fixed(-1)]));
    math.max(value, negated)
}
