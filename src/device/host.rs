//! Host memory, aligned for the widest vector loads.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;

use crate::error::{Result, error};

const ALIGNMENT: usize = 64;

/// An owned run of initialised bytes that starts on a cache line.
pub(crate) struct HostMemory {
    start: NonNull<u8>,
    layout: Layout,
    len: usize,
}

// SAFETY: the allocation is owned, and reached only through `&self` and `&mut self` like a `Box<[u8]>`.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// `len` bytes whose contents are unspecified.
    pub fn allocate(len: usize) -> Result<Self> {
        let failure = || error!(OutOfMemory, "could not allocate {len} bytes of host memory");
        let layout = Layout::from_size_align(len.max(1), ALIGNMENT).map_err(|_| failure())?;
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(failure)?;
        Ok(Self { start, layout, len })
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `len` initialised bytes are owned by `self`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: `len` initialised bytes are owned by `self`, which is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: `allocate` got this pointer with this layout.
        unsafe { dealloc(self.start.as_ptr(), self.layout) }
    }
}
