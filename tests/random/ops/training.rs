//! Random gradients, and random updates of state.

use fusegraph::DType;

use super::axes::positions;
use super::require;
use crate::bounds::Bounds;
use crate::generator::{Generator, Value};
use crate::slope::Slope;

/// The gradients of `y` by some of the leaves that it depends on. All are outputs, and one is the result.
pub fn gradient<'g>(g: &mut Generator<'g>, y: Value<'g>) -> Option<Value<'g>> {
    require(y.is_float() && y.slope.leaves != 0)?;
    let mut leaves = g.leaves.clone();
    leaves.retain(|leaf| leaf.slope.leaves & y.slope.leaves != 0);
    g.random.shuffle(&mut leaves);
    let leaves = Vec::from_iter(leaves.iter().take(g.random.usize(1..5)).map(|leaf| leaf.node));

    let upstream = if g.one_in(5) { None } else { Some(g.full_operand(y.node.dtype(), &y.node.shape())?) };
    let bounds = y.slope.gradient(upstream.map_or(Bounds::whole(1.0), |upstream| upstream.bounds))?;
    require(bounds.is_exact() || bounds.is_sharp())?;
    let gradients = match upstream {
        Some(upstream) => g.graph.backward(y.node, upstream.node, leaves),
        None => g.graph.grad(y.node.sum(..), leaves),
    };
    let gradients =
        gradients.into_iter().map(|node| Value { node: node.detach(), bounds, slope: Slope::FLAT });
    let gradients = Vec::from_iter(gradients);
    if g.open_scans + g.open_bodies == 0 {
        g.outputs.extend(&gradients);
    }
    Some(g.limited(gradients[0], 60.0))
}

/// Scatters `x` into a state that nothing else reads, as a KV cache does, so that it is updated in place.
pub fn cache<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (axis, mut shape) = (g.axis(x)?, x.node.shape().to_vec());
    shape[axis as usize] = g.size().into();
    require(g.open_scans + g.open_bodies == 0 && shape.iter().all(|size| size.known().is_some()))?;
    let positions = positions(g, &x.node.shape(), shape[axis as usize])?;
    let state = g.state(x.node.dtype(), &shape)?;
    let bounds = state.bounds.either(x.bounds);
    let updated = g.result(state.node.scatter(axis, positions, x.node), bounds, state.slope.plus(x.slope));
    g.graph.assign(state.node, updated.node);
    let state = g.states.last_mut()?;
    (state.value.bounds, state.next) = (updated.bounds, Some(updated.bounds));
    Some(updated)
}

/// Gives most of the states that have no new value one: any value of the graph, or another state.
pub fn assign_states(g: &mut Generator<'_>) {
    for number in 0..g.states.len() {
        if g.states[number].next.is_some() || g.one_in(4) {
            continue;
        }
        let state = g.states[number].value.node;
        let source = match g.random.u8(..4) {
            0 => g.states[g.random.usize(..g.states.len())].value,
            _ => g.pool[g.random.usize(..g.pool.len())],
        };
        let Some(mut next) = g.adapted(source, state.dtype(), &state.shape()) else { continue };
        if next.bounds.is_exact() && state.dtype() != DType::Bool && g.random.bool() {
            let bounds = Bounds::whole(1.0).special_if(next.bounds.special);
            next = g.result(next.node.floor() % 2, bounds, Slope::FLAT);
        }
        // `assign` would not broadcast a value away.
        let is_empty = state.shape().elements().known() == Some(0);
        g.graph.assign(state, if is_empty { next.node.expand(state.shape()) } else { next.node });
        g.states[number].next = Some(next.bounds);
    }
}
