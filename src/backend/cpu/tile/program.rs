//! A compiled body, and the frame that runs it on one tile after another.

use smallvec::SmallVec;

use super::chain::{Chain, Link, Operation};
use super::jit::Code;
use super::{Loop, Operands, View};
use crate::backend::cpu::context::Fault;
use crate::backend::cpu::simd::Compiled;
use crate::backend::cpu::{Context, Scratch};

/// A value of a program. The frame has a [`View`] for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::backend::cpu) struct Slot(pub(super) usize);

/// A run of a program's steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::backend::cpu) struct Sequence(pub(super) usize);

/// The maximum rows and lanes of a value: 1 along a direction in which it is uniform.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub rows: usize,
    pub width: usize,
}

impl Span {
    pub const POINT: Self = Self { rows: 1, width: 1 };

    pub fn union(self, other: Self) -> Self {
        Self { rows: self.rows.max(other.rows), width: self.width.max(other.width) }
    }
}

/// An affine function of the position of a tile's first point.
#[derive(Clone)]
pub(super) struct Affine {
    pub offset: i64,
    pub strides: SmallVec<[(usize, i64); 4]>,
}

impl Affine {
    #[inline]
    fn at(&self, position: &[i64]) -> i64 {
        let terms = self.strides.iter().map(|&(axis, stride)| position[axis].wrapping_mul(stride));
        terms.fold(self.offset, i64::wrapping_add)
    }
}

pub(super) enum Step {
    Chain {
        links: Vec<Link>,
        code: Option<&'static Code>,
        span: Span,
    },
    Compute {
        run: Loop,
        out: Slot,
        inputs: [Slot; 3],
        span: Span,
    },
    /// Points `out` at an element, of `size` bytes, of a buffer. `shift` is a uniform number of elements.
    Locate {
        out: Slot,
        buffer: usize,
        size: usize,
        origin: Affine,
        shift: Slot,
    },
    /// Points `out` at `source` if `guard`, which is uniform along the lanes, is set in every row.
    /// Otherwise it is pointed at `spare`, which gets the rows of `source` or else `fill`.
    MaskedLoad {
        run: Loop,
        out: Slot,
        spare: Slot,
        inputs: [Slot; 3],
    },
    /// Sets a uniform integer.
    Evaluate {
        out: Slot,
        origin: Affine,
    },
    /// Fails the run if any of some integers is not 0. It is then an index that the lookup `site` could not use.
    Check {
        faults: Slot,
        site: usize,
        span: Span,
    },
}

impl Step {
    /// Every slot that the step touches.
    pub fn slots(&self) -> SmallVec<[Slot; 4]> {
        match *self {
            Self::Chain { ref links, .. } => links.iter().map(|&(_, slot)| slot).collect(),
            Self::Compute { out, inputs: [a, b, c], .. } => [out, a, b, c].into(),
            Self::MaskedLoad { out, spare, inputs: [a, b, c], .. } => [out, spare, a, b, c][..].into(),
            Self::Locate { out, shift, .. } => [out, shift][..].into(),
            Self::Evaluate { out: slot, .. } | Self::Check { faults: slot, .. } => [slot][..].into(),
        }
    }
}

/// A slot's storage class.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Storage {
    /// In the frame, at this many bytes.
    Register(usize),
    /// These bytes, in the program itself.
    Constant(u64),
    /// Wherever a step or the frame's user points it.
    Elsewhere,
}

/// A slot's storage and its strides in bytes.
#[derive(Clone, Copy)]
pub(super) struct SlotLayout {
    pub storage: Storage,
    pub row: isize,
    pub lane: isize,
}

/// A body compiled for one shape of tile.
pub(in crate::backend::cpu) struct Program {
    pub(super) layouts: Vec<SlotLayout>,
    pub(super) sequences: Vec<Vec<Step>>,
    pub(super) register_bytes: usize,
    pub(super) axes: usize,
    pub(super) chain: Compiled<Chain>,
}

impl Program {
    /// The scratch memory that a frame takes.
    pub fn scratch_bytes(&self) -> usize {
        Scratch::bytes::<u8>(self.register_bytes) + Scratch::bytes::<View>(self.layouts.len())
    }

    /// Makes stores to buffers bypass the caches, where the program does not read them back. A thread that
    /// has run it must then [end streaming](crate::backend::cpu::simd::end_streaming).
    pub fn stream(&mut self) {
        let mut mentions = vec![0_usize; self.layouts.len()];
        self.sequences.iter().flatten().flat_map(Step::slots).for_each(|slot| mentions[slot.0] += 1);
        for step in self.sequences.iter_mut().flatten() {
            let Step::Chain { links, code, .. } = step else { continue };
            for (operation, slot) in links {
                // The other mention is the step that locates it.
                let is_final = self.layouts[slot.0].storage == Storage::Elsewhere && mentions[slot.0] == 2;
                if *operation == Operation::Store && is_final {
                    (*operation, *code) = (Operation::Stream, None);
                }
            }
        }
    }

