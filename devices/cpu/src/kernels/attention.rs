//! Attention, one head at a time, so that the scores never leave the cache.
//!
//! Many queries pack the keys and values and use the matrix product. A few, as in decoding, read
//! them where they lie, since packing would copy the whole cache for each token.
#![expect(unsafe_code, reason = "threads write the interleaved heads of one result")]

use stepwell_components::device::SerialStream;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Dims, Layout, Result, dense_strides, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::Attention;
use stepwell_graph::ops::rules::broadcast_strides;

use super::matmul::with_contiguous_rows;
use crate::InstructionSet;
use crate::head::{Tail, require_f32};
use crate::matrix::{Matrix, share};
use crate::nest::{Nest, in_order};
use crate::product::{Axis, Packing, VaryingProduct, unpacked};
use crate::simd::{
    MAX_LANES, Simd, SimdBase, SimdFloat, dispatch, for_each_vector, keep_first, math, read, splat,
    write,
};

/// The most queries whose scores are held at once.
const BAND: usize = 32;

pub(super) fn kernel(
    isa: InstructionSet,
    &op: &Attention,
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    require_f32(request)?;
    Ok(KernelMod::from_fn(move |resize| plan(isa, resize, op)))
}

/// One operand as a matrix for each head.
struct Heads {
    /// From the number of a head of the result to that of the operand's own matrix.
    numbers: Nest,
    /// From that number to the matrix's first element.
    offsets: Nest,
    /// The distance between two rows and between two columns. It is 0 where there is only one.
    strides: [usize; 2],
}

impl Heads {
    /// `data` has these strides, and is read as `seen`, which has the same matrices.
    fn new(batch: &[usize], seen: &[usize], data: &[usize], strides: &[usize]) -> Self {
        let (own, outer) = (&seen[..seen.len().saturating_sub(2)], data.len().saturating_sub(2));
        let numbers = broadcast_strides(own, &dense_strides(own), batch.len());
        let matrix = broadcast_strides(&data[outer..], &strides[outer..], 2);
        Self {
            numbers: Nest::new(batch, &in_order(batch.len()), &[numbers]),
            offsets: Nest::new(data, &in_order(outer), &[Dims::from_slice(strides)]),
            strides: [matrix[0], matrix[1]],
        }
    }

    /// Input `index`, read as if it had the shape of the input after it.
    fn regrouped(resize: &mut Resize<'_>, batch: &[usize], index: usize) -> Self {
        let (data, seen) = (resize.input(index), resize.input(index + 1).shape);
        if data.shape.ends_with(&seen[seen.len() - 2..]) {
            return Self::new(batch, seen, data.shape, &resize.accept(index).strides());
        }
        Self::new(batch, seen, seen, &dense_strides(seen))
    }

    fn matrix<'a>(&self, data: &'a [f32], head: usize) -> &'a [f32] {
        if data.is_empty() {
            data
        } else {
            &data[self.offsets.offset(0, self.numbers.offset(0, head))..]
        }
    }
}

/// The sizes and strides of one head.
#[derive(Clone, Copy)]
struct Sizes {
    op: Attention,
    queries: usize,
    keys: usize,
    depth: usize,
    query_stride: usize,
    key_stride: usize,
    value_stride: usize,
    mask_strides: [usize; 2],
}

/// The operands of one head.
struct Head<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    mask: Option<&'a [f32]>,
}

/// The two products, for a band of queries.
struct Packed {
    scores: VaryingProduct,
    mix: VaryingProduct,
    band: usize,
}

