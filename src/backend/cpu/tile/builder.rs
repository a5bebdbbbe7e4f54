//! From a kernel's body to the steps of a [`Program`](super::Program): slots, sequences, and what each op becomes.

use fusegraph_codegen::ir::{BinaryOp, Kernel, Op, Role, Value};
use smallvec::SmallVec;

use super::assemble::Simple;
use super::chain::Operation;
use super::program::{Sequence, Slot, SlotLayout, Span, Step, Storage};
use super::{Class, Loop, memory};
use crate::DType;
use crate::backend::cpu::simd::Simd;

/// The axes that a tile spans, and its largest size.
#[derive(Clone, Copy, Debug)]
pub(in crate::backend::cpu) struct Tiling {
    pub row_axis: Option<usize>,
    pub lane_axis: Option<usize>,
    pub rows: usize,
    pub width: usize,
}

/// What the builder knows of a slot.
#[derive(Clone, Copy)]
pub(super) struct SlotInfo {
    pub dtype: DType,
    pub span: Span,
    pub layout: SlotLayout,
    /// It is used outside the steps, so its register is never reused.
    pub kept: bool,
}

/// A step, or an operation that will be part of one.
pub(super) enum Instruction {
    Simple(Simple),
    Step(Step),
}

impl Instruction {
    /// Every slot that it touches, beginning with its result.
    pub fn slots(&self) -> SmallVec<[Slot; 4]> {
        match self {
            Self::Simple(simple) => simple.slots().collect(),
            Self::Step(step) => step.slots(),
        }
    }
}

/// Compiles values and stores into sequences of steps. The caller says what goes in which sequence.
pub(in crate::backend::cpu) struct Builder<'a> {
    pub(super) kernel: &'a Kernel<i64>,
    pub(super) simd: Simd,
    pub(super) tiling: Tiling,
    pub(super) info: Vec<SlotInfo>,
    pub(super) sequences: Vec<Vec<Instruction>>,
    /// Views of the next tile's memory, to be prefetched during the last sequence.
    pub(super) ahead: Vec<(Slot, Span)>,
    /// The slot of each value that has been computed.
    pub(super) slots: Vec<Option<Slot>>,
    /// In a prefix sum, the total of the earlier tiles of each row.
    pub(super) carry: Slot,
}

impl<'a> Builder<'a> {
    pub fn new(kernel: &'a Kernel<i64>, simd: Simd, tiling: Tiling) -> Self {
        let slots = vec![None; kernel.body.len()];
        let mut builder = Self {
            kernel,
            simd,
            tiling,
            info: Vec::new(),
            sequences: Vec::new(),
            ahead: Vec::new(),
            slots,
            carry: Self::ZERO,
        };
        builder.integer(0);
        builder
    }

    /// The integer 0, which also stands for the inputs that a step does not use.
    pub(super) const ZERO: Slot = Slot(0);

    /// Starts the sequence that steps are added to from now on.
    pub fn sequence(&mut self) -> Sequence {
        self.sequences.push(Vec::new());
        Sequence(self.sequences.len() - 1)
    }

    /// The values, in order, that `roots` need and that have not been computed.
    pub fn missing(&self, roots: impl IntoIterator<Item = Value>) -> Vec<Value> {
        self.kernel.needed(roots, |value| self.slots[value.0].is_some())
    }

    /// Marks values as needing to be computed again.
    pub fn forget(&mut self, stale: impl Fn(Value) -> bool) {
        (0..self.slots.len()).filter(|&value| stale(Value(value))).for_each(|value| self.slots[value] = None);
    }

    /// A slot that the frame's user provides, which stands for `value` if the body has one.
    pub fn given(&mut self, value: Option<Value>) -> Slot {
        let dtype = value.map_or(DType::F32, |value| self.dtype(value));
        let layout = SlotLayout { storage: Storage::Elsewhere, row: 0, lane: dtype.size() as isize };
        let slot = self.slot(dtype, self.tile(), layout);
        value.into_iter().for_each(|value| self.slots[value.0] = Some(slot));
        slot
    }

    /// A slot that holds `value` at every point, for the frame's user to read.
    pub fn result(&mut self, value: Value) -> Slot {
        let slot = self.value(value);
        let slot = self.spread(slot, self.tile());
        self.info[slot.0].kept = true;
        slot
    }

    /// Computes a value into a register, where no later store can change it.
    pub fn snapshot(&mut self, value: Value) {
        let slot = self.value(value);
        self.slots[value.0] = Some(self.copy(slot, self.info[slot.0].span));
    }

    /// Computes a value and what it needs. A reduction is taken to lie within the tile.
    pub fn value(&mut self, value: Value) -> Slot {
        if let Some(slot) = self.slots[value.0] {
            return slot;
        }
        let mut slot = Self::ZERO;
        for value in self.missing([value]) {
            slot = self.compute(&self.kernel.body[value.0].op);
            self.slots[value.0] = Some(slot);
        }
        slot
    }

