//! Direct loops for the types that the vector kernels lack: `f64`, and integers where an operator
//! takes them.

use std::sync::Arc;

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::op::Operator;
use stepwell_components::{DType, Dims, Layout, Result, dense_strides, elements};
use stepwell_graph::Backend;
use stepwell_graph::ops::{AxisWindow, Binary, Conv, ConvTranspose, Lane, MatMul, Normalize};
use stepwell_graph::ops::{Pool, Pooling, Softmax, rules};

use super::typed_kernel;
use crate::elementwise::scalar::Number;
use crate::nest::{Nest, in_order};

/// Puts these loops in front of the vector kernels, which `backend` must have already.
pub(super) fn register(backend: &mut Backend) {
    let vector = &Arc::new(backend.clone());
    let products = Arc::clone(vector);
    backend.add_kernel(move |&op: &MatMul, request| match request.dtypes[0] {
        dtype if dtype.is_integer() || dtype == DType::F64 => {
            Ok(typed_kernel!(request, (), product))
        }
        _ => products.kernel(&op.into(), request),
    });
    add_doubles(backend, vector, |resize, op: &Conv| {
        let windows = op.resolve(resize.input(0).shape, resize.input(1).shape)?;
        convolve(resize, windows.into_vec(), op.groups, false)
    });
    add_doubles(backend, vector, |resize, op: &ConvTranspose| {
        let windows = op.resolve(resize.input(0).shape, resize.input(1).shape)?;
        convolve(resize, windows.into_vec(), op.groups, true)
    });
    add_doubles(backend, vector, pool);
    add_doubles(backend, vector, |resize, &op: &Softmax| {
        by_lane(resize, op.lane, move |lane| softmax(op, lane))
    });
    add_doubles(backend, vector, |resize, &op: &Normalize| {
        by_lane(resize, op.lane, move |lane| normalize(op, lane))
    });
}

