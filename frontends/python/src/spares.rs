//! Small result arrays, filled again once their receiver has let go of them.
//!
//! For NumPy to make and free an array takes as long as a small step. CPython's own iterators
//! reuse their tuples on the same condition: nothing else refers to the object.
#![expect(unsafe_code, reason = "reads the header of an array")]

use numpy::npyffi::{NPY_ARRAY_CARRAY, NPY_ARRAY_OWNDATA};
use numpy::{PyArrayDescr, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;

/// Enough for two steps of a few outputs, since a caller holds one's while it runs the next.
const MOST_ARRAYS: usize = 8;
const MOST_BYTES: usize = 16 << 10;

/// The arrays of one session's latest results, the newest first.
#[derive(Default)]
pub(crate) struct Spares([Option<Py<PyUntypedArray>>; MOST_ARRAYS]);

impl Spares {
    /// A dense, writable array of this type and shape that nobody else can reach.
    #[inline]
    pub(crate) fn find<'py>(
        &self,
        descriptor: &Bound<'py, PyArrayDescr>,
        shape: &[usize],
    ) -> Option<Bound<'py, PyUntypedArray>> {
        const AS_NEW: i32 = NPY_ARRAY_CARRAY | NPY_ARRAY_OWNDATA;
        let is_free = |array: &&Bound<'py, PyUntypedArray>| {
            // SAFETY: the array is alive, and the GIL keeps its header still.
            let (references, header) =
                unsafe { (pyo3::ffi::Py_REFCNT(array.as_ptr()), &(*array.as_array_ptr()).fields) };
            // Its receiver may have changed its type, shape or flags.
            references == 1
                && header.weakreflist.is_null()
                && header.descr.cast() == descriptor.as_ptr()
                && header.flags & AS_NEW == AS_NEW
                && array.shape().iter().eq(shape)
        };
        self.0.iter().flatten().map(|array| array.bind(descriptor.py())).find(is_free).cloned()
    }

    /// Keeps a new `array` of that many `bytes` in place of the oldest, if it is small.
    #[inline(never)]
    pub(crate) fn keep(&mut self, array: &Bound<'_, PyUntypedArray>, bytes: usize) {
        if bytes <= MOST_BYTES {
            self.0.rotate_right(1);
            self.0[0] = Some(array.clone().unbind());
        }
    }
}
