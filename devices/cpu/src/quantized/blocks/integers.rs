//! The product on integers, where the model allows it. Each block of a row is rounded to signed
//! bytes with a scale of its own, and its sums with the codes are exact.
#![expect(unsafe_code, reason = "the dot product's instructions are found at run time")]

use bytemuck::{cast_slice, cast_slice_mut};
use stepwell_components::kernel::Resize;
use stepwell_graph::ops::BlockMatMul;

use super::Task;
use super::weights::{Weights, row};
use crate::InstructionSet;
use crate::head::Launch;
use crate::matrix::Matrix;
use crate::quantized::tiling::{Tiling, even_runs};
use crate::simd::bytes::{Words, dispatch_dot, dot};
use crate::simd::{
    Bytes, Floats, Simd, SimdBase, SimdFloat, SimdInt, dispatch, for_each_vector, math,
    panel_vectors, read, splat,
};

/// A rounded block is its scale, its scaled sum, and then words of four bytes.
const HEADER: usize = 2;

pub(super) fn plan(
    isa: InstructionSet,
    resize: &mut Resize<'_>,
    weights: Weights,
    (rows, columns): (usize, usize),
) -> Task {
    let op = weights.op;
    let (depth, length) = (op.depth, op.blocks() * (HEADER + op.block / 4));
    let nanos = (depth * columns).saturating_mul(rows + 3) / (20 * isa.lanes());
    let tiling = Tiling::new(resize, (rows, columns, weights.width), depth, nanos);
    let blocks = resize.split(rows * depth / 4, rows);
    let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
        let (rounded, weights) = (&mut workspace[..rows * length], &weights);
        io.stream().for_each_run(blocks, rounded, length, |first, rounded| {
            let rows = io.input::<f32>(0)[first * depth..].chunks(depth).zip(rounded.chunks_mut(length));
            dispatch!(isa, simd => for (row, rounded) in rows {
                for (block, to) in row.chunks(op.block).zip(rounded.chunks_mut(HEADER + op.block / 4)) {
                    round_block(simd, op.bits, block, to);
                }
            });
        });
        let result = &mut Matrix::new(output, rows, columns);
        tiling.run(io.stream(), (result, &mut []), drop, |(), rows, span, mut part, _| {
            let (operands, result) =
                ((&rounded[rows.start * length..], weights.panel(span.start)), &mut part);
            dispatch_dot!(isa, op.bits < 8, simd, WAY => {
                // SAFETY: the constant is the dispatch's.
                unsafe { multiply::<_, WAY>(simd, weights, operands, result) }
            });
            tail.apply(rows.start, span.start, &mut part);
        });
    };
    (rows.saturating_mul(length), Box::new(run))
}

/// Rounds a block, which may be short. Its bytes are put in the order in which shifting a word of
/// codes brings those to the low bits of its bytes.
#[inline(always)]
fn round_block<S: Simd>(simd: S, bits: usize, values: &[f32], target: &mut [f32]) {
    let mut sizes = splat(simd, 0.0);
    for_each_vector!(S, values.len(), |at, count| {
        sizes = math::max::<S>(sizes, read(simd, values, at, count).abs());
    });
    // A NaN or an infinity anywhere in the block makes its scale NaN.
    let largest = sizes.reduce_max() + (sizes * 0.0).reduce_sum();
    let factor = if largest > f32::MIN_POSITIVE * 127.0 { 127.0 / largest } else { 0.0 };
    let (header, bytes) = target.split_at_mut(HEADER);
    let mut sum = 0;
    for (index, to) in cast_slice_mut::<_, [i8; 16]>(bytes).iter_mut().enumerate() {
        let mut group = [0.0; 16];
        match values.get(index * 16..).unwrap_or_default() {
            rest if rest.len() >= 16 => group.copy_from_slice(&rest[..16]),
            rest => group[..rest.len()].copy_from_slice(rest),
        }
        let mut codes = [0; 16];
        for (code, value) in codes.iter_mut().zip(group) {
            *code = (value * factor + math::ROUNDER).to_bits() as i8;
            sum += i64::from(*code);
        }
        *to = match bits {
            2 => shuffled::<4>(codes),
            4 => shuffled::<2>(codes),
            _ => codes,
        };
    }
    header.copy_from_slice(&[largest / 127.0, largest / 127.0 * sum as f32]);
}

