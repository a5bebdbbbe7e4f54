//! Programs: compiled graphs, their options, and the running of them.

mod buffers;
mod checkpoint;
mod compile;
mod enqueue;
mod explain;
mod export;
mod fallback;
mod features;
mod find_nan;
mod host;
mod kernels;
mod options;
mod profile;
mod run;
mod saved;
mod session;
mod signature;
mod source;
mod values;
mod verify;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::{Arc, LazyLock, OnceLock};

pub use buffers::Buffers;
pub use enqueue::Enqueued;
pub use explain::{Explanation, KernelInfo, MemoryUse, Totals};
pub use export::Export;
pub use features::GpuFeature;
pub use kernels::{Kernel, KernelArgument, KernelLaunch, TensorMap};
pub use options::Options;
use rustc_hash::FxHashMap;
pub use saved::ProgramFile;
pub use session::{Pending, Session};
use signature::Signature;
use source::Source;
pub use values::{InputValue, Inputs, Outputs};
pub use verify::Difference;

use crate::backend::Executable;
use crate::device::Device;
use crate::error::Result;
use crate::graph::Port;

/// A graph compiled for one device, for every value of its named sizes.
///
/// It does not borrow the graph. Programs on one device share the weights that they have in common, and any number of threads may run it at once.
///
/// ```
/// # use fusegraph::{DType, Device, Graph, Options, ndarray::array};
/// let graph = Graph::new();
/// let x = graph.input("x", DType::F32, (graph.dim("rows"), 2));
/// graph.output("sums", x.exp().sum(-1));
/// let program = graph.compile(&Device::cpu(), Options::new())?;
/// assert_eq!(program.explain().kernels.len(), 1);
/// assert_eq!(program.run([("x", &array![[0.0_f32, 0.0]])])?.get("sums")?.item::<f32>()?, 2.0);
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Clone)]
pub struct Program(Arc<Compiled>);

struct Compiled {
    device: Device,
    source: Source,
    signature: Signature,
    engine: Engine,
    fallbacks: Vec<fallback::Version>,
    /// Of the kernels on the device. Saved code gets one only when it is asked for, as that takes the compiler.
    explanation: LazyLock<Explanation, Box<dyn FnOnce() -> Explanation + Send>>,
    /// Of the kernels for the first target, if the options name one.
    for_target: Option<Explanation>,
    /// The outputs of the executable that are states updated in place, each with whether a failed run spares it.
    in_place: FxHashMap<usize, bool>,
    /// A state that a training session has lent it. Saving it would write the value from before the training.
    learnt: OnceLock<Arc<str>>,
}

enum Engine {
    Kernels(Box<dyn Executable>),
    Host(Box<host::HostProgram>),
}

impl Program {
    /// Computes every output, and returns when they are complete. States have their initial values,
    /// and a program that assigns to one needs a [`Session`].
    pub fn run<'a>(&self, inputs: impl Into<Inputs<'a>>) -> Result<Outputs> {
        self.0.require_no_assignments()?;
        self.0.run(inputs.into(), None, &mut run::States::new())
    }

    /// As [`run`](Self::run), with the outputs written into the caller's buffers.
    pub fn run_into<'a>(&self, inputs: impl Into<Inputs<'a>>, buffers: Buffers<'_>) -> Result<()> {
        self.0.require_no_assignments()?;
        self.0.run(inputs.into(), Some(buffers), &mut run::States::new()).map(drop)
    }

    /// The inputs that each run must be given.
    pub fn inputs(&self) -> &[Port] {
        &self.0.signature.inputs
    }

    /// The outputs that each run returns.
    pub fn outputs(&self) -> &[Port] {
        &self.0.signature.outputs
    }

    /// Each named size of the inputs, with the [range](Options::dim_range) that runs must keep it in.
    pub fn dim_ranges(&self) -> impl Iterator<Item = (&str, RangeInclusive<usize>)> {
        self.0.signature.env.iter()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its kernels, the ops that were fused into each, and what they cost.
    pub fn explain(&self) -> &Explanation {
        self.0.for_target.as_ref().unwrap_or_else(|| &self.0.explanation)
    }

    /// How many times it has had to compile kernels for a GPU, from the disk cache or with NVRTC.
    /// Named sizes reach kernels as arguments, so a new batch size or length seldom adds to this.
    pub fn compilations(&self) -> usize {
        let own = match &self.0.engine {
            Engine::Kernels(executable) => executable.compilations(),
            Engine::Host(host) => host.compilations(),
        };
        own + self.0.fallbacks.iter().map(fallback::Version::compilations).sum::<usize>()
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut program = f.debug_struct("Program");
        program
            .field("device", self.device())
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs());
        program.finish_non_exhaustive()
    }
}
