//! The few functions of MPI that are used, loaded at run time from a library of any of the three common ABIs.
//!
//! A handle is an `int` in MPICH's ABI and a pointer in the others. On the 64-bit little-endian systems that MPI is loaded
//! on, both are passed in a whole word, so one set of signatures serves them all.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use super::Collective;
use super::launcher::Launcher;
use crate::device::Wanted;
use crate::error::{Result, bail, ensure};
use crate::tensor::DType;

const HOW_TO_GET: &str = "Install the launcher's own MPI, as with `pip install mpich`, `apt install mpich` or `module load`, \
                          or set FUSEGRAPH_MPI to its library";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Abi {
    /// That of the MPI 5 standard.
    Standard,
    /// Also Intel MPI's, Cray's and MVAPICH's.
    Mpich,
    OpenMpi,
}

impl Abi {
    fn wanted(self) -> Wanted {
        let names: &[&str] = match self {
            Self::Standard => &["libmpi_abi.so.1"],
            Self::Mpich => &["libmpi.so.12", "libmpich.so.12"],
            Self::OpenMpi => &["libmpi.so.40"],
        };
        Wanted { names, in_wheel: &[] }
    }
}

type Handle = usize;

/// Each handle in the standard's ABI and in MPICH's, and the symbol whose address it is in Open MPI.
const HANDLES: [(Handle, Handle, &str); 7] = [
    (0x101, 0x4400_0000, "ompi_mpi_comm_world"),
    (0x143, 0x5400_0001, "ompi_mpi_errors_return"),
    (0x021, 0x5800_0003, "ompi_mpi_op_sum"),
    (0x247, 0x4c00_010d, "ompi_mpi_byte"),
    (0x210, 0x4c00_040a, "ompi_mpi_float"),
    (0x214, 0x4c00_080b, "ompi_mpi_double"),
    (0x258, 0x4c00_083a, "ompi_mpi_int64_t"),
];

type Reduce = unsafe extern "C" fn(*const u8, *mut u8, c_int, Handle, Handle, Handle, &mut Handle) -> c_int;

/// Only the thread that has opened it may use it.
pub(super) struct Mpi {
    pub rank: usize,
    pub size: usize,
    handles: [Handle; 7],
    all_reduce: Reduce,
    reduce_scatter: Reduce,
    all_gather:
        unsafe extern "C" fn(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle, &mut Handle) -> c_int,
    broadcast: unsafe extern "C" fn(*mut u8, c_int, Handle, c_int, Handle, &mut Handle) -> c_int,
    test: unsafe extern "C" fn(&mut Handle, &mut c_int, &mut [u64; 8]) -> c_int,
    describe: unsafe extern "C" fn(c_int, *mut c_char, &mut c_int) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
}

/// A collective under way.
pub(super) struct Request(Handle);

impl Mpi {
    pub fn open(launcher: &Launcher) -> Result<Self> {
        let setting = std::env::var_os("FUSEGRAPH_MPI").filter(|setting| !setting.is_empty());
        let files: Vec<_> = match &setting {
            Some(path) => launcher.abis.iter().flat_map(|abi| abi.wanted().at(Path::new(path))).collect(),
            None => launcher.abis.iter().flat_map(|abi| abi.wanted().everywhere()).collect(),
        };
        // SAFETY: the files are MPI libraries, by their names or by the user's word.
        let Some(mpi) = files.iter().find_map(|file| unsafe { Self::load(file) }) else {
            let place = setting.map_or(String::new(), |path| format!(" at {path:?}"));
            bail!(
                Unavailable,
                "{} has started this process, but no MPI library was found{place}. {HOW_TO_GET}",
                launcher.name
            )
        };
        // A library of another family takes each process for a world of its own.
        ensure!(
            launcher.size.is_none_or(|size| size == mpi.size),
            Unavailable,
            "{} has started {} ranks, but the MPI library sees {}. {HOW_TO_GET}",
            launcher.name,
            launcher.size.unwrap_or(0),
            mpi.size
        );
        Ok(mpi)
    }

