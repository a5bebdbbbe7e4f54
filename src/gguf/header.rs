//! The header of a GGUF file: its metadata, and where each tensor is. Each count is checked before anything is allocated.

use std::collections::BTreeMap;

use crate::device::FileMemory;
use crate::error::{Result, bail, ensure, error};
use crate::files::FileKind;

/// The most values in all the metadata, lists' items included, and the most bytes of one text.
const MAX_VALUES: u64 = 1 << 22;
const MAX_TEXT_BYTES: u64 = 1 << 26;
const MAX_TENSORS: u64 = 1 << 20;
const MAX_AXES: u64 = 8;
const MAX_LIST_DEPTH: usize = 4;
/// The header is read this many bytes at a time.
const CHUNK: u64 = 64 << 10;

/// A value of a [GGUF file](super::Gguf)'s metadata.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Metadata {
    /// A truth value.
    Bool(bool),
    /// An integer of any width. An unsigned one above `i64::MAX` is given as that.
    Integer(i64),
    /// An `f32` or an `f64`.
    Float(f64),
    /// Text, with U+FFFD in place of any bytes that are not UTF-8.
    Text(String),
    /// Values of one kind.
    List(Vec<Metadata>),
}

impl Metadata {
    /// The value, if it is an integer.
    pub fn as_integer(&self) -> Option<i64> {
        if let Self::Integer(value) = *self { Some(value) } else { None }
    }

    /// The value, if it is a number.
    pub fn as_float(&self) -> Option<f64> {
        if let Self::Float(value) = *self { Some(value) } else { self.as_integer().map(|value| value as f64) }
    }

    /// The value, if it is text.
    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// The values, if it is a list.
    pub fn as_list(&self) -> Option<&[Self]> {
        if let Self::List(items) = self { Some(items) } else { None }
    }
}

pub(super) struct Entry {
    /// In row-major order, which is the reverse of the file's.
    pub shape: Vec<usize>,
    pub kind: u32,
    /// From the start of the data.
    pub offset: u64,
}

pub(super) struct Header {
    pub metadata: BTreeMap<String, Metadata>,
    pub entries: BTreeMap<String, Entry>,
    /// Where the tensors' data starts.
    pub data: u64,
}

pub(super) fn read(file: &FileMemory) -> Result<Header> {
    let mut reader = Reader { file, buffer: Vec::new(), start: 0, position: 0, values_left: MAX_VALUES };
    let first = reader.bytes(file.remaining().min(1024))?;
    if !first.starts_with(b"GGUF") {
        let kind =
            FileKind::of_bytes(first).map_or("it does not start as one does".into(), |kind| kind.to_string());
        bail!(Format, "not a GGUF file: {kind}");
    }
    reader.position = 4;
    match reader.unsigned(4)? {
        2 | 3 => {}
        version if version.trailing_zeros() >= 24 && version != 0 => {
            bail!(Unsupported, "a big-endian GGUF file")
        }
        version => bail!(Unsupported, "GGUF version {version}"),
    }
    let (tensors, keys) = (reader.unsigned(8)?, reader.unsigned(8)?);
    ensure!(tensors <= MAX_TENSORS, Limit, "it has {tensors} tensors, and the most is {MAX_TENSORS}");

    let (mut metadata, mut entries) = (BTreeMap::new(), BTreeMap::new());
    for _ in 0..reader.admit(keys)? {
        let (key, kind) = (reader.text()?, reader.unsigned(4)?);
        let value = reader.value(kind, 0).map_err(|error| error.within(format_args!("the key {key:?}")))?;
        ensure!(metadata.insert(key.clone(), value).is_none(), Format, "it has the key {key:?} twice");
    }
    for _ in 0..tensors {
        let (name, rank) = (reader.text()?, reader.unsigned(4)?);
        ensure!(rank <= MAX_AXES, Limit, "the tensor {name:?} has {rank} axes, and the most is {MAX_AXES}");
        let sizes = (0..rank).map(|_| reader.unsigned(8).map(|size| size.try_into().unwrap_or(usize::MAX)));
        let shape = sizes.collect::<Result<Vec<usize>>>()?.into_iter().rev().collect();
        let entry = Entry { shape, kind: reader.unsigned(4)? as u32, offset: reader.unsigned(8)? };
        ensure!(entries.insert(name.clone(), entry).is_none(), Format, "it has the tensor {name:?} twice");
    }
    let alignment = metadata
        .get("general.alignment")
        .map_or(Some(32), Metadata::as_integer)
        .filter(|it| (1..=1 << 30).contains(it));
    let alignment = alignment.ok_or_else(|| error!(Format, "its general.alignment is not a size"))?;
    Ok(Header { metadata, entries, data: reader.position.next_multiple_of(alignment as u64) })
}

struct Reader<'a> {
    file: &'a FileMemory,
    /// The file's bytes from `start` on.
    buffer: Vec<u8>,
    start: u64,
    position: u64,
    values_left: u64,
}

impl Reader<'_> {
    fn bytes(&mut self, count: u64) -> Result<&[u8]> {
        let left = self.file.remaining() - self.position;
        ensure!(count <= left, Format, "the file is cut short: it ends within its header");
        if self.position + count > self.start + self.buffer.len() as u64 {
            (self.start, self.buffer) = (self.position, vec![0; count.max(CHUNK).min(left) as usize]);
            self.file.read(self.start, &mut self.buffer)?;
        }
        let at = (self.position - self.start) as usize;
        self.position += count;
        Ok(&self.buffer[at..][..count as usize])
    }

    /// A little-endian integer of this many bytes.
    fn unsigned(&mut self, size: u64) -> Result<u64> {
        Ok(self.bytes(size)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn text(&mut self) -> Result<String> {
        let length = self.unsigned(8)?;
        ensure!(
            length <= MAX_TEXT_BYTES,
            Limit,
            "a text has {length} bytes, and the most is {MAX_TEXT_BYTES}"
        );
        Ok(String::from_utf8_lossy(self.bytes(length)?).into_owned())
    }

    /// Counts so many more values.
    fn admit(&mut self, count: u64) -> Result<u64> {
        ensure!(count <= self.values_left, Limit, "the metadata has more than {MAX_VALUES} values");
        self.values_left -= count;
        Ok(count)
    }

    fn value(&mut self, kind: u64, depth: usize) -> Result<Metadata> {
        let mut integer = |size: u64, is_signed: bool| {
            let (bits, spare) = (self.unsigned(size)?, 64 - 8 * size);
            Ok(Metadata::Integer(if is_signed {
                (bits << spare) as i64 >> spare
            } else {
                bits.try_into().unwrap_or(i64::MAX)
            }))
        };
        match kind {
            0..=5 => integer(1 << (kind / 2), kind % 2 == 1),
            10 | 11 => integer(8, kind == 11),
            6 => Ok(Metadata::Float(f32::from_bits(self.unsigned(4)? as u32).into())),
            12 => Ok(Metadata::Float(f64::from_bits(self.unsigned(8)?))),
            7 => Ok(Metadata::Bool(self.unsigned(1)? != 0)),
            8 => self.text().map(Metadata::Text),
            9 => {
                ensure!(depth < MAX_LIST_DEPTH, Limit, "lists are nested more than {MAX_LIST_DEPTH} deep");
                let (kind, count) = (self.unsigned(4)?, self.unsigned(8)?);
                (0..self.admit(count)?)
                    .map(|_| self.value(kind, depth + 1))
                    .collect::<Result<_>>()
                    .map(Metadata::List)
            }
            _ => bail!(Format, "a value has the unknown type {kind}"),
        }
    }
}
