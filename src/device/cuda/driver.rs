//! Starts the driver, and opens each GPU once for the life of the process.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::process;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult, CUstreamCaptureMode};
use fusegraph_codegen::cuda::{Hardware, Target};
use parking_lot::Mutex;

use super::memory::Pool;
use super::{Nvrtc, Stream};
use crate::error::{Error, ErrorKind, Result, bail, ensure, error};

/// CUDA 12.0, as the driver writes it.
const OLDEST_DRIVER: i32 = 12_000;
/// Turing.
const OLDEST_CAPABILITY: (u32, u32) = (7, 5);

/// The functions that every driver must have, as cudarc panics on one that is missing. Any other is
/// called only once the driver's version shows that it is there.
const FUNCTIONS: &str = "cuCtxPopCurrent_v2 cuCtxPushCurrent_v2 cuDeviceGet cuDeviceGetAttribute \
    cuDeviceGetCount cuDeviceGetName cuDevicePrimaryCtxRetain cuDeviceTotalMem_v2 cuDriverGetVersion \
    cuEventCreate cuEventDestroy_v2 cuEventElapsedTime cuEventRecord cuFuncSetAttribute cuGetErrorName \
    cuGraphAddKernelNode_v2 cuGraphCreate cuGraphDestroy cuGraphExecDestroy cuGraphExecKernelNodeSetParams_v2 \
    cuGraphInstantiateWithFlags cuGraphLaunch cuInit cuLaunchKernel cuMemAlloc_v2 cuMemHostAlloc cuMemFree_v2 \
    cuMemGetInfo_v2 cuMemcpyDtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyHtoDAsync_v2 \
    cuMemsetD8Async cuModuleGetFunction cuModuleLoadData cuModuleUnload cuStreamCreate \
    cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent cuTensorMapEncodeIm2col cuTensorMapEncodeTiled \
    cuEventQuery cuStreamIsCapturing cuThreadExchangeStreamCaptureMode";

/// Turns the driver's failure into an error that says what was being done.
pub(super) trait While<T> {
    fn when(self, doing: &str) -> Result<T>;
}

impl<T> While<T> for Result<T, DriverError> {
    fn when(self, doing: &str) -> Result<T> {
        self.map_err(|failure| {
            let kind = match failure.0 {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
                _ => ErrorKind::Device,
            };
            Error::new(kind, format_args!("CUDA failed when {doing}: {}", name_of(failure)))
        })
    }
}

fn name_of(failure: DriverError) -> String {
    failure.error_name().map_or_else(|_| format!("{:?}", failure.0), |name| name.to_string_lossy().into())
}

/// The newest CUDA version that the driver supports, as `1000 * major + 10 * minor`.
pub(super) fn version() -> Result<i32> {
    static STARTED: LazyLock<(u32, Result<i32>)> = LazyLock::new(|| (process::id(), start()));
    let (starter, version) = &*STARTED;
    ensure!(
        version.is_err() || *starter == process::id(),
        Unavailable,
        "CUDA cannot be used in a child that was forked after its parent had started it: fork first"
    );
    version.clone()
}

fn start() -> Result<i32> {
    // SAFETY: loading NVIDIA's driver has no preconditions.
    let is_present = unsafe { sys::is_culib_present() };
    ensure!(is_present, Unavailable, "no NVIDIA driver is installed: its CUDA library could not be loaded");
    // SAFETY: the library was found just now, and the symbols are only looked up.
    let is_missing = |name: &&str| unsafe { sys::culib().get::<*const ()>(*name) }.is_err();
    if let Some(name) = FUNCTIONS.split_whitespace().find(is_missing) {
        bail!(Unavailable, "the NVIDIA driver has no `{name}`: update it to one for CUDA 12 or later");
    }
    match result::init() {
        Ok(()) => {}
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => bail!(
            Unavailable,
            "the CUDA library that was loaded is the toolkit's stub, not a driver: \
             install the NVIDIA driver, and take the `stubs` folder off the library path"
        ),
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
            bail!(Unavailable, "the NVIDIA driver sees no GPU")
        }
        Err(failure) => bail!(Unavailable, "the NVIDIA driver did not start: {}", name_of(failure)),
    }
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().when("asked for its version")?;
    ensure!(
        version >= OLDEST_DRIVER,
        Unavailable,
        "the NVIDIA driver is for CUDA {}: update it to one for CUDA 12 or later",
        version / 1000
    );
    Ok(version)
}

