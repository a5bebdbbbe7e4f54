//! Random layers of networks: matmul, conv, pooling, upsampling and attention.

use fusegraph::ndarray::array;
use fusegraph::{Attention, Conv, DType, Dim, Node, Pool, Precision, Tensor};

use super::norms::softmax_error;
use super::{is_number, require};
use crate::bounds::{Bounds, Format};
use crate::generator::{Generator, Value};
use crate::slope::Slope;

/// Channels enough for Winograd's algorithm, and for whole vectors of them in a depthwise conv.
const MANY_CHANNELS: [usize; 6] = [24, 25, 32, 40, 64, 72];

/// The bounds of a sum of `depth` products, unless using each element of `a` `uses` times is too slow.
fn products<'g>(g: &mut Generator<'g>, a: Value<'g>, b: Value<'g>, depth: Dim, uses: Dim) -> Option<Bounds> {
    // The reference stores every product of the types that have no matmul of their own.
    let limit = if a.is_float() && a.node.dtype() != DType::F64 { 30_000_000 } else { 1_000_000 };
    require(g.volume(&[&a.node.shape()[..], &[uses]].concat()) <= limit)?;
    Some(a.bounds.times(b.bounds)?.summed(g.most(depth)))
}

/// A product of `a` and `b` in which an element of each is used as often as `uses` says. A sum that is exact
/// in 32 bits is brought down to what a narrower format holds, so that deep products stay exact in it.
fn product<'g>(
    g: &mut Generator<'g>,
    node: Node<'g>,
    bounds: Bounds,
    [a, b]: [Value<'g>; 2],
    uses: [Dim; 2],
) -> Value<'g> {
    let [of_a, of_b] = uses.map(|count| g.most(count));
    let slope = a.slope.times(b.bounds).repeated(of_a).plus(b.slope.times(a.bounds).repeated(of_b));
    let mut value = Value { node, bounds, slope };
    if a.is_float() && bounds.is_exact() && !bounds.rounded(g.format(node)).is_exact() {
        value = g.limited(value, 3.0);
    }
    g.result(value.node, value.bounds, value.slope)
}

/// How many elements a node has for each place along one axis.
fn across(node: Node<'_>, axis: isize) -> Dim {
    let (shape, axis) = (node.shape(), axis.rem_euclid(node.rank() as isize) as usize);
    shape[..axis].iter().chain(&shape[axis + 1..]).copied().product()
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
    let node = if is_left { x.node.matmul(y.node) } else { y.node.matmul(x.node) };
    let node = if g.one_in(16) { node.hold(Precision::F32) } else { node };
    let uses = [free, across(x.node, if is_left || shape.len() == 1 { -1 } else { -2 })];
    let product = product(g, node, bounds, [x, y], uses);
    epilogue(g, product, -1)
}

/// A matmul by constant codes of 4 or 8 bits, with a scale for each block of a column, as quantisers write it.
pub fn quantized_matmul<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    require(x.is_float() && x.node.rank() > 0)?;
    let (block, blocks, columns) = (g.pick(&[8, 16, 32, 64]), g.random.usize(1..5), 16 + g.size());
    let (x, dtype, depth) = (g.limited(x, 4.0), x.node.dtype(), Dim::from(block * blocks));
    let x = x.moved(x.node.pad(-1, 0, depth - x.node.dim(-1), 0));
    require(g.is_small(&x.node.shape()) && g.is_small(&[depth, columns.into()]))?;
    let (graph, is_packed, is_shifted) = (g.graph, g.random.bool(), g.random.bool());
    let mut constant = |length: usize, end: u8| {
        graph.constant(Tensor::from_fn([columns, blocks, length], |_| g.random.u8(..end)).unwrap())
    };
    let codes = match is_packed {
        true => (constant(block / 2, 255).unsqueeze(3) >> (graph.constant(array![0_u8, 4])) & 15).flatten(2),
        false => constant(block, 16),
    };
    let zero_points = if is_shifted { constant(1, 16) } else { graph.full(DType::U8, (), 8) };
    let weights = (codes.cast(dtype) - zero_points.cast(dtype)) * (constant(1, 3).cast(dtype) / 8);
    let bounds = Bounds { magnitude: 4.0, grain: 0.125, error: 0.0, special: false };
    let weights = Value { node: weights.flatten(1).transpose(0, 1), bounds, slope: Slope::FLAT };
    let bounds = products(g, x, weights, depth, columns.into())?;
    let y =
        product(g, x.node.matmul(weights.node), bounds, [x, weights], [columns.into(), across(x.node, -1)]);
    epilogue(g, y, -1)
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
        let mut y = product(g, x.node.matmul(weight.node), bounds, [x, weight], [width, across(x.node, -1)]);
        if !g.one_in(3) {
            y = shifted(g, y, bias);
        }
        parts.push(y.moved(y.node.transpose(-1, -2)));
    }
    let bounds = parts.iter().map(|part| part.bounds).reduce(Bounds::either)?;
    let slope = parts.iter().map(|part| part.slope).reduce(Slope::plus)?;
    Some(Value { node: g.graph.concat(-2, parts.iter().map(|part| part.node)), bounds, slope })
}

