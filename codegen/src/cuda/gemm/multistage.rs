//! Matmul and conv as a tiled implicit GEMM with a fused epilogue, after CUTLASS's multistage kernels: all
//! threads load operands into a `cp.async` pipeline, and multiply them with FMA, `mma.sync` or `wgmma`. A
//! long K with few tiles uses split-K. A result too thin for tiles runs as a reduction.

use crate::cuda::config::{Config, Count, Tile};
use crate::cuda::emit::body::Part;
use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::mma::epilogue::Epilogue;
use crate::cuda::mma::operand::Operand;
use crate::cuda::mma::tile::{columns_needed, element_bytes};
use crate::cuda::reduce;
use crate::cuda::target::{MmaKind, Target};
use crate::cuda::vector::Vector;
use crate::ir::{Contract, Kernel, Role};

const K_ROLES: &[Role] = &[Role::Tap, Role::Depth];

/// The SMs of an H100, which the thresholds assume.
pub(crate) const SM_COUNT: i64 = 132;
/// The K at which a tile's main loop is estimated to take as long as a launch.
pub(crate) const LONG_K: i64 = 2048;
/// The maximum number of blocks after split-K: about two per SM.
const SPLIT_BLOCKS: i64 = 256;
/// The split-K factors, each with the K that it needs as a multiple of the smallest K that is split.
const SPLITS: [(i64, i64); 3] = [(64, 8), (16, 2), (4, 1)];

/// Whether most of any tile would be empty, as in a depthwise conv.
pub(crate) fn is_narrow(kernel: &Kernel) -> bool {
    Count::points(kernel, &[Role::Column]).fixed().is_some_and(|columns| columns < 8)
}

/// Whether tiles of 256 columns would waste little more than those of 128.
pub(crate) fn fills_widest_tile(kernel: &Kernel) -> bool {
    let columns = Count::points(kernel, &[Role::Column]).fixed();
    columns.is_none_or(|columns| columns >= 1024 || !(1..=128).contains(&(columns % 256)))
}

pub(crate) fn operands<'k>(kernel: &'k Kernel, contract: &'k Contract) -> [Operand<'k>; 2] {
    let &Contract { ref lhs, ref rhs, ref windows, precision: format } = contract;
    let lhs = Operand { name: "lhs", kernel, access: lhs, mn: &[Role::Row], k: K_ROLES, windows, format };
    [lhs, Operand { name: "rhs", access: rhs, mn: &[Role::Column], windows: &[], ..lhs }]
}

/// The tiles of one family that can run a kernel.
pub(crate) struct MultistageGemm<'k> {
    kernel: &'k Kernel,
    contract: &'k Contract,
    /// Whether neither operand passes through registers.
    are_copied: bool,
    /// From the smallest to the largest.
    tiles: Vec<Tile>,
}

impl<'k> MultistageGemm<'k> {
    pub fn new(kernel: &'k Kernel, contract: &'k Contract, target: Target, mma: MmaKind) -> Self {
        let element = element_bytes(contract.precision);
        let is_shallow = Count::groups(kernel, K_ROLES, 64 / element).fixed().is_some_and(|steps| steps <= 1);
        let tile = |rows, max, warps, step_bytes: i64, stages| {
            let step = if is_shallow { 64 } else { step_bytes } / element;
            Tile { mma, rows, columns: columns_needed(kernel, max), warps, step, stages, splits: 1 }
        };
        // Two blocks of any tile but the widest fit on an SM, so that one multiplies during the other's
        // prologue or epilogue.
        let mut tiles = if mma == MmaKind::Wgmma {
            let stages = if columns_needed(kernel, 128) < 128 { 4 } else { 3 };
            vec![tile(64, 64, [4, 1], 128, 5), tile(128, 128, [8, 1], 128, stages)]
        } else {
            let widest = columns_needed(kernel, if target == Target::Turing { 64 } else { 128 });
            let warps = [2, if widest == 128 { 4 } else { 2 }];
            vec![tile(32, 32, [2, 2], 128, 4), tile(64, 64, [2, 2], 128, 3), tile(128, widest, warps, 64, 4)]
        };
        // The widest tile's accumulator leaves no registers for operands to pass through.
        let are_copied = operands(kernel, contract).iter().all(|operand| operand.is_copied(mma));
        if mma == MmaKind::Wgmma && are_copied && columns_needed(kernel, 256) == 256 {
            tiles.push(tile(128, 256, [8, 1], 128, 4));
        }
        Self { kernel, contract, are_copied, tiles }
    }

    fn config(&self, tile: Tile) -> Config {
        let mn = tile.rows + tile.columns;
        let operand_bytes = tile.pipeline_bytes(self.kernel, K_ROLES, mn, self.contract.precision);
        let mut config = tile.config(self.kernel, operand_bytes);
        // Without the bound, the compiler takes slightly too many registers for two blocks of 256 threads.
        if tile.columns <= if self.are_copied { 128 } else { 64 } {
            config.geometry.blocks_per_sm = 2;
        }
        config
    }

    fn split(&self, splits: i64) -> Config {
        self.config(Tile { splits, ..self.tiles[0] })
    }

