//! Packing of a GEMM's right operand for the micro-kernel, as in BLIS.
//!
//! A packed matrix is `f32`, in *panels* of NR columns, one after another. A panel holds
//! its rows one after another. The last may be narrower, and is filled with zeros to whole vectors.

use std::ops::Range;

use fusegraph_codegen::ir::{Contract, Kernel, Role};

use super::{Axes, Strides, extent, stride};
use crate::DType;
use crate::backend::cpu::Context;
use crate::backend::cpu::simd::Simd;
use crate::backend::cpu::tile::{self, Operands, View};

/// The elements that make packing worth handing to another thread.
const TASK_ELEMENTS: usize = 8 << 10;

/// A matrix to pack. Its rows are the depth of each tap in turn.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::backend::cpu) struct Matrix {
    pub dtype: DType,
    pub rounding: DType,
    pub taps: Strides,
    /// The extent, and the stride in elements.
    pub depth: (usize, isize),
    pub columns: (usize, isize),
    pub simd: Simd,
}

impl Matrix {
    pub fn rows(&self) -> usize {
        self.taps.count() * self.depth.0
    }

    pub fn panels(&self) -> usize {
        self.columns.0.div_ceil(self.simd.panel())
    }

    /// The elements when it is packed.
    pub fn elements(&self) -> usize {
        self.rows().saturating_mul(self.columns.0.next_multiple_of(self.simd.lanes()))
    }

    /// Where a panel is in the packed matrix.
    pub fn panel(&self, panel: usize) -> Range<usize> {
        let start = |panel: usize| (panel * self.simd.panel() * self.rows()).min(self.elements());
        start(panel)..start(panel + 1)
    }

    /// # Safety
    /// The matrix that starts at `source` can be read, and `target` has room for all its elements.
    pub unsafe fn pack(&self, source: *const u8, target: *mut f32) {
        for panel in 0..self.panels() {
            // SAFETY: the caller's promise.
            unsafe { self.pack_panel(source, target.add(self.panel(panel).start), panel) }
        }
    }

    /// # Safety
    /// The matrix that starts at `source` can be read, and `target` has room for the panel.
    unsafe fn pack_panel(&self, source: *const u8, target: *mut f32, panel: usize) {
        let (first, size) = (panel * self.simd.panel(), self.dtype.size() as isize);
        let width = self.simd.panel().min(self.columns.0 - first);
        let padded = width.next_multiple_of(self.simd.lanes());
        let (depth, row, lane) = (self.depth.0, self.depth.1 * size, self.columns.1 * size);
        let read = tile::read(self.simd, self.dtype, self.rounding);
        // SAFETY: the caller's promise.
        unsafe {
            if width < padded {
                target.write_bytes(0, self.rows() * padded);
            }
            for tap in 0..self.taps.count() {
                let start = source.wrapping_offset(self.taps.offset(tap) * size).cast_mut();
                let out = View::floats(target.add(tap * depth * padded), padded as isize);
                read(&Operands::unary(out, View { start, row, lane }.from(0, first), depth, width));
            }
        }
    }
}

/// How a right operand lies in memory, which settles how it is packed: a matrix for each point of the batch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::backend::cpu) struct Layout {
    offset: isize,
    /// The `Batch` axes that the operand moves along.
    batch_axes: Vec<usize>,
    batch: Strides,
    pub(super) matrix: Matrix,
}

impl Layout {
    pub fn new(kernel: &Kernel<i64>, contract: &Contract<i64>, simd: Simd) -> Self {
        let (axes, index) = (Axes::new(kernel, contract), &contract.rhs.index);
        let batch_axes: Vec<usize> =
            axes.batch.into_iter().filter(|&axis| index.stride(axis).is_some()).collect();
        let matrix = Matrix {
            dtype: kernel.buffers[contract.rhs.buffer].dtype,
            rounding: contract.precision.storage(),
            taps: Strides::of(kernel, index, kernel.axes_with(Role::Tap)),
            depth: (extent(kernel, axes.depth), stride(index, axes.depth)),
            columns: (extent(kernel, axes.column), stride(index, axes.column)),
            simd,
        };
        let batch = Strides::of(kernel, index, batch_axes.iter().copied());
        Self { offset: index.offset as isize, batch_axes, batch, matrix }
    }

    /// If the operand is the transpose of a row-major `f32` table, and is not rounded: that table's shape.
    pub fn as_table(&self) -> Option<(usize, usize)> {
        let Matrix { dtype, rounding, ref taps, depth: (width, step), columns: (rows, pitch), .. } =
            self.matrix;
        let is_plain = [dtype, rounding] == [DType::F32; 2] && taps.count() == 1 && self.batch.count() == 1;
        (is_plain && self.offset == 0 && width > 1 && (step, pitch) == (1, width as isize))
            .then_some((rows, width))
    }

    pub fn bytes(&self) -> usize {
        self.batch.count().saturating_mul(self.matrix.elements()).saturating_mul(size_of::<f32>())
    }

    /// The strides of the packed matrices along `axes`.
    pub(super) fn strides(&self, kernel: &Kernel<i64>, axes: &[usize]) -> Strides {
        let stride = |axis: usize| {
            let later =
                self.batch_axes.iter().filter(|&&other| other > axis).map(|&other| extent(kernel, other));
            if self.batch_axes.contains(&axis) {
                later.product::<usize>() * self.matrix.elements()
            } else {
                0
            }
        };
        Strides(axes.iter().map(|&axis| (extent(kernel, axis), stride(axis) as isize)).collect())
    }

    /// # Safety
    /// `source` is the operand's buffer, and `target` has room for [`Layout::bytes`].
    pub unsafe fn pack(&self, context: &Context<'_>, source: *const u8, target: *mut f32) {
        let (matrix, panels) = (&self.matrix, self.matrix.panels());
        let grain = TASK_ELEMENTS.div_ceil((matrix.elements() / panels.max(1)).max(1));
        let context = &Context { buffers: &[source.cast_mut(), target.cast()], ..*context };
        context.split(self.batch.count() * panels, grain, &|range, _| {
            for (point, panel) in range.map(|task| (task / panels, task % panels)) {
                let offset = (self.offset + self.batch.offset(point)) * matrix.dtype.size() as isize;
                let source = context.buffer(0).wrapping_offset(offset);
                let target = context.buffer(1).cast::<f32>().wrapping_add(point * matrix.elements());
                // SAFETY: the caller's promise; tasks write different panels.
                unsafe { matrix.pack_panel(source, target.add(matrix.panel(panel).start), panel) };
            }
        });
    }
}
