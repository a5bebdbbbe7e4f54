//! Atomic, durable writes. Every file that fusegraph writes is a [`Replacement`].

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

use crate::error::{Error, Result};

/// Linux's limit on a chain of symbolic links.
const MAX_LINKS: usize = 40;

/// Makes `path` hold what `write` writes, or leaves it as it was. An error starts with the path.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&mut Replacement) -> Result<()>) -> Result<()> {
    let written = Replacement::of(path).map_err(Error::io).and_then(|mut file| {
        write(&mut file)?;
        file.commit().map_err(Error::io)
    });
    written.map_err(|error| error.within(path.display()))
}

/// The new contents of a path, which take its place at [`commit`](Self::commit) or are discarded.
///
/// On Linux the file has no name until then (`O_TMPFILE`), so even a killed process leaves nothing. It has
/// the old file's permissions and owner before its first byte. Other hard links keep the old contents.
pub(crate) struct Replacement(BufWriter<AtomicWriteFile>);

impl Replacement {
    /// A symbolic link stays, and the file that it names is replaced or made.
    pub fn of(path: &Path) -> io::Result<Self> {
        let file = match fs::metadata(path) {
            Ok(old) if !old.is_file() => return Err(io::Error::other("it is not a regular file")),
            Ok(old) if old.permissions().readonly() => return Err(io::Error::other("it is read-only")),
            Ok(old) => {
                // A rename alone would ask only for the right to write the folder.
                File::options().write(true).open(path)?;
                open_like(&link_target(path), &old)
            }
            Err(why) if why.kind() == io::ErrorKind::NotFound => AtomicWriteFile::open(link_target(path)),
            Err(why) => return Err(why),
        };
        file.map(|file| Self(BufWriter::new(file)))
    }

    /// Puts what has been written on the disk, so that a full disk shows before anything is replaced.
    pub fn sync(&mut self) -> io::Result<()> {
        self.0.flush().and_then(|()| self.0.get_ref().sync_all())
    }

    /// Syncs the file, renames it over the path, and syncs the folder.
    pub fn commit(self) -> io::Result<()> {
        self.0.into_inner()?.commit()
    }
}

/// Opens a file that no one may read who could not read `old`.
#[cfg(unix)]
fn open_like(path: &Path, old: &Metadata) -> io::Result<AtomicWriteFile> {
    use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};

    // It starts private, and is then given the old mode, and the old owner if the writer may do that.
    let file = AtomicWriteFile::options().mode(0o600).open(path)?;
    if file.metadata()?.gid() != old.gid() && fchown(file.as_file(), None, Some(old.gid())).is_err() {
        // Its group is another, which gets only what everyone had.
        file.set_permissions(fs::Permissions::from_mode(old.mode() & 0o707 | (old.mode() & 0o007) << 3))?;
    }
    Ok(file)
}

#[cfg(not(unix))]
fn open_like(path: &Path, _: &Metadata) -> io::Result<AtomicWriteFile> {
    AtomicWriteFile::open(path)
}

/// Where a chain of symbolic links ends. Unlike `canonicalize`, this needs no file to be there.
fn link_target(path: &Path) -> PathBuf {
    let next = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(MAX_LINKS + 1).last().unwrap_or_default()
}

impl Write for Replacement {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Seek for Replacement {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.0.seek(position)
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_replacement_of_a_private_file_is_private_before_its_first_byte() {
        let old = tempfile::NamedTempFile::new().unwrap();
        let new = Replacement::of(old.path()).unwrap();
        assert_eq!(new.0.get_ref().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}
