//! Exports, built with the C compiler alone and run on a GPU or the simulator. `toolkit` tries nvcc and CMake.

mod again;

use std::fs;
use std::path::Path;
use std::process::Command;

use fusegraph::ndarray::{Array1, Array2, Array4, array};
use fusegraph::{Attention, Conv, DType, Device, Export, Graph, Options, Precision, Program, Scan, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

const STRICT: &str = "-std=c99 -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror";

fn compile(graph: &Graph, options: Options) -> Program {
    gpusim_harness::ensure_cuda();
    graph.compile(&Device::cuda(0).unwrap(), options).unwrap()
}

fn export(graph: &Graph, options: Options, export: Export<'_>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    compile(graph, options).export(&folder, export).unwrap();
    folder
}

/// Builds the launcher with one more file and runs the result. Gives whether that passed, and what it said.
fn build_and_run(folder: &TempDir, main: &str) -> (bool, String) {
    build_and_run_on(folder, main, gpusim_harness::provide_cuda)
}

fn build_and_run_on(
    folder: &TempDir,
    main: &str,
    give_gpu: fn(&mut Command) -> &mut Command,
) -> (bool, String) {
    let script = format!(
        "LIBRARY_PATH=$LD_LIBRARY_PATH cc {STRICT} -I. *_launcher.c {main} -l:libcuda.so.1 -lm -o main && ./main"
    );
    let mut shell = Command::new("sh");
    // The rarest of a driver's answers to a cubin that it has no use for.
    shell.arg("-c").arg(script).current_dir(folder).env("GPUSIM_CUBIN_REFUSAL", "300");
    let done = give_gpu(&mut shell).output().unwrap();
    (done.status.success(), String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into())
}

#[track_caller]
fn assert_passes(folder: &TempDir, cases: usize) {
    let (has_passed, said) = build_and_run(folder, "*_test.c");
    assert!(has_passed && said.contains(&format!("passed, {cases} of {cases} cases")), "{said}");
}

fn manifest(folder: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(folder.as_ref().join("manifest.json")).unwrap()).unwrap()
}

fn waves(rows: usize, columns: usize) -> Array2<f32> {
    Array2::from_shape_fn((rows, columns), |(row, column)| ((row * columns + column) as f32).sin())
}

#[test]
fn the_launcher_picks_variants_by_size_and_gives_them_scratch() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("rows"), graph.dim("length")));
    graph.output("y", x.softmax(-1));
    graph.output("best", x.argmax(-1));
    let cases = [waves(5, 7), waves(2, 3000), waves(1, 40_000), waves(0, 4)];
    let tested = cases.iter().fold(Export::new(), |export, x| export.test([("x", x)]));
    let options = Options::new().dim_range("rows", ..=8).dim_range("length", 1..=50_000);
    assert_passes(&export(&graph, options, tested), 4);
}

#[test]
fn weights_are_packed_and_loops_move_their_pointers() {
    let graph = Graph::new();
    let xs = graph.input("xs", DType::F16, (graph.dim("steps"), 4, 16));
    let (first, weight) = (graph.constant(waves(4, 16)), graph.constant(waves(16, 16) / 4.0));
    let (last, all) = graph.scan(first, xs.cast(DType::F32), Scan::new().reverse(true), |state, x| {
        let next = (state.matmul(weight) + x).tanh();
        (next, next)
    });
    graph.output("last", last.cast(DType::BF16));
    graph.output("all", all.cast(DType::F16));
    let options = Options::new().precision(Precision::F16).dim_range("steps", 2..=100);
    assert_passes(&export(&graph, options, Export::new().prefix("Rnn2")), 2);
}

#[test]
fn the_launcher_encodes_tensor_maps_for_hopper() {
    gpusim_harness::ensure_cuda();
    let graph = Graph::new();
    let image = graph.input("image", DType::F32, (graph.dim("batch"), 16, 5, 6)).tanh();
    let filter = waves(32, 96).into_shape_with_order((32, 16, 3, 2)).unwrap() / 8.0;
    let tokens = image.conv(filter, Conv::new().pad([1, 0]).stride([1, 2])).flatten(2).transpose(1, 2);
    let heads = tokens.matmul(waves(32, 32) / 8.0).unsqueeze(1);
    graph.output("y", heads.attention(heads, heads, Attention::new()));
    let options = Options::new().precision(Precision::F16).dim_range("batch", 1..=3).targets(["sm_90"]);
    let folder = tempfile::tempdir().unwrap();
    graph.compile(&Device::cpu(), options).unwrap().export(&folder, Export::new()).unwrap();
    let plan = fs::read_to_string(folder.path().join("model_plan.h")).unwrap();
    assert!(plan.matches("  add_map(run, ").count() >= 7, "{plan}");
    let (has_passed, said) =
        build_and_run_on(&folder, "*_test.c", |shell| gpusim_harness::simulate(shell, "sm_90"));
    assert!(has_passed && said.contains("passed, "), "{said}");
}

