//! `Call`: one node of a model as its operator's builder sees it, with its inputs and attributes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use super::algebra::Item;
use super::evaluate::{Evaluator, Pin, Unresolved};
use super::{proto, tensors};
use crate::error::{Error, Result, ensure, error};
use crate::graph::{Graph, Node};
use crate::tensor::{DType, Dim, Number, Tensor};

/// What all the nodes of one attempt at a model share.
pub struct Context<'m, 'g> {
    pub graph: &'g Graph,
    pub opset: Option<i64>,
    pub files: &'m tensors::Files<'m>,
    /// What would have to be pinned for the nodes so far to be built.
    pub wanted_pins: RefCell<BTreeSet<Pin>>,
    pub evaluator: Evaluator,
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

    /// All the inputs, of which there must be one at least.
    pub fn all_inputs(&self) -> Result<Vec<Node<'g>>> {
        (0..self.inputs.len().max(1)).map(|number| self.input(number)).collect()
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
        stored.map(|stored| tensors::decode(stored, self.context.files)).transpose()
    }

    /// A list of integers that older opsets give as an attribute, and newer ones as an input.
    pub fn list(&self, attribute: &str, input: usize) -> Result<Option<Vec<Dim>>> {
        match self.integers(attribute) {
            Some(list) => Ok(Some(list.iter().map(|&value| value.into()).collect())),
            None => self.optional(input).map(|node| self.sizes(node)).transpose(),
        }
    }

    /// The [list](Self::list) called `axes`.
    pub fn axes(&self, input: usize) -> Result<Option<Vec<isize>>> {
        let known = |axes: Vec<Dim>| axes.into_iter().map(|axis| Ok(self.known(axis)? as isize)).collect();
        self.list("axes", input)?.map(known).transpose()
    }

    /// The elements of a small tensor that decides a shape, which may depend on named sizes.
    pub fn sizes(&self, node: Node<'g>) -> Result<Vec<Dim>> {
        let integers =
            if node.dtype() == DType::U64 { node.minimum(i64::MAX) } else { node }.cast(DType::I64);
        let size =
            |item: Item| item.size().ok_or_else(|| self.unresolved(Unresolved::sizes(item.blocking_size())));
        self.items(integers)?.into_iter().map(size).collect()
    }

    /// As [`Self::sizes`], for a tensor of one element.
    pub fn size(&self, node: Node<'g>) -> Result<Dim> {
        match self.sizes(node)?[..] {
            [size] => Ok(size),
            _ => Err(error!(Graph, "{node:?} must have one element")),
        }
    }

    /// The elements of a small tensor that must be plain numbers.
    pub fn floats(&self, node: Node<'g>) -> Result<Vec<f64>> {
        let float = |item| match item {
            Item::Number(number) => Ok(number.to_f64()),
            other => Err(self.unresolved(Unresolved::sizes(other.blocking_size()))),
        };
        self.items(node)?.into_iter().map(float).collect()
    }

    /// A size that must be a plain number.
    pub fn known(&self, size: Dim) -> Result<i64> {
        ensure!(size.is_defined(), Graph, "a size overflowed or was divided by zero");
        size.known().ok_or_else(|| self.unresolved(Unresolved::sizes(size)))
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
        self.graph().check()?;
        self.context.evaluator.evaluate(node).map_err(|unresolved| self.unresolved(unresolved))
    }

    fn unresolved(&self, unresolved: Unresolved) -> Error {
        let error = error!(Unsupported, "{unresolved}");
        self.context.wanted_pins.borrow_mut().extend(unresolved.pins);
        error
    }
}
