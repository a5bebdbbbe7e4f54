//! A Contract kernel as a GEMM: its operands, its epilogue, and the ways to split its K.

use crate::Precision;
use crate::cuda::config::{Config, Count};
use crate::cuda::emit::body::Part;
use crate::cuda::emit::printer::Printer;
use crate::cuda::hardware::Hardware;
use crate::cuda::mma::epilogue::Epilogue;
use crate::cuda::mma::operand::Operand;
use crate::cuda::vector::Vector;
use crate::ir::{Contract, Kernel, KernelKind, Role};

pub(crate) const K_ROLES: &[Role] = &[Role::Tap, Role::Depth];
const SPLIT_FACTORS: [i64; 6] = [2, 4, 8, 16, 32, 64];
/// Split-K may make this many blocks for each SM, which bounds its scratch memory.
const SPLIT_BLOCKS_PER_SM: i64 = 4;

/// Whether most of any tile would be empty, as in a depthwise conv.
pub(crate) fn is_small_n(kernel: &Kernel) -> bool {
    Count::points(kernel, &[Role::Column]).fixed().is_some_and(|columns| columns < 8)
}

pub(crate) fn operands<'k>(kernel: &'k Kernel, contract: &'k Contract) -> [Operand<'k>; 2] {
    let &Contract { ref lhs, ref rhs, ref windows, precision: format, encoding } = contract;
    let lhs = Operand {
        name: "lhs",
        kernel,
        access: lhs,
        mn: &[Role::Row],
        k: K_ROLES,
        windows,
        format,
        encoding: None,
    };
    [lhs, Operand { name: "rhs", access: rhs, mn: &[Role::Column], windows: &[], encoding, ..lhs }]
}

/// `config(splits)` for each split-K factor that a main loop of this many `steps` may have.
pub(crate) fn split_k(hardware: Hardware, steps: &Count, config: impl Fn(i64) -> Config) -> Vec<Config> {
    let limited = |config: Config| {
        let blocks = config.geometry.blocks.clone();
        config.up_to(&blocks, SPLIT_BLOCKS_PER_SM * hardware.sm_count)
    };
    let factors = SPLIT_FACTORS.into_iter().filter(|&it| steps.fixed().is_none_or(|steps| 2 * it <= steps));
    factors.map(config).map(limited).collect()
}

pub(crate) fn epilogue(kernel: &Kernel) -> Epilogue {
    let targets = kernel.stores.iter().map(|store| &store.target);
    Epilogue::new(kernel, targets, |axis, max| Vector::along(kernel, axis, max))
}

/// Defines `epilogue_op`, the kernel's body.
pub(crate) fn print_epilogue_op(printer: &mut Printer<'_>, epilogue: Epilogue) {
    epilogue.print_epilogue_op(printer, |printer| {
        let (vector, stores) = (epilogue.vector, printer.kernel.stores.iter().collect());
        let sum = if vector.is_some() { "accum[lane]" } else { "accum[0]" };
        // Integer sums pass through the tile's registers and shared memory as the bits of floats.
        let has_bytes =
            matches!(&printer.kernel.kind, KernelKind::Contract(it) if it.precision == Precision::INT8);
        let given =
            printer.given_accumulator(&if has_bytes { format!("__float_as_int({sum})") } else { sum.into() });
        printer.evaluate_later(Part { vector, stores, given, ..Part::default() }, &epilogue.accum());
    });
}
