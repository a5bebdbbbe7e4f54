//! The parts of ONNX's protobuf messages that the importer reads. The decoder skips the rest.
//!
//! [`decode_limits`](super::decode_limits) repeats the tag of each field that is a message or a list of names.

use prost::Message;
use prost::bytes::Bytes;
use rustc_hash::FxHashSet;

#[derive(Clone, Message)]
pub struct Model {
    #[prost(int64, tag = 1)]
    pub ir_version: i64,
    #[prost(message, optional, tag = 7)]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = 8)]
    pub opsets: Vec<Opset>,
    /// Each is an [`Entry`], which is decoded only on request.
    #[prost(bytes = "bytes", repeated, tag = 14)]
    pub metadata: Vec<Bytes>,
    #[prost(message, repeated, tag = 25)]
    pub functions: Vec<Function>,
}

/// An operator that the model defines for itself.
#[derive(Clone, Message)]
pub struct Function {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, repeated, tag = 4)]
    pub inputs: Vec<String>,
    #[prost(string, repeated, tag = 5)]
    pub outputs: Vec<String>,
    #[prost(message, repeated, tag = 7)]
    pub nodes: Vec<Node>,
    #[prost(message, repeated, tag = 9)]
    pub opsets: Vec<Opset>,
    #[prost(string, tag = 10)]
    pub domain: String,
    #[prost(message, repeated, tag = 11)]
    pub defaults: Vec<Attribute>,
    #[prost(string, tag = 13)]
    pub overload: String,
}

#[derive(Clone, Message)]
pub struct Opset {
    #[prost(string, tag = 1)]
    pub domain: String,
    #[prost(int64, tag = 2)]
    pub version: i64,
}

/// Whether a domain's name is one of the two that the standard's own operators go by.
pub fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

#[derive(Clone, Message)]
pub struct Graph {
    #[prost(message, repeated, tag = 1)]
    pub nodes: Vec<Node>,
    #[prost(message, repeated, tag = 5)]
    pub initializers: Vec<Tensor>,
    #[prost(message, repeated, tag = 11)]
    pub inputs: Vec<Value>,
    #[prost(message, repeated, tag = 12)]
    pub outputs: Vec<Value>,
    /// Each is a [`Value`], which is decoded only for a cut.
    #[prost(bytes = "bytes", repeated, tag = 13)]
    pub value_info: Vec<Bytes>,
    #[prost(message, repeated, tag = 15)]
    pub sparse_initializers: Vec<SparseTensor>,
}

impl Graph {
    /// The inputs that a run gives. Older exporters list the weights among the inputs too.
    pub fn true_inputs(&self) -> Vec<&Value> {
        let weights: FxHashSet<_> = self.initializers.iter().map(|tensor| &tensor.name).collect();
        self.inputs.iter().filter(|input| !weights.contains(&input.name)).collect()
    }
}

#[derive(Clone, Message)]
pub struct Node {
    /// An empty name stands for an optional input that is left out. So it does among the outputs.
    #[prost(string, repeated, tag = 1)]
    pub inputs: Vec<String>,
    #[prost(string, repeated, tag = 2)]
    pub outputs: Vec<String>,
    #[prost(string, tag = 3)]
    pub name: String,
    #[prost(string, tag = 4)]
    pub operator: String,
    #[prost(message, repeated, tag = 5)]
    pub attributes: Vec<Attribute>,
    #[prost(string, tag = 7)]
    pub domain: String,
    #[prost(string, tag = 8)]
    pub overload: String,
}

impl Node {
    /// The node's name or, as many have none, that of its first output.
    pub fn label(&self) -> &str {
        std::iter::once(&self.name).chain(&self.outputs).find(|name| !name.is_empty()).unwrap_or(&self.name)
    }

    /// Its operator, after the domain unless that is the standard's.
    pub fn full_name(&self) -> String {
        if is_standard(&self.domain) {
            self.operator.clone()
        } else {
            format!("{}.{}", self.domain, self.operator)
        }
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().filter_map(|attribute| attribute.graph.as_deref())
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }
}

#[derive(Clone, Message)]
pub struct Attribute {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(float, tag = 2)]
    pub float: f32,
    #[prost(int64, tag = 3)]
    pub integer: i64,
    #[prost(bytes = "bytes", tag = 4)]
    pub text: Bytes,
    #[prost(message, optional, boxed, tag = 5)]
    pub tensor: Option<Box<Tensor>>,
    #[prost(message, optional, boxed, tag = 6)]
    pub graph: Option<Box<Graph>>,
    #[prost(float, repeated, tag = 7)]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, tag = 8)]
    pub integers: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = 9)]
    pub texts: Vec<Bytes>,
    /// Which of the fields above has the value. Old files may not say, and then it is 0.
    #[prost(int32, tag = 20)]
    pub kind: i32,
    /// In a function, the name of the caller's attribute that gives this one its value.
    #[prost(string, tag = 21)]
    pub reference: String,
}

#[derive(Clone, Message)]
pub struct Tensor {
    #[prost(int64, repeated, tag = 1)]
    pub shape: Vec<i64>,
    #[prost(int64, tag = 2)]
    pub element_type: i64,
    #[prost(float, repeated, tag = 4)]
    pub floats: Vec<f32>,
    /// Holds all types of up to 16 bits too, floats by their bits.
    #[prost(int32, repeated, tag = 5)]
    pub integers: Vec<i32>,
    #[prost(int64, repeated, tag = 7)]
    pub longs: Vec<i64>,
    #[prost(string, tag = 8)]
    pub name: String,
    #[prost(bytes = "bytes", optional, tag = 9)]
    pub raw: Option<Bytes>,
    #[prost(double, repeated, tag = 10)]
    pub doubles: Vec<f64>,
    #[prost(uint64, repeated, tag = 11)]
    pub unsigned: Vec<u64>,
    #[prost(message, repeated, tag = 13)]
    pub external: Vec<Entry>,
    #[prost(bool, tag = 14)]
    pub is_external: bool,
}

impl Tensor {
    /// The `location`, `offset` or `length` of its external data.
    pub fn entry(&self, key: &str) -> Option<&String> {
        self.external.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
    }
}

#[derive(Clone, Message)]
pub struct SparseTensor {
    #[prost(message, optional, boxed, tag = 1)]
    pub values: Option<Box<Tensor>>,
}

#[derive(Clone, Message)]
pub struct Entry {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(string, tag = 2)]
    pub value: String,
}

#[derive(Clone, Message)]
pub struct Value {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(message, optional, tag = 2)]
    pub kind: Option<Kind>,
}

impl Value {
    /// The axes of a tensor whose rank is declared.
    pub fn axes(&self) -> Option<&[Axis]> {
        Some(&self.kind.as_ref()?.tensor.as_ref()?.shape.as_ref()?.axes)
    }
}

/// With no tensor type, the value is a sequence, a map, an optional or a sparse tensor.
#[derive(Clone, Message)]
pub struct Kind {
    #[prost(message, optional, tag = 1)]
    pub tensor: Option<TensorType>,
}

#[derive(Clone, Message)]
pub struct TensorType {
    #[prost(int64, tag = 1)]
    pub element_type: i64,
    #[prost(message, optional, tag = 2)]
    pub shape: Option<Shape>,
}

#[derive(Clone, Message)]
pub struct Shape {
    #[prost(message, repeated, tag = 1)]
    pub axes: Vec<Axis>,
}

#[derive(Clone, Message)]
pub struct Axis {
    #[prost(int64, optional, tag = 1)]
    pub size: Option<i64>,
    #[prost(string, tag = 2)]
    pub name: String,
}
