//! Lets Ctrl-C and `RunOptions.terminate` stop a step that runs without the GIL.
//!
//! Python handles signals only when it runs, so a long step calls into it now and then, between
//! two kernels. The clock that paces this is the coarse one, which costs a few nanoseconds.

use std::cell::{Cell, RefCell};

use coarsetime::{Duration, Instant};
use pyo3::prelude::*;
use stepwell::{Error, ErrorKind, Result};

const POLL_MILLISECONDS: u64 = 50;

thread_local! {
    /// When the step that this thread is running polls next.
    static DUE: Cell<Option<Instant>> = const { Cell::new(None) };
    static RUN_OPTIONS: RefCell<Option<Py<PyAny>>> = const { RefCell::new(None) };
}

fn later() -> Option<Instant> {
    Some(Instant::now() + Duration::from_millis(POLL_MILLISECONDS))
}

/// Runs `work` without the GIL. Its steps poll for signals, and for `run_options` if it has any.
#[inline]
pub(crate) fn detached<T: Send>(
    py: Python<'_>,
    run_options: Option<&Bound<'_, PyAny>>,
    work: impl FnOnce() -> T + Send,
) -> T {
    // A callback may run another session, so the outer one's are put back.
    let first = if run_options.is_some() { Some(Instant::now()) } else { later() };
    let outer =
        (DUE.replace(first), RUN_OPTIONS.replace(run_options.map(|own| own.clone().unbind())));
    let result = py.detach(work);
    DUE.set(outer.0);
    RUN_OPTIONS.set(outer.1);
    result
}

/// What every session checks while a step runs.
pub(crate) fn check() -> Result {
    if DUE.get().is_none_or(|due| Instant::now() < due) {
        return Ok(());
    }
    let poll = |py: Python<'_>| {
        py.check_signals()?;
        let options =
            RUN_OPTIONS.with_borrow(|options| options.as_ref().map(|own| own.clone_ref(py)));
        py.import("stepwell._errors")?.call_method1("poll", (options,))?.is_truthy()
    };
    let polls_again =
        Python::attach(poll).map_err(|error| Error::caused_by(ErrorKind::Cancelled, error))?;
    DUE.set(later().filter(|_| polls_again));
    Ok(())
}
