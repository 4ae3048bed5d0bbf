//! Kernels that launch nothing, unless no strides can describe their result.

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Dims, Layout, Result};

use super::nest::{Nest, in_order};
use super::{Copier, Side};
use crate::Backend;
use crate::ops::rules::broadcast_strides;
use crate::ops::{
    AxisSlice, Expand, Identity, Merge, Relabel, Reshape, Slice, SplitPart, Transpose,
};

pub(super) fn register<C: Copier>(backend: &mut Backend) {
    backend
        .add_kernel(|_: &Identity, _| Ok(KernelMod::from_fn(|resize| alias(resize, 0))))
        .add_kernel(|_: &Merge, _| {
            Ok(KernelMod::from_fn(|resize| alias(resize, Merge::taken(resize.inputs())?)))
        })
        .add_kernel(|_: &Reshape, _| Ok(KernelMod::from_fn(reshape::<C>)))
        .add_kernel(|_: &Expand, _| Ok(KernelMod::from_fn(expand)))
        .add_kernel(|_: &Slice, _| {
            Ok(KernelMod::from_fn(|resize| slice::<C>(resize, &Slice::resolve(resize.inputs())?)))
        })
        .add_kernel(|&op: &SplitPart, _| {
            Ok(KernelMod::from_fn(move |resize| slice::<C>(resize, &op.resolve(resize.inputs())?)))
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

fn alias(resize: &mut Resize<'_>, input: usize) -> Result {
    resize.view(input, resize.input(input).layout.clone(), 0);
    Ok(())
}

/// Makes the output a view of input 0.
pub fn show(resize: &mut Resize<'_>, strides: &[usize], offset: usize) -> Result {
    let shape = resize.output(0).shape;
    resize.view(0, Layout::strided(shape, strides), if shape.contains(&0) { 0 } else { offset });
    Ok(())
}

fn expand(resize: &mut Resize<'_>) -> Result {
    let (input, rank) = (resize.input(0), resize.output(0).shape.len());
    show(resize, &broadcast_strides(input.shape, &input.strides(), rank), 0)
}

fn slice<C: Copier>(resize: &mut Resize<'_>, slices: &[AxisSlice]) -> Result {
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
    C::copy(resize, shape, Side(offset, strides), &Layout::DENSE)
}

fn reshape<C: Copier>(resize: &mut Resize<'_>) -> Result {
    let input = resize.input(0);
    if input.layout.is_dense() {
        return alias(resize, 0);
    }
    match reshaped_strides(input.shape, input.strides(), resize.output(0).shape) {
        Some(strides) => show(resize, &strides, 0),
        None => C::copy(resize, input.shape, Side(0, input.strides()), &Layout::DENSE),
    }
}

/// The strides that show the same elements as `wanted`, if each of its axes lies within one run
/// of evenly spaced elements.
fn reshaped_strides(shape: &[usize], strides: Dims, wanted: &[usize]) -> Option<Dims> {
    let nest = Nest::new(shape, &in_order(shape.len()), &[strides]);
    let mut runs = nest.axes(0).rev();
    let (mut left, mut stride) = (1, 0);
    let mut result: Dims = std::iter::repeat_n(0, wanted.len()).collect();
    for (axis, &size) in wanted.iter().enumerate().rev().filter(|&(_, &size)| size > 1) {
        if left == 1 {
            (left, stride) = runs.next()?;
        }
        result[axis] = (left % size == 0).then_some(stride)?;
        (left, stride) = (left / size, stride * size);
    }
    Some(result)
}

/// Makes the output a view of input 0 at one `position` of `axis`, which the axes of input 1
/// replace.
pub fn show_position(resize: &mut Resize<'_>, axis: usize, position: usize) -> Result {
    let mut strides = resize.input(0).strides();
    let offset = position * strides.remove(axis);
    strides.splice(axis..axis, resize.input(1).shape.iter().map(|_| 0));
    show(resize, &strides, offset)
}
