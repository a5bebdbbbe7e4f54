//! A warp's loads, stores and atomic updates, in any state space.

use std::sync::{Mutex, PoisonError};

use super::block::Block;
use super::races::Use;
use super::warp::{Mask, Warp, each_lane, lanes, lanes_where};
use super::{LOCAL_WINDOW, PARAMETER_WINDOW, SHARED_WINDOW};
use crate::fault::{Result, ensure, fail};
use crate::ptx::Space;

/// Up to 16 bytes for each lane.
pub type Data = [[u8; 16]; 32];

/// What a warp asks of memory in one instruction.
pub struct Request {
    pub space: Space,
    pub addresses: [u64; 32],
    pub mask: Mask,
    pub size: usize,
}

impl Request {
    pub fn check_alignment(&self, alignment: usize) -> Result {
        let misaligned = self.mask & lanes_where(|lane| self.addresses[lane] & (alignment as u64 - 1) != 0);
        match lanes(misaligned).next() {
            None => Ok(()),
            Some(lane) => {
                let address = self.addresses[lane];
                fail!(
                    MisalignedAddress,
                    "misaligned: lane {lane} needs {alignment}-byte alignment at {address:#x}"
                )
            }
        }
    }

    /// Calls `serve` for the lanes of each state space that the addresses fall in.
    fn by_space(&self, mut serve: impl FnMut(&Self) -> Result) -> Result {
        self.check_alignment(self.size)?;
        if self.space != Space::Generic {
            return serve(self);
        }
        let mut rest = self.mask;
        let windows = [
            (Space::Shared, SHARED_WINDOW),
            (Space::Local, LOCAL_WINDOW),
            (Space::Parameter, PARAMETER_WINDOW),
        ];
        for (space, window) in windows {
            let mask = rest & lanes_where(|lane| self.addresses[lane] >> 32 == window >> 32);
            if mask != 0 {
                rest &= !mask;
                serve(&Self { space, mask, addresses: each_lane(|lane| self.offset(lane) as u64), ..*self })?;
            }
        }
        serve(&Self { space: Space::Global, mask: rest, ..*self })
    }

    /// A lane's address within a window, where arithmetic wraps at 32 bits.
    #[inline(always)]
    pub fn offset(&self, lane: usize) -> usize {
        self.addresses[lane] as u32 as usize
    }
}

fn check_bounds(space: &str, offset: usize, size: usize, limit: usize) -> Result {
    ensure!(
        offset + size <= limit,
        IllegalAddress,
        "out of bounds: {size} bytes at {offset} of {limit} {space} bytes"
    );
    Ok(())
}

impl<'a> Block<'a> {
    pub fn parameter(&self, offset: usize, size: usize) -> Result<&'a [u8]> {
        check_bounds("parameter", offset, size, self.launch.parameters.len())?;
        Ok(&self.launch.parameters[offset..][..size])
    }

    pub fn load(&mut self, warp: &mut Warp, request: &Request, data: &mut Data) -> Result {
        self.transfer::<false>(warp, request, data)
    }

    pub fn store(&mut self, warp: &mut Warp, request: &Request, data: &mut Data) -> Result {
        self.transfer::<true>(warp, request, data)
    }

    fn transfer<const STORES: bool>(
        &mut self,
        warp: &mut Warp,
        request: &Request,
        data: &mut Data,
    ) -> Result {
        request.by_space(|request| {
            let is_safe = !warp.is_early || request.space != Space::Global || request.mask == 0;
            ensure!(
                is_safe,
                LaunchFailed,
                "missing wait: global memory is used before `griddepcontrol.wait`"
            );
            self.count(request, STORES);
            self.check_races(warp, request, if STORES { Use::Write(data) } else { Use::Read })?;
            match request.size {
                1 => self.transfer_sized::<STORES, 1>(warp, request, data),
                2 => self.transfer_sized::<STORES, 2>(warp, request, data),
                4 => self.transfer_sized::<STORES, 4>(warp, request, data),
                8 => self.transfer_sized::<STORES, 8>(warp, request, data),
                _ => self.transfer_sized::<STORES, 16>(warp, request, data),
            }
        })
    }

    /// The request must be aligned.
    #[inline(always)]
    pub fn check_races(&mut self, warp: &Warp, request: &Request, usage: Use) -> Result {
        match &mut self.races {
            Some(races) if request.space == Space::Global => {
                races.check(&self.shared, warp.index, request, usage)
            }
            _ => Ok(()),
        }
    }

    #[inline(never)]
    fn transfer_sized<const STORES: bool, const SIZE: usize>(
        &mut self,
        warp: &mut Warp,
        request: &Request,
        data: &mut Data,
    ) -> Result {
        let (first_thread, local_bytes) = (32 * warp.index, self.launch.kernel.local_bytes);
        for lane in lanes(request.mask) {
            let (value, offset) = (&mut data[lane][..SIZE], request.offset(lane));
            match request.space {
                Space::Shared if STORES => self.shared.store(first_thread + lane, offset, value)?,
                Space::Shared => {
                    value.copy_from_slice(self.shared.load::<SIZE>(first_thread + lane, offset)?)
                }
                Space::Global | Space::Generic if STORES => {
                    self.global.store(request.addresses[lane], value)?
                }
                Space::Global | Space::Generic => self.global.load(request.addresses[lane], value)?,
                Space::Parameter if STORES => fail!(IllegalAddress, "a kernel's parameters are read-only"),
                Space::Parameter => value.copy_from_slice(self.parameter(offset, SIZE)?),
                Space::Local => {
                    check_bounds("local", offset, SIZE, local_bytes)?;
                    let place = &mut warp.local[lane * local_bytes + offset..][..SIZE];
                    if STORES { place.copy_from_slice(value) } else { value.copy_from_slice(place) }
                }
            }
        }
        Ok(())
    }

    /// Replaces each lane's value with `change(lane, value)`, and returns the old values.
    pub fn update(
        &mut self,
        warp: &Warp,
        request: &Request,
        change: impl Fn(usize, u64) -> u64,
    ) -> Result<[u64; 32]> {
        static ATOMICS: Mutex<()> = Mutex::new(());
        let _exclusive = ATOMICS.lock().unwrap_or_else(PoisonError::into_inner);
        let mut old = [[0; 8]; 32];
        request.by_space(|request| {
            self.count(request, true);
            for lane in lanes(request.mask) {
                let (old, size) = (&mut old[lane], request.size);
                let new = |old: &[u8; 8]| change(lane, u64::from_le_bytes(*old)).to_le_bytes();
                match request.space {
                    Space::Shared => {
                        let place = self.shared.update(32 * warp.index + lane, request.offset(lane), size)?;
                        old[..size].copy_from_slice(place);
                        place.copy_from_slice(&new(old)[..size]);
                    }
                    Space::Global => {
                        self.global.load(request.addresses[lane], &mut old[..size])?;
                        self.global.store(request.addresses[lane], &new(old)[..size])?;
                    }
                    space => fail!(IllegalAddress, "an atomic cannot address the {space:?} space"),
                }
            }
            Ok(())
        })?;
        Ok(old.map(u64::from_le_bytes))
    }

    #[inline(always)]
    pub fn count(&mut self, request: &Request, stores: bool) {
        if self.launch.settings.counters.is_some() {
            self.counters.count(request, stores);
        }
    }
}
