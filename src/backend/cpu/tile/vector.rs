//! SIMD loops over a tile, for `f32` values and masks.

use std::marker::PhantomData;

use fusegraph_codegen::ir::{BinaryOp, ReduceOp, UnaryOp};

use super::{Loop, Operands, View};
use crate::backend::cpu::simd::{MAX_LANES, Routine, Simd, Vector, math};

/// A function of up to three vectors, lane by lane.
pub(in crate::backend::cpu) trait Function {
    const ARITY: usize;

    fn apply<V: Vector>(operands: [V; 3]) -> V;
}

macro_rules! functions {
    ($($name:ident($($operand:ident),*) => $body:expr;)*) => {$(
        pub(in crate::backend::cpu) struct $name;

        impl Function for $name {
            const ARITY: usize = [$(stringify!($operand)),*].len();

            #[inline(always)]
            fn apply<V: Vector>([$($operand,)* ..]: [V; 3]) -> V {
                $body
            }
        }
    )*};
}

functions! {
    Identity(x) => x;
    Not(x) => x.not();
    Neg(x) => x.neg();
    Abs(x) => x.abs();
    Sign(x) => x.constant(0.0).less(x.abs()).select((x & x.constant(-0.0)) | x.constant(1.0), x);
    Floor(x) => x.floor();
    Ceil(x) => x.neg().floor().neg();
    Round(x) => x.round();
    Sqrt(x) => x.sqrt();
    Exp(x) => math::exp(x);
    Sigmoid(x) => math::sigmoid(x);
    Tanh(x) => math::tanh(x);
    Erf(x) => math::erf(x);
    Sum(a, b) => a + b;
    Difference(a, b) => a - b;
    Product(a, b) => a * b;
    Quotient(a, b) => a / b;
    Max(a, b) => a.max(b);
    Min(a, b) => a.min(b);
    And(a, b) => a & b;
    Or(a, b) => a | b;
    Xor(a, b) => a ^ b;
    Equal(a, b) => a.equal(b);
    NotEqual(a, b) => a.equal(b).not();
    Less(a, b) => a.less(b);
    LessEqual(a, b) => a.less_equal(b);
    Select(mask, set, clear) => mask.select(set, clear);
}

pub(super) fn each<F: Function>(simd: Simd) -> Loop {
    simd.compiled::<Each<F>>()
}

/// The loop of a function of an `f32` or a mask, if there is one.
pub(super) fn unary(simd: Simd, op: UnaryOp) -> Option<Loop> {
    Some(match op {
        UnaryOp::Not => each::<Not>(simd),
        UnaryOp::Neg => each::<Neg>(simd),
        UnaryOp::Abs => each::<Abs>(simd),
        UnaryOp::Sign => each::<Sign>(simd),
        UnaryOp::Floor => each::<Floor>(simd),
        UnaryOp::Ceil => each::<Ceil>(simd),
        UnaryOp::Round => each::<Round>(simd),
        UnaryOp::Sqrt => each::<Sqrt>(simd),
        UnaryOp::Exp => each::<Exp>(simd),
        UnaryOp::Sigmoid => each::<Sigmoid>(simd),
        UnaryOp::Tanh => each::<Tanh>(simd),
        UnaryOp::Erf => each::<Erf>(simd),
        _ => return None,
    })
}

/// The loop of a function of two `f32` or two masks, if there is one.
pub(super) fn binary(simd: Simd, op: BinaryOp) -> Option<Loop> {
    Some(match op {
        BinaryOp::Add => each::<Sum>(simd),
        BinaryOp::Sub => each::<Difference>(simd),
        BinaryOp::Mul => each::<Product>(simd),
        BinaryOp::Div => each::<Quotient>(simd),
        BinaryOp::Max => each::<Max>(simd),
        BinaryOp::Min => each::<Min>(simd),
        BinaryOp::And => each::<And>(simd),
        BinaryOp::Or => each::<Or>(simd),
        BinaryOp::Xor => each::<Xor>(simd),
        BinaryOp::Equal => each::<Equal>(simd),
        BinaryOp::NotEqual => each::<NotEqual>(simd),
        BinaryOp::Less => each::<Less>(simd),
        BinaryOp::LessEqual => each::<LessEqual>(simd),
        _ => return None,
    })
}

/// The loop that combines its second input into `out`, along whichever of its strides are 0.
/// The first input is `out` itself, and the third is the identity.
pub(super) fn fold(simd: Simd, op: ReduceOp) -> Loop {
    match op {
        ReduceOp::Sum => simd.compiled::<Fold<Sum>>(),
        ReduceOp::Product => simd.compiled::<Fold<Product>>(),
        ReduceOp::Max => simd.compiled::<Fold<Max>>(),
        ReduceOp::Min => simd.compiled::<Fold<Min>>(),
    }
}

