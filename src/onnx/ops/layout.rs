//! Operators that reshape, cut, join and repeat.

use super::{Operator, many, one, product};
use crate::Padding;
use crate::error::{Result, bail, ensure, error};
use crate::graph::Node;
use crate::onnx::algebra::Algebra;
use crate::onnx::call::{Call, Integer};
use crate::tensor::{DType, Dim, Number, Shape};

/// No memory holds a tensor with an axis of this size.
const LONGEST_AXIS: u64 = 1 << 48;

pub const OPERATORS: &[Operator] = &[
    one("Concat", "axis", concat),
    one("DepthToSpace", "blocksize mode:string=DCR|CRD", depth_to_space),
    one("Expand", "", |call| {
        let (x, sizes) = (call.input(0)?, call.sizes(call.input(1)?)?);
        Ok(x.expand(call.graph().broadcast_shape(&[&x.shape(), &sizes])?))
    }),
    one("Flatten", "axis", |call| flattened(call.input(0)?, call.axis(1))),
    one("Pad", "mode:string=constant|reflect|edge|wrap pads:ints value:float", pad),
    one("Reshape", "allowzero", reshape),
    one("Slice", "starts:ints ends:ints axes:ints", slice),
    one("SpaceToDepth", "blocksize mode:string=DCR|CRD", space_to_depth),
    many("Split", "axis split:ints num_outputs", split),
    one("Squeeze", "axes:ints", squeeze),
    one("Tile", "", tile),
    one("Transpose", "perm:ints", |call| {
        let x = call.input(0)?;
        Ok(x.permute(match call.integers("perm") {
            Some(order) => order.iter().map(|&axis| axis as isize).collect::<Vec<_>>(),
            None => (0..x.rank() as isize).rev().collect(),
        }))
    }),
    one("Unsqueeze", "axes:ints", unsqueeze),
];

/// A matrix whose rows are the axes before `axis`.
pub fn flattened(x: Node<'_>, axis: isize) -> Result<Node<'_>> {
    let shape = x.shape();
    let (rows, columns) =
        shape.split_at(if axis == shape.len() as isize { shape.len() } else { x.axis(axis)? });
    Ok(x.reshape([product(rows), product(columns)]))
}

fn concat<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let mut pieces = call.all_inputs()?;
    // PyTorch lets an empty vector join tensors of any rank, and its exporters keep that.
    if pieces.iter().any(|piece| piece.rank() > 1) {
        pieces.retain(|piece| piece.shape()[..] != [Dim::ZERO]);
    }
    let axis = call.required("axis")?.integer as isize;
    if call.graph().is_general() && pieces.iter().all(|piece| piece.rank() == pieces[0].rank()) {
        fit_empty_pieces(pieces[0].axis(axis)?, &mut pieces)?;
    }
    Ok(call.context.caches.concat(call.graph(), axis, &pieces))
}

