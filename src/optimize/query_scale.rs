//! Moves the scale of attention's queries into the epilogue of the kernel that computes them.
//!
//! Queries are usually a view of some columns of one projection: `y = x · w + b`, `q = y[.., :n] * s`. Scaling the
//! view would take a kernel and a copy. So this pass scales `y` by a vector that has `s` at those columns and 1 at
//! the others. Each value is the same to the bit, and the queries stay a view.

use fusegraph_codegen::ir::BinaryOp;
use ndarray::{ArrayD, Axis, Slice};
use rustc_hash::FxHashMap;

use super::rewrite::{rewrite, unbroadcast};
use super::simplify::float_of;
use crate::error::Result;
use crate::graph::{Dag, Map, NodeId, Op, View};
use crate::tensor::{DType, Dim, Shape};

/// The most views that a scale moves through, and the most elements of the vector.
const MAX_VIEWS: usize = 16;
const MAX_ELEMENTS: i64 = 1 << 16;

/// A scale that can move from a view to the value that it shows.
struct Hoist {
    /// The multiplication.
    scaled: NodeId,
    /// The computed value, and then each view on the way to the multiplication.
    path: Vec<NodeId>,
    /// What the computed value is multiplied by. It has that value's rank.
    factors: ArrayD<f32>,
}

pub(super) fn hoist_query_scales(dag: &Dag) -> Result<Dag> {
    let returned = dag.returned();
    let mut hoists = FxHashMap::default();
    for id in dag.ids().filter(|&id| matches!(dag[id].op, Op::Attention(_))) {
        if let Some(hoist) = plan(dag, &returned, dag[id].operands[0]) {
            hoists.entry(hoist.path[0]).or_insert(hoist);
        }
    }
    // For each node of a path, its copy over the scaled value. All that leaves the path reads those copies.
    let mut copies = FxHashMap::<NodeId, (NodeId, NodeId)>::default();
    rewrite(dag, |rewriter, id| {
        let graph = rewriter.graph;
        if let Some(hoist) = hoists.get(&id) {
            let plain = rewriter.copy_with(id, &rewriter.operands(id))?;
            let mut copy = plain.cast(DType::F32).binary(BinaryOp::Mul, &hoist.factors)?.cast(plain.dtype());
            copies.insert(id, (copy.id, hoist.scaled));
            for &view in &hoist.path[1..] {
                copy = rewriter.copy_with(view, &[copy])?;
                copies.insert(view, (copy.id, hoist.scaled));
            }
            return Ok(Some(plain));
        }
        let operand = dag[id].operands.first().filter(|_| !copies.contains_key(&id));
        Ok(match operand.and_then(|operand| copies.get(operand)) {
            Some(&(copy, scaled)) if scaled == id => Some(graph.at(copy)),
            Some(&(copy, _)) => Some(rewriter.copy_with(id, &[graph.at(copy)])?),
            None => None,
        })
    })
}

fn plan(dag: &Dag, returned: &[bool], scaled: NodeId) -> Option<Hoist> {
    (dag[scaled].op == Op::Map(Map::Binary(BinaryOp::Mul))).then_some(())?;
    let [mut id, scale] = dag[scaled].operands[..] else { return None };
    let mut factors =
        ArrayD::from_elem(vec![1; dag[id].shape.len()], float_of(&dag[unbroadcast(dag, scale)].op)? as f32);
    let (mut path, mut reader) = (Vec::new(), scaled);
    loop {
        let is_private = dag.users(id).all(|user| user == reader || are_disjoint(dag, user, reader));
        (is_private && !returned[id.index()] && path.len() <= MAX_VIEWS).then(|| path.push(id))?;
        let Op::View(view) = &dag[id].op else { break };
        (reader, id) = (id, dag[id].operands[0]);
        factors = before_view(factors, view, &dag[reader].shape, &dag[id].shape)?;
    }
    path.reverse();
    (path.len() > 1 && matches!(dag[id].op, Op::Map(_) | Op::MatMul | Op::Conv(_))).then_some(Hoist {
        scaled,
        path,
        factors,
    })
}

/// The axis and the bounds of a slice of neighbouring elements.
fn bounds(dag: &Dag, id: NodeId) -> Option<(usize, i64, i64)> {
    let Op::View(View::Slice { axis, start, step: 1 }) = dag[id].op else { return None };
    Some((axis, start.known()?, (start + dag[id].shape[axis]).known()?))
}

fn are_disjoint(dag: &Dag, a: NodeId, b: NodeId) -> bool {
    bounds(dag, a).zip(bounds(dag, b)).is_some_and(|(a, b)| a.0 == b.0 && (a.2 <= b.1 || b.2 <= a.1))
}

/// The factors for a view's operand, of shape `whole`, that give the view, of shape `shown`, these `factors`.
fn before_view(factors: ArrayD<f32>, view: &View, shown: &Shape, whole: &Shape) -> Option<ArrayD<f32>> {
    let count =
        |sizes: &[Dim]| sizes.iter().copied().product::<Dim>().known().filter(|&count| count <= MAX_ELEMENTS);
    match *view {
        View::Permute(ref order) => {
            let mut inverse = vec![0; order.len()];
            order.iter().enumerate().for_each(|(axis, &source)| inverse[source] = axis);
            Some(factors.permuted_axes(inverse))
        }
        View::Slice { axis, start, step: 1 } => {
            let (start, end) = (start.known()?, (start + shown[axis]).known()?);
            let shape = Shape::from(factors.shape()).with(axis, whole[axis]);
            (count(&shape).is_some() && start >= 0 && end <= whole[axis].known()?).then_some(())?;
            let mut wider = ArrayD::ones(shape.known()?);
            wider.slice_axis_mut(Axis(axis), Slice::from(start as usize..end as usize)).assign(&factors);
            Some(wider)
        }
        // The factors vary only within some last axes, which hold the same elements on both sides.
        View::Reshape => {
            let uniform = factors.shape().iter().take_while(|&&size| size == 1).count();
            let mut splits = (0..=uniform).rev().flat_map(|a| (0..=whole.len()).map(move |b| (a, b)));
            let (a, b) =
                splits.find(|&(a, b)| count(&shown[a..]).is_some_and(|it| count(&whole[b..]) == Some(it)))?;
            let tail = |shape: &Shape, kept: usize| {
                (0..kept).fold(shape.clone(), |shape, axis| shape.with(axis, 1)).known()
            };
            let spread = factors.broadcast(tail(shown, a)?)?;
            ArrayD::from_shape_vec(tail(whole, b)?, spread.iter().copied().collect()).ok()
        }
        _ => None,
    }
}