/// For `N` codes in a byte.
#[inline(always)]
fn shuffled<const N: usize>(codes: [i8; 16]) -> [i8; 16] {
    let mut result = codes;
    for (at, to) in result.iter_mut().enumerate() {
        *to = codes[at / (4 * N) * (4 * N) + at % 4 * N + at / 4 % N];
    }
    result
}

/// # Safety
/// As for [`dot`].
#[inline(always)]
unsafe fn multiply<S: Simd, const WAY: u8>(
    simd: S,
    weights: &Weights,
    operands: (&[f32], &[f32]),
    result: &mut Matrix<'_>,
) {
    for rows in even_runs(result.rows(), 4) {
        macro_rules! by_height {
            ($vectors:literal: $($height:literal)+) => {
                match rows.len() {
                    // SAFETY: the caller's promise is passed on.
                    $($height => unsafe {
                        let sums = tile::<S, WAY, $height, $vectors>(simd, weights, operands, rows.start);
                        super::store(simd, sums, result, rows.start);
                    },)+
                    _ => unreachable!(),
                }
            };
        }
        match panel_vectors(simd) {
            4 => by_height!(4: 1 2 3 4),
            _ => by_height!(2: 1 2 3 4),
        }
    }
}

/// # Safety
/// As for [`dot`].
#[inline(always)]
unsafe fn tile<S: Simd, const WAY: u8, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    weights: &Weights,
    (left, panel): (&[f32], &[f32]),
    top: usize,
) -> [[Floats<S>; VECTORS]; ROWS] {
    let (op @ BlockMatMul { bits, block, .. }, width) = (weights.op, VECTORS * Floats::<S>::LEN);
    let (blocks, length, per_byte) = (op.blocks(), HEADER + block / 4, 8 / bits);
    let mask = Words::<S>::splat(simd, i32::from_ne_bytes([u8::MAX >> (8 - bits); 4]));
    let (step, mut totals) =
        (Words::<S>::splat(simd, bits as i32), [[splat(simd, 0.0); VECTORS]; ROWS]);
    for index in 0..blocks {
        let rows: [&[i32]; ROWS] = std::array::from_fn(|row| {
            cast_slice(&left[((top + row) * blocks + index) * length..][..length])
        });
        let (mut sums, mut at) = ([[Words::<S>::splat(simd, 0); VECTORS]; ROWS], HEADER);
        for words in weights.codes(panel, index).chunks_exact(width) {
            let mut words = row::<S, VECTORS>(simd, words);
            for _ in 0..per_byte {
                let mut codes = [mask; VECTORS];
                for vector in 0..VECTORS {
                    let word: Words<S> = words[vector].bitcast();
                    (codes[vector], words[vector]) = (word & mask, (word >> step).bitcast());
                }
                for row in 0..ROWS {
                    let bytes = Words::<S>::splat(simd, rows[row][at]);
                    for vector in 0..VECTORS {
                        // SAFETY: the caller's promise is passed on.
                        sums[row][vector] =
                            unsafe { dot::<S, WAY>(simd, sums[row][vector], codes[vector], bytes) };
                    }
                }
                at += 1;
            }
        }
        let own = weights.block::<S, VECTORS>(simd, panel, index);
        for row in 0..ROWS {
            let [scale, sum] = [0, 1].map(|at| f32::from_bits(rows[row][at] as u32));
            for vector in 0..VECTORS {
                let shifted = own.offsets[vector].mul_add(sum, totals[row][vector]);
                totals[row][vector] = sums[row][vector]
                    .to_float::<Floats<S>>()
                    .mul_add(own.scales[vector] * scale, shifted);
            }
        }
    }
    totals
}
