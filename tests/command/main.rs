//! The `fusegraph` command, run as a user runs it, on tiny ONNX files.

#![cfg(feature = "cli")]

mod devices;
mod files;
#[path = "../planted/mod.rs"]
mod planted;
mod writes;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use fusegraph::{Tensor, Tensors};
use serde_json::Value;
use tempfile::TempDir;

/// ONNX's numbers for two element types.
const FLOAT: u8 = 1;
const INT32: u8 = 6;

/// A protobuf field that holds bytes, text or a message.
fn field(number: u8, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoded = vec![number << 3 | 2];
    prost::encode_length_delimiter(bytes.as_ref().len(), &mut encoded).unwrap();
    [&encoded, bytes.as_ref()].concat()
}

/// A model whose inputs are vectors of length `n`. Each node is its operator, operands and result.
fn model(inputs: &[(&str, u8)], nodes: &[(&str, &[&str], &str)]) -> Vec<u8> {
    let mut graph = Vec::new();
    for &(operator, operands, result) in nodes {
        let operands: Vec<u8> = operands.iter().flat_map(|name| field(1, name)).collect();
        graph.extend(field(1, [operands, field(2, result), field(3, result), field(4, operator)].concat()));
    }
    for &(name, dtype) in inputs {
        let tensor = [vec![1 << 3, dtype], field(2, field(1, field(2, "n")))].concat();
        graph.extend(field(11, [field(1, name), field(2, field(1, tensor))].concat()));
    }
    graph.extend(field(12, field(1, "y")));
    let (version, opset) = (vec![1 << 3, 8], field(8, [2 << 3, 17]));
    [version, field(7, graph), opset].concat()
}

/// A folder with `model.onnx`, which computes `y = relu(x)[at]`, and `input.npz`.
struct Folder(TempDir);

struct Done {
    status: i32,
    output: String,
    log: String,
}

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        let nodes: [(_, &[_], _); 2] = [("Relu", &["x"], "positive"), ("Gather", &["positive", "at"], "y")];
        folder.write("model.onnx", &model(&[("x", FLOAT), ("at", INT32)], &nodes));
        folder.give(vector([-1.0_f32, 0.5, 2.0]), vector([2, 0, 1]));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.path(name), bytes).unwrap();
    }

    fn give(&self, x: Tensor, at: Tensor) {
        Tensors::from_iter([("x", x), ("at", at)]).save(self.0.path().join("input.npz")).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_fusegraph"));
        command.args(line.split_whitespace()).current_dir(&self.0);
        command
    }

    fn run(&self, line: &str) -> Done {
        Done::of(&mut self.command(line))
    }
}

impl Done {
    fn of(command: &mut Command) -> Self {
        let done = command.output().unwrap();
        let [output, log] = [done.stdout, done.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: done.status.code().unwrap(), output, log }
    }

    #[track_caller]
    fn output(&self) -> &str {
        assert_eq!(self.status, 0, "{}", self.log);
        &self.output
    }

    #[track_caller]
    fn json(&self) -> Value {
        serde_json::from_str(self.output()).unwrap()
    }

    #[track_caller]
    fn assert_fails(&self, status: i32, complaint: &str) {
        assert!(self.log.contains(complaint), "{}", self.log);
        assert_eq!((self.status, self.output.as_str()), (status, ""), "{}", self.log);
    }
}

fn vector<T: fusegraph::Element, const N: usize>(elements: [T; N]) -> Tensor {
    Tensor::from_vec(elements.into(), [N]).unwrap()
}

const SUMMARY: &str = "\"y\": f32[3] = [2.0, 0.0, 0.5]\n";

