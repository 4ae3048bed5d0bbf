//! The matrix product behind MatMul, convolutions, attention and recurrent layers.
//!
//! The left operand is read where it lies: each row is an offset, and its elements are a list of
//! runs from there, which for a convolution are the taps of its window. The right operand is
//! packed. Each result is one chain of multiply-adds in order of depth, however the work is
//! tiled or threaded, so results do not depend on either.
#![expect(unsafe_code, reason = "threads write interleaved parts of one result")]

mod crossed;
mod packed;
mod packing;
mod stowed;
mod thin;
mod tile;
pub(crate) mod unpacked;
mod varying;

use std::ops::{Range, RangeInclusive};

use smallvec::SmallVec;
use stepwell_components::Dims;
use stepwell_components::device::Stream;
use stepwell_components::kernel::Resize;

pub(crate) use self::packed::{BLOCK, Packed, PackedProduct, Precision, Rows, blocks};
pub(crate) use self::packing::{Axis, Packing, Weights};
pub(crate) use self::stowed::Stowed;
pub(crate) use self::tile::Start;
use self::tile::{Strip, TILE_ROWS};
pub(crate) use self::varying::VaryingProduct;
use crate::InstructionSet;
use crate::head::{Finish, Tail};
use crate::matrix::{Matrix, share};
use crate::nest::Nest;
use crate::simd::Simd;
use crate::simd::arithmetic::dispatch_tile;

/// The most floats of a panel that one pass reads. They stay in the second-level cache while
/// every row of a band goes by, beside the band itself and the next pass's.
const PASS_FLOATS: usize = 80 << 10;

/// The most floats of the left operand in a band of rows, which every panel then reads.
const BAND_FLOATS: usize = 80 << 10;

/// The most rows in a band.
const BAND_ROWS: usize = 43 * TILE_ROWS;

/// The fewest rows for which a thread reads all of the right operand.
const OWN_BAND_ROWS: usize = 48;

/// The rows that are finished together, few enough for the first-level cache.
const STRIP_ROWS: usize = 8 * TILE_ROWS;

/// Packed operands up to this many floats stay in the second-level cache as a whole.
const RESIDENT_FLOATS: usize = 64 << 10;

/// Elements that are contiguous in a row of the left operand, and in depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    /// From the start of the row.
    pub offset: usize,
    /// The depth of the first.
    pub depth: usize,
    pub length: usize,
}

type Runs = SmallVec<Run, 1>;

/// A product of known sizes.
#[derive(Clone)]
pub(crate) struct Product {
    isa: InstructionSet,
    pub packing: Packing,
    /// Its elements are the starts of the rows.
    starts: Nest,
    rows: usize,
    passes: SmallVec<Runs, 1>,
    bands: usize,
    blocks: usize,
}

impl Product {
    /// A product whose rows start at the elements of `starts`, and are made of `runs`.
    pub(crate) fn new(
        isa: InstructionSet,
        packing: Packing,
        starts: Nest,
        runs: impl IntoIterator<Item = Run>,
    ) -> Self {
        let (rows, depth) = (starts.rows() * starts.columns(), packing.depth.length);
        let passes = packing.floats(depth, packing.width).div_ceil(PASS_FLOATS).max(1);
        // Even, so that no pass starts in the middle of a pair of depths.
        let pass_depth = depth.div_ceil(passes).next_multiple_of(2);
        let footprint = depth.min(starts.column_stride(0)).max(1);
        let band = match packing.matrix_length() <= RESIDENT_FLOATS {
            true => STRIP_ROWS,
            false => (BAND_FLOATS / footprint).clamp(STRIP_ROWS, BAND_ROWS),
        };
        let (passes, bands) = (into_passes(runs, pass_depth), rows.div_ceil(band));
        Self { isa, packing, starts, rows, passes, bands, blocks: 1 }
    }

    /// A product whose `rows` are contiguous and `stride` apart.
    pub(crate) fn plain(isa: InstructionSet, packing: Packing, rows: usize, stride: usize) -> Self {
        let starts = Nest::new(&[rows], &[0], &[Dims::from([stride])]);
        Self::new(isa, packing, starts, [Run { offset: 0, depth: 0, length: packing.depth.length }])
    }

    /// The estimated time, from the arithmetic and from reading the right operand once.
    pub(crate) fn nanos(&self) -> usize {
        (self.packing.depth.length * self.packing.padded_columns()).saturating_mul(self.rows.max(4))
            / (7 * self.isa.tile_sizes().0)
    }

