//! Contract kernels that Hopper's copy engine feeds.

use super::boxes::Boxes;
use super::choice::{Choice, Count};
use super::contract::{self, LONG_DEPTH, MULTIPROCESSORS, fills_widest_tile, is_narrow, operands};
use super::fed::{Fed, first_line};
use super::printer::{Printer, emit, groups};
use super::target::Family;
use super::tile::{Tile, columns_needed};
use super::vector::{accesses, bulk, is_contiguous, loads};
use crate::ir::{Contract, Kernel, Op, Role};

/// More stages than this hide no more latency.
const MOST_STAGES: i64 = 12;
/// Each tap takes a step of its own, which fewer channels than this would leave mostly empty.
const FEWEST_CHANNELS: i64 = 16;

/// The ways in which the copy engine can feed a kernel.
pub(super) struct FedTiles<'k> {
    kernel: &'k Kernel,
    operands: [Boxes<'k>; 2],
    /// The depths in a stage.
    step: i64,
}

impl<'k> FedTiles<'k> {
    pub fn new(kernel: &'k Kernel, contract: &'k Contract) -> Option<Self> {
        let [lhs, rhs] = operands(kernel, contract).map(Boxes::new);
        let depth = Count::points(kernel, &[Role::Depth]).fixed().unwrap_or(i64::MAX);
        let is_worth = !is_narrow(kernel) && (contract.windows.is_empty() || depth >= FEWEST_CHANNELS);
        is_worth.then_some(Self { kernel, operands: [lhs?, rhs?], step: if depth <= 32 { 32 } else { 64 } })
    }

    /// A tile of at most `columns`, for each of `crews` of this many `warps`.
    fn choice(&self, [rows, columns]: [i64; 2], warps: i64, crews: i64, parts: i64) -> Choice {
        let columns = columns_needed(self.kernel, 256).min(columns);
        let (family, step) = (Family::Tma, self.step);
        let tile = Tile { family, rows, columns, warps: [warps, 1], step, stages: 0, parts };
        let (stage_bytes, residents) = (2 * step * (rows + columns), if warps * crews == 4 { 2 } else { 1 });
        let mut fed = Fed { tile, crews, patch: columns.min(64), residents };
        if fed.room() / stage_bytes < 4 {
            fed.patch = 32;
        }
        fed.tile.stages = (fed.room() / stage_bytes).min(MOST_STAGES);
        let maps = self.operands.iter().zip([rows, columns]).map(|(boxes, lines)| boxes.map(lines, step));
        fed.choice(self.kernel, fed.tile.stages * stage_bytes, maps.collect())
    }

    /// From the largest to the smallest. The middle one has two crews.
    fn tiles(&self) -> [Choice; 3] {
        [self.choice([128, 256], 8, 1, 1), self.choice([128, 128], 4, 2, 1), self.choice([64, 64], 4, 1, 1)]
    }

    pub fn legal(&self) -> Vec<Choice> {
        self.tiles().into()
    }

    pub fn preferred(&self) -> Vec<Choice> {
        let [wide, square, small] = self.tiles();
        let depth = Count::points(self.kernel, &[Role::Tap, Role::Depth]);
        let (blocks, few) = (small.geometry.blocks.clone(), MULTIPROCESSORS / 2);
        let mut choices = vec![
            small.clone().up_to(&blocks, few).up_to(&depth, LONG_DEPTH - 1),
            self.choice([64, 64], 4, 1, 4).up_to(&blocks, few),
            small.up_to(&square.geometry.blocks, MULTIPROCESSORS),
        ];
        if !fills_widest_tile(self.kernel) {
            choices.push(square);
            return choices;
        }
        // The wide tile loads the least, but nothing hides its epilogue, and its last wave wastes the most.
        choices.push(square.clone().up_to(&depth, LONG_DEPTH - 1));
        choices.push(square.up_to(&wide.geometry.blocks, 3 * MULTIPROCESSORS));
        choices.push(wide);
        choices
    }
}

pub(super) fn print(printer: &mut Printer<'_>, contract: &Contract, fed: Fed) {
    let (kernel, Fed { tile, crews, patch, .. }) = (printer.kernel, fed);
    let [lhs, rhs] = operands(kernel, contract).map(|it| Boxes::new(it).expect("only such operands are fed"));
    tile.print_type(printer, contract.precision);
    lhs.print_slice(printer, "Left", tile.rows, tile.step);
    rhs.print_slice(printer, "Right", tile.columns, tile.step);
    let outlet = contract::outlet(kernel);
    outlet.print_type(printer);

    let depth = kernel.axes_with(Role::Depth).start;
    let steps_of_tap = match kernel.axes[depth].extent {
        extent if extent.fixed().is_some() => groups(extent, tile.step),
        _ => format!("(({} + {}) / {})", printer.points(&[Role::Depth]), tile.step - 1, tile.step),
    };
    fed.print_each(printer, "product_of", |printer| {
        for (map, (boxes, slice, role)) in
            [(lhs, "Left", Role::Row), (rhs, "Right", Role::Column)].iter().enumerate()
        {
            boxes.print(printer, slice, map, |printer| {
                first_line(printer, *role);
                match contract.windows.is_empty() {
                    true => emit!(printer, "const Index i{depth} = step * {};", tile.step),
                    false => {
                        emit!(printer, "const Index i{depth} = peel(step, {steps_of_tap}) * {};", tile.step)
                    }
                }
                printer.unravel("step", &[Role::Tap], None);
            });
        }
        print_foresee(printer);
        contract::print_finish(printer, outlet);
        printer.line("return make_product(region, lhs, rhs, foresee, finish);");
    });

    let Tile { stages, parts, .. } = tile;
    let is_constant = kernel.buffers[contract.rhs.buffer].packable;
    emit!(
        printer,
        "FedContract<Sums, Left, Right, {stages}, {crews}, Exit, {patch}, {parts}>::run<{is_constant}>("
    );
    emit!(
        printer,
        "    {}, Index({} * {steps_of_tap}), map0, map1, product_of{});",
        fed.tiles(printer),
        printer.points(&[Role::Tap]),
        if parts > 1 { ", partials, pass" } else { "" }
    );
}

/// Defines `foresee`, which prefetches what the epilogue reads as much of as it writes, such as a residual.
fn print_foresee(printer: &mut Printer<'_>) {
    let kernel = printer.kernel;
    let large: Vec<_> = bulk(kernel, accesses(kernel).collect()).collect();
    let ahead = loads(kernel).filter(|&(value, source)| {
        matches!(kernel.body[value.0].op, Op::Load { guard: None, .. })
            && source.index.values().next().is_none()
            && kernel.axes_with(Role::Column).all(|axis| is_contiguous(source, axis))
            && large.contains(&source)
    });
    printer.lambda("foresee", "Index row, Index column", |printer| {
        for (number, (_, source)) in ahead.enumerate() {
            if number == 0 {
                printer.unravel("row", &[Role::Row], None);
                printer.unravel("column", &[Role::Column], None);
            }
            emit!(printer, "prefetch({});", printer.address(source));
        }
    });
}
