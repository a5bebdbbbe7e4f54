//! Normalisation. Statistics are kept in `F32` at least, whatever `stash_type` allows.

use super::elementwise::in_floats;
use super::{Operator, many, one};
use crate::error::Result;
use crate::graph::{Node, last_axes, positive};
use crate::onnx::call::Call;
use crate::tensor::DType;

pub const OPERATORS: &[Operator] = &[
    many("BatchNormalization", "epsilon:float momentum:float spatial=0|1 training_mode", batch_norm),
    one("GroupNormalization", "epsilon:float num_groups stash_type=type", group_norm),
    one("InstanceNormalization", "epsilon:float", |call| {
        let [x, gamma, beta] = call.first_inputs()?;
        let (wide, axes) = (x.widened()?, last_axes(x.spatial()?.len()));
        let normal = wide.standardized(&axes, epsilon(call));
        Ok((normal * wide.per_channel(gamma)? + wide.per_channel(beta)?).cast(x.dtype()))
    }),
    many("LayerNormalization", "axis epsilon:float stash_type=type", layer_norm),
    one("LpNormalization", "axis p=1|2", |call| {
        in_floats(call.input(0)?, |x| {
            // Scaling by the largest element first keeps the sum from overflowing or vanishing.
            let (axis, largest) = (call.axis(-1), x.abs().max_keepdims(call.axis(-1)));
            let x = x / (largest.greater(0) & largest.less(f64::INFINITY)).select(largest, 1);
            let is_sum = call.integer("p", 2) == 1;
            let norm = if is_sum { x.abs().sum_keepdims(axis) } else { (x * x).sum_keepdims(axis).sqrt() };
            Ok(x / norm.equal(0).select(1, norm))
        })
    }),
    one("LRN", "alpha:float beta:float bias:float size", |call| {
        let size = positive("size", call.required("size")?.integer.try_into().unwrap_or(0))?;
        in_floats(call.input(0)?, |x| {
            let squares = (x * x).pad(1, (size - 1) / 2, size / 2, 0).windows(1, size, 1, 1).mean(-1);
            Ok(x / (squares * call.float("alpha", 1e-4) + call.float("bias", 1.0))
                .pow(call.float("beta", 0.75)))
        })
    }),
    one("MeanVarianceNormalization", "axes:ints epsilon:float", |call| {
        let axes: Vec<_> =
            call.integers("axes").unwrap_or(&[0, 2, 3]).iter().map(|&axis| axis as isize).collect();
        in_floats(call.input(0)?, |x| {
            let axes = &if axes.is_empty() { last_axes(x.rank()) } else { axes }[..];
            let centered = x - x.mean_keepdims(axes);
            Ok(centered / ((centered * centered).mean_keepdims(axes).sqrt() + call.float("epsilon", 1e-9)))
        })
    }),
    one("RMSNormalization", "axis epsilon:float stash_type=type", |call| {
        let [x, gamma] = call.first_inputs()?;
        let wide = x.widened()?;
        let normal = wide * wide.inverse_rms(&normalized_axes(call)?, epsilon(call));
        Ok(normal.cast(gamma.dtype()) * gamma.expand(x.shape()))
    }),
];

fn epsilon(call: &Call<'_, '_, '_>) -> f64 {
    call.float("epsilon", 1e-5)
}

/// The attribute `axis`, and all the axes after it.
pub fn normalized_axes(call: &Call<'_, '_, '_>) -> Result<Vec<isize>> {
    let x = call.input(0)?;
    Ok(last_axes(x.rank() - x.axis(call.axis(-1))?))
}

fn batch_norm<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let [mut x, mut parameters @ ..] = call.first_inputs::<5>()?;
    let input = x;
    if x.rank() == 1 {
        // A vector is a batch with one channel.
        x = x.unsqueeze(1);
    } else if call.integer("spatial", 1) == 0 && parameters[0].rank() > 1 {
        // Each feature is a channel of its own.
        (x, parameters) = (x.flatten(1), parameters.map(|parameter| parameter.flatten(0)));
    }
    let [gamma, beta, mean, variance] = parameters;
    let normalized =
        |mean, variance| x.batch_norm(gamma, beta, mean, variance, epsilon(call)).reshape(input.shape());
    if !call.flag("training_mode") {
        return Ok(vec![normalized(mean, variance)]);
    }
    let (wide, momentum) = (x.widened()?, call.float("momentum", 0.9));
    let axes = &(0..x.rank() as isize).filter(|&axis| axis != 1).collect::<Vec<_>>()[..];
    let centered = wide - wide.mean_keepdims(axes);
    let (batch_mean, batch_variance) = (wide.mean(axes), (centered * centered).mean(axes));
    let running = |old: Node<'g>, new: Node<'g>| old * momentum + new.cast(old.dtype()) * (1.0 - momentum);
    Ok(vec![
        normalized(batch_mean, batch_variance),
        running(mean, batch_mean),
        running(variance, batch_variance),
    ])
}

fn group_norm<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let [x, mut gamma, mut beta] = call.first_inputs()?;
    let groups = call.required("num_groups")?.integer;
    // Before opset 21 the parameters have a value for each group, not each channel.
    if call.opset < 21 && gamma.dim(0) != x.dim(1) {
        (gamma, beta) = (gamma.repeat_each(0, x.dim(1) / groups)?, beta.repeat_each(0, x.dim(1) / groups)?);
    }
    Ok(x.group_norm(groups.try_into().unwrap_or(0), gamma, beta, epsilon(call)))
}

fn layer_norm<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let ([x, gamma], axes) = (call.first_inputs()?, &normalized_axes(call)?[..]);
    let (wide, stash) = (x.widened()?, call.element_type("stash_type")?.unwrap_or(DType::F32));
    let mean = wide.mean_keepdims(axes);
    let centered = wide - mean;
    let inverse_deviation = centered.inverse_rms(axes, epsilon(call));
    let scaled = (centered * inverse_deviation).cast(x.dtype()) * gamma.expand(x.shape());
    let shifted = call.optional(2).map_or(scaled, |beta| scaled + beta.expand(x.shape()));
    Ok(vec![shifted, mean.cast(stash), inverse_deviation.cast(stash)])
}
