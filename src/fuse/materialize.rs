//! The backward pass: which values are materialised, that is computed once, and which are inlined into their readers.
//!
//! Each node has a budget for what it may cost if it is inlined, which its readers set. In `a + broadcast(exp(b))`
//! the exponential would be computed again for each element of `a`, so it is materialised. `b * 2` would be inlined.

use fusegraph_codegen::ir::{BinaryOp, UnaryOp};
use rustc_hash::FxHashSet;

use super::outputs::Outputs;
use crate::graph::{Dag, Map, NodeId, Op, View};

/// What may be computed again by each kernel that reads it, in additions. Storing costs about this.
const SHARED_COST: u32 = 2;
/// What may be computed again for each element that it is broadcast to: a norm's scale and shift fit.
const BROADCAST_COST: u32 = 16;
/// A longer concat is assembled in memory and not chosen from piece by piece.
const INLINE_PIECES: usize = 3;
/// A pad under windows of this many taps is stored, as most windows of a small image would reach a border.
const MIN_TAPS_TO_STORE_PAD: i64 = 5;
/// A smaller state is not worth a kernel of its own to be updated in place.
const MIN_IN_PLACE_ELEMENTS: i64 = 1 << 14;

/// How a node's value reaches its readers.
#[derive(Clone, Copy, Default)]
pub(super) struct Decision {
    /// It is computed in one place. Otherwise each reader computes it, unless it joins a group.
    pub materialize: bool,
    /// It depends on the scores of an attention, so it exists only inside that kernel.
    pub pinned: bool,
    /// It serves only to update large states elementwise, as an optimiser's arithmetic does. Such nodes stay out of
    /// other kernels, so that the scheduler can run them last and in place.
    pub is_update: bool,
    pub readers: Readers,
    /// The most that it may cost if it is inlined.
    budget: Option<u32>,
}

/// The materialised nodes that a node is inlined into.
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
        Op::View(_) | Op::Literal(_) | Op::Size(_) | Op::Iota | Op::RawScores(_) => 0,
        Op::Map(Map::Binary(BinaryOp::Div) | Map::Unary(Sqrt)) => 4,
        Op::Map(Map::Binary(BinaryOp::Pow | BinaryOp::Rem)) => 20,
        Op::Map(Map::Unary(Not | Neg | Abs | Sign | Floor | Ceil | Round)) => 1,
        Op::Map(Map::Unary(_)) => 20,
        Op::Map(_) => 1,
        // Two are over a broadcast's budget, so each pass of a separable resize is stored.
        Op::Gather(_) => 7,
        Op::Concat(_) => 3,
        _ => return None,
    })
}

/// The nodes in `stored` are materialised in any case.
pub(super) fn decide(dag: &Dag, outputs: &Outputs, stored: &FxHashSet<NodeId>, fuse: bool) -> Vec<Decision> {
    let mut decisions = vec![Decision::default(); dag.len()];
    // The cost of each node with everything inlined that can be.
    let mut costs = vec![0_u32; dag.len()];
    for id in dag.ids() {
        let node = &dag[id];
        let Some(own) = cost(&node.op) else { continue };
        costs[id.index()] =
            node.operands.iter().fold(own, |sum, operand| sum.saturating_add(costs[operand.index()]));
        decisions[id.index()].pinned = matches!(node.op, Op::RawScores(_))
            || node.operands.iter().any(|operand| decisions[operand.index()].pinned);
    }
    mark_updates(dag, &mut decisions);
    for &number in &outputs.copied {
        decisions[dag.outputs[number].1.index()].readers = Readers::Many;
    }

    for id in dag.ids().rev() {
        let (node, Decision { pinned, readers, budget, .. }) = (&dag[id], decisions[id.index()]);
        let budget = if readers == Readers::Many { tighter(budget, SHARED_COST) } else { budget };
        let is_computed = cost(&node.op).is_some_and(|cost| cost > 0);
        let is_expensive = is_computed && (!fuse || budget.is_some_and(|budget| costs[id.index()] > budget));
        let is_long = matches!(node.op, Op::Concat(_)) && node.operands.len() > INLINE_PIECES;
        let is_stored = outputs.has(id) || stored.contains(&id);
        let materialize = !pinned
            && (cost(&node.op).is_none() || is_expensive || is_long || is_stored || is_pooled_pad(dag, id));
        decisions[id.index()].materialize = materialize;

        for (number, operand) in node.operands.iter().enumerate() {
            let allowed = match node.op {
                _ if dag[*operand].scope() != node.scope() => Some(SHARED_COST),
                Op::View(View::Window { .. } | View::Col2Im { .. }) => Some(SHARED_COST),
                Op::View(View::Expand | View::Stretch(_)) => Some(BROADCAST_COST),
                Op::Gather(_) if number == 0 => Some(BROADCAST_COST),
                _ => None,
            };
            let decision = &mut decisions[operand.index()];
            decision.readers = decision.readers.and(if materialize { Readers::One(id) } else { readers });
            decision.budget =
                allowed.into_iter().chain(budget.filter(|_| !materialize)).fold(decision.budget, tighter);
        }
    }
    decisions
}

/// Whether a node is a pad that only wide, overlapping windows along one axis read.
fn is_pooled_pad(dag: &Dag, id: NodeId) -> bool {
    let is_wide = |user: NodeId| {
        let taps = dag[user].shape.last().and_then(|taps| taps.known());
        matches!(dag[user].op, Op::View(View::Window { stride: 1, .. }))
            && taps.is_some_and(|taps| taps >= MIN_TAPS_TO_STORE_PAD)
            && dag.users(user).all(|reader| matches!(dag[reader].op, Op::Reduce(..)))
    };
    matches!(dag[id].op, Op::View(View::Pad { .. }))
        && !matches!(dag[dag[id].operands[0]].op, Op::View(View::Window { .. }))
        && dag.users(id).next().is_some()
        && dag.users(id).all(is_wide)
}

fn mark_updates(dag: &Dag, decisions: &mut [Decision]) {
    let is_map = |id: NodeId| matches!(dag[id].op, Op::Map(_));
    // Whether a node is a state, or an elementwise function of one.
    let mut reads_state = vec![false; dag.len()];
    for id in dag.ids() {
        reads_state[id.index()] = match dag[id].op {
            Op::Input(input) => dag.state(input).is_some_and(|state| state.output.is_some()),
            _ => is_map(id) && dag[id].operands.iter().any(|operand| reads_state[operand.index()]),
        };
    }
    let assigned: FxHashSet<_> =
        dag.states.iter().filter_map(|state| Some(dag.outputs[state.output?].1)).collect();
    let returned = dag.returned();
    for id in dag.ids().rev().filter(|&id| is_map(id)) {
        let is_large =
            dag[id].shape.elements().known().is_some_and(|elements| elements >= MIN_IN_PLACE_ELEMENTS);
        decisions[id.index()].is_update = is_large
            && (!returned[id.index()] || assigned.contains(&id) && reads_state[id.index()])
            && dag.users(id).all(|user| decisions[user.index()].is_update);
    }
}

fn tighter(budget: Option<u32>, limit: u32) -> Option<u32> {
    Some(budget.map_or(limit, |budget| budget.min(limit)))
}
