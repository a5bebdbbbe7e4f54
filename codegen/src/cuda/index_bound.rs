//! Decides whether 32 bits hold every index that a kernel computes.

use super::config::Count;
use crate::ir::{Atom, Index, Kernel, KernelKind, Op, Size};

/// The largest index bound for which 32-bit indices are used. It leaves room for loops and tiles that step
/// past an end before they stop.
pub const MAX_INDEX32: i64 = (1 << 31) - (1 << 20);

/// A bound on every index, size and count of points in a kernel. `count` says what each size stands for.
pub(crate) fn index_bound(kernel: &Kernel, count: impl Fn(Size) -> Count) -> Count {
    let magnitude = |size: Size| count(size).max(count(size) * -1);
    // The sum of the terms' magnitudes, so that partial sums fit too. `values` bounds the body's values.
    let bound = |index: &Index, values: &[Count]| {
        index.terms.iter().fold(magnitude(index.offset), |sum, &(atom, stride)| {
            let max = match atom {
                Atom::Axis(axis) => count(kernel.axes[axis].extent) - 1,
                Atom::Value(value) => values[value.0].clone(),
            };
            sum + max.max(1) * magnitude(stride)
        })
    };

    let (mut bounds, mut values) = (Vec::new(), Vec::with_capacity(kernel.body.len()));
    for inst in &kernel.body {
        let index = inst.op.index().map_or(0.into(), |index| bound(index, &values));
        bounds.push(index.clone());
        values.push(match inst.op {
            Op::Quotient(_, size) => index / magnitude(size).max(1),
            Op::CheckedIndex { size, .. } => magnitude(size),
            _ => index,
        });
    }

    let mut accesses: Vec<_> = kernel.stores.iter().map(|store| &store.target).collect();
    if let KernelKind::Attention(attention) = &kernel.kind {
        accesses.extend([&attention.query, &attention.key, &attention.value, &attention.output]);
    }
    bounds.extend(accesses.iter().map(|access| bound(&access.index, &values)));
    let mut sizes = Vec::new();
    kernel.map_sizes(&mut |size| sizes.extend((!sizes.contains(&size)).then_some(size)));
    bounds.extend(sizes.into_iter().map(magnitude));
    let roles = kernel.axes.chunk_by(|a, b| a.role == b.role);
    bounds.extend(roles.map(|axes| axes.iter().fold(Count::from(1), |all, axis| all * count(axis.extent))));
    // With the constants first, they fold into one.
    bounds.sort_by_key(|bound| bound.fixed().is_none());
    bounds.into_iter().fold(0.into(), Count::max)
}
