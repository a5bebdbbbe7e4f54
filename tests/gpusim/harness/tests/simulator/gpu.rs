//! A context of a test's own on the simulator, and short ways to run kernels in it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaSlice, CudaStream, DevicePtr, DeviceRepr, DriverError,
    LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::{CompileOptions, Ptx, compile_ptx_with_opts};
use gpusim_harness::simulator;

pub type Result<T = ()> = std::result::Result<T, DriverError>;

pub struct Gpu {
    pub stream: Arc<CudaStream>,
    pub context: Arc<CudaContext>,
    arch: &'static str,
    /// The simulator's settings belong to the process, so tests take turns.
    _turn: MutexGuard<'static, ()>,
}

pub fn compile(source: &str, arch: &str) -> Ptx {
    simulator();
    let options = CompileOptions { options: vec![format!("-arch={arch}")], ..CompileOptions::default() };
    compile_ptx_with_opts(source, options).unwrap_or_else(|error| panic!("{error}"))
}

impl Gpu {
    pub fn new(arch: &'static str) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        simulator().set("ARCH", arch);
        simulator().take_report();
        let context = CudaContext::new_non_primary(0, 0).unwrap();
        // SAFETY: the tests order their streams themselves, or mean not to.
        unsafe { context.disable_event_tracking() };
        Self { stream: context.new_stream().unwrap(), context, arch, _turn: turn }
    }

    pub fn module(&self, source: &str) -> Arc<CudaModule> {
        self.context.load_module(compile(source, self.arch)).unwrap()
    }

    /// The kernel named `test`.
    pub fn kernel(&self, source: &str) -> CudaFunction {
        self.module(source).load_function("test").unwrap()
    }

    pub fn upload<T: DeviceRepr>(&self, values: &[T]) -> CudaSlice<T> {
        let buffer = self.stream.clone_htod(values).unwrap();
        self.stream.synchronize().unwrap();
        buffer
    }

    pub fn address<T>(&self, buffer: &CudaSlice<T>) -> u64 {
        buffer.device_ptr(&self.stream).0
    }

    /// Runs a kernel on one buffer, and returns what the buffer then holds.
    pub fn run<T: DeviceRepr>(
        &self,
        kernel: &CudaFunction,
        [blocks, threads]: [u32; 2],
        data: &[T],
    ) -> Result<Vec<T>> {
        let buffer = self.upload(data);
        launch(&self.stream, kernel, shape(blocks, threads), &[self.address(&buffer)])?;
        self.stream.clone_dtoh(&buffer)
    }
}

pub fn shape(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 }
}

/// Launches a kernel whose parameters all have 64 bits.
pub fn launch(stream: &CudaStream, kernel: &CudaFunction, shape: LaunchConfig, arguments: &[u64]) -> Result {
    let mut builder = stream.launch_builder(kernel);
    arguments.iter().for_each(|argument| _ = builder.arg(argument));
    // SAFETY: the arguments are the kernel's, and the simulator checks what it does with them.
    unsafe { builder.launch(shape) }.map(drop)
}

/// Asserts that a call failed with a code, and that the simulator's report has all of `words`.
#[track_caller]
pub fn assert_fault<T>(result: Result<T>, code: CUresult, words: &[&str]) {
    let report = simulator().take_report();
    assert_eq!(result.err(), Some(DriverError(code)), "{words:?}: {report}");
    assert!(words.iter().all(|word| report.contains(word)), "{words:?} are not all in: {report}");
}

/// Runs a body with `FAULT` defined as 0, which must pass, and as 1, which must fail as described.
#[track_caller]
pub fn assert_planted(arch: &'static str, threads: u32, body: &str, code: CUresult, words: &[&str]) {
    for fault in [0, 1] {
        let gpu = Gpu::new(arch);
        let kernel = gpu.kernel(&format!(
            "#define FAULT {fault}
             #define SHARED(pointer) (unsigned)__cvta_generic_to_shared(pointer)
             extern \"C\" __global__ void test(int* x) {{
                 __shared__ __align__(1024) int s[2048];
                 int t = threadIdx.x;
                 {body}
             }}"
        ));
        let result = gpu.run(&kernel, [1, threads], &[1; 256]);
        if fault == 0 {
            assert!(result.is_ok(), "{body}\n{}", simulator().take_report());
        } else {
            assert_fault(result, code, &[&["kernel `test`"], words].concat());
            assert_eq!(gpu.context.synchronize(), Err(DriverError(code)), "the error sticks");
        }
    }
}
