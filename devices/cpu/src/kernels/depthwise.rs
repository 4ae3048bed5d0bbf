//! Windows over each channel alone: depthwise convolution and pooling. Vectors run along the
//! channels.

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Layout, Result, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{Pool, Pooling};

use super::window::{Geometry, Placed, require_channels_last};
use crate::InstructionSet;
use crate::head::{Launch, Plan, require_f32};
use crate::matrix::Matrix;
use crate::nest::channels_last;
use crate::product::{Packing, Weights};
use crate::simd::{
    Floats, Simd, SimdBase, SimdFloat, dispatch, for_each_vector, math, panel_vectors, read, splat,
    write,
};

/// The floats that are computed before the tail takes them.
const BATCH_FLOATS: usize = 4096;

fn split(resize: &mut Resize<'_>, shape: &[usize], geometry: &Geometry) -> usize {
    require_channels_last(resize);
    resize.split(
        (elements(shape) / 32).saturating_mul(geometry.taps()),
        shape[0] * geometry.output_pixels(),
    )
}

pub(super) fn plan(
    isa: InstructionSet,
    resize: &mut Resize<'_>,
    shape: &[usize],
    geometry: Geometry,
    (packing, weights, has_bias): (Packing, Weights, bool),
) -> Plan {
    let (blocks, channels, workspace) =
        (split(resize, shape, &geometry), shape[1], weights.workspace(&packing));
    let batch = BATCH_FLOATS.div_ceil(channels);
    let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
        let weights = weights.get(&packing, io.input(1), &mut &mut *workspace);
        let filter =
            &Filter { input: io.input(0), weights, packing, bias: has_bias.then(|| io.input(2)) };
        io.stream().for_each_run(blocks, output, channels, |first, output| {
            for (first, output) in (first..).step_by(batch).zip(output.chunks_mut(batch * channels)) {
                let (rows, pixels, geometry) = (output.len() / channels, &mut *output, &geometry);
                dispatch!(isa, simd => {
                    for (pixel, window) in pixels.chunks_exact_mut(channels).zip(geometry.windows_from(first)) {
                        filter.apply(simd, &window, pixel);
                    }
                });
                tail.apply(first, 0, &mut Matrix::new(output, rows, channels));
            }
        });
    };
    Plan { order: channels_last(shape.len()), row_axes: 1, workspace, run: Box::new(run) }
}

struct Filter<'a> {
    input: &'a [f32],
    weights: &'a [f32],
    packing: Packing,
    bias: Option<&'a [f32]>,
}

impl Filter<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, window: &Placed<'_>, pixel: &mut [f32]) {
        let (lanes, channels) = (Floats::<S>::LEN, pixel.len());
        let width = panel_vectors(simd) * lanes;
        let whole = channels - channels % width;
        for first in (0..whole).step_by(width) {
            match panel_vectors(simd) {
                4 => self.sum::<S, 4>(simd, window, pixel, (first, 0), lanes),
                _ => self.sum::<S, 2>(simd, window, pixel, (first, 0), lanes),
            }
        }
        for_each_vector!(S, channels - whole, |at, count| {
            self.sum::<S, 1>(simd, window, pixel, (whole, at), count);
        });
    }

    /// Computes `VECTORS` vectors of `count` lanes, `within` the panel that starts at `panel`.
    #[inline(always)]
    fn sum<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        window: &Placed<'_>,
        pixel: &mut [f32],
        (panel, within): (usize, usize),
        count: usize,
    ) {
        let (lanes, channels, first) = (Floats::<S>::LEN, pixel.len(), panel + within);
        let (weights, width) = (
            &self.weights[panel * self.packing.depth.length + within..],
            self.packing.padded_width(panel),
        );
        let mut sums = [splat(simd, 0.0); VECTORS];
        if let Some(bias) = self.bias {
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = read(simd, bias, first + vector * lanes, count);
            }
        }
        window.for_each_tap(
            #[inline(always)]
            |source, tap| {
                let input =
                    &self.input[source * channels + first..][..(VECTORS - 1) * lanes + count];
                let weights = &weights[tap * width..][..VECTORS * lanes];
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = read(simd, input, vector * lanes, count)
                        .mul_add(read(simd, weights, vector * lanes, lanes), *sum);
                }
            },
        );
        for (vector, sum) in sums.into_iter().enumerate() {
            write(simd, sum, pixel, first + vector * lanes, count);
        }
    }
}

pub(super) fn pool_kernel(
    isa: InstructionSet,
    op: &Pool,
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    require_f32(request)?;
    let op = op.clone();
    Ok(KernelMod::from_fn(move |resize| {
        let (shape, pooling) = (resize.output(0).shape, op.pooling);
        let geometry = Geometry::new(&op.resolve(resize.input(0).shape)?)?;
        let (blocks, channels) = (split(resize, shape, &geometry), shape[1]);
        resize.set_layout(0, Layout::packed(shape, &channels_last(shape.len())));
        resize.launch(move |io| {
            let (input, geometry) = (io.input::<f32>(0), &geometry);
            io.stream().for_each_run(blocks, io.output::<f32>(), channels, |first, output| {
                dispatch!(isa, simd => {
                    for (pixel, window) in output.chunks_exact_mut(channels).zip(geometry.windows_from(first)) {
                        pool(simd, pooling, input, &window, pixel);
                    }
                });
            });
            Ok(())
        })
    }))
}

#[inline(always)]
fn pool<S: Simd>(simd: S, pooling: Pooling, input: &[f32], window: &Placed<'_>, pixel: &mut [f32]) {
    let channels = pixel.len();
    let (identity, scale) = match pooling {
        Pooling::Max => (f32::NEG_INFINITY, 1.0),
        _ => (0.0, (window.count(pooling == Pooling::PaddedMean) as f32).recip()),
    };
    for_each_vector!(S, channels, |at, count| {
        let mut result = splat(simd, identity);
        window.for_each_tap(
            #[inline(always)]
            |source, _| {
                let value = read(simd, input, source * channels + at, count);
                result = if pooling == Pooling::Max {
                    math::max::<S>(result, value)
                } else {
                    result + value
                };
            },
        );
        write(simd, result * scale, pixel, at, count);
    });
}
