//! Which constant nodes are widened forms of narrow weights. Folding leaves those alone, so the weights stay small.

use crate::graph::{Dag, NodeId, Op, View};
use crate::tensor::{DType, Dim};

/// A weight of bytes is kept from this many elements on, which covers the first conv of a quantised net. 16-bit floats
/// are kept only from more, so that biases and norms' parameters are widened.
const MIN_BYTE_ELEMENTS: i64 = 256;
const MIN_HALF_ELEMENTS: i64 = 1 << 13;
/// The most elements that a byte of codes unpacks to.
const MAX_CODES_PER_BYTE: i64 = 8;

/// The largest weight under a constant node, with the pieces of a concat as one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Weight {
    is_narrow: bool,
    bytes: i64,
    elements: i64,
}

/// What folding must do with a node.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Folding {
    #[default]
    Free,
    Never,
    /// Even if it is a view or widens a weight.
    Always,
}

/// If the graph is `final`, so that it goes to the fuser, what a GEMM would have to store at each run is folded after all.
pub(super) fn decide(dag: &Dag, constant: &[bool], is_final: bool) -> Vec<Folding> {
    let elements = |id: NodeId| dag[id].shape.elements().known().unwrap_or(i64::MAX);
    let bytes = |id: NodeId| elements(id).saturating_mul(dag[id].dtype.size() as i64);
    let (mut weights, mut is_encoded) = (vec![Weight::default(); dag.len()], vec![false; dag.len()]);
    for id in dag.ids().filter(|id| constant[id.index()]) {
        let (node, below) = (&dag[id], dag[id].operands.iter().map(|operand| weights[operand.index()]));
        let is_narrow = match node.dtype {
            DType::U8 | DType::I8 => elements(id) >= MIN_BYTE_ELEMENTS,
            dtype => dtype != dtype.widened() && elements(id) >= MIN_HALF_ELEMENTS,
        };
        weights[id.index()] = match node.op {
            Op::Constant(_) => Weight { is_narrow, bytes: bytes(id), elements: elements(id) },
            Op::Concat(_) => below.fold(Weight::default(), |sum, it| Weight {
                is_narrow: sum.is_narrow || it.is_narrow,
                bytes: sum.bytes.saturating_add(it.bytes),
                elements: sum.elements.saturating_add(it.elements),
            }),
            _ => below.max().unwrap_or_default(),
        };
        is_encoded[id.index()] =
            matches!(node.op, Op::Decode(_)) || node.operands.iter().any(|it| is_encoded[it.index()]);
    }

    // Whether a node is read by one that stays unfolded, as a block's scale is, or by a GEMM.
    let (mut folding, mut is_kept, mut is_operand) =
        (vec![Folding::Free; dag.len()], vec![false; dag.len()], vec![false; dag.len()]);
    for id in dag.ids().rev() {
        let (node, weight, at) = (&dag[id], weights[id.index()], id.index());
        let is_wider = bytes(id) / elements(id).max(1) > weight.bytes / weight.elements.max(1)
            || elements(id) / 2 >= weight.elements;
        let widens = (weight.is_narrow || is_kept[at] && elements(id) >= MIN_BYTE_ELEMENTS)
            && is_wider
            && bytes(id) > weight.bytes;
        let is_read_in_place = matches!(node.op, Op::View(_)) || dag.widened_from(id).is_some();
        if constant[at] && folding[at] == Folding::Free {
            folding[at] = match () {
                () if is_encoded[at] => Folding::Never,
                () if !widens => Folding::Free,
                () if is_operand[at]
                    && !is_read_in_place
                    && elements(id) / MAX_CODES_PER_BYTE <= weight.elements =>
                {
                    Folding::Always
                }
                () => Folding::Never,
            };
        }
        for operand in node.operands.iter().map(|operand| operand.index()) {
            is_kept[operand] |= folding[at] == Folding::Never;
            is_operand[operand] |=
                is_final && matches!(node.op, Op::MatMul | Op::Conv(_)) || is_operand[at] && is_read_in_place;
            if matches!(node.op, Op::Decode(_)) && !matches!(dag[NodeId::new(operand)].op, Op::Constant(_)) {
                folding[operand] = Folding::Always;
            }
        }
    }
    folding
}

/// Whether a view only adds or removes axes of size 1.
pub(super) fn only_changes_ones(dag: &Dag, id: NodeId) -> bool {
    let sizes = |id: NodeId| dag[id].shape.iter().filter(|&&size| size != Dim::ONE);
    dag[id].op == Op::View(View::Reshape) && sizes(id).eq(sizes(dag[id].operands[0]))
}
