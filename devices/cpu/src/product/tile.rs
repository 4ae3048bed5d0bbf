//! The innermost loop of every product: a few rows times one panel, summed in registers.
#![expect(unsafe_code, reason = "the inner loop cannot afford a bounds check for each load")]

use std::ops::Range;

use super::Run;
use crate::head::Finish;
use crate::matrix::Matrix;
use crate::simd::arithmetic::Arithmetic;
use crate::simd::prefetch;

/// The most rows in a tile. With a panel's vectors, their sums fill the registers.
pub(super) const TILE_ROWS: usize = 6;

/// The same for a panel of one vector, whose sums must be many to hide each other's latency.
const NARROW_TILE_ROWS: usize = 8;

/// What the sums start from.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    Zero,
    /// One value for each column.
    Bias(&'a [f32]),
    /// What the result holds now.
    Existing,
}

impl Start<'_> {
    /// Starts the `sums` of a row that holds `existing`.
    #[inline]
    pub(super) fn fill(self, sums: &mut [f32], existing: &[f32]) {
        match self {
            Self::Zero => sums.fill(0.0),
            Self::Bias(bias) => sums.copy_from_slice(bias),
            Self::Existing => sums.copy_from_slice(existing),
        }
    }

    /// The same for some of the columns.
    #[inline]
    pub(super) fn within(self, columns: &Range<usize>) -> Self {
        if let Self::Bias(bias) = self { Self::Bias(&bias[columns.clone()]) } else { self }
    }
}

/// Rows of the left operand, times one panel, over part of the depth.
pub(super) struct Strip<'a> {
    pub left: &'a [f32],
    /// Where each row starts in `left`.
    pub rows: &'a [usize],
    pub runs: &'a [Run],
    /// The panel: for each depth, its columns padded to whole vectors.
    pub panel: &'a [f32],
    /// Whether each float of the panel holds two depths. Runs then start and end at even ones.
    pub is_paired: bool,
    pub start: Start<'a>,
    /// With the row and the column of the whole result that the strip starts at.
    pub finish: (&'a Finish<'a>, (usize, usize)),
    /// Memory that will be read next, to fetch while this computes.
    pub upcoming: &'a [f32],
}

/// Computes `strip`, whose panel has `DEPTHS` depths a float, into `result`. Panics if an operand
/// is too short.
#[inline(always)]
pub(super) fn multiply<S: Arithmetic, const DEPTHS: usize>(
    simd: S,
    strip: &Strip<'_>,
    result: &mut Matrix<'_>,
) {
    let (lanes, columns) = (S::LANES, result.columns());
    let vectors = columns.div_ceil(lanes);
    let last_row = strip.rows.iter().copied().max().unwrap_or(0);
    let (mut depth, fits) = (0, |offset: usize, length: usize, limit: usize| {
        offset <= limit && length <= limit - offset
    });
    for run in strip.runs {
        assert!(fits(last_row.saturating_add(run.offset), run.length, strip.left.len()));
        assert!(fits(run.depth, run.length, strip.panel.len() / (vectors * lanes) * DEPTHS));
        depth += run.length / DEPTHS;
    }
    assert!(strip.rows.len() == result.rows() && (1..=simd.panel_vectors()).contains(&vectors));
    assert!(!matches!(strip.start, Start::Bias(bias) if bias.len() < columns));

    let finish = &strip.finish.0.over(strip.finish.1, result);
    let tiles = match vectors {
        1 => strip.rows.len().div_ceil(NARROW_TILE_ROWS),
        _ => strip.rows.len().div_ceil(TILE_ROWS),
    };
    // Each step of each tile fetches its share of what comes next.
    let pace = strip.upcoming.len().div_ceil((tiles * depth).max(1));
    let mut ahead = (strip.upcoming.as_ptr(), pace);
    let (each, extra) = (strip.rows.len() / tiles, strip.rows.len() % tiles);
    let mut top = 0;
    for index in 0..tiles {
        let height = each + usize::from(index < extra);
        let rows = &strip.rows[top..][..height];
        macro_rules! by_height {
            ($vectors:literal: $($height:literal)+) => {
                match height {
                    // SAFETY: the asserts above cover every row, run and column of the strip.
                    $($height => unsafe {
                        tile::<S, $height, $vectors, DEPTHS>(simd, (strip, finish), rows, (result, top), &mut ahead)
                    },)+
                    _ => unreachable!(),
                }
            };
        }
        match vectors {
            1 => by_height!(1: 1 2 3 4 5 6 7 8),
            3 if simd.panel_vectors() > 2 => by_height!(3: 1 2 3 4 5 6),
            4 if simd.panel_vectors() > 2 => by_height!(4: 1 2 3 4 5 6),
            _ => by_height!(2: 1 2 3 4 5 6),
        }
        top += height;
    }
}

