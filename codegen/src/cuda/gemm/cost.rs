//! The cost model of a tiled GEMM. Like DeepGEMM's, it counts waves of blocks and the bytes that they move.
//!
//! A kernel takes as long as the slowest of three things:
//!
//! - the busiest SM, which multiplies and loads its tiles one after another;
//! - L2, which serves the loads of all SMs;
//! - the waves of blocks, each as long as one block's main loop and epilogue, with their latencies.
//!
//! For example, take 512 x 4096 x 4096 in `f16` on 132 SMs. Tiles of 128 x 256 occupy only 64 SMs, for 64 steps
//! of 1,024 cycles: 66,000. Tiles of 64 x 64 occupy them all, but load 512 MiB, which takes L2 87,000 cycles.
//! Tiles of 128 x 128 are one wave that loads half of that, in 43,000.
//!
//! Every constant is an estimate. None has been calibrated on a GPU.

use crate::Precision;
use crate::cuda::config::{Count, Tile};
use crate::cuda::hardware::Hardware;
use crate::cuda::mma::tile::element_bytes;
use crate::cuda::target::MmaKind;
use crate::ir::{Contract, Kernel, Op};

/// Multiply-adds of 16-bit operands per SM and cycle.
const WGMMA_RATE: i64 = 2048;
/// Bytes per cycle that one SM reads from its shared memory, and at most from L2.
const SHARED_RATE: i64 = 128;
const L2_RATE: i64 = 64;
/// The cycles from issuing a load to having its data.
const LOAD_LATENCY: i64 = 600;
/// The cycles that a block stalls at each step's barrier.
const STEP_LATENCY: i64 = 32;
/// The cycles that split-K's second launch adds, apart from its traffic.
const LAUNCH_LATENCY: i64 = 4000;
/// The results per cycle that one warp takes through one instruction of the epilogue.
const EPILOGUE_RATE: i64 = 16;
/// The instructions that staging and storing a result are worth, and that a maths function takes.
const STORE_INSTRUCTIONS: i64 = 12;
const FUNCTION_INSTRUCTIONS: i64 = 16;

/// How a kernel runs its tiles.
pub(crate) struct Schedule {
    pub tile: Tile,
    /// The steps of the main loop over all of K.
    pub steps: Count,
    /// The tiles that an SM works on at once.
    pub tiles_per_sm: i64,
    /// How many steps ahead of their use operands are loaded.
    pub lookahead: i64,
    /// Whether a tile's first loads overlap the tile before.
    pub is_persistent: bool,
}

impl Schedule {
    /// The estimated time of the whole kernel.
    pub fn cycles(self, kernel: &Kernel, contract: &Contract, hardware: Hardware) -> Count {
        let Tile { rows, columns, tile_k, splits, .. } = self.tile;
        let [lhs, rhs] =
            [&contract.lhs, &contract.rhs].map(|it| kernel.buffers[it.buffer].dtype.size() as i64);
        let step_bytes = (rows * lhs + columns * rhs) * tile_k;
        let step_cycles = multiply_cycles(self.tile, contract.precision, hardware).max(step_bytes / L2_RATE);
        let epilogue = epilogue_cycles(self.tile, kernel);
        let (blocks, steps) = (self.tile.blocks(kernel), self.steps.div_ceil(splits));
        let l2_rate = hardware.sm_count * hardware.rates.l2_bytes;

        let busiest_sm = blocks.clone().div_ceil(hardware.sm_count) * steps.clone() * step_cycles;
        let l2 = blocks.clone() * steps.clone() * step_bytes / l2_rate;
        let step_latency = (step_cycles + STEP_LATENCY).max(LOAD_LATENCY / self.lookahead);
        let block = steps * step_latency + (epilogue + if self.is_persistent { 0 } else { LOAD_LATENCY });
        let waves = blocks.clone().div_ceil(hardware.sm_count * self.tiles_per_sm) * block;
        // Loads never overlap perfectly, so of two tiles that are otherwise equal the one with fewer bytes wins.
        let exposed_loads = l2.clone() / 16;
        let cycles = (busiest_sm.max(l2) + (LOAD_LATENCY + epilogue)).max(waves) + exposed_loads;
        if splits == 1 {
            return cycles;
        }
        // Each block's partial sums are written and read again.
        cycles + blocks * (2 * 4 * rows * columns) / l2_rate + LAUNCH_LATENCY
    }
}

/// The cycles for which one step of one tile occupies an SM's multipliers and its shared memory.
fn multiply_cycles(tile: Tile, precision: Precision, hardware: Hardware) -> i64 {
    let Tile { rows, columns, tile_k, warps: [down, across], .. } = tile;
    let (element, warp_rows, warp_columns) = (element_bytes(precision), rows / down, columns / across);
    // The rate of multiply-adds, and the elements that the block reads for each K.
    let (rate, reads) = match tile.mma {
        // Each thread reads its own rows and columns. Broadcasts are taken to halve the cost of that.
        MmaKind::Plain => (hardware.rates.fma, down * across * 16 * (warp_rows / 8 + warp_columns / 4)),
        MmaKind::Mma => (hardware.rates.mma * 2 / element, down * across * (warp_rows + warp_columns)),
        MmaKind::Wgmma | MmaKind::Tma => (WGMMA_RATE * 2 / element, rows / 64 * (64 + columns)),
    };
    let (math, shared) = (rows * columns * tile_k / rate, reads * tile_k * element / SHARED_RATE);
    // Where the same warps issue both, the two are taken to overlap by three quarters.
    math.max(shared) + if tile.mma < MmaKind::Wgmma { math.min(shared) / 4 } else { 0 }
}

fn epilogue_cycles(tile: Tile, kernel: &Kernel) -> i64 {
    let instructions = kernel.body.iter().map(|inst| match inst.op {
        Op::Constant(_) | Op::Accumulator => 0,
        Op::Unary(..) => FUNCTION_INSTRUCTIONS,
        _ => 1,
    });
    let instructions = STORE_INSTRUCTIONS + instructions.sum::<i64>();
    tile.rows * tile.columns * instructions / (EPILOGUE_RATE * tile.warp_count())
}
