//! Fused attention after FlashAttention-2, for any `MmaKind`. A block keeps one tile of queries in shared
//! memory and streams the keys and values that those see past it through a `cp.async` pipeline, with an online softmax.
//! For the few queries of decoding, several blocks split the keys, as in Flash-Decoding.

use super::score::print_score;
use crate::cuda::config::{Config, Count, Strategy, Tile};
use crate::cuda::emit::body::{Part, name};
use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::hardware::Hardware;
use crate::cuda::mma::epilogue::Epilogue;
use crate::cuda::mma::operand::{Operand, widest};
use crate::cuda::mma::tile::{columns_needed, element_bytes};
use crate::cuda::target::{MmaKind, Target};
use crate::ir::{Attention, Kernel, KernelKind, Role};

/// The keys are split for up to so many queries. Each split has room for `MIN_SPLIT_KEYS` at least.
const FEW_QUERIES: i64 = 16;
const MIN_SPLIT_KEYS: i64 = 128;
const MAX_SPLITS: i64 = 16;

/// The kernel as it runs with split keys: the query heads that share their keys and values are rows of one tile, which
/// then reads those once.
pub(crate) fn with_grouped_rows(kernel: &Kernel) -> Kernel {
    let mut kernel = kernel.clone();
    if let KernelKind::Attention(Attention { key, value, .. }) = &kernel.kind {
        let is_shared = |&axis: &usize| key.index.stride(axis).or(value.index.stride(axis)).is_none();
        if let Some(axis) = kernel.axes_with(Role::Batch).last().filter(is_shared) {
            kernel.axes[axis].role = Role::Row;
        }
    }
    kernel
}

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

/// The small tile with its keys split, for when there are few queries, many keys, and too few tiles for the SMs.
pub(crate) fn split_keys(
    kernel: &Kernel,
    attention: &Attention,
    hardware: Hardware,
    mma: MmaKind,
) -> Option<Config> {
    let [whole, _] = &legal(kernel, attention, hardware.target, mma);
    let grouped = &with_grouped_rows(kernel);
    let (tiles, keys) = (&Count::points(grouped, &[Role::Batch]), Count::points(kernel, &[Role::Key]));
    let heads = tiles.fixed().unwrap_or(MAX_SPLITS).max(1);
    let splits =
        (hardware.sm_count / heads).min(keys.fixed().map_or(MAX_SPLITS, |keys| keys / MIN_SPLIT_KEYS));
    let config = (splits > 1).then(|| with_splits(kernel, whole, splits.min(MAX_SPLITS)))?;
    let config = config.up_to(tiles, hardware.sm_count / 2);
    Some(
        config
            .up_to(&Count::points(grouped, &[Role::Row]), FEW_QUERIES)
            .up_to(&(keys * -1), -2 * MIN_SPLIT_KEYS),
    )
}

pub(crate) fn with_splits(kernel: &Kernel, whole: &Config, splits: i64) -> Config {
    let Strategy::Multistage(tile) = whole.strategy else { unreachable!("attention's tiles are multistage") };
    Tile { splits, ..tile }.config(&with_grouped_rows(kernel), whole.geometry.shared_bytes.into())
}

/// The query, the key and the value.
pub(crate) fn operands<'k>(kernel: &'k Kernel, attention: &'k Attention) -> [Operand<'k>; 3] {
    let format = attention.precision;
    let operand =
        |name, access, mn, k| Operand { name, kernel, access, mn, k, windows: &[], format, encoding: None };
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

/// Defines `keys`: a function that gives a query's range, or else the number of keys.
pub(crate) fn print_keys(printer: &mut Printer<'_>, attention: &Attention) {
    if let Some([start, end]) = attention.range {
        printer.lambda("keys", "Index row", |printer| {
            printer.unravel("row", &[Role::Row], None);
            let range = format!("return KeyRange<Index>{{Index({}), Index({})}};", name(start), name(end));
            printer.evaluate(Part {
                effects: vec![(start, "// The query's keys.".into()), (end, range)],
                ..Part::default()
            });
        });
    } else {
        emit!(printer, "const Index keys = {};", printer.points(&[Role::Key]));
    }
}

pub(crate) fn print(printer: &mut Printer<'_>, attention: &Attention, tile: Tile) {
    let (kernel, Tile { rows, columns, tile_k, stages, splits, .. }) = (printer.kernel, tile);
    let features = features(kernel, attention);
    tile.introduce(printer, attention.precision);
    let smem_tiles = [[rows, features], [tile_k, features], [columns, tile_k]];
    for (operand, [mn, tile_k]) in operands(kernel, attention).iter().zip(smem_tiles) {
        operand.print(printer, tile.mma, mn, tile_k);
    }
    print_score(printer, attention, tile.mma);
    print_keys(printer, attention);
    let epilogue = epilogue(kernel, attention);
    epilogue.print_type(printer);
    print_epilogue_op(printer, attention, epilogue);
    emit!(
        printer,
        "multistage_attention<Accumulator, {tile_k}, {stages}, BlockEpilogue, {features}, ZeroedRows::{:?}, {splits}>(",
        attention.zeroed
    );
    emit!(
        printer,
        "    coord, Index({}), keys, query, key, value, score, epilogue_op{});",
        printer.points(&[Role::Key]),
        if splits > 1 { ", partials, pass" } else { "" }
    );
}
