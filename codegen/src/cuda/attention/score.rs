//! Prints the function that turns a raw score, the dot product of a query and a key, into a score.
//!
//! With tensor cores, multiplications and divisions by constants are folded into one factor. Exact division
//! would cost as much as the rest of the softmax, and the operands have already lost far more than the last bit.
//! If nothing but masking follows that factor, it is left to the FMA before the softmax's `ex2`.

use std::collections::BTreeMap;
use std::f32::consts::LOG2_E;

use crate::DType;
use crate::cuda::emit::body::{Part, constant, name};
use crate::cuda::emit::printer::Printer;
use crate::cuda::target::MmaKind;
use crate::cuda::vector::{Vector, width};
use crate::ir::{Attention, BinaryOp, Kernel, Op, Role, Scalar, Value};

/// With a factor of at least this, two raw scores whose difference overflows are too far apart to both have weight.
const MIN_DEFERRED_FACTOR: f32 = 1e-30;

fn float_of(kernel: &Kernel, value: Value) -> Option<f32> {
    match kernel.body[value.0].op {
        Op::Constant(Scalar { dtype: DType::F32, bits }) => Some(f32::from_bits(bits as u32)),
        _ => None,
    }
}

fn literal(value: f32) -> String {
    constant(Scalar { dtype: DType::F32, bits: value.to_bits().into() })
}

/// The values that are the raw score multiplied or divided by constants, each with its factor.
fn factors(kernel: &Kernel) -> BTreeMap<Value, f32> {
    let mut factors = BTreeMap::new();
    for (value, inst) in kernel.body.iter().enumerate() {
        let Op::Binary(op @ (BinaryOp::Mul | BinaryOp::Div), scaled, by) = inst.op else { continue };
        let Some(by) = float_of(kernel, by) else { continue };
        let earlier =
            (kernel.body[scaled.0].op == Op::Accumulator).then_some(1.0).or(factors.get(&scaled).copied());
        let factor =
            earlier.map(|earlier: f32| if op == BinaryOp::Mul { earlier * by } else { earlier / by });
        let overflows_alike = |factor: &f32| factor.is_normal() && factor.abs() <= 1.0;
        factors.extend(factor.filter(overflows_alike).map(|factor| (Value(value), factor)));
    }
    factors
}

/// The value that `score` is wherever it is not masked with -inf, and that nothing else uses.
fn unmasked(kernel: &Kernel, score: Value) -> Value {
    let is_mask = |value| float_of(kernel, value) == Some(f32::NEG_INFINITY);
    let uses =
        |value| kernel.body.iter().flat_map(|inst| inst.op.operands()).filter(|&it| it == value).count();
    match kernel.body[score.0].op {
        Op::Select(_, kept, mask) | Op::Select(_, mask, kept) if is_mask(mask) && uses(kept) == 1 => {
            unmasked(kernel, kept)
        }
        _ => score,
    }
}

/// Defines `score`, the kernel's body. A thread holds two adjacent keys, so it can load a mask in pairs.
pub(crate) fn print_score(printer: &mut Printer<'_>, attention: &Attention, mma: MmaKind) {
    let kernel = printer.kernel;
    let vector = kernel.axes_with(Role::Key).last().and_then(|axis| Vector::along(kernel, axis, 2));
    let (run, lane) = (width(vector), if vector.is_some() { "lane" } else { "0" });
    let raw_score = format!("run[{lane}]");
    let (mut given, mut scale) = (printer.given_accumulator(&raw_score), 1.0);
    if mma != MmaKind::Plain {
        let deferred = unmasked(kernel, attention.score);
        scale = LOG2_E;
        for (value, factor) in factors(kernel) {
            if value == deferred && factor.abs() >= MIN_DEFERRED_FACTOR {
                // The softmax takes the maximum before it scales, so the sign cannot wait.
                scale *= factor.abs();
                given.insert(value, format!("{}{raw_score}", if factor < 0.0 { "-" } else { "" }));
            } else {
                given.insert(value, format!("op::mul({raw_score}, {})", literal(factor)));
            }
        }
    }
    printer.line(&format!("const f32 scale = {};", literal(scale)));
    let parameters = format!("Index row, Index position, Pack<f32, {run}> run");
    printer.enclose(
        format_args!("const auto score = make_scoring<{run}>(scale, [=]({parameters})"),
        "});",
        |printer| {
            printer.unravel("row", &[Role::Row], None);
            printer.unravel("position", &[Role::Key], None);
            let effects = vec![(attention.score, format!("{raw_score} = {};", name(attention.score)))];
            printer.evaluate(Part { vector, effects, given, ..Part::default() });
            printer.line("return run;");
        },
    );
}
