//! A Contract's body: what can be done in registers, and a tile program for the rest.

use std::ops::Range;

use fusegraph_codegen::ir::{Access, BinaryOp, Index, Kernel, Op, Value};

use super::register_epilogue::{Activation, Arithmetic, MAX_STEPS, RegisterEpilogue};
use super::{Axes, Strides, extent, grouped, seek, stride};
use crate::DType;
use crate::backend::cpu::tile::{Builder, Frame, Program, Sequence, Slot, Tiling, View};
use crate::backend::cpu::{Context, Machine, Scratch};

/// The sums of an MC block, which must stay in L1 from the micro-kernel to the rest of the epilogue.
pub(super) const MC_SUMS: usize = 3072;

/// An access to `f32` that moves evenly from row to row, and is contiguous along the columns.
struct Plane {
    buffer: usize,
    offset: isize,
    batch: Strides,
    row: isize,
}

impl Plane {
    fn view(&self, context: &Context<'_>, batch: usize) -> View {
        let start = context.buffer(self.buffer).cast::<f32>();
        View::floats(start.wrapping_offset(self.offset + self.batch.offset(batch)), self.row)
    }
}

/// What a step in registers combines the sums with.
enum Operand {
    Plane(Plane),
    /// One number, for each column.
    Constant(Vec<f32>),
}

/// What becomes of the sums when they leave the registers.
enum Rest {
    /// Nothing is left but to store them.
    Store(Plane),
    Program {
        program: Program,
        sums: Slot,
        body: Sequence,
    },
}

pub(super) struct Epilogue {
    steps: Vec<(Arithmetic, Operand)>,
    activation: Activation,
    /// The first store's target, if it is too large for L2.
    uncached: Option<Plane>,
    /// The axis of groups that share the lanes but not the body's indices, and the columns of each.
    split: Option<(usize, usize)>,
    rest: Rest,
    /// Axes, with their extents.
    batch: Vec<(usize, usize)>,
    rows: Vec<(usize, usize)>,
    column: usize,
    /// Every index of the body moves evenly over each run of this many rows, so a tile may span them.
    run: usize,
}

