//! NumPy's npy format: a Python dictionary with the type and the shape, and then the elements.

use std::fs::File;
use std::io::{BufReader, Read, Take, Write};

use super::{check_rank, io_error, read_elements};
use crate::error::{Result, bail, ensure, error};
use crate::tensor::{DType, Tensor, byte_count, with_element};

const MAGIC: &[u8; 6] = b"\x93NUMPY";

/// The longest header that is read. That of an array of numbers is a few hundred bytes at most.
const MAX_HEADER: usize = 1 << 16;

/// Each type's code, which is the one written, and then NumPy's other spellings of it.
const TYPES: [(&[&str], DType); 13] = [
    (&["b1", "?", "bool"], DType::Bool),
    (&["u1", "B", "uint8"], DType::U8),
    (&["u2", "H", "uint16"], DType::U16),
    (&["u4", "I", "uint32"], DType::U32),
    (&["u8", "Q", "uint64"], DType::U64),
    (&["i1", "b", "int8"], DType::I8),
    (&["i2", "h", "int16"], DType::I16),
    (&["i4", "i", "int32"], DType::I32),
    (&["i8", "q", "int64"], DType::I64),
    (&["f2", "e", "float16"], DType::F16),
    (&["V2", "bfloat16"], DType::BF16),
    (&["f4", "f", "float32"], DType::F32),
    (&["f8", "d", "float64"], DType::F64),
];

/// Reads the first array of an npy file that is `length` bytes long.
pub(super) fn read_file(file: &mut BufReader<File>, length: u64) -> Result<Tensor> {
    let mut file = file.take(length);
    let header = Header::read(&mut file)?;
    // Each call of `np.save` on an open file appends an array.
    let size = byte_count(header.dtype()?, &header.shape).map_or(u64::MAX, |size| size as u64);
    if size.saturating_add(MAGIC.len() as u64) <= file.limit() {
        let (mut next, inner) = ([0; MAGIC.len()], file.get_mut());
        inner.seek_relative(size as i64).and_then(|()| inner.read_exact(&mut next)).map_err(io_error)?;
        inner.seek_relative(-((size + MAGIC.len() as u64) as i64)).map_err(io_error)?;
        if next == *MAGIC {
            tracing::warn!("an npy file holds several arrays, and only the first is read");
            file.set_limit(size);
        }
    }
    header.read_elements(&mut file)
}

pub(super) fn write(tensor: &Tensor, writer: &mut impl Write) -> Result<()> {
    check_rank(tensor.shape())?;
    let (tensor, dtype) = (tensor.to_host()?, tensor.dtype());
    let Some(([code, ..], _)) = TYPES.iter().find(|(_, known)| *known == dtype) else {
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

pub(super) struct Header {
    descr: String,
    is_fortran: bool,
    shape: Vec<usize>,
}

impl Header {
    pub fn read(reader: &mut impl Read) -> Result<Self> {
        let mut start = [0; 8];
        reader.read_exact(&mut start).map_err(io_error)?;
        ensure!(start.starts_with(MAGIC), Format, "it is not in NumPy's npy format");
        let mut length = [0; 4];
        let width = match start[MAGIC.len()] {
            1 => 2,
            2 | 3 => 4,
            version => bail!(Format, "version {version} of the npy format is unknown"),
        };
        reader.read_exact(&mut length[..width]).map_err(io_error)?;
        let length = u32::from_le_bytes(length) as usize;
        ensure!(length <= MAX_HEADER, Format, "the npy header claims to be {length} bytes long");
        let mut text = vec![0; length];
        reader.read_exact(&mut text).map_err(io_error)?;
        let text = String::from_utf8_lossy(&text);
        Self::parse(&text).ok_or_else(|| {
            let text = text.escape_debug().to_string();
            error!(Format, "the npy header does not describe an array of numbers: {text:.120}")
        })
    }

    /// Whether the elements are strings or Python objects, as an archive's labels and notes are.
    pub fn holds_objects(&self) -> bool {
        self.code().starts_with(['U', 'S', 'O'])
    }

    /// Reads the array, whose elements must be all that is left in `reader`.
    pub fn read_elements(&self, reader: &mut Take<impl Read>) -> Result<Tensor> {
        let (dtype, length, swap) = (self.dtype()?, reader.limit(), self.descr.starts_with('>'));
        if !self.is_fortran {
            return read_elements(reader, length, dtype, &self.shape, swap);
        }
        let reversed: Vec<usize> = self.shape.iter().rev().copied().collect();
        let stored = read_elements(reader, length, dtype, &reversed, swap)?;
        with_element!(dtype, T => {
            Tensor::from_elements(&self.shape, stored.view::<T>()?.reversed_axes().into_iter().copied())
        })
    }

    /// The type without its byte order.
    fn code(&self) -> &str {
        self.descr.trim_start_matches(['<', '>', '|', '='])
    }

    fn dtype(&self) -> Result<DType> {
        let Some(&(_, dtype)) = TYPES.iter().find(|(codes, _)| codes.contains(&self.code())) else {
            bail!(
                Format,
                "NumPy's type {:?} is not a bool, an integer or a float of up to 64 bits",
                self.descr
            )
        };
        Ok(dtype)
    }

    /// Parses the likes of `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
    fn parse(text: &str) -> Option<Self> {
        let text: String = text.replace('"', "'").split_whitespace().collect();
        let value = |key: &str| Some(text.split_once(&format!("'{key}':"))?.1);
        // Python 2 wrote Unicode strings as `u'<f4'`.
        let descr =
            value("descr")?.trim_start_matches('u').strip_prefix('\'')?.split_once('\'')?.0.to_owned();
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
