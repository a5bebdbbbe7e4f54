//! The gradient of each primitive. Throughout, `y` is the node and `g` the gradient with respect to it.

use std::f64::consts::FRAC_2_SQRT_PI;

use fusegraph_codegen::ir::{BinaryOp, ReduceOp, UnaryOp};

use super::zeros_like;
use crate::error::{Result, bail};
use crate::graph::{AxisList, Convolution, Map, Node, Op, Sliding, View};
use crate::tensor::{DType, Dim, Number, Shape};

/// What `y` adds to the gradient of its operand `number`, if anything, with the node that it goes
/// to. With `may_skip`, that can be the node that the operand is a broadcast of.
pub(super) fn operand_gradient<'g>(
    y: Node<'g>,
    number: usize,
    g: Node<'g>,
    may_skip: bool,
) -> Result<(Node<'g>, Option<Node<'g>>)> {
    let x = y.operand(number);
    let gradient = match y.primitive() {
        Op::Map(Map::Unary(op)) => return Ok((x, unary(op, x, y, g))),
        Op::Map(Map::Binary(op)) => return Ok((x, binary(op, number == 0, y, g)?)),
        Op::Map(Map::Select) if number == 1 => y.operand(0).select(g, 0),
        Op::Map(Map::Select) => y.operand(0).select(0, g),
        Op::Map(Map::Cast) => g.cast(x.dtype()),
        Op::View(view) => through_view(&view, &x.shape(), g)?,
        Op::Reduce(op, axes) => reduction(op, &signed(&axes), x, y, g)?,
        Op::Gather(axis) => zeros_like(x).scatter_add(axis as isize, y.operand(1), g),
        Op::Scatter(axis, combiner) => scatter(axis, combiner, number == 0, y, g)?,
        Op::CumSum(axis) => g.flip(axis as isize).cumsum(axis as isize).flip(axis as isize),
        Op::MatMul if number == 0 => g.matmul(y.operand(1).transpose(-1, -2)),
        // A matrix that a whole batch shares gets one matmul over all rows, not a sum of many.
        Op::MatMul if may_skip && is_shared_matrix(x) => {
            let rows = |node: Node<'g>| {
                node.reshape((node.shape().with(node.rank() - 1, 1).elements(), node.dim(-1)))
            };
            let shared = rows(y.operand(0)).transpose(0, 1).matmul(rows(g));
            return Ok((x.operand(0), Some(shared.reshape(x.operand(0).shape()))));
        }
        Op::MatMul => y.operand(0).transpose(-1, -2).matmul(g),
        Op::Conv(conv) if number == 0 => conv_input(&conv, &x.shape(), y.operand(1), g)?,
        Op::Conv(conv) => conv_weight(&conv, y.operand(0), &x.shape(), g)?,
        _ => return Ok((x, None)),
    };
    Ok((x, Some(gradient)))
}

/// What each piece of a concat along `axis` gets, worked out in one pass.
pub(super) fn concat<'g>(axis: usize, y: Node<'g>, g: Node<'g>) -> Result<Vec<(Node<'g>, Node<'g>)>> {
    let mut start = Dim::ZERO;
    let part = |piece: Node<'g>| {
        let size = piece.shape()[axis];
        start = start + size;
        Ok((piece, g.strided(axis, start - size, 1, size)?))
    };
    y.read(|node| node.operands.clone()).into_iter().map(|id| y.graph.at(id)).map(part).collect()
}

fn signed(axes: &AxisList) -> Vec<isize> {
    axes.iter().map(|&axis| axis as isize).collect()
}

fn is_shared_matrix(node: Node<'_>) -> bool {
    let (shape, batch) = (node.shape(), node.rank() - 2);
    node.primitive() == Op::View(View::Expand)
        && node.operand(0).shape()[..] == [&vec![Dim::ONE; batch], &shape[batch..]].concat()
}

