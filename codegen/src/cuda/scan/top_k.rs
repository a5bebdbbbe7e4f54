//! Top-k kernels, by bitonic top-k in shared memory. A row that one block cannot hold is cut into chunks, and a
//! second pass merges their results.

use super::row::print_accessors;
use crate::cuda::config::{BLOCK, Config, Count, RowGroup, Strategy};
use crate::cuda::emit::printer::{Printer, ceil_div, emit, size};
use crate::cuda::reduce::{WARP, is_strided};
use crate::ir::{Kernel, Role, Size, Type};

/// The elements that each thread brings into shared memory.
const ITEMS: i64 = 8;
const CHUNK: i64 = BLOCK * ITEMS;

pub(crate) fn configs(kernel: &Kernel, count: Size) -> Vec<Config> {
    let length = Count::points(kernel, &[Role::Inner]);
    let sizes = match length.clone().div_ceil(ITEMS).fixed() {
        Some(threads) => vec![(threads.clamp(1, BLOCK) as u64).next_power_of_two() as i64],
        None => vec![4, WARP, BLOCK],
    };
    let whole = |threads| {
        // With a thread for each row, the strided layout only keeps the threads in different banks.
        let group = RowGroup { strided: threads == 1 || is_strided(kernel), ..RowGroup::of(threads) };
        group.config(kernel).up_to(&length, threads * ITEMS)
    };

    let blocks = Count::points(kernel, &[Role::Outer]) * length.clone().div_ceil(CHUNK);
    let mut chunked = Config::new(Strategy::ChunkedTopK, blocks, BLOCK);
    let key_bytes = match kernel.body[kernel.stores[0].value.0].ty {
        Type::Data(dtype) => dtype.size().max(4),
        Type::Index => unreachable!("indices are not ranked"),
    };
    chunked.geometry.passes = 2;
    chunked.geometry.scratch_per_block =
        2 * key_bytes * count.fixed().unwrap_or(CHUNK).clamp(0, CHUNK) as usize;
    sizes.into_iter().map(whole).chain([chunked]).collect()
}

pub(crate) fn print(printer: &mut Printer<'_>, group: RowGroup, count: Size, largest: bool) {
    group.introduce(printer);
    print_accessors(printer);
    let length = printer.points(&[Role::Inner]);
    emit!(printer, "top_k<Threads, {ITEMS}, {largest}, Index>({length}, {}, read, write);", size(count));
}

pub(crate) fn print_chunked(printer: &mut Printer<'_>, count: Size, largest: bool) {
    let length = printer.kernel.axes[printer.kernel.axes_with(Role::Inner).start].extent;
    emit!(printer, "using Threads = RowGroup<{BLOCK}, {BLOCK}, false, 1>;");
    printer.line("Index row = blockIdx.x;");
    emit!(printer, "const Index chunk = divmod(row, {});", ceil_div(length, CHUNK));
    printer.unravel("row", &[Role::Outer], None);
    print_accessors(printer);
    let arguments = format!("chunk, {}, {}, read, write, partials, pass", size(length), size(count));
    emit!(printer, "chunked_top_k<Threads, {ITEMS}, {largest}, Index>({arguments});");
}
