//! Kernels that join, pad or generate tensors.

use smallvec::SmallVec;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Dims, Layout, Result, elements, ensure, with_element};
use stepwell_graph::Backend;
use stepwell_graph::ops::{
    Append, Binary, Concat, Fail, Gate, Pad, PadMode, Publish, Range, Require, ShapeOf, Tile,
    Triangle, rules,
};

use super::view::show;
use crate::copy::{BoxCopy, Side, launch_boxes, launch_copy};
use crate::elementwise::scalar::Number;

pub(super) fn register(backend: &mut Backend) {
    backend
        .add_kernel(|&Concat(axis): &Concat, _| {
            Ok(KernelMod::from_fn(move |resize| concat(resize, axis)))
        })
        .add_kernel(|&Append { 0: axis, .. }: &Append, _| {
            Ok(KernelMod::from_fn(move |resize| append(resize, axis)))
        })
        .add_kernel(|&Pad(mode): &Pad, _| Ok(KernelMod::from_fn(move |resize| pad(resize, mode))))
        .add_kernel(|_: &Tile, _| Ok(KernelMod::from_fn(tile)))
        .add_kernel(|&op: &Triangle, _| Ok(KernelMod::from_fn(move |resize| triangle(resize, op))))
        .add_kernel(|_: &Range, request| {
            Ok(with_element!(request.dtypes[0], T => KernelMod::from_fn(range::<T>)))
        })
        .add_kernel(|&Require(failure): &Require, _| {
            Ok(KernelMod::from_fn(move |resize| {
                resize.launch(move |io| {
                    ensure!(!io.input::<u8>(1).contains(&0), Invalid, "{failure}");
                    io.output::<u8>().copy_from_slice(io.input(0));
                    Ok(())
                })
            }))
        })
        // Its shape rule fails, so no plan ever has it.
        .add_kernel(|_: &Fail, _| Ok(KernelMod::from_fn(|_| Ok(()))))
        .add_kernel(|_: &Gate, _| {
            Ok(KernelMod::from_fn(|resize| {
                write(resize, &[u8::from(resize.input(0).integer()? != 0)])
            }))
        })
        .add_kernel(|_: &Publish, _| {
            Ok(KernelMod::from_fn(|resize| write(resize, resize.input(0).value()?.bytes())))
        })
        .add_kernel(|&op: &ShapeOf, _| {
            Ok(KernelMod::from_fn(move |resize| {
                let sizes = op.select(resize.input(0).shape).iter().map(|&size| size as i64);
                write(resize, bytemuck::cast_slice(&sizes.collect::<SmallVec<[i64; 8]>>()))
            }))
        });
}

/// Sets a task that writes `bytes`.
fn write(resize: &mut Resize<'_>, bytes: &[u8]) -> Result {
    let bytes = SmallVec::<[u8; 32]>::from_slice(bytes);
    resize.launch(move |io| {
        io.output().copy_from_slice(&bytes);
        Ok(())
    })
}

fn range<T: Number>(resize: &mut Resize<'_>) -> Result {
    let scalar =
        |index| -> Result<T> { Ok(bytemuck::cast_slice(resize.input(index).value()?.bytes())[0]) };
    let (start, delta) = (scalar(0)?, scalar(2)?);
    let count = elements(resize.output(0).shape);
    let blocks = resize.split(count / 8, count);
    resize.launch(move |io| {
        let add = |a, b| T::binary(Binary::Add, a, b).unwrap_or(a);
        let at = |index| {
            add(start, T::binary(Binary::Mul, T::from_index(index), delta).unwrap_or(delta))
        };
        io.stream().for_each_run(blocks, io.output::<T>(), 1, |first, output| {
            let mut next = at(first);
            for (index, result) in (first + 1..).zip(output) {
                // Sums of floats would drift.
                *result = next;
                next = if T::IS_REAL { at(index) } else { add(next, delta) };
            }
        });
        Ok(())
    })
}

