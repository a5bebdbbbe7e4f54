//! Gives tests a CUDA driver, NVRTC and MPI on any Linux machine that has Rust and pip.
//!
//! The driver is the real one where it has a GPU, and otherwise the simulator, built on first use.
//! Setting `GPUSIM_ARCH` asks for the simulator in any case. Whatever goes wrong is a panic with
//! the reason, so that no test is skipped in silence. `docs/simulator.md` is the manual.

mod nvrtc;
mod simulator;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use libloading::Library;

pub use simulator::{Simulator, simulator};

/// Makes a driver with a GPU, and NVRTC, loadable by name in this process.
pub fn ensure_cuda() {
    nvrtc::load();
    if is_simulated() {
        simulator();
    }
}

/// Whether the GPU that [`ensure_cuda`] provides is the simulator.
pub fn is_simulated() -> bool {
    static IS_SIMULATED: OnceLock<bool> = OnceLock::new();
    *IS_SIMULATED.get_or_init(|| std::env::var_os("GPUSIM_ARCH").is_some() || !has_real_gpu())
}

/// Gives a child process what [`ensure_cuda`] gives this one: the real GPU if there is one.
pub fn provide_cuda(command: &mut Command) -> &mut Command {
    configure(command, is_simulated())
}

/// Gives a child process NVRTC and a simulated GPU of an architecture such as `sm_80`.
pub fn simulate<'a>(command: &'a mut Command, arch: &str) -> &'a mut Command {
    configure(command, true).env("GPUSIM_ARCH", arch)
}

/// Gives each of so many ranks a simulated GPU, and the simulator's stand-in for NCCL.
pub fn simulate_nccl(command: &mut Command, ranks: usize) -> &mut Command {
    simulate(command, "sm_80")
        .env("GPUSIM_DEVICES", ranks.to_string())
        .env("FUSEGRAPH_NCCL", simulator::folder().join("libcuda.so"))
}

/// Where pip has installed MPICH, with `bin` and `lib`.
pub fn mpi_folder() -> PathBuf {
    let prefix = installed("mpi", "mpich>=5,<6", "--prefix")
        .unwrap_or_else(|reason| panic!("pip could not fetch MPICH.\n{reason}"));
    // Debian's pip adds a folder.
    Some(prefix.join("local")).filter(|it| it.exists()).unwrap_or(prefix)
}

/// The launcher of so many ranks, to which the program is yet to be added. They find the library beside it on `PATH`.
pub fn mpiexec(ranks: usize) -> Command {
    let (programs, path) = (mpi_folder().join("bin"), std::env::var_os("PATH").unwrap_or_default());
    let mut command = Command::new(programs.join("mpiexec"));
    let path = std::env::join_paths([programs].into_iter().chain(std::env::split_paths(&path)));
    command.args(["-n", &ranks.to_string()]).env("PATH", path.expect("the folder has no colon"));
    command
}

/// The folder of a wheel, which is installed under `target/` unless it is there already. `layout` is pip's option for it.
fn installed(name: &str, requirement: &str, layout: &str) -> Result<PathBuf, String> {
    let (folder, _lock) = locked_folder(name);
    let (wheel, partial) = (folder.join("wheel"), folder.join("partial"));
    if !wheel.exists() {
        let arguments =
            ["install", "--ignore-installed", "--no-deps", "--only-binary=:all:", requirement, layout];
        let install = |command: &mut Command| run(command.args(arguments).arg(&partial));
        install(Command::new("python3").args(["-m", "pip"])).or_else(|first| {
            install(&mut Command::new("pip")).map_err(|second| format!("{first}\n{second}"))
        })?;
        std::fs::rename(&partial, &wheel).map_err(|error| error.to_string())?;
    }
    Ok(wheel)
}

fn configure(command: &mut Command, simulates: bool) -> &mut Command {
    let mut folders: Vec<PathBuf> = simulates.then(|| simulator::folder().to_owned()).into_iter().collect();
    // The child then need not ask Cargo whether the simulator is up to date.
    command.envs(folders.first().map(|built| ("PREBUILT_GPUSIM", built)));
    if let Some(library) = nvrtc::path() {
        command.env("FUSEGRAPH_NVRTC", library);
        folders.extend(library.parent().map(Path::to_owned));
    }
    folders.extend(std::env::var_os("LD_LIBRARY_PATH").iter().flat_map(std::env::split_paths));
    command.env("LD_LIBRARY_PATH", std::env::join_paths(folders).expect("the library folders have no colon"))
}

fn has_real_gpu() -> bool {
    // SAFETY: this is the CUDA driver or the simulator, and the signatures are the driver API's.
    unsafe {
        let Ok(driver) = Library::new("libcuda.so.1") else { return false };
        let (Ok(init), Ok(get_count)) = (
            driver.get::<unsafe extern "C" fn(u32) -> u32>("cuInit"),
            driver.get::<unsafe extern "C" fn(&mut i32) -> u32>("cuDeviceGetCount"),
        ) else {
            return false;
        };
        let mut count = 0;
        let is_real = driver.get::<unsafe extern "C" fn()>("gpusim_set").is_err();
        let has_gpu = is_real && init(0) == 0 && get_count(&mut count) == 0 && count > 0;
        if has_gpu {
            std::mem::forget(driver);
        }
        has_gpu
    }
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(3).expect("the harness lies three folders deep")
}

/// A folder for what is built or fetched, and a lock that keeps other processes out of it.
fn locked_folder(name: &str) -> (PathBuf, File) {
    let target = workspace().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));
    let folder = target.join("gpusim").join(name);
    let lock = std::fs::create_dir_all(&folder)
        .and_then(|()| File::create(folder.join("lock")))
        .and_then(|file| file.lock().map(|()| file))
        .unwrap_or_else(|error| panic!("cannot lock {}: {error}", folder.display()));
    (folder, lock)
}

/// Runs a command to its end, and returns why if it fails.
fn run(command: &mut Command) -> Result<(), String> {
    match command.output() {
        Ok(output) if output.status.success() => Ok(()),
        Ok(output) => Err(format!("{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr))),
        Err(error) => Err(format!("{command:?} did not start: {error}")),
    }
}
