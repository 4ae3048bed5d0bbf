//! Convolution with fewer multiplications along one axis, by Winograd's method.
//!
//! A *tile* is `M` outputs of a line, one dilation apart, and the `N` inputs that they read. The
//! inputs of each tile are mapped to `N` points, one product a point sums over channels and over
//! the taps across lines, and the results are mapped back. A *block* is as many tiles as the
//! dilation, which together cover a run of pixels. A *band* of lines and blocks goes through all
//! three phases while it is in cache.
#![expect(
    unsafe_code,
    reason = "threads write the bands of one result, and maps skip bounds checks"
)]

mod transforms;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use stepwell_components::device::{PreparedWeights, SerialStream, Stream};
use stepwell_components::kernel::Resize;
use stepwell_components::{Buffer, DType, Dims, Layout, Result, Tensor, byte_size};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::AxisWindow;

use self::transforms::{combine, filter_map, input_map, output_map};
use crate::InstructionSet;
use crate::head::{Launch, Plan, Tail};
use crate::matrix::{Matrix, share};
use crate::nest::{Nest, channels_last};
use crate::product::{Axis, Packing, Product, Run, Start};
use crate::simd::{
    MAX_LANES, Simd, SimdBase, dispatch, for_each_vector, load, read, splat, store, write,
};

/// With fewer channels, the maps cost what the products save.
const LEAST_CHANNELS: usize = 32;

/// With fewer tiles, reading the larger weights costs that.
const LEAST_TILES: usize = 24;

/// The floats of a band's points, before and after the products, that stay in cache.
const BAND_FLOATS: usize = 48 << 10;

/// Weights of more floats than this come from farther away, so bands grow to read them less often.
const RESIDENT_FLOATS: usize = 96 << 10;

/// The floats that are finished before the tail takes them.
const BATCH_FLOATS: usize = 4096;

/// A convolution's constant weights, which are mapped when a shape first needs that.
pub(super) struct Filter {
    isa: InstructionSet,
    weights: Arc<Tensor>,
    store: Arc<PreparedWeights>,
    mapped: OnceLock<Arc<Buffer>>,
    has_bias: bool,
}

impl Filter {
    pub(super) fn new(isa: InstructionSet, request: &KernelRequest<'_>) -> Option<Self> {
        let (weights, store) = (Arc::clone(request.constants[1]?), Arc::clone(request.weights));
        Some(Self {
            isa,
            weights,
            store,
            mapped: OnceLock::new(),
            has_bias: request.dtypes.len() > 2,
        })
    }

    /// Plans a convolution of one group, if this method pays for it.
    pub(super) fn plan(
        &self,
        resize: &mut Resize<'_>,
        shape: &[usize],
        windows: &[AxisWindow],
    ) -> Result<Option<Plan>> {
        // Axes of size 1 at the end change nothing.
        let used = windows
            .iter()
            .rposition(|window| (window.input, window.output, window.taps) != (1, 1, 1))
            .map_or(0, |last| last + 1);
        let (across, along) = match windows[..used] {
            [along] => (AxisWindow::UNIT, along),
            [across, along] => (across, along),
            _ => return Ok(None),
        };
        match along.taps {
            _ if along.stride != 1 || resize.input(0).shape[1].min(shape[1]) < LEAST_CHANNELS => {
                Ok(None)
            }
            3 => self.plan_tiles::<6, 4>(resize, shape, across, along),
            5 => self.plan_tiles::<8, 4>(resize, shape, across, along),
            7 => self.plan_tiles::<8, 2>(resize, shape, across, along),
            _ => Ok(None),
        }
    }

