//! How a caller offers a job to one worker, and learns that the worker has let go of it.
//!
//! A mailbox goes from idle to offered. Then either the caller takes the offer back, or the
//! worker moves it to busy and to done, and the caller makes it idle again. So a caller waits
//! only for a worker that has actually started, never for one that is asleep or preempted.
//!
//! `tests/mailbox.rs` checks this file under `loom`, by replacing `super::sync`.
#![expect(unsafe_code, reason = "a worker borrows a job from the caller's stack")]

use std::ptr;

use super::sync::{AtomicPtr, Ordering, pause};

/// The word through which one worker gets its jobs.
pub(crate) struct Mailbox<J>(AtomicPtr<J>);

impl<J: Sync> Mailbox<J> {
    const IDLE: *mut J = ptr::null_mut();
    // No job can be at the last two addresses.
    const BUSY: *mut J = ptr::without_provenance_mut(usize::MAX);
    const DONE: *mut J = ptr::without_provenance_mut(usize::MAX - 1);

    pub(crate) fn new() -> Self {
        Self(AtomicPtr::new(Self::IDLE))
    }

    /// Offers `job`, unless another caller has the worker.
    ///
    /// # Safety
    /// If this returns true, `job` must stay valid until [`close`](Self::close) has returned.
    pub(crate) unsafe fn offer(&self, job: *const J) -> bool {
        // Release: the worker sees the job and its operands.
        self.0
            .compare_exchange(Self::IDLE, job.cast_mut(), Ordering::Release, Ordering::Relaxed)
            .is_ok()
    }

    /// Takes the offer back, or waits for the worker to finish with it.
    ///
    /// # Safety
    /// It must be called once, for a `job` whose [`offer`](Self::offer) returned true.
    pub(crate) unsafe fn close(&self, job: *const J) {
        let job = job.cast_mut();
        if self.0.compare_exchange(job, Self::IDLE, Ordering::Relaxed, Ordering::Relaxed).is_err() {
            let mut pause = pause();
            // Acquire: the caller sees what the worker wrote.
            while self.0.load(Ordering::Acquire) != Self::DONE {
                pause();
            }
            self.0.store(Self::IDLE, Ordering::Relaxed);
        }
    }

    /// Runs `work`, which must not unwind, on the job that is on offer. Returns whether one was.
    pub(crate) fn serve(&self, work: impl FnOnce(&J)) -> bool {
        let seen = self.0.load(Ordering::Relaxed);
        if [Self::IDLE, Self::BUSY, Self::DONE].contains(&seen) {
            return false;
        }
        let Ok(job) =
            self.0.compare_exchange(seen, Self::BUSY, Ordering::Acquire, Ordering::Relaxed)
        else {
            return false;
        };
        // SAFETY: the job was on offer, and its caller cannot leave `close` before `DONE`.
        work(unsafe { &*job });
        self.0.store(Self::DONE, Ordering::Release);
        true
    }
}
