//! Row kernels: a team of threads passes over each row once for each stage of its reductions.
//!
//! A short row stays in registers between passes. A few long rows are each split among many
//! blocks, and then every pass is a launch that leaves its partial results for the next.

use std::collections::{BTreeMap, BTreeSet};

use super::body::{Part, binary, binary_spelling, constant, name};
use super::choice::{BLOCK, Choice, Count, Strategy};
use super::printer::{Printer, emit};
use super::vector::{Vector, accesses, is_contiguous, width};
use super::window;
use crate::ir::{AxisSet, Kernel, Op, ReduceOp, Role, Store, Type, Value};

pub(super) const WARP: i64 = 32;
/// The most points of a row that a thread unrolls its loops over.
const POINTS_PER_THREAD: i64 = 32;
/// The most points of a row that one thread takes alone.
const WINDOW: i64 = 64;
/// The most values that a thread holds between passes. With more, it computes them again.
const HELD_PER_THREAD: i64 = 64;
/// The most instructions that unrolling may make of a body.
const UNROLLED_INSTRUCTIONS: i64 = 4096;
/// The blocks that share a row that is split.
const PARTS: i64 = 128;

/// The threads that share a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Team {
    /// How many are in one block.
    threads: i64,
    /// Neighbouring threads take neighbouring rows, and not neighbouring points of one.
    strided: bool,
    /// The blocks that share a row.
    parts: i64,
    vector: Option<Vector>,
    /// The vectors that a thread takes at most, if its loops are unrolled.
    turns: Option<i64>,
}

impl Team {
    pub fn of(threads: i64) -> Self {
        Self { threads, strided: false, parts: 1, vector: None, turns: None }
    }

    /// This team with its loops unrolled for rows of up to `length` points, if the body is short enough.
    fn unrolled(self, kernel: &Kernel, length: i64) -> Self {
        let length = Count::points(kernel, &[Role::Inner]).fixed().unwrap_or(length).clamp(1, length);
        let turns = (length - 1) / (self.threads * width(self.vector)) + 1;
        Self { turns: can_unroll(kernel, turns * width(self.vector)).then_some(turns), ..self }
    }

    pub fn choice(self, kernel: &Kernel) -> Choice {
        let rows_per_block = BLOCK / self.threads;
        let blocks = Count::groups(kernel, &[Role::Outer], rows_per_block) * self.parts.into();
        let mut choice = Choice::new(Strategy::Teams(self), blocks, BLOCK);
        if self.parts > 1 {
            let reductions = kernel.body.iter().filter(|inst| matches!(inst.op, Op::Reduce(..))).count();
            choice.geometry.passes = passes(kernel).len() as u32;
            choice.geometry.scratch_per_block = reductions * rows_per_block as usize * size_of::<u64>();
        }
        choice
    }

    /// Defines `Threads`, and the `Outer` axes of this thread's row.
    pub fn introduce(self, printer: &mut Printer<'_>) {
        let Self { threads, strided, parts, .. } = self;
        emit!(printer, "using Threads = Team<{BLOCK}, {threads}, {strided}, {parts}>;");
        if !printer.kernel.axes_with(Role::Outer).is_empty() {
            emit!(printer, "Index row = Threads::row<Index>({});", printer.points(&[Role::Outer]));
            printer.unravel("row", &[Role::Outer], None);
        }
    }
}

/// Whether the body is short enough to be repeated for this many points.
pub(super) fn can_unroll(kernel: &Kernel, points: i64) -> bool {
    points * kernel.body.len() as i64 <= UNROLLED_INSTRUCTIONS
}

/// Whether memory runs across the rows at least as much as along them.
pub(super) fn is_strided(kernel: &Kernel) -> bool {
    let inner = kernel.axes_with(Role::Inner);
    let runs_along = |axis: Option<usize>| {
        let moving = accesses(kernel).filter(|access| {
            access.index.values().next().is_some()
                || inner.clone().any(|axis| access.index.stride(axis).is_some())
        });
        moving.filter(|access| axis.is_some_and(|axis| is_contiguous(access, axis))).count()
    };
    let across = runs_along(kernel.axes_with(Role::Outer).last());
    across > 0 && across >= runs_along(inner.clone().last())
}