/// Gives all pieces the sizes of the first that is not empty along `axis`. As in ONNX Runtime, an empty one may
/// have any others, like the placeholder of a decoder's first cache.
fn fit_empty_pieces(axis: usize, pieces: &mut [Node<'_>]) -> Result<()> {
    let shapes: Vec<_> = pieces.iter().map(|piece| piece.shape()).collect();
    let common = |other: usize| {
        let last = shapes[shapes.len() - 1][other];
        shapes.iter().rfold(last, |later, shape| later + shape[axis].min(1) * (shape[other] - later))
    };
    let fixed = |other: usize| shapes.iter().map(|shape| shape[other]).find(|size| size.known().is_some());
    let common: Shape =
        (0..shapes[0].len()).map(|other| fixed(other).unwrap_or_else(|| common(other))).collect();
    for (piece, shape) in pieces.iter_mut().zip(&shapes) {
        let wanted = common.with(axis, shape[axis]);
        for (&own, &size) in shape.iter().zip(wanted.iter()) {
            let message = || format!("{shape} and {wanted} must be equal but for axis {axis}");
            piece.graph().require_equal(shape[axis].min(1) * (own - size), Dim::ZERO, message)?;
        }
        *piece = piece.reshape(wanted);
    }
    Ok(())
}

fn reshape<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (graph, x, copies_zeros) = (call.graph(), call.input(0)?, !call.flag("allowzero"));
    let (old, asked) = (x.shape(), call.elements(call.input(1)?)?);
    let is_rest = |it: &Integer| matches!(it, Integer::Size(size) if size.known() == Some(-1));
    let copied = |(axis, integer): (usize, &Integer)| match (*integer, old.get(axis).filter(|_| copies_zeros))
    {
        (Integer::Size(size), _) if size == Dim::ZERO && copies_zeros => {
            Ok(graph.constant(x.dim(axis as isize)))
        }
        (Integer::Size(size), Some(&own)) if graph.is_general() && size != own && Dim::ZERO.at_most(size) => {
            Ok(graph.constant(size + (Dim::ONE - size.min(1)) * own))
        }
        (data @ Integer::Data(_), Some(&own)) => {
            Ok(data.node(graph).equal(0).select(graph.constant(own), data.node(graph)))
        }
        (integer, _) => Ok(integer.node(graph)),
    };
    let mut nodes = asked.iter().enumerate().map(copied).collect::<Result<Vec<_>>>()?;
    let is_data = |it: &Integer| matches!(it, Integer::Data(_));
    if asked.iter().any(is_data) && !asked.iter().any(is_rest) {
        let rest = graph.constant(old.elements())
            / nodes.iter().fold(graph.constant(1), |all, &node| all * node).abs();
        let data = nodes.iter_mut().zip(&asked).filter(|(_, integer)| is_data(integer));
        data.for_each(|(node, _)| *node = node.equal(-1).select(rest, *node));
    }
    // These also mention the input's sizes, which an example need not pin.
    let wanted_pins = call.context.wanted_pins.take();
    let sizes = nodes.into_iter().map(|node| call.size(node)).collect::<Result<Vec<_>>>();
    call.context.wanted_pins.replace(wanted_pins);
    let sizes = sizes?;
    if copies_zeros && !graph.is_general() && !asked.iter().any(is_data) {
        refuse_copied_zeros(x, &sizes)?;
    }
    Ok(x.reshape(sizes))
}

/// A named size that is 0 in some run stays 0, where the standard copies the input's. That is an error by the
/// standard, unless another size is 0 too. Then the two would give different shapes, so a guard refuses the run.
fn refuse_copied_zeros(x: Node<'_>, sizes: &[Dim]) -> Result<()> {
    let named = |&(axis, size): &(usize, Dim)| size.known().is_none() && axis < x.rank();
    let copied = |(axis, size): (usize, Dim)| match size == x.shape()[axis] {
        true => Dim::ZERO,
        false => (Dim::ONE - size.min(1)) * x.shape()[axis].min(1),
    };
    let copies = Vec::from_iter(sizes.iter().copied().enumerate().filter(named).map(|it| (it.1, copied(it))));
    let changes: Dim = copies.iter().map(|&(_, copied)| copied).sum();
    let is_filled = copies.iter().fold(Dim::ONE, |all, &(size, copied)| all.min(size + copied));
    if copies.len() < 2 || !(is_filled - changes.min(1)).is_defined() {
        return Ok(());
    }
    let message = || format!("{} has a 0 that copies a size of {x:?}", Shape::from(sizes));
    x.graph().require(changes.min(1), is_filled, message)
}

fn squeeze<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let mut x = call.input(0)?;
    // An empty attribute is as good as none. An empty input is a list of no axes.
    let mut axes = call.axes(1)?.unwrap_or_default();
    if axes.is_empty() && call.optional(1).is_none() {
        for (axis, &size) in (0..).zip(x.shape().iter()) {
            // The rank must be known, so a named size is guessed not to be 1, unless an example pins it.
            let (choice, mut is_one) =
                (std::ptr::from_ref(call.node).addr() + 1 + axis as usize, size == Dim::ONE);
            if !Dim::from(2).at_most(size) && call.known(size).is_err() {
                is_one = call.context.version.forced(choice).unwrap_or(false);
                let (distance, message) =
                    ((size - 1).max(Dim::ONE - size), || format!("the rank depends on axis {axis} of {x:?}"));
                match is_one {
                    true => x = x.conform(axis as usize, Dim::ONE, message)?,
                    false => call.graph().require(Dim::ONE, distance, message)?,
                }
                call.context.squeezes.borrow_mut().insert(choice);
            }
            axes.extend(is_one.then_some(axis));
        }
    }
    Ok(x.squeeze(axes))
}

