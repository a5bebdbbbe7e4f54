//! Races in global memory between the threads of one launch.
//!
//! Blocks run one after another here and side by side on a GPU, so a race between them changes no
//! value. Nothing orders two blocks. Within one, the barriers that order shared memory order this too.

use std::collections::HashMap;

use super::memory::{Data, Request};
use super::shared::{Kind, Shared, Stamp, thread_of};
use super::warp::lanes;
use crate::fault::{Result, fail};

/// No access crosses a multiple of this many bytes.
const RUN: usize = 16;
/// Stands for the block of a load through the read-only cache, which no write of the launch may touch.
const READ_ONLY: u32 = u32::MAX;

/// A stamp of zero means no access.
#[derive(Clone, Copy, Default)]
struct Access {
    block: u32,
    stamp: Stamp,
}

#[derive(Clone, Copy, Default)]
struct Byte {
    write: Access,
    value: u8,
    /// Two reads that are not ordered, or one. No write can follow both unless a barrier does.
    reads: [Access; 2],
}

pub enum Use<'a> {
    Read,
    /// `ld.global.nc`.
    ReadOnly,
    Write(&'a Data),
}

#[derive(Default)]
pub struct Races {
    /// The block that is running.
    pub block: u32,
    runs: HashMap<u64, [Byte; RUN]>,
}

impl Races {
    /// Threads may store the same value to the same place at once.
    pub fn check(&mut self, shared: &Shared, warp: usize, request: &Request, usage: Use) -> Result {
        let block = if matches!(usage, Use::ReadOnly) { READ_ONLY } else { self.block };
        for lane in lanes(request.mask) {
            let (thread, address) = (32 * warp + lane, request.addresses[lane]);
            let own = Access { block, stamp: shared.stamp(thread, Kind::Plain) };
            let races = |earlier: &Access| {
                earlier.stamp != 0 && (earlier.block != block || !shared.is_ordered(earlier.stamp, thread))
            };
            let run = self.runs.entry(address / RUN as u64).or_default();
            for (place, byte) in run[address as usize % RUN..][..request.size].iter_mut().enumerate() {
                let mut rival = Some(byte.write).filter(races).map(|write| (write, "written"));
                if let Use::Write(data) = usage {
                    let read = byte.reads.into_iter().find(races).map(|read| (read, "read"));
                    rival = rival.filter(|_| byte.value != data[lane][place]).or(read);
                    (byte.write, byte.value) = (own, data[lane][place]);
                } else {
                    byte.reads[usize::from(races(&byte.reads[0]))] = own;
                }
                let address = address + place as u64;
                match rival {
                    None => {}
                    Some((other, _)) if other.block == READ_ONLY || block == READ_ONLY => fail!(
                        LaunchFailed,
                        "global-memory race: the kernel writes {address:#x}, and reads it with `ld.global.nc`"
                    ),
                    Some((Access { block, stamp }, verb)) => fail!(
                        LaunchFailed,
                        "global-memory race: thread {thread} uses {address:#x}, which was {verb} by thread {} of \
                         block {block}, with no barrier between",
                        thread_of(stamp)
                    ),
                }
            }
        }
        Ok(())
    }
}
