//! Operators that read and write elements by position.

use fusegraph_codegen::ir::BinaryOp;

use super::elementwise::modulo;
use super::{Operator, one, product};
use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim, Number};

pub const OPERATORS: &[Operator] = &[
    one("Gather", "axis", gather),
    one("GatherElements", "axis", |call| {
        let ([data, positions], axis) = (call.first_inputs()?, call.axis(0));
        let covered = other_axes(data, positions, axis)?
            .fold(data, |data, other| data.slice(other, ..positions.dim(other)));
        Ok(covered.gather(axis, positions))
    }),
    one("GatherND", "batch_dims", gather_nd),
    one("OneHot", "axis", one_hot),
    one("Scatter", "axis", scatter_elements),
    one("ScatterElements", "axis reduction:string=none|add|mul|max|min|mean", scatter_elements),
    one("ScatterND", "reduction:string=none|add|mul|max|min|mean", scatter_nd),
    one("Trilu", "upper", |call| {
        let x = call.input(0)?;
        let diagonal = x.positions(x.axis(-1)?) - x.positions(x.axis(-2)?);
        let first = call.optional(1).map_or(call.graph().constant(0), |first| first.reshape(()));
        let is_kept = if call.integer("upper", 1) != 0 {
            first.less_equal(diagonal)
        } else {
            diagonal.less_equal(first)
        };
        Ok(is_kept.select(x, 0))
    }),
];

fn gather<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let ([data, positions], axis) = (call.first_inputs()?, call.axis(0));
    let (along, shape) = (data.axis(axis)?, data.shape());
    // One constant position is a view, which costs nothing.
    let Some(Number::Integer(position)) = call.constant(positions) else {
        return Ok(data.take(axis, positions));
    };
    let position = position.min(i64::MAX.into()) as i64;
    let picked = data.slice(axis, position..=position);
    Ok(picked.reshape([&shape[..along], &positions.shape(), &shape[along + 1..]].concat()))
}

/// The axes but `axis`, along which `positions` may cover only the start of `data`.
fn other_axes(
    data: Node<'_>,
    positions: Node<'_>,
    axis: isize,
) -> Result<impl Iterator<Item = isize> + use<>> {
    ensure!(data.rank() == positions.rank(), Graph, "{data:?} and {positions:?} must have as many axes");
    let axis = data.axis(axis)? as isize;
    Ok((0..data.rank() as isize).filter(move |&other| other != axis))
}

/// The row-major positions in `sizes` of the tuples along the last axis of `tuples`.
fn flat_positions<'g>(tuples: Node<'g>, sizes: &[Dim]) -> Node<'g> {
    let graph = tuples.graph();
    let coordinate = |number: usize| tuples.slice(-1, number..=number).squeeze(-1);
    // Looking a coordinate up among its axis's positions checks it, and resolves a negative one.
    let checked = |number: usize| graph.iota(sizes[number]).take(0, coordinate(number));
    match sizes.len() {
        0 => graph.full(DType::I64, &tuples.shape()[..tuples.rank().saturating_sub(1)], 0),
        1 => coordinate(0),
        count => (1..count).fold(checked(0), |flat, number| flat * sizes[number] + checked(number)),
    }
}

/// Where in the axes of `data` those that `tuples` index end, if they start at `first`.
fn indexed_end<'g>(call: &Call<'_, '_, 'g>, data: Node<'g>, tuples: Node<'g>, first: i64) -> Result<usize> {
    let end = first.saturating_add(call.known(tuples.dim(-1))?);
    let fits = (0..tuples.rank() as i64).contains(&first) && end <= data.rank() as i64;
    ensure!(fits, Graph, "the positions {tuples:?} do not fit {data:?} after {first} batch axes");
    Ok(end as usize)
}