    /// Roughly the time that a tile of this size takes, in SIMD operations on a point.
    pub fn cost(&self, rows: usize, width: usize) -> usize {
        const START: usize = 256;
        // A prefix sum's or top-k's tile is as wide as its axis, and no sum of these may overflow.
        let points = |span: &Span| span.rows.min(rows).saturating_mul(span.width.min(width)).min(1 << 24);
        let cost = |step: &Step| match step {
            Step::Chain { links, span, .. } => {
                links.iter().map(|link| link.0.cost()).sum::<usize>() * points(span)
            }
            Step::Compute { span, .. } | Step::Check { span, .. } => 8 * points(span),
            Step::Locate { .. } | Step::Evaluate { .. } | Step::MaskedLoad { .. } => 0,
        };
        self.sequences.iter().flatten().map(|step| START + cost(step)).sum()
    }
}

/// One thread's state for running a program. `rows` and `width` lie apart, for the reason that [`View`] gives.
#[repr(C)]
pub(in crate::backend::cpu) struct Frame<'a> {
    pub rows: usize,
    program: &'a Program,
    context: &'a Context<'a>,
    views: &'a mut [View],
    /// The tile's first point.
    pub position: SmallVec<[i64; 8]>,
    pub width: usize,
}

impl<'a> Frame<'a> {
    pub fn new<'s: 'a>(program: &'a Program, context: &'a Context<'a>, scratch: &mut Scratch<'s>) -> Self {
        let registers = scratch.take::<u8>(program.register_bytes);
        let views = scratch.filled(program.layouts.len(), View::NONE);
        for (view, layout) in views.iter_mut().zip(&program.layouts) {
            let start = match &layout.storage {
                Storage::Register(offset) => registers.wrapping_add(*offset),
                Storage::Constant(bytes) => std::ptr::from_ref(bytes).cast_mut().cast(),
                Storage::Elsewhere => std::ptr::null_mut(),
            };
            *view = View { start, row: layout.row, lane: layout.lane };
        }
        Self { program, context, views, position: SmallVec::from_elem(0, program.axes), rows: 1, width: 1 }
    }

    pub fn view(&mut self, slot: Slot) -> &mut View {
        &mut self.views[slot.0]
    }

    /// Runs a sequence on the current tile.
    ///
    /// # Safety
    /// The tile is not empty, lies within the kernel's axes and is no larger than the program's
    /// tiling. The context's buffers are the kernel's, slots that were given have been pointed at
    /// their values, and the sequences whose values this one uses have run. If the program streams its
    /// stores, the thread calls `end_streaming` before anything touches them.
    pub unsafe fn run(&mut self, sequence: Sequence) {
        let (views, mut operands) = (&mut *self.views, Operands::unary(View::NONE, View::NONE, 0, 0));
        for step in &self.program.sequences[sequence.0] {
            match *step {
                Step::Chain { ref links, code, span } => {
                    let (rows, width) = (self.rows.min(span.rows), self.width.min(span.width));
                    // SAFETY: the builder chains only 32-bit slots with contiguous or uniform lanes, which cover the tile.
                    unsafe {
                        (self.program.chain)(&Chain {
                            links: &raw const links[..],
                            code,
                            views: views.as_ptr(),
                            rows,
                            width,
                        })
                    }
                }
                Step::Compute { run, out, inputs: [a, b, c], span } => {
                    operands.out = views[out.0];
                    operands.inputs[0] = views[a.0];
                    operands.inputs[1] = views[b.0];
                    operands.inputs[2] = views[c.0];
                    (operands.rows, operands.width) = (self.rows.min(span.rows), self.width.min(span.width));
                    // SAFETY: the builder chose the loop for these slots, which cover the tile.
                    unsafe { run(&operands) }
                }
                Step::Locate { out, buffer, size, ref origin, shift } => {
                    // SAFETY: the builder made `shift` an integer.
                    let element = origin.at(&self.position).wrapping_add(unsafe { *views[shift.0].at(0, 0) });
                    let bytes = (element as isize).wrapping_mul(size as isize);
                    views[out.0].start = self.context.buffer(buffer).wrapping_offset(bytes);
                }
                // SAFETY: the builder made `out` an integer.
                Step::Evaluate { out, ref origin } => unsafe {
                    *views[out.0].at(0, 0) = origin.at(&self.position)
                },
                Step::MaskedLoad { run, out, spare, inputs } => {
                    let inputs @ [source, guard, _] = inputs.map(|slot| views[slot.0]);
                    let rows = if views[spare.0].row == 0 { 1 } else { self.rows };
                    // SAFETY: the builder made `guard` a mask, and chose the loop for these slots.
                    unsafe {
                        let is_open = (0..rows).all(|row| *guard.at::<u32>(row, 0) != 0);
                        views[out.0] = if is_open { source } else { views[spare.0] };
                        if !is_open {
                            run(&Operands { out: views[spare.0], inputs, rows, width: self.width });
                        }
                    }
                }
                Step::Check { faults, site, span } => {
                    let (rows, width) = (self.rows.min(span.rows), self.width.min(span.width));
                    // SAFETY: the builder made `faults` a register of integers with this span.
                    let row =
                        |row| unsafe { std::slice::from_raw_parts(views[faults.0].at::<i64>(row, 0), width) };
                    let failed =
                        (0..rows).map(row).filter(|row| row.iter().fold(0, |any, index| any | index) != 0);
                    let all = failed.flatten().copied();
                    if let Some(index) = all.filter(|&index| index != 0).min() {
                        self.context.failure.report(Fault { launch: self.context.launch, site, index });
                    }
                }
            }
        }
    }
}
