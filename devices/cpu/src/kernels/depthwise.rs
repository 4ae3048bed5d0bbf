//! Windows over each channel alone: depthwise convolution. Vectors run along the channels.
#![expect(unsafe_code, reason = "one bounds check serves all the loads of a line of taps")]

use stepwell_components::elements;
use stepwell_components::kernel::Resize;

use super::window::{Geometry, Placed, require_channels_last};
use crate::InstructionSet;
use crate::head::{Launch, Plan, Tail};
use crate::matrix::Matrix;
use crate::nest::channels_last;
use crate::product::{Packing, Weights};
use crate::simd::{
    Floats, Simd, SimdBase, SimdFloat, dispatch, for_each_vector, load, panel_vectors, read, splat,
    write,
};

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
    let batch = Tail::BATCH_FLOATS.div_ceil(channels);
    let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
        let weights = weights.get(&packing, io.input(1), &mut &mut *workspace);
        let filter =
            &Filter { input: io.input(0), weights, packing, bias: has_bias.then(|| io.input(2)) };
        io.stream().for_each_run(blocks, output, channels, |first, output| {
            for (first, output) in (first..).step_by(batch).zip(output.chunks_mut(batch * channels))
            {
                let (rows, pixels, geometry) = (output.len() / channels, &mut *output, &geometry);
                dispatch!(isa, simd => filter.apply(simd, geometry, first, pixels));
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

/// The pixels that are summed together, which hides the latency of each sum and shares the weights.
const GROUP: usize = 4;

impl Filter<'_> {
    /// Fills `pixels`, the first of which is number `first` of the batch.
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, geometry: &Geometry, first: usize, mut pixels: &mut [f32]) {
        let (channels, mut window) = (self.packing.columns.length, geometry.window(first));
        while !pixels.is_empty() {
            let shift = window.shift_over(GROUP).filter(|_| pixels.len() >= GROUP * channels);
            let count = if shift.is_some() { GROUP } else { 1 };
            let group = pixels.split_off_mut(..count * channels).expect("the pixels are whole");
            match shift {
                Some(shift) => self.all_channels::<S, GROUP>(simd, (&window, shift), group),
                None => self.all_channels::<S, 1>(simd, (&window, 0), group),
            }
            window.advance(count);
        }
    }

    #[inline(always)]
    fn all_channels<S: Simd, const PIXELS: usize>(
        &self,
        simd: S,
        windows: (&Placed<'_>, usize),
        pixels: &mut [f32],
    ) {
        let (lanes, channels) = (Floats::<S>::LEN, self.packing.columns.length);
        let width = panel_vectors(simd) * lanes;
        let whole = channels - channels % width;
        for first in (0..whole).step_by(width) {
            match panel_vectors(simd) {
                4 => self.sum::<S, PIXELS, 4>(simd, windows, pixels, (first, 0), lanes),
                _ => self.sum::<S, PIXELS, 2>(simd, windows, pixels, (first, 0), lanes),
            }
        }
        let pairs = (channels - whole) / (2 * lanes) * 2 * lanes;
        if pairs > 0 {
            self.sum::<S, PIXELS, 2>(simd, windows, pixels, (whole, 0), lanes);
        }
        for_each_vector!(S, channels - whole - pairs, |at, count| {
            self.sum::<S, PIXELS, 1>(simd, windows, pixels, (whole, pairs + at), count);
        });
    }

    /// Computes `VECTORS` vectors of `count` lanes, `within` the panel that starts at `panel`,
    /// for pixels whose windows are `shift` apart.
    #[inline(always)]
    fn sum<S: Simd, const PIXELS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        (window, shift): (&Placed<'_>, usize),
        pixels: &mut [f32],
        (panel, within): (usize, usize),
        count: usize,
    ) {
        let (lanes, channels, first) =
            (Floats::<S>::LEN, self.packing.columns.length, panel + within);
        let (weights, width) = (
            &self.weights[panel * self.packing.depth.length + within..],
            self.packing.padded_width(panel),
        );
        let (shift, length) = (shift * channels, (VECTORS - 1) * lanes + count);
        let reach = shift.saturating_mul(PIXELS - 1).saturating_add(length);
        let mut sums = [[splat(simd, 0.0); PIXELS]; VECTORS];
        if let Some(bias) = self.bias {
            for (vector, sums) in sums.iter_mut().enumerate() {
                *sums = [read(simd, bias, first + vector * lanes, count); PIXELS];
            }
        }
        let gap = window.dilation() * channels;
        window.for_each_line(
            #[inline(always)]
            |source, taps| {
                let reach = gap.saturating_mul(taps.len() - 1).saturating_add(reach);
                let mut input = self.input[source * channels + first..][..reach].as_ptr();
                let mut weights =
                    weights[taps.start * width..(taps.end - 1) * width + VECTORS * lanes].as_ptr();
                for _ in taps {
                    for (vector, sums) in sums.iter_mut().enumerate() {
                        // SAFETY: the two slices reach to the last tap's last vector.
                        unsafe {
                            let weight = load(simd, weights.add(vector * lanes), lanes);
                            for (pixel, sum) in sums.iter_mut().enumerate() {
                                *sum = load(simd, input.add(pixel * shift + vector * lanes), count)
                                    .mul_add(weight, *sum);
                            }
                        }
                    }
                    (input, weights) = (input.wrapping_add(gap), weights.wrapping_add(width));
                }
            },
        );
        for (vector, sums) in sums.into_iter().enumerate() {
            for (pixel, sum) in sums.into_iter().enumerate() {
                write(simd, sum, pixels, pixel * channels + first + vector * lanes, count);
            }
        }
    }
}
