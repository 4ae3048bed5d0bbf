//! The left operand of a crossed product: rows that are scaled and laid out in thirds.
#![expect(unsafe_code, reason = "a row may be scaled where it was gathered")]

use std::ops::Range;

use smallvec::SmallVec;

use super::{GRAIN_ROWS, MOST_STEPS, balance};
use crate::product::Run;
use crate::simd::{Floats, MAX_LANES, Simd, SimdBase, SimdFloat};
use crate::simd::{for_each_vector, load, read, splat, store, write};

/// The floats of a row: its thirds, then a few numbers. As a constant, it lets one pointer serve
/// a whole tile. As no multiple of a cache line, it makes the rows miss the cache at different steps.
pub(super) const ROW_FLOATS: usize = 3 * MOST_STEPS + MAX_LANES + 2;

/// Where a row has its excess, negated.
pub(super) const EXCESS: usize = 3 * MOST_STEPS;

/// Where a row has the inverse of its scale. That is NaN if it must be multiplied plainly.
pub(super) const INVERSE: usize = EXCESS + 1;

/// The sums of sizes of the rows that can be scaled with no risk of overflow or underflow.
const SCALABLE: Range<f32> = 1e-12..1e12;

/// How large a row's excess may be beside the sum of the sizes of its terms. For noise it is half.
const MOST_EXCESS: f32 = 8.0;

/// The sign of each step's second depth.
pub(super) const SIGNS: [f32; MAX_LANES] =
    [1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1.];

/// Where each row has one slice of the depth.
#[derive(Clone)]
pub(super) struct Thirds {
    pub steps: usize,
    /// The length of the last third, which may lack two depths.
    last: usize,
    /// From the start of a row to the end of what is read of it.
    pub reach: usize,
    /// If the slice is not contiguous, its pieces. Their `depth` is a place in the scaled row.
    pieces: SmallVec<[Run; 1]>,
}

impl Thirds {
    /// The `depths`, of which there are at least four, of a row that is made of `runs`.
    pub(super) fn new(depths: Range<usize>, runs: &[Run]) -> Self {
        let steps = depths.len().div_ceil(3);
        let (mut pieces, mut reach) = (SmallVec::new(), 0);
        for run in runs {
            let within = run.depth.max(depths.start)..depths.end.min(run.depth + run.length);
            let mut depth = within.start;
            while depth < within.end {
                let (third, step) =
                    ((depth - depths.start) / steps, (depth - depths.start) % steps);
                let (offset, length) =
                    (run.offset + depth - run.depth, (steps - step).min(within.end - depth));
                if within != depths {
                    pieces.push(Run { offset, depth: third * MOST_STEPS + step, length });
                }
                (depth, reach) = (depth + length, reach.max(offset + length));
            }
        }
        Self { steps, last: depths.len() - 2 * steps, reach, pieces }
    }

    /// Fills `target` with the rows that begin at `starts`. Panics if `left` is too short.
    #[inline(always)]
    pub(super) fn scale<S: Simd>(
        &self,
        simd: S,
        (left, starts): (&[f32], &[usize]),
        (level, strengths): (u32, &[f32]),
        target: &mut [f32],
    ) {
        let is_gathered = !self.pieces.is_empty();
        let gap = if is_gathered { MOST_STEPS } else { self.steps };
        // Each pass covers several rows, so that one row's sums need not end before the next starts.
        for (starts, target) in
            starts.chunks(GRAIN_ROWS).zip(target.chunks_mut(GRAIN_ROWS * ROW_FLOATS))
        {
            for (&start, row) in starts.iter().zip(target.chunks_exact_mut(ROW_FLOATS)) {
                for piece in &self.pieces {
                    let from = &left[start + piece.offset..][..piece.length];
                    let to = &mut row[piece.depth..][..piece.length];
                    for_each_vector!(S, piece.length, |at, count| {
                        write(simd, read(simd, from, at, count), to, at, count);
                    });
                }
            }
            let source = |start: usize, row: *mut f32| match is_gathered {
                true => row.cast_const(),
                false => left[start..][..self.reach][self.reach - 2 * gap - self.last..].as_ptr(),
            };
            let mut sizes = [[0.0; 4]; GRAIN_ROWS];
            for ((&start, row), sizes) in
                starts.iter().zip(target.chunks_exact_mut(ROW_FLOATS)).zip(&mut sizes)
            {
                // SAFETY: `source` has the three thirds, `gap` apart.
                *sizes =
                    unsafe { self.measure(simd, source(start, row.as_mut_ptr()), gap, strengths) };
            }
            for ((&start, row), [excess, unsigned, total, terms]) in
                starts.iter().zip(target.chunks_exact_mut(ROW_FLOATS)).zip(sizes)
            {
                let (scale, inverse) = balance(unsigned, total, level);
                let is_safe = SCALABLE.contains(&total)
                    && unsigned > 0.0
                    && inverse * (1u64 << (2 * level)) as f32 <= MOST_EXCESS * terms;
                let (scale, inverse) = match total {
                    0.0 => (1.0, 0.0),
                    _ if is_safe => (scale, inverse),
                    _ => (1.0, f32::NAN),
                };
                (row[EXCESS], row[INVERSE]) = (-excess * scale * scale, inverse);
                let row = row.as_mut_ptr();
                let (from, signed) = (source(start, row), read(simd, &SIGNS, 0, MAX_LANES) * scale);
                // SAFETY: as above. Each third of the row has room for whole vectors.
                unsafe {
                    self.for_each_step(
                        simd,
                        (from, gap),
                        #[inline(always)]
                        |at, [x, y, z]| {
                            let lanes = Floats::<S>::LEN;
                            store(simd, x * scale, row.add(at), lanes);
                            store(simd, y * signed, row.add(MOST_STEPS + at), lanes);
                            store(simd, z * scale, row.add(2 * MOST_STEPS + at), lanes);
                        },
                    );
                }
            }
        }
    }

