//! The innermost loop of an integer product: a few rows times one panel, summed in registers,
//! and scaled and quantised on their way out.
#![expect(unsafe_code, reason = "the inner loop cannot afford a bounds check for each load")]

use super::packing::QUAD;
use crate::InstructionSet;
use crate::matrix::Matrix;
use crate::quantized::tiling::even_runs;
use crate::simd::bytes::{HALVES, PAIRS, Words, dispatch_dot, dot, half_dot, low_bytes, round};
use crate::simd::{Bytes, Floats, Simd, SimdBase, SimdInt, load, panel_vectors, prefetch, store};

/// What each column's sum becomes: `(sum + offset - zero * row's sum) * scale + bias`.
#[derive(Clone, Copy)]
pub(super) struct Columns<'a> {
    pub offsets: &'a [i32],
    pub zeros: &'a [i32],
    pub scales: &'a [f32],
    pub biases: &'a [f32],
}

impl Columns<'_> {
    /// The columns from number `first` on.
    pub(super) fn starting_at(self, first: usize) -> Self {
        let (offsets, zeros) = (&self.offsets[first..], &self.zeros[first..]);
        Self { offsets, zeros, scales: &self.scales[first..], biases: &self.biases[first..] }
    }
}

/// Where the results go, and how far they are taken.
pub(super) enum Sink<'a, 'm> {
    /// The bits of each `i32`, not scaled.
    Sums(&'a mut Matrix<'m>),
    Reals(&'a mut Matrix<'m>),
    /// Rounded within these bounds, and then this zero added.
    Codes(&'a mut Matrix<'m, u8>, [f32; 2], i32),
}

/// Rows of the left operand, times one panel.
pub(super) struct Strip<'a> {
    /// For each of the [`passes`]. Two have its even bytes and its odd ones, each in 16 bits.
    pub left: [&'a [u8]; 2],
    /// Where each row starts in `left`.
    pub rows: &'a [usize],
    /// The sum of each row, less its zeros. There are none if every column's zero is 0.
    pub row_sums: &'a [i32],
    /// Where each run of a row is, from its start.
    pub runs: &'a [usize],
    /// The words in a run.
    pub quads: usize,
    /// From the panel's first word on.
    pub panel: &'a [i32],
    /// As [`Packing::pairs_fit`](super::packing::Packing::pairs_fit).
    pub pairs_fit: bool,
    /// From the panel's first column on, padded to whole vectors.
    pub columns: Columns<'a>,
    /// Memory that will be read next, to fetch while this computes.
    pub upcoming: &'a [i32],
}

/// How often a tile goes over the depth. If it must widen the bytes, it takes half of them at a time,
/// which leaves the most registers for sums.
pub(super) fn passes(isa: InstructionSet, pairs_fit: bool) -> usize {
    dispatch_dot!(isa, pairs_fit, _simd, WAY => passes_with(WAY))
}

const fn passes_with(way: u8) -> usize {
    if way == HALVES { 2 } else { 1 }
}

/// Computes `strip`. Panics if an operand is too short.
pub(super) fn multiply(isa: InstructionSet, strip: &Strip<'_>, sink: &mut Sink<'_, '_>) {
    dispatch_dot!(isa, strip.pairs_fit, simd, WAY => {
        // SAFETY: the constant is the dispatch's.
        unsafe { by_tiles::<_, WAY>(simd, strip, sink) }
    });
}

/// # Safety
/// As for [`dot`].
#[inline(always)]
unsafe fn by_tiles<S: Simd, const WAY: u8>(simd: S, strip: &Strip<'_>, sink: &mut Sink<'_, '_>) {
    let (rows, columns) = match sink {
        Sink::Sums(result) | Sink::Reals(result) => (result.rows(), result.columns()),
        Sink::Codes(result, ..) => (result.rows(), result.columns()),
    };
    let (vectors, steps) = (columns.div_ceil(Floats::<S>::LEN), strip.runs.len() * strip.quads);
    let (width, Columns { offsets, zeros, scales, biases }) =
        (vectors * Floats::<S>::LEN, strip.columns);
    let last = |list: &[usize]| list.iter().copied().max().unwrap_or(0);
    let reach =
        last(strip.rows).saturating_add(last(strip.runs)).saturating_add(strip.quads * QUAD);
    let length = strip.left[0].len().min(strip.left[1].len());
    assert!(steps == 0 || reach <= length && steps <= strip.panel.len() / width);
    assert!(rows == strip.rows.len() && (1..=panel_vectors(simd)).contains(&vectors));
    assert!(offsets.len().min(zeros.len()).min(scales.len()).min(biases.len()) >= width);
    assert!(strip.row_sums.is_empty() || strip.row_sums.len() == rows);

    // Pairs need one more register.
    let tiles = even_runs(rows, if WAY == PAIRS { 5 } else { 6 });
    let all_steps = tiles.len() * passes_with(WAY) * steps;
    let mut ahead = (strip.upcoming.as_ptr(), strip.upcoming.len().div_ceil(all_steps.max(1)));
    for own in tiles {
        macro_rules! by_height {
            ($vectors:literal) => {
                by_height!($vectors: 1 2 3 4 5 6)
            };
            ($vectors:literal: $($height:literal)+) => {
                match own.len() {
                    // SAFETY: the asserts above cover every row, run and column of the strip.
                    $($height if $height < 6 || WAY != PAIRS => unsafe {
                        let sums = tile::<S, WAY, $height, $vectors>(simd, strip, own.start, &mut ahead);
                        finish(simd, sums, strip, own.start, sink);
                    },)+
                    _ => unreachable!(),
                }
            };
        }
        match vectors {
            1 => by_height!(1),
            3 if panel_vectors(simd) > 2 => by_height!(3),
            4 if panel_vectors(simd) > 2 => by_height!(4),
            _ => by_height!(2),
        }
    }
}

