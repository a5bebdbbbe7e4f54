//! Compiles translation units in parallel, through a cache on disk that also keeps what tuning chose.
//!
//! An entry is named by a hash of all that went into it, holds a checksum, and appears by a rename.
//! So processes share the folder with no lock, and an entry that is damaged, or cannot be written,
//! costs only a compilation.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::SystemTime;
use std::{env, thread};

use sha2::{Digest, Sha256};

use super::nvrtc::OPTIONS;
use super::{Binary, Gpu, Nvrtc};
use crate::error::{Error, Result};
use crate::files::replace;

const EXTENSION: &str = "kernels";
const CHOICE_EXTENSION: &str = "choice";
/// Past this size the entries that were used longest ago are removed.
const MOST_BYTES: u64 = 512 << 20;
/// NVRTC recurses deeply over long bodies.
const COMPILER_STACK: usize = 64 << 20;

/// A binary or an error for each source, in order.
pub(crate) fn compile_cached(nvrtc: &Nvrtc, sources: &[String], architecture: u32) -> Vec<Result<Binary>> {
    let (folder, has_grown) = (folder(), AtomicBool::new(false));
    let obtain = |source: &String| {
        let name = name_of(nvrtc, architecture, source);
        let path = folder.as_ref().map(|folder| folder.join(&name).with_extension(EXTENSION));
        if let Some(binary) = path.as_ref().and_then(|path| read(path, &name)) {
            return Ok(binary);
        }
        let binary = nvrtc.compile(source, architecture)?;
        match path.map(|path| write(&path, &name, &binary)) {
            Some(Err(why)) => tracing::debug!("could not write to the kernel cache: {why}"),
            _ => has_grown.store(true, Ordering::Relaxed),
        }
        Ok(binary)
    };

    let _stage = tracing::info_span!("compiling kernels").entered();
    let (next, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let count = |_: &_| {
        let done = done.fetch_add(1, Ordering::Relaxed) + 1;
        tracing::info!("{done} of {} translation units are ready", sources.len());
    };
    let work = || {
        let claims = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        claims
            .map_while(|number| Some((number, obtain(sources.get(number)?))))
            .inspect(count)
            .collect::<Vec<_>>()
    };
    let mut results: Vec<(usize, Result<Binary>)> = thread::scope(|scope| {
        let count = thread::available_parallelism().map_or(1, usize::from).min(sources.len());
        let spawn = |_| thread::Builder::new().stack_size(COMPILER_STACK).spawn_scoped(scope, work).ok();
        let workers: Vec<_> = (0..count).filter_map(spawn).collect();
        let done = workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        done.collect()
    });
    // Nothing is left unless no thread could be started.
    results.extend(work());
    if let Some(folder) = folder.as_ref().filter(|_| has_grown.load(Ordering::Relaxed)) {
        evict(folder, MOST_BYTES);
    }
    results.sort_by_key(|&(number, _)| number);
    results.into_iter().map(|(_, binary)| binary).collect()
}

/// The best of the `count` kernels in `source` on this model of GPU, which `choose` finds if it is not
/// known. The entry is the kernel's number as text. It needs no checksum, as any of them is right.
pub(crate) fn choose_cached<E: From<Error>>(
    gpu: Gpu,
    source: &str,
    count: usize,
    choose: impl FnOnce() -> Result<usize, E>,
) -> Result<usize, E> {
    let (nvrtc, architecture) = gpu.compiler()?;
    let name = name_of(nvrtc, architecture, &format!("{}\n{source}", gpu.name()));
    let Some(path) = folder().map(|folder| folder.join(name).with_extension(CHOICE_EXTENSION)) else {
        return choose();
    };
    let known = fs::read_to_string(&path).ok().and_then(|text| text.parse().ok());
    if let Some(choice) = known.filter(|&choice| choice < count) {
        touch(&path);
        return Ok(choice);
    }
    let choice = choose()?;
    if let Err(why) = store(&path, choice.to_string().as_bytes()) {
        tracing::debug!("could not write to the kernel cache: {why}");
    }
    Ok(choice)
}

fn name_of(nvrtc: &Nvrtc, architecture: u32, source: &str) -> String {
    let key = Sha256::digest(format!("{:?} {OPTIONS:?} {architecture}\n{source}", nvrtc.version()));
    key.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `FUSEGRAPH_CACHE_DIR`, which is empty for no cache, or else a folder in the user's cache.
fn folder() -> Option<PathBuf> {
    if let Some(folder) = env::var_os("FUSEGRAPH_CACHE_DIR") {
        return (!folder.is_empty()).then(|| folder.into());
    }
    let named = env::var_os(if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" }).map(PathBuf::from);
    let caches =
        named.filter(|folder| folder.is_absolute()).or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(caches.join("fusegraph"))
}

/// It covers the name too, so that one entry cannot pass for another.
fn checksum(name: &str, parts: &[u8]) -> [u8; 32] {
    Sha256::new().chain_update(name).chain_update(parts).finalize().into()
}

/// An entry is its checksum, then the cubin, the PTX and the log, each after its length.
fn read(path: &Path, name: &str) -> Option<Binary> {
    let bytes = fs::read(path).ok()?;
    let (sum, mut rest) = bytes.split_first_chunk()?;
    (*sum == checksum(name, rest)).then_some(())?;
    let mut part = || {
        let (length, tail) = rest.split_first_chunk()?;
        let (part, tail) = tail.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
        rest = tail;
        Some(part.to_vec())
    };
    let binary = Binary { cubin: part()?, ptx: part()?, log: part()? };
    touch(path);
    Some(binary)
}

/// Notes that an entry was used. In a read-only cache the time of last use stays as it is.
fn touch(path: &Path) {
    let _ = File::options().write(true).open(path).and_then(|file| file.set_modified(SystemTime::now()));
}

fn write(path: &Path, name: &str, binary: &Binary) -> Result<()> {
    let mut parts = Vec::new();
    for part in [&binary.cubin, &binary.ptx, &binary.log] {
        parts.extend((part.len() as u64).to_le_bytes());
        parts.extend_from_slice(part);
    }
    store(path, &[&checksum(name, &parts)[..], &parts].concat())
}

fn store(path: &Path, bytes: &[u8]) -> Result<()> {
    path.parent().map(fs::create_dir_all).transpose().map_err(Error::io)?;
    replace(path, |file| file.write_all(bytes).map_err(Error::io))
}

/// Whether a file is an entry, or the `.ENTRY.XXXXXX` that a killed writer leaves without `O_TMPFILE`.
fn is_entry(name: &str) -> bool {
    let unfinished = name.strip_prefix('.').and_then(|name| Some(name.rsplit_once('.')?.0));
    matches!(unfinished.unwrap_or(name).rsplit_once('.'), Some((_, EXTENSION | CHOICE_EXTENSION)))
}

/// Removes entries, but no file of another kind.
fn evict(folder: &Path, most_bytes: u64) {
    let files = folder.read_dir().into_iter().flatten().flatten();
    let entries = files.filter(|file| file.file_name().to_str().is_some_and(is_entry));
    let describe = |file: fs::DirEntry| {
        let metadata = file.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), file.path()))
    };
    let mut entries: Vec<_> = entries.filter_map(describe).collect();
    entries.sort();
    let mut kept = 0;
    for (_, bytes, path) in entries.into_iter().rev() {
        kept += bytes;
        if kept > most_bytes {
            // Another process may have got there first.
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn eviction_keeps_the_latest_entries_and_other_files() {
        let folder = tempfile::tempdir().unwrap();
        let names =
            ["notes.txt", "old.kernels", ".unfinished.kernels.aB3dE6", "newer.kernels", "newest.kernels"];
        for (age, name) in names.iter().enumerate() {
            let file = File::create(folder.path().join(name)).unwrap();
            file.set_len(100).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(age as u64)).unwrap();
        }
        evict(folder.path(), 250);
        assert_eq!(names.map(|name| folder.path().join(name).exists()), [true, false, false, true, true]);
    }
}
