//! The places where a library that is loaded at run time may be: NVRTC, MPI or NCCL.

use std::env;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    /// Its file names, newest first.
    pub names: &'static [&'static str],
    /// Where its wheels put it in `site-packages`.
    pub in_wheel: &'static [&'static str],
}

pub(super) const NVRTC: Wanted = Wanted {
    names: match cfg!(windows) {
        true => &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"],
        false => &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"],
    },
    in_wheel: &[
        "nvidia/cu13/lib",
        "nvidia/cu13/bin/x86_64",
        "nvidia/cuda_nvrtc/lib",
        "nvidia/cuda_nvrtc/bin",
    ],
};

/// Where the library is under the root of a toolkit or of a conda environment.
const IN_TOOLKIT: [&str; 6] = ["", "lib64", "lib", "bin", "bin/x64", "Library/bin"];

impl Wanted {
    /// The files that a path from the user may mean: itself, or the library in a folder.
    pub fn at(self, path: &Path) -> Vec<PathBuf> {
        if path.is_file() {
            return vec![path.to_owned()];
        }
        let folders = IN_TOOLKIT.iter().chain(self.in_wheel).map(|folder| path.join(folder));
        let files = folders.flat_map(|folder| self.names.iter().map(move |name| folder.join(name)));
        files.filter(|file| file.is_file()).collect()
    }

    /// Bare names, which the loader finds among the libraries that are loaded or on its path; then the
    /// files in toolkits, in the active Python or conda environment, and beside any Python on `PATH`.
    pub fn everywhere(self) -> impl Iterator<Item = PathBuf> {
        let variables = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"];
        let named = variables.into_iter().filter_map(env::var_os).map(PathBuf::from);
        let usual = ["/usr/local/cuda", "/opt/cuda"].into_iter().filter(|_| cfg!(unix)).map(PathBuf::from);
        let programs: Vec<PathBuf> = env::var_os("PATH").iter().flat_map(env::split_paths).collect();
        let on_path = programs
            .into_iter()
            .flat_map(|folder| folder.ancestors().take(2).map(Path::to_owned).collect::<Vec<_>>());
        let roots = named.chain(usual).chain(on_path).chain(env::home_dir().map(|home| home.join(".local")));
        // A relative root would load code from wherever the process happens to run.
        let places = roots.filter(|root| root.is_absolute()).flat_map(|root| {
            let pythons = children(&root.join("lib"), "python3").into_iter().chain([root.join("Lib")]);
            let packages =
                pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
            [root].into_iter().chain(packages)
        });
        self.names
            .iter()
            .map(PathBuf::from)
            .chain(places.filter(|place| place.is_dir()).flat_map(move |place| self.at(&place)))
    }
}

/// The library of built-ins beside `library`, which NVRTC opens by its bare name.
pub(super) fn builtins(library: &Path) -> Option<PathBuf> {
    let prefix = if cfg!(windows) { "nvrtc-builtins64_" } else { "libnvrtc-builtins.so" };
    children(library.parent()?, prefix).pop()
}

/// The entries of a folder whose names start with `prefix`, sorted.
fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<PathBuf> = matching.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_be_the_library_its_folder_a_toolkit_or_site_packages() {
        for folder in ["", "lib64", "lib", "nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"] {
            let root = tempfile::tempdir().unwrap();
            assert!(NVRTC.at(root.path()).is_empty());
            let library = root.path().join(folder).join(NVRTC.names[0]);
            std::fs::create_dir_all(root.path().join(folder)).unwrap();
            std::fs::write(&library, "").unwrap();
            assert_eq!([NVRTC.at(root.path()), NVRTC.at(&library)], [[library.as_path()]; 2]);
        }
    }
}
