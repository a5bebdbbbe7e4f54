//! Prints the functions through which the templates of scan and top-k read and write a row.

use crate::cuda::emit::printer::Printer;
use crate::ir::Role;

/// Defines `read(point)` and `write(point, result)`.
pub(super) fn print_accessors(printer: &mut Printer<'_>) {
    let store = &printer.kernel.stores[0];
    printer.lambda("read", "Index point", |printer| {
        printer.unravel("point", &[Role::Inner], None);
        printer.evaluate_and_return(store.value);
    });
    let dtype = printer.kernel.buffers[store.target.buffer].dtype.widened();
    printer.lambda("write", &format!("Index point, {dtype} result"), |printer| {
        printer.unravel("point", &[Role::Inner], None);
        printer.store(&store.target, "result", None);
    });
}