impl Epilogue {
    /// An epilogue that is given up to `rows` by `width` sums at a time.
    pub fn new(kernel: &Kernel<i64>, axes: &Axes, (rows, width): (usize, usize), machine: Machine) -> Self {
        let merged = axes.groups.and_then(|groups| grouped::merged(kernel, groups, axes.column));
        let split =
            axes.groups.filter(|_| merged.is_none()).map(|groups| (groups, extent(kernel, axes.column)));
        let (kernel, width) = (merged.as_ref().unwrap_or(kernel), split.map_or(width, |it| it.1));
        let sized = |axes: &[usize]| -> Vec<_> {
            axes.iter().map(|&axis| (axis, extent(kernel, axis))).filter(|&(_, extent)| extent > 1).collect()
        };
        let row_axes = sized(&axes.rows);
        let row_axis = row_axes.last().map(|&(axis, _)| axis);
        let row_stride = |index: &Index<i64>| row_axis.map_or(0, |axis| stride(index, axis));
        let indices = || {
            let stores = kernel.stores.iter().map(|store| &store.target.index);
            kernel.body.iter().filter_map(|inst| inst.op.index()).chain(stores)
        };
        let mut run = 1;
        for &(axis, extent) in row_axes.iter().rev() {
            if indices().any(|index| stride(index, axis) != row_stride(index) * run as isize) {
                break;
            }
            run *= extent;
        }
        let is_flat = run == row_axes.iter().map(|&(_, extent)| extent).product::<usize>();
        let plane = |Access { buffer, index }: &Access<i64>| {
            let is_contiguous = extent(kernel, axes.column) == 1 || stride(index, axes.column) == 1;
            let is_plain = kernel.buffers[*buffer].dtype == DType::F32 && index.values().next().is_none();
            (is_flat && is_contiguous && is_plain && split.is_none()).then(|| Plane {
                buffer: *buffer,
                offset: index.offset as isize,
                batch: Strides::of(kernel, index, axes.batch.iter().copied()),
                row: row_stride(index),
            })
        };

        let mut chain = Chain::new(kernel);
        let number = chain.number();
        let operand = |other: Value| match &kernel.body[other.0].op {
            Op::Load { source, guard: None } => plane(source).map(Operand::Plane),
            _ => number(other).map(|number| Operand::Constant(vec![number; extent(kernel, axes.column)])),
        };
        let arithmetic = [
            (BinaryOp::Add, Arithmetic::Add(1.0)),
            (BinaryOp::Sub, Arithmetic::Add(-1.0)),
            (BinaryOp::Mul, Arithmetic::Multiply),
        ];
        let step = || arithmetic.iter().find_map(|&(op, it)| Some((it, chain.follow(op, operand)?)));
        let steps = std::iter::from_fn(step).take(if split.is_some() { 0 } else { MAX_STEPS }).collect();
        let activation = chain.gate().unwrap_or_else(|| chain.clamp());

        let target = match &kernel.stores[..] {
            [store] if Some(store.value) == chain.value => plane(&store.target),
            _ => None,
        };
        let rest = target.map(Rest::Store).unwrap_or_else(|| {
            let tiling = Tiling { row_axis, lane_axis: Some(axes.column), rows: rows.min(run), width };
            let mut builder = Builder::new(kernel, machine.simd, tiling);
            let sums = builder.given(chain.value);
            let body = builder.sequence();
            kernel.stores.iter().for_each(|store| builder.store(store));
            Rest::Program { program: builder.finish(), sums, body }
        });
        let points: usize = axes
            .batch
            .iter()
            .chain(&axes.rows)
            .chain([&axes.column])
            .map(|&axis| extent(kernel, axis))
            .product();
        let large = kernel.stores.first().filter(|_| points > machine.caches.second / size_of::<f32>());
        Self {
            steps,
            activation,
            uncached: large.and_then(|store| plane(&store.target)),
            split,
            rest,
            batch: sized(&axes.batch),
            rows: row_axes,
            column: axes.column,
            run,
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        match &self.rest {
            Rest::Store(_) => 0,
            Rest::Program { program, .. } => program.scratch_bytes(),
        }
    }

    /// Whether the sums go from the registers straight to their buffer.
    pub fn is_direct(&self) -> bool {
        matches!(self.rest, Rest::Store(_))
    }

    pub fn start<'a, 's: 'a>(
        &'a self,
        context: &'a Context<'a>,
        scratch: &mut Scratch<'s>,
    ) -> EpilogueRunner<'a> {
        let frame = match &self.rest {
            Rest::Store(_) => None,
            Rest::Program { program, .. } => Some(Frame::new(program, context, scratch)),
        };
        EpilogueRunner { epilogue: self, context, frame }
    }
}

/// One thread's state for running an epilogue.
pub(super) struct EpilogueRunner<'a> {
    epilogue: &'a Epilogue,
    context: &'a Context<'a>,
    frame: Option<Frame<'a>>,
}

impl EpilogueRunner<'_> {
    /// The work in registers for the points from this row and column on.
    /// Unless the epilogue is direct, the results go to `sums`, to be [flushed](EpilogueRunner::flush).
    pub fn in_registers(&self, batch: usize, row: usize, column: usize, sums: View) -> RegisterEpilogue {
        let Epilogue { steps, activation, uncached, rest, .. } = self.epilogue;
        let view = |plane: &Plane| plane.view(self.context, batch).from(row, column);
        let out = if let Rest::Store(target) = rest { view(target) } else { sums };
        let mut epilogue = RegisterEpilogue {
            activation: *activation,
            uncached: uncached.as_ref().map(view),
            ..RegisterEpilogue::plain(out)
        };
        for (number, (arithmetic, operand)) in (1..).zip(steps) {
            let operand = match operand {
                Operand::Plane(plane) => view(plane),
                Operand::Constant(row) => View::floats(row[column..].as_ptr().cast_mut(), 0),
            };
            epilogue.steps[number] = Some((*arithmetic, operand));
            epilogue.residual = (operand.row != 0).then_some(number).or(epilogue.residual);
        }
        epilogue
    }

    /// Runs the rest of the body on the `sums` of these rows and columns.
    ///
    /// # Safety
    /// The context is the kernel's. The points are among its own, and no more than the epilogue was made for.
    pub unsafe fn flush(&mut self, batch: usize, rows: Range<usize>, columns: Range<usize>, sums: View) {
        let epilogue = self.epilogue;
        let (Some(frame), Rest::Program { sums: slot, body, .. }) = (&mut self.frame, &epilogue.rest) else {
            return;
        };
        seek(&mut frame.position, &epilogue.batch, batch);
        let width = epilogue.split.map_or(columns.len(), |(_, width)| width);
        for first in columns.clone().step_by(width) {
            let (axis, position) =
                epilogue.split.map_or((epilogue.column, first), |(groups, _)| (groups, first / width));
            (frame.position[axis], frame.width) = (position as i64, width);
            let mut row = rows.start;
            while row < rows.end {
                seek(&mut frame.position, &epilogue.rows, row);
                frame.rows = (rows.end - row).min(epilogue.run - row % epilogue.run);
                *frame.view(*slot) = sums.from(row - rows.start, first - columns.start);
                // SAFETY: the caller's promise; within a run, stepping along the last row axis reaches the same elements.
                unsafe { frame.run(*body) };
                row += frame.rows;
            }
        }
    }
}

