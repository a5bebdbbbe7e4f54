//! GEMMs whose right operand is block-quantised. Its codes, scales and shifts are each [packed](super::pack) in panels.
//!
//! | the left operand | method |
//! | --- | --- |
//! | May be rounded | It is [quantised](activations) to `i8`, and each block is an integer [dot product](kernel), as in ik_llama.cpp |
//! | Has few rows | The same kernel, with the codes turned into floats in registers |
//! | Any other | Each KC block is [decoded](decode) into `f32` panels for the usual micro-kernel, as tract's panel extractors do |

mod activations;
mod decode;
mod kernel;

use std::ops::Range;

use fusegraph_codegen::ir::{Blocks, Encoding, Shift};

use self::activations::{GROUP, Group, Quantize};
use self::decode::{Decode, Panels};
use self::kernel::{Arguments, Kernel};
use super::{Layout, Problem, Strides, extent};
use crate::DType;
use crate::backend::cpu::Context;
use crate::backend::cpu::simd::{Compiled, MAX_LANES};
use crate::backend::cpu::tile::View;

/// Up to this many rows, decoding in registers takes less time than decoding into memory.
const FEW_ROWS: usize = 4;
/// The elements that make quantising worth handing to another thread.
const TASK_ELEMENTS: usize = 8 << 10;

pub(super) struct Encoded {
    /// The codes, the scales and any shifts: each one's buffer, its strides along the batch, and the bytes of a column.
    parts: Vec<(usize, Strides, usize)>,
    /// With no pointers yet.
    panels: Panels,
    depth: usize,
    decode: Compiled<Decode>,
    /// The kernel that reads the codes itself, if it is used.
    kernel: Option<Compiled<Arguments>>,
    quantize: Option<Compiled<Quantize>>,
}

impl Encoded {
    pub fn new(
        Problem { kernel, contract, axes, machine }: Problem<'_>,
        encoding: Encoding,
        rows: usize,
    ) -> Self {
        let (Blocks { bits, block, shift }, simd) = (encoding.blocks, machine.simd);
        let part = |(buffer, _)| {
            let layout = Layout::new(kernel, contract, buffer, simd);
            (buffer, layout.strides(kernel, &axes.batch), layout.matrix.depth.0 * layout.matrix.packed.size())
        };
        let (depth, block) = (extent(kernel, axes.depth), block as usize);
        let is_direct = contract.windows.is_empty() && axes.batch.is_empty() && depth.is_multiple_of(block);
        let rounds = is_direct && encoding.rounds_lhs && (block.is_multiple_of(GROUP) || block == MAX_LANES);
        // Signed codes are read as unsigned ones that are 128 larger.
        let flip = if kernel.buffers[contract.rhs.buffer].dtype == DType::I8 { 128 } else { 0 };
        let shift =
            if let Shift::Constant(zero) = shift { Shift::Constant(zero + i32::from(flip)) } else { shift };
        let (scales, starts) = (kernel.buffers[encoding.scales].dtype, [std::ptr::null(); 3]);
        Self {
            parts: encoding.parts(contract.rhs.buffer).map(part).collect(),
            panels: Panels { starts, column_bytes: [0; 3], columns: 0, bits, block, shift, flip, scales },
            depth,
            decode: simd.compiled::<Decode>(),
            kernel: (rounds || is_direct && rows <= FEW_ROWS).then(|| {
                match (bits, rounds, simd.has_byte_dot) {
                    (4, false, _) => simd.compiled::<Kernel<4, false, false>>(),
                    (4, true, false) => simd.compiled::<Kernel<4, true, false>>(),
                    (4, true, true) => simd.compiled::<Kernel<4, true, true>>(),
                    (_, false, _) => simd.compiled::<Kernel<8, false, false>>(),
                    (_, true, false) => simd.compiled::<Kernel<8, true, false>>(),
                    (_, true, true) => simd.compiled::<Kernel<8, true, true>>(),
                }
            }),
            quantize: rounds.then(|| simd.compiled::<Quantize>()),
        }
    }

    /// Whether [`Self::multiply`] takes the whole sum. Otherwise the operand must be [decoded](Self::decode).
    pub fn is_direct(&self) -> bool {
        self.kernel.is_some()
    }

    /// The groups of a quantised row.
    fn groups(&self) -> usize {
        self.quantize.map_or(0, |_| self.depth / self.panels.block.min(GROUP))
    }

    /// The shared memory for a left operand of this many rows.
    pub fn shared_bytes(&self, rows: usize) -> usize {
        rows.saturating_mul(self.groups() * size_of::<Group>())
    }

    /// Quantises the left operand into the shared memory, if the kernel reads it so.
    ///
    /// # Safety
    /// Each row can be read where `row` says, and the shared memory has room for them all.
    pub unsafe fn prepare(
        &self,
        context: &Context<'_>,
        rows: usize,
        row: &(dyn Fn(usize) -> *const f32 + Sync),
    ) {
        let (Some(quantize), groups) = (self.quantize, self.groups()) else { return };
        context.split(rows, TASK_ELEMENTS.div_ceil(self.depth), &|rows, _| {
            for number in rows {
                let target = context.shared.cast::<Group>().wrapping_add(number * groups);
                // SAFETY: the caller's promise; the ranges are disjoint.
                unsafe { quantize(&Quantize { source: row(number), target, groups, weights: &self.panels }) }
            }
        });
    }

    /// These columns, which start a panel, of a point of the batch.
    fn panels(&self, context: &Context<'_>, batch: usize, columns: Range<usize>) -> Panels {
        let mut panels = Panels { columns: columns.len(), ..self.panels };
        for (part, (buffer, strides, bytes)) in self.parts.iter().enumerate() {
            let start = context.buffer(*buffer).wrapping_offset(strides.offset(batch));
            (panels.starts[part], panels.column_bytes[part]) =
                (start.wrapping_add(columns.start * bytes), *bytes);
        }
        panels
    }

    /// Writes these rows and columns as a packed matrix of `f32`.
    ///
    /// # Safety
    /// The context is the kernel's, the operand has these elements, and `target` has room for them in whole vectors.
    pub unsafe fn decode(
        &self,
        context: &Context<'_>,
        batch: usize,
        [rows, columns]: [Range<usize>; 2],
        target: *mut f32,
    ) {
        // SAFETY: the caller's promise.
        unsafe { (self.decode)(&Decode { panels: self.panels(context, batch, columns), rows, target }) }
    }

    /// Writes the whole sums of these rows, which start at `pointers`, and columns.
    ///
    /// # Safety
    /// The context is the kernel's, and has been [prepared](Self::prepare). `sums` has room for them in whole vectors.
    pub unsafe fn multiply(
        &self,
        context: &Context<'_>,
        pointers: &[*const f32],
        [rows, columns]: [Range<usize>; 2],
        sums: View,
    ) {
        let (panels, groups) = (self.panels(context, 0, columns), self.groups());
        let quantized = context.shared.cast::<Group>().wrapping_add(rows.start * groups);
        let arguments = Arguments {
            panels,
            pointers: pointers.as_ptr(),
            quantized,
            rows: rows.len(),
            depth: self.depth,
            sums,
        };
        // SAFETY: the caller's promise.
        self.kernel.inspect(|kernel| unsafe { kernel(&arguments) });
    }
}