    fn plan_tiles<const N: usize, const M: usize>(
        &self,
        resize: &mut Resize<'_>,
        shape: &[usize],
        across: AxisWindow,
        along: AxisWindow,
    ) -> Result<Option<Plan>> {
        let (input, blocks) = (resize.input(0).shape, along.output.div_ceil(M * along.dilation));
        let (channels, filters, tiles) = (input[1], shape[1], blocks * along.dilation);
        if tiles * across.output < LEAST_TILES || 5 * N * tiles > 4 * along.taps * along.output {
            return Ok(None);
        }
        resize.require(0, Layout::packed(input, &channels_last(input.len())));
        let depth = Axis::nested((across.taps, 1), (channels, across.taps));
        let packing =
            Packing::new(self.isa, depth, Axis::strided(filters, depth.length)).repeated(N);
        let weights = self.mapped(&packing, N, along.taps)?;

        let wanted = (BAND_FLOATS / (N * (channels + filters)))
            .max(if packing.length() > RESIDENT_FLOATS { 192 } else { 48 });
        let evenly = |count: usize, most: usize| count.div_ceil(count.div_ceil(most.max(1)));
        let least_lines = if across.taps > 1 { 8 } else { 1 };
        let band_blocks =
            evenly(blocks, wanted.max(16 * least_lines) / least_lines / along.dilation);
        let band_lines =
            evenly(across.output, (wanted / (band_blocks * along.dilation)).max(least_lines));
        // The padding keeps the rows of a product in different cache sets.
        let strides =
            [channels, filters].map(|width| (N * width).next_multiple_of(MAX_LANES) + MAX_LANES);
        let line = band_blocks * along.dilation * strides[0];
        let starts = Nest::new(
            &[band_lines, band_blocks * along.dilation],
            &[0, 1],
            &[Dims::from_slice(&[across.stride * line, strides[0]])],
        );
        let runs = (0..across.taps).map(|tap| Run {
            offset: tap * across.dilation * line,
            depth: tap * channels,
            length: channels,
        });
        let mut product = Product::new(self.isa, packing, starts, runs);

        // Threads take whole bands if there are enough, and otherwise share each phase.
        let count = shape[0] * across.output.div_ceil(band_lines) * blocks.div_ceil(band_blocks);
        let split = resize.split(product.nanos().saturating_mul(N * count), usize::MAX);
        let workers = resize.workers(split);
        let (outer, inner) = if count.is_multiple_of(workers) || count >= 4 * workers {
            (split.min(count), 1)
        } else {
            (1, split)
        };
        if inner > 1 {
            product = product.threaded(resize, N * count);
        }
        let (isa, has_bias) = (self.isa, self.has_bias);
        let bands = Bands::<N, M> {
            isa,
            across,
            along,
            channels,
            filters,
            band_lines,
            band_blocks,
            strides,
            product,
            inner,
        };
        let workspace = bands.workspace()? * resize.workers(outer);

        let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
            let (rows, bias) = (output.len() / filters, has_bias.then(|| io.input(2)));
            let (input, weights, output) =
                (io.input(0), bytemuck::cast_slice(&weights), Matrix::new(output, rows, filters));
            let (operands, stream) = (
                Operands { input, weights, bias, output, tail },
                if inner > 1 { io.stream() } else { &SerialStream },
            );
            io.stream().for_each_block(outer, workspace, |block, workspace| {
                share(count, outer, block)
                    .for_each(|band| bands.run(stream, &operands, &bands.band(band), workspace));
            });
        };
        Ok(Some(Plan {
            order: channels_last(shape.len()),
            row_axes: 1,
            workspace,
            run: Box::new(run),
        }))
    }

    /// One packed matrix for each of the `points`.
    fn mapped(&self, packing: &Packing, points: usize, taps: usize) -> Result<Arc<Buffer>> {
        if let Some(mapped) = self.mapped.get() {
            return Ok(Arc::clone(mapped));
        }
        let prepare = || {
            let (filters, mut matrices) = (
                self.weights.as_slice::<f32>()?,
                Tensor::zeros(DType::F32, &[points, packing.depth.length, packing.columns.length])?,
            );
            for (point, matrix) in
                matrices.as_mut_slice::<f32>()?.chunks_exact_mut(filters.len() / taps).enumerate()
            {
                let map = filter_map(point, points, taps);
                for (value, filter) in matrix.iter_mut().zip(filters.chunks_exact(taps)) {
                    *value = filter
                        .iter()
                        .zip(&map)
                        .map(|(&weight, factor)| f64::from(weight) * factor)
                        .sum::<f64>() as f32;
                }
            }
            packing.to_buffer(matrices.as_slice()?)
        };
        let mapped = self.store.get_or_prepare(&self.weights, ("winograd", packing), prepare)?;
        Ok(Arc::clone(self.mapped.get_or_init(|| mapped)))
    }
}

