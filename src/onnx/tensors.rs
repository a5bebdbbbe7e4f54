//! Element types and tensors as a model stores them: raw, in typed fields, or in another file.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use prost::bytes::Bytes;
use rustc_hash::FxHashMap;

use super::call::Context;
use super::proto;
use crate::device::{FileMemory, Memory};
use crate::error::{Result, bail, ensure, error};
use crate::files::FileKind;
use crate::fork::Mutex;
use crate::graph::Node;
use crate::tensor::{DType, Shape, Tensor, byte_count};

/// A tensor of this many bytes is left in its file until it is needed.
pub const LARGE: usize = 64 << 10;
/// The location of external data that is in the model's own file.
pub const OWN_FILE: &str = "";
/// The maximum number of files that a graph holds open. Some models have a file for each tensor.
const OPEN_FILES: usize = 16;

/// The files that a model's tensors are in.
pub struct Files<'a> {
    /// The model's folder, if it came from a file.
    folder: Option<&'a Path>,
    /// By location.
    open: RefCell<BTreeMap<String, FileMemory>>,
}

/// The tensors that have been decoded, by their addresses in the model. All versions of its graph share them.
#[derive(Default)]
pub struct Decoded(Mutex<FxHashMap<usize, Tensor>>);

impl Decoded {
    pub fn get(&self, stored: &proto::Tensor, files: &Files<'_>) -> Result<Tensor> {
        let address = std::ptr::from_ref(stored).addr();
        let known = self.0.lock().get(&address).cloned();
        let tensor = known.map_or_else(|| decode(stored, files), Ok)?;
        Ok(self.0.lock().entry(address).or_insert(tensor).clone())
    }

    /// Frees the data of the tensors that are decoded, and has the rest of `graph` let go of the file's bytes.
    pub fn release(&self, graph: &mut proto::Graph) {
        let copy = |bytes: &mut Bytes| *bytes = Bytes::copy_from_slice(bytes);
        let release =
            |stored: &mut proto::Tensor| match self.0.lock().contains_key(&std::ptr::from_ref(stored).addr())
            {
                true => {
                    let proto::Tensor { name, element_type, shape, .. } = std::mem::take(stored);
                    *stored = proto::Tensor { name, element_type, shape, ..Default::default() };
                }
                false => stored.raw.iter_mut().for_each(copy),
            };
        graph.value_info.clear();
        graph.initializers.iter_mut().for_each(release);
        for attribute in graph.nodes.iter_mut().flat_map(|node| &mut node.attributes) {
            attribute.texts.iter_mut().chain([&mut attribute.text]).for_each(copy);
            attribute.tensor.as_deref_mut().into_iter().for_each(release);
            attribute.graph.as_deref_mut().into_iter().for_each(|body| self.release(body));
        }
    }
}

/// The element type that ONNX gives this number.
pub fn element_type(code: i64) -> Result<DType> {
    let name = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        4 => return Ok(DType::U16),
        5 => return Ok(DType::I16),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        12 => return Ok(DType::U32),
        13 => return Ok(DType::U64),
        16 => return Ok(DType::BF16),
        ..=0 => bail!(Format, "the element type is missing"),
        8 => "string",
        14 | 15 => "complex",
        17..=20 | 24 => "8-bit float",
        21 | 22 => "4-bit integer",
        23 => "4-bit float",
        25 | 26 => "2-bit integer",
        _ => "unknown",
    };
    bail!(Unsupported, "the element type {code} ({name})")
}

/// The type that holds the elements of a 4-bit type, if the number is that of one.
pub fn nibble_type(code: i64) -> Option<DType> {
    [(21, DType::U8), (22, DType::I8)].into_iter().find(|it| it.0 == code).map(|it| it.1)
}

/// An initializer as a node. One of a 4-bit type stays packed, and the node unpacks it to bytes.
pub fn constant<'g>(context: &Context<'_, 'g>, stored: &proto::Tensor) -> Result<Node<'g>> {
    let node = context.graph.tensor(&context.decoded.get(stored, context.files)?)?;
    let Some(dtype) = nibble_type(stored.element_type) else { return Ok(node) };
    let shape = Shape::from(&stored.shape[..]);
    let codes = node.unpack(4)?.slice(0, ..shape.elements()).reshape(shape);
    let codes = if dtype == DType::I8 { codes.cast(dtype) << 4 >> 4 } else { codes };
    context.nibbles.borrow_mut().insert(codes.id);
    Ok(codes)
}

