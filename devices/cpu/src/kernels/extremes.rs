//! ArgMax and ArgMin. As in NumPy, a NaN beats every number.

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{DType, Layout, Result, elements, with_element};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{ArgExtreme, rules};

use super::reduce::{Span, fold_lane};
use crate::InstructionSet;
use crate::elementwise::scalar::Number;
use crate::simd::{
    Floats, MAX_LANES, Select, Simd, SimdBase, SimdFloat, SimdMask, dispatch, for_each_vector,
    math, read,
};

pub(super) fn kernel(
    isa: InstructionSet,
    &op: &ArgExtreme,
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    Ok(match request.dtypes[0] {
        DType::F32 => KernelMod::from_fn(move |resize| {
            plan(resize, op, move |span, input, output| match span.inner {
                _ if u32::try_from(span.length).is_err() => among_numbers(op, span, input, output),
                1 => dispatch!(isa, simd => along_lanes(simd, op, span, input, output)),
                _ => dispatch!(isa, simd => down_columns(simd, op, span, input, output)),
            })
        }),
        dtype => with_element!(dtype, T => KernelMod::from_fn(move |resize| {
            plan(resize, op, move |span, input, output| among_numbers::<T>(op, span, input, output))
        })),
    })
}

fn plan<T: Number>(
    resize: &mut Resize<'_>,
    op: ArgExtreme,
    run: impl Fn(Span, &[T], &mut [i64]) + Send + Sync + 'static,
) -> Result {
    let (input, results) = (resize.input(0), elements(resize.output(0).shape));
    let (shape, axis) = (input.shape, rules::axis(op.axis, input.shape.len())?);
    let mut span = Span::along(shape, axis);
    // Contiguous lanes stay so, unless they are short and many could lie side by side.
    if input.strides()[axis] == 1 && (span.length >= 4 * MAX_LANES || span.inner < MAX_LANES) {
        let order: Vec<_> = (0..shape.len()).filter(|&other| other != axis).chain([axis]).collect();
        resize.require(0, Layout::packed(shape, &order));
        span.inner = 1;
    }
    let blocks = resize.split(elements(shape) / 8, results);
    resize.launch(move |io| {
        let output = io.output();
        span.share(io.stream(), blocks, io.input(0), output, |input, output| {
            run(span, input, output)
        });
        Ok(())
    })
}

fn among_numbers<T: Number>(op: ArgExtreme, span: Span, input: &[T], output: &mut [i64]) {
    let beats = |a: T, b: T| if op.largest { a > b } else { a < b } || a.is_nan() && !b.is_nan();
    let wins = |best: T, next: T| if op.last { !beats(best, next) } else { beats(next, best) };
    for (index, result) in output.iter_mut().enumerate() {
        let values = span.lane(index).map(|offset| input[offset]).enumerate();
        let best = values.reduce(|best, next| if wins(best.1, next.1) { next } else { best });
        *result = best.map_or(0, |(position, _)| position as i64);
    }
}

/// Finds the extreme of each contiguous lane, and then where it is.
#[inline(always)]
fn along_lanes<S: Simd>(simd: S, op: ArgExtreme, span: Span, input: &[f32], output: &mut [i64]) {
    let (sign, lanes) = (if op.largest { 1.0 } else { -1.0 }, Floats::<S>::LEN);
    for (lane, result) in input.chunks(span.length).zip(output) {
        let best = sign
            * fold_lane(
                simd,
                lane,
                f32::NEG_INFINITY,
                #[inline(always)]
                |x| x * sign,
                #[inline(always)]
                |a, b| math::max::<S>(a, b),
            );
        let vectors = lane.len().div_ceil(lanes);
        for at in
            (0..vectors).map(|index| lanes * if op.last { vectors - 1 - index } else { index })
        {
            let (values, count) =
                (read(simd, lane, at, lane.len() - at), lanes.min(lane.len() - at));
            let found = (values.simd_eq(best) | values.is_nan()).to_bitmask() & !(!0 << count);
            if found != 0 {
                *result = at as i64
                    + i64::from(if op.last { found.ilog2() } else { found.trailing_zeros() });
                break;
            }
        }
    }
}

#[inline(always)]
fn down_columns<S: Simd>(simd: S, op: ArgExtreme, span: Span, input: &[f32], output: &mut [i64]) {
    let sign = if op.largest { 1.0 } else { -1.0 };
    for (index, results) in output.chunks_mut(span.inner).enumerate() {
        let slab = &input[index * span.length * span.inner..];
        for_each_vector!(S, results.len(), |at, count| {
            let row = |step: usize| if op.last { span.length - 1 - step } else { step };
            let mut best = read(simd, slab, row(0) * span.inner + at, count) * sign;
            let mut places = S::u32s::splat(simd, row(0) as u32);
            for row in (1..span.length).map(row) {
                let values = read(simd, slab, row * span.inner + at, count) * sign;
                let wins = !(values.simd_le(best) | best.is_nan());
                (best, places) = (
                    wins.select(values, best),
                    wins.select(S::u32s::splat(simd, row as u32), places),
                );
            }
            for (result, &place) in results[at..at + count].iter_mut().zip(places.as_slice()) {
                *result = place.into();
            }
        });
    }
}
