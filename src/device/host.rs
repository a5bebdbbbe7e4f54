//! Host memory, aligned for the widest vector loads, and a bounded pool that saves a warm run from
//! asking the system for it.

use memmap2::MmapMut;

use super::accounting::{Accounting, Charge};
use crate::error::{Result, error};
use crate::fork::Mutex;

/// Blocks from this size on are mapped, so that they go back to the system when freed.
const LARGE: usize = 256 << 10;
pub(super) const HUGE_PAGE: usize = 2 << 20;
/// Limits on what the pool holds.
const POOL_BLOCKS: usize = 32;
const POOL_BYTES: usize = 256 << 20;

/// Blocks that nobody is using, oldest first.
static POOL: Mutex<Vec<Block>> = Mutex::new(Vec::new());

pub(super) static ACCOUNTING: Accounting = Accounting::new();

pub(super) fn idle_bytes() -> usize {
    POOL.lock().iter().map(|block| block.bytes().len()).sum()
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

// SAFETY: it is 64 bytes with no padding, and any values of them are valid.
unsafe impl bytemuck::Zeroable for CacheLine {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for CacheLine {}

enum Block {
    Small(Vec<CacheLine>),
    Large(MmapMut),
}

impl Block {
    /// The system aligns a mapping for huge pages only if it is a whole number of them.
    fn size_for(len: usize) -> usize {
        len.checked_next_multiple_of(if len >= HUGE_PAGE { HUGE_PAGE } else { 64 }).unwrap_or(len)
    }

    fn new(len: usize) -> Option<Self> {
        if len < LARGE {
            return Some(Self::Small(vec![CacheLine([0; 64]); len.div_ceil(64).max(1)]));
        }
        let map = MmapMut::map_anon(Self::size_for(len)).ok()?;
        // Weights stream through the cache faster from huge pages. A system that has none ignores the advice.
        // A huge page is resident as a whole, so the last is one only if that adds at most a thirty-second.
        #[cfg(all(target_os = "linux", not(miri)))]
        let _ = map.advise_range(
            memmap2::Advice::HugePage,
            0,
            map.len().min(len + len / 32) / HUGE_PAGE * HUGE_PAGE,
        );
        Some(Self::Large(map))
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Small(lines) => bytemuck::cast_slice(lines),
            Self::Large(map) => map,
        }
    }

    /// A block of the pool that wastes little, or else a new one. To make that, the pool first frees as
    /// much as it can of the same amount, so that it adds little to the process's peak.
    fn take(len: usize) -> Option<Self> {
        let mut pool = POOL.lock();
        let fits = |block: &Self| {
            (len..=Self::size_for(len).saturating_add(len / 4 + 64)).contains(&block.bytes().len())
        };
        if let Some(found) = pool.iter().rposition(fits) {
            return Some(pool.remove(found));
        }
        let mut wanted = if len < LARGE { 0 } else { len };
        pool.retain(|block| {
            let is_kept = wanted == 0 || matches!(block, Self::Small(_));
            wanted = wanted.saturating_sub(if is_kept { 0 } else { block.bytes().len() });
            is_kept
        });
        drop(pool);
        Self::new(len)
    }

    fn give_back(self) {
        if self.bytes().len() > POOL_BYTES {
            return;
        }
        let mut pool = POOL.lock();
        pool.push(self);
        while pool.len() > POOL_BLOCKS
            || pool.iter().map(|block| block.bytes().len()).sum::<usize>() > POOL_BYTES
        {
            pool.remove(0);
        }
    }
}

/// An owned run of initialised bytes that starts on a cache line.
pub(crate) struct HostMemory {
    block: Block,
    len: usize,
    _charge: Charge,
}

impl HostMemory {
    /// `len` bytes whose contents are unspecified.
    pub fn allocate(len: usize) -> Result<Self> {
        Self::charged(len, || Block::take(len))
    }

    /// `len` zeros. Many of them take no memory, and no time, until they are written, as befits a KV cache.
    pub fn zeros(len: usize) -> Result<Self> {
        let new = || match len < LARGE {
            true => Block::new(len),
            false => MmapMut::map_anon(len).ok().map(Block::Large),
        };
        Self::charged(len, new)
    }

    fn charged(len: usize, block: impl FnOnce() -> Option<Block>) -> Result<Self> {
        let failure = || error!(OutOfMemory, "could not allocate {len} bytes of host memory");
        let (block, _charge) = ACCOUNTING.charge(len, || block().ok_or_else(failure))?;
        Ok(Self { block, len, _charge })
    }

    /// Frees the blocks that nobody is using.
    pub fn empty_pool() {
        POOL.lock().clear();
    }

    pub fn bytes(&self) -> &[u8] {
        &self.block.bytes()[..self.len]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let bytes: &mut [u8] = match &mut self.block {
            Block::Small(lines) => bytemuck::cast_slice_mut(lines),
            Block::Large(map) => map,
        };
        &mut bytes[..self.len]
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        std::mem::replace(&mut self.block, Block::Small(Vec::new())).give_back();
    }
}