    fn compute(&mut self, op: &Op<i64>) -> Slot {
        match *op {
            Op::Constant(scalar) => self.constant(scalar),
            Op::Load { ref source, guard } => self.load(source, guard),
            Op::IndexValue(ref index) => self.position(index),
            Op::Quotient(ref index, size) => {
                let (position, size) = (self.position(index), self.integer(size));
                self.binary(BinaryOp::Div, position, size)
            }
            Op::InBounds(ref index, size) => {
                let position = self.position(index);
                self.within(position, size)
            }
            Op::CheckedIndex { position, size, guard, site } => self.lookup(position, size, guard, site),
            Op::Unary(op, x) => {
                let x = self.value(x);
                self.unary(op, x)
            }
            Op::Binary(op, a, b) => {
                let (a, b) = (self.value(a), self.value(b));
                self.binary(op, a, b)
            }
            Op::Select(mask, set, clear) => {
                let operands = [mask, set, clear].map(|value| self.value(value));
                self.select(operands)
            }
            Op::Cast(dtype, x) => {
                let x = self.value(x);
                self.cast(x, dtype)
            }
            Op::Reduce(op, x) => {
                let x = self.value(x);
                self.collapse(op, x)
            }
            Op::Accumulator => unreachable!("a GEMM provides the accumulator"),
        }
    }

    pub(super) fn tile(&self) -> Span {
        Span { rows: self.tiling.rows, width: self.tiling.width }
    }

    /// The tile without its `Inner` axes.
    pub(super) fn outer(&self) -> Span {
        let inner = |axis: Option<usize>| axis.is_some_and(|axis| self.kernel.axes[axis].role == Role::Inner);
        let Tiling { row_axis, lane_axis, rows, width } = self.tiling;
        Span { rows: if inner(row_axis) { 1 } else { rows }, width: if inner(lane_axis) { 1 } else { width } }
    }

    pub(super) fn slot(&mut self, dtype: DType, span: Span, layout: SlotLayout) -> Slot {
        self.info.push(SlotInfo { dtype, span, layout, kept: false });
        Slot(self.info.len() - 1)
    }

    pub(super) fn register(&mut self, dtype: DType, span: Span) -> Slot {
        let size = Class::of(dtype).size();
        let row = if span.rows > 1 { (span.width * size) as isize } else { 0 };
        let lane = if span.width > 1 { size as isize } else { 0 };
        self.slot(dtype, span, SlotLayout { storage: Storage::Register(0), row, lane })
    }

    pub(super) fn push(&mut self, step: Step) {
        self.steps().push(Instruction::Step(step));
    }

    pub(super) fn steps(&mut self) -> &mut Vec<Instruction> {
        self.sequences.last_mut().expect("a sequence has been started")
    }

    pub(super) fn emit(&mut self, run: Loop, out: Slot, inputs: &[Slot], span: Span) {
        let inputs = [0, 1, 2].map(|input| inputs.get(input).copied().unwrap_or(Self::ZERO));
        self.push(Step::Compute { run, out, inputs, span });
    }

    /// Runs a loop into a new register that varies as its inputs do.
    pub(super) fn apply(&mut self, run: Loop, dtype: DType, inputs: &[Slot]) -> Slot {
        let span = inputs.iter().fold(Span::POINT, |span, input| span.union(self.info[input.0].span));
        self.apply_over(span, run, dtype, inputs)
    }

    pub(super) fn apply_over(&mut self, span: Span, run: Loop, dtype: DType, inputs: &[Slot]) -> Slot {
        let out = self.register(dtype, span);
        self.emit(run, out, inputs, span);
        out
    }

    /// Runs a SIMD operation into a new register.
    pub(super) fn operate(
        &mut self,
        operation: Operation,
        dtype: DType,
        first: Slot,
        second: Option<Slot>,
    ) -> Slot {
        let span = self.info[first.0].span.union(self.info[second.unwrap_or(first).0].span);
        let out = self.register(dtype, span);
        self.steps().push(Instruction::Simple(Simple {
            operation: Some(operation),
            out,
            first,
            second,
            span,
        }));
        out
    }

    pub(super) fn copy_into(&mut self, out: Slot, x: Slot, span: Span) {
        match Class::of(self.info[x.0].dtype).size() {
            4 => self.steps().push(Instruction::Simple(Simple {
                operation: None,
                out,
                first: x,
                second: None,
                span,
            })),
            _ => self.emit(memory::write(self.simd, DType::U64), out, &[x], span),
        }
    }

    /// A new register that holds `x` over `span`.
    pub(super) fn copy(&mut self, x: Slot, span: Span) -> Slot {
        let out = self.register(self.info[x.0].dtype, span);
        self.copy_into(out, x, span);
        out
    }

    /// `x` with an element for each point of `span`.
    pub(super) fn spread(&mut self, x: Slot, span: Span) -> Slot {
        if self.info[x.0].span == span { x } else { self.copy(x, span) }
    }
}