fn unsqueeze<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, axes) = (call.input(0)?, call.axes(1)?.ok_or_else(|| error!(Format, "the axes are missing"))?);
    let rank = x.rank() + axes.len();
    // The axes are counted in the result, for which a constant of its rank stands in.
    let added = call.graph().full(DType::Bool, vec![1; rank], false).axes(axes)?;
    let shape = x.shape();
    let mut kept = shape.iter().copied();
    let size = |axis| if added.contains(&axis) { Some(Dim::ONE) } else { kept.next() };
    Ok(x.reshape((0..rank).filter_map(size).collect::<Shape>()))
}

pub fn slice<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (mut x, algebra) = (call.input(0)?, Algebra(call.graph()));
    let (Some(starts), Some(ends)) = (call.integer_list("starts", 1)?, call.integer_list("ends", 2)?) else {
        bail!(Format, "the starts or the ends are missing")
    };
    let axes = x.axes(call.axes(3)?.unwrap_or_else(|| (0..starts.len() as isize).collect()))?;
    let steps = call.list("steps", 4)?.unwrap_or_else(|| vec![Dim::ONE; starts.len()]);
    let lengths = [ends.len(), axes.len(), steps.len()];
    ensure!(lengths == [starts.len(); 3], Graph, "the starts, ends, axes and steps differ in length");
    for (number, axis) in axes.into_iter().enumerate() {
        let (size, step) = (x.shape()[axis], call.known(steps[number])?.max(-i64::MAX));
        ensure!(step != 0, Graph, "a step is 0");
        let bounds = [starts[number], ends[number]];
        let [Integer::Size(first), Integer::Size(last)] = bounds else {
            x = slice_by_data(call, x, axis, bounds, step)?;
            continue;
        };
        // Exporters write the largest and lowest integers of either width for no bound.
        let is_far = |bound: i64| match size.known() {
            Some(size) => bound.unsigned_abs() > size.unsigned_abs(),
            None => matches!(bound.unsigned_abs(), 0x7fff_ffff | 0x8000_0000 | LONGEST_AXIS..),
        };
        let place = |bound: Dim| match bound.known().filter(|&bound| is_far(bound)) {
            Some(1..) => size,
            Some(_) => (-1).into(),
            None => bound + size * algebra.negative(bound),
        };
        let (start, end) = (algebra.at_least_zero(place(first)), place(last));
        let (start, span) = match step > 0 {
            true => (start, end.min(size) - start),
            false => (start.min(size - 1), start.min(size - 1) - end.max(-1)),
        };
        let length = (algebra.at_least_zero(span) - 1) / step.abs() + 1;
        x = match length.is_defined() {
            true => x.strided(axis, if length == Dim::ZERO { Dim::ZERO } else { start }, step, length)?,
            // The bounds have outgrown the algebra.
            false => slice_by_data(call, x, axis, bounds, step)?,
        };
    }
    Ok(x)
}

/// A slice whose start and length each run works out.
fn slice_by_data<'g>(
    call: &Call<'_, '_, 'g>,
    x: Node<'g>,
    axis: usize,
    bounds: [Integer; 2],
    step: i64,
) -> Result<Node<'g>> {
    let size = call.graph().constant(x.shape()[axis]);
    let [start, end] =
        bounds.map(|bound| bound.node(call.graph())).map(|bound| bound.less(0).select(bound + size, bound));
    let start = start.minimum(size - i64::from(step < 0)).maximum(0);
    let span =
        if step > 0 { end.minimum(size).maximum(0) - start } else { (start - end.maximum(-1)).minimum(size) };
    let length = span.greater(0).select((span - 1) / step.abs() + 1, 0);
    x.strided(axis, call.size(start)?, step, call.size(length)?)
}

fn split<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    let (x, axis, count) = (call.input(0)?, call.axis(0), call.node.outputs.len());
    let total = x.dim(axis);
    let sizes = call.list("split", 1)?.filter(|sizes| !sizes.is_empty()).unwrap_or_else(|| {
        let even = (total + count - 1) / count;
        (0..count).map(|part| if part + 1 < count { even } else { total - even * part }).collect()
    });
    let fits = sizes.len() == count && call.integer("num_outputs", count as i64) == count as i64;
    ensure!(fits, Graph, "the number of parts is not that of its {count} outputs");
    pieces(x, axis, &sizes)
}