/// A walk from the accumulator along values that have a single use.
#[derive(Clone, Copy)]
struct Chain<'a> {
    kernel: &'a Kernel<i64>,
    /// `None` if the body makes no use of the accumulator.
    value: Option<Value>,
}

impl<'a> Chain<'a> {
    fn new(kernel: &'a Kernel<i64>) -> Self {
        Self { kernel, value: kernel.body.iter().position(|inst| inst.op == Op::Accumulator).map(Value) }
    }

    /// The instructions that use the value. `None` if it is also stored.
    fn users(&self) -> Option<Vec<Value>> {
        let (value, body) = (self.value?, &self.kernel.body);
        let users = (0..body.len()).filter(|&user| body[user].op.operands().contains(&value));
        self.kernel.stores.iter().all(|store| store.value != value).then(|| users.map(Value).collect())
    }

    /// Moves on to `user` if it is an `op`, and `other` accepts its other operand. Nothing is subtracted from that.
    fn enter<T>(&mut self, user: Value, op: BinaryOp, other: impl Fn(Value) -> Option<T>) -> Option<T> {
        let Op::Binary(found, a, b) = self.kernel.body[user.0].op else { return None };
        let is_first = Some(a) == self.value;
        (found == op && (is_first || op != BinaryOp::Sub)).then_some(())?;
        let accepted = other(if is_first { b } else { a })?;
        self.value = Some(user);
        Some(accepted)
    }

    /// Moves on if the value's only use is in `op`, and `other` accepts the other operand.
    fn follow<T>(&mut self, op: BinaryOp, other: impl Fn(Value) -> Option<T>) -> Option<T> {
        let [user] = self.users()?[..] else { return None };
        self.enter(user, op, other)
    }

    /// Accepts a constant that is not NaN.
    fn number(&self) -> impl Fn(Value) -> Option<f32> + use<'a> {
        let body = &self.kernel.body;
        |value| match body[value.0].op {
            Op::Constant(scalar) if scalar.dtype == DType::F32 => {
                Some(f32::from_bits(scalar.bits as u32)).filter(|number| !number.is_nan())
            }
            _ => None,
        }
    }

    fn clamp(&mut self) -> Activation {
        match [BinaryOp::Max, BinaryOp::Min].map(|op| self.follow(op, self.number())) {
            [None, None] => Activation::Identity,
            [Some(low), None] => Activation::AtLeast(low),
            [low, Some(high)] => Activation::Clamp([low.unwrap_or(f32::NEG_INFINITY), high]),
        }
    }

    /// Moves past an [`Activation::Gate`] if a whole one follows.
    fn gate(&mut self) -> Option<Activation> {
        let [first, _] = self.users()?[..] else { return None };
        let mut walk = *self;
        let (slope, shift) = match walk.enter(first, BinaryOp::Mul, self.number()) {
            Some(slope) => (slope, walk.follow(BinaryOp::Add, self.number())?),
            None => (1.0, walk.enter(first, BinaryOp::Add, self.number())?),
        };
        let Activation::Clamp(bounds) = walk.clamp() else { return None };
        walk.follow(BinaryOp::Mul, |other| (Some(other) == self.value).then_some(()))?;
        *self = walk;
        Some(Activation::Gate { slope, shift, bounds })
    }
}
