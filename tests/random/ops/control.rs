//! Random host ops: branches and `while` loops with random bodies, and sizes that depend on data.

use fusegraph::{DType, Node};

use super::{is_number, require};
use crate::bounds::Bounds;
use crate::generator::{Generator, Value};
use crate::slope::Slope;

/// A number below `end` that depends on the data of `x`, and not on its rounding.
fn drawn<'g>(g: &mut Generator<'g>, x: Value<'g>, end: i64) -> Option<Node<'g>> {
    require(g.open_scans == 0)?;
    let integers = g.cast(x, DType::I64)?.node;
    Some((integers.sum(..) % end + end) % end)
}

/// A value like `x`, from a few more ops that nothing outside the body may use.
fn body<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (outside, count) = (g.pool.len(), g.random.usize(..4));
    g.open_bodies += 1;
    g.pool.push(x);
    g.grow(count);
    let last = g.recent();
    let adapted = g.adapted(last, x.node.dtype(), &x.node.shape());
    g.open_bodies -= 1;
    g.pool.truncate(outside);
    adapted.map(|value| {
        let node = value.node.expand(x.node.shape());
        Value { node, slope: g.spread(value, node), ..value }
    })
}

pub fn cond<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(g.open_bodies < 2)?;
    let (graph, condition) = (g.graph, drawn(g, x, 2)?.equal(0));
    let built = std::cell::RefCell::new((g, Vec::new()));
    let branch = || {
        let (g, values) = &mut *built.borrow_mut();
        let value = body(g, x).unwrap_or(x);
        values.push(value);
        value.node
    };
    let node = graph.cond(condition, branch, branch);
    let (g, values) = built.into_inner();
    Some(g.result(node, values[0].bounds.either(values[1].bounds), values[0].slope.plus(values[1].slope)))
}

/// A loop that adds a row at each step. The rows stay whole, so that no error builds up.
pub fn while_loop<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(is_number(x) && x.bounds.is_exact() && x.node.rank() < 5)?;
    let (graph, steps, other) = (g.graph, drawn(g, x, 4)?, g.operand(x.node.dtype(), &x.node.shape())?);
    require(other.bounds.is_exact())?;
    let rows = graph.while_loop(
        (x.node.floor() % 5).unsqueeze(0),
        |rows| graph.constant(rows.dim(0)).less_equal(steps),
        |rows| graph.concat(0, [rows, (rows.slice(0, -1..) + other.node.floor()) % 5]),
    );
    let bounds = Bounds::whole(20.0).special_if(x.bounds.special || other.bounds.special);
    Some(g.result(rows.sum(0), bounds, Slope::UNKNOWN))
}

/// Selects rows by a mask, and puts them back among zeros.
pub fn masked<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(g.open_scans == 0 && x.node.rank() > 0)?;
    let mask = g.full_operand(DType::Bool, &[x.node.dim(0)])?.node;
    let (rows, places) = (x.node.masked(mask), mask.nonzero());
    let column = [vec![places.dim(0)], vec![1.into(); x.node.rank() - 1]].concat();
    let rows = rows.reshape([&column[..1], &x.node.shape()[1..]].concat());
    let zeros = g.graph.full(x.node.dtype(), x.node.shape(), 0);
    Some(x.moved(zeros.scatter(0, places.reshape(column).expand(rows.shape()), rows)))
}

/// Crops an axis to a length from data, and pads it again.
pub fn cropped<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = g.axis(x)?;
    let length = drawn(g, x, 5)?.minimum(x.node.dim(axis)).to_dim();
    Some(x.moved(x.node.slice(axis, ..length).pad(axis, 0, x.node.dim(axis) - length, 0)))
}
