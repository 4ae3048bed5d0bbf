//! Quantisation and its reverse. The loops are plain, and the compiler vectorises them.

use std::ops::Range;

use bytemuck::Pod;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{DType, Layout, Result, elements};
use stepwell_graph::Backend;
use stepwell_graph::ops::{Dequantize, DynamicQuantize, Granularity, Quantize};

use crate::InstructionSet;
use crate::parts::for_each_part;
use crate::simd::math::ROUNDER;
use crate::simd::{Floats, Simd, SimdBase, dispatch, for_each_vector, read, splat};

/// Blocks start at multiples of this many elements.
const GRAIN: usize = 64;

macro_rules! with_code {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_code!(@arms $dtype, $T, $body,
            DType::F32 => f32, DType::I32 => i32, DType::I16 => i16, DType::U16 => u16,
            DType::I8 | DType::I4 | DType::I2 => i8, _ => u8)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($pattern:pat => $type:ty),+) => {
        match $dtype {
            $($pattern => {
                type $T = $type;
                $body
            })+
        }
    };
}

pub(super) fn register(backend: &mut Backend, isa: InstructionSet) {
    backend
        .add_kernel(move |&Quantize(granularity): &Quantize, request| {
            let range = bounds(request.dtypes[2]);
            Ok(with_code!(request.dtypes[2], T => KernelMod::from_fn(move |resize| {
                convert(isa, resize, granularity, move |x, scale, zero| T::encode(x, scale, zero, range))
            })))
        })
        .add_kernel(move |&Dequantize(granularity): &Dequantize, request| {
            Ok(with_code!(request.dtypes[2], T => KernelMod::from_fn(move |resize| {
                convert(isa, resize, granularity, T::decode)
            })))
        })
        .add_kernel(move |_: &DynamicQuantize, _| {
            Ok(KernelMod::from_fn(move |resize| dynamic(isa, resize)))
        });
}

/// The least and the greatest code.
pub(super) fn bounds(dtype: DType) -> [f32; 2] {
    let range = dtype.integer_range();
    range.map_or([f32::MIN, f32::MAX], |range| [*range.start() as f32, *range.end() as f32])
}

/// A type that holds codes.
pub(super) trait Code: Pod + Send + Sync {
    /// Integers are kept within `bounds`, and NaN gives the lower.
    fn encode(real: f32, scale: f32, zero: Self, bounds: [f32; 2]) -> Self;

    fn decode(self, scale: f32, zero: Self) -> f32;
}

macro_rules! integer_codes {
    ($($type:ty),+) => {$(
        impl Code for $type {
            #[inline(always)]
            fn encode(real: f32, scale: f32, zero: Self, [low, high]: [f32; 2]) -> Self {
                let (ratio, low, high) = (real / scale, low - zero as f32, high - zero as f32);
                let ratio = if ratio > low { ratio } else { low };
                let ratio = if ratio < high { ratio } else { high };
                ((ratio + ROUNDER).to_bits() as Self).wrapping_add(zero)
            }

            #[inline(always)]
            fn decode(self, scale: f32, zero: Self) -> f32 {
                i32::from(self).wrapping_sub(zero.into()) as f32 * scale
            }
        }
    )+};
}

integer_codes!(u8, i8, u16, i16, i32);

impl Code for f32 {
    #[inline(always)]
    fn encode(real: f32, scale: f32, zero: Self, _: [f32; 2]) -> Self {
        // Subtracting the negation keeps a negative zero.
        real / scale - (0.0 - zero)
    }

    #[inline(always)]
    fn decode(self, scale: f32, zero: Self) -> f32 {
        (self - zero) * scale
    }
}

/// Fills `to` with `function` of each element of `from`.
#[inline(always)]
fn map<A: Copy, B>(isa: InstructionSet, from: &[A], to: &mut [B], function: impl Fn(A) -> B) {
    dispatch!(isa, _simd => for (to, &from) in to.iter_mut().zip(from) {
        *to = function(from);
    });
}

pub(super) fn encode<T: Code>(
    isa: InstructionSet,
    from: &[f32],
    to: &mut [T],
    (scale, zero): (f32, T),
    bounds: [f32; 2],
) {
    map(isa, from, to, move |real| T::encode(real, scale, zero, bounds));
}

pub(super) fn decode<T: Code>(
    isa: InstructionSet,
    from: &[T],
    to: &mut [f32],
    (scale, zero): (f32, T),
) {
    map(isa, from, to, move |code| code.decode(scale, zero));
}

/// Where the scales of a dense tensor are. It is slabs of `size` rows of `inner` elements.
#[derive(Clone, Copy)]
struct Scales {
    size: usize,
    inner: usize,
    block: usize,
}

