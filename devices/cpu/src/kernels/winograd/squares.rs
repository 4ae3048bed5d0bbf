//! Winograd's method along both axes of a 3 by 3 filter: a quarter of the multiplications.
//!
//! A *tile* is 4 by 4 outputs and the 6 by 6 inputs that they read. Tiles are numbered through the
//! batch, and a *band* of them goes through all three phases while it is in cache.
#![expect(unsafe_code, reason = "threads write parts of one result, and maps skip bounds checks")]

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use stepwell_components::Result;
use stepwell_components::device::{SerialStream, Stream};
use stepwell_components::kernel::Resize;
use stepwell_graph::ops::AxisWindow;

use super::bands::Operands;
use super::transforms::{combine, filter_map, input_map, output_map};
use super::{Attempt, Filter, images};
use crate::InstructionSet;
use crate::head::{Finish, Launch, Tail};
use crate::matrix::{Matrix, share};
use crate::nest::Nest;
use crate::product::{PackedProduct, Rows, Run};
use crate::simd::{
    Floats, MAX_LANES, Simd, SimdBase, SimdFloat, dispatch, for_each_vector, load, prefetch, read,
    splat, store,
};

/// The inputs and the outputs along one side of a tile.
const N: usize = 6;
const M: usize = 4;

const POINTS: usize = N * N;

/// With fewer tiles in an image, reading four times the weights costs what the products save.
const LEAST_TILES: usize = 16;

/// With fewer channels in or out, the maps cost what the products save.
const LEAST_CHANNELS: [usize; 2] = [12, 5];

/// The most tiles in a band.
const BAND_TILES: usize = 32;

/// With up to this many weights a point, bands of half that size stay in cache beside them all.
const LIGHT_WEIGHTS: usize = 8192;

/// Whether the method applies to these windows, and beats that along one axis.
pub(super) fn suits(channels: [usize; 2], [across, along]: [AxisWindow; 2]) -> bool {
    let is_plain = |window: AxisWindow| (window.taps, window.stride, window.dilation) == (3, 1, 1);
    let lines = across.output.div_ceil(M);
    channels.iter().zip(LEAST_CHANNELS).all(|(&count, least)| count >= least)
        && is_plain(across)
        && is_plain(along)
        && lines * along.output.div_ceil(M) >= LEAST_TILES
        && 4 * N * lines <= 3 * across.taps * across.output
}

pub(super) fn plan(
    filter: &Filter<'_>,
    resize: &mut Resize<'_>,
    shape: &[usize],
    windows: [AxisWindow; 2],
) -> Result<Attempt> {
    let (channels, filters) = (resize.input(0).shape[1], shape[1]);
    let map = |point: usize| {
        let [across, along] = [point / N, point % N].map(|point| filter_map(point, N, 3));
        vec![across.iter().flat_map(|a| along.iter().map(move |b| a * b)).collect()]
    };
    let weights = filter.mapped("squares", [POINTS, channels, 9], Rows::Contiguous, map)?;

    let grid = windows.map(|window| window.output.div_ceil(M));
    let tiles = images(shape, windows) * grid[0] * grid[1];
    let most_tiles = if channels * filters <= LIGHT_WEIGHTS { BAND_TILES / 2 } else { BAND_TILES };
    let nanos = (tiles * POINTS).saturating_mul(
        channels * filters.next_multiple_of(MAX_LANES) / (7 * filter.isa.tile_sizes().0),
    );
    let split = resize.split(nanos, usize::MAX);
    let (fewest, workers) = (tiles.div_ceil(most_tiles), resize.workers(split));
    // Threads take whole bands if there are enough, and otherwise share each phase.
    let even = fewest.next_multiple_of(workers);
    let (bands, outer, inner) = match fewest >= workers || 2 * tiles >= most_tiles * even {
        true => (even.min(tiles), split.min(even).min(tiles), 1),
        false => (fewest, 1, split.min(POINTS)),
    };
    // The padding keeps the rows of a product in different cache sets.
    let strides =
        [channels, filters].map(|width| (POINTS * width).next_multiple_of(MAX_LANES) + MAX_LANES);
    let band_tiles = tiles.div_ceil(bands);
    let starts = Nest::new(&[band_tiles], &[0], &[[strides[0]][..].into()]);
    let product = weights.times(starts, &[Run { offset: 0, depth: 0, length: channels }]);

    let points = band_tiles * (strides[0] + strides[1]);
    let workspace = (points + product.workspace() * resize.workers(inner)) * resize.workers(outer);

    let (isa, has_bias) = (filter.isa, filter.has_bias);
    let squares = Squares { isa, windows, grid, channels, filters, strides, product, inner };
    let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
        let (rows, bias) = (output.len() / filters, has_bias.then(|| io.input(2)));
        let output = Matrix::new(output, rows, filters);
        let operands =
            Operands { input: io.input(0), bias, output, tail, is_finite: AtomicBool::new(true) };
        let stream = if inner > 1 { io.stream() } else { &SerialStream };
        io.stream().for_each_block(outer, workspace, |block, workspace| {
            let (points, scratch) = workspace.split_at_mut(points);
            for band in share(bands, outer, block) {
                squares.run((stream, scratch), &operands, share(tiles, bands, band), points);
            }
        });
        operands.is_finite.into_inner()
    };
    Ok(Attempt { workspace, run: Box::new(run) })
}

