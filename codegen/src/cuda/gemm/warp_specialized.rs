//! Matmul and conv for Hopper, after CUTLASS's persistent, warp-specialised TMA kernels. Two consumer
//! warpgroups either share a tile (the cooperative schedule) or alternate between tiles (ping-pong).

use super::multistage::{self, LONG_K, SM_COUNT, fills_widest_tile, is_narrow, operands};
use crate::cuda::config::{Config, Count, Tile, WarpSpecialized};
use crate::cuda::emit::printer::{Printer, emit, groups};
use crate::cuda::mma::tile::columns_needed;
use crate::cuda::mma::tma::TmaOperand;
use crate::cuda::mma::warp_specialized::tile_origin;
use crate::cuda::target::MmaKind;
use crate::cuda::vector::{accesses, bulk, is_contiguous, loads};
use crate::ir::{Contract, Kernel, Op, Role};

/// More stages than this are not expected to hide more latency.
const MAX_STAGES: i64 = 12;
/// Each tap takes a step of its own, which fewer channels than this would leave mostly empty.
const MIN_CHANNELS: i64 = 16;

/// The warp-specialised configurations of one kernel.
pub(crate) struct WarpSpecializedGemm<'k> {
    kernel: &'k Kernel,
    operands: [TmaOperand<'k>; 2],
    /// The K extent of a stage.
    step: i64,
}

impl<'k> WarpSpecializedGemm<'k> {
    pub fn new(kernel: &'k Kernel, contract: &'k Contract) -> Option<Self> {
        let [lhs, rhs] = operands(kernel, contract).map(TmaOperand::new);
        let k = Count::points(kernel, &[Role::Depth]).fixed().unwrap_or(i64::MAX);
        let is_worth = !is_narrow(kernel) && (contract.windows.is_empty() || k >= MIN_CHANNELS);
        is_worth.then_some(Self { kernel, operands: [lhs?, rhs?], step: if k <= 32 { 32 } else { 64 } })
    }

    /// A tile at most `columns` wide, for each of `consumers` sets of `warps` warps.
    fn config(&self, [rows, columns]: [i64; 2], warps: i64, consumers: i64, splits: i64) -> Config {
        let columns = columns_needed(self.kernel, 256).min(columns);
        let (mma, step) = (MmaKind::Tma, self.step);
        let tile = Tile { mma, rows, columns, warps: [warps, 1], step, stages: 0, splits };
        let (stage_bytes, blocks_per_sm) =
            (2 * step * (rows + columns), if warps * consumers == 4 { 2 } else { 1 });
        let mut block = WarpSpecialized { tile, consumers, epilogue_columns: columns.min(64), blocks_per_sm };
        if block.operand_budget() / stage_bytes < 4 {
            block.epilogue_columns = 32;
        }
        block.tile.stages = (block.operand_budget() / stage_bytes).min(MAX_STAGES);
        let maps = self.operands.iter().zip([rows, columns]).map(|(tma, tile_mn)| tma.map(tile_mn, step));
        block.config(self.kernel, block.tile.stages * stage_bytes, maps.collect())
    }

    /// From the largest to the smallest. The middle one is ping-pong.
    fn tiles(&self) -> [Config; 3] {
        [self.config([128, 256], 8, 1, 1), self.config([128, 128], 4, 2, 1), self.config([64, 64], 4, 1, 1)]
    }

    pub fn legal(&self) -> Vec<Config> {
        self.tiles().into()
    }

    pub fn preferred(&self) -> Vec<Config> {
        let [widest, square, small] = self.tiles();
        let k = Count::points(self.kernel, &[Role::Tap, Role::Depth]);
        let (blocks, few) = (small.geometry.blocks.clone(), SM_COUNT / 2);
        let mut configs = vec![
            small.clone().up_to(&blocks, few).up_to(&k, LONG_K - 1),
            self.config([64, 64], 4, 1, 4).up_to(&blocks, few),
            small.up_to(&square.geometry.blocks, SM_COUNT),
        ];
        if !fills_widest_tile(self.kernel) {
            configs.push(square);
            return configs;
        }
        // The wide tile loads the least, but nothing hides its epilogue, and its last wave wastes the most.
        configs.push(square.clone().up_to(&k, LONG_K - 1));
        configs.push(square.up_to(&widest.geometry.blocks, 3 * SM_COUNT));
        configs.push(widest);
        configs
    }
}

