//! The type and shape rules of the primitives. Later stages trust a node's type and shape, with raw pointers.
//!
//! Most primitives' results follow from their operands: the builder methods get those from [`infer`]. The rest,
//! such as a reshape, are completed by their result's shape. [`check`] takes any node with its stated result. The
//! loader checks every node with it, and so does a debug build for the builder and the optimiser.

use fusegraph_codegen::ir::{BinaryOp, ReduceOp, Scalar, UnaryOp};

use super::dag::{Dag, NodeData};
use super::limits::STRIDES;
use super::op::{Constant, Convolution, Map, Op, View};
use crate::tensor::{DType, Dim, Shape};

/// Pairs of a smaller and a larger size that must hold at run time.
type Guards = Vec<(Dim, Dim)>;

/// Returns `None` unless a condition holds.
macro_rules! need {
    ($condition:expr) => {
        if !$condition {
            return None;
        }
    };
}

/// The types that `op` takes as its first operand, in words, if `dtype` is not among them.
pub(super) fn wanted_instead(op: &Op, dtype: DType) -> Option<&'static str> {
    use BinaryOp::*;
    use UnaryOp::{Abs, Neg, Not, Sign};
    let (fits, wanted) = match op {
        Op::Map(
            Map::Unary(Neg | Abs | Sign) | Map::Binary(Add | Sub | Mul | Div | Rem | Pow | Less | LessEqual),
        )
        | Op::Reduce(ReduceOp::Sum | ReduceOp::Product, _)
        | Op::Scatter(_, Some(Add | Mul))
        | Op::CumSum(_)
        | Op::TopK { .. } => (dtype != DType::Bool, "numbers"),
        Op::Map(Map::Unary(Not) | Map::Binary(And | Or | Xor)) => (!dtype.is_float(), "integers or bool"),
        Op::Map(Map::Unary(_)) => (dtype.is_float(), "floats"),
        Op::Map(Map::Binary(ShiftLeft | ShiftRight)) => (dtype.is_integer(), "integers"),
        Op::MatMul | Op::Conv(_) => (dtype.is_float() || dtype == DType::I32, "floats or i32"),
        _ => return None,
    };
    (!fits).then_some(wanted)
}

/// The type and shape of `op`'s result. `None` if the operands do not fit, or do not determine it.
pub(super) fn infer(dag: &Dag, op: &Op, operands: &[&NodeData]) -> Option<(DType, Shape)> {
    let first @ &NodeData { dtype, ref shape, .. } = *operands.first()?;
    let is = |node: &NodeData, dtype: DType, shape: &Shape| node.dtype == dtype && node.shape == *shape;
    let size = |node: &NodeData, axis: usize| node.shape.get(axis).copied();
    let indexes = |positions: &NodeData, axis: usize| {
        size(first, axis)
            .and(size(positions, axis))
            .is_some_and(|it| is(positions, DType::I64, &shape.with(axis, it)))
    };
    need!(wanted_instead(op, dtype).is_none());
    match (op, &operands[1..]) {
        (Op::Map(Map::Unary(_)) | Op::Carry { .. }, []) => Some((dtype, shape.clone())),
        (Op::Map(Map::Binary(op)), [second]) => {
            is(second, dtype, shape).then(|| (if op.compares() { DType::Bool } else { dtype }, shape.clone()))
        }
        (Op::Map(Map::Select), [a, b]) => {
            (dtype == DType::Bool && a.shape == *shape && is(b, a.dtype, shape))
                .then(|| (a.dtype, shape.clone()))
        }
        (Op::View(View::Permute(order)), []) => {
            need!(order.len() == shape.len() && (0..shape.len()).all(|axis| order.contains(&axis)));
            Some((dtype, order.iter().map(|&axis| shape[axis]).collect()))
        }
        (&Op::Concat(axis), rest) => {
            let total = rest.iter().try_fold(size(first, axis)?, |total, piece| {
                size(piece, axis).filter(|&it| is(piece, dtype, &shape.with(axis, it))).map(|it| total + it)
            })?;
            Some((dtype, shape.with(axis, total)))
        }
        (Op::Reduce(_, axes), []) => {
            need!(axes.is_sorted_by(|a, b| a < b) && *axes.last()? < shape.len());
            Some((dtype, axes.iter().fold(shape.clone(), |shape, &axis| shape.with(axis, 1))))
        }
        (&Op::ArgReduce { axis, .. }, []) => (axis < shape.len()).then(|| (DType::I64, shape.with(axis, 1))),
        (&Op::Gather(axis), [positions]) => {
            indexes(positions, axis).then(|| (dtype, positions.shape.clone()))
        }
        (&Op::Scatter(axis, combiner), [positions, updates]) => {
            use BinaryOp::{Add, Max, Min, Mul};
            need!(combiner.is_none_or(|it| matches!(it, Add | Mul | Max | Min) && dtype == dtype.widened()));
            (indexes(positions, axis) && is(updates, dtype, &positions.shape)).then(|| (dtype, shape.clone()))
        }
        (&Op::CumSum(axis), []) => (axis < shape.len()).then(|| (dtype, shape.clone())),
        (Op::MatMul, [rhs]) => {
            let m = shape.len().checked_sub(2)?;
            let (k, n) = (shape[m + 1], size(rhs, m + 1)?);
            is(rhs, dtype, &shape.with(m, k).with(m + 1, n)).then(|| (dtype, shape.with(m + 1, n)))
        }
        (Op::Element(_), []) => Some((dtype, shape.get(1..)?.into())),
        (&Op::Result(number), []) => {
            if let Op::Host(host) = &first.op {
                return host.results.get(number).cloned();
            }
            let Op::Scan { steps, carries, .. } = first.op else { return None };
            let value = &dag[*first.operands.get(carries.checked_add(number)?)?];
            let stacked = &[steps][..usize::from(number >= carries)];
            Some((value.dtype, [stacked, &value.shape].concat().into()))
        }
        _ => None,
    }
}

