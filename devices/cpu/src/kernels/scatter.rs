//! Kernels that write elements by index. Updates apply in order, so the last of two wins.

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::task::Io;
use stepwell_components::{DType, Result, dense_strides, with_element};
use stepwell_graph::Backend;
use stepwell_graph::ops::{Binary, ScatterElements, ScatterNd, rules};

use super::index::{Indices, addressed};
use crate::elementwise::scalar::Number;
use crate::nest::{Nest, in_order};

pub(super) fn register(backend: &mut Backend) {
    backend
        .add_kernel(|&ScatterNd { combine }: &ScatterNd, request| {
            let update = Update::new(request.dtypes[0], combine);
            Ok(KernelMod::from_fn(move |resize| scatter_slices(resize, update)))
        })
        .add_kernel(|&ScatterElements { axis, combine }: &ScatterElements, request| {
            let update = Update::new(request.dtypes[0], combine);
            Ok(KernelMod::from_fn(move |resize| scatter_elements(resize, axis, update)))
        });
}

/// How a run of elements takes its updates.
#[derive(Clone, Copy)]
enum Update {
    Replace,
    Combine(Binary, fn(Binary, &mut [u8], &[u8])),
}

impl Update {
    fn new(dtype: DType, combine: Option<Binary>) -> Self {
        fn run<T: Number>(op: Binary, target: &mut [u8], updates: &[u8]) {
            let pairs =
                bytemuck::cast_slice_mut(target).iter_mut().zip(bytemuck::cast_slice(updates));
            let combine = |op, old: &mut T, &new| *old = T::binary(op, *old, new).unwrap_or(new);
            match op {
                // A loop of its own, which the compiler vectorises.
                Binary::Add => pairs.for_each(|(old, new)| combine(Binary::Add, old, new)),
                _ => pairs.for_each(|(old, new)| combine(op, old, new)),
            }
        }
        combine.map_or(Self::Replace, |op| Self::Combine(op, with_element!(dtype, T => run::<T>)))
    }

    /// Applies `updates` to `output`, seen as runs of their length, at run number `number`.
    #[inline]
    fn apply(self, output: &mut [u8], number: usize, updates: &[u8]) {
        let target = &mut output[number * updates.len()..][..updates.len()];
        match self {
            Self::Replace if updates.len() == 4 => target[..4].copy_from_slice(&updates[..4]),
            Self::Replace => target.copy_from_slice(updates),
            Self::Combine(op, run) => run(op, target, updates),
        }
    }
}

/// The output, holding input 0.
fn copy_of_data<'a>(io: &mut Io<'a>) -> &'a mut [u8] {
    let output = io.output::<u8>();
    if let Some(data) = io.source(0) {
        output.copy_from_slice(data);
    }
    output
}

fn scatter_slices(resize: &mut Resize<'_>, update: Update) -> Result {
    let (dtype, (sizes, length)) = (resize.input(1).dtype, addressed(resize, 0));
    resize.may_overwrite(0);
    resize.launch(move |io| {
        let (indices, output) = (Indices::of(io, dtype), copy_of_data(io));
        for (at, updates) in io.input::<u8>(2).chunks_exact(length).enumerate() {
            update.apply(output, indices.slice_number(at, &sizes)?, updates);
        }
        Ok(())
    })
}

fn scatter_elements(resize: &mut Resize<'_>, axis: i64, update: Update) -> Result {
    let (data, indices) = (resize.input(0), resize.input(1));
    let axis = rules::axis(axis, data.shape.len())?;
    let mut strides = dense_strides(data.shape);
    let (size, stride) = (data.shape[axis], std::mem::take(&mut strides[axis]));
    let others = Nest::new(indices.shape, &in_order(strides.len()), &[strides]);
    let (length, dtype) = (data.dtype.size(), indices.dtype);
    resize.may_overwrite(0);
    resize.launch(move |io| {
        let (indices, output) = (Indices::of(io, dtype), copy_of_data(io));
        let (updates, mut outcome) = (io.input::<u8>(2), Ok(()));
        others.for_each_patch(0..updates.len() / length, |first, rows, columns| {
            let grid = others.grid(0, first);
            for row in 0..rows {
                for (column, at) in (0..columns).zip(first + row * columns..) {
                    match indices.position(at, size) {
                        Ok(position) => {
                            let number = grid.at(row, column).first + position * stride;
                            update.apply(output, number, &updates[at * length..][..length]);
                        }
                        Err(error) => return outcome = Err(error),
                    }
                }
            }
        });
        outcome
    })
}
