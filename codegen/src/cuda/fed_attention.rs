//! Attention kernels that Hopper's copy engine feeds.

use super::attention::{self, features, operands};
use super::boxes::Boxes;
use super::choice::{Choice, Count};
use super::contract::MULTIPROCESSORS;
use super::fed::{Fed, first_line};
use super::printer::{Printer, emit};
use super::target::Family;
use super::tile::{Tile, columns_needed};
use crate::ir::{Attention, Kernel, Role};

const MOST_STAGES: i64 = 4;

/// The lines and the depths of a slice of queries, of keys and of values.
fn slices(kernel: &Kernel, attention: &Attention, tile: Tile) -> [[i64; 2]; 3] {
    let features = features(kernel, attention);
    [[tile.rows, features], [tile.step, features], [tile.columns, tile.step]]
}

/// With a second stage of queries, those of the next tile arrive while this one's are in use.
fn query_stages(kernel: &Kernel, attention: &Attention) -> i64 {
    if features(kernel, attention) <= 64 { 2 } else { 1 }
}

/// The tile of this many queries, if the copy engine can bring the operands.
fn choice(kernel: &Kernel, attention: &Attention, rows: i64) -> Option<Choice> {
    let boxes = operands(kernel, attention).map(Boxes::new).into_iter().collect::<Option<Vec<_>>>()?;
    let keys = Count::points(kernel, &[Role::Key]).fixed().unwrap_or(i64::MAX);
    let step = if keys <= 64 || features(kernel, attention) > 128 { 64 } else { 128 };
    let (family, columns) = (Family::Tma, columns_needed(kernel, 128));
    let tile = Tile { family, rows, columns, warps: [rows / 16, 1], step, stages: 0, parts: 1 };
    let mut fed = Fed { tile, crews: 1, patch: columns.min(64), residents: 1 };

    let slices = slices(kernel, attention, tile);
    let [query, key, value] = slices.map(|[lines, depths]| 2 * lines * depths);
    let queries = query * query_stages(kernel, attention);
    fed.tile.stages = ((fed.room() - queries) / (key + value)).min(MOST_STAGES);
    let maps = boxes.iter().zip(slices).map(|(boxes, [lines, depths])| boxes.map(lines, depths));
    Some(fed.choice(kernel, queries + fed.tile.stages * (key + value), maps.collect()))
}

pub(super) fn legal(kernel: &Kernel, attention: &Attention) -> Vec<Choice> {
    [64, 128].into_iter().filter_map(|rows| choice(kernel, attention, rows)).collect()
}

pub(super) fn preferred(kernel: &Kernel, attention: &Attention) -> Vec<Choice> {
    let [small, large] = &legal(kernel, attention)[..] else { return Vec::new() };
    let queries = Count::points(kernel, &[Role::Row]);
    let few = small.clone().up_to(&small.geometry.blocks, MULTIPROCESSORS);
    vec![small.clone().up_to(&queries, 64), few, large.clone()]
}

pub(super) fn print(printer: &mut Printer<'_>, attention: &Attention, fed: Fed) {
    let (kernel, Fed { tile, patch, .. }) = (printer.kernel, fed);
    let boxes = operands(kernel, attention).map(|it| Boxes::new(it).expect("only such operands are fed"));
    let types = ["Query", "Key", "Value"];
    tile.print_type(printer, attention.precision);
    for ((boxes, name), [lines, depths]) in boxes.iter().zip(types).zip(slices(kernel, attention, tile)) {
        boxes.print_slice(printer, name, lines, depths);
    }
    let outlet = attention::outlet(kernel, attention);
    outlet.print_type(printer);

    let [key, depth] = [Role::Key, Role::Depth].map(|role| kernel.axes_with(role).start);
    fed.print_each(printer, "head_of", |printer| {
        for (map, line) in [Some(Role::Row), None, Some(Role::Column)].into_iter().enumerate() {
            boxes[map].print(printer, types[map], map, |printer| {
                line.into_iter().for_each(|role| first_line(printer, role));
                emit!(printer, "const Index i{key} = step * {}, i{depth} = 0;", tile.step);
            });
        }
        attention::print_score(printer, attention, tile.family);
        attention::print_finish(printer, attention, outlet);
        printer.line("return make_head(region, query, key, value, score, finish);");
    });
    let stages = format!("{}, {}", query_stages(kernel, attention), tile.stages);
    emit!(
        printer,
        "attend_fed<Sums, Query, Key, Value, {stages}, Exit, {patch}, {}>(",
        attention.zero_nan_rows
    );
    emit!(printer, "    {}, Index({}), head_of);", fed.tiles(printer), printer.points(&[Role::Key]));
}
