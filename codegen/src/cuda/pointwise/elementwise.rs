//! Elementwise kernels: each thread takes a few points, or vectors of points, of the `Outer`
//! axes, with coalesced and vectorised accesses.

use super::transpose;
use crate::cuda::config::{BLOCK, Config, Count, Elementwise, Strategy};
use crate::cuda::emit::body::Part;
use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::emit::unroll::can_unroll;
use crate::cuda::vector::{Vector, large_accesses, loads, width};
use crate::ir::{Kernel, Role};

/// The bytes that each thread should have in flight to saturate memory.
const BYTES_IN_FLIGHT: i64 = 32;
const MAX_UNROLL: i64 = 8;
/// Up to this many vectors, each gets a thread of its own.
const FEW_VECTORS: i64 = 1 << 16;

impl Elementwise {
    fn of(kernel: &Kernel) -> Self {
        let vector = match kernel.axes.len() {
            0 => None,
            // The points after the last whole vector are taken one by one.
            1 => Vector::aligned(kernel, 0, i64::MAX).next(),
            axes => Vector::along(kernel, axes - 1, i64::MAX),
        };
        let sources = large_accesses(kernel, loads(kernel).map(|(_, source)| source).collect());
        let bytes: usize = sources.map(|source| kernel.buffers[source.buffer].dtype.size()).sum();
        let unroll = (BYTES_IN_FLIGHT / (bytes.max(1) as i64 * width(vector))).clamp(1, MAX_UNROLL);
        let is_small =
            Count::tiles(kernel, &[Role::Outer], width(vector)).fixed().is_some_and(|it| it <= FEW_VECTORS);
        Self {
            vector,
            unroll: if is_small || !can_unroll(kernel, unroll * width(vector)) { 1 } else { unroll },
        }
    }
}

pub(crate) fn configs(kernel: &Kernel) -> Vec<Config> {
    let elementwise = Elementwise::of(kernel);
    let blocks = Count::tiles(kernel, &[Role::Outer], BLOCK * elementwise.unroll * width(elementwise.vector));
    let plain = Config::new(Strategy::Elementwise(elementwise), blocks, BLOCK);
    transpose::configs(kernel, &plain).unwrap_or_else(|| vec![plain])
}

pub(crate) fn print(printer: &mut Printer<'_>, Elementwise { vector, unroll }: Elementwise) {
    let kernel = printer.kernel;
    emit!(printer, "const Index vectors = {};", printer.vectors(&[Role::Outer], vector));
    emit!(printer, "const Index first = Index(blockIdx.x) * {} + threadIdx.x;", BLOCK * unroll);

    let part = |vector| Part { vector, stores: kernel.stores.iter().collect(), ..Part::default() };
    printer.unrolled_loop(unroll, part(vector), |printer| {
        emit!(printer, "Index point = first + item * {BLOCK};");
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
