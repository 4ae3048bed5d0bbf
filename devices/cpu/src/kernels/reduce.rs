//! Reductions and running sums.

use std::ops::{Add, Mul};

use stepwell_components::device::Stream;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{DType, Dims, Layout, Result, elements, with_element};
use stepwell_graph::Backend;
use stepwell_graph::ops::{Accumulate, Binary, Reduce, Reduction, rules};

use super::{extremes, typed_kernel};
use crate::InstructionSet;
use crate::elementwise::scalar::Number;
use crate::simd::{
    Floats, Simd, SimdBase, dispatch, for_each_vector, keep_first, math, read, splat, write,
};

pub(super) fn register(backend: &mut Backend, isa: InstructionSet) {
    backend
        .add_kernel(move |&op: &Reduce, request| {
            Ok(match request.dtypes[0] {
                DType::Bool => reduce_kernel(op, reduce_flags),
                DType::F32 => reduce_kernel(op, move |how, span, input, output| {
                    reduce_floats(isa, how, span, input, output)
                }),
                dtype => with_element!(dtype, T => reduce_kernel(op, reduce_numbers::<T>)),
            })
        })
        .add_kernel(move |op, request| extremes::kernel(isa, op, request))
        .add_kernel(|&op: &Accumulate, request| Ok(typed_kernel!(request, op, accumulate)));
}

fn reduce_kernel<T: Number>(
    op: Reduce,
    run: impl Fn(Reduction, Span, &[T], &mut [T]) + Copy + Send + Sync + 'static,
) -> KernelMod {
    KernelMod::from_fn(move |resize| reduce(resize, op, run))
}

/// A tensor as slabs of `length` rows of `inner` elements. Each slab reduces to one row.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub length: usize,
    pub inner: usize,
}

impl Span {
    pub(super) fn along(shape: &[usize], axis: usize) -> Self {
        Self { length: shape[axis], inner: elements(&shape[axis + 1..]) }
    }

    /// Shares the results between blocks, and calls `work(input, results)` on whole slabs, or on
    /// some columns of one.
    pub(super) fn share<T: Sync, R: Send>(
        self,
        stream: &dyn Stream,
        blocks: usize,
        input: &[T],
        output: &mut [R],
        work: impl Fn(&[T], &mut [R]) + Sync,
    ) {
        let Self { length, inner } = self;
        let grain = if output.len() >= blocks * inner { inner } else { inner.min(128) };
        stream.for_each_run(blocks, output, grain, |first, mut results| {
            let (slab, column) = (first * grain / inner, first * grain % inner);
            if column > 0 {
                let rest = results.split_off_mut(..results.len().min(inner - column));
                work(
                    input.get(slab * length * inner + column..).unwrap_or_default(),
                    rest.expect("it fits"),
                );
            }
            if !results.is_empty() {
                work(&input[(slab + usize::from(column > 0)) * length * inner..], results);
            }
        });
    }

    /// The offsets of the elements that make result number `index`.
    pub(super) fn lane(self, index: usize) -> impl Iterator<Item = usize> {
        let first = index / self.inner * self.length * self.inner + index % self.inner;
        (0..self.length).map(move |step| first + step * self.inner)
    }
}

