//! What every reader and writer of files shares: atomic writes, and names for files of the wrong kind.

mod kind;
mod replace;

pub(crate) use kind::FileKind;
pub(crate) use replace::{Replacement, replace};
