//! The walk over a model: its inputs, initializers, nodes and outputs, and the list of what is refused.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};

use super::call::{Call, Context};
use super::evaluate::Pin;
use super::{Onnx, ops, order, proto, tensors};
use crate::error::{Error, ErrorKind, Result, bail, ensure, error};
use crate::graph::{Constant, Graph, Guard, MAX_RANK, Node};
use crate::tensor::{Dim, Shape, Tensor};

/// The last version of the standard that the operators follow.
const NEWEST_OPSET: i64 = 29;

/// The values of one graph or subgraph. `None` is the output of an unsupported node.
type Scope<'m, 'g> = FxHashMap<&'m str, Option<Node<'g>>>;

/// Imports `model` repeatedly, pinning more sizes and inputs each time, until there is nothing new to pin.
pub fn import(model: &proto::Model, files: &tensors::Files<'_>, options: &Onnx) -> Result<Graph> {
    let Some(main) = &model.graph else { bail!(Format, "not an ONNX model: it has no graph") };
    // A model of functions alone may leave it to them to import the standard's operators.
    let version = |opsets: &[proto::Opset]| {
        opsets.iter().filter(|opset| proto::is_standard(&opset.domain)).map(|opset| opset.version).max()
    };
    let opset = version(&model.opsets)
        .or_else(|| model.functions.iter().find_map(|function| version(&function.opsets)));
    if let Some(opset) = opset.filter(|&opset| opset > NEWEST_OPSET) {
        tracing::warn!("the model is of opset {opset}, and is read as one of opset {NEWEST_OPSET}");
    }
    let mut inputs = Inputs::new(main, options)?;
    let mut weights = FxHashMap::default();
    loop {
        let graph = Graph::new();
        let context = Context {
            graph: &graph,
            opset,
            files,
            wanted_pins: Default::default(),
            evaluator: Default::default(),
        };
        let mut walk = Walk { context, weights: &mut weights, scopes: Vec::new(), refused: BTreeMap::new() };
        let result = walk.main(main, &inputs);
        let mut wanted_pins = walk.context.wanted_pins.take();
        wanted_pins.extend(inputs.sizes_that_break(&graph));
        if !inputs.pin(wanted_pins) {
            return result.map(|()| graph);
        }
    }
}

/// The model's inputs, and what is known of them.
struct Inputs<'m> {
    declared: Vec<&'m proto::Value>,
    options: &'m Onnx,
    /// The named sizes, as the examples have them.
    example_sizes: BTreeMap<String, usize>,
    pinned_sizes: BTreeMap<String, usize>,
    pinned_values: BTreeSet<String>,
}

impl<'m> Inputs<'m> {
    fn new(main: &'m proto::Graph, options: &'m Onnx) -> Result<Self> {
        let declared = main.true_inputs();
        let inputs: Vec<_> = declared.iter().map(|input| &input.name).collect();
        if let Some(unknown) = options.examples.keys().find(|name| !inputs.contains(name)) {
            bail!(Input, "there is no input {unknown:?}; the inputs are {inputs:?}");
        }
        let (mut names, mut example_sizes) = (BTreeSet::new(), BTreeMap::new());
        for input in &declared {
            let (example, rank) = (options.examples.get(&input.name), input.axes().map_or(0, <[_]>::len));
            ensure!(
                rank <= MAX_RANK,
                Unsupported,
                "the input {:?} has more than {MAX_RANK} axes",
                input.name
            );
            for (axis, size) in declared_shape(input, example).unwrap_or_default().iter().enumerate() {
                let Some(name) = size.names().pop().map(|name| name.to_string()) else { continue };
                example_sizes
                    .extend(example.and_then(|tensor| Some((name.clone(), *tensor.shape().get(axis)?))));
                names.insert(name);
            }
        }
        if let Some(unknown) = options.dims.keys().find(|name| !names.contains(*name)) {
            bail!(
                Input,
                "the model has no size named {unknown:?}; its named sizes are {:?}",
                Vec::from_iter(names)
            );
        }
        Ok(Self {
            declared,
            options,
            example_sizes,
            pinned_sizes: options.dims.clone(),
            pinned_values: [].into(),
        })
    }

