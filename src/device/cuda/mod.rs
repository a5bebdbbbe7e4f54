//! NVIDIA GPUs: the driver and NVRTC, both found at run time, and owned forms of their handles.

mod cache;
mod driver;
mod graph;
mod memory;
mod module;
mod nvrtc;
mod staging;
mod stream;
mod tensor_map;

pub(crate) use cache::{choose_cached, compile_cached};
pub(crate) use driver::Gpu;
pub(crate) use graph::{CudaGraph, GraphBuilder};
pub(crate) use memory::{Address, GpuMemory};
pub(crate) use module::{Function, Module};
pub(crate) use nvrtc::{Binary, Nvrtc};
pub(crate) use stream::{Dispatch, Event, Stream};
pub(crate) use tensor_map::TmaDescriptor;
