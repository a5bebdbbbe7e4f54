//! `fusegraph devices --check`, on simulated GPUs that are sound and on one with planted faults.

use std::process::Command;

use serde_json::Value;

use crate::planted::{FAULTS, plant};
use crate::{Done, Folder};

fn check(architecture: &str, options: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fusegraph"));
    gpusim_harness::simulate(&mut command, architecture)
        .args(["devices", "--check"])
        .args(options.split_whitespace());
    command
}

/// The lines of JSON that have this status.
fn with_status(done: &Done, status: &str) -> Vec<Value> {
    let lines = done.output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter(|line| line["status"] == status).collect()
}

fn names(lines: &[Value]) -> String {
    lines.iter().map(|line| line["feature"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_feature_of_each_architecture_passes() {
    for (architecture, count) in [("sm_75", 6), ("sm_80", 7), ("sm_89", 7), ("sm_90", 14), ("sm_120", 7)] {
        let done = Done::of(&mut check(architecture, "--seconds 600"));
        assert_eq!(
            done.output().lines().filter(|line| line.ends_with(" ok")).count(),
            count,
            "{}",
            done.output
        );
    }
}

#[test]
fn each_planted_fault_is_named_and_spares_the_slower_families() {
    for (fault, cause) in FAULTS {
        let mut command = check("sm_90", "--json --seconds 600");
        let _templates = plant(&mut command, fault);
        let done = Done::of(&mut command);
        let (passed, failed) = (names(&with_status(&done, "ok")), with_status(&done, "failed"));
        assert!(
            passed.starts_with("plain mma.sync mma.sync-int8 wgmma") && passed.ends_with("graph-replay"),
            "{}",
            done.output
        );
        assert_eq!((done.status, &failed[0]["feature"]), (1, &"tma-swizzle-128".into()));
        assert!(failed[0]["error"].as_str().unwrap().contains(cause), "{}", done.output);
        assert!(done.log.ends_with("FUSEGRAPH_CUDA_DISABLE=tma\n"), "{}", done.log);
    }
}

#[test]
fn a_fault_in_one_feature_fails_only_those_that_use_it() {
    let mut command = check("sm_90", "--json --seconds 600");
    let _templates = plant(&mut command, "second tile");
    assert_eq!(names(&with_status(&Done::of(&mut command), "failed")), "second-tile both-consumers");
}

#[test]
fn a_disabled_family_is_left_out_and_a_refused_graph_is_named() {
    let settings = [("FUSEGRAPH_CUDA_DISABLE", "mma"), ("GPUSIM_REFUSE", "cuGraphInstantiate")];
    let done = Done::of(check("sm_80", "--json --seconds 600").envs(settings));
    assert_eq!(
        ["disabled", "failed"].map(|it| names(&with_status(&done, it))),
        ["mma.sync mma.sync-int8", "graph-replay"]
    );
}

#[test]
fn a_child_that_outlasts_its_time_limit_is_killed() {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("mma")).unwrap();
    let tile = include_str!("../../codegen/src/cuda/mma/tile.cuh");
    let spinning =
        tile.replace("void clear() {", r#"void clear() { while (true) asm volatile("nanosleep.u32 1000;");"#);
    assert_ne!(tile, spinning);
    folder.write("mma/tile.cuh", spinning.as_bytes());
    let mut command = check("sm_80", "--json --seconds 1");
    // The simulator would otherwise stop the loop itself.
    command.env("GPUSIM_STEP_LIMIT", (1_u64 << 62).to_string());
    let done = Done::of(command.env("FUSEGRAPH_CUDA_TEMPLATES", folder.path("")));
    assert_eq!(with_status(&done, "failed")[0]["error"], "it did not finish in 1 s");
}

#[test]
fn with_no_gpu_it_says_so() {
    let done = Done::of(check("sm_80", "").env("GPUSIM_DEVICES", "0"));
    assert!(done.status == 1 && done.log.contains("no GPU to check"), "{}", done.log);
}
