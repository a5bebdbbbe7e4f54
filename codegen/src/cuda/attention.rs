//! Attention kernels: a block takes a tile of the output through all the keys.

use super::choice::{Choice, Count};
use super::printer::{Printer, emit};
use super::tile::{Operand, Tile, is_downward};
use super::vector::{Vector, width};
use crate::ir::{Attention, Kernel, Role};

pub(super) fn choices(kernel: &Kernel, attention: &Attention) -> Vec<Choice> {
    // The values of 64 keys must fit in shared memory beside their weights.
    let columns = 256 / attention.precision.storage().size() as i64;
    let [few, many] = [32, 64].map(|rows| Tile::new(kernel, rows, columns).choice(kernel));
    vec![few.up_to(&Count::points(kernel, &[Role::Row]), 32), many]
}

pub(super) fn print(printer: &mut Printer<'_>, attention: &Attention, tile: Tile) {
    let kernel = printer.kernel;
    let format = attention.precision;
    tile.introduce(printer);
    let fetches = [
        ("query", &attention.query, Role::Row, &[Role::Depth]),
        ("key", &attention.key, Role::Key, &[Role::Depth]),
        ("value", &attention.value, Role::Column, &[Role::Key]),
    ]
    .map(|(name, access, lines, depth)| {
        Operand { name, access, lines, depth, windows: &[] }.print(printer, format)
    });

    printer.lambda("score", "Index row, Index position, f32 product", |printer| {
        printer.unravel("row", &[Role::Row], None);
        printer.unravel("position", &[Role::Key], None);
        printer.evaluate_and_return(attention.score, printer.products("product"));
    });

    let output = &attention.output;
    let vector = kernel.axes_with(Role::Column).last().map(|axis| Vector { axis, width: 4 });
    let run = width(vector.filter(|vector| vector.covers(kernel, output)));
    printer.lambda("finish", &format!("Index row, Index column, Pack<f32, {run}> results"), |printer| {
        printer.unravel("row", &[Role::Row], None);
        printer.unravel("column", &[Role::Column], None);
        let dtype = kernel.buffers[output.buffer].dtype;
        emit!(printer, "store({}, narrow_all<{dtype}>(results));", printer.address(output));
    });

    let (arguments, fetches) = (tile.arguments(format), fetches.join(", "));
    let (downward, zero_nan_rows) = (is_downward(kernel, output), attention.zero_nan_rows);
    let (keys, depth) = (printer.points(&[Role::Key]), printer.points(&[Role::Depth]));
    emit!(printer, "attend<{arguments}, {fetches}, {run}, {downward}, {zero_nan_rows}, Index>(");
    emit!(printer, "    rows, columns, {keys}, {depth}, query, key, value, score, finish);");
}