/// What a node needs of the named sizes, or `None` if it is malformed whatever they are.
pub(super) fn check(dag: &Dag, node: &NodeData) -> Option<Guards> {
    let NodeData { ref op, dtype, ref shape, .. } = *node;
    let operands: Vec<&NodeData> = node.operands.iter().map(|&id| &dag[id]).collect();
    need!(operands.iter().any(|it| it.op.has_results()) == matches!(op, Op::Result(_)));
    need!(operands.first().is_none_or(|first| wanted_instead(op, first.dtype).is_none()));
    let holds = |condition: bool| condition.then(Vec::new);
    if let Some(inferred) = infer(dag, op, &operands) {
        need!(inferred.0 == dtype && inferred.1 == *shape);
        // An empty axis has no valid position.
        let positions = match *op {
            Op::Gather(axis) | Op::Scatter(axis, _) => Some((operands[1].shape.elements().min(1), axis)),
            Op::ArgReduce { axis, .. } => Some((Dim::ONE, axis)),
            _ => None,
        };
        return Some(positions.map(|(needed, axis)| (needed, operands[0].shape[axis])).into_iter().collect());
    }
    match (op, &operands[..]) {
        (&Op::Input(input), []) => {
            holds(dag.inputs.get(input).is_some_and(|it| it.dtype == dtype && it.shape == *shape))
        }
        (Op::Constant(Constant(value)), []) => {
            holds(value.dtype() == dtype && Shape::from(value.shape()) == *shape)
        }
        (&Op::Literal(value), []) => holds(shape.is_empty() && is_valid(value)),
        (Op::Size(_), []) => holds(shape.is_empty() && dtype == DType::I64),
        (Op::Iota, []) => holds(shape.len() == 1 && dtype == DType::I64),
        (Op::Map(Map::Cast), [x]) => holds(x.shape == *shape),
        (Op::View(view), [x]) if x.dtype == dtype => view_guards(view, &x.shape, shape),
        (&Op::TopK { axis, .. }, [x]) => {
            let (count, size) = (*shape.get(axis)?, *x.shape.get(axis)?);
            (dtype == DType::I64 && x.shape == shape.with(axis, size)).then(|| vec![(count, size)])
        }
        (Op::Conv(conv), [image, filter]) if image.dtype == dtype && filter.dtype == dtype => {
            conv_guards(conv, &image.shape, &filter.shape, shape)
        }
        (&Op::Scan { scan, steps, carries }, _) => {
            let (carried, next) = operands.get(..carries.checked_mul(2)?)?.split_at(carries);
            let agree = carried.iter().zip(next).enumerate().all(|(slot, (carry, next))| {
                carry.op == Op::Carry { scan, slot } && next.dtype == carry.dtype && next.shape == carry.shape
            });
            (agree && dtype == DType::Bool && shape.is_empty()).then(|| vec![(Dim::ZERO, steps)])
        }
        (Op::Host(host), _) => holds(
            host.fits(operands.len()) && node.scopes.is_empty() && dtype == DType::Bool && shape.is_empty(),
        ),
        // A file cannot hold these.
        (Op::Attention(_) | Op::RawScores(_) | Op::Decode(_) | Op::Parameter, _) => holds(true),
        _ => None,
    }
}