fn shifted<'g>(g: &mut Generator<'g>, x: Value<'g>, shift: Value<'g>) -> Value<'g> {
    let slope = x.slope.plus(g.spread(shift, x.node));
    g.result(x.node + shift.node, x.bounds.plus(shift.bounds), slope)
}

/// What mostly follows a product in a network: a scale and a shift along `axis`, and a clamp.
fn epilogue<'g>(g: &mut Generator<'g>, mut x: Value<'g>, axis: isize) -> Option<Value<'g>> {
    let (dtype, rank) = (x.node.dtype(), x.node.rank());
    let mut shape = vec![x.node.dim(axis)];
    shape.resize(rank - axis.rem_euclid(rank as isize) as usize, 1.into());
    if g.one_in(3) {
        let scale = g.leaf(dtype, &shape)?;
        let slope = x.slope.times(scale.bounds).plus(g.spread(scale, x.node).times(x.bounds));
        x = g.result(x.node * scale.node, x.bounds.times(scale.bounds)?, slope);
    }
    if g.random.bool() {
        let shift = g.leaf(dtype, &shape)?;
        x = shifted(g, x, shift);
    }
    Some(if g.one_in(3) { Value { node: x.node.relu(), slope: x.slope.kinked(x.bounds), ..x } } else { x })
}

/// `x`, or if it has no spatial axes a new batch of images, and how many spatial axes that has.
fn images<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<(Value<'g>, usize)> {
    require(is_number(x))?;
    let x = if x.node.rank() < 3 {
        let mut shape = [g.pick(&[1, 1, 2, 3]).into(), g.size().into(), g.dim(), g.dim()];
        if g.one_in(if g.winograd { 2 } else { 6 }) {
            shape[1] = g.pick(&MANY_CHANNELS).into();
            shape[2..].iter_mut().for_each(|size| *size = *size + g.random.usize(..12));
        }
        g.full_operand(x.node.dtype(), &shape)?
    } else {
        g.limited(x, 4.0)
    };
    Some((x, x.node.rank() - 2))
}

pub fn conv<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (x, count) = images(g, x)?;
    let (channels, is_plain) = (x.node.dim(1).known()? as usize, g.random.bool());
    let groups = g.pick(&[1, 1, 1, 1, 2, channels.max(1), channels.max(1)]);
    require(channels.is_multiple_of(groups))?;
    let size = if groups == channels { g.pick(&[3, 3, 5, 7]) } else { g.pick(&[1, 3, 3]) };
    let step = if g.one_in(5) { 2 } else { 1 };
    let mut each = |plain: usize, range: std::ops::Range<usize>| {
        Vec::from_iter((0..count).map(|_| if is_plain { plain } else { g.random.usize(range.clone()) }))
    };
    let (taps, stride, dilation) = (each(size, 1..5), each(step, 1..4), each(1, 1..3));
    let (before, after) = (each(size / 2, 0..3), each(size / 2, 0..3));
    for axis in 0..count {
        let padded = g.least(x.node.dim(2 + axis as isize)) + before[axis] + after[axis];
        require((taps[axis] - 1) * dilation[axis] < padded)?;
    }
    let filters = match groups {
        _ if groups == channels && !g.one_in(4) => groups,
        1 if channels >= MANY_CHANNELS[0] && g.random.bool() => g.pick(&MANY_CHANNELS),
        _ => groups * g.size(),
    };
    let shape = Vec::from_iter([filters, channels / groups].iter().chain(&taps).map(|&size| Dim::from(size)));
    // What an infinite weight gives over the padding is left open.
    let is_learnt = g.winograd && (x.node.dtype(), g.precision) == (DType::F32, Precision::F32);
    let weight = if is_learnt { g.learnt(&shape)? } else { g.weight(x.node.dtype(), &shape)? };
    let uses = Dim::from(filters / groups * taps.iter().product::<usize>());
    let bounds = products(g, x, weight, shape[1..].iter().copied().product(), uses)?;
    let options = Conv::new().stride(stride).dilation(dilation).pad_ends(before, after).groups(groups);
    let node = x.node.conv(weight.node, options);
    let y = product(g, node, bounds, [x, weight], [uses, across(node, 1)]);
    epilogue(g, y, 1)
}

