//! Convolution with fewer multiplications by Winograd's method: along one axis here, and along
//! two in [`squares`].
//!
//! A *tile* is `M` outputs of a line, one dilation apart, and the `N` inputs that they read. The
//! inputs of each tile are mapped to `N` points, one product a point sums over channels and over
//! the taps across lines, and the results are mapped back. A *block* is as many tiles as the
//! dilation, which together cover a run of pixels. A *band* of lines and blocks goes through all
//! three phases while it is in cache. A long filter is cut into *pieces* of `M` taps, each of which
//! reads the points of the next block.

mod bands;
mod squares;
mod transforms;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use stepwell_components::device::SerialStream;
use stepwell_components::kernel::Resize;
use stepwell_components::{Dims, Result, elements};
use stepwell_graph::ops::AxisWindow;

use self::bands::{Bands, Operands};
use self::transforms::filter_map;
use crate::InstructionSet;
use crate::head::{Launch, Plan};
use crate::matrix::{Matrix, share};
use crate::nest::Nest;
use crate::product::{BLOCK, Packed, Precision, Rows, Run, blocks};
use crate::simd::{MAX_LANES, Simd, dispatch};

/// With fewer channels, the maps cost what the products save.
const LEAST_CHANNELS: usize = 32;

/// Longer filters stay direct, since mapping one takes time with the square of its length.
const MOST_TAPS: usize = 32;

/// With fewer tiles, reading the larger weights costs that.
const LEAST_TILES: usize = 24;

/// The floats of a band's points, before and after the products, that stay in cache.
const BAND_FLOATS: usize = 48 << 10;

/// Weights of more floats than this come from farther away, so bands grow to read them less often.
const RESIDENT_FLOATS: usize = 96 << 10;

/// A way to run a convolution that holds only for finite values: the maps turn an infinity into
/// NaN, and spread either over a whole tile.
pub(super) struct Attempt {
    workspace: usize,
    /// Returns whether every sum was finite.
    run: Box<dyn Fn(Launch<'_>) -> bool + Send + Sync>,
}

impl Attempt {
    /// The plan that runs `direct` whenever this fails.
    pub(super) fn or_else(self, direct: Plan) -> Plan {
        let Self { workspace: own, run: attempt } = self;
        let Plan { order, row_axes, workspace, run: otherwise } = direct;
        let run = move |Launch { io, output, workspace: all, tail }: Launch<'_>| {
            if !attempt(Launch { io, output, workspace: &mut all[..own], tail }) {
                otherwise(Launch { io, output, workspace: &mut all[..workspace], tail });
            }
        };
        Plan { order, row_axes, workspace: workspace.max(own), run: Box::new(run) }
    }
}

/// A convolution's constant weights, which are mapped when a shape first needs that.
pub(super) struct Filter<'a> {
    pub isa: InstructionSet,
    /// As the direct product takes them: each depth is a tap and then a channel.
    pub direct: &'a Packed,
    pub has_bias: bool,
}

