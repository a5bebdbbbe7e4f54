//! A lazy computation-graph engine that fuses ops into CUDA and CPU kernels.
//!
//! Build a [`Graph`] out of [`Node`]s or load one [from ONNX](Graph::from_onnx), [compile](Graph::compile)
//! it for a [`Device`], and run the [`Program`] on [`Tensor`]s or ndarray arrays. A [`Session`] keeps
//! state between runs, and [`Graph::grad`], [`Layers`] and [`Optimizer`] make a graph that trains.
//!
//! ```
//! use fusegraph::{DType, Graph, ndarray::array};
//!
//! let graph = Graph::new();
//! let x = graph.input("x", DType::F32, (graph.dim("batch"), 2));
//! graph.output("y", (x.matmul(array![[1.0_f32], [-1.0]]) + 0.5).relu());
//! let outputs = graph.run([("x", &array![[3.0_f32, 1.0], [1.0, 3.0]])])?;
//! assert_eq!(outputs.get("y")?.to_vec::<f32>()?, [2.5, 0.0]);
//! # Ok::<(), fusegraph::Error>(())
//! ```
//!
//! # Compatibility
//!
//! What these pages show keeps working in later releases. What they hide is not part of the API, nor is the
//! wording of errors and explanations, nor the order of [`DType`]s. [`ndarray`] stays at version 0.17 and
//! [`half`] at 2: support for later ones would be added beside them.

#![warn(missing_docs)]

mod backend;
mod device;
mod error;
mod files;
mod fork;
mod fuse;
mod gguf;
mod graph;
mod onnx;
mod optimize;
mod printable;
mod program;
mod schedule;
mod tensor;
mod world;

pub use device::{Device, DeviceMemory, PoolStats};
pub use error::{Error, ErrorKind, Result};
pub use fusegraph_codegen::Precision;
pub use gguf::{Gguf, Metadata};
pub use graph::{
    Attention, Axes, Conv, CustomOp, Graph, Interpolation, KvCache, Layers, Node, Nodes, Operand, Optimizer,
    Padding, PerAxis, Pool, Port, Recurrent, Sampling, Scan, Weight,
};
pub use onnx::{Onnx, OnnxNode};
pub use optimize::Quantization;
pub use program::{
    Buffers, Difference, Enqueued, Explanation, Export, GpuFeature, InputValue, Inputs, Kernel,
    KernelArgument, KernelInfo, KernelLaunch, MemoryUse, Options, Outputs, Pending, Program, ProgramFile,
    Session, TensorMap, Totals,
};
pub use tensor::{DType, Dim, Element, Shape, Tensor, Tensors};
pub use world::World;
pub use {half, ndarray};

/// Has the README's code compiled and run as a test.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
