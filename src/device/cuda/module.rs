//! Compiled code, loaded on a GPU.

use std::ffi::CString;
use std::sync::Arc;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUresult};

use super::driver::While;
use super::{Binary, Gpu};
use crate::error::{Result, error};

pub(crate) struct Module {
    gpu: Gpu,
    handle: sys::CUmodule,
}

/// A kernel, which keeps its module loaded.
#[derive(Clone)]
pub(crate) struct Function {
    _module: Arc<Module>,
    pub(super) handle: sys::CUfunction,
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

    pub fn function(self: &Arc<Self>, name: &str) -> Result<Function> {
        let name =
            CString::new(name).map_err(|why| error!(Internal, "a kernel's name is not valid: {why}"))?;
        // SAFETY: the module is loaded.
        let handle = unsafe { result::module::get_function(self.handle, name) }.when("finding a kernel")?;
        Ok(Function { _module: self.clone(), handle })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: none of its functions is left, and whoever launched one kept it until it had run.
        self.gpu.release(|| unsafe { result::module::unload(self.handle) });
    }
}
