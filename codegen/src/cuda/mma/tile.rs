//! A block's tile of the result, in a GEMM or in attention: its grid, its shared memory and its position.

use crate::Precision;
use crate::cuda::config::{Config, Count, Strategy, Tile};
use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::target::MmaKind;
use crate::ir::{Kernel, Role};

impl Tile {
    pub fn blocks(self, kernel: &Kernel) -> Count {
        Count::points(kernel, &[Role::Batch])
            * Count::tiles(kernel, &[Role::Row], self.rows)
            * Count::tiles(kernel, &[Role::Column], self.columns)
            * self.splits
    }

    /// The bytes of the stages that a loop over the axes of `roles` uses, if the operands' M and N add up to
    /// `mn`.
    pub fn pipeline_bytes(self, kernel: &Kernel, roles: &[Role], mn: i64, format: Precision) -> i64 {
        let steps = Count::tiles(kernel, roles, self.tile_k).fixed().unwrap_or(self.stages);
        steps.min(self.stages) * self.tile_k * mn * element_bytes(format)
    }

    pub fn warp_count(self) -> i64 {
        self.warps[0] * self.warps[1]
    }

    /// The shared memory in which the epilogue stages results. Split-K stages them in scratch memory instead.
    pub fn staging_bytes(self) -> i64 {
        match self.epilogue_columns {
            _ if self.splits > 1 => 0,
            Some(columns) => self.warp_count() * padded_bytes(16, columns),
            None => padded_bytes(self.rows, self.columns),
        }
    }

    /// The configuration of this tile. The epilogue reuses the `operand_bytes` of shared memory.
    pub fn config(self, kernel: &Kernel, operand_bytes: i64) -> Config {
        let mut config = Config::new(Strategy::Multistage(self), self.blocks(kernel), 32 * self.warp_count());
        config.geometry.shared_bytes = operand_bytes.max(self.staging_bytes()) as u32;
        if self.splits > 1 {
            config.geometry.passes = 2;
            config.geometry.scratch_per_block = padded_bytes(self.rows, self.columns) as usize;
        }
        config
    }

    /// Defines the type `Accumulator`, and this block's `coord` and `Batch` axes.
    pub fn introduce(self, printer: &mut Printer<'_>, format: Precision) {
        self.print_type(printer, format);
        match self.splits {
            1 => printer.line("Index block = blockIdx.x;"),
            splits => emit!(printer, "Index block = blockIdx.x / {splits};"),
        }
        self.locate(printer);
    }

    /// Defines the type `Accumulator`.
    pub fn print_type(self, printer: &mut Printer<'_>, format: Precision) {
        let Self { rows, columns, warps: [down, across], .. } = self;
        let mma = self.mma.min(MmaKind::Wgmma);
        emit!(
            printer,
            "using Accumulator = Tile<MmaKind::{mma:?}, {format}, {rows}, {columns}, {down}, {across}>;"
        );
    }

    /// Defines the `coord` and the `Batch` axes of the tile whose number is `block`.
    pub fn locate(self, printer: &mut Printer<'_>) {
        let [rows, columns] = [Role::Row, Role::Column].map(|role| printer.points(&[role]));
        emit!(printer, "const auto coord = schedule_tile<Accumulator, Index>(block, {rows}, {columns});");
        printer.unravel("block", &[Role::Batch], None);
    }
}

/// The bytes of a tile of sums as `Epilogue` in `epilogue.cuh` pads it, in the larger of its two layouts.
fn padded_bytes(rows: i64, columns: i64) -> i64 {
    4 * (rows * columns + (8 * rows).max(4 * columns))
}

pub(crate) fn element_bytes(format: Precision) -> i64 {
    format.storage().size() as i64
}

/// The width of a tile that is at most `max` wide, and no wider than the kernel needs.
pub(crate) fn columns_needed(kernel: &Kernel, max: i64) -> i64 {
    let needed = Count::points(kernel, &[Role::Column]).fixed().unwrap_or(max).clamp(32, max);
    ((needed as u64).next_power_of_two() as i64).min(max)
}
