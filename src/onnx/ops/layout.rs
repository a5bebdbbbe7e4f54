//! Operators that reshape, cut, join and repeat.

use super::elementwise::modulo;
use super::{Operator, many, one, product};
use crate::error::{Result, bail, ensure, error};
use crate::graph::Node;
use crate::onnx::algebra::Algebra;
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim, Number, Shape};

/// No memory holds a tensor with an axis of this size.
const LONGEST_AXIS: u64 = 1 << 48;

pub const OPERATORS: &[Operator] = &[
    one("Concat", "axis", concat),
    one("DepthToSpace", "blocksize mode=DCR|CRD", depth_to_space),
    one("Expand", "", |call| {
        let (x, sizes) = (call.input(0)?, call.sizes(call.input(1)?)?);
        Ok(x.expand(call.graph().broadcast_shape(&[&x.shape(), &sizes])?))
    }),
    one("Flatten", "axis", |call| flattened(call.input(0)?, call.axis(1))),
    one("Pad", "mode=constant|reflect|edge|wrap pads value", pad),
    one("Reshape", "allowzero", reshape),
    one("Slice", "starts ends axes", slice),
    one("SpaceToDepth", "blocksize mode=DCR|CRD", space_to_depth),
    many("Split", "axis split num_outputs", split),
    one("Squeeze", "axes", squeeze),
    one("Tile", "", tile),
    one("Transpose", "perm", |call| {
        let x = call.input(0)?;
        Ok(x.permute(match call.integers("perm") {
            Some(order) => order.iter().map(|&axis| axis as isize).collect::<Vec<_>>(),
            None => (0..x.rank() as isize).rev().collect(),
        }))
    }),
    one("Unsqueeze", "axes", unsqueeze),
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
    Ok(call.graph().concat(call.required("axis")?.integer as isize, pieces))
}

fn reshape<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, mut sizes) = (call.input(0)?, call.sizes(call.input(1)?)?);
    if !call.flag("allowzero") {
        for (axis, size) in (0..).zip(&mut sizes).filter(|(_, size)| **size == Dim::ZERO) {
            *size = x.dim(axis);
        }
        refuse_copied_zeros(x, &sizes)?;
    }
    Ok(x.reshape(sizes))
}

/// A named size that is 0 in some run stays 0, where the standard copies the input's. That is an error by the
/// standard, unless another size is 0 too. Then the two would give different shapes, so the run is refused.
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
    let message = || {
        format!(
            "{} has a 0 that copies a size of {x:?}: pin the sizes when loading the model",
            Shape::from(sizes)
        )
    };
    x.graph().require(changes.min(1), is_filled, message)
}

fn squeeze<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let x = call.input(0)?;
    // An empty attribute is as good as none. An empty input is a list of no axes.
    let mut axes = call.axes(1)?.unwrap_or_default();
    if axes.is_empty() && call.optional(1).is_none() {
        for (axis, &size) in (0..).zip(x.shape().iter()) {
            axes.extend((!Dim::from(2).at_most(size) && call.known(size)? == 1).then_some(axis));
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

fn slice<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (mut x, algebra) = (call.input(0)?, Algebra(call.graph()));
    let (Some(starts), Some(ends)) = (call.list("starts", 1)?, call.list("ends", 2)?) else {
        bail!(Format, "the starts or the ends are missing")
    };
    let axes = x.axes(call.axes(3)?.unwrap_or_else(|| (0..starts.len() as isize).collect()))?;
    let steps = call.list("steps", 4)?.unwrap_or_else(|| vec![Dim::ONE; starts.len()]);
    let lengths = [ends.len(), axes.len(), steps.len()];
    ensure!(lengths == [starts.len(); 3], Graph, "the starts, ends, axes and steps differ in length");
    for (number, axis) in axes.into_iter().enumerate() {
        let (size, step) = (x.shape()[axis], call.known(steps[number])?.max(-i64::MAX));
        ensure!(step != 0, Graph, "a step is 0");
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
        let (start, end) = (algebra.at_least_zero(place(starts[number])), place(ends[number]));
        let (start, span) = match step > 0 {
            true => (start, end.min(size) - start),
            false => (start.min(size - 1), start.min(size - 1) - end.max(-1)),
        };
        let length = (algebra.at_least_zero(span) - 1) / step.abs() + 1;
        if !length.is_defined() {
            // The bounds have outgrown the algebra, and their sizes must be pinned.
            [starts[number], ends[number], size].into_iter().try_for_each(|it| call.known(it).map(drop))?;
        }
        x = x.strided(axis, if length == Dim::ZERO { Dim::ZERO } else { start }, step, length)?;
    }
    Ok(x)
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
    let message = || format!("the parts {sizes:?} do not add up to {total}");
    call.graph().require_sizes(&sizes[..].into())?;
    call.graph().require_equal(sizes.iter().copied().sum(), total, message)?;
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
        return Ok(ends.into_iter().fold(x, |x, (axis, before, after)| {
            let x = x.pad(axis, before.min(0), after.min(0), 0);
            let (size, before, after) = (x.dim(axis), before.max(0), after.max(0));
            let places = graph.iota(before + size + after) - before;
            let places = match mode {
                "edge" => places.clamp(0, size - 1),
                "wrap" => modulo(places, graph.constant(size)),
                _ => {
                    let period = graph.constant((size - 1) * 2);
                    let phase = places.abs() % period;
                    phase.minimum(period - phase)
                }
            };
            x.take(axis, places)
        }));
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
