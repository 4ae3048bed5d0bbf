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

    #[inline]
    pub(crate) fn check(&self) -> Result {
        ensure!(!self.is_cancelled(), Cancelled, "the step was cancelled");
        Ok(())
    }
}

/// The reasons to stop a step early, which are checked between kernels and iterations.
#[derive(Clone, Default)]
pub struct Interrupt {
    /// Stops it when it is cancelled.
    pub token: CancelToken,
    /// Stops it at this time.
    pub deadline: Option<Instant>,
    /// Stops it with the error that this gives.
    pub hook: Option<Arc<dyn Fn() -> Result + Send + Sync>>,
}

impl Interrupt {
    #[inline]
    pub(crate) fn check(&self) -> Result {
        self.token.check()?;
        let in_time = self.deadline.is_none_or(|deadline| Instant::now() < deadline);
        ensure!(in_time, TimedOut, "the step passed its deadline");
        self.hook.as_ref().map_or(Ok(()), |hook| hook())
    }
}
