//! Random elementwise ops.

use fusegraph::{DType, Node};

use super::{is_number, require};
use crate::bounds::Bounds;
use crate::generator::{Generator, Value};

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
        ));
    }
    let function = g.pick::<Function>(&[|x| -x, Node::abs, Node::relu, Node::relu, |x| x.clamp(0, 6)]);
    Some(g.result(function(x.node), x.bounds.either(Bounds::whole(0.0))))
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
        (|x| (-x.abs()).exp(), 1.0, 1.0),
        (|x| x * 0.3, own, 0.3),
        (|x| x / 3, own, 0.4),
    ]);
    Some(g.result(function(x.node), x.bounds.through(magnitude, slope)))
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
    Some(g.result(node.clamp(-4, 4), Bounds { special: g.special, ..bounds }))
}

pub fn binary<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let mut shape = x.node.shape().to_vec();
    // Now and then it is `x` that broadcasts.
    if g.one_in(8) {
        shape.insert(0, 1.into());
        shape.iter_mut().filter(|dim| **dim == 1.into()).for_each(|dim| *dim = g.dim());
    }
    let y = if g.one_in(3) { g.larger(x) } else { g.operand(x.node.dtype(), &shape) }?;
    let (Value { node: a, bounds: left }, Value { node: b, bounds: right }) =
        if g.one_in(3) { (y, x) } else { (x, y) };
    let bitwise: [Operator; 3] = [|a, b| a & b, |a, b| a | b, |a, b| a ^ b];
    let integral: [Operator; 5] = [|a, b| a / b, |a, b| a % b, |a, b| a << b, |a, b| a >> b, Node::pow];
    let (node, bounds) = match g.random.u8(..if x.is_float() { 8 } else { 13 }) {
        0 => (a.maximum(b), left.either(right)),
        1 => (a.minimum(b), left.either(right)),
        _ if !is_number(x) => (g.pick(&bitwise)(a, b), Bounds::INTEGER),
        2..5 => (a + b, left.plus(right)),
        5 => (a - b, left.plus(right)),
        6 | 7 => (a * b, left.times(right)?),
        8 | 9 => (g.pick(&bitwise)(a, b), Bounds::INTEGER),
        _ => (g.pick(&integral)(a, b), Bounds::INTEGER),
    };
    Some(g.result(node, bounds))
}

pub fn compare<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let y = g.operand(x.node.dtype(), &x.node.shape())?;
    require(x.bounds.is_exact() && y.bounds.is_exact())?;
    let all: [Operator; 5] = [Node::equal, Node::not_equal, Node::less, Node::less_equal, Node::greater];
    let node = g.pick(&all[..if is_number(x) { 5 } else { 2 }])(x.node, y.node);
    Some(g.result(node, Bounds::INTEGER))
}

pub fn select<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (dtype, shape) = (if is_number(x) { x.node.dtype() } else { g.dtype() }, x.node.shape());
    let other = g.operand(if is_number(x) { DType::Bool } else { dtype }, &shape)?;
    let ((condition, a), b) = (if is_number(x) { (other, x) } else { (x, other) }, g.operand(dtype, &shape)?);
    Some(g.result(condition.node.select(a.node, b.node), a.bounds.either(b.bounds)))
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
    Some(g.result(x.node + term.cast(x.node.dtype()), bounds))
}
