//! A staging copy of a left operand that the micro-kernel cannot read in place, or only slowly.
//!
//! The copy is dense and rounded, with the depth last. Its last window is padded, so that when the
//! depth is short, as in an image's three channels, a whole line of taps is one run of memory.

use std::ops::Range;

use fusegraph_codegen::ir::{
    Access, Atom, Axis, Buffer, Contract, Index, Inst, Kernel, KernelKind, Op, Role, Scalar, Store, Type,
    Value, Window,
};

use super::{Format, Problem, extent, stride};
use crate::backend::cpu::nest::{self, Nest};
use crate::backend::cpu::{Context, Needs, Runnable, Scratch};

/// Runs of the depth shorter than this cost more to point at than to copy together.
const SHORT_DEPTH: usize = 12;

/// Pointwise kernels from the operand's buffer to the copy.
pub(super) struct Stage {
    nests: Vec<Nest>,
    bytes: usize,
}

impl Stage {
    /// The stage, if one is called for, and the contraction that reads it, with its windows in the order of
    /// their taps.
    pub fn new(
        Problem { kernel, contract, axes, machine }: Problem<'_>,
        format: Format,
    ) -> (Option<Self>, Contract<i64>) {
        let mut staged = contract.clone();
        staged.windows.sort_by_key(|window| window.tap);
        let (index, dtype) = (&contract.lhs.index, kernel.buffers[contract.lhs.buffer].dtype);
        let unit = if axes.depthwise { axes.column } else { axes.depth };
        let joins_taps = !axes.depthwise
            && axes.groups.is_none()
            && extent(kernel, unit) < SHORT_DEPTH
            && staged.windows.last().is_some_and(|window| {
                let taps = kernel.axes[window.tap].extent;
                window.dilation == 1 && taps > 1 && window.stride <= taps
            });
        let [copied, _] = format.operands();
        let rounding = Some(contract.precision.storage()).filter(|&it| it.size() == 2 && it != dtype);
        let is_contiguous = (extent(kernel, unit) <= 1 || stride(index, unit) == 1)
            && axes.groups.is_none_or(|groups| stride(index, groups) == extent(kernel, unit) as isize);
        if dtype == copied && rounding.is_none() && is_contiguous && !joins_taps {
            return (None, staged);
        }

        // The copy's axes: each with the contraction's axis that it stands for, its extent, and the source's
        // stride.
        let is_plain = |&&axis: &&usize| staged.windows.iter().all(|window| window.row != axis);
        let plain = |axis: usize| (axis, kernel.axes[axis].extent, stride(index, axis) as i64);
        let moving = axes.batch.iter().chain(&axes.rows).filter(is_plain).map(|&axis| plain(axis));
        let mut loops: Vec<_> = moving.filter(|&(_, _, stride)| stride != 0).collect();
        loops.extend(staged.windows.iter().map(|window| (window.row, window.size, window.step)));
        // The positions along the last of those loops that hold the input. Any others are padding.
        let (padded, mut inside) = (loops.len().saturating_sub(1), None);
        if let Some(Window { row, tap, stride, padding, size, .. }) =
            staged.windows.last_mut().filter(|_| joins_taps)
        {
            let length = (kernel.axes[*row].extent - 1) * *stride + kernel.axes[*tap].extent;
            inside = Some((*padding, [*padding, *padding + *size].map(|end| end.clamp(0, length))));
            (*padding, *size, loops[padded].1) = (0, length, length);
        }
        loops.extend(axes.groups.into_iter().chain([unit]).map(plain));

        let mut dense = vec![0; loops.len()];
        let elements =
            loops.iter().zip(&mut dense).rev().fold(1_i64, |elements, (&(_, extent, _), stride)| {
                *stride = elements;
                elements.saturating_mul(extent)
            });
        staged.lhs.index = Index { offset: 0, terms: Vec::new() };
        for (&(axis, ..), &stride) in loops.iter().zip(&dense) {
            match staged.windows.iter_mut().find(|window| window.row == axis) {
                Some(window) => window.step = stride,
                None => staged.lhs.index.terms.push((Atom::Axis(axis), stride)),
            }
        }
        staged.lhs.index.terms.sort();

        let (ty, length) = (Type::Data(copied.widened()), loops[padded].1);
        let access = |buffer, offset, strides: &[i64]| Access {
            buffer,
            index: Index { offset, terms: (0..).map(Atom::Axis).zip(strides.iter().copied()).collect() },
        };
        let fill = |positions: Range<i64>, ops: Vec<Op<i64>>| {
            let mut axes: Vec<_> =
                loops.iter().map(|&(_, extent, _)| Axis { extent, role: Role::Outer }).collect();
            axes[padded].extent = positions.end - positions.start;
            let buffer =
                |dtype, written| Buffer { dtype, written, alignment: 1, packable: false, packed: false };
            let target = access(1, positions.start * dense[padded], &dense);
            let kernel = Kernel {
                axes,
                buffers: vec![buffer(dtype, false), buffer(copied, true)],
                params: Vec::new(),
                stores: vec![Store { target, value: Value(ops.len() - 1), per_row: false }],
                body: ops.into_iter().map(|op| Inst { op, ty }).collect(),
                kind: KernelKind::Pointwise,
            };
            (!nest::is_idle(&kernel)).then(|| Nest::new(&kernel, machine))
        };
        let (padding, [start, end]) = inside.unwrap_or((0, [0, length]));
        let strides: Vec<_> = loops.iter().map(|&(.., stride)| stride).collect();
        let source = access(0, index.offset + (start - padding) * strides[padded], &strides);
        let mut copy = vec![Op::Load { source, guard: None }];
        copy.push(Op::Cast(rounding.unwrap_or(copied.widened()), Value(0)));
        let zero = || vec![Op::Constant(Scalar { dtype: copied.widened(), bits: 0 })];
        let nests = [fill(start..end, copy), fill(0..start, zero()), fill(end..length, zero())];
        (
            Some(Self {
                nests: nests.into_iter().flatten().collect(),
                bytes: (elements as usize).saturating_mul(copied.size()),
            }),
            staged,
        )
    }
}

impl Runnable for Stage {
    /// The shared memory is the copy.
    fn needs(&self) -> Needs {
        Needs { shared: Scratch::bytes::<u8>(self.bytes), ..self.nests.needs() }
    }

    unsafe fn run(&self, context: &Context<'_>) {
        // SAFETY: the caller's promise.
        unsafe { self.nests.run(context) }
    }
}
