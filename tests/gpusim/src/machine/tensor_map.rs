//! Tensor maps: what the 128 opaque bytes hold here, and the bytes that a box of one covers.

use crate::fault::{Result, ensure};

const SIGNATURE: u64 = 0x7073_6d74_5f6d_6973;

#[derive(Clone, Copy, Default)]
pub struct Axis {
    pub size: u64,
    pub stride_bytes: u64,
    pub box_size: u64,
    /// In an im2col map: the corners of the bounding box, and the step of a walk through it.
    pub corners: [i16; 2],
    pub step: u8,
}

pub struct TensorMap {
    pub address: u64,
    /// The innermost axis first. Its stride is the size of an element.
    pub axes: Vec<Axis>,
    /// 16 for no swizzle.
    pub swizzle_bytes: usize,
    /// A box is then the second axis's `box_size` of pixels, which walk along all axes but the first.
    pub is_im2col: bool,
}

/// 16 bytes of shared memory, of which the first `size` have a counterpart in global memory.
pub struct Chunk {
    pub shared: usize,
    pub global: u64,
    pub size: usize,
}

/// Permutes the 16-byte chunks within each span of `width` bytes, by which 128 bytes they are in.
pub fn swizzle(address: usize, width: usize) -> usize {
    address ^ (address >> 3 & (width - 16))
}

impl TensorMap {
    pub fn encode(&self) -> [u64; 16] {
        let mut words = [0; 16];
        let (rank, is_im2col) = (self.axes.len() as u64, u64::from(self.is_im2col));
        let form = (self.swizzle_bytes as u64) << 16 | rank << 8 | is_im2col;
        words[..3].copy_from_slice(&[SIGNATURE, self.address, form]);
        for (number, axis) in self.axes.iter().enumerate() {
            words[3 + 2 * number] = axis.size << 24 | u64::from(axis.step) << 16 | axis.box_size;
            words[4 + 2 * number] = axis.stride_bytes;
            if (1..4).contains(&number) {
                words[12 + number] =
                    axis.corners.iter().fold(0, |word, &it| word << 16 | u64::from(it as u16));
            }
        }
        words
    }

    pub fn decode(words: [u64; 16]) -> Result<Self> {
        ensure!(words[0] == SIGNATURE, IllegalInstruction, "the address holds no tensor map");
        let axis = |number: usize| {
            let corners = if (1..4).contains(&number) { words[12 + number] } else { 0 };
            Axis {
                size: words[3 + 2 * number] >> 24,
                step: (words[3 + 2 * number] >> 16) as u8,
                box_size: words[3 + 2 * number] & 0xffff,
                stride_bytes: words[4 + 2 * number],
                corners: [(corners >> 16) as i16, corners as i16],
            }
        };
        let axes = (0..(words[2] >> 8) as u8 as usize).map(axis).collect();
        Ok(Self {
            address: words[1],
            axes,
            swizzle_bytes: words[2] as usize >> 16,
            is_im2col: words[2] & 1 == 1,
        })
    }

    /// The box whose first element is at `origin`, laid out from `shared` on. In an im2col map, each
    /// pixel is moved by `offsets`.
    pub fn chunks(&self, origin: &[i64], offsets: &[i64], shared: usize) -> Result<Vec<Chunk>> {
        let (rank, inner) = (self.axes.len(), self.axes[0]);
        ensure!(origin.len() == rank, IllegalInstruction, "the tensor map has rank {rank}");
        let spatial = if self.is_im2col { rank - 2 } else { 0 };
        ensure!(offsets.len() == spatial, IllegalInstruction, "the tensor map takes {spatial} offsets");
        let fit = offsets.iter().all(|&offset| offset < 1 << (16 / spatial));
        ensure!(fit, IllegalInstruction, "the offsets {offsets:?} do not share 16 bits");
        let is_aligned = shared.is_multiple_of(128) && origin[0] * inner.stride_bytes as i64 % 16 == 0;
        ensure!(
            is_aligned,
            MisalignedAddress,
            "misaligned: a box needs 128 bytes in shared memory, 16 in global"
        );
        // The first and the last coordinate that the rows of the box walk through, along each outer axis.
        let span = |number: usize| match self.axes[number] {
            Axis { corners: [lower, upper], size, .. } if number <= spatial => {
                (lower.into(), size as i64 - 1 + i64::from(upper))
            }
            _ if self.is_im2col => (origin[number], i64::MAX),
            Axis { box_size, .. } => (origin[number], origin[number] + box_size as i64 - 1),
        };
        let starts_inside =
            (1..rank).all(|number| (span(number).0..=span(number).1).contains(&origin[number]));
        ensure!(starts_inside, IllegalInstruction, "the first pixel {origin:?} is outside the bounding box");

        let (mut chunks, mut at) = (Vec::new(), origin.to_vec());
        for _ in 0..self.axes[1..].iter().map(|axis| axis.box_size).product() {
            let (mut row, mut exists) = (self.address, true);
            for (number, axis) in self.axes.iter().enumerate().skip(1) {
                let coordinate = (at[number] + offsets.get(number - 1).unwrap_or(&0)) as u64;
                row = row.wrapping_add(coordinate.wrapping_mul(axis.stride_bytes));
                exists &= coordinate < axis.size;
            }
            for along in (0..inner.box_size).step_by(16 / inner.stride_bytes as usize) {
                let coordinate = (origin[0] as u64).wrapping_add(along);
                let left = if exists { inner.size.saturating_sub(coordinate) } else { 0 };
                chunks.push(Chunk {
                    shared: swizzle(shared + 16 * chunks.len(), self.swizzle_bytes),
                    global: row.wrapping_add(coordinate.wrapping_mul(inner.stride_bytes)),
                    size: (left * inner.stride_bytes).min(16) as usize,
                });
            }
            for (number, coordinate) in at.iter_mut().enumerate().take(rank).skip(1) {
                *coordinate += i64::from(self.axes[number].step);
                match span(number) {
                    (first, last) if *coordinate > last => *coordinate = first,
                    _ => break,
                }
            }
        }
        Ok(chunks)
    }
}
