//! Each device's weight store. Weights are kept by their contents, in the layout that kernels read, so programs
//! share them however they came by them: from one graph, from the same tensors, or by folding the same constants.

use std::ops::Range;
use std::sync::{Arc, Weak};

use memmap2::{MmapMut, MmapRaw};
use rustc_hash::FxHashMap;

use super::accounting::Charge;
use super::cuda::{Gpu, GpuMemory};
use super::host::{ACCOUNTING, HUGE_PAGE};
use crate::error::{Result, error};
use crate::fork::Mutex;

/// The pieces of a weight, and the bytes of each, that its fingerprint covers.
const SAMPLES: (usize, usize) = (64, 256);
/// A multiple of every system's page size.
const PAGE: usize = 64 << 10;

/// The live weights, by their GPU, their length and a fingerprint. Of two that have the same key, it has the later.
struct Store<T>(Mutex<FxHashMap<Key, Weak<T>>>);

type Key = (Option<usize>, usize, u32);

static ON_HOST: Store<HostWeight> = Store::new();
static ON_GPUS: Store<GpuMemory> = Store::new();

impl<T> Store<T> {
    const fn new() -> Self {
        Self(Mutex::new(FxHashMap::with_hasher(rustc_hash::FxBuildHasher)))
    }

    /// A live weight that `holds` these bytes, or else a new one.
    fn intern(
        &self,
        gpu: Option<Gpu>,
        bytes: &[u8],
        holds: impl FnOnce(&T) -> Result<bool>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut fingerprint = crc32fast::Hasher::new();
        let pieces = bytes.chunks(SAMPLES.1);
        pieces.clone().step_by(pieces.len() / SAMPLES.0 + 1).for_each(|piece| fingerprint.update(piece));
        let key = (gpu.map(Gpu::ordinal), bytes.len(), fingerprint.finalize());
        let found = self.0.lock().get(&key).and_then(Weak::upgrade);
        if let Some(weight) = found
            && holds(&weight)?
        {
            return Ok(weight);
        }
        let (weight, mut live) = (Arc::new(make()?), self.0.lock());
        if live.len() == live.capacity() {
            live.retain(|_, weight| weight.strong_count() > 0);
        }
        live.insert(key, Arc::downgrade(&weight));
        Ok(weight)
    }
}

/// These bytes on a GPU.
pub(crate) fn weight_on_gpu(gpu: Gpu, bytes: &[u8]) -> Result<Arc<GpuMemory>> {
    let holds = |memory: &GpuMemory| {
        let mut chunk = vec![0; bytes.len().min(HUGE_PAGE)];
        bytes.chunks(HUGE_PAGE).enumerate().try_fold(true, |is_same, (number, wanted)| {
            let got = &mut chunk[..wanted.len()];
            Ok(is_same && memory.read(number * HUGE_PAGE, got).map(|()| got == wanted)?)
        })
    };
    let upload = || {
        let mut memory = GpuMemory::allocate(gpu, bytes.len())?;
        memory.write(0, bytes).map(|()| memory)
    };
    ON_GPUS.intern(Some(gpu), bytes, holds, upload)
}

/// One mapping for the new weights of a program. That suits huge pages, and lets a prefetch run on from one weight
/// into the next. Pages that hold no live weight take no memory.
pub(crate) struct Arena {
    map: Arc<MmapRaw>,
    used: usize,
}

/// A part of an arena, which starts on a cache line and never changes.
pub(crate) struct HostWeight {
    map: Arc<MmapRaw>,
    range: Range<usize>,
    _charge: Charge,
}

impl Arena {
    /// An arena with room for weights of these sizes.
    pub fn new(sizes: impl Iterator<Item = usize>) -> Result<Self> {
        let bytes = sizes.fold(0_usize, |sum, bytes| sum.saturating_add(bytes).saturating_add(64));
        let grain = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let map = bytes.checked_next_multiple_of(grain).and_then(|bytes| MmapMut::map_anon(bytes).ok());
        let map = map.ok_or_else(|| error!(OutOfMemory, "could not allocate {bytes} bytes for weights"))?;
        #[cfg(all(target_os = "linux", not(miri)))]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { map: Arc::new(map.into()), used: 0 })
    }

    /// The weight that `fill` writes at the start of `room` bytes. It returns how many of them it has written.
    pub fn add(
        &mut self,
        room: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Result<Arc<HostWeight>> {
        let start = self.used;
        assert!(room <= self.map.len() - start, "the arena has room for each weight that it was made for");
        // SAFETY: the bytes are within the mapping, and after every part that has been handed out.
        let target = unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(start), room) };
        let (length, _) = ACCOUNTING.charge(room, || fill(target))?;
        let make = || {
            self.used += length.next_multiple_of(64);
            let ((), _charge) = ACCOUNTING.charge(length, || Ok(()))?;
            Ok(HostWeight { map: self.map.clone(), range: start..start + length, _charge })
        };
        ON_HOST.intern(None, &target[..length], |weight| Ok(*weight.bytes() == target[..length]), make)
    }
}

impl HostWeight {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is within the mapping, and nothing writes to it while `self` lives.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(self.range.start), self.range.len()) }
    }
}

/// Gives the system the pages that lie wholly within `range`, which nothing may use again.
fn discard(_map: &MmapRaw, range: Range<usize>) {
    let _pages = range.start.next_multiple_of(PAGE)..range.end / PAGE * PAGE;
    #[cfg(all(unix, not(miri)))]
    if !_pages.is_empty() {
        // SAFETY: the caller was the only one with a use for these bytes.
        _ = unsafe {
            _map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, _pages.start, _pages.len())
        };
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // Weights that turned out to be in the store were written here first. The last huge page stays whole.
        discard(&self.map, self.used.next_multiple_of(HUGE_PAGE)..self.map.len());
    }
}

impl Drop for HostWeight {
    fn drop(&mut self) {
        discard(&self.map, self.range.clone());
    }
}
