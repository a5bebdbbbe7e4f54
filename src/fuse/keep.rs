//! The backward pass: which values are computed once and kept, and which are inlined into their readers.

use fusegraph_codegen::ir::{BinaryOp, UnaryOp};

use super::storage::Storage;
use crate::graph::{Dag, Map, NodeId, Op, View};

/// What may be computed again by each kernel that reads it, in additions. Storing costs about this.
const SHARED_COST: u32 = 2;
/// What may be computed again for each element that it is broadcast to: a norm's scale and shift fit.
const BROADCAST_COST: u32 = 16;
/// A longer concat is assembled in memory and not chosen from piece by piece.
const INLINE_PIECES: usize = 3;

/// How a node's value is to be had.
#[derive(Clone, Copy, Default)]
pub(super) struct Decision {
    /// It is computed in one place. Otherwise each reader computes it, unless it joins a group.
    pub keep: bool,
    /// It depends on the scores of an attention, so it exists only inside that kernel.
    pub pinned: bool,
    pub readers: Readers,
    /// The most that it may cost if it is inlined.
    budget: Option<u32>,
}

/// The kept nodes that a node is inlined into.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Readers {
    #[default]
    None,
    One(NodeId),
    Many,
}

impl Readers {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::None, readers) | (readers, Self::None) => readers,
            _ if self == other => self,
            _ => Self::Many,
        }
    }
}

/// The cost of one element of `op` alone, or `None` if it cannot be inlined.
fn cost(op: &Op) -> Option<u32> {
    use UnaryOp::*;
    Some(match op {
        Op::View(_) | Op::Literal(_) | Op::Size(_) | Op::Iota | Op::Product(_) => 0,
        Op::Map(Map::Binary(BinaryOp::Div) | Map::Unary(Sqrt)) => 4,
        Op::Map(Map::Binary(BinaryOp::Pow | BinaryOp::Rem)) => 20,
        Op::Map(Map::Unary(Not | Neg | Abs | Sign | Floor | Ceil | Round)) => 1,
        Op::Map(Map::Unary(_)) => 20,
        Op::Map(_) => 1,
        Op::Gather(_) | Op::Concat(_) => 3,
        _ => return None,
    })
}

pub(super) fn decide(dag: &Dag, storage: &Storage<'_>, fuse: bool) -> Vec<Decision> {
    let mut decisions = vec![Decision::default(); dag.len()];
    // The cost of each node with everything inlined that can be.
    let mut costs = vec![0_u32; dag.len()];
    for id in dag.ids() {
        let node = &dag[id];
        let Some(own) = cost(&node.op) else { continue };
        costs[id.index()] =
            node.operands.iter().fold(own, |sum, operand| sum.saturating_add(costs[operand.index()]));
        decisions[id.index()].pinned = matches!(node.op, Op::Product(_))
            || node.operands.iter().any(|operand| decisions[operand.index()].pinned);
    }
    for &number in &storage.copied_outputs {
        decisions[dag.outputs[number].1.index()].readers = Readers::Many;
    }

    for id in dag.ids().rev() {
        let (node, Decision { pinned, readers, budget, .. }) = (&dag[id], decisions[id.index()]);
        let budget = if readers == Readers::Many { tighter(budget, SHARED_COST) } else { budget };
        let is_computed = cost(&node.op).is_some_and(|cost| cost > 0);
        let is_dear = is_computed && (!fuse || budget.is_some_and(|budget| costs[id.index()] > budget));
        let is_long = matches!(node.op, Op::Concat(_)) && node.operands.len() > INLINE_PIECES;
        let is_stored = storage.is_output(id) || storage.read_directly.contains(&id);
        let keep = !pinned && (cost(&node.op).is_none() || is_dear || is_long || is_stored);
        decisions[id.index()].keep = keep;

        for (number, operand) in node.operands.iter().enumerate() {
            let allowed = match node.op {
                _ if dag[*operand].scope() != node.scope() => Some(SHARED_COST),
                Op::View(View::Window { .. } | View::Unwindow { .. }) => Some(SHARED_COST),
                Op::View(View::Expand) => Some(BROADCAST_COST),
                Op::Gather(_) if number == 0 => Some(BROADCAST_COST),
                _ => None,
            };
            let decision = &mut decisions[operand.index()];
            decision.readers = decision.readers.and(if keep { Readers::One(id) } else { readers });
            decision.budget =
                allowed.into_iter().chain(budget.filter(|_| !keep)).fold(decision.budget, tighter);
        }
    }
    decisions
}

fn tighter(budget: Option<u32>, limit: u32) -> Option<u32> {
    Some(budget.map_or(limit, |budget| budget.min(limit)))
}
