//! NVRTC, NVIDIA's compiler of CUDA C++ as a library. It needs no GPU and no driver.
//!
//! The functions are looked up here, as cudarc cannot be told which file to load.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use fusegraph_codegen::cuda::Target;
use libloading::Library;

use super::driver;
use crate::device::locate::{self, NVRTC};
use crate::error::{Result, ensure, error};

const HOW_TO_GET: &str = "Install it with `pip install nvidia-cuda-nvrtc` (`nvidia-cuda-nvrtc-cu12` for a \
    CUDA 12 driver), with conda's `cuda-nvrtc` or with the CUDA toolkit, and if it is not found then, set \
    FUSEGRAPH_NVRTC to the library or its folder";

/// `ptxas` is asked to log each kernel's registers and spills.
pub(super) const OPTIONS: [&str; 2] = ["--std=c++17", "--ptxas-options=-v"];

type Program = *mut c_void;
/// 0 is success.
type Status = c_int;
type Strings = *const *const c_char;

/// The functions that give the size and the bytes of one of a compilation's outputs.
struct Output {
    size: unsafe extern "C" fn(Program, &mut usize) -> Status,
    bytes: unsafe extern "C" fn(Program, *mut u8) -> Status,
}

pub(crate) struct Nvrtc {
    version: (i32, i32),
    architectures: Vec<u32>,
    create:
        unsafe extern "C" fn(&mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> Status,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> Status,
    destroy: unsafe extern "C" fn(&mut Program) -> Status,
    cubin: Output,
    ptx: Output,
    log: Output,
}

/// A compiled translation unit.
pub(crate) struct Binary {
    pub cubin: Vec<u8>,
    /// It ends with a zero byte.
    pub ptx: Vec<u8>,
    pub log: Vec<u8>,
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(Nvrtc::find);
        NVRTC.as_ref().map_err(Clone::clone)
    }

    fn find() -> Result<Self> {
        if let Some(setting) = std::env::var_os("FUSEGRAPH_NVRTC").filter(|setting| !setting.is_empty()) {
            let unusable =
                |why| error!(Unavailable, "FUSEGRAPH_NVRTC is {setting:?}, but {why}. {HOW_TO_GET}");
            let file = NVRTC.at(Path::new(&setting)).into_iter().next();
            let file = file.and_then(|file| std::path::absolute(file).ok());
            let file = file.ok_or_else(|| unusable("NVRTC is not there".to_owned()))?;
            return Self::load(&file).map_err(|why| unusable(format!("that is no usable NVRTC ({why})")));
        }
        // One that is newer than the driver is the last resort: it can still compile for a target.
        let newest = driver::version().map_or(i32::MAX, |version| version / 1000);
        let mut too_new = None;
        let found = NVRTC.everywhere().filter_map(|file| Self::load(&file).ok());
        for nvrtc in found.filter(|nvrtc| nvrtc.version.0 >= 12) {
            if nvrtc.version.0 <= newest {
                return Ok(nvrtc);
            }
            too_new.get_or_insert(nvrtc);
        }
        too_new.ok_or_else(|| {
            error!(Unavailable, "NVRTC, which compiles kernels for CUDA, was not found. {HOW_TO_GET}")
        })
    }

    fn load(file: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: NVRTC's initialisers have no preconditions, the signatures are those of `nvrtc.h`,
        // the list has room for the count, and neither library is ever unloaded.
        unsafe {
            let builtins = locate::builtins(file).and_then(|builtins| Library::new(builtins).ok());
            let library = Library::new(file)?;
            let output = |name: &str| -> Result<Output, libloading::Error> {
                let (size, bytes) = (format!("nvrtcGet{name}Size"), format!("nvrtcGet{name}"));
                Ok(Output { size: *library.get(&size)?, bytes: *library.get(&bytes)? })
            };
            let (mut major, mut minor, mut count) = (0, 0, 0);
            library.get::<unsafe extern "C" fn(&mut c_int, &mut c_int) -> Status>("nvrtcVersion")?(
                &mut major, &mut minor,
            );
            library.get::<unsafe extern "C" fn(&mut c_int) -> Status>("nvrtcGetNumSupportedArchs")?(
                &mut count,
            );
            let mut architectures = vec![0; count as usize];
            library.get::<unsafe extern "C" fn(*mut u32) -> Status>("nvrtcGetSupportedArchs")?(
                architectures.as_mut_ptr(),
            );
            architectures.retain(|&architecture| architecture >= 75);
            let nvrtc = Self {
                version: (major, minor),
                architectures,
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                cubin: output("CUBIN")?,
                ptx: output("PTX")?,
                log: output("ProgramLog")?,
            };
            std::mem::forget((builtins, library));
            tracing::debug!("loaded NVRTC {major}.{minor} from {}", file.display());
            Ok(nvrtc)
        }
    }

    pub fn version(&self) -> (i32, i32) {
        self.version
    }

    /// Those that both it and the kernels support, each as the number in its name: 90 for `sm_90`.
    pub fn architectures(&self) -> &[u32] {
        &self.architectures
    }

    pub(super) fn compile(&self, source: &str, architecture: u32) -> Result<Binary> {
        let text = |text: &str| CString::new(text).map_err(|why| error!(Internal, "CUDA source has a {why}"));
        let target = format!("--gpu-architecture=sm_{architecture}{}", Target::of(architecture).suffix());
        // Newer versions have a cache of their own, which would repeat ours and skip the run of `ptxas`.
        let uncached = (self.version >= (12, 9)).then_some("--no-cache");
        let options =
            OPTIONS.into_iter().chain([&*target]).chain(uncached).map(text).collect::<Result<Vec<_>>>()?;
        let pointers: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let (source, mut program) = (text(source)?, null_mut());
        // SAFETY: the strings end with zeros and outlive the calls, each buffer has the size that
        // NVRTC asks for, and the program is destroyed once, after its last use.
        let (status, binary) = unsafe {
            let status =
                (self.create)(&mut program, source.as_ptr(), c"kernels.cu".as_ptr(), 0, null(), null());
            ensure!(status == 0, OutOfMemory, "NVRTC could not start a compilation (status {status})");
            let status = (self.compile)(program, pointers.len() as c_int, pointers.as_ptr());
            let [cubin, ptx, log] = [&self.cubin, &self.ptx, &self.log].map(|output| {
                let mut size = 0;
                (output.size)(program, &mut size);
                let mut bytes = vec![0; size];
                if size > 0 {
                    (output.bytes)(program, bytes.as_mut_ptr());
                }
                bytes
            });
            (self.destroy)(&mut program);
            (status, Binary { cubin, ptx, log })
        };
        let log = String::from_utf8_lossy(&binary.log);
        let is_whole = status == 0 && !binary.cubin.is_empty() && binary.ptx.last() == Some(&0);
        ensure!(is_whole, Internal, "NVRTC could not compile a kernel:\n{}", log.trim_end_matches('\0'));
        Ok(binary)
    }
}

impl Binary {
    /// The registers that each thread of a kernel uses, and the bytes that it spills.
    pub fn usage(&self, kernel: &str) -> Option<(u32, u32)> {
        let log = String::from_utf8_lossy(&self.log);
        let (_, report) = log.split_once(&format!("Function properties for {kernel}\n"))?;
        let before = |words: &str| report.split_once(words)?.0.rsplit(' ').next()?.parse().ok();
        Some((before(" registers")?, before(" bytes spill stores")?))
    }
}
