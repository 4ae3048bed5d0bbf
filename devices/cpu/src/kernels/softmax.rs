//! Softmax and its logarithm. Vectors run along long contiguous lanes, and across any others.
#![expect(unsafe_code, reason = "threads write interleaved columns of one result")]

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Dims, Layout, Result, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::kernels::arrange_lanes;
use stepwell_graph::ops::Softmax;

use super::lanes::{MOST_TOGETHER, together};
use super::reduce::{Span, fold_lane};
use crate::InstructionSet;
use crate::head::require_f32;
use crate::matrix::{Matrix, share};
use crate::simd::{
    Floats, MAX_LANES, Select, Simd, SimdBase, dispatch, for_each_vector, keep_first, math, read,
    splat, write,
};

/// Lanes up to this long are worth a copy that lays them side by side.
const SHORT: usize = 24;

/// The lanes that lie side by side and go through each pass together.
const STRIP: usize = 256;

pub(super) fn kernel(
    isa: InstructionSet,
    &op: &Softmax,
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    require_f32(request)?;
    Ok(KernelMod::from_fn(move |resize| {
        resize.may_overwrite(0);
        match side_by_side(resize, op)? {
            Some(span) => plan_across(isa, resize, op.log, span),
            None => plan_along(isa, resize, op),
        }
    }))
}

/// Takes the input with its lanes side by side, if they are so already or are short.
fn side_by_side(resize: &mut Resize<'_>, op: Softmax) -> Result<Option<Span>> {
    let (shape, mut order) =
        (resize.input(0).shape, resize.input(0).layout.order(resize.input(0).shape));
    let axes = op.lane.axes(shape.len())?;
    let (1, Some(mut place)) = (axes.len(), order.iter().position(|axis| axes.contains(axis)))
    else {
        return Ok(None);
    };
    let inner = |order: &[usize], place| {
        elements(&order[place + 1..].iter().map(|&axis| shape[axis]).collect::<Dims>())
    };
    if inner(&order, place) < MAX_LANES && shape[axes.start] <= SHORT {
        order[..=place].rotate_right(1);
        place = 0;
    }
    let span = Span { length: shape[axes.start], inner: inner(&order, place) };
    if span.inner < MAX_LANES || span.length == 0 {
        return Ok(None);
    }
    resize.require(0, Layout::packed(shape, &order));
    resize.set_layout(0, Layout::packed(shape, &order));
    Ok(Some(span))
}

fn plan_along(isa: InstructionSet, resize: &mut Resize<'_>, op: Softmax) -> Result {
    let (shape, (order, _, length)) = (resize.output(0).shape, arrange_lanes(resize, op.lane)?);
    resize.set_layout(0, Layout::packed(shape, &order));
    let blocks = resize.split(elements(shape) / 4, elements(shape) / length.max(1));
    let group = together(length) * length;
    resize.launch(move |io| {
        let input = io.source::<f32>(0);
        io.stream().for_each_run(blocks, io.output::<f32>(), length, |first, output| {
            dispatch!(isa, simd => for (index, lanes) in output.chunks_mut(group).enumerate() {
                let input = input.map(|input| &input[first * length + index * group..][..lanes.len()]);
                match op.log {
                    true => along::<_, true>(simd, length, input, lanes),
                    false => along::<_, false>(simd, length, input, lanes),
                }
            });
        });
        Ok(())
    })
}

fn plan_across(isa: InstructionSet, resize: &mut Resize<'_>, log: bool, span: Span) -> Result {
    let (count, Span { length, inner }) = (elements(resize.output(0).shape), span);
    let (rows, strips) = (count / inner, inner.div_ceil(STRIP));
    let parts = rows / length * strips;
    let blocks = resize.split(count / 4, parts);
    resize.launch(move |io| {
        let (input, output) = (io.source::<f32>(0), Matrix::new(io.output(), rows, inner));
        io.stream().for_each_block::<()>(blocks, &mut [], |block, _| {
            for part in share(parts, blocks, block) {
                let (top, left) = (part / strips * length, part % strips * STRIP);
                // SAFETY: each strip of each slab is one part, which one block has.
                let strip = &mut unsafe {
                    output.shared_part(top..top + length, left..inner.min(left + STRIP))
                };
                let input = input.map(|input| (&input[top * inner + left..], inner));
                dispatch!(isa, simd => match log {
                    true => across::<_, true>(simd, input, strip),
                    false => across::<_, false>(simd, input, strip),
                });
            }
        });
        Ok(())
    })
}

/// Sums of the powers of elements from which the largest has been taken. For a logarithm, the
/// peaks' own 1s are counted apart, since they would swamp the small terms.
#[derive(Clone, Copy)]
struct Powers<V> {
    peaks: V,
    others: V,
}

/// Adds the power of `shifted` to `sums`, and returns what the result has until they are known.
#[inline(always)]
fn add_power<S: Simd, const LOG: bool>(
    simd: S,
    sums: &mut Powers<Floats<S>>,
    shifted: Floats<S>,
) -> Floats<S> {
    let power = math::exp(simd, shifted);
    if !LOG {
        sums.others += power;
        return power;
    }
    let is_peak = shifted.simd_eq(0.0);
    sums.peaks = is_peak.select(sums.peaks + 1.0, sums.peaks);
    sums.others = is_peak.select(sums.others, sums.others + power);
    shifted
}

