//! NumPy's npy format: a Python dictionary with the type and the shape, and then the elements.

use std::io::{Read, Write};

use super::{check_rank, io_error, read_elements};
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, Tensor, with_element};

const MAGIC: &[u8; 6] = b"\x93NUMPY";

/// The longest header that is read. That of an array of numbers is a few hundred bytes at most.
const MAX_HEADER: usize = 1 << 16;

const TYPES: [(&str, DType); 13] = [
    ("b1", DType::Bool),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("f2", DType::F16),
    ("V2", DType::BF16),
    ("f4", DType::F32),
    ("f8", DType::F64),
];

/// Reads an npy file that is `length` bytes long.
pub(super) fn read(reader: &mut impl Read, length: u64) -> Result<Tensor> {
    let mut reader = reader.take(length);
    let mut start = [0; 8];
    reader.read_exact(&mut start).map_err(io_error)?;
    ensure!(start.starts_with(MAGIC), Format, "it is not in NumPy's npy format");
    let mut header_length = [0; 4];
    let width = match start[MAGIC.len()] {
        1 => 2,
        2 | 3 => 4,
        version => bail!(Format, "version {version} of the npy format is unknown"),
    };
    reader.read_exact(&mut header_length[..width]).map_err(io_error)?;
    let header_length = u32::from_le_bytes(header_length) as usize;
    ensure!(header_length <= MAX_HEADER, Format, "the npy header claims to be {header_length} bytes long");
    let mut text = vec![0; header_length];
    reader.read_exact(&mut text).map_err(io_error)?;

    let text = String::from_utf8_lossy(&text);
    let Some(Header { descr, is_fortran, mut shape }) = Header::parse(&text) else {
        bail!(
            Format,
            "the npy header does not describe an array of numbers: {:.120}",
            text.escape_debug().to_string()
        )
    };
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let Some(&(_, dtype)) = TYPES.iter().find(|(known, _)| *known == code) else {
        bail!(Format, "NumPy's type {descr:?} is not a bool, an integer or a float of up to 64 bits")
    };
    if is_fortran {
        shape.reverse();
    }
    let rest = reader.limit();
    let stored = read_elements(&mut reader, rest, dtype, &shape, descr.starts_with('>'))?;
    if !is_fortran {
        return Ok(stored);
    }
    shape.reverse();
    Tensor::build(dtype, &shape, |bytes| {
        with_element!(dtype, T => {
            for (target, element) in bytes.chunks_exact_mut(size_of::<T>()).zip(stored.view::<T>()?.reversed_axes()) {
                target.copy_from_slice(bytemuck::bytes_of(element));
            }
        });
        Ok(())
    })
}

pub(super) fn write(tensor: &Tensor, writer: &mut impl Write) -> Result<()> {
    check_rank(tensor.shape())?;
    let (tensor, dtype) = (tensor.to_host()?, tensor.dtype());
    let Some((code, _)) = TYPES.iter().find(|(_, known)| *known == dtype) else {
        bail!(Unsupported, "the npy format has no {dtype}")
    };
    let order = if dtype.size() == 1 { '|' } else { '<' };
    let sizes: String = tensor.shape().iter().map(|size| format!("{size},")).collect();
    let text = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({sizes})}}");
    // Spaces and a newline bring the elements to a multiple of 64 bytes.
    let prefix = MAGIC.len() + 4;
    let length = ((prefix + text.len() + 1).next_multiple_of(64) - prefix) as u16;
    let text = format!("{text:width$}\n", width = usize::from(length) - 1);
    let pieces = [&MAGIC[..], &[1, 0], &length.to_le_bytes(), text.as_bytes(), tensor.bytes()?];
    pieces.iter().try_for_each(|piece| writer.write_all(piece)).map_err(io_error)
}

struct Header {
    descr: String,
    is_fortran: bool,
    shape: Vec<usize>,
}

impl Header {
    /// Parses the likes of `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
    fn parse(text: &str) -> Option<Self> {
        let text: String = text.replace('"', "'").split_whitespace().collect();
        let value = |key: &str| Some(text.split_once(&format!("'{key}':"))?.1);
        let descr = value("descr")?.strip_prefix('\'')?.split_once('\'')?.0.to_owned();
        let is_fortran = match value("fortran_order")?.split([',', '}']).next()? {
            "True" => true,
            "False" => false,
            _ => return None,
        };
        let sizes = value("shape")?.strip_prefix('(')?.split_once(')')?.0.split_terminator(',');
        // Python 2 wrote long integers as `3L`.
        let shape = sizes.map(|size| size.trim_end_matches('L').parse().ok()).collect::<Option<_>>()?;
        Some(Self { descr, is_fortran, shape })
    }
}
