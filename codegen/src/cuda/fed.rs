//! What the kernels that Hopper's copy engine feeds have in common: their blocks, and their shared memory.

use super::boxes::TensorMap;
use super::choice::{Choice, Strategy};
use super::printer::{Printer, emit};
use super::target::Target;
use super::tile::Tile;
use crate::ir::{Kernel, Role};

/// The four warps that feed the others.
const FEEDING_THREADS: i64 = 128;
/// Room for the barriers of every ring.
const BARRIER_BYTES: i64 = 256;
/// What the GPU keeps of each block's shared memory for itself.
const RESERVED_BYTES: i64 = 1024;

/// How a block of a fed kernel works through its tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fed {
    pub tile: Tile,
    /// The sets of warps that take tiles in turn.
    pub crews: i64,
    /// The columns that a warp finishes at a time.
    pub patch: i64,
    /// The blocks that share a multiprocessor.
    pub residents: i64,
}

impl Fed {
    fn warps(self) -> i64 {
        self.crews * self.tile.warps[0]
    }

    /// The shared memory that is not for operands: the barriers, and each warp's `Outlet`.
    fn overhead(self) -> i64 {
        let outlet = Tile { rows: 16, columns: self.patch, ..self.tile }.outlet_bytes();
        BARRIER_BYTES + if self.tile.parts > 1 { 0 } else { self.warps() * outlet }
    }

    /// The shared memory that is left for operands.
    pub fn room(self) -> i64 {
        let all = i64::from(Target::Hopper.shared_bytes()) + RESERVED_BYTES;
        all / self.residents - RESERVED_BYTES - self.overhead()
    }

    pub fn choice(self, kernel: &Kernel, operand_bytes: i64, maps: Vec<TensorMap>) -> Choice {
        let mut choice = self.tile.choice(kernel, 0);
        choice.strategy = Strategy::Fed(self);
        choice.limits.extend(maps.iter().flat_map(TensorMap::limits));
        let geometry = &mut choice.geometry;
        geometry.threads = (32 * self.warps() + FEEDING_THREADS) as u32;
        geometry.shared_bytes = (operand_bytes + self.overhead()) as u32;
        (geometry.residents, geometry.is_persistent) = (self.residents as u32, self.tile.parts == 1);
        geometry.maps = maps;
        choice
    }

    /// The number of tiles, as an expression.
    pub fn tiles(self, printer: &Printer<'_>) -> String {
        let [batch, rows, columns] =
            [Role::Batch, Role::Row, Role::Column].map(|role| printer.points(&[role]));
        format!("Index({batch}) * count_tiles<Sums, Index>({rows}, {columns})")
    }

    /// Defines `name` as a function of a tile's number. `inside` has its `region` and `Batch` axes.
    pub fn print_each(self, printer: &mut Printer<'_>, name: &str, inside: impl FnOnce(&mut Printer<'_>)) {
        printer.lambda(name, "Index block", |printer| {
            self.tile.locate(printer);
            inside(printer);
        });
    }
}

/// Defines the axes of `role` at a tile's first row or column.
pub(super) fn first_line(printer: &mut Printer<'_>, role: Role) {
    emit!(printer, "Index line = region.{};", if role == Role::Row { "top" } else { "left" });
    printer.unravel("line", &[role], None);
}
