//! A writable rectangle of floats, which threads can share by taking disjoint parts.
#![expect(unsafe_code, reason = "rectangles interleave in memory, so they cannot be slices")]

use std::marker::PhantomData;
use std::ops::Range;

/// Rows of floats, a stride apart, borrowed exclusively.
pub(crate) struct Matrix<'a> {
    first: *mut f32,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it is an exclusive borrow of floats. Only `shared_part` writes through `&self`, and its
// callers promise not to race.
unsafe impl Sync for Matrix<'_> {}

impl<'a> Matrix<'a> {
    /// The first `rows` rows of `columns` floats in `data`.
    #[inline]
    pub(crate) fn new(data: &'a mut [f32], rows: usize, columns: usize) -> Self {
        assert!(rows.checked_mul(columns).is_some_and(|count| count <= data.len()));
        Self { first: data.as_mut_ptr(), rows, columns, stride: columns, borrow: PhantomData }
    }

    #[inline]
    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    #[inline]
    pub(crate) fn columns(&self) -> usize {
        self.columns
    }

    #[inline]
    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    #[inline]
    pub(crate) fn as_mut_ptr(&mut self) -> *mut f32 {
        self.first
    }

    #[inline]
    pub(crate) fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: the row is inside the rectangle, which `self` borrows exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.first.add(row * self.stride), self.columns) }
    }

    #[inline]
    pub(crate) fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> Matrix<'_> {
        // SAFETY: `self` stays borrowed exclusively for as long as the part lives.
        unsafe { self.shared_part(rows, columns) }
    }

    /// # Safety
    /// No other part that overlaps this one may be in use while it is.
    #[inline]
    pub(crate) unsafe fn shared_part(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Matrix<'_> {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let first = self.first.wrapping_add(rows.start * self.stride + columns.start);
        Matrix {
            first,
            rows: rows.len(),
            columns: columns.len(),
            stride: self.stride,
            borrow: PhantomData,
        }
    }
}

/// Part `index` of `length` items cut into `parts` runs that differ by at most one.
#[inline]
pub(crate) fn share(length: usize, parts: usize, index: usize) -> Range<usize> {
    let (each, extra) = (length / parts, length % parts);
    let start = |index: usize| index * each + index.min(extra);
    start(index)..start(index + 1)
}
