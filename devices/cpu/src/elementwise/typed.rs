//! Elementwise kernels on any type.
//!
//! Each operator is one loop over contiguous slices. An operand that is broadcast or strided is
//! first gathered into a tile, so no loop is compiled once for each layout.

use std::any::TypeId;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use num_traits::AsPrimitive;
use smallvec::SmallVec;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{DType, Dims, Layout, Result, elements, with_element};
use stepwell_graph::ops::rules::{broadcast_strides, division_by_zero};
use stepwell_graph::ops::{Binary, Compare, Unary};

use super::casts;
use super::scalar::Number;
use crate::copy::{FASTEST, copy_rectangle, with_size};
use crate::nest::{Grid, Nest, result_order, tiles};
use crate::parts::for_each_part;
use crate::simd::{Simd, dispatch};

const TILE: usize = 2048;

/// Blocks start at multiples of this many elements, so that no two share a cache line.
const GRAIN: usize = 64;

/// Computes a run of results from runs of operands. Returns false on a division by zero.
type Loop = Arc<dyn Fn(&mut [u8], [&[u8]; 3]) -> bool + Send + Sync>;

fn kernel(run: Loop) -> KernelMod {
    KernelMod::from_fn(move |resize| plan(resize, Arc::clone(&run)))
}

fn plan(resize: &mut Resize<'_>, run: Loop) -> Result {
    let (shape, size) = (resize.output(0).shape, resize.output(0).dtype.size());
    let order = result_order(shape, resize.inputs());
    resize.set_layout(0, Layout::packed(shape, &order));
    let (mut strides, mut sizes) = (SmallVec::<Dims, 3>::new(), SmallVec::<usize, 3>::new());
    for index in 0..resize.inputs().len() {
        let input = resize.accept(index);
        strides.push(broadcast_strides(input.shape, &input.strides(), shape.len()));
        sizes.push(input.dtype.size());
    }
    let nest = Nest::new(shape, &order, &strides);
    let count = elements(shape);
    let is_flat = count == 1 || (0..sizes.len()).all(|index| nest.as_line(index) == Some(1));
    let blocks = resize.split(count / 8, count / GRAIN);
    let (share, tile) = (count.div_ceil(blocks).next_multiple_of(GRAIN), count.min(TILE));
    let room = sizes.len() * tile;
    if !is_flat {
        resize.workspace::<u64>(blocks * room)?;
    }

    resize.launch(move |io| {
        let (output, mut workspace) =
            (io.output::<u8>(), if is_flat { &mut [] } else { io.workspace::<u64>() });
        let parts = output
            .chunks_mut(share * size)
            .map(|part| (part, workspace.split_off_mut(..room).unwrap_or_default()));
        let inputs: [_; 3] = std::array::from_fn(|index| {
            sizes.get(index).map_or((&[][..], 0), |&size| (io.input(index), size))
        });
        let divided_by_zero = AtomicBool::new(false);
        let run = |results: &mut [u8], operands: [&[u8]; 3]| {
            if !run(results, operands) {
                divided_by_zero.store(true, Ordering::Relaxed);
            }
        };
        for_each_part(io.stream(), parts.enumerate(), |(block, (output, scratch))| {
            let start = block * share;
            if is_flat {
                return run(output, inputs.map(|(data, size)| &data[start * size..]));
            }
            let mut held = [None; 3];
            nest.for_each_patch(start..start + output.len() / size, |first, rows, columns| {
                let grids: SmallVec<Grid, 3> =
                    (0..sizes.len()).map(|index| nest.grid(index, first)).collect();
                for [top, left, height, width] in tiles(rows, columns, TILE) {
                    let mut operands: [&[u8]; 3] = [&[]; 3];
                    for (index, (grid, tile)) in
                        grids.iter().zip(scratch.chunks_mut(tile)).enumerate()
                    {
                        let tile = (tile, &mut held[index]);
                        operands[index] =
                            gather(inputs[index], grid.at(top, left), (height, width), tile);
                    }
                    let results = &mut output[(first - start + top * columns + left) * size..];
                    run(&mut results[..height * width * size], operands);
                }
            });
        });
        if divided_by_zero.into_inner() { Err(division_by_zero()) } else { Ok(()) }
    })
}

/// A rectangle of elements of `size` bytes: in place if contiguous, or else copied to `tile`,
/// unless that has `held` the same since the last call.
#[inline]
fn gather<'a>(
    (data, size): (&'a [u8], usize),
    grid: Grid,
    (rows, columns): (usize, usize),
    (tile, held): (&'a mut [u64], &mut Option<[usize; 3]>),
) -> &'a [u8] {
    let bytes = rows * columns * size;
    if grid.across == 1 && (rows == 1 || grid.down == columns) {
        return &data[grid.first * size..][..bytes];
    }
    let wanted = Some([grid.first, rows, columns]);
    if std::mem::replace(held, wanted) != wanted {
        with_size!(size, T => {
            let target = (cast_slice_mut(tile), Grid::dense(columns));
            copy_rectangle::<T>((cast_slice(data), grid), target, rows, columns);
        });
    }
    &cast_slice(tile)[..bytes]
}

