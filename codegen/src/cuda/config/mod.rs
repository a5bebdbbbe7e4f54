//! Kernel configurations as plain data: a strategy, the sizes that it suits, and its launch geometry.

mod count;
mod shortlist;
mod strategy;
mod tensor_map;

pub use count::{Count, Limit, Operation};
pub(crate) use shortlist::shortlist;
pub use strategy::TileShape;
pub(crate) use strategy::{
    DepthwiseStrip, Elementwise, RowGroup, Scatter, Strategy, Tile, Transpose, WarpSpecialized,
};
pub use tensor_map::TensorMap;

use crate::cuda::headers::Headers;
use crate::cuda::target::MmaKind;

/// The threads in a block, unless a strategy has a number of its own.
pub(crate) const BLOCK: i64 = 256;

/// One way to run a kernel.
#[derive(Clone, Debug)]
pub struct Config {
    /// The configuration applies to the sizes at which all of these hold.
    pub limits: Vec<Limit>,
    pub geometry: Geometry,
    /// The cost model's estimate of its time in clock cycles, if it is a tiled GEMM.
    pub cycles: Option<Count>,
    pub(crate) strategy: Strategy,
}

/// How a kernel is launched. Grids and blocks have one dimension.
#[derive(Clone, Debug)]
pub struct Geometry {
    /// If this is 0, the launch is skipped.
    pub blocks: Count,
    pub threads: u32,
    /// The dynamic shared memory of each block. More than 48 KiB needs the function's opt-in.
    pub shared_bytes: u32,
    /// How many times in a row the kernel is launched.
    pub passes: u32,
    /// The bytes of scratch memory that each block needs from the first pass to the last.
    pub scratch_per_block: usize,
    /// The occupancy that the kernel's registers must allow, as in `__launch_bounds__`.
    pub blocks_per_sm: u32,
    /// The registers per thread that a kernel with `setmaxnreg` must be compiled with. With fewer, its
    /// consumers would wait for ever for registers that the block does not have.
    pub min_registers: u32,
    /// The kernel has a grid-stride loop over tiles: launch at most `blocks_per_sm` blocks per SM.
    pub is_persistent: bool,
    /// The kernel's last arguments. A kernel that has any has no variant with 64-bit indices.
    pub maps: Vec<TensorMap>,
}

impl Config {
    pub(crate) fn new(strategy: Strategy, blocks: Count, threads: i64) -> Self {
        let geometry = Geometry {
            blocks,
            threads: threads as u32,
            shared_bytes: 0,
            passes: 1,
            scratch_per_block: 0,
            blocks_per_sm: 1,
            min_registers: 0,
            is_persistent: false,
            maps: Vec::new(),
        };
        Self { limits: Vec::new(), geometry, cycles: None, strategy }
    }

    pub fn mma(&self) -> MmaKind {
        self.tile().map_or(MmaKind::Plain, |tile| tile.mma)
    }

    /// Its tile, if it is a tiled GEMM or attention kernel.
    pub fn tile(&self) -> Option<TileShape> {
        let (Tile { mma, rows, columns, splits, .. }, consumers) = match self.strategy {
            Strategy::Multistage(tile) => (tile, 1),
            Strategy::WarpSpecialized(block) => (block.tile, block.consumers),
            _ => return None,
        };
        Some(TileShape { mma, rows, columns, is_ping_pong: consumers > 1, splits })
    }

    pub fn headers(&self) -> Headers {
        match self.strategy {
            Strategy::WarpSpecialized(_) => Headers::Tma,
            Strategy::Multistage(_) => Headers::Tiled,
            _ => Headers::MemoryBound,
        }
    }

    pub(crate) fn is_tiled(&self) -> bool {
        self.tile().is_some()
    }

    /// Whether it has a variant with 64-bit indices. TMA's coordinates have only 32 bits.
    pub fn has_index64(&self) -> bool {
        self.geometry.maps.is_empty()
    }

    /// Whether the limits show that this configuration applies wherever `other` does.
    fn covers(&self, other: &Self) -> bool {
        let follows =
            |limit: &Limit| other.limits.iter().any(|it| it.count == limit.count && it.max <= limit.max);
        self.limits.iter().all(follows) && (self.has_index64() || !other.has_index64())
    }

    /// Restricts the configuration to the sizes at which `count` is at most `max`.
    pub(crate) fn up_to(mut self, count: &Count, max: i64) -> Self {
        self.limits.push(Limit { count: count.clone(), max });
        self
    }

    pub(crate) fn suits(&self, params: &[i64], needs_index64: bool) -> bool {
        (!needs_index64 || self.has_index64())
            && self.limits.iter().all(|limit| limit.count.get(params) <= limit.max)
    }
}

/// Evaluates the limits that depend on no parameter, and drops the configurations that are never chosen.
pub(crate) fn reachable(configs: Vec<Config>) -> Vec<Config> {
    let mut kept: Vec<Config> = Vec::new();
    for mut config in configs {
        if config.limits.iter().any(|limit| limit.count.range().0 > limit.max) {
            continue;
        }
        config.limits.retain(|limit| limit.count.fixed().is_none());
        if !kept.iter().any(|earlier| earlier.covers(&config)) {
            kept.push(config);
        }
    }
    kept
}
