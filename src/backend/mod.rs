//! Back ends: each turns a plan, or for the reference a graph, into something that runs.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod reference;

use crate::device::Memory;
use crate::error::Result;
use crate::tensor::{Location, Sizes};

/// A compiled program, which any number of threads may run at once.
pub(crate) trait Executable: Send + Sync {
    /// Computes every output and returns when they are complete.
    ///
    /// The caller has checked `sizes` against the graph's constraints, and each input and output
    /// has exactly the bytes that its type and shape call for. Those of a CPU program are on the
    /// host; those of a CUDA program are on the host or on its device.
    fn run(&self, sizes: &Sizes, inputs: &[Location<'_>], outputs: &mut [Destination<'_>]) -> Result<()>;

    /// The rounds of compilation to machine code so far, whether or not a disk cache served them.
    fn compilations(&self) -> usize {
        0
    }
}

/// Where an output goes.
pub(crate) enum Destination<'a> {
    /// Aligned for the element type, and no more.
    Host(&'a mut [u8]),
    Device(&'a mut Memory),
}
