//! Direct depthwise conv of channels-last data, with register tiling. A thread computes a vector of channels
//! at a strip of adjacent positions, whose windows overlap and share their weights.

use crate::cuda::config::{Config, Count, DepthwiseStrip, Strategy};
use crate::cuda::emit::body::Part;
use crate::cuda::emit::printer::{Printer, ceil_div, emit, index, size};
use crate::cuda::vector::{VECTOR_BYTES, Vector};
use crate::ir::{Contract, Kernel, KernelKind, Role, Window};

/// A thread takes many registers. Several small blocks fit on an SM, so one loads while another sums.
const BLOCK: i64 = 128;
/// The positions in a strip, unless the output is small.
const LENGTH: i64 = 4;
/// Up to this many blocks, each position gets a thread of its own.
const FEW_BLOCKS: i64 = 128;
/// The maximum number of input positions that one filter row spans across a strip, and of taps in the row.
const MAX_SPAN: i64 = 32;
const MAX_TAPS: i64 = 11;
/// The loop over the filter's rows is unrolled up to this many vector multiplications.
const MAX_UNROLLED_FMAS: i64 = 50;

impl DepthwiseStrip {
    /// The axes that pick a strip, apart from its channels and its window's own, slowest first.
    fn other_axes(self, kernel: &Kernel) -> Vec<usize> {
        let is_other = |&axis: &usize| ![self.channels.axis, self.window.row].contains(&axis);
        (0..kernel.axes.len()).filter(|&axis| kernel.axes[axis].role != Role::Tap).filter(is_other).collect()
    }

    fn config(self, kernel: &Kernel) -> Config {
        let axes = [self.other_axes(kernel), vec![self.channels.axis]].concat();
        let strips = Count::along(kernel, &[self.window.row], self.length);
        let blocks = (Count::along(kernel, &axes, 1) * strips).div_ceil(BLOCK * self.channels.width);
        Config::new(Strategy::Depthwise(self), blocks, BLOCK)
    }
}

/// The configurations for a conv with one channel per group, if its channels come in whole vectors.
pub(crate) fn configs(kernel: &Kernel, contract: &Contract) -> Option<Vec<Config>> {
    let (axis, &window) = (kernel.axes_with(Role::Batch).last()?, contract.windows.last()?);
    let widest = (VECTOR_BYTES / kernel.buffers[contract.lhs.buffer].dtype.size()) as i64;
    let channels = [8, 4, 2].map(|width| Vector { axis, width }).into_iter().find(|channels| {
        channels.width <= widest
            && channels.covers(kernel, &contract.lhs)
            && contract.windows.iter().all(|window| channels.divides(kernel, window.step))
    })?;
    let taps = kernel.axes[window.tap].extent.fixed().filter(|taps| (1..=MAX_TAPS).contains(taps))?;
    let fits = (LENGTH - 1) * window.stride + (taps - 1) * window.dilation < MAX_SPAN;
    let is_depthwise = Count::points(kernel, &[Role::Column, Role::Depth]).fixed() == Some(1);

    let [single, strips] =
        [1, LENGTH].map(|length| DepthwiseStrip { channels, window, length }.config(kernel));
    (fits && is_depthwise).then(|| {
        vec![
            single.clone().up_to(&Count::along(kernel, &[window.row], 1), LENGTH - 1),
            single.up_to(&strips.geometry.blocks, FEW_BLOCKS),
            strips,
        ]
    })
}

