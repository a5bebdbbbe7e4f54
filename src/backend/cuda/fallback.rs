//! A CUDA program, which is planned again with slower kernels if the family of its tensor-core kernels fails.
//!
//! Functions are compiled, checked and loaded, and tensor maps first encoded, before any launch of the run that
//! needs them. So a family fails before the run has changed anything. Every family reads the same weights.

use std::ffi::c_void;
use std::sync::Arc;

use fusegraph_codegen::cuda::MmaKind;
use parking_lot::Mutex;

use super::health::Fault;
use super::{CudaExecutable, Lowered, lower_on};
use crate::backend::{Completion, Destination, Executable, Stopwatch};
use crate::device::cuda::Stream;
use crate::error::Result;
use crate::fuse::StorageClass;
use crate::schedule::Plan;
use crate::tensor::{Location, ShapeEnv, Sizes, Tensor};

pub(super) struct WithFallback {
    current: Mutex<Arc<CudaExecutable>>,
    /// What to plan again from, if any kernel can be replaced. The constants are left out, as the GPU has them.
    source: Option<(Plan, ShapeEnv)>,
}

impl WithFallback {
    pub fn new(first: CudaExecutable, source: Option<(Plan, ShapeEnv)>) -> Self {
        let is_plain = (0..first.plan.functions.len()).all(|it| first.functions.family(it) == MmaKind::Plain);
        let mut source = source.filter(|_| !is_plain);
        for buffer in source.iter_mut().flat_map(|(plan, _)| &mut plan.work.buffers) {
            if let StorageClass::Constant(tensor) = &mut buffer.class {
                *tensor = Tensor::scalar(0_u8);
            }
        }
        Self { current: Mutex::new(Arc::new(first)), source }
    }

    /// The executable that `prepare` succeeds on, and its result. Each fault rules a family out.
    pub fn prepared<T>(
        &self,
        prepare: impl Fn(&CudaExecutable) -> Result<T, Fault>,
    ) -> Result<(Arc<CudaExecutable>, T)> {
        loop {
            let executable = self.current.lock().clone();
            let (gpu, weights) = (executable.gpu, &executable.weights);
            let (plan, env) = match (prepare(&executable), &self.source) {
                (Ok(result), _) => return Ok((executable, result)),
                (Err(fault), None) => return Err(fault.error),
                (Err(fault), Some(source)) => fault.contain(gpu).map(|()| source)?,
            };
            let mut current = self.current.lock();
            if Arc::ptr_eq(&current, &executable) {
                let Lowered { plan, sources, .. } = lower_on(plan, gpu, env, false)?;
                *current = Arc::new(CudaExecutable::new(gpu, plan, Some(sources), weights.clone()));
            }
        }
    }
}

impl Executable for WithFallback {
    fn run(
        &self,
        sizes: &Sizes,
        inputs: &[Location<'_>],
        outputs: &mut [Destination<'_>],
        stopwatch: Option<&Stopwatch>,
    ) -> Result<()> {
        let (executable, binding) = self.prepared(|executable| executable.bind(sizes))?;
        executable.run(&binding, inputs, outputs, stopwatch)
    }

    unsafe fn enqueue(
        &self,
        sizes: &Sizes,
        inputs: Vec<Tensor>,
        outputs: &mut [Destination<'_>],
        stream: *mut c_void,
    ) -> Result<Box<dyn Completion>> {
        let (executable, binding) = self.prepared(|executable| executable.bind(sizes))?;
        // SAFETY: the caller promises that the stream is this GPU's, and that it and the outputs last.
        unsafe {
            let stream = Stream::borrow(executable.gpu, stream.cast());
            executable.enqueue(binding, inputs, outputs, stream)
        }
    }

    fn compilations(&self) -> usize {
        self.current.lock().functions.compilations()
    }
}
