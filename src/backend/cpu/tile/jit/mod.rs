//! A template JIT for [chains](super::chain) on x86-64: the links' instructions end to end, with no dispatch between.
//!
//! Dispatch is much of the time of a chain of cheap links, such as a requantisation. The code takes its addresses
//! and constants from the views, so it serves every chain of the same operations, at any size, and is kept for good.
//!
//! The interpreter runs the rest: with AVX2 the last lanes of a row, chains with a link that has no code, such as `exp`, and
//! everything on other processors or where the system refuses executable memory.

mod emit;
mod encode;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use memmap2::{Mmap, MmapMut};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use self::encode::Assembler;
use super::chain::{Block, Operation, Ready};
use crate::backend::cpu::simd::Simd;
use crate::fork::Mutex;

/// The most chains that a process tries to compile. Each takes a few pages.
const MAX_CHAINS: usize = 1024;

/// Each link's operation, and whether its operand is uniform along the lanes.
pub(super) type Signature = SmallVec<[(Operation, bool); 24]>;

/// Runs the links on a block. Its arguments are their views, the first row and lane, and a bit for each lane of a vector.
#[cfg(target_arch = "x86_64")]
type Function = unsafe extern "sysv64" fn(*const Ready, usize, usize, u32);
#[cfg(not(target_arch = "x86_64"))]
type Function = unsafe extern "C" fn(*const Ready, usize, usize, u32);

/// A chain's machine code.
pub(super) struct Code {
    /// A bit for each link whose operand it takes to be uniform.
    pub uniform: u64,
    /// For each of the blocks, whole and with only some lanes. The latter takes AVX-512's masks.
    functions: [[Option<Function>; 2]; Block::ALL.len()],
    _pages: Mmap,
}

impl Code {
    /// The code of chains with these links, if they can have any.
    pub fn of(links: Signature, simd: Simd) -> Option<&'static Self> {
        type Cache = HashMap<(Signature, Simd), Option<&'static Code>, FxBuildHasher>;
        static CACHE: Mutex<Cache> = Mutex::new(HashMap::with_hasher(FxBuildHasher));

        let (key, mut cache) = ((links, Some(simd).filter(|it| it.is_x86())?), CACHE.lock());
        if cache.len() >= MAX_CHAINS {
            return *cache.get(&key)?;
        }
        *cache.entry(key).or_insert_with_key(|(links, _)| Some(Box::leak(Box::new(Self::new(links, simd)?))))
    }

    fn new(links: &Signature, simd: Simd) -> Option<Self> {
        let mut assembler = Assembler { code: Vec::new(), is_avx512: simd.lanes() == 16 };
        let mut starts = [[None; 2]; _];
        for (block, starts) in Block::ALL.into_iter().zip(&mut starts) {
            for is_partial in [false, true] {
                if !is_partial || block.is_down() && assembler.is_avx512 {
                    starts[usize::from(is_partial)] = Some(assembler.code.len());
                    assembler.function(links, block, is_partial)?;
                }
            }
        }
        // The pages are never writable and executable at once.
        let mut pages = MmapMut::map_anon(assembler.code.len()).ok()?;
        pages.copy_from_slice(&assembler.code);
        let pages = pages.make_exec().ok()?;
        // SAFETY: a function of this type starts there, and lives as long as the pages.
        let function =
            |start: usize| unsafe { std::mem::transmute::<*const u8, Function>(pages[start..].as_ptr()) };
        let uniform = links.iter().rev().fold(0, |bits, link| bits << 1 | u64::from(link.1));
        Some(Self {
            uniform,
            functions: starts.map(|pair| pair.map(|start| start.map(function))),
            _pages: pages,
        })
    }

    #[inline(always)]
    pub fn function(&self, block: Block, is_partial: bool) -> Option<Function> {
        self.functions[block as usize][usize::from(is_partial)]
    }
}
