//! Kernels that pick elements by index.

use std::cmp::Ordering;
use std::sync::Arc;

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::task::Io;
use stepwell_components::{DType, Dims, Layout, Result, Tensor, dense_strides, elements};
use stepwell_graph::kernels::show_position;
use stepwell_graph::ops::{Gather, GatherElements, GatherNd, rules};
use stepwell_graph::{Backend, KernelRequest};

use crate::copy::with_size;
use crate::nest::{Nest, in_order};
use crate::parts::try_for_each_run;
use crate::product::Stowed;
use crate::weights::has_packed_rows;

pub(super) fn register(backend: &mut Backend) {
    backend
        .add_kernel(gather_kernel)
        .add_kernel(|&GatherElements(axis): &GatherElements, _| {
            Ok(KernelMod::from_fn(move |resize| gather_elements(resize, axis)))
        })
        .add_kernel(|&op: &GatherNd, _| {
            Ok(KernelMod::from_fn(move |resize| gather_nd(resize, op.batch_axes)))
        });
}

/// Input 1 of a task, which holds indices of either width.
#[derive(Clone, Copy)]
pub(super) enum Indices<'a> {
    Narrow(&'a [i32]),
    Wide(&'a [i64]),
}

impl<'a> Indices<'a> {
    pub(super) fn of(io: &Io<'a>, dtype: DType) -> Self {
        if dtype == DType::I32 { Self::Narrow(io.input(1)) } else { Self::Wide(io.input(1)) }
    }

    /// Index number `at`, as a position on an axis of `size`.
    #[inline]
    pub(super) fn position(self, at: usize, size: usize) -> Result<usize> {
        match self {
            Self::Narrow(indices) => position(indices[at].into(), size),
            Self::Wide(indices) => position(indices[at], size),
        }
    }

    /// The row-major number of the slice whose coordinates are tuple number `at`.
    pub(super) fn slice_number(self, at: usize, sizes: &[usize]) -> Result<usize> {
        let mut coordinates = (at * sizes.len()..).zip(sizes);
        coordinates.try_fold(0, |number, (at, &size)| Ok(number * size + self.position(at, size)?))
    }
}

#[inline]
fn position(index: i64, size: usize) -> Result<usize> {
    rules::position(index, size).ok_or_else(|| rules::out_of_range(index, size))
}

/// Fills `output` with slices of `length` bytes, where `pick` gives each one's number in `data`.
#[inline]
fn take_slices(
    data: &[u8],
    output: &mut [u8],
    length: usize,
    pick: impl Fn(usize) -> Result<usize>,
) -> Result {
    #[inline(always)]
    fn take(
        data: &[u8],
        output: &mut [u8],
        length: usize,
        pick: impl Fn(usize) -> Result<usize>,
    ) -> Result {
        for (at, slice) in output.chunks_exact_mut(length).enumerate() {
            slice.copy_from_slice(&data[pick(at)? * length..][..length]);
        }
        Ok(())
    }
    // With a constant length, each copy is one move instead of a call.
    match length {
        1 => take(data, output, 1, pick),
        4 => take(data, output, 4, pick),
        8 => take(data, output, 8, pick),
        _ => take(data, output, length, pick),
    }
}

fn gather_kernel(&Gather(axis): &Gather, request: &KernelRequest<'_>) -> Result<KernelMod> {
    if let Some(kernel) =
        request.constants[0].filter(|_| axis == 0).and_then(|table| look_up_kernel(table))
    {
        return Ok(kernel);
    }
    let single = request.constants[1].filter(|indices| elements(indices.shape()) == 1);
    let single = single.map(|indices| indices.integers()).transpose()?.map(|indices| indices[0]);
    Ok(KernelMod::from_fn(move |resize| {
        let (data, indices) = (resize.input(0), resize.input(1));
        let axis = rules::axis(axis, data.shape.len())?;
        let size = data.shape[axis];
        if let Some(index) = single {
            return show_position(resize, axis, position(index, size)?);
        }
        let (count, dtype) = (elements(indices.shape), indices.dtype);
        let length = keep_order(resize, axis) * data.dtype.size();
        let blocks = split(resize, length);
        resize.launch(move |io| {
            let (data, indices, output) =
                (io.input::<u8>(0), Indices::of(io, dtype), io.output::<u8>());
            try_for_each_run(io.stream(), (blocks, length), output, |first, mut output| {
                let (mut outer, mut first) = (first / count, first % count);
                while !output.is_empty() {
                    let part = output.split_off_mut(..output.len().min((count - first) * length));
                    let pick = |at| indices.position(first + at, size);
                    take_slices(
                        &data[outer * size * length..],
                        part.expect("it fits"),
                        length,
                        pick,
                    )?;
                    (outer, first) = (outer + 1, 0);
                }
                Ok(())
            })
        })
    }))
}

/// Takes the data of a gather along `axis` in the order that it has, and lays the result out alike.
/// Returns the elements in each slice that an index picks.
fn keep_order(resize: &mut Resize<'_>, axis: usize) -> usize {
    let (data, added) = (resize.input(0), resize.input(1).shape.len());
    let order = data.layout.order(data.shape);
    let in_result = order.iter().flat_map(|&own| match own.cmp(&axis) {
        Ordering::Less => own..own + 1,
        Ordering::Equal => own..own + added,
        Ordering::Greater => own + added - 1..own + added,
    });
    resize.require(0, Layout::packed(data.shape, &order));
    resize.set_layout(0, Layout::packed(resize.output(0).shape, &in_result.collect::<Dims>()));
    let inner = order.iter().rev().take_while(|&&own| own != axis);
    elements(&inner.map(|&own| data.shape[own]).collect::<Dims>())
}

/// The blocks for an output that is slices of `length` bytes.
fn split(resize: &mut Resize<'_>, length: usize) -> usize {
    let bytes = elements(resize.output(0).shape) * resize.output(0).dtype.size();
    let slices = bytes / length.max(1);
    resize.split(bytes / 48 + slices / 2, slices)
}

/// Fills `output` from a line of `size` elements that are `stride` apart, which moves `across`
/// with each result.
fn take_elements<T: Copy, I: Copy + Into<i64>>(
    (data, across): (&[T], usize),
    (size, stride): (usize, usize),
    indices: &[I],
    output: &mut [T],
) -> Result {
    let results = output.iter_mut().zip(indices);
    if (across, stride) == (0, 1) {
        let line = &data[..size];
        for (result, &index) in results {
            *result = line[position(index.into(), line.len())?];
        }
        return Ok(());
    }
    for (column, (result, &index)) in results.enumerate() {
        *result = data[column * across + position(index.into(), size)? * stride];
    }
    Ok(())
}

/// The kernel that gathers rows of `table`, if they are the columns of its packed form. So an
/// embedding that is tied to the last layer is kept once.
fn look_up_kernel(table: &Tensor) -> Option<KernelMod> {
    let stowed =
        Stowed::of(table).filter(|stowed| has_packed_rows(table.shape(), &stowed.packing))?;
    let (packed, [_, width, count]) = (Arc::clone(&stowed.packed), stowed.packed.sizes());
    let kernel = KernelMod::from_fn(move |resize| {
        let (packed, dtype) = (Arc::clone(&packed), resize.input(1).dtype);
        resize.launch(move |io| {
            let indices = Indices::of(io, dtype);
            for (at, row) in io.output::<f32>().chunks_exact_mut(width).enumerate() {
                let column = indices.position(at, count)?;
                packed.unpack((0, column..column + 1), (row, 1));
            }
            Ok(())
        })
    });
    Some(kernel.keeping(Some(0)))
}

fn gather_elements(resize: &mut Resize<'_>, axis: i64) -> Result {
    let (data, indices) = (resize.input(0), resize.input(1));
    let axis = rules::axis(axis, data.shape.len())?;
    let mut strides = dense_strides(data.shape);
    let (size, stride) = (data.shape[axis], std::mem::take(&mut strides[axis]));
    let others = Nest::new(indices.shape, &in_order(strides.len()), &[strides]);
    let (length, dtype) = (data.dtype.size(), indices.dtype);
    let blocks = split(resize, length);
    resize.launch(move |io| {
        let indices = Indices::of(io, dtype);
        with_size!(length, T => {
            let (data, output) = (io.input::<T>(0), io.output::<T>());
            try_for_each_run(io.stream(), (blocks, 1), output, |mut at, mut output| {
                while !output.is_empty() {
                    let count = output.len().min(others.columns() - at % others.columns());
                    let line = (data.get(others.offset(0, at)..).unwrap_or_default(), others.column_stride(0));
                    let part = output.split_off_mut(..count).expect("it fits");
                    match indices {
                        Indices::Narrow(all) => take_elements(line, (size, stride), &all[at..], part),
                        Indices::Wide(all) => take_elements(line, (size, stride), &all[at..], part),
                    }?;
                    at += count;
                }
                Ok(())
            })
        })
    })
}

/// The sizes of the axes that a tuple of input 1 addresses, and the bytes of the slice it picks.
pub(super) fn addressed(resize: &Resize<'_>, batch_axes: usize) -> (Dims, usize) {
    let (data, depth) = (resize.input(0), resize.input(1).shape.last().copied().unwrap_or(0));
    let (sizes, rest) = data.shape[batch_axes..].split_at(depth);
    (Dims::from(sizes), elements(rest) * data.dtype.size())
}

fn gather_nd(resize: &mut Resize<'_>, batch_axes: usize) -> Result {
    let (indices, (sizes, length)) = (resize.input(1), addressed(resize, batch_axes));
    let (per_batch, dtype) =
        (elements(&indices.shape[batch_axes..indices.shape.len() - 1]), indices.dtype);
    let blocks = split(resize, length);
    resize.launch(move |io| {
        let (data, indices, output) = (io.input(0), Indices::of(io, dtype), io.output());
        let pick = |at| Ok(at / per_batch * elements(&sizes) + indices.slice_number(at, &sizes)?);
        try_for_each_run(io.stream(), (blocks, length), output, |first, output| {
            take_slices(data, output, length, |at| pick(first + at))
        })
    })
}
