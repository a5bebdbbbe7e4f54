//! Nothing that one rank does leaves the others hanging, or training apart.

use std::process::Command;

use fusegraph::{DType, Device, ErrorKind, Graph, Options, Program, World};

use crate::{FOLDER, Job, as_rank, file, log};

/// The sum over the ranks of a lookup in a table of two.
fn program(world: World, length: usize) -> Program {
    let graph = Graph::new();
    graph.output(
        "y",
        graph.iota(2).take(0, graph.input("index", DType::I64, ())).expand([length]).all_reduce(world),
    );
    graph.compile(&Device::cpu(), Options::new()).unwrap()
}

/// Runs a job in which rank 1 does `misdeed`, and asserts that rank 0's run fails with `cause`, as do its later ones.
fn check(timeout: &str, cause: &str, misdeed: impl FnOnce(World)) {
    let Some(world) = as_rank() else {
        let job = Job::new();
        let output = job.command(2).env("FUSEGRAPH_TIMEOUT", timeout).output().unwrap();
        let error = std::fs::read_to_string(job.0.path().join("error")).unwrap_or_else(|_| log(&output));
        return assert!(error.contains(cause), "{error}");
    };
    let sum = program(world, 1);
    sum.run([("index", 1)]).unwrap();
    if world.rank() == 1 {
        return misdeed(world);
    }
    let errors = [(); 2].map(|()| sum.run([("index", 1)]).unwrap_err());
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::Collective));
    std::fs::write(file("partial"), errors[0].to_string())
        .and_then(|()| std::fs::rename(file("partial"), file("error")))
        .unwrap();
}

fn wait_for_rank_0() {
    while !file("error").exists() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

#[test]
fn a_failed_run_fails_the_others() {
    check("120", "rank 1 has failed a run", |world| {
        assert_eq!(program(world, 1).run([("index", 2)]).unwrap_err().kind(), ErrorKind::IndexOutOfRange);
        wait_for_rank_0();
    });
}

#[test]
fn another_graph_is_named() {
    check(
        "120",
        "rank 1 runs AllReduce on the CPU of i64[3], while rank 0 runs AllReduce on the CPU of i64[1]",
        |world| {
            assert_eq!(program(world, 3).run([("index", 1)]).unwrap_err().kind(), ErrorKind::Collective);
            wait_for_rank_0();
        },
    );
}

#[test]
fn a_rank_that_does_not_answer_runs_out_of_time() {
    check("5", "has not answered in 5 s", |_| wait_for_rank_0());
}

#[test]
fn a_rank_that_ends_early_or_is_killed_ends_the_job() {
    let Some(world) = as_rank() else {
        for fate in ["end", "die"] {
            let output = Job::new().command(2).env("FATE", fate).output().unwrap();
            assert!(
                !output.status.success() && !log(&output).contains("has not answered"),
                "{}",
                log(&output)
            );
        }
        return;
    };
    match (world.rank(), std::env::var("FATE").unwrap().as_str()) {
        (1, "die") => std::process::abort(),
        (1, _) => {}
        _ => drop(program(world, 1).run([("index", 1)]).unwrap()),
    }
}

#[test]
fn a_launcher_with_no_library_is_an_error_that_says_what_to_install() {
    if std::env::var_os(FOLDER).is_some() {
        return println!("{}", World::join().unwrap_err());
    }
    let empty = tempfile::tempdir().unwrap();
    for (variables, cause) in
        [(&["SLURM_STEP_NUM_TASKS"][..], "pip install mpich"), (&["RANK", "WORLD_SIZE"], "torchrun")]
    {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        command
            .envs([FOLDER, "FUSEGRAPH_MPI"].map(|name| (name, empty.path())))
            .envs(variables.iter().map(|name| (name, "2")));
        let output = command.output().unwrap();
        assert!(log(&output).contains(cause), "{}", log(&output));
    }
}

#[test]
fn a_missing_nccl_is_named() {
    let Some(world) = as_rank() else {
        let job = Job::new();
        return assert!(
            log(&job.on_gpus(2).env("FUSEGRAPH_NCCL", job.0.path()).output().unwrap())
                .contains("pip install nvidia-nccl")
        );
    };
    let graph = Graph::new();
    graph.output("y", graph.iota(2).all_reduce(world));
    println!("{}", graph.run(()).unwrap_err());
}
