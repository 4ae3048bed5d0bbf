//! A product with two thirds of the multiplications, for processors whose adders would stand idle.
//!
//! It rests on Winograd's identity for inner products:
//!
//! ```text
//! a1 b1 + a2 b2 = (a1 + b2) (a2 + b1) - a1 a2 - b1 b2
//! ```
//!
//! The last two terms belong to one row or to one column, so their sums, the *excess*, are found
//! once. The depth is cut into thirds. Each *step* crosses a depth of the first with one of the
//! second, and multiplies one of the third plainly: two additions and two multiply-adds do the
//! work of three multiply-adds.
//!
//! Two things keep the rounding errors as small as the plain product's. Each row and each column
//! is scaled by a power of two, so that both kinds of excess are of the size of the result. And
//! every other depth of the second third changes sign in both operands, so that the excess of
//! positive data does not build up.
//!
//! That is not enough where large elements meet small weights, and so add to the excess but not to
//! the result. So each depth has a *strength*, a low estimate of its weights in any column, and a
//! row is crossed only if its excess is small beside its terms at those strengths. Other rows are
//! *listed*: their elements that are not zero are multiplied plainly. So are rows that are not
//! finite, and sparse ones, for which that is faster. Sparse and uneven weights have little
//! strength, and are not packed this way at all.
#![expect(unsafe_code, reason = "threads write interleaved parts of one result")]

mod fetch;
mod panels;
mod rows;
mod tile;

use std::ops::Range;

use smallvec::SmallVec;
use stepwell_components::device::Stream;
use stepwell_components::kernel::Resize;

use self::fetch::Fetch;
pub(crate) use self::panels::Format;
use self::rows::{Band, GATHERED_FLOATS, ROW_FLOATS, Thirds};
use self::tile::Tiles;
use super::{Precision, Run, Start, find_starts, into_passes, share_parts, whole_tiles};
use crate::InstructionSet;
use crate::head::Tail;
use crate::matrix::{Matrix, share};
use crate::nest::Nest;
use crate::simd::{MAX_LANES, Simd, dispatch};

/// The most steps in a *slice* of the depth. Each slice is a product of its own, added to the last.
const MOST_STEPS: usize = 256;

/// Bands are cut at multiples of this many rows, which is whole tiles on every instruction set.
const GRAIN_ROWS: usize = 8;

/// The most floats in a band of rows, which stays in the second-level cache while panels go by.
const BAND_FLOATS: usize = 104 << 10;

/// The most rows in a band.
const BAND_ROWS: usize = 256;

/// A slice of up to this many floats stays in the second-level cache as a whole. Bands are then
/// short, and it is the next band that is fetched ahead.
const RESIDENT_FLOATS: usize = 80 << 10;

/// The rows in such a band.
const SHORT_BAND_ROWS: usize = 32;

/// The floats of the result that are computed before the tail takes them.
const TAIL_FLOATS: usize = 16 << 10;

/// The power of two that brings the `excess` of a row or a column, summed without signs, to about
/// 4 to the power of `level`, and its inverse. `total` is the sum of the sizes of its elements.
#[inline(always)]
fn balance(excess: f32, total: f32, level: u32) -> (f32, f32) {
    // Where few elements meet, the excess says nothing about the size.
    let least = total * (1.0 / 4096.0);
    let halved = (excess.max(least * least).to_bits() >> 23).div_ceil(2);
    (f32::from_bits((191 + level - halved) << 23), f32::from_bits((63 - level + halved) << 23))
}

/// A crossed product of known sizes.
#[derive(Clone)]
pub(crate) struct CrossedProduct {
    isa: InstructionSet,
    format: Format,
    /// Its elements are the starts of the rows.
    starts: Nest,
    rows: usize,
    slices: SmallVec<Thirds, 1>,
    is_resident: bool,
    bands: usize,
    blocks: usize,
    workers: usize,
}

impl CrossedProduct {
    /// A product whose rows start at the elements of `starts`. The `runs` cover the depth in order.
    pub(crate) fn new(isa: InstructionSet, format: Format, starts: Nest, runs: &[Run]) -> Self {
        let (rows, depth) = (starts.rows() * starts.columns(), format.depths(0).len());
        let is_resident = format.length() <= RESIDENT_FLOATS;
        let band = if is_resident { SHORT_BAND_ROWS } else { (BAND_FLOATS / depth).min(BAND_ROWS) };
        let runs = &into_passes(runs.iter().copied(), usize::MAX)[0];
        let slices =
            (0..format.slices()).map(|slice| Thirds::new(format.depths(slice), runs)).collect();
        let bands = rows.div_ceil(band - band % GRAIN_ROWS);
        Self { isa, format, starts, rows, slices, is_resident, bands, blocks: 1, workers: 1 }
    }

    /// The estimated time, from the arithmetic and from reading the right operand once.
    fn nanos(&self) -> usize {
        (self.format.depth * self.format.columns).saturating_mul(self.rows.max(6))
            / (10 * self.isa.lanes())
    }

    /// Shares the product between the threads. The task runs it `repeats` times.
    pub(crate) fn threaded(mut self, resize: &mut Resize<'_>, repeats: usize) -> Self {
        let bands = self.bands..=self.rows.div_ceil(2 * GRAIN_ROWS);
        (self.bands, self.blocks) =
            share_parts(resize, self.nanos(), (self.rows, bands), self.format.panels());
        self.workers = resize.workers(self.blocks);
        resize.report(self.nanos().saturating_mul(repeats));
        self
    }

