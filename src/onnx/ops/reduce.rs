//! Operators along axes: reductions, softmax, running sums and ranking.

use fusegraph_codegen::ir::ReduceOp;

use super::elementwise::in_floats;
use super::layout::flattened;
use super::{Operator, many, one};
use crate::error::Result;
use crate::graph::{Node, last_axes};
use crate::onnx::call::Call;
use crate::tensor::Dim;

/// A reduction, from a function that keeps the axes.
macro_rules! reduction {
    ($name:literal, |$x:ident, $axes:ident| $value:expr) => {
        one($name, "axes:ints keepdims noop_with_empty_axes", |call| {
            let $x = call.input(0)?;
            let $axes = &reduced_axes(call)?[..];
            Ok(keep_or_squeeze(call, $value, $axes))
        })
    };
}

pub const OPERATORS: &[Operator] = &[
    reduction!("ReduceL1", |x, axes| x.abs().sum_keepdims(axes)),
    reduction!("ReduceL2", |x, axes| in_floats(x, |x| Ok((x * x).sum_keepdims(axes).sqrt()))?),
    reduction!("ReduceLogSum", |x, axes| in_floats(x, |x| Ok(x.sum_keepdims(axes).log()))?),
    reduction!("ReduceLogSumExp", |x, axes| in_floats(x, |x| Ok(log_sum_exp(x, axes)))?),
    reduction!("ReduceMax", |x, axes| x.max_keepdims(axes)),
    reduction!("ReduceMean", |x, axes| x.mean_keepdims(axes)),
    reduction!("ReduceMin", |x, axes| x.min_keepdims(axes)),
    reduction!("ReduceProd", |x, axes| x.product_keepdims(axes)),
    reduction!("ReduceSum", |x, axes| x.sum_keepdims(axes)),
    reduction!("ReduceSumSquare", |x, axes| (x * x).sum_keepdims(axes)),
    one("ArgMax", "axis keepdims select_last_index", |call| position_of(call, ReduceOp::Max)),
    one("ArgMin", "axis keepdims select_last_index", |call| position_of(call, ReduceOp::Min)),
    one("GlobalAveragePool", "", |call| Ok(call.input(0)?.mean_keepdims(spatial_axes(call)?))),
    one("GlobalMaxPool", "", |call| Ok(call.input(0)?.max_keepdims(spatial_axes(call)?))),
    one("Softmax", "axis", |call| along_rows(call, |x, axis| Ok(x.softmax(axis)))),
    one("LogSoftmax", "axis", |call| along_rows(call, |x, axis| Ok(x.log_softmax(axis)))),
    one("Hardmax", "axis", |call| {
        along_rows(call, |x, axis| {
            // One more element, which never wins, gives an empty row a maximum too.
            let first =
                x.widened()?.pad(axis, 0, 1, f64::NEG_INFINITY).position_of(ReduceOp::Max, axis, false)?;
            Ok(first.equal(x.positions(x.axis(axis)?)).cast(x.dtype()))
        })
    }),
    one("CumSum", "exclusive reverse", cumsum),
    // Results are always sorted, which is one of the orders that `sorted = 0` allows.
    many("TopK", "axis k largest sorted", |call| {
        let count = call.node.attribute("k").map(|count| Ok(Dim::from(count.integer)));
        let count = count.unwrap_or_else(|| call.size(call.input(1)?))?;
        let (values, positions) =
            call.input(0)?.ranked(call.axis(-1), count, call.integer("largest", 1) != 0)?;
        Ok(vec![values, positions])
    }),
];

fn reduced_axes(call: &Call<'_, '_, '_>) -> Result<Vec<isize>> {
    let axes = call.axes(1)?.unwrap_or_default();
    Ok(if axes.is_empty() && !call.flag("noop_with_empty_axes") {
        last_axes(call.input(0)?.rank())
    } else {
        axes
    })
}

fn spatial_axes(call: &Call<'_, '_, '_>) -> Result<Vec<isize>> {
    Ok(last_axes(call.input(0)?.spatial()?.len()))
}

fn keep_or_squeeze<'g>(call: &Call<'_, '_, 'g>, reduced: Node<'g>, axes: &[isize]) -> Node<'g> {
    if call.integer("keepdims", 1) != 0 { reduced } else { reduced.squeeze(axes) }
}

fn log_sum_exp<'g>(x: Node<'g>, axes: &[isize]) -> Node<'g> {
    let largest = x.max_keepdims(axes);
    let shift = largest.abs().less(f64::INFINITY).select(largest, 0);
    (x - shift).exp().sum_keepdims(axes).log() + shift
}

fn position_of<'g>(call: &Call<'_, '_, 'g>, extreme: ReduceOp) -> Result<Node<'g>> {
    let positions = call.input(0)?.position_of(extreme, call.axis(0), call.flag("select_last_index"))?;
    Ok(keep_or_squeeze(call, positions, &[call.axis(0)]))
}

/// Applies a function of one axis. Before opset 13, that axis takes in all those after it.
fn along_rows<'g>(
    call: &Call<'_, '_, 'g>,
    function: fn(Node<'g>, isize) -> Result<Node<'g>>,
) -> Result<Node<'g>> {
    let (x, axis) = (call.input(0)?, call.axis(if call.opset < 13 { 1 } else { -1 }));
    // Before opset 11 the axis may be one past the last.
    let is_last = x.axis(axis).map(|axis| axis + 1 == x.rank());
    if call.opset >= 13 || if call.opset >= 11 { is_last? } else { is_last.unwrap_or(false) } {
        return function(x, axis);
    }
    Ok(function(flattened(x, axis)?, 1)?.reshape(x.shape()))
}

fn cumsum<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let [x, axis] = call.first_inputs()?;
    let axis = call.known(call.size(axis)?)? as isize;
    let in_order = |x: Node<'g>| if call.flag("reverse") { x.flip(axis) } else { x };
    let terms = if call.flag("exclusive") { in_order(x).pad(axis, 1, -1, 0) } else { in_order(x) };
    Ok(in_order(terms.cumsum(axis)))
}
