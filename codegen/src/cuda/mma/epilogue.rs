//! The layout of a tile's epilogue, and the function that it applies to each vector of results.

use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::vector::{Vector, is_contiguous, width};
use crate::ir::{Access, Kernel, Role};

/// How the epilogue divides a tile's results among threads, so that its accesses are coalesced.
#[derive(Clone, Copy)]
pub(crate) struct Epilogue {
    /// Neighbouring threads take neighbouring rows, and not neighbouring columns.
    column_major: bool,
    pub vector: Option<Vector>,
}

impl Epilogue {
    /// The layout that suits `targets`. `widest(axis, max)` is the vector to use along an axis.
    pub fn new<'a>(
        kernel: &Kernel,
        mut targets: impl Iterator<Item = &'a Access>,
        widest: impl FnOnce(usize, i64) -> Option<Vector>,
    ) -> Self {
        let runs_along = |target, role| kernel.axes_with(role).any(|axis| is_contiguous(target, axis));
        let column_major =
            targets.all(|target| runs_along(target, Role::Row) && !runs_along(target, Role::Column));
        let (role, max) = if column_major { (Role::Row, 4) } else { (Role::Column, 8) };
        Self { column_major, vector: kernel.axes_with(role).last().and_then(|axis| widest(axis, max)) }
    }

    /// Defines the type `BlockEpilogue`.
    pub fn print_type(self, printer: &mut Printer<'_>) {
        emit!(
            printer,
            "using BlockEpilogue = Epilogue<Accumulator, {}, {}>;",
            width(self.vector),
            self.column_major
        );
    }

    /// Defines the function `epilogue_op`, in which `inside` returns a function of the [`accum`](Self::accum).
    pub fn print_epilogue_op(self, printer: &mut Printer<'_>, inside: impl FnOnce(&mut Printer<'_>)) {
        printer.lambda("epilogue_op", "Index row, Index column", |printer| {
            printer.unravel("row", &[Role::Row], None);
            printer.unravel("column", &[Role::Column], None);
            inside(printer);
        });
    }

    /// The declaration of a vector of accumulator values.
    pub fn accum(self) -> String {
        format!("Pack<f32, {}> accum", width(self.vector))
    }
}
