//! `Call`: one node of a model as its operator's builder sees it, with its inputs and attributes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use super::algebra::{Element, Item};
use super::cache::Caches;
use super::evaluate::{self, Evaluator, Pin};
use super::import::Version;
use super::{proto, tensors};
use crate::error::{Error, Result, ensure, error};
use crate::graph::{Graph, Node, NodeId};
use crate::tensor::{DType, Dim, Number, Shape, Tensor};

/// What all the nodes of one attempt at a model share.
pub struct Context<'m, 'g> {
    pub graph: &'g Graph,
    pub version: &'m Version,
    pub opset: Option<i64>,
    pub operators: &'m super::custom::Operators,
    pub files: &'m tensors::Files<'m>,
    pub decoded: &'m tensors::Decoded,
    /// What would have to be pinned for the nodes so far to be built.
    pub wanted_pins: RefCell<BTreeSet<Pin>>,
    pub evaluator: Evaluator,
    /// The axes that a `Squeeze` has been guessed to keep.
    pub squeezes: RefCell<BTreeSet<usize>>,
    /// The initializers whose type in the model has 4 bits.
    pub nibbles: RefCell<BTreeSet<NodeId>>,
    /// The number of the step, for each loop that the walk is in.
    pub steps: RefCell<Vec<NodeId>>,
    pub caches: Caches<'g>,
}

/// An integer that decides a shape.
#[derive(Clone, Copy)]
pub enum Integer {
    Size(Dim),
    /// Only a run can tell it.
    Data(Element),
}

impl Integer {
    pub fn node(self, graph: &Graph) -> Node<'_> {
        match self {
            Self::Size(size) => graph.constant(size),
            Self::Data(element) => evaluate::scalar(graph, element),
        }
    }
}

pub struct Call<'c, 'm, 'g> {
    pub context: &'c Context<'m, 'g>,
    pub opset: i64,
    pub node: &'m proto::Node,
    pub inputs: Vec<Option<Node<'g>>>,
    /// One more than the number of the last input that the builder has asked for.
    pub asked: Cell<usize>,
}

