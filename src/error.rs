//! The one error type.

use std::panic::{Location, RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::{fmt, io};

use crate::printable::printable;

/// A result whose error is fusegraph's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, where, and if possible what to do about it.
///
/// The text is for people and may change. Programs should look at [`kind`](Self::kind); at the [`op`](Self::op)
/// at fault, with its [`location`](Self::location) or [`node`](Self::node); and at
/// [`source`](std::error::Error::source), which is the operating system's or the parser's own error.
///
/// The text includes all of these. Its control characters are escaped, so it is safe to print whatever names a
/// file holds. The accessors escape nothing.
///
/// ```
/// # use fusegraph::{DType, ErrorKind, Graph};
/// let graph = Graph::new();
/// let x = graph.input("x", DType::F32, (2, 3));
/// graph.output("y", x.matmul(x));
/// let error = graph.check().unwrap_err();
/// assert_eq!((error.kind(), error.op()), (ErrorKind::Graph, Some("matmul")));
/// ```
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
struct Details {
    kind: ErrorKind,
    message: String,
    op: Option<(Arc<str>, Place)>,
    // An `Arc<dyn Error>` is itself an error, and would be what callers downcast.
    source: Option<Arc<Box<dyn std::error::Error + Send + Sync>>>,
}

// The source is never changed, so a panic cannot leave it broken.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

/// Where the user wrote an op.
#[derive(Clone, Debug)]
pub(crate) enum Place {
    Code(&'static Location<'static>),
    /// A line of code as a saved program holds it: `file:line:column`.
    Saved(String),
    /// The name of a node in a model file.
    Model(String),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(location) => write!(f, "at {location}"),
            Self::Saved(location) => write!(f, "at {location}"),
            Self::Model(name) => write!(f, "node {name:?}"),
        }
    }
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
    /// A loop has taken as many steps as [`Options::max_loop_steps`](crate::Options::max_loop_steps) allows.
    Limit,
    /// Another [rank](crate::World) has failed, ended, or done something else, or the network has failed.
    Collective,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details { kind, message: printable(message), op: None, source: None }))
    }

    pub(crate) fn io(source: io::Error) -> Self {
        Self::new(ErrorKind::Io, &source).with_source(source)
    }

    pub(crate) fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(Box::new(source)));
        self
    }

    /// This error with another kind and text. It keeps its op and its source.
    pub(crate) fn reworded(&self, kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details { kind, message: printable(message), ..*self.0.clone() }))
    }

    /// This error with `context`, such as a file's name, before its text.
    pub(crate) fn within(self, context: impl fmt::Display) -> Self {
        self.reworded(self.kind(), format_args!("{context}: {self}"))
    }

    /// Attributes this error to an op. The innermost op wins.
    pub(crate) fn in_op(mut self, op: &str, place: &Place) -> Self {
        self.0.op.get_or_insert_with(|| (op.into(), place.clone()));
        self.within(format_args!("{op} {place}"))
    }

    /// As [`Self::in_op`], for an op and its place in one text, which is all that a launch plan holds of them.
    pub(crate) fn in_described_op(self, description: impl fmt::Display) -> Self {
        let text = description.to_string();
        match text.splitn(3, ' ').collect::<Vec<_>>()[..] {
            [op, "at", location] => self.in_op(op, &Place::Saved(location.into())),
            // Rust and JSON quote names alike, apart from unprintable characters.
            [op, "node", quoted] => match serde_json::from_str(quoted) {
                Ok(name) => self.in_op(op, &Place::Model(name)),
                Err(_) => self.within(&text),
            },
            _ => self.within(&text),
        }
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The op at fault, if one is: a builder method such as `matmul`, or an ONNX operator such as `MatMul`.
    pub fn op(&self) -> Option<&str> {
        self.0.op.as_ref().map(|(op, _)| &**op)
    }

    /// The file and the line that called the [`op`](Self::op), if it was built in Rust.
    pub fn location(&self) -> Option<(&str, u32)> {
        match &self.0.op.as_ref()?.1 {
            Place::Code(location) => Some((location.file(), location.line())),
            Place::Saved(location) => {
                let (file, line) = location.rsplit_once(':')?.0.rsplit_once(':')?;
                Some((file, line.parse().ok()?))
            }
            Place::Model(_) => None,
        }
    }

    /// The name of the [`op`](Self::op)'s node, if it came from an ONNX model.
    pub fn node(&self) -> Option<&str> {
        if let Some((_, Place::Model(name))) = &self.0.op { Some(name) } else { None }
    }
}

// `main` prints its error with `Debug`, so that reads as well as `Display`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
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