#[test]
fn a_model_is_cut_at_named_values() {
    let folder = Folder::new();
    let front = "run model.onnx --input input.npz --end-at positive";
    assert_eq!(folder.run(front).output(), "\"positive\": f32[3] = [0.0, 0.5, 2.0]\n");
    folder.run(&format!("{front} --output positive.npz")).output();
    let back = "run model.onnx --start-at positive --input positive.npz --input input.npz";
    assert_eq!(folder.run(back).output(), SUMMARY);
    folder.run("explain model.onnx --end-at negative").assert_fails(1, "no value named \"negative\"");
    folder.run("explain model.fgp --end-at positive").assert_fails(1, "not a saved program");
}

#[test]
fn run_writes_the_outputs_or_sums_them_up() {
    let folder = Folder::new();
    for (file, flags) in
        [("y.npz", "--device cpu --no-fuse --threads 1"), ("y.safetensors", "--device reference")]
    {
        assert_eq!(
            folder.run(&format!("run model.onnx --input input.npz --output {file} {flags}")).output(),
            ""
        );
        let outputs = Tensors::load(folder.path(file)).unwrap();
        assert_eq!(outputs.get("y").unwrap().to_vec::<f32>().unwrap(), [2.0, 0.0, 0.5]);
    }
    assert_eq!(folder.run("run model.onnx --input input.npz").output(), SUMMARY);

    folder.give(
        vector([f32::NAN, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]),
        vector([0, 1, 2, 3, 4, 5, 6, 7, 8]),
    );
    let long = folder.run("run model.onnx --input input.npz");
    assert!(long.output().ends_with("7.0, ...]\n  min 1.0000e0, max 8.0000e0, mean 4.5000e0, 1 NaN\n"));
}

#[test]
fn inputs_come_from_npy_files_by_name() {
    let folder = Folder::new();
    vector([-1.0_f32, 0.5, 2.0]).save(folder.path("x=1.npy")).unwrap();
    vector([2, 0, 1]).save(folder.path("at.npy")).unwrap();
    assert_eq!(folder.run("run model.onnx --input x=x=1.npy --input at=at.npy").output(), SUMMARY);
    folder.run("run model.onnx --input at=at.npy").assert_fails(1, "\"x\", f32[n], is missing");
    folder.run("run model.onnx --input input.npz --input at=at.npy").assert_fails(1, "given twice");
    folder.run("run model.onnx --input input.npz --input z=at.npy").assert_fails(1, "no input \"z\"");
}

#[test]
fn inputs_are_converted_only_when_nothing_but_rounding_is_lost() {
    let folder = Folder::new();
    let run = |x, at| {
        folder.give(x, at);
        folder.run("run model.onnx --input input.npz")
    };
    let done = run(vector([-1.0, 0.5 + 1e-12, 2.0]), vector([2_i64, 0, 1]));
    assert_eq!(done.output(), SUMMARY);
    assert!(done.log.contains("\"x\" from f64 to f32") && done.log.contains("\"at\" from i64 to i32"));
    assert_eq!(run(vector([7_u8]), vector([0.0])).output(), "\"y\": f32[1] = [7.0]\n");

    run(vector([1e300]), vector([0])).assert_fails(1, "\"x\" must be f32");
    for at in [vector([1_i64 << 32]), vector([u64::MAX]), vector([0.5]), vector([f64::NAN])] {
        run(vector([1.0_f32]), at).assert_fails(1, "\"at\" must be i32");
    }
}

