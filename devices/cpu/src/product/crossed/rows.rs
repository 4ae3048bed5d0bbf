//! The left operand of a crossed product: rows that are scaled and laid out in thirds.
#![expect(unsafe_code, reason = "one bounds check serves all the loads of a row")]

use std::ops::Range;

use smallvec::SmallVec;

use super::{GRAIN_ROWS, MOST_STEPS, balance};
use crate::product::Run;
use crate::simd::{Floats, MAX_LANES, Simd, SimdBase, SimdFloat, SimdMask};
use crate::simd::{for_each_vector, load, read, splat, store, write};

/// The floats of a row: its thirds, a few numbers, and room for a list. As a constant, it lets one
/// pointer serve a whole tile. As no multiple of a cache line, it makes the rows miss the cache at
/// different steps.
pub(super) const ROW_FLOATS: usize = LIST + 3 * MOST_STEPS / 2 + MAX_LANES - 1;

/// Where a row has its excess, negated.
pub(super) const EXCESS: usize = 3 * MOST_STEPS;

/// Where a row has the inverse of its scale. That is NaN if the row is listed.
pub(super) const INVERSE: usize = EXCESS + 1;

/// Where a row has its number in the band, as bits.
const NUMBER: usize = INVERSE + 1;

/// Where a listed row has the places of its elements that are not zero, as `u16`. Their number is
/// where the excess would be.
const LIST: usize = NUMBER + 1;

/// The floats in which the pieces of one row are put together.
pub(super) const GATHERED_FLOATS: usize = 3 * MOST_STEPS + MAX_LANES;

/// A row is listed if its depth is at least this many times its elements that are not zero.
const SPARSE: usize = 6;

/// The sums of sizes of the rows that can be scaled with no risk of overflow or underflow.
const SCALABLE: Range<f32> = 1e-12..1e12;

/// How large a row's excess may be beside the sum of the sizes of its terms. For noise it is half.
const MOST_EXCESS: f32 = 8.0;

/// The sign of each step's second depth.
pub(super) const SIGNS: [f32; MAX_LANES] =
    [1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1.];

/// A bit for each lane that is not zero.
#[inline(always)]
fn live_lanes<S: Simd>(vector: Floats<S>) -> u64 {
    (!vector.simd_eq(0.0)).to_bitmask()
}

/// The places of a listed row's elements that are not zero.
#[inline(always)]
pub(super) fn listed_places(row: &[f32]) -> &[u16] {
    &bytemuck::cast_slice(&row[LIST..ROW_FLOATS])[..row[EXCESS] as usize]
}

/// The number in its band of the row that `row` starts with.
#[inline(always)]
pub(super) fn number(row: &[f32]) -> usize {
    row[NUMBER].to_bits() as usize
}

/// A band that is being filled: with crossed rows from its start, in order, so that they make whole
/// tiles, and with listed rows from its end.
pub(super) struct Band<'a> {
    pub free: &'a mut [f32],
    pub placed: u32,
    /// Room for [`GRAIN_ROWS`] rows of [`GATHERED_FLOATS`].
    pub gathered: &'a mut [f32],
}

/// Where each row has one slice of the depth.
#[derive(Clone)]
pub(super) struct Thirds {
    pub steps: usize,
    /// The length of the last third, which may lack two depths.
    last: usize,
    /// From the start of a row to the end of what is read of it.
    pub reach: usize,
    /// If the slice is not contiguous, its pieces. Their `depth` is a place in the gathered row.
    pieces: SmallVec<Run, 1>,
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

