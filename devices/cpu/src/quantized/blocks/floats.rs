//! The product at full precision. Weights become floats in registers for a row or two. For more,
//! a piece of a panel at a time is decoded for the ordinary product.

use std::ops::Range;

use stepwell_components::device::SerialStream;
use stepwell_components::kernel::Resize;
use stepwell_graph::ops::BlockMatMul;

use super::Task;
use super::weights::{Weights, row};
use crate::InstructionSet;
use crate::head::{Launch, Tail};
use crate::matrix::Matrix;
use crate::product::{Axis, Packing, Product, Start};
use crate::quantized::tiling::{BAND_ROWS, Tiling};
use crate::simd::bytes::Words;
use crate::simd::{
    Bytes, Floats, Simd, SimdBase, SimdFloat, SimdInt, dispatch, panel_vectors, splat, write,
};

/// About how many depths are decoded at a time.
const PIECE: usize = 128;

pub(super) fn plan(
    isa: InstructionSet,
    resize: &mut Resize<'_>,
    weights: Weights,
    (rows, columns): (usize, usize),
) -> Task {
    let (depth, width) = (weights.op.depth, weights.width);
    let nanos = (depth * columns).saturating_mul(rows + 2) / (7 * isa.lanes());
    let tiling =
        Tiling::new(resize, (rows, columns, width), depth.min(PIECE) * size_of::<f32>(), nanos);
    let pieces = (rows > 2 && depth > 0).then(|| Pieces::new(isa, &weights, (rows, columns)));
    let workspace =
        pieces.as_ref().map_or(0, |pieces| pieces.depth * width * tiling.workers(resize));
    let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
        let (result, weights) = (&mut Matrix::new(output, rows, columns), &weights);
        tiling.run(io.stream(), (result, workspace), drop, |(), rows, span, mut part, scratch| {
            let (left, panel) =
                (&io.input::<f32>(0)[rows.start * depth..], weights.panel(span.start));
            match &pieces {
                Some(pieces) => pieces.multiply(isa, weights, (left, panel), &mut part, scratch),
                None => multiply_directly(isa, weights, (left, panel), &mut part),
            }
            tail.apply(rows.start, span.start, &mut part);
        });
    };
    (workspace, Box::new(run))
}

struct Pieces {
    /// Of each but the last, in whole blocks.
    depth: usize,
    /// For a whole panel and then the last, the products of a whole piece and of the last.
    products: [[Product; 2]; 2],
}

impl Pieces {
    fn new(isa: InstructionSet, weights: &Weights, (rows, columns): (usize, usize)) -> Self {
        let (op, width) = (weights.op, weights.width);
        let depth = PIECE.next_multiple_of(op.block).min(op.depth);
        let product = |length, columns| {
            let packing =
                Packing::new(isa, Axis::strided(length, columns), Axis::strided(columns, 1));
            Product::plain(isa, packing, rows.min(BAND_ROWS), op.depth)
        };
        let for_panel = |columns| [depth, op.depth % depth].map(|length| product(length, columns));
        Self { depth, products: [width, columns % width].map(for_panel) }
    }

    fn multiply(
        &self,
        isa: InstructionSet,
        weights: &Weights,
        (left, panel): (&[f32], &[f32]),
        result: &mut Matrix<'_>,
        scratch: &mut [f32],
    ) {
        let (rows, columns) = (result.rows(), result.columns());
        for first in (0..weights.op.depth).step_by(self.depth) {
            let depths = first..weights.op.depth.min(first + self.depth);
            let product = &self.products[usize::from(columns < weights.width)]
                [usize::from(depths.len() < self.depth)];
            let target = (&mut *scratch, product.packing.padded_columns());
            dispatch!(isa, simd => match panel_vectors(simd) {
                4 => decode_piece::<_, 4>(simd, weights, panel, depths, target),
                _ => decode_piece::<_, 2>(simd, weights, panel, depths, target),
            });
            let start = if first == 0 { Start::Zero } else { Start::Existing };
            let operands = (&left[first..], &scratch[..product.packing.length()], start);
            product.run(
                &SerialStream,
                operands,
                result.part(0..rows, 0..columns),
                (&Tail::default(), (0, 0)),
            );
        }
    }
}

