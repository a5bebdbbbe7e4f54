//! Decode limits: a pre-check that counts a protobuf message's entries before it is decoded or copied.
//!
//! An entry of two bytes in a file can take two hundred in memory, so the file's length is too weak a limit.

use prost::Message;
use prost::bytes::Bytes;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::error::{Error, Result, ensure, error};

/// The maximum number of entries of a model: about a million nodes with their inputs and outputs.
const MAX_ENTRIES: usize = 1 << 22;
/// How deep subgraphs may nest. The decoder gives up a little deeper.
const MAX_NESTING: usize = 30;

/// The kinds of message in [`proto`](super::proto).
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    SparseTensor,
    Value,
    Kind,
    TensorType,
    Shape,
    /// A name in a list, or a message that holds no list.
    Leaf,
}

impl Part {
    /// What the field with this tag holds, if that is an entry.
    fn field(self, tag: u32) -> Option<Self> {
        use Part::*;
        Some(match (self, tag) {
            (Model, 7) | (Attribute, 6) => Graph,
            (Model, 25) => Function,
            (Function, 7) | (Graph, 1) => Node,
            (Function, 11) | (Node, 5) => Attribute,
            (Graph | Attribute, 5) | (SparseTensor, 1) => Tensor,
            (Graph, 15) => SparseTensor,
            (Graph, 11 | 12) => Value,
            (Value, 2) => Kind,
            (Kind, 1) => TensorType,
            (TensorType, 2) => Shape,
            (Model, 8 | 14)
            | (Graph, 13)
            | (Function, 4 | 5 | 9)
            | (Node, 1 | 2)
            | (Attribute, 9)
            | (Tensor, 13)
            | (Shape, 1) => Leaf,
            _ => return None,
        })
    }
}

/// The entries that have been met so far.
#[derive(Default)]
pub struct EntryCounter {
    pub entries: usize,
}

impl EntryCounter {
    /// Adds the fields in `bytes` to `message`, which is a `part`, if they are within the limits.
    pub fn merge(&mut self, message: &mut impl Message, part: Part, bytes: Bytes) -> Result<()> {
        self.count(part, &bytes)?;
        message.merge(bytes).map_err(undecodable)
    }

    /// Counts the entries in a `part`.
    pub fn count(&mut self, part: Part, bytes: &[u8]) -> Result<()> {
        self.count_nested(part, bytes, 0)
    }

    pub fn add_one(&mut self) -> Result<()> {
        self.entries += 1;
        ensure!(
            self.entries <= MAX_ENTRIES,
            Unsupported,
            "the model has more than {MAX_ENTRIES} nodes, attributes, tensors and uses of values"
        );
        Ok(())
    }

    fn count_nested(&mut self, part: Part, mut bytes: &[u8], nesting: usize) -> Result<()> {
        ensure!(
            nesting <= MAX_NESTING,
            Unsupported,
            "the model's subgraphs nest more than {MAX_NESTING} deep"
        );
        while part != Part::Leaf && !bytes.is_empty() {
            let (tag, wire_type) = decode_key(&mut bytes).map_err(undecodable)?;
            let Some(field) = part.field(tag).filter(|_| wire_type == WireType::LengthDelimited) else {
                skip_field(wire_type, tag, &mut bytes, DecodeContext::default()).map_err(undecodable)?;
                continue;
            };
            let length = decode_varint(&mut bytes).map_err(undecodable)?.try_into().unwrap_or(usize::MAX);
            let contents = bytes.split_off(..length).ok_or_else(cut_short)?;
            let is_subgraph = (part, field) == (Part::Attribute, Part::Graph);
            self.add_one()?;
            self.count_nested(field, contents, nesting + usize::from(is_subgraph))?;
        }
        Ok(())
    }
}

pub fn not_a_model(why: impl std::fmt::Display) -> Error {
    error!(Format, "not an ONNX model: {why}")
}

pub fn undecodable(why: prost::DecodeError) -> Error {
    not_a_model(&why).with_source(why)
}

pub fn cut_short() -> Error {
    not_a_model("it is cut short, or a length in it is wrong")
}
