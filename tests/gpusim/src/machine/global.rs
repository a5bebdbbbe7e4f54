//! Global memory: allocations that know which of their bytes were ever written.
//!
//! Each allocation has 64 GiB of addresses to itself, which are never given out again, so a stray
//! or stale pointer cannot land in another one.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::BTreeMap;
use std::ptr::{NonNull, copy, copy_nonoverlapping, write_bytes};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::footprint::{Bitmap, Footprint};
use crate::fault::{Result, Status, ensure, fail};

const SLOT_SHIFT: u32 = 36;
/// Device addresses start above every host address.
pub const FIRST_ADDRESS: u64 = 1 << 48;
/// Where in its slot an allocation starts: aligned to the 256 bytes that CUDA promises, and no more.
const START_IN_SLOT: u64 = (1 << 34) + 256;

pub struct Allocation {
    pub address: u64,
    pub size: usize,
    /// A kernel has written to it since the host last did, so it holds no constants.
    pub is_computed: AtomicBool,
    /// It is a module's variable, such as a table of the maths library's.
    pub is_of_module: bool,
    /// `size` bytes of data, then as many flags that are 1 where the data was written.
    storage: NonNull<u8>,
}

// SAFETY: the storage is owned, and only ever copied to and from through raw pointers. Two threads
// touch one byte at once only where two blocks of the simulated kernel race, as they would on a GPU.
unsafe impl Send for Allocation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub fn new(size: usize) -> Result<Self> {
        static NEXT_SLOT: AtomicU64 = AtomicU64::new(FIRST_ADDRESS >> SLOT_SHIFT);
        if size as u64 >= (1 << SLOT_SHIFT) - START_IN_SLOT {
            return Err(Status::OutOfMemory.quietly());
        }
        // SAFETY: the layout is never empty.
        let storage = unsafe { alloc_zeroed(Self::layout(size)) };
        let storage = NonNull::new(storage).ok_or_else(|| Status::OutOfMemory.quietly())?;
        let address = (NEXT_SLOT.fetch_add(1, Ordering::Relaxed) << SLOT_SHIFT) + START_IN_SLOT;
        Ok(Self { address, size, is_computed: false.into(), is_of_module: false, storage })
    }

    fn layout(size: usize) -> Layout {
        Layout::from_size_align(2 * size + 1, 16).expect("the size fits in a slot")
    }

    /// Where an access starts in this allocation, once it is known to be in bounds.
    #[inline(always)]
    pub fn offset(&self, address: u64, size: usize) -> Result<usize> {
        let (offset, limit) = (address.wrapping_sub(self.address) as usize, self.size);
        ensure!(
            offset <= limit && size <= limit - offset,
            IllegalAddress,
            "out of bounds: {size} bytes at offset {} of an allocation of {limit} bytes",
            offset as isize
        );
        Ok(offset)
    }

    /// The data and the flags of some bytes.
    #[inline(always)]
    fn parts(&self, offset: usize, size: usize) -> (*mut u8, *mut u8) {
        assert!(offset <= self.size && size <= self.size - offset);
        let data = self.storage.as_ptr().wrapping_add(offset);
        (data, data.wrapping_add(self.size))
    }

    #[inline(always)]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result {
        let ((data, flags), size) = (self.parts(offset, into.len()), into.len());
        // SAFETY: `parts` checked the bounds, and `into` is not part of the storage.
        unsafe { copy_nonoverlapping(flags, into.as_mut_ptr(), size) };
        if into.iter().fold(1, |all, flag| all & flag) == 0 {
            let (first, limit) = (offset + into.iter().take_while(|&&flag| flag == 1).count(), self.size);
            fail!(
                LaunchFailed,
                "uninitialised: nothing has written offset {first} of an allocation of {limit} bytes"
            );
        }
        // SAFETY: as above.
        unsafe { copy_nonoverlapping(data, into.as_mut_ptr(), size) };
        Ok(())
    }

    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let (data, flags) = self.parts(offset, bytes.len());
        // SAFETY: `parts` checked the bounds, and `bytes` is not part of the storage.
        unsafe {
            copy_nonoverlapping(bytes.as_ptr(), data, bytes.len());
            write_bytes(flags, 1, bytes.len());
        }
    }

    /// Copies bytes together with whether they were written.
    pub fn copy_from(&self, offset: usize, source: &Self, source_offset: usize, size: usize) {
        let (to, from) = (self.parts(offset, size), source.parts(source_offset, size));
        // SAFETY: `parts` checked the bounds of both, and `copy` allows them to overlap.
        unsafe {
            copy(from.0, to.0, size);
            copy(from.1, to.1, size);
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` allocated the storage with this layout.
        unsafe { dealloc(self.storage.as_ptr(), Self::layout(self.size)) }
    }
}

/// The live allocations of a context.
#[derive(Default)]
pub struct Heap(BTreeMap<u64, Allocation>);

impl Heap {
    pub fn insert(&mut self, allocation: Allocation) {
        self.0.insert(allocation.address >> SLOT_SHIFT, allocation);
    }

    pub fn remove(&mut self, address: u64) {
        self.0.remove(&(address >> SLOT_SHIFT));
    }

    pub fn iter(&self) -> impl Iterator<Item = &Allocation> {
        self.0.values()
    }

    pub fn find(&self, address: u64) -> Result<&Allocation> {
        match self.0.get(&(address >> SLOT_SHIFT)) {
            Some(allocation) => Ok(allocation),
            None => {
                fail!(IllegalAddress, "out of bounds: {address:#x} is in no live allocation of this context")
            }
        }
    }

    /// The allocation that holds some bytes, and where they start in it.
    pub fn locate(&self, address: u64, size: usize) -> Result<(&Allocation, usize)> {
        let allocation = self.find(address)?;
        Ok((allocation, allocation.offset(address, size)?))
    }
}

struct Touched<'a> {
    allocation: &'a Allocation,
    read: Bitmap,
    written: Bitmap,
}

/// One worker's view of the heap, which records what it touches. Accesses are naturally aligned or
/// within 16 aligned bytes.
pub struct Global<'a> {
    heap: &'a Heap,
    touched: Vec<Touched<'a>>,
    /// The slot last used, and its place in `touched`.
    recent: (u64, usize),
}

impl<'a> Global<'a> {
    pub fn new(heap: &'a Heap) -> Self {
        Self { heap, touched: Vec::new(), recent: (u64::MAX, 0) }
    }

    #[inline(always)]
    fn touch(&mut self, address: u64) -> Result<&mut Touched<'a>> {
        if self.recent.0 != address >> SLOT_SHIFT {
            self.switch_to(address)?;
        }
        Ok(&mut self.touched[self.recent.1])
    }

    #[inline(never)]
    fn switch_to(&mut self, address: u64) -> Result {
        let slot = address >> SLOT_SHIFT;
        let known = self.touched.iter().position(|touched| touched.allocation.address >> SLOT_SHIFT == slot);
        if known.is_none() {
            let allocation = self.heap.find(address)?;
            self.touched.push(Touched { allocation, read: Bitmap::default(), written: Bitmap::default() });
        }
        self.recent = (slot, known.unwrap_or(self.touched.len() - 1));
        Ok(())
    }

    #[inline(always)]
    pub fn load(&mut self, address: u64, into: &mut [u8]) -> Result {
        let touched = self.touch(address)?;
        let offset = touched.allocation.offset(address, into.len())?;
        touched.allocation.read(offset, into)?;
        touched.read.mark(offset, into.len());
        Ok(())
    }

    #[inline(always)]
    pub fn store(&mut self, address: u64, bytes: &[u8]) -> Result {
        let touched = self.touch(address)?;
        let offset = touched.allocation.offset(address, bytes.len())?;
        touched.allocation.write(offset, bytes);
        touched.written.mark(offset, bytes.len());
        Ok(())
    }

    pub fn footprint(&self) -> Footprint {
        let (mut read, mut written) = (Vec::new(), Vec::new());
        for touched in &self.touched {
            touched.read.append_to(&mut read, touched.allocation.address);
            touched.written.append_to(&mut written, touched.allocation.address);
        }
        Footprint { read: read.into_iter().collect(), written: written.into_iter().collect() }
    }
}
