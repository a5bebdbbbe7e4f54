//! The range of keys that each query of an attention sees, from the masks on its scores. Kernels skip the rest.
//!
//! A mask that compares the key's position with something else is a range exactly, and is then never computed: causal
//! masks, windows and "filled so far" are all of that kind. Any other mask that several heads share is searched once for
//! its first and last visible key, and stays in the scores.

use fusegraph_codegen::ir::{BinaryOp, UnaryOp};

use super::simplify::{float_literal, unexpanded};
use crate::error::Result;
use crate::graph::{Map, Node, Op, View};
use crate::tensor::{DType, Dim};

/// The most nodes that are searched down from a mask.
const MAX_DEPTH: usize = 12;
/// A mask is searched only if this many heads share it, and it may have so many keys.
const MIN_SHARING_HEADS: i64 = 4;
const MIN_KEYS: i64 = 256;
/// Positions are compared only up to this magnitude, so that their differences cannot overflow.
const MAX_POSITION: i64 = 1 << 61;
/// Beside a score that has more than this added, one that has the lowest `f32` added has no weight.
const FAINT: f64 = -1e30;

/// For each query: its first key, and the one after its last. They broadcast to the scores' shape, with one key.
type Range<'g> = [Node<'g>; 2];

/// The scores without the masks that the range stands for, and that range, if any mask gives one.
/// `is_raw` says whether a node depends on the raw scores.
pub(super) fn extract<'g>(
    mut scores: Node<'g>,
    is_raw: impl Fn(Node<'g>) -> bool,
) -> Result<(Node<'g>, Option<Range<'g>>)> {
    let (shape, keys, mut ranges) = (scores.shape(), scores.dim(-1), Vec::new());
    let mut below = scores;
    while let Some((inner, mask)) = last_mask(below, &is_raw).filter(|_| keys != Dim::ONE) {
        let exact = visible(mask).and_then(|visible| exact_range(visible, MAX_DEPTH));
        if exact.is_some() && below.id == scores.id {
            scores = inner;
        }
        ranges.extend(exact.or_else(|| searched_range(mask)));
        below = inner;
    }
    let fitted = |bound: Node<'g>| bound.clamp(0, keys).expand(shape.with(shape.len() - 1, 1));
    scores.graph().check()?;
    Ok((scores, ranges.into_iter().reduce(intersection).map(|range| range.map(fitted))))
}

fn intersection<'g>(a: Range<'g>, b: Range<'g>) -> Range<'g> {
    [a[0].maximum(b[0]), a[1].minimum(b[1])]
}

/// If the last op on some scores masks them: what it masks, and the truth values or the floats that it does so with.
fn last_mask<'g>(scores: Node<'g>, is_raw: impl Fn(Node<'g>) -> bool) -> Option<(Node<'g>, Node<'g>)> {
    let (inner, mask) = match scores.primitive() {
        Op::Map(Map::Select) if float_literal(scores.operand(2)) == Some(f64::NEG_INFINITY) => (1, 0),
        Op::Map(Map::Binary(BinaryOp::Add)) if is_raw(scores.operand(0)) => (0, 1),
        Op::Map(Map::Binary(BinaryOp::Add)) => (1, 0),
        _ => return None,
    };
    Some((scores.operand(inner), scores.operand(mask)))
        .filter(|&(inner, mask)| is_raw(inner) && !is_raw(mask))
}

/// The truth values that a mask stands for, if it does nothing but hide keys.
fn visible(mask: Node<'_>) -> Option<Node<'_>> {
    let small = unexpanded(mask);
    let chooses = || {
        small.primitive() == Op::Map(Map::Select)
            && [1, 2].map(|it| float_literal(small.operand(it))) == [Some(0.0), Some(f64::NEG_INFINITY)]
    };
    if mask.dtype() == DType::Bool {
        Some(mask)
    } else {
        chooses().then(|| small.operand(0).expand(mask.shape()))
    }
}

/// A view that leaves the last axis as it is, as a function that does the same to a node with one element there.
fn outer_view<'g>(node: Node<'g>) -> Option<impl Fn(Node<'g>) -> Node<'g>> {
    let (op, shape) = (node.primitive(), node.shape());
    let keeps_keys = matches!(op, Op::View(View::Expand | View::Reshape))
        && node.operand(0).shape().last() == shape.last();
    let narrow = |node: Node<'g>| node.shape().with(node.rank() - 1, 1);
    keeps_keys.then_some(move |bound: Node<'g>| match op {
        Op::View(View::Reshape) => bound.expand(narrow(node.operand(0))).reshape(narrow(node)),
        _ => bound,
    })
}

