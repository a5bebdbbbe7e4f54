//! The walk over a model: its inputs, initializers, nodes and outputs, and the list of what is refused.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::cache::Plan;
use super::call::{Call, Context};
use super::control::Assumption;
use super::evaluate::Pin;
use super::inputs::Inputs;
use super::ops::{self, Built};
use super::sequence::Value;
use super::{OnnxNode, order, proto, tensors};
use crate::error::{Error, ErrorKind, Result, bail, ensure, error};
use crate::graph::{Constant, Node};
use crate::tensor::Dim;

/// A size with more atoms than this gets a name, before it outgrows the algebra: in the usual graph, and in a general one.
const MAX_COMPLEXITY: [usize; 2] = [256, 32];
/// The error of a subgraph in which something is refused.
const LISTED: &str = "what is refused has been listed";

/// The values of one graph or subgraph. `None` is the output of an unsupported node.
type Scope<'m, 'g> = FxHashMap<&'m str, Option<Value<'g>>>;

/// One attempt at one version of a model.
pub struct Walk<'c, 'm, 'g> {
    pub context: &'c Context<'m, 'g>,
    pub assumed: Vec<Assumption>,
    /// The main graph's values, then those of each subgraph that the walk is in.
    pub scopes: Vec<Scope<'m, 'g>>,
    /// The values of the subgraphs that have been inlined.
    pub inlined: Vec<(&'m str, Node<'g>)>,
    /// Each thing that is unsupported, with the places that use it.
    refused: BTreeMap<String, Vec<String>>,
}

impl<'c, 'm, 'g> Walk<'c, 'm, 'g> {
    pub fn new(context: &'c Context<'m, 'g>) -> Self {
        Self {
            context,
            assumed: Vec::new(),
            scopes: Vec::new(),
            inlined: Vec::new(),
            refused: BTreeMap::new(),
        }
    }

    pub fn main(&mut self, main: &'m proto::Graph, inputs: &Inputs<'m>, cache: Option<&Plan>) -> Result<()> {
        let Context { graph, files, decoded, .. } = *self.context;
        let mut scope = Scope::default();
        let mut declared = Vec::from_iter(
            inputs.declared.iter().map(|it| (it, cache.filter(|plan| plan.replaces(&it.name)))),
        );
        declared.sort_by_key(|(_, plan)| plan.is_some());
        for (input, plan) in declared {
            let node = self.build("input", &input.name, |walk| match plan {
                Some(plan) => walk.context.caches.declare(graph, plan, &input.name),
                None => inputs.declare(graph, input),
            })?;
            scope.insert(&input.name, node.map(Value::Tensor));
        }
        let listed: FxHashMap<_, _> = main.inputs.iter().map(|input| (&input.name, input)).collect();
        for stored in main.initializers.iter().filter(|_| self.context.version.has_defaults) {
            if let Some(input) = listed.get(&stored.name).filter(|input| !inputs.is_pinned(&input.name)) {
                scope.insert(
                    &stored.name,
                    Some(Value::Tensor(graph.import("input", &input.name, || inputs.declare(graph, input))?)),
                );
                let default = Constant(decoded.get(stored, files)?);
                graph
                    .store()
                    .dag
                    .inputs
                    .last_mut()
                    .into_iter()
                    .for_each(|port| port.default = Some(default.clone()));
            }
        }
        let values = self.graph(main, scope)?;
        for (output, value) in main.outputs.iter().zip(&values) {
            if matches!(value, Some(value) if value.tensor().is_err()) {
                self.refuse("an output that is not a tensor".to_owned(), format!("output {:?}", output.name));
            }
        }
        if !self.refused.is_empty() {
            return Err(self.refusal());
        }
        ensure!(!values.is_empty(), Format, "the model has no outputs");
        self.inlined.iter().for_each(|(name, node)| _ = node.named(name));
        let mut declared = FxHashSet::default();
        for (output, value) in main.outputs.iter().zip(values.into_iter().flatten()) {
            if declared.insert(&output.name) && !self.context.caches.assign(&output.name, value.tensor()?) {
                graph.output(&output.name, value.tensor()?);
            }
        }
        graph.check()
    }