    /// Loads and initialises a library, which is never unloaded. If it cannot reach the other ranks, it ends the process.
    ///
    /// # Safety
    /// The file is an MPI library.
    #[cfg(all(unix, target_endian = "little", target_pointer_width = "64"))]
    unsafe fn load(file: &Path) -> Option<Self> {
        use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
        type Query = unsafe extern "C" fn(Handle, &mut c_int) -> c_int;
        type Init = unsafe extern "C" fn(*mut c_void, *mut c_void, c_int, &mut c_int) -> c_int;

        // SAFETY: the caller's promise, and the signatures are those of `mpi.h`.
        unsafe {
            // Open MPI's plug-ins look its symbols up globally.
            let library =
                std::mem::ManuallyDrop::new(Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL).ok()?);
            let address =
                |name: &str| library.get::<*mut c_void>(name).ok().map(|symbol| symbol.into_raw().addr());
            let is_standard = address("MPI_Comm_c2f").or(address("MPIR_Dup_fn")).is_none()
                && address("MPI_Abi_get_version").is_some();
            let handles = HANDLES.map(|(standard, mpich, symbol)| {
                address(symbol).unwrap_or(if is_standard { standard } else { mpich })
            });
            let mut mpi = Self {
                rank: 0,
                size: 0,
                handles,
                all_reduce: *library.get("MPI_Iallreduce").ok()?,
                reduce_scatter: *library.get("MPI_Ireduce_scatter_block").ok()?,
                all_gather: *library.get("MPI_Iallgather").ok()?,
                broadcast: *library.get("MPI_Ibcast").ok()?,
                test: *library.get("MPI_Test").ok()?,
                describe: *library.get("MPI_Error_string").ok()?,
                finalize: *library.get("MPI_Finalize").ok()?,
            };
            let (funneled, [world, errors_return, ..]) = (if is_standard { 1024 } else { 1 }, handles);
            library.get::<Init>("MPI_Init_thread").ok()?(null_mut(), null_mut(), funneled, &mut 0);
            library.get::<unsafe extern "C" fn(Handle, Handle) -> c_int>("MPI_Comm_set_errhandler").ok()?(
                world,
                errors_return,
            );
            for (name, field) in [("MPI_Comm_rank", &mut mpi.rank), ("MPI_Comm_size", &mut mpi.size)] {
                let mut value = 0;
                library.get::<Query>(name).ok()?(world, &mut value);
                *field = value as usize;
            }
            Some(mpi)
        }
    }

    #[cfg(not(all(unix, target_endian = "little", target_pointer_width = "64")))]
    unsafe fn load(_: &Path) -> Option<Self> {
        None
    }

    fn check(&self, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = [0_u8; 2048];
        // SAFETY: no library's `MPI_MAX_ERROR_STRING` is that large.
        unsafe { (self.describe)(code, text.as_mut_ptr().cast(), &mut 0) };
        bail!(
            Collective,
            "MPI failed: {}",
            CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy()
        )
    }

    /// Starts a collective. The target of a broadcast must hold the source already.
    ///
    /// # Safety
    /// The sizes must suit the collective, and both buffers must stay as they are until the request has ended.
    pub unsafe fn start(
        &self,
        collective: Collective,
        dtype: DType,
        source: &[u8],
        target: &mut [u8],
    ) -> Result<Request> {
        let ([world, _, sum, byte, float, double, long], mut request) = (self.handles, 0);
        let sums = matches!(collective, Collective::AllReduce | Collective::ReduceScatter);
        let count = if sums { target.len() / dtype.size() } else { source.len() };
        let Ok(count) = c_int::try_from(count) else {
            bail!(Limit, "a collective has {count} elements, and the most is 2^31")
        };
        let kind = match dtype {
            DType::F32 => float,
            DType::F64 => double,
            _ => long,
        };
        let (source, target) = (source.as_ptr(), target.as_mut_ptr());
        // SAFETY: the caller's promise.
        self.check(unsafe {
            match collective {
                Collective::AllReduce => {
                    (self.all_reduce)(source, target, count, kind, sum, world, &mut request)
                }
                Collective::ReduceScatter => {
                    (self.reduce_scatter)(source, target, count, kind, sum, world, &mut request)
                }
                Collective::AllGather => {
                    (self.all_gather)(source, count, byte, target, count, byte, world, &mut request)
                }
                Collective::Broadcast { root } => {
                    (self.broadcast)(target, count, byte, root as c_int, world, &mut request)
                }
            }
        })?;
        Ok(Request(request))
    }

    /// Makes progress, and says whether the request has ended.
    pub fn has_ended(&self, request: &mut Request) -> Result<bool> {
        let mut has_ended = 0;
        // SAFETY: the request is this library's, and the status has room for any library's.
        self.check(unsafe { (self.test)(&mut request.0, &mut has_ended, &mut [0; 8]) })
            .map(|()| has_ended != 0)
    }

    pub fn finalize(self) {
        // SAFETY: it takes no arguments, and nothing uses the library afterwards.
        unsafe { (self.finalize)() };
    }
}