fn exact_range(visible: Node<'_>, depth: usize) -> Option<Range<'_>> {
    let (graph, depth) = (visible.graph(), depth.checked_sub(1)?);
    if let Some(view) = outer_view(visible) {
        return exact_range(visible.operand(0), depth)
            .map(|range| range.map(|it| if it.rank() == 0 { it } else { view(it) }));
    }
    let Op::Map(Map::Binary(op)) = visible.primitive() else { return None };
    let sides = [0, 1].map(|side| visible.operand(side));
    let slack = match op {
        BinaryOp::And => {
            return Some(intersection(exact_range(sides[0], depth)?, exact_range(sides[1], depth)?));
        }
        BinaryOp::Less | BinaryOp::LessEqual if sides[0].dtype() == DType::I64 => {
            i64::from(op == BinaryOp::LessEqual)
        }
        _ => return None,
    };
    let [(left_slope, left), (right_slope, right)] = [linear(sides[0], depth)?, linear(sides[1], depth)?];
    // The mask holds where `slope * key < room`.
    let room = right.clamp(-MAX_POSITION, MAX_POSITION) - left.clamp(-MAX_POSITION, MAX_POSITION) + slack;
    match left_slope - right_slope {
        1 => Some([graph.full(DType::I64, (), 0), room]),
        -1 => Some([1 - room, graph.full(DType::I64, (), MAX_POSITION)]),
        _ => None,
    }
}

/// Integers as `slope * key + rest`, where the key is the position along the last axis.
fn linear(node: Node<'_>, depth: usize) -> Option<(i64, Node<'_>)> {
    let side = |number| linear(node.operand(number), depth.checked_sub(1)?);
    if let Some(view) = outer_view(node) {
        return side(0).map(|(slope, rest)| (slope, if rest.rank() == 0 { rest } else { view(rest) }));
    }
    Some(match node.primitive() {
        Op::Iota => (1, node.graph().full(DType::I64, (), 0)),
        Op::View(View::Expand) => (0, node.operand(0)),
        Op::Map(Map::Unary(UnaryOp::Neg)) => side(0).map(|(slope, rest)| (-slope, -rest))?,
        Op::Map(Map::Binary(BinaryOp::Add)) => side(0).zip(side(1)).map(|(a, b)| (a.0 + b.0, a.1 + b.1))?,
        Op::Map(Map::Binary(BinaryOp::Sub)) => side(0).zip(side(1)).map(|(a, b)| (a.0 - b.0, a.1 - b.1))?,
        _ => return None,
    })
}

/// From the first to the last key that a mask leaves any weight. A query that it leaves none keeps all its keys.
fn searched_range(mask: Node<'_>) -> Option<Range<'_>> {
    // Grouped heads split the axis that the mask is broadcast along.
    let splits_heads = mask.primitive() == Op::View(View::Reshape)
        && mask.shape().ends_with(mask.operand(0).shape().last_chunk::<2>().map_or(&[], |it| it));
    let whole = if splits_heads { mask.operand(0) } else { mask };
    let (small, keys) = (unexpanded(whole), mask.dim(-1));
    let heads = whole
        .shape()
        .iter()
        .zip(small.shape().iter())
        .filter(|(_, own)| **own == Dim::ONE)
        .filter_map(|it| it.0.known())
        .product::<i64>();
    let is_worth_it = heads >= MIN_SHARING_HEADS && keys.known().is_none_or(|keys| keys >= MIN_KEYS);
    (is_worth_it && small.rank() >= 2 && small.dim(-1) == keys && small.dim(-2) != Dim::ONE).then_some(())?;
    let visible = match small.dtype() {
        DType::Bool => small,
        _ => {
            let added = small.cast(DType::F32);
            !(added.less_equal(f32::MIN) & added.max_keepdims(-1).greater(FAINT))
        }
    };
    let key = mask.graph().iota(keys);
    let range = [visible.select(key, keys).min_keepdims(-1), visible.select(key + 1, 0).max_keepdims(-1)];
    let narrow = |node: Node<'_>| node.shape().with(node.rank() - 1, 1);
    Some(range.map(|bound| bound.expand(narrow(whole)).reshape(narrow(mask))))
}
