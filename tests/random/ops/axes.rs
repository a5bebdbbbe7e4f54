//! Random ops along axes: views, reductions, gather and scatter.

use fusegraph::{DType, Dim, Node};

use super::{is_number, require};
use crate::bounds::Bounds;
use crate::generator::{Generator, Value};
use crate::slope::Slope;

/// Views that keep every element.
pub fn reshape<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (node, mut shape) = (x.node, x.node.shape().to_vec());
    let at = g.random.usize(..=shape.len());
    match g.random.u8(..8) {
        0..3 => {
            let mut order: Vec<isize> = (0..shape.len() as isize).collect();
            g.random.shuffle(&mut order);
            return Some(x.moved(node.permute(order)));
        }
        3 => {
            shape.insert(at, g.dim());
            return Some(x.repeated(node.unsqueeze(at as isize).expand(&shape[..]), g.most(shape[at])));
        }
        4 => g.random.shuffle(&mut shape),
        5 => {
            let merged = shape.get(at..at + 2)?.iter().copied().product();
            shape.splice(at..at + 2, [merged]);
        }
        _ => {
            let size = shape.get(at)?.known()?;
            let factor = g.random.choice(Vec::from_iter((1..=size).filter(|factor| size % factor == 0)))?;
            shape.splice(at..=at, [factor.into(), (size / factor).into()]);
        }
    }
    Some(x.moved(node.reshape(shape)))
}

/// Views that drop, add or repeat elements along an axis.
pub fn restride<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (node, axis) = (x.node, g.axis(x)?);
    let (size, least) = (node.dim(axis), g.least(node.dim(axis)));
    Some(match g.random.u8(..7) {
        0 | 1 => {
            let (front, back) = (g.random.usize(..=least / 2), g.random.usize(..=least / 3));
            x.moved(node.slice(axis, Dim::from(front)..size - back))
        }
        2 => x.moved(node.step_by(axis, g.random.usize(2..4))),
        3 => x.moved(node.flip(axis)),
        4 | 5 => {
            let (before, after) = (g.random.i64(-(least.min(1) as i64)..4), g.random.i64(0..4));
            let padded = node.pad(axis, before, after, g.random.u8(..2));
            g.result(padded, x.bounds.either(Bounds::whole(1.0)), x.slope)
        }
        _ => {
            let (taps, stride, dilation) = (g.random.usize(1..4), g.random.usize(1..4), g.random.usize(1..3));
            require((taps - 1) * dilation < least)?;
            x.repeated(node.windows(axis, taps, stride, dilation), taps)
        }
    })
}

pub fn concat<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (axis, mut shape, mut pieces) = (g.axis(x)?, x.node.shape().to_vec(), vec![x]);
    let is_stack = g.one_in(6);
    for _ in 0..g.pick(&[1, 1, 1, 1, 2, 2, 5, 12]) {
        if !is_stack && g.random.bool() {
            shape[axis as usize] = g.dim();
        }
        pieces.push(g.full_operand(x.node.dtype(), &shape)?);
    }
    g.random.shuffle(&mut pieces);
    let bounds = pieces.iter().map(|piece| piece.bounds).reduce(Bounds::either)?;
    let slope = pieces.iter().map(|piece| piece.slope).reduce(Slope::plus)?;
    let nodes = pieces.iter().map(|piece| piece.node);
    Some(g.result(
        if is_stack { g.graph.stack(axis, nodes) } else { g.graph.concat(axis, nodes) },
        bounds,
        slope,
    ))
}

pub fn reduce<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (node, one) = (x.node, g.axis(x)?);
    let axes: Vec<isize> = (0..node.rank() as isize).filter(|&axis| axis == one || g.one_in(4)).collect();
    let count: Dim = axes.iter().map(|&axis| node.dim(axis)).product();
    let (may_be_empty, sum) = (g.least(count) == 0, x.bounds.summed(g.most(count)));
    let divided = x.slope.curved(1.0, 0.0);
    let (extreme, shared) = (x.bounds.special_if(may_be_empty), divided.kinked(x.bounds));
    let (node, bounds, slope) = match g.random.u8(..if is_number(x) { 7 } else { 2 }) {
        0 => (node.max_keepdims(&axes[..]), extreme, shared),
        1 => (node.min_keepdims(&axes[..]), extreme, shared),
        2 if !x.is_float() => (node.product_keepdims(&axes[..]), Bounds::INTEGER, Slope::FLAT),
        2 if x.bounds.is_exact() => (
            node.sign().product_keepdims(&axes[..]),
            Bounds::whole(1.0).special_if(x.bounds.special),
            Slope::FLAT,
        ),
        3 => {
            let error = (sum.error + sum.magnitude * g.format(node).unit) / g.most(count).max(1) as f64;
            (node.mean_keepdims(&axes[..]), x.bounds.off_by(error).special_if(may_be_empty), divided)
        }
        _ => (node.sum_keepdims(&axes[..]), sum, x.slope),
    };
    let node = if g.one_in(3) { node.squeeze(axes) } else { node };
    Some(g.result(node, bounds, slope))
}

pub fn rank<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = g.axis(x)?;
    let least = g.least(x.node.dim(axis));
    require(is_number(x) && x.bounds.is_exact() && least > 0)?;
    let count = g.random.usize(1..=least);
    let node = match g.random.u8(..4) {
        0 => x.node.argmax(axis),
        1 => x.node.argmin(axis),
        2 => x.node.top_k(axis, count).0,
        _ => x.node.top_k(axis, count).1,
    };
    Some(g.result(node, x.bounds, x.slope))
}

pub fn cumsum<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = g.axis(x).filter(|_| is_number(x))?;
    let count = g.most(x.node.dim(axis));
    Some(g.result(x.node.cumsum(axis), x.bounds.summed(count), x.slope.repeated(count)))
}

/// Positions, some negative, that broadcast to `shape` and are in range for an axis of `size`.
pub fn positions<'g>(g: &mut Generator<'g>, shape: &[Dim], size: Dim) -> Option<Node<'g>> {
    require(g.least(size) > 0)?;
    Some((g.operand(DType::I64, shape)?.node % size).expand(shape))
}

pub fn gather<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (axis, mut shape) = (g.axis(x)?, x.node.shape().to_vec());
    if g.random.bool() {
        let rank = g.random.usize(..3);
        let shape = g.shape(rank);
        let positions = positions(g, &shape, x.node.dim(axis))?;
        let taken = if axis == 0 { positions.embedding(x.node) } else { x.node.take(axis, positions) };
        return Some(x.repeated(taken, g.volume(&shape)));
    }
    shape[axis as usize] = g.dim();
    Some(
        x.repeated(
            x.node.gather(axis, positions(g, &shape, x.node.dim(axis))?),
            g.most(shape[axis as usize]),
        ),
    )
}

pub fn scatter<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (axis, mut shape, count) = (g.axis(x)?, x.node.shape().to_vec(), g.dim());
    shape[axis as usize] = count;
    let (updates, positions) =
        (g.full_operand(x.node.dtype(), &shape)?, positions(g, &shape, x.node.dim(axis))?);
    let either = x.bounds.either(updates.bounds);
    let (node, bounds) = match is_number(x) && g.random.bool() {
        true => (x.node.scatter_add(axis, positions, updates.node), either.summed(g.most(count) + 1)),
        false => (x.node.scatter(axis, positions, updates.node), either),
    };
    Some(g.result(node, bounds, x.slope.plus(updates.slope)))
}
