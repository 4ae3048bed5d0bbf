//! Elementwise kernels on any type.
//!
//! Each operator is one loop over contiguous slices. An operand that is broadcast or strided is
//! first gathered into a tile on the stack, so no loop is compiled once for each layout.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use num_traits::AsPrimitive;
use smallvec::SmallVec;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{DType, Dims, Layout, Result, elements, ensure, with_element};
use stepwell_graph::ops::rules::broadcast_strides;
use stepwell_graph::ops::{Binary, Compare, Unary};

use super::result_order;
use super::scalar::Number;
use crate::copy::{copy_rectangle, with_size};
use crate::nest::{Grid, Nest, tiles};

const TILE: usize = 512;

/// Computes a run of results from runs of operands. Returns false on a division by zero.
type Loop = Arc<dyn Fn(&mut [u8], [&[u8]; 3]) -> bool + Send + Sync>;

fn kernel(run: Loop) -> KernelMod {
    KernelMod::from_fn(move |resize| plan(resize, Arc::clone(&run)))
}

fn plan(resize: &mut Resize<'_>, run: Loop) -> Result {
    let (shape, size) = (resize.output(0).shape, resize.output(0).dtype.size());
    let order = result_order(shape, resize.inputs());
    resize.set_layout(0, Layout::packed(shape, &order));
    let (mut strides, mut sizes) = (SmallVec::<[Dims; 3]>::new(), SmallVec::<[usize; 3]>::new());
    for index in 0..resize.inputs().len() {
        let input = resize.accept(index);
        strides.push(broadcast_strides(input.shape, &input.strides(), shape.len()));
        sizes.push(input.dtype.size());
    }
    let nest = Nest::new(shape, &order, &strides);
    let blocks = resize.split(elements(shape) / 4, elements(shape) / TILE);

    resize.launch(move |io| {
        let inputs: SmallVec<[&[u8]; 3]> = (0..sizes.len()).map(|index| io.input(index)).collect();
        let divided_by_zero = AtomicBool::new(false);
        io.stream().for_each_run(blocks, io.output::<u8>(), TILE * size, |first_tile, output| {
            let (start, end) = (first_tile * TILE, first_tile * TILE + output.len() / size);
            let mut scratch = [[0u64; TILE]; 3];
            nest.for_each_patch(start..end, |first, rows, columns| {
                let grids: SmallVec<[Grid; 3]> =
                    (0..sizes.len()).map(|index| nest.grid(index, first)).collect();
                for [top, left, height, width] in tiles(rows, columns, TILE) {
                    let mut operands: [&[u8]; 3] = [&[]; 3];
                    for (index, (grid, tile)) in grids.iter().zip(&mut scratch).enumerate() {
                        let (input, grid) = ((inputs[index], sizes[index]), grid.at(top, left));
                        operands[index] = gather(input, grid, (height, width), tile);
                    }
                    let results = &mut output[(first - start + top * columns + left) * size..];
                    if !run(&mut results[..height * width * size], operands) {
                        divided_by_zero.store(true, Ordering::Relaxed);
                    }
                }
            });
        });
        ensure!(!divided_by_zero.into_inner(), Invalid, "an integer is divided by zero");
        Ok(())
    })
}

/// A rectangle of elements of `size` bytes: in place if contiguous, or else copied to `tile`.
#[inline]
fn gather<'a>(
    (data, size): (&'a [u8], usize),
    grid: Grid,
    (rows, columns): (usize, usize),
    tile: &'a mut [u64],
) -> &'a [u8] {
    let bytes = rows * columns * size;
    if grid.across == 1 && (rows == 1 || grid.down == columns) {
        return &data[grid.first * size..][..bytes];
    }
    with_size!(size, T => {
        let target = (cast_slice_mut(tile), Grid::dense(columns));
        copy_rectangle::<T>((cast_slice(data), grid), target, rows, columns);
    });
    &cast_slice(tile)[..bytes]
}

pub(super) fn map<A: Pod, R: Pod>(function: impl Fn(A) -> R + Send + Sync + 'static) -> KernelMod {
    kernel(Arc::new(move |output: &mut [u8], [a, ..]: [&[u8]; 3]| {
        cast_slice_mut(output)
            .iter_mut()
            .zip(cast_slice(a))
            .for_each(|(result, &a)| *result = function(a));
        true
    }))
}

