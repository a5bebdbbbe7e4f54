//! GGUF files, as llama.cpp writes them: metadata, and tensors that may be quantised in blocks.

mod blocks;
mod header;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use self::blocks::Stored;
pub use self::header::Metadata;
use crate::device::FileMemory;
use crate::error::{Result, error};
use crate::graph::{Graph, Node};

/// An open GGUF file. Its tensors stay in the file until a program that uses them is compiled, and then keep their
/// narrow form. The file may be moved or deleted meanwhile, but not written to.
///
/// ```no_run
/// # use fusegraph::{DType, Gguf, Graph};
/// let file = Gguf::open("model.gguf")?;
/// let width = file.metadata("llama.embedding_length").and_then(|it| it.as_integer()).unwrap_or(960);
/// let graph = Graph::new();
/// let x = graph.input("x", DType::F32, (1, width));
/// graph.output("y", x.matmul(file.tensor(&graph, "blk.0.ffn_up.weight").transpose(0, 1)));
/// # Ok::<(), fusegraph::Error>(())
/// ```
pub struct Gguf {
    path: PathBuf,
    metadata: BTreeMap<String, Metadata>,
    /// A tensor of a type that is not supported is an error only if it is used.
    tensors: BTreeMap<String, (u32, Result<Stored>)>,
}

impl Gguf {
    /// Reads the header of a file of version 2 or 3, and checks that its tensors lie within it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let open = || {
            let file = FileMemory::open(path).map_err(|why| error!(Io, "{why}").with_source(why))?;
            let header::Header { metadata, entries, data } = header::read(&file)?;
            let mut tensors = BTreeMap::new();
            for (name, entry) in entries {
                let stored = Stored::new(&entry, &file.skip(data))
                    .map_err(|error| error.within(format_args!("the tensor {name:?}")));
                match stored {
                    Err(error) if error.kind() != crate::ErrorKind::Unsupported => return Err(error),
                    stored => tensors.insert(name, (entry.kind, stored)),
                };
            }
            Ok(Self { path: path.into(), metadata, tensors })
        };
        open().map_err(|error| error.within(path.display()))
    }

    /// The value of a key, such as `"general.architecture"`.
    pub fn metadata(&self, key: &str) -> Option<&Metadata> {
        self.metadata.get(key)
    }

    /// The keys of the metadata, sorted.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> {
        self.metadata.keys().map(String::as_str)
    }

    /// Each tensor's name, sorted, with that of its type in the file, such as `"Q4_K"`.
    pub fn types(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.tensors.iter().map(|(name, (kind, _))| (name.as_str(), blocks::name(*kind)))
    }

    /// A tensor as an `F32` constant of `graph`, with its axes in row-major order, as PyTorch has them.
    ///
    /// It may be stored as F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q4_K, Q5_K or Q6_K. Any other type, or a name that
    /// the file lacks, is [an error of the graph](Graph::check).
    #[track_caller]
    pub fn tensor<'g>(&self, graph: &'g Graph, name: &str) -> Node<'g> {
        graph.op("tensor", || {
            let found = self
                .tensors
                .get(name)
                .map(|(_, stored)| stored.clone())
                .unwrap_or_else(|| Err(error!(Input, "no tensor is named {name:?}")));
            found.and_then(|stored| stored.node(graph)).map_err(|error| error.within(self.path.display()))
        })
    }
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gguf({:?}, {} keys, {} tensors)", self.path, self.metadata.len(), self.tensors.len())
    }
}
