//! The options of a compilation.

use std::ops::{Bound, RangeBounds};

use crate::Precision;
use crate::tensor::Bounds;

/// How [`Graph::compile`](crate::Graph::compile) builds a program.
///
/// ```
/// # use fusegraph::{Options, Precision};
/// let options = Options::new().precision(Precision::F16).threads(4);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(super) precision: Precision,
    pub(super) threads: Option<usize>,
    pub(super) fuse: bool,
    pub(super) winograd: bool,
    pub(super) tune: bool,
    pub(super) outputs: Option<Vec<String>>,
    pub(super) targets: Vec<String>,
    pub(super) bounds: Bounds,
}

impl Default for Options {
    fn default() -> Self {
        let (precision, targets, bounds) = Default::default();
        Self {
            precision,
            threads: None,
            fuse: true,
            winograd: true,
            tune: false,
            outputs: None,
            targets,
            bounds,
        }
    }
}

impl Options {
    /// Full `f32` precision, every core, and every optimisation.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the `f32` operands of matmul, conv and attention are rounded to.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// How many threads a run on the CPU uses. 0 means one for each core that the process may use.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: (threads > 0).then_some(threads), ..self }
    }

    /// With `false`, each primitive op is a kernel of its own: the baseline that fusion is measured against.
    pub fn fuse(self, fuse: bool) -> Self {
        Self { fuse, ..self }
    }

    /// With `false`, the CPU never uses Winograd's algorithm for convs. By default it does wherever the
    /// results are as accurate as a direct conv's. It is faster, but its weights take up to five times the memory.
    pub fn winograd(self, winograd: bool) -> Self {
        Self { winograd, ..self }
    }

    /// With `true`, compiling for a GPU times the ways to run each kernel on it, and keeps the fastest.
    /// The first time takes many times as long as a compilation, and the choices are then cached on disk.
    ///
    /// A named size is tuned at 64, or at the nearest value in its [range](Self::dim_range), and the choice
    /// serves sizes within a factor of two of that. Exported kernels are not tuned.
    /// Different choices may round differently.
    pub fn tune(self, tune: bool) -> Self {
        Self { tune, ..self }
    }

    /// Computes these values in place of the graph's outputs: any that [`Graph::node`](crate::Graph::node) finds.
    pub fn outputs(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { outputs: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Promises that a named size stays in `range`, such as `1..=64`. A run outside it is refused.
    ///
    /// Only the CUDA kernels that those sizes call for are made. Once every named size has an upper
    /// bound, they are all compiled with the program, and no run waits for the compiler.
    pub fn dim_range(mut self, name: &str, range: impl RangeBounds<usize>) -> Self {
        let size = |size: &usize| i64::try_from(*size).unwrap_or(i64::MAX);
        let least = match range.start_bound().map(size) {
            Bound::Included(least) => least,
            Bound::Excluded(below) => below.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let most = match range.end_bound().map(size) {
            Bound::Included(most) => most,
            Bound::Excluded(above) => above - 1,
            Bound::Unbounded => i64::MAX,
        };
        self.bounds.0.insert(name.into(), least..=most);
        self
    }

    /// CUDA architectures to plan for as well, such as `"sm_90"`. That needs NVRTC but no GPU.
    /// [`Program::explain`](crate::Program::explain) then describes the first of them, unless the
    /// device is the [reference](crate::Device::reference), which plans nothing.
    pub fn targets(self, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: targets.into_iter().map(Into::into).collect(), ..self }
    }
}
