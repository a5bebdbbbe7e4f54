//! Random elementwise ops.

use fusegraph::{DType, Node};

use super::{is_number, require};
use crate::bounds::Bounds;
use crate::generator::{Generator, Value};
use crate::slope::Slope;

type Function<'g> = fn(Node<'g>) -> Node<'g>;
type Operator<'g> = fn(Node<'g>, Node<'g>) -> Node<'g>;

/// Functions that need no rounding.
pub fn unary<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    if !x.is_float() && (!is_number(x) || g.one_in(4)) {
        return Some(x.moved(!x.node));
    }
    if x.bounds.is_exact() && g.one_in(3) {
        let step = g.pick::<Function>(&[Node::sign, Node::floor, Node::ceil, Node::round]);
        return Some(g.result(
            step(x.node),
            Bounds::whole(x.bounds.magnitude.ceil().max(1.0)).special_if(x.bounds.special),
            Slope::FLAT,
        ));
    }
    let (function, slope) = match g.random.u8(..6) {
        0 => ((|x| -x) as Function, x.slope),
        1 if x.is_float() => {
            let quarter = Bounds { grain: 0.25, ..Bounds::whole(1.0) };
            let slope = x.slope.kinked(x.bounds).times(quarter);
            return Some(g.result(x.node.leaky_relu(0.25), x.bounds.times(quarter)?, slope));
        }
        _ => (
            g.pick::<Function>(&[Node::abs, Node::relu, Node::relu, |x| x.clamp(0, 6)]),
            x.slope.kinked(x.bounds),
        ),
    };
    Some(g.result(function(x.node), x.bounds.either(Bounds::whole(0.0)), slope))
}

pub fn detach<'g>(_: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    Some(Value { node: x.node.detach(), slope: Slope::FLAT, ..x })
}

/// Functions whose slope is bounded, so that they can take inexact values.
pub fn smooth<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(x.is_float())?;
    let own = x.bounds.magnitude + 1.0;
    let (function, magnitude, slope) = g.pick::<(Function, f64, f64)>(&[
        (Node::tanh, 1.0, 1.0),
        (Node::sigmoid, 1.0, 0.25),
        (Node::erf, 1.0, 1.2),
        (Node::sin, 1.0, 1.0),
        (Node::cos, 1.0, 1.0),
        (Node::atan, 1.6, 1.0),
        (Node::asinh, own, 1.0),
        (Node::softplus, 2.0 * own, 1.0),
        (Node::swish, 2.0 * own, 1.1),
        (Node::gelu, 4.0 * own, 1.2),
        (Node::gelu_tanh, 4.0 * own, 1.2),
        (|x| (-(x * x)).exp(), 1.0, 1.0),
        (|x| x * 0.3, own, 0.3),
        (|x| x / 3, own, 0.4),
    ]);
    // None bends by more than 2, and a derivative takes a few ops on values as large as `x`.
    let error = 2.0 * x.bounds.error + 4.0 * own * g.format(x.node).unit;
    let derivative = Bounds::whole(slope).off_by(error).special_if(x.bounds.special);
    Some(g.result(function(x.node), x.bounds.through(magnitude, slope), x.slope.times(derivative)))
}

/// Functions with poles, steps or a limited domain, over the whole of which they are tried.
pub fn steep<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let y = g.operand(x.node.dtype(), &x.node.shape())?;
    require(x.is_float() && x.bounds.is_exact() && y.bounds.is_exact())?;
    // The sign of a zero is left open by `maximum` and by sums, but it decides a quotient's.
    let unsigned = |node: Node<'g>| node.equal(0).select(0, node);
    let node = if g.one_in(3) {
        g.pick::<Operator>(&[|a, b| a / b, |a, b| a % b, Node::pow])(unsigned(x.node), unsigned(y.node))
    } else {
        use Node as N;
        let functions: [Function; 12] = [
            N::sqrt,
            N::exp,
            N::expm1,
            N::log,
            N::log1p,
            N::tan,
            N::asin,
            N::acos,
            N::sinh,
            N::cosh,
            N::acosh,
            N::atanh,
        ];
        g.pick(&functions)(x.node)
    };
    let bounds = x.bounds.through(4.0, 0.0);
    // NaNs spread, so most graphs go on without them.
    let node = if g.special { node } else { node.is_nan().select(-2, node) };
    Some(g.result(node.clamp(-4, 4), Bounds { special: g.special, ..bounds }, Slope::UNKNOWN))
}