    fn declare<'g>(&self, graph: &'g Graph, input: &proto::Value) -> Result<Node<'g>> {
        let Some(kind) = input.kind.as_ref().and_then(|kind| kind.tensor.as_ref()) else {
            bail!(Unsupported, "an input that is not a tensor")
        };
        let (dtype, example) =
            (tensors::element_type(kind.element_type)?, self.options.examples.get(&input.name));
        let Some(shape) = declared_shape(input, example) else {
            bail!(Unsupported, "an input of unknown rank, unless an example of it is given")
        };
        let shape: Shape = shape.iter().map(|&size| with_sizes(size, &self.pinned_sizes)).collect();
        let node = graph.input(&input.name, dtype, shape);
        let Some(example) = example.filter(|_| self.pinned_values.contains(&input.name)) else {
            return Ok(node);
        };
        let fits = example.to_host()?.numbers()?.all(|number| number.fits(dtype));
        ensure!(fits, Input, "the example, {example:?}, has values that are not of type {dtype}");
        let value = example.cast(dtype)?;
        if let Some(port) = graph.store().dag.inputs.last_mut() {
            port.pinned = Some(Constant(value.clone()));
        }
        graph.tensor(&value)
    }

    /// The named sizes of each guard that the examples break. A size that turns out to be 1
    /// and is broadcast does that, and so does one with which a model takes another path.
    fn sizes_that_break(&self, graph: &Graph) -> Vec<Pin> {
        let store = graph.store();
        let margins = store.dag.guards.iter().map(Guard::margin);
        let broken = margins.filter(|&margin| with_sizes(margin, &self.example_sizes).at_most((-1).into()));
        broken.flat_map(Dim::names).map(Pin::Size).collect()
    }

    /// Pins what the examples have of `wanted_pins`, and tells whether any of that is new.
    fn pin(&mut self, wanted_pins: BTreeSet<Pin>) -> bool {
        let before = self.pinned_sizes.len() + self.pinned_values.len();
        for pin in wanted_pins {
            match pin {
                Pin::Size(name) => {
                    self.pinned_sizes
                        .extend(self.example_sizes.get(&*name).map(|&size| (name.to_string(), size)));
                }
                Pin::Value(name) => {
                    self.pinned_values
                        .extend(self.options.examples.get_key_value(&*name).map(|pair| pair.0.clone()));
                }
            }
        }
        self.pinned_sizes.len() + self.pinned_values.len() > before
    }
}

fn with_sizes(size: Dim, sizes: &BTreeMap<String, usize>) -> Dim {
    size.substitute(&|name| sizes.get(name).map(|&size| size.into()))
}

/// An input's shape. Where the model does not even give its rank, that is the example's.
fn declared_shape(input: &proto::Value, example: Option<&Tensor>) -> Option<Shape> {
    let unnamed = |axis: usize| Dim::named(&format!("{}_{axis}", input.name));
    let Some(axes) = input.axes() else {
        return Some((0..example?.shape().len()).map(unnamed).collect());
    };
    let size = |(number, axis): (usize, &proto::Axis)| match (axis.size, &axis.name[..]) {
        (Some(size @ 0..), _) => size.into(),
        // Converters write these for any size, with no promise that two of them are equal.
        (_, "" | "?" | "*" | "-1" | "None") => unnamed(number),
        (_, name) => Dim::named(name),
    };
    Some(axes.iter().enumerate().map(size).collect())
}

/// One attempt at a model.
struct Walk<'m, 'g> {
    context: Context<'m, 'g>,
    /// The initializers by their address in the model, decoded once for all attempts.
    weights: &'g mut FxHashMap<*const proto::Tensor, Tensor>,
    /// The main graph's values, then those of each branch that the walk is in.
    scopes: Vec<Scope<'m, 'g>>,
    /// Each thing that is unsupported, with the places that use it.
    refused: BTreeMap<String, Vec<String>>,
}

impl<'m, 'g> Walk<'m, 'g> {
    fn main(&mut self, main: &'m proto::Graph, inputs: &Inputs<'m>) -> Result<()> {
        let graph = self.context.graph;
        let mut scope = Scope::default();
        for input in &inputs.declared {
            let node = self.build("input", &input.name, |_| inputs.declare(graph, input))?;
            scope.insert(&input.name, node);
        }
        let values = self.graph(main, scope)?;
        if !self.refused.is_empty() {
            return Err(self.refusal());
        }
        ensure!(!values.is_empty(), Format, "the model has no outputs");
        let mut declared = FxHashSet::default();
        for (output, value) in main.outputs.iter().zip(values.into_iter().flatten()) {
            if declared.insert(&output.name) {
                graph.output(&output.name, value);
            }
        }
        graph.check()
    }