#[test]
fn each_kind_of_failure_has_its_exit_status() {
    let folder = Folder::new();
    folder.write("damaged.onnx", b"not a model");
    folder.write("damaged.npz", b"not an archive");
    folder.write("strange.onnx", &model(&[("x", FLOAT)], &[("Frobnicate", &["x"], "y")]));
    for (line, status, complaint) in [
        ("run absent.onnx", 1, "absent.onnx"),
        ("run damaged.onnx", 1, "damaged.onnx"),
        ("run model.onnx --input damaged.npz", 1, "damaged.npz"),
        ("run model.onnx --input input.npz --output absent/y.npz", 1, "absent/y.npz"),
        ("run model.onnx --input input.npz --dim n=4", 1, "shape"),
        ("bench model.onnx --dim batch=4", 1, "batch"),
        ("bench model.onnx --dim n=100000000000000", 1, "cannot make the input"),
        ("run model.onnx --input input.npz --device cuda:99", 1, "error"),
        ("", 2, "Usage"),
        ("run", 2, "MODEL"),
        ("run model.onnx --device abacus", 2, "abacus"),
        ("run model.onnx --precision f8", 2, "bf16"),
        ("run model.onnx --dim n", 2, "batch=8"),
        ("run model.onnx --input x.txt", 2, "NAME=FILE.npy"),
        ("run model.onnx --output y.txt", 2, "FILE.npz"),
        ("bench model.onnx --runs 0", 2, "--runs"),
        ("run strange.onnx", 3, "Frobnicate"),
    ] {
        folder.run(line).assert_fails(status, complaint);
    }
    folder.give(vector([1.0_f32]), vector([1]));
    folder.run("run model.onnx --input input.npz").assert_fails(1, "out of range");
}

#[test]
fn bench_seeds_its_inputs_and_reports_times() {
    let folder = Folder::new();
    let report = folder.run("bench model.onnx --dim n=100 --runs 4 --device cpu --json").json();
    assert_eq!((&report["runs"], &report["device"]), (&4.into(), &"cpu".into()));
    let times = ["min_ms", "median_ms", "max_ms"].map(|key| report[key].as_f64().unwrap());
    assert!(times.is_sorted() && report["compile_ms"].is_f64(), "{report}");

    let report = folder.run("bench model.onnx --dim n=100 --device cpu --profile --json").json();
    let kernel = &report["profile"]["kernels"][0];
    let [bytes, time_ms, rate] = ["bytes", "time_ms", "gb_per_s"].map(|key| kernel[key].as_f64().unwrap());
    assert!(bytes == 1200.0 && (rate * time_ms * 1e6 - bytes).abs() < 1e-6, "{report}");

    let unpinned = folder.run("bench model.onnx");
    assert!(unpinned.output().starts_with("median ") && unpinned.log.contains("\"n\" to be 1"));
}

#[test]
fn explain_lists_the_fused_kernels() {
    let folder = Folder::new();
    let nodes: [(_, &[_], _); 2] = [("Relu", &["x"], "positive"), ("Sqrt", &["positive"], "y")];
    folder.write("chain.onnx", &model(&[("x", FLOAT)], &nodes));
    assert!(folder.run("explain chain.onnx --device cpu").output().contains("Relu + Sqrt"));

    let kernels = |flags: &str| {
        let mut command = folder.command(&format!("explain chain.onnx --json --device cpu {flags}"));
        Done::of(gpusim_harness::provide_cuda(&mut command)).json()["kernels"].as_array().unwrap().clone()
    };
    assert_eq!(kernels("--no-fuse").len(), 2);
    let ([on_cpu], [for_gpu]) = (&kernels("")[..], &kernels("--target sm_90")[..]) else {
        panic!("not fused")
    };
    assert_eq!((&on_cpu["kind"], &on_cpu["stream"]), (&"map".into(), &0.into()));
    assert_eq!(on_cpu["ops"], serde_json::json!(["Relu", "Sqrt"]));
    assert!(on_cpu["name"].is_string() && on_cpu.get("registers").is_none());
    assert!(for_gpu["registers"].as_u64().unwrap() > 0 && for_gpu["spill_bytes"] == 0);
}

#[test]
fn explain_takes_its_sizes_from_the_inputs_and_writes_a_page() {
    let folder = Folder::new();
    let report = folder.run("explain model.onnx --input input.npz --json").json();
    assert_eq!((&report["sizes"]["n"], &report["memory"]["peak"]), (&3.into(), &36.into()));

    assert_eq!(folder.run("explain model.onnx --html page.html").output(), "");
    assert!(fs::read_to_string(folder.path("page.html")).unwrap().contains("Gather node"));
    folder.run("explain model.onnx --html absent/page.html").assert_fails(1, "absent/page.html");
    folder.run("explain model.onnx --html page.html --json").assert_fails(2, "--json");
}