impl<'m, 'g> Call<'_, 'm, 'g> {
    pub fn graph(&self) -> &'g Graph {
        self.context.graph
    }

    pub fn optional(&self, number: usize) -> Option<Node<'g>> {
        self.asked.set(self.asked.get().max(number + 1));
        self.inputs.get(number).copied().flatten()
    }

    /// The first input that lies past all those that the builder knows of, as one of a later opset may.
    pub fn unknown_input(&self) -> Option<usize> {
        (self.asked.get()..self.inputs.len()).find(|&number| self.inputs[number].is_some())
    }

    pub fn input(&self, number: usize) -> Result<Node<'g>> {
        self.optional(number).ok_or_else(|| error!(Format, "input {number} is missing"))
    }

    pub fn first_inputs<const N: usize>(&self) -> Result<[Node<'g>; N]> {
        let mut inputs = [self.input(0)?; N];
        for (number, input) in inputs.iter_mut().enumerate() {
            *input = self.input(number)?;
        }
        Ok(inputs)
    }

    /// An input that must have `rank` axes.
    pub fn input_of_rank(&self, number: usize, rank: usize) -> Result<Node<'g>> {
        let input = self.input(number)?;
        ensure!(input.rank() == rank, Graph, "input {number} must have {rank} axes, but is {input:?}");
        Ok(input)
    }

    /// An input that must have `shape`, with its sizes written as they are there.
    pub fn shaped(&self, number: usize, shape: impl Into<Shape>) -> Result<Node<'g>> {
        let (input, shape) = (self.input(number)?, shape.into());
        let message = || format!("input {number} must have the shape {shape}, but is {input:?}");
        ensure!(input.rank() == shape.len(), Graph, "{}", message());
        shape.iter().enumerate().try_fold(input, |input, (axis, &size)| input.conform(axis, size, message))
    }

    /// All the inputs, of which there must be one at least.
    pub fn all_inputs(&self) -> Result<Vec<Node<'g>>> {
        (0..self.inputs.len().max(1)).map(|number| self.input(number)).collect()
    }

    /// This node on other inputs, for an operator that is built from another.
    pub fn with_inputs(&self, inputs: Vec<Option<Node<'g>>>) -> Self {
        Self { inputs, asked: 0.into(), ..*self }
    }

    /// Whether the model uses an optional output.
    pub fn wants(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(|name| !name.is_empty())
    }

    pub fn required(&self, name: &str) -> Result<&'m proto::Attribute> {
        self.node.attribute(name).ok_or_else(|| error!(Format, "the attribute {name} is missing"))
    }

    pub fn integer(&self, name: &str, default: i64) -> i64 {
        self.node.attribute(name).map_or(default, |attribute| attribute.integer)
    }

    /// Requires that an attribute which repeats one of the inputs' sizes, if it is given and not 0, is right.
    pub fn agrees(&self, name: &str, size: Dim) -> Result<()> {
        match self.integer(name, 0) {
            0 => Ok(()),
            given => self
                .graph()
                .require_equal(given.into(), size, || format!("{name} is {given}, and not {size}"))
                .map(drop),
        }
    }

    /// An attribute that is false by default.
    pub fn flag(&self, name: &str) -> bool {
        self.integer(name, 0) != 0
    }

    /// The attribute `axis`.
    pub fn axis(&self, default: isize) -> isize {
        self.integer("axis", default as i64) as isize
    }

    pub fn float(&self, name: &str, default: f64) -> f64 {
        self.node.attribute(name).map_or(default, |attribute| attribute.float.into())
    }

    /// The text of an attribute whose choices the operator's entry lists, so that it is one of them.
    pub fn choice(&self, name: &str, default: &'static str) -> &'m str {
        self.node
            .attribute(name)
            .and_then(|attribute| str::from_utf8(&attribute.text).ok())
            .unwrap_or(default)
    }

    pub fn integers(&self, name: &str) -> Option<&'m [i64]> {
        self.node.attribute(name).map(|attribute| &attribute.integers[..])
    }

    pub fn element_type(&self, name: &str) -> Result<Option<DType>> {
        self.node.attribute(name).map(|attribute| tensors::element_type(attribute.integer)).transpose()
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let stored = self.node.attribute(name).and_then(|attribute| attribute.tensor.as_deref());
        stored.map(|stored| self.context.decoded.get(stored, self.context.files)).transpose()
    }

    /// A list of integers that older opsets give as an attribute, and newer ones as an input.
    pub fn integer_list(&self, attribute: &str, input: usize) -> Result<Option<Vec<Integer>>> {
        match self.integers(attribute) {
            Some(list) => Ok(Some(list.iter().map(|&value| Integer::Size(value.into())).collect())),
            None => self.optional(input).map(|node| self.elements(node)).transpose(),
        }
    }

    /// Such a [list](Self::integer_list) as sizes, which may be negative.
    pub fn list(&self, attribute: &str, input: usize) -> Result<Option<Vec<Dim>>> {
        Ok(self
            .integer_list(attribute, input)?
            .map(|list| list.into_iter().map(|it| self.to_size(it, true)).collect()))
    }

    /// The [list](Self::list) called `axes`.
    pub fn axes(&self, input: usize) -> Result<Option<Vec<isize>>> {
        let known = |axes: Vec<Dim>| axes.into_iter().map(|axis| Ok(self.known(axis)? as isize)).collect();
        self.list("axes", input)?.map(known).transpose()
    }

    /// The elements of a small tensor that decides a shape. If some are data, an example may pin them.
    pub fn elements(&self, node: Node<'g>) -> Result<Vec<Integer>> {
        let integers =
            if node.dtype() == DType::U64 { node.minimum(i64::MAX) } else { node }.cast(DType::I64);
        let items = self.items(integers)?.into_iter().enumerate();
        let integer = |(place, item): (usize, Item)| match (item.size(), item) {
            (Some(size), _) => Integer::Size(size),
            (_, Item::Unknown(Some(element))) => Integer::Data(element),
            _ => Integer::Data((integers.id, place)),
        };
        Ok(items.map(integer).collect())
    }

    fn to_size(&self, integer: Integer, may_be_negative: bool) -> Dim {
        match integer {
            Integer::Size(size) => size,
            Integer::Data(element) => self.context.evaluator.derive(self.graph(), element, may_be_negative),
        }
    }

    /// Those [elements](Self::elements) as sizes. A run fails if one that is data is negative.
    pub fn sizes(&self, node: Node<'g>) -> Result<Vec<Dim>> {
        Ok(self.elements(node)?.into_iter().map(|integer| self.to_size(integer, false)).collect())
    }

    /// As [`Self::sizes`], for a tensor of one element.
    pub fn size(&self, node: Node<'g>) -> Result<Dim> {
        match self.sizes(node)?[..] {
            [size] => Ok(size),
            _ => Err(error!(Graph, "{node:?} must have one element")),
        }
    }

    /// As [`Self::size`], if that is known without pinning anything.
    pub fn try_size(&self, node: Node<'g>) -> Option<Dim> {
        (node.shape().elements() == Dim::ONE).then_some(())?;
        self.context.evaluator.try_evaluate(node.cast(DType::I64))?.first()?.size()
    }

    /// The elements of a small tensor, each with its value if that is a plain number.
    pub fn try_floats(&self, node: Node<'g>) -> Result<Vec<Option<f64>>> {
        let float = |item| if let Item::Number(number) = item { Some(number.to_f64()) } else { None };
        Ok(self.items(node)?.into_iter().map(float).collect())
    }

    /// The elements of a small tensor that must be plain numbers.
    pub fn floats(&self, node: Node<'g>) -> Result<Vec<f64>> {
        self.try_floats(node)?
            .into_iter()
            .collect::<Option<_>>()
            .ok_or_else(|| self.unresolved(evaluate::pins(node)))
    }

    /// A size that must be a plain number.
    pub fn known(&self, size: Dim) -> Result<i64> {
        ensure!(size.is_defined(), Graph, "a size overflowed or was divided by zero");
        size.known().ok_or_else(|| self.unresolved(self.context.evaluator.pins_of_size(self.graph(), size)))
    }

    /// The number that a tensor of one element holds, if that is known without pinning anything.
    pub fn constant(&self, node: Node<'g>) -> Option<Number> {
        (node.shape().elements() == Dim::ONE).then_some(())?;
        match self.context.evaluator.try_evaluate(node)?[..] {
            [Item::Number(number)] => Some(number),
            _ => None,
        }
    }

    fn items(&self, node: Node<'g>) -> Result<Vec<Item>> {
        let items = self.context.evaluator.evaluate(node);
        let source = |item: &Item| {
            if let Item::Unknown(at) = item { Some(at.map_or(node.id, |it| it.0)) } else { None }
        };
        let sources: BTreeSet<_> =
            items.as_ref().map_or([node.id].into(), |items| items.iter().filter_map(source).collect());
        let pins = sources.into_iter().flat_map(|id| evaluate::pins(self.graph().at(id)));
        self.context.wanted_pins.borrow_mut().extend(pins);
        items
    }

    fn unresolved(&self, pins: Vec<Pin>) -> Error {
        let error = match pins.first() {
            Some(Pin::Size(name)) => {
                error!(Unsupported, "an axis or a setting that needs the size {name:?} to be pinned")
            }
            Some(Pin::Value(name)) => {
                error!(Unsupported, "an axis or a setting that needs an example of the input {name:?}")
            }
            None => error!(Unsupported, "an axis or a setting that is computed from data"),
        };
        self.context.wanted_pins.borrow_mut().extend(pins);
        error
    }
}
