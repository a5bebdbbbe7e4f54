//! Tensor maps: what the 128 opaque bytes hold here, and the bytes that a box of one covers.

use crate::fault::{Result, ensure};

const SIGNATURE: u64 = 0x7073_6d74_5f6d_6973;

#[derive(Clone, Copy, Default)]
pub struct Axis {
    pub size: u64,
    pub stride_bytes: u64,
    pub box_size: u64,
}

pub struct TensorMap {
    pub address: u64,
    /// The innermost axis first. Its stride is the size of an element.
    pub axes: Vec<Axis>,
    /// 16 for no swizzle.
    pub swizzle_bytes: usize,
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
        words[..4].copy_from_slice(&[
            SIGNATURE,
            self.address,
            self.axes.len() as u64,
            self.swizzle_bytes as u64,
        ]);
        for (words, axis) in words[4..].chunks_mut(2).zip(&self.axes) {
            words.copy_from_slice(&[axis.size << 16 | axis.box_size, axis.stride_bytes]);
        }
        words
    }

    pub fn decode(words: [u64; 16]) -> Result<Self> {
        ensure!(words[0] == SIGNATURE, IllegalInstruction, "the address holds no tensor map");
        let axis = |words: &[u64]| Axis {
            size: words[0] >> 16,
            box_size: words[0] & 0xffff,
            stride_bytes: words[1],
        };
        let axes = words[4..].chunks(2).take(words[2] as usize).map(axis).collect();
        Ok(Self { address: words[1], axes, swizzle_bytes: words[3] as usize })
    }

    /// The box whose first element is at `origin`, laid out from `shared` on.
    pub fn chunks(&self, origin: &[i64], shared: usize) -> Result<Vec<Chunk>> {
        let (rank, inner) = (self.axes.len(), self.axes[0]);
        ensure!(origin.len() == rank, IllegalInstruction, "the tensor map has rank {rank}");
        let is_aligned = shared.is_multiple_of(128) && origin[0] * inner.stride_bytes as i64 % 16 == 0;
        ensure!(
            is_aligned,
            MisalignedAddress,
            "misaligned: a box needs 128 bytes in shared memory, 16 in global"
        );
        let elements: u64 = self.axes.iter().map(|axis| axis.box_size).product();
        let chunk = |index: u64| {
            let (mut rest, mut global, mut size) = (index * 16 / inner.stride_bytes, self.address, 16);
            for (depth, (axis, start)) in self.axes.iter().zip(origin).enumerate() {
                let coordinate = (start + (rest % axis.box_size) as i64) as u64;
                rest /= axis.box_size;
                let left = axis.size.saturating_sub(coordinate);
                if depth == 0 || left == 0 {
                    size = size.min(left * inner.stride_bytes);
                }
                global = global.wrapping_add(coordinate.wrapping_mul(axis.stride_bytes));
            }
            Chunk {
                shared: swizzle(shared + 16 * index as usize, self.swizzle_bytes),
                global,
                size: size as usize,
            }
        };
        Ok((0..elements * inner.stride_bytes / 16).map(chunk).collect())
    }
}
