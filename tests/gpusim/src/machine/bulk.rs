//! Hopper's bulk copies, and the barrier objects in shared memory that announce their ends.

use super::block::Block;
use super::shared::{Clock, Kind};
use super::tensor_map::Chunk;
use super::warp::Warp;
use crate::fault::{Result, Status, ensure};

/// The chunks of a bulk load: where each goes in shared memory, and its bytes.
type Load = Vec<(usize, [u8; 16])>;

#[derive(Default)]
pub struct MemoryBarrier {
    expected: u32,
    pending: u32,
    /// Bytes announced, less bytes landed, in this phase.
    transactions: i64,
    phase: u64,
    /// What this phase's arrivals come after, and what the finished phases' do.
    clock: Clock,
    finished_clock: Clock,
    /// Loads that land only once a thread has to wait for them.
    delayed: Vec<Load>,
    /// The chunks that landed in this phase, and in finished ones that no thread has waited for.
    landed: Vec<usize>,
    unclaimed: Vec<usize>,
}

impl MemoryBarrier {
    fn end_phase_if_due(&mut self) {
        if self.pending == 0 && self.transactions == 0 {
            (self.pending, self.phase, self.finished_clock) = (self.expected, self.phase + 1, self.clock);
            self.unclaimed.append(&mut self.landed);
        }
    }

    fn land(&mut self, load: Load, shared: &mut [u8]) {
        self.transactions -= 16 * load.len() as i64;
        for (address, bytes) in load {
            shared[address..][..16].copy_from_slice(&bytes);
            self.landed.push(address);
        }
        self.end_phase_if_due();
    }
}

/// A bulk store that its thread has not waited for.
pub struct Store {
    lane: usize,
    group: u32,
    chunks: Vec<Chunk>,
}

fn no_barrier(address: usize) -> Box<crate::fault::Fault> {
    Status::LaunchFailed.because(format_args!("uninitialised: shared byte {address} holds no mbarrier"))
}

impl Block<'_> {
    pub fn init_barrier(&mut self, thread: usize, address: usize, expected: u32) -> Result {
        ensure!(
            (1..1 << 20).contains(&expected),
            IllegalInstruction,
            "an mbarrier cannot count {expected} arrivals"
        );
        self.shared.store(thread, address, &[0; 8])?;
        self.memory_barriers
            .insert(address, MemoryBarrier { expected, pending: expected, ..MemoryBarrier::default() });
        Ok(())
    }

    pub fn invalidate_barrier(&mut self, thread: usize, address: usize) -> Result {
        self.shared.store(thread, address, &[!0; 8])?;
        self.memory_barriers.remove(&address).map(drop).ok_or_else(|| no_barrier(address))
    }

    /// Announces `bytes` more, then arrives `count` times. Returns the phase that it did so in.
    pub fn arrive(&mut self, thread: usize, address: usize, bytes: u32, count: u32) -> Result<u64> {
        self.shared.update(thread, address, 8)?;
        let barrier = self.memory_barriers.get_mut(&address).ok_or_else(|| no_barrier(address))?;
        ensure!(
            count <= barrier.pending,
            IllegalInstruction,
            "more arrivals than the mbarrier's phase expects"
        );
        self.shared.release(thread / 32, &mut barrier.clock)?;
        barrier.transactions += i64::from(bytes);
        barrier.pending -= count;
        let phase = barrier.phase;
        barrier.end_phase_if_due();
        Ok(phase)
    }

    /// Whether the latest phase of the given parity has ended.
    pub fn try_wait(&mut self, thread: usize, address: usize, parity: u64) -> Result<bool> {
        self.shared.update(thread, address, 8)?;
        let barrier = self.memory_barriers.get_mut(&address).ok_or_else(|| no_barrier(address))?;
        while barrier.phase % 2 == parity {
            if barrier.delayed.is_empty() {
                return Ok(false);
            }
            let load = barrier.delayed.remove(0);
            barrier.land(load, &mut self.shared.bytes);
        }
        self.shared.acquire(thread / 32, &barrier.finished_clock);
        if !barrier.unclaimed.is_empty() {
            // The first thread to wait stands in for the writer, and later ones are ordered after it.
            barrier
                .unclaimed
                .drain(..)
                .for_each(|chunk| self.shared.end_write(thread, chunk, 16, Kind::Asynchronous));
            self.shared.release(thread / 32, &mut barrier.finished_clock)?;
            self.shared.release(thread / 32, &mut barrier.clock)?;
        }
        Ok(true)
    }

    pub fn start_bulk_load(&mut self, thread: usize, chunks: &[Chunk], barrier: usize) -> Result {
        let mut load = Load::new();
        for &Chunk { shared, global, size } in chunks {
            let mut bytes = [0; 16];
            if size > 0 {
                self.global.load(global, &mut bytes[..size])?;
            }
            self.counters.global_load_bytes += size as u64;
            self.shared.begin_write(thread, shared, 16)?;
            load.push((shared, bytes));
        }
        self.shared.update(thread, barrier, 8)?;
        let barrier = self.memory_barriers.get_mut(&barrier).ok_or_else(|| no_barrier(barrier))?;
        if self.launch.settings.late {
            barrier.delayed.push(load)
        } else {
            barrier.land(load, &mut self.shared.bytes)
        }
        Ok(())
    }

    pub fn start_bulk_store(&mut self, warp: &mut Warp, lane: usize, mut chunks: Vec<Chunk>) -> Result {
        chunks.retain(|chunk| chunk.size > 0);
        for chunk in &chunks {
            self.shared.begin_read(32 * warp.index + lane, chunk.shared, chunk.size)?;
            self.counters.global_store_bytes += chunk.size as u64;
        }
        if !self.launch.settings.late {
            self.store_chunks(&chunks)?;
        }
        warp.in_flight.stores.push(Store { lane, group: warp.in_flight.store_groups[lane], chunks });
        Ok(())
    }

    /// Completes a lane's committed bulk stores, but for its `spared` latest groups.
    pub fn wait_for_bulk_stores(&mut self, warp: &mut Warp, lane: usize, spared: u32) -> Result {
        let committed = warp.in_flight.store_groups[lane];
        let is_due = |store: &mut Store| store.lane == lane && store.group + spared < committed;
        for Store { chunks, .. } in warp.in_flight.stores.extract_if(.., is_due) {
            if self.launch.settings.late {
                self.store_chunks(&chunks)?;
            }
            chunks
                .iter()
                .for_each(|chunk| self.shared.end_read(32 * warp.index + lane, chunk.shared, chunk.size));
        }
        Ok(())
    }

    fn store_chunks(&mut self, chunks: &[Chunk]) -> Result {
        chunks.iter().try_for_each(|chunk| {
            self.global.store(chunk.global, &self.shared.bytes[chunk.shared..][..chunk.size])
        })
    }
}
