//! A launch plan that is ready to run on a GPU: its weights, its functions, its bindings and its runners.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use parking_lot::Mutex;

use super::binding::CudaBinding;
use super::functions::Functions;
use super::health::Fault;
use super::lower::Lowered;
use super::plan::LaunchPlan;
use super::runner::{Launching, Run, Runner};
use super::sources::Sources;
use super::weights::upload;
use crate::backend::binding::KEPT_BINDINGS;
use crate::backend::recent::Recent;
use crate::backend::{Completion, Destination, Stopwatch};
use crate::device::cuda::{Gpu, GpuMemory, Stream};
use crate::error::Result;
use crate::tensor::{Location, Sizes, Tensor};

pub(super) struct CudaExecutable {
    pub gpu: Gpu,
    pub plan: LaunchPlan,
    /// One for each concurrent run so far. They are dropped first, and wait for what uses the rest.
    idle: Mutex<Vec<Runner>>,
    pub functions: Functions,
    pub weights: Vec<Arc<GpuMemory>>,
    bindings: Mutex<Recent<Arc<CudaBinding>, KEPT_BINDINGS>>,
}

/// A run on a caller's stream.
struct Enqueued {
    /// `None` only while it is dropped.
    runner: Option<Runner>,
    binding: Arc<CudaBinding>,
    /// If the run was captured: its stream, and the inputs that the caller's graph reads.
    capture: Option<(ManuallyDrop<Stream>, Vec<Tensor>)>,
    executable: Arc<CudaExecutable>,
}

impl CudaExecutable {
    pub fn new(gpu: Gpu, plan: LaunchPlan, sources: Option<Sources>, weights: Vec<Arc<GpuMemory>>) -> Self {
        let functions = Functions::new(gpu, &plan, sources);
        Self { gpu, plan, functions, weights, bindings: Mutex::default(), idle: Mutex::default() }
    }

    pub fn upload(gpu: Gpu, Lowered { plan, sources, tensors, .. }: Lowered) -> Result<Self> {
        let weights = upload(&plan.weights, &tensors, gpu)?;
        Ok(Self::new(gpu, plan, Some(sources), weights))
    }

    pub fn bind(&self, sizes: &Sizes) -> Result<Arc<CudaBinding>, Fault> {
        if let Some(binding) = self.bindings.lock().get(sizes) {
            return Ok(binding.clone());
        }
        // Runs at other sizes go on while this one waits for the compiler.
        let (_span, latest) =
            (tracing::debug_span!("bind", %sizes).entered(), self.bindings.lock().latest().cloned());
        let binding = Arc::new(CudaBinding::new(self, sizes, latest.as_deref())?);
        self.bindings.lock().insert(sizes, binding.clone());
        Ok(binding)
    }

    fn runner_for(&self, stream: Option<&Stream>) -> Result<Runner> {
        let mut idle = self.idle.lock();
        let free =
            idle.iter_mut().rposition(|runner| runner.is_free_for(stream)).map(|place| idle.remove(place));
        drop(idle);
        free.map_or_else(|| Runner::new(self.gpu, &self.plan), Ok)
    }

    /// Enqueues a run on a stream of its own, and waits for it.
    pub fn run(
        &self,
        binding: &CudaBinding,
        inputs: &[Location<'_>],
        outputs: &mut [Destination<'_>],
        stopwatch: Option<&Stopwatch>,
    ) -> Result<()> {
        let (_entered, plan) = (self.gpu.enter()?, &self.plan);
        let (mut runner, how) =
            (self.runner_for(None)?, stopwatch.map_or(Launching::Fastest, Launching::Timed));
        // SAFETY: the run is waited for before any borrow ends.
        unsafe { runner.enqueue(Run { plan, binding, inputs, outputs }, None, how) }?;
        // A runner that the driver failed in is in an unknown state, and is dropped.
        let outcome = runner.wait(plan, binding)?;
        self.idle.lock().push(runner);
        outcome
    }

    /// # Safety
    /// As for [`Executable::enqueue`](crate::backend::Executable::enqueue).
    pub unsafe fn enqueue(
        self: Arc<Self>,
        binding: Arc<CudaBinding>,
        inputs: Vec<Tensor>,
        outputs: &mut [Destination<'_>],
        stream: ManuallyDrop<Stream>,
    ) -> Result<Box<dyn Completion>> {
        let _entered = self.gpu.enter()?;
        // A graph may be launched on any stream, so the runner that it uses must have nothing else in flight.
        let is_captured = stream.is_capturing()?;
        let mut runner = self.runner_for((!is_captured).then_some(&stream))?;
        let locations: Vec<_> = inputs.iter().map(Tensor::location).collect();
        let run = Run { plan: &self.plan, binding: &binding, inputs: &locations, outputs };
        let how = if is_captured { Launching::Singly } else { Launching::Fastest };
        // SAFETY: the caller keeps the outputs. The runner keeps the inputs and waits before it is dropped; after a
        // capture the result keeps both, and the caller keeps that.
        unsafe { runner.enqueue(run, Some(&stream), how) }?;
        let capture = match is_captured {
            true => Some((stream, inputs)),
            false => runner.mark(&stream, inputs).map(|()| None)?,
        };
        Ok(Box::new(Enqueued { runner: Some(runner), binding, capture, executable: self }))
    }
}

impl Completion for Enqueued {
    fn wait(&mut self) -> Result<()> {
        let (_entered, runner) =
            (self.executable.gpu.enter()?, self.runner.as_mut().expect("it is not dropped"));
        self.capture.as_ref().map(|(stream, _)| runner.mark(stream, Vec::new())).transpose()?;
        runner.wait(&self.executable.plan, &self.binding)?
    }
}

impl Drop for Enqueued {
    fn drop(&mut self) {
        self.executable.idle.lock().extend(self.runner.take());
    }
}
