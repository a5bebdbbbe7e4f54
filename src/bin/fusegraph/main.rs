//! The `fusegraph` command: runs, times, explains, verifies and compiles ONNX models and saved programs.
//!
//! Results go to standard output and everything else to standard error, both with control characters
//! escaped. It uses only the public API.

mod arguments;
mod commands;
mod devices;
mod inputs;
mod job;
mod json;
mod numbers;
mod outputs;
#[path = "../../printable.rs"]
mod printable;
mod report;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use arguments::Command;
use clap::Parser;
use fusegraph::ErrorKind;
use printable::printable;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The exit status for a model that uses something unsupported. Bad usage is 2, and other errors 1.
const UNSUPPORTED: u8 = 3;

fn main() -> ExitCode {
    let command = Command::parse();
    let done = report::start().and_then(|()| match command {
        Command::Run { model, output } => commands::run(&model, output.as_deref()),
        Command::Bench { model, runs, profile, json } => commands::bench(&model, runs, profile, json),
        Command::Explain { model, target, json, html } => {
            commands::explain(&model, target, json, html.as_deref())
        }
        Command::Verify { model } => commands::verify(&model),
        Command::Compile { model, target, output } => commands::compile(&model, target, &output),
        Command::Export { model, target, prefix, output, force } => {
            commands::export(&model, target, &prefix, force, &output)
        }
        Command::Devices { check, seconds, json, check_here } => match &check_here[..] {
            [device, feature] => devices::check_here(device, feature),
            _ if check => devices::check(Duration::from_secs(seconds.get()), json),
            _ => devices::list(),
        },
    });
    done.unwrap_or_else(|error| {
        log(format_args!("error: {error}"));
        match error.downcast_ref().map(fusegraph::Error::kind) {
            Some(ErrorKind::Unsupported) => UNSUPPORTED.into(),
            _ => ExitCode::FAILURE,
        }
    })
}

/// Writes a line of results. A reader that has left, as `head` does, is no error.
fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{}", printable(line)) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write to standard output: {error}").into())
        }
        _ => Ok(()),
    }
}

/// Writes a line to standard error. If that fails, there is nowhere left to say so.
fn log(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}