    /// Builds a subgraph on these inputs, and gives its outputs.
    pub fn subgraph(&mut self, body: &'m proto::Graph, inputs: Vec<Value<'g>>) -> Result<Vec<Value<'g>>> {
        let declared = body.true_inputs();
        ensure!(
            declared.len() == inputs.len(),
            Format,
            "a subgraph has {} inputs, and is given {}",
            declared.len(),
            inputs.len()
        );
        let scope =
            declared.into_iter().map(|input| &input.name[..]).zip(inputs.into_iter().map(Some)).collect();
        self.graph(body, scope)?
            .into_iter()
            .collect::<Option<_>>()
            .ok_or_else(|| error!(Unsupported, "{LISTED}"))
    }

    fn graph(&mut self, body: &'m proto::Graph, mut scope: Scope<'m, 'g>) -> Result<Vec<Option<Value<'g>>>> {
        let has_defaults = self.context.version.has_defaults && self.scopes.is_empty();
        for stored in &body.initializers {
            if !(has_defaults && scope.contains_key(&stored.name[..])) {
                let node =
                    self.build("initializer", &stored.name, |walk| tensors::constant(walk.context, stored))?;
                scope.insert(&stored.name, node.map(Value::Tensor));
            }
        }
        for stored in body.sparse_initializers.iter().filter_map(|sparse| sparse.values.as_deref()) {
            self.refuse("a sparse initializer".to_owned(), format!("initializer {:?}", stored.name));
            scope.insert(&stored.name, None);
        }
        let depth = self.scopes.len();
        self.scopes.push(scope);
        let built = order::sorted(body).and_then(|nodes| self.nodes(&nodes));
        let outputs =
            built.and_then(|()| body.outputs.iter().map(|output| self.value(&output.name)).collect());
        let tensors = self
            .scopes
            .drain(depth..)
            .flatten()
            .filter_map(|(name, value)| Some((name, value?.tensor().ok()?)));
        self.inlined.extend(tensors);
        outputs
    }

    pub fn nodes(&mut self, nodes: &[&'m proto::Node]) -> Result<()> {
        for (number, node) in nodes.iter().enumerate() {
            match self.node(node)? {
                Some(Built::Undecided(condition)) => {
                    return self.assume(node, condition, &nodes[number + 1..]);
                }
                Some(Built::Values(values)) => self.define(node, Some(values)),
                None => self.define(node, None),
            }
        }
        Ok(())
    }

    /// Gives a node's outputs their values, or marks them as refused.
    pub fn define(&mut self, node: &'m proto::Node, values: Option<Vec<Value<'g>>>) {
        let given = values.as_ref().map_or(usize::MAX, Vec::len);
        if let Some(extra) = (given..node.outputs.len()).find(|&number| !node.outputs[number].is_empty()) {
            self.refuse(format!("output {extra} of {}", node.operator), place(&node.operator, node.label()));
        }
        let values = values.into_iter().flatten().map(Some).chain(std::iter::repeat(None));
        let named = node.outputs.iter().map(String::as_str).zip(values).filter(|(name, _)| !name.is_empty());
        self.scopes.last_mut().expect("a node is in a graph").extend(named);
    }

    /// Builds a node. `None` if it, or something that it reads, is refused.
    fn node(&mut self, node: &'m proto::Node) -> Result<Option<Built<'g>>> {
        let own = self.context.operators.0.get(&node.full_name());
        let (operator, refusals) = if own.is_some() { (None, Vec::new()) } else { ops::find(node) };
        let mut is_possible = refusals.is_empty();
        for message in refusals {
            self.refuse(message, place(&node.operator, node.label()));
        }
        let mut values = Vec::new();
        for name in &node.inputs {
            let value = if name.is_empty() { None } else { self.value(name)? };
            is_possible &= name.is_empty() || value.is_some();
            values.push(value);
        }
        let inputs = values.iter().map(|value| value.as_ref()?.tensor().ok()).collect();
        if let Some(build) = own.filter(|_| is_possible) {
            let seen = OnnxNode { graph: self.context.graph, node, inputs };
            let tensors = || build(&seen).into_iter().map(Value::Tensor).collect();
            return self.build(&node.operator, node.label(), |_| Ok(Built::Values(tensors())));
        }
        let Some(operator) = operator.filter(|_| is_possible) else {
            node.subgraphs().for_each(|body| self.survey(body));
            return Ok(None);
        };
        self.build(&node.operator, node.label(), |walk| {
            let context = walk.context;
            let Some(opset) = context.opset else { bail!(Format, "the model names no version of ONNX") };
            let call = Call { context, opset, node, inputs, asked: 0.into() };
            let mut built = operator.build(walk, &call, values);
            // The shapes may fit after all, and only their expressions have outgrown the algebra.
            if built.as_ref().is_err_and(|error| error.kind() == ErrorKind::Graph)
                || call.graph().check().is_err()
            {
                let sizes = call.inputs.iter().flatten().flat_map(|input| input.shape().0);
                context.wanted_pins.borrow_mut().extend(sizes.flat_map(Dim::names).map(Pin::Size));
            }
            if let Ok(Built::Values(values)) = &mut built {
                values.iter_mut().try_for_each(abbreviate)?;
            }
            built
        })
    }

    /// Lists what is unsupported in a subgraph that cannot be built.
    fn survey(&mut self, body: &proto::Graph) {
        for node in body.nodes.iter().filter(|node| !self.context.operators.0.contains_key(&node.full_name()))
        {
            for message in ops::find(node).1 {
                self.refuse(message, place(&node.operator, node.label()));
            }
            node.subgraphs().for_each(|body| self.survey(body));
        }
    }

    fn value(&self, name: &str) -> Result<Option<Value<'g>>> {
        let found = self.scopes.iter().rev().find_map(|scope| scope.get(name).cloned());
        found.ok_or_else(|| error!(Format, "the value {name:?} is used, but nothing gives it"))
    }

    /// Runs `build` for the part of the model called `name`. If that is unsupported, it goes on the list.
    pub fn build<T>(
        &mut self,
        kind: &str,
        name: &str,
        build: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let graph = self.context.graph;
        graph.import(kind, name, || match build(self) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                // A subgraph has listed its own.
                if error.to_string() != LISTED {
                    self.refuse(error.to_string(), place(kind, name));
                }
                Ok(None)
            }
            built => built.map(Some),
        })
    }

    fn refuse(&mut self, what: String, place: String) {
        // A subgraph may be walked several times.
        let places = self.refused.entry(what).or_default();
        places.extend((self.scopes.len() <= 1 || !places.contains(&place)).then_some(place));
    }

    fn refusal(&self) -> Error {
        let line = |(what, places): (&String, &Vec<String>)| match places.len() - 1 {
            0 => format!("\n  {what}, in {}", places[0]),
            more => format!("\n  {what}, in {} and {more} more", places[0]),
        };
        error!(
            Unsupported,
            "the model uses what is not supported:{}",
            self.refused.iter().map(line).collect::<String>()
        )
    }
}

fn abbreviate(value: &mut Value<'_>) -> Result<()> {
    let Value::Tensor(node) = value else { return Ok(()) };
    let (graph, shape) = (node.graph(), node.shape());
    for (axis, &size) in shape.iter().enumerate() {
        if size.complexity() > MAX_COMPLEXITY[usize::from(graph.is_general())] {
            *node = node.conform(axis, graph.constant(size).to_dim(), || format!("{size} has changed"))?;
        }
    }
    Ok(())
}

fn place(kind: &str, name: &str) -> String {
    match kind {
        "input" | "initializer" => format!("{kind} {name:?}"),
        _ => format!("node {name:?}"),
    }
}
