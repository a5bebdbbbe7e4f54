//! Random layers of networks: matmul, conv, pooling and attention.

use fusegraph::{Attention, Conv, DType, Dim, Pool};

use super::axes::softmax_error;
use super::{is_number, require};
use crate::bounds::Bounds;
use crate::generator::{Generator, Value};

/// The bounds of a sum of `depth` products, unless using each element of `a` `uses` times is too slow.
fn products<'g>(g: &mut Generator<'g>, a: Value<'g>, b: Value<'g>, depth: Dim, uses: Dim) -> Option<Bounds> {
    // The reference stores every product of the types that have no matmul of their own.
    let limit = if a.is_float() && a.node.dtype() != DType::F64 { 30_000_000 } else { 1_000_000 };
    require(g.volume(&[&a.node.shape()[..], &[uses]].concat()) <= limit)?;
    Some(a.bounds.times(b.bounds)?.summed(g.most(depth)))
}

pub fn matmul<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(is_number(x) && x.node.rank() > 0)?;
    let (x, shape) = (g.limited(x, 4.0), x.node.shape());
    let batch = &shape[..shape.len().saturating_sub(2)];
    let batch = if g.random.bool() { &batch[g.random.usize(..=batch.len())..] } else { &[] };
    let (is_left, is_transposed) = (!g.one_in(4), g.one_in(3));
    let (depth, free) = (x.node.dim(if is_left || shape.len() == 1 { -1 } else { -2 }), g.dim());
    let matrix = if is_left != is_transposed { [depth, free] } else { [free, depth] };
    let y = g.full_operand(x.node.dtype(), &[batch, &matrix].concat())?;
    let y = g.limited(if is_transposed { y.moved(y.node.transpose(-1, -2)) } else { y }, 4.0);
    let bounds = products(g, x, y, depth, free)?;
    let product = g.result(if is_left { x.node.matmul(y.node) } else { y.node.matmul(x.node) }, bounds);
    epilogue(g, product, -1)
}

/// Several linear layers on one input, which only views read, as attention's Q, K and V are.
pub fn projections<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(x.is_float() && x.node.rank() >= 2)?;
    let (x, dtype, depth) = (g.limited(x, 4.0), x.node.dtype(), x.node.dim(-1));
    let mut parts = Vec::new();
    for _ in 0..g.random.usize(2..4) {
        let width = g.size().into();
        let (weight, bias) = (g.weight(dtype, &[depth, width])?, g.weight(dtype, &[width])?);
        let bounds = products(g, x, weight, depth, width)?;
        let y = g.result(x.node.matmul(weight.node), bounds);
        let y = if g.one_in(3) { y } else { g.result(y.node + bias.node, y.bounds.plus(bias.bounds)) };
        parts.push(y.moved(y.node.transpose(-1, -2)));
    }
    let bounds = parts.iter().map(|part| part.bounds).reduce(Bounds::either)?;
    Some(Value { node: g.graph.concat(-2, parts.iter().map(|part| part.node)), bounds })
}

/// What mostly follows a product in a network: a scale and a shift along `axis`, and a clamp.
fn epilogue<'g>(g: &mut Generator<'g>, mut x: Value<'g>, axis: isize) -> Option<Value<'g>> {
    let (dtype, rank) = (x.node.dtype(), x.node.rank());
    let mut shape = vec![x.node.dim(axis)];
    shape.resize(rank - axis.rem_euclid(rank as isize) as usize, 1.into());
    if g.one_in(3) {
        let scale = g.leaf(dtype, &shape)?;
        x = g.result(x.node * scale.node, x.bounds.times(scale.bounds)?);
    }
    if g.random.bool() {
        let shift = g.leaf(dtype, &shape)?;
        x = g.result(x.node + shift.node, x.bounds.plus(shift.bounds));
    }
    Some(if g.one_in(3) { x.moved(x.node.relu()) } else { x })
}

/// `x`, or if it has no spatial axes a new batch of images, and how many spatial axes that has.
fn images<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<(Value<'g>, usize)> {
    require(is_number(x))?;
    let x = if x.node.rank() < 3 {
        let shape = [g.pick(&[1, 1, 2, 3]).into(), g.size().into(), g.dim(), g.dim()];
        g.full_operand(x.node.dtype(), &shape)?
    } else {
        g.limited(x, 4.0)
    };
    Some((x, x.node.rank() - 2))
}

