//! A model's inputs: their shapes, and the sizes and values that the caller pins.

use std::collections::{BTreeMap, BTreeSet};

use super::evaluate::Pin;
use super::{Onnx, proto, tensors};
use crate::error::{Result, bail, ensure};
use crate::graph::{Constant, Graph, MAX_RANK, Node};
use crate::tensor::{Dim, Shape, Tensor};

/// The model's inputs, and what is known of them.
pub struct Inputs<'m> {
    pub declared: Vec<&'m proto::Value>,
    options: &'m Onnx,
    /// The named sizes, as the examples have them.
    example_sizes: BTreeMap<String, usize>,
    pinned_sizes: BTreeMap<String, usize>,
    pinned_values: BTreeSet<String>,
}

impl<'m> Inputs<'m> {
    pub fn new(main: &'m proto::Graph, options: &'m Onnx) -> Result<Self> {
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

    /// Whether two axes have the same name, which is no promise that they have the same size.
    pub fn repeat_a_name(&self) -> bool {
        let (mut seen, shapes) =
            (BTreeSet::new(), self.declared.iter().filter_map(|input| declared_shape(input, None)));
        !shapes
            .flat_map(|shape| shape.0)
            .flat_map(|size| with_sizes(size, &self.pinned_sizes).names())
            .all(|name| seen.insert(name))
    }

    pub fn declare<'g>(&self, graph: &'g Graph, input: &proto::Value) -> Result<Node<'g>> {
        let Some(kind) = input.kind.as_ref().and_then(|kind| kind.tensor.as_ref()) else {
            bail!(Unsupported, "an input that is not a tensor")
        };
        let (dtype, example) =
            (tensors::element_type(kind.element_type)?, self.options.examples.get(&input.name));
        let Some(shape) = declared_shape(input, example) else {
            bail!(Unsupported, "an input of unknown rank, unless an example of it is given")
        };
        let mut shape: Shape = shape.iter().map(|&size| with_sizes(size, &self.pinned_sizes)).collect();
        if graph.is_general() {
            let mut taken: Vec<Dim> = graph.inputs().iter().flat_map(|port| port.shape.0.clone()).collect();
            for (axis, size) in shape.iter_mut().enumerate().filter(|(_, size)| size.known().is_none()) {
                *size = if taken.contains(size) { unnamed(input, axis) } else { *size };
                taken.push(*size);
            }
        }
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

    pub fn is_pinned(&self, name: &str) -> bool {
        self.pinned_values.contains(name)
    }

    /// Pins what the examples have of `wanted_pins`, or `all` the values. Tells whether any of that is new.
    pub fn pin(&mut self, wanted_pins: BTreeSet<Pin>, all: bool) -> bool {
        let before = self.pinned_sizes.len() + self.pinned_values.len();
        for pin in wanted_pins {
            match pin {
                Pin::Size(name) => {
                    self.pinned_sizes
                        .extend(self.example_sizes.get(&*name).map(|&size| (name.to_string(), size)));
                }
                Pin::Value(name) => {
                    let can_pin = all || self.options.examples.contains_key(&*name);
                    self.pinned_values.extend(can_pin.then(|| name.to_string()));
                }
            }
        }
        self.pinned_sizes.len() + self.pinned_values.len() > before
    }
}

fn with_sizes(size: Dim, sizes: &BTreeMap<String, usize>) -> Dim {
    size.substitute(&|name| sizes.get(name).map(|&size| size.into()))
}

fn unnamed(input: &proto::Value, axis: usize) -> Dim {
    Dim::named(&format!("{}_{axis}", input.name))
}

/// An input's shape. Where the model does not even give its rank, that is the example's.
fn declared_shape(input: &proto::Value, example: Option<&Tensor>) -> Option<Shape> {
    let unnamed = |axis| unnamed(input, axis);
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
