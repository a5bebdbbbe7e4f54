//! What Contract and Attention kernels share: a block's tile of the result, and how it leaves the block.

use super::choice::{Choice, Count, Strategy};
use super::printer::{Printer, emit};
use super::target::Family;
use super::vector::{Vector, is_contiguous, width};
use crate::Precision;
use crate::ir::{Access, Kernel, Role};

/// The part of a product that one block computes, and the pipeline that feeds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tile {
    pub family: Family,
    /// Each side is a power of two.
    pub rows: i64,
    pub columns: i64,
    /// The grid of the block's warps: how many down, and how many across.
    pub warps: [i64; 2],
    /// The depths, or in attention the keys, that each stage of the pipeline holds.
    pub step: i64,
    pub stages: i64,
    /// The blocks that share the tile, each of which sums over a part of the depth.
    pub parts: i64,
}

impl Tile {
    pub fn blocks(self, kernel: &Kernel) -> Count {
        Count::points(kernel, &[Role::Batch])
            * Count::groups(kernel, &[Role::Row], self.rows)
            * Count::groups(kernel, &[Role::Column], self.columns)
            * self.parts.into()
    }

    /// The bytes of the stages that it takes to pass over the axes of `roles`, if each step has `lines`.
    pub fn pipeline_bytes(self, kernel: &Kernel, roles: &[Role], lines: i64, format: Precision) -> i64 {
        let steps = Count::groups(kernel, roles, self.step).fixed().unwrap_or(self.stages);
        steps.min(self.stages) * self.step * lines * element_bytes(format)
    }

    /// The bytes of the sums as `Outlet` in `outlet.cuh` pads them, whichever way they leave.
    pub fn outlet_bytes(self) -> i64 {
        4 * (self.rows * self.columns + (8 * self.rows).max(4 * self.columns))
    }

    /// The choice of this tile, whose operands take `operand_bytes` of shared memory until its sums do.
    pub fn choice(self, kernel: &Kernel, operand_bytes: i64) -> Choice {
        let threads = 32 * self.warps[0] * self.warps[1];
        let mut choice = Choice::new(Strategy::Tiles(self), self.blocks(kernel), threads);
        choice.geometry.shared_bytes = operand_bytes.max(self.outlet_bytes()) as u32;
        if self.parts > 1 {
            choice.geometry.passes = 2;
            choice.geometry.scratch_per_block = self.outlet_bytes() as usize;
        }
        choice
    }

    /// Defines the type `Sums`, and this block's `region` and `Batch` axes.
    pub fn introduce(self, printer: &mut Printer<'_>, format: Precision) {
        self.print_type(printer, format);
        match self.parts {
            1 => printer.line("Index block = blockIdx.x;"),
            parts => emit!(printer, "Index block = blockIdx.x / {parts};"),
        }
        self.locate(printer);
    }

    /// Defines the type `Sums`.
    pub fn print_type(self, printer: &mut Printer<'_>, format: Precision) {
        let Self { rows, columns, warps: [down, across], .. } = self;
        let family = self.family.min(Family::Wgmma);
        emit!(
            printer,
            "using Sums = Tile<Family::{family:?}, {format}, {rows}, {columns}, {down}, {across}>;"
        );
    }

    /// Defines the `region` and the `Batch` axes of the tile whose number is `block`.
    pub fn locate(self, printer: &mut Printer<'_>) {
        let [rows, columns] = [Role::Row, Role::Column].map(|role| printer.points(&[role]));
        emit!(printer, "const auto region = take_tile<Sums, Index>(block, {rows}, {columns});");
        printer.unravel("block", &[Role::Batch], None);
    }
}

pub(super) fn element_bytes(format: Precision) -> i64 {
    format.storage().size() as i64
}

/// The width of a tile that is at most `most` wide, and no wider than the kernel needs.
pub(super) fn columns_needed(kernel: &Kernel, most: i64) -> i64 {
    let needed = Count::points(kernel, &[Role::Column]).fixed().unwrap_or(most).clamp(32, most);
    (needed as u64).next_power_of_two() as i64
}

/// How a tile's results are dealt to threads to be finished and stored.
#[derive(Clone, Copy)]
pub(super) struct Outlet {
    /// Neighbouring threads take neighbouring rows, and not neighbouring columns.
    downward: bool,
    pub vector: Option<Vector>,
}

impl Outlet {
    /// The way that suits `targets`. `widest(axis, most)` is the vector to use along an axis.
    pub fn new<'a>(
        kernel: &Kernel,
        mut targets: impl Iterator<Item = &'a Access>,
        widest: impl FnOnce(usize, i64) -> Option<Vector>,
    ) -> Self {
        let runs_along = |target, role| kernel.axes_with(role).any(|axis| is_contiguous(target, axis));
        let downward =
            targets.all(|target| runs_along(target, Role::Row) && !runs_along(target, Role::Column));
        let (role, most) = if downward { (Role::Row, 4) } else { (Role::Column, 8) };
        Self { downward, vector: kernel.axes_with(role).last().and_then(|axis| widest(axis, most)) }
    }

    /// Defines the type `Exit`.
    pub fn print_type(self, printer: &mut Printer<'_>) {
        emit!(printer, "using Exit = Outlet<Sums, {}, {}>;", width(self.vector), self.downward);
    }

    /// Defines the function `finish`, in which `inside` returns a function of the [`sums`](Self::sums).
    pub fn print_finish(self, printer: &mut Printer<'_>, inside: impl FnOnce(&mut Printer<'_>)) {
        printer.lambda("finish", "Index row, Index column", |printer| {
            printer.unravel("row", &[Role::Row], None);
            printer.unravel("column", &[Role::Column], None);
            inside(printer);
        });
    }

    /// The declaration of a run of sums.
    pub fn sums(self) -> String {
        format!("Pack<f32, {}> sums", width(self.vector))
    }
}