/// The parts of `x` along an axis that have these sizes.
pub fn pieces<'g>(x: Node<'g>, axis: isize, sizes: &[Dim]) -> Result<Vec<Node<'g>>> {
    let total = x.dim(axis);
    let message = || format!("the parts {sizes:?} do not add up to {total}");
    x.graph().require_sizes(&sizes.into())?;
    x.graph().require_equal(sizes.iter().copied().sum(), total, message)?;
    let mut end = Dim::ZERO;
    let part = |&size: &Dim| {
        end = end + size;
        x.slice(axis, end - size..end)
    };
    Ok(sizes.iter().map(part).collect())
}

fn tile<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, repeats) = (call.input(0)?, call.sizes(call.input(1)?)?);
    ensure!(repeats.len() == x.rank(), Graph, "the repeats {repeats:?} do not fit {x:?}");
    repeats.into_iter().enumerate().filter(|&(_, count)| count != Dim::ONE).try_fold(x, |x, (axis, count)| {
        let shape = x.shape();
        Ok(x.unsqueeze(axis as isize)
            .repeat_each(axis as isize, count)?
            .reshape(shape.with(axis, shape[axis] * count)))
    })
}

fn pad<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (graph, x) = (call.graph(), call.input(0)?);
    let pads = call.list("pads", 1)?.unwrap_or_default();
    let axes = call.axes(3)?.unwrap_or_else(|| (0..x.rank() as isize).collect());
    ensure!(
        pads.len() == 2 * x.axes(&axes[..])?.len(),
        Graph,
        "the pads {pads:?} do not fit the axes {axes:?}"
    );
    let ends = axes.iter().enumerate().map(|(number, &axis)| (axis, pads[number], pads[axes.len() + number]));
    let ends: Vec<_> = ends.filter(|&(_, before, after)| [before, after] != [Dim::ZERO; 2]).collect();
    let mode = call.choice("mode", "constant");
    if mode != "constant" {
        let padding = match mode {
            "edge" => Padding::Edge,
            "wrap" => Padding::Wrap,
            _ => Padding::Reflect,
        };
        return Ok(ends
            .into_iter()
            .fold(x, |x, (axis, before, after)| x.pad_with(axis, before, after, padding)));
    }
    let value = match call.optional(2).filter(|value| value.shape().elements() != Dim::ZERO) {
        Some(value) => x.alike(value)?.reshape(()),
        None => x.alike(call.float("value", 0.0))?,
    };
    let padded = |x: Node<'g>, fill: f64| {
        ends.iter().fold(x, |x, &(axis, before, after)| x.pad(axis, before, after, fill))
    };
    // A value that is not known, or that an `f64` would round, is selected into a border of zeros.
    let is_exact = |fill: &Number| {
        let float = Number::Float(fill.to_f64());
        float.fits(x.dtype()) && float.cast(x.dtype()) == *fill
    };
    Ok(match call.constant(value).filter(is_exact) {
        Some(fill) => padded(x, fill.to_f64()),
        None => padded(graph.full(DType::Bool, x.shape(), true), 0.0).select(padded(x, 0.0), value),
    })
}

/// The input's `[batch, channels, height, width]`, the block's side, and whether a block's
/// elements lie furthest apart among the channels.
fn blocks<'g>(call: &Call<'_, '_, 'g>) -> Result<(Node<'g>, [Dim; 4], i64, bool)> {
    let (x, side) = (call.input_of_rank(0, 4)?, call.required("blocksize")?.integer);
    ensure!(side > 0, Graph, "the block size is {side}");
    Ok((x, [0, 1, 2, 3].map(|axis| x.dim(axis)), side, call.choice("mode", "DCR") == "DCR"))
}

fn depth_to_space<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, [batch, channels, height, width], side, block_is_outer) = blocks(call)?;
    let depth = channels / side / side;
    let spread = match block_is_outer {
        true => x.reshape((batch, side, side, depth, height, width)).permute([0, 3, 4, 1, 5, 2]),
        false => x.reshape((batch, depth, side, side, height, width)).permute([0, 1, 4, 2, 5, 3]),
    };
    Ok(spread.reshape((batch, depth, height * side, width * side)))
}

fn space_to_depth<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, [batch, channels, height, width], side, block_is_outer) = blocks(call)?;
    let order = if block_is_outer { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    let stacked = x.reshape((batch, channels, height / side, side, width / side, side)).permute(order);
    Ok(stacked.reshape((batch, channels * side * side, height / side, width / side)))
}
