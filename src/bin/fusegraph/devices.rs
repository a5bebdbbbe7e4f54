//! The `devices` command: lists the devices, or tries each feature of each GPU in a child process.

use std::io::Read;
use std::num::NonZeroUsize;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use fusegraph::Device;
use serde_json::json;

use crate::{Result, log, print};

pub fn list() -> Result<ExitCode> {
    for device in Device::list() {
        print(describe(&device)?)?;
    }
    match Device::best_gpu() {
        Ok(gpu) => print(format_args!("auto    {gpu}"))?,
        Err(why) => print(format_args!("auto    cpu, because {why}"))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn describe(device: &Device) -> Result<String> {
    let details = match device.compute_capability() {
        Some((major, minor)) => {
            let memory = device.memory()?;
            let [free, total] = [memory.free, memory.total].map(|bytes| bytes as f64 / f64::from(1 << 30));
            format!("sm_{major}{minor}, {free:.1} of {total:.1} GiB free")
        }
        None => format!("{} threads", thread::available_parallelism().map_or(1, NonZeroUsize::get)),
    };
    Ok(format!("{device:8}{}, {details}", device.name()))
}

/// Prints a line for each feature, as soon as it has been tried.
pub fn check(limit: Duration, json: bool) -> Result<ExitCode> {
    Device::best_gpu().map_err(|why| format!("there is no GPU to check: {why}"))?;
    let mut failed = Vec::new();
    for gpu in Device::list().iter().filter(|device| device.compute_capability().is_some()) {
        if !json {
            print(describe(gpu)?)?;
        }
        for feature in gpu.features()? {
            let (name, switch, start) = (feature.name, feature.switch, Instant::now());
            let error = if feature.is_disabled { None } else { check_in_child(gpu, name, limit)? };
            let status = match error {
                Some(_) => "failed",
                None if feature.is_disabled => "disabled",
                None => "ok",
            };
            let seconds = start.elapsed().as_secs_f64();
            print(match &error {
                _ if json => json!({
                    "device": gpu.to_string(), "feature": name, "status": status, "error": error,
                    "seconds": seconds, "switch": switch,
                })
                .to_string(),
                Some(error) => format!("  {name:24}{status}: {error}"),
                None => format!("  {name:24}{status}"),
            })?;
            if error.is_some() && !failed.contains(&switch) {
                failed.push(switch);
            }
        }
    }
    if let Some(switches @ [_, ..]) = failed.iter().copied().collect::<Option<Vec<_>>>().as_deref() {
        log(format_args!("To do without what failed, set FUSEGRAPH_CUDA_DISABLE={}", switches.join(",")));
    }
    Ok(if failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// What went wrong, if anything, when a child process called [`check_here`].
fn check_in_child(gpu: &Device, feature: &str, limit: Duration) -> Result<Option<String>> {
    let mut child = Command::new(std::env::current_exe()?)
        .args(["devices", "--check-here", &gpu.to_string(), feature])
        .env_remove(crate::report::LOG)
        .stderr(Stdio::piped())
        .spawn()?;
    let (mut stderr, (sender, receiver)) = (child.stderr.take().expect("it is piped"), mpsc::channel());
    thread::spawn(move || {
        let mut bytes = Vec::new();
        sender.send(stderr.read_to_end(&mut bytes).map(|_| bytes))
    });
    let Ok(messages) = receiver.recv_timeout(limit) else {
        child.kill().and_then(|()| child.wait())?;
        return Ok(Some(format!("it did not finish in {} s", limit.as_secs())));
    };
    let (status, messages) = (child.wait()?, messages?);
    Ok((!status.success()).then(|| match String::from_utf8_lossy(&messages).split_once("error: ") {
        Some((_, error)) => error.trim().to_owned(),
        None => format!("its process ended with {status}"),
    }))
}

pub fn check_here(device: &str, feature: &str) -> Result<ExitCode> {
    device.parse::<Device>()?.check_feature(feature)?;
    Ok(ExitCode::SUCCESS)
}
