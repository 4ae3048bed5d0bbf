//! Kernels that join, repeat or pad tensors, by copying boxes of elements.

use smallvec::SmallVec;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Dims, Layout, Result, ensure};

use super::{Copier, Piece, Side, show};
use crate::Backend;
use crate::ops::{Append, Concat, Pad, PadMode, Tile, rules};

pub(super) fn register<C: Copier>(backend: &mut Backend) {
    backend
        .add_kernel(|&Concat(axis): &Concat, _| {
            Ok(KernelMod::from_fn(move |resize| concat::<C>(resize, axis)))
        })
        .add_kernel(|&Append(axis): &Append, _| {
            Ok(KernelMod::from_fn(move |resize| append::<C>(resize, axis)))
        })
        .add_kernel(|&Pad(mode): &Pad, _| {
            Ok(KernelMod::from_fn(move |resize| pad::<C>(resize, mode)))
        })
        .add_kernel(|_: &Tile, _| Ok(KernelMod::from_fn(tile::<C>)));
}

/// Reads the input with an axis of stride 0 ahead of each of its own.
fn tile<C: Copier>(resize: &mut Resize<'_>) -> Result {
    let (input, repeats) = (resize.input(0), rules::sizes(&resize.input(1).integers()?)?);
    let shape: Dims =
        repeats.iter().zip(input.shape).flat_map(|(&count, &size)| [count, size]).collect();
    let strides = input.strides().into_iter().flat_map(|stride| [0, stride]).collect();
    C::copy(resize, &shape, Side(0, strides), &Layout::DENSE)
}

fn concat<C: Copier>(resize: &mut Resize<'_>, axis: i64) -> Result {
    let (shape, inputs) = (resize.output(0).shape, resize.inputs());
    // The largest part keeps its order, so that most of the copying is of whole rows.
    let largest = inputs
        .iter()
        .rev()
        .max_by_key(|input| input.layout.extent(input.shape))
        .unwrap_or(&inputs[0]);
    let layout = Layout::packed(shape, &largest.layout.order(largest.shape));
    join::<C>(resize, rules::axis(axis, shape.len())?, layout, 0)
}

fn append<C: Copier>(resize: &mut Resize<'_>, axis: i64) -> Result {
    let shape = resize.output(0).shape;
    let axis = rules::axis(axis, shape.len())?;
    join::<C>(resize, axis, Layout::growing(shape, axis), 1)
}

/// Copies the inputs from number `first` on to their places along `axis`.
fn join<C: Copier>(resize: &mut Resize<'_>, axis: usize, layout: Layout, first: usize) -> Result {
    let (output, inputs) = (resize.output(0), resize.inputs());
    let strides = layout.strides(output.shape);
    resize.set_layout(0, layout);
    let mut position: usize = inputs[..first].iter().map(|input| input.shape[axis]).sum();
    let mut copies = SmallVec::<_, 2>::new();
    for index in first..inputs.len() {
        let input = resize.accept(index);
        let (from, to) =
            (Side(0, input.strides()), Side(position * strides[axis], strides.clone()));
        copies.push(Piece { input: index, shape: input.shape.into(), from, to });
        position += input.shape[axis];
    }
    C::boxes(resize, copies)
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

fn pad<C: Copier>(resize: &mut Resize<'_>, mode: PadMode) -> Result {
    let (input, shape, pads) =
        (resize.accept(0), resize.output(0).shape, Pad::resolve(resize.inputs())?);
    if shape.contains(&0) {
        return Ok(());
    }
    if pads.iter().all(|&pads| pads == (0, 0)) {
        return show(resize, &input.strides(), 0);
    }
    let layout = Layout::packed(shape, &input.layout.order(input.shape));
    let strides = [input.strides(), layout.strides(shape)];
    resize.set_layout(0, layout);
    C::boxes(resize, padding(mode, &pads, [input.shape, shape], strides)?)
}

/// The pieces of a padded tensor: from input 0, and the constant from input 2. The two `shapes`
/// and `strides` are those of the input and of the result.
pub fn padding(
    mode: PadMode,
    pads: &[(i64, i64)],
    [input, shape]: [&[usize]; 2],
    [from, to]: [Dims; 2],
) -> Result<Vec<Piece>> {
    // One box for each way to pick a stretch on every axis.
    let axes: Vec<_> =
        input.iter().zip(pads).map(|(&size, &pads)| stretches(mode, size, pads)).collect();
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
        Piece { input: 0, shape: sizes, from: source, to: target }
    };
    let mut copies: Vec<_> = (0..boxes).map(copy).collect();
    // The constant fills each axis ahead of the input, and after it.
    for (axis, stretches) in axes.iter().enumerate().filter(|_| mode == PadMode::Constant) {
        let (start, end) =
            stretches.first().map_or((0, 0), |kept| (kept.to, kept.to + kept.length));
        for border in [0..start, end..shape[axis]].into_iter().filter(|border| !border.is_empty()) {
            let (mut sizes, same) = (Dims::from(shape), Side(0, shape.iter().map(|_| 0).collect()));
            sizes[axis] = border.len();
            let target = Side(border.start * to[axis], to.clone());
            copies.push(Piece { input: 2, shape: sizes, from: same, to: target });
        }
    }
    Ok(copies)
}
