//! Other GPUs, several of them, and other users of the driver. A process finds its driver
//! once, so each test runs a test of this file again in a child process.

use std::path::{Path, PathBuf};
use std::process::Command;

use cudarc::driver::{CudaContext, result, sys};
use fusegraph::{DType, Device, Graph, Options, Recurrent};

use crate::{Pair, assert_close, data, gpu};

/// Holds what a test is to check, when it runs as a child.
pub const ROLE: &str = "FUSEGRAPH_TEST_ROLE";

pub fn child(architecture: &str, tests: &[&str]) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    gpusim_harness::simulate(&mut command, architecture).args(tests);
    command
}

#[track_caller]
pub fn passes(command: &mut Command) {
    let output = command.output().unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && !out.contains(" 0 passed"), "{out}\n{errors}");
}

/// The entries of one kind in a cache.
pub fn entries(cache: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = cache.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().unwrap() == extension).collect()
}

#[test]
fn turing_has_no_asynchronous_copies_and_gets_the_same_results() {
    passes(&mut child(
        "sm_75",
        &["gemm::operands", "attention::attention_is", "gemm::convs", "pointwise::casts"],
    ));
}

#[test]
fn copies_may_land_as_early_as_they_like() {
    passes(
        child(
            "sm_90",
            &[
                "gemm::convs",
                "gemm::both_tf32",
                "attention::tensor_core",
                "attention::attention_is",
                "gemm::a_long",
                "tma::a_named",
            ],
        )
        .env("GPUSIM_ASYNC", "early"),
    );
}

#[test]
fn on_hopper_each_kernel_waits_for_those_before_it() {
    passes(&mut child(
        "sm_90",
        &["runtime::a_replay", "runtime::branches", "runtime::loops", "reduce::windows"],
    ));
}

#[test]
fn hopper_keeps_its_wgmma_in_flight_with_no_spill_or_bank_conflict() {
    let (cache, counters) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let mut tests = child("sm_90", &["gemm::sixteen_bit", "attention::sixteen_bit", "--test-threads=1"]);
    passes(tests.env("FUSEGRAPH_CACHE_DIR", cache.path()).env("GPUSIM_COUNTERS", counters.path()));
    // The cost model gives the widest tile to no problem that is small enough to simulate.
    passes(tests.env("FUSEGRAPH_CUDA_TILE", "tma-128x256"));

    let units = entries(cache.path(), "kernels").into_iter().map(|path| std::fs::read(path).unwrap());
    let text = String::from_utf8_lossy(&units.collect::<Vec<_>>().concat()).into_owned();
    for width in [32, 64, 128, 256] {
        assert!(
            text.contains(&format!("wgmma.mma_async.sync.aligned.m64n{width}k16")),
            "no tile is {width} wide"
        );
    }
    assert!(!text.contains("serialized") && !text.contains("mma.sync"));
    assert_eq!(text.matches(" 0 bytes spill stores").count(), text.matches("spill stores").count());

    let lines = std::fs::read_to_string(counters.path()).unwrap();
    let launches = lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let products: Vec<_> = launches.filter(|launch| launch["tensor_instructions"] != 0).collect();
    assert!(!products.is_empty());
    products.iter().for_each(|launch| assert_eq!(launch["bank_conflicts"], 0, "{launch}"));
}

#[test]
fn tuning_is_cached_and_each_of_its_choices_is_right() {
    if std::env::var_os(ROLE).is_some() {
        let graph = Graph::new();
        graph.output("y", (graph.input("x", DType::F32, [40, 72]).matmul(data(&[72, 24])) + 1.0).relu());
        return Pair::with(&graph, Options::new().tune(true), 0.0).check(&[data(&[40, 72])]);
    }
    let cache = tempfile::tempdir().unwrap();
    let run =
        || passes(child("sm_80", &["tuning_is"]).env("FUSEGRAPH_CACHE_DIR", cache.path()).env(ROLE, ""));
    run();
    let [entry] = &entries(cache.path(), "choice")[..] else { panic!("one kernel is tuned") };
    // A number that names a choice is obeyed and kept. The first that names none is replaced.
    let is_kept = |choice: &usize| {
        std::fs::write(entry, choice.to_string()).unwrap();
        run();
        std::fs::read_to_string(entry).unwrap() == choice.to_string()
    };
    assert_eq!((0..10).take_while(is_kept).count(), 4, "every tile, as K is too short to split");
}

#[test]
fn a_named_size_is_tuned_at_its_typical_value_and_every_size_stays_right() {
    if std::env::var_os(ROLE).is_some() {
        let graph = Graph::new();
        graph.output("y", graph.input("x", DType::F32, (graph.dim("rows"), 72)).matmul(data(&[72, 136])));
        let pair = Pair::with(&graph, Options::new().tune(true).dim_range("rows", 1..=40), 0.0);
        std::fs::write(std::env::var_os("GPUSIM_COUNTERS").unwrap(), "").unwrap();
        return [40, 20, 19, 1].into_iter().for_each(|rows| pair.check(&[data(&[rows, 72])]));
    }
    let (cache, counters) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let blocks = || {
        let mut test = child("sm_80", &["a_named_size_is_tuned"]);
        passes(
            test.env("FUSEGRAPH_CACHE_DIR", cache.path())
                .env("GPUSIM_COUNTERS", counters.path())
                .env(ROLE, ""),
        );
        let lines = std::fs::read_to_string(counters.path()).unwrap();
        let launches = lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        launches.map(|launch| launch["grid"][0].as_u64().unwrap()).take(3).collect::<Vec<_>>()
    };
    blocks();
    let [entry] = &entries(cache.path(), "choice")[..] else { panic!("one kernel is tuned") };
    // The last choice is a tile 64 wide. Below half of the tuned size the default takes over, which is 32 wide.
    std::fs::write(entry, "3").unwrap();
    assert_eq!(blocks(), [3, 3, 5]);
}

