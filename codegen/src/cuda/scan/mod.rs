//! Scan (prefix sum) and top-k kernels: a group of threads for each row, running a template of `scan.cuh`.

use crate::cuda::config::{BLOCK, Config, Count, RowGroup};
use crate::cuda::emit::printer::{Printer, emit, size};
use crate::cuda::reduce::{WARP, is_strided};
use crate::ir::{Kernel, Role, Sweep};

pub(crate) fn configs(kernel: &Kernel) -> Vec<Config> {
    let length = Count::points(kernel, &[Role::Inner]);
    vec![
        RowGroup::of(1).config(kernel).up_to(&length, if is_strided(kernel) { 256 } else { 8 }),
        RowGroup::of(WARP).config(kernel).up_to(&length, 1024),
        RowGroup::of(BLOCK).config(kernel),
    ]
}

pub(crate) fn print(printer: &mut Printer<'_>, sweep: Sweep, group: RowGroup) {
    let store = &printer.kernel.stores[0];
    group.introduce(printer);
    printer.lambda("read", "Index point", |printer| {
        printer.unravel("point", &[Role::Inner], None);
        printer.evaluate_and_return(store.value);
    });
    let dtype = printer.kernel.buffers[store.target.buffer].dtype.widened();
    printer.lambda("write", &format!("Index point, {dtype} result"), |printer| {
        printer.unravel("point", &[Role::Inner], None);
        printer.store(&store.target, "result", None);
    });
    let length = printer.points(&[Role::Inner]);
    match sweep {
        Sweep::CumSum => emit!(printer, "cumulative_sum<Threads, Index>({length}, read, write);"),
        Sweep::TopK { count, largest } => {
            emit!(printer, "top_k<Threads, {largest}, Index>({length}, {}, read, write);", size(count));
        }
    }
}
