//! Decides whether 32 bits hold every index that a kernel computes.

use crate::ir::{Atom, Index, Kernel, Op, Role, Size, Skeleton};

/// Leaves room for loops and tiles that step past an end before they stop.
const LIMIT: u64 = (1 << 31) - (1 << 20);

/// Bounds each index by the sum of its terms' magnitudes, so that partial sums fit too.
pub(super) fn fits_32_bits(kernel: &Kernel, params: &[i64]) -> bool {
    let magnitude = |size: Size| size.get(params).unsigned_abs();
    let reach = |index: &Index, values: &[u64]| {
        index.terms.iter().fold(magnitude(index.offset), |sum, &(atom, stride)| {
            let most = match atom {
                Atom::Axis(axis) => magnitude(kernel.axes[axis].extent).saturating_sub(1),
                Atom::Value(value) => values[value.0],
            };
            sum.saturating_add(most.max(1).saturating_mul(magnitude(stride)))
        })
    };

    let mut largest = 0;
    let mut values = Vec::with_capacity(kernel.body.len());
    for inst in &kernel.body {
        let index = inst.op.index().map_or(0, |index| reach(index, &values));
        largest = largest.max(index);
        values.push(match inst.op {
            Op::Quotient(_, size) => index / magnitude(size).max(1),
            Op::Lookup { size, .. } => magnitude(size),
            _ => 0,
        });
    }

    let mut accesses: Vec<_> = kernel.stores.iter().map(|store| &store.target).collect();
    if let Skeleton::Attention(attention) = &kernel.skeleton {
        accesses.extend([&attention.query, &attention.key, &attention.value, &attention.output]);
    }
    let points = |role: Role| {
        kernel.axes_with(role).map(|axis| magnitude(kernel.axes[axis].extent)).fold(1, u64::saturating_mul)
    };
    kernel.map_sizes(&mut |size| largest = largest.max(magnitude(size)));
    largest <= LIMIT
        && accesses.iter().all(|access| reach(&access.index, &values) <= LIMIT)
        && kernel.axes.iter().all(|axis| points(axis.role) <= LIMIT)
}
