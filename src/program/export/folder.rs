//! Puts an export's files in the user's folder: only once all are complete, and over none but an earlier export's.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use super::manifest::FORMAT;
use super::prefixed;
use crate::error::{Error, Result, ensure, error};

const MANIFEST: &str = "manifest.json";

pub(super) struct Folder<'a> {
    path: &'a Path,
    prefix: &'a str,
    /// Where the files are written, inside `path`, so that a rename moves them.
    staging: TempDir,
    written: Vec<String>,
    /// The files that an earlier export's manifest lists.
    replaceable: Vec<String>,
}

/// A file in the making, with the path that it will have.
pub(super) struct File(fs::File, PathBuf);

impl File {
    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write_all(bytes).map_err(unwritable(&self.1))
    }
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |why| error!(Io, "cannot write {}: {why}", path.display())
}

impl<'a> Folder<'a> {
    pub fn new(path: &'a Path, prefix: &'a str) -> Result<Self> {
        let earlier = fs::read(path.join(MANIFEST)).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let earlier = earlier.filter(|manifest: &Value| manifest["format"] == FORMAT);
        let lists = earlier.iter().flat_map(|manifest| ["files", "earlier_files"].map(|key| &manifest[key]));
        let names = lists.filter_map(Value::as_array).flatten().filter_map(Value::as_str);
        let replaceable = names.map(str::to_owned).collect();
        let staging =
            fs::create_dir_all(path).and_then(|()| TempDir::new_in(path)).map_err(unwritable(path))?;
        let folder = Self { path, prefix, staging, written: Vec::new(), replaceable };
        // The names that a user's own folder is likely to have are refused before the slow work.
        [MANIFEST, "CMakeLists.txt"].into_iter().try_for_each(|name| folder.target(name).map(drop))?;
        Ok(folder)
    }

    fn target(&self, name: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        ensure!(
            path.symlink_metadata().is_err() || self.replaceable.iter().any(|listed| listed == name),
            Io,
            "{} is in the way, and is not from an earlier export: choose another folder",
            path.display()
        );
        Ok(path)
    }

    /// `name` is the file's name under the default prefix.
    pub fn write(&mut self, name: &str, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let name = prefixed(name, self.prefix);
        let target = self.target(&name)?;
        let file = fs::File::create(self.staging.path().join(&name)).map_err(unwritable(&target))?;
        self.written.push(name);
        fill(&mut File(file, target))
    }

    /// Adds the manifest, with the list of files, and moves them all into place.
    pub fn finish(mut self, mut manifest: Value) -> Result<()> {
        manifest["files"] = self.written.iter().map(String::as_str).chain([MANIFEST]).collect();
        let stays = |name: &&String| {
            *name != MANIFEST && !self.written.contains(name) && self.path.join(name).exists()
        };
        manifest["earlier_files"] = self.replaceable.iter().filter(stays).map(String::as_str).collect();
        self.write(MANIFEST, |file| file.put(format!("{manifest:#}\n").as_bytes()))?;
        // The manifest goes first, so that what an interruption leaves can be exported over.
        self.written.iter().rev().try_for_each(|name| {
            let target = self.path.join(name);
            fs::rename(self.staging.path().join(name), &target).map_err(unwritable(&target))
        })
    }
}
