//! Tensor files: NumPy's npy and npz, and safetensors.
//!
//! A reader checks each size in a file against the bytes that are really there before it allocates,
//! and reads elements straight into their tensor.

mod npy;
mod npz;
mod safetensors;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use super::{DType, Tensor, byte_count};
use crate::error::{Error, ErrorKind, Result, bail, ensure, error};
use crate::files::{FileKind, replace};

/// The most axes of a tensor in a file, which is NumPy's limit.
const MAX_AXES: usize = 64;

/// Tensors by name, as an npz or a safetensors file holds them.
///
/// ```
/// # use fusegraph::{Tensor, Tensors};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("weights.safetensors");
/// Tensors::from_iter([("bias", Tensor::scalar(0.5_f32))]).save(&path)?;
/// assert_eq!(Tensors::load(&path)?.get("bias")?.item::<f32>()?, 0.5);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Tensors(BTreeMap<String, Tensor>);

impl Tensors {
    /// Reads an `.npz` file, a `.safetensors` file, or the `.json` index of a sharded one.
    ///
    /// An npz file's arrays of strings and of Python objects are left out, with a warning through `tracing`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        match extension(path).as_str() {
            "npz" => npz::read(path).map_err(|error| unreadable(path, FileKind::Zip, error)),
            "safetensors" => {
                safetensors::read(path).map_err(|error| unreadable(path, FileKind::Safetensors, error))
            }
            "json" => safetensors::read_shards(path).map_err(|error| unreadable(path, FileKind::Text, error)),
            _ => bail!(
                Input,
                "{}: named tensors are read from .npz, .safetensors or .safetensors.index.json",
                path.display()
            ),
        }
    }

    /// The files that [`load`](Self::load) reads: `path` and, if that is an index, its shards.
    pub fn files(path: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let path = path.as_ref();
        let mut files = BTreeSet::from([path.to_owned()]);
        if extension(path) == "json" {
            let shards =
                safetensors::shards(path).map_err(|error| unreadable(path, FileKind::Text, error))?;
            files.extend(shards.into_values());
        }
        Ok(files.into_iter().collect())
    }

    /// Writes an `.npz` or a `.safetensors` file. On failure, a file that was there stays as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        match extension(path).as_str() {
            "npz" => replace(path, |file| npz::write(self, file)),
            "safetensors" => replace(path, |file| safetensors::write(self, file)),
            _ => bail!(Input, "{}: named tensors are written to .npz or .safetensors", path.display()),
        }
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.0.get(name).ok_or_else(|| {
            let some: Vec<_> = self.0.keys().take(5).collect();
            error!(Input, "no tensor is named {name:?}: there are {}, starting with {some:?}", self.0.len())
        })
    }

    /// Each name with its tensor, sorted by name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }
}

impl<N: Into<String>> FromIterator<(N, Tensor)> for Tensors {
    /// Of tensors with equal names, the last is kept.
    fn from_iter<I: IntoIterator<Item = (N, Tensor)>>(tensors: I) -> Self {
        Self(tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect())
    }
}

impl Tensor {
    /// Reads an npy file. Of several arrays in one file it reads the first, as NumPy does, with a warning.
    ///
    /// NumPy has no bfloat16 of its own. As in `ml_dtypes`, the raw two-byte type `V2` stands for it.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = open(path).and_then(|(mut file, length)| npy::read_file(&mut file, length));
        read.map_err(|error| unreadable(path, FileKind::Npy, error))
    }

    /// Writes an npy file. On failure, a file that was there stays as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        replace(path.as_ref(), |file| npy::write(self, file))
    }
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Opens a file, and gives its length.
fn open(path: &Path) -> Result<(BufReader<File>, u64)> {
    // Opening a pipe would wait for its writer.
    ensure!(fs::metadata(path).map_err(Error::io)?.is_file(), Io, "it is not a regular file");
    let file = File::open(path).map_err(Error::io)?;
    let length = file.metadata().map_err(io_error)?.len();
    Ok((BufReader::new(file), length))
}

/// Puts an error down to `path`. If the file is not of the kind `wanted`, it says what the file is instead.
fn unreadable(path: &Path, wanted: FileKind, error: Error) -> Error {
    let format = match wanted {
        FileKind::Npy => "an npy file",
        FileKind::Zip => "an npz file",
        FileKind::Safetensors => "a safetensors file",
        _ => "an index of shards",
    };
    match FileKind::of_file(path).filter(|&kind| kind != wanted && error.kind() == ErrorKind::Format) {
        Some(kind) => error!(Format, "{}: not {format}: {kind}", path.display()),
        None => error.within(path.display()),
    }
}

/// What the operating system reports is an I/O error. The rest comes from decoding what it gave.
fn io_error(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => error!(Format, "the file is cut short").with_source(error),
        _ if error.raw_os_error().is_none() => {
            error!(Format, "the file cannot be decoded: {error}").with_source(error)
        }
        _ => Error::io(error),
    }
}

fn check_rank(shape: &[usize]) -> Result<()> {
    ensure!(shape.len() <= MAX_AXES, Unsupported, "a tensor has {} axes, more than {MAX_AXES}", shape.len());
    Ok(())
}

/// Reads a tensor whose elements must take exactly `length` bytes, each reversed if `swap` is set.
fn read_elements(
    reader: &mut impl Read,
    length: u64,
    dtype: DType,
    shape: &[usize],
    swap: bool,
) -> Result<Tensor> {
    check_rank(shape)?;
    let fits = byte_count(dtype, shape).is_ok_and(|bytes| bytes as u64 == length);
    ensure!(fits, Format, "{length} bytes of data do not match {dtype}{shape:?}");
    Tensor::build(dtype, shape, |bytes| {
        reader.read_exact(bytes).map_err(io_error)?;
        if swap {
            bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        Ok(())
    })
}
