//! Allocating and freeing device memory and page-locked host memory.

use super::capture::Capture;
use super::context::Context;
use super::work::Work;
use super::{Current, Handle, Out, in_context, put, release};
use crate::fault::{Result, Status, ensure};
use crate::machine::global::Allocation;

#[derive(Clone, Copy)]
#[repr(align(256))]
struct Line(#[expect(dead_code, reason = "the host reads it through its own pointer")] [u8; 256]);

pub struct Pinned {
    size: usize,
    _storage: Vec<Line>,
}

impl Context {
    /// Whether host bytes are page-locked. They must not run past the end of such memory.
    pub fn is_pinned(&self, address: u64, size: usize) -> Result<bool> {
        let Some((&start, pinned)) = self.pinned.range(..=address).next_back() else { return Ok(false) };
        let left = pinned.size.saturating_sub((address - start) as usize);
        ensure!(
            left == 0 || size <= left,
            InvalidValue,
            "out of bounds: {size} bytes of page-locked memory with {left}"
        );
        Ok(left > 0)
    }
}

impl Current<'_> {
    fn free_bytes(&self) -> u64 {
        self.settings.memory_bytes.saturating_sub(self.context.heap.iter().map(|it| it.size as u64).sum())
    }

    fn allocate(&mut self, size: usize) -> Result<u64> {
        self.settings.staged.allocate()?;
        ensure!(size as u64 <= self.free_bytes(), OutOfMemory, "");
        let allocation = Allocation::new(size)?;
        let address = allocation.address;
        self.context.heap.insert(allocation);
        Ok(address)
    }

    /// The size of the allocation that starts at `address`.
    fn allocation_size(&self, address: u64) -> Result<usize> {
        let allocation =
            self.context.heap.find(address).ok().filter(|allocation| allocation.address == address);
        let unknown =
            || Status::InvalidValue.because(format_args!("no live allocation starts at {address:#x}"));
        Ok(allocation.ok_or_else(unknown)?.size)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Status {
    in_context(|current| put(free, current.free_bytes()).and(put(total, current.settings.memory_bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, size: usize) -> Status {
    in_context(|current| {
        ensure!(size > 0, InvalidValue, "cuMemAlloc cannot allocate zero bytes");
        current.forbid_in_capture("cuMemAlloc", Capture::restricts_thread)?;
        put(address, current.allocate(size)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(result: Out<u64>, size: usize, stream: Handle) -> Status {
    in_context(|current| {
        current.forbid_capturing(stream, "in the simulator, cuMemAllocAsync")?;
        let address = if size == 0 { 0 } else { current.allocate(size)? };
        current.submit(stream, Work::Claim { name: "cuMemAllocAsync", address, size })?;
        put(result, address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    release(|current| {
        if address == 0 {
            return Ok(());
        }
        current.allocation_size(address)?;
        current.forbid_in_capture("cuMemFree", Capture::restricts_thread)?;
        current.context.heap.remove(address);
        current.context.synchronize()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    release(|current| {
        if address == 0 {
            return Ok(());
        }
        current.forbid_capturing(stream, "in the simulator, cuMemFreeAsync")?;
        let size = current.allocation_size(address)?;
        current.submit(stream, Work::Claim { name: "cuMemFreeAsync", address, size })?;
        current.context.heap.remove(address);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(pointer: Out<u64>, size: usize, _flags: u32) -> Status {
    in_context(|current| {
        current.forbid_in_capture("cuMemHostAlloc", Capture::restricts_thread)?;
        let (mut storage, lines) = (Vec::new(), size.div_ceil(256).max(1));
        current.settings.staged.allocate()?;
        ensure!(storage.try_reserve_exact(lines).is_ok(), OutOfMemory, "");
        storage.resize(lines, Line([!0; 256]));
        let address = storage.as_mut_ptr() as u64;
        current.context.pinned.insert(address, Pinned { size, _storage: storage });
        put(pointer, address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(pointer: Out<u64>, size: usize) -> Status {
    cuMemHostAlloc(pointer, size, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(pointer: u64) -> Status {
    release(|current| {
        current.forbid_in_capture("cuMemFreeHost", Capture::restricts_thread)?;
        let waited = current.context.synchronize();
        let was_pinned = current.context.pinned.remove(&pointer).is_some();
        ensure!(was_pinned || pointer == 0, InvalidValue, "no page-locked allocation starts at {pointer:#x}");
        waited
    })
}