#[test]
fn the_self_test_fails_when_an_answer_is_wrong() {
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::I32] {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, [3]);
        graph.output("y", (x * array![10.0_f32, 20.0, 30.0]).cast(dtype));
        let folder = export(&graph, Options::new(), Export::new().test([("x", &Array1::<f32>::ones(3))]));
        let path = folder.path().join("model_weights.bin");
        let mut weights = fs::read(&path).unwrap();
        weights[4..8].copy_from_slice(&26_f32.to_le_bytes());
        fs::write(path, weights).unwrap();
        let (has_passed, said) = build_and_run(&folder, "model_test.c");
        assert!(!has_passed && said.contains("output 0 differs in 1 elements"), "{said}");
        assert_eq!(said.contains("element 1 is 26 instead of 20"), dtype.is_float(), "{said}");
    }
}

/// `user.c` is written for this graph.
#[test]
fn a_launch_checks_its_arguments_and_updates_a_state_in_place() {
    let graph = Graph::new();
    let count = graph.dim("count");
    let (at, values) = (graph.input("at", DType::I64, [count]), graph.input("values", DType::F32, [count]));
    let cache = graph.state("cache", Tensor::from_vec(vec![9.0_f32; 8], [8]).unwrap());
    graph.assign(cache, cache.scatter(0, at, values));
    graph.output("pairs", values.reshape((count / 2, 2)) * 2.0);
    let folder = export(&graph, Options::new().dim_range("count", 1..=8), Export::new());
    assert_passes(&folder, 1);
    fs::write(folder.path().join("user.c"), include_str!("user.c")).unwrap();
    assert_eq!(build_and_run(&folder, "user.c"), (true, "done\n".into()));

    let manifest = manifest(&folder);
    assert_eq!(manifest["sizes"], json!([{ "name": "count", "min": 1, "max": 8 }]));
    let new_value =
        json!({ "name": "cache", "type": "f32", "shape": [8], "new_value_of": 2, "in_place": true });
    assert_eq!((&manifest["outputs"][1], &manifest["inputs"][2]["initial_offset"]), (&new_value, &0.into()));
    assert_eq!(fs::read(folder.path().join("model_states.bin")).unwrap(), 9_f32.to_le_bytes().repeat(8));
}

#[test]
fn names_from_a_model_never_become_code() {
    let name = "*/ \"); INJECTED(\n#error ??/\n../\u{e9}7 %s @PLAN@ model_ \\";
    let graph = Graph::new();
    graph.output(&format!("{name}y"), graph.input(name, DType::F32, [graph.dim(name)]).exp());
    let folder = export(&graph, Options::new(), Export::new().prefix("odd"));
    let user = "#include <stdio.h>\n#include \"odd_launcher.h\"\nint main(void) { int64_t size = 1; odd_tensor x; \
        return odd_input(0, &size, &x) || printf(\"%s|%s\", x.name, odd_size_name(0)) < 0; }\n";
    for file in manifest(&folder)["files"].as_array().unwrap().iter().map(|file| file.as_str().unwrap()) {
        let holds =
            String::from_utf8_lossy(&fs::read(folder.path().join(file)).unwrap()).contains("INJECTED");
        assert_eq!(holds, ["manifest.json", "odd_plan.h"].contains(&file), "{file}");
    }
    fs::write(folder.path().join("user.c"), user).unwrap();
    assert_eq!(build_and_run(&folder, "user.c"), (true, format!("{name}|{name}")));
    assert_eq!(manifest(&folder)["inputs"][0]["name"], name);
}

#[test]
fn graphs_with_no_input_or_no_kernel_export() {
    let graph = Graph::new();
    graph.output("y", graph.constant(array![1_u8, 2, 3]));
    assert_passes(&export(&graph, Options::new(), Export::new()), 1);

    let graph = Graph::new();
    graph.output("y", graph.input("x", DType::F32, [0]).exp());
    assert_passes(&export(&graph, Options::new(), Export::new()), 1);
}

#[test]
#[ignore = "needs nvcc and CMake, which pip may have to fetch; .ci/run runs it"]
fn exports_build_with_the_toolkit_and_link_together() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("rows"), 768));
    let row = || waves(1, 768).row(0).to_owned();
    graph.output(
        "y",
        ((x + row()).gelu() + graph.input("residual", DType::F32, x.shape())).layer_norm(row(), row(), 1e-5),
    );
    let rows = export(&graph, Options::new().targets(["sm_80"]), Export::new().prefix("gelu_norm"));

    let graph = Graph::new();
    let filters: Array4<f32> = waves(32, 72).into_shape_with_order((32, 8, 3, 3)).unwrap() / 8.0;
    let features = graph.input("image", DType::F32, (1, 8, 8, 8)).conv(filters, Conv::new().pad(1)).relu();
    let tokens = features.reshape((1, 1, 32, 64));
    graph.output("y", tokens.attention(tokens, tokens, Attention::new()));
    let options = Options::new().targets(["sm_90"]).precision(Precision::F16);
    let products = export(&graph, options, Export::new().prefix("products"));

    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/export/toolkit"));
    command.args([rows.path(), products.path()]);
    assert!(gpusim_harness::simulate(&mut command, "sm_90").status().unwrap().success());
}
