//! Ordering between streams, the host and the branches of a graph.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, result, sys};

use crate::gpu::{Gpu, Result, assert_fault, launch, shape};

/// One allocation, two streams, and a kernel that adds to every other byte from a given one.
struct Pair {
    data: CudaSlice<u8>,
    kernel: CudaFunction,
    other: Arc<CudaStream>,
    gpu: Gpu,
}

impl Pair {
    fn new() -> Self {
        let gpu = Gpu::new("sm_80");
        let kernel = gpu.kernel("extern \"C\" __global__ void test(char* x) { x[2 * threadIdx.x] += 1; }");
        Self { data: gpu.upload(&[0; 8]), kernel, other: gpu.context.new_stream().unwrap(), gpu }
    }

    fn add(&self, stream: &CudaStream, first: u64) {
        launch(stream, &self.kernel, shape(1, 4), &[self.gpu.address(&self.data) + first]).unwrap();
    }

    fn finish(&self) -> Result<Vec<u8>> {
        self.gpu.context.synchronize()?;
        self.gpu.stream.clone_dtoh(&self.data)
    }
}

#[track_caller]
fn assert_race_unless(is_ordered: bool, result: Result<Vec<u8>>, expected: [u8; 2]) {
    match is_ordered {
        true => assert_eq!(result.unwrap(), expected.repeat(4)),
        false => assert_fault(result, CUDA_ERROR_LAUNCH_FAILED, &["stream race"]),
    }
}

#[test]
fn streams_race_only_on_the_same_bytes() {
    for first in [1, 0] {
        let pair = Pair::new();
        pair.add(&pair.gpu.stream, 0);
        pair.add(&pair.other, first);
        assert_race_unless(first == 1, pair.finish(), [1, 1]);
    }
}

#[test]
fn an_event_orders_only_what_came_before_it() {
    for is_after in [true, false] {
        let pair = Pair::new();
        let early = pair.gpu.stream.record_event(None).unwrap();
        pair.add(&pair.gpu.stream, 0);
        let late = pair.gpu.stream.record_event(None).unwrap();
        pair.other.wait(if is_after { &late } else { &early }).unwrap();
        pair.add(&pair.other, 0);
        assert_race_unless(is_after, pair.finish(), [2, 0]);
    }
}

#[test]
fn copies_and_frees_race_too() {
    for waits in [true, false] {
        let pair = Pair::new();
        pair.add(&pair.other, 0);
        if waits {
            pair.other.synchronize().unwrap();
        }
        assert_race_unless(waits, pair.gpu.stream.clone_dtoh(&pair.data), [1, 0]);
    }
    for waits in [true, false] {
        let mut pair = Pair::new();
        let fresh = pair.gpu.upload(&[3; 8]);
        pair.add(&pair.other, 0);
        if waits {
            pair.gpu.stream.join(&pair.other).unwrap();
        }
        pair.data = fresh;
        assert_race_unless(waits, pair.finish(), [3, 3]);
    }
}

#[test]
fn page_locked_memory_is_the_gpus_until_the_host_waits() {
    for waits in [true, false] {
        let pair = Pair::new();
        let (device, stream) = (pair.gpu.address(&pair.data), pair.gpu.stream.cu_stream());
        // SAFETY: both buffers hold 8 bytes, and the simulator touches them only within calls.
        unsafe {
            let host = result::malloc_host(8, 0).unwrap().cast::<[u8; 8]>();
            host.write([7; 8]);
            sys::cuMemcpyDtoHAsync_v2(host.cast(), device, 8, stream).result().unwrap();
            assert_eq!(host.read(), [7; 8]);
            pair.gpu.stream.synchronize().unwrap();
            assert_eq!(host.read(), [0; 8]);

            sys::cuMemcpyHtoDAsync_v2(device, host.cast(), 8, stream).result().unwrap();
            if waits {
                pair.gpu.stream.synchronize().unwrap();
            }
            host.write([9; 8]);
        }
        assert_race_unless(waits, pair.finish(), [0, 0]);
    }
}

