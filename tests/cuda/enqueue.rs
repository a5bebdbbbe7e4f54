//! Runs on a stream of the caller's, and in the caller's CUDA graph.

use std::mem::MaybeUninit;

use cudarc::driver::result::stream::{self, StreamKind};
use cudarc::driver::{CudaContext, sys};
use fusegraph::{Buffers, DType, Device, Enqueued, ErrorKind, Graph, Inputs, Options, Program, Tensor};

use crate::{assert_close, data, gpu};

/// Two branches, so two streams, and an index that can be out of range.
fn graph() -> Graph {
    let graph = Graph::new();
    let (x, at) = (graph.input("x", DType::F32, (graph.dim("rows"), 8)), graph.input("at", DType::I64, ()));
    let (left, right) = (x.matmul(data(&[8, 8])).softmax(1), x.cumsum(1).cumsum(0));
    graph.output("y", left + right + graph.constant(data(&[3, 8])).take(0, at));
    graph
}

fn wanted(x: &Tensor, at: i64) -> Tensor {
    let reference = graph().compile(&Device::reference(), Options::new()).unwrap();
    reference.run(Inputs::new().with("x", x).with("at", at)).unwrap().get("y").unwrap().clone()
}

fn callers_stream() -> sys::CUstream {
    gpu();
    CudaContext::new(0).unwrap().bind_to_thread().unwrap();
    stream::create(StreamKind::NonBlocking).unwrap()
}

fn upload(tensor: Tensor) -> Tensor {
    tensor.to_device(&gpu()).unwrap()
}

fn enqueue(program: &Program, [x, at, y]: [&Tensor; 3], stream: sys::CUstream) -> Enqueued {
    let (device, address) = (program.device(), |tensor: &Tensor| tensor.cuda_address().unwrap());
    // SAFETY: each test keeps its tensors until it has waited for the stream, and uses them on no other.
    unsafe {
        let x = Tensor::from_cuda_async(device, address(x), DType::F32, x.shape()).unwrap();
        let y = Buffers::new().with_cuda_async("y", device, address(y), DType::F32, y.elements()).unwrap();
        program.enqueue([("x", &x), ("at", at)], y, stream.cast()).unwrap()
    }
}

#[test]
fn runs_follow_one_another_on_the_stream_and_the_host_never_waits() {
    let (stream, program) = (callers_stream(), graph().compile(&gpu(), Options::new()).unwrap());
    let (at, values) = (upload(Tensor::scalar(1_i64)), [(); 5].map(|()| upload(data(&[4, 8]))));
    enqueue(&program, [&values[0], &at, &values[1]], stream).wait().unwrap();

    let waits = || gpusim_harness::is_simulated().then(|| gpusim_harness::simulator().waits());
    let before = waits();
    // The last two runs replay a CUDA graph.
    for pair in values[1..4].windows(2) {
        drop(enqueue(&program, [&pair[0], &at, &pair[1]], stream));
    }
    let mut last = enqueue(&program, [&values[3], &at, &values[4]], stream);
    assert_eq!(waits(), before);
    last.wait().unwrap();
    assert!(before.is_none() || waits() > before);
    assert_close("y", &values[4], &(0..4).fold(data(&[4, 8]), |x, _| wanted(&x, 1)), 1e-4);
}

#[test]
fn a_larger_run_and_another_stream_leave_an_unfinished_run_its_workspace() {
    let (streams, program) =
        ([callers_stream(), callers_stream()], graph().compile(&gpu(), Options::new()).unwrap());
    let at = upload(Tensor::scalar(2_i64));
    let runs =
        [(2, 0), (300, 0), (7, 1)].map(|(rows, stream)| ([(); 2].map(|()| upload(data(&[rows, 8]))), stream));
    runs.iter().for_each(|([x, y], stream)| drop(enqueue(&program, [x, &at, y], streams[*stream])));
    // Dropping the program waits for what uses its memory.
    drop(program);
    runs.iter().for_each(|([x, y], _)| assert_close("y", y, &wanted(x, 2), 1e-4));
}

#[test]
fn a_bad_index_comes_back_from_the_wait() {
    let (stream, program) = (callers_stream(), graph().compile(&gpu(), Options::new()).unwrap());
    let [x, y] = [(); 2].map(|()| upload(data(&[2, 8])));
    let error = enqueue(&program, [&x, &upload(Tensor::scalar(3_i64)), &y], stream).wait().unwrap_err();
    assert!(error.kind() == ErrorKind::IndexOutOfRange && error.to_string().contains("index 3"), "{error}");
    enqueue(&program, [&x, &upload(Tensor::scalar(0_i64)), &y], stream).wait().unwrap();
}

#[test]
fn a_captured_run_is_replayed_on_new_data() {
    let (stream, program) = (callers_stream(), graph().compile(&gpu(), Options::new()).unwrap());
    let ([x, y], at) = ([(); 2].map(|()| upload(data(&[5, 8]))), upload(Tensor::scalar(0_i64)));
    let (mut run, mut executable);
    // SAFETY: the stream and the graph are live, and `run` and the tensors outlive the graph's launches.
    unsafe {
        stream::begin_capture(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
        run = enqueue(&program, [&x, &at, &y], stream);
        executable = MaybeUninit::uninit();
        let graph = stream::end_capture(stream).unwrap();
        sys::cuGraphInstantiateWithFlags(executable.as_mut_ptr(), graph, 0).result().unwrap();
    }
    for scale in [1.0, -2.0] {
        let fresh = Tensor::from_fn([5, 8], |at| (at[0] + at[1]) as f32 * scale).unwrap();
        // SAFETY: as above, and `fresh` is as large as `x`.
        unsafe {
            let source = fresh.as_slice::<f32>().unwrap();
            cudarc::driver::result::memcpy_htod_async(x.cuda_address().unwrap(), source, stream).unwrap();
            sys::cuGraphLaunch(executable.assume_init(), stream).result().unwrap();
        }
        run.wait().unwrap();
        assert_close("y", &y, &wanted(&fresh, 0), 1e-4);
    }
}

#[test]
fn the_cpu_and_buffers_on_the_host_are_refused() {
    for device in [Device::cpu(), gpu()] {
        let (program, mut y) = (graph().compile(&device, Options::new()).unwrap(), [0.0_f32; 8]);
        let inputs = Inputs::new().with("x", data(&[1, 8])).with("at", 0);
        // SAFETY: nothing is enqueued.
        let refusal =
            unsafe { program.enqueue(inputs, Buffers::new().with("y", &mut y), std::ptr::null_mut()) };
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Input);
    }
}
