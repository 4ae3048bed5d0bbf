//! Kernels that launch nothing, unless no strides can describe their result.

use smallvec::smallvec;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::tap::Tap;
use stepwell_components::{Dims, Layout, Result};
use stepwell_graph::Backend;
use stepwell_graph::ops::rules::broadcast_strides;
use stepwell_graph::ops::{
    AxisSlice, Expand, Export, Identity, Merge, Relabel, Reshape, Slice, SplitPart, Transfer,
    Transpose,
};

use crate::copy::{Side, launch_copy, relayout};
use crate::nest::{Nest, in_order};

pub(super) fn register(backend: &mut Backend) {
    backend
        .add_kernel(|_: &Export, _| Ok(KernelMod::from_fn(relayout)))
        .add_kernel(|_: &Transfer, _| Ok(KernelMod::from_fn(transfer)))
        .add_kernel(|_: &Tap, _| Ok(KernelMod::from_fn(tap)))
        .add_kernel(|_: &Identity, _| Ok(KernelMod::from_fn(|resize| alias(resize, 0))))
        .add_kernel(|_: &Merge, _| {
            Ok(KernelMod::from_fn(|resize| alias(resize, Merge::taken(resize.inputs())?)))
        })
        .add_kernel(|_: &Reshape, _| Ok(KernelMod::from_fn(reshape)))
        .add_kernel(|_: &Expand, _| Ok(KernelMod::from_fn(expand)))
        .add_kernel(|_: &Slice, _| {
            Ok(KernelMod::from_fn(|resize| slice(resize, &Slice::resolve(resize.inputs())?)))
        })
        .add_kernel(|&op: &SplitPart, _| {
            Ok(KernelMod::from_fn(move |resize| slice(resize, &op.resolve(resize.inputs())?)))
        })
        .add_kernel(|op: &Relabel, _| {
            let op = op.clone();
            Ok(KernelMod::from_fn(move |resize| show(resize, &op.resolve(resize.input(0))?.1, 0)))
        })
        .add_kernel(|op: &Transpose, _| {
            let op = op.clone();
            Ok(KernelMod::from_fn(move |resize| {
                let strides = resize.input(0).strides();
                let permuted: Dims =
                    op.permutation(strides.len())?.iter().map(|&axis| strides[axis]).collect();
                show(resize, &permuted, 0)
            }))
        });
}

/// Unlike an export, this is never dropped: its two ends are in different memories.
fn transfer(resize: &mut Resize<'_>) -> Result {
    let input = resize.input(0);
    launch_copy(resize, input.shape, Side(0, input.strides()), &Layout::DENSE)
}

/// An empty task, for a watcher to run after.
fn tap(resize: &mut Resize<'_>) -> Result {
    (0..resize.inputs().len()).for_each(|input| _ = resize.accept(input));
    resize.launch(|_| Ok(()))
}

fn alias(resize: &mut Resize<'_>, input: usize) -> Result {
    resize.view(input, resize.input(input).layout.clone(), 0);
    Ok(())
}

/// Makes the output a view of input 0.
pub(super) fn show(resize: &mut Resize<'_>, strides: &[usize], offset: usize) -> Result {
    let shape = resize.output(0).shape;
    resize.view(0, Layout::strided(shape, strides), if shape.contains(&0) { 0 } else { offset });
    Ok(())
}

fn expand(resize: &mut Resize<'_>) -> Result {
    let (input, rank) = (resize.input(0), resize.output(0).shape.len());
    show(resize, &broadcast_strides(input.shape, &input.strides(), rank), 0)
}

fn slice(resize: &mut Resize<'_>, slices: &[AxisSlice]) -> Result {
    let (shape, whole) = (resize.output(0).shape, resize.input(0).strides());
    let offset = slices.iter().zip(&whole).map(|(slice, stride)| slice.start * stride).sum();
    let strides: Dims = slices
        .iter()
        .zip(&whole)
        .map(|(slice, stride)| stride.wrapping_mul(slice.step as usize))
        .collect();
    if slices.iter().all(|slice| slice.step > 0) {
        return show(resize, &strides, offset);
    }
    launch_copy(resize, shape, Side(offset, strides), &Layout::DENSE)
}

fn reshape(resize: &mut Resize<'_>) -> Result {
    let input = resize.input(0);
    if input.layout.is_dense() {
        return alias(resize, 0);
    }
    match reshaped_strides(input.shape, input.strides(), resize.output(0).shape) {
        Some(strides) => show(resize, &strides, 0),
        None => launch_copy(resize, input.shape, Side(0, input.strides()), &Layout::DENSE),
    }
}

/// The strides that show the same elements as `wanted`, if each of its axes lies within one run
/// of evenly spaced elements.
fn reshaped_strides(shape: &[usize], strides: Dims, wanted: &[usize]) -> Option<Dims> {
    let nest = Nest::new(shape, &in_order(shape.len()), &[strides]);
    let mut runs = nest.axes(0).rev();
    let (mut left, mut stride) = (1, 0);
    let mut result: Dims = smallvec![0; wanted.len()];
    for (axis, &size) in wanted.iter().enumerate().rev().filter(|&(_, &size)| size > 1) {
        if left == 1 {
            (left, stride) = runs.next()?;
        }
        result[axis] = (left % size == 0).then_some(stride)?;
        (left, stride) = (left / size, stride * size);
    }
    Some(result)
}
