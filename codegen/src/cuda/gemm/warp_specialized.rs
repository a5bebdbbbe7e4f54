//! Matmul and conv for Hopper, after CUTLASS's persistent, warp-specialised TMA kernels. Two consumer
//! warpgroups either share a tile (the cooperative schedule) or alternate between tiles (ping-pong).

use super::cost::Schedule;
use super::problem::{self, operands, split_k};
use crate::cuda::config::{Config, Count, Tile, WarpSpecialized};
use crate::cuda::emit::printer::{Printer, ceil_div, emit};
use crate::cuda::hardware::Hardware;
use crate::cuda::mma::tile::columns_needed;
use crate::cuda::mma::tma::TmaOperand;
use crate::cuda::mma::warp_specialized::tile_origin;
use crate::cuda::target::MmaKind;
use crate::cuda::vector::{accesses, is_contiguous, large_accesses, loads};
use crate::ir::{Contract, Kernel, Op, Role};

/// More stages than this are not expected to hide more latency.
const MAX_STAGES: i64 = 12;
/// Each tap takes a step of its own, which fewer channels than this would leave mostly empty.
const MIN_CHANNELS: i64 = 16;

/// A tile's rows and columns, the warps that share it, and the number of such consumers in a block.
type Shape = (i64, i64, i64, i64);

const SHAPES: &[Shape] = &[
    (128, 256, 8, 1),
    (128, 192, 8, 1),
    (128, 128, 8, 1),
    (128, 128, 4, 2),
    (256, 64, 4, 2),
    (64, 128, 4, 1),
    (64, 64, 4, 1),
];
const SPLIT_K_SHAPES: &[Shape] = &[(128, 128, 8, 1), (64, 64, 4, 1)];

/// Every tile, whole and with split-K. There are none if TMA cannot load the operands.
pub(crate) fn configs(kernel: &Kernel, contract: &Contract, hardware: Hardware) -> Vec<Config> {
    let [Some(lhs), Some(rhs)] = operands(kernel, contract).map(TmaOperand::new) else { return Vec::new() };
    let channels = Count::points(kernel, &[Role::Depth]).fixed().unwrap_or(i64::MAX);
    if !contract.windows.is_empty() && channels < MIN_CHANNELS {
        return Vec::new();
    }
    let tile_k = if channels <= 32 { 32 } else { 64 };
    let steps = Count::points(kernel, &[Role::Tap]) * Count::tiles(kernel, &[Role::Depth], tile_k);

    let config = |(rows, columns, warps, consumers): Shape, splits| {
        let (mma, columns) = (MmaKind::Tma, columns_needed(kernel, columns));
        let epilogue_columns = Some(columns.min(64));
        let tile =
            Tile { mma, rows, columns, warps: [warps, 1], tile_k, stages: 0, splits, epilogue_columns };
        let blocks_per_sm = if warps * consumers == 4 { 2 } else { 1 };
        let mut block = WarpSpecialized { tile, consumers, blocks_per_sm };
        let stage_bytes = 2 * tile_k * (rows + columns);
        if block.operand_budget(hardware) / stage_bytes < 4 {
            block.tile.epilogue_columns = Some(32);
        }
        let stages = (block.operand_budget(hardware) / stage_bytes).min(MAX_STAGES);
        block.tile.stages = stages;
        let schedule = Schedule {
            tile: block.tile,
            steps: steps.clone(),
            tiles_per_sm: blocks_per_sm * consumers,
            lookahead: stages - 1,
            is_persistent: splits == 1,
        };
        let maps = vec![lhs.map(rows, tile_k), rhs.map(columns, tile_k)];
        let cycles = Some(schedule.cycles(kernel, contract, hardware));
        Config { cycles, ..block.config(kernel, stages * stage_bytes, maps) }
    };
    let mut configs: Vec<Config> = SHAPES.iter().map(|&shape| config(shape, 1)).collect();
    // Shapes that are clamped to the kernel's N may come out the same.
    configs.dedup_by_key(|config| config.strategy);
    for &shape in SPLIT_K_SHAPES {
        configs.extend(split_k(hardware, &steps, |splits| config(shape, splits)));
    }
    configs
}

pub(crate) fn print(printer: &mut Printer<'_>, contract: &Contract, block: WarpSpecialized) {
    let (kernel, WarpSpecialized { tile, consumers, .. }) = (printer.kernel, block);
    let [lhs, rhs] =
        operands(kernel, contract).map(|it| TmaOperand::new(it).expect("TMA can load these operands"));
    tile.print_type(printer, contract.precision);
    lhs.print_smem_tile(printer, "SmemA", tile.rows, tile.tile_k);
    rhs.print_smem_tile(printer, "SmemB", tile.columns, tile.tile_k);
    let epilogue = problem::epilogue(kernel);
    epilogue.print_type(printer);

    let k_axis = kernel.axes_with(Role::Depth).start;
    // The tiles of K in each tap.
    let k_tiles = match kernel.axes[k_axis].extent {
        extent if extent.fixed().is_some() => ceil_div(extent, tile.tile_k),
        _ => format!("(({} + {}) / {})", printer.points(&[Role::Depth]), tile.tile_k - 1, tile.tile_k),
    };
    block.print_each(printer, "work_of", |printer| {
        for (map, (tma, smem_tile, role)) in
            [(lhs, "SmemA", Role::Row), (rhs, "SmemB", Role::Column)].iter().enumerate()
        {
            tma.print(printer, smem_tile, map, |printer| {
                tile_origin(printer, *role);
                match contract.windows.is_empty() {
                    true => emit!(printer, "const Index i{k_axis} = step * {};", tile.tile_k),
                    false => {
                        emit!(printer, "const Index i{k_axis} = divmod(step, {k_tiles}) * {};", tile.tile_k)
                    }
                }
                printer.unravel("step", &[Role::Tap], None);
            });
        }
        print_prefetch(printer);
        problem::print_epilogue_op(printer, epilogue);
        printer.line("return make_gemm_work(coord, lhs, rhs, prefetch_epilogue, epilogue_op);");
    });

    let Tile { stages, splits, .. } = tile;
    let is_constant = kernel.buffers[contract.rhs.buffer].packed;
    let shape = format!("{stages}, {consumers}, BlockEpilogue, {}, {splits}", block.epilogue_columns());
    emit!(printer, "WarpSpecializedGemm<Accumulator, SmemA, SmemB, {shape}>::run<{is_constant}>(");
    emit!(
        printer,
        "    {}, Index({} * {k_tiles}), map0, map1, work_of{});",
        block.tiles(printer),
        printer.points(&[Role::Tap]),
        if splits > 1 { ", partials, pass" } else { "" }
    );
}

/// Defines `prefetch_epilogue`, which prefetches into L2 the epilogue's operands that are about as large as
/// its result, such as a residual.
fn print_prefetch(printer: &mut Printer<'_>) {
    let kernel = printer.kernel;
    let large: Vec<_> = large_accesses(kernel, accesses(kernel).collect()).collect();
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
