//! The one error type.

use std::fmt;
use std::sync::Arc;

use crate::printable::printable;

/// A result whose error is fusegraph's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, where, and if possible what to do about it.
///
/// The text is for people and may change; programs should look at [`Error::kind`]. Control characters in it
/// are escaped, so it is safe to print whatever names a file holds.
///
/// ```
/// # use fusegraph::{DType, ErrorKind, Graph};
/// let graph = Graph::new();
/// let x = graph.input("x", DType::F32, (2, 3));
/// graph.output("y", x.matmul(x));
/// assert_eq!(graph.check().unwrap_err().kind(), ErrorKind::Graph);
/// ```
#[derive(Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An op was given shapes, types or arguments that do not fit.
    Graph,
    /// A value or an option given to a call is missing, unknown or does not fit.
    Input,
    /// An index in the data was out of range during a run.
    IndexOutOfRange,
    /// The model uses something that fusegraph does not implement, or passes one of its limits.
    Unsupported,
    /// A file's contents are damaged or not of the expected format.
    Format,
    /// A file could not be read or written.
    Io,
    /// The device asked for, its driver or NVRTC is not there.
    Unavailable,
    /// The host or the device ran out of memory.
    OutOfMemory,
    /// The device or its driver failed.
    Device,
    /// A fault in fusegraph itself.
    Internal,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: printable(message).into() }
    }

    /// The same error, said to have happened in `place`.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind, format_args!("{place}: {}", self.message))
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

// `main` prints its error with `Debug`, so that reads as well as `Display`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?})", self.message, self.kind)
    }
}

/// Makes an [`Error`] of a kind from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`Error`] of a kind.
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error::error!($($error)+))
    };
}

/// Returns an [`Error`] of a kind unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure, error};
