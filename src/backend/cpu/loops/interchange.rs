//! Loop interchange and coalescing, which make a kernel's loops follow its memory.

use std::cmp::Reverse;

use fusegraph_codegen::ir::{Atom, Axis, Index, Kernel, Role};

use super::{indices, pruned};
use crate::backend::cpu::tiling::accesses;

/// The kernel with the axes of this role in the order in which its largest load holds them.
pub(super) fn in_memory_order(kernel: Kernel<i64>, role: Role) -> Kernel<i64> {
    let largest =
        accesses(&kernel).min_by_key(|access| Reverse(access.index.terms.len())).map(|it| it.index.clone());
    let stride =
        |axis| largest.as_ref().and_then(|index| index.stride(axis)).map_or(u64::MAX, i64::unsigned_abs);
    let roles = Vec::from_iter(kernel.axes.iter().map(|axis| axis.role));
    sorted(kernel, |axis| (roles[axis], Reverse((roles[axis] == role).then(|| stride(axis)))))
}

/// The kernel with its axes in the order of their keys.
pub(super) fn sorted<K: Ord>(mut kernel: Kernel<i64>, key: impl Fn(usize) -> K) -> Kernel<i64> {
    let mut order: Vec<usize> = (0..kernel.axes.len()).collect();
    order.sort_by_key(|&axis| key(axis));
    kernel.axes = order.iter().map(|&axis| kernel.axes[axis]).collect();
    for index in indices(&mut kernel) {
        for (atom, _) in &mut index.terms {
            *atom = order.iter().position(|&axis| *atom == Atom::Axis(axis)).map_or(*atom, Atom::Axis);
        }
        index.terms.sort_unstable();
    }
    kernel
}

/// Loop coalescing: an axis that the next one continues in every index is taken into that.
pub(super) fn merged(kernel: Kernel<i64>) -> Kernel<i64> {
    let mut kernel = pruned(kernel);
    let long: Vec<usize> = (0..kernel.axes.len()).filter(|&axis| kernel.axes[axis].extent > 1).collect();
    for (&major, &minor) in long.iter().zip(long.iter().skip(1)) {
        let Axis { extent, role } = kernel.axes[minor];
        let continues = |index: &mut Index<i64>| {
            index.stride(major) == index.stride(minor).map(|it| it.wrapping_mul(extent))
        };
        if kernel.axes[major].role == role && indices(&mut kernel).all(continues) {
            kernel.axes[minor].extent *= std::mem::replace(&mut kernel.axes[major].extent, 1);
        }
    }
    pruned(kernel)
}