    /// Puts up to [`GRAIN_ROWS`] more rows, which begin at `starts`, into `band`. Each pass covers
    /// them all, so that one row's sums need not end before the next starts. Panics if `left` is
    /// too short.
    #[inline(always)]
    pub(super) fn scale<S: Simd>(
        &self,
        simd: S,
        (left, starts): (&[f32], &[usize]),
        (level, strengths): (u32, &[f32]),
        band: &mut Band<'_>,
    ) {
        let (is_gathered, mut sources) = (!self.pieces.is_empty(), [&left[..0]; GRAIN_ROWS]);
        let gap = if is_gathered { MOST_STEPS } else { self.steps };
        let rooms = band.gathered.as_chunks_mut::<GATHERED_FLOATS>().0;
        for ((&start, room), source) in starts.iter().zip(rooms).zip(&mut sources) {
            for piece in &self.pieces {
                let from = &left[start + piece.offset..][..piece.length];
                let to = &mut room[piece.depth..][..piece.length];
                for_each_vector!(S, piece.length, |at, count| {
                    write(simd, read(simd, from, at, count), to, at, count);
                });
            }
            *source = match is_gathered {
                true => room,
                false => &left[start..][..self.reach][self.reach - 2 * gap - self.last..],
            };
        }
        let (sources, mut sizes) = (&sources[..starts.len()], [([0.0; 4], 0); GRAIN_ROWS]);
        for (source, sizes) in sources.iter().zip(&mut sizes) {
            // SAFETY: a source has the three thirds, `gap` apart.
            *sizes = unsafe { self.measure(simd, source.as_ptr(), gap, strengths) };
        }
        for (source, ([excess, unsigned, total, terms], live)) in sources.iter().zip(sizes) {
            let (scale, inverse) = balance(unsigned, total, level);
            let is_crossed = SCALABLE.contains(&total)
                && SPARSE * live > 3 * self.steps
                && inverse * (1u64 << (2 * level)) as f32 <= MOST_EXCESS * terms;
            let (scale, inverse) = if is_crossed { (scale, inverse) } else { (1.0, f32::NAN) };
            let row = match is_crossed {
                true => band.free.split_off_mut(..ROW_FLOATS),
                false => band.free.split_off_mut(band.free.len() - ROW_FLOATS..),
            };
            let row = row.expect("the band has room for each row");
            (row[EXCESS], row[INVERSE]) = (-excess * scale * scale, inverse);
            (row[NUMBER], band.placed) = (f32::from_bits(band.placed), band.placed + 1);
            let (to, signed) = (row.as_mut_ptr(), read(simd, &SIGNS, 0, MAX_LANES) * scale);
            // SAFETY: as above. Each third of the row has room for whole vectors.
            unsafe {
                self.for_each_step(
                    simd,
                    (source.as_ptr(), gap),
                    #[inline(always)]
                    |at, [x, y, z]| {
                        let lanes = Floats::<S>::LEN;
                        store(simd, x * scale, to.add(at), lanes);
                        store(simd, y * signed, to.add(MOST_STEPS + at), lanes);
                        store(simd, z * scale, to.add(2 * MOST_STEPS + at), lanes);
                    },
                );
            }
            if !is_crossed {
                self.list(simd, row);
            }
        }
    }

    /// Lists a row whose thirds are in place, with zeros to the end of their last vectors.
    #[inline(always)]
    fn list<S: Simd>(&self, simd: S, row: &mut [f32]) {
        let (lanes, (values, list)) = (Floats::<S>::LEN, row.split_at_mut(LIST));
        let (places, mut count) = (bytemuck::cast_slice_mut::<_, u16>(list), 0);
        for step in (0..self.steps).step_by(lanes) {
            for first in [step, MOST_STEPS + step, 2 * MOST_STEPS + step] {
                let mut live = live_lanes::<S>(read(simd, values, first, lanes));
                while live != 0 {
                    places[count] = first as u16 + live.trailing_zeros() as u16;
                    (live, count) = (live & (live - 1), count + 1);
                }
            }
        }
        values[EXCESS] = count as f32;
    }

    /// A row's excess, the same without signs, the sum of the sizes of its elements, and that of
    /// its terms with a column that has the `strengths`. Then the number of elements that are not
    /// zero.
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
    ) -> ([f32; 4], usize) {
        let [mut excess, mut unsigned, mut total, mut terms] = [splat(simd, 0.0); 4];
        let (lanes, pitch) = (Floats::<S>::LEN, self.steps.next_multiple_of(MAX_LANES));
        let (strengths, mut live) = (strengths[..3 * pitch].as_ptr(), 0);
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
                    live +=
                        (live_lanes::<S>(x) << 32 | live_lanes::<S>(y) << 16 | live_lanes::<S>(z))
                            .count_ones();
                },
            );
        }
        let signs = read(simd, &SIGNS, 0, MAX_LANES);
        let sums = [
            (excess * signs).reduce_sum(),
            unsigned.reduce_sum(),
            total.reduce_sum(),
            terms.reduce_sum(),
        ];
        (sums, live as usize)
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