/// Makes `plan` the kernel of `T` on `f64`, and leaves the other types to `vector`.
fn add_doubles<T: Operator + Clone>(
    backend: &mut Backend,
    vector: &Arc<Backend>,
    plan: fn(&mut Resize<'_>, &T) -> Result,
) {
    let vector = Arc::clone(vector);
    backend.add_kernel(move |op: &T, request| match (op.clone(), request.dtypes[0]) {
        (op, DType::F64) => Ok(KernelMod::from_fn(move |resize| plan(resize, &op))),
        (op, _) => vector.kernel(&op.into(), request),
    });
}

fn product<T: Number>(resize: &mut Resize<'_>, (): ()) -> Result {
    let (a, b, count) =
        (resize.input(0).shape, resize.input(1).shape, elements(resize.output(0).shape));
    if count == 0 {
        return Ok(());
    }
    let [a_batch, b_batch] = [a, b].map(|shape| &shape[..shape.len().saturating_sub(2)]);
    let (depth, rows) = (a[a.len() - 1], elements(&a[a_batch.len()..a.len() - 1]));
    let columns = elements(&b[b_batch.len() + 1..]);
    let mut batch = Dims::from(a_batch);
    rules::broadcast(&mut batch, b_batch)?;
    let strides = [a_batch, b_batch]
        .map(|own| rules::broadcast_strides(own, &dense_strides(own), batch.len()));
    let matrices = Nest::new(&batch, &in_order(batch.len()), &strides);
    let blocks = resize.split(count.saturating_mul(depth) / 4, count / columns);
    resize.launch(move |io| {
        let (a, b) = (io.input::<T>(0), io.input::<T>(1));
        let compute = |op, a, b| T::binary(op, a, b).unwrap_or(a);
        io.stream().for_each_run(blocks, io.output::<T>(), columns, |first, output| {
            for (row, sums) in (first..).zip(output.chunks_exact_mut(columns)) {
                let [left, right] = [0, 1].map(|operand| matrices.offset(operand, row / rows));
                let factors = &a[(left * rows + row % rows) * depth..][..depth];
                sums.fill(T::ZERO);
                for (&factor, terms) in
                    factors.iter().zip(b[right * depth * columns..].chunks_exact(columns))
                {
                    for (sum, &term) in sums.iter_mut().zip(terms) {
                        *sum = compute(Binary::Add, *sum, compute(Binary::Mul, factor, term));
                    }
                }
            }
        });
        Ok(())
    })
}

/// Where a tap of a window falls.
enum Tap {
    /// On this element of a channel.
    Inside(usize),
    Padding,
    /// Past the padding, or between the elements that a transposed convolution spreads out.
    Nowhere,
}

/// Where tap number `tap` of output number `output` falls. Both count in row-major order.
fn locate(windows: &[AxisWindow], mut output: usize, mut tap: usize, transposed: bool) -> Tap {
    let (mut offset, mut stride, mut is_padding) = (0, 1, false);
    for window in windows.iter().rev() {
        let (position, reach) = (output % window.output, tap % window.taps * window.dilation);
        (output, tap) = (output / window.output, tap / window.taps);
        let at = if transposed {
            match (position + window.before).checked_sub(reach) {
                Some(spread) if spread % window.stride == 0 => spread / window.stride,
                _ => return Tap::Nowhere,
            }
        } else {
            let padded = position * window.stride + reach;
            if padded >= window.before + window.input + window.after {
                return Tap::Nowhere;
            }
            padded.wrapping_sub(window.before)
        };
        match at < window.input {
            true => offset += at * stride,
            false => is_padding = true,
        }
        stride *= window.input;
    }
    if is_padding { Tap::Padding } else { Tap::Inside(offset) }
}

/// The elements of one channel of the input and of the output, and the taps of one window.
fn extents(windows: &[AxisWindow]) -> [usize; 3] {
    let sizes = windows.iter().map(|window| [window.input, window.output, window.taps]);
    sizes.fold([1; 3], |all, own| std::array::from_fn(|at| all[at].saturating_mul(own[at])))
}

fn convolve(
    resize: &mut Resize<'_>,
    windows: Vec<AxisWindow>,
    groups: usize,
    transposed: bool,
) -> Result {
    let (shape, has_bias) = (resize.output(0).shape, resize.inputs().len() > 2);
    let (depth, width) = (resize.input(0).shape[1] / groups, shape[1] / groups);
    let [inputs, outputs, taps] = extents(&windows);
    let work = elements(shape).saturating_mul(taps).saturating_mul(depth + 8);
    let blocks = resize.split(work, elements(&shape[..2]));
    resize.launch(move |io| {
        let (data, weights) = (io.input::<f64>(0), io.input::<f64>(1));
        let bias = has_bias.then(|| io.input::<f64>(2));
        io.stream().for_each_run(blocks, io.output::<f64>(), outputs, |first, output| {
            for (plane, sums) in (first..).zip(output.chunks_exact_mut(outputs)) {
                let channel = plane % (groups * width);
                let (first_filter, filter_step) = match transposed {
                    true => (channel / width * depth * width + channel % width, width),
                    false => (channel * depth, 1),
                };
                for (position, sum) in sums.iter_mut().enumerate() {
                    *sum = bias.map_or(0.0, |bias| bias[channel]);
                    for tap in 0..taps {
                        let Tap::Inside(at) = locate(&windows, position, tap, transposed) else {
                            continue;
                        };
                        for source in 0..depth {
                            *sum += data[(plane / width * depth + source) * inputs + at]
                                * weights[(first_filter + source * filter_step) * taps + tap];
                        }
                    }
                }
            }
        });
        Ok(())
    })
}

fn pool(resize: &mut Resize<'_>, op: &Pool) -> Result {
    let (windows, pooling) = (op.resolve(resize.input(0).shape)?, op.pooling);
    let [inputs, outputs, taps] = extents(&windows);
    resize.launch(move |io| {
        let data = io.input::<f64>(0);
        for (index, result) in io.output::<f64>().iter_mut().enumerate() {
            let value = |tap| match locate(&windows, index % outputs, tap, false) {
                Tap::Inside(at) => Some(data[index / outputs * inputs + at]),
                Tap::Padding => (pooling == Pooling::PaddedMean).then_some(0.0),
                Tap::Nowhere => None,
            };
            let values = (0..taps).filter_map(value);
            *result = match pooling {
                Pooling::Max => values.fold(f64::NEG_INFINITY, f64::max),
                _ => values.clone().sum::<f64>() / values.count() as f64,
            };
        }
        Ok(())
    })
}

/// Copies the input with each lane contiguous, and lets `finish` change each in place.
fn by_lane(
    resize: &mut Resize<'_>,
    lane: Lane,
    finish: impl Fn(&mut [f64]) + Send + Sync + 'static,
) -> Result {
    let (order, _, length) = stepwell_graph::kernels::arrange_lanes(resize, lane)?;
    resize.set_layout(0, Layout::packed(resize.output(0).shape, &order));
    resize.launch(move |io| {
        let output = io.output::<f64>();
        output.copy_from_slice(io.input(0));
        output.chunks_exact_mut(length).for_each(&finish);
        Ok(())
    })
}

fn softmax(op: Softmax, lane: &mut [f64]) {
    let peak = lane.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    lane.iter_mut().for_each(|x| *x -= peak);
    // One peak's own 1 stays out of the sum, in which it would swamp the small terms.
    let peaks = lane.iter().filter(|&&x| x == 0.0).count() as f64;
    let rest = peaks - 1.0 + lane.iter().filter(|&&x| x != 0.0).map(|x| x.exp()).sum::<f64>();
    let log_sum = rest.ln_1p();
    lane.iter_mut().for_each(|x| *x = if op.log { *x - log_sum } else { x.exp() / (1.0 + rest) });
}

fn normalize(op: Normalize, lane: &mut [f64]) {
    let length = lane.len() as f64;
    let mean = if op.center { lane.iter().sum::<f64>() / length } else { 0.0 };
    let variance = lane.iter().map(|x| (x - mean) * (x - mean)).sum::<f64>() / length;
    let deviation = (variance + f64::from(op.epsilon)).sqrt();
    lane.iter_mut().for_each(|x| *x = (*x - mean) / deviation);
}
