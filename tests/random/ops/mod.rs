//! The ops that random graphs are made of. Each applies itself to a value with random arguments and
//! works out the result's bounds, or declines if the value does not suit it.

mod axes;
mod elementwise;
mod layers;

use fusegraph::{DType, Scan};

use crate::bounds::Bounds;
use crate::generator::{Generator, Value};

pub type Op = for<'g> fn(&mut Generator<'g>, Value<'g>) -> Option<Value<'g>>;

/// Each op, with how often it is tried.
pub const OPS: [(usize, Op); 24] = [
    (6, elementwise::unary),
    (4, elementwise::smooth),
    (2, elementwise::steep),
    (14, elementwise::binary),
    (2, elementwise::compare),
    (3, elementwise::select),
    (3, elementwise::cast),
    (2, elementwise::position),
    (8, axes::reshape),
    (8, axes::restride),
    (4, axes::concat),
    (7, axes::reduce),
    (2, axes::normalize),
    (2, axes::rank),
    (1, axes::cumsum),
    (3, axes::gather),
    (2, axes::scatter),
    (7, layers::matmul),
    (1, layers::projections),
    (8, layers::conv),
    (1, layers::conv_transpose),
    (3, layers::pool),
    (3, layers::attention),
    (2, scan),
];

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

fn is_number(x: Value<'_>) -> bool {
    x.node.dtype() != DType::Bool
}

/// A scan along `x`, whose body is a random graph too. The carry stays whole, so that no error builds up.
fn scan<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(is_number(x) && x.node.rank() > 0 && g.most(x.node.dim(0)) <= 9)?;
    let (dtype, shape, rank) = (x.node.dtype(), x.node.shape(), g.random.usize(..3));
    let shape = if g.one_in(3) { g.shape(rank) } else { shape[1..].to_vec() };
    let initial = [g.leaf(dtype, &shape)?, g.leaf(dtype, &shape)?];
    let carried = g.result(initial[0].node, Bounds::whole(5.0).special_if(true)).bounds;
    let (outside, options, mut emitted) = (g.pool.len(), Scan::new().reverse(g.one_in(3)), carried);
    let initial = initial.map(|value| value.node.floor());
    let (last, stacked) = g.graph.scan(initial, x.node, options, |[first, second], element| {
        g.pool.extend([Value { node: first, bounds: carried }, x.moved(element)]);
        let count = g.random.usize(1..5);
        g.grow(count);
        let (feedback, output) = (g.recent(), g.recent());
        let feedback = g.adapted(feedback, dtype, &shape).filter(|value| value.bounds.is_exact());
        let next = (second + feedback.map_or(first, |value| value.node.floor())) % 5;
        emitted = output.bounds;
        // Carries that swap places must not overwrite one another.
        (if g.random.bool() { [next, first] } else { [second, next] }, output.node)
    });
    g.pool.truncate(outside);
    let last = g.pick(&last);
    g.pool.push(Value { node: last, bounds: carried });
    Some(Value { node: stacked, bounds: emitted })
}