/// Reads a tensor. That of a 4-bit type is a vector of its bytes.
///
/// Nothing is allocated until the data is known to be as large as the shape says.
fn decode(stored: &proto::Tensor, files: &Files<'_>) -> Result<Tensor> {
    let is_packed = nibble_type(stored.element_type).is_some();
    let dtype = if is_packed { DType::U8 } else { element_type(stored.element_type)? };
    let damaged = || error!(Format, "a tensor cannot have the shape {:?}", stored.shape);
    let shape = stored.shape.iter().map(|&size| usize::try_from(size).map_err(|_| damaged()));
    let shape = shape.collect::<Result<Vec<_>>>()?;
    let length = byte_count(dtype, &shape).map_err(|_| damaged())?;
    let (shape, length) =
        if is_packed { (vec![length.div_ceil(2)], length.div_ceil(2)) } else { (shape, length) };
    if stored.is_external {
        let (data, stays_open) = files.find(stored, length as u64)?;
        // Truth values have to be checked.
        if stays_open && length >= LARGE && dtype != DType::Bool {
            return Ok(Tensor::from_memory(dtype, &shape, Memory::File(data)));
        }
        return Tensor::build(dtype, &shape, |bytes| data.read(0, bytes));
    }
    if let Some(raw) = stored.raw.as_ref().filter(|raw| !raw.is_empty()) {
        return Tensor::from_bytes(dtype, &shape, raw);
    }
    if dtype == DType::Bool {
        let truths: Vec<u8> = stored.integers.iter().map(|&field| u8::from(field != 0)).collect();
        return Tensor::from_bytes(dtype, &shape, &truths);
    }
    let (fields, width): (&[u8], _) = match dtype {
        DType::F32 => (bytemuck::cast_slice(&stored.floats), 4),
        DType::F64 => (bytemuck::cast_slice(&stored.doubles), 8),
        DType::I64 => (bytemuck::cast_slice(&stored.longs), 8),
        DType::U32 | DType::U64 => (bytemuck::cast_slice(&stored.unsigned), 8),
        _ => (bytemuck::cast_slice(&stored.integers), 4),
    };
    // An element that is narrower than its field is the field's low bytes.
    let bytes: Vec<u8> =
        fields.chunks_exact(width).flat_map(|field| &field[..dtype.size()]).copied().collect();
    Tensor::from_bytes(dtype, &shape, &bytes)
}

/// The locations of all of a model's external data: that of subgraphs, attributes and functions too.
pub fn locations(model: &proto::Model) -> BTreeSet<&String> {
    let mut tensors: Vec<&proto::Tensor> = Vec::new();
    let mut attributes: Vec<&proto::Attribute> = Vec::new();
    for function in &model.functions {
        attributes.extend(function.nodes.iter().flat_map(|node| &node.attributes).chain(&function.defaults));
    }
    let mut graphs = Vec::from_iter(&model.graph);
    while !(graphs.is_empty() && attributes.is_empty()) {
        for graph in graphs.drain(..) {
            tensors.extend(&graph.initializers);
            attributes.extend(graph.nodes.iter().flat_map(|node| &node.attributes));
        }
        for attribute in attributes.drain(..) {
            tensors.extend(attribute.tensor.as_deref());
            graphs.extend(attribute.graph.as_deref());
        }
    }
    let external = tensors.into_iter().filter(|tensor| tensor.is_external);
    external.filter_map(|tensor| tensor.entry("location")).filter(|&location| location != OWN_FILE).collect()
}

impl<'a> Files<'a> {
    pub fn new(folder: Option<&'a Path>, own: Option<FileMemory>) -> Self {
        Self { folder, open: RefCell::new(own.map(|file| (OWN_FILE.into(), file)).into_iter().collect()) }
    }

    /// Where a tensor's `length` bytes of external data start, and whether their file may stay open.
    fn find(&self, stored: &proto::Tensor, length: u64) -> Result<(FileMemory, bool)> {
        let number = |key: &str, default: u64| {
            let parsed = stored.entry(key).map_or(Ok(default), |text| text.parse());
            parsed.map_err(|_| error!(Format, "the {key} of its external data is not a number"))
        };
        let Some(location) = stored.entry("location") else {
            bail!(Format, "its external data has no location")
        };
        let (offset, declared) = (number("offset", 0)?, number("length", length)?);
        // As in ONNX Runtime, a length of 0 is one that is not given.
        ensure!(
            declared == length || declared == 0,
            Format,
            "it takes {length} bytes, but its data has {declared}"
        );

        let mut open = self.open.borrow_mut();
        let file = open.get(location).cloned().map_or_else(|| self.open(Path::new(location)), Ok)?;
        if open.len() < OPEN_FILES {
            open.insert(location.clone(), file.clone());
        }
        let is_there = offset.checked_add(length).is_some_and(|end| end <= file.remaining());
        ensure!(
            is_there,
            Format,
            "{location:?} has {} bytes, and so ends before the {length} at offset {offset} do",
            file.remaining()
        );
        Ok((file.skip(offset), open.contains_key(location)))
    }

    fn open(&self, location: &Path) -> Result<FileMemory> {
        // The path is judged as written, not resolved, as a cache's snapshots are links to its blobs.
        let is_inside =
            location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_inside, Format, "its external data {location:?} is outside the model's folder");
        let Some(folder) = self.folder else {
            bail!(Input, "its data is in the file {location:?}: load the model by its path, not from bytes")
        };
        let path = folder.join(location);
        let unreadable = |why| error!(Io, "cannot read its external data {path:?}: {why}").with_source(why);
        ensure!(
            path.metadata().map_err(unreadable)?.is_file(),
            Format,
            "its external data {path:?} is not a file"
        );
        // Weights can be any bytes, so a small tensor would be read from the text of these.
        if let Some(kind @ (FileKind::LfsPointer | FileKind::Html)) = FileKind::of_file(&path) {
            bail!(Format, "its external data {path:?} holds no weights: {kind}");
        }
        FileMemory::open(&path).map_err(unreadable)
    }
}
