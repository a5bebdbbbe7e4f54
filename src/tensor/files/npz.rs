//! NumPy's npz format: a ZIP archive with one npy file for each name.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Tensors, io_error, npy, open};
use crate::error::{Error, Result, bail, ensure, error};
use crate::tensor::Tensor;

/// The most bytes that one byte of a deflate stream can stand for.
const DEFLATE_LIMIT: u64 = 1032;

const SUFFIX: &str = ".npy";

pub(super) fn read(path: &Path) -> Result<Tensors> {
    let (file, length) = open(path)?;
    let mut archive = ZipArchive::new(file).map_err(zip_error)?;
    // Entries that shared their data could make a small file fill any memory.
    let (mut tensors, mut unclaimed) = (Vec::new(), length);
    for number in 0..archive.len() {
        let mut entry = archive.by_index(number).map_err(zip_error)?;
        let name = entry.name().map_err(zip_error)?.into_owned();
        let (size, stored) = (entry.size(), entry.compressed_size());
        if entry.is_dir() && size == 0 {
            continue;
        }
        let name = name.strip_suffix(SUFFIX).unwrap_or(&name);
        let growth = match entry.compression() {
            CompressionMethod::Stored => 1,
            CompressionMethod::Deflated => DEFLATE_LIMIT,
            _ => bail!(
                Format,
                "{name:?} is compressed, but not with deflate: write it with np.savez_compressed"
            ),
        };
        let is_there = stored <= unclaimed && size <= stored.saturating_mul(growth);
        ensure!(is_there, Format, "{name:?} claims {size} bytes, which the file cannot hold");
        unclaimed -= stored;
        match read_entry(&mut entry, size).map_err(|error| error.within(format_args!("{name:?}")))? {
            Some(tensor) => tensors.push((name.to_owned(), tensor)),
            None => tracing::warn!("{path:?}: {name:?} is left out, as it holds strings or Python objects"),
        }
    }
    Ok(tensors.into_iter().collect())
}

/// The array in an entry of `size` bytes, unless it holds strings or objects.
fn read_entry(entry: &mut impl Read, size: u64) -> Result<Option<Tensor>> {
    let mut contents = entry.take(size);
    let header = npy::Header::read(&mut contents)?;
    if header.holds_objects() {
        return Ok(None);
    }
    let tensor = header.read_elements(&mut contents)?;
    // Reaching the entry's end is what checks its checksum.
    ensure!(entry.read(&mut [0]).map_err(io_error)? == 0, Format, "it is longer than it claims");
    Ok(Some(tensor))
}

pub(super) fn write(tensors: &Tensors, file: &mut (impl Write + Seek)) -> Result<()> {
    let mut file = DeferErrors { file, position: 0, length: 0, result: Ok(()) };
    let mut archive = ZipWriter::new(&mut file);
    // NumPy also writes every entry as ZIP64.
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, tensor) in tensors.iter() {
        // Python cuts an entry's name at a NUL.
        let fits = !name.contains('\0') && name.len() + SUFFIX.len() <= u16::MAX.into();
        ensure!(fits, Input, "an npz file cannot hold the name {name:?}; a safetensors file can");
        archive.start_file(format!("{name}{SUFFIX}"), options).map_err(zip_error)?;
        npy::write(tensor, &mut archive)?;
    }
    archive.finish().map_err(zip_error)?;
    file.result.map_err(io_error)
}

/// A new file that keeps its first error to itself, and from then on only counts bytes.
///
/// A `ZipWriter` that has met an error writes again when it is dropped, and prints that failure.
struct DeferErrors<W> {
    file: W,
    position: u64,
    length: u64,
    result: io::Result<()>,
}

impl<W> DeferErrors<W> {
    fn attempt(&mut self, step: impl FnOnce(&mut W) -> io::Result<()>) {
        if self.result.is_ok() {
            self.result = step(&mut self.file);
        }
    }
}

impl<W: Write> Write for DeferErrors<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|file| file.write_all(bytes));
        self.position += bytes.len() as u64;
        self.length = self.length.max(self.position);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(W::flush);
        Ok(())
    }
}

impl<W: Seek> Seek for DeferErrors<W> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.attempt(|file| file.seek(to).map(drop));
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(step) => self.position.saturating_add_signed(step),
            SeekFrom::End(step) => self.length.saturating_add_signed(step),
        };
        Ok(self.position)
    }
}

fn zip_error(error: ZipError) -> Error {
    match error {
        // A damaged offset makes the reader seek to a place that no file has.
        ZipError::Io(error) if error.kind() != io::ErrorKind::InvalidInput => io_error(error),
        error => error!(Format, "it is not a readable npz archive: {error}").with_source(error),
    }
}
