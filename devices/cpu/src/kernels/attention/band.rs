//! Attention for a band of queries, one in each lane of a few vectors.
//!
//! Only the queries and the results are transposed. Keys and values are broadcast from where they
//! lie, and softmax needs no sum across lanes. The keys go by in blocks whose scores stay in the
//! first-level cache; when a block raises a query's peak, its earlier sums are scaled down.
#![expect(unsafe_code, reason = "the inner loop cannot afford a bounds check for each load")]

use std::ops::Range;

use super::{Head, Sizes};
use crate::InstructionSet;
use crate::copy::{copy_rectangle, transpose_floats};
use crate::matrix::Matrix;
use crate::nest::Grid;
use crate::simd::{
    Floats, Select, Simd, SimdBase, SimdFloat, SimdMask, dispatch, load, math, panel_vectors, read,
    splat, write,
};

/// The most keys in a block.
const BLOCK: usize = 120;

/// The floats of workspace that [`attend`] takes.
pub(super) fn workspace(isa: InstructionSet, sizes: &Sizes, width: usize) -> usize {
    let pitch = sizes.queries.next_multiple_of(isa.lanes()).min(isa.panel_width());
    (sizes.depth + sizes.keys.min(BLOCK) + width) * pitch
}

/// Fills `result`, which has at most a panel's width of rows.
pub(super) fn attend(
    isa: InstructionSet,
    sizes: &Sizes,
    head: &Head<'_>,
    workspace: &mut [f32],
    result: &mut Matrix<'_>,
) {
    let (rows, width) = (result.rows(), result.columns());
    let pitch = rows.next_multiple_of(isa.lanes());
    let (queries, rest) = workspace.split_at_mut(sizes.depth * pitch);
    let block = sizes.keys.min(BLOCK);
    let (scores, sums) = rest[..(block + width) * pitch].split_at_mut(block * pitch);
    if rows < pitch {
        // Spare lanes are dropped, but what they hold by chance might be slow to compute with.
        queries.fill(0.0);
        scores.fill(0.0);
    }
    transpose((head.query, sizes.query_strides), queries, [sizes.depth, rows, pitch]);
    let band = &mut Band { sizes, head, rows, queries, scores, sums: &mut *sums };
    match pitch / isa.lanes() {
        1 => dispatch!(isa, simd => band.run::<_, 1>(simd)),
        2 => dispatch!(isa, simd => band.run::<_, 2>(simd)),
        3 => dispatch!(isa, simd => band.run::<_, 3>(simd)),
        _ => dispatch!(isa, simd => band.run::<_, 4>(simd)),
    }
    transpose_floats(isa, (sums, Grid::dense(pitch).transposed()), result);
}

/// Copies `length` elements of each of `rows` to as many lines that are `pitch` apart.
fn transpose(
    (source, [down, across]): (&[f32], [usize; 2]),
    target: &mut [f32],
    [length, rows, pitch]: [usize; 3],
) {
    let from = Grid { first: 0, down: across, across: down };
    copy_rectangle((source, from), (target, Grid::dense(pitch)), length, rows);
}

/// Each of its matrices has a line of vectors for each depth, key or column of the result.
struct Band<'a> {
    sizes: &'a Sizes,
    head: &'a Head<'a>,
    /// The number of queries.
    rows: usize,
    queries: &'a [f32],
    scores: &'a mut [f32],
    sums: &'a mut [f32],
}

type Line<S, const VECTORS: usize> = [Floats<S>; VECTORS];