impl Filter<'_> {
    /// Plans a convolution of one group on a channels-last input, if this method pays for it.
    pub(super) fn plan(
        &self,
        resize: &mut Resize<'_>,
        shape: &[usize],
        windows: &[AxisWindow],
    ) -> Result<Option<Attempt>> {
        // Axes of size 1 at the end change nothing.
        let used = windows
            .iter()
            .rposition(|window| (window.input, window.output, window.taps) != (1, 1, 1))
            .map_or(0, |last| last + 1);
        // Pointwise ones at the start are like the batch.
        let (across, along) = match windows[..used] {
            [along] => (AxisWindow::UNIT, along),
            [ref outer @ .., across, along] if outer.iter().all(AxisWindow::is_pointwise) => {
                (across, along)
            }
            _ => return Ok(None),
        };
        if squares::suits([resize.input(0).shape[1], shape[1]], [across, along]) {
            return squares::plan(self, resize, shape, [across, along]).map(Some);
        }
        match along.taps {
            _ if along.stride != 1 || resize.input(0).shape[1].min(shape[1]) < LEAST_CHANNELS => {
                Ok(None)
            }
            3 => self.plan_tiles::<6, 4>(resize, shape, across, along),
            5 => self.plan_tiles::<8, 4>(resize, shape, across, along),
            4 | 7..=MOST_TAPS => self.plan_tiles::<7, 4>(resize, shape, across, along),
            _ => Ok(None),
        }
    }

    fn plan_tiles<const N: usize, const M: usize>(
        &self,
        resize: &mut Resize<'_>,
        shape: &[usize],
        across: AxisWindow,
        along: AxisWindow,
    ) -> Result<Option<Attempt>> {
        let (input, blocks) = (resize.input(0).shape, along.output.div_ceil(M * along.dilation));
        let (channels, filters, tiles) = (input[1], shape[1], blocks * along.dilation);
        let pieces = along.taps.div_ceil(N + 1 - M);
        let saves_a_fifth = 5 * N * pieces * tiles <= 4 * along.taps * along.output;
        if tiles * across.output < LEAST_TILES || !saves_a_fifth {
            return Ok(None);
        }
        // Each point has a matrix with a depth for each tap across, each piece and each channel.
        let rows = if across.taps * pieces == 1 { Rows::Contiguous } else { Rows::Gathered };
        let map = |point, piece| {
            let own = filter_map(point, N, N + 1 - M);
            std::iter::repeat_n(0.0, piece * M).chain(own).take(along.taps).collect()
        };
        let maps = |point| (0..pieces).map(|piece| map(point, piece)).collect();
        let weights = self.mapped("lines", [N, channels, along.taps], rows, maps)?;

        let images = images(shape, [across, along]);
        let nanos = (images * across.output * tiles)
            .saturating_mul(elements(&weights.sizes()) / (7 * self.isa.tile_sizes().0));
        let split = resize.split(nanos, usize::MAX);
        let workers = resize.workers(split);
        let (band_lines, band_blocks) = band_size(
            N * (channels + filters),
            elements(&weights.sizes()),
            (across, along),
            blocks,
        );
        // The padding keeps the rows of a product in different cache sets.
        let strides =
            [channels, filters].map(|width| (N * width).next_multiple_of(MAX_LANES) + MAX_LANES);
        let block = along.dilation * strides[0];
        let line = (band_blocks + pieces - 1) * block;
        let starts = Nest::new(
            &[band_lines, band_blocks * along.dilation],
            &[0, 1],
            &[Dims::from([across.stride * line, strides[0]])],
        );
        let runs = (0..across.taps * pieces).map(|index| Run {
            offset: index / pieces * across.dilation * line + index % pieces * block,
            depth: index * channels,
            length: channels,
        });
        let mut product = weights.times(starts, &runs.collect::<Vec<_>>());

        // Threads take whole bands if there are enough, and otherwise share each phase.
        let count = images * across.output.div_ceil(band_lines) * blocks.div_ceil(band_blocks);
        let (outer, inner) = if count.is_multiple_of(workers) || count >= 4 * workers {
            (split.min(count), 1)
        } else {
            (1, split)
        };
        // Few threads take whole points, and so do not each prepare all the rows.
        let point_parts = if inner > 1 && N.is_multiple_of(workers) { N.min(inner) } else { 1 };
        if inner > 1 && point_parts == 1 {
            product = product.threaded(resize, N * count);
        }
        let (isa, has_bias) = (self.isa, self.has_bias);
        let scratch = product.workspace() * resize.workers(point_parts);
        let bands = Bands::<N, M> {
            isa,
            across,
            along,
            channels,
            filters,
            band_lines,
            band_blocks,
            pieces,
            strides,
            product,
            inner,
            point_parts,
            scratch,
        };
        let workspace = bands.workspace()? * resize.workers(outer);

        let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
            let (rows, bias) = (output.len() / filters, has_bias.then(|| io.input(2)));
            let (input, output) = (io.input(0), Matrix::new(output, rows, filters));
            let (operands, stream) = (
                Operands { input, bias, output, tail, is_finite: AtomicBool::new(true) },
                if inner > 1 { io.stream() } else { &SerialStream },
            );
            io.stream().for_each_block(outer, workspace, |block, workspace| {
                share(count, outer, block)
                    .for_each(|band| bands.run(stream, &operands, &bands.band(band), workspace));
            });
            operands.is_finite.into_inner()
        };
        Ok(Some(Attempt { workspace, run: Box::new(run) }))
    }

    /// The weights called `name`, with one matrix for each of the `points`. Each of `maps(point)`
    /// turns each run of `taps` into `channels` depths, and has a factor for each of its first
    /// taps.
    fn mapped(
        &self,
        name: &'static str,
        [points, channels, taps]: [usize; 3],
        rows: Rows,
        maps: impl Fn(usize) -> Vec<Vec<f64>>,
    ) -> Result<Arc<Packed>> {
        let [_, depth, filters] = self.direct.sizes();
        self.direct.derived(name, || {
            let mut direct = vec![0.0; depth * filters.next_multiple_of(BLOCK)];
            for (columns, block) in blocks(filters).zip(direct.chunks_mut(depth * BLOCK)) {
                self.direct.unpack((0, columns), (block, BLOCK));
            }
            let maps: Vec<_> = (0..points).map(maps).collect();
            let fill = |point: usize, columns: Range<usize>, block: &mut [f32]| {
                let runs = direct[columns.start * depth..].as_chunks().0.chunks(taps * channels);
                let sources = runs.flat_map(|run| maps[point].iter().map(move |map| (run, map)));
                for (mapped, (run, map)) in
                    block.as_chunks_mut().0.chunks_mut(channels).zip(sources)
                {
                    dispatch!(self.isa, simd => map_filters(simd, run, map, mapped));
                }
            };
            let sizes = [points, depth / taps * maps[0].len(), filters];
            Packed::new(self.isa, sizes, (rows, Precision::Full), fill)
        })
    }
}

/// The images in a result of `shape`, each of which these windows sweep.
fn images(shape: &[usize], [across, along]: [AxisWindow; 2]) -> usize {
    elements(shape) / (shape[1] * across.output * along.output)
}

/// Sums in `f64`, so that each mapped weight is rounded once.
#[inline(always)]
fn map_filters<S: Simd>(_: S, direct: &[[f32; BLOCK]], map: &[f64], mapped: &mut [[f32; BLOCK]]) {
    let channels = mapped.len();
    for (channel, row) in mapped.iter_mut().enumerate() {
        let mut sums = [0.0; BLOCK];
        for (tap, &factor) in map.iter().enumerate() {
            if factor != 0.0 {
                for (sum, &weight) in sums.iter_mut().zip(&direct[tap * channels + channel]) {
                    *sum += f64::from(weight) * factor;
                }
            }
        }
        for (value, sum) in row.iter_mut().zip(&sums) {
            *value = *sum as f32;
        }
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
