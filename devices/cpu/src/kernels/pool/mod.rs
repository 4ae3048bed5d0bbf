//! Pools. Vectors run along the channels of a channels-last image, and otherwise along its lines.

mod planar;

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Layout, Result, elements};
use stepwell_graph::Backend;
use stepwell_graph::ops::{ArgMaxPool, Pool, Pooling};

use super::window::{Geometry, Placed, require_channels_last};
use crate::InstructionSet;
use crate::head::require_f32;
use crate::nest::channels_last;
use crate::simd::{Floats, Simd, SimdBase, dispatch, for_each_vector, math, read, splat, write};

pub(super) fn register(backend: &mut Backend, isa: InstructionSet) {
    backend
        .add_kernel(move |op: &Pool, request| {
            let op = require_f32(request).map(|()| op.clone())?;
            Ok(KernelMod::from_fn(move |resize| plan(isa, resize, &op)))
        })
        .add_kernel(|op: &ArgMaxPool, request| {
            let op = require_f32(request).map(|()| op.clone())?;
            Ok(KernelMod::from_fn(move |resize| find_largest(resize, &op)))
        });
}

#[inline(always)]
fn identity(pooling: Pooling) -> f32 {
    if pooling == Pooling::Max { f32::NEG_INFINITY } else { 0.0 }
}

#[inline(always)]
fn combine<S: Simd, const MAX: bool>(a: Floats<S>, b: Floats<S>) -> Floats<S> {
    if MAX { math::max::<S>(a, b) } else { a + b }
}

fn plan(isa: InstructionSet, resize: &mut Resize<'_>, op: &Pool) -> Result {
    let (input, shape, pooling) = (resize.input(0), resize.output(0).shape, op.pooling);
    let (geometry, channels) = (Geometry::new(&op.resolve(input.shape)?)?, shape[1]);
    if shape.contains(&0) {
        return Ok(());
    }
    let nanos = (elements(shape) / 32).saturating_mul(geometry.taps());
    if (channels < 8 || input.strides()[1] != 1) && planar::suits(&geometry.0[2]) {
        return planar::launch(isa, resize, pooling, geometry.0, nanos);
    }
    require_channels_last(resize);
    resize.set_layout(0, Layout::packed(shape, &channels_last(shape.len())));
    let blocks = resize.split(nanos, elements(shape) / channels);
    resize.launch(move |io| {
        let (input, geometry) = (io.input::<f32>(0), &geometry);
        io.stream().for_each_run(blocks, io.output::<f32>(), channels, |first, output| {
            dispatch!(isa, simd => {
                let mut window = geometry.window(first);
                for pixel in output.chunks_exact_mut(channels) {
                    match pooling {
                        Pooling::Max => pool::<_, true>(simd, pooling, input, &window, pixel),
                        _ => pool::<_, false>(simd, pooling, input, &window, pixel),
                    }
                    window.advance(1);
                }
            });
        });
        Ok(())
    })
}

#[inline(always)]
fn pool<S: Simd, const MAX: bool>(
    simd: S,
    pooling: Pooling,
    input: &[f32],
    window: &Placed<'_>,
    pixel: &mut [f32],
) {
    /// The vectors that share one walk over the taps.
    const GROUP: usize = 4;
    let (channels, lanes) = (pixel.len(), Floats::<S>::LEN);
    let scale = match pooling {
        Pooling::Max | Pooling::Sum => 1.0,
        _ => (window.count(pooling == Pooling::PaddedMean) as f32).recip(),
    };
    let grouped = channels - channels % (GROUP * lanes);
    for first in (0..grouped).step_by(GROUP * lanes) {
        let mut results = [splat(simd, identity(pooling)); GROUP];
        window.for_each_tap(
            #[inline(always)]
            |source, _| {
                let values = &input[source * channels + first..][..GROUP * lanes];
                for (index, result) in results.iter_mut().enumerate() {
                    *result = combine::<S, MAX>(*result, read(simd, values, index * lanes, lanes));
                }
            },
        );
        for (index, result) in results.into_iter().enumerate() {
            write(simd, result * scale, pixel, first + index * lanes, lanes);
        }
    }
    for_each_vector!(S, channels - grouped, |at, count| {
        let (at, mut result) = (grouped + at, splat(simd, identity(pooling)));
        window.for_each_tap(
            #[inline(always)]
            |source, _| {
                result =
                    combine::<S, MAX>(result, read(simd, input, source * channels + at, count));
            },
        );
        write(simd, result * scale, pixel, at, count);
    });
}

/// Sees each channel as an image of its own.
fn find_largest(resize: &mut Resize<'_>, op: &ArgMaxPool) -> Result {
    let count = elements(resize.output(0).shape);
    let geometry = Geometry::new(&op.pool.resolve(resize.input(0).shape)?)?;
    let blocks = resize.split(count.saturating_mul(geometry.taps()), count);
    let ([depth, height, width], column_major) =
        (geometry.0.map(|window| window.input), op.column_major);
    let number = move |at: usize| {
        let (plane, [z, y, x]) = (
            at / (depth * height * width),
            [at / width / height % depth, at / width % height, at % width],
        );
        ((plane * width + x) * height + y) * depth + z
    };
    resize.launch(move |io| {
        let input = io.input::<f32>(0);
        io.stream().for_each_run(blocks, io.output::<i64>(), 1, |first, output| {
            let mut window = geometry.window(first);
            for result in output {
                let mut best = None::<(usize, f32)>;
                window.for_each_tap(|at, _| {
                    let value = input[at];
                    let beats = |most: f32| value > most || value.is_nan() && !most.is_nan();
                    if best.is_none_or(|(_, most)| beats(most)) {
                        best = Some((at, value));
                    }
                });
                *result =
                    best.map_or(-1, |(at, _)| if column_major { number(at) } else { at } as i64);
                window.advance(1);
            }
        });
        Ok(())
    })
}
