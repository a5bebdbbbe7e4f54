//! What Contract and Attention kernels share: a block's tile of the result, and tiled operands.

use super::choice::{Choice, Count, Strategy};
use super::printer::{Printer, emit, index, size};
use super::vector::{VECTOR_BYTES, Vector, is_contiguous};
use crate::Precision;
use crate::ir::{Access, Atom, Index, Kernel, Role, Size, Window};

/// The part of a product that one block computes. Each side is 32, 64 or 128.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tile {
    pub rows: i64,
    pub columns: i64,
}

impl Tile {
    /// A tile that is at most `columns` wide, and no wider than the kernel needs.
    pub fn new(kernel: &Kernel, rows: i64, columns: i64) -> Self {
        let needed = Count::points(kernel, &[Role::Column]).fixed().unwrap_or(columns).clamp(32, columns);
        Self { rows, columns: (needed as u64).next_power_of_two() as i64 }
    }

    fn threads(self) -> i64 {
        if self.rows * self.columns == 128 * 128 { 256 } else { 128 }
    }

    pub fn blocks(self, kernel: &Kernel) -> Count {
        Count::points(kernel, &[Role::Batch])
            * Count::groups(kernel, &[Role::Row], self.rows)
            * Count::groups(kernel, &[Role::Column], self.columns)
    }

    pub fn choice(self, kernel: &Kernel) -> Choice {
        Choice::new(Strategy::Tiles(self), self.blocks(kernel), self.threads())
    }

    /// Defines this block's `rows` and `columns`, and its `Batch` axes.
    pub fn introduce(self, printer: &mut Printer<'_>) {
        printer.line("Index block = blockIdx.x;");
        for (name, role, side) in [("columns", Role::Column, self.columns), ("rows", Role::Row, self.rows)] {
            emit!(
                printer,
                "const auto {name} = take_span<{side}, Index>(block, {});",
                printer.points(&[role])
            );
        }
        printer.unravel("block", &[Role::Batch], None);
    }

    /// The first arguments of the templates `contract` and `attend`.
    pub fn arguments(self, format: Precision) -> String {
        format!("{format}, {}, {}, {}", self.rows, self.columns, self.threads())
    }
}

/// Whether a tile's results are best stored by threads that are neighbours down its columns.
pub(super) fn is_downward(kernel: &Kernel, target: &Access) -> bool {
    let runs_along = |role| kernel.axes_with(role).any(|axis| is_contiguous(target, axis));
    runs_along(Role::Row) && !runs_along(Role::Column)
}

/// One side of a product: lines along the axes of one role, each running along those of others.
pub(super) struct Operand<'k> {
    pub name: &'static str,
    pub access: &'k Access,
    pub lines: Role,
    pub depth: &'static [Role],
    pub windows: &'k [Window],
}

impl Operand<'_> {
    /// Defines the function that locates an element, and returns how the operand is best fetched.
    pub fn print(&self, printer: &mut Printer<'_>, format: Precision) -> &'static str {
        let kernel = printer.kernel;
        let buffer = kernel.buffers[self.access.buffer];
        printer.lambda(self.name, "Index line", |printer| {
            printer.unravel("line", &[self.lines], None);
            printer.enclose("return [=](Index depth)", "};", |printer| self.locate(printer));
        });

        let fastest = self.depth.iter().flat_map(|&role| kernel.axes_with(role)).last();
        let chunk = fastest.map(|axis| Vector { axis, width: (VECTOR_BYTES / buffer.dtype.size()) as i64 });
        let has_chunks = chunk.is_some_and(|chunk| {
            chunk.covers(kernel, self.access)
                && self.windows.iter().all(|window| chunk.divides(kernel, window.step))
        });
        if buffer.dtype == format.storage() && (has_chunks || buffer.packable) {
            "Fetch::Chunks"
        } else if fastest.is_some_and(|axis| is_contiguous(self.access, axis)) {
            "Fetch::AlongDepth"
        } else {
            "Fetch::AcrossLines"
        }
    }

    fn locate(&self, printer: &mut Printer<'_>) {
        let kernel = printer.kernel;
        let buffer = kernel.buffers[self.access.buffer];
        let mut start = self.access.index.clone();
        let (mut terms, mut conditions) = (Vec::new(), Vec::new());
        if buffer.packable {
            // A packed line is one run, with zeros after it up to a whole chunk.
            start.terms.retain(
                |term| !matches!(term.0, Atom::Axis(axis) if self.depth.contains(&kernel.axes[axis].role)),
            );
            terms.push("depth".to_owned());
        } else {
            printer.unravel("depth", self.depth, None);
        }
        for (number, window) in self.windows.iter().enumerate() {
            let slide = index(&Index { offset: Size::Fixed(0), terms: window_terms(window) }, None);
            emit!(printer, "const Index at{number} = {slide} - {};", size(window.padding));
            terms.push(format!("at{number} * {}", size(window.step)));
            conditions.push(format!("within<Index>(at{number}, {})", size(window.size)));
        }
        terms.insert(0, index(&start, None));
        let present = if conditions.is_empty() { "true".into() } else { conditions.join(" && ") };
        let address = format!("&{}[{}]", printer.buffer(self.access.buffer), terms.join(" + "));
        emit!(printer, "return Element<{}>{{{address}, {present}}};", buffer.dtype);
    }
}

/// A window's position before its padding is taken off.
pub(super) fn window_terms(window: &Window) -> Vec<(Atom, Size)> {
    vec![
        (Atom::Axis(window.row), Size::Fixed(window.stride)),
        (Atom::Axis(window.tap), Size::Fixed(window.dilation)),
    ]
}
