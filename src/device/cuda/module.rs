//! Compiled code, loaded on a GPU.

use std::ffi::CString;
use std::sync::Arc;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUfunction_attribute, CUresult};

use super::driver::While;
use super::{Binary, Gpu};
use crate::error::{Result, error};

/// The most shared memory that a kernel may have without asking for more.
const DEFAULT_SHARED_BYTES: u32 = 48 * 1024;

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
    /// Loads the cubin, which any driver of NVRTC's major version takes, or else the PTX.
    pub fn load(gpu: Gpu, binary: &Binary) -> Result<Arc<Self>> {
        gpu.enter()?;
        // SAFETY: NVRTC made both images, and the PTX ends with a zero byte.
        let handle = unsafe {
            match result::module::load_data(binary.cubin.as_ptr().cast()) {
                Err(DriverError(
                    CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU | CUresult::CUDA_ERROR_INVALID_IMAGE,
                )) => result::module::load_data(binary.ptx.as_ptr().cast()),
                loaded => loaded,
            }
        };
        Ok(Arc::new(Self { gpu, handle: handle.when("loading kernels")? }))
    }

    pub fn function(self: &Arc<Self>, name: &str, shared_bytes: u32) -> Result<Function> {
        let name =
            CString::new(name).map_err(|why| error!(Internal, "a kernel's name is not valid: {why}"))?;
        // SAFETY: the module is loaded.
        let handle = unsafe { result::module::get_function(self.handle, name) }.when("finding a kernel")?;
        if shared_bytes > DEFAULT_SHARED_BYTES {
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
