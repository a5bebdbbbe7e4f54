//! A copy of a left operand that the micro-kernels cannot, or should not, read where it is.
//!
//! The copy is dense, rounded `f32` with the depth last. Its last window is padded, so that when the
//! depth is short, as in an image's three channels, a whole line of taps is one run of memory.

use fusegraph_codegen::ir::{
    Access, Atom, Axis, Buffer, Contract, Index, Inst, Kernel, Op, Role, Skeleton, Store, Type, Value, Window,
};

use super::{Axes, extent, stride};
use crate::DType;
use crate::backend::cpu::nest::{self, Nest};
use crate::backend::cpu::simd::Simd;
use crate::backend::cpu::{Context, Needs, Runnable, Scratch};

/// Runs of the depth shorter than this cost more to point at than to copy together.
const SHORT_DEPTH: usize = 12;

/// A Map kernel from the operand's buffer to the copy.
pub(super) struct Stage {
    nest: Nest,
    elements: usize,
}

impl Stage {
    /// The stage, if one is called for, and the product that follows, with its windows in the order of their taps.
    pub fn new(
        kernel: &Kernel<i64>,
        contract: &Contract<i64>,
        axes: &Axes,
        simd: Simd,
    ) -> (Option<Self>, Contract<i64>) {
        let mut product = contract.clone();
        product.windows.sort_by_key(|window| window.tap);
        let (index, dtype) = (&contract.lhs.index, kernel.buffers[contract.lhs.buffer].dtype);
        let unit = if axes.depthwise { axes.column } else { axes.depth };
        let joins_taps = !axes.depthwise
            && extent(kernel, unit) < SHORT_DEPTH
            && product.windows.last().is_some_and(|window| {
                let taps = kernel.axes[window.tap].extent;
                window.dilation == 1 && taps > 1 && window.stride <= taps
            });
        let rounding = contract.precision.storage();
        let is_contiguous = extent(kernel, unit) <= 1 || stride(index, unit) == 1;
        if dtype == DType::F32 && rounding == DType::F32 && is_contiguous && !joins_taps {
            return (None, product);
        }

        // The copy's axes: each with the product's axis that it stands for, its extent, and the source's stride.
        let is_plain = |&&axis: &&usize| product.windows.iter().all(|window| window.row != axis);
        let plain = |axis: usize| (axis, kernel.axes[axis].extent, stride(index, axis) as i64);
        let moving = axes.batch.iter().chain(&axes.rows).filter(is_plain).map(|&axis| plain(axis));
        let mut loops: Vec<_> = moving.filter(|&(_, _, stride)| stride != 0).collect();
        loops.extend(product.windows.iter().map(|window| (window.row, window.size, window.step)));
        let mut body = Vec::new();
        let mut offset = index.offset;
        if let Some(Window { row, tap, stride, padding, size, step, .. }) =
            product.windows.last_mut().filter(|_| joins_taps)
        {
            let last = loops.len() - 1;
            let position = Index { offset: -*padding, terms: vec![(Atom::Axis(last), 1)] };
            body.push(Inst { op: Op::Within(position, *size), ty: Type::Data(DType::Bool) });
            offset -= *padding * *step;
            (*padding, *size) = (0, (kernel.axes[*row].extent - 1) * *stride + kernel.axes[*tap].extent);
            loops[last].1 = *size;
        }
        loops.push(plain(unit));

        let mut dense = vec![0; loops.len()];
        let elements =
            loops.iter().zip(&mut dense).rev().fold(1_i64, |elements, (&(_, extent, _), stride)| {
                *stride = elements;
                elements.saturating_mul(extent)
            });
        product.lhs.index = Index { offset: 0, terms: Vec::new() };
        for (&(axis, ..), &stride) in loops.iter().zip(&dense) {
            match product.windows.iter_mut().find(|window| window.row == axis) {
                Some(window) => window.step = stride,
                None => product.lhs.index.terms.push((Atom::Axis(axis), stride)),
            }
        }
        product.lhs.index.terms.sort();

        let access = |buffer, offset, strides: Vec<i64>| Access {
            buffer,
            index: Index { offset, terms: (0..).map(Atom::Axis).zip(strides).collect() },
        };
        let source = access(0, offset, loops.iter().map(|&(.., stride)| stride).collect());
        let ty = Type::Data(DType::F32);
        body.push(Inst { op: Op::Load { source, guard: joins_taps.then_some(Value(0)) }, ty });
        if rounding != dtype {
            body.push(Inst { op: Op::Cast(rounding, Value(body.len() - 1)), ty });
        }
        let buffer = |dtype, written| Buffer { dtype, written, alignment: 1, packable: false };
        let copy = Kernel {
            axes: loops.iter().map(|&(_, extent, _)| Axis { extent, role: Role::Outer }).collect(),
            buffers: vec![buffer(dtype, false), buffer(DType::F32, true)],
            params: Vec::new(),
            stores: vec![Store { target: access(1, 0, dense), value: Value(body.len() - 1), per_row: false }],
            body,
            skeleton: Skeleton::Map,
        };
        let stage = (!nest::is_idle(&copy))
            .then(|| Self { nest: Nest::new(&copy, simd), elements: elements as usize });
        (stage, product)
    }
}

impl Runnable for Stage {
    /// The shared memory is the copy.
    fn needs(&self) -> Needs {
        Needs { shared: Scratch::bytes::<f32>(self.elements), ..self.nest.needs() }
    }

    unsafe fn run(&self, context: &Context<'_>) {
        // SAFETY: the caller's promise.
        unsafe { self.nest.run(context) }
    }
}
