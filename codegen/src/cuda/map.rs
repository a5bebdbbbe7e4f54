//! Map and Scatter kernels: each thread takes a few points, or vectors of points, of the `Outer` axes.

use super::body::{Part, binary, name};
use super::choice::{BLOCK, Choice, Count, Strategy};
use super::printer::{Printer, emit};
use super::transpose;
use super::turns::can_unroll;
use super::vector::{Vector, bulk, loads, width};
use crate::ir::{BinaryOp, Kernel, Role, Skeleton};

/// What each thread should ask for before it waits, to keep memory busy.
const BYTES_IN_FLIGHT: i64 = 32;
const MOST_TURNS: i64 = 8;
/// Up to this many vectors, a GPU has a thread to spare for each.
const FEW_VECTORS: i64 = 1 << 16;

/// What one thread takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Share {
    vector: Option<Vector>,
    turns: i64,
}

impl Share {
    fn of(kernel: &Kernel) -> Self {
        let vector = match kernel.axes.len() {
            0 => None,
            // The points after the last whole vector are taken one by one.
            1 => Vector::aligned(kernel, 0, i64::MAX).next(),
            axes => Vector::along(kernel, axes - 1, i64::MAX),
        };
        let sources = bulk(kernel, loads(kernel).map(|(_, source)| source).collect());
        let bytes: usize = sources.map(|source| kernel.buffers[source.buffer].dtype.size()).sum();
        let turns = (BYTES_IN_FLIGHT / (bytes.max(1) as i64 * width(vector))).clamp(1, MOST_TURNS);
        let is_small =
            Count::groups(kernel, &[Role::Outer], width(vector)).fixed().is_some_and(|it| it <= FEW_VECTORS);
        Self { vector, turns: if is_small || !can_unroll(kernel, turns * width(vector)) { 1 } else { turns } }
    }
}

pub(super) fn choices(kernel: &Kernel) -> Vec<Choice> {
    let is_map = kernel.skeleton == Skeleton::Map;
    let share = if is_map { Share::of(kernel) } else { Share { vector: None, turns: 1 } };
    let blocks = Count::groups(kernel, &[Role::Outer], BLOCK * share.turns * width(share.vector));
    let plain = Choice::new(Strategy::Points(share), blocks, BLOCK);
    is_map.then(|| transpose::choices(kernel, &plain)).flatten().unwrap_or_else(|| vec![plain])
}

pub(super) fn print(printer: &mut Printer<'_>, Share { vector, turns }: Share) {
    let kernel = printer.kernel;
    emit!(printer, "const Index vectors = {};", printer.vectors(&[Role::Outer], vector));
    emit!(printer, "const Index first = Index(blockIdx.x) * {} + threadIdx.x;", BLOCK * turns);
    if let Skeleton::Scatter(combiner) = kernel.skeleton {
        printer.line("if (first >= vectors) return;");
        printer.line("Index point = first;");
        printer.unravel("point", &[Role::Outer], None);
        return scatter(printer, combiner);
    }

    let part = |vector| Part { vector, stores: kernel.stores.iter().collect(), ..Part::default() };
    printer.take_turns(turns, part(vector), |printer| {
        emit!(printer, "Index point = first + turn * {BLOCK};");
        printer.line("if (point >= vectors) continue;");
        printer.unravel("point", &[Role::Outer], vector);
    });
    if let Some(Vector { width, .. }) = vector.filter(|it| !it.divides(kernel, kernel.axes[it.axis].extent)) {
        printer.block(format_args!("if (first < {} % {width})", printer.points(&[Role::Outer])), |printer| {
            emit!(printer, "const Index i0 = vectors * {width} + first;");
            printer.evaluate(part(None));
        });
    }
}

/// A thread takes the points that may collide in order, so no atomics are needed.
fn scatter(printer: &mut Printer<'_>, combiner: Option<BinaryOp>) {
    let store = &printer.kernel.stores[0];
    let update = match combiner {
        Some(op) => binary(op, &printer.loaded(&store.target, None), &name(store.value)),
        None => name(store.value),
    };
    printer.for_each_point(Role::Inner, |printer| {
        for value in printer.kernel.needed(store.target.index.values().chain([store.value]), |_| false) {
            printer.define(value, None, None);
        }
        printer.store(&store.target, &update, None);
    });
}