fn plan(isa: InstructionSet, resize: &mut Resize<'_>, op: Attention) -> Result {
    let shape = resize.output(0).shape;
    if shape.contains(&0) {
        return Ok(());
    }
    let (batch, &[queries, width]) =
        shape.split_last_chunk().expect("the shape rule gives matrices");
    let query = with_contiguous_rows(resize, 0);
    let (keys, depth) = (
        op.scores(resize.inputs())?.last().copied().unwrap_or(0),
        query.shape[query.shape.len() - 1],
    );
    let query = Heads::new(batch, query.shape, query.shape, &query.strides());
    let (key, value) = (Heads::regrouped(resize, batch, 1), Heads::regrouped(resize, batch, 3));
    let mask = (resize.inputs().len() > 5).then(|| with_contiguous_rows(resize, 5));
    let mask = mask.map(|mask| Heads::new(batch, mask.shape, mask.shape, &mask.strides()));

    let [depth_stride, key_stride] =
        if op.transpose_key { [key.strides[1], key.strides[0]] } else { key.strides };
    let ([query_stride, _], [value_stride, width_stride]) = (query.strides, value.strides);
    let mask_strides = mask.as_ref().map_or([0; 2], |mask| mask.strides);
    let sizes =
        Sizes { op, queries, keys, depth, query_stride, key_stride, value_stride, mask_strides };

    let band = queries.div_ceil(queries.div_ceil(BAND)).next_multiple_of(8).min(queries);
    let in_place = queries <= unpacked::MOST_ROWS && depth_stride == 1 && width_stride == 1;
    let packed = (!in_place && keys > 0).then(|| {
        let product =
            |packing, stride| VaryingProduct::strided(isa, packing, (band, stride), queries);
        let key =
            Packing::new(isa, Axis::strided(depth, depth_stride), Axis::strided(keys, key_stride));
        let value = Packing::new(
            isa,
            Axis::strided(keys, value_stride),
            Axis::strided(width, width_stride),
        );
        Packed { scores: product(key, query_stride), mix: product(value, keys), band }
    });
    let scratch = packed.as_ref().map_or(keys, |packed| packed.length() + band * keys);
    let count = elements(batch);
    let blocks = resize
        .split((count * queries.max(8)).saturating_mul(keys) / 80 * (depth + width + 32), count);
    resize.workspace::<f32>(scratch.next_multiple_of(MAX_LANES) * resize.workers(blocks))?;

    // The heads of one query lie side by side, as the projection that usually follows wants.
    let heads = if batch.len() == 2 { batch[1] } else { 1 };
    if heads > 1 {
        resize.set_layout(0, Layout::packed(shape, &[0, 2, 1, 3]));
    }
    resize.launch(move |io| {
        let (output, workspace) =
            (Matrix::new(io.output(), count / heads * queries, heads * width), io.workspace());
        let inputs = [0, 1, 3].map(|index| io.input::<f32>(index));
        let mask = mask.as_ref().map(|mask| (mask, io.input::<f32>(5)));
        io.stream().for_each_block(blocks, workspace, |block, scratch| {
            for index in share(count, blocks, block) {
                let head = &Head {
                    query: query.matrix(inputs[0], index),
                    key: key.matrix(inputs[1], index),
                    value: value.matrix(inputs[2], index),
                    mask: mask.map(|(mask, data)| mask.matrix(data, index)),
                };
                let (top, left) = (index / heads * queries, index % heads * width);
                // SAFETY: each head is in one block, and has a rectangle of its own.
                let mut result =
                    unsafe { output.shared_part(top..top + queries, left..left + width) };
                match &packed {
                    Some(packed) => packed.attend(isa, &sizes, head, scratch, &mut result),
                    None => attend_in_place(isa, &sizes, head, &mut scratch[..keys], &mut result),
                }
            }
        });
        Ok(())
    })
}

impl Packed {
    fn length(&self) -> usize {
        self.scores.workspace() + self.mix.workspace()
    }

