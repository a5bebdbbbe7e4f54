//! Writes ONNX models field by field, so that tests can make any file, valid or not.

use fusegraph::Graph;
use prost::encoding::{WireType, encode_key, encode_varint};

pub const F32: i64 = 1;
pub const I64: i64 = 7;
pub const BOOL: i64 = 9;

/// A protobuf message.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    pub fn integer(mut self, tag: u32, value: i64) -> Self {
        encode_key(tag, WireType::Varint, &mut self.0);
        encode_varint(value as u64, &mut self.0);
        self
    }

    pub fn integers(self, tag: u32, values: &[i64]) -> Self {
        values.iter().fold(self, |message, &value| message.integer(tag, value))
    }

    /// A string, a message, or packed numbers.
    pub fn bytes(mut self, tag: u32, bytes: impl AsRef<[u8]>) -> Self {
        encode_key(tag, WireType::LengthDelimited, &mut self.0);
        encode_varint(bytes.as_ref().len() as u64, &mut self.0);
        self.0.extend(bytes.as_ref());
        self
    }
}

/// A tensor with no data yet.
pub fn stored(name: &str, element_type: i64, shape: &[i64]) -> Message {
    Message::default().bytes(8, name).integer(2, element_type).integers(1, shape)
}

pub fn external(name: &str, shape: &[i64], entries: &[(&str, &str)]) -> Message {
    let entry = |&(key, value): &(&str, &str)| Message::default().bytes(1, key).bytes(2, value);
    entries
        .iter()
        .map(entry)
        .fold(stored(name, F32, shape).integer(14, 1), |tensor, entry| tensor.bytes(13, entry))
}

/// A graph, and the model around it.
#[derive(Clone, Default)]
pub struct Model(pub Message);

impl Model {
    /// An input whose axes are numbers or names, separated by spaces.
    pub fn input(self, name: &str, element_type: i64, axes: &str) -> Self {
        let axis = |text: &str| match text.parse() {
            Ok(size) => Message::default().integer(1, size),
            Err(_) => Message::default().bytes(2, text),
        };
        let shape =
            axes.split_whitespace().fold(Message::default(), |shape, text| shape.bytes(1, axis(text)));
        let kind = Message::default().bytes(1, Message::default().integer(1, element_type).bytes(2, shape));
        Self(self.0.bytes(11, Message::default().bytes(1, name).bytes(2, kind)))
    }

    pub fn outputs(self, names: &str) -> Self {
        Self(names.split(' ').fold(self.0, |graph, name| graph.bytes(12, Message::default().bytes(1, name))))
    }

    pub fn initializer(self, tensor: Message) -> Self {
        Self(self.0.bytes(5, tensor))
    }

    pub fn floats(self, name: &str, shape: &[i64], values: &[f32]) -> Self {
        self.initializer(stored(name, F32, shape).bytes(9, bytemuck::cast_slice(values)))
    }

    pub fn vector(self, name: &str, values: &[i64]) -> Self {
        self.initializer(stored(name, I64, &[values.len() as i64]).integers(7, values))
    }

    pub fn scalar(self, name: &str, value: i64) -> Self {
        self.initializer(stored(name, I64, &[]).integer(7, value))
    }

    /// Nodes, one to a line, as `outputs = domain:Operator inputs attribute=value`. An input `_` is
    /// left out, and a value is an integer, integers in brackets, `@` and a caller's attribute, or text.
    pub fn nodes(self, lines: &str) -> Self {
        lines.lines().filter(|line| !line.trim().is_empty()).fold(self, |model, line| model.node(node(line)))
    }

    pub fn node(self, node: Message) -> Self {
        Self(self.0.bytes(1, node))
    }

    pub fn bytes(&self, opset: i64) -> Vec<u8> {
        let import = |domain: &str, version: i64| Message::default().bytes(1, domain).integer(2, version);
        Message::default()
            .bytes(7, &self.0)
            .bytes(8, import("", opset))
            .bytes(8, import("unused.domain", 99))
            .0
    }

    pub fn load(&self, opset: i64) -> Graph {
        Graph::from_onnx_bytes(&self.bytes(opset)).unwrap()
    }
}

/// One line of [`Model::nodes`].
pub fn node(line: &str) -> Message {
    let (outputs, rest) = line.split_once(" = ").unwrap();
    let mut words = rest.split_whitespace();
    let operator = words.next().unwrap();
    let (domain, operator) = operator.split_once(':').unwrap_or(("", operator));
    let node = Message::default().bytes(4, operator).bytes(7, domain);
    let node = outputs.split_whitespace().fold(node, |node, output| node.bytes(2, output));
    words.fold(node, |node, word| {
        let Some((name, value)) = word.split_once('=') else {
            return node.bytes(1, if word == "_" { "" } else { word });
        };
        let list = value.strip_prefix('[').and_then(|list| list.strip_suffix(']'));
        let attribute = Message::default().bytes(1, name);
        let attribute = match (list, value.parse(), value.strip_prefix('@')) {
            (Some(list), ..) => {
                list.split(',').fold(attribute, |list, item| list.integer(8, item.parse().unwrap()))
            }
            (_, Ok(integer), _) => attribute.integer(3, integer),
            (.., Some(reference)) => attribute.bytes(21, reference),
            _ => attribute.bytes(4, value),
        };
        node.bytes(5, attribute)
    })
}

pub fn branching(line: &str, then: &Model, otherwise: &Model) -> Message {
    let branch = |name: &str, body: &Model| Message::default().bytes(1, name).bytes(6, &body.0);
    node(line).bytes(5, branch("then_branch", then)).bytes(5, branch("else_branch", otherwise))
}
