//! Finds work that touches the same bytes with nothing to order it.
//!
//! Work belongs to a timeline: a stream, or a chain of a graph's nodes. A clock says how much of each
//! timeline is certain to be done. The history holds the work that the host has not yet waited for;
//! new work races with whatever in it lies past the new work's clock and overlaps its bytes.

use std::collections::{BTreeMap, VecDeque};

use super::Handle;
use crate::fault::{Result, fail};
use crate::machine::footprint::Footprint;
use crate::machine::global::FIRST_ADDRESS;

#[derive(Clone, Default)]
pub struct Clock(BTreeMap<Handle, u64>);

impl Clock {
    pub fn merge(&mut self, other: &Self) {
        for (&timeline, &tick) in &other.0 {
            let own = self.0.entry(timeline).or_default();
            *own = tick.max(*own);
        }
    }

    fn tick(&self, timeline: Handle) -> u64 {
        self.0.get(&timeline).copied().unwrap_or(0)
    }
}

struct Access {
    tick: u64,
    name: String,
    footprint: Footprint,
}

/// An asynchronous copy's bytes in page-locked memory, which the host must leave alone until it has
/// waited. A download is stored only then, and an upload's source is then checked to be unchanged.
pub struct Loan {
    pub address: u64,
    pub bytes: Vec<u8>,
    pub is_download: bool,
}

impl Loan {
    fn settle(&self) -> Result {
        // SAFETY: the range was page-locked memory when lent, and freeing such memory settles all loans.
        let host = unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.bytes.len()) };
        if self.is_download {
            host.copy_from_slice(&self.bytes);
        } else if *host != self.bytes {
            fail!(
                LaunchFailed,
                "stream race: the host changed the source of an upload that it had not waited for"
            );
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct History {
    ticks: u64,
    timelines: BTreeMap<Handle, VecDeque<Access>>,
    /// Each loan with the timeline and tick of its copy.
    loans: Vec<(Handle, u64, Loan)>,
}

impl History {
    /// Adds work that comes after `clock`, and moves `clock` past it.
    pub fn add(&mut self, timeline: Handle, clock: &mut Clock, name: String, footprint: Footprint) -> Result {
        for (&other, accesses) in &self.timelines {
            let known = clock.tick(other);
            for earlier in accesses.iter().rev().take_while(|access| access.tick > known) {
                let conflicts = [
                    (&footprint.written, "writes", &earlier.footprint.written, "writes"),
                    (&footprint.written, "writes", &earlier.footprint.read, "reads"),
                    (&footprint.read, "reads", &earlier.footprint.written, "writes"),
                ];
                for (own, verb, theirs, their_verb) in conflicts {
                    if let Some(address) = own.first_shared(theirs) {
                        let place = if address < FIRST_ADDRESS { "host" } else { "device" };
                        fail!(
                            LaunchFailed,
                            "stream race: {name} {verb} {place} address {address:#x}, which {} {their_verb} in \
                             another stream or graph branch, with no event between them",
                            earlier.name
                        );
                    }
                }
            }
        }
        self.ticks += 1;
        self.timelines.entry(timeline).or_default().push_back(Access { tick: self.ticks, name, footprint });
        clock.0.retain(|timeline, _| self.timelines.contains_key(timeline));
        clock.0.insert(timeline, self.ticks);
        Ok(())
    }

    /// Notes a loan for the work that is about to be added.
    pub fn lend(&mut self, timeline: Handle, loan: Loan) {
        self.loans.push((timeline, self.ticks + 1, loan));
    }

    /// Settles the loans that a later copy of host bytes depends on or overwrites.
    pub fn settle_overlapping(&mut self, address: u64, size: usize) -> Result {
        self.settle(|_, _, loan| {
            loan.address < address + size as u64 && address < loan.address + loan.bytes.len() as u64
        })
    }

    fn settle(&mut self, is_due: impl Fn(Handle, u64, &Loan) -> bool) -> Result {
        let due = self.loans.extract_if(.., |(timeline, tick, loan)| is_due(*timeline, *tick, loan));
        due.collect::<Vec<_>>().iter().try_for_each(|(.., loan)| loan.settle())
    }

    /// Forgets the work before `clock`, which the host has waited for.
    pub fn finish(&mut self, clock: &Clock) -> Result {
        self.timelines.retain(|&timeline, accesses| {
            accesses.drain(..accesses.partition_point(|access| access.tick <= clock.tick(timeline)));
            !accesses.is_empty()
        });
        self.settle(|timeline, tick, _| tick <= clock.tick(timeline))
    }

    pub fn finish_all(&mut self) -> Result {
        self.timelines.clear();
        self.settle(|_, _, _| true)
    }
}
