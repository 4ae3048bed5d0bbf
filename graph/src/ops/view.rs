//! Operators that show the same elements differently, and usually need no copy.

use smallvec::SmallVec;
use stepwell_components::op::{DTypes, Operator, Reads, Shapes, TensorInfo};
use stepwell_components::{DType, Dims, Result, bail, elements, ensure, error};

use super::rules::{self, arity, broadcast, data_then_indices, give, one};

/// The [`Operator::reads`] of an operator whose inputs after the first steer its shape.
pub(super) fn steered_after_first(input: usize) -> Reads {
    if input == 0 { Reads::Data } else { Reads::Value }
}

/// Gives its input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Identity;

impl Operator for Identity {
    fn name(&self) -> &str {
        "Identity"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 1..=1)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        give(outputs, inputs[0].shape)
    }

    fn stays_small(&self) -> bool {
        true
    }
}

/// Gives the elements, in the same order, another shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reshape {
    /// `(data, shape)`. One size may be -1, and a 0 copies the input's size.
    To,
    /// `(data, shape)`. One size may be -1, and a 0 is a 0.
    ToLiteral,
    /// To a matrix whose columns are the axes from this one on.
    Flatten(i64),
    /// `(data, axes)` removes those axes of size 1. Without axes, it removes all such.
    Squeeze,
    /// `(data, axes)` inserts axes of size 1 at those positions of the result.
    Unsqueeze,
    /// `(vector, tensor)` lines the vector up with axis 1 of the tensor, for broadcasting.
    PerChannel,
}

impl Reshape {
    fn resolve(self, input: &[usize], wanted: &[i64]) -> Result<Dims> {
        let mismatch = || error!(Invalid, "cannot give shape {input:?} the shape {wanted:?}");
        let size = |(axis, &size): (usize, &i64)| match size {
            0 if self == Self::To => input.get(axis).copied(),
            -1 => Some(1),
            _ => usize::try_from(size).ok(),
        };
        let shape: Option<Dims> = wanted.iter().enumerate().map(size).collect();
        let mut shape = shape.ok_or_else(mismatch)?;
        let known = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        let mut open = (0..wanted.len()).filter(|&axis| wanted[axis] == -1);
        match (open.next(), open.next(), elements(input)) {
            (None, _, count) if count == known => {}
            (Some(axis), None, count) if known > 0 && count % known == 0 => {
                shape[axis] = count / known
            }
            _ => return Err(mismatch()),
        }
        Ok(shape)
    }
}

impl Operator for Reshape {
    fn name(&self) -> &str {
        match self {
            Self::To | Self::ToLiteral | Self::PerChannel => "Reshape",
            Self::Flatten(_) => "Flatten",
            Self::Squeeze => "Squeeze",
            Self::Unsqueeze => "Unsqueeze",
        }
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        match self {
            Self::Flatten(_) => data_then_indices(inputs, 1..=1),
            Self::Squeeze => data_then_indices(inputs, 1..=2),
            Self::PerChannel => arity(inputs, 2..=2).and_then(|()| one(inputs[0])),
            _ => data_then_indices(inputs, 2..=2),
        }
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let input = inputs[0].shape;
        let shape = match *self {
            Self::To | Self::ToLiteral => self.resolve(input, &inputs[1].integers()?)?,
            Self::Flatten(axis) => {
                let at_end = axis == input.len() as i64;
                let axis = if at_end { input.len() } else { rules::axis(axis, input.len())? };
                [elements(&input[..axis]), elements(&input[axis..])].into()
            }
            Self::Squeeze if inputs.len() == 1 => {
                input.iter().copied().filter(|&size| size != 1).collect()
            }
            Self::Squeeze => {
                let axes = rules::axes(&inputs[1].integers()?, input.len())?;
                let removable = axes.iter().all(|&axis| input[axis] == 1);
                ensure!(
                    removable,
                    Invalid,
                    "expected size 1 on axes {axes:?}, got shape {input:?}"
                );
                (0..input.len())
                    .filter(|axis| !axes.contains(axis))
                    .map(|axis| input[axis])
                    .collect()
            }
            Self::Unsqueeze => {
                let listed = inputs[1].integers()?;
                let mut axes = rules::axes(&listed, input.len() + listed.len())?;
                axes.sort_unstable();
                let mut shape = Dims::from(input);
                axes.iter().for_each(|&axis| shape.insert(axis, 1));
                shape
            }
            Self::PerChannel => {
                let tensor = inputs[1].shape;
                rules::exact_shape("a vector", input, &[tensor.get(1).copied().unwrap_or(1)])?;
                input.iter().copied().chain((2..tensor.len()).map(|_| 1)).collect()
            }
        };
        give(outputs, &shape)
    }

    fn reads(&self, input: usize) -> Reads {
        if *self == Self::PerChannel && input == 1 {
            Reads::Shape
        } else {
            steered_after_first(input)
        }
    }

    fn stays_small(&self) -> bool {
        true
    }
}

/// Permutes the axes.
#[derive(Clone, Debug, PartialEq)]
pub enum Transpose {
    /// For each axis of the result, the axis of the input.
    To(Vec<i64>),
    /// Reverses them.
    Reverse,
    /// Swaps the last two, if there are two.
    Matrices,
    /// Moves the first to this position.
    FirstTo(i64),
}

impl Transpose {
    /// For each axis of the result, the axis of the input.
    pub fn permutation(&self, rank: usize) -> Result<Dims> {
        let mut axes: Dims = (0..rank).collect();
        match self {
            Self::To(listed) => {
                ensure!(
                    listed.len() == rank,
                    Invalid,
                    "permutation {listed:?} does not fit rank {rank}"
                );
                return rules::axes(listed, rank);
            }
            Self::Reverse => axes.reverse(),
            Self::Matrices => axes[rank.saturating_sub(2)..].reverse(),
            Self::FirstTo(axis) => axes[..=rules::axis(*axis, rank)?].rotate_left(1),
        }
        Ok(axes)
    }
}

