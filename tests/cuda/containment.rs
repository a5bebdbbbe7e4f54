//! Features that fail or are disabled: programs do without them, stay right, and say so.

use std::path::Path;
use std::process::Command;

use fusegraph::{DType, Device, ErrorKind, Graph, Options, Precision, Program};

use crate::environment::{ROLE, child, passes};
use crate::planted::{FAULTS, plant};
use crate::{Pair, assert_close, data, gpu};

/// A matmul that TMA loads, after an elementwise kernel. With a named size, kernels are compiled in the first run.
fn layers() -> Graph {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("rows"), 72));
    graph.output("y", x.abs().matmul(data(&[72, 40])));
    graph
}

fn in_f16() -> Options {
    Options::new().precision(Precision::F16)
}

/// Runs often enough to record a CUDA graph and to update one.
fn assert_right(program: &Program) {
    let reference = layers().compile(&Device::reference(), in_f16()).unwrap();
    let (x, mut kept) = (data(&[40, 72]), Vec::new());
    let wanted = reference.run([("x", &x)]).unwrap();
    for _ in 0..5 {
        let got = program.run([("x", &x)]).unwrap();
        assert_close("y", got.get("y").unwrap(), wanted.get("y").unwrap(), 0.0);
        kept.push(got);
    }
}

/// The instruction that the program's matmul uses.
fn family(program: &Program) -> &'static str {
    let kernels = program.kernels_at([("rows", 40)]).unwrap();
    let source = kernels.last().unwrap().source.rsplit_once("extern \"C\"").unwrap().1;
    let marks = [("tma", "TensorMap"), ("wgmma", "MmaKind::Wgmma"), ("mma", "MmaKind::Mma")];
    marks.into_iter().find(|(_, mark)| source.contains(mark)).map_or("plain", |(family, _)| family)
}

/// A child that runs the calling test on a simulated H100, with `role` as its part.
fn again(role: &str) -> Command {
    let mut command = child("sm_90", &["--exact", std::thread::current().name().unwrap()]);
    command.env(ROLE, role);
    command
}

#[test]
fn a_family_that_fails_in_any_way_gives_way_to_the_next_and_is_named() {
    if let Ok(cause) = std::env::var(ROLE) {
        let program = layers().compile(&gpu(), in_f16()).unwrap();
        assert_right(&program);
        let error = gpu().self_check().unwrap_err().to_string();
        assert!(error.contains("the TMA kernels failed") && error.contains(&cause), "{error}");
        assert_eq!(family(&program), "wgmma");
        return assert!(layers().verify(&gpu(), in_f16(), [("x", data(&[40, 72]))]).is_err());
    }
    for (fault, cause) in FAULTS.into_iter().chain([("error in a real kernel", "static assertion")]) {
        let mut command = again(cause);
        let _templates = plant(&mut command, fault);
        passes(&mut command);
    }
    let mut command = again("`setmaxnreg` needs 168");
    let _templates = plant(&mut command, "too few registers");
    passes(command.env("FUSEGRAPH_CUDA_TILE", "tma-128x64"));
}

#[test]
fn tuning_goes_on_without_a_family_that_fails() {
    if std::env::var_os(ROLE).is_some() {
        assert_right(&layers().compile(&gpu(), in_f16().tune(true).dim_range("rows", 40..=40)).unwrap());
        return assert!(gpu().self_check().unwrap_err().to_string().contains("the TMA kernels failed"));
    }
    let (mut command, cache) = (again(""), tempfile::tempdir().unwrap());
    let _templates = plant(&mut command, "hang");
    passes(command.env("FUSEGRAPH_CACHE_DIR", cache.path()));
}

#[test]
fn each_switch_leaves_the_next_family() {
    if let Ok(wanted) = std::env::var(ROLE) {
        let program = layers().compile(&gpu(), in_f16()).unwrap();
        assert_right(&program);
        assert_eq!(family(&program), wanted);
        return gpu().self_check().unwrap();
    }
    for (switches, family) in [("", "tma"), ("tma", "wgmma"), ("pdl, WGMMA", "mma"), ("mma,graphs", "plain")]
    {
        passes(again(family).env("FUSEGRAPH_CUDA_DISABLE", switches));
    }
    passes(again("mma").env("FUSEGRAPH_CUDA_TILE", "mma-128x64"));
}