fn unary<'g>(op: UnaryOp, x: Node<'g>, y: Node<'g>, g: Node<'g>) -> Option<Node<'g>> {
    use UnaryOp::*;
    Some(match op {
        Not | Sign | Floor | Ceil | Round => return None,
        Neg => -g,
        Abs => g * x.sign(),
        Sqrt => g * 0.5 / y,
        Exp => g * y,
        Expm1 => g * (y + 1.0),
        Log => g / x,
        Log1p => g / (x + 1.0),
        Sigmoid => g * y * (1.0 - y),
        Erf => g * (-(x * x)).exp() * FRAC_2_SQRT_PI,
        Sin => g * x.cos(),
        Cos => -g * x.sin(),
        Tan => g * (y * y + 1.0),
        Asin => g / (1.0 - x * x).sqrt(),
        Acos => -g / (1.0 - x * x).sqrt(),
        Atan => g / (x * x + 1.0),
        Sinh => g * x.cosh(),
        Cosh => g * x.sinh(),
        Tanh => g * (1.0 - y * y),
        Asinh => g / (x * x + 1.0).sqrt(),
        Acosh => g / (x * x - 1.0).sqrt(),
        Atanh => g / (1.0 - x * x),
    })
}

fn binary<'g>(op: BinaryOp, left: bool, y: Node<'g>, g: Node<'g>) -> Result<Option<Node<'g>>> {
    use BinaryOp::*;
    let (a, b) = (y.operand(0), y.operand(1));
    Ok(Some(match (op, left) {
        (Add, _) | (Sub | Rem, true) => g,
        (Sub, false) => -g,
        (Mul, true) => g * b,
        (Mul, false) => g * a,
        (Div, true) => g / b,
        (Div, false) => -g * y / b,
        (Rem, false) => g * ((y - a) / b).round(),
        (Pow, true) => b.equal(0).select(0, g * b * a.pow(b - 1.0)),
        (Pow, false) => a.equal(0).select(0, g * y * a.log()),
        // A tie goes to the right, so ReLU's slope at 0 is 0. Asking `y` spares keeping `a`.
        (Max | Min, true) => attains(b, y)?.select(0, g),
        (Max | Min, false) => attains(b, y)?.select(g, 0),
        (And | Or | Xor | ShiftLeft | ShiftRight | Equal | NotEqual | Less | LessEqual, _) => {
            return Ok(None);
        }
    }))
}

/// Where `values` are equal to an `extreme` of theirs. As an output, either may be read back rounded.
fn attains<'g>(values: Node<'g>, extreme: Node<'g>) -> Result<Node<'g>> {
    Ok(values.rounded()?.equal(extreme.rounded()?))
}

fn reduction<'g>(op: ReduceOp, axes: &[isize], x: Node<'g>, y: Node<'g>, g: Node<'g>) -> Result<Node<'g>> {
    Ok(match op {
        ReduceOp::Sum => g.expand(x.shape()),
        // Equal extremes share the gradient.
        ReduceOp::Max | ReduceOp::Min => {
            let chosen = attains(x, y)?.cast(x.dtype());
            chosen * (g / chosen.sum_keepdims(axes))
        }
        // The product of the others, without dividing by a zero.
        ReduceOp::Product => {
            let (is_zero, nonzero) = (x.equal(0), x.equal(0).select(1, x));
            let other_zeros = is_zero.cast(DType::I64).sum_keepdims(axes) - is_zero.cast(DType::I64);
            other_zeros.equal(0).select(g * nonzero.product_keepdims(axes) / nonzero, 0)
        }
    })
}

/// `g` placed `before` elements into an axis of `size`, cropped or filled with zeros to fit.
fn shifted<'g>(g: Node<'g>, axis: usize, before: Dim, size: Dim) -> Result<Node<'g>> {
    g.view(
        View::Pad { axis, before, value: Number::Integer(0).to_scalar(g.dtype()) },
        g.shape().with(axis, size),
    )
}

