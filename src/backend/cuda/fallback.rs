//! A program with tensor-core kernels, which is planned again with slower ones if their family fails.
//!
//! Functions are compiled, checked and loaded, and tensor maps first encoded, before any launch of the run that
//! needs them. So a family fails before the run has changed anything. Every family reads the same weights.

use std::sync::Arc;

use parking_lot::Mutex;

use super::health::Fault;
use super::{CudaExecutable, Lowered, lower_on};
use crate::backend::{Destination, Executable, Stopwatch};
use crate::error::Result;
use crate::fuse::Home;
use crate::schedule::Plan;
use crate::tensor::{Bounds, Location, Sizes, Tensor};

pub(super) struct WithFallback {
    /// The scheduler's plan, without its constants, which are on the GPU.
    plan: Plan,
    bounds: Bounds,
    current: Mutex<Arc<CudaExecutable>>,
}

impl WithFallback {
    pub fn new(first: CudaExecutable, mut plan: Plan, bounds: &Bounds) -> Self {
        for buffer in &mut plan.work.buffers {
            if let Home::Constant(tensor) = &mut buffer.home {
                *tensor = Tensor::scalar(0_u8);
            }
        }
        Self { plan, bounds: bounds.clone(), current: Mutex::new(Arc::new(first)) }
    }

    /// The executable that `prepare` succeeds on, and its result. Each fault rules a family out.
    pub fn prepared<T>(
        &self,
        prepare: impl Fn(&CudaExecutable) -> Result<T, Fault>,
    ) -> Result<(Arc<CudaExecutable>, T)> {
        loop {
            let executable = self.current.lock().clone();
            let (gpu, weights) = (executable.gpu, &executable.weights);
            match prepare(&executable) {
                Ok(result) => return Ok((executable, result)),
                Err(fault) => fault.contain(gpu)?,
            }
            let mut current = self.current.lock();
            if Arc::ptr_eq(&current, &executable) {
                let Lowered { plan, sources, .. } = lower_on(&self.plan, gpu, &self.bounds, false)?;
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
        executable.run_bound(&binding, inputs, outputs, stopwatch)
    }

    fn compilations(&self) -> usize {
        self.current.lock().compilations()
    }
}
