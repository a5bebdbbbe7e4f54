//! Prints a reduction kernel: a row's group of threads makes one pass over it for each stage of reductions.
//!
//! If the row is split among blocks, each pass is a launch that leaves partial results for the next.

use std::collections::{BTreeMap, BTreeSet};

use super::passes::{Pass, passes};
use crate::cuda::config::RowGroup;
use crate::cuda::emit::body::{Part, binary, binary_spelling, constant, name};
use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::emit::unroll::can_unroll;
use crate::cuda::vector::width;
use crate::ir::{AxisSet, Op, ReduceOp, Role, Store, Type, Value};

/// The maximum number of values that a thread keeps in registers between passes. Beyond it they are
/// recomputed.
const HELD_PER_THREAD: i64 = 64;

/// Makes each pass reuse what an earlier one computed, if all of that fits in registers.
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

/// The values so far that are uniform along a row. With a vector of rows, each is a `Pack`.
struct Settled {
    group: RowGroup,
    values: Vec<Value>,
}

impl Settled {
    fn variable(&self, value: Value) -> String {
        if self.group.across().is_some() { format!("rows{}", value.0) } else { name(value) }
    }

    /// Where `value` is written in the loop over a vector's points.
    fn place(&self, value: Value) -> String {
        self.variable(value) + if self.group.across().is_some() { "[lane]" } else { "" }
    }

    /// A part of the body that has these values at hand.
    fn part(&self, printer: &Printer<'_>) -> Part<'_> {
        let vector @ Some(_) = self.group.across() else {
            return Part { defined: &self.values, ..Part::default() };
        };
        let element = |value| format!("{}[{}]", self.variable(value), printer.lane_of(value, vector));
        Part { vector, given: self.values.iter().map(|&it| (it, element(it))).collect(), ..Part::default() }
    }

    /// Computes, once, what `pass` needs that follows from earlier reductions alone.
    fn extend(&mut self, printer: &mut Printer<'_>, pass: &Pass<'_>) {
        let kernel = printer.kernel;
        let (stages, inner) = (kernel.stages(), kernel.axes_with(Role::Inner).collect::<AxisSet>());
        let mut fresh = kernel.needed(pass.roots(), |value| self.values.contains(&value));
        fresh.retain(|value| stages[value.0] > 0 && !printer.variation[value.0].intersects(inner));
        match self.group.across() {
            Some(_) if fresh.is_empty() => {}
            Some(vector) => {
                for &value in &fresh {
                    emit!(
                        printer,
                        "Pack<{}, {}> {};",
                        printer.type_of(value),
                        vector.width,
                        self.variable(value)
                    );
                }
                let effects = fresh.iter().map(|&it| (it, format!("{} = {};", self.place(it), name(it))));
                let part = Part { effects: effects.collect(), ..self.part(printer) };
                printer.scope(|printer| printer.evaluate(part));
            }
            None => {
                fresh = kernel.needed(fresh, |value| self.values.contains(&value));
                fresh.iter().for_each(|&value| printer.define(value, None, None));
            }
        }
        self.values.extend(fresh);
    }

    /// Declares a reduction's running result, and returns the function that combines two.
    fn start(&self, printer: &mut Printer<'_>, result: Value, op: ReduceOp) -> String {
        let Type::Data(dtype) = printer.kernel.body[result.0].ty else {
            unreachable!("indices are not reduced")
        };
        let (variable, identity) = (self.variable(result), constant(op.identity(dtype)));
        match self.group.across() {
            Some(vector) => emit!(printer, "auto {variable} = splat<{dtype}, {}>({identity});", vector.width),
            None => emit!(printer, "{dtype} {variable} = {identity};"),
        }
        format!("{}<{dtype}>", binary_spelling(op.combiner()))
    }
}

pub(crate) fn print(printer: &mut Printer<'_>, group: RowGroup) {
    let kernel = printer.kernel;
    let mut passes = passes(kernel);
    group.introduce(printer);
    if group.splits > 1 && passes.last().is_some_and(|last| last.stores.is_empty()) {
        emit!(printer, "if (pass == {} && Threads::split() > 0) return;", passes.len() - 1);
    }
    emit!(printer, "const Index length = {};", printer.vectors(&[Role::Inner], group.along()));
    // Registers do not last from one launch to the next.
    if let Some(unroll) = group.unroll.filter(|_| group.splits == 1) {
        hold(printer, &mut passes, unroll * width(group.vector));
        for &value in passes.iter().flat_map(|pass| &pass.keeps) {
            emit!(printer, "{} held{}[{unroll}][{}];", printer.type_of(value), value.0, width(group.vector));
        }
    }

    let mut settled = Settled { group, values: Vec::new() };
    let mut published = 0;
    for (number, pass) in passes.iter().enumerate() {
        settled.extend(printer, pass);
        let start = |&(result, op, _): &_| (settled.variable(result), settled.start(printer, result, op));
        let combiners: Vec<(String, String)> = pass.reductions.iter().map(start).collect();
        if group.splits > 1 && !combiners.is_empty() {
            printer.block(format_args!("if (pass == {number})"), |printer| {
                traverse(printer, pass, &settled);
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
            traverse(printer, pass, &settled);
            for (result, combiner) in combiners.iter().filter(|_| group.threads > 1) {
                emit!(printer, "{result} = Threads::reduce<{combiner}>({result});");
            }
        }
        settled.values.extend(pass.reductions.iter().map(|&(result, ..)| result));
    }

    let stores: Vec<&Store> = kernel.stores.iter().filter(|store| store.per_row).collect();
    if !stores.is_empty() {
        let part = Part { stores, ..settled.part(printer) };
        printer.block("if (Threads::member() == 0)", |printer| printer.evaluate(part));
    }
}

/// Prints the loop of one pass.
fn traverse(printer: &mut Printer<'_>, pass: &Pass<'_>, settled: &Settled) {
    let group = settled.group;
    let lane = if group.vector.is_some() { "lane" } else { "0" };
    let accumulations = pass.reductions.iter().map(|&(result, op, operand)| {
        let running = settled.place(result);
        (operand, format!("{running} = {};", binary(op.combiner(), &running, &name(operand))))
    });
    let keeps = pass.keeps.iter().map(|&it| (it, format!("held{}[item][{lane}] = {};", it.0, name(it))));
    let recalls = pass
        .recalls
        .iter()
        .map(|&it| (it, format!("held{}[item][{}]", it.0, printer.lane_of(it, group.vector))));
    let mut part = Part {
        vector: group.vector,
        stores: pass.stores.clone(),
        effects: accumulations.chain(keeps).collect(),
        ..settled.part(printer)
    };
    part.given.extend(recalls);

    let unrolled_loop = |printer: &mut Printer<'_>, unroll, first: &str| {
        printer.unrolled_loop(unroll, part, |printer| {
            emit!(printer, "Index point = {first} + item * Threads::SIZE;");
            printer.line("if (point >= length) continue;");
            printer.unravel("point", &[Role::Inner], group.along());
        })
    };
    if let Some(unroll) = group.unroll {
        return unrolled_loop(printer, unroll, "Threads::member()");
    }
    let unroll =
        if can_unroll(printer.kernel, group.batch() * width(group.vector)) { group.batch() } else { 1 };
    printer.line("#pragma unroll 1");
    let head =
        format!("for (Index first = Threads::member(); first < length; first += {unroll} * Threads::SIZE)");
    printer.block(head, |printer| unrolled_loop(printer, unroll, "first"));
}
