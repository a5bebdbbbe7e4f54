//! Tells from its first bytes what a file is, so that an error can say so. Readers are never chosen by it.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// How many bytes are looked at.
const START: usize = 256;

/// What people give by mistake in place of a model or a tensor file. It prints as a sentence.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FileKind {
    Empty,
    LfsPointer,
    Html,
    Text,
    Gzip,
    Zip,
    Gguf,
    Npy,
    Safetensors,
    SavedProgram,
}

impl FileKind {
    pub fn of_bytes(bytes: &[u8]) -> Option<Self> {
        let start = &bytes[..bytes.len().min(START)];
        let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
        let text = text.to_ascii_lowercase();
        let is_text = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
        Some(match start {
            [] => Self::Empty,
            // A length of 64 bits, and then JSON. Its low bytes may look like any of the signatures below.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::Safetensors,
            [0x1f, 0x8b, ..] => Self::Gzip,
            _ if start.starts_with(b"PK\x03\x04") => Self::Zip,
            _ if start.starts_with(b"GGUF") => Self::Gguf,
            _ if start.starts_with(b"\x93NUMPY") => Self::Npy,
            _ if start.starts_with(b"\x89FGP") => Self::SavedProgram,
            _ if text.starts_with(b"version https://git-lfs") => Self::LfsPointer,
            _ if text.starts_with(b"<!doctype html") || text.starts_with(b"<html") => Self::Html,
            // Fewer bytes may be the start of anything.
            _ if text.len() >= 8 && text.iter().all(is_text) => Self::Text,
            _ => return None,
        })
    }

    /// Only a regular file has a kind, as a pipe cannot be read twice.
    pub fn of_file(path: &Path) -> Option<Self> {
        let mut start = Vec::new();
        let file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
        file.take(START as u64).read_to_end(&mut start).ok().and_then(|_| Self::of_bytes(&start))
    }
}

impl fmt::Display for FileKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Empty => "it is empty",
            Self::LfsPointer => "it is a Git LFS pointer; fetch the file itself with `git lfs pull`",
            Self::Html => "it is an HTML page; download the file itself, not the page that shows it",
            Self::Text => "it is a text file",
            Self::Gzip => "it is compressed with gzip; unpack it first",
            Self::Zip => "it is a ZIP archive, as npz files and PyTorch checkpoints are",
            Self::Gguf => "it is a GGUF file",
            Self::Npy => "it is an npy file",
            Self::Safetensors => "it is a safetensors file",
            Self::SavedProgram => {
                "it is a saved program, which `Program::load` reads, as the command does if its name ends in .fgp"
            }
        })
    }
}
