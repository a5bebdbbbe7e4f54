//! Fused attention for Hopper, after FlashAttention-3: a persistent, warp-specialised kernel in which
//! producer warps load queries, keys and values with TMA, and each consumer warpgroup overlaps its softmax
//! with `wgmma`.

use super::multistage::{self, features, operands};
use super::score::print_score;
use crate::cuda::config::{Config, Count, Tile, WarpSpecialized};
use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::hardware::Hardware;
use crate::cuda::mma::tile::columns_needed;
use crate::cuda::mma::tma::TmaOperand;
use crate::cuda::mma::warp_specialized::tile_origin;
use crate::cuda::target::MmaKind;
use crate::ir::{Attention, Kernel, Role};

const MAX_STAGES: i64 = 4;

/// The M or N extent and the K extent of a shared-memory tile of queries, of keys and of values.
fn smem_tiles(kernel: &Kernel, attention: &Attention, tile: Tile) -> [[i64; 2]; 3] {
    let features = features(kernel, attention);
    [[tile.rows, features], [tile.tile_k, features], [tile.columns, tile.tile_k]]
}

/// With a second stage of queries, those of the next tile arrive while this one's are in use.
fn query_stages(kernel: &Kernel, attention: &Attention) -> i64 {
    if features(kernel, attention) <= 64 { 2 } else { 1 }
}

/// The tile of `rows` queries, if TMA can load the operands.
fn config(kernel: &Kernel, attention: &Attention, hardware: Hardware, rows: i64) -> Option<Config> {
    let tma = operands(kernel, attention).map(TmaOperand::new).into_iter().collect::<Option<Vec<_>>>()?;
    let keys = Count::points(kernel, &[Role::Key]).fixed().unwrap_or(i64::MAX);
    let tile_k = if keys <= 64 || features(kernel, attention) > 128 { 64 } else { 128 };
    let (mma, columns) = (MmaKind::Tma, columns_needed(kernel, 128));
    let epilogue_columns = Some(columns.min(64));
    let tile =
        Tile { mma, rows, columns, warps: [rows / 16, 1], tile_k, stages: 0, splits: 1, epilogue_columns };
    let mut block = WarpSpecialized { tile, consumers: 1, blocks_per_sm: 1 };

    let smem_tiles = smem_tiles(kernel, attention, tile);
    let [query, key, value] = smem_tiles.map(|[tile_mn, tile_k]| 2 * tile_mn * tile_k);
    let queries = query * query_stages(kernel, attention);
    block.tile.stages = ((block.operand_budget(hardware) - queries) / (key + value)).min(MAX_STAGES);
    let maps = tma.iter().zip(smem_tiles).map(|(tma, [tile_mn, tile_k])| tma.map(tile_mn, tile_k));
    Some(block.config(kernel, queries + block.tile.stages * (key + value), maps.collect()))
}

pub(crate) fn legal(kernel: &Kernel, attention: &Attention, hardware: Hardware) -> Vec<Config> {
    [64, 128].into_iter().filter_map(|rows| config(kernel, attention, hardware, rows)).collect()
}

pub(crate) fn preferred(kernel: &Kernel, attention: &Attention, hardware: Hardware) -> Vec<Config> {
    let [small, large] = &legal(kernel, attention, hardware)[..] else { return Vec::new() };
    let queries = Count::points(kernel, &[Role::Row]);
    let few = small.clone().up_to(&small.geometry.blocks, hardware.sm_count);
    vec![small.clone().up_to(&queries, 64), few, large.clone()]
}

pub(crate) fn print(printer: &mut Printer<'_>, attention: &Attention, block: WarpSpecialized) {
    let (kernel, tile, epilogue_columns) = (printer.kernel, block.tile, block.epilogue_columns());
    let tma = operands(kernel, attention).map(|it| TmaOperand::new(it).expect("TMA can load these operands"));
    let types = ["Query", "Key", "Value"];
    tile.print_type(printer, attention.precision);
    for ((tma, name), [tile_mn, tile_k]) in tma.iter().zip(types).zip(smem_tiles(kernel, attention, tile)) {
        tma.print_smem_tile(printer, name, tile_mn, tile_k);
    }
    let epilogue = multistage::epilogue(kernel, attention);
    epilogue.print_type(printer);

    let [key, depth] = [Role::Key, Role::Depth].map(|role| kernel.axes_with(role).start);
    block.print_each(printer, "work_of", |printer| {
        for (map, line) in [Some(Role::Row), None, Some(Role::Column)].into_iter().enumerate() {
            tma[map].print(printer, types[map], map, |printer| {
                line.into_iter().for_each(|role| tile_origin(printer, role));
                emit!(printer, "const Index i{key} = step * {}, i{depth} = 0;", tile.tile_k);
            });
        }
        print_score(printer, attention, tile.mma);
        multistage::print_keys(printer, attention);
        multistage::print_epilogue_op(printer, attention, epilogue);
        printer.line("return make_attention_work(coord, keys, query, key, value, score, epilogue_op);");
    });
    let shape =
        format!("{}, {}, BlockEpilogue, {epilogue_columns}", query_stages(kernel, attention), tile.stages);
    emit!(
        printer,
        "warp_specialized_attention<Accumulator, Query, Key, Value, {shape}, ZeroedRows::{:?}>(",
        attention.zeroed
    );
    emit!(printer, "    {}, Index({}), work_of);", block.tiles(printer), printer.points(&[Role::Key]));
}
