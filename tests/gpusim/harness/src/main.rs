//! Runs a command against the simulator. `tests/gpusim/run` starts this.

use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let (arch, command) = match &arguments[..] {
        [flag, arch, command @ ..] if flag == "--arch" => (arch.to_string_lossy().into_owned(), command),
        command => (std::env::var("GPUSIM_ARCH").unwrap_or("sm_80".into()), command),
    };
    let Some(program) = command.first().filter(|program| !program.to_string_lossy().starts_with('-')) else {
        eprintln!("usage: tests/gpusim/run [--arch sm_80] COMMAND...");
        return ExitCode::from(2);
    };
    match gpusim_harness::simulate(Command::new(program).args(&command[1..]), &arch).status() {
        Ok(status) => status.code().map_or_else(
            || {
                eprintln!("{}: {status}", program.display());
                ExitCode::FAILURE
            },
            |code| ExitCode::from(code as u8),
        ),
        Err(error) => {
            eprintln!("cannot run {}: {error}", program.display());
            ExitCode::from(127)
        }
    }
}
