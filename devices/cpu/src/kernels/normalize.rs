//! Layer and RMS normalisation.

use stepwell_components::kernel::Resize;
use stepwell_components::{Result, elements};
use stepwell_graph::kernels::arrange_lanes;
use stepwell_graph::ops::Normalize;

use super::lanes::{MOST_TOGETHER, together};
use super::reduce::fold_lane;
use crate::InstructionSet;
use crate::head::{Head, Launch, Plan};
use crate::matrix::Matrix;
use crate::simd::{Floats, Simd, SimdBase, dispatch, for_each_vector, read, write};

/// The floats that are normalised before the tail takes them.
const BATCH_FLOATS: usize = 2048;

struct NormalizeHead(InstructionSet, Normalize);

pub(super) fn head(isa: InstructionSet, &op: &Normalize) -> Box<dyn Head> {
    Box::new(NormalizeHead(isa, op))
}

impl Head for NormalizeHead {
    fn plan(&self, resize: &mut Resize<'_>, shape: &[usize]) -> Result<Plan> {
        let &Self(isa, op) = self;
        let (order, row_axes, length) = arrange_lanes(resize, op.lane)?;
        let blocks = resize.split(elements(shape) / 6, elements(shape) / length);
        let (batch, group) = (BATCH_FLOATS.div_ceil(length), together(length) * length);
        let run = move |Launch { io, output, tail, .. }: Launch<'_>| {
            let input = io.input::<f32>(0);
            io.stream().for_each_run(blocks, output, length, |first, output| {
                for (row, output) in (first..).step_by(batch).zip(output.chunks_mut(batch * length))
                {
                    let rows = output.len() / length;
                    let groups = input[row * length..].chunks(group).zip(output.chunks_mut(group));
                    dispatch!(isa, simd => for (input, output) in groups {
                        normalize(simd, op, length, &input[..output.len()], output);
                    });
                    tail.apply(row, 0, &mut Matrix::new(output, rows, length));
                }
            });
        };
        Ok(Plan { order, row_axes, workspace: 0, run: Box::new(run) })
    }
}

#[inline(always)]
fn mean_of<S: Simd>(simd: S, lane: &[f32], term: impl Fn(Floats<S>) -> Floats<S>) -> f32 {
    fold_lane(
        simd,
        lane,
        0.0,
        term,
        #[inline(always)]
        |a, b| a + b,
    ) / lane.len() as f32
}

/// Normalises a few lanes of `length`.
#[inline(always)]
fn normalize<S: Simd>(simd: S, op: Normalize, length: usize, input: &[f32], output: &mut [f32]) {
    let ([mut means, mut scales], lanes) = ([[0.0; MOST_TOGETHER]; 2], input.chunks(length));
    if op.center {
        for (lane, mean) in lanes.clone().zip(&mut means) {
            *mean = mean_of(
                simd,
                lane,
                #[inline(always)]
                |x| x,
            );
        }
    }
    for ((lane, mean), scale) in lanes.clone().zip(means).zip(&mut scales) {
        let variance = mean_of(
            simd,
            lane,
            #[inline(always)]
            |x| (x - mean) * (x - mean),
        );
        *scale = (variance + op.epsilon).sqrt().recip();
    }
    for ((lane, output), (mean, scale)) in
        lanes.zip(output.chunks_mut(length)).zip(means.into_iter().zip(scales))
    {
        for_each_vector!(S, length, |at, count| {
            write(simd, (read(simd, lane, at, count) - mean) * scale, output, at, count);
        });
    }
}