struct Squares {
    isa: InstructionSet,
    windows: [AxisWindow; 2],
    /// The tiles down and along an image.
    grid: [usize; 2],
    channels: usize,
    filters: usize,
    /// The floats of one tile's points, before and after the products.
    strides: [usize; 2],
    product: PackedProduct,
    /// The number of parts that each phase is split into.
    inner: usize,
}

impl Squares {
    /// The image of tile `number`, and the line and the column of its first output.
    #[inline(always)]
    fn place(&self, number: usize) -> [usize; 3] {
        let [down, along] = self.grid;
        [number / along / down, number / along % down * M, number % along * M]
    }

    fn run(
        &self,
        (stream, scratch): (&dyn Stream, &mut [f32]),
        operands: &Operands<'_>,
        band: Range<usize>,
        points: &mut [f32],
    ) {
        let (before, after) = points.split_at_mut(band.len() * self.strides[0]);
        stream.for_each_run(self.inner, before, self.strides[0], |first, tiles| {
            let tiles = (band.start + first..).zip(tiles.chunks_exact_mut(self.strides[0]));
            dispatch!(self.isa, simd => for (number, tile) in tiles {
                self.map_input(simd, operands.input, number, tile);
            });
        });

        let sums = Matrix::new(after, band.len(), self.strides[1]);
        stream.for_each_block(self.inner, scratch, |part, scratch| {
            let own = share(POINTS, self.inner, part);
            let columns = own.start * self.filters..own.end * self.filters;
            // SAFETY: each point is in one part, and has columns of its own.
            let result = unsafe { sums.shared_part(0..band.len(), columns) };
            self.product.run_each(scratch, (before, self.channels), own, result);
        });

        let (after, together) = (&*after, Tail::BATCH_FLOATS.div_ceil(M * M * self.filters));
        stream.for_each_block::<()>(self.inner, &mut [], |part, _| {
            let mut tiles = share(band.len(), self.inner, part);
            while !tiles.is_empty() {
                let first = band.start + tiles.start;
                let count = together.min(tiles.len()).min(self.grid[1] - first % self.grid[1]);
                let sums = &after[tiles.start * self.strides[1]..][..count * self.strides[1]];
                self.finish(operands, first, sums);
                tiles.start += count;
            }
        });
    }

    /// Maps the inputs of tile `number` to its points. Padding reads as zeros.
    #[inline(always)]
    fn map_input<S: Simd>(&self, simd: S, input: &[f32], number: usize, tile: &mut [f32]) {
        let Self { windows: [across, along], channels, .. } = *self;
        let ([image, top, left], pitch) = (self.place(number), along.input * channels);
        let (y, x) = (top.wrapping_sub(across.before), left.wrapping_sub(along.before));
        let image = input[image * across.input * pitch..][..across.input * pitch].as_ptr();
        let corner =
            image.wrapping_add(y.wrapping_mul(pitch).wrapping_add(x.wrapping_mul(channels)));
        let is_inside = |line: usize, column: usize| {
            y.wrapping_add(line) < across.input && x.wrapping_add(column) < along.input
        };
        // SAFETY: the pixels that are inside are in the image.
        unsafe {
            match is_inside(0, 0) && is_inside(N - 1, N - 1) {
                true => self.map_pixels(simd, (corner, pitch), |_, _| true, tile),
                false => self.map_pixels(simd, (corner, pitch), is_inside, tile),
            }
        }
    }

