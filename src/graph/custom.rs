//! Ops of your own: a name for a composite, and externs that run your code.

use std::fmt;
use std::sync::Arc;

use super::{Extern, Graph, HostKind, Node, Nodes};
use crate::error::ensure;
use crate::tensor::{DType, Shape, Tensor};

type Closure =
    dyn Fn(&[Tensor]) -> Result<Vec<Tensor>, Box<dyn std::error::Error + Send + Sync>> + Send + Sync;

/// An op that runs your code: a closure on the host, a CUDA kernel, or either as the device suits.
///
/// It is opaque, so nothing fuses across it and the host waits for its operands. Its gradient is what
/// [`Node::with_gradient`] gives it. A program that has one cannot be saved or exported.
///
/// ```
/// # use fusegraph::{CustomOp, DType, Graph, Tensor, ndarray::array};
/// let cube_root = CustomOp::new("cube_root").cpu(|inputs| Ok(vec![inputs[0].view::<f32>()?.mapv(f32::cbrt).into()]));
/// let graph = Graph::new();
/// let x = graph.input("x", DType::F32, [graph.dim("n")]);
/// graph.output("y", graph.custom(&cube_root, [x], [(x.dtype(), x.shape())])[0] + 1.0);
/// assert_eq!(graph.run([("x", &array![8.0_f32])])?.get("y")?.to_vec::<f32>()?, [3.0]);
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct CustomOp {
    pub(crate) name: Arc<str>,
    pub(crate) closure: Option<Arc<Closure>>,
    pub(crate) source: Option<Arc<str>>,
}

impl CustomOp {
    /// An op with no implementation yet. Errors show its name.
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), closure: None, source: None }
    }

    /// Computes the results from the operands, all on the host. The reference back end uses this, and so does a GPU if the
    /// op has no CUDA source. An error fails the run.
    pub fn cpu(
        self,
        closure: impl Fn(&[Tensor]) -> Result<Vec<Tensor>, Box<dyn std::error::Error + Send + Sync>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self { closure: Some(Arc::new(closure)), ..self }
    }

    /// CUDA C++ that defines an `extern "C" __global__` function with the op's name, for NVRTC to compile.
    ///
    /// The function gets a pointer to each operand and then to each result, all row-major. Then, as `long long`, it gets the
    /// number of elements of the first result and the size of each axis of each operand, of which it may leave out the
    /// last. It is launched in blocks of 256 threads, with at least a thread for each of those elements.
    ///
    /// # Safety
    /// For all the operands and results that the op is used with, the function must take these arguments, stay within
    /// those tensors, and write only the results.
    pub unsafe fn cuda(self, source: &str) -> Self {
        Self { source: Some(source.into()), ..self }
    }
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CustomOp({:?})", self.name)
    }
}

impl Graph {
    /// Applies `op` to `operands`. Its results must have these types and shapes.
    #[track_caller]
    pub fn custom<'g>(
        &'g self,
        op: &CustomOp,
        operands: impl IntoIterator<Item = Node<'g>>,
        results: impl IntoIterator<Item = (DType, Shape)>,
    ) -> Vec<Node<'g>> {
        let (operands, results) = (Vec::from_iter(operands), Vec::from_iter(results));
        let nodes = self.attempt(&op.name, || {
            ensure!(
                op.closure.is_some() || op.source.is_some(),
                Graph,
                "it has neither a closure nor CUDA source"
            );
            ensure!(!results.is_empty(), Graph, "it has no results");
            results.iter().try_for_each(|(_, shape)| self.require_sizes(shape))?;
            let layouts =
                results.iter().map(|(dtype, shape)| (*dtype, shape.iter().copied().map(Some).collect()));
            self.host(HostKind::Extern(Extern::Custom(op.clone())), &operands, layouts.collect(), &op.name)
        });
        nodes.unwrap_or_else(|| vec![self.poisoned(); results.len()])
    }

    /// Builds some ops as one, which errors, explanations and profiles then show by `name` and the caller's line.
    ///
    /// ```
    /// # use fusegraph::{DType, Device, Graph, Node, Options};
    /// #[track_caller]
    /// fn mish(x: Node<'_>) -> Node<'_> {
    ///     x.graph().composite("mish", || x * x.softplus().tanh())
    /// }
    /// let graph = Graph::new();
    /// graph.output("y", mish(graph.input("x", DType::F32, [4])));
    /// assert_eq!(graph.explain(&Device::cpu(), Options::new())?.kernels[0].ops, ["mish"]);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn composite<'g, T: Nodes<'g>>(&'g self, name: &str, build: impl FnOnce() -> T) -> T {
        self.attempt(name, || Ok(build())).expect("the ops within record their own errors")
    }
}
