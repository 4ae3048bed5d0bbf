//! When a brief step may keep the GIL.
//!
//! Beside a busy thread, getting the GIL back takes Python's switch interval, 5 ms. But threads that
//! all run steps overlap only by releasing it, so that goes on while they take turns.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pyo3::Python;

/// The steps that one thread must run in a row, after another's, to count as the only one.
const STEPS_TO_BE_ALONE: usize = 1000;

/// The last thread to run a step, or 0. The GIL orders the accesses to both of these.
static LAST_CALLER: AtomicUsize = AtomicUsize::new(0);
static STEPS_TO_GO: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Its address tells running threads apart.
    static MARK: u8 = const { 0 };
}

/// Notes that this thread runs a step. Returns whether no other has lately.
#[inline]
pub(crate) fn is_only_caller(_: Python<'_>) -> bool {
    let (caller, last) =
        (MARK.with(|mark| std::ptr::from_ref(mark).addr()), LAST_CALLER.load(Relaxed));
    let to_go = match last == caller || last == 0 {
        true => STEPS_TO_GO.load(Relaxed).saturating_sub(1),
        false => STEPS_TO_BE_ALONE,
    };
    LAST_CALLER.store(caller, Relaxed);
    STEPS_TO_GO.store(to_go, Relaxed);
    to_go == 0
}