/// The same points as one long row, if the views allow it.
#[inline(always)]
fn flattened(operands: &Operands, arity: usize) -> Operands {
    let Operands { mut out, mut inputs, rows, width } = *operands;
    let follows = |view: View| match width {
        1 => view.row == 0 || view.row == 4,
        _ => view.row == view.lane * width as isize,
    };
    if rows == 1 || !follows(out) || !inputs[..arity].iter().all(|&view| follows(view)) {
        return *operands;
    }
    if width == 1 {
        out.lane = out.row;
        inputs.iter_mut().for_each(|view| view.lane = view.row);
    }
    Operands { out, inputs, rows: 1, width: rows * width }
}

struct Each<F>(PhantomData<F>);

impl<F: Function> Routine for Each<F> {
    type Arguments = Operands;

    #[inline(always)]
    unsafe fn run<V: Vector>(operands: &Operands) {
        let Operands { out, inputs, rows, width } = flattened(operands, F::ARITY);
        // A uniform operand is read again and again from a vector of copies, so one loop serves all.
        let mut copies = [[0.0_f32; MAX_LANES]; 3];
        let copies = copies.as_mut_ptr();
        // SAFETY: the caller's promise covers every point of the tile, and no other is touched.
        unsafe {
            let mut values = [V::splat(0.0); 3];
            for row in 0..rows {
                let mut target = out.at::<f32>(row, 0);
                let (mut sources, mut steps) = ([target; 3], [V::LANES; 3]);
                for input in 0..F::ARITY {
                    sources[input] = inputs[input].at(row, 0);
                    if inputs[input].lane == 0 {
                        let copy = copies.add(input).cast();
                        V::splat(*sources[input]).store(copy);
                        (sources[input], steps[input]) = (copy, 0);
                    }
                }
                for _ in 0..width / V::LANES {
                    for input in 0..F::ARITY {
                        values[input] = V::load(sources[input]);
                        sources[input] = sources[input].wrapping_add(steps[input]);
                    }
                    F::apply(values).store(target);
                    target = target.wrapping_add(V::LANES);
                }
                let rest = width % V::LANES;
                if rest > 0 {
                    for input in 0..F::ARITY {
                        values[input] = V::load_first(sources[input], rest);
                    }
                    F::apply(values).store_first(target, rest);
                }
            }
        }
    }
}

/// All lanes combined by `F`, in every lane.
#[inline(always)]
pub(in crate::backend::cpu) fn across<F: Function, V: Vector>(mut lanes: V) -> V {
    for level in 0..V::LANES.ilog2() {
        lanes = combine::<F, V>(lanes, lanes.exchange(1 << level));
    }
    lanes
}

#[inline(always)]
fn combine<F: Function, V: Vector>(a: V, b: V) -> V {
    F::apply([a, b, b])
}

struct Fold<F>(PhantomData<F>);

impl<F: Function> Routine for Fold<F> {
    type Arguments = Operands;

    #[inline(always)]
    unsafe fn run<V: Vector>(operands: &Operands) {
        let Operands { out, inputs: [_, input, identity], rows, width } = *operands;
        // SAFETY: the caller's promise covers every point of the tile, and no other is touched.
        unsafe {
            let identity = V::splat(*identity.at(0, 0));
            if out.lane != 0 {
                for lane in (0..width).step_by(V::LANES) {
                    let count = V::LANES.min(width - lane);
                    let mut total = V::load_first(out.at(0, lane), count);
                    for row in 0..rows {
                        total = combine::<F, V>(total, V::load_first(input.at(row, lane), count));
                    }
                    total.store_first(out.at(0, lane), count);
                }
                return;
            }
            for row in 0..rows {
                // Four chains hide the latency, and keep the sums short.
                let mut totals = [identity; 4];
                let mut source = input.at::<f32>(row, 0);
                for _ in 0..width / (4 * V::LANES) {
                    for total in &mut totals {
                        *total = combine::<F, V>(*total, V::load(source));
                        source = source.wrapping_add(V::LANES);
                    }
                }
                let [a, b, c, d] = totals;
                let mut total = combine::<F, V>(combine::<F, V>(a, b), combine::<F, V>(c, d));
                let rest = width % (4 * V::LANES);
                for lane in (0..rest).step_by(V::LANES) {
                    let count = V::LANES.min(rest - lane);
                    let values = V::load_first(source.add(lane), count);
                    total = combine::<F, V>(total, total.first_lanes(count).select(values, identity));
                }
                let target = out.at::<f32>(row, 0);
                *target = combine::<F, V>(V::splat(*target), across::<F, V>(total)).lanes()[0];
            }
        }
    }
}
