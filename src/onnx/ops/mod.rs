//! The table of ONNX operators: for each, the attributes that it takes and how it is built.

mod attention;
mod bits;
mod elementwise;
mod flex_attention;
mod gated;
mod indexing;
mod iterative;
mod layout;
mod legacy;
mod linear;
mod linear_attention;
mod loss;
mod microsoft;
mod norm;
mod placing;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod roi;
mod sampling;
mod selection;
mod sequences;
mod signal;
mod sliding;
mod sources;

use rustc_hash::FxHashMap;

use super::call::Call;
use super::sequence::Value;
use super::walk::Walk;
use super::{proto, tensors};
use crate::error::{ErrorKind, Result, bail, ensure, error};
use crate::fork::Lazy;
use crate::graph::Node;
use crate::tensor::Dim;

type BuildOne = for<'g> fn(&Call<'_, '_, 'g>) -> Result<Node<'g>>;
type BuildMany = for<'g> fn(&Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>>;
type BuildOnValues = for<'g> fn(&Call<'_, '_, 'g>, Result<Value<'g>>) -> Result<Value<'g>>;
type BuildControl =
    for<'m, 'g> fn(&mut Walk<'_, 'm, 'g>, &Call<'_, 'm, 'g>, Vec<Option<Value<'g>>>) -> Result<Built<'g>>;

pub struct Operator {
    /// With its domain, unless that is the standard's, as in `com.microsoft.Gelu`.
    name: &'static str,
    /// Separated by spaces. Each is `name:type`, or `name` for an integer. After it, `=a|b` allows only these
    /// values, and `=type` says that the integer is an element type.
    attributes: &'static str,
    builder: Builder,
}

enum Builder {
    One(BuildOne),
    Many(BuildMany),
    OnValues(BuildOnValues),
    Control(BuildControl),
}

/// What a node stands for.
pub enum Built<'g> {
    Values(Vec<Value<'g>>),
    /// An `If` with this condition, whose branch must be [assumed](Walk::assume).
    Undecided(Dim),
}

const CONTROL: &[Operator] = &[
    control("If", "then_branch:graph else_branch:graph", |walk, call, values| walk.branch(call, values)),
    control("Loop", "body:graph", |walk, call, values| walk.repeat(call, values)),
    control(
        "Scan",
        "body:graph num_scan_inputs scan_input_axes:ints scan_input_directions:ints scan_output_axes:ints \
         scan_output_directions:ints",
        |walk, call, values| walk.scan(call, values),
    ),
    control("SequenceMap", "body:graph", |walk, call, values| walk.map_sequence(call, values)),
];

const fn control(name: &'static str, attributes: &'static str, build: BuildControl) -> Operator {
    Operator { name, attributes, builder: Builder::Control(build) }
}

/// An operator whose first input and whose output need not be tensors.
const fn on_values(name: &'static str, attributes: &'static str, build: BuildOnValues) -> Operator {
    Operator { name, attributes, builder: Builder::OnValues(build) }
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
        CONTROL,
        attention::OPERATORS,
        bits::OPERATORS,
        elementwise::OPERATORS,
        flex_attention::OPERATORS,
        gated::OPERATORS,
        indexing::OPERATORS,
        iterative::OPERATORS,
        layout::OPERATORS,
        legacy::OPERATORS,
        linear::OPERATORS,
        linear_attention::OPERATORS,
        loss::OPERATORS,
        norm::OPERATORS,
        placing::OPERATORS,
        quantize::OPERATORS,
        random::OPERATORS,
        recurrent::OPERATORS,
        reduce::OPERATORS,
        resize::OPERATORS,
        selection::OPERATORS,
        sequences::OPERATORS,
        roi::OPERATORS,
        sampling::OPERATORS,
        signal::OPERATORS,
        sliding::OPERATORS,
        sources::OPERATORS,
    ];
    let vendor = microsoft::FAMILIES.iter().copied();
    families.into_iter().chain(vendor).flatten().map(|operator| (operator.name, operator)).collect()
});

/// A node's operator, and all that can be seen to be unsupported in the node without its inputs.
pub fn find(node: &proto::Node) -> (Option<&'static Operator>, Vec<String>) {
    let (is_standard, name) = (proto::is_standard(&node.domain), node.full_name());
    match OPERATORS.get(&name[..]).filter(|operator| operator.name.contains('.') != is_standard) {
        None => (None, vec![format!("the operator {}", name.escape_debug())]),
        Some(operator) => (
            Some(operator),
            node.attributes.iter().filter_map(|attribute| operator.refusal(attribute)).collect(),
        ),
    }
}

