//! ggml's tensor types. A quantised one is repacked, when it is read, into separate codes, scales and offsets.
//!
//! Codes of 4 bits stay two to a byte, and those of 5 and 6 take a byte. A K-quant's two levels of scales are multiplied
//! out in `f32`, which is exact.

use std::array::from_fn;

use half::f16;

use super::header::Entry;
use crate::device::{FileMemory, Memory};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Graph, Node};
use crate::tensor::{DType, Tensor, byte_count};

/// The blocks that are read from the file at a time.
const CHUNK_BLOCKS: usize = 1024;

/// The names of ggml's types, by their numbers.
const NAMES: &str = "F32 F16 Q4_0 Q4_1 Q4_2 Q4_3 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL \
                     IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 \
                     IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8 MXFP4";

pub(super) fn name(kind: u32) -> &'static str {
    NAMES.split_whitespace().nth(kind as usize).unwrap_or("unknown")
}

/// Writes one block's share of a part.
type Extract = fn(&[u8], &mut [u8]);

struct Format {
    /// The bytes of a block in the file, its elements, and those that share a scale.
    bytes: usize,
    elements: usize,
    run: usize,
    bits: u32,
    zero_point: u8,
    scale_type: DType,
    /// The unsigned codes, the scales, and any offsets.
    parts: &'static [Extract],
}

fn format(kind: u32) -> Option<Format> {
    let small = |bytes, bits, zero_point, parts| Format {
        bytes,
        elements: 32,
        run: 32,
        bits,
        zero_point,
        scale_type: DType::F16,
        parts,
    };
    let large =
        |bytes, bits, parts| Format { elements: 256, scale_type: DType::F32, ..small(bytes, bits, 0, parts) };
    Some(match kind {
        2 => small(18, 4, 8, &[|block, out| pack(nibbles::<32>(&block[2..]), out), copy::<0>]),
        3 => small(20, 4, 0, &[|block, out| pack(nibbles::<32>(&block[4..]), out), copy::<0>, copy::<2>]),
        6 => small(22, 8, 16, &[q5_0_codes, copy::<0>]),
        8 => small(
            34,
            8,
            128,
            &[|block, out| out.copy_from_slice(&from_fn::<_, 32, _>(|at| block[2..34][at] ^ 128)), copy::<0>],
        ),
        12 => large(144, 4, &[q4_k_codes, k_scales, k_offsets]),
        13 => large(176, 8, &[q5_k_codes, k_scales, k_offsets]),
        14 => Format { run: 16, zero_point: 32, ..large(210, 8, &[q6_k_codes, q6_k_scales]) },
        _ => return None,
    })
}

/// Copies the `f16` at this byte.
fn copy<const AT: usize>(block: &[u8], out: &mut [u8]) {
    out.copy_from_slice(&block[AT..AT + 2]);
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// The low nibbles of `N / 2` bytes, and then the high ones.
#[inline(always)]
fn nibbles<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let (bytes, mut codes) = (&bytes[..N / 2], [0; N]);
    for (at, byte) in bytes.iter().enumerate() {
        (codes[at], codes[N / 2 + at]) = (byte & 15, byte >> 4);
    }
    codes
}

#[inline(always)]
fn pack<const N: usize>(codes: [u8; N], out: &mut [u8]) {
    out[..N / 2].iter_mut().zip(codes.as_chunks().0).for_each(|(byte, [low, high])| *byte = low | high << 4);
}

fn q5_0_codes(block: &[u8], out: &mut [u8]) {
    let low = nibbles::<32>(&block[6..]);
    out.copy_from_slice(&from_fn::<_, 32, _>(|at| low[at] | (block[2 + at / 8] >> (at % 8) & 1) << 4));
}

fn q4_k_codes(block: &[u8], out: &mut [u8]) {
    block[16..].chunks(32).zip(out.chunks_mut(32)).for_each(|(bytes, out)| pack(nibbles::<64>(bytes), out));
}

fn q5_k_codes(block: &[u8], out: &mut [u8]) {
    for (pair, (bytes, out)) in block[48..].chunks(32).zip(out.chunks_mut(64)).enumerate() {
        let (low, high) = (nibbles::<64>(bytes), &block[16..48]);
        out.copy_from_slice(&from_fn::<_, 64, _>(|at| {
            low[at] | (high[at % 32] >> (2 * pair + at / 32) & 1) << 4
        }));
    }
}

/// The 6-bit scale (0) or minimum (1) of a run of Q4_K or Q5_K.
fn six_bits(block: &[u8], which: usize, run: usize) -> f32 {
    let packed = &block[4..16];
    let own = packed[4 * which + run % 4];
    f32::from(if run < 4 { own & 63 } else { packed[4 + run] >> (4 * which) & 15 | own >> 6 << 4 })
}