    /// The floats of workspace that [`run`](Self::run) takes: for each worker, the number of the
    /// band that it has scaled, room to gather rows, that band, and perhaps a widened panel.
    pub(crate) fn workspace(&self) -> usize {
        let band = GRAIN_ROWS * GATHERED_FLOATS + self.band_rows() * ROW_FLOATS;
        (self.widened_floats() + (MAX_LANES + band).next_multiple_of(MAX_LANES)) * self.workers
    }

    fn band_rows(&self) -> usize {
        whole_tiles::<GRAIN_ROWS>(self.rows, self.bands, 0).len()
    }

    /// The floats of a narrow panel at full width, if enough rows read each to widen it just once.
    fn widened_floats(&self) -> usize {
        let least_rows = match self.format.precision {
            Precision::Full => return 0,
            Precision::Bf16 => 48,
            Precision::F16 => 24,
        };
        let floats = self.format.widened().panel_floats(self.slices[0].steps);
        if self.band_rows() >= least_rows { floats } else { 0 }
    }

    /// As [`Product::run`](super::Product::run).
    pub(crate) fn run(
        &self,
        (stream, workspace): (&dyn Stream, &mut [f32]),
        (left, right, start): (&[f32], &[f32], Start<'_>),
        result: Matrix<'_>,
        (tail, origin): (&Tail<'_>, (usize, usize)),
    ) {
        assert!(result.rows() <= self.rows && result.columns() == self.format.columns);
        let (panels, length) = (self.format.panels(), self.workspace());
        let workspace = &mut workspace[..length];
        for (slice, thirds) in self.slices.iter().enumerate() {
            let (finish, tail) =
                if slice + 1 == self.slices.len() { tail.split() } else { Default::default() };
            let start = if slice == 0 { start } else { Start::Existing };
            let [strengths, right] = self.format.slice(slice).map(|part| &right[part]);
            workspace.chunks_exact_mut(length / self.workers).for_each(|own| own[0] = f32::NAN);
            stream.for_each_block(self.blocks, workspace, |block, own| {
                let (own, widened) = own.split_at_mut(own.len() - self.widened_floats());
                let mut parts = share(self.bands * panels, self.blocks, block);
                while !parts.is_empty() {
                    let (number, first) = (parts.start / panels, parts.start % panels);
                    let last = panels.min(first + parts.len());
                    parts.start += last - first;
                    let rows = whole_tiles::<GRAIN_ROWS>(result.rows(), self.bands, number);
                    if rows.is_empty() {
                        continue;
                    }
                    let (scaled, next_band) =
                        self.scale((left, strengths), thirds, (number, rows.clone()), own);
                    let tiles = Tiles { rows: scaled, steps: thirds.steps, format: &self.format };
                    let mut fetch = match self.is_resident && number > 0 {
                        true => Fetch::of(next_band, (last - first) * tiles.steps_a_panel()),
                        false => tiles.fetch_after(right, first),
                    };
                    let together = (TAIL_FLOATS / (rows.len() * self.format.width)).max(4);
                    for first in (first..last).step_by(together) {
                        let columns = self.format.columns_of(first..last.min(first + together));
                        // SAFETY: each pair of a band and a panel is one part, which one block has.
                        let mut part = unsafe { result.shared_part(rows.clone(), columns.clone()) };
                        let operands = (tiles.panels_from(right, first), start.within(&columns));
                        let corner = (origin.0 + rows.start, origin.1 + columns.start);
                        tiles.multiply(
                            (self.isa, widened),
                            operands,
                            (&mut part, &finish, corner),
                            &mut fetch,
                        );
                        tail.apply(corner.0, corner.1, &mut part);
                    }
                }
            });
        }
    }

    /// The scaled `rows` of band `number`, which a worker's `own` workspace may hold already, and
    /// where the band after them probably reads.
    fn scale<'a>(
        &self,
        (left, strengths): (&[f32], &[f32]),
        thirds: &Thirds,
        (number, rows): (usize, Range<usize>),
        own: &'a mut [f32],
    ) -> (&'a [f32], Range<*const f32>) {
        let ((held, own), level) = (own.split_at_mut(MAX_LANES), self.format.level());
        let (gathered, scaled) = own.split_at_mut(GRAIN_ROWS * GATHERED_FLOATS);
        let (scaled, mut next) = (&mut scaled[..rows.len() * ROW_FLOATS], 0..0);
        if held[0].to_bits() as usize != number {
            held[0] = f32::from_bits(number as u32);
            let band = &mut Band { free: &mut *scaled, placed: 0, gathered };
            for top in rows.clone().step_by(SHORT_BAND_ROWS) {
                let starts = &mut [0; SHORT_BAND_ROWS][..SHORT_BAND_ROWS.min(rows.end - top)];
                find_starts(&self.starts, top..top + starts.len(), starts);
                let (first, last, band) = (starts[0], starts[starts.len() - 1], &mut *band);
                dispatch!(self.isa, simd => for starts in starts.chunks(GRAIN_ROWS) {
                    thirds.scale(simd, (left, starts), (level, strengths), band);
                });
                let end = last + thirds.reach;
                next = end..end + (last + self.starts.column_stride(0)).saturating_sub(first);
            }
        }
        (scaled, left[next.start.min(left.len())..next.end.min(left.len())].as_ptr_range())
    }
}
