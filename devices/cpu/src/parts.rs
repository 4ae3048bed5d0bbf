//! Sharing work whose blocks each write several slices, or may fail.

use std::sync::{Mutex, OnceLock, PoisonError};

use stepwell_components::Result;
use stepwell_components::device::Stream;

/// Calls `work` on each of `parts`, which are blocks for the threads of `stream`.
#[inline]
pub(crate) fn for_each_part<P>(
    stream: &dyn Stream,
    parts: impl ExactSizeIterator<Item = P> + Send,
    work: impl Fn(P) + Sync,
) {
    let blocks = parts.len();
    if blocks <= 1 {
        return parts.for_each(work);
    }
    let parts = Mutex::new(parts);
    stream.split(blocks, &|_, _| {
        let part = parts.lock().unwrap_or_else(PoisonError::into_inner).next();
        part.map(&work);
    });
}

/// As `for_each_run` of the stream, for work that may fail.
#[inline]
pub(crate) fn try_for_each_run<T: Send>(
    stream: &dyn Stream,
    (blocks, width): (usize, usize),
    output: &mut [T],
    work: impl Fn(usize, &mut [T]) -> Result + Sync,
) -> Result {
    let failure = OnceLock::new();
    stream.for_each_run(blocks, output, width, |first, run| {
        if let Err(error) = work(first, run) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