fn triangle(resize: &mut Resize<'_>, Triangle { upper }: Triangle) -> Result {
    let (shape, size) = (resize.input(0).shape, resize.input(0).dtype.size());
    let (rows, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    let blocks = resize.split(elements(shape) * size / 48, elements(shape) / columns.max(1));
    resize.launch(move |io| {
        let (input, diagonal, length) = (io.input::<u8>(0), io.input::<i64>(1)[0], columns * size);
        io.stream().for_each_run(blocks, io.output::<u8>(), length, |first, output| {
            let lines = output.chunks_mut(length).zip(input[first * length..].chunks(length));
            for (row, (to, from)) in (0..rows as i64).cycle().skip(first % rows).zip(lines) {
                let edge = diagonal.saturating_add(row + i64::from(!upper));
                let edge = edge.clamp(0, columns as i64) as usize * size;
                let (kept, cleared) =
                    if upper { (edge..length, 0..edge) } else { (0..edge, edge..length) };
                to[kept.clone()].copy_from_slice(&from[kept]);
                to[cleared].fill(0);
            }
        });
        Ok(())
    })
}

/// Reads the input with an axis of stride 0 ahead of each of its own.
fn tile(resize: &mut Resize<'_>) -> Result {
    let (input, repeats) = (resize.input(0), rules::sizes(&resize.input(1).integers()?)?);
    let shape: Dims =
        repeats.iter().zip(input.shape).flat_map(|(&count, &size)| [count, size]).collect();
    let strides = input.strides().into_iter().flat_map(|stride| [0, stride]).collect();
    launch_copy(resize, &shape, Side(0, strides), &Layout::DENSE)
}

fn concat(resize: &mut Resize<'_>, axis: i64) -> Result {
    let (shape, inputs) = (resize.output(0).shape, resize.inputs());
    // The largest part keeps its order, so that most of the copying is of whole rows.
    let largest = inputs
        .iter()
        .rev()
        .max_by_key(|input| input.layout.extent(input.shape))
        .unwrap_or(&inputs[0]);
    let layout = Layout::packed(shape, &largest.layout.order(largest.shape));
    join(resize, rules::axis(axis, shape.len())?, layout, 0)
}

fn append(resize: &mut Resize<'_>, axis: i64) -> Result {
    let shape = resize.output(0).shape;
    let axis = rules::axis(axis, shape.len())?;
    join(resize, axis, Layout::growing(shape, axis), 1)
}

/// Copies the inputs from number `first` on to their places along `axis`.
fn join(resize: &mut Resize<'_>, axis: usize, layout: Layout, first: usize) -> Result {
    let (output, inputs) = (resize.output(0), resize.inputs());
    let strides = layout.strides(output.shape);
    resize.set_layout(0, layout);
    let mut position: usize = inputs[..first].iter().map(|input| input.shape[axis]).sum();
    let mut copies = SmallVec::new();
    for index in first..inputs.len() {
        let input = resize.accept(index);
        copies.push((
            index,
            BoxCopy::new(
                input.shape,
                Side(0, input.strides()),
                Side(position * strides[axis], strides.clone()),
            ),
        ));
        position += input.shape[axis];
    }
    launch_boxes(resize, copies)
}

/// The most boxes that a padded tensor is made of. Only pads many times the input's size need more.
const MOST_BOXES: usize = 1 << 16;

/// A run of positions along one axis of a padded tensor, and the input that they show.
#[derive(Clone, Copy)]
struct Stretch {
    to: usize,
    from: usize,
    /// 1, 0 or -1.
    step: isize,
    length: usize,
}

/// The stretches along an axis of `size` elements. In constant mode that is only the input.
fn stretches(mode: PadMode, size: usize, (before, after): (i64, i64)) -> Vec<Stretch> {
    let (skip, lead) = ((-before).max(0) as usize, before.max(0) as usize);
    let Ok(kept @ 1..) = usize::try_from(size as i64 + before.min(0) + after.min(0)) else {
        return Vec::new();
    };
    if mode == PadMode::Constant {
        return vec![Stretch { to: lead, from: skip, step: 1, length: kept }];
    }
    let (total, last) = (lead + kept + after.max(0) as usize, kept as i64 - 1);
    let (mut to, mut stretches) = (0, Vec::new());
    while to < total && stretches.len() <= MOST_BOXES {
        let at = to as i64 - lead as i64;
        let (from, step, length) = match mode {
            _ if last == 0 => (0, 0, i64::MAX),
            PadMode::Wrap => (at.rem_euclid(last + 1), 1, last + 1 - at.rem_euclid(last + 1)),
            PadMode::Reflect => match at.rem_euclid(2 * last) {
                phase if phase < last => (phase, 1, last - phase),
                phase => (2 * last - phase, -1, 2 * last - phase),
            },
            _ if at < 0 => (0, 0, -at),
            _ if at <= last => (at, 1, last + 1 - at),
            _ => (last, 0, i64::MAX),
        };
        let length = (length as usize).min(total - to);
        stretches.push(Stretch { to, from: skip + from as usize, step, length });
        to += length;
    }
    stretches
}

fn pad(resize: &mut Resize<'_>, mode: PadMode) -> Result {
    let (input, shape, pads) =
        (resize.accept(0), resize.output(0).shape, Pad::resolve(resize.inputs())?);
    if shape.contains(&0) {
        return Ok(());
    }
    if pads.iter().all(|&pads| pads == (0, 0)) {
        return show(resize, &input.strides(), 0);
    }
    let layout = Layout::packed(shape, &input.layout.order(input.shape));
    let (from, to) = (input.strides(), layout.strides(shape));
    resize.set_layout(0, layout);

    // One box for each way to pick a stretch on every axis.
    let axes: Vec<_> =
        input.shape.iter().zip(pads).map(|(&size, pads)| stretches(mode, size, pads)).collect();
    let boxes = axes.iter().map(Vec::len).fold(1, usize::saturating_mul);
    ensure!(boxes <= MOST_BOXES, Unsupported, "the pads repeat the input over {MOST_BOXES} times");
    let copy = |mut choice: usize| {
        let (mut sizes, mut source, mut target) =
            (Dims::new(), Side(0, Dims::new()), Side(0, to.clone()));
        for (axis, stretches) in axes.iter().enumerate() {
            let stretch = stretches[choice % stretches.len()];
            choice /= stretches.len();
            sizes.push(stretch.length);
            source.0 += stretch.from * from[axis];
            source.1.push(from[axis].wrapping_mul(stretch.step as usize));
            target.0 += stretch.to * to[axis];
        }
        (0, BoxCopy::new(&sizes, source, target))
    };
    let mut copies: SmallVec<_> = (0..boxes).map(copy).collect();
    // The constant fills each axis ahead of the input, and after it.
    for (axis, stretches) in axes.iter().enumerate().filter(|_| mode == PadMode::Constant) {
        let (start, end) =
            stretches.first().map_or((0, 0), |kept| (kept.to, kept.to + kept.length));
        for border in [0..start, end..shape[axis]].into_iter().filter(|border| !border.is_empty()) {
            let (mut sizes, same) =
                (Dims::from_slice(shape), Side(0, Dims::from_elem(0, shape.len())));
            sizes[axis] = border.len();
            copies.push((2, BoxCopy::new(&sizes, same, Side(border.start * to[axis], to.clone()))));
        }
    }
    launch_boxes(resize, copies)
}
