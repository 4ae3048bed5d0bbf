//! Whether a step is brief, as far as that can be told before each segment launches.

use std::error::Error as _;
use std::fmt;

use stepwell_components::{Error, ErrorKind, Result};

/// Kernels that should take fewer nanoseconds than this in all are brief.
pub(crate) const BRIEF_NANOS: usize = 100_000;

/// The estimated time of a step so far.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    nanos: usize,
    /// Whether the step fails rather than go past [`BRIEF_NANOS`].
    pub must_be_brief: bool,
}

impl Effort {
    /// The time of planning, of a loop, and of whatever else has no estimate.
    pub(crate) const UNKNOWN: usize = usize::MAX;

    pub(crate) fn new(nanos: usize) -> Self {
        Self { nanos, must_be_brief: false }
    }

    #[inline]
    pub(crate) fn is_brief(self) -> bool {
        self.nanos < BRIEF_NANOS
    }

    /// Counts work that is about to start.
    #[inline]
    pub(crate) fn spend(&mut self, nanos: usize) -> Result {
        self.nanos = self.nanos.saturating_add(nanos);
        if self.must_be_brief && !self.is_brief() { Err(NotBrief.into()) } else { Ok(()) }
    }
}

/// The cause of the failure of a step that had to be brief.
#[derive(Debug)]
pub struct NotBrief;

impl NotBrief {
    /// Whether this is why `error` happened.
    pub fn caused(error: &Error) -> bool {
        error.source().is_some_and(|source| source.is::<Self>())
    }
}

impl fmt::Display for NotBrief {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the step would not be brief")
    }
}

impl std::error::Error for NotBrief {}

impl From<NotBrief> for Error {
    #[cold]
    fn from(cause: NotBrief) -> Self {
        Self::caused_by(ErrorKind::Cancelled, cause)
    }
}
