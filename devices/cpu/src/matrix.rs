//! A writable rectangle of elements, which threads can share by taking disjoint parts.
#![expect(unsafe_code, reason = "rectangles interleave in memory, so they cannot be slices")]

use std::marker::PhantomData;
use std::ops::Range;

/// Rows of elements, a stride apart, borrowed exclusively.
pub(crate) struct Matrix<'a, T = f32> {
    first: *mut T,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it is an exclusive borrow of elements. Only `shared_part` writes through `&self`, and its
// callers promise not to race.
unsafe impl<T: Send> Sync for Matrix<'_, T> {}

impl<'a, T> Matrix<'a, T> {
    /// The first `rows` rows of `columns` elements in `data`.
    #[inline]
    pub(crate) fn new(data: &'a mut [T], rows: usize, columns: usize) -> Self {
        assert!(rows.checked_mul(columns).is_some_and(|count| count <= data.len()));
        Self { first: data.as_mut_ptr(), rows, columns, stride: columns, borrow: PhantomData }
    }

    /// The same for at least one row, with rows that start `stride` apart.
    #[inline]
    pub(crate) fn strided(data: &'a mut [T], [rows, columns]: [usize; 2], stride: usize) -> Self {
        let reach = (rows - 1).checked_mul(stride).and_then(|start| start.checked_add(columns));
        assert!(reach.is_some_and(|reach| reach <= data.len()) && (rows == 1 || columns <= stride));
        Self { first: data.as_mut_ptr(), rows, columns, stride, borrow: PhantomData }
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
    pub(crate) fn as_mut_ptr(&mut self) -> *mut T {
        self.first
    }

    #[inline]
    pub(crate) fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row is inside the rectangle, which `self` borrows exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.first.add(row * self.stride), self.columns) }
    }

    #[inline]
    pub(crate) fn reborrow(&mut self) -> Matrix<'_, T> {
        Matrix { borrow: PhantomData, ..*self }
    }

    #[inline]
    pub(crate) fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> Matrix<'_, T> {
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
    ) -> Matrix<'_, T> {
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
    if parts == 1 {
        return 0..length;
    }
    let (each, extra) = (length / parts, length % parts);
    let start = |index: usize| index * each + index.min(extra);
    start(index)..start(index + 1)
}
