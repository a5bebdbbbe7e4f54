//! Operators that are a scan with a small body: running products and log-sums, and the determinant.

use std::f64::consts::LN_2;

use super::{Operator, one, product};
use crate::error::Result;
use crate::graph::{Node, Scan};
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim};

pub const OPERATORS: &[Operator] = &[
    one("CumProd", "exclusive reverse", |call| {
        let [x, axis] = call.first_inputs()?;
        Ok(accumulate(call, x, call.known(call.size(axis)?)? as isize, 1.0, |product, factor| {
            product * factor
        }))
    }),
    one("Det", "", determinant),
    one("LogCumSumExp", "axis", |call| {
        let x = call.input(0)?;
        Ok(accumulate(call, x.widened()?, call.axis(0), f64::NEG_INFINITY, log_add_exp).cast(x.dtype()))
    }),
];

/// The running totals along an axis.
fn accumulate<'g>(
    call: &Call<'_, '_, 'g>,
    x: Node<'g>,
    axis: isize,
    identity: f64,
    combine: fn(Node<'g>, Node<'g>) -> Node<'g>,
) -> Node<'g> {
    let terms = x.cast(x.dtype().widened()).transpose(0, axis);
    let initial = call.graph().full(terms.dtype(), terms.shape().get(1..).unwrap_or_default(), identity);
    let (_, totals) =
        call.graph().scan(initial, terms, Scan::new().reverse(call.flag("reverse")), |total, term| {
            let next = combine(total, term);
            (next, if call.flag("exclusive") { total } else { next })
        });
    totals.transpose(0, axis).cast(x.dtype())
}

fn log_add_exp<'g>(a: Node<'g>, b: Node<'g>) -> Node<'g> {
    // Equal infinities have no difference.
    a.maximum(b) + a.equal(b).select(LN_2, (-(a - b).abs()).exp().log1p())
}

/// Gaussian elimination with partial pivoting. The pivots' product is kept in `F64`, where it hardly overflows midway.
fn determinant<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (graph, x) = (call.graph(), call.input(0)?);
    let (batch, size) = (&x.shape()[..x.axis(-2)?], x.dim(-1));
    let matrices =
        call.shaped(0, [batch, &[size; 2]].concat())?.widened()?.reshape((product(batch), size, size));
    if size == Dim::ZERO {
        return Ok(graph.full(x.dtype(), batch, 1));
    }
    let (initial, rows) =
        ((matrices, graph.full(DType::F64, (product(batch), 1, 1), 1)), matrices.positions(1));
    let ((_, result), ()) = graph.scan(initial, graph.iota(size), Scan::new(), |(matrices, result), step| {
        let column = |matrices: Node<'g>| matrices.take(2, step).unsqueeze(2);
        let best = rows.less(step).select(-1, column(matrices).abs()).argmax(1).unsqueeze(1);
        let pivot_row = matrices.gather(1, best);
        let pivot = column(pivot_row);
        // Rows up to the pivot's are not read again, so half of the swap is enough.
        let swapped = matrices.gather(1, rows.equal(best).select(step, rows));
        let factors = pivot.equal(0).select(0, column(swapped) / pivot);
        (
            (swapped - factors * pivot_row, result * best.equal(step).select(pivot, -pivot).cast(DType::F64)),
            (),
        )
    });
    Ok(result.reshape(batch).cast(x.dtype()))
}
