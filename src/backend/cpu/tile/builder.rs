//! From a kernel's body to a [`Program`]: its accesses, its reductions, and registers for its values.

use fusegraph_codegen::ir::{
    Access, Atom, BinaryOp, Index, Kernel, Op, ReduceOp, Role, Scalar, Skeleton, Store, Sweep, Type, Value,
};

use smallvec::SmallVec;

use super::assemble::Simple;
use super::chain::Operation;
use super::copy::ScreenRows;
use super::program::{Home, Origin, Place, Sequence, Slot, Span, Step};
use super::scalar::pointwise;
use super::{Class, Loop, Operands, fold, memory, scalar};
use crate::DType;
use crate::backend::cpu::simd::Simd;

/// A sum of more tiles than this is kept in `f64`.
const SHORT_SUM: usize = 32;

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
pub(super) struct Facts {
    pub dtype: DType,
    pub span: Span,
    pub place: Place,
    /// It is used where no step names it, so its register is not shared.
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

/// A reduction under way.
pub(in crate::backend::cpu) struct Total {
    value: Value,
    op: ReduceOp,
    operand: Value,
    slot: Slot,
}

/// Compiles values and stores into sequences of steps. The caller says what goes in which sequence.
pub(in crate::backend::cpu) struct Builder<'a> {
    pub(super) kernel: &'a Kernel<i64>,
    pub(super) simd: Simd,
    tiling: Tiling,
    pub(super) facts: Vec<Facts>,
    pub(super) sequences: Vec<Vec<Instruction>>,
    /// Views of the next tile's memory, to be fetched during the last sequence.
    pub(super) ahead: Vec<(Slot, Span)>,
    /// The slot of each value that is at hand.
    slots: Vec<Option<Slot>>,
}

impl<'a> Builder<'a> {
    pub fn new(kernel: &'a Kernel<i64>, simd: Simd, tiling: Tiling) -> Self {
        let slots = vec![None; kernel.body.len()];
        let mut builder =
            Self { kernel, simd, tiling, facts: Vec::new(), sequences: Vec::new(), ahead: Vec::new(), slots };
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

    /// The values, in order, that `roots` need and that are not at hand.
    pub fn missing(&self, roots: impl IntoIterator<Item = Value>) -> Vec<Value> {
        self.kernel.needed(roots, |value| self.slots[value.0].is_some())
    }

    /// Says that values are no longer at hand.
    pub fn forget(&mut self, stale: impl Fn(Value) -> bool) {
        (0..self.slots.len()).filter(|&value| stale(Value(value))).for_each(|value| self.slots[value] = None);
    }

    /// A slot of `f32` that the frame's user provides, which stands for `value` if the body has one.
    pub fn given(&mut self, value: Option<Value>) -> Slot {
        let slot = self.slot(DType::F32, self.tile(), Place { home: Home::Elsewhere, row: 0, lane: 4 });
        value.into_iter().for_each(|value| self.slots[value.0] = Some(slot));
        slot
    }

    /// A slot that holds `value` at every point, for the frame's user to read.
    pub fn result(&mut self, value: Value) -> Slot {
        let slot = self.value(value);
        let slot = self.spread(slot, self.tile());
        self.facts[slot.0].kept = true;
        slot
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
            Op::Position(ref index) => self.position(index),
            Op::Quotient(ref index, size) => {
                let (position, size) = (self.position(index), self.integer(size));
                self.binary(BinaryOp::Div, position, size)
            }
            Op::Within(ref index, size) => {
                let position = self.position(index);
                self.within(position, size)
            }
            Op::Lookup { position, size, guard } => self.lookup(position, size, guard),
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
            Op::Product => unreachable!("a product is given"),
        }
    }

    // Slots and steps.

    fn tile(&self) -> Span {
        Span { rows: self.tiling.rows, width: self.tiling.width }
    }

