//! Builds and loads the simulator, and calls its own entry points.

use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use libloading::Library;

/// The compiler flags for the vector instructions that this processor has.
fn vector_flags() -> String {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! detected {
            ($($name:tt),*) => { [$(is_x86_feature_detected!($name).then_some(concat!("+", $name))),*] };
        }
        let features = detected!(
            "sse2", "popcnt", "lzcnt", "bmi1", "bmi2", "avx2", "fma", "avx512bw", "avx512dq", "avx512vl"
        );
        format!("-Ctarget-feature={}", features.into_iter().flatten().collect::<Vec<_>>().join(","))
    }
    #[cfg(not(target_arch = "x86_64"))]
    String::new()
}

/// The folder that holds the simulator under the driver's names. It is always built optimised, for
/// this processor, whatever the profile of the tests, unless `PREBUILT_GPUSIM` names one that is built.
pub fn folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        if let Some(built) = std::env::var_os("PREBUILT_GPUSIM") {
            return built.into();
        }
        let (folder, _lock) = crate::locked_folder("driver");
        let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.args(["build", "--release", "--package=gpusim", "--target-dir"]).arg(&folder);
        cargo.args(["--config=profile.release.lto=false", "--config=profile.release.codegen-units=16"]);
        cargo.current_dir(crate::workspace()).env_remove("CARGO_BUILD_TARGET");
        crate::run(cargo.env("CARGO_ENCODED_RUSTFLAGS", vector_flags()))
            .unwrap_or_else(|reason| panic!("cannot build the GPU simulator: {reason}"));
        #[cfg(unix)]
        for link in
            ["libcuda.so", "libcuda.so.1"].map(|name| folder.join(name)).iter().filter(|link| !link.exists())
        {
            std::os::unix::fs::symlink("release/libgpusim.so", link)
                .unwrap_or_else(|error| panic!("cannot link {}: {error}", link.display()));
        }
        folder
    })
}

/// The simulator in this process. Its settings and counts are shared by all threads.
pub struct Simulator(Library);

/// Loads the simulator and NVRTC, even where there is a real GPU. A search for the driver that
/// comes after this finds the simulator.
pub fn simulator() -> &'static Simulator {
    static SIMULATOR: OnceLock<Simulator> = OnceLock::new();
    SIMULATOR.get_or_init(|| {
        crate::nvrtc::load();
        // SAFETY: the simulator has no initialisers, and is never unloaded.
        let library = unsafe { Library::new(folder().join("libcuda.so")) };
        Simulator(library.unwrap_or_else(|error| panic!("cannot load the GPU simulator: {error}")))
    })
}

impl Simulator {
    /// # Safety
    /// `F` is the signature of the entry point.
    unsafe fn entry<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the caller's promise.
        *unsafe { self.0.get(name) }.expect("the simulator exports its entry points")
    }

    /// Changes a setting, named as its environment variable is after `GPUSIM_`.
    pub fn set(&self, name: &str, value: impl ToString) {
        let [name, value] =
            [name, &value.to_string()].map(|text| CString::new(text).expect("text without a zero"));
        type Set = unsafe extern "C" fn(*const c_char, *const c_char) -> u32;
        // SAFETY: this is its signature, and both strings outlive the call.
        let status = unsafe { self.entry::<Set>("gpusim_set")(name.as_ptr(), value.as_ptr()) };
        assert_eq!(status, 0, "{}", self.take_report());
    }

    /// How many contexts, allocations, streams, events, modules and graphs are alive.
    pub fn live_resources(&self) -> usize {
        // SAFETY: this is its signature.
        unsafe { self.entry::<extern "C" fn() -> usize>("gpusim_live_resources")() }
    }

    /// Calls off the staged failures and revives every context. Returns whether one of them came about.
    pub fn recover(&self) -> bool {
        // SAFETY: this is its signature.
        unsafe { self.entry::<extern "C" fn() -> bool>("gpusim_recover")() }
    }

    /// How many calls this thread has made to the driver.
    pub fn calls(&self) -> usize {
        // SAFETY: this is its signature.
        unsafe { self.entry::<extern "C" fn() -> usize>("gpusim_calls")() }
    }

    /// In how many of those it has waited for the GPU.
    pub fn waits(&self) -> usize {
        // SAFETY: this is its signature.
        unsafe { self.entry::<extern "C" fn() -> usize>("gpusim_waits")() }
    }

    /// The last line that this thread's calls made the simulator print, or an empty string.
    pub fn take_report(&self) -> String {
        let mut buffer = [0; 4096];
        type Take = unsafe extern "C" fn(*mut u8, usize) -> usize;
        // SAFETY: this is its signature, and the capacity is the buffer's.
        let length = unsafe { self.entry::<Take>("gpusim_take_report")(buffer.as_mut_ptr(), buffer.len()) };
        String::from_utf8_lossy(&buffer[..length]).into_owned()
    }
}
