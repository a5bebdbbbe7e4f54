//! CUDA graphs of kernels, whose arguments can change from one launch to the next.
//!
//! The calling thread must have [entered](Gpu::enter) the GPU.

use std::ptr::null_mut;

use cudarc::driver::{result, sys};
use smallvec::SmallVec;

use super::driver::{self, While};
use super::{Dispatch, Gpu};
use crate::error::Result;

/// CUDA 12.3, whose graphs are the first with edges that let two kernels overlap.
const OVERLAPPING_DRIVER: i32 = 12_030;

/// A graph in the making.
pub(crate) struct Recorder {
    gpu: Gpu,
    graph: sys::CUgraph,
    /// Each call's node, and its arguments.
    calls: Vec<(sys::CUgraphNode, Box<[u64]>)>,
}

/// Calls that one [launch](super::Stream::replay) makes. It does not keep their functions loaded.
pub(crate) struct Recording {
    pub(super) handle: sys::CUgraphExec,
    /// Its nodes name those of the executable graph.
    recorder: Recorder,
}

// SAFETY: these handles belong to a context, not to a thread.
unsafe impl Send for Recording {}

impl Recorder {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let mut graph = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { sys::cuGraphCreate(&mut graph, 0) }.result().when("recording a run")?;
        Ok(Self { gpu, graph, calls: Vec::new() })
    }

    /// Adds a call that starts when the distinct calls `after` have ended, and returns its number.
    pub fn add(&mut self, call: Dispatch<'_>, after: &[usize]) -> Result<usize> {
        let after: SmallVec<[_; 4]> = after.iter().map(|&earlier| self.calls[earlier].0).collect();
        let overlaps = call.overlaps && after.len() == 1 && driver::version()? >= OVERLAPPING_DRIVER;
        let (mut node, awaited) = (null_mut(), if overlaps { 0 } else { after.len() });
        // SAFETY: the nodes are the graph's, there is an argument for each of the function's parameters,
        // and the driver copies them before it returns.
        let status = call.with_parameters(|parameters| unsafe {
            sys::cuGraphAddKernelNode_v2(&mut node, self.graph, after.as_ptr(), awaited, parameters)
        })?;
        status.result().when("recording a run")?;
        if overlaps {
            let edge = sys::CUgraphEdgeData {
                from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
                to_port: 0,
                type_: sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
                reserved: [0; 5],
            };
            // SAFETY: the driver is new enough to have the function, and both nodes are the graph's.
            let status = unsafe { sys::cuGraphAddDependencies_v2(self.graph, &after[0], &node, &edge, 1) };
            status.result().when("recording a run")?;
        }
        self.calls.push((node, call.arguments.into()));
        Ok(self.calls.len() - 1)
    }

    pub fn finish(self) -> Result<Recording> {
        let mut handle = null_mut();
        // SAFETY: the graph is live.
        unsafe { sys::cuGraphInstantiateWithFlags(&mut handle, self.graph, 0) }
            .result()
            .when("recording a run")?;
        Ok(Recording { handle, recorder: self })
    }
}

impl Recording {
    /// Gives the call with this number the arguments of `call`, which is the same in all else.
    /// A tensor map moves only with a pointer that is among the arguments.
    pub fn update(&mut self, number: usize, call: Dispatch<'_>) -> Result<()> {
        let (node, arguments) = &mut self.recorder.calls[number];
        if **arguments == *call.arguments {
            return Ok(());
        }
        arguments.copy_from_slice(call.arguments);
        // SAFETY: the node is of the graph that this was made from, and the parameters are copied.
        let status = call.with_parameters(|parameters| unsafe {
            sys::cuGraphExecKernelNodeSetParams_v2(self.handle, *node, parameters)
        })?;
        status.result().when("giving a recorded run new buffers")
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

impl Drop for Recorder {
    fn drop(&mut self) {
        // SAFETY: the handle is owned.
        self.gpu.release(|| unsafe { result::graph::destroy(self.graph) });
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: the handle is owned, and the driver lets work in flight finish.
        self.recorder.gpu.release(|| unsafe { result::graph::exec_destroy(self.handle) });
    }
}
