//! Contract kernels: a matmul or conv as tiles of an implicit matrix product, with the body as the
//! epilogue; or as a reduction, where the result is too thin for tiles.

use super::body::Part;
use super::choice::{Choice, Count};
use super::printer::{Printer, emit};
use super::row;
use super::tile::{Operand, Tile, is_downward};
use super::vector::{Vector, width};
use crate::ir::{Contract, Kernel, Role};

const SUMMED: &[Role] = &[Role::Tap, Role::Depth];

/// With fewer blocks than this, smaller tiles keep more of a GPU's multiprocessors busy.
const FEW_BLOCKS: i64 = 100;

/// Whether most of any tile would be empty, as in a depthwise conv.
pub(super) fn is_narrow(kernel: &Kernel) -> bool {
    Count::points(kernel, &[Role::Column]).fixed().is_some_and(|columns| columns < 8)
}

pub(super) fn choices(kernel: &Kernel, reduction: &Kernel) -> Vec<Choice> {
    let reductions = row::choices(reduction);
    if is_narrow(kernel) {
        return reductions;
    }
    let rows = Count::points(kernel, &[Role::Row]);
    let mut choices: Vec<Choice> = reductions.into_iter().map(|choice| choice.up_to(&rows, 2)).collect();
    let [small, medium, large] = [32, 64, 128].map(|side| Tile::new(kernel, side, side));
    for (tile, next) in [(small, medium), (medium, large)] {
        choices.push(tile.choice(kernel).up_to(&rows, tile.rows));
        choices.push(tile.choice(kernel).up_to(&next.blocks(kernel), FEW_BLOCKS));
    }
    choices.push(large.choice(kernel));
    choices
}

pub(super) fn print(printer: &mut Printer<'_>, contract: &Contract, tile: Tile) {
    let kernel = printer.kernel;
    let &Contract { ref lhs, ref rhs, ref windows, precision: format } = contract;
    tile.introduce(printer);
    let lhs =
        Operand { name: "lhs", access: lhs, lines: Role::Row, depth: SUMMED, windows }.print(printer, format);
    let rhs = Operand { name: "rhs", access: rhs, lines: Role::Column, depth: SUMMED, windows: &[] }
        .print(printer, format);

    let downward = kernel.stores.iter().all(|store| is_downward(kernel, &store.target));
    let column = kernel.axes_with(Role::Column).last().filter(|_| !downward);
    let vector = column.and_then(|axis| Vector::along(kernel, axis, 4));
    let run = width(vector);
    printer.lambda("finish", &format!("Index row, Index column, Pack<f32, {run}> products"), |printer| {
        printer.unravel("row", &[Role::Row], None);
        printer.unravel("column", &[Role::Column], None);
        let given = printer.products(if vector.is_some() { "products[lane]" } else { "products[0]" });
        printer.evaluate(Part { vector, stores: kernel.stores.iter().collect(), given, ..Part::default() });
    });
    emit!(printer, "contract<{}, {lhs}, {rhs}, {run}, {downward}, Index>(", tile.arguments(format));
    emit!(printer, "    rows, columns, {}, lhs, rhs, finish);", printer.points(SUMMED));
}
