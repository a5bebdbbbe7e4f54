//! Contract kernels: a matmul or conv as tiles of an implicit matrix product, with the body as the
//! epilogue; or as a reduction, where the result is too thin for tiles.

use super::body::Part;
use super::choice::{Choice, Count};
use super::operand::Operand;
use super::printer::{Printer, emit};
use super::row;
use super::target::{Family, Target};
use super::tile::{Outlet, Tile, columns_needed, element_bytes};
use super::vector::Vector;
use crate::ir::{Contract, Kernel, Role};

const SUMMED: &[Role] = &[Role::Tap, Role::Depth];

/// The multiprocessors of the GPU that the rules are made for, an H100.
pub(super) const MULTIPROCESSORS: i64 = 132;
/// Tensor cores take about as long to sum over this depth as a launch takes.
pub(super) const LONG_DEPTH: i64 = 2048;
/// The most blocks that splitting the depth makes: about two for each multiprocessor.
const SPLIT_BLOCKS: i64 = 256;
/// The numbers of parts that a depth may be split into, each with how many times the least depth
/// that is split at all it needs.
const SPLITS: [(i64, i64); 3] = [(64, 8), (16, 2), (4, 1)];

/// Whether most of any tile would be empty, as in a depthwise conv.
pub(super) fn is_narrow(kernel: &Kernel) -> bool {
    Count::points(kernel, &[Role::Column]).fixed().is_some_and(|columns| columns < 8)
}

/// Whether tiles of 256 columns would waste little more than those of 128.
pub(super) fn fills_widest_tile(kernel: &Kernel) -> bool {
    let columns = Count::points(kernel, &[Role::Column]).fixed();
    columns.is_none_or(|columns| columns >= 1024 || !(1..=128).contains(&(columns % 256)))
}

pub(super) fn operands<'k>(kernel: &'k Kernel, contract: &'k Contract) -> [Operand<'k>; 2] {
    let &Contract { ref lhs, ref rhs, ref windows, precision: format } = contract;
    let lhs =
        Operand { name: "lhs", kernel, access: lhs, lines: &[Role::Row], depth: SUMMED, windows, format };
    [lhs, Operand { name: "rhs", access: rhs, lines: &[Role::Column], windows: &[], ..lhs }]
}

/// The tiles of one family that can run a kernel.
pub(super) struct Tiles<'k> {
    kernel: &'k Kernel,
    contract: &'k Contract,
    /// Whether neither operand passes through registers.
    are_copied: bool,
    /// From the smallest to the largest.
    tiles: Vec<Tile>,
}

impl<'k> Tiles<'k> {
    pub fn new(kernel: &'k Kernel, contract: &'k Contract, target: Target, family: Family) -> Self {
        let element = element_bytes(contract.precision);
        let is_shallow = Count::groups(kernel, SUMMED, 64 / element).fixed().is_some_and(|steps| steps <= 1);
        let tile = |rows, most, warps, step_bytes: i64, stages| {
            let step = if is_shallow { 64 } else { step_bytes } / element;
            Tile { family, rows, columns: columns_needed(kernel, most), warps, step, stages, parts: 1 }
        };
        // Two blocks of any tile but the widest fit on a multiprocessor, so that one multiplies while
        // the other starts or ends.
        let mut tiles = if family == Family::Wgmma {
            let stages = if columns_needed(kernel, 128) < 128 { 4 } else { 3 };
            vec![tile(64, 64, [4, 1], 128, 5), tile(128, 128, [8, 1], 128, stages)]
        } else {
            let widest = columns_needed(kernel, if target == Target::Turing { 64 } else { 128 });
            let warps = [2, if widest == 128 { 4 } else { 2 }];
            vec![tile(32, 32, [2, 2], 128, 4), tile(64, 64, [2, 2], 128, 3), tile(128, widest, warps, 64, 4)]
        };
        // Its sums leave no registers for operands to pass through.
        let are_copied = operands(kernel, contract).iter().all(|operand| operand.is_copied(family));
        if family == Family::Wgmma && are_copied && columns_needed(kernel, 256) == 256 {
            tiles.push(tile(128, 256, [8, 1], 128, 4));
        }
        Self { kernel, contract, are_copied, tiles }
    }

    fn choice(&self, tile: Tile) -> Choice {
        let lines = tile.rows + tile.columns;
        let operand_bytes = tile.pipeline_bytes(self.kernel, SUMMED, lines, self.contract.precision);
        let mut choice = tile.choice(self.kernel, operand_bytes);
        // Left alone, the compiler takes just too many registers for two blocks of 256 threads.
        if tile.columns <= if self.are_copied { 128 } else { 64 } {
            choice.geometry.residents = 2;
        }
        choice
    }

    fn split(&self, parts: i64) -> Choice {
        self.choice(Tile { parts, ..self.tiles[0] })
    }