fn reduce<T: Number>(
    resize: &mut Resize<'_>,
    op: Reduce,
    run: impl Fn(Reduction, Span, &[T], &mut [T]) + Send + Sync + 'static,
) -> Result {
    let (input, axes) = (resize.input(0), op.resolve(resize.inputs())?);
    let shape = input.shape;
    // The reduced axes go side by side, where the innermost of them lies already.
    let present = input.layout.order(shape);
    let end = present
        .iter()
        .rposition(|&axis| axes.contains(&axis) && shape[axis] != 1)
        .map_or(present.len(), |last| last + 1);
    let kept = |order: &[usize]| -> Dims {
        order.iter().copied().filter(|axis| !axes.contains(axis)).collect()
    };
    let (outer, inner) = (kept(&present[..end]), kept(&present[end..]));
    let reduced: Dims = present.iter().copied().filter(|axis| axes.contains(axis)).collect();
    resize.require(0, Layout::packed(shape, &[&outer[..], &reduced, &inner].concat()));

    let mut order = [&outer[..], if op.keep_dims { &reduced } else { &[] }, &inner].concat();
    if !op.keep_dims {
        order.iter_mut().for_each(|axis| *axis -= axes.iter().filter(|&gone| gone < axis).count());
    }
    resize.set_layout(0, Layout::packed(resize.output(0).shape, &order));

    let size = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).product();
    let span = Span { length: size(&reduced), inner: size(&inner) };
    let blocks = resize.split(elements(shape) / 16, size(&outer) * span.inner.div_ceil(128));
    resize.launch(move |io| {
        let output = io.output();
        span.share(io.stream(), blocks, io.input(0), output, |input, output| {
            run(op.reduction, span, input, output)
        });
        Ok(())
    })
}

/// The identity and the operator of a reduction.
fn monoid<T: Number>(reduction: Reduction) -> (T, Binary) {
    match reduction {
        Reduction::Sum | Reduction::Mean => (T::ZERO, Binary::Add),
        Reduction::Prod => (T::ONE, Binary::Mul),
        Reduction::Max => (T::LOWEST, Binary::Max),
        Reduction::Min => (T::HIGHEST, Binary::Min),
    }
}

fn reduce_numbers<T: Number>(reduction: Reduction, span: Span, input: &[T], output: &mut [T]) {
    let (identity, op) = monoid::<T>(reduction);
    for (index, result) in output.iter_mut().enumerate() {
        let values = span.lane(index).map(|offset| input[offset]);
        let total = || values.map(|value| value.as_()).sum::<f64>();
        *result = match reduction {
            Reduction::Mean => T::from_f64(total() / span.length as f64),
            // Narrow floats would stop growing after a few thousand terms.
            Reduction::Sum if T::IS_REAL => T::from_f64(total()),
            _ => span
                .lane(index)
                .fold(identity, |sum, offset| T::binary(op, sum, input[offset]).unwrap_or(sum)),
        };
    }
}

fn reduce_flags(reduction: Reduction, span: Span, input: &[u8], output: &mut [u8]) {
    reduce_numbers(reduction, span, input, output);
    // The minimum of no bytes is 255, which is not a boolean.
    output.iter_mut().for_each(|flag| *flag = u8::from(*flag != 0));
}

fn reduce_floats(
    isa: InstructionSet,
    reduction: Reduction,
    span: Span,
    input: &[f32],
    output: &mut [f32],
) {
    #[inline(always)]
    fn generic<S: Simd>(
        simd: S,
        reduction: Reduction,
        span: Span,
        input: &[f32],
        output: &mut [f32],
    ) {
        let (identity, op) = monoid::<f32>(reduction);
        macro_rules! fold {
            ($combine:expr) => {
                fold(
                    simd,
                    span,
                    input,
                    output,
                    identity,
                    #[inline(always)]
                    |a, b| $combine(a, b),
                )
            };
        }
        match op {
            Binary::Add => fold!(Add::add),
            Binary::Mul => fold!(Mul::mul),
            Binary::Max => fold!(math::max::<S>),
            _ => fold!(math::min::<S>),
        }
        if reduction == Reduction::Mean {
            output.iter_mut().for_each(|sum| *sum /= span.length as f32);
        }
    }
    dispatch!(isa, simd => generic(simd, reduction, span, input, output));
}

