//! Operators that the caller implements.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::proto;
use crate::graph::{Graph, Node};

pub type Build = dyn for<'g> Fn(&OnnxNode<'_, 'g>) -> Vec<Node<'g>> + Send + Sync;

/// By the operator's name, with its domain unless that is the standard's.
#[derive(Clone, Default)]
pub struct Operators(pub BTreeMap<String, Arc<Build>>);

impl fmt::Debug for Operators {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

/// A node of a model, as an [operator of your own](super::Onnx::operator) sees it.
pub struct OnnxNode<'m, 'g> {
    pub(super) graph: &'g Graph,
    pub(super) node: &'m proto::Node,
    pub(super) inputs: Vec<Option<Node<'g>>>,
}

impl<'g> OnnxNode<'_, 'g> {
    /// The graph that is being built.
    pub fn graph(&self) -> &'g Graph {
        self.graph
    }

    /// An input, counted from 0. If the node lacks it, the model does not load.
    pub fn input(&self, number: usize) -> Node<'g> {
        let missing = || crate::error::error!(Format, "input {number} is missing");
        self.graph.op("input", || self.optional(number).ok_or_else(missing))
    }

    /// An input that the node may leave out.
    pub fn optional(&self, number: usize) -> Option<Node<'g>> {
        self.inputs.get(number).copied().flatten()
    }

    /// An attribute that is a number or a list of them. It is empty if the node lacks it.
    pub fn numbers(&self, name: &str) -> Vec<f64> {
        let Some(attribute) = self.node.attribute(name) else { return Vec::new() };
        let floats = attribute.floats.iter().map(|&float| float.into());
        let list = Vec::from_iter(floats.chain(attribute.integers.iter().map(|&integer| integer as f64)));
        let is_list = !list.is_empty() || attribute.kind > 2;
        if is_list { list } else { vec![f64::from(attribute.float) + attribute.integer as f64] }
    }

    /// An attribute that is text.
    pub fn text(&self, name: &str) -> Option<&str> {
        std::str::from_utf8(&self.node.attribute(name)?.text).ok()
    }
}

impl fmt::Debug for OnnxNode<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OnnxNode({:?} of {:?})", self.node.full_name(), self.inputs)
    }
}