    /// # Safety
    /// Of the lines from `corner` on, which are `pitch` apart, each pixel that `is_present` can be read.
    #[inline(always)]
    unsafe fn map_pixels<S: Simd>(
        &self,
        simd: S,
        (corner, pitch): (*const f32, usize),
        is_present: impl Fn(usize, usize) -> bool,
        tile: &mut [f32],
    ) {
        let (channels, map) = (self.channels, const { input_map::<N>() });
        let tile = tile[..POINTS * channels].as_mut_ptr();
        let mut lines = [[std::mem::MaybeUninit::uninit(); N]; N];
        for_each_vector!(S, channels, |at, count| {
            for line in 0..N {
                let mut values = [splat(simd, 0.0); N];
                for (column, value) in values.iter_mut().enumerate() {
                    if is_present(line, column) {
                        let from = corner.wrapping_add(line * pitch + column * channels + at);
                        // SAFETY: the caller's promise.
                        *value = unsafe { load(simd, from, count) };
                    }
                }
                for (mapped, row) in lines.iter_mut().zip(&map) {
                    mapped[line].write(combine(simd, row, &values));
                }
            }
            for (column, values) in lines.iter().enumerate() {
                // SAFETY: the loop above has written all of them.
                let values = unsafe { &*values.as_ptr().cast::<[Floats<S>; N]>() };
                for (line, row) in map.iter().enumerate() {
                    let offset = (line * N + column) * channels + at;
                    // SAFETY: the tile has `channels` floats for each point.
                    unsafe { store(simd, combine(simd, row, values), tile.add(offset), count) };
                }
            }
        });
    }

    /// Maps the `sums` of some tiles of one row of them back, from tile number `first` on.
    fn finish(&self, operands: &Operands<'_>, first: usize, sums: &[f32]) {
        let ([across, along], [image, top, left]) = (self.windows, self.place(first));
        let width = (sums.len() / self.strides[1] * M).min(along.output - left);
        let pixel = |line: usize| (image * across.output + top + line) * along.output + left;
        let height = M.min(across.output - top);
        let (finish, tail) = operands.tail.split();
        let mut lines: [_; M] = std::array::from_fn(|line| {
            let pixels = if line < height { pixel(line)..pixel(line) + width } else { 0..0 };
            // SAFETY: each tile is finished once, and has pixels of its own.
            let part = unsafe { operands.output.shared_part(pixels, 0..self.filters) };
            (finish.over((pixel(line), 0), &part), part)
        });
        let (tiles, target) = (sums.chunks_exact(self.strides[1]).enumerate(), &mut lines);
        dispatch!(self.isa, simd => for (index, tile) in tiles {
            self.map_output(simd, (tile, operands), index * M, target);
        });
        for (line, (_, part)) in lines[..height].iter_mut().enumerate() {
            tail.apply(pixel(line), 0, part);
        }
    }

    /// Fills those pixels of `lines` that one tile has, from number `left` on.
    #[inline(always)]
    fn map_output<S: Simd>(
        &self,
        simd: S,
        (tile, operands): (&[f32], &Operands<'_>),
        left: usize,
        lines: &mut [(Finish<'_>, Matrix<'_>); M],
    ) {
        let (filters, map) = (self.filters, const { output_map::<N, M>() });
        let (tile, mut zeros) = (tile[..POINTS * filters].as_ptr(), splat(simd, 0.0));
        for_each_vector!(S, filters, |at, count| {
            let mut rows = [[splat(simd, 0.0); N]; M];
            for column in 0..N {
                let mut values = [splat(simd, 0.0); N];
                for (line, value) in values.iter_mut().enumerate() {
                    let offset = (line * N + column) * filters + at;
                    prefetch(tile.wrapping_add(self.strides[1] + offset));
                    // SAFETY: the tile has `filters` floats for each point.
                    *value = unsafe { load(simd, tile.add(offset), count) };
                }
                for (values_of_line, row) in rows.iter_mut().zip(&map) {
                    values_of_line[column] = combine(simd, row, &values);
                }
            }
            let bias = if let Some(bias) = operands.bias {
                read(simd, bias, at, count)
            } else {
                splat(simd, 0.0)
            };
            for ((finish, line), values) in lines.iter_mut().zip(&rows) {
                let mut pixels = [[bias]; M];
                for ([pixel], row) in pixels.iter_mut().zip(&map) {
                    *pixel += combine(simd, row, values);
                }
                zeros = (pixels[0][0] + pixels[1][0] + (pixels[2][0] + pixels[3][0]))
                    .mul_add(0.0, zeros);
                let width = line.rows().saturating_sub(left);
                // SAFETY: each pixel of the line has `filters` floats.
                unsafe { finish.store(simd, pixels, (line, (left, at)), (width, [count])) };
            }
        });
        operands.check::<S>(zeros);
    }
}