pub(super) fn choices(kernel: &Kernel) -> Vec<Choice> {
    let (rows, length) = (Count::points(kernel, &[Role::Outer]), Count::points(kernel, &[Role::Inner]));
    let short = |team: Team, most: i64| team.unrolled(kernel, most).choice(kernel).up_to(&length, most);
    // Whole rows, unless they are longer than `most` and too few to keep a large GPU busy.
    let long = |team: Team, most: i64| {
        let whole = team.choice(kernel);
        let split = Team { parts: PARTS, ..team }.choice(kernel).up_to(&whole.geometry.blocks, 128);
        let split = (split.geometry.passes > 1).then_some(split);
        [whole.clone().up_to(&length, most)].into_iter().chain(split).chain([whole])
    };

    let fastest = kernel.axes_with(Role::Inner).last();
    let is_window = fastest.is_none_or(|axis| kernel.axes[axis].extent.fixed().is_some_and(|run| run <= 8));
    let mut choices = Vec::new();
    if is_strided(kernel) {
        let team = Team { strided: true, ..Team::of(BLOCK / WARP) };
        let alone = window::choice(kernel).map(|choice| choice.up_to(&length, WINDOW));
        choices.push(alone.unwrap_or_else(|| short(Team::of(1), WINDOW)));
        choices.extend(long(team, 4096));
        return choices;
    }
    let vector = fastest.and_then(|axis| Vector::along(kernel, axis, 8));
    let team = |threads| Team { vector, ..Team::of(threads) };
    if is_window && rows.fixed() != Some(1) {
        choices.push(short(team(1), WINDOW));
    }
    let lanes = match length.fixed() {
        Some(length) => ((length / width(vector)).min(WARP) as u64).next_power_of_two() as i64,
        None => {
            choices.push(short(team(WARP), 4 * WARP));
            WARP
        }
    };
    choices.push(short(team(lanes), WARP * POINTS_PER_THREAD));
    choices.push(short(team(BLOCK), BLOCK * POINTS_PER_THREAD));
    choices.extend(long(team(BLOCK), 32_768));
    choices
}

/// What is done during one pass over a row.
#[derive(Default)]
struct Pass<'k> {
    /// Each reduction's result, op and operand.
    reductions: Vec<(Value, ReduceOp, Value)>,
    stores: Vec<&'k Store>,
    /// Values that are put in registers for later passes.
    keeps: BTreeSet<Value>,
    /// Values that are taken from those registers.
    recalls: BTreeSet<Value>,
}

impl Pass<'_> {
    fn roots(&self) -> impl Iterator<Item = Value> {
        let operands = self.reductions.iter().map(|&(.., operand)| operand);
        operands.chain(self.stores.iter().map(|store| store.value))
    }
}

/// The last pass has no reductions, and may have nothing to do.
fn passes(kernel: &Kernel) -> Vec<Pass<'_>> {
    let stages = kernel.stages();
    let mut passes: Vec<Pass> =
        (0..=stages.iter().copied().max().unwrap_or(0)).map(|_| Pass::default()).collect();
    for (value, inst) in kernel.body.iter().enumerate() {
        if let Op::Reduce(op, operand) = inst.op {
            passes[stages[operand.0]].reductions.push((Value(value), op, operand));
        }
    }
    for store in kernel.stores.iter().filter(|store| !store.per_row) {
        passes[stages[store.value.0]].stores.push(store);
    }
    passes
}

/// Has each pass recall what an earlier one computed, if all of that fits in registers.
fn hold(printer: &Printer<'_>, passes: &mut [Pass<'_>], points: i64) {
    let kernel = printer.kernel;
    let Some(fastest) = kernel.axes_with(Role::Inner).last() else { return };
    let is_reduction = |value: Value| matches!(kernel.body[value.0].op, Op::Reduce(..));
    // The pass that first computes each value that is worth holding.
    let mut origins = BTreeMap::new();
    let mut uses = Vec::new();
    for (number, pass) in passes.iter().enumerate() {
        let computed =
            kernel.needed(pass.roots(), |value| origins.contains_key(&value) || is_reduction(value));
        let operands =
            computed.iter().flat_map(|value| kernel.body[value.0].op.operands()).chain(pass.roots());
        uses.extend(operands.filter_map(|value| Some((value, *origins.get(&value)?, number))));
        let is_worth_holding = |value: &Value| {
            printer.variation[value.0].contains(fastest) && kernel.body[value.0].ty != Type::Index
        };
        origins.extend(computed.into_iter().filter(is_worth_holding).map(|value| (value, number)));
    }
    let held_after = |pass: usize| {
        let held = uses.iter().filter(|&&(_, origin, user)| (origin..user).contains(&pass));
        held.map(|&(value, ..)| value).collect::<BTreeSet<_>>().len() as i64
    };
    if (0..passes.len()).all(|pass| held_after(pass) * points <= HELD_PER_THREAD) {
        for (value, origin, user) in uses {
            passes[origin].keeps.insert(value);
            passes[user].recalls.insert(value);
        }
    }
}