    /// Builds a graph or a branch, and gives its outputs.
    fn graph(&mut self, body: &'m proto::Graph, mut scope: Scope<'m, 'g>) -> Result<Vec<Option<Node<'g>>>> {
        for stored in &body.initializers {
            let node = self.build("initializer", &stored.name, |walk| {
                let key = std::ptr::from_ref(stored);
                if !walk.weights.contains_key(&key) {
                    walk.weights.insert(key, tensors::decode(stored, walk.context.files)?);
                }
                walk.context.graph.tensor(&walk.weights[&key])
            })?;
            scope.insert(&stored.name, node);
        }
        for stored in body.sparse_initializers.iter().filter_map(|sparse| sparse.values.as_deref()) {
            self.refuse("a sparse initializer".to_owned(), format!("initializer {:?}", stored.name));
            scope.insert(&stored.name, None);
        }
        let depth = self.scopes.len();
        self.scopes.push(scope);
        for node in order::sorted(body)? {
            let values = self.node(node)?.into_iter().chain(std::iter::repeat(None));
            let names = node.outputs.iter().map(String::as_str);
            self.scopes[depth].extend(names.zip(values).filter(|(name, _)| !name.is_empty()));
        }
        let outputs = body.outputs.iter().map(|output| self.value(&output.name)).collect();
        for (name, node) in self.scopes.drain(depth..).flatten() {
            node.map(|node| node.named(name));
        }
        outputs
    }

    /// Builds a node, and gives its outputs: none if it, or something that it reads, is refused.
    fn node(&mut self, node: &'m proto::Node) -> Result<Vec<Option<Node<'g>>>> {
        let (operator, complaints) = ops::find(node);
        let mut is_possible = complaints.is_empty();
        for message in complaints {
            self.refuse(message, place(&node.operator, node.label()));
        }
        let mut inputs = Vec::new();
        for name in &node.inputs {
            let input = if name.is_empty() { None } else { self.value(name)? };
            is_possible &= name.is_empty() || input.is_some();
            inputs.push(input);
        }
        let Some(operator) = operator.filter(|_| is_possible) else {
            node.subgraphs().for_each(|body| self.survey(body));
            return Ok(Vec::new());
        };
        let built = self.build(&node.operator, node.label(), |walk| {
            let Some(opset) = walk.context.opset else { bail!(Format, "the model names no version of ONNX") };
            let call = Call { context: &walk.context, opset, node, inputs, asked: 0.into() };
            let built = operator.build(&call);
            // The shapes may fit after all, and only their expressions have outgrown the algebra.
            if built.as_ref().is_err_and(|error| error.kind() == ErrorKind::Graph)
                || call.graph().check().is_err()
            {
                let sizes = call.inputs.iter().flatten().flat_map(|input| input.shape().0);
                walk.context.wanted_pins.borrow_mut().extend(sizes.flat_map(Dim::names).map(Pin::Size));
            }
            built
        })?;
        let values = match built {
            None => return Ok(Vec::new()),
            Some(ops::Built::Values(values)) => values.into_iter().map(Some).collect(),
            Some(ops::Built::Branch(body)) => self.graph(body, Scope::default())?,
        };
        if let Some(extra) =
            (values.len()..node.outputs.len()).find(|&number| !node.outputs[number].is_empty())
        {
            self.refuse(format!("output {extra} of {}", node.operator), place(&node.operator, node.label()));
        }
        Ok(values)
    }

    /// Lists what is unsupported in a subgraph that cannot be built.
    fn survey(&mut self, body: &proto::Graph) {
        for node in &body.nodes {
            for message in ops::find(node).1 {
                self.refuse(message, place(&node.operator, node.label()));
            }
            node.subgraphs().for_each(|body| self.survey(body));
        }
    }

    fn value(&self, name: &str) -> Result<Option<Node<'g>>> {
        let found = self.scopes.iter().rev().find_map(|scope| scope.get(name).copied());
        found.ok_or_else(|| error!(Format, "the value {name:?} is used, but nothing gives it"))
    }

    /// Runs `build` for the part of the model called `name`. If that is unsupported, it goes on the list.
    fn build<T>(
        &mut self,
        kind: &str,
        name: &str,
        build: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let graph = self.context.graph;
        graph.import(kind, name, || match build(self) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                self.refuse(error.to_string(), place(kind, name));
                Ok(None)
            }
            built => built.map(Some),
        })
    }

    fn refuse(&mut self, what: String, place: String) {
        self.refused.entry(what).or_default().push(place);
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

fn place(kind: &str, name: &str) -> String {
    match kind {
        "input" | "initializer" => format!("{kind} {name:?}"),
        _ => format!("node {name:?}"),
    }
}
