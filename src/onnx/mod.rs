//! Reads an ONNX model into a [`Graph`], through the graph's own builder methods.
//!
//! Sizes stay named wherever the algebra of [`Dim`](crate::Dim) can follow the model's shape
//! arithmetic. Where it cannot, or an input's value decides a shape, the attempt ends with what it
//! lacked. If the caller's examples have that, it is pinned and the import starts again.

mod algebra;
mod call;
mod evaluate;
mod functions;
mod import;
mod ops;
mod order;
mod proto;
mod tensors;

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;

use crate::error::{Result, error};
use crate::graph::Graph;
use crate::tensor::Tensor;

/// Loads an ONNX model with options. With none, [`Graph::from_onnx`] is shorter.
///
/// ```no_run
/// # use fusegraph::Onnx;
/// let graph = Onnx::new().dim("batch", 1).load("model.onnx")?;
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Onnx {
    dims: BTreeMap<String, usize>,
    examples: BTreeMap<String, Tensor>,
}

impl Onnx {
    /// The default options: every named size stays free.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pins a named size of the inputs. Axis 2 of an input `x` is `x_2` if the model gives it no name.
    pub fn dim(mut self, name: &str, size: usize) -> Self {
        self.dims.insert(name.to_owned(), size);
        self
    }

    /// Offers a value of an input, which is used only where the model cannot be loaded without it.
    ///
    /// If the input decides a shape, as the axes of a reduction do, it is pinned: it stays an input,
    /// and runs must give it this value. If the model computes with a named size in a way that
    /// [`Dim`](crate::Dim) cannot follow, that size is pinned to the one it has here.
    pub fn example(mut self, input: &str, value: Tensor) -> Self {
        self.examples.insert(input.to_owned(), value);
        self
    }

    /// Loads a model from a file, and any external data from beside it.
    ///
    /// A model that uses what is not implemented gives one error of the kind
    /// [`Unsupported`](crate::ErrorKind::Unsupported), which lists all of it.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Graph> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(|why| error!(Io, "cannot read {}: {why}", path.display()))?;
        self.import(bytes.into(), path.parent()).map_err(|error| error.within(path.display()))
    }

    /// Loads a model that has no external data from its bytes.
    pub fn load_bytes(&self, bytes: &[u8]) -> Result<Graph> {
        self.import(Bytes::copy_from_slice(bytes), None)
    }

    fn import(&self, bytes: Bytes, folder: Option<&Path>) -> Result<Graph> {
        let _stage = tracing::info_span!("importing the model").entered();
        let mut model =
            proto::Model::decode(bytes).map_err(|why| error!(Format, "not an ONNX model: {why}"))?;
        functions::inline(&mut model)?;
        import::import(&model, folder, self)
    }
}

impl Graph {
    /// Loads an ONNX model from a file. [`node`](Self::node) finds each of its values by name.
    pub fn from_onnx(path: impl AsRef<Path>) -> Result<Self> {
        Onnx::new().load(path)
    }

    /// Loads an ONNX model that has no external data from its bytes.
    pub fn from_onnx_bytes(bytes: &[u8]) -> Result<Self> {
        Onnx::new().load_bytes(bytes)
    }
}
