//! Random softmaxes and normalisations.

use super::require;
use crate::bounds::Bounds;
use crate::generator::{Generator, Value};
use crate::slope::Slope;

/// The error that a softmax over `count` values adds to its weights, as a share of each.
pub fn softmax_error<'g>(g: &Generator<'g>, scores: Value<'g>, count: usize) -> f64 {
    2.0 * scores.bounds.error + 4.0 * g.format(scores.node).unit + count as f64 * f64::from(f32::EPSILON)
}

/// The slope of `x` after a function of whole rows, whose derivatives by one element add up to
/// `magnitude` at most, and are known to within the share `error`.
fn across_rows(x: Value<'_>, magnitude: f64, error: f64) -> Slope {
    x.slope.times(Bounds::whole(magnitude).off_by(4.0 * magnitude * error).special_if(x.bounds.special))
}

pub fn softmax<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(x.is_float())?;
    let (x, axis) = (g.limited(x, 4.0), g.axis(x)?);
    let count = g.most(x.node.dim(axis));
    let error = softmax_error(g, x, count);
    let (node, magnitude, steepness) = match g.one_in(3) {
        true => (x.node.log_softmax(axis), 20.0, count as f64 + 1.0),
        false => (x.node.softmax(axis), 1.0, 2.0),
    };
    Some(g.result(node, x.bounds.through(magnitude, 0.0).off_by(error), across_rows(x, steepness, error)))
}

/// With an epsilon of 1, the divisor is at least 1 and moves no faster than the elements do.
pub fn normalize<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(x.is_float() && x.node.rank() > 0)?;
    let (x, shape) = (g.limited(x, 4.0), x.node.shape());
    let (node, count) = match g.random.u8(..4) {
        0 => {
            let groups = if shape.get(1)?.known()? % 2 == 0 { 2 } else { 1 };
            (x.node.group_norm(groups, 1, 0, 1.0), shape[1..].iter().copied().product())
        }
        1 => (x.node.rms_norm(1, 1.0), x.node.dim(-1)),
        _ => (x.node.layer_norm(1, 0, 1.0), x.node.dim(-1)),
    };
    let (count, spread) = (g.most(count), 2.0 * x.bounds.magnitude);
    let error = softmax_error(g, x, count);
    let bounds = x.bounds.off_by(error).through(spread, 1.0 + spread);
    Some(g.result(node, bounds, across_rows(x, 4.0 + 2.0 * spread, error)))
}

/// Its variances are squares of powers of two, so that it is exact.
pub fn batch_norm<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(x.is_float() && x.node.rank() > 1)?;
    let mut vector = || g.weight(x.node.dtype(), &[x.node.dim(1)]);
    let [gamma, beta, mean] = [vector()?, vector()?, vector()?];
    let variance = gamma.node.less(0).select(3.0, 0.0).cast(x.node.dtype());
    let node = x.node.batch_norm(gamma.node, beta.node, mean.node, variance, 1.0);
    let (scale, centered) =
        (Bounds { grain: gamma.bounds.grain / 2.0, ..gamma.bounds }, x.bounds.plus(mean.bounds));
    let slope = x.slope.plus(g.spread(mean, node)).times(scale).plus(g.spread(beta, node));
    let slope = slope.plus(g.spread(gamma, node).times(Bounds { grain: centered.grain / 2.0, ..centered }));
    Some(g.result(node, centered.times(scale)?.plus(beta.bounds), slope))
}
