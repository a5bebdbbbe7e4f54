//! Jobs of several ranks, as real MPI processes. Each test starts itself again under `mpiexec`.
//!
//! On GPUs they are simulated, and NCCL is the simulator's stand-in.

mod collectives;
mod failures;
#[path = "../seeded/mod.rs"]
mod seeded;
mod training;

use std::path::PathBuf;
use std::process::{Command, Output};

use fusegraph::World;

/// Where a job's ranks and their test may keep files.
const FOLDER: &str = "FUSEGRAPH_TEST_FOLDER";

/// The world, if this process is a rank that a test has started.
fn as_rank() -> Option<World> {
    std::env::var_os(FOLDER).map(|_| World::join().unwrap())
}

fn file(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os(FOLDER).unwrap()).join(name)
}

struct Job(tempfile::TempDir);

impl Job {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// The command that runs the calling test on so many ranks.
    fn command(&self, ranks: usize) -> Command {
        let mut command = gpusim_harness::mpiexec(ranks);
        command.arg(std::env::current_exe().unwrap()).args([
            "--exact",
            "--nocapture",
            std::thread::current().name().unwrap(),
        ]);
        command.env(FOLDER, self.0.path()).env("TMPDIR", self.0.path()).env("FUSEGRAPH_TIMEOUT", "120");
        command
    }

    /// The same, with a simulated GPU for each rank.
    fn on_gpus(&self, ranks: usize) -> Command {
        let mut command = self.command(ranks);
        gpusim_harness::simulate_nccl(&mut command, ranks);
        command
    }
}

fn log(output: &Output) -> String {
    [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes)).concat()
}

#[track_caller]
fn passes(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success() && log(&output).contains("1 passed"), "{}", log(&output));
}
