//! The last steps in making a [`Program`]: SIMD operations are joined into chains, and values get registers.

use std::cmp::Reverse;

use super::builder::{Instruction, SlotInfo};
use super::chain::{Block, Chain, Link, MAX_LINKS, Operation};
use super::jit::Code;
use super::program::{Program, Slot, Span, Step, Storage};
use super::{Builder, Class};
use crate::backend::cpu::Scratch;

/// A shorter chain has too little dispatch to be worth [machine code](super::jit).
const MIN_COMPILED_LINKS: usize = 4;

/// A SIMD operation: `out = operation(first, second)`. With no operation it is a copy.
#[derive(Clone, Copy)]
pub(super) struct Simple {
    pub operation: Option<Operation>,
    pub out: Slot,
    pub first: Slot,
    pub second: Option<Slot>,
    pub span: Span,
}

impl Simple {
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        [self.out, self.first].into_iter().chain(self.second)
    }
}

impl Builder<'_> {
    pub fn finish(mut self) -> Program {
        let mut mentions = vec![0_usize; self.info.len()];
        self.sequences.iter().flatten().flat_map(Instruction::slots).for_each(|slot| mentions[slot.0] += 1);
        // A temporary that is written once and read once.
        let is_single_use = |slot: Slot| {
            let SlotInfo { layout, kept, .. } = self.info[slot.0];
            mentions[slot.0] == 2 && !kept && matches!(layout.storage, Storage::Register(_))
        };
        let mut sequences: Vec<_> =
            self.sequences.drain(..).map(|sequence| join(sequence, is_single_use)).collect();
        sequences.last_mut().into_iter().for_each(|steps| spread(steps, &self.ahead));
        for step in sequences.iter_mut().flatten() {
            if let Step::Chain { links, code, span } = step
                && links.len() >= MIN_COMPILED_LINKS
                && span.width > 1
                && span.rows.saturating_mul(span.width) >= Block::Narrow.vectors() * self.simd.lanes()
            {
                let link = |&(operation, slot): &Link| (operation, self.info[slot.0].layout.lane == 0);
                *code = Code::of(links.iter().map(link).collect(), self.simd);
            }
        }
        let register_bytes = allocate(&sequences, &mut self.info);
        let layouts = self.info.iter().map(|info| info.layout).collect();
        Program {
            layouts,
            sequences,
            register_bytes,
            axes: self.kernel.axes.len(),
            chain: self.simd.compiled::<Chain>(),
        }
    }
}

/// Gathers SIMD operations of one span into chains. Other steps move ahead of the open chain where they can.
fn join(instructions: Vec<Instruction>, is_single_use: impl Fn(Slot) -> bool + Copy) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut open: Vec<Simple> = Vec::new();
    for instruction in instructions {
        let (span, slots) = (open.first().map(|first| first.span), instruction.slots());
        let ends_chain = match &instruction {
            Instruction::Simple(simple) if Some(simple.span) == span => 3 * open.len() == MAX_LINKS,
            Instruction::Simple(simple) if span.is_none_or(|span| span.union(simple.span) != span) => true,
            // The first of an instruction's slots is the one that it writes.
            _ => {
                open.iter().any(|link| slots.contains(&link.out) || link.slots().any(|slot| slot == slots[0]))
            }
        };
        if ends_chain {
            steps.extend(chain(&std::mem::take(&mut open), is_single_use));
        }
        match instruction {
            Instruction::Simple(simple) if open.is_empty() || Some(simple.span) == span => open.push(simple),
            Instruction::Simple(simple) => steps.extend(chain(&[simple], is_single_use)),
            Instruction::Step(step) => steps.push(step),
        }
    }
    steps.extend(chain(&open, is_single_use));
    steps
}

/// The chain of some operations, each of which takes up to three links.
fn chain(operations: &[Simple], is_single_use: impl Fn(Slot) -> bool) -> Option<Step> {
    let mut links: Vec<Link> = Vec::new();
    let mut held = None;
    for &Simple { mut operation, out, mut first, mut second, .. } in operations {
        if let Some(other) = second.filter(|&other| Some(other) == held) {
            (operation, first, second) = (operation.map(Operation::mirrored), other, Some(first));
        }
        if held != Some(first) {
            links.push((operation.take_if(|it| it.widens()).unwrap_or(Operation::Load), first));
        } else if is_single_use(first) {
            links.pop();
        }
        let narrowing = operation.take_if(|it| it.narrows());
        links.extend(operation.map(|operation| (operation, second.unwrap_or(Builder::ZERO))));
        links.push((narrowing.unwrap_or(Operation::Store), out));
        held = Some(if narrowing.is_some() { first } else { out });
    }
    Some(Step::Chain { links, code: None, span: operations.first()?.span })
}

/// Shares out prefetches among the chains that cover the whole tile, those that take longest first.
fn spread(steps: &mut [Step], ahead: &[(Slot, Span)]) {
    let mut chains: Vec<_> = steps
        .iter_mut()
        .filter_map(|step| match step {
            Step::Chain { links, span, .. } if ahead.iter().all(|(_, other)| other == span) => Some(links),
            _ => None,
        })
        .collect();
    chains.sort_by_key(|links| Reverse(links.iter().map(|(operation, _)| operation.cost()).sum::<usize>()));
    for (chain, (number, &(slot, _))) in (0..chains.len()).cycle().zip(ahead.iter().enumerate()) {
        if chains[chain].len() < MAX_LINKS {
            // Apart from one another, so that the requests do not come in bursts.
            let at = chains[chain].len() * number / ahead.len();
            chains[chain].insert(at, (Operation::Prefetch, slot));
        }
    }
}

/// Gives each value a register, and returns their bytes. One that lives within a single sequence hands
/// its register on after its last use.
fn allocate(sequences: &[Vec<Step>], info: &mut [SlotInfo]) -> usize {
    let steps = || {
        let sequences = sequences.iter().enumerate();
        sequences.flat_map(|(sequence, steps)| steps.iter().map(move |step| (sequence, step))).enumerate()
    };
    // For each slot: the first sequence to touch it, and the last step if no other sequence does.
    let mut lives: Vec<Option<(usize, Option<usize>)>> = vec![None; info.len()];
    for (time, (sequence, step)) in steps() {
        for slot in step.slots() {
            let first = lives[slot.0].map_or(sequence, |(first, _)| first);
            lives[slot.0] = Some((first, (first == sequence && !info[slot.0].kept).then_some(time)));
        }
    }
    let mut placed = vec![false; info.len()];
    let mut free: Vec<(usize, usize)> = Vec::new();
    let mut total = 0;
    for (time, (_, step)) in steps() {
        let mut released = Vec::new();
        for slot in step.slots() {
            let SlotInfo { dtype, span, layout, .. } = &mut info[slot.0];
            let Storage::Register(offset) = &mut layout.storage else { continue };
            let bytes = Scratch::bytes::<u8>(
                span.rows.saturating_mul(span.width).saturating_mul(Class::of(*dtype).size()),
            );
            let last = lives[slot.0].and_then(|(_, last)| last);
            if !std::mem::replace(&mut placed[slot.0], true) {
                let reusable = free.iter().rposition(|&(_, size)| size == bytes && last.is_some());
                *offset = reusable.map_or(total, |found| free.remove(found).0);
                total = total.max(offset.saturating_add(bytes));
            }
            if last == Some(time) && !released.contains(&(*offset, bytes)) {
                released.push((*offset, bytes));
            }
        }
        free.append(&mut released);
    }
    total
}
