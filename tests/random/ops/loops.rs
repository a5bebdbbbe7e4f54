//! Random loops: scans with random bodies, and recurrent layers.

use fusegraph::{Dim, Node, Recurrent, Scan};

use super::{is_number, require};
use crate::bounds::Bounds;
use crate::generator::{Generator, Value};
use crate::slope::Slope;

const MAX_STEPS: usize = 9;

/// A scan along `x`, whose body is a random graph too. The carries stay whole, so that no error builds up.
pub fn scan<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(is_number(x) && x.node.rank() > 0 && g.most(x.node.dim(0)) <= MAX_STEPS)?;
    let (dtype, shape, rank) = (x.node.dtype(), x.node.shape(), g.random.usize(..3));
    let steps = g.most(shape[0]);
    let shape = if g.one_in(3) { g.shape(rank) } else { shape[1..].to_vec() };
    let initial = [g.leaf(dtype, &shape)?, g.leaf(dtype, &shape)?];
    let slope = initial[0].slope.plus(initial[1].slope).repeated(1 << steps);
    let carried = g.result(initial[0].node, Bounds::whole(5.0).special_if(g.special), slope);
    let initial = initial.map(|it| if it.bounds.grain < 1.0 { it.node.floor() } else { it.node });

    let (outside, options, mut emitted) = (g.pool.len(), Scan::new().reverse(g.one_in(3)), carried);
    g.open_scans += 1;
    let (last, stacked) = g.graph.scan(initial, x.node, options, |[first, second], element| {
        g.pool.extend([carried.moved(first), x.moved(element)]);
        let count = g.random.usize(1..5);
        g.grow(count);
        let feedback = g.recent();
        let fits =
            |value: &Value<'g>| value.bounds.is_exact() && value.bounds.special <= carried.bounds.special;
        let feedback = g.adapted(feedback, dtype, &shape).filter(fits);
        let next = (second + feedback.map_or(first, |value| value.node.floor())) % 5;
        emitted = g.recent();
        // Carries that swap places must not overwrite one another.
        (if g.random.bool() { [next, first] } else { [second, next] }, emitted.node)
    });
    g.open_scans -= 1;
    g.pool.truncate(outside);
    let last = g.pick(&last);
    g.pool.push(carried.moved(last));
    Some(emitted.repeated(stacked, steps))
}

/// An RNN, an LSTM or a GRU, with weights so small that an error grows little from step to step.
pub fn recurrent<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(x.is_float() && !x.bounds.special && matches!(x.node.rank(), 3 | 4))?;
    let (x, steps, hidden) = (g.limited(x, 4.0), g.most(x.node.dim(0)), g.size());
    require(steps <= MAX_STEPS && x.node.shape()[3..].iter().all(|&size| g.least(size) > 0))?;
    let (gates, taps) = (g.pick(&[1, 3, 4]), &[Dim::from(3)][..x.node.rank() - 3]);
    require(g.volume(&[&x.node.shape()[..], &[(hidden * gates).into()]].concat()) <= 100_000)?;
    // The sizes of the weights that go into one gate add up to a quarter at most.
    let mut weight = |depth: Dim| {
        let weight = g.weight(x.node.dtype(), &[&[(gates * hidden).into(), depth], taps].concat())?;
        Some(weight.node / (48 * g.most(depth)).next_power_of_two() as f64)
    };
    let (input, state) = (weight(x.node.dim(2))?, weight(hidden.into())?);
    let layer = match gates {
        1 => Recurrent::rnn(input, state, Node::tanh),
        3 => Recurrent::gru(input, state),
        _ => Recurrent::lstm(input, state),
    };
    let layer = if g.one_in(4) { layer.lengths(g.graph.iota(x.node.dim(1))) } else { layer };
    let (outputs, _) = x.node.recurrent(layer.reverse(g.one_in(3)));

    // An LSTM's memory, which is at most `step`, is the worst case.
    let fresh = x.bounds.error + 16.0 * g.format(x.node).unit;
    let error = (0..steps).fold(0.0, |error, step| error + (fresh + error / 4.0) * (1.5 + step as f64 / 4.0));
    Some(g.result(outputs, Bounds::whole(1.0).off_by(error), Slope::UNKNOWN))
}
