//! The last step of lowering: dead instructions go, axes are ordered and merged, and sizes become parameters.

use fusegraph_codegen::ir::{Atom, Axis, Kernel, KernelKind, Op, Param, Role, Size, Value};

use super::address::{Body, Position};
use crate::tensor::Dim;

/// The finished kernel, and the value of each of its parameters.
pub(super) fn finish(mut kernel: Kernel<Dim>, mut body: Body<'_>) -> (Kernel, Vec<Dim>) {
    kernel.body = std::mem::take(&mut body.insts);
    remove_dead_values(&mut kernel);
    positions(&mut kernel).into_iter().for_each(|position| *position = body.resolve(position));
    let order = loop_order(&mut kernel, &body);
    merge_axes(&mut kernel, &body, order);

    let mut params = Vec::new();
    let mut kernel = kernel.map_sizes(&mut |size: Dim| match size.known() {
        Some(value) => Size::Fixed(value),
        None => Size::Param(params.iter().position(|&other| other == size).unwrap_or_else(|| {
            params.push(size);
            params.len() - 1
        })),
    });
    kernel.params = params.iter().map(|size| Param { multiple_of: size.alignment(64) }).collect();
    (kernel, params)
}

/// Every index expression of a kernel: those of the stores, the GEMM's operands and the body, in that order.
fn positions(kernel: &mut Kernel<Dim>) -> Vec<&mut Position> {
    let kind = match &mut kernel.kind {
        KernelKind::Contract(contract) => vec![&mut contract.lhs, &mut contract.rhs],
        KernelKind::Attention(it) => vec![&mut it.query, &mut it.key, &mut it.value, &mut it.output],
        _ => Vec::new(),
    };
    let accesses = kernel.stores.iter_mut().map(|store| &mut store.target).chain(kind);
    let body = kernel.body.iter_mut().filter_map(|inst| inst.op.index_mut());
    accesses.map(|access| &mut access.index).chain(body).collect()
}

fn remove_dead_values(kernel: &mut Kernel<Dim>) {
    let score = match &kernel.kind {
        KernelKind::Attention(it) => it.range.into_iter().flatten().chain([it.score]).collect(),
        _ => Vec::new(),
    };
    let stored = kernel.stores.iter().flat_map(|store| store.target.index.values().chain([store.value]));
    // A position out of range is an error even where the value that it picks is the same anywhere.
    let lookups =
        (0..kernel.body.len()).filter(|&at| matches!(kernel.body[at].op, Op::CheckedIndex { .. })).map(Value);
    let live = kernel.needed(stored.chain(score).chain(lookups), |_| false);
    kernel.rewrite_body(|body, value, inst| {
        live.binary_search(&value).ok().map(|place| {
            body.push(inst);
            Value(place)
        })
    });
}

/// The leaves by role. `Outer` and `Inner` ones follow memory: the access that moves along the most
/// axes leads, and of equal ones a store.
fn loop_order(kernel: &mut Kernel<Dim>, body: &Body<'_>) -> Vec<usize> {
    let loads = kernel
        .body
        .iter()
        .filter_map(|inst| if let Op::Load { source, .. } = &inst.op { Some(source) } else { None });
    let accesses = kernel.stores.iter().map(|store| &store.target).chain(loads).map(|access| &access.index);
    let axis_count = |index: &&Position| index.terms.len() - index.values().count();
    let accesses: Vec<_> = accesses.collect();
    let mut leaves = body.space.all_leaves();
    leaves.sort_by_key(|&leaf| body.space[leaf].role);
    for role in [Role::Outer, Role::Inner] {
        let start = leaves.partition_point(|&leaf| body.space[leaf].role < role);
        let end = leaves.partition_point(|&leaf| body.space[leaf].role <= role);
        let leaves = &mut leaves[start..end];
        let covering = accesses
            .iter()
            .rev()
            .copied()
            .filter(|index| leaves.iter().all(|&leaf| index.stride(leaf).is_some()));
        if let Some(leader) = covering.max_by_key(axis_count) {
            leaves.sort_by_cached_key(|&leaf| {
                std::cmp::Reverse(leader.stride(leaf).map(|s| body.env.typical(s).unsigned_abs()))
            });
        }
    }
    leaves
}

/// Gives the kernel its axes: the leaves in `order`, with those merged that are contiguous for every access.
fn merge_axes(kernel: &mut Kernel<Dim>, body: &Body<'_>, order: Vec<usize>) {
    let mut all = positions(kernel);
    // Each merged axis, with its minor leaf.
    let mut axes: Vec<(Axis<Dim>, usize)> = Vec::new();
    for minor in order {
        let leaf = &body.space[minor];
        let continues = |&(axis, major): &(Axis<Dim>, usize)| {
            let contiguous =
                |index: &&mut Position| index.stride(major) == index.stride(minor).map(|s| s * leaf.extent);
            axis.role == leaf.role && !leaf.locked && !body.space[major].locked && all.iter().all(contiguous)
        };
        let major_extent = axes.pop_if(|last| continues(last)).map_or(Dim::ONE, |(axis, _)| axis.extent);
        axes.push((Axis { extent: major_extent * leaf.extent, role: leaf.role }, minor));
    }
    let number = |leaf: usize| axes.iter().position(|axis| axis.1 == leaf);
    for position in &mut all {
        position.terms.retain_mut(|(atom, _)| match atom {
            Atom::Axis(leaf) => number(*leaf).map(|axis| *leaf = axis).is_some(),
            Atom::Value(_) => true,
        });
        position.terms.sort_by_key(|term| term.0);
    }
    if let KernelKind::Contract(contract) = &mut kernel.kind {
        for leaf in contract.windows.iter_mut().flat_map(|window| [&mut window.row, &mut window.tap]) {
            *leaf = number(*leaf).expect("a window's axes are locked, so they stay");
        }
    }
    kernel.axes = axes.into_iter().map(|(axis, _)| axis).collect();
}
