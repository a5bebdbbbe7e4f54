//! Back ends: each turns a plan, or for the reference a graph, into something that runs.
//!
//! The CPU and CUDA share the run [`plan`], its [`binding`] to sizes, and the walk over it.

mod binding;
pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod formula;
pub(crate) mod plan;
mod recent;
pub(crate) mod reference;

use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::device::Memory;
use crate::error::{Error, Result, error};
use crate::tensor::{Location, Sizes, Tensor};

/// A compiled program, which any number of threads may run at once.
pub(crate) trait Executable: Send + Sync {
    /// Computes every output and returns when they are complete.
    ///
    /// The caller has checked `sizes` against the graph's guards, and each input and output
    /// has exactly the bytes that its type and shape call for. Those of a CPU program are on the
    /// host; those of a CUDA program are on the host or on its device. With a `stopwatch`, each launch is timed.
    fn run(
        &self,
        sizes: &Sizes,
        inputs: &[Location<'_>],
        outputs: &mut [Destination<'_>],
        stopwatch: Option<&Stopwatch>,
    ) -> Result<()>;

    /// As [`run`](Self::run), but on a CUDA stream of the caller's and with no wait. All tensors are on the GPU.
    ///
    /// # Safety
    /// As for [`Program::enqueue`](crate::Program::enqueue).
    unsafe fn enqueue(
        &self,
        _sizes: &Sizes,
        _inputs: Vec<Tensor>,
        _outputs: &mut [Destination<'_>],
        _stream: *mut c_void,
    ) -> Result<Box<dyn Completion>> {
        Err(error!(Input, "only a program on a GPU can be put on a stream"))
    }

    /// The rounds of compilation to machine code so far, whether or not a disk cache served them.
    fn compilations(&self) -> usize {
        0
    }
}

/// A run that has been enqueued.
pub(crate) trait Completion: Send {
    fn wait(&mut self) -> Result<()>;
}

/// The error of a run in which the op `origin` met an index that its axis does not have.
fn index_out_of_range(origin: Option<impl fmt::Display>, index: i64, size: i64) -> Error {
    let error = error!(IndexOutOfRange, "the index {index} is out of range for an axis of size {size}");
    origin.into_iter().fold(error, Error::in_described_op)
}

/// The time that each of a plan's launches has taken, summed over the steps of its loops.
pub(crate) struct Stopwatch {
    nanoseconds: Vec<AtomicU64>,
}

impl Stopwatch {
    pub fn new(launches: usize) -> Self {
        Self { nanoseconds: (0..launches).map(|_| AtomicU64::new(0)).collect() }
    }

    pub fn add(&self, launch: usize, time: Duration) {
        self.nanoseconds[launch].fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
    }

    pub fn total(&self, launch: usize) -> Duration {
        Duration::from_nanos(self.nanoseconds[launch].load(Ordering::Relaxed))
    }
}

/// Where an output goes.
pub(crate) enum Destination<'a> {
    /// Aligned for the element type, and no more.
    Host(&'a mut [u8]),
    Device(&'a mut Memory),
}
