//! Lazy initializer loading: decodes a model's file without reading its large initializers.
//!
//! A protobuf message is a run of fields, any of which can be left out or decoded apart. So the way down
//! to each initializer's raw data is walked here, and all that lies beside it goes to the decoder.

use std::ops::Range;

use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};

use super::decode_limits::{EntryCounter, Part, cut_short, not_a_model, undecodable};
use super::proto;
use super::tensors::{LARGE, OWN_FILE};
use crate::device::FileMemory;
use crate::error::{Result, ensure, error};

/// The maximum number of bytes of a model that are read into memory, which is also the limit of protobuf itself.
pub const MAX_BYTES: u64 = 1 << 31;

/// The tags of a model's graph, a graph's initializers, and a tensor's raw data.
const GRAPH: u32 = 7;
const INITIALIZER: u32 = 5;
const RAW: u32 = 9;

/// The maximum number of bytes of a field's key and its length or number.
const LONGEST_HEAD: u64 = 15;
/// The bytes that are read at a time while looking for the next field.
const WINDOW: u64 = 4096;

/// The model, whose large initializers are external data in [`OWN_FILE`].
pub fn model(file: &FileMemory) -> Result<proto::Model> {
    let mut reader =
        Reader { file, start: 0, window: Vec::new(), counter: EntryCounter::default(), copied: 0 };
    let mut model = proto::Model::default();
    // A message that is given twice is the two merged.
    for place in reader.merge_except(&mut model, Part::Model, 0..file.remaining(), GRAPH)? {
        let graph = model.graph.get_or_insert_default();
        for place in reader.merge_except(graph, Part::Graph, place, INITIALIZER)? {
            graph.initializers.push(reader.tensor(place)?);
        }
    }
    Ok(model)
}

struct Reader<'a> {
    file: &'a FileMemory,
    /// The bytes that were read last, and where they start.
    window: Vec<u8>,
    start: u64,
    counter: EntryCounter,
    copied: u64,
}

impl Reader<'_> {
    /// Bytes that are no more than a window.
    fn peek(&mut self, place: Range<u64>) -> Result<&[u8]> {
        if place.start < self.start || place.end > self.start + self.window.len() as u64 {
            self.window.resize(WINDOW.min(self.file.remaining() - place.start) as usize, 0);
            self.start = place.start;
            self.file.read(place.start, &mut self.window)?;
        }
        Ok(&self.window[(place.start - self.start) as usize..(place.end - self.start) as usize])
    }

    /// Appends the bytes at `place` to `target`.
    fn copy(&mut self, place: Range<u64>, target: &mut Vec<u8>) -> Result<()> {
        let length = place.end - place.start;
        self.copied += length;
        ensure!(self.copied <= MAX_BYTES, Unsupported, "the model has more than 2 GiB besides its weights");
        (target.try_reserve(length as usize))
            .map_err(|_| error!(OutOfMemory, "could not allocate {length} bytes for a part of the model"))?;
        if length <= WINDOW {
            target.extend(self.peek(place)?);
            return Ok(());
        }
        let end = target.len();
        target.resize(end + length as usize, 0);
        self.file.read(place.start, &mut target[end..])
    }

    /// Adds the fields at `place` to `message`, but for those of one tag. Gives the places of their contents.
    fn merge_except(
        &mut self,
        message: &mut impl Message,
        part: Part,
        place: Range<u64>,
        tag: u32,
    ) -> Result<Vec<Range<u64>>> {
        let (mut kept, mut skipped, mut start) = (Vec::new(), Vec::new(), place.start);
        while start < place.end {
            let head_end = place.end.min(start + LONGEST_HEAD);
            let mut head = self.peek(start..head_end)?;
            let (found, wire_type) = decode_key(&mut head).map_err(undecodable)?;
            let length = match wire_type {
                WireType::Varint => decode_varint(&mut head).map(|_| 0).map_err(undecodable)?,
                WireType::LengthDelimited => decode_varint(&mut head).map_err(undecodable)?,
                WireType::ThirtyTwoBit => 4,
                WireType::SixtyFourBit => 8,
                WireType::StartGroup | WireType::EndGroup => {
                    return Err(not_a_model("it has a protobuf group"));
                }
            };
            let contents = head_end - head.len() as u64;
            let end = contents.checked_add(length).filter(|&end| end <= place.end).ok_or_else(cut_short)?;
            if (found, wire_type) == (tag, WireType::LengthDelimited) {
                self.counter.add_one()?;
                skipped.push(contents..end);
            } else {
                self.copy(start..end, &mut kept)?;
            }
            start = end;
        }
        self.counter.merge(message, part, kept.into()).map(|()| skipped)
    }

    fn tensor(&mut self, place: Range<u64>) -> Result<proto::Tensor> {
        let mut tensor = proto::Tensor::default();
        let raw = self.merge_except(&mut tensor, Part::Tensor, place, RAW)?.pop();
        let Some(raw) = raw.filter(|_| !tensor.is_external) else { return Ok(tensor) };
        let length = raw.end - raw.start;
        if length < LARGE as u64 {
            let mut bytes = Vec::new();
            self.copy(raw, &mut bytes)?;
            tensor.raw = Some(bytes.into());
        } else {
            let entries = [
                ("location", OWN_FILE.into()),
                ("offset", raw.start.to_string()),
                ("length", length.to_string()),
            ];
            tensor.external = entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
            tensor.is_external = true;
        }
        Ok(tensor)
    }
}
