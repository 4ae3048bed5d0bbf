//! Convolution with fewer multiplications along one axis, by Winograd's method.
//!
//! A *tile* is `M` outputs of a line, one dilation apart, and the `N` inputs that they read. The
//! inputs of each tile are mapped to `N` points, one product a point sums over channels and over
//! the taps across lines, and the results are mapped back. A *block* is as many tiles as the
//! dilation, which together cover a run of pixels. A *band* of lines and blocks goes through all
//! three phases while it is in cache.

mod bands;
mod transforms;

use std::sync::{Arc, OnceLock};

use stepwell_components::device::{PreparedWeights, SerialStream};
use stepwell_components::kernel::Resize;
use stepwell_components::{Buffer, DType, Dims, Layout, Result, Tensor};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::AxisWindow;

use self::bands::{Bands, Operands};
use self::transforms::filter_map;
use crate::InstructionSet;
use crate::head::{Launch, Plan};
use crate::matrix::{Matrix, share};
use crate::nest::{Nest, channels_last};
use crate::product::{Axis, Packing, Product, Run};
use crate::simd::MAX_LANES;

/// With fewer channels, the maps cost what the products save.
const LEAST_CHANNELS: usize = 32;

/// With fewer tiles, reading the larger weights costs that.
const LEAST_TILES: usize = 24;

/// The floats of a band's points, before and after the products, that stay in cache.
const BAND_FLOATS: usize = 48 << 10;

/// Weights of more floats than this come from farther away, so bands grow to read them less often.
const RESIDENT_FLOATS: usize = 96 << 10;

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
        let saves_a_fifth = 5 * N * tiles <= 4 * along.taps * along.output;
        if tiles * across.output < LEAST_TILES || !saves_a_fifth {
            return Ok(None);
        }
        resize.require(0, Layout::packed(input, &channels_last(input.len())));
        let depth = Axis::nested((across.taps, 1), (channels, across.taps));
        let packing =
            Packing::new(self.isa, depth, Axis::strided(filters, depth.length)).repeated(N);
        let weights = self.mapped(&packing, N, along.taps)?;

        let (band_lines, band_blocks) =
            band_size(N * (channels + filters), packing.length(), (across, along), blocks);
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

/// The lines and the blocks of a band, for tiles of `tile_floats` and lines of `blocks`.
fn band_size(
    tile_floats: usize,
    weight_floats: usize,
    (across, along): (AxisWindow, AxisWindow),
    blocks: usize,
) -> (usize, usize) {
    let least_tiles = if weight_floats > RESIDENT_FLOATS { 192 } else { 48 };
    let tiles = (BAND_FLOATS / tile_floats).max(least_tiles);
    // Bands share input lines, and each maps them again, so a short one repeats much of its work.
    let least_lines = if across.taps > 1 { 8 } else { 1 };
    let evenly = |count: usize, most: usize| count.div_ceil(count.div_ceil(most.max(1)));
    let band_blocks = evenly(blocks, (tiles / least_lines).max(16) / along.dilation);
    let most_lines = (tiles / (band_blocks * along.dilation)).max(least_lines);
    (evenly(across.output, most_lines), band_blocks)
}
