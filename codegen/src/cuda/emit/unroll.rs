//! Prints an unrolled loop over a thread's items, with the loads of all items issued before any is used.
//!
//! The compiler does not move a load across a branch, and bounds checks, divisions and maths functions all
//! branch. Left to it, a thread would wait out the latency of memory once for each item.

use std::cmp::Reverse;

use super::body::{Part, name};
use super::printer::{Printer, emit};
use crate::cuda::vector::{footprint, loads, width};
use crate::ir::{Access, Kernel, Op, Value};

/// The maximum number of instructions in an unrolled body.
const UNROLLED_INSTRUCTIONS: i64 = 4096;
/// The maximum number of registers that hold values loaded ahead.
const FETCHED_REGISTERS: i64 = 64;

/// Whether the body is short enough to be repeated for this many points.
pub(crate) fn can_unroll(kernel: &Kernel, points: i64) -> bool {
    points * kernel.body.len() as i64 <= UNROLLED_INSTRUCTIONS
}

impl<'k> Printer<'k> {
    /// Evaluates `part` for `unroll` items. `locate` defines the axes from `item`, or skips the item.
    pub fn unrolled_loop(&mut self, unroll: i64, mut part: Part<'_>, locate: impl Fn(&mut Self)) {
        let fetches = if unroll > 1 { self.load_ahead(unroll, &mut part) } else { Vec::new() };
        if fetches.is_empty() {
            return self.for_each_item(unroll, &locate, |printer| printer.evaluate(part));
        }
        self.scope(|printer| {
            for &(value, source, width) in &fetches {
                let dtype = printer.kernel.buffers[source.buffer].dtype;
                emit!(printer, "Fetched<{dtype}, {width}> fetched{}[{unroll}] = {{}};", value.0);
            }
            printer.for_each_item(unroll, &locate, |printer| printer.fetch(&fetches, part.defined));
            printer.for_each_item(unroll, &locate, |printer| printer.evaluate(part));
        });
    }

    fn for_each_item(&mut self, unroll: i64, locate: impl Fn(&mut Self), inside: impl FnOnce(&mut Self)) {
        self.line("#pragma unroll");
        self.block(format_args!("for (int item = 0; item < {unroll}; ++item)"), |printer| {
            locate(printer);
            inside(printer);
        });
    }

    /// Picks the loads to issue ahead, the largest operands first, and gives `part` their values.
    fn load_ahead(&self, unroll: i64, part: &mut Part<'_>) -> Vec<(Value, &'k Access, i64)> {
        let kernel = self.kernel;
        let mut candidates: Vec<_> = loads(kernel).rev().collect();
        candidates.sort_by_cached_key(|(_, source)| Reverse(footprint(kernel, &self.variation, source)));
        let (mut fetches, mut computed, mut free) = (Vec::new(), part.computed(kernel), FETCHED_REGISTERS);
        for (value, source) in candidates {
            let width = if self.varies(value, part.vector) { width(part.vector) } else { 1 };
            let registers = unroll * (width * kernel.buffers[source.buffer].dtype.size() as i64 / 4).max(1);
            if registers > free || !computed.contains(&value) {
                continue;
            }
            let inputs = kernel.needed(kernel.body[value.0].op.operands(), |it| part.defined.contains(&it));
            let is_late = |&input: &Value| self.varies(input, part.vector) || part.given.contains_key(&input);
            if (width == 1 || self.is_whole(source, part.vector)) && !inputs.iter().any(is_late) {
                let lane = self.lane_of(value, part.vector);
                part.given.insert(value, format!("widen(fetched{}[item][{lane}])", value.0));
                fetches.push((value, source, width));
                (computed, free) = (part.computed(kernel), free - registers);
            }
        }
        fetches.sort_by_key(|fetch| fetch.0);
        fetches
    }

    fn fetch(&mut self, fetches: &[(Value, &Access, i64)], defined: &[Value]) {
        let kernel = self.kernel;
        let operands = fetches.iter().flat_map(|fetch| kernel.body[fetch.0.0].op.operands());
        for value in kernel.needed(operands, |value| defined.contains(&value)) {
            self.define(value, None, None);
        }
        for &(value, source, _) in fetches {
            let condition = match kernel.body[value.0].op {
                Op::Load { guard: Some(guard), .. } => format!("if ({}) ", name(guard)),
                _ => String::new(),
            };
            emit!(self, "{condition}fetched{}[item].fetch({});", value.0, self.address(source));
        }
    }
}