pub fn binary<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let mut shape = x.node.shape().to_vec();
    // Now and then it is `x` that broadcasts.
    if g.one_in(8) {
        shape.insert(0, 1.into());
        shape.iter_mut().filter(|dim| **dim == 1.into()).for_each(|dim| *dim = g.dim());
    }
    let y = if g.one_in(3) { g.larger(x) } else { g.operand(x.node.dtype(), &shape) }?;
    let (x, y) = if g.one_in(3) { (y, x) } else { (x, y) };
    let (Value { node: a, bounds: left, .. }, Value { node: b, bounds: right, .. }) = (x, y);
    let bitwise: [Operator; 3] = [|a, b| a & b, |a, b| a | b, |a, b| a ^ b];
    let integral: [Operator; 5] = [|a, b| a / b, |a, b| a % b, |a, b| a << b, |a, b| a >> b, Node::pow];
    // With what the result's derivative by each operand is multiplied.
    let (one, either) = (Bounds::whole(1.0), left.either(right));
    let chosen = [one.special_if(either.special || !either.is_exact()); 2];
    let (node, bounds, factors) = match g.random.u8(..if x.is_float() { 8 } else { 13 }) {
        0 => (a.maximum(b), either, chosen),
        1 => (a.minimum(b), either, chosen),
        _ if !is_number(x) => return Some(Generator::integer(g.pick(&bitwise)(a, b))),
        2..5 => (a + b, left.plus(right), [one; 2]),
        5 => (a - b, left.plus(right), [one; 2]),
        6 | 7 => (a * b, left.times(right)?, [right, left]),
        8 | 9 => return Some(Generator::integer(g.pick(&bitwise)(a, b))),
        _ => return Some(Generator::integer(g.pick(&integral)(a, b))),
    };
    let slope = g.spread(x, node).times(factors[0]).plus(g.spread(y, node).times(factors[1]));
    Some(g.result(node, bounds, slope))
}

pub fn compare<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let y = g.operand(x.node.dtype(), &x.node.shape())?;
    require(x.bounds.is_exact() && y.bounds.is_exact())?;
    let all: [Operator; 6] =
        [Node::equal, Node::not_equal, Node::less, Node::less_equal, Node::greater, Node::greater_equal];
    let node = g.pick(&all[..if is_number(x) { 6 } else { 2 }])(x.node, y.node);
    Some(Generator::integer(node))
}

pub fn select<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (dtype, shape) = (if is_number(x) { x.node.dtype() } else { g.dtype() }, x.node.shape());
    let other = g.operand(if is_number(x) { DType::Bool } else { dtype }, &shape)?;
    let ((condition, a), b) = (if is_number(x) { (other, x) } else { (x, other) }, g.operand(dtype, &shape)?);
    let node = condition.node.select(a.node, b.node);
    let slope = g.spread(a, node).plus(g.spread(b, node));
    Some(g.result(node, a.bounds.either(b.bounds), slope))
}

pub fn cast<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let dtype = g.dtype();
    g.cast(x, dtype)
}

/// Adds a size, or the positions along the last axis.
pub fn position<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(is_number(x) && x.node.rank() > 0)?;
    let length = x.node.dim(-1);
    let term = if g.one_in(3) { g.graph.constant(length) } else { g.graph.iota(length) };
    let bounds = x.bounds.plus(Bounds::whole(g.most(length) as f64));
    require(bounds.magnitude < 200.0)?;
    Some(g.result(x.node + term.cast(x.node.dtype()), bounds, x.slope))
}
