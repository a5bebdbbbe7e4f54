//! Host memory, aligned for the widest vector loads, and a bounded pool that saves a warm run from
//! asking the system for it.

use std::collections::VecDeque;

use memmap2::MmapMut;

use super::accounting::{Accounting, Charge};
use crate::error::{Result, error};
use crate::fork::Mutex;

/// Blocks from this size on are mapped, so that they go back to the system when freed.
const LARGE: usize = 256 << 10;
pub(super) const HUGE_PAGE: usize = 2 << 20;
/// Limits on what the pool holds. A training step that is not in place frees three blocks for each parameter at once.
const POOL_BLOCKS: usize = 1024;
const POOL_BYTES: usize = 256 << 20;
/// How many evictions it remembers.
const GHOSTS: usize = 64;

static POOL: Mutex<Pool> = Mutex::new(Pool::EMPTY);

struct Pool {
    /// Blocks that nobody is using, oldest first, and their total size.
    blocks: VecDeque<Block>,
    bytes: usize,
    /// The sizes of blocks that were freed to make room, as in the ghost list of an ARC cache.
    ghosts: VecDeque<usize>,
}

impl Pool {
    const EMPTY: Self = Self { blocks: VecDeque::new(), bytes: 0, ghosts: VecDeque::new() };

    fn remove(&mut self, index: usize) -> Option<Block> {
        self.blocks.remove(index).inspect(|block| self.bytes -= block.bytes().len())
    }

    /// A block that wastes little. If there is none, the pool frees as much as it can of the same amount, so that it adds
    /// little to the process's peak. But not if a ghost would have fitted: runs would then evict each other's for good.
    fn take(&mut self, len: usize) -> Option<Block> {
        let fits = len..=Block::size_for(len).saturating_add(len / 4 + 64);
        if let Some(found) = self.blocks.iter().rposition(|block| fits.contains(&block.bytes().len())) {
            return self.remove(found);
        }
        let ghost =
            self.ghosts.iter().position(|size| fits.contains(size)).and_then(|it| self.ghosts.remove(it));
        let mut wanted = if len < LARGE || ghost.is_some() { 0 } else { len };
        while wanted > 0 {
            let large = self.blocks.iter().position(|block| matches!(block, Block::Large(_)));
            let size = self.remove(large.unwrap_or(0))?.bytes().len();
            if large.is_some() {
                self.ghosts.truncate(GHOSTS - 1);
                self.ghosts.push_front(size);
            }
            wanted = wanted.saturating_sub(size);
        }
        None
    }

    fn give_back(&mut self, block: Block) {
        self.bytes += block.bytes().len();
        self.blocks.push_back(block);
        while self.blocks.len() > POOL_BLOCKS || self.bytes > POOL_BYTES {
            self.remove(0);
        }
    }
}

pub(super) static ACCOUNTING: Accounting = Accounting::new();

pub(super) fn idle_bytes() -> usize {
    POOL.lock().bytes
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
        Self::charged(len, || {
            let idle = POOL.lock().take(len);
            idle.or_else(|| Block::new(len))
        })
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
        *POOL.lock() = Pool::EMPTY;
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
        if self.block.bytes().len() <= POOL_BYTES {
            POOL.lock().give_back(std::mem::replace(&mut self.block, Block::Small(Vec::new())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_that_take_turns_both_stay_in_the_pool() {
        let mut pool = Pool::EMPTY;
        let hits = [1, 3, 1, 3, 1, 3].map(|units| {
            let idle = pool.take(units * LARGE);
            let is_hit = idle.is_some();
            pool.give_back(idle.or_else(|| Block::new(units * LARGE)).unwrap());
            is_hit
        });
        assert_eq!((hits, pool.bytes), ([false, false, false, true, true, true], 4 * LARGE));
    }

    #[test]
    fn small_blocks_make_room_for_a_large_one() {
        let mut pool = Pool::EMPTY;
        (0..10).for_each(|_| pool.give_back(Block::new(LARGE / 2).unwrap()));
        assert!(pool.take(4 * LARGE).is_none());
        assert_eq!(pool.bytes, LARGE);
    }
}
