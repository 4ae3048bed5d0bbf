//! Windows over each channel alone: depthwise convolution. Vectors run along the channels.
#![expect(unsafe_code, reason = "one bounds check serves all the loads of a tile")]

pub(super) mod planar;

use std::ops::Range;

use stepwell_components::elements;
use stepwell_components::kernel::Resize;
use stepwell_graph::ops::AxisWindow;

use super::window::{Geometry, require_channels_last, taps_on_input};
use crate::InstructionSet;
use crate::head::{Finish, Launch, Plan, Tail};
use crate::matrix::Matrix;
use crate::nest::channels_last;
use crate::product::{Packing, Weights};
use crate::simd::{
    Floats, Simd, SimdBase, accumulate, dispatch, for_each_vector, is_portable, load,
    panel_vectors, read, splat,
};

/// The pixels of a line that are summed together. They share the weights, and their windows
/// overlap.
const TILE: usize = 8;

pub(super) fn plan(
    isa: InstructionSet,
    resize: &mut Resize<'_>,
    shape: &[usize],
    Geometry(mut windows): Geometry,
    (packing, weights, has_bias): (Packing, Weights, bool),
) -> Plan {
    require_channels_last(resize);
    let (channels, workspace) = (shape[1], weights.workspace(&packing));
    let traffic = (elements(resize.input(0).shape) + elements(shape)) / 16;
    let nanos = (elements(shape) / 64).saturating_mul(packing.depth.length).saturating_add(traffic);
    let blocks = resize.split(nanos, elements(shape) / channels / TILE);
    // Tiles run along the last axis that is more than one pixel.
    for _ in 0..2 {
        if let AxisWindow { input: 1, output: 1, taps: 1, before: 0, .. } = windows[2] {
            windows.rotate_right(1);
        }
    }
    let along = windows[2];
    let sweep = match (along.dilation, along.stride) {
        _ if isa.is_portable() => sweep::<1, 1>,
        (1, 1) if along.taps.is_multiple_of(7) => sweep::<7, 1>,
        (1, 1) if along.taps.is_multiple_of(5) => sweep::<5, 1>,
        (1, 1) if along.taps.is_multiple_of(3) => sweep::<3, 1>,
        (1, 2) if along.taps.is_multiple_of(5) => sweep::<5, 2>,
        (1, 2) if along.taps.is_multiple_of(3) => sweep::<3, 2>,
        _ => sweep::<1, 1>,
    };
    // Batches are whole lines if those are short, and else whole tiles.
    let unit = if along.output * channels <= Tail::BATCH_FLOATS { along.output } else { TILE };
    let batch = (Tail::BATCH_FLOATS / channels / unit).max(1) * unit;
    let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
        let weights = weights.get(&packing, io.input(1), &mut &mut *workspace);
        let bias = has_bias.then(|| io.input(2));
        let (finish, tail) = tail.split();
        let filter = &Filter { input: io.input(0), weights, packing, bias, windows, finish };
        io.stream().for_each_run(blocks, output, channels, |mut first, mut output| {
            while !output.is_empty() {
                let in_line = if unit == along.output { batch } else { along.output };
                let rows = batch.min(in_line - first % along.output).min(output.len() / channels);
                let pixels = output.split_off_mut(..rows * channels).expect("the rows fit");
                sweep(isa, filter, first, pixels);
                tail.apply(first, 0, &mut Matrix::new(pixels, rows, channels));
                first += rows;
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
    /// Along depth, height and width.
    windows: [AxisWindow; 3],
    finish: Finish<'a>,
}

/// A line of the output, by its image and its position along depth and height.
struct Line {
    image: usize,
    position: [usize; 2],
    /// The taps of those two axes that fall on the input.
    inside: [Range<usize>; 2],
}

/// Fills `pixels`, the first of which is number `first` of the batch. The taps of a line are taken
/// `TAPS` at a time. If that is more than 1, they are adjacent and the stride is `STRIDE`.
fn sweep<const TAPS: usize, const STRIDE: usize>(
    isa: InstructionSet,
    filter: &Filter<'_>,
    mut first: usize,
    mut pixels: &mut [f32],
) {
    let (channels, [depth, height, along]) = (filter.packing.columns.length, filter.windows);
    dispatch!(isa, simd => while !pixels.is_empty() {
        // This keeps out code that is never chosen.
        assert!(TAPS == 1 || !is_portable(simd));
        let (number, left) = (first / along.output, first % along.output);
        let position = [number / height.output % depth.output, number % height.output];
        let inside = [taps_on_input(&depth, position[0]), taps_on_input(&height, position[1])];
        let line = Line { image: number / height.output / depth.output, position, inside };
        let count = (along.output - left).min(pixels.len() / channels);
        let part = pixels.split_off_mut(..count * channels).expect("the pixels are whole");
        for (index, tile) in part.chunks_mut(TILE * channels).enumerate() {
            let (left, width) = (left + index * TILE, TILE.min(count - index * TILE));
            let (tile, number) = (Matrix::new(tile, width, channels), first + index * TILE);
            filter.tile::<_, TAPS, STRIDE>(simd, (&line, left), (tile, number));
        }
        first += count;
    });
}

impl Filter<'_> {
    /// Fills `tile` with the pixels of `line` from `x` on, the first of which is number `first`.
    #[inline(always)]
    fn tile<S: Simd, const TAPS: usize, const STRIDE: usize>(
        &self,
        simd: S,
        (line, x): (&Line, usize),
        (mut tile, first): (Matrix<'_>, usize),
    ) {
        let (channels, [depth, height, along]) = (self.packing.columns.length, self.windows);
        let (panel_width, taps) =
            (panel_vectors(simd) * Floats::<S>::LEN, self.packing.depth.length);
        let (line_floats, step) =
            (along.input * channels, if TAPS == 1 { along.stride } else { 1 });
        let image_floats = depth.input * height.input * line_floats;
        let image = self.input[line.image * image_floats..][..image_floats].as_ptr();
        assert!(self.weights.len() >= self.packing.length() && self.packing.width == panel_width);
        assert!(tile.columns() == channels && along.taps.is_multiple_of(TAPS));
        assert!(taps == depth.taps * height.taps * along.taps);
        let source = |axis: usize, tap: usize| {
            let window = &self.windows[axis];
            line.position[axis] * window.stride + tap * window.dilation - window.before
        };
        let (finish, width) = (self.finish.over((first, 0), &tile), tile.rows());
        let left = (x * along.stride).wrapping_sub(along.before);
        let is_inside = left < along.input
            && (TILE - 1).saturating_mul(along.stride).saturating_add(along.span())
                <= along.input - left;

        for_each_vector!(S, channels, |at, count| {
            let bias = if let Some(bias) = self.bias {
                read(simd, bias, at, count)
            } else {
                splat(simd, 0.0)
            };
            finish.fetch::<S, TILE, 1>((&mut tile, (0, at)));
            let (mut sums, panel) = ([[bias]; TILE], at - at % panel_width);
            let pitch = panel_width.min((channels - panel).next_multiple_of(Floats::<S>::LEN));
            let weights = self.weights.as_ptr().wrapping_add(panel * taps + at - panel);
            for layer in line.inside[0].clone() {
                for row in line.inside[1].clone() {
                    let number = source(0, layer) * height.input + source(1, row);
                    let first_tap = (layer * height.taps + row) * along.taps;
                    for tap in (0..along.taps).step_by(TAPS) {
                        let x = left.wrapping_add(tap * along.dilation);
                        let run = Run {
                            line: image.wrapping_add(number * line_floats + at),
                            xs: (x, step),
                            channels,
                            weights: (weights.wrapping_add((first_tap + tap) * pitch), pitch),
                        };
                        // SAFETY: the line is in the image, since its taps are inside, and the
                        // asserts cover the weights.
                        unsafe {
                            match is_inside {
                                true => run.add::<S, TAPS, STRIDE>(simd, &mut sums, count, None),
                                false => run.add::<S, TAPS, STRIDE>(
                                    simd,
                                    &mut sums,
                                    count,
                                    Some(along.input),
                                ),
                            }
                        }
                    }
                }
            }
            // SAFETY: the tile has `channels` floats for each pixel.
            unsafe { finish.store(simd, sums, (&mut tile, (0, at)), (width, [count])) };
        });
    }
}

/// Some taps of one line of the input, for one vector of channels.
struct Run {
    /// That vector of the line's first pixel.
    line: *const f32,
    /// The first pixel that is read, which wraps if it is before the line, and the step to the
    /// next.
    xs: (usize, usize),
    channels: usize,
    /// The first tap's weights, and the distance to the next.
    weights: (*const f32, usize),
}

impl Run {
    /// Reads each input once, and adds it to all the `sums` whose windows have it.
    ///
    /// # Safety
    /// There are `TAPS` vectors of weights. Each pixel that is read has `count` floats, except that
    /// those from `limit` on, if there is one, are padding and are left out.
    #[inline(always)]
    unsafe fn add<S: Simd, const TAPS: usize, const STRIDE: usize>(
        &self,
        simd: S,
        sums: &mut [[Floats<S>; 1]; TILE],
        count: usize,
        limit: Option<usize>,
    ) {
        let (mut weights, (mut x, step)) = ([splat(simd, 0.0); TAPS], self.xs);
        for (tap, weight) in weights.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *weight =
                unsafe { load(simd, self.weights.0.add(tap * self.weights.1), Floats::<S>::LEN) };
        }
        let mut from = self.line.wrapping_add(x.wrapping_mul(self.channels));
        // Spelled out, because the sums stay in registers only if every index is a constant.
        macro_rules! inputs {
            ($($input:literal)+) => {$(
                if $input < (TILE - 1) * STRIDE + TAPS {
                    if limit.is_none_or(|limit| x < limit) {
                        // SAFETY: the caller's promise.
                        let value = unsafe { load(simd, from, count) };
                        for (pixel, [sum]) in sums.iter_mut().enumerate() {
                            if let Some(&weight) = weights.get(usize::wrapping_sub($input, pixel * STRIDE)) {
                                accumulate(simd, sum, value, weight);
                            }
                        }
                    }
                    (x, from) = (x.wrapping_add(step), from.wrapping_add(step.wrapping_mul(self.channels)));
                }
            )+};
        }
        inputs!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
        let _ = (x, from);
    }
}