impl Operator for Transpose {
    fn name(&self) -> &str {
        "Transpose"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 1..=1)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let shape = inputs[0].shape;
        outputs.push(self.permutation(shape.len())?.iter().map(|&axis| shape[axis]).collect());
        Ok(())
    }

    fn stays_small(&self) -> bool {
        true
    }
}

/// `(data, shape)` broadcasts the data against the shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expand;

impl Operator for Expand {
    fn name(&self) -> &str {
        "Expand"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 2..=2)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        give(outputs, inputs[0].shape)?;
        broadcast(&mut outputs[0], &rules::sizes(&inputs[1].integers()?)?)
    }

    fn reads(&self, input: usize) -> Reads {
        steered_after_first(input)
    }
}

/// The indices that a slice takes along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AxisSlice {
    /// The first.
    pub start: usize,
    /// The distance between two.
    pub step: isize,
    /// How many.
    pub length: usize,
}

impl AxisSlice {
    fn all(shape: &[usize]) -> SmallVec<Self, 4> {
        shape.iter().map(|&length| Self { start: 0, step: 1, length }).collect()
    }

    fn new(start: i64, end: i64, step: i64, size: usize) -> Self {
        let size = size as i64;
        let from_end = |index: i64| if index < 0 { index + size } else { index };
        let (start, span) = if step > 0 {
            let start = from_end(start).clamp(0, size);
            (start, from_end(end).clamp(0, size) - start)
        } else {
            let start = from_end(start).max(0).min(size - 1);
            (start, start - from_end(end).max(-1).min(size - 1))
        };
        match (span.max(0) as u64).div_ceil(step.unsigned_abs()) as usize {
            0 => Self { start: 0, step: 1, length: 0 },
            1 => Self { start: start as usize, step: 1, length: 1 },
            length => Self { start: start as usize, step: step as isize, length },
        }
    }
}

/// `(data, starts, ends, axes, steps)` takes evenly spaced indices along some axes. Axes and
/// steps that are empty or left out mean the first axes and 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slice;

impl Slice {
    /// What is taken along each axis of the data.
    pub fn resolve(inputs: &[TensorInfo<'_>]) -> Result<SmallVec<AxisSlice, 4>> {
        let shape = inputs[0].shape;
        let list =
            |index: usize| inputs.get(index).map_or(Ok(SmallVec::new()), TensorInfo::integers);
        let (starts, ends, mut axes, mut steps) = (list(1)?, list(2)?, list(3)?, list(4)?);
        if axes.is_empty() {
            axes.extend(0..starts.len() as i64);
        }
        if steps.is_empty() {
            steps.resize(starts.len(), 1);
        }
        if [&ends, &axes, &steps].iter().any(|list| list.len() != starts.len())
            || steps.contains(&0)
        {
            bail!(Invalid, "cannot slice {starts:?} to {ends:?} by {steps:?} on axes {axes:?}");
        }
        let mut slices = AxisSlice::all(shape);
        for (index, axis) in rules::axes(&axes, shape.len())?.into_iter().enumerate() {
            slices[axis] = AxisSlice::new(starts[index], ends[index], steps[index], shape[axis]);
        }
        Ok(slices)
    }
}

impl Operator for Slice {
    fn name(&self) -> &str {
        "Slice"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 3..=5)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        outputs.push(Self::resolve(inputs)?.iter().map(|slice| slice.length).collect());
        Ok(())
    }

    fn reads(&self, input: usize) -> Reads {
        steered_after_first(input)
    }

    fn stays_small(&self) -> bool {
        true
    }
}

/// `(data, sizes)` gives one part of a split. Without sizes the parts are equal, except that the
/// last may be shorter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SplitPart {
    /// The axis that is split.
    pub axis: i64,
    /// Which part.
    pub index: usize,
    /// How many parts there are.
    pub parts: usize,
}

impl SplitPart {
    /// What is taken along each axis of the data.
    pub fn resolve(&self, inputs: &[TensorInfo<'_>]) -> Result<SmallVec<AxisSlice, 4>> {
        let (shape, parts) = (inputs[0].shape, self.parts);
        let axis = rules::axis(self.axis, shape.len())?;
        let (start, length) = match inputs.get(1) {
            Some(sizes) => {
                let sizes = rules::sizes(&sizes.integers()?)?;
                let total = sizes.iter().fold(0usize, |total, &size| total.saturating_add(size));
                let fits = sizes.len() == parts && total == shape[axis];
                ensure!(
                    fits,
                    Invalid,
                    "cannot split axis {axis} of {shape:?} in {parts} as {sizes:?}"
                );
                (sizes[..self.index].iter().sum(), sizes[self.index])
            }
            None => {
                let size = shape[axis].div_ceil(parts);
                let start = (self.index * size).min(shape[axis]);
                (start, size.min(shape[axis] - start))
            }
        };
        let mut slices = AxisSlice::all(shape);
        slices[axis] = AxisSlice { start, step: 1, length };
        Ok(slices)
    }
}

impl Operator for SplitPart {
    fn name(&self) -> &str {
        "Split"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        ensure!(
            self.index < self.parts,
            Invalid,
            "there is no part {} of {}",
            self.index,
            self.parts
        );
        data_then_indices(inputs, 1..=2)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        outputs.push(self.resolve(inputs)?.iter().map(|slice| slice.length).collect());
        Ok(())
    }

    fn reads(&self, input: usize) -> Reads {
        steered_after_first(input)
    }

    fn stays_small(&self) -> bool {
        true
    }
}
