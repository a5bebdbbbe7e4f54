//! A thread block: what its warps share, its barriers, and the turns that its warps take.

use std::collections::BTreeMap;

use super::bulk::MemoryBarrier;
use super::counters::Counters;
use super::global::Global;
use super::races::Races;
use super::shared::{Clock, Shared};
use super::warp::{Mask, Warp, lanes};
use super::{Launch, position};
use crate::fault::{Result, ensure, fail};

/// How many threads came to a barrier, and for how many of them its predicate held.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub threads: u32,
    pub votes: u32,
}

#[derive(Default)]
struct Barrier {
    /// Masks of warps: those that have arrived, those of them that wait, and those free to go on.
    arrived: u32,
    waiting: u32,
    released: u32,
    tally: Tally,
    clock: Clock,
}

pub struct Block<'a> {
    pub launch: &'a Launch<'a>,
    pub position: [u32; 3],
    pub shared: Shared,
    pub global: Global<'a>,
    /// If they are looked for.
    pub races: Option<Races>,
    pub counters: Counters,
    /// The `mbarrier` objects, by address.
    pub memory_barriers: BTreeMap<usize, MemoryBarrier>,
    /// What `%globaltimer` reads. Only a wait that runs out advances it.
    pub nanoseconds: u64,
    /// No warp could go on in the last round, so waits that have a time limit run out in this one.
    pub is_idle: bool,
    barriers: [Barrier; 16],
    /// What each warp learns from the barrier that released it.
    tallies: [Tally; 32],
    /// The warps that have not exited.
    live: u32,
    /// Counts arrivals and releases, which are progress although no instruction ends.
    barrier_events: u64,
}

impl<'a> Block<'a> {
    pub fn new(launch: &'a Launch<'a>) -> Self {
        let Launch { kernel, geometry, .. } = launch;
        let shared_bytes = kernel.shared_bytes + geometry.dynamic_shared_bytes as usize;
        Self {
            launch,
            position: [0; 3],
            shared: Shared::new(shared_bytes, kernel.shared_grain, geometry.threads().div_ceil(32) as usize),
            global: Global::new(launch.heap),
            races: launch.settings.global_races.then(Races::default),
            counters: Counters::default(),
            memory_barriers: BTreeMap::new(),
            nanoseconds: 0,
            is_idle: false,
            barriers: Default::default(),
            tallies: Default::default(),
            live: 0,
            barrier_events: 0,
        }
    }

    pub fn run(&mut self, index: u64, warps: &mut [Warp]) -> Result {
        self.position = position(index, self.launch.geometry.grid);
        self.races.iter_mut().for_each(|races| races.block = index as u32);
        self.shared.clear();
        self.memory_barriers.clear();
        (self.barriers, self.nanoseconds) = Default::default();
        self.live = !0 >> (32 - warps.len());
        warps.iter_mut().for_each(|warp| warp.start(self));
        self.take_turns(warps, index % 2 == 1)
            .map_err(|fault| fault.at(format_args!("block {:?}", self.position)))
    }

    /// Runs each warp as far as it goes, over and over. Half of the blocks go in reverse, so that
    /// nothing passes by relying on one order.
    fn take_turns(&mut self, warps: &mut [Warp], is_reversed: bool) -> Result {
        let steps = |warps: &[Warp]| warps.iter().map(|warp| warp.steps).sum::<u64>();
        while self.live != 0 {
            let before = steps(warps) + self.barrier_events;
            for turn in 0..warps.len() {
                let warp = &mut warps[if is_reversed { warps.len() - 1 - turn } else { turn }];
                warp.run(self)?;
                if warp.live == 0 {
                    self.live &= !(1 << warp.index);
                }
            }
            let is_stuck = steps(warps) + self.barrier_events == before;
            if std::mem::replace(&mut self.is_idle, is_stuck) && is_stuck {
                fail!(LaunchTimeout, "deadlock: {}", self.describe_waits(warps));
            }
        }
        self.counters.instructions += steps(warps);
        // What was in flight has had time to finish if a wait ever ran out.
        warps.iter().filter(|_| self.nanoseconds == 0).try_for_each(|warp| warp.in_flight.check_finished())
    }

    fn describe_waits(&self, warps: &[Warp]) -> String {
        let waits = warps.iter().flat_map(|warp| {
            warp.groups.iter().map(|group| {
                let text = &self.launch.kernel.texts[group.at as usize];
                format!("lanes {:#010x} of warp {} wait at `{text}`", group.mask, warp.index)
            })
        });
        waits.take(8).collect::<Vec<_>>().join("; ")
    }

    /// Brings a warp to a barrier for `threads` threads, or for the whole block. A warp that
    /// `waits` calls this until it returns the barrier's tally.
    pub fn barrier(
        &mut self,
        warp: &Warp,
        id: u32,
        threads: Option<u32>,
        votes: Mask,
        waits: bool,
    ) -> Result<Option<Tally>> {
        ensure!(id < 16, IllegalInstruction, "there is no barrier {id}");
        ensure!(threads.unwrap_or(0).is_multiple_of(32), IllegalInstruction, "a barrier counts whole warps");
        let (barrier, own) = (&mut self.barriers[id as usize], 1 << warp.index);
        if (barrier.waiting | barrier.released) & own == 0 {
            ensure!(barrier.arrived & own == 0, IllegalInstruction, "the warp arrives twice at barrier {id}");
            barrier.arrived |= own;
            barrier.waiting |= if waits { own } else { 0 };
            barrier.tally.threads += warp.live.count_ones();
            barrier.tally.votes += votes.count_ones();
            self.shared.release(warp.index, &mut barrier.clock)?;
            self.barrier_events += 1;
        }
        if barrier.arrived.count_ones() >= threads.map_or(self.live.count_ones(), |threads| threads / 32) {
            for waiter in lanes(barrier.waiting) {
                self.shared.acquire(waiter, &barrier.clock);
                self.tallies[waiter] = barrier.tally;
            }
            if barrier.waiting == self.live {
                self.shared.order_everything();
            }
            *barrier = Barrier { released: barrier.released | barrier.waiting, ..Barrier::default() };
            self.barrier_events += 1;
        }
        let goes_on = !waits || barrier.released & own != 0;
        barrier.released &= !own;
        Ok(goes_on.then_some(self.tallies[warp.index]))
    }
}
