//! One side of a tiled product: where its elements are, and how they are best fetched.

use super::printer::{Printer, emit, index, size};
use super::target::Family;
use super::vector::{VECTOR_BYTES, Vector, is_contiguous};
use crate::Precision;
use crate::ir::{Access, Atom, Index, Kernel, Role, Size, Window};

/// Lines along the axes of one role, each running along those of others.
#[derive(Clone, Copy)]
pub(super) struct Operand<'k> {
    pub name: &'static str,
    pub kernel: &'k Kernel,
    pub access: &'k Access,
    pub lines: &'static [Role],
    pub depth: &'static [Role],
    pub windows: &'k [Window],
    pub format: Precision,
}

/// See `Fetch` in `operand.cuh`.
#[derive(Clone, Copy, Debug)]
enum Fetch {
    AlongDepth,
    AcrossLines,
    Transposed,
}

impl Operand<'_> {
    /// How the operand is fetched, and the elements that one instruction reads.
    fn fetch(&self, family: Family) -> (Fetch, i64) {
        let (kernel, buffer) = (self.kernel, self.kernel.buffers[self.access.buffer]);
        let most = (VECTOR_BYTES / buffer.dtype.size().max(self.format.storage().size())) as i64;
        let grain = |roles| {
            let vector =
                self.kernel.axes_among(roles).pop().and_then(|axis| widest(kernel, self.access, axis, most));
            let fits =
                |vector: &Vector| self.windows.iter().all(|window| vector.divides(kernel, window.step));
            vector.filter(fits).map_or(1, |vector| vector.width)
        };
        // Tensor cores transpose 16-bit elements as they read them.
        let may_transpose = family != Family::Plain && self.format.storage().size() == 2;
        let along = if buffer.packable { most } else { grain(self.depth) };
        let across = if may_transpose { grain(self.lines) } else { 1 };
        if across > along {
            (Fetch::Transposed, across)
        } else if along > 1
            || self.kernel.axes_among(self.depth).pop().is_some_and(|axis| is_contiguous(self.access, axis))
        {
            (Fetch::AlongDepth, along)
        } else {
            (Fetch::AcrossLines, 1)
        }
    }

    /// Whether it reaches shared memory by asynchronous copies, without passing through registers.
    pub fn is_copied(&self, family: Family) -> bool {
        let dtype = self.kernel.buffers[self.access.buffer].dtype;
        dtype == self.format.storage() && self.fetch(family).1 as usize * dtype.size() == VECTOR_BYTES
    }

    /// Defines the operand, for slices of this many `lines` and `depths`.
    pub fn print(&self, printer: &mut Printer<'_>, family: Family, lines: i64, depths: i64) {
        let name = self.name;
        printer.lambda(&format!("{name}_line"), "Index position", |printer| {
            self.check(printer, self.lines, lines);
            printer.unravel("position", self.lines, None);
            let slide =
                |window: &Window| format!("{} - {}", term(window.row, window.stride), size(window.padding));
            self.place(printer, self.offset(self.lines, Size::Fixed(0)), slide);
        });
        printer.lambda(&format!("{name}_depth"), "Index position", |printer| {
            self.check(printer, self.depth, depths);
            let slide = |window: &Window| term(window.tap, window.dilation);
            if self.kernel.buffers[self.access.buffer].packable {
                // A packed line is one run, with zeros after it up to a whole chunk.
                return self.place(printer, "position".into(), slide);
            }
            printer.unravel("position", self.depth, None);
            self.place(printer, self.offset(self.depth, Size::Fixed(0)), slide);
        });

        let (fetch, grain) = self.fetch(family);
        let (buffer, start) =
            (printer.buffer(self.access.buffer), self.offset(&[Role::Batch], self.access.index.offset));
        let mut arguments =
            vec![format!("&{buffer}[{start}]"), format!("{name}_line"), format!("{name}_depth")];
        arguments.extend(self.windows.iter().map(|window| size(window.size)));
        let arguments = arguments.join(", ");
        emit!(printer, "const auto {name} = make_operand<Fetch::{fetch:?}, {grain}, Index>({arguments});");
    }

    /// Defines whether `position` exists along the axes of `roles`. It does if they are whole slices long.
    fn check(&self, printer: &mut Printer<'_>, roles: &[Role], slice: i64) {
        let divisors = self
            .kernel
            .axes_among(roles)
            .into_iter()
            .map(|axis| self.kernel.divisor(self.kernel.axes[axis].extent));
        match divisors.fold(1, i64::saturating_mul) {
            points if points > 0 && points % slice == 0 => printer.line("const bool exists = true;"),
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

    /// Returns a `Place`, whose `offset` lacks only what each window's `slide` adds.
    fn place(&self, printer: &mut Printer<'_>, mut offset: String, slide: impl Fn(&Window) -> String) {
        let mut slides = Vec::new();
        for (number, window) in self.windows.iter().enumerate() {
            emit!(printer, "const Index slide{number} = {};", slide(window));
            offset += &format!(" + slide{number} * {}", size(window.step));
            slides.push(format!("slide{number}"));
        }
        emit!(
            printer,
            "return Place<Index, {}>{{exists, {offset}, {{{}}}}};",
            slides.len(),
            slides.join(", ")
        );
    }
}

fn term(axis: usize, stride: i64) -> String {
    index(&Index { offset: Size::Fixed(0), terms: vec![(Atom::Axis(axis), Size::Fixed(stride))] }, None)
}

/// The widest vector along `axis`, of at most `most` points, that one instruction moves for `access`.
pub(super) fn widest(kernel: &Kernel, access: &Access, axis: usize, most: i64) -> Option<Vector> {
    let mut vectors =
        [8, 4, 2].into_iter().filter(|&width| width <= most).map(|width| Vector { axis, width });
    vectors.find(|vector| vector.covers(kernel, access))
}