/// Whether loops on `T` are compiled for each instruction set. Their results are exact, so they
/// use the fastest. For all types, that would make the program much larger.
#[inline(always)]
fn is_common<T: 'static>() -> bool {
    let common =
        [TypeId::of::<f32>(), TypeId::of::<i64>(), TypeId::of::<i32>(), TypeId::of::<u8>()];
    common.contains(&TypeId::of::<T>())
}

macro_rules! vectorised_if {
    ($condition:expr, $body:expr) => {
        if $condition { dispatch!(FASTEST, _simd => $body) } else { $body }
    };
}

pub(super) fn map<A: Pod, R: Pod>(function: impl Fn(A) -> R + Send + Sync + 'static) -> KernelMod {
    map_widely::<false, A, R>(function)
}

fn map_widely<const WIDE: bool, A: Pod, R: Pod>(
    function: impl Fn(A) -> R + Send + Sync + 'static,
) -> KernelMod {
    kernel(Arc::new(move |output: &mut [u8], [a, ..]: [&[u8]; 3]| {
        let (results, a, function) =
            (cast_slice_mut::<_, R>(output), cast_slice::<_, A>(a), &function);
        vectorised_if!(
            WIDE,
            for (result, &a) in results.iter_mut().zip(a) {
                *result = function(a);
            }
        );
        true
    }))
}

/// For a function that never fails.
fn zip<A: Pod, R: Pod>(function: impl Fn(A, A) -> R + Copy + Send + Sync + 'static) -> KernelMod {
    kernel(Arc::new(move |output: &mut [u8], [a, b, _]: [&[u8]; 3]| {
        let (results, [a, b]) = (cast_slice_mut::<_, R>(output), [a, b].map(cast_slice::<_, A>));
        vectorised_if!(
            is_common::<A>(),
            for (result, (&a, &b)) in results.iter_mut().zip(a.iter().zip(b)) {
                *result = function(a, b);
            }
        );
        true
    }))
}

fn try_zip<T: Number>(op: Binary) -> KernelMod {
    kernel(Arc::new(move |output: &mut [u8], [a, b, _]: [&[u8]; 3]| {
        let mut results =
            cast_slice_mut(output).iter_mut().zip(cast_slice(a).iter().zip(cast_slice(b)));
        results.all(|(result, (&a, &b))| T::binary(op, a, b).map(|value| *result = value).is_some())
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
        Binary::Add => zip(|a, b| T::binary(Binary::Add, a, b).unwrap_or(a)),
        Binary::Sub => zip(|a, b| T::binary(Binary::Sub, a, b).unwrap_or(a)),
        Binary::Mul => zip(|a, b| T::binary(Binary::Mul, a, b).unwrap_or(a)),
        Binary::Max => zip(|a, b| T::binary(Binary::Max, a, b).unwrap_or(a)),
        Binary::Min => zip(|a, b| T::binary(Binary::Min, a, b).unwrap_or(a)),
        _ => try_zip::<T>(op),
    })
}

pub(super) fn compare(op: Compare, dtype: DType) -> KernelMod {
    with_element!(dtype, T => match op {
        Compare::Equal => zip(|a: T, b: T| u8::from(a == b)),
        Compare::NotEqual => zip(|a: T, b: T| u8::from(a != b)),
        Compare::Less => zip(|a: T, b: T| u8::from(a < b)),
        Compare::LessOrEqual => zip(|a: T, b: T| u8::from(a <= b)),
    })
}

pub(super) fn select(dtype: DType) -> KernelMod {
    fn choose<T: Pod>(output: &mut [u8], [flags, a, b]: [&[u8]; 3]) -> bool {
        let (results, [a, b]) = (cast_slice_mut::<_, T>(output), [a, b].map(cast_slice::<_, T>));
        dispatch!(FASTEST, _simd => for ((result, &flag), (&a, &b)) in results.iter_mut().zip(flags).zip(a.iter().zip(b)) {
            *result = std::hint::select_unpredictable(flag != 0, a, b);
        });
        true
    }
    with_size!(dtype.size(), T => kernel(Arc::new(choose::<T>)))
}

pub(super) fn bit_cast(to: DType) -> KernelMod {
    match to {
        DType::Bool => map(|byte: u8| u8::from(byte != 0)),
        _ if to.is_narrow() => map(move |byte: u8| to.wrap(byte)),
        _ => map(|byte: u8| byte),
    }
}

pub(super) fn cast(from: DType, to: DType) -> KernelMod {
    match (from, to) {
        (DType::F32, DType::F16) => map_widely::<true, _, _>(casts::to_half),
        (DType::F16, DType::F32) => map_widely::<true, _, _>(casts::from_half),
        (DType::F32, DType::I32) => map_widely::<true, _, _>(casts::to_i32),
        (DType::F32, DType::I64) => map_widely::<true, _, _>(casts::to_i64),
        (DType::I64, DType::F32) => map_widely::<true, _, _>(|x: i64| x as f32),
        (DType::U8 | DType::Bool, DType::F32) => map_widely::<true, u8, _>(f32::from),
        _ => with_element!(from, A => match to {
            DType::Bool => map(|a: A| u8::from(a != <A as Number>::ZERO)),
            _ => with_element!(to, R => map(<A as AsPrimitive<R>>::as_)),
        }),
    }
}
