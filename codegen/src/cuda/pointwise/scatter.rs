//! Scatter kernels. Updates that collide take effect in order, so the result is deterministic, and no atomics
//! are needed: each destination belongs to one thread or one warp (the owner-computes rule).

use crate::cuda::config::{BLOCK, Config, Count, Scatter, Strategy};
use crate::cuda::emit::body::{binary, name};
use crate::cuda::emit::printer::{Printer, ceil_div, emit, index, size};
use crate::cuda::hardware::Hardware;
use crate::ir::{Atom, BinaryOp, Index, Kernel, Role, Size, Value};

const WARP: i64 = 32;
/// One thread applies up to this many updates that may collide.
const FEW_UPDATES: i64 = 16;
/// The warps for each SM that buckets are made for. Each bucket reads all the indices again.
const WARPS_PER_SM: i64 = 16;
/// Along a shorter axis, most lanes would have no point of an update to take.
const MIN_SLICE: i64 = 8;

pub(crate) fn configs(kernel: &Kernel, hardware: Hardware) -> Vec<Config> {
    let updates = Count::points(kernel, &[Role::Inner]);
    let serial =
        Config::new(Strategy::Scatter(Scatter::Serial), Count::tiles(kernel, &[Role::Outer], BLOCK), BLOCK);

    let (variation, target) = (kernel.variation(), &kernel.stores[0].target.index);
    let slice = kernel.axes_with(Role::Outer).last().filter(|&axis| {
        kernel.axes[axis].extent.fixed().is_none_or(|extent| extent >= MIN_SLICE)
            && target.values().all(|value| !variation[value.0].contains(axis))
    });
    // Each set of updates that may collide gets a warp, or an equal share of the warps that fill the GPU.
    let sets =
        Count::along(kernel, &other_axes(kernel, slice), 1) * Count::along(kernel, slice.as_slice(), WARP);
    let busy = (sets.clone() * updates.clone().div_ceil(FEW_UPDATES)).min(WARPS_PER_SM * hardware.sm_count);
    let blocks = sets.max(busy).div_ceil(BLOCK / WARP);
    let bucketed = Config::new(Strategy::Scatter(Scatter::Bucketed { slice }), blocks, BLOCK);

    // Once a thread for each set fills the GPU, buckets add nothing.
    let filling_blocks = WARPS_PER_SM * hardware.sm_count / (BLOCK / WARP);
    vec![
        serial.clone().up_to(&updates, FEW_UPDATES),
        bucketed.up_to(&serial.geometry.blocks, 4 * filling_blocks),
        serial,
    ]
}

fn other_axes(kernel: &Kernel, slice: Option<usize>) -> Vec<usize> {
    kernel.axes_with(Role::Outer).filter(|&axis| Some(axis) != slice).collect()
}

pub(crate) fn print(printer: &mut Printer<'_>, scatter: Scatter, combiner: Option<BinaryOp>) {
    match scatter {
        Scatter::Serial => {
            emit!(printer, "Index point = Index(blockIdx.x) * {BLOCK} + threadIdx.x;");
            emit!(printer, "if (point >= {}) return;", printer.points(&[Role::Outer]));
            printer.unravel("point", &[Role::Outer], None);
            printer.for_each_point(Role::Inner, |printer| apply(printer, combiner));
        }
        Scatter::Bucketed { slice } => print_bucketed(printer, slice, combiner),
    }
}

fn print_bucketed(printer: &mut Printer<'_>, slice: Option<usize>, combiner: Option<BinaryOp>) {
    let (kernel, warps) = (printer.kernel, BLOCK / WARP);
    let others = other_axes(kernel, slice);
    let slices = slice.map_or("1".into(), |axis| ceil_div(kernel.axes[axis].extent, WARP));
    // A launch that is empty is skipped, but the compiler objects to dividing by 0.
    emit!(printer, "const Index sets = op::max<Index>({} * {slices}, 1);", printer.points_along(&others));
    emit!(printer, "const Index buckets = Index(gridDim.x) * {warps} / sets;");
    emit!(printer, "Index set = Index(blockIdx.x) * {warps} + threadIdx.x / {WARP};");
    printer.line("const Index bucket = divmod(set, buckets);");
    printer.line("if (set >= sets) return;");
    if let Some(axis) = slice {
        emit!(printer, "const Index i{axis} = divmod(set, {slices}) * {WARP} + threadIdx.x % {WARP};");
    }
    printer.unravel_axes("set", &others, None);

    printer.lambda("destination", "Index update", |printer| {
        let varies =
            |term: &(Atom, Size)| !matches!(term.0, Atom::Axis(it) if kernel.axes[it].role == Role::Outer);
        let terms = kernel.stores[0].target.index.terms.iter().copied().filter(varies).collect();
        let destination = Index { offset: Size::Fixed(0), terms };
        printer.unravel("update", &[Role::Inner], None);
        define(printer, destination.values());
        emit!(printer, "return Index({});", index(&destination, None));
    });
    printer.lambda("apply", "Index update", |printer| {
        if let Some(axis) = slice {
            emit!(printer, "if (i{axis} >= {}) return;", size(kernel.axes[axis].extent));
        }
        printer.unravel("update", &[Role::Inner], None);
        apply(printer, combiner);
    });
    let (is_sliced, updates) = (slice.is_some(), printer.points(&[Role::Inner]));
    emit!(printer, "scatter_bucket<{is_sliced}, Index>({updates}, bucket, buckets, destination, apply);");
}

fn define(printer: &mut Printer<'_>, roots: impl Iterator<Item = Value>) {
    for value in printer.kernel.needed(roots, |_| false) {
        printer.define(value, None, None);
    }
}

/// Prints one update.
fn apply(printer: &mut Printer<'_>, combiner: Option<BinaryOp>) {
    let store = &printer.kernel.stores[0];
    define(printer, store.target.index.values().chain([store.value]));
    let update = match combiner {
        Some(op) => binary(op, &printer.loaded(&store.target, None), &name(store.value)),
        None => name(store.value),
    };
    printer.store(&store.target, &update, None);
}