/// Whether a constant's bits are those of a value of its type.
fn is_valid(Scalar { dtype, bits }: Scalar) -> bool {
    bits <= if dtype == DType::Bool { 1 } else { u64::MAX >> (64 - 8 * dtype.size()) }
}

/// Whether the offset and the stride of a slice of `shape` fit in 64 bits.
pub(super) fn is_addressable(shape: &Shape, axis: usize, start: Dim, step: i64) -> bool {
    let is_within = Dim::from(step.saturating_abs()).at_most(shape[axis]);
    (shape.elements() * if is_within { 1 } else { step } + start).is_defined()
}

fn are_positive(numbers: &[i64]) -> bool {
    numbers.iter().all(|number| STRIDES.contains(number))
}

fn view_guards(view: &View, old: &Shape, new: &Shape) -> Option<Guards> {
    // The sizes before and after along the only axis that changes.
    let along = |axis: usize, new: &[Dim]| {
        let sizes = (*old.get(axis)?, *new.get(axis)?);
        (*old.with(axis, sizes.1) == *new).then_some(sizes)
    };
    let holds = |condition: bool| condition.then(Vec::new);
    match *view {
        View::Reshape => Some(vec![(old.elements(), new.elements()), (new.elements(), old.elements())]),
        View::Permute(_) => None,
        View::Expand => holds(
            old.len() == new.len()
                && old.iter().zip(new.iter()).all(|(old, new)| old == new || *old == Dim::ONE),
        ),
        View::Stretch(axis) => {
            let excess = along(axis, new).map(|(from, to)| (from - 1) * (to - from))?;
            Some(vec![(excess, Dim::ZERO), (Dim::ZERO, excess)])
        }
        View::Slice { axis, start, step } => {
            let (size, length) = along(axis, new)?;
            need!(step != 0 && is_addressable(old, axis, start, step));
            let last = start + (length - 1) * step;
            let (lowest, highest) = if step > 0 { (start, last) } else { (last, start) };
            // An empty slice may start anywhere.
            let open = [(Dim::ZERO, lowest), (highest + 1, size)].into_iter().filter(|&(a, b)| !a.at_most(b));
            Some(open.map(|(a, b)| (Dim::ZERO, length.min(1) * (b - a))).collect())
        }
        View::Pad { axis, before, value } => holds(
            along(axis, new).is_some() && is_valid(value) && old.with(axis, before).elements().is_defined(),
        ),
        View::Window { axis, stride, dilation } => {
            let (&taps, rest) = new.split_last()?;
            let (size, count) = along(axis, rest)?;
            need!(are_positive(&[stride, dilation]));
            Some(vec![(Dim::ONE, taps), (count, (size - (taps - 1) * dilation - 1) / stride + 1)])
        }
        View::Col2Im { axis, stride, dilation } => {
            holds(along(axis, new).is_some() && axis + 1 < new.len() && are_positive(&[stride, dilation]))
        }
    }
}

fn conv_guards(conv: &Convolution, image: &Shape, filter: &Shape, shape: &Shape) -> Option<Guards> {
    let rank = conv.axes.len() + 2;
    need!(rank > 2 && [image.len(), filter.len(), shape.len()] == [rank; 3] && are_positive(&[conv.groups]));
    need!(shape[..2] == [image[0], filter[0]]);
    need!(
        conv.axes.iter().all(|axis| are_positive(&[axis.stride, axis.dilation])
            && (image.elements() * axis.padding).is_defined())
    );
    let channels = [(image[1], filter[1] * conv.groups), (filter[0], filter[0] / conv.groups * conv.groups)];
    Some(channels.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]).collect())
}