pub fn conv_transpose<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (x, count) = images(g, x)?;
    require(x.node.shape()[2..].iter().all(|&size| g.least(size) > 0))?;
    let taps = Vec::from_iter((0..count).map(|_| Dim::from(g.random.usize(1..5))));
    let shape = [&[x.node.dim(1), g.size().into()], &taps[..]].concat();
    let weight = g.weight(x.node.dtype(), &shape)?;
    let uses = across(weight.node, 0);
    let bounds = products(g, x, weight, across(weight.node, 1), uses * 9)?;
    let groups = if shape[0].known().is_some_and(|it| it % 2 == 0) && g.one_in(3) { 2 } else { 1 };
    let most = Vec::from_iter(taps.iter().map(|&taps| (g.least(taps) - 1) / 2));
    let pad = Vec::from_iter(most.into_iter().map(|most| g.random.usize(..=most)));
    let options =
        Conv::new().stride(g.random.usize(1..4)).dilation(g.pick(&[1, 1, 2])).pad(pad).groups(groups);
    let node = x.node.conv_transpose(weight.node, options);
    Some(product(g, node, bounds, [x, weight], [uses, across(x.node, 1)]))
}

pub fn upsample<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let ((x, count), factor) = (images(g, x)?, g.random.usize(2..4));
    let uses = factor.pow(count as u32);
    if !x.is_float() || x.bounds.special || g.random.bool() {
        return Some(x.repeated(x.node.upsample_nearest(factor), uses));
    }
    require(x.node.shape()[2..].iter().all(|&size| g.least(size) > 0))?;
    let error = g.format(x.node).unit * count as f64;
    let slope = x.slope.curved(1.0, error).repeated(uses);
    Some(g.result(x.node.upsample_linear(factor), x.bounds.off_by(error * x.bounds.magnitude), slope))
}

pub fn pool<'g>(g: &mut Generator<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (x, count) = images(g, x)?;
    let (size, stride) = (g.random.usize(2..4), g.random.usize(1..3));
    let pad = g.random.usize(..=size / 2);
    require(x.node.shape()[2..].iter().all(|&length| g.least(length) + pad >= size))?;
    let options = Pool::new(size).stride(stride).pad(pad).ceil(g.one_in(4));
    let slope = x.slope.curved(1.0, 0.0).repeated(size.pow(count as u32));
    if !x.is_float() || g.random.bool() {
        return Some(g.result(x.node.max_pool(options), x.bounds, slope.kinked(x.bounds)));
    }
    let error = x.bounds.magnitude * g.format(x.node).unit * count as f64;
    let options = options.count_padding(g.random.bool());
    Some(g.result(x.node.avg_pool(options), x.bounds.off_by(error), slope))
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
    let (is_causal, is_masked, is_biased) = (g.one_in(3), g.one_in(3), g.one_in(4));
    let mut options = Attention::new().scale(0.25).causal(is_causal);
    if is_causal && g.random.bool() {
        options = options.window(1 + g.size());
    }
    if is_masked {
        options = options.mask(g.operand(DType::Bool, &[queries, keys])?.node);
    }
    let mut scores = products(g, query, key, depth, keys * 8)?;
    let (count, viewers) = (g.most(keys), 2 * g.most(queries));
    let mut slope =
        query.slope.times(key.bounds).repeated(count).plus(key.slope.times(query.bounds).repeated(viewers));
    if g.one_in(6) {
        (options, scores) = (options.soft_cap(4.0), scores.off_by(8.0 * g.format(x.node).unit));
    }
    if is_biased {
        let bias = g.leaf(dtype, &[queries, keys])?;
        (options, scores) = (options.mask(bias.node), scores.plus(bias.bounds));
        slope = slope.plus(bias.slope.repeated(g.volume(&shape[..shape.len() - 2])));
    }
    // The scores are no operand of a product, so the precision does not round them.
    let scores = Value { bounds: scores.rounded(Format::of(dtype, Precision::F32)), ..x };
    require(scores.bounds.is_sharp())?;
    let error = softmax_error(g, scores, count);
    let bounds = value.bounds.off_by(error * value.bounds.magnitude).special_if(scores.bounds.special);

    let may_be_nan = is_masked || (is_causal && keys != queries) || bounds.special;
    let slope = slope.times(value.bounds).repeated(2 * g.most(width)).plus(value.slope.repeated(viewers));
    let slope = if may_be_nan { Slope::UNKNOWN } else { slope.curved(1.0, 4.0 * error) };
    Some(g.result(query.node.attention(key.node, value.node, options), bounds, slope))
}
