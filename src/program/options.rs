//! The options of a compilation.

use std::ops::{Bound, RangeBounds};

use crate::graph::Dag;
use crate::tensor::ShapeEnv;
use crate::{Precision, Quantization};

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
    pub(super) quantization: Option<Quantization>,
    pub(super) threads: Option<usize>,
    pub(super) fuse: bool,
    pub(super) winograd: bool,
    pub(super) tune: bool,
    pub(super) keep_graph: bool,
    pub(super) max_loop_steps: Option<usize>,
    pub(super) outputs: Option<Vec<String>>,
    pub(super) targets: Vec<String>,
    pub(super) env: ShapeEnv,
}

impl Default for Options {
    fn default() -> Self {
        let (precision, targets, env) = Default::default();
        Self {
            precision,
            quantization: None,
            threads: None,
            fuse: true,
            winograd: true,
            tune: false,
            keep_graph: true,
            max_loop_steps: None,
            outputs: None,
            targets,
            env,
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

    /// Stores the constant matrices of matmuls and embeddings in blocks of 8 or 4 bits, in the program and in its saved
    /// file. That changes the results: [`Program::verify`](crate::Program::verify) says by how much.
    ///
    /// A matrix is left alone if it has fewer than 4,096 elements, if its summed axis is no multiple of 32, or if
    /// any other op reads it. With [`Precision::INT8`] the CPU multiplies the codes as integers, which is faster.
    pub fn quantize(self, quantization: Quantization) -> Self {
        Self { quantization: Some(quantization), ..self }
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

    /// With `false`, the program does not hold on to its graph, and so cannot be saved, exported or verified, nor
    /// list its kernels or compile an ONNX model for unusual shapes. Weights that the graph has in memory are then freed with it, and only the program's packed
    /// or uploaded ones remain. Those that are read from an ONNX file or a saved program take no memory either way.
    pub fn keep_graph(self, keep_graph: bool) -> Self {
        Self { keep_graph, ..self }
    }

    /// Fails a run, with [`ErrorKind::Limit`](crate::ErrorKind::Limit), if a [`while` loop](crate::Graph::while_loop)
    /// has not ended after this many steps. By default there is no limit.
    pub fn max_loop_steps(self, steps: usize) -> Self {
        Self { max_loop_steps: Some(steps), ..self }
    }

    /// These options for a segment of the graph, which has its own outputs and may not have every named size.
    pub(super) fn for_segment(&self, segment: &Dag) -> Self {
        let (mut env, shapes) = (self.env.clone(), segment.inputs.iter().flat_map(|port| port.shape.iter()));
        let names: Vec<_> = shapes.flat_map(|size| size.names()).collect();
        env.0.retain(|name, _| names.contains(name));
        Self { env, outputs: None, ..self.clone() }
    }

    /// Computes these values in place of the graph's outputs: any that [`Graph::node`](crate::Graph::node) finds.
    pub fn outputs(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { outputs: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Promises that a named size stays in `range`, such as `1..=64`. A run outside it is refused.
    ///
    /// Every stage of the compiler uses the range: a size with one value becomes a constant, and checks that
    /// the range settles are left out. Only the CUDA kernels that those sizes call for are made. Once every named size has an upper
    /// bound, they are all compiled with the program, and no run waits for the compiler.
    pub fn dim_range(mut self, name: &str, range: impl RangeBounds<usize>) -> Self {
        let size = |size: &usize| i64::try_from(*size).unwrap_or(i64::MAX);
        let min = match range.start_bound().map(size) {
            Bound::Included(min) => min,
            Bound::Excluded(below) => below.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let max = match range.end_bound().map(size) {
            Bound::Included(max) => max,
            Bound::Excluded(above) => above - 1,
            Bound::Unbounded => i64::MAX,
        };
        self.env.0.insert(name.into(), min..=max);
        self
    }

    /// CUDA architectures to plan for as well, such as `"sm_90"`. That needs NVRTC but no GPU.
    /// [`Program::explain`](crate::Program::explain) then describes the first of them, unless the
    /// device is the [reference](crate::Device::reference), which plans nothing.
    pub fn targets(self, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: targets.into_iter().map(Into::into).collect(), ..self }
    }
}
