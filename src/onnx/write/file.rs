//! A model as the writer builds it, and its encoding in protobuf. Weights go from their tensors straight to the file.

use std::io::Write;
use std::path::Path;

use prost::encoding::{WireType, encode_key, encode_varint};
use rustc_hash::FxHashSet;

use crate::error::{Error, Result, error};
use crate::files::{Replacement, replace};
use crate::onnx::tensors::element_type;
use crate::tensor::{DType, Shape, Tensor};

const IR_VERSION: i64 = 10;
const OPSET: i64 = 21;
/// Runtimes map external weights, which is fastest from the start of a page. Smaller ones stay in the model.
const PAGE: usize = 4096;

/// The main graph, or a subgraph.
#[derive(Default)]
pub struct Body {
    pub inputs: Vec<Value>,
    pub operators: Vec<Operator>,
    pub outputs: Vec<Value>,
}

pub struct Value {
    pub name: String,
    pub dtype: DType,
    pub shape: Option<Shape>,
}

pub struct Operator {
    pub kind: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<(&'static str, Attribute)>,
}

pub enum Attribute {
    Integer(i64),
    Integers(Vec<i64>),
    Float(f32),
    Text(&'static str),
    Type(DType),
    Body(Body),
}

impl Body {
    /// Drops the operators that no output needs, and adds to `used` what the others read.
    pub fn prune(&mut self, used: &mut FxHashSet<String>) {
        used.extend(self.outputs.iter().map(|output| output.name.clone()));
        self.operators.reverse();
        self.operators.retain_mut(|operator| {
            let is_used = operator.outputs.iter().any(|name| used.contains(name));
            used.extend(operator.inputs.iter().filter(|_| is_used).cloned());
            for (_, attribute) in operator.attributes.iter_mut().filter(|_| is_used) {
                if let Attribute::Body(body) = attribute {
                    body.prune(used);
                }
            }
            is_used
        });
        self.operators.reverse();
    }