fn zip<A: Pod, R: Pod>(
    function: impl Fn(A, A) -> Option<R> + Copy + Send + Sync + 'static,
) -> KernelMod {
    kernel(Arc::new(move |output: &mut [u8], [a, b, _]: [&[u8]; 3]| {
        let mut results =
            cast_slice_mut(output).iter_mut().zip(cast_slice(a).iter().zip(cast_slice(b)));
        results.all(|(result, (&a, &b))| function(a, b).map(|value| *result = value).is_some())
    }))
}

pub(super) fn unary(op: Unary, dtype: DType) -> KernelMod {
    with_element!(dtype, T => map(move |x| T::unary(op, x)))
}

pub(super) fn binary(op: Binary, dtype: DType) -> KernelMod {
    let op = match (op, dtype) {
        (Binary::BitAnd, DType::Bool) => Binary::Min,
        (Binary::BitOr, DType::Bool) => Binary::Max,
        _ => op,
    };
    // The cheap operators get loops of their own, which the compiler vectorises.
    with_element!(dtype, T => match op {
        Binary::Add => zip(|a, b| T::binary(Binary::Add, a, b)),
        Binary::Sub => zip(|a, b| T::binary(Binary::Sub, a, b)),
        Binary::Mul => zip(|a, b| T::binary(Binary::Mul, a, b)),
        Binary::Max => zip(|a, b| T::binary(Binary::Max, a, b)),
        Binary::Min => zip(|a, b| T::binary(Binary::Min, a, b)),
        _ => zip(move |a, b| T::binary(op, a, b)),
    })
}

pub(super) fn compare(op: Compare, dtype: DType) -> KernelMod {
    with_element!(dtype, T => match op {
        Compare::Equal => zip(|a: T, b: T| Some(u8::from(a == b))),
        Compare::NotEqual => zip(|a: T, b: T| Some(u8::from(a != b))),
        Compare::Less => zip(|a: T, b: T| Some(u8::from(a < b))),
        Compare::LessOrEqual => zip(|a: T, b: T| Some(u8::from(a <= b))),
    })
}

pub(super) fn select(dtype: DType) -> KernelMod {
    fn choose<T: Pod>(output: &mut [u8], [flags, a, b]: [&[u8]; 3]) -> bool {
        let choices = flags.iter().zip(cast_slice::<u8, T>(a).iter().zip(cast_slice::<u8, T>(b)));
        for (result, (&flag, (&a, &b))) in cast_slice_mut(output).iter_mut().zip(choices) {
            *result = if flag != 0 { a } else { b };
        }
        true
    }
    with_size!(dtype.size(), T => kernel(Arc::new(choose::<T>)))
}

/// A cast that has a loop in the processor's own instructions.
fn convert(run: fn(&mut [u8], &[u8])) -> KernelMod {
    kernel(Arc::new(move |output: &mut [u8], [input, ..]: [&[u8]; 3]| {
        run(output, input);
        true
    }))
}

pub(super) fn bit_cast(to: DType) -> KernelMod {
    match to {
        DType::Bool => map(|byte: u8| u8::from(byte != 0)),
        _ if to.is_narrow() => map(move |byte: u8| to.wrap(byte)),
        _ => convert(<[u8]>::copy_from_slice),
    }
}

pub(super) fn cast(from: DType, to: DType) -> KernelMod {
    match (from, to) {
        (DType::F32, DType::F16) => {
            return convert(|to, from| {
                cast_slice_mut::<_, f16>(to).convert_from_f32_slice(cast_slice(from))
            });
        }
        (DType::F16, DType::F32) => {
            return convert(|to, from| {
                cast_slice::<_, f16>(from).convert_to_f32_slice(cast_slice_mut(to))
            });
        }
        _ => {}
    }
    with_element!(from, A => match to {
        DType::Bool => map(|a: A| u8::from(a != <A as Number>::ZERO)),
        _ => with_element!(to, R => map(<A as AsPrimitive<R>>::as_)),
    })
}
