//! How a kernel reports that it has rejected its data. See `Fault` in `common.cuh`.

use std::sync::Arc;

use stepwell_components::{Error, Result, error};
use stepwell_graph::ops::rules;

use crate::driver::{Context, Pinned};

/// The kind of fault or 0, the kernel, and two numbers.
type Record = [i64; 4];

/// A record in the host's memory, so that looking at it costs no copy. The stream must be idle
/// whenever it is read or cleared.
pub(super) struct Faults(Pinned);

impl Faults {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        Pinned::new(context, size_of::<Record>()).map(Self)
    }

    pub(super) fn pointer(&self) -> u64 {
        self.0.pointer().expose_provenance() as u64
    }

    /// The first kernel that has failed, and why.
    pub(super) fn first(&self) -> Option<(u64, Error)> {
        // SAFETY: the memory holds a record, and no kernel is running.
        let [kind, kernel, value, size] =
            unsafe { self.0.pointer().cast::<Record>().read_volatile() };
        let error = match kind {
            0 => return None,
            1 => rules::out_of_range(value, size as usize),
            2 => rules::division_by_zero(),
            _ => error!(Invalid, "length {value} does not fit a sequence of {size}"),
        };
        Some((kernel as u64, error))
    }

    pub(super) fn clear(&mut self) {
        // SAFETY: as above.
        unsafe { self.0.pointer().cast::<Record>().write_volatile([0; 4]) }
    }
}