impl Band<'_> {
    #[inline(always)]
    fn run<S: Simd, const VECTORS: usize>(&mut self, simd: S) {
        // This keeps out code that is never chosen.
        assert!(VECTORS <= panel_vectors(simd));
        let (keys, zero) = (self.sizes.keys, splat(simd, 0.0));
        // A finite start keeps a block that is all masked from making NaN.
        let (mut peaks, mut totals) = ([splat(simd, f32::MIN); VECTORS], [zero; VECTORS]);
        let length = keys.div_ceil(keys.div_ceil(BLOCK)).next_multiple_of(6);
        for first in (0..keys).step_by(length) {
            let (block, mut fading) = (first..keys.min(first + length), peaks);
            self.score(simd, block.clone(), &mut peaks);
            for vector in 0..VECTORS {
                fading[vector] = math::exp_of_negative(simd, fading[vector] - peaks[vector]);
            }
            let mut own = [zero; VECTORS];
            for key in 0..block.len() {
                let mut line = read_line::<S, VECTORS>(simd, self.scores, key);
                for vector in 0..VECTORS {
                    line[vector] = math::exp_of_negative(simd, line[vector] - peaks[vector]);
                    own[vector] += line[vector];
                }
                write_line(simd, line, self.scores, key);
            }
            for vector in 0..VECTORS {
                totals[vector] = totals[vector].mul_add(fading[vector], own[vector]);
            }
            self.mix(simd, block, fading);
        }
        self.divide(simd, totals);
    }

    /// Writes the scaled and masked scores of `block`. The search for `peaks` may miss a NaN, which
    /// then spoils the total.
    #[inline(always)]
    fn score<S: Simd, const VECTORS: usize>(
        &mut self,
        simd: S,
        block: Range<usize>,
        peaks: &mut Line<S, VECTORS>,
    ) {
        let (Sizes { op, key_strides, mask_strides: [down, across], .. }, pitch) =
            (*self.sizes, VECTORS * Floats::<S>::LEN);
        let mask = self.head.mask.map_or(&[0.0][..], |mask| &mask[block.start * across..]);
        if down > 0 {
            transpose((mask, [down, across]), self.scores, [block.len(), self.rows, pitch]);
        }
        let keys = self.head.key.get(block.start * key_strides[0]..).unwrap_or_default();
        let scores = &mut *self.scores;
        multiply::<S, VECTORS>(
            simd,
            (keys, key_strides, block.len()),
            self.queries,
            #[inline(always)]
            |key, mut line| {
                let added = match down {
                    0 => [splat(simd, mask[key * across]); VECTORS],
                    _ => read_line(simd, scores, key),
                };
                for vector in 0..VECTORS {
                    line[vector] = line[vector].mul_add(op.scale, added[vector]);
                    peaks[vector] = peaks[vector].max(line[vector]);
                }
                write_line(simd, line, scores, key);
            },
        );
    }

    /// Adds the weighted values of `block` to the sums of the blocks before it, times `fading`.
    #[inline(always)]
    fn mix<S: Simd, const VECTORS: usize>(
        &mut self,
        simd: S,
        block: Range<usize>,
        fading: Line<S, VECTORS>,
    ) {
        let ([down, across], pitch, sums) =
            (self.sizes.value_strides, VECTORS * Floats::<S>::LEN, &mut *self.sums);
        let values = (&self.head.value[block.start * down..], [across, down], sums.len() / pitch);
        multiply::<S, VECTORS>(
            simd,
            values,
            &self.scores[..block.len() * pitch],
            #[inline(always)]
            |column, mut line| {
                if block.start > 0 {
                    let earlier = read_line::<S, VECTORS>(simd, sums, column);
                    for vector in 0..VECTORS {
                        line[vector] = earlier[vector].mul_add(fading[vector], line[vector]);
                    }
                }
                write_line(simd, line, sums, column);
            },
        );
    }

    #[inline(always)]
    fn divide<S: Simd, const VECTORS: usize>(&mut self, simd: S, totals: Line<S, VECTORS>) {
        let (Sizes { op, keys, value_strides: [down, across], .. }, one) =
            (*self.sizes, splat(simd, 1.0));
        let lanes = Floats::<S>::LEN;
        for (vector, total) in totals.into_iter().enumerate() {
            // The weights of a query that is masked throughout are zeros already.
            let factor =
                one / if op.zero_nan { total.simd_eq(0.0).select(one, total) } else { total };
            let needs_zeros = op.zero_nan && total.is_nan().any_true();
            for (column, line) in self.sums.chunks_exact_mut(VECTORS * lanes).enumerate() {
                let mut sum = read(simd, line, vector * lanes, lanes) * factor;
                if needs_zeros {
                    // Zero weights still pass on a value that is not finite.
                    let terms =
                        (0..keys).map(|key| 0.0 * self.head.value[key * down + column * across]);
                    sum = total.is_nan().select(splat(simd, terms.sum()), sum);
                }
                write(simd, sum, line, vector * lanes, lanes);
            }
        }
    }
}

