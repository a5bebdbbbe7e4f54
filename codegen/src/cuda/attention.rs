//! Attention kernels: a block takes a tile of the output through all the keys.

use super::body::constant;
use super::choice::{Choice, Count};
use super::operand::{Operand, widest};
use super::printer::{Printer, emit};
use super::target::{Family, Target};
use super::tile::{Outlet, Tile, columns_needed, element_bytes};
use crate::DType;
use crate::ir::{Attention, BinaryOp, Kernel, Op, Role, Scalar, Value};

/// With fewer blocks than this, the smaller tile keeps more of a GPU's multiprocessors busy.
const FEW_BLOCKS: i64 = 128;

/// The features of a query and a key as they are held, padded to a multiple of 64 bytes.
fn features(kernel: &Kernel, attention: &Attention) -> i64 {
    let run = 64 / element_bytes(attention.precision);
    let runs = Count::groups(kernel, &[Role::Depth], run).fixed();
    run * runs.expect("attention has a fixed number of features").max(1)
}

/// The tile of about this many queries, made smaller until the target has the shared memory for it.
fn fit(kernel: &Kernel, attention: &Attention, target: Target, family: Family, rows: i64) -> Choice {
    let (format, features) = (attention.precision, features(kernel, attention));
    let choice = |tile: Tile| {
        let streamed = tile.pipeline_bytes(kernel, &[Role::Key], features + tile.columns, format);
        tile.choice(kernel, tile.rows * features * element_bytes(format) + streamed)
    };
    let (step, stages) = match family {
        Family::Wgmma => (64, if features <= 64 { 4 } else { 3 }),
        Family::Mma if element_bytes(format) == 2 => (64, 2),
        _ => (32, 2),
    };
    let columns = columns_needed(kernel, 128);
    let mut tile = Tile { family, rows, columns, warps: [rows / 16, 1], step, stages, parts: 1 };
    while choice(tile).geometry.shared_bytes > target.shared_bytes() {
        if tile.outlet_bytes() <= target.shared_bytes().into() && tile.step * element_bytes(format) > 64 {
            tile.step /= 2;
        } else if tile.rows > 16 {
            (tile.rows, tile.warps[0]) = (tile.rows / 2, tile.warps[0] / 2);
        } else {
            tile.columns /= 2;
        }
    }
    choice(tile)
}

/// The tiles of one family that can run the kernel: the smaller, and the larger.
pub(super) fn legal(kernel: &Kernel, attention: &Attention, target: Target, family: Family) -> [Choice; 2] {
    let rows = if family == Family::Plain { [32, 64] } else { [64, 128] };
    rows.map(|rows| fit(kernel, attention, target, family, rows))
}

pub(super) fn choices(kernel: &Kernel, attention: &Attention, target: Target, family: Family) -> Vec<Choice> {
    let [small, large] = legal(kernel, attention, target, family);
    // Each warp takes 16 queries.
    let (queries, rows) = (Count::points(kernel, &[Role::Row]), i64::from(small.geometry.threads / 32 * 16));
    vec![small.clone().up_to(&queries, rows), small.up_to(&large.geometry.blocks, FEW_BLOCKS - 1), large]
}

/// Each division of the product by a constant, as a multiplication. An exact one would cost as much as the
/// rest of the softmax, and tensor cores' operands have lost far more than the last bit.
fn scalings(kernel: &Kernel) -> impl Iterator<Item = (Value, String)> {
    kernel.body.iter().enumerate().filter_map(|(value, inst)| {
        let Op::Binary(BinaryOp::Div, dividend, divisor) = inst.op else { return None };
        let (Op::Product, &Op::Constant(Scalar { dtype: DType::F32, bits })) =
            (&kernel.body[dividend.0].op, &kernel.body[divisor.0].op)
        else {
            return None;
        };
        let factor = f32::from_bits(bits as u32).recip();
        let scalar = Scalar { dtype: DType::F32, bits: factor.to_bits().into() };
        let overflows_alike = factor.is_normal() && factor.abs() <= 1.0;
        overflows_alike.then(|| (Value(value), format!("op::mul(product, {})", constant(scalar))))
    })
}

pub(super) fn print(printer: &mut Printer<'_>, attention: &Attention, tile: Tile) {
    let kernel = printer.kernel;
    let (format, features) = (attention.precision, features(kernel, attention));
    tile.introduce(printer, format);
    for (name, access, lines, depth, slice) in [
        ("query", &attention.query, &[Role::Row], &[Role::Depth], [tile.rows, features]),
        ("key", &attention.key, &[Role::Key], &[Role::Depth], [tile.step, features]),
        ("value", &attention.value, &[Role::Column], &[Role::Key], [tile.columns, tile.step]),
    ] {
        let operand = Operand { name, kernel, access, lines, depth, windows: &[], format };
        operand.print(printer, tile.family, slice[0], slice[1]);
    }

    printer.lambda("score", "Index row, Index position, f32 product", |printer| {
        printer.unravel("row", &[Role::Row], None);
        printer.unravel("position", &[Role::Key], None);
        let mut given = printer.products("product");
        if tile.family != Family::Plain {
            given.extend(scalings(kernel));
        }
        printer.evaluate_and_return(attention.score, given);
    });

    let output = &attention.output;
    let outlet = Outlet::new(kernel, [output].into_iter(), |axis, most| widest(kernel, output, axis, most));
    outlet.print(printer, |printer| {
        let dtype = kernel.buffers[output.buffer].dtype;
        emit!(printer, "store({}, narrow_all<{dtype}>(sums));", printer.address(output));
    });

    let Tile { step, stages, .. } = tile;
    emit!(printer, "attend<Sums, {step}, {stages}, Exit, {features}, {}>(", attention.zero_nan_rows);
    emit!(printer, "    region, Index({}), query, key, value, score, finish);", printer.points(&[Role::Key]));
}
