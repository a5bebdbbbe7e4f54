//! Uploads through pinned memory, on streams of their own, so that they overlap running kernels.

use cudarc::driver::result;

use super::driver::While;
use super::{Address, Gpu, Stream};
use crate::error::Result;

const CHUNK_BYTES: usize = 1 << 20;

/// Two pinned chunks: the host fills one while the other crosses the bus. They last as long as the process.
pub(super) struct Staging([(&'static mut [u8], Stream); 2]);

impl Staging {
    /// The calling thread must have entered the GPU.
    pub fn new(gpu: Gpu) -> Result<Self> {
        let (first, second) = (Stream::new(gpu)?, Stream::new(gpu)?);
        // SAFETY: the memory is never freed, and is initialised before it becomes a slice.
        let pinned = unsafe {
            let start =
                result::malloc_host(2 * CHUNK_BYTES, 0).when("allocating pinned memory")?.cast::<u8>();
            start.write_bytes(0, 2 * CHUNK_BYTES);
            std::slice::from_raw_parts_mut(start, 2 * CHUNK_BYTES)
        };
        let (front, back) = pinned.split_at_mut(CHUNK_BYTES);
        Ok(Self([(front, first), (back, second)]))
    }

    /// Returns when the bytes have arrived.
    ///
    /// # Safety
    /// The target must have room for them, and nothing else may be using it.
    pub unsafe fn upload(&mut self, target: Address, source: &[u8]) -> Result<()> {
        let sent = source.chunks(CHUNK_BYTES).enumerate().try_for_each(|(number, chunk)| {
            let (pinned, stream) = &mut self.0[number % 2];
            stream.synchronize()?;
            pinned[..chunk.len()].copy_from_slice(chunk);
            // SAFETY: the caller's promise, and the chunk is not touched until its stream is waited for.
            unsafe { stream.upload(target + (number * CHUNK_BYTES) as Address, &pinned[..chunk.len()]) }
        });
        self.0.iter().map(|(_, stream)| stream.synchronize()).fold(sent, Result::and)
    }
}
