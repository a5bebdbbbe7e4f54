//! How time grows with a graph: each shape of `tests/size/` at 20,000 ops and at ten times that.
//!
//! `cargo bench --bench size [SHAPE]...` fails if that takes more than fifteen times as long.

#[path = "../tests/size/shapes.rs"]
mod shapes;

use std::process::ExitCode;

use fusegraph::Device;

const SHAPES: [(&str, shapes::Build); 8] = [
    ("chain", shapes::chain),
    ("fan_out", shapes::fan_out),
    ("ladder", shapes::ladder),
    ("concat", shapes::concat),
    ("views", shapes::views),
    ("products", shapes::products),
    ("states", shapes::states),
    ("scans", shapes::scans),
];
const OPS: [usize; 2] = [20_000, 200_000];
const MOST_GROWTH: f64 = 15.0;
/// The fastest of this many tries counts.
const TRIES: usize = 3;

/// The processor time that this process has used, in seconds. Other work on the machine adds little to it.
#[cfg(target_os = "linux")]
fn clock() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only the structure that it is given.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

#[cfg(not(target_os = "linux"))]
fn clock() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// The seconds that all stages take, and each of them.
fn measure(build: shapes::Build, ops: usize) -> (f64, Vec<String>) {
    let (start, mut stages) = (clock(), Vec::new());
    let mut last = start;
    shapes::exercise(build, ops, &Device::cpu(), |stage| {
        let began = std::mem::replace(&mut last, clock());
        stages.push(format!("{stage} {:.2}", last - began));
    });
    (last - start, stages)
}

fn main() -> ExitCode {
    let names: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let mut verdict = ExitCode::SUCCESS;
    for (name, build) in
        SHAPES.into_iter().filter(|shape| names.is_empty() || names.iter().any(|it| it == shape.0))
    {
        let fastest =
            |ops| (0..TRIES).map(|_| measure(build, ops)).min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        let [(small, _), (large, stages)] = OPS.map(fastest);
        println!(
            "{name:9} {small:5.2} s, {large:5.2} s, {:4.1} times ({})",
            large / small,
            stages.join(", ")
        );
        if large > small * MOST_GROWTH {
            verdict = ExitCode::FAILURE;
        }
    }
    verdict
}
