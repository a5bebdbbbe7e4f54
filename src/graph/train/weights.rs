//! Tells a model's weights from its other constants, by where they come from and how they are used.

use fusegraph_codegen::ir::{BinaryOp, UnaryOp};
use rustc_hash::FxHashSet;

use crate::error::Result;
use crate::graph::{Dag, Map, NodeId, Op, Place};
use crate::tensor::{Dim, Tensor};

/// No learnt value is this large. Masks use it, or infinity, to hide scores.
const MASKED: f64 = 1e30;

/// The float constants of `dag` that training may change.
pub(in crate::graph) fn weights(dag: &Dag) -> FxHashSet<NodeId> {
    let constants =
        || dag.ids().filter(|&id| matches!(dag[id].op, Op::Constant(_)) && dag[id].dtype.is_float());
    // The operator that gave a constant, if it is from a model file.
    let operator = |id: NodeId| {
        let origin = dag[id].origins.first()?;
        matches!(origin.place, Place::Model(_)).then_some(&*origin.op)
    };
    let is_single = |id: NodeId| dag[id].shape.elements() == Dim::ONE;
    // Most exporters keep weights as initializers, and `Constant` nodes for the rest. Some use those for all.
    let has_initializers = constants().any(|id| operator(id) == Some("initializer") && !is_single(id));
    let is_weight = |&id: &NodeId| {
        let may_be = match operator(id) {
            None => return !is_setting(dag, id, is_single(id)),
            Some("initializer") => !dag[id].shape.is_empty(),
            Some(_) => !has_initializers && !is_single(id),
        };
        // What only the importer read has no users.
        may_be && dag.users(id).next().is_some() && !is_setting(dag, id, is_single(id))
    };
    constants().filter(is_weight).collect()
}

/// Whether a constant is an exponent, an epsilon, a bound, a filler, the scales of a resize or a batch norm's running statistic.
fn is_setting(dag: &Dag, constant: NodeId, is_single: bool) -> bool {
    let is_root = |id: NodeId| dag[id].op == Op::Map(Map::Unary(UnaryOp::Sqrt));
    let is_from = |id: NodeId, ops: [&str; 2]| dag[id].origins.iter().any(|it| ops.contains(&&*it.op));
    let mut copies = vec![constant];
    while let Some(id) = copies.pop() {
        for user in dag.users(id) {
            let is_second = dag[user].operands.get(1) == Some(&id);
            let is_setting = match dag[user].op {
                _ if dag[constant].shape.len() == 1 && is_from(user, ["Resize", "Upsample"]) => true,
                Op::View(_) | Op::Map(Map::Cast) => {
                    copies.push(user);
                    false
                }
                Op::Map(Map::Binary(BinaryOp::Pow)) => is_second,
                // An epsilon or a variance.
                Op::Map(Map::Binary(BinaryOp::Add)) => dag.users(user).any(is_root),
                Op::Map(Map::Binary(BinaryOp::Sub)) => {
                    is_second && is_from(user, ["batch_norm", "BatchNormalization"])
                }
                Op::Map(Map::Binary(BinaryOp::Max | BinaryOp::Min) | Map::Select) => is_single,
                _ => false,
            };
            if is_setting {
                return true;
            }
        }
    }
    false
}

/// Whether a tensor has the values with which an additive mask hides scores.
pub(in crate::graph) fn is_mask(tensor: &Tensor) -> Result<bool> {
    Ok(tensor.to_host()?.numbers()?.any(|number| number.to_f64().abs() >= MASKED))
}
