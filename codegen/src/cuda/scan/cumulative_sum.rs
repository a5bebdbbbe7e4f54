//! Scan kernels: a thread, a warp or a block takes each row, with a Kogge-Stone scan within each warp.

use super::row::print_accessors;
use crate::cuda::config::{BLOCK, Config, Count, RowGroup};
use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::reduce::{WARP, is_strided};
use crate::ir::{Kernel, Role};

pub(crate) fn configs(kernel: &Kernel) -> Vec<Config> {
    let length = Count::points(kernel, &[Role::Inner]);
    vec![
        RowGroup::of(1).config(kernel).up_to(&length, if is_strided(kernel) { 256 } else { 8 }),
        RowGroup::of(WARP).config(kernel).up_to(&length, 1024),
        RowGroup::of(BLOCK).config(kernel),
    ]
}

pub(crate) fn print(printer: &mut Printer<'_>, group: RowGroup) {
    group.introduce(printer);
    print_accessors(printer);
    emit!(printer, "cumulative_sum<Threads, Index>({}, read, write);", printer.points(&[Role::Inner]));
}
