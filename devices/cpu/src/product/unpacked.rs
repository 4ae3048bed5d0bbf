//! One row times a matrix that is read where it lies. For a few rows, packing would cost more
//! than the product.

use crate::simd::{Floats, Simd, SimdBase, SimdFloat, for_each_vector, read, splat, write};

/// With more rows than this, packing pays.
pub(crate) const MOST_ROWS: usize = 3;

/// The rows of the matrix that are read side by side, few enough for the prefetcher to follow.
const STREAMS: usize = 16;

/// `row` times a matrix whose columns are contiguous, and `stride` apart.
#[inline(always)]
pub(crate) fn by_columns<S: Simd>(
    simd: S,
    row: &[f32],
    (matrix, stride): (&[f32], usize),
    result: &mut [f32],
) {
    for (index, result) in result.iter_mut().enumerate() {
        let (column, mut sum) = (&matrix[index * stride..][..row.len()], splat(simd, 0.0));
        for_each_vector!(S, row.len(), |at, count| {
            sum = read(simd, row, at, count).mul_add(read(simd, column, at, count), sum);
        });
        *result = sum.reduce_sum();
    }
}

/// `row` times a matrix whose rows are contiguous, and `stride` apart.
#[inline(always)]
pub(crate) fn by_rows<S: Simd>(
    simd: S,
    row: &[f32],
    (matrix, stride): (&[f32], usize),
    result: &mut [f32],
) {
    let lanes = Floats::<S>::LEN;
    let whole = result.len() - result.len() % (4 * lanes);
    result.fill(0.0);
    for (index, factors) in row.chunks(STREAMS).enumerate() {
        let matrix = &matrix[index * STREAMS * stride..];
        for first in (0..whole).step_by(4 * lanes) {
            add_rows::<S, 4>(
                simd,
                factors,
                (&matrix[first..], stride),
                &mut result[first..],
                lanes,
            );
        }
        for_each_vector!(S, result.len() - whole, |at, count| {
            add_rows::<S, 1>(
                simd,
                factors,
                (&matrix[whole + at..], stride),
                &mut result[whole + at..],
                count,
            );
        });
    }
}

/// Adds the first `VECTORS` vectors, of `count` lanes, of each row times its factor.
#[inline(always)]
fn add_rows<S: Simd, const VECTORS: usize>(
    simd: S,
    factors: &[f32],
    (matrix, stride): (&[f32], usize),
    result: &mut [f32],
    count: usize,
) {
    let (lanes, mut sums) = (Floats::<S>::LEN, [splat(simd, 0.0); VECTORS]);
    for (vector, sum) in sums.iter_mut().enumerate() {
        *sum = read(simd, result, vector * lanes, count);
    }
    for (index, &factor) in factors.iter().enumerate() {
        let row = &matrix[index * stride..][..(VECTORS - 1) * lanes + count];
        for (vector, sum) in sums.iter_mut().enumerate() {
            *sum = read(simd, row, vector * lanes, count).mul_add(factor, *sum);
        }
    }
    for (vector, sum) in sums.into_iter().enumerate() {
        write(simd, sum, result, vector * lanes, count);
    }
}
