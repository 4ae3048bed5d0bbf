//! Stopping a step from outside.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use stepwell_components::{Result, ensure};

/// Stops a session's steps from any thread, between two kernels or iterations.
#[derive(Clone, Debug, Default)]
pub struct CancelToken(Arc<AtomicBool>);

impl CancelToken {
    /// Fails the running step, and every later one until [`reset`](Self::reset).
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Lets steps run again.
    pub fn reset(&self) {
        self.0.store(false, Ordering::Relaxed);
    }

    /// Whether steps are being stopped.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// The reasons to stop a step early.
#[derive(Clone, Default)]
pub(crate) struct Interrupt {
    pub token: CancelToken,
    pub deadline: Option<Instant>,
}

impl Interrupt {
    #[inline]
    pub(crate) fn check(&self) -> Result {
        ensure!(!self.token.is_cancelled(), Cancelled, "the step was cancelled");
        let in_time = self.deadline.is_none_or(|deadline| Instant::now() < deadline);
        ensure!(in_time, TimedOut, "the step passed its deadline");
        Ok(())
    }
}
