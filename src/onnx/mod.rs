//! Reads an ONNX model into a [`Graph`], through the graph's own builder methods.
//!
//! Sizes stay named wherever the algebra of [`Dim`](crate::Dim) can follow the model's shape
//! arithmetic. Where it cannot, or an input's value decides a shape, the attempt ends with a list of
//! unresolved sizes and inputs. Those that the caller's examples give are pinned, and the import starts again.

mod algebra;
mod call;
mod decode_limits;
mod evaluate;
mod functions;
mod import;
mod lazy;
mod ops;
mod order;
mod proto;
mod read;
mod tensors;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use prost::bytes::Bytes;

use self::tensors::Files;
use crate::error::Result;
use crate::graph::Graph;
use crate::tensor::Tensor;

/// Loads an ONNX model with options. For the defaults, [`Graph::from_onnx`] is shorter.
///
/// ```no_run
/// # use fusegraph::Onnx;
/// let graph = Onnx::new().dim("batch", 1).load("model.onnx")?;
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Onnx {
    dims: BTreeMap<String, usize>,
    examples: BTreeMap<String, Tensor>,
    only_example: Option<Tensor>,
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
    pub fn example(mut self, input: &str, value: impl Into<Tensor>) -> Self {
        self.examples.insert(input.to_owned(), value.into());
        self
    }

    /// Offers an [`example`](Self::example) of the model's only input, whatever its name. A model that has
    /// several inputs makes no use of it.
    pub fn only_example(self, value: impl Into<Tensor>) -> Self {
        Self { only_example: Some(value.into()), ..self }
    }

    /// Loads a model from a file, and any external data from beside it.
    ///
    /// Large weights stay in their files until a program needs them, so the graph takes little memory. The
    /// files may be moved, deleted or replaced meanwhile. If one is written to, compiling is an error.
    ///
    /// A model that uses what is not implemented gives one error of the kind
    /// [`Unsupported`](crate::ErrorKind::Unsupported), which lists all of it.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Graph> {
        let path = path.as_ref();
        let (model, file) = read::from_path(path)?;
        self.import(model, &Files::new(path.parent(), file)).map_err(|error| error.within(path.display()))
    }

    /// Loads a model that has no external data from its bytes.
    pub fn load_bytes(&self, bytes: &[u8]) -> Result<Graph> {
        self.import(read::from_bytes(Bytes::copy_from_slice(bytes))?, &Files::new(None, None))
    }

    /// The files that make up a model: `path`, and those of its external data. A pipe is not looked into.
    pub fn files(path: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let path = path.as_ref();
        let model = if path.is_file() { read::from_path(path)?.0 } else { proto::Model::default() };
        let external = tensors::locations(&model).into_iter().map(|location| path.with_file_name(location));
        Ok(std::iter::once(path.to_owned()).chain(external).collect())
    }

    fn import(&self, mut model: proto::Model, files: &Files<'_>) -> Result<Graph> {
        let _stage = tracing::info_span!("importing the model").entered();
        functions::inline(&mut model)?;
        let mut options = self.clone();
        if let (Some(value), Some(main)) = (&self.only_example, &model.graph)
            && let [input] = main.true_inputs()[..]
        {
            options = options.example(&input.name, value.clone());
        }
        import::import(&model, files, &options)
    }
}

impl Graph {
    /// Loads an ONNX model from a file. [`node`](Self::node) finds each of its values by name.
    ///
    /// ```no_run
    /// # use fusegraph::{Graph, ndarray::Array4};
    /// let graph = Graph::from_onnx("resnet18.onnx")?;
    /// let outputs = graph.run([("image", &Array4::<f32>::zeros((1, 3, 224, 224)))])?;
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn from_onnx(path: impl AsRef<Path>) -> Result<Self> {
        Onnx::new().load(path)
    }

    /// Loads an ONNX model that has no external data from its bytes.
    pub fn from_onnx_bytes(bytes: &[u8]) -> Result<Self> {
        Onnx::new().load_bytes(bytes)
    }
}