#[test]
fn export_tests_itself_on_the_inputs_given() {
    let folder = Folder::new();
    let run = |line| Done::of(gpusim_harness::provide_cuda(&mut folder.command(line)));
    let done =
        run("export model.onnx --target sm_86 --dim n=2..9 --prefix pick -i input.npz --output new/out");
    assert_eq!(done.output(), "");
    let read = |name| fs::read(folder.path("new/out").join(name)).unwrap();
    let manifest: Value = serde_json::from_slice(&read("manifest.json")).unwrap();
    assert_eq!((&manifest["target"], &manifest["sizes"][0]["max"]), (&"sm_86".into(), &9.into()));
    assert!(read("pick_test.bin").ends_with([2.0_f32, 0.0, 0.5].map(f32::to_le_bytes).as_flattened()));
    run("export model.onnx --target sm_1 --output out").assert_fails(1, "unknown target");
    run("export model.onnx --output out").assert_fails(2, "--target");
}

#[test]
fn the_log_is_silent_until_it_is_asked_for() {
    let folder = Folder::new();
    let run = |filter| Done::of(folder.command("run model.onnx -i input.npz").env("FUSEGRAPH_LOG", filter));
    assert_eq!(run("").log, "");
    let done = run("fusegraph::optimize=debug");
    assert_eq!(done.output(), SUMMARY);
    assert!(done.log.contains("fold constants") && !done.log.contains("fusegraph::fuse"), "{}", done.log);
    run("fusegraph=loud").assert_fails(1, "FUSEGRAPH_LOG");
}

#[test]
fn verify_names_the_first_kernel_that_differs() {
    let folder = Folder::new();
    assert!(folder.run("verify model.onnx --dim n=50").output().contains("matches the reference"));

    // A million is more than f16 holds.
    let nodes: [(_, &[_], _); 2] = [("MatMul", &["x", "w"], "dot"), ("Neg", &["dot"], "y")];
    folder.write("dot.onnx", &model(&[("x", FLOAT), ("w", FLOAT)], &nodes));
    let inputs = Tensors::from_iter([("x", vector([1e6_f32, 1.0])), ("w", vector([1.0_f32, 1.0]))]);
    inputs.save(folder.path("large.npz")).unwrap();
    let mut command = folder.command("verify dot.onnx --input large.npz --device cuda --precision f16");
    let done = Done::of(gpusim_harness::provide_cuda(&mut command));
    assert_eq!(done.status, 1, "{}{}", done.output, done.log);
    assert!(done.output.contains("\"y\" differs") && done.output.contains("first kernel that differs"));
}

#[test]
fn a_gpu_is_listed_chosen_and_run() {
    let folder = Folder::new();
    let with_gpu = |line| Done::of(gpusim_harness::simulate(&mut folder.command(line), "sm_90"));
    let devices = with_gpu("devices");
    let lines: Vec<_> = devices.output().lines().collect();
    assert!(lines[0].starts_with("cpu ") && lines[1].starts_with("cuda:0 ") && lines[1].contains("sm_90"));
    assert_eq!(lines.last(), Some(&"auto    cuda:0"));
    assert_eq!(with_gpu("run model.onnx --input input.npz --device cuda").output(), SUMMARY);
}

#[test]
fn closed_pipes_are_no_error() {
    let folder = Folder::new();
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    for (line, status) in
        [("run model.onnx --input input.npz", 0), ("bench model.onnx", 0), ("run absent.onnx", 1)]
    {
        let done = folder.command(line).stdout(closed()).stderr(closed()).status().unwrap();
        assert_eq!(done.code(), Some(status), "{line}");
    }
}
