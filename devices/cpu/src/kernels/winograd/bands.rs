//! The three phases of one band: mapping its inputs, the products, and mapping back.
#![expect(
    unsafe_code,
    reason = "threads write the bands of one result, and maps skip bounds checks"
)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use stepwell_components::device::Stream;
use stepwell_components::{DType, Result, byte_size};
use stepwell_graph::ops::AxisWindow;

use super::transforms::{combine, input_map, output_map};
use crate::InstructionSet;
use crate::head::Tail;
use crate::matrix::{Matrix, share};
use crate::product::{PackedProduct, Start};
use crate::simd::{
    Floats, Simd, SimdBase, SimdFloat, SimdMask, dispatch, for_each_vector, load, read, splat,
    store, write,
};

pub(super) struct Operands<'a> {
    pub input: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub output: Matrix<'a>,
    pub tail: &'a Tail<'a>,
    /// Whether all the sums so far are.
    pub is_finite: AtomicBool,
}

impl Operands<'_> {
    /// Takes note of `zeros`, to which some sums have been added after multiplying them by 0.
    #[inline(always)]
    pub(super) fn check<S: Simd>(&self, zeros: Floats<S>) {
        if zeros.is_nan().any_true() {
            self.is_finite.store(false, Ordering::Relaxed);
        }
    }
}

/// Some output lines of one image, and some blocks of each.
pub(super) struct Band {
    image: usize,
    lines: Range<usize>,
    blocks: Range<usize>,
}

/// How a convolution is cut into bands.
pub(super) struct Bands<const N: usize, const M: usize> {
    pub isa: InstructionSet,
    pub across: AxisWindow,
    pub along: AxisWindow,
    pub channels: usize,
    pub filters: usize,
    pub band_lines: usize,
    pub band_blocks: usize,
    pub pieces: usize,
    /// The floats of one tile's points, before and after the products.
    pub strides: [usize; 2],
    pub product: PackedProduct,
    /// The number of parts that each phase is split into.
    pub inner: usize,
    /// The number of parts that the points are split into. If it is 1, each product may be split.
    pub point_parts: usize,
    /// The floats of workspace that the products take.
    pub scratch: usize,
}

impl<const N: usize, const M: usize> Bands<N, M> {
    fn line_tiles(&self) -> usize {
        self.band_blocks * self.along.dilation
    }

    /// The blocks of a line that are mapped.
    fn input_blocks(&self) -> usize {
        self.band_blocks + self.pieces - 1
    }

    /// The tiles of the input lines that `lines` output lines read.
    fn input_tiles(&self, lines: usize) -> usize {
        ((lines - 1) * self.across.stride + self.across.span())
            * self.input_blocks()
            * self.along.dilation
    }

    pub(super) fn workspace(&self) -> Result<usize> {
        let before = byte_size(DType::U8, &[self.input_tiles(self.band_lines), self.strides[0]])?;
        Ok(self.scratch + before + self.band_lines * self.line_tiles() * self.strides[1])
    }

    pub(super) fn band(&self, number: usize) -> Band {
        let blocks = self.along.output.div_ceil(M * self.along.dilation);
        let (down, along) =
            (self.across.output.div_ceil(self.band_lines), blocks.div_ceil(self.band_blocks));
        let cut =
            |index: usize, size: usize, total: usize| index * size..total.min((index + 1) * size);
        let lines = cut(number / along % down, self.band_lines, self.across.output);
        Band {
            image: number / along / down,
            lines,
            blocks: cut(number % along, self.band_blocks, blocks),
        }
    }

    pub(super) fn run(
        &self,
        stream: &dyn Stream,
        operands: &Operands<'_>,
        band: &Band,
        workspace: &mut [f32],
    ) {
        let (scratch, workspace) = workspace.split_at_mut(self.scratch);
        let (before, after) =
            workspace.split_at_mut(self.input_tiles(self.band_lines) * self.strides[0]);
        let used = &mut before[..self.input_tiles(band.lines.len()) * self.strides[0]];
        stream.for_each_run(self.inner, used, self.strides[0], |first, tiles| {
            dispatch!(self.isa, simd => self.map_inputs(simd, operands.input, band, first, tiles));
        });

        let rows =
            (band.lines.len() - 1) * self.line_tiles() + band.blocks.len() * self.along.dilation;
        let sums = Matrix::new(after, rows, self.strides[1]);
        stream.for_each_block(self.point_parts, scratch, |part, scratch| {
            for point in share(N, self.point_parts, part) {
                let operands = (&before[point * self.channels..], point, Start::Zero);
                let columns = point * self.filters..(point + 1) * self.filters;
                // SAFETY: each point is in one part, and has columns of its own.
                let result = unsafe { sums.shared_part(0..rows, columns) };
                self.product.run((stream, scratch), operands, result, (&Tail::default(), (0, 0)));
            }
        });

        let batch = Tail::BATCH_FLOATS.div_ceil(M * self.along.dilation * self.filters);
        let (after, batches) = (&*after, band.blocks.len().div_ceil(batch));
        stream.for_each_block::<()>(self.inner, &mut [], |part, _| {
            for index in share(band.lines.len() * batches, self.inner, part) {
                let (line, first) = (index / batches, index % batches * batch);
                let pixel = |block: usize| {
                    self.along.output.min(
                        band.blocks.end.min(band.blocks.start + block) * M * self.along.dilation,
                    )
                };
                let origin =
                    (band.image * self.across.output + band.lines.start + line) * self.along.output;
                let pixels = origin + pixel(first)..origin + pixel(first + batch);
                // SAFETY: bands are disjoint, and each batch of a band is in one part.
                let result =
                    &mut unsafe { operands.output.shared_part(pixels.clone(), 0..self.filters) };
                let (tiles, target) = (
                    &after[(line * self.line_tiles() + first * self.along.dilation)
                        * self.strides[1]..],
                    &mut *result,
                );
                dispatch!(self.isa, simd => self.map_outputs(simd, tiles, operands, target));
                operands.tail.apply(pixels.start, 0, result);
            }
        });
    }