    /// The tile without its `Inner` axes.
    fn outer(&self) -> Span {
        let inner = |axis: Option<usize>| axis.is_some_and(|axis| self.kernel.axes[axis].role == Role::Inner);
        let Tiling { row_axis, lane_axis, rows, width } = self.tiling;
        Span { rows: if inner(row_axis) { 1 } else { rows }, width: if inner(lane_axis) { 1 } else { width } }
    }

    pub(super) fn slot(&mut self, dtype: DType, span: Span, place: Place) -> Slot {
        self.facts.push(Facts { dtype, span, place, kept: false });
        Slot(self.facts.len() - 1)
    }

    fn register(&mut self, dtype: DType, span: Span) -> Slot {
        let size = Class::of(dtype).size();
        let row = if span.rows > 1 { (span.width * size) as isize } else { 0 };
        let lane = if span.width > 1 { size as isize } else { 0 };
        self.slot(dtype, span, Place { home: Home::Register(0), row, lane })
    }

    fn push(&mut self, step: Step) {
        self.steps().push(Instruction::Step(step));
    }

    fn steps(&mut self) -> &mut Vec<Instruction> {
        self.sequences.last_mut().expect("a sequence has been started")
    }

    fn emit(&mut self, run: Loop, out: Slot, inputs: &[Slot], span: Span) {
        let inputs = [0, 1, 2].map(|input| inputs.get(input).copied().unwrap_or(Self::ZERO));
        self.push(Step::Compute { run, out, inputs, span });
    }

    /// Runs a loop into a new register that varies as its inputs do.
    pub(super) fn apply(&mut self, run: Loop, dtype: DType, inputs: &[Slot]) -> Slot {
        let span = inputs.iter().fold(Span::POINT, |span, input| span.union(self.facts[input.0].span));
        self.apply_over(span, run, dtype, inputs)
    }

