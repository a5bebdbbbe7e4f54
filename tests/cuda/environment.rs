//! Other GPUs, and machines on which something is missing or broken. A process finds its driver
//! once, so each test runs a test of this file again in a child process.

use std::path::Path;
use std::process::Command;

use fusegraph::{DType, Device, ErrorKind, Graph, Options};

use crate::{Pair, data};

/// Holds what a test is to check, when it runs as a child.
const ROLE: &str = "FUSEGRAPH_TEST_ROLE";

fn child(architecture: &str, tests: &[&str]) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    gpusim_harness::simulate(&mut command, architecture).args(tests);
    command
}

#[track_caller]
fn passes(command: &mut Command) {
    let output = command.output().unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && !out.contains(" 0 passed"), "{out}\n{errors}");
}

fn small_graph() -> Graph {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [4, 8]);
    graph.output("y", x.softmax(0).matmul(data(&[8, 2])) + x.softmax(1).matmul(data(&[8, 2])));
    graph
}

#[test]
fn turing_has_no_asynchronous_copies_and_gets_the_same_results() {
    passes(&mut child(
        "sm_75",
        &["products::operands", "products::attention_is", "products::convs", "pointwise::casts"],
    ));
}

#[test]
fn copies_may_land_as_early_as_they_like() {
    passes(child("sm_90", &["products::convs", "products::attention_is"]).env("GPUSIM_ASYNC", "early"));
}

#[test]
fn what_is_missing_is_named_and_the_cpu_takes_over() {
    if let Ok(words) = std::env::var(ROLE) {
        let asked = Device::cuda(0).and_then(|gpu| small_graph().compile(&gpu, Options::new()));
        for error in [asked.unwrap_err(), Device::best_gpu().unwrap_err()] {
            assert!(
                error.kind() == ErrorKind::Unavailable && error.to_string().contains(&words),
                "{error:?}"
            );
        }
        return assert_eq!(Device::best(), Device::cpu());
    }
    let empty = tempfile::tempdir().unwrap();
    let not_a_library = tempfile::NamedTempFile::new().unwrap();
    let mut faults = vec![
        ("GPUSIM_STUB", Path::new("1"), "the toolkit's stub"),
        ("GPUSIM_DEVICES", Path::new("0"), "sees no GPU"),
        ("GPUSIM_DRIVER_VERSION", Path::new("11080"), "CUDA 12 or later"),
        ("FUSEGRAPH_NVRTC", empty.path(), "pip install nvidia-cuda-nvrtc"),
        ("FUSEGRAPH_NVRTC", not_a_library.path(), "no usable NVRTC"),
    ];
    if gpusim_harness::is_simulated() && std::env::var_os("GPUSIM_ARCH").is_none() {
        faults.push(("LD_LIBRARY_PATH", empty.path(), "NVIDIA driver"));
    }
    for (variable, value, words) in faults {
        passes(child("sm_80", &["what_is_missing"]).env(variable, value).env(ROLE, words));
    }
}

#[test]
fn a_damaged_or_unwritable_cache_costs_only_a_compilation() {
    if std::env::var_os(ROLE).is_some() {
        return Pair::new(&small_graph()).check(&[data(&[4, 8])]);
    }
    let cache = tempfile::tempdir().unwrap();
    let run = |folder: &Path| {
        passes(child("sm_80", &["a_damaged"]).env("FUSEGRAPH_CACHE_DIR", folder).env(ROLE, ""))
    };
    run(cache.path());
    let entry = cache.path().read_dir().unwrap().next().expect("the run fills the cache").unwrap().path();
    let whole = std::fs::read(&entry).unwrap();
    let mut altered = whole.clone();
    altered[whole.len() / 2] ^= 1;
    for damaged in [&whole[..whole.len() / 2], &altered, &[]] {
        std::fs::write(&entry, damaged).unwrap();
        run(cache.path());
        let rewritten = std::fs::read(&entry).unwrap();
        assert!(rewritten != damaged && rewritten.len() > whole.len() / 2);
    }
    // No folder can be made under a file.
    run(&entry.join("cache"));
}

#[test]
fn running_out_of_memory_and_losing_the_gpu_are_errors() {
    if std::env::var_os(ROLE).is_none() {
        return passes(child("sm_80", &["running_out"]).env("GPUSIM_MEMORY_BYTES", "4000000").env(ROLE, ""));
    }
    let graph = Graph::new();
    graph.output("y", graph.input("x", DType::F32, [graph.dim("n")]).exp());
    let pair = Pair::new(&graph);
    let failure = |n| pair.program.run([("x", data(&[n]))]).unwrap_err().kind();
    assert_eq!(failure(600_000), ErrorKind::OutOfMemory);
    pair.check(&[data(&[400_000])]);
    gpusim_harness::simulator().set("LOSE_DEVICE", 1);
    assert_eq!([failure(8), failure(8)], [ErrorKind::Device; 2]);
}
