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
                match pooling {
                    Pooling::Max => pool::<_, true>(simd, pooling, (input, channels), geometry.window(first), output),
                    _ => pool::<_, false>(simd, pooling, (input, channels), geometry.window(first), output),
                }
            });
        });
        Ok(())
    })
}

/// Fills `pixels`, starting with that of `window`. One walk over the taps serves several pixels in
/// the middle of a line, and several vectors of one elsewhere.
#[inline(always)]
fn pool<S: Simd, const MAX: bool>(
    simd: S,
    pooling: Pooling,
    input: (&[f32], usize),
    mut window: Placed<'_>,
    mut pixels: &mut [f32],
) {
    const PIXELS: usize = 6;
    const VECTORS: usize = 4;
    let (channels, lanes) = (input.1, Floats::<S>::LEN);
    while !pixels.is_empty() {
        let scale = match pooling {
            Pooling::Max | Pooling::Sum => 1.0,
            _ => (window.count(pooling == Pooling::PaddedMean) as f32).recip(),
        };
        let shift = window.shift_over(PIXELS).filter(|_| pixels.len() >= PIXELS * channels);
        let count = if shift.is_some() { PIXELS } else { 1 };
        let group = pixels.split_off_mut(..count * channels).expect("the pixels are whole");
        let (walk, mut done) = (Walk { input, window: &window, scale }, 0);
        while shift.is_none() && done + VECTORS * lanes <= channels {
            walk.run::<S, MAX, VECTORS>(simd, (done, lanes), [lanes; 2], group);
            done += VECTORS * lanes;
        }
        for_each_vector!(S, channels - done, |at, count| {
            match shift {
                Some(shift) => walk.run::<S, MAX, PIXELS>(
                    simd,
                    (at, count),
                    [shift * channels, channels],
                    group,
                ),
                None => walk.run::<S, MAX, 1>(simd, (done + at, count), [0; 2], group),
            }
        });
        window.advance(count);
    }
}

struct Walk<'a> {
    /// With its channels.
    input: (&'a [f32], usize),
    window: &'a Placed<'a>,
    scale: f32,
}

impl Walk<'_> {
    /// Pools `N` vectors of `count` channels, the first from channel `at` on. They are `gaps` apart
    /// in the input and in `output`.
    #[inline(always)]
    fn run<S: Simd, const MAX: bool, const N: usize>(
        &self,
        simd: S,
        (at, count): (usize, usize),
        gaps: [usize; 2],
        output: &mut [f32],
    ) {
        let (input, channels) = self.input;
        let mut results = [splat(simd, if MAX { f32::NEG_INFINITY } else { 0.0 }); N];
        self.window.for_each_tap(
            #[inline(always)]
            |source, _| {
                for (index, result) in results.iter_mut().enumerate() {
                    let values = read(simd, input, source * channels + at + index * gaps[0], count);
                    *result = combine::<S, MAX>(*result, values);
                }
            },
        );
        for (index, result) in results.into_iter().enumerate() {
            write(simd, result * self.scale, output, at + index * gaps[1], count);
        }
    }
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