/// An open GPU.
#[derive(Clone, Copy)]
pub(crate) struct Gpu(&'static State);

struct State {
    ordinal: usize,
    name: String,
    capability: (u32, u32),
    sm_count: u32,
    shared_bytes_per_sm: u32,
    context: Context,
    pool: Pool,
}

/// The GPU's primary context, which other CUDA libraries in the process share.
struct Context(sys::CUcontext);

// SAFETY: any number of threads may use a context at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Gives the thread its earlier context and capture mode back when it is dropped. To the CUDA runtime, and so
/// to any other library, the current context is the current device.
#[must_use]
pub(crate) struct Entered(CUstreamCaptureMode, PhantomData<sys::CUcontext>);

impl Drop for Entered {
    fn drop(&mut self) {
        let mut popped = std::ptr::null_mut();
        // SAFETY: both pointers are live. This thread pushed the context, as `self` cannot leave it.
        _ = unsafe {
            [sys::cuThreadExchangeStreamCaptureMode(&mut self.0), sys::cuCtxPopCurrent_v2(&mut popped)]
        };
    }
}

/// How many ranks on this machine come before this one.
static LOCAL_RANK: AtomicUsize = AtomicUsize::new(0);

impl Gpu {
    pub fn prefer(local_rank: usize) {
        LOCAL_RANK.store(local_rank, Ordering::Relaxed);
    }

    /// The number of this process's own GPU. A launcher may let each rank see only that one.
    pub fn preferred() -> usize {
        LOCAL_RANK.load(Ordering::Relaxed).checked_rem(Self::count().unwrap_or(0)).unwrap_or(0)
    }

    pub fn count() -> Result<usize> {
        version()?;
        Ok(result::device::get_count().when("counting GPUs")? as usize)
    }

    pub fn open(ordinal: usize) -> Result<Self> {
        static OPEN: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());
        version()?;
        let mut open = OPEN.lock();
        if let Some(&gpu) = open.get(&ordinal) {
            return Ok(gpu);
        }
        let count = Self::count()?;
        ensure!(ordinal < count, Unavailable, "there is no cuda:{ordinal}: the number of GPUs is {count}");
        let doing = "opening a GPU";
        let device = result::device::get(ordinal as i32).when(doing)?;
        let name = result::device::get_name(device).when(doing)?;
        // SAFETY: the driver gave this device.
        let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) }.when(doing);
        let capability @ (major, minor) = (
            attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32,
            attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)? as u32,
        );
        ensure!(
            capability >= OLDEST_CAPABILITY,
            Unavailable,
            "the {name} has compute capability {major}.{minor}, and 7.5 or later is needed"
        );
        let sm_count = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32;
        let shared_bytes_per_sm =
            attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)? as u32;
        // SAFETY: as above.
        let (total, context) =
            unsafe { (result::device::total_mem(device), result::primary_ctx::retain(device)) };
        let (pool, context) = (Pool::new(total.when(doing)?), Context(context.when(doing)?));
        let gpu = Self(Box::leak(Box::new(State {
            ordinal,
            name,
            capability,
            sm_count,
            shared_bytes_per_sm,
            context,
            pool,
        })));
        open.insert(ordinal, gpu);
        Ok(gpu)
    }

    /// Makes this the GPU that the calling thread's calls to the driver go to, while the result lives.
    pub fn enter(self) -> Result<Entered> {
        version()?;
        // SAFETY: the context is never released.
        unsafe { sys::cuCtxPushCurrent_v2(self.0.context.0) }.result().when("selecting a GPU")?;
        // In any other mode, allocating or waiting here would fail, and spoil a capture on another thread.
        let mut entered = Entered(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, PhantomData);
        // SAFETY: the pointer is to a live mode.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut entered.0) }.result().when("selecting a GPU")?;
        Ok(entered)
    }

    /// Whether a fault has ended its context, so that every later call fails.
    pub fn is_lost(self) -> bool {
        let waited = self.enter().and_then(|_entered| Stream::new(self)?.synchronize());
        waited.is_err_and(|why| why.kind() != ErrorKind::OutOfMemory)
    }

    /// Makes a call that the driver needs memory for. If it has none, the pool gives back what is idle
    /// and the call is made again.
    pub(super) fn making_room<T>(
        self,
        mut call: impl FnMut() -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        call().or_else(|failure| match failure.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                self.pool().trim(self, 0);
                call()
            }
            _ => Err(failure),
        })
    }

    /// Frees a resource. If that fails the context is lost, and its next use says so.
    pub(super) fn release(self, free: impl FnOnce() -> Result<(), DriverError>) {
        if let Err(failure) = self.enter().and_then(|_entered| free().when("freeing a resource")) {
            tracing::debug!("{failure}");
        }
    }

    pub fn ordinal(self) -> usize {
        self.0.ordinal
    }

    pub fn name(self) -> &'static str {
        &self.0.name
    }

    pub fn capability(self) -> (u32, u32) {
        self.0.capability
    }

    pub fn sm_count(self) -> u32 {
        self.0.sm_count
    }

    /// What tiles are chosen for: this GPU's size, with the instructions that it is compiled for.
    pub fn hardware(self) -> Hardware {
        Hardware {
            target: Target::of(self.compiler().map_or(self.architecture(), |(_, known)| known)),
            sm_count: self.0.sm_count.into(),
            shared_bytes_per_sm: self.0.shared_bytes_per_sm.into(),
            ..Hardware::flagship(self.architecture())
        }
    }

    /// The number in its architecture's name: 90 for `sm_90`.
    pub fn architecture(self) -> u32 {
        10 * self.0.capability.0 + self.0.capability.1
    }

    /// The major version of CUDA that its driver is for.
    pub fn driver_version(self) -> Result<i32> {
        Ok(version()? / 1000)
    }

    /// The free bytes and the total.
    pub fn memory(self) -> Result<(usize, usize)> {
        let _entered = self.enter()?;
        result::mem_get_info().when("asked for its free memory")
    }

    pub(in crate::device) fn pool(self) -> &'static Pool {
        &self.0.pool
    }

    /// NVRTC, if the driver can run what it makes, and the architecture to ask it for.
    pub fn compiler(self) -> Result<(&'static Nvrtc, u32)> {
        let (nvrtc, driver) = (Nvrtc::get()?, self.driver_version()?);
        let (major, minor) = nvrtc.version();
        ensure!(
            major <= driver,
            Unavailable,
            "NVRTC {major}.{minor} is newer than the NVIDIA driver, which is for CUDA {driver}: \
             update the driver, or set FUSEGRAPH_NVRTC to an NVRTC {driver}"
        );
        // For a GPU that is newer than NVRTC, the driver compiles the PTX of an older one, but not Hopper's.
        let own = self.architecture();
        let runs = |&known: &u32| known == own || known < own && Target::of(known) != Target::Hopper;
        let architecture = nvrtc.architectures().iter().copied().filter(runs).max();
        let unknown = || error!(Unavailable, "NVRTC {major}.{minor} cannot compile for the {}", self.name());
        Ok((nvrtc, architecture.ok_or_else(unknown)?))
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal() == other.ordinal()
    }
}

impl Eq for Gpu {}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.ordinal(), self.name())
    }
}