fn k_scales(block: &[u8], out: &mut [u8]) {
    let scale = half_at(block, 0);
    out.copy_from_slice(bytemuck::bytes_of(&from_fn::<_, 8, _>(|run| scale * six_bits(block, 0, run))));
}

fn k_offsets(block: &[u8], out: &mut [u8]) {
    let scale = half_at(block, 2);
    out.copy_from_slice(bytemuck::bytes_of(&from_fn::<_, 8, _>(|run| -(scale * six_bits(block, 1, run)))));
}

fn q6_k_codes(block: &[u8], out: &mut [u8]) {
    for (half, out) in out.chunks_mut(128).enumerate() {
        let (low, high) = (nibbles::<128>(&block[64 * half..]), &block[128 + 32 * half..][..32]);
        out.copy_from_slice(&from_fn::<_, 128, _>(|at| low[at] | (high[at % 32] >> (at / 32 * 2) & 3) << 4));
    }
}

fn q6_k_scales(block: &[u8], out: &mut [u8]) {
    let scale = half_at(block, 208);
    out.copy_from_slice(bytemuck::bytes_of(&from_fn::<_, 16, _>(|run| {
        scale * f32::from(block[192 + run] as i8)
    })));
}

/// A tensor of a file, as lazy tensors.
#[derive(Clone)]
pub(super) enum Stored {
    Floats(Tensor),
    Blocks { bits: u32, run: usize, zero_point: u8, parts: Vec<Tensor> },
}

impl Stored {
    /// `data` is where the entries' offsets count from.
    pub fn new(Entry { shape, kind, offset }: &Entry, data: &FileMemory) -> Result<Self> {
        let elements = byte_count(DType::F32, shape)
            .map_err(|_| error!(Format, "it cannot have the shape {shape:?}"))?
            / 4;
        let place = |bytes: usize| {
            let is_there = offset.checked_add(bytes as u64).is_some_and(|end| end <= data.remaining());
            ensure!(
                is_there,
                Format,
                "the file is cut short: it ends before the {bytes} bytes at offset {offset} do"
            );
            Ok(data.skip(*offset))
        };
        if let Some(&(_, dtype)) =
            [(0, DType::F32), (1, DType::F16), (30, DType::BF16)].iter().find(|it| it.0 == *kind)
        {
            return Ok(Self::Floats(Tensor::from_memory(
                dtype,
                shape,
                Memory::File(place(elements * dtype.size())?),
            )));
        }
        let name = name(*kind);
        let Some(Format { bytes, elements: block, run, bits, zero_point, scale_type, parts }) = format(*kind)
        else {
            bail!(Unsupported, "the GGUF type {kind} ({name})")
        };
        let Some((&length, leading)) = shape.split_last().filter(|(length, _)| *length % block == 0) else {
            bail!(Format, "the rows of {shape:?} are not whole blocks of {name}")
        };
        let file = place(elements / block * bytes)?;
        let part = |(number, &extract): (usize, &Extract)| {
            let (dtype, each) = if number == 0 { (DType::U8, 8 / bits as usize) } else { (scale_type, run) };
            let (shape, file, share) =
                ([leading, &[length / each]].concat(), file.clone(), block / each * dtype.size());
            Tensor::filled_later(dtype, &shape, move |target| {
                let mut chunk = vec![0; CHUNK_BLOCKS * bytes];
                target.chunks_mut(CHUNK_BLOCKS * share).enumerate().try_for_each(|(number, target)| {
                    let chunk = &mut chunk[..target.len() / share * bytes];
                    file.read((number * CHUNK_BLOCKS * bytes) as u64, chunk)?;
                    chunk
                        .chunks_exact(bytes)
                        .zip(target.chunks_exact_mut(share))
                        .for_each(|(block, out)| extract(block, out));
                    Ok(())
                })
            })
        };
        Ok(Self::Blocks {
            bits,
            run,
            zero_point,
            parts: parts.iter().enumerate().map(part).collect::<Result<_>>()?,
        })
    }

    pub fn node<'g>(&self, graph: &'g Graph) -> Result<Node<'g>> {
        let (bits, run, zero_point, parts) = match self {
            Self::Floats(tensor) => return graph.tensor(tensor)?.widened(),
            Self::Blocks { bits, run, zero_point, parts } => (*bits, *run as i64, *zero_point, parts),
        };
        let codes = graph.tensor(&parts[0])?.unpack(bits)?;
        let spread = |part: &Tensor| graph.tensor(part)?.widened()?.per_element(-1, run, codes.dim(-1));
        let values = codes.dequantize(
            spread(&parts[1])?,
            (zero_point != 0).then(|| graph.full(DType::U8, (), zero_point)),
        )?;
        parts.get(2).map_or(Ok(values), |offsets| Ok(values + spread(offsets)?))
    }
}