#[test]
fn a_bad_setting_is_an_error_that_names_it() {
    if let Ok(name) = std::env::var(ROLE) {
        let error = layers().compile(&gpu(), in_f16()).unwrap_err();
        return assert!(error.kind() == ErrorKind::Input && error.to_string().contains(&name), "{error}");
    }
    for name in ["FUSEGRAPH_CUDA_DISABLE", "FUSEGRAPH_CUDA_TEMPLATES"] {
        passes(again(name).env(name, "tensor-cores"));
    }
}

#[test]
fn what_the_driver_refuses_of_a_graph_is_done_without_and_what_is_disabled_is_not_tried() {
    if let Ok(failure) = std::env::var(ROLE) {
        assert_right(&layers().compile(&gpu(), in_f16()).unwrap());
        return match gpu().check_feature("graph-replay") {
            Ok(()) => assert_eq!(failure, ""),
            Err(error) => assert!(!failure.is_empty() && error.to_string().starts_with(&failure), "{error}"),
        };
    }
    for (entry_point, switch, failure) in [
        ("cuGraphAddDependencies", "pdl", "programmatic dependent launches failed"),
        ("cuGraphInstantiate", "graphs", "CUDA graphs failed"),
        ("cuGraphExecNodeSetParams", "graphs", "CUDA graphs failed"),
        ("cuGraphLaunch", "graphs", "CUDA graphs failed"),
    ] {
        passes(again(failure).env("GPUSIM_REFUSE", entry_point));
        passes(again("").env("GPUSIM_REFUSE", entry_point).env("FUSEGRAPH_CUDA_DISABLE", switch));
    }
}

#[test]
fn saved_code_is_checked_with_no_nvrtc_and_gives_way_to_portable_code() {
    const FILE: &str = "FUSEGRAPH_TEST_FILE";
    let options = || in_f16().dim_range("rows", 40..=40).targets(["sm_90"]);
    if let (Ok(role), Some(path)) = (std::env::var(ROLE), std::env::var_os(FILE)) {
        // The parent has set up the driver, and NVRTC only for saving.
        let gpu = Device::cuda(0).unwrap();
        if role == "save" {
            return layers().compile(&Device::reference(), options()).unwrap().save(path).unwrap();
        }
        let program = Program::load(path, &gpu);
        if role == "no code is left" {
            return assert!(program.unwrap_err().to_string().contains("disabled or have failed"));
        }
        assert_right(program.as_ref().unwrap());
        assert_eq!(program.unwrap().compilations(), 0);
        return match gpu.self_check() {
            Ok(()) => assert_eq!(role, ""),
            Err(error) => assert!(!role.is_empty() && error.to_string().contains(&role), "{error}"),
        };
    }
    let folder = tempfile::tempdir().unwrap();
    let save = |fault: &str| {
        let (mut command, path) = (again("save"), folder.path().join(fault).with_extension("fgp"));
        let _templates = plant(&mut command, fault);
        passes(command.env(FILE, &path));
        path
    };
    let load = |role: &str, path: &Path| {
        let mut command = again(role);
        command.env(FILE, path).env("FUSEGRAPH_NVRTC", folder.path());
        command
    };
    let [sound, wrong, hanging] = ["refusal", "wrong numbers", "hang"].map(save);
    passes(&mut load("", &sound));
    passes(load("CUDA_ERROR_NOT_SUPPORTED", &sound).env("GPUSIM_REFUSE", "cuTensorMapEncode"));
    passes(&mut load("where the CPU gives", &wrong));
    passes(&mut load("did not finish", &hanging));
    passes(load("", &hanging).env("FUSEGRAPH_CUDA_DISABLE", "tma"));
    passes(load("no code is left", &sound).env("FUSEGRAPH_CUDA_DISABLE", "mma"));
}

#[test]
fn a_probe_is_run_once_in_a_process() {
    if std::env::var_os(ROLE).is_none() {
        return passes(&mut again(""));
    }
    let calls = |_| {
        let before = gpusim_harness::simulator().calls();
        Pair::with(&layers(), in_f16().dim_range("rows", 40..=40), 0.0);
        gpusim_harness::simulator().calls() - before
    };
    gpu();
    let [first, second, third] = [0; 3].map(calls);
    assert!(first > 2 * second && second == third, "{first}, {second}, {third}");
}