/// Calls `visit(depth, weights)` for each of `depths`, which start with a block.
#[inline(always)]
fn decode<S: Simd, const VECTORS: usize>(
    simd: S,
    weights: &Weights,
    panel: &[f32],
    depths: Range<usize>,
    mut visit: impl FnMut(usize, [Floats<S>; VECTORS]),
) {
    let (BlockMatMul { bits, block, .. }, width) = (weights.op, VECTORS * Floats::<S>::LEN);
    let [mask, step] =
        [Words::<S>::splat(simd, (1 << bits) - 1), Words::<S>::splat(simd, bits as i32)];
    let (mut index, mut at, per_word) = (depths.start / block, depths.start, 32 / bits);
    while at < depths.end {
        let own = weights.block::<S, VECTORS>(simd, panel, index);
        for words in own.codes.chunks_exact(width) {
            let mut words = row::<S, VECTORS>(simd, words);
            for depth in at..depths.end.min(at + per_word) {
                let mut values = own.offsets;
                for ((value, word), scale) in values.iter_mut().zip(&mut words).zip(own.scales) {
                    let codes: Words<S> = word.bitcast();
                    *value = (codes & mask).to_float::<Floats<S>>().mul_add(scale, *value);
                    *word = (codes >> step).bitcast();
                }
                visit(depth, values);
            }
            at += per_word;
        }
        index += 1;
    }
}

/// Writes the first `width` columns of each of `depths`.
#[inline(always)]
fn decode_piece<S: Simd, const VECTORS: usize>(
    simd: S,
    weights: &Weights,
    panel: &[f32],
    depths: Range<usize>,
    (target, width): (&mut [f32], usize),
) {
    let (first, lanes) = (depths.start, Floats::<S>::LEN);
    // Each row is written whole, and the next overwrites what is too much.
    decode::<S, VECTORS>(
        simd,
        weights,
        panel,
        depths,
        #[inline(always)]
        |depth, values| {
            let target = &mut target[(depth - first) * width..][..VECTORS * lanes];
            for (index, value) in values.into_iter().enumerate() {
                write(simd, value, target, index * lanes, lanes);
            }
        },
    );
}

fn multiply_directly(
    isa: InstructionSet,
    weights: &Weights,
    operands: (&[f32], &[f32]),
    result: &mut Matrix<'_>,
) {
    for top in (0..result.rows()).step_by(2) {
        let rows = top..result.rows().min(top + 2);
        let (left, result) =
            (&operands.0[top * weights.op.depth..], &mut result.part(rows, 0..result.columns()));
        dispatch!(isa, simd => match (result.rows(), panel_vectors(simd)) {
            (1, 4) => tile::<_, 1, 4>(simd, weights, (left, operands.1), result),
            (_, 4) => tile::<_, 2, 4>(simd, weights, (left, operands.1), result),
            (1, _) => tile::<_, 1, 2>(simd, weights, (left, operands.1), result),
            _ => tile::<_, 2, 2>(simd, weights, (left, operands.1), result),
        });
    }
}

#[inline(always)]
fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    weights: &Weights,
    (left, panel): (&[f32], &[f32]),
    result: &mut Matrix<'_>,
) {
    let (depth, mut sums) = (weights.op.depth, [[splat(simd, 0.0); VECTORS]; ROWS]);
    let rows: [&[f32]; ROWS] = std::array::from_fn(|row| &left[row * depth..][..depth]);
    decode::<S, VECTORS>(
        simd,
        weights,
        panel,
        0..depth,
        #[inline(always)]
        |at, values| {
            for (sums, row) in sums.iter_mut().zip(rows) {
                for (sum, value) in sums.iter_mut().zip(values) {
                    *sum = value.mul_add(row[at], *sum);
                }
            }
        },
    );
    super::store(simd, sums, result, 0);
}
