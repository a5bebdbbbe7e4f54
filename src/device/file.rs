//! Bytes that stay in a file until they are needed, so that a model's weights are in memory only once:
//! in the form that its program keeps them in.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::error::{Result, ensure, error};

/// A place in an open file. The file may be moved, deleted or replaced by another, but not written to.
#[derive(Clone)]
pub(crate) struct FileMemory {
    source: Arc<Source>,
    start: u64,
}

struct Source {
    file: File,
    path: PathBuf,
    version: Version,
}

/// A file's length, and when it was last written.
type Version = (u64, Option<SystemTime>);

fn version(file: &File) -> io::Result<Version> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}

impl FileMemory {
    /// The start of a regular file.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let source = Source { version: version(&file)?, file, path: path.into() };
        Ok(Self { source: Arc::new(source), start: 0 })
    }

    /// The bytes from here to the end of the file.
    pub fn remaining(&self) -> u64 {
        self.source.version.0.saturating_sub(self.start)
    }

    /// The place this many bytes further on.
    pub fn skip(&self, bytes: u64) -> Self {
        Self { source: self.source.clone(), start: self.start.saturating_add(bytes) }
    }

    /// Copies out the bytes from `offset` on.
    pub fn read(&self, offset: u64, target: &mut [u8]) -> Result<()> {
        let Source { file, path, version: opened } = &*self.source;
        let read = read_at(file, self.start + offset, target);
        ensure!(
            version(file).is_ok_and(|now| now == *opened),
            Io,
            "{path:?} has been written to since the model was loaded from it: load the model again"
        );
        read.map_err(|why| error!(Io, "cannot read {path:?}: {why}").with_source(why))
    }
}

/// Reads without the file's own offset, which threads and forked processes share.
#[cfg(unix)]
fn read_at(file: &File, offset: u64, target: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, target, offset)
}

#[cfg(windows)]
fn read_at(file: &File, mut offset: u64, mut target: &mut [u8]) -> io::Result<()> {
    while !target.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, target, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => (offset, target) = (offset + count as u64, &mut target[count..]),
        }
    }
    Ok(())
}