/// What [`correct`] takes.
#[inline(always)]
fn correction<S: Simd, const LOG: bool>(simd: S, sums: Powers<Floats<S>>) -> Floats<S> {
    if LOG {
        math::log1p(simd, sums.peaks - 1.0 + sums.others)
    } else {
        splat(simd, 1.0) / sums.others
    }
}

#[inline(always)]
fn correct<S: Simd, const LOG: bool>(value: Floats<S>, correction: Floats<S>) -> Floats<S> {
    if LOG { value - correction } else { value * correction }
}

/// Fills a few contiguous lanes of `length` from `input`, or from themselves. The search for a
/// peak may miss a NaN, which then spoils the sum.
#[inline(always)]
fn along<S: Simd, const LOG: bool>(
    simd: S,
    length: usize,
    input: Option<&[f32]>,
    lanes: &mut [f32],
) {
    let (zero, mut peaks) = (splat(simd, 0.0), [0.0; MOST_TOGETHER]);
    for (lane, peak) in input.unwrap_or(lanes).chunks(length).zip(&mut peaks) {
        *peak = fold_lane(
            simd,
            lane,
            f32::NEG_INFINITY,
            #[inline(always)]
            |x| x,
            #[inline(always)]
            |a, b| a.max(b),
        );
    }
    let mut totals = Powers { peaks: [0.0; MOST_TOGETHER], others: [0.0; MOST_TOGETHER] };
    for (index, lane) in lanes.chunks_mut(length).enumerate() {
        let (input, mut sums) =
            (input.map(|input| &input[index * length..]), Powers { peaks: zero, others: zero });
        for_each_vector!(S, length, |at, count| {
            let shifted = read(simd, input.unwrap_or(lane), at, count) - peaks[index];
            let shifted = keep_first(simd, shifted, count, f32::NEG_INFINITY);
            write(simd, add_power::<S, LOG>(simd, &mut sums, shifted), lane, at, count);
        });
        totals.others[index] = sums.others.reduce_sum();
        if LOG {
            totals.peaks[index] = sums.peaks.reduce_sum();
        }
    }
    let mut corrections = [0.0; MOST_TOGETHER];
    for_each_vector!(S, MOST_TOGETHER, |at, count| {
        write(simd, correction::<S, LOG>(simd, totals.read(simd, at)), &mut corrections, at, count);
    });
    for (lane, correction) in lanes.chunks_mut(length).zip(corrections) {
        for_each_vector!(S, length, |at, count| {
            let value = correct::<S, LOG>(read(simd, lane, at, count), splat(simd, correction));
            write(simd, value, lane, at, count);
        });
    }
}

/// The same for the columns of `strip`. The input comes with the distance between its rows.
#[inline(always)]
fn across<S: Simd, const LOG: bool>(
    simd: S,
    input: Option<(&[f32], usize)>,
    strip: &mut Matrix<'_>,
) {
    let (rows, width, mut peaks) = (strip.rows(), strip.columns(), [f32::NEG_INFINITY; STRIP]);
    let given = |row: usize| input.map(|(input, stride)| &input[row * stride..]);
    for row in 0..rows {
        let line = given(row).unwrap_or(strip.row(row));
        for_each_vector!(S, width, |at, count| {
            let peak = read(simd, &peaks, at, MAX_LANES).max(read(simd, line, at, count));
            write(simd, peak, &mut peaks, at, MAX_LANES);
        });
    }
    let mut totals = Powers { peaks: [0.0; STRIP], others: [0.0; STRIP] };
    for row in 0..rows {
        let (input, line) = (given(row), strip.row(row));
        for_each_vector!(S, width, |at, count| {
            let shifted =
                read(simd, input.unwrap_or(line), at, count) - read(simd, &peaks, at, MAX_LANES);
            let mut sums = totals.read(simd, at);
            write(simd, add_power::<S, LOG>(simd, &mut sums, shifted), line, at, count);
            write(simd, sums.others, &mut totals.others, at, MAX_LANES);
            if LOG {
                write(simd, sums.peaks, &mut totals.peaks, at, MAX_LANES);
            }
        });
    }
    let corrections = &mut peaks;
    for at in (0..width).step_by(Floats::<S>::LEN) {
        write(simd, correction::<S, LOG>(simd, totals.read(simd, at)), corrections, at, MAX_LANES);
    }
    for row in 0..rows {
        let line = strip.row(row);
        for_each_vector!(S, width, |at, count| {
            let value = correct::<S, LOG>(
                read(simd, line, at, count),
                read(simd, corrections, at, MAX_LANES),
            );
            write(simd, value, line, at, count);
        });
    }
}

impl<const N: usize> Powers<[f32; N]> {
    /// A whole vector of them.
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, at: usize) -> Powers<Floats<S>> {
        Powers {
            peaks: read(simd, &self.peaks, at, MAX_LANES),
            others: read(simd, &self.others, at, MAX_LANES),
        }
    }
}
