//! Packing of a GEMM's right operand for the micro-kernel, as in BLIS.
//!
//! A packed matrix is *panels* of NR columns, one after another. A panel holds its rows one after another. The last
//! may be narrower, and is filled with zeros to whole vectors. Narrow elements are packed a [word](super::dot) at a
//! time, so one packed row then holds a *group* of the matrix's rows.

use std::ops::Range;

use fusegraph_codegen::ir::{Contract, Kernel, Role};

use super::dot::Format;
use super::{Axes, Strides, extent, stride};
use crate::DType;
use crate::backend::cpu::Context;
use crate::backend::cpu::simd::{MAX_LANES, Simd};
use crate::backend::cpu::tile::{self, Operands, View};

/// The bytes that make packing worth handing to another thread.
const TASK_BYTES: usize = 32 << 10;
/// The rows that are converted at a time, and the columns of the widest panel.
const STRIP: usize = 4 * MAX_LANES;

/// A matrix to pack. Its rows are the depth of each tap in turn.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::backend::cpu) struct Matrix {
    pub dtype: DType,
    pub rounding: DType,
    /// The type that it is packed as, and the rows in a group, which divide the depth.
    pub packed: DType,
    pub group: usize,
    pub taps: Strides,
    /// The extent, and the stride in elements.
    pub depth: (usize, isize),
    pub columns: (usize, isize),
    pub simd: Simd,
}

impl Matrix {
    /// The packed rows.
    pub fn rows(&self) -> usize {
        self.taps.count() * self.depth.0 / self.group
    }

    /// The lanes that a column takes.
    pub fn column_lanes(&self) -> usize {
        (self.packed.size() * self.group).div_ceil(4)
    }

    /// NR: the columns of a whole panel.
    pub fn panel_columns(&self) -> usize {
        self.simd.panel() / self.column_lanes()
    }

    pub fn panels(&self) -> usize {
        self.columns.0.div_ceil(self.panel_columns())
    }

    /// So many columns, and those that fill their last vector.
    pub fn padded(&self, columns: usize) -> usize {
        columns.next_multiple_of(self.simd.lanes() / self.column_lanes())
    }

    /// The elements when it is packed.
    pub fn elements(&self) -> usize {
        (self.rows() * self.group).saturating_mul(self.padded(self.columns.0))
    }

    pub fn bytes(&self) -> usize {
        self.elements().saturating_mul(self.packed.size())
    }

    /// Where a panel is in the packed matrix, in elements.
    pub fn panel(&self, panel: usize) -> Range<usize> {
        let start =
            |panel: usize| (panel * self.panel_columns() * self.rows() * self.group).min(self.elements());
        start(panel)..start(panel + 1)
    }

    /// # Safety
    /// The matrix that starts at `source` can be read, and `target` has room for all its elements.
    pub unsafe fn pack(&self, source: *const u8, target: *mut u8) {
        // SAFETY: the caller's promise.
        (0..self.panels()).for_each(|panel| unsafe { self.pack_panel(source, target, panel) });
    }

    /// # Safety
    /// As [`Self::pack`], and no other thread packs this panel.
    unsafe fn pack_panel(&self, source: *const u8, target: *mut u8, panel: usize) {
        let Self { dtype, rounding, packed, group, simd, .. } = *self;
        let (first, size) = (panel * self.panel_columns(), dtype.size() as isize);
        let (width, depth) = (self.panel_columns().min(self.columns.0 - first), self.depth.0);
        let lane = (group * packed.size()) as isize;
        let start = target.wrapping_add(self.panel(panel).start * packed.size());
        let whole = View { start, row: lane * self.padded(width) as isize, lane };
        // SAFETY: the caller's promise, and the strip has room for its rows of a whole panel.
        unsafe {
            if width < self.padded(width) {
                start.write_bytes(0, self.panel(panel).len() * packed.size());
            }
            for tap in 0..self.taps.count() {
                let start = source.wrapping_offset(self.taps.offset(tap) * size).cast_mut();
                let input =
                    View { start, row: self.depth.1 * size, lane: self.columns.1 * size }.from(0, first);
                let out = whole.from(tap * depth / group, 0);
                let mut strip = std::mem::MaybeUninit::<[[f32; STRIP]; STRIP]>::uninit();
                let strip = View::floats(strip.as_mut_ptr().cast(), STRIP as isize);
                let is_converted = dtype.size() == 2 || rounding.size() == 2;
                if (packed.size(), group) == (4, 1) && is_converted && input.row == size {
                    // Conversions want contiguous lanes, so they come before the transposition.
                    let transposed = |view: View| View { row: view.lane, lane: view.row, ..view };
                    for row in (0..depth).step_by(STRIP) {
                        let rows = STRIP.min(depth - row);
                        tile::read(simd, dtype, rounding)(&Operands::unary(
                            strip,
                            transposed(input.from(row, 0)),
                            width,
                            rows,
                        ));
                        tile::write(simd, packed)(&Operands::unary(
                            out.from(row, 0),
                            transposed(strip),
                            rows,
                            width,
                        ));
                    }
                } else if packed.size() >= 4 && group == 1 {
                    tile::read(simd, dtype, rounding)(&Operands::unary(out, input, depth, width));
                } else if self.is_verbatim()
                    && (lane, input.row) == (4, size)
                    && (input.start.addr() as isize | input.lane) % 4 == 0
                {
                    let words = Operands::unary(out, View { row: 4, ..input }, depth / group, width);
                    tile::read(simd, DType::F32, DType::F32)(&words);
                } else {
                    for row in (0..depth).step_by(STRIP) {
                        let rows = STRIP.min(depth - row);
                        tile::read(simd, dtype, rounding)(&Operands::unary(
                            strip,
                            input.from(row, 0),
                            rows,
                            width,
                        ));
                        for part in 0..group {
                            let out =
                                View { start: out.at::<u8>(row / group, 0).add(part * packed.size()), ..out };
                            let parts = View { row: strip.row * group as isize, ..strip.from(part, 0) };
                            tile::write(simd, packed)(&Operands::unary(out, parts, rows / group, width));
                        }
                    }
                }
            }
        }
    }