#[test]
fn a_kernel_is_tuned_though_made_up_data_gives_it_bad_indices() {
    let graph = Graph::new();
    let rows = graph.input("x", DType::I64, [3]) - 1000;
    graph.output("y", rows.embedding(data(&[100, 64])).softmax(1));
    let rows = fusegraph::Tensor::from_vec(vec![1000_i64, 1099, 1042], [3]).unwrap();
    Pair::with(&graph, Options::new().tune(true), 1e-5).check(&[rows]);
}

#[test]
fn no_kernel_races_in_global_memory() {
    let tests = ["gemm::a_long", "pointwise::a_parallel", "reduce::", "runtime::loops"];
    passes(child("sm_80", &tests).env("GPUSIM_GLOBAL_RACES", "1"));
}

#[test]
fn two_gpus_take_turns_and_leave_the_callers_context_current() {
    if std::env::var_os(ROLE).is_none() {
        let settings = [("GPUSIM_DEVICES", "2"), ("GPUSIM_CUBIN_REFUSAL", "300"), (ROLE, "")];
        return passes(child("sm_80", &["two_gpus"]).envs(settings));
    }
    let (graph, devices) = (Graph::new(), [gpu(), Device::cuda(1).unwrap()]);
    graph.output("y", graph.input("x", DType::F32, [8]).cumsum(0) - data(&[8]));
    let own = CudaContext::new_non_primary(1, 0).unwrap();
    let reference = graph.compile(&Device::reference(), Options::new()).unwrap();
    let programs = devices.each_ref().map(|device| graph.compile(device, Options::new()).unwrap());
    let (mut got, mut wanted) = (data(&[8]), data(&[8]));
    for program in programs.iter().cycle().take(6) {
        got = program.run([("x", got)]).unwrap().get("y").unwrap().clone();
        wanted = reference.run([("x", wanted)]).unwrap().get("y").unwrap().clone();
        assert_eq!(got.device(), *program.device());
        assert_close("y", &got, &wanted, 0.0);
    }
    drop((got, programs));
    devices[0].trim_pool();
    assert_eq!(result::ctx::get_current(), Ok(Some(own.cu_ctx())));
}

#[test]
fn a_warm_run_calls_the_driver_as_often_however_many_kernels_it_has() {
    if std::env::var_os(ROLE).is_none() {
        return passes(child("sm_80", &["a_warm_run"]).env(ROLE, ""));
    }
    let graph = Graph::new();
    let xs = graph.input("xs", DType::F32, (graph.dim("steps"), 1, 4));
    let lstm = || Recurrent::lstm(data(&[16, 4]), data(&[16, 4]));
    graph.output("y", xs.bidirectional(lstm(), lstm()).0.softmax(-1));
    let pair = Pair::new(&graph);
    assert!(pair.program.explain().kernels.iter().any(|kernel| kernel.stream > 0 && kernel.loop_depth > 0));

    let (simulator, mut kept) = (gpusim_harness::simulator(), Vec::new());
    let mut calls = |steps: usize, keeps_output: bool| {
        let (xs, before) = (data(&[steps, 1, 4]), simulator.calls());
        let outputs = pair.program.run([("xs", &xs)]).unwrap();
        let calls = simulator.calls() - before;
        assert_close(
            "y",
            outputs.get("y").unwrap(),
            pair.reference.run([("xs", &xs)]).unwrap().get("y").unwrap(),
            2e-5,
        );
        kept.extend(keeps_output.then_some(outputs));
        calls
    };
    // The first run launches each kernel, and the next records them. While outputs are kept, each is at a new address.
    let [short, long] =
        [5, 50].map(|steps| [false, false, false, true, true, true, true].map(|keeps| calls(steps, keeps)));
    assert!(long[0] > 100 && long[2] < 8, "{long:?}");
    assert_eq!((long[2], long[6]), (short[2], short[6]), "{long:?} and {short:?}");
    println!("{long:?} and {short:?}");
}

#[test]
fn a_capture_on_another_thread_is_neither_spoilt_nor_in_the_way() {
    if std::env::var_os(ROLE).is_none() {
        return passes(child("sm_80", &["a_capture_on"]).env(ROLE, ""));
    }
    gpu();
    CudaContext::new(0).unwrap().bind_to_thread().unwrap();
    // The default stream waits for a stream of this kind.
    let stream = result::stream::create(result::stream::StreamKind::Default).unwrap();
    // SAFETY: the stream is live.
    unsafe { result::stream::begin_capture(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL) }
        .unwrap();
    let life = || {
        let graph = Graph::new();
        graph.output("y", graph.input("x", DType::F32, [8]).cumsum(0) - data(&[8]));
        Pair::new(&graph).check(&[data(&[8]).to_device(&gpu()).unwrap()]);
        gpu().trim_pool();
    };
    std::thread::spawn(life).join().unwrap();
    // SAFETY: as above.
    unsafe { result::stream::end_capture(stream) }.unwrap();
}
