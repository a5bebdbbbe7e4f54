//! A lazy computation-graph engine that fuses ops into CUDA and CPU kernels.

#![warn(missing_docs)]

mod backend;
mod device;
mod error;
mod fuse;
mod graph;
mod onnx;
mod optimize;
mod program;
mod schedule;
mod tensor;

pub use device::{Device, MemoryInfo, PoolStats};
pub use error::{Error, ErrorKind, Result};
pub use fusegraph_codegen::Precision;
pub use graph::{
    Attention, Axes, Conv, Graph, Layers, Node, Nodes, Operand, Optimizer, PerAxis, Pool, Port, Recurrent,
    Scan,
};
pub use onnx::Onnx;
pub use program::{
    Buffers, Difference, Explanation, InputValue, Inputs, KernelInfo, Options, Outputs, Pending, Program,
    Session,
};
pub use tensor::{DType, Dim, Element, Shape, Tensor, Tensors};
pub use {half, ndarray};