/// # Safety
/// A whole vector is readable at `from`.
#[inline(always)]
unsafe fn load_words<S: Simd>(simd: S, from: *const i32) -> Words<S> {
    // SAFETY: the caller promises it.
    unsafe { load(simd, from.cast(), Floats::<S>::LEN) }.bitcast()
}

/// # Safety
/// As for [`dot`]. The strip has `ROWS` rows from `top` on, whose runs lie within its left
/// operand, and its panel and columns are `VECTORS` vectors wide.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn tile<S: Simd, const WAY: u8, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    strip: &Strip<'_>,
    top: usize,
    (upcoming, pace): &mut (*const i32, usize),
) -> [[Words<S>; VECTORS]; ROWS] {
    let (lanes, zero) = (Floats::<S>::LEN, Words::<S>::splat(simd, 0));
    let (mut ahead, pace) = (*upcoming, *pace);
    let (mut weights, starts) = ([zero; VECTORS], &strip.rows[top..][..ROWS]);
    // SAFETY: every access is to the columns, the panel or a run of a row.
    unsafe {
        for vector in 0..VECTORS {
            weights[vector] = load_words(simd, strip.columns.offsets.as_ptr().add(vector * lanes));
        }
        let mut sums = [weights; ROWS];
        if !strip.row_sums.is_empty() {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let zeros = load_words(simd, strip.columns.zeros.as_ptr().add(vector * lanes));
                    sums[row][vector] -= zeros * strip.row_sums[top + row];
                }
            }
        }
        for pass in 0..passes_with(WAY) {
            let mut right = strip.panel.as_ptr();
            for &run in strip.runs {
                let left: [*const i32; ROWS] = std::array::from_fn(|row| {
                    strip.left[pass].as_ptr().wrapping_add(starts[row] + run).cast()
                });
                for step in 0..strip.quads {
                    prefetch(ahead.cast());
                    if VECTORS * lanes > 32 && ROWS <= 4 {
                        prefetch(ahead.wrapping_add(pace / 2).cast());
                    }
                    for vector in 0..VECTORS {
                        weights[vector] = load_words(simd, right.add(vector * lanes));
                    }
                    for row in 0..ROWS {
                        let bytes = Words::<S>::splat(simd, left[row].add(step).read_unaligned());
                        for vector in 0..VECTORS {
                            let (sum, weights) = (sums[row][vector], weights[vector]);
                            sums[row][vector] = match WAY {
                                HALVES => sum + half_dot::<S>(bytes, weights, pass),
                                _ => dot::<S, WAY>(simd, sum, bytes, weights),
                            };
                        }
                    }
                    (right, ahead) = (right.add(VECTORS * lanes), ahead.wrapping_add(pace));
                }
            }
        }
        *upcoming = ahead;
        sums
    }
}

/// # Safety
/// The sink has `ROWS` rows from `top` on, whose columns take exactly `VECTORS` vectors, and the
/// strip's columns are that wide.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn finish<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    mut sums: [[Words<S>; VECTORS]; ROWS],
    strip: &Strip<'_>,
    top: usize,
    sink: &mut Sink<'_, '_>,
) {
    let (lanes, Columns { scales, biases, .. }) = (Floats::<S>::LEN, strip.columns);
    // SAFETY: every access is to the columns or to the sink's rows.
    unsafe {
        if !matches!(sink, Sink::Sums(_)) {
            for vector in 0..VECTORS {
                let scale = load(simd, scales.as_ptr().add(vector * lanes), lanes);
                let bias = load(simd, biases.as_ptr().add(vector * lanes), lanes);
                // Two roundings, as when the operators run one by one.
                for row in 0..ROWS {
                    sums[row][vector] =
                        (sums[row][vector].to_float::<Floats<S>>() * scale + bias).bitcast();
                }
            }
        }
        match sink {
            Sink::Sums(result) | Sink::Reals(result) => {
                let (stride, last) = (result.stride(), result.columns() - (VECTORS - 1) * lanes);
                let first = result.as_mut_ptr().add(top * stride);
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        let count = if vector + 1 == VECTORS { last } else { lanes };
                        store(
                            simd,
                            sums[row][vector].bitcast(),
                            first.add(row * stride + vector * lanes),
                            count,
                        );
                    }
                }
            }
            &mut Sink::Codes(ref mut result, bounds, zero) => {
                let (stride, columns) = (result.stride(), result.columns());
                let mut codes = [S::u8s::splat(simd, 0); ROWS];
                for row in 0..ROWS {
                    let mut rounded = [Words::<S>::splat(simd, 0); 4];
                    for vector in 0..VECTORS {
                        rounded[vector] = round::<S>(sums[row][vector].bitcast(), bounds);
                    }
                    codes[row] = low_bytes::<S>(rounded) + zero as u8;
                }
                let first = result.as_mut_ptr().add(top * stride);
                for row in 0..ROWS {
                    let (from, to) = (codes[row].as_slice().as_ptr(), first.add(row * stride));
                    // With a constant length, the copy is one store.
                    match columns == VECTORS * lanes {
                        true => to.copy_from_nonoverlapping(from, VECTORS * lanes),
                        false => to.copy_from_nonoverlapping(from, columns),
                    }
                }
            }
        }
    }
}
