//! Saved programs through the `fusegraph` command, on simulated GPUs with NVRTC out of reach.

#![cfg(feature = "cli")]

use std::path::Path;
use std::process::Command;

use fusegraph::{DType, Graph, Options, ProgramFile};

use crate::damage::{join, split};
use crate::{VERSION_1, bytes_of, data};

/// Runs the command in `folder` beside a GPU, and gives its exit status and all that it printed.
fn run(folder: &Path, architecture: &str, has_nvrtc: bool, line: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fusegraph"));
    gpusim_harness::simulate(&mut command, architecture).args(line.split_whitespace()).current_dir(folder);
    command.env("FUSEGRAPH_CACHE_DIR", "").envs((!has_nvrtc).then_some(("FUSEGRAPH_NVRTC", folder)));
    let done = command.output().unwrap();
    (done.status.code().unwrap(), String::from_utf8([done.stdout, done.stderr].concat()).unwrap())
}

#[track_caller]
fn assert_says((status, text): (i32, String), wanted: i32, words: &str) {
    assert!(status == wanted && text.contains(words), "status {status}: {text}");
}

#[test]
fn code_for_hopper_comes_with_code_for_other_gpus_and_needs_no_nvrtc() {
    let (folder, graph) = (tempfile::tempdir().unwrap(), Graph::new());
    let folder = folder.path();
    graph.output("y", graph.input("x", DType::F32, (graph.dim("rows"), 64)).matmul(data(&[64, 64])).relu());
    std::fs::write(folder.join("plain.fgp"), bytes_of(&graph, Options::new())).unwrap();
    for name in ["a", "b"] {
        let line =
            format!("compile plain.fgp --target sm_90 --precision f16 --dim rows=65..80 -o {name}.fgp");
        assert_says(run(folder, "sm_75", true, &line), 0, "");
    }
    let [a, b] = ["a.fgp", "b.fgp"].map(|name| std::fs::read(folder.join(name)).unwrap());
    assert!(a == b, "two processes wrote different bytes");
    assert_eq!(ProgramFile::from_bytes(a).unwrap().targets(), ["sm_80", "sm_90"]);

    for architecture in ["sm_86", "sm_90", "sm_120"] {
        assert_says(run(folder, architecture, false, "verify a.fgp --dim rows=77"), 0, "on cuda:0 matches");
    }
    let offline = |line| run(folder, "sm_80", false, line);
    assert_says(offline("bench a.fgp --runs 1"), 0, "on cuda:0 in f16");
    assert_says(offline("explain a.fgp"), 0, "matmul + relu");
    assert_says(offline("verify a.fgp --device cpu --threads 1"), 0, "on cpu matches");
    assert_says(offline("verify plain.fgp"), 0, "on cpu matches");
    assert_says(offline("verify a.fgp --dim rows=81"), 1, "compiled for 65 to 80");
    assert_says(offline("verify a.fgp --dim row=70"), 1, "no input has a size named \"row\"");
    assert_says(offline("verify a.fgp --precision f32"), 1, "for other options");
    assert_says(offline("compile a.fgp --target sm_80 -o c.fgp"), 1, "NVRTC");
    assert_says(offline("compile a.fgp -o c.npz"), 2, "expected FILE.fgp");
    assert_says(run(folder, "sm_75", false, "verify a.fgp --device cuda"), 1, "no code that sm_75 runs");
    assert_says(run(folder, "sm_75", true, "verify a.fgp --dim rows=65"), 0, "on cuda:0 matches");
}

#[test]
fn programs_with_states_run_and_bad_files_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let attempt = |bytes: &[u8], line| {
        std::fs::write(folder.path().join("a.fgp"), bytes).unwrap();
        run(folder.path(), "sm_80", false, line)
    };
    assert_says(attempt(VERSION_1, "verify a.fgp"), 0, "on cuda:0 matches");
    assert_says(attempt(VERSION_1, "bench a.fgp --runs 1 --profile"), 0, "on cuda:0");
    assert_says(attempt(&VERSION_1[..999], "run a.fgp"), 1, "a.fgp: the file is truncated");
    let (mut index, data) = split(VERSION_1);
    assert_says(attempt(&join(7, &index, data), "run a.fgp"), 3, "a.fgp: the file is too new");
    index["cuda"][0]["code"][0]["driver"] = 99.into();
    assert_says(attempt(&join(1, &index, data), "verify a.fgp --device cuda"), 1, "a driver for CUDA 99");
}

#[test]
fn a_file_of_version_1_runs_its_own_tensor_maps() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/saved/version-1-hopper.fgp");
    let (folder, bytes) = (tempfile::tempdir().unwrap(), std::fs::read(path).unwrap());
    let index = split(&bytes).0.to_string();
    assert!(index.contains(r#""windows":[["#) && index.contains(r#""windows":[]"#), "both kinds of map");
    std::fs::write(folder.path().join("model.fgp"), bytes).unwrap();
    // One input has twice as many rows as the named size.
    for line in ["verify model.fgp", "verify model.fgp --dim n=3"] {
        assert_says(run(folder.path(), "sm_90", false, line), 0, "on cuda:0 matches the reference");
    }
}
