//! Files as people have them: lone arrays, odd paths, odd names, and files of the wrong kind.

use std::fs;

use fusegraph::{Tensor, Tensors};

use crate::{Done, FLOAT, Folder, field, model, vector};

const INT64: u8 = 7;
const UINT64: u8 = 13;

/// The folder, with `relu.onnx` and an `x.npy` for it.
fn with_relu() -> Folder {
    let folder = Folder::new();
    folder.write("relu.onnx", &model(&[("x", FLOAT)], &[("Relu", &["x"], "y")]));
    vector([-1.0_f32, 2.0]).save(folder.path("x.npy")).unwrap();
    folder
}

const RELU: &str = "\"y\": f32[2] = [0.0, 2.0]\n";

#[test]
fn a_lone_npy_serves_a_model_with_one_input_or_output() {
    let folder = with_relu();
    assert_eq!(folder.run("run relu.onnx -i x.npy").output(), RELU);
    folder.run("compile relu.onnx -o relu.fgp").output();
    folder.run("run relu.fgp -i x.npy -o y.npy").output();
    assert_eq!(Tensor::load(folder.path("y.npy")).unwrap().to_vec::<f32>().unwrap(), [0.0, 2.0]);

    // The input's value decides a shape, so the importer needs it before its name is known.
    folder.write("zeros.onnx", &model(&[("shape", INT64)], &[("ConstantOfShape", &["shape"], "y")]));
    vector([1_i64, 2]).save(folder.path("shape.npy")).unwrap();
    assert_eq!(folder.run("run zeros.onnx -i shape.npy").output(), "\"y\": f32[1, 2] = [0.0, 0.0]\n");

    folder.run("run model.onnx -i x.npy").assert_fails(1, "[\"x\", \"at\"]: give it as NAME=FILE.npy");
    folder.run("run relu.onnx -i x.npy -i y.npy").assert_fails(1, "give each as NAME=FILE.npy");
    folder.run("run relu.onnx -i x.npy -i x=y.npy").assert_fails(1, "\"x\" is given twice");
    let second_output = field(7, field(12, field(1, "x")));
    folder.write("two.onnx", &[fs::read(folder.path("relu.onnx")).unwrap(), second_output].concat());
    folder
        .run("run two.onnx -i x.npy -o z.npy")
        .assert_fails(1, "one output, but the model has [\"y\", \"x\"]");
}

#[test]
fn a_path_may_hold_an_equals_sign_or_not_be_unicode() {
    let folder = with_relu();
    let mut names = vec![std::ffi::OsString::from("a b=c")];
    #[cfg(target_os = "linux")]
    names.push(std::os::unix::ffi::OsStringExt::from_vec(b"caf\xe9=".into()));
    for name in names.drain(..) {
        fs::create_dir(folder.0.path().join(&name)).unwrap();
        fs::copy(folder.path("x.npy"), folder.0.path().join(&name).join("x.npy")).unwrap();
        for start in ["", "x="] {
            let input = [start.as_ref(), &*name, "/x.npy".as_ref()].join("".as_ref());
            assert_eq!(Done::of(folder.command("run relu.onnx -i").arg(input)).output(), RELU);
        }
    }
}

#[test]
fn all_missing_inputs_are_named_at_once() {
    let complaint = "2 inputs are missing:\n  \"x\", f32[n]\n  \"at\", i32[n]\n";
    Folder::new().run("run model.onnx").assert_fails(1, complaint);
}

