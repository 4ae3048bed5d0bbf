//! Convolutions whose groups are narrower than a vector. Each vector of output channels spans
//! several groups, and a shuffle brings every lane one input channel of its own group.

use stepwell_components::kernel::Resize;
use stepwell_components::{Result, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::Conv;

use super::window::{Geometry, Placed, require_channels_last};
use crate::InstructionSet;
use crate::head::{Head, Launch, Plan, Tail};
use crate::matrix::Matrix;
use crate::nest::channels_last;
use crate::product::{Axis, Packing, Weights};
use crate::simd::{
    Floats, Simd, SimdBase, SimdFloat, dispatch, for_each_vector, read, splat, write,
};

/// The pixels that are summed together, which hides the latency of each sum and shares the weights.
const PIXELS: usize = 6;

/// Whether weights of this shape make groups that share a vector evenly.
pub(super) fn suits(isa: InstructionSet, op: &Conv, weights: &[usize]) -> bool {
    let [columns, inputs, _, ..] = *weights else { return false };
    let outputs = columns / op.groups;
    let is_narrow = (2..isa.lanes()).contains(&outputs) && isa.lanes().is_multiple_of(outputs);
    is_narrow && op.groups > 1 && (1..=outputs).contains(&inputs) && weights.len() <= 5
}

/// Depth is the tap and then the channel within a group. A column is an output channel.
fn packing(isa: InstructionSet, weights: &[usize]) -> Packing {
    let (channels, taps) = (weights[1], elements(&weights[2..]));
    let depth = Axis::nested((taps, 1), (channels, taps));
    Packing::new(isa, depth, Axis::strided(weights[0], channels * taps))
}

struct NarrowHead {
    isa: InstructionSet,
    op: Conv,
    weights: Weights,
    has_bias: bool,
}

/// The head of a convolution whose constant weights it [`suits`].
pub(super) fn head(
    isa: InstructionSet,
    op: &Conv,
    request: &KernelRequest<'_>,
) -> Result<Box<dyn Head>> {
    let weights = Weights::new(request, 1, |shape| Some(packing(isa, shape)))?;
    Ok(Box::new(NarrowHead { isa, op: op.clone(), weights, has_bias: request.dtypes.len() > 2 }))
}

impl Head for NarrowHead {
    fn plan(&self, resize: &mut Resize<'_>, shape: &[usize]) -> Result<Plan> {
        let (input, filter, isa) = (resize.input(0).shape, resize.input(1).shape, self.isa);
        let (geometry, packing) =
            (Geometry::new(&self.op.resolve(input, filter)?)?, packing(isa, filter));
        let (channels, weights, has_bias) = (shape[1], self.weights.clone(), self.has_bias);
        let (group, stride) = ([filter[1], channels / self.op.groups], input[1]);
        require_channels_last(resize);
        let nanos = (elements(shape) / 64).saturating_mul(packing.depth.length);
        let (blocks, batch) = (
            resize.split(nanos, elements(shape) / channels),
            Tail::BATCH_FLOATS.div_ceil(channels).next_multiple_of(PIXELS),
        );
        let run = move |Launch { io, output, tail, .. }: Launch<'_>| {
            let (weights, bias) =
                (weights.get(&packing, &[], &mut &mut [][..]), has_bias.then(|| io.input(2)));
            let (filter, geometry) =
                (&Filter { input: io.input(0), stride, group, weights, packing, bias }, &geometry);
            io.stream().for_each_run(blocks, output, channels, |first, output| {
                for (first, output) in
                    (first..).step_by(batch).zip(output.chunks_mut(batch * channels))
                {
                    let (rows, pixels) = (output.len() / channels, &mut *output);
                    dispatch!(isa, simd => filter.apply(simd, geometry.window(first), pixels));
                    tail.apply(first, 0, &mut Matrix::new(output, rows, channels));
                }
            });
        };
        Ok(Plan {
            order: channels_last(shape.len()),
            row_axes: 1,
            workspace: 0,
            run: Box::new(run),
        })
    }
}

struct Filter<'a> {
    input: &'a [f32],
    /// The channels of the input.
    stride: usize,
    /// The input and the output channels of a group. The second is a power of two.
    group: [usize; 2],
    weights: &'a [f32],
    packing: Packing,
    bias: Option<&'a [f32]>,
}

impl Filter<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, mut window: Placed<'_>, mut pixels: &mut [f32]) {
        let (channels, [inputs, outputs]) = (self.packing.columns.length, self.group);
        // The bytes of the first input channel of each lane's group.
        let places = S::u8s::from_fn(
            simd,
            #[inline(always)]
            |byte| (((byte / 4) >> outputs.ilog2()) * inputs * 4 + byte % 4) as u8,
        );
        while !pixels.is_empty() {
            let shift = window.shift_over(PIXELS).filter(|_| pixels.len() >= PIXELS * channels);
            let count = if shift.is_some() { PIXELS } else { 1 };
            let group = pixels.split_off_mut(..count * channels).expect("the pixels are whole");
            for_each_vector!(S, channels, |at, lanes| {
                match shift {
                    Some(shift) => {
                        self.sum::<S, PIXELS>(simd, (&window, shift), places, group, (at, lanes))
                    }
                    None => self.sum::<S, 1>(simd, (&window, 0), places, group, (at, lanes)),
                }
            });
            window.advance(count);
        }
    }

    /// Computes `count` channels from `at` on, for pixels whose windows are `shift` apart.
    #[inline(always)]
    fn sum<S: Simd, const COUNT: usize>(
        &self,
        simd: S,
        (window, shift): (&Placed<'_>, usize),
        places: S::u8s,
        pixels: &mut [f32],
        (at, count): (usize, usize),
    ) {
        let (packing, [inputs, outputs], lanes) = (&self.packing, self.group, Floats::<S>::LEN);
        let panel = at & !(packing.width - 1);
        let (weights, width) = (
            &self.weights[panel * packing.depth.length + at - panel..],
            packing.padded_width(panel),
        );
        let (first, used) = ((at >> outputs.ilog2()) * inputs, (count >> outputs.ilog2()) * inputs);
        let start = match self.bias {
            Some(bias) => read(simd, bias, at, count),
            None => splat(simd, 0.0),
        };
        let mut sums = [start; COUNT];
        window.for_each_tap(
            #[inline(always)]
            |source, tap| {
                let mut values = [start; COUNT];
                for (pixel, value) in values.iter_mut().enumerate() {
                    *value = read(
                        simd,
                        self.input,
                        (source + pixel * shift) * self.stride + first,
                        used,
                    );
                }
                for channel in 0..inputs {
                    let weight = read(simd, weights, (tap * inputs + channel) * width, lanes);
                    let places = places + 4 * channel as u8;
                    for (sum, value) in sums.iter_mut().zip(values) {
                        *sum = value.swizzle_dyn(places).mul_add(weight, *sum);
                    }
                }
            },
        );
        for (pixel, sum) in sums.into_iter().enumerate() {
            write(simd, sum, pixels, pixel * packing.columns.length + at, count);
        }
    }
}
