//! Sweep kernels: a team of threads for each row, running a template of `sweep.cuh`.

use super::choice::{BLOCK, Choice, Count};
use super::printer::{Printer, emit, size};
use super::row::{Team, WARP, is_strided};
use crate::ir::{Kernel, Role, Sweep};

pub(super) fn choices(kernel: &Kernel) -> Vec<Choice> {
    let length = Count::points(kernel, &[Role::Inner]);
    vec![
        Team::of(1).choice(kernel).up_to(&length, if is_strided(kernel) { 256 } else { 8 }),
        Team::of(WARP).choice(kernel).up_to(&length, 1024),
        Team::of(BLOCK).choice(kernel),
    ]
}

pub(super) fn print(printer: &mut Printer<'_>, sweep: Sweep, team: Team) {
    let store = &printer.kernel.stores[0];
    team.introduce(printer);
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
