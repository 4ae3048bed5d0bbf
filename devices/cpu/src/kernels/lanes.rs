//! Softmax and normalisation, which work on contiguous lanes.

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Dims, Layout, Result, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{Lane, Normalize, Softmax};

use super::reduce::fold_lane;
use crate::InstructionSet;
use crate::head::{Head, Launch, Plan, require_f32};
use crate::matrix::Matrix;
use crate::simd::{
    Select, Simd, SimdBase, dispatch, for_each_vector, keep_first, math, read, splat, write,
};

/// The floats that are normalised before the tail takes them.
const BATCH_FLOATS: usize = 2048;

/// Takes input 0 with each lane contiguous. Returns the order of its axes, how many of the last
/// of them make a lane, and the length of a lane.
pub(super) fn arrange(resize: &mut Resize<'_>, lane: Lane) -> Result<(Dims, usize, usize)> {
    let input = resize.input(0);
    let axes = lane.axes(input.shape.len())?;
    let others = input.layout.order(input.shape).into_iter().filter(|axis| !axes.contains(axis));
    let order: Dims = others.chain(axes.clone()).collect();
    resize.require(0, Layout::packed(input.shape, &order));
    Ok((order, axes.len(), elements(&input.shape[axes])))
}

pub(super) fn softmax_kernel(
    isa: InstructionSet,
    &op: &Softmax,
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    require_f32(request)?;
    Ok(KernelMod::from_fn(move |resize| {
        let (shape, (order, _, length)) = (resize.output(0).shape, arrange(resize, op.lane)?);
        resize.set_layout(0, Layout::packed(shape, &order));
        resize.may_overwrite(0);
        let blocks = resize.split(elements(shape) / 4, elements(shape) / length.max(1));
        resize.launch(move |io| {
            let input = io.source::<f32>(0);
            io.stream().for_each_run(blocks, io.output::<f32>(), length, |first, output| {
                dispatch!(isa, simd => {
                    for (index, lane) in (first..).zip(output.chunks_exact_mut(length)) {
                        let input = input.map(|input| &input[index * length..][..length]);
                        match op.log {
                            true => log_softmax(simd, input, lane),
                            false => _ = softmax(simd, input, lane),
                        }
                    }
                });
            });
            Ok(())
        })
    }))
}

/// The largest element. A NaN may be missed, but then spoils the sum that follows.
#[inline(always)]
fn peak<S: Simd>(simd: S, lane: &[f32]) -> f32 {
    fold_lane(
        simd,
        lane,
        f32::NEG_INFINITY,
        #[inline(always)]
        |x| x,
        #[inline(always)]
        |a, b| a.max(b),
    )
}

/// Fills `lane` from `input`, or from itself. Returns false if the result is all NaN.
#[inline(always)]
pub(super) fn softmax<S: Simd>(simd: S, input: Option<&[f32]>, lane: &mut [f32]) -> bool {
    let (peak, mut sum) = (peak(simd, input.unwrap_or(lane)), splat(simd, 0.0));
    for_each_vector!(S, lane.len(), |at, count| {
        let weight = math::exp(simd, read(simd, input.unwrap_or(lane), at, count) - peak);
        sum += keep_first(simd, weight, count, 0.0);
        write(simd, weight, lane, at, count);
    });
    let scale = sum.reduce_sum().recip();
    for_each_vector!(S, lane.len(), |at, count| {
        write(simd, read(simd, lane, at, count) * scale, lane, at, count);
    });
    !scale.is_nan()
}

#[inline(always)]
fn log_softmax<S: Simd>(simd: S, input: Option<&[f32]>, lane: &mut [f32]) {
    let peak = peak(simd, input.unwrap_or(lane));
    // The peak's own 1 stays out of the sum, in which it would swamp the small terms.
    let (mut peaks, mut rest) = (splat(simd, 0.0), splat(simd, 0.0));
    for_each_vector!(S, lane.len(), |at, count| {
        let shifted = keep_first(
            simd,
            read(simd, input.unwrap_or(lane), at, count) - peak,
            count,
            f32::NEG_INFINITY,
        );
        let (is_peak, weight) = (shifted.simd_eq(0.0), math::exp(simd, shifted));
        peaks = is_peak.select(peaks + 1.0, peaks);
        rest = is_peak.select(rest, rest + weight);
        // Writing here lets the result's lines arrive while it computes.
        write(simd, shifted, lane, at, count);
    });
    let log_sum = (peaks.reduce_sum() - 1.0 + rest.reduce_sum()).ln_1p();
    for_each_vector!(S, lane.len(), |at, count| {
        write(simd, read(simd, lane, at, count) - log_sum, lane, at, count);
    });
}

struct NormalizeHead(InstructionSet, Normalize);

pub(super) fn normalize_head(isa: InstructionSet, &op: &Normalize) -> Box<dyn Head> {
    Box::new(NormalizeHead(isa, op))
}

impl Head for NormalizeHead {
    fn plan(&self, resize: &mut Resize<'_>, shape: &[usize]) -> Result<Plan> {
        let &Self(isa, op) = self;
        let (order, row_axes, length) = arrange(resize, op.lane)?;
        let blocks = resize.split(elements(shape) / 6, elements(shape) / length);
        let batch = BATCH_FLOATS.div_ceil(length);
        let run = move |Launch { io, output, tail, .. }: Launch<'_>| {
            let input = io.input::<f32>(0);
            io.stream().for_each_run(blocks, output, length, |first, output| {
                for (row, output) in (first..).step_by(batch).zip(output.chunks_mut(batch * length))
                {
                    let (rows, lanes) = (output.len() / length, output.chunks_exact_mut(length));
                    let lanes = input[row * length..].chunks_exact(length).zip(lanes);
                    dispatch!(isa, simd => for (input, output) in lanes {
                        normalize(simd, op, input, output);
                    });
                    tail.apply(row, 0, &mut Matrix::new(output, rows, length));
                }
            });
        };
        Ok(Plan { order, row_axes, workspace: 0, run: Box::new(run) })
    }
}

#[inline(always)]
fn normalize<S: Simd>(simd: S, op: Normalize, input: &[f32], output: &mut [f32]) {
    let length = input.len() as f32;
    let mut mean = 0.0;
    if op.center {
        mean = fold_lane(
            simd,
            input,
            0.0,
            #[inline(always)]
            |x| x,
            #[inline(always)]
            |a, b| a + b,
        ) / length;
    }
    let squares = fold_lane(
        simd,
        input,
        0.0,
        #[inline(always)]
        |x| (x - mean) * (x - mean),
        #[inline(always)]
        |a, b| a + b,
    );
    let scale = (squares / length + op.epsilon).sqrt().recip();
    for_each_vector!(S, input.len(), |at, count| {
        write(simd, (read(simd, input, at, count) - mean) * scale, output, at, count);
    });
}