#[inline(always)]
fn fold<S: Simd>(
    simd: S,
    Span { length, inner }: Span,
    input: &[f32],
    output: &mut [f32],
    identity: f32,
    combine: impl Fn(Floats<S>, Floats<S>) -> Floats<S> + Copy,
) {
    for (index, results) in output.chunks_mut(inner).enumerate() {
        let slab = &input[index * length * inner..]
            [..(length * inner + results.len()).saturating_sub(inner)];
        if inner == 1 {
            results[0] = fold_lane(
                simd,
                slab,
                identity,
                #[inline(always)]
                |x| x,
                combine,
            );
            continue;
        }
        results.fill(identity);
        // A few rows at a time, to store less often than it loads.
        for rows in slab.chunks(8 * inner) {
            for_each_vector!(S, results.len(), |at, count| {
                let mut sum = splat(simd, identity);
                for row in rows.chunks(inner) {
                    sum = combine(sum, read(simd, row, at, count));
                }
                write(simd, combine(read(simd, results, at, count), sum), results, at, count);
            });
        }
    }
}

/// Combines `map` of every element of a contiguous lane.
#[inline(always)]
pub(super) fn fold_lane<S: Simd>(
    simd: S,
    lane: &[f32],
    identity: f32,
    map: impl Fn(Floats<S>) -> Floats<S>,
    combine: impl Fn(Floats<S>, Floats<S>) -> Floats<S>,
) -> f32 {
    let lanes = Floats::<S>::LEN;
    // Four sums hide the latency of one.
    let mut sums = [splat(simd, identity); 4];
    let mut groups = lane.chunks_exact(4 * lanes);
    for group in &mut groups {
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = combine(*sum, map(read(simd, group, index * lanes, lanes)));
        }
    }
    let (mut sum, rest) =
        (combine(combine(sums[0], sums[1]), combine(sums[2], sums[3])), groups.remainder());
    for_each_vector!(S, rest.len(), |at, count| {
        sum = combine(sum, keep_first(simd, map(read(simd, rest, at, count)), count, identity));
    });
    for _ in 0..lanes.ilog2() {
        let (even, odd) = sum.deinterleave(sum);
        sum = combine(even, odd);
    }
    sum[0]
}

fn accumulate<T: Number>(resize: &mut Resize<'_>, op: Accumulate) -> Result {
    let combine = |op, a, b| T::binary(op, a, b).unwrap_or(a);
    let identity = if op.combine == Binary::Mul { T::ONE } else { T::LOWEST };
    match op.combine {
        // Sums are common, and get loops of their own.
        Binary::Add => running(resize, op, T::ZERO, move |a, b| combine(Binary::Add, a, b)),
        other => running(resize, op, identity, move |a, b| combine(other, a, b)),
    }
}

fn running<T: Number>(
    resize: &mut Resize<'_>,
    op: Accumulate,
    identity: T,
    add: impl Fn(T, T) -> T + Send + Sync + 'static,
) -> Result {
    let shape = resize.input(0).shape;
    let span = Span::along(shape, rules::axis(resize.input(1).integer()?, shape.len())?);
    resize.launch(move |io| {
        let (input, output) = (io.input::<T>(0), io.output::<T>());
        let Span { length, inner } = span;
        let row = |step: usize| if op.reverse { length - 1 - step } else { step } * inner;
        for (input, output) in
            input.chunks_exact(length * inner).zip(output.chunks_exact_mut(length * inner))
        {
            if inner == 1 {
                let mut sum = identity;
                for at in (0..length).map(row) {
                    let before = sum;
                    sum = add(sum, input[at]);
                    output[at] = if op.exclusive { before } else { sum };
                }
                continue;
            }
            let (first, sums) = (&input[row(0)..][..inner], &mut output[row(0)..][..inner]);
            if op.exclusive {
                sums.fill(identity)
            } else {
                sums.copy_from_slice(first)
            }
            for step in 1..length {
                let terms = &input[row(step - usize::from(op.exclusive))..][..inner];
                let [before, sums] = output
                    .get_disjoint_mut([step - 1, step].map(|step| row(step)..row(step) + inner))
                    .expect("rows are disjoint");
                for ((sum, &before), &term) in sums.iter_mut().zip(&*before).zip(terms) {
                    *sum = add(before, term);
                }
            }
        }
        Ok(())
    })
}