impl Operator {
    /// Each attribute's name, its type, and what follows its `=`.
    fn attributes(&self) -> impl Iterator<Item = [&'static str; 3]> {
        self.attributes.split_whitespace().map(|entry| {
            let (typed, choices) = entry.split_once('=').unwrap_or((entry, ""));
            let (name, kind) = typed.split_once(':').unwrap_or((typed, "int"));
            [name, kind, choices]
        })
    }

    fn refusal(&self, attribute: &proto::Attribute) -> Option<String> {
        let of_type = |code| {
            let error =
                tensors::element_type(code).err().filter(|error| error.kind() == ErrorKind::Unsupported);
            error.map(|error| error.to_string())
        };
        let Some([name, kind, choices]) = self.attributes().find(|[name, ..]| *name == attribute.name) else {
            return Some(format!("the attribute {} of {}", attribute.name.escape_debug(), self.name));
        };
        let values = match choices {
            "" => return of_type(attribute.tensor.as_ref()?.element_type),
            "type" => return of_type(attribute.integer),
            _ if kind == "int" => vec![attribute.integer.to_string()],
            _ => (attribute.texts.iter().chain(attribute.texts.is_empty().then_some(&attribute.text)))
                .map(|text| text.escape_ascii().to_string())
                .collect(),
        };
        let is_allowed = |value: &String| match name {
            // Old converters wrote these in lower case, and that one empty for its default.
            "activations" => choices.split('|').any(|choice| choice.eq_ignore_ascii_case(value)),
            "auto_pad" if value.is_empty() => true,
            _ => choices.split('|').any(|choice| choice == value),
        };
        let other = values.into_iter().find(|value| !is_allowed(value))?;
        Some(format!("{} with {name} = \"{other}\"", self.name))
    }

    pub fn build<'m, 'g>(
        &self,
        walk: &mut Walk<'_, 'm, 'g>,
        call: &Call<'_, 'm, 'g>,
        values: Vec<Option<Value<'g>>>,
    ) -> Result<Built<'g>> {
        // A value in another field would be read as 0.
        for [name, kind, _] in self.attributes() {
            let (code, description) = attribute_type(kind);
            let fits = call.node.attribute(name).is_none_or(|given| [0, code].contains(&given.kind));
            ensure!(fits, Format, "the attribute {name} must be {description}");
        }
        let other = values.iter().position(|value| matches!(value, Some(value) if value.tensor().is_err()));
        let built = match (&self.builder, other) {
            (Builder::Control(build), _) => return build(walk, call, values),
            (Builder::OnValues(build), _) => {
                call.optional(0);
                vec![build(
                    call,
                    values.into_iter().next().flatten().ok_or_else(|| error!(Format, "input 0 is missing")),
                )?]
            }
            (_, Some(number)) => bail!(Format, "input {number} is not a tensor"),
            (Builder::One(build), _) => vec![Value::Tensor(build(call)?)],
            (Builder::Many(build), _) => build(call)?.into_iter().map(Value::Tensor).collect(),
        };
        match call.unknown_input() {
            Some(number) => bail!(Unsupported, "input {number} of {}", self.name),
            None => Ok(Built::Values(built)),
        }
    }
}

/// A type's number in the file format, and its description.
fn attribute_type(kind: &str) -> (i32, &'static str) {
    match kind {
        "float" => (1, "a float"),
        "int" => (2, "an integer"),
        "string" => (3, "a string"),
        "tensor" => (4, "a tensor"),
        "graph" => (5, "a graph"),
        "floats" => (6, "a list of floats"),
        "ints" => (7, "a list of integers"),
        "strings" => (8, "a list of strings"),
        "type" => (13, "a type"),
        _ => unreachable!("the table has an attribute of the type {kind}"),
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
            let attribute = |[name, _, choices]: [&str; 3]| match choices {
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
    fn every_vendor_operator_has_cases() {
        let script = concat!(
            include_str!("../../../tests/conformance/make_vendor_cases.py"),
            include_str!("../../../tests/conformance/vendor_quantized.py")
        );
        for operator in microsoft::FAMILIES.iter().copied().flatten() {
            let name = operator.name.trim_start_matches("com.microsoft.");
            assert!(script.contains(&format!("\"{name}\"")), "make_vendor_cases.py lacks {name}");
        }
    }
}
