//! The kernel cache, when it is shared, damaged, read-only, full, or past its bound.

#![cfg(target_os = "linux")]

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use fusegraph::{DType, Device, Graph};
use tempfile::TempDir;

use crate::environment::{ROLE, child, entries, passes};
use crate::{Pair, data, gpu};

/// What the other tests run in a child: a program of one translation unit, under the hardship that the role names.
#[test]
#[ignore = "the other tests of the cache run it"]
fn user() {
    let Ok(role) = std::env::var(ROLE) else { return };
    // Both libraries are loaded while they can still be read.
    assert_eq!(gpu(), Device::best());
    // SAFETY: these calls have no preconditions.
    unsafe {
        match &*role {
            // Root may write anywhere, so it becomes the user `nobody`.
            "read-only" if libc::geteuid() == 0 => assert_eq!(libc::seteuid(65_534), 0),
            // A write then stops part of the way with an error, as on a full disk.
            "full" => {
                libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
                assert_eq!(
                    libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 999, rlim_max: 999 }),
                    0
                );
            }
            _ => {}
        }
    }
    let graph = Graph::new();
    graph.output("y", graph.input("x", DType::F32, [8]) * if role == "other" { 3.0 } else { 2.0 });
    Pair::new(&graph).check(&[data(&[8])]);
}

fn user_of(cache: impl AsRef<Path>, role: &str) -> Command {
    let mut command = child("sm_80", &["cache::user", "--ignored"]);
    command.env("FUSEGRAPH_CACHE_DIR", cache.as_ref()).env(ROLE, role);
    command
}

#[track_caller]
fn only_entry(cache: &TempDir) -> PathBuf {
    assert_eq!(cache.path().read_dir().unwrap().count(), 1);
    entries(cache.path(), "kernels").remove(0)
}

/// A cache that has been used once, and its entry.
fn filled(role: &str) -> (TempDir, PathBuf) {
    let cache = tempfile::tempdir().unwrap();
    passes(&mut user_of(&cache, role));
    let entry = only_entry(&cache);
    (cache, entry)
}

#[test]
fn eight_processes_fill_an_empty_cache_together() {
    let cache = tempfile::tempdir().unwrap();
    let users = [(); 8].map(|()| user_of(&cache, ""));
    std::thread::scope(|scope| {
        users.into_iter().for_each(|mut user| _ = scope.spawn(move || passes(&mut user)))
    });
    // A ninth finds the entry whole, and so does not replace it.
    let file = || only_entry(&cache).metadata().unwrap().ino();
    let first = file();
    passes(&mut user_of(&cache, ""));
    assert_eq!(file(), first);
}

#[test]
fn an_entry_that_is_torn_altered_or_anothers_is_replaced() {
    let ((cache, entry), (_other_cache, other)) = (filled(""), filled("other"));
    let whole = fs::read(&entry).unwrap();
    // It is still valid PTX, which subtracts.
    let mut altered = whole.clone();
    let at = whole.windows(10).rposition(|bytes| bytes == b"mul.rn.f32").unwrap();
    altered[at..][..3].copy_from_slice(b"sub");
    for damaged in [&whole[..whole.len() / 2], &[], &altered, &fs::read(other).unwrap()] {
        fs::write(&entry, damaged).unwrap();
        passes(&mut user_of(&cache, ""));
        let rewritten = fs::read(only_entry(&cache)).unwrap();
        assert!(rewritten != damaged && rewritten.len() > whole.len() / 2);
    }
}

#[test]
fn a_cache_that_cannot_be_written_is_left_as_it_is() {
    let (cache, entry) = filled("");
    let set_mode = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    File::options().write(true).open(&entry).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    set_mode(&entry, 0o444);
    set_mode(cache.path(), 0o555);
    passes(&mut user_of(&cache, "read-only"));
    assert_eq!(only_entry(&cache).metadata().unwrap().modified().unwrap(), SystemTime::UNIX_EPOCH);
    set_mode(cache.path(), 0o755);
    fs::remove_file(&entry).unwrap();
    set_mode(cache.path(), 0o555);
    passes(&mut user_of(&cache, "read-only"));
    set_mode(cache.path(), 0o755);
    passes(&mut user_of(&cache, "full"));
    assert_eq!(cache.path().read_dir().unwrap().count(), 0, "no part of an entry stays");
    // No folder can be made under a file.
    passes(&mut user_of(tempfile::NamedTempFile::new().unwrap().path().join("cache"), ""));
}

#[test]
fn past_512_mib_the_entries_that_were_used_longest_ago_go() {
    let (cache, used) = filled("");
    File::options().write(true).open(&used).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    // The files are sparse. The second is what a writer that died left behind.
    let paths = ["notes.txt", "a.7-0.kernels", "b.kernels", "c.kernels"].map(|name| cache.path().join(name));
    for (age, path) in (1..).zip(&paths) {
        let file = File::create(path).unwrap();
        file.set_len(200 << 20).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(age)).unwrap();
    }
    ["", "other"].into_iter().for_each(|role| passes(&mut user_of(&cache, role)));
    assert_eq!((paths.map(|path| path.exists()), used.exists()), ([true, false, true, true], true));
}
