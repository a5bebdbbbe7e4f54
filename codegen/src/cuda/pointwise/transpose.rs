//! Elementwise kernels that load along one axis and store along another: the classic tiled transpose. A block
//! passes a square tile through padded shared memory, so that loads and stores are both coalesced.

use crate::cuda::config::{BLOCK, Config, Count, Strategy, Transpose};
use crate::cuda::emit::body::{Part, name};
use crate::cuda::emit::printer::{Printer, ceil_div, emit, size};
use crate::cuda::emit::unroll::can_unroll;
use crate::cuda::vector::{Vector, accesses, is_contiguous, large_accesses, loads, width};
use crate::ir::{Access, Kernel, Value};

const SIDE: i64 = 64;
/// A row of the tile in shared memory. Its odd length spreads a column over all the banks.
const PITCH: i64 = SIDE + 1;
const POINTS_PER_THREAD: i64 = SIDE * SIDE / BLOCK;
/// Up to this extent most of a tile would be empty, so the plain elementwise kernel runs instead.
const THIN: i64 = 15;
/// What fits in static shared memory for each point of a square.
const STAGED_BYTES: usize = 8;

impl Transpose {
    fn of(kernel: &Kernel) -> Option<Self> {
        let runs_along = |access| (0..kernel.axes.len()).rfind(|&axis| is_contiguous(access, axis));
        let stored = runs_along(&kernel.stores.first()?.target)?;
        let squares = large_accesses(kernel, accesses(kernel).collect()).filter_map(runs_along);
        squares.map(|loaded| Self { loaded, stored }).find(|square| !square.staged(kernel).is_empty())
    }

    /// The loads that go through shared memory.
    fn staged(self, kernel: &Kernel) -> Vec<Value> {
        let is_crossed = |source: &Access| {
            is_contiguous(source, self.loaded)
                && source.index.stride(self.stored).is_some()
                && !is_contiguous(source, self.stored)
        };
        let mut bytes = 0;
        let staged = loads(kernel).filter(|(_, source)| is_crossed(source)).take_while(|(_, source)| {
            bytes += kernel.buffers[source.buffer].dtype.widened().size();
            bytes <= STAGED_BYTES
        });
        staged.map(|(value, _)| value).collect()
    }

    fn other_axes(self, kernel: &Kernel) -> Vec<usize> {
        (0..kernel.axes.len()).filter(|axis| ![self.loaded, self.stored].contains(axis)).collect()
    }
}

/// The configurations of a kernel that transposes, given its plain elementwise one.
pub(crate) fn configs(kernel: &Kernel, plain: &Config) -> Option<Vec<Config>> {
    let square = Transpose::of(kernel).filter(|_| can_unroll(kernel, POINTS_PER_THREAD))?;
    let [loaded, stored] = [square.loaded, square.stored].map(|axis| Count::along(kernel, &[axis], SIDE));
    let blocks = loaded * stored * Count::along(kernel, &square.other_axes(kernel), 1);
    let thin = |axis| plain.clone().up_to(&Count::along(kernel, &[axis], 1), THIN);
    Some(vec![
        thin(square.loaded),
        thin(square.stored),
        Config::new(Strategy::Transpose(square), blocks, BLOCK),
    ])
}

pub(crate) fn print(printer: &mut Printer<'_>, square: Transpose) {
    let (kernel, Transpose { loaded, stored }) = (printer.kernel, square);
    printer.line("Index block = blockIdx.x;");
    for axis in [stored, loaded] {
        let squares = ceil_div(kernel.axes[axis].extent, SIDE);
        emit!(printer, "const Index corner{axis} = divmod(block, {squares}) * {SIDE};");
    }
    printer.unravel_axes("block", &square.other_axes(kernel), None);
    let staged = square.staged(kernel);
    for &value in &staged {
        emit!(printer, "__shared__ {} staged{}[{SIDE}][{PITCH}];", printer.type_of(value), value.0);
    }

    let [reading, writing] = [loaded, stored].map(|axis| Vector::along(kernel, axis, 8));
    let along = |vector: Option<Vector>| if vector.is_some() { "spot.along + lane" } else { "spot.along" };
    let stage =
        |&it: &Value| (it, format!("staged{}[spot.across][{}] = {};", it.0, along(reading), name(it)));
    let effects = staged.iter().map(stage).collect();
    cover(printer, loaded, stored, Part { vector: reading, effects, ..Part::default() });
    printer.line("__syncthreads();");
    let given =
        staged.iter().map(|&it| (it, format!("staged{}[{}][spot.across]", it.0, along(writing)))).collect();
    let stores = kernel.stores.iter().collect();
    cover(printer, stored, loaded, Part { vector: writing, stores, given, ..Part::default() });
}

/// Evaluates `part` all over the square, with neighbouring threads along the axis `along`.
fn cover(printer: &mut Printer<'_>, along: usize, across: usize, part: Part<'_>) {
    let [length, lines] = [along, across].map(|axis| size(printer.kernel.axes[axis].extent));
    let width = width(part.vector);
    printer.unrolled_loop(POINTS_PER_THREAD / width, part, |printer| {
        emit!(printer, "const Spot spot = spot_in_tile<{BLOCK}, {SIDE}, {width}>(item);");
        emit!(printer, "const Index i{along} = corner{along} + spot.along;");
        emit!(printer, "const Index i{across} = corner{across} + spot.across;");
        emit!(printer, "if (i{along} >= {length} || i{across} >= {lines}) continue;");
    });
}