    /// Every tile, whole and split. A split is left out where its scratch memory would be vast, and a
    /// narrow product has none, as its weights may be packed for a thread to each output.
    pub fn legal(&self) -> Vec<Choice> {
        if is_narrow(self.kernel) {
            return Vec::new();
        }
        let splits = SPLITS.map(|(parts, _)| self.split(parts));
        let splits = splits.map(|split| split.clone().up_to(&split.geometry.blocks, 8 * SPLIT_BLOCKS));
        self.tiles.iter().rev().map(|&tile| self.choice(tile)).chain(splits.into_iter().rev()).collect()
    }

    /// With no more blocks than this, a smaller tile does better. `wgmma` is so fast that tiles are bound
    /// by what they load, which a smaller one doubles.
    fn few_blocks(&self) -> i64 {
        if self.tiles[0].family == Family::Wgmma { MULTIPROCESSORS / 2 } else { MULTIPROCESSORS * 3 / 4 }
    }

    /// The largest tile that makes enough blocks. Where none does, a long depth is split.
    fn preferred(&self) -> Vec<Choice> {
        let (kernel, smallest) = (self.kernel, self.tiles[0]);
        let (rows, depth) = (Count::points(kernel, &[Role::Row]), Count::points(kernel, SUMMED));
        let blocks = smallest.blocks(kernel);
        let long = if smallest.family == Family::Plain { LONG_DEPTH / 4 } else { LONG_DEPTH };
        let mut choices =
            vec![self.choice(smallest).up_to(&blocks, SPLIT_BLOCKS / 4).up_to(&depth, long - 1)];
        let split = |parts| self.split(parts).up_to(&blocks, SPLIT_BLOCKS / parts);
        for pair in SPLITS.windows(2).rev() {
            choices.push(split(pair[1].0).up_to(&depth, long * pair[0].1 - 1));
        }
        choices.extend(SPLITS.map(|(parts, _)| split(parts)));

        for pair in self.tiles.windows(2) {
            let (choice, next) = (self.choice(pair[0]), pair[1]);
            let next_blocks = next.blocks(kernel);
            choices.push(choice.clone().up_to(&next_blocks, self.few_blocks()));
            if next.rows > pair[0].rows {
                choices.push(choice.up_to(&rows, pair[0].rows));
                continue;
            }
            // The widest tile has a multiprocessor to itself, so it needs a main loop that dwarfs its
            // epilogue, columns that fill it, and no second wave of blocks that is less than half full.
            if !fills_widest_tile(kernel) {
                choices.push(choice.clone());
            }
            choices.push(choice.clone().up_to(&depth, 1023));
            choices.push(self.choice(next).up_to(&next_blocks, MULTIPROCESSORS));
            choices.push(choice.up_to(&next_blocks, MULTIPROCESSORS * 3 / 2));
        }
        choices.extend(self.tiles.last().map(|&largest| self.choice(largest)));
        choices
    }
}

/// `faster` comes before the tiles, for the sizes that it suits.
pub(super) fn choices(tiles: &Tiles<'_>, reduction: &Kernel, faster: Vec<Choice>) -> Vec<Choice> {
    let reductions = row::choices(reduction);
    if is_narrow(tiles.kernel) {
        return reductions;
    }
    let rows = Count::points(tiles.kernel, &[Role::Row]);
    reductions
        .into_iter()
        .map(|choice| choice.up_to(&rows, 2))
        .chain(faster)
        .chain(tiles.preferred())
        .collect()
}

pub(super) fn outlet(kernel: &Kernel) -> Outlet {
    let targets = kernel.stores.iter().map(|store| &store.target);
    Outlet::new(kernel, targets, |axis, most| Vector::along(kernel, axis, most))
}

/// Defines `finish`, which is the body.
pub(super) fn print_finish(printer: &mut Printer<'_>, outlet: Outlet) {
    outlet.print_finish(printer, |printer| {
        let (vector, stores) = (outlet.vector, printer.kernel.stores.iter().collect());
        let given = printer.products(if vector.is_some() { "sums[lane]" } else { "sums[0]" });
        printer.evaluate_later(Part { vector, stores, given, ..Part::default() }, &outlet.sums());
    });
}

pub(super) fn print(printer: &mut Printer<'_>, contract: &Contract, tile: Tile) {
    let kernel = printer.kernel;
    tile.introduce(printer, contract.precision);
    for (operand, lines) in operands(kernel, contract).iter().zip([tile.rows, tile.columns]) {
        operand.print(printer, tile.family, lines, tile.step);
    }

    let outlet = outlet(kernel);
    outlet.print_type(printer);
    print_finish(printer, outlet);

    let shape = format!("Sums, {}, {}, Exit", tile.step, tile.stages);
    let arguments = format!("region, Index({}), lhs, rhs, finish", printer.points(SUMMED));
    match tile.parts {
        1 => emit!(printer, "contract<{shape}>({arguments});"),
        parts => emit!(printer, "contract_in_parts<{shape}, {parts}>({arguments}, partials, pass);"),
    }
}
