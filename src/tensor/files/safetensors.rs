//! The safetensors format: a JSON header and then every tensor's elements, in one file or in shards.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::path::{Component, Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::{Tensors, check_rank, io_error, open, read_elements, unreadable};
use crate::error::{Error, Result, bail, ensure, error};
use crate::files::FileKind;
use crate::tensor::DType;

/// The format's own limit on the header's length. An index of shards is held to it too.
const MAX_HEADER: u64 = 100_000_000;

const TYPES: [(Dtype, DType); 13] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
];

pub(super) fn read(path: &Path) -> Result<Tensors> {
    let (mut file, length) = open(path)?;
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).map_err(io_error)?;
    let (header_length, rest) = (u64::from_le_bytes(prefix), length.saturating_sub(8));
    ensure!(header_length <= rest.min(MAX_HEADER), Format, "it is cut short, or not a safetensors file");
    // Parsing also checks that the tensors follow one another with no gap.
    let metadata: Metadata =
        serde_json::from_reader((&mut file).take(header_length)).map_err(header_error)?;
    let (claimed, found) = (metadata.data_len() as u64, rest - header_length);
    ensure!(claimed == found, Format, "the header describes {claimed} bytes of data, but there are {found}");

    let mut entries = Vec::from_iter(metadata.tensors());
    entries.sort_by_key(|(_, info)| info.data_offsets);
    let read_entry = |(name, info): (String, &TensorInfo)| {
        let Some(&(_, dtype)) = TYPES.iter().find(|(known, _)| *known == info.dtype) else {
            bail!(Unsupported, "{name:?} is of the unsupported type {}", info.dtype)
        };
        let (start, end) = info.data_offsets;
        Ok((name, read_elements(&mut file, (end - start) as u64, dtype, &info.shape, false)?))
    };
    entries.into_iter().map(read_entry).collect()
}

/// The path of the shard that an index gives for each tensor.
pub(super) fn shards(index: &Path) -> Result<BTreeMap<String, PathBuf>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }
    let (file, length) = open(index)?;
    ensure!(length <= MAX_HEADER, Unsupported, "it has more than {MAX_HEADER} bytes");
    let Index { weight_map } = serde_json::from_reader(file).map_err(|why| {
        error!(Format, "it has no \"weight_map\" from names to files: {why}").with_source(why)
    })?;
    let locate = |(name, file): (String, PathBuf)| {
        // With one spelling for each shard, it is read once.
        let parts = file.components().filter(|part| *part != Component::CurDir);
        let stays_inside = parts.clone().all(|part| matches!(part, Component::Normal(_)));
        ensure!(stays_inside, Format, "the shard {file:?} is outside the index's folder");
        Ok((name, index.with_file_name(parts.collect::<PathBuf>())))
    };
    weight_map.into_iter().map(locate).collect()
}

/// Reads the tensors that an index lists, each from its shard.
pub(super) fn read_shards(index: &Path) -> Result<Tensors> {
    let mut loaded = BTreeMap::new();
    let find = |(name, file): (String, PathBuf)| {
        if !loaded.contains_key(&file) {
            let shard = read(&file).map_err(|error| unreadable(&file, FileKind::Safetensors, error))?;
            loaded.insert(file.clone(), shard);
        }
        let tensor = loaded[&file]
            .get(&name)
            .map_err(|_| error!(Format, "{} does not hold {name:?}", file.display()))?;
        Ok((name, tensor.clone()))
    };
    shards(index)?.into_iter().map(find).collect()
}

pub(super) fn write(tensors: &Tensors, file: &mut impl Write) -> Result<()> {
    // With the widest types first, every tensor is aligned for those who map the file.
    let mut entries = Vec::from_iter(tensors.iter());
    entries.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let (mut infos, mut end) = (Vec::new(), 0);
    for &(name, tensor) in &entries {
        check_rank(tensor.shape())?;
        ensure!(name != "__metadata__", Input, "the safetensors format reserves the name {name:?}");
        let Some(&(dtype, _)) = TYPES.iter().find(|(_, known)| *known == tensor.dtype()) else {
            bail!(Unsupported, "the safetensors format has no {}", tensor.dtype())
        };
        let start = end;
        end += tensor.byte_len();
        infos.push((
            name.to_owned(),
            TensorInfo { dtype, shape: tensor.shape().into(), data_offsets: (start, end) },
        ));
    }
    let mut header =
        serde_json::to_vec(&Metadata::new(None, infos).map_err(header_error)?).map_err(header_error)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    ensure!(
        header.len() as u64 <= MAX_HEADER,
        Unsupported,
        "the list of tensors has more than {MAX_HEADER} bytes"
    );
    file.write_all(&(header.len() as u64).to_le_bytes()).map_err(io_error)?;
    file.write_all(&header).map_err(io_error)?;
    entries.iter().try_for_each(|(_, tensor)| file.write_all(tensor.to_host()?.bytes()?).map_err(io_error))
}

fn header_error(why: impl std::error::Error + Send + Sync + 'static) -> Error {
    error!(Format, "the list of tensors is not valid: {why}").with_source(why)
}
