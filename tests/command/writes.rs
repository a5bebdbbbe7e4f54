//! What the command writes: never over a file that it reads, and whole or not at all.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use fusegraph::Tensors;

use crate::{Done, FLOAT, Folder, field, model, vector};

/// Every file under `folder`, with its contents.
fn listing(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let contents = |path: PathBuf| match path.is_dir() {
        true => listing(&path),
        false => [(path.clone(), fs::read(path).unwrap())].into(),
    };
    paths.flat_map(contents).collect()
}

/// `y = x + w`, where `w` is one float in the file `location`.
fn with_external_data(location: &str) -> Vec<u8> {
    let entry = field(13, [field(1, "location"), field(2, location)].concat());
    let weight = [vec![2 << 3, FLOAT, 14 << 3, 1], field(8, "w"), entry].concat();
    [model(&[("x", FLOAT)], &[("Add", &["x", "w"], "y")]), field(7, field(5, weight))].concat()
}

#[test]
fn no_command_writes_over_a_file_that_it_reads() {
    let folder = Folder::new();
    vector([1.0_f32]).save(folder.path("x.npy")).unwrap();
    Tensors::load(folder.path("input.npz")).unwrap().save(folder.path("shard.safetensors")).unwrap();
    folder.write("index.json", br#"{"weight_map": {"x": "./shard.safetensors", "at": "shard.safetensors"}}"#);
    for (name, data) in [("a.onnx", "a.npz"), ("b.onnx", "b.fgp"), ("c.onnx", "model_weights.bin")] {
        folder.write(name, &with_external_data(data));
        folder.write(data, &2_f32.to_le_bytes());
    }
    folder.run("compile model.onnx -o saved.fgp").output();
    fs::hard_link(folder.path("model.onnx"), folder.path("hard.npz")).unwrap();
    fs::create_dir(folder.path("sub")).unwrap();
    let mut cases = vec![
        ("explain model.onnx --html model.onnx", "model.onnx"),
        ("explain a.onnx --html a.npz", "a.npz"),
        ("explain model.onnx -i input.npz --html input.npz", "input.npz"),
        ("run model.onnx -i input.npz -o sub/../input.npz", "input.npz"),
        ("run model.onnx -i input.npz -o hard.npz", "model.onnx"),
        ("run model.onnx -i index.json -o shard.safetensors", "shard.safetensors"),
        ("run a.onnx -i x.npy -o a.npz", "a.npz"),
        ("run a.onnx -i x.npy -o x.npy", "x.npy"),
        ("run a.onnx -i x=x.npy -o x.npy", "x.npy"),
        ("compile b.onnx -o b.fgp", "b.fgp"),
        ("compile saved.fgp --precision f16 -o saved.fgp", "saved.fgp"),
        ("export c.onnx --target sm_80 --force -o .", "model_weights.bin"),
        // The refusal comes before any work, so before this device is missed.
        ("run model.onnx --device cuda:99 -i input.npz -o input.npz", "input.npz"),
    ];
    #[cfg(unix)]
    std::os::unix::fs::symlink("input.npz", folder.path("link.npz")).unwrap();
    cases.extend(cfg!(unix).then_some(("run model.onnx -i input.npz -o link.npz", "input.npz")));
    let before = listing(folder.0.path());
    for (line, read) in cases {
        folder.run(line).assert_fails(1, &format!("would destroy {read}, which this command reads"));
        assert!(listing(folder.0.path()) == before, "{line}");
    }

    // A file that is not read is replaced.
    folder.run("run a.onnx -i x.npy -o input.npz").output();
    assert_eq!(
        Tensors::load(folder.path("input.npz")).unwrap().get("y").unwrap().item::<f32>().unwrap(),
        3.0
    );
}

#[test]
fn a_page_replaces_only_a_page() {
    let folder = Folder::new();
    let other = with_external_data("data");
    folder.write("other.onnx", &other);
    folder.run("explain model.onnx --html other.onnx").assert_fails(1, "other.onnx: it is not an HTML page");
    assert_eq!(fs::read(folder.path("other.onnx")).unwrap(), other);

    let page = folder.run("explain model.onnx --html -").output().trim_end().to_owned();
    for old in ["", "<!DOCTYPE html>old", &page] {
        folder.write("report", old.as_bytes());
        folder.run("explain model.onnx --html report").output();
        assert_eq!(fs::read_to_string(folder.path("report")).unwrap().trim_end(), page);
    }
}

#[test]
fn export_replaces_edits_only_when_forced() {
    let folder = Folder::new();
    let run = |flags: &str| {
        let line = format!("export model.onnx --target sm_80 --dim n=4 -o out {flags}");
        Done::of(gpusim_harness::provide_cuda(&mut folder.command(&line)))
    };
    run("").output();
    let exported = listing(folder.0.path());
    folder.write("out/model_kernels.cu", b"// mine");
    run("").assert_fails(1, "--force (`Export::force`):\n  model_kernels.cu has been edited\n");
    assert_eq!(fs::read(folder.path("out/model_kernels.cu")).unwrap(), b"// mine");
    run("--force").output();
    assert!(listing(folder.0.path()) == exported);
}

/// Past a limit on the size of files, a write kills the process. With that signal ignored, it fails as on a full disk.
#[cfg(target_os = "linux")]
#[test]
fn a_write_that_fails_or_is_killed_leaves_the_old_file_and_nothing_else() {
    use std::os::unix::process::{CommandExt, ExitStatusExt};

    let folder = Folder::new();
    let large = fusegraph::Tensor::from_vec(vec![1.0_f32; 10_000], [10_000]).unwrap();
    large.save(folder.path("x.npy")).unwrap();
    folder.write("relu.onnx", &model(&[("x", FLOAT)], &[("Relu", &["x"], "y")]));
    let lines = [
        "run relu.onnx -i x.npy -o y.npz",
        "run relu.onnx -i x.npy -o y.npy",
        "run relu.onnx -i x.npy -o y.safetensors",
        "explain relu.onnx --html y.html",
        "compile relu.onnx -o y.fgp",
        "export relu.onnx -i x.npy --target sm_80 -o .",
    ];
    for name in ["y.npz", "y.npy", "y.safetensors", "y.html", "y.fgp"] {
        folder.write(name, b"<html>old");
    }
    let before = listing(folder.0.path());
    for (line, action) in lines.iter().flat_map(|line| [(line, libc::SIG_DFL), (line, libc::SIG_IGN)]) {
        let limit = move || {
            // SAFETY: the limits outlive the calls.
            unsafe {
                libc::signal(libc::SIGXFSZ, action);
                libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
                libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 100, rlim_max: 100 });
            }
            Ok(())
        };
        let mut command = folder.command(&format!("{line} --device cpu"));
        gpusim_harness::provide_cuda(&mut command).env("FUSEGRAPH_CACHE_DIR", "");
        // SAFETY: `limit` makes only system calls, which a forked child may.
        let done = unsafe { command.pre_exec(limit) }.output().unwrap();
        let log = String::from_utf8(done.stderr).unwrap();
        if action == libc::SIG_DFL {
            assert_eq!(done.status.signal(), Some(libc::SIGXFSZ), "{line}: {log}");
        } else {
            assert!(log.starts_with("error: ") && log.contains("too large"), "{line}: {log}");
            assert_eq!((done.status.code(), log.lines().count()), (Some(1), 1), "{line}: {log}");
        }
        assert!(listing(folder.0.path()) == before, "{line}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn another_user_s_file_is_replaced_only_by_who_may_write_it_and_gains_no_readers() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
    use std::os::unix::process::CommandExt;
    const NOBODY: u32 = 65_534;

    let folder = Folder::new();
    let set_mode =
        |name, mode| fs::set_permissions(folder.path(name), fs::Permissions::from_mode(mode)).unwrap();
    folder.write("y.npz", b"old");
    if fs::metadata(folder.path("y.npz")).unwrap().uid() != 0 {
        return eprintln!("skipped: only root can act as two users");
    }
    // The build's folder may be closed to others. `cp` makes the copy, as no file that is open here can run.
    let copy =
        std::process::Command::new("cp").arg(env!("CARGO_BIN_EXE_fusegraph")).arg(folder.path("")).status();
    assert!(copy.unwrap().success());
    ["", "fusegraph", "model.onnx", "input.npz"].into_iter().for_each(|name| set_mode(name, 0o777));
    let run = || {
        let mut command = std::process::Command::new(folder.path("fusegraph"));
        command.args("run model.onnx -i input.npz -o y.npz --device cpu".split(' ')).current_dir(&folder.0);
        Done::of(command.uid(NOBODY).gid(NOBODY))
    };
    set_mode("y.npz", 0o644);
    run().assert_fails(1, "y.npz: Permission denied");

    // The writer owns the file but is not in its group, so it cannot keep that group.
    chown(folder.path("y.npz"), Some(NOBODY), None).unwrap();
    set_mode("y.npz", 0o640);
    run().output();
    let new = fs::metadata(folder.path("y.npz")).unwrap();
    assert_eq!((new.gid(), new.mode() & 0o777), (NOBODY, 0o600));
}
