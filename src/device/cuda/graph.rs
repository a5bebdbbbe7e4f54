//! CUDA graphs of kernels, whose arguments can change from one launch to the next.
//!
//! The calling thread must have [entered](Gpu::enter) the GPU.

use std::ptr::null_mut;

use cudarc::driver::{result, sys};
use smallvec::SmallVec;

use super::driver::{self, While};
use super::{Dispatch, Gpu};
use crate::error::Result;

/// CUDA 12.3, the first whose graphs have programmatic edges, for PDL.
const PDL_DRIVER: i32 = 12_030;

/// A CUDA graph under construction.
pub(crate) struct GraphBuilder {
    gpu: Gpu,
    graph: sys::CUgraph,
    /// Each call's node, and its arguments.
    calls: Vec<(sys::CUgraphNode, Box<[u64]>)>,
}

/// An instantiated CUDA graph, which one [launch](super::Stream::replay) runs. It does not keep its functions
/// loaded.
pub(crate) struct CudaGraph {
    pub(super) handle: sys::CUgraphExec,
    /// Its nodes name those of the executable graph.
    builder: GraphBuilder,
}

// SAFETY: these handles belong to a context, not to a thread.
unsafe impl Send for CudaGraph {}

impl GraphBuilder {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let mut graph = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { sys::cuGraphCreate(&mut graph, 0) }.result().when("building a CUDA graph")?;
        Ok(Self { gpu, graph, calls: Vec::new() })
    }

    /// Adds a call that starts when the distinct calls `after` have ended, and returns its number.
    pub fn add(&mut self, call: Dispatch<'_>, after: &[usize]) -> Result<usize> {
        let after: SmallVec<[_; 4]> = after.iter().map(|&earlier| self.calls[earlier].0).collect();
        let pdl = call.pdl && after.len() == 1 && driver::version()? >= PDL_DRIVER;
        let (mut node, awaited) = (null_mut(), if pdl { 0 } else { after.len() });
        // SAFETY: the nodes are the graph's, there is an argument for each of the function's parameters,
        // and the driver copies them before it returns.
        let status = call.with_parameters(|parameters| unsafe {
            sys::cuGraphAddKernelNode_v2(&mut node, self.graph, after.as_ptr(), awaited, parameters)
        })?;
        status.result().when("building a CUDA graph")?;
        if pdl {
            let edge = sys::CUgraphEdgeData {
                from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
                to_port: 0,
                type_: sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
                reserved: [0; 5],
            };
            // SAFETY: the driver is new enough to have the function, and both nodes are the graph's.
            let status = unsafe { sys::cuGraphAddDependencies_v2(self.graph, &after[0], &node, &edge, 1) };
            status.result().when("building a CUDA graph")?;
        }
        self.calls.push((node, call.arguments.into()));
        Ok(self.calls.len() - 1)
    }

    pub fn finish(self) -> Result<CudaGraph> {
        let mut handle = null_mut();
        // SAFETY: the graph is live.
        unsafe { sys::cuGraphInstantiateWithFlags(&mut handle, self.graph, 0) }
            .result()
            .when("building a CUDA graph")?;
        Ok(CudaGraph { handle, builder: self })
    }
}

impl CudaGraph {
    /// Graph update: gives the call with this number the arguments of `call`, which is the same in all else.
    /// A tensor map moves only with a pointer that is among the arguments.
    pub fn update(&mut self, number: usize, call: Dispatch<'_>) -> Result<()> {
        let (node, arguments) = &mut self.builder.calls[number];
        if **arguments == *call.arguments {
            return Ok(());
        }
        arguments.copy_from_slice(call.arguments);
        // SAFETY: the node is of the graph that this was made from, and the parameters are copied.
        let status = call.with_parameters(|parameters| unsafe {
            sys::cuGraphExecKernelNodeSetParams_v2(self.handle, *node, parameters)
        })?;
        status.result().when("updating a CUDA graph")
    }
}

impl Dispatch<'_> {
    fn with_parameters<T>(self, take: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> T) -> Result<T> {
        self.with_pointers(|arguments| {
            take(&sys::CUDA_KERNEL_NODE_PARAMS {
                func: self.function.handle,
                gridDimX: self.blocks,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: self.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: self.function.shared_bytes,
                kernelParams: arguments.as_mut_ptr(),
                extra: null_mut(),
                kern: null_mut(),
                ctx: null_mut(),
            })
        })
    }
}

impl Drop for GraphBuilder {
    fn drop(&mut self) {
        // SAFETY: the handle is owned.
        self.gpu.release(|| unsafe { result::graph::destroy(self.graph) });
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: the handle is owned, and the driver lets work in flight finish.
        self.builder.gpu.release(|| unsafe { result::graph::exec_destroy(self.handle) });
    }
}
