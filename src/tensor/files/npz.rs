//! NumPy's npz format: a ZIP archive with one npy file for each name.

use std::io::{Read, Seek, Write};
use std::path::Path;

use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Tensors, io_error, npy, open};
use crate::error::{Error, Result, ensure, error};

/// The most bytes that one byte of a deflate stream can stand for.
const DEFLATE_LIMIT: u64 = 1032;

const SUFFIX: &str = ".npy";

pub(super) fn read(path: &Path) -> Result<Tensors> {
    let (file, length) = open(path)?;
    let mut archive = ZipArchive::new(file).map_err(zip_error)?;
    // Entries that shared their data could make a small file fill any memory.
    let (count, mut unclaimed) = (archive.len(), length);
    let read_entry = |number| {
        let mut entry = archive.by_index(number).map_err(zip_error)?;
        let name = entry.name().map_err(zip_error)?.into_owned();
        let name = name.strip_suffix(SUFFIX).unwrap_or(&name).to_owned();
        let (size, stored) = (entry.size(), entry.compressed_size());
        let growth = if entry.compression() == CompressionMethod::Stored { 1 } else { DEFLATE_LIMIT };
        let is_there = stored <= unclaimed && size <= stored.saturating_mul(growth);
        ensure!(is_there, Format, "{name:?} claims {size} bytes, which the file cannot hold");
        unclaimed -= stored;
        let tensor = npy::read(&mut entry, size).and_then(|tensor| {
            // Reaching the entry's end is what checks its checksum.
            ensure!(entry.read(&mut [0]).map_err(io_error)? == 0, Format, "it is longer than it claims");
            Ok(tensor)
        });
        tensor.map_err(|error| error.within(format_args!("{name:?}"))).map(|tensor| (name, tensor))
    };
    (0..count).map(read_entry).collect()
}

pub(super) fn write(tensors: &Tensors, file: &mut (impl Write + Seek)) -> Result<()> {
    let mut archive = ZipWriter::new(file);
    // NumPy also writes every entry as ZIP64.
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, tensor) in tensors.iter() {
        // Python cuts an entry's name at a NUL.
        let fits = !name.contains('\0') && name.len() + SUFFIX.len() <= u16::MAX.into();
        ensure!(fits, Input, "an npz file cannot hold the name {name:?}; a safetensors file can");
        archive.start_file(format!("{name}{SUFFIX}"), options).map_err(zip_error)?;
        npy::write(tensor, &mut archive)?;
    }
    archive.finish().map(drop).map_err(zip_error)
}

fn zip_error(error: ZipError) -> Error {
    match error {
        // A damaged offset makes the reader seek to a place that no file has.
        ZipError::Io(error) if error.kind() != std::io::ErrorKind::InvalidInput => io_error(error),
        error => error!(Format, "it is not a readable npz archive: {error}"),
    }
}
