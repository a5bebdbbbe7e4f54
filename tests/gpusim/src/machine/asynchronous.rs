//! Work that a warp has started and not yet waited for.

use super::block::Block;
use super::memory::{Data, Request};
use super::warp::{Mask, Warp, lanes, lanes_where};
use crate::fault::Result;

/// One `cp.async` of a warp.
struct Copy {
    /// The mask shrinks to the lanes that have not waited yet.
    destination: Request,
    /// The commit group that the copy belongs to in each lane.
    groups: [u32; 32],
    /// What is still to be stored, when work completes late.
    data: Option<Data>,
}

#[derive(Default)]
pub struct InFlight {
    copies: Vec<Copy>,
    /// How many groups of copies each lane has committed.
    copy_groups: [u32; 32],
}

impl InFlight {
    pub fn commit_copies(&mut self, mask: Mask) {
        lanes(mask).for_each(|lane| self.copy_groups[lane] += 1);
    }

    pub fn check_finished(&self) -> Result {
        Ok(())
    }
}

impl Block<'_> {
    pub fn start_copy(&mut self, warp: &mut Warp, destination: Request, data: Data) -> Result {
        destination.check_alignment(destination.size)?;
        self.count(&destination, true);
        for lane in lanes(destination.mask) {
            self.shared.begin_write(32 * warp.index + lane, destination.offset(lane), destination.size)?;
        }
        let is_late = self.launch.settings.late;
        if !is_late {
            self.deposit(&destination, destination.mask, &data);
        }
        let groups = warp.in_flight.copy_groups;
        warp.in_flight.copies.push(Copy { destination, groups, data: is_late.then_some(data) });
        Ok(())
    }

    /// Completes the lanes' committed copies, but for their `spared` latest groups.
    pub fn wait_for_copies(&mut self, warp: &mut Warp, mask: Mask, spared: u32) {
        let InFlight { copies, copy_groups, .. } = &mut warp.in_flight;
        copies.retain_mut(|Copy { destination, groups, data }| {
            let done =
                mask & destination.mask & lanes_where(|lane| groups[lane] + spared < copy_groups[lane]);
            if let Some(data) = data {
                self.deposit(destination, done, data);
            }
            for lane in lanes(done) {
                self.shared.end_write(32 * warp.index + lane, destination.offset(lane), destination.size);
            }
            destination.mask &= !done;
            destination.mask != 0
        });
    }

    fn deposit(&mut self, destination: &Request, mask: Mask, data: &Data) {
        for lane in lanes(mask) {
            let size = destination.size;
            self.shared.bytes[destination.offset(lane)..][..size].copy_from_slice(&data[lane][..size]);
        }
    }
}
