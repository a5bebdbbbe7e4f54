//! The few functions of NCCL that are used, loaded at run time, and one communicator.

use std::ffi::{CStr, c_char, c_int};
use std::path::Path;

use libloading::Library;

use super::Collective;
use crate::device::Wanted;
use crate::device::cuda::{Address, Event, Gpu, Stream};
use crate::error::{Result, bail, ensure, error};
use crate::tensor::{DType, Tensor};

const NCCL: Wanted = Wanted { names: &["libnccl.so.2"], in_wheel: &["nvidia/nccl/lib", "nvidia/cu13/lib"] };

// The values of `ncclRedOp_t` and `ncclDataType_t`.
const SUM: c_int = 0;
const BYTES: c_int = 1;
const INT64: c_int = 4;
const FLOAT32: c_int = 7;
const FLOAT64: c_int = 8;

/// By which the ranks of one communicator find each other.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

type Handle = usize;
/// The last `int` is the operation of a reduction, or the root of a broadcast.
type Call = unsafe extern "C" fn(Address, Address, usize, c_int, c_int, Handle, Handle) -> c_int;

pub(super) struct Nccl {
    unique_id: unsafe extern "C" fn(&mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(&mut Handle, c_int, UniqueId, c_int) -> c_int,
    all_reduce: Call,
    reduce_scatter: Call,
    broadcast: Call,
    all_gather: unsafe extern "C" fn(Address, Address, usize, c_int, Handle, Handle) -> c_int,
    async_error: unsafe extern "C" fn(Handle, &mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Handle) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Nccl {
    pub fn open() -> Result<Self> {
        let setting = std::env::var_os("FUSEGRAPH_NCCL").filter(|setting| !setting.is_empty());
        let files = setting.map_or_else(|| NCCL.everywhere().collect(), |path| NCCL.at(Path::new(&path)));
        files.iter().find_map(|file| Self::load(file).ok()).ok_or_else(|| {
            let advice =
                "Install it, as with `pip install nvidia-nccl-cu13`, or set FUSEGRAPH_NCCL to its library";
            error!(Unavailable, "NCCL, which GPUs exchange data with, was not found. {advice}")
        })
    }

    fn load(file: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: NCCL's initialisers have no preconditions, the signatures are those of `nccl.h`, and it is never unloaded.
        unsafe {
            let library = std::mem::ManuallyDrop::new(Library::new(file)?);
            Ok(Self {
                unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRank")?,
                all_reduce: *library.get("ncclAllReduce")?,
                reduce_scatter: *library.get("ncclReduceScatter")?,
                broadcast: *library.get("ncclBroadcast")?,
                all_gather: *library.get("ncclAllGather")?,
                async_error: *library.get("ncclCommGetAsyncError")?,
                abort: *library.get("ncclCommAbort")?,
                describe: *library.get("ncclGetErrorString")?,
            })
        }
    }

    fn check(&self, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static C string for any code.
        let text = unsafe { CStr::from_ptr((self.describe)(code)) };
        bail!(Collective, "NCCL failed: {}", text.to_string_lossy())
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: it writes the id.
        self.check(unsafe { (self.unique_id)(&mut id) }).map(|()| id)
    }

    /// Waits for all the ranks, which must each have a GPU of their own.
    pub fn connect(self, gpu: Gpu, id: UniqueId, rank: usize, size: usize) -> Result<Communicator> {
        let (_entered, mut handle) = (gpu.enter()?, 0);
        let (stream, end) = (Stream::new(gpu)?, Event::new(gpu)?);
        // SAFETY: the GPU's context is current, and the id is from rank 0.
        self.check(unsafe { (self.init_rank)(&mut handle, size as c_int, id, rank as c_int) })?;
        Ok(Communicator { nccl: self, handle, gpu, stream, end })
    }
}

/// Its collectives run on a stream of their own, beside the kernels. Dropping it stops any that is under way.
pub(super) struct Communicator {
    nccl: Nccl,
    handle: Handle,
    gpu: Gpu,
    stream: Stream,
    end: Event,
}

impl Communicator {
    /// # Safety
    /// The tensors' sizes must suit the collective. They must live, and nothing may use the target, until it has ended.
    pub unsafe fn start(&self, collective: Collective, source: &Tensor, target: &Tensor) -> Result<()> {
        let Self { ref nccl, handle, gpu, .. } = *self;
        ensure!(
            source.device().gpu() == Some(gpu),
            Input,
            "a rank's collectives must all be on one GPU, cuda:{}",
            gpu.ordinal()
        );
        let (_entered, stream, bytes) = (gpu.enter()?, self.stream.handle(), source.byte_len());
        let kind = match source.dtype() {
            DType::F32 => FLOAT32,
            DType::F64 => FLOAT64,
            _ => INT64,
        };
        let [from, to] = [source, target].map(|tensor| tensor.cuda_address().unwrap_or(0));
        // SAFETY: the caller's promise. The kernels that wrote the source have ended, as the run that they are in has.
        nccl.check(unsafe {
            match collective {
                Collective::AllReduce => {
                    (nccl.all_reduce)(from, to, target.elements(), kind, SUM, handle, stream)
                }
                Collective::ReduceScatter => {
                    (nccl.reduce_scatter)(from, to, target.elements(), kind, SUM, handle, stream)
                }
                Collective::AllGather => (nccl.all_gather)(from, to, bytes, BYTES, handle, stream),
                Collective::Broadcast { root } => {
                    (nccl.broadcast)(from, to, bytes, BYTES, root as c_int, handle, stream)
                }
            }
        })?;
        self.stream.signal(&self.end)
    }

    pub fn has_ended(&self) -> Result<bool> {
        let (_entered, mut error) = (self.gpu.enter()?, 0);
        // SAFETY: the communicator is alive.
        let code = unsafe { (self.nccl.async_error)(self.handle, &mut error) };
        self.nccl.check(code).and(self.nccl.check(error))?;
        if self.end.is_reached() { self.stream.synchronize().map(|()| true) } else { Ok(false) }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: the communicator is alive, and is not used again.
        unsafe { (self.nccl.abort)(self.handle) };
    }
}