/// `g` with `step - 1` zeros after each element along an axis.
fn spaced<'g>(g: Node<'g>, axis: usize, step: i64) -> Result<Node<'g>> {
    let shape = g.shape();
    if step == 1 {
        return Ok(g);
    }
    let spaced = shifted(g.unsqueeze(axis as isize + 1), axis + 1, Dim::ZERO, step.into())?;
    Ok(spaced.reshape(shape.with(axis, shape[axis] * step)))
}

fn through_view<'g>(view: &View, from: &Shape, g: Node<'g>) -> Result<Node<'g>> {
    let to = g.shape();
    match *view {
        View::Reshape => g.view(View::Reshape, from.clone()),
        View::Permute(ref order) => {
            let mut inverse = order.clone();
            order.iter().enumerate().for_each(|(place, &axis)| inverse[axis] = place);
            g.permuted(inverse)
        }
        View::Expand => {
            Ok(g.sum_keepdims(signed(&(0..to.len()).filter(|&axis| from[axis] != to[axis]).collect())))
        }
        View::Stretch(axis) => {
            let places = g.positions(axis) * (from[axis].min(2) / 2);
            Ok(g.graph.full(g.dtype(), from, 0).scatter_add(axis as isize, places, g))
        }
        View::Slice { axis, start, step: step @ 0.. } => {
            shifted(spaced(g, axis, step)?, axis, start, from[axis])
        }
        View::Slice { axis, start, step } => shifted(
            spaced(g.flip(axis as isize), axis, -step)?,
            axis,
            start + (to[axis] - 1) * step,
            from[axis],
        ),
        View::Pad { axis, before, .. } => shifted(g, axis, -before, from[axis]),
        View::Window { axis, stride, dilation } => {
            Ok(g.view(View::Col2Im { axis, stride, dilation }, to.with(axis, from[axis]))?.sum(-1))
        }
        View::Col2Im { axis, stride, dilation } => {
            let (windows, taps) = (g.graph.full(DType::I64, from, 0), to.len() - 1);
            let places = windows.positions(axis) * stride + windows.positions(taps) * dilation;
            let span = from[axis] * stride + from[taps] * dilation;
            Ok(shifted(g, axis, Dim::ZERO, span)?.gather(axis as isize, places))
        }
    }
}

fn scatter<'g>(
    axis: usize,
    combiner: Option<BinaryOp>,
    of_data: bool,
    y: Node<'g>,
    g: Node<'g>,
) -> Result<Node<'g>> {
    let (data, positions, updates, along) = (y.operand(0), y.operand(1), y.operand(2), axis as isize);
    let reached = |node: Node<'g>| node.gather(along, positions);
    Ok(match (combiner, of_data) {
        (Some(BinaryOp::Add), true) => g,
        (Some(BinaryOp::Add), false) => reached(g),
        (None, true) => g.scatter(along, positions, 0),
        // Of the updates to one element, only the last shows.
        (None, false) => {
            let order = positions.positions(axis);
            let last = g.graph.full(DType::I64, y.shape(), 0).scatter(along, positions, order);
            reached(last).equal(order).select(reached(g), 0)
        }
        (Some(BinaryOp::Max | BinaryOp::Min), _) => {
            let (kept, taken) = (data.equal(y).cast(y.dtype()), updates.equal(reached(y)).cast(y.dtype()));
            let share = g / kept.scatter_add(along, positions, taken);
            if of_data { kept * share } else { taken * reached(share) }
        }
        (Some(BinaryOp::Mul), true) => g.scatter_with(combiner, along, positions, updates)?,
        // The product of the others, as in a reduction.
        (Some(BinaryOp::Mul), false) => {
            let (is_zero, nonzero) = (updates.equal(0).cast(DType::I64), updates.equal(0).select(1, updates));
            let zeros = g.graph.full(DType::I64, y.shape(), 0).scatter_add(along, positions, is_zero);
            let product = data.scatter_with(combiner, along, positions, nonzero)?;
            reached(zeros).equal(is_zero).select(reached(g * product) / nonzero, 0)
        }
        (Some(op), _) => bail!(Internal, "no scatter of floats combines by {op:?}"),
    })
}