    fn attend(
        &self,
        isa: InstructionSet,
        sizes: &Sizes,
        head: &Head<'_>,
        scratch: &mut [f32],
        result: &mut Matrix<'_>,
    ) {
        let mut scores = scratch;
        let mut key = self.scores.prepare(head.key, &mut scores);
        let mut value = self.mix.prepare(head.value, &mut scores);
        let plain = (&Tail::default(), (0, 0));
        for top in (0..sizes.queries).step_by(self.band) {
            let rows = self.band.min(sizes.queries - top);
            let query = head.query.get(top * sizes.query_stride..).unwrap_or_default();
            key.run(&SerialStream, query, Matrix::new(scores, rows, sizes.keys), plain);
            let mut scales = [0.0; BAND];
            let (lanes, factors) = (&mut scores[..rows * sizes.keys], &mut scales);
            dispatch!(isa, simd => {
                // Each pass covers all the rows, so that short ones need not wait for each other.
                for (row, lane) in lanes.chunks_exact_mut(sizes.keys).enumerate() {
                    factors[row] = mask(simd, sizes, head, top + row, lane);
                }
                for (lane, factor) in lanes.chunks_exact_mut(sizes.keys).zip(factors) {
                    *factor = weigh(simd, sizes.op, *factor, lane);
                }
            });
            let mut part = result.part(top..top + rows, 0..result.columns());
            let whole = part.part(0..rows, 0..part.columns());
            value.run(&SerialStream, scores, whole, plain);
            dispatch!(isa, simd => for (row, &scale) in scales[..rows].iter().enumerate() {
                multiply(simd, part.row(row), scale);
            });
        }
    }
}

#[inline(always)]
fn multiply<S: Simd>(simd: S, row: &mut [f32], factor: f32) {
    for_each_vector!(S, row.len(), |at, count| {
        write(simd, read(simd, row, at, count) * factor, row, at, count);
    });
}

/// Scales and masks the scores of query number `row`, and returns the largest.
#[inline(always)]
fn mask<S: Simd>(simd: S, sizes: &Sizes, head: &Head<'_>, row: usize, scores: &mut [f32]) -> f32 {
    let ([down, across], scale) = (sizes.mask_strides, sizes.op.scale);
    let mask = head.mask.map_or(&[0.0][..], |mask| &mask[row * down..]);
    // A NaN may be missed here, but then spoils the sum.
    let mut peak = splat(simd, f32::NEG_INFINITY);
    for_each_vector!(S, scores.len(), |at, count| {
        let added = if across == 0 { splat(simd, mask[0]) } else { read(simd, mask, at, count) };
        let score = read(simd, scores, at, count).mul_add(scale, added);
        peak = peak.max(keep_first(simd, score, count, f32::NEG_INFINITY));
        write(simd, score, scores, at, count);
    });
    peak.reduce_max()
}

/// Turns masked scores into weights, but for a factor, which it returns.
#[inline(always)]
fn weigh<S: Simd>(simd: S, op: Attention, peak: f32, scores: &mut [f32]) -> f32 {
    let mut sum = splat(simd, 0.0);
    for_each_vector!(S, scores.len(), |at, count| {
        let weight = math::exp_of_negative(simd, read(simd, scores, at, count) - peak);
        sum += keep_first(simd, weight, count, 0.0);
        write(simd, weight, scores, at, count);
    });
    let factor = sum.reduce_sum().recip();
    if factor.is_nan() && op.zero_nan {
        scores.fill(0.0);
        return 1.0;
    }
    factor
}

fn attend_in_place(
    isa: InstructionSet,
    sizes: &Sizes,
    head: &Head<'_>,
    scores: &mut [f32],
    result: &mut Matrix<'_>,
) {
    dispatch!(isa, simd => for row in 0..sizes.queries {
        let mut scale = 1.0;
        if !scores.is_empty() {
            let query = &head.query[row * sizes.query_stride..][..sizes.depth];
            unpacked::by_columns(simd, query, (head.key, sizes.key_stride), scores);
            let peak = mask(simd, sizes, head, row, scores);
            scale = weigh(simd, sizes.op, peak, scores);
        }
        unpacked::by_rows(simd, scores, (head.value, sizes.value_stride), result.row(row));
        multiply(simd, result.row(row), scale);
    });
}