    fn encode(&self) -> Message {
        let graph = self
            .operators
            .iter()
            .fold(Message::default(), |graph, it| graph.bytes(1, it.encode()))
            .bytes(2, "graph");
        let graph = self.inputs.iter().fold(graph, |graph, input| graph.bytes(11, input.encode()));
        self.outputs.iter().fold(graph, |graph, output| graph.bytes(12, output.encode()))
    }
}

impl Value {
    fn encode(&self) -> Message {
        let mut kind = Message::default().integer(1, type_code(self.dtype));
        if let Some(shape) = &self.shape {
            let axes = shape.iter().map(|size| match size.known() {
                Some(size) => Message::default().integer(1, size),
                None => Message::default().bytes(2, size.to_string()),
            });
            kind = kind.bytes(2, axes.fold(Message::default(), |shape, axis| shape.bytes(1, axis)));
        }
        Message::default().bytes(1, &self.name).bytes(2, Message::default().bytes(1, kind))
    }
}

impl Operator {
    fn encode(&self) -> Message {
        let node = self.inputs.iter().fold(Message::default(), |node, name| node.bytes(1, name));
        let node = self.outputs.iter().fold(node, |node, name| node.bytes(2, name)).bytes(4, &self.kind);
        self.attributes.iter().fold(node, |node, (name, value)| {
            let mut named = Message::default().bytes(1, name);
            // Field 20 says which of the others has the value.
            let attribute = match value {
                Attribute::Float(value) => {
                    prost::encoding::float::encode(2, value, &mut named.0);
                    named.integer(20, 1)
                }
                Attribute::Integer(value) => named.integer(3, *value).integer(20, 2),
                Attribute::Type(dtype) => named.integer(3, type_code(*dtype)).integer(20, 2),
                Attribute::Text(text) => named.bytes(4, text).integer(20, 3),
                Attribute::Body(body) => named.bytes(6, body.encode()).integer(20, 5),
                Attribute::Integers(values) => {
                    values.iter().fold(named, |list, &value| list.integer(8, value)).integer(20, 7)
                }
            };
            node.bytes(5, attribute)
        })
    }
}

fn type_code(dtype: DType) -> i64 {
    (1..).find(|&code| element_type(code).is_ok_and(|other| other == dtype)).expect("ONNX has every type")
}

/// Unlike the importer's derived messages, it writes fields that are 0, which runtimes tell from absent ones.
#[derive(Default)]
struct Message(Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    fn integer(mut self, tag: u32, value: i64) -> Self {
        encode_key(tag, WireType::Varint, &mut self.0);
        encode_varint(value as u64, &mut self.0);
        self
    }

    /// Starts a field whose `length` bytes are to follow.
    fn open(mut self, tag: u32, length: usize) -> Self {
        encode_key(tag, WireType::LengthDelimited, &mut self.0);
        encode_varint(length as u64, &mut self.0);
        self
    }

    fn bytes(self, tag: u32, bytes: impl AsRef<[u8]>) -> Self {
        self.open(tag, bytes.as_ref().len()).then(bytes)
    }

    fn then(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.extend(bytes.as_ref());
        self
    }
}

pub fn write(path: &Path, main: &Body, weights: &[(String, Tensor)], max_inline_bytes: usize) -> Result<()> {
    let is_large = weights.iter().map(|(_, tensor)| tensor.byte_len()).sum::<usize>() > max_inline_bytes;
    let location = path.file_name().and_then(|name| name.to_str()).map(|name| format!("{name}.data"));
    let put = |file: &mut Replacement, bytes: &[u8]| file.write_all(bytes).map_err(Error::io);
    replace(path, |file| {
        let location = location.ok_or_else(|| error!(Input, "it is not the name of a file, in UTF-8"))?;
        let mut data = is_large
            .then(|| Replacement::of(&path.with_file_name(&location)))
            .transpose()
            .map_err(Error::io)?;
        // Each initializer's start, and the tensor whose bytes end it.
        let (mut initializers, mut offset) = (Vec::new(), 0);
        for (name, tensor) in weights {
            let header = tensor
                .shape()
                .iter()
                .fold(Message::default(), |header, &size| header.integer(1, size as i64));
            let (header, length) =
                (header.integer(2, type_code(tensor.dtype())).bytes(8, name), tensor.byte_len());
            let (header, inline) = match data.as_mut().filter(|_| length >= PAGE) {
                None => (header.open(9, length), Some(tensor)),
                Some(data) => {
                    put(data, tensor.to_host()?.bytes()?)?;
                    put(data, &[0; PAGE][..length.next_multiple_of(PAGE) - length])?;
                    let entries = [
                        ("location", location.clone()),
                        ("offset", offset.to_string()),
                        ("length", length.to_string()),
                    ];
                    offset += length.next_multiple_of(PAGE);
                    let entries =
                        entries.map(|(key, value)| Message::default().bytes(1, key).bytes(2, value));
                    (
                        entries
                            .into_iter()
                            .fold(header, |header, entry| header.bytes(13, entry))
                            .integer(14, 1),
                        None,
                    )
                }
            };
            let whole = header.0.len() + inline.map_or(0, Tensor::byte_len);
            initializers.push((Message::default().open(5, whole).then(header), inline));
        }
        let graph = main.encode();
        let lengths =
            initializers.iter().map(|(start, inline)| start.0.len() + inline.map_or(0, Tensor::byte_len));
        let model = Message::default()
            .integer(1, IR_VERSION)
            .bytes(2, "fusegraph")
            .bytes(3, env!("CARGO_PKG_VERSION"));
        let model = model.bytes(8, Message::default().bytes(1, "").integer(2, OPSET));
        put(file, &model.open(7, graph.0.len() + lengths.sum::<usize>()).then(graph).0)?;
        for (start, inline) in initializers {
            put(file, &start.0)?;
            inline.map_or(Ok(()), |tensor| put(file, tensor.to_host()?.bytes()?))?;
        }
        // A full disk shows before either file is replaced.
        file.sync().and_then(|()| data.map_or(Ok(()), Replacement::commit)).map_err(Error::io)
    })
}
