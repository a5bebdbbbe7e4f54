//! Attention kernels: a block takes a tile of the output through all the keys.

use std::collections::BTreeMap;

use super::body::{Part, constant, name};
use super::choice::{Choice, Count};
use super::operand::{Operand, widest};
use super::printer::{Printer, emit};
use super::target::{Family, Target};
use super::tile::{Outlet, Tile, columns_needed, element_bytes};
use super::vector::{Vector, width};
use crate::DType;
use crate::ir::{Attention, BinaryOp, Kernel, Op, Role, Scalar, Value};

/// With fewer blocks than this, the smaller tile keeps more of a GPU's multiprocessors busy.
const FEW_BLOCKS: i64 = 128;

/// The features of a query and a key as they are held, padded to a multiple of 64 bytes.
pub(super) fn features(kernel: &Kernel, attention: &Attention) -> i64 {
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

/// The values that are the `product` times or over some constants, each as one multiplication. Exact steps
/// would cost as much as the rest of the softmax, and tensor cores' operands have lost far more than the last bit.
fn scalings(kernel: &Kernel, product: &str) -> impl Iterator<Item = (Value, String)> {
    let mut factors = BTreeMap::new();
    for (value, inst) in kernel.body.iter().enumerate() {
        let Op::Binary(op @ (BinaryOp::Mul | BinaryOp::Div), scaled, by) = inst.op else { continue };
        let Op::Constant(Scalar { dtype: DType::F32, bits }) = kernel.body[by.0].op else { continue };
        let earlier =
            (kernel.body[scaled.0].op == Op::Product).then_some(1.0).or(factors.get(&scaled).copied());
        let by = f32::from_bits(bits as u32);
        let factor =
            earlier.map(|earlier: f32| if op == BinaryOp::Mul { earlier * by } else { earlier / by });
        let overflows_alike = |factor: &f32| factor.is_normal() && factor.abs() <= 1.0;
        factors.extend(factor.filter(overflows_alike).map(|factor| (Value(value), factor)));
    }
    factors.into_iter().map(move |(value, factor)| {
        let scalar = Scalar { dtype: DType::F32, bits: factor.to_bits().into() };
        (value, format!("op::mul({product}, {})", constant(scalar)))
    })
}

/// The query, the key and the value.
pub(super) fn operands<'k>(kernel: &'k Kernel, attention: &'k Attention) -> [Operand<'k>; 3] {
    let format = attention.precision;
    let operand =
        |name, access, lines, depth| Operand { name, kernel, access, lines, depth, windows: &[], format };
    [
        operand("query", &attention.query, &[Role::Row], &[Role::Depth]),
        operand("key", &attention.key, &[Role::Key], &[Role::Depth]),
        operand("value", &attention.value, &[Role::Column], &[Role::Key]),
    ]
}

pub(super) fn outlet(kernel: &Kernel, Attention { output, .. }: &Attention) -> Outlet {
    Outlet::new(kernel, [output].into_iter(), |axis, most| widest(kernel, output, axis, most))
}

/// Defines `score`, which is the body. A thread has two neighbouring keys, so it can load a mask in pairs.
pub(super) fn print_score(printer: &mut Printer<'_>, attention: &Attention, family: Family) {
    let kernel = printer.kernel;
    let vector = kernel.axes_with(Role::Key).last().and_then(|axis| Vector::along(kernel, axis, 2));
    let (run, lane) = (width(vector), if vector.is_some() { "lane" } else { "0" });
    let head = format!(
        "const auto score = make_scoring<{run}>([=](Index row, Index position, Pack<f32, {run}> run)"
    );
    printer.enclose(head, "});", |printer| {
        printer.unravel("row", &[Role::Row], None);
        printer.unravel("position", &[Role::Key], None);
        let product = format!("run[{lane}]");
        let mut given = printer.products(&product);
        if family != Family::Plain {
            given.extend(scalings(kernel, &product));
        }
        let effects = vec![(attention.score, format!("{product} = {};", name(attention.score)))];
        printer.evaluate(Part { vector, effects, given, ..Part::default() });
        printer.line("return run;");
    });
}

/// Defines `finish`, which stores the output.
pub(super) fn print_finish(printer: &mut Printer<'_>, Attention { output, .. }: &Attention, outlet: Outlet) {
    outlet.print_finish(printer, |printer| {
        let (dtype, target) = (printer.kernel.buffers[output.buffer].dtype, printer.address(output));
        emit!(printer, "return [=]({}) {{ store({target}, narrow_all<{dtype}>(sums)); }};", outlet.sums());
    });
}

pub(super) fn print(printer: &mut Printer<'_>, attention: &Attention, tile: Tile) {
    let (kernel, Tile { rows, columns, step, stages, .. }) = (printer.kernel, tile);
    let features = features(kernel, attention);
    tile.introduce(printer, attention.precision);
    let slices = [[rows, features], [step, features], [columns, step]];
    for (operand, [lines, depths]) in operands(kernel, attention).iter().zip(slices) {
        operand.print(printer, tile.family, lines, depths);
    }
    print_score(printer, attention, tile.family);
    let outlet = outlet(kernel, attention);
    outlet.print_type(printer);
    print_finish(printer, attention, outlet);
    emit!(printer, "attend<Sums, {step}, {stages}, Exit, {features}, {}>(", attention.zero_nan_rows);
    emit!(printer, "    region, Index({}), query, key, value, score, finish);", printer.points(&[Role::Key]));
}
