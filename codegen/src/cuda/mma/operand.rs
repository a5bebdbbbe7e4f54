//! A GEMM operand that the kernel's own threads load: how its elements are addressed, and the widest access.

use crate::Precision;
use crate::cuda::emit::printer::{Printer, emit, index, size};
use crate::cuda::gemm::blocks;
use crate::cuda::target::{MmaKind, Target};
use crate::cuda::vector::{VECTOR_BYTES, Vector, is_contiguous};
use crate::ir::{Access, Atom, Encoding, Index, Kernel, Role, Size, Window};

/// A matrix whose M or N index runs over the axes of the roles `mn`, and whose K index over those of `k`.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'k> {
    pub name: &'static str,
    pub kernel: &'k Kernel,
    pub access: &'k Access,
    pub mn: &'static [Role],
    pub k: &'static [Role],
    pub windows: &'k [Window],
    pub format: Precision,
    pub encoding: Option<Encoding>,
}

/// See `Fetch` in `operand.cuh`.
#[derive(Clone, Copy, Debug)]
enum Fetch {
    AlongK,
    AlongMN,
    Transposed,
}

impl Operand<'_> {
    /// How the operand is fetched, and the elements that one instruction reads.
    fn fetch(&self, mma: MmaKind) -> (Fetch, i64) {
        let (kernel, buffer) = (self.kernel, self.kernel.buffers[self.access.buffer]);
        let max = (VECTOR_BYTES / buffer.dtype.size().max(self.format.storage().size())) as i64;
        let width = |roles| {
            let vector =
                self.kernel.axes_among(roles).pop().and_then(|axis| widest(kernel, self.access, axis, max));
            let fits =
                |vector: &Vector| self.windows.iter().all(|window| vector.divides(kernel, window.step));
            vector.filter(fits).map_or(1, |vector| vector.width)
        };
        // Tensor cores transpose 16-bit elements as they read them.
        let may_transpose = mma != MmaKind::Plain && self.format.storage().size() == 2;
        let along = if buffer.packed { max } else { width(self.k) };
        let across = if may_transpose { width(self.mn) } else { 1 };
        if across > along {
            (Fetch::Transposed, across)
        } else if along > 1
            || self.kernel.axes_among(self.k).pop().is_some_and(|axis| is_contiguous(self.access, axis))
        {
            (Fetch::AlongK, along)
        } else {
            (Fetch::AlongMN, 1)
        }
    }

    /// Whether it is stored in the precision's format, and each instruction reads 16 bytes of it.
    pub fn is_vectorized(&self, mma: MmaKind) -> bool {
        let dtype = self.kernel.buffers[self.access.buffer].dtype;
        let is_as_wanted = dtype == self.format.storage() || self.format == Precision::INT8;
        is_as_wanted && self.fetch(mma).1 as usize * dtype.size() == VECTOR_BYTES
    }

    /// Whether it reaches shared memory by `cp.async`, without passing through registers.
    pub fn is_async(&self, target: Target, mma: MmaKind) -> bool {
        let is_rounded = mma == MmaKind::Wgmma && self.format == Precision::TF32;
        target.has_async_copies() && self.is_vectorized(mma) && !is_rounded
    }

    /// Defines the operand, for shared-memory tiles of `tile_mn` by `tile_k`.
    pub fn print(&self, printer: &mut Printer<'_>, mma: MmaKind, tile_mn: i64, tile_k: i64) {
        let name = self.name;
        printer.lambda(&format!("{name}_mn"), "Index position", |printer| {
            self.check(printer, self.mn, tile_mn);
            printer.unravel("position", self.mn, None);
            let input_coord =
                |window: &Window| format!("{} - {}", term(window.row, window.stride), size(window.padding));
            self.place(printer, self.offset(self.mn, Size::Fixed(0)), input_coord);
        });
        printer.lambda(&format!("{name}_k"), "Index position", |printer| {
            self.check(printer, self.k, tile_k);
            let input_coord = |window: &Window| term(window.tap, window.dilation);
            if self.kernel.buffers[self.access.buffer].packed {
                // Packed weights are contiguous along K, and padded with zeros to a whole 16-byte chunk.
                return self.place(printer, "position".into(), input_coord);
            }
            printer.unravel("position", self.k, None);
            self.place(printer, self.offset(self.k, Size::Fixed(0)), input_coord);
        });

        let (fetch, width) = self.fetch(mma);
        let (buffer, start) =
            (printer.buffer(self.access.buffer), self.offset(&[Role::Batch], self.access.index.offset));
        let base = match self.encoding {
            Some(encoding) => {
                format!("{} + ({start})", blocks::pointer(printer, self.access.buffer, encoding))
            }
            None => format!("&{buffer}[{start}]"),
        };
        let mut arguments = vec![base, format!("{name}_mn"), format!("{name}_k")];
        arguments.extend(self.windows.iter().map(|window| size(window.size)));
        let arguments = arguments.join(", ");
        emit!(printer, "const auto {name} = make_operand<Fetch::{fetch:?}, {width}, Index>({arguments});");
    }

    /// Defines whether `position` is in bounds along the axes of `roles`. No test is needed if they are a
    /// whole number of tiles long.
    fn check(&self, printer: &mut Printer<'_>, roles: &[Role], tile: i64) {
        let divisors = self
            .kernel
            .axes_among(roles)
            .into_iter()
            .map(|axis| self.kernel.divisor(self.kernel.axes[axis].extent));
        match divisors.fold(1, i64::saturating_mul) {
            points if points > 0 && points % tile == 0 => printer.line("const bool exists = true;"),
            _ => emit!(printer, "const bool exists = position < {};", printer.points(roles)),
        }
    }

    /// The terms of the operand's index for the axes of `roles`.
    fn offset(&self, roles: &[Role], offset: Size) -> String {
        let has_role = |term: &(Atom, Size)| matches!(term.0, Atom::Axis(axis) if roles.contains(&self.kernel.axes[axis].role));
        index(
            &Index { offset, terms: self.access.index.terms.iter().copied().filter(has_role).collect() },
            None,
        )
    }

    /// Prints the return of a `Coordinate`, after adding each window's `input_coord` to `offset`.
    fn place(&self, printer: &mut Printer<'_>, mut offset: String, input_coord: impl Fn(&Window) -> String) {
        let mut input_coords = Vec::new();
        for (number, window) in self.windows.iter().enumerate() {
            emit!(printer, "const Index input_coord{number} = {};", input_coord(window));
            offset += &format!(" + input_coord{number} * {}", size(window.step));
            input_coords.push(format!("input_coord{number}"));
        }
        emit!(
            printer,
            "return Coordinate<Index, {}>{{exists, {offset}, {{{}}}}};",
            input_coords.len(),
            input_coords.join(", ")
        );
    }
}

fn term(axis: usize, stride: i64) -> String {
    index(&Index { offset: Size::Fixed(0), terms: vec![(Atom::Axis(axis), Size::Fixed(stride))] }, None)
}

/// The widest vector along `axis`, of at most `max` points, that one instruction moves for `access`.
pub(crate) fn widest(kernel: &Kernel, access: &Access, axis: usize, max: i64) -> Option<Vector> {
    let mut vectors =
        [16, 8, 4, 2].into_iter().filter(|&width| width <= max).map(|width| Vector { axis, width });
    vectors.find(|vector| vector.covers(kernel, access))
}
