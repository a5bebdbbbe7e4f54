//! Compiled code, loaded on a GPU.

use std::ffi::CString;
use std::sync::Arc;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUfunction_attribute, CUresult};

use super::driver::While;
use super::{Binary, Gpu};
use crate::error::{Result, ensure, error};

pub(crate) struct Module {
    gpu: Gpu,
    handle: sys::CUmodule,
}

/// A kernel, which keeps its module loaded.
#[derive(Clone)]
pub(crate) struct Function {
    _module: Arc<Module>,
    pub(super) handle: sys::CUfunction,
    /// The dynamic shared memory that each of its blocks is launched with.
    pub(super) shared_bytes: u32,
}

// SAFETY: modules and functions belong to a context, and any thread may use them.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}
// SAFETY: as above.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Module {
    /// Loads the cubin, which any driver of NVRTC's major version takes, or else the PTX. Drivers have
    /// several codes for a cubin that is not for their GPU, so any but a lack of memory counts as that.
    pub fn load(gpu: Gpu, binary: &Binary) -> Result<Arc<Self>> {
        let _entered = gpu.enter()?;
        // SAFETY: the PTX ends with a zero byte, and the cubin's header gives its length. Both are code,
        // from NVRTC or from a cache or a saved program, which the user trusts as they would a library.
        let load =
            |image: &[u8]| gpu.making_room(|| unsafe { result::module::load_data(image.as_ptr().cast()) });
        let handle = match load(&binary.cubin) {
            Err(failure) if failure.0 != CUresult::CUDA_ERROR_OUT_OF_MEMORY => load(&binary.ptx),
            loaded => loaded,
        };
        ensure!(
            handle != Err(DriverError(CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION)),
            Unavailable,
            "the kernels were not compiled for the {}, and their NVRTC is newer than the NVIDIA driver: \
             update the driver, or compile them for sm_{}",
            gpu.name(),
            gpu.architecture()
        );
        Ok(Arc::new(Self { gpu, handle: handle.when("loading kernels")? }))
    }

    pub fn function(self: &Arc<Self>, name: &str, shared_bytes: u32) -> Result<Function> {
        let name =
            CString::new(name).map_err(|why| error!(Internal, "a kernel's name is not valid: {why}"))?;
        let _entered = self.gpu.enter()?;
        // SAFETY: the module is loaded.
        let find = || unsafe { result::module::get_function(self.handle, name.clone()) };
        let handle = self.gpu.making_room(find).when("finding a kernel")?;
        // The 48 KiB that a kernel has without asking include its static memory, which only `ptxas` knows.
        if shared_bytes > 0 {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the driver gave this function just now.
            unsafe { result::function::set_function_attribute(handle, limit, shared_bytes as i32) }
                .when("giving a kernel its shared memory")?;
        }
        Ok(Function { _module: self.clone(), handle, shared_bytes })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: none of its functions is left, and whoever launched one kept it until it had run.
        self.gpu.release(|| unsafe { result::module::unload(self.handle) });
    }
}