/// `[a * groups, b, ..]` as `[b * groups, a, ..]`, swapped within each group.
fn swap_in_groups(node: Node<'_>, groups: i64) -> Node<'_> {
    let shape = node.shape();
    let (a, b) = (shape[0] / groups, shape[1]);
    let swapped = node.reshape([&[groups.into(), a, b], &shape[2..]].concat()).transpose(1, 2);
    swapped.reshape([&[b * groups, a], &shape[2..]].concat())
}

/// A conv of `g`, spaced out by the stride, with the filter flipped.
fn conv_input<'g>(conv: &Convolution, input: &Shape, weight: Node<'g>, mut g: Node<'g>) -> Result<Node<'g>> {
    let (mut filter, mut axes) = (swap_in_groups(weight, conv.groups), Vec::new());
    for (axis, &Sliding { stride, dilation, padding }) in (2..).zip(&conv.axes) {
        axes.push(Sliding { stride: 1, dilation, padding: (filter.shape()[axis] - 1) * dilation - padding });
        (g, filter) = (spaced(g, axis, stride)?, filter.flip(axis as isize));
    }
    g.graph.push(Op::Conv(Convolution { axes, groups: conv.groups }), &[g, filter], g.dtype(), input.clone())
}

/// A conv of the input by `g`, in which the batch is the channels that are summed over.
fn conv_weight<'g>(conv: &Convolution, input: Node<'g>, filter: &Shape, g: Node<'g>) -> Result<Node<'g>> {
    let (shape, groups) = (input.shape(), Dim::from(conv.groups));
    let image = input.reshape([&[shape[0], groups, filter[1]], &shape[2..]].concat()).transpose(0, 2);
    let image = image.reshape([&[filter[1], groups * shape[0]], &shape[2..]].concat());
    let axes = conv.axes.iter().map(|axis| Sliding { stride: axis.dilation, dilation: axis.stride, ..*axis });
    let op = Op::Conv(Convolution { axes: axes.collect(), groups: conv.groups });
    let swapped = filter.with(0, filter[1]).with(1, filter[0]);
    Ok(g.graph.push(op, &[image, g.transpose(0, 1)], g.dtype(), swapped)?.transpose(0, 1))
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;
    use crate::{Device, Graph, Options};

    /// Only ONNX offers these scatters, so the tests of the public API cannot reach their rules.
    #[test]
    fn combining_scatters_match_central_differences() {
        for combiner in [BinaryOp::Mul, BinaryOp::Max, BinaryOp::Min] {
            let graph = Graph::new();
            let x = graph.input("x", DType::F64, [7]);
            let y = x.slice(0, ..3).scatter_with(Some(combiner), 0, array![2_i64, 0, 2, 0], x.slice(0, 3..));
            let loss = (y.unwrap() * array![1.0, 2.0, 3.0]).sum(0);
            graph.output("loss", loss);
            graph.output("gradient", graph.grad(loss, x));
            let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
            let run = |at: usize, step: f64, output: &str| {
                let mut point = array![0.5, -0.7, 0.9, 0.0, 1.3, -0.4, 0.2];
                point[at] += step;
                program.run([("x", &point)]).unwrap().get(output).unwrap().to_vec::<f64>().unwrap()
            };
            for (at, slope) in run(0, 0.0, "gradient").into_iter().enumerate() {
                let difference = (run(at, 1e-6, "loss")[0] - run(at, -1e-6, "loss")[0]) / 2e-6;
                assert!((slope - difference).abs() < 1e-6, "{combiner:?}[{at}]: {slope}, not {difference}");
            }
        }
    }
}
