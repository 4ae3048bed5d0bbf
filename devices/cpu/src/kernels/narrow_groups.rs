//! Convolutions whose groups are narrower than a vector. Each vector of output channels spans
//! several groups, and a shuffle brings every lane one input channel of its own group.

use stepwell_components::kernel::Resize;
use stepwell_components::{Result, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::Conv;

use super::conv::Image;
use crate::InstructionSet;
use crate::head::{Head, Launch, Plan};
use crate::matrix::Matrix;
use crate::nest::channels_last;
use crate::product::{Axis, Packing, Run, Weights, find_starts};
use crate::simd::{
    Floats, Simd, SimdBase, accumulate, dispatch, for_each_vector, read, splat, write,
};

/// The pixels that are summed together, which hides the latency of each sum and shares the weights.
const PIXELS: usize = 7;

/// The pixels that are computed before the tail takes them.
const BATCH: usize = 4 * PIXELS;

/// Whether weights of this shape make groups that share a vector evenly.
pub(super) fn suits(isa: InstructionSet, op: &Conv, weights: &[usize]) -> bool {
    let [columns, inputs, _, ..] = *weights else { return false };
    let outputs = columns / op.groups;
    let is_narrow = (2..isa.lanes()).contains(&outputs) && isa.lanes().is_multiple_of(outputs);
    is_narrow && op.groups > 1 && (1..=outputs).contains(&inputs)
}

/// Depth is the tap and then the channel within a group. A column is an output channel.
fn packing(isa: InstructionSet, weights: &[usize]) -> Packing {
    let (channels, taps) = (weights[1], elements(&weights[2..]));
    let depth = Axis::nested((taps, 1), (channels, taps));
    Packing::new(isa.uniform(), depth, Axis::strided(weights[0], channels * taps))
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
        let (windows, packing) = (self.op.resolve(input, filter)?, packing(isa, filter));
        let (channels, weights, has_bias) = (shape[1], self.weights.clone(), self.has_bias);
        let (group, strides) = ([filter[1], channels / self.op.groups], resize.accept(0).strides());
        let image = Image::new(resize, strides, &windows)?;
        let (starts, taps) = (image.starts(shape[0], &windows), image.runs(&windows, group[0]));
        let nanos = (elements(shape) / 64).saturating_mul(packing.depth.length);
        let (blocks, workspace) =
            (resize.split(nanos, elements(shape) / channels / PIXELS), image.workspace());
        let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
            let (weights, bias) =
                (weights.get(&packing, &[], &mut &mut [][..]), has_bias.then(|| io.input(2)));
            let input = image.get(io.stream(), io.input(0), workspace);
            let filter = &Filter { input, taps: &taps, group, weights, packing, bias };
            io.stream().for_each_run(blocks, output, PIXELS * channels, |first, output| {
                for (first, output) in
                    (first * PIXELS..).step_by(BATCH).zip(output.chunks_mut(BATCH * channels))
                {
                    // Sums past the last pixel read the start of the input, and are dropped.
                    let (rows, mut own) = (output.len() / channels, [0; BATCH]);
                    find_starts(&starts, first..first + rows, &mut own);
                    let (own, pixels) = (&own, &mut *output);
                    dispatch!(isa, simd => filter.apply(simd, own, pixels));
                    tail.apply(first, 0, &mut Matrix::new(output, rows, channels));
                }
            });
        };
        Ok(Plan { order: channels_last(shape.len()), row_axes: 1, workspace, run: Box::new(run) })
    }
}

struct Filter<'a> {
    input: &'a [f32],
    /// The channels of the first group in each tap.
    taps: &'a [Run],
    /// The input and the output channels of a group. The second is a power of two.
    group: [usize; 2],
    weights: &'a [f32],
    packing: Packing,
    bias: Option<&'a [f32]>,
}

impl Filter<'_> {
    /// Fills `pixels`, whose windows begin at `starts`.
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, starts: &[usize], pixels: &mut [f32]) {
        let (channels, [inputs, outputs]) = (self.packing.columns.length, self.group);
        // The bytes of the first input channel of each lane's group.
        let places = S::u8s::from_fn(
            simd,
            #[inline(always)]
            |byte| (((byte / 4) >> outputs.ilog2()) * inputs * 4 + byte % 4) as u8,
        );
        for_each_vector!(S, channels, |at, count| {
            for (starts, group) in
                starts.as_chunks().0.iter().zip(pixels.chunks_mut(PIXELS * channels))
            {
                self.sum(simd, starts, places, group, (at, count));
            }
        });
    }

    /// Computes `count` channels from `at` on.
    #[inline(always)]
    fn sum<S: Simd>(
        &self,
        simd: S,
        starts: &[usize; PIXELS],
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
        let mut sums = [start; PIXELS];
        for tap in self.taps {
            let mut values = [start; PIXELS];
            for (value, start) in values.iter_mut().zip(starts) {
                *value = read(simd, self.input, start + tap.offset + first, used);
            }
            let mut places = places;
            for depth in tap.depth..tap.depth + inputs {
                let weight = read(simd, weights, depth * width, lanes);
                for (sum, value) in sums.iter_mut().zip(values) {
                    accumulate(simd, sum, value.swizzle_dyn(places), weight);
                }
                places += 4;
            }
        }
        for (index, sum) in sums.into_iter().enumerate() {
            if index * packing.columns.length < pixels.len() {
                write(simd, sum, pixels, index * packing.columns.length + at, count);
            }
        }
    }
}
