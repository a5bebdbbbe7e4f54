//! The right operand of a product, rearranged for the micro-kernels.
//!
//! A packed matrix is `f32`, in *panels* as wide as the register tile, one after another. A panel holds
//! its rows one after another. The last may be narrower, and is filled with zeros to whole vectors.

use std::ops::Range;

use fusegraph_codegen::ir::{Contract, Kernel, Role, Size, Skeleton};

use super::transforms::{Filter, Transform};
use super::{Axes, Strides, extent, stride, winograd};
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
    fn panel(&self, panel: usize) -> Range<usize> {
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
    /// The side of Winograd's input tiles, if the filter's taps are transformed into a matrix for each point.
    pub(super) winograd: Option<usize>,
}

impl Layout {
    pub(super) fn new(kernel: &Kernel<i64>, contract: &Contract<i64>, simd: Simd) -> Self {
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
        Self { offset: index.offset as isize, batch_axes, batch, matrix, winograd: None }
    }

    /// The layout of a packable operand, which depends on none of the kernel's parameters.
    pub fn ahead(kernel: &Kernel, simd: Simd, winograd: bool) -> Self {
        let kernel = kernel.map_sizes(&mut |size: Size| size.fixed().unwrap_or(0));
        let Skeleton::Contract(contract) = &kernel.skeleton else { unreachable!("only a Contract packs") };
        let winograd = winograd::choose_side(&kernel, contract).filter(|_| winograd);
        Self { winograd, ..Self::new(&kernel, contract, simd) }
    }

    pub fn bytes(&self) -> usize {
        let elements = self.batch.count().saturating_mul(self.matrix.elements());
        self.winograd.map_or(elements, |side| elements / 9 * side * side).saturating_mul(size_of::<f32>())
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
                let place = matrix.panel(panel);
                let Some(side) = self.winograd else {
                    // SAFETY: the caller's promise; tasks write different panels.
                    unsafe { matrix.pack_panel(source, target.add(place.start), panel) };
                    continue;
                };
                let transform = match side {
                    4 => matrix.simd.compiled::<Transform<Filter, 4>>(),
                    _ => matrix.simd.compiled::<Transform<Filter, 6>>(),
                };
                let mut taps = vec![0.0; place.len()];
                let (block, stride) = (place.len() / 9, matrix.elements() / 9);
                // SAFETY: as above; there is one matrix, whose 9 taps become a matrix for each point.
                unsafe {
                    matrix.pack_panel(source, taps.as_mut_ptr(), panel);
                    transform(&Filter {
                        source: taps.as_ptr(),
                        target: target.add(place.start / 9),
                        block,
                        stride,
                    });
                }
            }
        });
    }
}
