//! The table of ONNX operators: for each, the attributes that it takes and how it is built.

mod attention;
mod elementwise;
mod indexing;
mod layout;
mod linear;
mod norm;
mod recurrent;
mod reduce;
mod resize;
mod sliding;
mod sources;

use rustc_hash::FxHashMap;

use super::call::Call;
use super::{proto, tensors};
use crate::error::{ErrorKind, Result, bail, ensure, error};
use crate::fork::Lazy;
use crate::graph::Node;
use crate::tensor::Dim;

type BuildOne = for<'g> fn(&Call<'_, '_, 'g>) -> Result<Node<'g>>;
type BuildMany = for<'g> fn(&Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>>;

pub struct Operator {
    name: &'static str,
    /// Separated by spaces: `name` for any value, `name=a|b` for these only, `name=type` for an element type.
    attributes: &'static str,
    builder: Builder,
}

enum Builder {
    One(BuildOne),
    Many(BuildMany),
    If,
}

/// What a node stands for.
pub enum Built<'m, 'g> {
    Values(Vec<Node<'g>>),
    /// The outputs of a subgraph, which is yet to be built.
    Branch(&'m proto::Graph),
}

/// An operator with one output.
const fn one(name: &'static str, attributes: &'static str, build: BuildOne) -> Operator {
    Operator { name, attributes, builder: Builder::One(build) }
}

/// An operator with several outputs. Its builder may leave out last ones that the model does not use.
const fn many(name: &'static str, attributes: &'static str, build: BuildMany) -> Operator {
    Operator { name, attributes, builder: Builder::Many(build) }
}

static OPERATORS: Lazy<FxHashMap<&str, &Operator>> = Lazy::new(|| {
    let families = [
        &[Operator { name: "If", attributes: "then_branch else_branch", builder: Builder::If }],
        attention::OPERATORS,
        elementwise::OPERATORS,
        indexing::OPERATORS,
        layout::OPERATORS,
        linear::OPERATORS,
        norm::OPERATORS,
        recurrent::OPERATORS,
        reduce::OPERATORS,
        resize::OPERATORS,
        sliding::OPERATORS,
        sources::OPERATORS,
    ];
    families.into_iter().flatten().map(|operator| (operator.name, operator)).collect()
});

/// A node's operator, and all that can be seen to be unsupported in the node without its inputs.
pub fn find(node: &proto::Node) -> (Option<&'static Operator>, Vec<String>) {
    let name = node.operator.escape_debug();
    if !proto::is_standard(&node.domain) {
        return (None, vec![format!("the operator {}.{name}", node.domain.escape_debug())]);
    }
    match OPERATORS.get(&node.operator[..]) {
        None => (None, vec![format!("the operator {name}")]),
        Some(operator) => (
            Some(operator),
            node.attributes.iter().filter_map(|attribute| operator.message(attribute)).collect(),
        ),
    }
}

impl Operator {
    /// Each attribute's name, and what follows its `=`.
    fn attributes(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.attributes.split_whitespace().map(|entry| entry.split_once('=').unwrap_or((entry, "")))
    }

    fn message(&self, attribute: &proto::Attribute) -> Option<String> {
        let of_type = |code| {
            let error =
                tensors::element_type(code).err().filter(|error| error.kind() == ErrorKind::Unsupported);
            error.map(|error| error.to_string())
        };
        let Some((name, choices)) = self.attributes().find(|(name, _)| *name == attribute.name) else {
            return Some(format!("the attribute {} of {}", attribute.name.escape_debug(), self.name));
        };
        let values = match choices {
            "" => return of_type(attribute.tensor.as_ref()?.element_type),
            "type" => return of_type(attribute.integer),
            _ if choices.starts_with(|first: char| first.is_ascii_digit()) => {
                vec![attribute.integer.to_string()]
            }
            _ => (attribute.texts.iter().chain(attribute.texts.is_empty().then_some(&attribute.text)))
                .map(|text| text.escape_ascii().to_string())
                .collect(),
        };
        let other = values.into_iter().find(|value| !choices.split('|').any(|choice| choice == value))?;
        Some(format!("{} with {name} = \"{other}\"", self.name))
    }

    /// The number and the description of the type that an attribute must have.
    fn attribute_type(&self, name: &str) -> (i32, &'static str) {
        match name {
            "value" if self.name != "Pad" => (4, "a tensor"),
            "alpha"
            | "beta"
            | "bias"
            | "clip"
            | "cubic_coeff_a"
            | "epsilon"
            | "extrapolation_value"
            | "gamma"
            | "lambd"
            | "max"
            | "min"
            | "momentum"
            | "ratio"
            | "scale"
            | "softcap"
            | "value"
            | "value_float" => (1, "a float"),
            "approximate"
            | "auto_pad"
            | "coordinate_transformation_mode"
            | "direction"
            | "equation"
            | "keep_aspect_ratio_policy"
            | "mode"
            | "nearest_mode"
            | "reduction"
            | "round_mode" => (3, "a string"),
            "else_branch" | "then_branch" => (5, "a graph"),
            "activation_alpha" | "activation_beta" | "scales" | "value_floats" => (6, "a list of floats"),
            "axes" | "dilations" | "ends" | "kernel_shape" | "output_padding" | "output_shape" | "pads"
            | "perm" | "split" | "starts" | "strides" | "value_ints" => (7, "a list of integers"),
            "activations" => (8, "a list of strings"),
            _ => (2, "an integer"),
        }
    }

    pub fn build<'m, 'g>(&self, call: &Call<'_, 'm, 'g>) -> Result<Built<'m, 'g>> {
        // A value in another field would be read as 0.
        for proto::Attribute { name, kind, .. } in &call.node.attributes {
            let (wanted, description) = self.attribute_type(name);
            ensure!([0, wanted].contains(kind), Format, "the attribute {name} must be {description}");
        }
        let built = self.run_builder(call)?;
        match call.unknown_input() {
            Some(number) => bail!(Unsupported, "input {number} of {}", self.name),
            None => Ok(built),
        }
    }

    fn run_builder<'m, 'g>(&self, call: &Call<'_, 'm, 'g>) -> Result<Built<'m, 'g>> {
        match self.builder {
            Builder::One(build) => Ok(Built::Values(vec![build(call)?])),
            Builder::Many(build) => Ok(Built::Values(build(call)?)),
            Builder::If => {
                let holds = call.known(call.size(call.input(0)?)?)? != 0;
                let branch = call.required(if holds { "then_branch" } else { "else_branch" })?;
                branch
                    .graph
                    .as_deref()
                    .map(Built::Branch)
                    .ok_or_else(|| error!(Format, "a branch is no graph"))
            }
        }
    }
}

fn product(sizes: &[Dim]) -> Dim {
    sizes.iter().copied().product()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_operator_and_attribute() {
        let row = |operator: &Operator| {
            let attribute = |(name, choices): (&str, &str)| match choices {
                "" | "type" => format!("`{name}`"),
                _ => format!("`{name}` ({})", choices.replace('|', ", ")),
            };
            format!(
                "| {} | {} |",
                operator.name,
                operator.attributes().map(attribute).collect::<Vec<_>>().join(", ")
            )
        };
        let mut rows: Vec<String> = OPERATORS.values().map(|operator| row(operator)).collect();
        rows.sort();
        let table = include_str!("../../../docs/onnx.md").split("## Operators").nth(1).unwrap();
        let listed: Vec<&str> = table.lines().filter(|line| line.starts_with('|')).skip(2).collect();
        assert!(listed == rows, "the table in docs/onnx.md should be:\n{}", rows.join("\n"));
    }

    #[test]
    fn the_conformance_cases_cover_every_operator() {
        let mut covered: Vec<&str> =
            include_str!("../../../tests/conformance/operators.txt").split_whitespace().collect();
        covered.sort_unstable();
        let mut implemented: Vec<&str> = OPERATORS.keys().copied().collect();
        implemented.sort_unstable();
        assert_eq!(covered, implemented);
    }
}