#[inline(always)]
fn read_line<S: Simd, const VECTORS: usize>(
    simd: S,
    lines: &[f32],
    index: usize,
) -> Line<S, VECTORS> {
    let (lanes, mut line) = (Floats::<S>::LEN, [splat(simd, 0.0); VECTORS]);
    let floats = &lines[index * VECTORS * lanes..][..VECTORS * lanes];
    for (at, vector) in line.iter_mut().enumerate() {
        *vector = read(simd, floats, at * lanes, lanes);
    }
    line
}

#[inline(always)]
fn write_line<S: Simd, const VECTORS: usize>(
    simd: S,
    line: Line<S, VECTORS>,
    lines: &mut [f32],
    index: usize,
) {
    let lanes = Floats::<S>::LEN;
    let floats = &mut lines[index * VECTORS * lanes..][..VECTORS * lanes];
    for (at, vector) in line.into_iter().enumerate() {
        write(simd, vector, floats, at * lanes, lanes);
    }
}

/// Calls `take(row, sums)` for each of the `rows` of `left`, with its product with the `lines`. The
/// strides are from row to row, and then along one. Panics if `left` is too short.
#[inline(always)]
fn multiply<S: Simd, const VECTORS: usize>(
    simd: S,
    (left, [down, across], rows): (&[f32], [usize; 2], usize),
    lines: &[f32],
    mut take: impl FnMut(usize, Line<S, VECTORS>),
) {
    let (lanes, steps) = (Floats::<S>::LEN, lines.len() / (VECTORS * Floats::<S>::LEN));
    let reach = (rows - 1)
        .saturating_mul(down)
        .saturating_add(steps.saturating_sub(1).saturating_mul(across));
    assert!(steps == 0 || reach < left.len());
    let mut top = 0;
    macro_rules! tile {
        ($height:literal) => {{
            // Rows past the last repeat it, and are dropped.
            let starts: [_; $height] = std::array::from_fn(|row| {
                left.as_ptr().wrapping_add((top + row).min(rows - 1) * down)
            });
            let (mut sums, mut line, mut at) =
                ([[splat(simd, 0.0); VECTORS]; $height], lines.as_ptr(), 0);
            for _ in 0..steps {
                // SAFETY: there is a line for each step, and the assert covers each step of each
                // row.
                unsafe {
                    let mut factors = [splat(simd, 0.0); VECTORS];
                    for vector in 0..VECTORS {
                        factors[vector] = load(simd, line.add(vector * lanes), lanes);
                    }
                    for row in 0..$height {
                        let value = splat(simd, *starts[row].add(at));
                        for vector in 0..VECTORS {
                            sums[row][vector] = value.mul_add(factors[vector], sums[row][vector]);
                        }
                    }
                    (line, at) = (line.add(VECTORS * lanes), at + across);
                }
            }
            for row in 0..$height {
                if top + row < rows {
                    take(top + row, sums[row]);
                }
            }
            top += $height;
        }};
    }
    while top < rows {
        // Any even number of rows from 4 on is some tiles of 6 and at most two of 4.
        if matches!(rows - top, 5 | 6 | 9..) { tile!(6) } else { tile!(4) }
    }
}
