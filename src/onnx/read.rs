//! Gets a model's protobuf message from a file, a pipe or bytes, and says what anything else is instead.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use prost::bytes::Bytes;

use super::decode_limits::{EntryCounter, Part, not_a_model};
use super::{lazy, proto};
use crate::device::FileMemory;
use crate::error::{ErrorKind, Result, ensure, error};
use crate::files::FileKind;

/// The model and, unless it came through a pipe, the open file that its large initializers stay in.
pub fn from_path(path: &Path) -> Result<(proto::Model, Option<FileMemory>)> {
    let unreadable = |why| error!(Io, "cannot read {}: {why}", path.display()).with_source(why);
    let file = path.is_file().then(|| FileMemory::open(path)).transpose().map_err(unreadable)?;
    let model = match &file {
        Some(file) => checked(lazy::model(file), || FileKind::of_file(path)),
        // A pipe can be read only once, from start to end.
        None => {
            let (mut pipe, mut bytes) =
                (File::open(path).map_err(unreadable)?.take(lazy::MAX_BYTES), Vec::new());
            pipe.read_to_end(&mut bytes).map_err(unreadable)?;
            ensure!(
                pipe.limit() > 0,
                Unsupported,
                "{} gives 2 GiB or more, and is not a file",
                path.display()
            );
            from_bytes(bytes.into())
        }
    };
    Ok((model.map_err(|error| error.within(path.display()))?, file))
}

pub fn from_bytes(bytes: Bytes) -> Result<proto::Model> {
    let mut model = proto::Model::default();
    let merged = EntryCounter::default().merge(&mut model, Part::Model, bytes.clone());
    checked(merged.map(|()| model), || FileKind::of_bytes(&bytes))
}

/// If what was decoded is no model and the file's kind is known, the error names that kind.
fn checked(decoded: Result<proto::Model>, kind: impl FnOnce() -> Option<FileKind>) -> Result<proto::Model> {
    let is_foreign = match &decoded {
        Ok(model) => model.graph.is_none(),
        Err(error) => error.kind() == ErrorKind::Format,
    };
    is_foreign.then(kind).flatten().map_or(decoded, |kind| Err(not_a_model(kind)))
}
