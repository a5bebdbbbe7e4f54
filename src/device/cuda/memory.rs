//! Device memory, from a pool that keeps freed blocks for the next request of their size.
//!
//! A block is dropped only when no work that uses it is in flight, so any stream may use it next.

use cudarc::driver::{result, sys};
use parking_lot::Mutex;

use super::driver::While;
use super::staging::Staging;
use super::{Gpu, Stream};
use crate::device::accounting::{Accounting, Charge};
use crate::error::{ErrorKind, Result, error};

/// A location in a GPU's memory.
pub(crate) type Address = u64;

/// The maximum number of blocks that a pool keeps idle.
const IDLE_BLOCKS: usize = 256;

#[derive(Clone, Copy)]
struct Block {
    address: Address,
    bytes: usize,
}

pub(in crate::device) struct Pool {
    pub accounting: Accounting,
    staging: Mutex<Option<Staging>>,
    /// The streams for downloads that no thread is using.
    readers: Mutex<Vec<Stream>>,
    /// In the order that they were freed.
    idle: Mutex<Vec<Block>>,
    max_idle_bytes: usize,
}

impl Pool {
    pub fn new(device_bytes: usize) -> Self {
        Self {
            accounting: Accounting::new(),
            staging: Mutex::default(),
            readers: Mutex::default(),
            idle: Mutex::default(),
            max_idle_bytes: device_bytes / 8,
        }
    }

    pub fn idle_bytes(&self) -> usize {
        self.idle.lock().iter().map(|block| block.bytes).sum()
    }

    fn take(&self, bytes: usize) -> Option<Block> {
        let mut idle = self.idle.lock();
        idle.iter().rposition(|block| block.bytes == bytes).map(|place| idle.remove(place))
    }

    /// Gives the blocks that have been idle longest back to the driver, until the rest are within bounds.
    pub fn trim(&self, gpu: Gpu, max_blocks: usize) {
        self.readers.lock().truncate(max_blocks);
        let mut idle = self.idle.lock();
        let mut bytes = 0;
        let fit = idle.iter().rev().take(max_blocks).take_while(|block| {
            bytes += block.bytes;
            bytes <= self.max_idle_bytes
        });
        let excess = idle.len() - fit.count();
        for block in idle.drain(..excess) {
            // SAFETY: the driver allocated the block, and nothing uses it.
            gpu.release(|| unsafe { result::free_sync(block.address) });
        }
    }
}

/// Bytes on a GPU. Those from the pool are aligned to 256.
pub(crate) struct GpuMemory {
    gpu: Gpu,
    block: Block,
    /// `None` for memory that is the caller's.
    charge: Option<Charge>,
}

impl GpuMemory {
    /// At least `bytes` bytes, whose contents are unspecified.
    pub fn allocate(gpu: Gpu, bytes: usize) -> Result<Self> {
        // Sizes are rounded up by at most a sixteenth, so that similar requests share blocks.
        let grain = (1_usize << bytes.max(1).ilog2() >> 4).max(256);
        let too_large = || error!(OutOfMemory, "cuda:{} has no room for {bytes} more bytes", gpu.ordinal());
        let bytes = bytes.max(1).checked_next_multiple_of(grain).ok_or_else(too_large)?;
        let (block, charge) = gpu.pool().accounting.charge(bytes, || {
            if let Some(block) = gpu.pool().take(bytes) {
                return Ok(block);
            }
            let _entered = gpu.enter()?;
            // SAFETY: the memory is reached only through the driver, which lets it be read uninitialised.
            let address = gpu.making_room(|| unsafe { result::malloc_sync(bytes) }).when("allocating memory");
            let address = address
                .map_err(|why| if why.kind() == ErrorKind::OutOfMemory { too_large() } else { why })?;
            Ok(Block { address, bytes })
        })?;
        Ok(Self { gpu, block, charge: Some(charge) })
    }

    /// Memory that is not freed on drop. If there is a `stream`, this waits for the work on it.
    ///
    /// # Safety
    /// The memory must outlive the result. It and the stream must belong to the GPU's primary context.
    pub unsafe fn borrow(
        gpu: Gpu,
        address: Address,
        bytes: usize,
        stream: Option<sys::CUstream>,
    ) -> Result<Self> {
        let _entered = gpu.enter()?;
        if let Some(stream) = stream {
            // SAFETY: the caller promises that the stream is live.
            unsafe { result::stream::synchronize(stream) }.when("waiting for the caller's stream")?;
        }
        Ok(Self { gpu, block: Block { address, bytes }, charge: None })
    }

    pub fn is_borrowed(&self) -> bool {
        self.charge.is_none()
    }

    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    pub fn address(&self) -> Address {
        self.block.address
    }

    pub fn capacity(&self) -> usize {
        self.block.bytes
    }

    fn range(&self, offset: usize, bytes: usize) -> Address {
        assert!(offset <= self.capacity() && bytes <= self.capacity() - offset, "a copy is out of bounds");
        self.address() + offset as Address
    }

    /// Copies out the bytes from `offset` on.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        if target.is_empty() {
            return Ok(());
        }
        let _entered = self.gpu.enter()?;
        // The default stream would wait for the caller's other work, which is an error while that is captured.
        let readers = &self.gpu.pool().readers;
        let idle = readers.lock().pop();
        let (stream, source) =
            (idle.map_or_else(|| Stream::new(self.gpu), Ok)?, self.range(offset, target.len()));
        // SAFETY: the range is inside the block, and the stream is waited for before `target` is given back.
        let copied = unsafe { stream.download(target, source) }.and(stream.synchronize());
        readers.lock().push(stream);
        copied
    }

    /// Overwrites the bytes from `offset` on, and returns when every stream can see them.
    pub fn write(&mut self, offset: usize, source: &[u8]) -> Result<()> {
        if source.is_empty() {
            return Ok(());
        }
        let _entered = self.gpu.enter()?;
        let mut kept = self.gpu.pool().staging.lock();
        let staging = kept.take().map_or_else(|| Staging::new(self.gpu), Ok)?;
        // SAFETY: the range is inside the block, which is borrowed exclusively.
        unsafe { kept.insert(staging).upload(self.range(offset, source.len()), source) }
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        if self.is_borrowed() {
            return;
        }
        let pool = self.gpu.pool();
        pool.idle.lock().push(self.block);
        pool.trim(self.gpu, IDLE_BLOCKS);
    }
}