    /// Whether packing only moves the elements.
    pub fn is_verbatim(&self) -> bool {
        self.packed == self.dtype && [DType::F32, self.dtype].contains(&self.rounding)
    }
}

/// How a right operand, or a part of an encoded one, lies in memory. That settles how it is packed: a matrix for each
/// point of the batch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::backend::cpu) struct Layout {
    offset: isize,
    /// The `Batch` axes that the operand moves along.
    batch_axes: Vec<usize>,
    batch: Strides,
    pub matrix: Matrix,
}

impl Layout {
    /// That of the kernel's `buffer`, which is its right operand or a part of that operand's encoding.
    pub fn new(kernel: &Kernel<i64>, contract: &Contract<i64>, buffer: usize, simd: Simd) -> Self {
        let format = Format::of(kernel, contract, simd);
        let (axes, index, dtype) = (
            Axes::new(kernel, contract).in_format(format),
            &contract.rhs.index,
            kernel.buffers[buffer].dtype,
        );
        let batch_axes: Vec<usize> =
            axes.batch.iter().copied().filter(|&axis| index.stride(axis).is_some()).collect();
        let mut batch = Strides::of(kernel, index, batch_axes.iter().copied());
        let mut matrix = Matrix {
            dtype,
            rounding: if dtype.widened() == DType::F32 { contract.precision.storage() } else { dtype },
            packed: format.operands()[1],
            group: format.group(simd),
            taps: Strides::of(kernel, index, kernel.axes_with(Role::Tap)),
            depth: (extent(kernel, axes.depth), stride(index, axes.depth)),
            columns: (axes.group_count(kernel) * extent(kernel, axes.column), stride(index, axes.column)),
            simd,
        };
        let mut parts = contract.encoding.iter().flat_map(|encoding| encoding.parts(contract.rhs.buffer));
        if let Some((_, elements)) = parts.find(|part| part.0 == buffer) {
            let (pitch, group) =
                (matrix.columns.1 / elements as isize, if buffer == contract.rhs.buffer { 4 } else { 1 });
            let (taps, depth, columns) = (Strides::default(), (pitch as usize, 1), (matrix.columns.0, pitch));
            matrix = Matrix { dtype, rounding: dtype, packed: dtype, group, taps, depth, columns, simd };
            batch.0.iter_mut().for_each(|(_, stride)| *stride /= elements as isize);
        }
        Self { offset: index.offset as isize, batch_axes, batch, matrix }
    }

    /// Whether the operand is the transpose of a row-major table, whose elements packing only moves.
    pub fn is_table(&self) -> bool {
        let Matrix { ref taps, depth: (width, step), columns: (_, pitch), .. } = self.matrix;
        let is_plain = self.matrix.is_verbatim() && taps.count() == 1 && self.batch.count() == 1;
        is_plain && self.offset == 0 && width > 1 && (step, pitch) == (1, width as isize)
    }

    pub fn bytes(&self) -> usize {
        self.batch.count().saturating_mul(self.matrix.bytes())
    }

    /// The strides of the packed matrices along `axes`, in bytes.
    pub(super) fn strides(&self, kernel: &Kernel<i64>, axes: &[usize]) -> Strides {
        let stride = |axis: usize| {
            let later =
                self.batch_axes.iter().filter(|&&other| other > axis).map(|&other| extent(kernel, other));
            if self.batch_axes.contains(&axis) { later.product::<usize>() * self.matrix.bytes() } else { 0 }
        };
        Strides(axes.iter().map(|&axis| (extent(kernel, axis), stride(axis) as isize)).collect())
    }

    /// # Safety
    /// `source` is the operand's buffer, and `target` has room for [`Layout::bytes`].
    pub unsafe fn pack(&self, context: &Context<'_>, source: *const u8, target: *mut u8) {
        let (matrix, panels) = (&self.matrix, self.matrix.panels());
        let grain = TASK_BYTES.div_ceil((matrix.bytes() / panels.max(1)).max(1));
        let context = &Context { buffers: &[source.cast_mut(), target], ..*context };
        context.split(self.batch.count() * panels, grain, &|range, _| {
            for (point, panel) in range.map(|task| (task / panels, task % panels)) {
                let offset = (self.offset + self.batch.offset(point)) * matrix.dtype.size() as isize;
                let source = context.buffer(0).wrapping_offset(offset);
                // SAFETY: the caller's promise; tasks write different panels.
                unsafe { matrix.pack_panel(source, context.buffer(1).add(point * matrix.bytes()), panel) };
            }
        });
    }
}
