//! Exporting into a folder that has files: the user's own, an earlier export's, and edited ones.

use std::collections::BTreeMap;
use std::fs;

use fusegraph::ndarray::{Array1, array};
use fusegraph::{DType, ErrorKind, Export, Graph, Inputs, Options, Program};
use tempfile::TempDir;

use crate::{compile, manifest};

/// Each file's name and contents.
fn listing(folder: &TempDir) -> BTreeMap<String, Vec<u8>> {
    let files = fs::read_dir(folder).unwrap().map(Result::unwrap);
    files.map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap())).collect()
}

/// Programs with different factors differ in their weights and their self-tests.
fn scaling(factor: f32) -> Program {
    let graph = Graph::new();
    graph.output("y", graph.input("x", DType::F32, [2]) * array![1.0, factor]);
    compile(&graph, Options::new())
}

/// What the refusal says of each file. The folder must be as it was.
#[track_caller]
fn complaints(program: &Program, folder: &TempDir, export: Export<'_>) -> Vec<String> {
    let (before, error) = (listing(folder), program.export(folder, export).unwrap_err());
    assert!(error.kind() == ErrorKind::Io && listing(folder) == before, "{error:?}");
    error.to_string().lines().skip(1).map(|line| line.trim().to_owned()).collect()
}

#[test]
fn edited_files_are_named_and_replaced_only_by_force() {
    let (program, folder) = (scaling(2.0), tempfile::tempdir().unwrap());
    scaling(3.0).export(&folder, Export::new()).unwrap();
    program.export(&folder, Export::new()).unwrap();
    let exported = listing(&folder);
    let mut names = Export::new().files();
    names.retain(|name| name != "model_states.bin");
    names.sort();
    assert!(exported.keys().eq(&names));

    let mut edited = manifest(&folder);
    edited["note"] = "mine".into();
    fs::write(folder.path().join("manifest.json"), edited.to_string()).unwrap();
    for name in ["model_kernels.cu", "CMakeLists.txt"] {
        fs::write(folder.path().join(name), [&exported[name][..], b"\n"].concat()).unwrap();
    }
    fs::remove_file(folder.path().join("model_test.c")).unwrap();
    assert_eq!(
        complaints(&program, &folder, Export::new()),
        ["model_kernels.cu", "CMakeLists.txt", "manifest.json"].map(|name| format!("{name} has been edited"))
    );
    program.export(&folder, Export::new().force(true)).unwrap();
    assert!(listing(&folder) == exported);
}

#[test]
fn another_prefix_s_files_are_replaced_only_by_force() {
    let (program, folder) = (scaling(2.0), tempfile::tempdir().unwrap());
    let with = |prefix| Export::new().prefix(prefix);
    let shared = |prefix: &str| {
        ["CMakeLists.txt", "manifest.json"]
            .map(|name| format!("{name} belongs to the export with the prefix {prefix:?}"))
    };
    program.export(&folder, with("a")).unwrap();
    assert_eq!(complaints(&program, &folder, with("b")), shared("a"));
    program.export(&folder, with("b").force(true)).unwrap();

    // The first export's own files are still known, and so are edits to them.
    fs::write(folder.path().join("a_test.c"), "mine").unwrap();
    let said = complaints(&scaling(3.0), &folder, with("a"));
    assert_eq!((&*said[0], &said[1..]), ("a_test.c has been edited", &shared("b")[..]));
}

#[test]
fn without_checksums_any_file_that_would_change_may_hold_edits() {
    let folder = tempfile::tempdir().unwrap();
    scaling(2.0).export(&folder, Export::new()).unwrap();
    let mut old = manifest(&folder);
    old.as_object_mut().unwrap().retain(|key, _| key != "sha256" && key != "checksum");
    fs::write(folder.path().join("manifest.json"), old.to_string()).unwrap();
    assert_eq!(
        complaints(&scaling(3.0), &folder, Export::new()),
        ["model_test.bin", "model_weights.bin", "manifest.json"]
            .map(|name| format!("{name} may have been edited: the manifest has no checksum of it"))
    );
    scaling(3.0).export(&folder, Export::new().force(true)).unwrap();
    scaling(2.0).export(&folder, Export::new()).unwrap();
}

#[test]
fn an_export_that_was_interrupted_can_be_repeated() {
    let [folder, whole] = [2.0, 3.0].map(|factor| {
        let folder = tempfile::tempdir().unwrap();
        scaling(factor).export(&folder, Export::new()).unwrap();
        folder
    });
    fs::copy(whole.path().join("model_test.bin"), folder.path().join("model_test.bin")).unwrap();
    scaling(3.0).export(&folder, Export::new()).unwrap();
    assert!(listing(&folder) == listing(&whole));
}

#[test]
fn only_an_earlier_export_is_replaced_and_only_by_a_whole_one() {
    let graph = Graph::new();
    graph.output("y", graph.constant(array![5.0_f32, 6.0]).take(0, graph.input("at", DType::I64, [64]) * 2));
    let (program, folder) = (compile(&graph, Options::new()), tempfile::tempdir().unwrap());
    let zeros = Array1::<i64>::zeros(64);
    let good = || Export::new().test([("at", &zeros)]);
    let listing = || listing(&folder);
    for name in ["CMakeLists.txt", "manifest.json", "model_plan.h"] {
        fs::write(folder.path().join(name), "mine").unwrap();
        let (before, error) = (listing(), program.export(&folder, good().force(true)).unwrap_err());
        assert!(
            error.to_string().contains(&format!("{name} is in the way")) && listing() == before,
            "{error}"
        );
        fs::rename(folder.path().join(name), folder.path().join("notes")).unwrap();
    }

    program.export(&folder, good()).unwrap();
    let first = listing();
    for (bad, kind, complaint) in [
        (Export::new(), ErrorKind::IndexOutOfRange, "needs inputs of yours"),
        (Export::new().test(Inputs::new()), ErrorKind::Input, "is missing"),
        (good().prefix("../up"), ErrorKind::Input, "prefix"),
        (good().prefix("1st"), ErrorKind::Input, "prefix"),
        (good().prefix(""), ErrorKind::Input, "prefix"),
    ] {
        let error = program.export(&folder, bad).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(complaint), "{error:?}");
    }
    assert!(listing() == first);
    program.export(&folder, good()).unwrap();
    assert!(listing() == first && first.contains_key("notes"));
}