    fn apply_over(&mut self, span: Span, run: Loop, dtype: DType, inputs: &[Slot]) -> Slot {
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
        let span = self.facts[first.0].span.union(self.facts[second.unwrap_or(first).0].span);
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

    fn copy_into(&mut self, out: Slot, x: Slot, span: Span) {
        match Class::of(self.facts[x.0].dtype).size() {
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
    fn copy(&mut self, x: Slot, span: Span) -> Slot {
        let out = self.register(self.facts[x.0].dtype, span);
        self.copy_into(out, x, span);
        out
    }

    /// `x` with an element for each point of `span`.
    fn spread(&mut self, x: Slot, span: Span) -> Slot {
        if self.facts[x.0].span == span { x } else { self.copy(x, span) }
    }

    // Indices and memory.

    /// The part of an index that is affine in the axes: at the tile's first point, and its strides over the tile.
    fn affine(&self, index: &Index<i64>) -> (Origin, [i64; 2], Span) {
        let strides = index.terms.iter().filter_map(|&(atom, stride)| match atom {
            Atom::Axis(axis) => Some((axis, stride)),
            Atom::Value(_) => None,
        });
        let along = |axis: Option<usize>, most: usize| match axis.and_then(|axis| index.stride(axis)) {
            Some(stride) if most > 1 && stride != 0 => (stride, most),
            _ => (0, 1),
        };
        let (row, rows) = along(self.tiling.row_axis, self.tiling.rows);
        let (lane, width) = along(self.tiling.lane_axis, self.tiling.width);
        (Origin { offset: index.offset, strides: strides.collect() }, [row, lane], Span { rows, width })
    }

    /// The part of an index that comes from computed values.
    fn displacement(&mut self, index: &Index<i64>) -> Slot {
        let mut sum = Self::ZERO;
        for &(atom, stride) in &index.terms {
            let Atom::Value(value) = atom else { continue };
            let mut term = self.value(value);
            if stride != 1 {
                let stride = self.integer(stride);
                term = self.binary(BinaryOp::Mul, term, stride);
            }
            sum = if sum == Self::ZERO { term } else { self.binary(BinaryOp::Add, sum, term) };
        }
        sum
    }

    fn position(&mut self, index: &Index<i64>) -> Slot {
        let (origin, strides, span) = self.affine(index);
        let mut position = self.register(DType::I64, Span::POINT);
        self.push(Step::Evaluate { out: position, origin });
        if span != Span::POINT {
            let [row, lane] = strides.map(|stride| self.integer(stride));
            position = self.apply_over(span, scalar::count, DType::I64, &[position, row, lane]);
        }
        match self.displacement(index) {
            Self::ZERO => position,
            displacement => self.binary(BinaryOp::Add, position, displacement),
        }
    }

    fn within(&mut self, position: Slot, size: i64) -> Slot {
        let size = self.integer(size.max(0));
        self.apply(scalar::binary(BinaryOp::Less, DType::U64), DType::Bool, &[position, size])
    }

    fn guard(&mut self, guard: Option<Value>) -> Slot {
        match guard {
            Some(guard) => self.value(guard),
            None => self.constant(Scalar { dtype: DType::Bool, bits: 1 }),
        }
    }

    fn lookup(&mut self, position: Value, size: i64, guard: Option<Value>) -> Slot {
        let (position, count, guard) = (self.value(position), self.integer(size), self.guard(guard));
        let from_start = pointwise!(|x: i64, size: i64| if x < 0 { x + size } else { x });
        let position = self.apply(from_start, DType::I64, &[position, count]);
        let valid = self.within(position, size);
        let faults =
            self.apply(pointwise!(|valid: u32, guard: u32| guard & !valid), DType::Bool, &[valid, guard]);
        let span = self.facts[faults.0].span;
        self.push(Step::Check { faults, span });
        self.select([valid, position, Self::ZERO])
    }

    /// A view of a buffer, and the elements that each point is yet to be displaced by.
    fn locate(&mut self, access: &Access<i64>) -> (Slot, Slot) {
        let (origin, strides, span) = self.affine(&access.index);
        let (buffer, dtype) = (access.buffer, self.kernel.buffers[access.buffer].dtype);
        let [row, lane] = strides.map(|stride| (stride as isize).wrapping_mul(dtype.size() as isize));
        let displacement = self.displacement(&access.index);
        let (shift, rest) = match self.facts[displacement.0].span {
            Span::POINT => (displacement, Self::ZERO),
            _ => (Self::ZERO, displacement),
        };
        let out = self.slot(dtype, span, Place { home: Home::Elsewhere, row, lane });
        self.push(Step::Locate { out, buffer, size: dtype.size(), origin, shift });
        (out, rest)
    }

    /// Whether a view of a buffer can stand in for a register.
    fn is_like_register(&self, view: Slot) -> bool {
        let Facts { dtype, place, .. } = self.facts[view.0];
        matches!(dtype, DType::F32 | DType::F64 | DType::I64 | DType::U64)
            && (place.lane == 0 || place.lane == dtype.size() as isize)
    }

    fn load(&mut self, source: &Access<i64>, guard: Option<Value>) -> Slot {
        let (view, displacement) = self.locate(source);
        let dtype = self.facts[view.0].dtype;
        if guard.is_some() || displacement != Self::ZERO {
            let (guard, zero) = (self.guard(guard), self.constant(Scalar { dtype: DType::F32, bits: 0 }));
            let screened = if displacement == Self::ZERO { self.screen([guard, view, zero]) } else { None };
            screened.unwrap_or_else(|| {
                self.apply(memory::gather(dtype), dtype.widened(), &[view, displacement, guard])
            })
        } else if self.is_like_register(view) {
            view
        } else {
            self.apply(memory::read(self.simd, dtype, dtype), dtype.widened(), &[view])
        }
    }

    /// A choice between whole rows of `source` and `fill`, if it is one. It is free where the guard holds throughout.
    pub(super) fn screen(&mut self, [guard, source, fill]: [Slot; 3]) -> Option<Slot> {
        let Facts { dtype, span, place, .. } = self.facts[source.0];
        let is_by_row =
            |slot: Slot| self.facts[slot.0].span.width == 1 && self.facts[slot.0].span.rows <= span.rows;
        if dtype != DType::F32 || place.lane != 4 || !is_by_row(guard) || !is_by_row(fill) {
            return None;
        }
        let (spare, out) =
            (self.register(dtype, span), self.slot(dtype, span, Place { home: Home::Elsewhere, ..place }));
        [source, spare].into_iter().for_each(|slot| self.facts[slot.0].kept = true);
        self.push(Step::Screen {
            run: self.simd.compiled::<ScreenRows>(),
            out,
            spare,
            inputs: [source, guard, fill],
        });
        Some(out)
    }

    /// Has the last sequence fetch what an access will touch `distance` further along `axis`, if that is a
    /// whole tile of contiguous `f32`.
    pub fn prefetch(&mut self, access: &Access<i64>, axis: usize, distance: usize) {
        let (_, [_, lane], span) = self.affine(&access.index);
        let is_plain =
            self.kernel.buffers[access.buffer].dtype == DType::F32 && access.index.values().next().is_none();
        if let Some(stride) =
            access.index.stride(axis).filter(|_| is_plain && lane == 1 && span == self.tile())
        {
            let mut ahead = access.clone();
            ahead.index.offset += stride * distance as i64;
            let (view, _) = self.locate(&ahead);
            self.ahead.push((view, span));
        }
    }

    /// Computes a value and stores it as the kernel's skeleton says.
    pub fn store(&mut self, store: &Store<i64>) {
        let mut value = self.value(store.value);
        let mut span = if store.per_row { self.outer() } else { self.tile() };
        if let Skeleton::Sweep(sweep) = self.kernel.skeleton {
            (value, span) = self.sweep(sweep, value);
        }
        let (target, displacement) = self.locate(&store.target);
        let dtype = self.facts[target.0].dtype;
        if let Skeleton::Scatter(combiner) = self.kernel.skeleton {
            if let Some(op) = combiner {
                let always = self.guard(None);
                let old = self.apply(memory::gather(dtype), dtype.widened(), &[target, displacement, always]);
                value = self.binary(op, old, value);
            }
            self.emit(memory::scatter(dtype), target, &[value, displacement], span);
        } else if !self.is_like_register(target) {
            self.emit(memory::write(self.simd, dtype), target, &[value], span);
        } else if !self.compute_in_place(value, target, span) {
            self.copy_into(target, value, span);
        }
    }

    /// Makes the steps that fill a register write to the target just located instead, if they can.
    fn compute_in_place(&mut self, value: Slot, target: Slot, span: Span) -> bool {
        let Facts { place, span: own, .. } = self.facts[value.0];
        let is_scratch = matches!(place.home, Home::Register(_)) && own == span;
        let earlier = &self.sequences[..self.sequences.len() - 1];
        if !is_scratch || earlier.iter().flatten().any(|step| step.slots().contains(&value)) {
            return false;
        }
        self.facts[value.0].place = self.facts[target.0].place;
        let steps = self.steps();
        let Some(Instruction::Step(Step::Locate { buffer, size, origin, shift, .. })) = steps.pop() else {
            unreachable!("the target has just been located")
        };
        let first = steps.iter().position(|step| step.slots().contains(&value)).unwrap_or(0);
        steps.insert(first, Instruction::Step(Step::Locate { out: value, buffer, size, origin, shift }));
        true
    }

    // Functions of whole rows.

    fn sweep(&mut self, sweep: Sweep<i64>, row: Slot) -> (Slot, Span) {
        let (dtype, tile) = (self.facts[row.0].dtype, self.tile());
        let wide = match dtype {
            DType::F32 | DType::F64 => DType::F64,
            DType::U64 => DType::U64,
            _ => DType::I64,
        };
        let row = self.cast(row, wide);
        match sweep {
            Sweep::CumSum => {
                let sums = self.apply_over(tile, scalar::cumulative_sum(Class::of(wide)), wide, &[row]);
                (self.cast(sums, dtype), tile)
            }
            Sweep::TopK { count, largest } => {
                let inputs = [
                    row,
                    self.integer(count),
                    self.constant(Scalar { dtype: DType::Bool, bits: largest.into() }),
                ];
                let ranks = self.apply_over(tile, scalar::rank(wide), DType::I64, &inputs);
                (ranks, Span { width: count as usize, ..tile })
            }
        }
    }

    /// A register that holds the identity of `op` for each row of the kernel in the tile.
    fn empty_total(&mut self, op: ReduceOp, dtype: DType) -> Slot {
        // Truth values are combined as the numbers 0 and 1.
        let number = if dtype == DType::Bool { DType::I64 } else { dtype };
        let identity = self.constant(Scalar { dtype: number, ..op.identity(dtype) });
        self.copy(identity, self.outer())
    }

    /// Combines `x` over the tile's `Inner` axes into `total`, which is a number.
    fn fold(&mut self, op: ReduceOp, total: Slot, x: Slot) {
        let (dtype, tile) = (self.facts[total.0].dtype, self.tile());
        let x = self.cast(x, dtype);
        if dtype == DType::F32 && tile == self.outer() {
            let operation = Operation::binary(op.combiner());
            self.steps().push(Instruction::Simple(Simple {
                operation,
                out: total,
                first: total,
                second: Some(x),
                span: tile,
            }));
        } else if dtype == DType::F32 {
            let (x, identity) = (self.spread(x, tile), self.constant(op.identity(dtype)));
            self.emit(fold::fold(self.simd, op), total, &[total, x, identity], tile);
        } else {
            self.emit(scalar::binary(op.combiner(), dtype), total, &[total, x], tile);
        }
    }

    /// `x` combined over the tile's `Inner` axes.
    fn collapse(&mut self, op: ReduceOp, x: Slot) -> Slot {
        if self.tile() == self.outer() {
            return x;
        }
        let dtype = self.facts[x.0].dtype;
        let total = self.empty_total(op, dtype);
        self.fold(op, total, x);
        self.settle(total, dtype)
    }

    /// A finished total as a value of `dtype`.
    fn settle(&mut self, total: Slot, dtype: DType) -> Slot {
        let total = self.wrap(total);
        self.cast(total, dtype)
    }

    /// Starts the reduction `value`, over a row of this many tiles.
    pub fn begin(&mut self, value: Value, tiles: usize) -> Total {
        let Op::Reduce(op, operand) = self.kernel.body[value.0].op else {
            unreachable!("only reductions begin")
        };
        let dtype = match self.dtype(value) {
            DType::F32 if op == ReduceOp::Sum && tiles > SHORT_SUM => DType::F64,
            dtype => dtype,
        };
        Total { value, op, operand, slot: self.empty_total(op, dtype) }
    }

    /// Adds the tile to a reduction.
    pub fn accumulate(&mut self, total: &Total) {
        let x = self.value(total.operand);
        if self.facts[x.0].dtype == DType::F32 && self.facts[total.slot.0].dtype == DType::F64 {
            let part = self.collapse(total.op, x);
            let part = self.cast(part, DType::F64);
            self.emit(
                scalar::binary(BinaryOp::Add, DType::F64),
                total.slot,
                &[total.slot, part],
                self.outer(),
            );
        } else {
            self.fold(total.op, total.slot, x);
        }
    }

    /// Ends a reduction, whose value is at hand from now on.
    pub fn end(&mut self, total: Total) {
        self.slots[total.value.0] = Some(self.settle(total.slot, self.dtype(total.value)));
    }

    fn dtype(&self, value: Value) -> DType {
        match self.kernel.body[value.0].ty {
            Type::Index => DType::I64,
            Type::Data(dtype) => dtype,
        }
    }
}
