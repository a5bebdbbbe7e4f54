//! Fused attention after FlashAttention-2, for any `MmaKind`. A block keeps one tile of queries in shared
//! memory and streams all keys and values past it through a `cp.async` pipeline, with an online softmax.

use super::score::print_score;
use crate::cuda::config::{Config, Count, Tile};
use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::hardware::Hardware;
use crate::cuda::mma::epilogue::Epilogue;
use crate::cuda::mma::operand::{Operand, widest};
use crate::cuda::mma::tile::{columns_needed, element_bytes};
use crate::cuda::target::{MmaKind, Target};
use crate::ir::{Attention, Kernel, Role};

/// The head dimension of the queries and keys in shared memory, padded to a multiple of 64 bytes.
pub(crate) fn features(kernel: &Kernel, attention: &Attention) -> i64 {
    let run = 64 / element_bytes(attention.precision);
    let runs = Count::tiles(kernel, &[Role::Depth], run).fixed();
    run * runs.expect("attention has a fixed number of features").max(1)
}

/// A tile of `rows` queries, shrunk until it fits in the target's shared memory.
fn fit(kernel: &Kernel, attention: &Attention, target: Target, mma: MmaKind, rows: i64) -> Config {
    let (format, features) = (attention.precision, features(kernel, attention));
    let config = |tile: Tile| {
        let streamed = tile.pipeline_bytes(kernel, &[Role::Key], features + tile.columns, format);
        tile.config(kernel, tile.rows * features * element_bytes(format) + streamed)
    };
    let (tile_k, stages) = match mma {
        MmaKind::Wgmma => (64, if features <= 64 { 4 } else { 3 }),
        MmaKind::Mma if element_bytes(format) == 2 => (64, 2),
        _ => (32, 2),
    };
    let columns = columns_needed(kernel, 128);
    let mut tile =
        Tile { mma, rows, columns, warps: [rows / 16, 1], tile_k, stages, splits: 1, epilogue_columns: None };
    while config(tile).geometry.shared_bytes > target.shared_bytes() {
        if tile.staging_bytes() <= target.shared_bytes().into() && tile.tile_k * element_bytes(format) > 64 {
            tile.tile_k /= 2;
        } else if tile.rows > 16 {
            (tile.rows, tile.warps[0]) = (tile.rows / 2, tile.warps[0] / 2);
        } else {
            tile.columns /= 2;
        }
    }
    config(tile)
}

/// The two tiles that can run the kernel with `mma`: the smaller, then the larger.
pub(crate) fn legal(kernel: &Kernel, attention: &Attention, target: Target, mma: MmaKind) -> [Config; 2] {
    let rows = if mma == MmaKind::Plain { [32, 64] } else { [64, 128] };
    rows.map(|rows| fit(kernel, attention, target, mma, rows))
}

pub(crate) fn configs(
    kernel: &Kernel,
    attention: &Attention,
    hardware: Hardware,
    mma: MmaKind,
) -> Vec<Config> {
    let [small, large] = legal(kernel, attention, hardware.target, mma);
    // Each warp takes 16 queries.
    let (queries, rows) = (Count::points(kernel, &[Role::Row]), i64::from(small.geometry.threads / 32 * 16));
    // The smaller tile is for too few queries to fill the larger, or too few of those to occupy most SMs.
    let few = small.clone().up_to(&large.geometry.blocks, hardware.sm_count * 15 / 16);
    vec![small.up_to(&queries, rows), few, large]
}

/// The query, the key and the value.
pub(crate) fn operands<'k>(kernel: &'k Kernel, attention: &'k Attention) -> [Operand<'k>; 3] {
    let format = attention.precision;
    let operand = |name, access, mn, k| Operand { name, kernel, access, mn, k, windows: &[], format };
    [
        operand("query", &attention.query, &[Role::Row], &[Role::Depth]),
        operand("key", &attention.key, &[Role::Key], &[Role::Depth]),
        operand("value", &attention.value, &[Role::Column], &[Role::Key]),
    ]
}

pub(crate) fn epilogue(kernel: &Kernel, Attention { output, .. }: &Attention) -> Epilogue {
    Epilogue::new(kernel, [output].into_iter(), |axis, max| widest(kernel, output, axis, max))
}

/// Defines `epilogue_op`, which stores the output.
pub(crate) fn print_epilogue_op(
    printer: &mut Printer<'_>,
    Attention { output, .. }: &Attention,
    epilogue: Epilogue,
) {
    epilogue.print_epilogue_op(printer, |printer| {
        let (dtype, target) = (printer.kernel.buffers[output.buffer].dtype, printer.address(output));
        let accum = epilogue.accum();
        emit!(printer, "return [=]({accum}) {{ store({target}, narrow_all<{dtype}>(accum)); }};");
    });
}

pub(crate) fn print(printer: &mut Printer<'_>, attention: &Attention, tile: Tile) {
    let (kernel, Tile { rows, columns, tile_k, stages, .. }) = (printer.kernel, tile);
    let features = features(kernel, attention);
    tile.introduce(printer, attention.precision);
    let smem_tiles = [[rows, features], [tile_k, features], [columns, tile_k]];
    for (operand, [mn, tile_k]) in operands(kernel, attention).iter().zip(smem_tiles) {
        operand.print(printer, tile.mma, mn, tile_k);
    }
    print_score(printer, attention, tile.mma);
    let epilogue = epilogue(kernel, attention);
    epilogue.print_type(printer);
    print_epilogue_op(printer, attention, epilogue);
    emit!(
        printer,
        "multistage_attention<Accumulator, {tile_k}, {stages}, BlockEpilogue, {features}, ZeroedRows::{:?}>(",
        attention.zeroed
    );
    emit!(
        printer,
        "    coord, Index({}), query, key, value, score, epilogue_op);",
        printer.points(&[Role::Key])
    );
}
