//! Depthwise convolution with stride 1 on one plane at a time, for images that lie so or have too
//! few channels to fill a vector. A padded copy of the plane is filtered as one long line.

use stepwell_components::elements;
use stepwell_components::kernel::Resize;
use stepwell_graph::ops::AxisWindow;

use crate::InstructionSet;
use crate::head::{Launch, Plan};
use crate::kernels::window::Geometry;
use crate::matrix::Matrix;
use crate::nest::in_order;
use crate::parts::for_each_part;
use crate::simd::{
    Floats, MAX_LANES, Simd, SimdBase, SimdFloat, dispatch, for_each_vector, read, splat, write,
};

/// The vectors that are summed together, which hides the latency of each sum.
const TILE: usize = 8;

fn padded(windows: &[AxisWindow; 3]) -> [usize; 3] {
    windows.map(|window| window.before + window.input + window.after)
}

/// Whether the method applies, and spends most of its work on results.
pub(in crate::kernels) fn suits(resize: &Resize<'_>, Geometry(windows): &Geometry) -> bool {
    let (input, results) = (resize.input(0), elements(&windows.map(|window| window.output)));
    let room = padded(windows).into_iter().fold(1, usize::saturating_mul);
    (input.shape[1] < 8 || input.strides()[1] != 1 && input.layout.is_dense())
        && windows.iter().all(|window| window.stride == 1 && window.input > 0)
        && results >= TILE * MAX_LANES
        && room <= 2 * results
}

pub(in crate::kernels) fn plan(
    isa: InstructionSet,
    resize: &mut Resize<'_>,
    shape: &[usize],
    (Geometry(windows), has_bias): (Geometry, bool),
) -> Plan {
    let [_, height, width] = padded(&windows);
    let strides = [height * width, width, 1];
    let mut taps = vec![0];
    for (window, stride) in windows.iter().zip(strides) {
        let spread =
            |first| (0..window.taps).map(move |tap| first + tap * window.dilation * stride);
        taps = taps.into_iter().flat_map(spread).collect();
    }
    // Whole tiles are read and written, past the end.
    let room = elements(&padded(&windows)).next_multiple_of(MAX_LANES) + TILE * MAX_LANES;
    let (planes, channels, size) = (shape[0] * shape[1], shape[1], elements(&shape[2..]));
    let blocks = resize.split((elements(shape) / 48).saturating_mul(taps.len()), planes);
    let (share, filter) = (planes.div_ceil(blocks), Filter { windows, strides, taps });
    let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
        let (input, weights) = (io.input::<f32>(0), io.input::<f32>(1));
        let (biases, length) = (has_bias.then(|| io.input::<f32>(2)), input.len() / planes);
        let parts = output.chunks_mut(share * size).zip(workspace.chunks_mut(2 * room));
        for_each_part(io.stream(), parts.enumerate(), |(block, (output, workspace))| {
            let (padded, sums) = workspace.split_at_mut(room);
            padded.fill(0.0);
            for (number, plane) in (block * share..).zip(output.chunks_mut(size)) {
                let (channel, count) = (number % channels, filter.taps.len());
                let own =
                    (&weights[channel * count..][..count], biases.map_or(0.0, |all| all[channel]));
                let (filter, source, buffers, target) =
                    (&filter, &input[number * length..], [&mut *padded, sums], &mut *plane);
                dispatch!(isa, simd => filter.apply(simd, (source, own), buffers, target));
                tail.apply(number, 0, &mut Matrix::new(plane, 1, size));
            }
        });
    };
    let (order, row_axes) = (in_order(shape.len()), shape.len() - 2);
    Plan { order, row_axes, workspace: blocks * 2 * room, run: Box::new(run) }
}

struct Filter {
    windows: [AxisWindow; 3],
    /// Of the padded plane.
    strides: [usize; 3],
    /// Where each is in the padded plane, from the start of a window.
    taps: Vec<usize>,
}

impl Filter {
    /// Fills `target` from `source`. Only the input's own places in `padded` are not zero.
    #[inline(always)]
    fn apply<S: Simd>(
        &self,
        simd: S,
        (source, (weights, bias)): (&[f32], (&[f32], f32)),
        [padded, sums]: [&mut [f32]; 2],
        target: &mut [f32],
    ) {
        let ([depth, height, width], [layer, line, _], lanes) =
            (self.windows, self.strides, Floats::<S>::LEN);
        let corner = depth.before * layer + height.before * line + width.before;
        for z in 0..depth.input {
            for y in 0..height.input {
                let from = &source[(z * height.input + y) * width.input..][..width.input];
                copy_line(simd, from, &mut padded[corner + z * layer + y * line..]);
            }
        }
        let length = (depth.output - 1) * layer + (height.output - 1) * line + width.output;
        for first in (0..length).step_by(TILE * lanes) {
            let mut tile = [splat(simd, bias); TILE];
            for (tap, &weight) in self.taps.iter().zip(weights) {
                let values = &padded[first + tap..][..TILE * lanes];
                for (index, sum) in tile.iter_mut().enumerate() {
                    *sum = read(simd, values, index * lanes, lanes).mul_add(weight, *sum);
                }
            }
            for (index, sum) in tile.into_iter().enumerate() {
                write(simd, sum, sums, first + index * lanes, lanes);
            }
        }
        for z in 0..depth.output {
            for y in 0..height.output {
                let to = &mut target[(z * height.output + y) * width.output..];
                copy_line(simd, &sums[z * layer + y * line..][..width.output], to);
            }
        }
    }
}

/// Lines are too short to repay a call.
#[inline(always)]
fn copy_line<S: Simd>(simd: S, from: &[f32], to: &mut [f32]) {
    for_each_vector!(S, from.len(), |at, count| {
        write(simd, read(simd, from, at, count), to, at, count);
    });
}
