//! Full unrolling of a short reduction, such as a pool's window, into a pointwise kernel.
//!
//! The running total then stays in a register, and each tap at a border has a guard of its own that peeling can decide.

use fusegraph_codegen::ir::{Atom, Inst, Kernel, KernelKind, Op, Role, Value};
use rustc_hash::FxHashMap;

use super::{peel, points};
use crate::backend::cpu::contract::seek;
use crate::backend::cpu::tiling::choose_tiling;

/// The most points of a row, and the most instructions of the unrolled body.
const MAX_TAPS: i64 = 32;
const MAX_INSTRUCTIONS: usize = 512;
/// With fewer rows, binding the longer body would take more time than it saves.
const MIN_ROWS: i64 = 256;

pub(super) fn unrolled(kernel: &Kernel<i64>) -> Option<Kernel<i64>> {
    let (taps, inner) = (points(kernel, Role::Inner), kernel.axes_with(Role::Inner));
    let is_short = (1..=MAX_TAPS).contains(&taps) && taps as usize * kernel.body.len() <= MAX_INSTRUCTIONS;
    let is_window = || {
        let tiling = choose_tiling(kernel, 1);
        [tiling.lane_axis, tiling.row_axis].into_iter().flatten().all(|axis| !inner.contains(&axis))
    };
    let reduces = kernel.kind == KernelKind::Reduction && kernel.stores.iter().all(|store| store.per_row);
    (reduces && is_short && points(kernel, Role::Outer) >= MIN_ROWS && is_window()).then_some(())?;

    let axes: Vec<_> = inner.clone().map(|axis| (axis, kernel.axes[axis].extent as usize)).collect();
    let mut unrolled = Kernel { kind: KernelKind::Pointwise, ..kernel.clone() };
    unrolled.axes.truncate(inner.start);
    unrolled.stores.iter_mut().for_each(|store| store.per_row = false);
    // Each value's copy at each tap. Taps share what does not vary among them.
    let (mut copies, mut known) = (Vec::<Vec<Value>>::new(), FxHashMap::default());
    let mut position = vec![0; kernel.axes.len()];
    unrolled.rewrite_body(|body, value, _| {
        let Inst { op, ty } = &kernel.body[value.0];
        let mut emit = |op| {
            *known.entry(Inst { op, ty: *ty }).or_insert_with_key(|inst| {
                body.push(inst.clone());
                Value(body.len() - 1)
            })
        };
        let each = match *op {
            Op::Reduce(op, operand) => {
                let total =
                    copies[operand.0].iter().copied().reduce(|a, b| emit(Op::Binary(op.combiner(), a, b)));
                vec![total?; taps as usize]
            }
            _ => Vec::from_iter((0..taps as usize).map(|tap| {
                let mut op = op.clone();
                op.operands_mut().into_iter().for_each(|operand| *operand = copies[operand.0][tap]);
                seek(&mut position, &axes, tap);
                if let Some(index) = op.index_mut() {
                    for axis in inner.clone() {
                        index.offset = index
                            .offset
                            .wrapping_add(index.stride(axis).unwrap_or(0).wrapping_mul(position[axis]));
                    }
                    index.terms.retain(|term| !matches!(term.0, Atom::Axis(axis) if inner.contains(&axis)));
                }
                emit(op)
            })),
        };
        copies.push(each);
        Some(copies[value.0][0])
    });
    Some(peel::with_guards_decided(unrolled))
}
