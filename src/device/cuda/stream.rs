//! Streams, and the events that order them.
//!
//! The calling thread must have [entered](Gpu::enter) the GPU.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::time::Duration;

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys::{self, CUevent_flags, CUevent_wait_flags, CUstreamCaptureStatus};
use smallvec::SmallVec;

use super::driver::While;
use super::{Address, CudaGraph, Function, Gpu, TmaDescriptor};
use crate::error::{Result, error};

/// A queue of work that does not synchronise with the default stream.
pub(crate) struct Stream(Gpu, sys::CUstream);

/// A point in a stream that other streams can wait for.
pub(crate) struct Event(Gpu, sys::CUevent);

/// A call of a kernel.
#[derive(Clone, Copy)]
pub(crate) struct Dispatch<'a> {
    pub function: &'a Function,
    pub blocks: u32,
    pub threads: u32,
    /// One for each of the function's parameters, which takes the low bytes of it. The driver is not told
    /// how many there are, so a launch plan is trusted to match its code.
    pub arguments: &'a [u64],
    /// The parameters after those are tensor maps, each of the buffer at an address.
    pub maps: &'a [(Address, &'a TmaDescriptor)],
    /// The kernel supports programmatic dependent launch, so it may start before earlier ones end.
    pub pdl: bool,
}

impl Dispatch<'_> {
    /// Gives `take` all parameters as the driver takes them. It only reads them.
    pub(super) fn with_pointers<T>(self, take: impl FnOnce(&mut [*mut c_void]) -> T) -> Result<T> {
        let maps = self.maps.iter().map(|&(address, descriptor)| descriptor.encode(address));
        let maps = maps.collect::<Result<SmallVec<[_; 3]>>>()?;
        let words = self.arguments.iter().map(|word| std::ptr::from_ref(word).cast_mut().cast());
        let pointers = words.chain(maps.iter().map(|map| std::ptr::from_ref(map).cast_mut().cast()));
        Ok(take(&mut pointers.collect::<SmallVec<[_; 32]>>()))
    }
}

// SAFETY: these handles belong to a context, not to a thread.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Send for Event {}

impl Stream {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self(
            gpu,
            gpu.making_room(|| result::stream::create(StreamKind::NonBlocking)).when("making a stream")?,
        ))
    }

    /// A stream of the caller's, which is not destroyed.
    ///
    /// # Safety
    /// It must belong to the GPU's primary context, and outlive the result.
    pub unsafe fn borrow(gpu: Gpu, stream: sys::CUstream) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self(gpu, stream))
    }

    /// What tells it from other live streams.
    pub fn handle(&self) -> usize {
        self.1.addr()
    }

    /// Whether its work goes into a CUDA graph, and does not run.
    pub fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        let status = unsafe { result::stream::is_capturing(self.1) }.when("asking about a stream")?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Sets `event` to the end of the work submitted so far.
    pub fn signal(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { result::event::record(event.1, self.1) }.when("recording an event")
    }

    /// Holds later work back until `event`, as it was last set, is reached.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { result::stream::wait_event(self.1, event.1, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT) }
            .when("waiting for an event")
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { result::stream::synchronize(self.1) }.when("running kernels")
    }

    /// # Safety
    /// Both ranges must stay valid, and unused by unordered work, until the stream is synchronised.
    pub unsafe fn upload(&self, target: Address, source: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { result::memcpy_htod_async(target, source, self.1) }.when("copying to the GPU")
    }

    /// # Safety
    /// As for [`Self::upload`].
    pub unsafe fn download(&self, target: &mut [u8], source: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { result::memcpy_dtoh_async(target, source, self.1) }.when("copying from the GPU")
    }

    /// # Safety
    /// As for [`Self::upload`].
    pub unsafe fn copy(&self, target: Address, source: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { result::memcpy_dtod_async(target, source, bytes, self.1) }.when("copying on the GPU")
    }

    /// # Safety
    /// As for [`Self::upload`].
    pub unsafe fn clear(&self, target: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { result::memset_d8_async(target, 0, bytes, self.1) }.when("clearing memory")
    }

    /// # Safety
    /// The arguments must be what the kernel expects. It, and the memory that it uses, must stay
    /// alive until the stream is synchronised.
    pub unsafe fn launch(&self, call: Dispatch<'_>) -> Result<()> {
        let (function, grid, block) = (call.function, (call.blocks, 1, 1), (call.threads, 1, 1));
        let launch = |pointers: &mut [*mut c_void]| {
            // SAFETY: the caller's promise. The driver reads the arguments before it returns.
            self.0.making_room(|| unsafe {
                result::launch_kernel(function.handle, grid, block, function.shared_bytes, self.1, pointers)
            })
        };
        call.with_pointers(launch)?.when("launching a kernel")
    }

    /// # Safety
    /// As for [`Self::launch`], for each call in the graph.
    pub unsafe fn replay(&self, graph: &CudaGraph) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { result::graph::launch(graph.handle, self.1) }.when("launching a CUDA graph")
    }
}

impl Event {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Self::with(gpu, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// An event that notes the time at which it is reached.
    pub fn timed(gpu: Gpu) -> Result<Self> {
        Self::with(gpu, CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with(gpu: Gpu, flags: CUevent_flags) -> Result<Self> {
        Ok(Self(gpu, gpu.making_room(|| result::event::create(flags)).when("making an event")?))
    }

    /// Whether the work before it has ended. It does not wait.
    pub fn is_reached(&self) -> bool {
        // SAFETY: the handle is live.
        unsafe { sys::cuEventQuery(self.1) }.result().is_ok()
    }

    /// The time since `start`. Both must be [timed](Self::timed), and have been reached.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        // cudarc calls a later version of this function, which drivers before 12.8 lack.
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
        let mut milliseconds = 0.0;
        // SAFETY: the driver is loaded, this is the function's signature, and both handles are live.
        unsafe {
            let elapsed =
                sys::culib().get::<Elapsed>("cuEventElapsedTime").map_err(|why| error!(Device, "{why}"))?;
            elapsed(&mut milliseconds, start.1, self.1).result().when("timing a kernel")?;
        }
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the handle is owned, and the driver lets work in flight finish.
        self.0.release(|| unsafe { result::stream::destroy(self.1) });
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: as above.
        self.0.release(|| unsafe { result::event::destroy(self.1) });
    }
}
