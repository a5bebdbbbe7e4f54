//! Runs that are put on a CUDA stream of the caller's, and are not waited for.

use std::ffi::c_void;
use std::fmt;

use super::buffers::Lent;
use super::run::States;
use super::{Buffers, Engine, Inputs, Program};
use crate::backend::Completion;
use crate::error::{Result, bail, ensure};

/// A run that has been [put on a stream](Program::enqueue). Dropping this neither stops the run nor waits for it.
pub struct Enqueued(Box<dyn Completion>);

impl Program {
    /// Puts a run on `stream`, a `CUstream` or null, after the work that is there, and returns without waiting.
    /// Later work on the stream may read the outputs, which go into `buffers` on the GPU.
    ///
    /// [`Tensor::from_cuda_async`](crate::Tensor::from_cuda_async) and [`Buffers::with_cuda_async`] lend memory
    /// with no wait. An input that is on the host is uploaded first. The first run at some sizes may have to compile.
    ///
    /// If the stream is being captured, the run becomes part of the caller's CUDA graph.
    ///
    /// # Safety
    /// `stream` must belong to the primary context of the program's GPU, and outlive the result. Until the run
    /// has ended, the lent memory must stay allocated and be used only in the stream's order. After a capture,
    /// the result must outlive every launch of the graph, and those launches must not overlap.
    pub unsafe fn enqueue<'a>(
        &self,
        inputs: impl Into<Inputs<'a>>,
        buffers: Buffers<'_>,
        stream: *mut c_void,
    ) -> Result<Enqueued> {
        let (compiled, device) = (&self.0, self.device());
        compiled.require_no_assignments()?;
        let Engine::Kernels(executable) = &compiled.engine else {
            bail!(
                Unsupported,
                "a program with a branch, a `while` loop or a size from data waits for the GPU, so it cannot be enqueued"
            )
        };
        let (values, sizes) = compiled.signature.bind(inputs.into(), &States::new(), device)?;
        let mut lent =
            buffers.ordered(&compiled.signature.outputs, &compiled.output_shapes(&sizes)?, device)?;
        ensure!(lent.iter().all(Lent::is_on_gpu), Input, "a run that is enqueued needs its buffers on a GPU");
        let inputs = values.iter().map(|value| value.to_tensor(device));
        let mut outputs: Vec<_> = lent.iter_mut().map(Lent::destination).collect();
        // SAFETY: the caller's promises about the stream and the memory, and the checks above.
        unsafe { executable.enqueue(&sizes, inputs.collect::<Result<_>>()?, &mut outputs, stream) }
            .map(Enqueued)
    }
}

impl Enqueued {
    /// Waits for the run to end, and gives its error, such as an index out of range. After a capture, it waits
    /// for the stream, and gives the error of the graph's last launch there.
    pub fn wait(&mut self) -> Result<()> {
        self.0.wait()
    }
}

impl fmt::Debug for Enqueued {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Enqueued").finish_non_exhaustive()
    }
}
