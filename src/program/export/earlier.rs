//! What earlier exports left in a folder, and whether it has been edited since.
//!
//! The manifest lists their files with a SHA-256 of each, and has one of its own contents.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::manifest;

/// Why a file may not simply be replaced.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Objection {
    /// No export wrote it.
    Foreign,
    Edited,
    /// The manifest has no checksum of it.
    MaybeEdited,
    OtherPrefix,
}

/// The folder's manifest, which is null if it has none of an export's.
pub(super) struct Earlier(Value);

impl Earlier {
    pub fn read(folder: &Path) -> Self {
        let found =
            fs::read(folder.join(manifest::NAME)).ok().and_then(|text| serde_json::from_slice(&text).ok());
        Self(found.filter(|found: &Value| found["format"] == manifest::FORMAT).unwrap_or_default())
    }

    /// The files of the latest export and of those before it.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.list("files").chain(self.list("earlier_files"))
    }

    fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0[key].as_array().into_iter().flatten().filter_map(Value::as_str)
    }

    pub fn prefix(&self) -> &str {
        self.0["prefix"].as_str().unwrap_or_default()
    }

    /// The checksum that a file had when it was exported.
    pub fn checksum(&self, name: &str) -> Option<&str> {
        self.0["sha256"][name].as_str()
    }

    /// What speaks against an export with `prefix` replacing the file `name`, whose checksum is now `found`.
    pub fn objection(&self, name: &str, found: Option<&str>, prefix: &str) -> Option<Objection> {
        if !self.files().any(|listed| listed == name) {
            return Some(Objection::Foreign);
        }
        let is_intact = match name {
            manifest::NAME => self.0["checksum"].as_str().map(|sum| sum == own_checksum(&self.0)),
            _ => self.checksum(name).map(|sum| Some(sum) == found),
        };
        let is_anothers = self.prefix() != prefix && self.list("files").any(|listed| listed == name);
        match is_intact {
            Some(false) => Some(Objection::Edited),
            _ if is_anothers => Some(Objection::OtherPrefix),
            None => Some(Objection::MaybeEdited),
            Some(true) => None,
        }
    }
}

/// The checksum of a manifest's other keys, whatever their order and layout.
pub(super) fn own_checksum(manifest: &Value) -> String {
    let mut rest = manifest.clone();
    rest["checksum"] = Value::Null;
    rest.sort_all_objects();
    hexadecimal(Sha256::new_with_prefix(rest.to_string()))
}

/// The checksum of a regular file that can be read.
pub(super) fn file_checksum(path: &Path) -> Option<String> {
    let file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
    let (mut file, mut hash) = (BufReader::with_capacity(1 << 20, file), Sha256::new());
    loop {
        let chunk = file.fill_buf().ok()?;
        let length = chunk.len();
        if length == 0 {
            return Some(hexadecimal(hash));
        }
        hash.update(chunk);
        file.consume(length);
    }
}

pub(super) fn hexadecimal(hash: Sha256) -> String {
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}
