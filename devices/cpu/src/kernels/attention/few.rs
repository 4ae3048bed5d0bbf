//! Attention for a few queries, as in decoding. Vectors run along the depth, and then the width.

use super::{Head, Sizes};
use crate::InstructionSet;
use crate::matrix::Matrix;
use crate::product::unpacked;
use crate::simd::{
    Simd, SimdBase, SimdFloat, dispatch, for_each_vector, keep_first, math, read, splat, write,
};

/// Whether the method applies, and beats that for a band.
pub(super) fn suits(sizes: &Sizes) -> bool {
    let is_contiguous = sizes.key_strides[1] == 1 && sizes.value_strides[1] == 1;
    sizes.keys == 0 || sizes.queries <= unpacked::MOST_ROWS && is_contiguous
}

/// Fills `result`. There is room in `scores` for one for each key.
pub(super) fn attend(
    isa: InstructionSet,
    sizes: &Sizes,
    head: &Head<'_>,
    scores: &mut [f32],
    result: &mut Matrix<'_>,
) {
    let scores = &mut scores[..sizes.keys];
    dispatch!(isa, simd => for row in 0..result.rows() {
        let (mut factor, result) = (1.0, result.row(row));
        if !scores.is_empty() {
            let query = &head.query[row * sizes.query_strides[0]..][..sizes.depth];
            unpacked::by_columns(simd, query, (head.key, sizes.key_strides[0]), scores);
            let peak = mask(simd, sizes, head, row, scores);
            factor = weigh(simd, sizes, peak, scores);
        }
        unpacked::by_rows(simd, scores, (head.value, sizes.value_strides[0]), result);
        multiply(simd, result, factor);
    });
}

#[inline(always)]
fn multiply<S: Simd>(simd: S, row: &mut [f32], factor: f32) {
    for_each_vector!(S, row.len(), |at, count| {
        write(simd, read(simd, row, at, count) * factor, row, at, count);
    });
}

/// Scales and masks the scores of query number `row`, and returns the largest.
#[inline(always)]
fn mask<S: Simd>(simd: S, sizes: &Sizes, head: &Head<'_>, row: usize, scores: &mut [f32]) -> f32 {
    let ([down, across], scale) = (sizes.mask_strides, sizes.op.scale);
    let mask = head.mask.map_or(&[0.0][..], |mask| &mask[row * down..]);
    // A NaN may be missed here, but then spoils the sum.
    let mut peak = splat(simd, f32::NEG_INFINITY);
    for_each_vector!(S, scores.len(), |at, count| {
        let added = if across == 0 { splat(simd, mask[0]) } else { read(simd, mask, at, count) };
        let score = read(simd, scores, at, count).mul_add(scale, added);
        peak = peak.max(keep_first(simd, score, count, f32::NEG_INFINITY));
        write(simd, score, scores, at, count);
    });
    peak.reduce_max()
}

/// Turns masked scores into weights, but for a factor, which it returns.
#[inline(always)]
fn weigh<S: Simd>(simd: S, sizes: &Sizes, peak: f32, scores: &mut [f32]) -> f32 {
    let mut sum = splat(simd, 0.0);
    for_each_vector!(S, scores.len(), |at, count| {
        let weight = math::exp_of_negative(simd, read(simd, scores, at, count) - peak);
        sum += keep_first(simd, weight, count, 0.0);
        write(simd, weight, scores, at, count);
    });
    let factor = sum.reduce_sum().recip();
    if factor.is_nan() && sizes.op.zero_nan {
        scores.fill(0.0);
        return 1.0;
    }
    factor
}
