//! Separable pooling: a large window is reduced along one axis at a time, so 13 x 13 taps become 13 + 13.

use fusegraph_codegen::ir::ReduceOp;

use super::rewrite::rewrite;
use crate::error::Result;
use crate::graph::{Dag, Node, Op, View};
use crate::tensor::Dim;

/// A smaller window is read faster in one kernel.
const MIN_TAPS: i64 = 25;

pub(super) fn separate_pools(dag: &Dag) -> Result<Dag> {
    rewrite(dag, |rewriter, id| match dag[id].op {
        Op::Reduce(op, ref axes) => separated(op, rewriter.get(dag[id].operands[0]), axes),
        _ => Ok(None),
    })
}

/// If `windows` slide over other windows, and `axes` are the taps of them all: the reduction of the inner ones first.
fn separated<'g>(op: ReduceOp, windows: Node<'g>, axes: &[usize]) -> Result<Option<Node<'g>>> {
    let (Op::View(window @ View::Window { axis, stride, .. }), shape) =
        (windows.primitive(), windows.shape())
    else {
        return Ok(None);
    };
    let (padded, last) = (windows.operand(0), shape.len() - 1);
    let (inner, pad) = match padded.primitive() {
        // Padding must count the same once as it did at every inner tap.
        Op::View(pad @ View::Pad { axis: along, value, .. })
            if along == axis
                && (matches!(op, ReduceOp::Max | ReduceOp::Min)
                    || op == ReduceOp::Sum && value.bits == 0) =>
        {
            (padded.operand(0), Some(pad))
        }
        _ => (padded, None),
    };
    let taps = axes.iter().map(|&axis| shape[axis]).product::<Dim>().known();
    let overlaps = shape[last].known().is_some_and(|taps| taps > stride);
    let is_nested =
        matches!(inner.primitive(), Op::View(View::Window { .. })) && axes.ends_with(&[last - 1, last]);
    if !is_nested || !overlaps || axes.contains(&axis) || taps.is_none_or(|taps| taps < MIN_TAPS) {
        return Ok(None);
    }
    let reduce = |node: Node<'g>, axes: &[usize]| node.graph().apply(Op::Reduce(op, axes.into()), &[node]);
    let earlier = &axes[..axes.len() - 1];
    let reduced = |node: Node<'g>| earlier.iter().fold(node.shape(), |shape, &axis| shape.with(axis, 1));
    let mut lines = separated(op, inner, earlier)?.map_or_else(|| reduce(inner, earlier), Ok)?;
    if let Some(pad) = pad {
        lines = lines.view(pad, reduced(padded))?;
    }
    reduce(lines.view(window, reduced(windows))?, &[last]).map(Some)
}