    /// A row's excess, the same without signs, the sum of the sizes of its elements, and that of
    /// its terms with a column that has the `strengths`.
    ///
    /// # Safety
    /// As for [`for_each_step`](Self::for_each_step).
    #[inline(always)]
    unsafe fn measure<S: Simd>(
        &self,
        simd: S,
        from: *const f32,
        gap: usize,
        strengths: &[f32],
    ) -> [f32; 4] {
        let [mut excess, mut unsigned, mut total, mut terms] = [splat(simd, 0.0); 4];
        let (lanes, pitch) = (Floats::<S>::LEN, self.steps.next_multiple_of(MAX_LANES));
        let strengths = strengths[..3 * pitch].as_ptr();
        // SAFETY: the caller's promise. Each third of the strengths has whole vectors.
        unsafe {
            self.for_each_step(
                simd,
                (from, gap),
                #[inline(always)]
                |at, [x, y, z]| {
                    let own = x.abs() * load(simd, strengths.add(at), lanes);
                    let own = y.abs().mul_add(load(simd, strengths.add(pitch + at), lanes), own);
                    terms += z.abs().mul_add(load(simd, strengths.add(2 * pitch + at), lanes), own);
                    excess += x * y;
                    unsigned += (x * y).abs();
                    total += x.abs() + y.abs() + z.abs();
                },
            );
        }
        let signs = read(simd, &SIGNS, 0, MAX_LANES);
        [
            (excess * signs).reduce_sum(),
            unsigned.reduce_sum(),
            total.reduce_sum(),
            terms.reduce_sum(),
        ]
    }

    /// Calls `visit(step, thirds)` for each vector of steps, with zeros past the end.
    ///
    /// # Safety
    /// The three thirds are readable, `gap` apart, from `from` on.
    #[inline(always)]
    unsafe fn for_each_step<S: Simd>(
        &self,
        simd: S,
        (from, gap): (*const f32, usize),
        mut visit: impl FnMut(usize, [Floats<S>; 3]),
    ) {
        let (lanes, mut at) = (Floats::<S>::LEN, 0);
        let [x, y, z] = [from, from.wrapping_add(gap), from.wrapping_add(2 * gap)];
        // SAFETY: each load stops at the end of its third.
        unsafe {
            while at + lanes <= self.last {
                let (x, y, z) = (x.add(at), y.add(at), z.add(at));
                visit(at, [load(simd, x, lanes), load(simd, y, lanes), load(simd, z, lanes)]);
                at += lanes;
            }
            while at < self.steps {
                let (count, last) = (lanes.min(self.steps - at), self.last.saturating_sub(at));
                let (x, y, z) = (x.add(at), y.add(at), z.wrapping_add(at));
                visit(at, [load(simd, x, count), load(simd, y, count), load(simd, z, last)]);
                at += lanes;
            }
        }
    }
}