#[test]
fn a_file_of_the_wrong_kind_is_named_as_what_it_is() {
    let folder = with_relu();
    folder.run("compile relu.onnx -o relu.fgp").output();
    Tensors::from_iter([("x", vector([1_u8]))]).save(folder.path("x.safetensors")).unwrap();
    let read = |name| fs::read(folder.path(name)).unwrap();
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{:064}\nsize 46733\n", 7);
    let kinds = [
        (pointer.into_bytes(), "it is a Git LFS pointer; fetch the file itself with `git lfs pull`", ""),
        (
            b"\n\n<!DOCTYPE html>\n<html lang=\"en\"><body>model.onnx</body></html>".into(),
            "it is an HTML page",
            "",
        ),
        (Vec::new(), "it is empty", "fgp"),
        (b"Entry not found".into(), "it is a text file", "json"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x03\0\0\0\0\0\0\0\0\0".into(), "it is compressed with gzip", ""),
        (b"GGUF\x03\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0".into(), "it is a GGUF file", ""),
        (read("input.npz"), "it is a ZIP archive", "npz"),
        (read("x.npy"), "it is an npy file", "npy"),
        (read("x.safetensors"), "it is a safetensors file", "safetensors"),
        (read("relu.fgp"), "it is a saved program", "fgp"),
    ];
    for (bytes, kind, own_extension) in kinds {
        for (start, extension, wanted) in [
            ("run", "onnx", "an ONNX model"),
            ("run", "fgp", "a saved program"),
            ("run relu.onnx -i", "npy", "an npy file"),
            ("run relu.onnx -i", "npz", "an npz file"),
            ("run relu.onnx -i", "safetensors", "a safetensors file"),
            ("run relu.onnx -i", "json", "an index of shards"),
        ] {
            if extension != own_extension {
                folder.write(&format!("odd.{extension}"), &bytes);
                let done = folder.run(&format!("{start} odd.{extension}"));
                done.assert_fails(1, &format!("odd.{extension}: not {wanted}: {kind}"));
            }
        }
    }
}

#[test]
fn control_characters_in_names_never_reach_the_terminal() {
    const CONTROLS: [char; 5] = ['\x1b', '\r', '\x7f', '\u{9b}', '\u{202e}'];
    let (folder, odd) = (with_relu(), String::from_iter(CONTROLS));
    let tensor = [vec![1 << 3, FLOAT], field(2, field(1, field(2, &odd)))].concat();
    let input = field(7, field(11, [field(1, &odd), field(2, field(1, tensor))].concat()));
    let named = |operator| {
        [model(&[], &[(operator, &[&odd], &odd.repeat(2)), ("Neg", &[&odd.repeat(2)], "y")]), input.clone()]
    };
    folder.write(
        "odd.onnx",
        &[&named("Relu")[..], &[field(7, field(12, field(1, odd.repeat(2))))]].concat().concat(),
    );
    folder.write("operator.onnx", &named(&odd).concat());
    for (line, log, status) in [
        ("run odd.onnx", "", 1),
        ("run odd.onnx -i x.npy", "", 0),
        ("run odd.onnx -i x.npy", "trace", 0),
        ("run operator.onnx", "", 3),
        ("verify odd.onnx", "", 0),
        ("explain odd.onnx", "", 0),
        ("explain odd.onnx --json", "", 0),
        ("bench odd.onnx --runs 1 --profile", "", 0),
        ("bench odd.onnx --runs 1 --profile --json", "", 0),
    ] {
        let done = Done::of(folder.command(&format!("{line} --device cpu")).env("FUSEGRAPH_LOG", log));
        let said = format!("{}{}", done.output, done.log);
        assert!(
            done.status == status && said.contains("202e") && !said.contains(CONTROLS),
            "{line}: {said:?}"
        );
    }
    assert_eq!(folder.run("explain odd.onnx --json").json()["sizes"][&odd], 64);
}

#[test]
fn a_float_just_past_an_integer_type_is_refused() {
    let folder = Folder::new();
    for (dtype, bits, largest) in [(INT64, 63, "9223372036854774784"), (UINT64, 64, "18446744073709549568")] {
        folder.write("same.onnx", &model(&[("x", dtype)], &[("Identity", &["x"], "y")]));
        let run = |value: f64| {
            vector([value]).save(folder.path("x.npy")).unwrap();
            folder.run("run same.onnx -i x.npy")
        };
        let limit = 2_f64.powi(bits);
        run(limit).assert_fails(1, &format!("but is f64 and holds {limit:?}"));
        assert!(run(limit.next_down()).output().ends_with(&format!("= [{largest}]\n")));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_summary_makes_no_copy_of_its_output() {
    const UINT8: u8 = 2;
    const BYTES: usize = 32 << 20;
    let folder = Folder::new();
    folder.write("same.onnx", &model(&[("x", UINT8)], &[("Identity", &["x"], "y")]));
    Tensor::from_vec(vec![3_u8; BYTES], [BYTES]).unwrap().save(folder.path("x.npy")).unwrap();
    // The input and the output fit in this limit on its data, and a copy in `f64` does not.
    let script = format!(
        "ulimit -d {} && exec \"$0\" run same.onnx -i x.npy --device cpu --threads 1",
        6 * BYTES / 1024
    );
    let mut shell = std::process::Command::new("sh");
    let done = Done::of(shell.args(["-c", &script, env!("CARGO_BIN_EXE_fusegraph")]).current_dir(&folder.0));
    assert!(done.output().ends_with("3, 3, ...]\n  min 3.0000e0, max 3.0000e0, mean 3.0000e0\n"));
}