    /// Every tile, with and without split-K. Splits whose scratch memory would be vast are left out. A narrow
    /// GEMM has no tiles, as its weights may be packed for one thread per output.
    pub fn legal(&self) -> Vec<Config> {
        if is_narrow(self.kernel) {
            return Vec::new();
        }
        let split_k = SPLITS.map(|(splits, _)| self.split(splits));
        let split_k = split_k.map(|split| split.clone().up_to(&split.geometry.blocks, 8 * SPLIT_BLOCKS));
        self.tiles.iter().rev().map(|&tile| self.config(tile)).chain(split_k.into_iter().rev()).collect()
    }

    /// Up to this many blocks, a smaller tile is expected to do better. `wgmma` tiles are bound by their
    /// loads, which a smaller tile doubles.
    fn few_blocks(&self) -> i64 {
        if self.tiles[0].mma == MmaKind::Wgmma { SM_COUNT / 2 } else { SM_COUNT * 3 / 4 }
    }

    /// The largest tile that makes enough blocks. Where none does, a long K is split.
    fn preferred(&self) -> Vec<Config> {
        let (kernel, smallest) = (self.kernel, self.tiles[0]);
        let (rows, k) = (Count::points(kernel, &[Role::Row]), Count::points(kernel, K_ROLES));
        let blocks = smallest.blocks(kernel);
        let long = if smallest.mma == MmaKind::Plain { LONG_K / 4 } else { LONG_K };
        let mut configs = vec![self.config(smallest).up_to(&blocks, SPLIT_BLOCKS / 4).up_to(&k, long - 1)];
        let split = |splits| self.split(splits).up_to(&blocks, SPLIT_BLOCKS / splits);
        for pair in SPLITS.windows(2).rev() {
            configs.push(split(pair[1].0).up_to(&k, long * pair[0].1 - 1));
        }
        configs.extend(SPLITS.map(|(splits, _)| split(splits)));

        for pair in self.tiles.windows(2) {
            let (config, next) = (self.config(pair[0]), pair[1]);
            let next_blocks = next.blocks(kernel);
            configs.push(config.clone().up_to(&next_blocks, self.few_blocks()));
            if next.rows > pair[0].rows {
                configs.push(config.up_to(&rows, pair[0].rows));
                continue;
            }
            // The widest tile has an SM to itself, so it needs a main loop that dwarfs its epilogue, columns
            // that fill it, and no second wave that is less than half full.
            if !fills_widest_tile(kernel) {
                configs.push(config.clone());
            }
            configs.push(config.clone().up_to(&k, 1023));
            configs.push(self.config(next).up_to(&next_blocks, SM_COUNT));
            configs.push(config.up_to(&next_blocks, SM_COUNT * 3 / 2));
        }
        configs.extend(self.tiles.last().map(|&largest| self.config(largest)));
        configs
    }
}

/// `faster` comes before the tiles, for the sizes that it suits.
pub(crate) fn configs(tiles: &MultistageGemm<'_>, reduction: &Kernel, faster: Vec<Config>) -> Vec<Config> {
    let reductions = reduce::configs(reduction);
    if is_narrow(tiles.kernel) {
        return reductions;
    }
    let rows = Count::points(tiles.kernel, &[Role::Row]);
    reductions
        .into_iter()
        .map(|config| config.up_to(&rows, 2))
        .chain(faster)
        .chain(tiles.preferred())
        .collect()
}

pub(crate) fn epilogue(kernel: &Kernel) -> Epilogue {
    let targets = kernel.stores.iter().map(|store| &store.target);
    Epilogue::new(kernel, targets, |axis, max| Vector::along(kernel, axis, max))
}

/// Defines `epilogue_op`, the kernel's body.
pub(crate) fn print_epilogue_op(printer: &mut Printer<'_>, epilogue: Epilogue) {
    epilogue.print_epilogue_op(printer, |printer| {
        let (vector, stores) = (epilogue.vector, printer.kernel.stores.iter().collect());
        let given = printer.products(if vector.is_some() { "sums[lane]" } else { "sums[0]" });
        printer.evaluate_later(Part { vector, stores, given, ..Part::default() }, &epilogue.sums());
    });
}

pub(crate) fn print(printer: &mut Printer<'_>, contract: &Contract, tile: Tile) {
    let kernel = printer.kernel;
    tile.introduce(printer, contract.precision);
    for (operand, mn) in operands(kernel, contract).iter().zip([tile.rows, tile.columns]) {
        operand.print(printer, tile.mma, mn, tile.step);
    }

    let epilogue = epilogue(kernel);
    epilogue.print_type(printer);
    print_epilogue_op(printer, epilogue);

    let shape = format!("Accumulator, {}, {}, BlockEpilogue", tile.step, tile.stages);
    let arguments = format!("region, Index({}), lhs, rhs, epilogue_op", printer.points(K_ROLES));
    match tile.splits {
        1 => emit!(printer, "gemm<{shape}>({arguments});"),
        splits => emit!(printer, "gemm_split_k<{shape}, {splits}>({arguments}, partials, pass);"),
    }
}
