//! Finds NVRTC, or fetches NVIDIA's wheel of it.

use std::path::{Path, PathBuf};
use std::sync::{Once, OnceLock};

use libloading::Library;

const WHEEL: &str = "nvidia-cuda-nvrtc>=13,<14";
const INSTALLED_NAMES: [&str; 3] = ["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12"];

/// The library's file, unless the loader finds one by itself.
pub fn path() -> Option<&'static Path> {
    static PATH: OnceLock<Option<PathBuf>> = OnceLock::new();
    let find = || match std::env::var_os("FUSEGRAPH_NVRTC").map(PathBuf::from) {
        Some(file) if file.is_file() => Some(file),
        Some(folder) => Some(library_in(&folder)),
        None if INSTALLED_NAMES.iter().any(|name| keep_loaded(Path::new(name)).is_ok()) => None,
        None => Some(library_in(&fetch())),
    };
    PATH.get_or_init(find).as_deref()
}

/// Loads the library, so that a later search by name finds it.
pub fn load() {
    static LOADED: Once = Once::new();
    let Some(library) = path() else { return };
    LOADED.call_once(|| {
        // NVRTC opens its built-ins by name, so they must be loaded before it looks.
        let builtins = library.parent().and_then(|folder| file_in(folder, "libnvrtc-builtins.so"));
        for file in builtins.as_deref().into_iter().chain([library]) {
            keep_loaded(file).unwrap_or_else(|error| panic!("cannot load {}: {error}", file.display()));
        }
    });
}

fn keep_loaded(file: &Path) -> Result<(), libloading::Error> {
    // SAFETY: NVRTC's initialisers have no preconditions, and it is never unloaded.
    unsafe { Library::new(file) }.map(std::mem::forget)
}

fn file_in(folder: &Path, prefix: &str) -> Option<PathBuf> {
    let entries = folder.read_dir().ok()?.flatten();
    entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .min()
}

fn library_in(folder: &Path) -> PathBuf {
    file_in(folder, "libnvrtc.so")
        .unwrap_or_else(|| panic!("there is no libnvrtc.so in {}", folder.display()))
}

/// The library folder of the wheel, which is installed under `target/` unless it is there already.
fn fetch() -> PathBuf {
    let advice = "NVRTC is not installed and pip could not fetch it. Set FUSEGRAPH_NVRTC to its path.";
    crate::installed("nvrtc", WHEEL, "--target")
        .unwrap_or_else(|reason| panic!("{advice}\n{reason}"))
        .join("nvidia/cu13/lib")
}