pub(crate) fn print(printer: &mut Printer<'_>, contract: &Contract, block: WarpSpecialized) {
    let (kernel, WarpSpecialized { tile, consumers, epilogue_columns, .. }) = (printer.kernel, block);
    let [lhs, rhs] =
        operands(kernel, contract).map(|it| TmaOperand::new(it).expect("TMA can load these operands"));
    tile.print_type(printer, contract.precision);
    lhs.print_smem_tile(printer, "Left", tile.rows, tile.step);
    rhs.print_smem_tile(printer, "Right", tile.columns, tile.step);
    let epilogue = multistage::epilogue(kernel);
    epilogue.print_type(printer);

    let k_axis = kernel.axes_with(Role::Depth).start;
    let steps_of_tap = match kernel.axes[k_axis].extent {
        extent if extent.fixed().is_some() => groups(extent, tile.step),
        _ => format!("(({} + {}) / {})", printer.points(&[Role::Depth]), tile.step - 1, tile.step),
    };
    block.print_each(printer, "work_of", |printer| {
        for (map, (tma, smem_tile, role)) in
            [(lhs, "Left", Role::Row), (rhs, "Right", Role::Column)].iter().enumerate()
        {
            tma.print(printer, smem_tile, map, |printer| {
                tile_origin(printer, *role);
                match contract.windows.is_empty() {
                    true => emit!(printer, "const Index i{k_axis} = step * {};", tile.step),
                    false => {
                        emit!(printer, "const Index i{k_axis} = peel(step, {steps_of_tap}) * {};", tile.step)
                    }
                }
                printer.unravel("step", &[Role::Tap], None);
            });
        }
        print_prefetch(printer);
        multistage::print_epilogue_op(printer, epilogue);
        printer.line("return make_gemm_work(region, lhs, rhs, prefetch_epilogue, epilogue_op);");
    });

    let Tile { stages, splits, .. } = tile;
    let is_constant = kernel.buffers[contract.rhs.buffer].packable;
    let shape = format!("{stages}, {consumers}, BlockEpilogue, {epilogue_columns}, {splits}");
    emit!(printer, "WarpSpecializedGemm<Accumulator, Left, Right, {shape}>::run<{is_constant}>(");
    emit!(
        printer,
        "    {}, Index({} * {steps_of_tap}), map0, map1, work_of{});",
        block.tiles(printer),
        printer.points(&[Role::Tap]),
        if splits > 1 { ", partials, pass" } else { "" }
    );
}

/// Defines `prefetch_epilogue`, which prefetches into L2 the epilogue's operands that are about as large as
/// its result, such as a residual.
fn print_prefetch(printer: &mut Printer<'_>) {
    let kernel = printer.kernel;
    let large: Vec<_> = bulk(kernel, accesses(kernel).collect()).collect();
    let ahead = loads(kernel).filter(|&(value, source)| {
        matches!(kernel.body[value.0].op, Op::Load { guard: None, .. })
            && source.index.values().next().is_none()
            && kernel.axes_with(Role::Column).all(|axis| is_contiguous(source, axis))
            && large.contains(&source)
    });
    printer.lambda("prefetch_epilogue", "Index row, Index column", |printer| {
        for (number, (_, source)) in ahead.enumerate() {
            if number == 0 {
                printer.unravel("row", &[Role::Row], None);
                printer.unravel("column", &[Role::Column], None);
            }
            emit!(printer, "prefetch({});", printer.address(source));
        }
    });
}
