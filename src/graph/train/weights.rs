//! Tells a model's weights from its other constants, by where they come from and how they are used.

use std::collections::BTreeSet;

use fusegraph_codegen::ir::{BinaryOp, UnaryOp};
use rustc_hash::FxHashSet;

use crate::error::Result;
use crate::graph::{Constant, Dag, Graph, Map, Node, NodeId, Op, Place};
use crate::tensor::{Dim, Tensor};

/// No learnt value is this large. Masks use it, or infinity, to hide scores.
const MASKED: f64 = 1e30;

/// A constant that can be learnt, as [`Graph::make_trainable_if`] offers it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Weight {
    /// Its name in the graph.
    pub name: String,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// The ops that compute with it, as the graph or the model names them: `"matmul"`, or `"MatMul"`.
    pub used_by: Vec<String>,
}

impl Graph {
    /// Turns the weights whose names `choose` accepts into states of the same names. Returns them in the order
    /// of their names.
    ///
    /// A weight is a named float constant that can be learnt. `choose` is not offered exponents, epsilons,
    /// bounds, masks, a batch norm's running statistics, or the single numbers in an imported model's formulas.
    #[track_caller]
    pub fn make_trainable(&self, mut choose: impl FnMut(&str) -> bool) -> Vec<Node<'_>> {
        self.make_trainable_if(|weight| choose(&weight.name))
    }

    /// As [`make_trainable`](Self::make_trainable), by shape and use, as exporters lose the names of many weights.
    ///
    /// ```no_run
    /// let graph = fusegraph::Graph::from_onnx("model.onnx")?;
    /// let matrices = graph.make_trainable_if(|weight| weight.shape.len() == 2 && weight.used_by == ["MatMul"]);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn make_trainable_if(&self, mut choose: impl FnMut(&Weight) -> bool) -> Vec<Node<'_>> {
        let converted = self.attempt("make_trainable", || {
            let (mut states, weights) = (Vec::new(), weights(&self.store().dag));
            for (name, id) in
                self.names().into_iter().filter_map(|name| self.find(&name).map(|id| (name, id)))
            {
                let Op::Constant(Constant(tensor)) = self.at(id).primitive() else { continue };
                let weight =
                    Weight { name, shape: tensor.shape().into(), used_by: used_by(&self.store().dag, id) };
                if weights.contains(&id) && !is_mask(&tensor)? && choose(&weight) {
                    let input = self.add_state(&weight.name, tensor)?;
                    self.store().dag.set_op(id, Op::Input(input));
                    states.push(self.at(id));
                }
            }
            Ok(states)
        });
        converted.unwrap_or_default()
    }
}

fn used_by(dag: &Dag, weight: NodeId) -> Vec<String> {
    let (mut copies, mut ops) = (vec![weight], BTreeSet::new());
    while let Some(id) = copies.pop() {
        for user in dag.users(id) {
            match dag[user].op {
                Op::View(_) | Op::Map(Map::Cast) => copies.push(user),
                _ => ops.extend(dag[user].origins.first().map(|origin| origin.op.to_string())),
            }
        }
    }
    ops.into_iter().collect()
}

/// The float constants of `dag` that training may change.
fn weights(dag: &Dag) -> FxHashSet<NodeId> {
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
fn is_mask(tensor: &Tensor) -> Result<bool> {
    Ok(tensor.to_host()?.numbers()?.any(|number| number.to_f64().abs() >= MASKED))
}
