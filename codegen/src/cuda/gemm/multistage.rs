//! Matmul and conv as a tiled implicit GEMM with a fused epilogue, after CUTLASS's multistage kernels: all
//! threads load operands into a pipeline in shared memory, and multiply them with FMA, `mma.sync` or `wgmma`.

use super::cost::Schedule;
use super::problem::{K_ROLES, epilogue, operands, print_epilogue_op, split_k};
use crate::Precision;
use crate::cuda::config::{Config, Count, Tile};
use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::hardware::Hardware;
use crate::cuda::mma::tile::{columns_needed, element_bytes};
use crate::cuda::target::MmaKind;
use crate::ir::{Contract, Kernel};

/// A tile's rows and columns, the bytes of K in each stage, and the maximum number of stages.
type Shape = (i64, i64, i64, i64);

/// The tiles for FMA and `mma.sync`.
const WARP_SHAPES: &[Shape] = &[(128, 128, 64, 4), (128, 64, 64, 4), (64, 64, 128, 3), (32, 32, 128, 4)];
const WGMMA_SHAPES: &[Shape] = &[(128, 256, 128, 4), (128, 128, 128, 4), (64, 64, 128, 5)];
/// TensorFloat-32 operands are loaded only one step ahead, so the small tile takes longer steps.
const WGMMA_TF32_SHAPES: &[Shape] = &[(128, 256, 128, 3), (128, 128, 128, 3), (64, 64, 256, 3)];

const REGISTERS_PER_SM: i64 = 65_536;
/// An estimate of the registers that a thread needs besides its accumulator.
const OTHER_REGISTERS: i64 = 96;

/// Every tile that multiplies with `mma`, whole and with split-K.
pub(crate) fn configs(kernel: &Kernel, contract: &Contract, hardware: Hardware, mma: MmaKind) -> Vec<Config> {
    let gemm = Multistage { kernel, contract, hardware, mma };
    let shapes = match (mma, contract.precision) {
        (MmaKind::Wgmma, Precision::TF32) => WGMMA_TF32_SHAPES,
        (MmaKind::Wgmma, _) => WGMMA_SHAPES,
        _ => WARP_SHAPES,
    };
    let mut tiles: Vec<Tile> = shapes.iter().filter_map(|&shape| gemm.tile(shape)).collect();
    tiles.dedup();
    // Split-K adds its parts as floats.
    let splits = tiles
        .iter()
        .filter(|tile| tile.columns <= 128 && contract.precision != Precision::INT8)
        .flat_map(|&tile| {
            let steps = Count::tiles(kernel, K_ROLES, tile.tile_k);
            split_k(hardware, &steps, |splits| gemm.config(Tile { splits, ..tile }))
        });
    tiles.iter().map(|&tile| gemm.config(tile)).chain(splits).collect()
}

struct Multistage<'k> {
    kernel: &'k Kernel,
    contract: &'k Contract,
    hardware: Hardware,
    mma: MmaKind,
}

impl Multistage<'_> {
    /// How many of the two operands are loaded with `cp.async`.
    fn async_operands(&self) -> usize {
        let operands = operands(self.kernel, self.contract);
        operands.iter().filter(|operand| operand.is_async(self.hardware.target, self.mma)).count()
    }

    /// The occupancy that the compiler is asked to leave registers for. With two blocks on an SM, one
    /// multiplies during the other's prologue or epilogue.
    fn blocks_per_sm(&self, columns: i64) -> i64 {
        if columns <= if self.async_operands() == 2 { 128 } else { 64 } { 2 } else { 1 }
    }

    /// The shape, clamped to the kernel's N and fitted to the GPU's shared memory.
    fn tile(&self, (rows, columns, step_bytes, max_stages): Shape) -> Option<Tile> {
        let Self { kernel, contract, mma, .. } = *self;
        let columns = columns_needed(kernel, columns);
        // The widest accumulator leaves no registers for gathering or converting operands.
        if columns > 128 && !operands(kernel, contract).iter().all(|operand| operand.is_vectorized(mma)) {
            return None;
        }
        let element = element_bytes(contract.precision);
        let is_small_k = Count::tiles(kernel, K_ROLES, 64 / element).fixed().is_some_and(|steps| steps <= 1);
        let step_bytes = if is_small_k { 64 } else { step_bytes };
        let (warps, min_stages) = match mma {
            MmaKind::Wgmma => ([rows / 16, 1], 3),
            _ => ([2, if columns == 128 { 4 } else { 2 }], 2),
        };
        let budget = self.hardware.shared_budget(self.blocks_per_sm(columns));
        // Further stages serve only `cp.async`.
        let max_stages = if self.async_operands() > 0 { max_stages } else { min_stages };
        let stages = (budget / ((rows + columns) * step_bytes)).clamp(min_stages, max_stages);
        let tile_k = step_bytes / element;
        let mut tile = Tile { mma, rows, columns, warps, tile_k, stages, splits: 1, epilogue_columns: None };
        if tile.staging_bytes() > budget {
            tile.epilogue_columns = Some((columns / warps[1]).min(64));
        }
        Some(tile)
    }

    fn config(&self, tile: Tile) -> Config {
        let Self { kernel, contract, hardware, .. } = *self;
        let operand_bytes =
            tile.pipeline_bytes(kernel, K_ROLES, tile.rows + tile.columns, contract.precision);
        let mut config = tile.config(kernel, operand_bytes);
        let (bound, threads) = (self.blocks_per_sm(tile.columns), 32 * tile.warp_count());
        config.geometry.blocks_per_sm = bound as u32;

        let by_registers = REGISTERS_PER_SM / (tile.rows * tile.columns + threads * OTHER_REGISTERS);
        let by_memory = hardware.blocks_that_fit(config.geometry.shared_bytes.into());
        let async_lookahead = tile.stages - if tile.mma == MmaKind::Wgmma { 2 } else { 1 };
        let schedule = Schedule {
            tile,
            steps: Count::tiles(kernel, K_ROLES, tile.tile_k),
            tiles_per_sm: by_registers.max(bound).min(by_memory),
            lookahead: if self.async_operands() == 2 { async_lookahead } else { 1 },
            is_persistent: false,
        };
        Config { cycles: Some(schedule.cycles(kernel, contract, hardware)), ..config }
    }
}

pub(crate) fn print(printer: &mut Printer<'_>, contract: &Contract, tile: Tile) {
    let kernel = printer.kernel;
    tile.introduce(printer, contract.precision);
    for (operand, mn) in operands(kernel, contract).iter().zip([tile.rows, tile.columns]) {
        operand.print(printer, tile.mma, mn, tile.tile_k);
    }

    let epilogue = epilogue(kernel);
    epilogue.print_type(printer);
    print_epilogue_op(printer, epilogue);

    let shape = format!("Accumulator, {}, {}", tile.tile_k, tile.stages);
    let arguments = format!("coord, Index({}), lhs, rhs, epilogue_op", printer.points(K_ROLES));
    match (tile.splits, tile.epilogue_columns) {
        (1, None) => emit!(printer, "gemm<{shape}, BlockEpilogue>({arguments});"),
        (1, Some(columns)) => {
            emit!(printer, "gemm<{shape}, WarpEpilogue<Accumulator, BlockEpilogue, {columns}>>({arguments});")
        }
        (splits, _) => {
            emit!(printer, "gemm_split_k<{shape}, BlockEpilogue, {splits}>({arguments}, partials, pass);")
        }
    }
}