    /// Shares the product between the threads. The task runs it `repeats` times.
    pub(crate) fn threaded(mut self, resize: &mut Resize<'_>, repeats: usize) -> Self {
        let bands = self.bands..=self.rows.div_ceil(2 * TILE_ROWS);
        (self.bands, self.blocks) =
            share_parts(resize, self.nanos(), (self.rows, bands), self.panels());
        resize.report(self.nanos().saturating_mul(repeats));
        self
    }

    fn panels(&self) -> usize {
        self.packing.columns.length.div_ceil(self.packing.width)
    }

    /// Computes as many rows of `left x right` as `result` has, and shows each part to `tail`,
    /// which finds the result's first element at `origin`.
    pub(crate) fn run(
        &self,
        stream: &dyn Stream,
        (left, right, start): (&[f32], &[f32], Start<'_>),
        result: Matrix<'_>,
        (tail, origin): (&Tail<'_>, (usize, usize)),
    ) {
        let (columns, panels) = (self.packing.columns.length, self.panels());
        let (rows, parts) = (result.rows(), self.bands * panels);
        assert!(rows <= self.rows);
        stream.for_each_block::<()>(self.blocks, &mut [], |block, _| {
            let (mut starts, mut current_band) =
                (SmallVec::<usize, { BAND_ROWS + TILE_ROWS }>::new(), 0..0);
            let own = share(parts, self.blocks, block);
            for part in own.clone() {
                let band = whole_tiles::<TILE_ROWS>(rows, self.bands, part / panels);
                if band != current_band {
                    starts.resize(band.len(), 0);
                    find_starts(&self.starts, band.clone(), &mut starts);
                    current_band = band.clone();
                }
                let first = part % panels * self.packing.width;
                let span = first..columns.min(first + self.packing.width);
                // SAFETY: each pair of a band and a panel is one part, which one block has.
                let mut piece = unsafe { result.shared_part(band.clone(), span.clone()) };
                let start = start.within(&span);
                let is_cold = part < own.start + panels || right.len() > RESIDENT_FLOATS;
                let panel = Panel { right, first, start, fetch_next: is_cold };
                let origin = (origin.0 + band.start, origin.1 + first);
                self.run_panel(left, &starts[..band.len()], &panel, &mut piece, (tail, origin));
            }
        });
    }

    /// As [`PackedProduct::run_each`], for rows that are all one strip. Where they start is found
    /// once, which matters when each product is tiny.
    fn run_each(
        &self,
        (left, step, right): (&[f32], usize, &[f32]),
        matrices: Range<usize>,
        mut result: Matrix<'_>,
    ) {
        let (columns, rows) = (self.packing.columns.length, result.rows());
        let starts = &mut [0; STRIP_ROWS][..rows];
        find_starts(&self.starts, 0..rows, starts);
        for (index, matrix) in matrices.enumerate() {
            let right = &right[matrix * self.packing.matrix_length()..];
            for first in (0..columns).step_by(self.packing.width) {
                let panel = Panel { right, first, start: Start::Zero, fetch_next: true };
                let span = index * columns + first
                    ..index * columns + columns.min(first + self.packing.width);
                let (part, plain) = (&mut result.part(0..rows, span), (&Tail::default(), (0, 0)));
                self.run_panel(&left[matrix * step..], starts, &panel, part, plain);
            }
        }
    }

    #[inline]
    fn run_panel(
        &self,
        left: &[f32],
        starts: &[usize],
        &Panel { right, first, start, fetch_next }: &Panel<'_>,
        result: &mut Matrix<'_>,
        (tail, (top, column)): (&Tail<'_>, (usize, usize)),
    ) {
        if starts.is_empty() {
            return;
        }
        let (packing, width) = (&self.packing, self.packing.padded_width(first));
        let right = &right[packing.floats(packing.depth.length, first)..];
        let (panel, is_paired) =
            (&right[..packing.floats(packing.depth.length, width)], packing.is_paired);
        let (strips, (finish, tail), plain) =
            (starts.len().div_ceil(STRIP_ROWS), tail.split(), Finish::default());
        for (pass, runs) in self.passes.iter().enumerate() {
            let (begin, end) = runs
                .first()
                .zip(runs.last())
                .map_or((0, 0), |(a, z)| (a.depth, z.depth + z.length));
            let upcoming =
                if fetch_next { &right[packing.floats(end, width)..] } else { &right[..0] };
            let upcoming = &upcoming[..upcoming.len().min(packing.floats(end - begin, width))];
            let start = if pass == 0 { start } else { Start::Existing };
            let is_last = pass + 1 == self.passes.len();
            let finish = if is_last { &finish } else { &plain };
            for index in 0..strips {
                let rows = whole_tiles::<TILE_ROWS>(starts.len(), strips, index);
                let upcoming = &upcoming[share(upcoming.len(), strips, index)];
                let strip = &Strip {
                    left,
                    rows: &starts[rows.clone()],
                    runs,
                    panel,
                    is_paired,
                    start,
                    finish: (finish, (top + rows.start, column)),
                    upcoming,
                };
                let mut part = result.part(rows.clone(), 0..result.columns());
                multiply(self.isa, strip, &mut part);
                if is_last {
                    tail.apply(top + rows.start, column, &mut part);
                }
            }
        }
    }
}

/// One panel of a right operand.
struct Panel<'a> {
    right: &'a [f32],
    /// Its first column.
    first: usize,
    start: Start<'a>,
    /// Whether what follows it is probably not in cache.
    fetch_next: bool,
}

/// The number of bands, out of those allowed, and of blocks, for a product that takes `nanos`.
pub(crate) fn share_parts(
    resize: &mut Resize<'_>,
    nanos: usize,
    (rows, mut bands): (usize, RangeInclusive<usize>),
    panels: usize,
) -> (usize, usize) {
    let (fewest, blocks) = (*bands.start(), resize.split(nanos, panels * bands.end()));
    let workers = resize.workers(blocks);
    // A thread with rows of its own reads what it wrote in the kernel before.
    let own = fewest.next_multiple_of(workers);
    if rows / own.max(1) >= OWN_BAND_ROWS {
        return (own, blocks.min(own * panels).max(1));
    }
    // Thinner bands read the right operand more often, so only imbalance justifies them.
    let is_even =
        |bands: &usize| (bands * panels).is_multiple_of(workers) || bands * panels >= 8 * workers;
    let bands = bands.find(is_even).unwrap_or(fewest);
    (bands, blocks.min(bands * panels).max(1))
}

/// Fills `starts` with the offsets of these `rows`, which are elements of `nest`.
pub(crate) fn find_starts(nest: &Nest, rows: Range<usize>, mut starts: &mut [usize]) {
    let step = nest.column_stride(0);
    nest.for_each_patch(rows, |first, lines, count| {
        let corner = nest.offset(0, first);
        for line in 0..lines {
            let mut next = corner + line * nest.row_stride(0);
            for start in starts.split_off_mut(..count).expect("there is room for each row") {
                (*start, next) = (next, next + step);
            }
        }
    });
}

/// Part `index` of `rows` cut into `parts`, between tiles of `TILE` rows.
fn whole_tiles<const TILE: usize>(rows: usize, parts: usize, index: usize) -> Range<usize> {
    let tiles = share(rows.div_ceil(TILE), parts, index);
    rows.min(tiles.start * TILE)..rows.min(tiles.end * TILE)
}

fn multiply(isa: InstructionSet, strip: &Strip<'_>, result: &mut Matrix<'_>) {
    match strip.is_paired {
        true => dispatch_tile!(isa, simd => tile::multiply::<_, 2>(simd, strip, result)),
        false => dispatch_tile!(isa, simd => tile::multiply::<_, 1>(simd, strip, result)),
    }
}

/// Joins runs that continue each other, and cuts the list into passes of at most `depth`.
fn into_passes(runs: impl IntoIterator<Item = Run>, depth: usize) -> SmallVec<Runs, 1> {
    let (mut passes, mut pass, mut room) = (SmallVec::new(), Runs::new(), depth);
    for mut run in runs {
        while run.length > 0 {
            if room == 0 {
                passes.push(std::mem::take(&mut pass));
                room = depth;
            }
            let length = run.length.min(room);
            match pass.last_mut() {
                Some(last)
                    if (last.offset + last.length, last.depth + last.length)
                        == (run.offset, run.depth) =>
                {
                    last.length += length
                }
                _ => pass.push(Run { length, ..run }),
            }
            run = Run {
                offset: run.offset + length,
                depth: run.depth + length,
                length: run.length - length,
            };
            room -= length;
        }
    }
    passes.push(pass);
    passes
}