    /// Maps the band's input tiles from number `first` on. Padding reads as zeros.
    #[inline(always)]
    fn map_inputs<S: Simd>(
        &self,
        simd: S,
        input: &[f32],
        band: &Band,
        first: usize,
        tiles: &mut [f32],
    ) {
        let &Self { across, along, channels, .. } = self;
        let (mut line, mut block, mut phase) = (
            first / along.dilation / self.input_blocks(),
            first / along.dilation % self.input_blocks(),
            first % along.dilation,
        );
        for tile in tiles.chunks_exact_mut(self.strides[0]) {
            let y = (band.lines.start * across.stride + line).wrapping_sub(across.before);
            let x = ((band.blocks.start + block) * M * along.dilation + phase)
                .wrapping_sub(along.before);
            let (start, tile) = (
                (band.image * across.input).wrapping_add(y).wrapping_mul(along.input),
                &mut tile[..N * channels],
            );
            let xs: [usize; N] =
                std::array::from_fn(|index| x.wrapping_add(index * along.dilation));
            let present = xs.map(|x| y < across.input && x < along.input);
            if present[0] && present[N - 1] {
                let pixels = &input[(start + x) * channels..][..(xs[N - 1] - x + 1) * channels];
                let pixels = xs.map(|own| pixels.as_ptr().wrapping_add((own - x) * channels));
                // SAFETY: each pixel is in the slice above.
                unsafe { map_tile(simd, pixels, [true; N], tile) };
            } else {
                let pixel = |index: usize| {
                    if present[index] {
                        input[(start + xs[index]) * channels..][..channels].as_ptr()
                    } else {
                        input.as_ptr()
                    }
                };
                // SAFETY: each pixel that is present is a slice of that length.
                unsafe { map_tile(simd, std::array::from_fn(pixel), present, tile) };
            }
            (block, phase) =
                if phase + 1 == along.dilation { (block + 1, 0) } else { (block, phase + 1) };
            (line, block) =
                if block == self.input_blocks() { (line + 1, 0) } else { (line, block) };
        }
    }

    /// Fills the pixels of `result`, which start at a block, from that block's `tiles` on.
    #[inline(always)]
    fn map_outputs<S: Simd>(
        &self,
        simd: S,
        tiles: &[f32],
        operands: &Operands<'_>,
        result: &mut Matrix<'_>,
    ) {
        let (filters, dilation, pixels, map) =
            (self.filters, self.along.dilation, result.rows(), const { output_map::<N, M>() });
        let (mut tiles, mut zeros) = (tiles.chunks_exact(self.strides[1]), splat(simd, 0.0));
        for block in (0..pixels).step_by(M * dilation) {
            for (first, tile) in (block..block + dilation).zip(&mut tiles) {
                for_each_vector!(S, filters, |at, count| {
                    let mut values = [splat(simd, 0.0); N];
                    for (point, value) in values.iter_mut().enumerate() {
                        *value = read(simd, tile, point * filters + at, count);
                    }
                    let bias = if let Some(bias) = operands.bias {
                        read(simd, bias, at, count)
                    } else {
                        splat(simd, 0.0)
                    };
                    let mut all = splat(simd, -0.0);
                    for (index, row) in map.iter().enumerate() {
                        if first + index * dilation < pixels {
                            let sum = combine(simd, row, &values);
                            write(
                                simd,
                                sum + bias,
                                result.row(first + index * dilation),
                                at,
                                count,
                            );
                            all += sum;
                        }
                    }
                    zeros = all.mul_add(0.0, zeros);
                });
            }
        }
        operands.check::<S>(zeros);
    }
}

/// Maps the `pixels` of one tile, with zeros for those that are not `present`.
///
/// # Safety
/// Each pixel that is present has an `N`th of the floats of `tile`.
#[inline(always)]
unsafe fn map_tile<S: Simd, const N: usize>(
    simd: S,
    pixels: [*const f32; N],
    present: [bool; N],
    tile: &mut [f32],
) {
    let (channels, map) = (tile.len() / N, const { input_map::<N>() });
    for_each_vector!(S, channels, |at, count| {
        let mut values = [splat(simd, 0.0); N];
        for (index, value) in values.iter_mut().enumerate() {
            if present[index] {
                // SAFETY: the caller promises `channels` floats.
                *value = unsafe { load(simd, pixels[index].add(at), count) };
            }
        }
        for (point, row) in map.iter().enumerate() {
            // SAFETY: the tile has `channels` floats for each point.
            unsafe {
                store(
                    simd,
                    combine(simd, row, &values),
                    tile.as_mut_ptr().add(point * channels + at),
                    count,
                )
            };
        }
    });
}