fn gather_nd<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let ([data, tuples], first) = (call.first_inputs()?, call.integer("batch_dims", 0));
    let (end, first, shape) = (indexed_end(call, data, tuples, first)?, first as usize, data.shape());
    let (batch, indexed, rest) = (&shape[..first], &shape[first..end], &shape[end..]);
    let listed = tuples.shape();
    let each = &listed[first..listed.len() - 1];
    let positions =
        flat_positions(tuples, indexed).reshape([&listed[..first], &[product(each), Dim::ONE]].concat());
    let rows = data.reshape([batch, &[product(indexed), product(rest)]].concat());
    Ok(rows.gather(first as isize, positions).reshape([batch, each, rest].concat()))
}

fn scatter_nd<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let [data, tuples, updates] = call.first_inputs()?;
    let shape = data.shape();
    let (indexed, rest) = shape.split_at(indexed_end(call, data, tuples, 0)?);
    let positions = flat_positions(tuples, indexed);
    let count = positions.shape().elements();
    let updates = updates.expand([&positions.shape()[..], rest].concat()).reshape([count, product(rest)]);
    let rows = data.reshape([product(indexed), product(rest)]);
    Ok(scatter(call, rows, 0, positions.reshape((count, 1)), updates)?.reshape(shape))
}

fn scatter_elements<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let ([mut covered, positions, updates], axis) = (call.first_inputs()?, call.axis(0));
    let mut untouched = Vec::new();
    for other in other_axes(covered, positions, axis)? {
        untouched.push((other, covered.slice(other, positions.dim(other)..)));
        covered = covered.slice(other, ..positions.dim(other));
    }
    let scattered = scatter(call, covered, axis, positions, updates)?;
    Ok(untouched.into_iter().rfold(scattered, |part, (other, rest)| call.graph().concat(other, [part, rest])))
}

fn scatter<'g>(
    call: &Call<'_, '_, 'g>,
    data: Node<'g>,
    axis: isize,
    positions: Node<'g>,
    updates: Node<'g>,
) -> Result<Node<'g>> {
    let is_logical = data.dtype() == DType::Bool;
    let combiner = match call.choice("reduction", "none") {
        "none" => None,
        "add" if !is_logical => Some(BinaryOp::Add),
        "mul" if !is_logical => Some(BinaryOp::Mul),
        "max" | "add" => Some(BinaryOp::Max),
        "min" | "mul" => Some(BinaryOp::Min),
        _ => return Ok(scatter_mean(data, axis, positions, data.alike(updates)?)),
    };
    data.scatter_with(combiner, axis, positions, updates)
}

/// Each element's mean with the updates that reach it, rounded down for integers. Terms are divided
/// before they are added, so that no sum overflows.
fn scatter_mean<'g>(data: Node<'g>, axis: isize, positions: Node<'g>, updates: Node<'g>) -> Node<'g> {
    let wide = match data.dtype() {
        dtype if dtype.is_float() => DType::F64,
        DType::U64 => DType::U64,
        _ => DType::I64,
    };
    let counts = data.graph().full(wide, data.shape(), 1).scatter_add(axis, positions, 1);
    let total = |term: fn(Node<'g>, Node<'g>) -> Node<'g>| {
        term(data.cast(wide), counts).scatter_add(
            axis,
            positions,
            term(updates.cast(wide), counts.gather(axis, positions)),
        )
    };
    let mean = match wide {
        DType::F64 => total(|x, count| x / count),
        _ => total(|x, count| x / count - (x % count).less(0).cast(x.dtype())) + total(modulo) / counts,
    };
    mean.cast(data.dtype())
}

fn one_hot<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let ([positions, depth, values], axis) = (call.first_inputs()?, call.axis(-1));
    let counts_from_end = call.opset >= 11 && positions.dtype() != DType::U64;
    let (depth, positions) = (call.size(depth)?, positions.cast(DType::I64).unsqueeze(axis));
    let positions =
        if counts_from_end { positions.less(0).select(positions + depth, positions) } else { positions };
    let classes = call.graph().iota(depth).trailed(positions.axes_after(axis)?);
    let [off, on] = [0, 1].map(|number| values.reshape([2]).slice(0, number..=number));
    Ok(positions.equal(classes).select(on, off))
}