struct Operands<'a> {
    input: &'a [f32],
    weights: &'a [f32],
    bias: Option<&'a [f32]>,
    output: Matrix<'a>,
    tail: &'a Tail<'a>,
}

/// Some output lines of one image, and some blocks of each.
struct Band {
    image: usize,
    lines: Range<usize>,
    blocks: Range<usize>,
}

/// How a convolution is cut into bands.
struct Bands<const N: usize, const M: usize> {
    isa: InstructionSet,
    across: AxisWindow,
    along: AxisWindow,
    channels: usize,
    filters: usize,
    band_lines: usize,
    band_blocks: usize,
    /// The floats of one tile's points, before and after the products.
    strides: [usize; 2],
    product: Product,
    /// The number of parts that each phase is split into.
    inner: usize,
}

impl<const N: usize, const M: usize> Bands<N, M> {
    fn line_tiles(&self) -> usize {
        self.band_blocks * self.along.dilation
    }

    /// The tiles of the input lines that `lines` output lines read.
    fn input_tiles(&self, lines: usize) -> usize {
        ((lines - 1) * self.across.stride + self.across.span()) * self.line_tiles()
    }

    fn workspace(&self) -> Result<usize> {
        let before = byte_size(DType::U8, &[self.input_tiles(self.band_lines), self.strides[0]])?;
        Ok(before + self.band_lines * self.line_tiles() * self.strides[1])
    }

    fn band(&self, number: usize) -> Band {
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

    fn run(
        &self,
        stream: &dyn Stream,
        operands: &Operands<'_>,
        band: &Band,
        workspace: &mut [f32],
    ) {
        let (before, after) =
            workspace.split_at_mut(self.input_tiles(self.band_lines) * self.strides[0]);
        let used = &mut before[..self.input_tiles(band.lines.len()) * self.strides[0]];
        stream.for_each_run(self.inner, used, self.strides[0], |first, tiles| {
            dispatch!(self.isa, simd => self.map_inputs(simd, operands.input, band, first, tiles));
        });

        let rows =
            (band.lines.len() - 1) * self.line_tiles() + band.blocks.len() * self.along.dilation;
        let mut sums = Matrix::new(after, rows, self.strides[1]);
        for point in 0..N {
            // The weights run on to those of the next point, which the product fetches ahead.
            let (left, right) = (
                &before[point * self.channels..],
                &operands.weights[point * self.product.packing.matrix_length()..],
            );
            let result = sums.part(0..rows, point * self.filters..(point + 1) * self.filters);
            self.product.run(
                stream,
                (left, right, Start::Zero),
                result,
                (&Tail::default(), (0, 0)),
            );
        }

        let batch = BATCH_FLOATS.div_ceil(M * self.along.dilation * self.filters);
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
                dispatch!(self.isa, simd => self.map_outputs(simd, tiles, operands.bias, target));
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
            first / self.line_tiles(),
            first % self.line_tiles() / along.dilation,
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
            (line, block) = if block == self.band_blocks { (line + 1, 0) } else { (line, block) };
        }
    }

    /// Fills the pixels of `result`, which start at a block, from that block's `tiles` on.
    #[inline(always)]
    fn map_outputs<S: Simd>(
        &self,
        simd: S,
        tiles: &[f32],
        bias: Option<&[f32]>,
        result: &mut Matrix<'_>,
    ) {
        let (filters, dilation, pixels, map) =
            (self.filters, self.along.dilation, result.rows(), const { output_map::<N, M>() });
        let mut tiles = tiles.chunks_exact(self.strides[1]);
        for block in (0..pixels).step_by(M * dilation) {
            for (first, tile) in (block..block + dilation).zip(&mut tiles) {
                for_each_vector!(S, filters, |at, count| {
                    let mut values = [splat(simd, 0.0); N];
                    for (point, value) in values.iter_mut().enumerate() {
                        *value = read(simd, tile, point * filters + at, count);
                    }
                    let bias = if let Some(bias) = bias {
                        read(simd, bias, at, count)
                    } else {
                        splat(simd, 0.0)
                    };
                    for (index, row) in map.iter().enumerate() {
                        if first + index * dilation < pixels {
                            write(
                                simd,
                                combine(simd, row, &values) + bias,
                                result.row(first + index * dilation),
                                at,
                                count,
                            );
                        }
                    }
                });
            }
        }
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