/// # Safety
/// `finish` is over `result`, which has `ROWS` rows from `top` on, whose columns take exactly
/// `VECTORS` vectors. Every run lies within the panel, and within `strip.left` from each of `rows`.
/// A bias has a value for each column.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn tile<S: Arithmetic, const ROWS: usize, const VECTORS: usize, const DEPTHS: usize>(
    simd: S,
    (strip, finish): (&Strip<'_>, &Finish<'_>),
    rows: &[usize],
    (result, top): (&mut Matrix<'_>, usize),
    (upcoming, pace): &mut (*const f32, usize),
) {
    let (lanes, stride) = (S::LANES, result.stride());
    let first = result.as_mut_ptr().wrapping_add(top * stride);
    finish.fetch::<S, ROWS, VECTORS>((result, (top, 0)));
    let last_count = result.columns() - (VECTORS - 1) * lanes;
    let count = |vector: usize| if vector + 1 == VECTORS { last_count } else { lanes };
    let (mut ahead, pace) = (*upcoming, *pace);
    let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
    // SAFETY: every access is to the result, the bias, the panel or a run of a row.
    unsafe {
        let initial = match strip.start {
            Start::Zero => None,
            Start::Bias(bias) => Some((bias.as_ptr(), 0)),
            Start::Existing => Some((first.cast_const(), stride)),
        };
        if let Some((from, stride)) = initial {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] =
                        simd.load(from.add(row * stride + vector * lanes), count(vector));
                }
            }
        }
        for run in strip.runs {
            let left: [*const f32; ROWS] =
                std::array::from_fn(|row| strip.left.as_ptr().add(rows[row] + run.offset));
            let mut right = strip.panel.as_ptr().add(run.depth / DEPTHS * VECTORS * lanes);
            for step in 0..run.length / DEPTHS {
                prefetch(ahead);
                if VECTORS * lanes > 32 {
                    prefetch(ahead.wrapping_add(pace / 2));
                }
                if ROWS <= 2 && VECTORS * lanes > 32 {
                    prefetch(ahead.wrapping_add(pace / 4));
                    prefetch(ahead.wrapping_add(pace / 4 * 3));
                }
                for half in 0..DEPTHS {
                    let mut weights = [simd.splat(0.0); VECTORS];
                    for vector in 0..VECTORS {
                        let stored = simd.load(right.add(vector * lanes), lanes);
                        weights[vector] =
                            if DEPTHS == 1 { stored } else { simd.unpair(stored)[half] };
                    }
                    for row in 0..ROWS {
                        let factor = simd.splat(*left[row].add(step * DEPTHS + half));
                        for vector in 0..VECTORS {
                            sums[row][vector] =
                                simd.mul_add(factor, weights[vector], sums[row][vector]);
                        }
                    }
                }
                (right, ahead) = (right.add(VECTORS * lanes), ahead.wrapping_add(pace));
            }
        }
        finish.store(simd, sums, (result, (top, 0)), (ROWS, std::array::from_fn(count)));
    }
    *upcoming = ahead;
}
