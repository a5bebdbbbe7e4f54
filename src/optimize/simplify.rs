//! Local rewrites that change results only by rounding, even for NaN or infinity; and CSE.

use fusegraph_codegen::ir::BinaryOp;
use rustc_hash::FxHashMap;

use super::rewrite::rewrite;
use crate::error::{Result, ensure};
use crate::graph::{Constant, Convolution, Dag, Map, Node, Op, View};
use crate::tensor::{DType, Dim, Number, Shape};

/// Common subexpression elimination. Like every pass, it also drops dead nodes.
pub(super) fn eliminate_common(dag: &Dag) -> Result<Dag> {
    #[expect(
        clippy::mutable_key_type,
        reason = "a constant is hashed by its address or its bytes, which never change"
    )]
    let mut seen = FxHashMap::default();
    rewrite(dag, |rewriter, id| {
        let (node, operands) = (&dag[id], rewriter.operands(id));
        let ids: Vec<_> = operands.iter().map(|operand| operand.id).collect();
        let key = (&node.op, ids, node.dtype, &node.shape, node.held_precision());
        if let Some(&earlier) = seen.get(&key) {
            return Ok(Some(rewriter.graph.at(earlier)));
        }
        let copy = rewriter.copy_with(id, &operands)?;
        seen.insert(key, copy.id);
        Ok(Some(copy))
    })
}

pub(super) fn simplify(dag: &Dag) -> Result<Dag> {
    rewrite(dag, |rewriter, id| {
        let (node, operands, graph) = (&dag[id], rewriter.operands(id), rewriter.graph);
        let filled = |scalar| graph.push(Op::Literal(scalar), &[], node.dtype, Shape::default());
        let is_empty = |shape: &Shape| shape.contains(&Dim::ZERO);
        let zero = Number::Integer(0).to_scalar(node.dtype);
        Ok(match &node.op {
            Op::Carry { .. } | Op::Scan { .. } => None,
            _ if is_empty(&node.shape) => Some(expanded(filled(zero)?, &node.shape)?),
            Op::Reduce(op, _) if is_empty(&operands[0].shape()) => {
                Some(expanded(filled(op.identity(node.dtype.widened()))?, &node.shape)?)
            }
            // Specialisation can leave a reduction with nothing to reduce.
            Op::Reduce(..) if operands[0].shape() == node.shape => Some(operands[0]),
            Op::ArgReduce { .. } if operands[0].shape() == node.shape => {
                Some(expanded(filled(zero)?, &node.shape)?)
            }
            Op::MatMul | Op::Conv(_) if is_empty(&operands[1].shape()) => {
                Some(expanded(filled(zero)?, &node.shape)?)
            }
            Op::Scatter(..) if is_empty(&operands[1].shape()) => Some(operands[0]),
            Op::Constant(Constant(tensor)) if tensor.elements() == 1 => {
                match tensor.to_host()?.numbers()?.next() {
                    Some(number) => Some(reshaped(filled(number.to_scalar(node.dtype))?, &node.shape)?),
                    None => None,
                }
            }
            Op::View(_) | Op::Concat(_)
                if rewriter.constant[id.index()] && moves_under_cast(&node.op, &operands) =>
            {
                let narrow: Vec<_> = operands.iter().map(|it| it.operand(0)).collect();
                let op = match node.op.clone() {
                    Op::View(View::Pad { axis, before, .. }) => Op::View(View::Pad {
                        axis,
                        before,
                        value: Number::Integer(0).to_scalar(narrow[0].dtype()),
                    }),
                    op => op,
                };
                Some(graph.push(op, &narrow, narrow[0].dtype(), node.shape.clone())?.cast(node.dtype))
            }
            Op::View(view) => simplify_view(view, operands[0], &node.shape)?,
            Op::Map(map) => Some(simplify_map(*map, &operands, node.dtype)?),
            Op::Conv(convolution) => Some(absorb_padding(convolution.clone(), &operands, &node.shape)?),
            _ => None,
        })
    })
}

/// Whether a view or a concat of constants is of widened 16-bit floats, and can be done on those, which then stay narrow.
fn moves_under_cast(op: &Op, operands: &[Node<'_>]) -> bool {
    let narrow = |node: &Node<'_>| {
        (node.primitive() == Op::Map(Map::Cast) && node.dtype() == DType::F32)
            .then(|| node.operand(0).dtype())
    };
    let is_free = matches!(op, Op::View(View::Expand | View::Stretch(_)))
        || matches!(op, Op::View(View::Pad { value, .. }) if value.bits != 0);
    !is_free
        && [DType::F16, DType::BF16].iter().any(|&dtype| operands.iter().all(|it| narrow(it) == Some(dtype)))
}

/// `node` in a shape with as many elements, by one reshape at most.
pub(super) fn reshaped<'g>(node: Node<'g>, shape: &Shape) -> Result<Node<'g>> {
    let node = if node.primitive() == Op::View(View::Reshape) { node.operand(0) } else { node };
    // Named sizes in between leave the check to a run, but what is constant is computed before any.
    let counts = node.shape().elements().known().zip(shape.elements().known());
    ensure!(
        counts.is_none_or(|(old, new)| old == new),
        Graph,
        "no sizes let {} be reshaped to {shape}",
        node.shape()
    );
    match (node.primitive(), shape.known()) {
        _ if node.shape() == *shape => Ok(node),
        (Op::Constant(Constant(tensor)), Some(shape)) => node.graph().tensor(&tensor.reshape(shape)?),
        _ => node.view(View::Reshape, shape.clone()),
    }
}