/// Captures a kernel on each stream, and the wait that joins the streams again if asked.
fn capture(pair: &Pair, second: u64, joins: bool) -> Result<sys::CUgraph> {
    let stream = &pair.gpu.stream;
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    pair.other.join(stream)?;
    pair.add(stream, 0);
    pair.add(&pair.other, second);
    if joins {
        stream.join(&pair.other)?;
    }
    // SAFETY: the stream is alive.
    unsafe { result::stream::end_capture(stream.cu_stream()) }
}

#[test]
fn a_captured_graph_replays_and_its_branches_can_race() {
    for second in [1, 0] {
        let pair = Pair::new();
        assert_fault(capture(&pair, 1, false), CUDA_ERROR_STREAM_CAPTURE_UNJOINED, &["not joined"]);
        let (first_graph, second_graph) =
            (capture(&pair, 1, true).unwrap(), capture(&pair, second, true).unwrap());
        assert_eq!(pair.finish().unwrap(), [0; 8], "a capture runs nothing");
        let (mut executable, stream) = (null_mut(), pair.gpu.stream.cu_stream());
        // SAFETY: every handle is alive.
        unsafe {
            sys::cuGraphInstantiateWithFlags(&mut executable, first_graph, 0).result().unwrap();
            sys::cuGraphLaunch(executable, stream).result().unwrap();
            sys::cuGraphExecUpdate_v2(executable, second_graph, &mut std::mem::zeroed()).result().unwrap();
            sys::cuGraphLaunch(executable, stream).result().unwrap();
        }
        assert_race_unless(second == 1, pair.finish(), [2, 2]);
    }
}

#[test]
fn waiting_during_a_capture_invalidates_it() {
    let pair = Pair::new();
    pair.gpu.stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    assert_fault(pair.gpu.stream.synchronize(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, &["during a capture"]);
    // SAFETY: the stream is alive.
    let ended = unsafe { result::stream::end_capture(pair.gpu.stream.cu_stream()) };
    assert_fault(ended, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, &[]);
}

#[test]
fn an_explicit_graph_needs_its_edges() {
    for edges in [1, 0] {
        let pair = Pair::new();
        let (context, dst) = (pair.gpu.context.cu_ctx(), pair.gpu.address(&pair.data));
        let memset = |value| sys::CUDA_MEMSET_NODE_PARAMS {
            dst,
            pitch: 0,
            value,
            elementSize: 2,
            width: 4,
            height: 1,
        };
        let (mut graph, mut executable, mut first, mut second) =
            (null_mut(), null_mut(), null_mut(), null_mut());
        // SAFETY: every handle is alive, and `first` is a list of one.
        let statuses = unsafe {
            [
                sys::cuGraphCreate(&mut graph, 0),
                sys::cuGraphAddMemsetNode(&mut first, graph, null_mut(), 0, &memset(1), context),
                sys::cuGraphAddMemsetNode(&mut second, graph, &first, edges, &memset(2), context),
                sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0),
                sys::cuGraphExecMemsetNodeSetParams(executable, second, &memset(0x0504), context),
                sys::cuGraphLaunch(executable, pair.other.cu_stream()),
            ]
        };
        assert_eq!(statuses, [CUDA_SUCCESS; 6]);
        assert_race_unless(edges == 1, pair.finish(), [4, 5]);
    }
}

#[test]
fn only_timed_events_have_a_time() {
    let gpu = Gpu::new("sm_80");
    let timed = || gpu.stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT)).unwrap();
    let start = timed();
    assert!(start.elapsed_ms(&timed()).unwrap() >= 0.0);
    assert_fault(
        start.elapsed_ms(&gpu.stream.record_event(None).unwrap()),
        CUDA_ERROR_INVALID_HANDLE,
        &["timing"],
    );
}