impl Scales {
    /// The length of the run that starts at element `at`, and its scales: one, or one an element.
    fn run(self, at: usize) -> (usize, Range<usize>) {
        let Self { size, inner, block } = self;
        let (slab, row, column) = (at / inner / size, at / inner % size, at % inner);
        let own_block = || slab * size.div_ceil(block) + row / block;
        let (length, first, varies) = match (block, inner) {
            (0, 1) => (size - row, row, true),
            (0, _) => (inner - column, row, false),
            (_, 1) => ((block - row % block).min(size - row), own_block(), false),
            _ => (inner - column, own_block() * inner + column, true),
        };
        (length, first..first + if varies { length } else { 1 })
    }
}

/// Takes input 0 without gaps, and gives output 0 the same order of axes.
fn keep_order(resize: &mut Resize<'_>) {
    let input = resize.input(0);
    let layout = Layout::packed(input.shape, &input.layout.order(input.shape));
    resize.set_layout(0, layout.clone());
    resize.require(0, layout);
}

fn convert<A: Pod + Sync, B: Pod + Send, Z: Code>(
    isa: InstructionSet,
    resize: &mut Resize<'_>,
    granularity: Granularity,
    function: impl Fn(A, f32, Z) -> B + Copy + Send + Sync + 'static,
) -> Result {
    let (shape, block) = (resize.input(0).shape, granularity.block);
    let places = match granularity.resolve(resize.inputs())? {
        Some(axis) => Scales { size: shape[axis], inner: elements(&shape[axis + 1..]), block },
        None => {
            keep_order(resize);
            Scales { size: 1, inner: elements(shape), block: 0 }
        }
    };
    let blocks = resize.split(elements(shape) / 16, elements(shape) / GRAIN);
    resize.launch(move |io| {
        let (input, scales, zeros) = (io.input::<A>(0), io.input::<f32>(1), io.input::<Z>(2));
        io.stream().for_each_run(blocks, io.output::<B>(), GRAIN, |grain, mut output| {
            let mut at = grain * GRAIN;
            while !output.is_empty() {
                let (length, own) = places.run(at);
                let to = output.split_off_mut(..length.min(output.len())).expect("it fits");
                let zeros = if zeros.len() == 1 { zeros } else { &zeros[own.clone()] };
                match (&input[at..], &scales[own], zeros) {
                    (from, &[scale], &[zero]) => {
                        map(isa, from, to, move |x| function(x, scale, zero))
                    }
                    (from, scales, &[zero]) => (to.iter_mut().zip(from).zip(scales))
                        .for_each(|((to, &x), &scale)| *to = function(x, scale, zero)),
                    (from, scales, zeros) => (to.iter_mut().zip(from).zip(scales).zip(zeros))
                        .for_each(|(((to, &x), &scale), &zero)| *to = function(x, scale, zero)),
                }
                at += length;
            }
        });
        Ok(())
    })
}

fn dynamic(isa: InstructionSet, resize: &mut Resize<'_>) -> Result {
    keep_order(resize);
    let count = elements(resize.input(0).shape);
    let blocks = resize.split(count / 8, count / GRAIN);
    let share = count.div_ceil(blocks).max(1).next_multiple_of(GRAIN);
    resize.workspace::<[f32; 2]>(count.div_ceil(share))?;
    resize.launch(move |io| {
        let (codes, scale, zero) = (io.output::<u8>(), io.output::<f32>(), io.output::<u8>());
        let (input, spans) = (io.input::<f32>(0), io.workspace::<[f32; 2]>());
        for_each_part(io.stream(), input.chunks(share).zip(&mut *spans), |(part, found)| {
            *found = dispatch!(isa, simd => span(simd, part));
        });
        let [low, high] = spans.iter().fold([0f32; 2], |a, b| [a[0].min(b[0]), a[1].max(b[1])]);
        scale[0] = if high == low { 1.0 } else { (high - low) / 255.0 };
        zero[0] = (-low / scale[0]).round_ties_even() as u8;
        let coding = (scale[0], zero[0]);
        io.stream().for_each_run(blocks, codes, GRAIN, |grain, codes| {
            encode(isa, &input[grain * GRAIN..], codes, coding, [0.0, 255.0]);
        });
        Ok(())
    })
}

/// The least and the greatest of `values` and 0. NaN is passed over.
#[inline(always)]
fn span<S: Simd>(simd: S, values: &[f32]) -> [f32; 2] {
    let lanes = Floats::<S>::LEN;
    let (mut spans, mut groups) = ([[splat(simd, 0.0); 2]; 4], values.chunks_exact(4 * lanes));
    for group in &mut groups {
        for (index, span) in spans.iter_mut().enumerate() {
            *span = widen::<S>(*span, read(simd, group, index * lanes, lanes));
        }
    }
    let ([mut all, others @ ..], rest) = (spans, groups.remainder());
    for_each_vector!(S, rest.len(), |at, count| {
        all = widen::<S>(all, read(simd, rest, at, count));
    });
    for [low, high] in others {
        all = [all[0].min(low), all[1].max(high)];
    }
    [all[0].reduce_min(), all[1].reduce_max()]
}

#[inline(always)]
fn widen<S: Simd>([low, high]: [Floats<S>; 2], x: Floats<S>) -> [Floats<S>; 2] {
    [x.min_precise(low), x.max_precise(high)]
}
