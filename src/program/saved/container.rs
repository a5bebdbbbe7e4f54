//! The frame of a saved program: a header, an index, the bytes of tensors, and a checksum.
//!
//! The header is the same in every version, and has a checksum of its own. So a changed version or
//! length is never taken for a file that is too new or cut short.

use std::io::{self, Read, Write};

use super::schema::Index;
use crate::error::{Error, Result, bail, ensure, error};
use crate::files::FileKind;
use crate::tensor::{DType, Tensor};

/// The newest version of the format. A file that needs no feature is written in version 1, which more readers know.
const VERSION: u32 = 2;

/// As PNG's does, it changes if the file is treated as text.
const MAGIC: [u8; 8] = *b"\x89FGP\r\n\x1a\n";
const HEADER_BYTES: usize = 32;
const CHECKSUM_BYTES: usize = 4;
/// Tensors start on multiples of this many bytes, and so does the part of the file that holds them.
const ALIGNMENT: usize = 64;
const MAX_INDEX_BYTES: u64 = 1 << 30;
/// How much of a file is read at a time for its checksum.
const CHUNK_BYTES: usize = 1 << 20;

/// Where each tensor starts in the part of the file that holds them, and where that ends.
pub(super) fn layout(tensors: &[Tensor]) -> (Vec<usize>, usize) {
    let mut end = 0;
    let place = |tensor: &Tensor| {
        let start = end;
        end += tensor.byte_len().next_multiple_of(ALIGNMENT);
        start
    };
    (tensors.iter().map(place).collect(), end)
}

fn header(version: u32, file_bytes: u64, index_bytes: u64) -> Vec<u8> {
    let fields =
        [&MAGIC[..], &version.to_le_bytes(), &file_bytes.to_le_bytes(), &index_bytes.to_le_bytes()].concat();
    [&fields[..], &crc32fast::hash(&fields).to_le_bytes()].concat()
}

fn check_index(bytes: u64) -> Result<()> {
    ensure!(
        bytes <= MAX_INDEX_BYTES,
        Unsupported,
        "the program's index takes {bytes} bytes, more than 1 GiB"
    );
    Ok(())
}

/// The version, the length of the file and that of the index, if the header matches its checksum.
fn fields(start: &[u8; HEADER_BYTES]) -> Option<(u32, u64, u64)> {
    let field =
        |at: usize, bytes: usize| start[at..][..bytes].iter().rfold(0, |n, &byte| n << 8 | u64::from(byte));
    let (version, file_bytes, index_bytes) = (field(8, 4) as u32, field(12, 8), field(20, 8));
    let is_intact = start[MAGIC.len()..] == header(version, file_bytes, index_bytes)[MAGIC.len()..];
    is_intact.then_some((version, file_bytes, index_bytes))
}

/// As much of a stream as [`read`] needs to judge it: no more than its header allows for, and a byte.
pub(super) fn receive(mut stream: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.by_ref().take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
    let file_bytes = bytes.first_chunk().and_then(fields).map_or(0, |(_, file_bytes, _)| file_bytes);
    stream.take(file_bytes.saturating_sub(HEADER_BYTES as u64 - 1)).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Writes a whole file. Only one tensor at a time is brought into memory.
pub(super) fn write(file: &mut impl Write, index: &Index, tensors: &[Tensor]) -> Result<()> {
    let version = if index.features.is_empty() { 1 } else { VERSION };
    let index = &serde_json::to_vec(index).map_err(|why| error!(Internal, "{why}"))?[..];
    check_index(index.len() as u64)?;
    let length =
        (HEADER_BYTES + index.len()).next_multiple_of(ALIGNMENT) + layout(tensors).1 + CHECKSUM_BYTES;
    let mut checksum = crc32fast::Hasher::new();
    let mut write_padded = |bytes: &[u8]| {
        let padding = &[0; ALIGNMENT][..bytes.len().next_multiple_of(ALIGNMENT) - bytes.len()];
        [bytes, padding].into_iter().try_for_each(|bytes| {
            checksum.update(bytes);
            file.write_all(bytes).map_err(Error::io)
        })
    };
    write_padded(&[&header(version, length as u64, index.len() as u64)[..], index].concat())?;
    tensors.iter().try_for_each(|tensor| write_padded(tensor.to_host()?.bytes()?))?;
    file.write_all(&checksum.finalize().to_le_bytes()).map_err(Error::io)
}

/// The error for a file that starts as no saved program does.
fn foreign(start: &[u8]) -> Error {
    match FileKind::of_bytes(start) {
        Some(FileKind::SavedProgram) => {
            error!(Format, "the file has been altered, as by a transfer in text mode")
        }
        Some(kind) => error!(Format, "not a saved program: {kind}"),
        None => error!(Format, "not a saved program: it does not start as one does"),
    }
}

/// Checks a whole file, and gives its index and the part that holds the tensors. All three are bytes.
pub(super) fn read(file: &Tensor) -> Result<(Tensor, Tensor)> {
    let (length, part) = (file.byte_len(), |start, bytes| file.part(start, DType::U8, &[bytes]));
    let start = part(0, length.min(HEADER_BYTES))?.to_vec::<u8>()?;
    let is_marked = start.iter().zip(MAGIC).all(|(&found, wanted)| found == wanted);
    if !is_marked && start.first_chunk().and_then(fields).is_none() {
        return Err(foreign(&start));
    }
    let Some(start) = start.first_chunk() else {
        bail!(Format, "the file is truncated: it has {length} bytes, less than a header");
    };
    let Some((version, file_bytes, index_bytes)) = fields(start).filter(|_| is_marked) else {
        bail!(Format, "the file has been altered: its header does not match its checksum")
    };
    ensure!(
        version <= VERSION,
        Unsupported,
        "the file is too new: it is in version {version} of the format, and fusegraph {} reads up to version \
         {VERSION}. Load it with a newer release",
        env!("CARGO_PKG_VERSION")
    );
    check_index(index_bytes)?;
    ensure!(
        length as u64 >= file_bytes,
        Format,
        "the file is truncated: it has {length} of its {file_bytes} bytes"
    );
    ensure!(
        length as u64 == file_bytes,
        Format,
        "the file has been altered: it goes on past its {file_bytes} bytes"
    );

    let (end, mut checksum) = (length - CHECKSUM_BYTES, crc32fast::Hasher::new());
    for start in (0..end).step_by(CHUNK_BYTES) {
        checksum.update(part(start, CHUNK_BYTES.min(end - start))?.to_host()?.bytes()?);
    }
    let is_intact = part(end, CHECKSUM_BYTES)?.to_vec::<u8>()? == checksum.finalize().to_le_bytes();
    ensure!(is_intact, Format, "the file has been altered: its contents do not match their checksum");

    let index_bytes = index_bytes as usize;
    let data = (HEADER_BYTES + index_bytes).next_multiple_of(ALIGNMENT);
    ensure!(version > 0 && data <= end, Format, "the file is malformed: its header does not describe it");
    Ok((part(HEADER_BYTES, index_bytes)?.to_host()?, part(data, end - data)?))
}
