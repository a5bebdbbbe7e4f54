//! Decodes a model's file without reading its large initializers.
//!
//! A protobuf message is a run of fields, any of which can be left out or decoded apart. So the way down
//! to each initializer's raw data is walked here, and all that lies beside it goes to the decoder.

use std::ops::Range;

use prost::Message;
use prost::bytes::Bytes;
use prost::encoding::{WireType, decode_key, decode_varint};

use super::proto;
use super::tensors::{LARGE, OWN_FILE};
use crate::device::FileMemory;

/// The tags of a model's graph, a graph's initializers, and a tensor's raw data.
const GRAPH: u32 = 7;
const INITIALIZER: u32 = 5;
const RAW: u32 = 9;

/// The most bytes of a field's key and its length or number.
const LONGEST_HEAD: u64 = 15;
/// The bytes that are read at a time while looking for the next field.
const WINDOW: u64 = 4096;

/// The model, whose large initializers are external data in [`OWN_FILE`]. `None` if the file is not well
/// formed: decoding the whole of it then tells how.
pub fn model(file: &FileMemory) -> Option<proto::Model> {
    let mut reader = Reader { file, start: 0, window: Vec::new() };
    let (mut model, graphs) = reader.decode_except::<proto::Model>(0..file.remaining(), GRAPH)?;
    let [place] = &graphs[..] else { return None };
    let (mut graph, initializers) = reader.decode_except::<proto::Graph>(place.clone(), INITIALIZER)?;
    graph.initializers = initializers.into_iter().map(|place| reader.tensor(place)).collect::<Option<_>>()?;
    model.graph = Some(graph);
    Some(model)
}

struct Reader<'a> {
    file: &'a FileMemory,
    /// The bytes that were read last, and where they start.
    window: Vec<u8>,
    start: u64,
}

impl Reader<'_> {
    fn bytes(&mut self, place: Range<u64>) -> Option<&[u8]> {
        if place.start < self.start || place.end > self.start + self.window.len() as u64 {
            let end = place.end.max(self.file.remaining().min(place.start + WINDOW));
            self.window.resize(usize::try_from(end - place.start).ok()?, 0);
            self.start = place.start;
            self.file.read(place.start, &mut self.window).ok()?;
        }
        Some(&self.window[(place.start - self.start) as usize..(place.end - self.start) as usize])
    }

    /// The message at `place` without its fields of one tag, and the places of their contents.
    fn decode_except<M: Message + Default>(
        &mut self,
        place: Range<u64>,
        tag: u32,
    ) -> Option<(M, Vec<Range<u64>>)> {
        let (mut kept, mut skipped, mut start) = (Vec::new(), Vec::new(), place.start);
        while start < place.end {
            let head_end = place.end.min(start + LONGEST_HEAD);
            let mut head = self.bytes(start..head_end)?;
            let (found, wire_type) = decode_key(&mut head).ok()?;
            let length = match wire_type {
                WireType::Varint => decode_varint(&mut head).map(|_| 0).ok()?,
                WireType::LengthDelimited => decode_varint(&mut head).ok()?,
                WireType::ThirtyTwoBit => 4,
                WireType::SixtyFourBit => 8,
                WireType::StartGroup | WireType::EndGroup => return None,
            };
            let contents = head_end - head.len() as u64;
            let end = contents.checked_add(length).filter(|&end| end <= place.end)?;
            if (found, wire_type) == (tag, WireType::LengthDelimited) {
                skipped.push(contents..end);
            } else {
                kept.extend(self.bytes(start..end)?);
            }
            start = end;
        }
        Some((M::decode(Bytes::from(kept)).ok()?, skipped))
    }

    fn tensor(&mut self, place: Range<u64>) -> Option<proto::Tensor> {
        let (mut tensor, mut raw) = self.decode_except::<proto::Tensor>(place, RAW)?;
        let Some(raw) = raw.pop().filter(|_| !tensor.is_external) else { return Some(tensor) };
        let length = raw.end - raw.start;
        if length < LARGE as u64 {
            tensor.raw = Some(Bytes::copy_from_slice(self.bytes(raw)?));
        } else {
            let entries = [
                ("location", OWN_FILE.into()),
                ("offset", raw.start.to_string()),
                ("length", length.to_string()),
            ];
            tensor.external = entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
            tensor.is_external = true;
        }
        Some(tensor)
    }
}
