//! Sharing work whose blocks each write several slices.

use std::sync::{Mutex, PoisonError};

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