pub(super) fn print(printer: &mut Printer<'_>, team: Team) {
    let kernel = printer.kernel;
    team.introduce(printer);
    emit!(printer, "const Index length = {};", printer.vectors(&[Role::Inner], team.vector));
    let mut passes = passes(kernel);
    if let Some(turns) = team.turns {
        hold(printer, &mut passes, turns * width(team.vector));
        for &value in passes.iter().flat_map(|pass| &pass.keeps) {
            emit!(printer, "{} held{}[{turns}][{}];", printer.type_of(value), value.0, width(team.vector));
        }
    }

    let (stages, inner) = (kernel.stages(), kernel.axes_with(Role::Inner).collect::<AxisSet>());
    let mut defined: Vec<Value> = Vec::new();
    let mut published = 0;
    for (number, pass) in passes.iter().enumerate() {
        // What follows from earlier reductions and is the same along the row is computed once.
        let mut settled = kernel.needed(pass.roots(), |value| defined.contains(&value));
        settled.retain(|value| stages[value.0] > 0 && !printer.variation[value.0].intersects(inner));
        for value in kernel.needed(settled, |value| defined.contains(&value)) {
            printer.define(value, None, None);
            defined.push(value);
        }

        let mut combiners = Vec::new();
        for &(result, op, _) in &pass.reductions {
            let Type::Data(dtype) = kernel.body[result.0].ty else { unreachable!("indices are not reduced") };
            emit!(printer, "{dtype} {} = {};", name(result), constant(op.identity(dtype)));
            combiners.push((name(result), format!("{}<{dtype}>", binary_spelling(op.combiner()))));
        }
        if team.parts > 1 && !combiners.is_empty() {
            printer.block(format_args!("if (pass == {number})"), |printer| {
                traverse(printer, team, pass, &defined);
                for (slot, (result, combiner)) in (published..).zip(&combiners) {
                    emit!(printer, "Threads::publish<{combiner}>(partials, {slot}, {result});");
                }
                printer.line("return;");
            });
            for (result, combiner) in &combiners {
                emit!(printer, "{result} = Threads::collect<{combiner}>(partials, {published}, {result});");
                published += 1;
            }
        } else if pass.roots().next().is_some() {
            traverse(printer, team, pass, &defined);
            for (result, combiner) in combiners.iter().filter(|_| team.threads > 1) {
                emit!(printer, "{result} = Threads::reduce<{combiner}>({result});");
            }
        }
        defined.extend(pass.reductions.iter().map(|&(result, ..)| result));
    }

    let stores: Vec<&Store> = kernel.stores.iter().filter(|store| store.per_row).collect();
    if !stores.is_empty() {
        printer.block("if (Threads::member() == 0)", |printer| {
            printer.evaluate(Part { stores, defined: &defined, ..Part::default() });
        });
    }
}

/// Prints the loop of one pass.
fn traverse(printer: &mut Printer<'_>, team: Team, pass: &Pass<'_>, defined: &[Value]) {
    let held =
        |value: Value| format!("held{}[turn][{}]", value.0, if team.vector.is_some() { "lane" } else { "0" });
    let accumulations = pass.reductions.iter().map(|&(result, op, operand)| {
        (operand, format!("{} = {};", name(result), binary(op.combiner(), &name(result), &name(operand))))
    });
    let keeps = pass.keeps.iter().map(|&value| (value, format!("{} = {};", held(value), name(value))));
    let part = Part {
        vector: team.vector,
        stores: pass.stores.clone(),
        effects: accumulations.chain(keeps).collect(),
        defined,
        given: pass.recalls.iter().map(|&value| (value, held(value))).collect(),
    };
    let head = match team.turns {
        Some(turns) => {
            printer.line("#pragma unroll");
            format!("for (int turn = 0; turn < {turns}; ++turn)")
        }
        None => "for (Index turn = 0;; ++turn)".into(),
    };
    printer.block(head, |printer| {
        printer.line("Index point = turn * Threads::SIZE + Threads::member();");
        emit!(printer, "if (point >= length) {};", if team.turns.is_some() { "continue" } else { "break" });
        printer.unravel("point", &[Role::Inner], team.vector);
        printer.evaluate(part);
    });
}