pub fn conv<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (x, count) = images(g, x)?;
    let (channels, is_plain) = (x.node.dim(1).known()? as usize, g.random.bool());
    let groups = g.pick(&[1, 1, 1, 2, channels.max(1)]);
    require(channels.is_multiple_of(groups))?;
    let size = g.pick(&[1, 3, 3]);
    let mut each = |plain: usize, range: std::ops::Range<usize>| {
        Vec::from_iter((0..count).map(|_| if is_plain { plain } else { g.random.usize(range.clone()) }))
    };
    let (taps, stride, dilation) = (each(size, 1..5), each(1, 1..4), each(1, 1..3));
    let (before, after) = (each(size / 2, 0..3), each(size / 2, 0..3));
    for axis in 0..count {
        let padded = g.least(x.node.dim(2 + axis as isize)) + before[axis] + after[axis];
        require((taps[axis] - 1) * dilation[axis] < padded)?;
    }
    let filters = groups * if groups == channels && g.random.bool() { 1 } else { g.size() };
    let shape = Vec::from_iter([filters, channels / groups].iter().chain(&taps).map(|&size| Dim::from(size)));
    // What an infinite weight gives over the padding is left open.
    let weight = g.weight(x.node.dtype(), &shape)?;
    let mut bounds = products(
        g,
        x,
        weight,
        shape[1..].iter().copied().product(),
        Dim::from(filters / groups * taps.iter().product::<usize>()),
    )?;
    if g.winograd {
        require(!x.bounds.special)?;
        bounds = bounds.off_by(1e-5 * bounds.magnitude);
    }
    let options = Conv::new().stride(stride).dilation(dilation).pad_ends(before, after).groups(groups);
    let y = g.result(x.node.conv(weight.node, options), bounds);
    epilogue(g, y, 1)
}

pub fn conv_transpose<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (x, count) = images(g, x)?;
    require(x.node.shape()[2..].iter().all(|&size| g.least(size) > 0) && !g.winograd)?;
    let taps = Vec::from_iter((0..count).map(|_| Dim::from(g.random.usize(1..4))));
    let shape = [&[x.node.dim(1), g.size().into()], &taps[..]].concat();
    let weight = g.weight(x.node.dtype(), &shape)?;
    let bounds = products(
        g,
        x,
        weight,
        x.node.dim(1) * taps.iter().copied().product::<Dim>(),
        shape[1..].iter().copied().product::<Dim>() * 9,
    )?;
    let options = Conv::new().stride(g.random.usize(1..4));
    Some(g.result(x.node.conv_transpose(weight.node, options), bounds))
}

pub fn pool<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (x, count) = images(g, x)?;
    let (size, stride) = (g.random.usize(2..4), g.random.usize(1..3));
    let pad = g.random.usize(..=size / 2);
    require(x.node.shape()[2..].iter().all(|&length| g.least(length) + pad >= size))?;
    let options = Pool::new(size).stride(stride).pad(pad).ceil(g.one_in(4));
    if !x.is_float() || g.random.bool() {
        return Some(x.moved(x.node.max_pool(options)));
    }
    let error = x.bounds.magnitude * g.format(x.node).unit * count as f64;
    let options = options.count_padding(g.random.bool());
    Some(g.result(x.node.avg_pool(options), x.bounds.off_by(error)))
}

pub fn attention<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(x.is_float() && x.node.rank() >= 2)?;
    let (query, dtype, shape) = (g.limited(x, 4.0), x.node.dtype(), x.node.shape());
    let (mut batch, queries, depth) = (shape[..shape.len() - 2].to_vec(), x.node.dim(-2), x.node.dim(-1));
    if let Some(heads) =
        batch.last_mut().filter(|heads| heads.known().is_some_and(|heads| heads > 0 && heads % 2 == 0))
    {
        *heads = *heads / g.random.usize(1..3);
    }
    let keys = if g.random.bool() { queries } else { g.dim() };
    let width = if g.random.bool() { depth } else { g.dim() };
    let key = g.full_operand(dtype, &[&batch[..], &[keys, depth]].concat())?;
    let value = g.full_operand(dtype, &[&batch[..], &[keys, width]].concat())?;
    // A weight that underflows would decide what an infinite value gives.
    require(!value.bounds.special)?;
    let mut options = Attention::new().scale(0.25).causal(g.one_in(3));
    if g.one_in(3) {
        options = options.mask(g.operand(DType::Bool, &[queries, keys])?.node);
    }
    let mut scores = products(g, query, key, depth, keys * 8)?;
    if g.one_in(4) {
        let bias = g.leaf(dtype, &[queries, keys])?;
        (options, scores) = (options.mask(bias.node), scores.plus(bias.bounds));
    }
    let (scores, count) = (g.result(x.node, scores), g.most(keys));
    let error = softmax_error(g, scores, count) * value.bounds.magnitude;
    let bounds = value.bounds.off_by(error).special_if(scores.bounds.special);
    Some(g.result(query.node.attention(key.node, value.node, options), bounds))
}