pub(crate) fn print(printer: &mut Printer<'_>, strip: DepthwiseStrip) {
    let (kernel, DepthwiseStrip { channels, window, length }) = (printer.kernel, strip);
    let KernelKind::Contract(contract) = &kernel.kind else { unreachable!("only convs have strips") };
    let (Vector { axis, width }, others) = (channels, strip.other_axes(kernel));
    let positions = kernel.axes[window.row].extent;
    emit!(
        printer,
        "const Index vectors = {}, strips = {};",
        ceil_div(kernel.axes[axis].extent, width),
        ceil_div(positions, length)
    );
    emit!(printer, "Index point = Index(blockIdx.x) * {BLOCK} + threadIdx.x;");
    emit!(printer, "if (point >= {} * strips * vectors) return;", printer.points_along(&others));
    emit!(printer, "const Index i{axis} = divmod(point, vectors) * {width};");
    emit!(printer, "const Index first = divmod(point, strips) * {length};");
    printer.unravel_axes("point", &others, None);

    emit!(printer, "DepthwiseStrip<{}, {length}, {width}> strip;", contract.precision.storage());
    let lines: Vec<usize> = kernel.axes_with(Role::Tap).filter(|&tap| tap != window.tap).collect();
    let taps = Count::points(kernel, &[Role::Tap]).fixed();
    let is_small = taps.is_some_and(|taps| taps <= MAX_UNROLLED_FMAS / length);
    printer.line(if is_small { "#pragma unroll" } else { "#pragma unroll 1" });
    printer.block(
        format_args!("for (Index line = 0; line < {}; ++line)", printer.points_along(&lines)),
        |printer| {
            printer.line("Index position = line;");
            printer.unravel_axes("position", &lines, None);
            printer.lambda("input", "int offset", |printer| fetch_input(printer, contract, strip));
            printer.lambda("weight", &format!("Index i{}", window.tap), |printer| {
                fetch_weight(printer, contract, channels)
            });
            let (taps, Window { stride, dilation, .. }) = (size(kernel.axes[window.tap].extent), window);
            emit!(printer, "strip.add_filter_row<{taps}, {stride}, {dilation}>(input, weight);");
        },
    );

    let (stores, given) =
        (kernel.stores.iter().collect(), printer.given_accumulator("strip.sums[item][lane]"));
    printer.unrolled_loop(
        length,
        Part { vector: Some(channels), stores, given, ..Part::default() },
        |printer| {
            emit!(printer, "const Index i{} = first + item;", window.row);
            emit!(printer, "if (i{} >= {}) continue;", window.row, size(positions));
        },
    );
}

fn fetch_input(printer: &mut Printer<'_>, contract: &Contract, strip: DepthwiseStrip) {
    let (mut terms, mut conditions) = (vec![index(&contract.lhs.index, None)], Vec::new());
    for (number, window) in contract.windows.iter().enumerate() {
        let Window { row, tap, stride, dilation, .. } = *window;
        let input_coord = match *window == strip.window {
            true => format!("first * {stride} + offset"),
            false => format!("i{row} * {stride} + i{tap} * {dilation}"),
        };
        emit!(printer, "const Index at{number} = {input_coord} - {};", size(window.padding));
        terms.push(format!("at{number} * {}", size(window.step)));
        conditions.push(format!("within<Index>(at{number}, {})", size(window.size)));
    }
    let address = format!("&{}[{}]", printer.buffer(contract.lhs.buffer), terms.join(" + "));
    emit!(printer, "return fetch<{}>({address}, {});", strip.channels.width, conditions.join(" && "));
}

/// Packed weights have contiguous channels. Weights that are not constants seldom do.
fn fetch_weight(printer: &mut Printer<'_>, Contract { rhs, .. }: &Contract, channels: Vector) {
    let (width, dtype) = (channels.width, printer.kernel.buffers[rhs.buffer].dtype);
    if channels.covers(printer.kernel, rhs) {
        return emit!(printer, "return fetch<{width}>({});", printer.address(rhs));
    }
    emit!(printer, "Pack<{dtype}, {width}> channels;");
    printer.line("#pragma unroll");
    let element = printer.element(rhs, Some(channels));
    emit!(printer, "for (int lane = 0; lane < {width}; ++lane) channels[lane] = {element};");
    printer.line("return channels;");
}
