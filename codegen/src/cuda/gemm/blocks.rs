//! Block-quantised weights: the pointer that decodes them, and a GEMV in the manner of llama.cpp's, with a warp for a
//! few columns.

use crate::cuda::config::{Config, Count, Strategy};
use crate::cuda::emit::body::Part;
use crate::cuda::emit::printer::{Printer, emit, index};
use crate::cuda::hardware::Hardware;
use crate::cuda::vector::{VECTOR_BYTES, Vector};
use crate::ir::{Blocks, Contract, Encoding, Kernel, Role, Shift};

const THREADS: i64 = 128;
const WARP_COLUMNS: i64 = 2;
const BLOCK_COLUMNS: i64 = THREADS / 32 * WARP_COLUMNS;

/// The expression of a pointer to the first of the weights whose codes are in the buffer `codes`.
pub(crate) fn pointer(printer: &Printer<'_>, codes: usize, encoding: Encoding) -> String {
    let Blocks { bits, block, shift } = encoding.blocks;
    let (name, zero_point) = match shift {
        Shift::Constant(zero_point) => ("Constant", zero_point),
        Shift::ZeroPoints => ("ZeroPoints", 0),
        Shift::Offsets => ("Offsets", 0),
    };
    let buffers =
        [codes, encoding.scales, encoding.shifts.unwrap_or(encoding.scales)].map(|it| printer.buffer(it));
    format!("make_encoded<{bits}, {block}, Shift::{name}, Index>({}, {zero_point})", buffers.join(", "))
}

/// The GEMV, if the kernel is a matmul of encoded weights.
pub(crate) fn config(kernel: &Kernel, contract: &Contract, hardware: Hardware) -> Option<Config> {
    let Blocks { bits, block, .. } = contract.encoding.filter(|_| contract.windows.is_empty())?.blocks;
    let axis = kernel.axes_with(Role::Depth).start;
    let fits = |&width: &i64| block % width == 0 && Vector { axis, width }.covers(kernel, &contract.rhs);
    let width = [32, 16, 8]
        .into_iter()
        .filter(|width| width * i64::from(bits) <= 8 * VECTOR_BYTES as i64)
        .find(fits)?;
    let blocks = Count::points(kernel, &[Role::Batch, Role::Row])
        * Count::tiles(kernel, &[Role::Column], BLOCK_COLUMNS);
    Some(Config::new(Strategy::BlocksGemv { width, pdl: hardware.target.supports_pdl() }, blocks, THREADS))
}

pub(crate) fn print(printer: &mut Printer<'_>, contract: &Contract, width: i64, pdl: bool) {
    let (kernel, encoding) =
        (printer.kernel, contract.encoding.expect("the strategy is for encoded weights"));
    let [column, depth] = [Role::Column, Role::Depth].map(|role| kernel.axes_with(role).start);
    let (rows, columns) = (printer.points(&[Role::Batch, Role::Row]), printer.points(&[Role::Column]));
    // The rows of one column are neighbouring blocks, so that all but the first find its weights in L2.
    printer.line("Index block = blockIdx.x;");
    emit!(printer, "Index row = divmod(block, {rows});");
    printer.unravel("row", &[Role::Batch, Role::Row], None);
    emit!(printer, "const Index first = block * {BLOCK_COLUMNS} + threadIdx.x / 32 * {WARP_COLUMNS};");
    printer.lambda("row_at", &format!("Index i{depth}"), |printer| {
        let (element, format) = (printer.loaded(&contract.lhs, None), contract.precision.storage());
        emit!(printer, "return op::cast<{format}>({element});");
    });
    printer.lambda("column_start", "int column", |printer| {
        emit!(
            printer,
            "const Index i{column} = op::min<Index>(first + column, {columns} - 1), i{depth} = 0;"
        );
        emit!(
            printer,
            "return {} + ({});",
            pointer(printer, contract.rhs.buffer, encoding),
            index(&contract.rhs.index, None)
        );
    });
    let length = printer.points(&[Role::Depth]);
    emit!(
        printer,
        "const f32 sum = blocks_gemv<{THREADS}, {WARP_COLUMNS}, {width}, {pdl}>(Index({length}), row_at, column_start);"
    );
    emit!(printer, "const Index i{column} = first + threadIdx.x % 32;");
    emit!(printer, "if (threadIdx.x % 32 >= {WARP_COLUMNS} || i{column} >= {columns}) return;");
    let given = printer.given_accumulator("sum");
    printer.evaluate(Part { stores: kernel.stores.iter().collect(), given, ..Part::default() });
}
