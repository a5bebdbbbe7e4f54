//! Reads an ONNX model into a [`Graph`], through the graph's own builder methods.
//!
//! Sizes stay named wherever the algebra of [`Dim`](crate::Dim) can follow the model's shape arithmetic, and are
//! derived from data where it cannot. [`import`] makes the versions of the graph, and [`walk`] each one.

mod algebra;
mod cache;
mod call;
mod control;
mod custom;
mod cut;
mod decode_limits;
mod evaluate;
mod functions;
mod import;
mod inputs;
mod lazy;
mod loops;
mod ops;
mod order;
mod proto;
mod read;
mod sequence;
mod tensors;
mod walk;
mod write;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::Message;
use prost::bytes::Bytes;

pub use self::custom::OnnxNode;
use crate::device::FileMemory;
use crate::error::{Result, error};
use crate::graph::{Graph, Node};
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
    starts: Vec<String>,
    ends: Vec<String>,
    capacity: Option<usize>,
    operators: custom::Operators,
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

    /// Offers a value of an input, which specialises the model where that input decides a shape.
    ///
    /// Such an input is pinned: it stays an input, and runs must give it this value. So is a named size, if the model
    /// computes a shape from it in a way that [`Dim`](crate::Dim) cannot follow. A model needs an example only for an
    /// input that has no declared rank, or that gives axes or a step.
    pub fn example(mut self, input: &str, value: impl Into<Tensor>) -> Self {
        self.examples.insert(input.to_owned(), value.into());
        self
    }

    /// Offers an [`example`](Self::example) of the model's only input, whatever its name. A model that has
    /// several inputs makes no use of it.
    pub fn only_example(self, value: impl Into<Tensor>) -> Self {
        Self { only_example: Some(value.into()), ..self }
    }

    /// Loads the model only as far as these values, which become its outputs.
    ///
    /// All that they do not need is dropped: inputs, weights, and nodes, whether those are supported or not.
    ///
    /// ```no_run
    /// # use fusegraph::Onnx;
    /// let backbone = Onnx::new().end_at(["features"]).load("detector.onnx")?;
    /// let head = Onnx::new().start_at(["features"]).load("detector.onnx")?;
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn end_at(self, values: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { ends: values.into_iter().map(Into::into).collect(), ..self }
    }

    /// Starts the model at these values, which become its first inputs. Its own inputs stay if they are still needed.
    ///
    /// A value has the type and shape that the model declares for it in `value_info`. Failing that, it has the type
    /// and rank of its [`example`](Self::example). It is an error if no output depends on it.
    pub fn start_at(self, values: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { starts: values.into_iter().map(Into::into).collect(), ..self }
    }

    /// Implements an operator, such as `"com.example.Cube"`, or replaces one. `build` returns a node's outputs, made of
    /// ordinary ops or by a [`CustomOp`](crate::CustomOp).
    ///
    /// ```no_run
    /// # use fusegraph::Onnx;
    /// let importer = Onnx::new().operator("com.example.Scale", |node| vec![node.input(0) * node.numbers("factor")[0]]);
    /// let graph = importer.load("model.onnx")?;
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn operator(
        mut self,
        name: &str,
        build: impl for<'g> Fn(&OnnxNode<'_, 'g>) -> Vec<Node<'g>> + Send + Sync + 'static,
    ) -> Self {
        self.operators.0.insert(name.to_owned(), Arc::new(build));
        self
    }

    /// Keeps a decoder's KV cache in a [`Session`](crate::Session), with room for `capacity` tokens.
    ///
    /// Each input `past…` that has an output `present…` becomes a state, and new keys and values are written into it in
    /// place. The length of `attention_mask` says how many tokens there are, the new ones included, so a shorter mask
    /// takes tokens back. A model that has no such input gets one. The batch is 1 unless [`dim`](Self::dim) pins it.
    ///
    /// ```no_run
    /// # use fusegraph::{Device, Onnx, Options, ndarray::array};
    /// let graph = Onnx::new().kv_cache(4096).load("decoder.onnx")?;
    /// let mut session = graph.compile(&Device::cpu(), Options::new())?.session()?;
    /// session.run([("input_ids", &array![[1_i64, 504]]), ("attention_mask", &array![[1, 1]])])?;
    /// session.run([("input_ids", &array![[3575_i64]]), ("attention_mask", &array![[1, 1, 1]])])?;
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn kv_cache(self, capacity: usize) -> Self {
        Self { capacity: Some(capacity), ..self }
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
        self.import(model, path.parent(), file).map_err(|error| error.within(path.display()))
    }

    /// Loads a model that has no external data from its bytes.
    pub fn load_bytes(&self, bytes: &[u8]) -> Result<Graph> {
        self.import(read::from_bytes(Bytes::copy_from_slice(bytes))?, None, None)
    }

    /// The files that make up a model: `path`, and those of its external data. A pipe is not looked into.
    pub fn files(path: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let path = path.as_ref();
        let model = if path.is_file() { read::from_path(path)?.0 } else { proto::Model::default() };
        let external = tensors::locations(&model).into_iter().map(|location| path.with_file_name(location));
        Ok(std::iter::once(path.to_owned()).chain(external).collect())
    }

    /// A model's `metadata_props`, where exporters keep such things as class names and alphabets. Its large weights
    /// are not read, and its operators need not be supported.
    ///
    /// ```no_run
    /// let metadata = fusegraph::Onnx::metadata("ocr.onnx")?;
    /// let alphabet: Vec<&str> = metadata["character"].lines().collect();
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn metadata(path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
        let path = path.as_ref();
        metadata(read::from_path(path)?.0).map_err(|error| error.within(path.display()))
    }

    /// The [`metadata`](Self::metadata) of a model that is given by its bytes.
    pub fn metadata_from_bytes(bytes: &[u8]) -> Result<BTreeMap<String, String>> {
        metadata(read::from_bytes(Bytes::copy_from_slice(bytes))?)
    }

    fn import(
        &self,
        mut model: proto::Model,
        folder: Option<&Path>,
        file: Option<FileMemory>,
    ) -> Result<Graph> {
        let _stage = tracing::info_span!("importing the model").entered();
        functions::inline(&mut model)?;
        let mut options = self.clone();
        model.graph.iter_mut().try_for_each(|main| cut::apply(main, &mut options))?;
        if let (Some(value), Some(main)) = (&self.only_example, &model.graph)
            && let [input] = main.true_inputs()[..]
        {
            options = options.example(&input.name, value.clone());
        }
        import::import(model, folder, file, options)
    }
}

fn metadata(model: proto::Model) -> Result<BTreeMap<String, String>> {
    model.graph.ok_or_else(|| decode_limits::not_a_model("it has no graph"))?;
    let pair = |bytes| proto::Entry::decode(bytes).map(|entry| (entry.key, entry.value));
    let pairs: Result<_, _> = model.metadata.into_iter().map(pair).collect();
    pairs.map_err(|why| error!(Format, "the model's metadata is damaged: {why}").with_source(why))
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