/// `node` broadcast to `shape`, by one broadcast at most. It has one element, or that many axes.
pub(super) fn expanded<'g>(node: Node<'g>, shape: &Shape) -> Result<Node<'g>> {
    let node = if node.rank() == shape.len() {
        unexpanded(node)
    } else {
        reshaped(node, &vec![1; shape.len()].into())?
    };
    if node.shape() == *shape { Ok(node) } else { node.view(View::Expand, shape.clone()) }
}

pub(super) fn unexpanded(node: Node<'_>) -> Node<'_> {
    if node.primitive() == Op::View(View::Expand) { node.operand(0) } else { node }
}

fn simplify_view<'g>(view: &View, operand: Node<'g>, shape: &Shape) -> Result<Option<Node<'g>>> {
    let small = unexpanded(operand);
    Ok(Some(match (view, operand.primitive()) {
        (
            View::Reshape | View::Permute(_) | View::Slice { .. } | View::Window { .. },
            Op::View(View::Expand),
        ) if small.shape().elements() == Dim::ONE => expanded(small, shape)?,
        (View::Reshape, _) => reshaped(operand, shape)?,
        (View::Expand, _) => expanded(operand, shape)?,
        (View::Permute(order), Op::View(View::Permute(inner))) => {
            operand.operand(0).permuted(order.iter().map(|&axis| inner[axis]).collect())?
        }
        _ => return Ok(None),
    }))
}

/// The number that every element of `node` is, if it is a float written in the graph.
pub(super) fn float_literal(mut node: Node<'_>) -> Option<f64> {
    while matches!(node.primitive(), Op::View(View::Expand | View::Reshape)) {
        node = node.operand(0);
    }
    float_of(&node.primitive())
}

/// The value of a float literal.
pub(super) fn float_of(op: &Op) -> Option<f64> {
    match op {
        Op::Literal(scalar) if scalar.dtype == DType::F32 => Some(f32::from_bits(scalar.bits as u32).into()),
        Op::Literal(scalar) if scalar.dtype == DType::F64 => Some(f64::from_bits(scalar.bits)),
        _ => None,
    }
}

fn simplify_map<'g>(map: Map, operands: &[Node<'g>], dtype: DType) -> Result<Node<'g>> {
    let (first, last, shape) = (operands[0], operands[operands.len() - 1], operands[0].shape());
    // Work on broadcast values is done before the broadcast.
    let small: Vec<Shape> = operands.iter().map(|&operand| unexpanded(operand).shape()).collect();
    let size =
        |axis: usize| if small.iter().all(|shape| shape[axis] == Dim::ONE) { Dim::ONE } else { shape[axis] };
    let common: Shape = (0..shape.len()).map(size).collect();
    if common != shape {
        let operands =
            operands.iter().map(|&operand| expanded(operand, &common)).collect::<Result<Vec<_>>>()?;
        return expanded(simplify_map(map, &operands, dtype)?, &shape);
    }
    Ok(match (map, float_literal(last)) {
        (Map::Binary(BinaryOp::Mul | BinaryOp::Div | BinaryOp::Pow), Some(1.0)) => first,
        (Map::Binary(BinaryOp::Mul), _) if float_literal(first) == Some(1.0) => last,
        (Map::Binary(BinaryOp::Sub), Some(zero)) if zero.to_bits() == 0 => first,
        // Adding 0, as a zero point often is, only changes the sign of a zero.
        (Map::Cast, _)
            if dtype.is_integer()
                && first.primitive() == Op::Map(Map::Binary(BinaryOp::Add))
                && float_literal(first.operand(1)) == Some(0.0) =>
        {
            simplify_map(map, &[first.operand(0)], dtype)?
        }
        (Map::Binary(BinaryOp::Pow), Some(2.0)) => first * first,
        (Map::Binary(BinaryOp::Pow), Some(3.0)) => first * first * first,
        _ => first.graph().push(Op::Map(map), operands, dtype, shape)?,
    })
}

/// Takes pads of zeros on a conv's spatial axes into its own padding.
fn absorb_padding<'g>(
    mut convolution: Convolution,
    operands: &[Node<'g>],
    shape: &Shape,
) -> Result<Node<'g>> {
    let mut image = operands[0];
    while let Op::View(View::Pad { axis: axis @ 2.., before, value }) = image.primitive() {
        let inner = image.operand(0);
        // A pad that crops hides elements which the conv's own padding would then reach.
        let only_adds =
            Dim::ZERO.at_most(before) && (inner.shape()[axis] + before).at_most(image.shape()[axis]);
        if value.bits != 0 || !only_adds {
            break;
        }
        let sliding = &mut convolution.axes[axis - 2];
        (sliding.padding, image) = (sliding.padding + before, inner);
    }
    image.graph().push(Op::Conv(convolution), &[image, operands[1]], image.dtype(), shape.clone())
}
