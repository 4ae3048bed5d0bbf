//! The one error type.

use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// A result whose error is Stepwell's.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// What went wrong, for callers that react differently to different failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A model or tensor file is malformed.
    Format,
    /// The request is valid, but Stepwell does not implement it.
    Unsupported,
    /// A name, type, shape or value does not fit where it is used.
    Invalid,
    /// A file could not be read or written.
    Io,
    /// An allocation failed or would pass the memory limit.
    OutOfMemory,
    /// A device is unknown, unavailable or failed.
    Device,
    /// An added system failed.
    System,
    /// A node made a NaN or an infinity, and a plugin was checking for that.
    NotFinite,
    /// A kernel, shape rule or system panicked.
    Panic,
    /// The step's cancellation token was triggered.
    Cancelled,
    /// The step's deadline passed.
    TimedOut,
}

/// A failure, with the node it happened in when there is one.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    node: Option<String>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of `kind` that displays as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, message: message.to_string(), node: None, source: None }))
    }

    /// An error of `kind` that displays as `source`, and keeps it for whoever gets the error.
    #[cold]
    pub fn caused_by(
        kind: ErrorKind,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        let mut error = Self::new(kind, &source);
        error.0.source = Some(Arc::new(source));
        error
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The name of the node that failed.
    pub fn node(&self) -> Option<&str> {
        self.0.node.as_deref()
    }

    /// Says where the failure happened, ahead of the message.
    #[cold]
    pub fn context(mut self, place: impl Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }

    /// Adds lines after the message.
    #[cold]
    pub fn add_note(&mut self, note: impl Display) {
        self.0.message = format!("{}\n{note}", self.0.message);
    }

    /// Attributes the failure to a node, unless a more specific one has it already.
    #[cold]
    pub fn in_node(mut self, name: &str, operator: impl Display) -> Self {
        if self.0.node.is_some() {
            return self;
        }
        self.0.node = Some(name.to_owned());
        self.context(format_args!("node '{name}' ({operator})"))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::caused_by(ErrorKind::Io, error)
    }
}

/// Runs `work`, and turns a panic into an error.
#[inline]
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(crate::error!(Panic, "panicked: {text}"))
    })
}

/// Builds an [`Error`] from an [`ErrorKind`] variant and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`Error`] from the enclosing function.
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error!($($error)+))
    };
}

/// Returns an [`Error`] from the enclosing function unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::bail!($($error)+);
        }
    };
}
