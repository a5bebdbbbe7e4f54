//! Puts an export's files in the user's folder: only once all are complete, and only if no work is lost.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::earlier::{Earlier, Objection, file_checksum, hexadecimal, own_checksum};
use super::{FILES, manifest, prefixed};
use crate::error::{Error, Result, bail, error};
use crate::files::Replacement;

pub(super) struct Folder<'a> {
    path: &'a Path,
    prefix: &'a str,
    force: bool,
    earlier: Earlier,
    written: Vec<Written>,
}

/// A file in the making, with the path that it will have.
pub(super) struct File {
    contents: Replacement,
    hash: Sha256,
    path: PathBuf,
}

/// A file that is complete, and not yet in place.
struct Written {
    name: String,
    checksum: String,
    contents: Replacement,
}

impl File {
    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.hash.update(bytes);
        self.contents.write_all(bytes).map_err(unwritable(&self.path))
    }
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |why| error!(Io, "cannot write {}: {why}", path.display()).with_source(why)
}

impl<'a> Folder<'a> {
    pub fn new(path: &'a Path, prefix: &'a str, force: bool) -> Result<Self> {
        fs::create_dir_all(path).map_err(unwritable(path))?;
        let folder = Self { path, prefix, force, earlier: Earlier::read(path), written: Vec::new() };
        // The names that a user's own folder is likely to have are refused before the slow work.
        for name in [manifest::NAME, "CMakeLists.txt"] {
            if folder.has(name) && !folder.earlier.files().any(|listed| listed == name) {
                return Err(folder.in_the_way(name));
            }
        }
        Ok(folder)
    }

    fn has(&self, name: &str) -> bool {
        self.path.join(name).symlink_metadata().is_ok()
    }

    fn in_the_way(&self, name: &str) -> Error {
        let path = self.path.join(name);
        error!(
            Io,
            "{} is in the way, and is not from an earlier export: choose another folder",
            path.display()
        )
    }

    /// `name` is the file's name under the default prefix.
    pub fn write(&mut self, name: &str, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        debug_assert!(FILES.contains(&name), "`Export::files` lacks {name}");
        let name = prefixed(name, self.prefix);
        let path = self.path.join(&name);
        let contents = Replacement::of(&path).map_err(unwritable(&path))?;
        let mut file = File { contents, hash: Sha256::new(), path };
        fill(&mut file)?;
        file.contents.sync().map_err(unwritable(&file.path))?;
        self.written.push(Written { name, checksum: hexadecimal(file.hash), contents: file.contents });
        Ok(())
    }

    /// Adds the manifest, with the files and their checksums, and moves them all into place.
    pub fn finish(mut self, mut manifest: Value) -> Result<()> {
        let files: Vec<&str> = self.written.iter().map(|file| &*file.name).chain([manifest::NAME]).collect();
        let staying: Vec<&str> =
            self.earlier.files().filter(|name| !files.contains(name) && self.has(name)).collect();
        let new = self.written.iter().map(|file| (&*file.name, &*file.checksum));
        let old = staying.iter().filter_map(|&name| Some((name, self.earlier.checksum(name)?)));
        manifest["sha256"] = new.chain(old).collect();
        (manifest["files"], manifest["earlier_files"]) = (files.into(), staying.into());
        manifest["checksum"] = own_checksum(&manifest).into();
        self.write(manifest::NAME, |file| file.put(format!("{manifest:#}\n").as_bytes()))?;

        self.check_nothing_is_lost()?;
        // The manifest goes last. After an interruption, each file then either matches the old manifest
        // or is what the same export writes again.
        self.written.into_iter().try_for_each(|Written { name, contents, .. }| {
            contents.commit().map_err(unwritable(&self.path.join(name)))
        })
    }

    /// It comes last, to see edits made during the export, and to pass files that would stay as they are.
    fn check_nothing_is_lost(&self) -> Result<()> {
        let mut complaints = String::new();
        for Written { name, checksum, .. } in self.written.iter().filter(|file| self.has(&file.name)) {
            let found = file_checksum(&self.path.join(name));
            if found.as_ref() == Some(checksum) {
                continue;
            }
            let why = match self.earlier.objection(name, found.as_deref(), self.prefix) {
                None => continue,
                Some(Objection::Foreign) => return Err(self.in_the_way(name)),
                Some(Objection::Edited) => "has been edited".to_owned(),
                Some(Objection::MaybeEdited) => {
                    "may have been edited: the manifest has no checksum of it".to_owned()
                }
                Some(Objection::OtherPrefix) => {
                    format!("belongs to the export with the prefix {:?}", self.earlier.prefix())
                }
            };
            complaints += &format!("\n  {name} {why}");
        }
        if !complaints.is_empty() && !self.force {
            bail!(
                Io,
                "exporting to {} would lose these files. Choose another folder, or replace them with --force \
                 (`Export::force`):{complaints}",
                self.path.display()
            );
        }
        Ok(())
    }
}
