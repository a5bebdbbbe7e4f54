//! The block layout and the shared-memory budget of Hopper's persistent, warp-specialised kernels.

use crate::cuda::config::{Config, Strategy, TensorMap, WarpSpecialized};
use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::hardware::Hardware;
use crate::ir::{Kernel, Role};

/// The producer warpgroup.
const PRODUCER_THREADS: i64 = 128;
/// Room for the mbarriers of every pipeline.
const BARRIER_BYTES: i64 = 256;
/// The registers per thread that `setmaxnreg` redistributes in a block of three warpgroups: see `WarpRoles`.
const REDISTRIBUTED_REGISTERS: u32 = (40 + 2 * 232) / 3;

impl WarpSpecialized {
    fn warps(self) -> i64 {
        self.consumers * self.tile.warps[0]
    }

    /// The shared memory that is not for operands: the mbarriers, and each warp's epilogue staging.
    fn overhead(self) -> i64 {
        BARRIER_BYTES + self.consumers * self.tile.staging_bytes()
    }

    /// The shared memory that is left for operands.
    pub fn operand_budget(self, hardware: Hardware) -> i64 {
        hardware.shared_budget(self.blocks_per_sm) - self.overhead()
    }

    /// The columns that a warp's epilogue stages at a time.
    pub fn epilogue_columns(self) -> i64 {
        self.tile.epilogue_columns.expect("consumer warps run their epilogues alone")
    }

    pub fn config(self, kernel: &Kernel, operand_bytes: i64, maps: Vec<TensorMap>) -> Config {
        let mut config = self.tile.config(kernel, 0);
        config.strategy = Strategy::WarpSpecialized(self);
        config.limits.extend(maps.iter().flat_map(TensorMap::limits));
        let geometry = &mut config.geometry;
        geometry.threads = (32 * self.warps() + PRODUCER_THREADS) as u32;
        geometry.shared_bytes = (operand_bytes + self.overhead()) as u32;
        (geometry.blocks_per_sm, geometry.is_persistent) = (self.blocks_per_sm as u32, self.tile.splits == 1);
        geometry.min_registers = if self.warps() > 4 { REDISTRIBUTED_REGISTERS } else { 0 };
        geometry.maps = maps;
        config
    }

    /// The number of tiles, as an expression.
    pub fn tiles(self, printer: &Printer<'_>) -> String {
        let [batch, rows, columns] =
            [Role::Batch, Role::Row, Role::Column].map(|role| printer.points(&[role]));
        format!("Index({batch}) * count_tiles<Accumulator, Index>({rows}, {columns})")
    }

    /// Defines `name` as a function of a tile's number. `inside` has its `coord` and `Batch` axes.
    pub fn print_each(self, printer: &mut Printer<'_>, name: &str, inside: impl FnOnce(&mut Printer<'_>)) {
        printer.lambda(name, "Index block", |printer| {
            self.tile.locate(printer);
            inside(printer);
        });
    }
}

/// Defines the axes of `role` at a tile's first row or column.
pub(crate) fn tile_origin(printer: &mut Printer<'_>, role: Role) {
    emit!(printer, "Index line = coord.{};", if role == Role::Row { "top" } else { "left" });
    printer.unravel("line", &[role], None);
}
