//! Operators that combine the elements along some axes.

use std::ops::Range;

use stepwell_components::op::{DTypes, Operator, Reads, Shapes, TensorInfo};
use stepwell_components::{DType, Dims, Result, ensure};

use super::Binary;
use super::rules::{self, arity, data_then_indices, float_type, give, numeric_type, one};
use super::view::steered_after_first;

/// How [`Reduce`] combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their mean.
    Mean,
    /// Their product.
    Prod,
    /// The largest.
    Max,
    /// The smallest.
    Min,
}

/// Which axes [`Reduce`] combines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReduceAxes {
    /// Those in its second input, or all if that is empty or left out.
    ListedOrAll,
    /// Those in its second input, which may be none.
    Listed,
    /// All after the batch and channel axes.
    Spatial,
}

/// `(data, axes)` combines the elements along some axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reduce {
    /// How.
    pub reduction: Reduction,
    /// Along which axes.
    pub axes: ReduceAxes,
    /// Whether those stay, with size 1.
    pub keep_dims: bool,
}

impl Reduce {
    /// The axes that are combined.
    pub fn resolve(&self, inputs: &[TensorInfo<'_>]) -> Result<Dims> {
        let rank = inputs[0].shape.len();
        let listed = inputs.get(1).map(TensorInfo::integers).transpose()?.unwrap_or_default();
        match self.axes {
            ReduceAxes::Spatial => Ok((2..rank).collect()),
            ReduceAxes::ListedOrAll if listed.is_empty() => Ok((0..rank).collect()),
            _ => rules::axes(&listed, rank),
        }
    }
}

fn reduced_shape(shape: &[usize], axes: &[usize], keep_dims: bool) -> Dims {
    let size =
        |(axis, &size)| if axes.contains(&axis) { keep_dims.then_some(1) } else { Some(size) };
    shape.iter().enumerate().filter_map(size).collect()
}

impl Operator for Reduce {
    fn name(&self) -> &str {
        match self.reduction {
            Reduction::Sum => "ReduceSum",
            Reduction::Mean => "ReduceMean",
            Reduction::Prod => "ReduceProd",
            Reduction::Max => "ReduceMax",
            Reduction::Min => "ReduceMin",
        }
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        let dtypes = data_then_indices(inputs, 1..=2)?;
        match self.reduction {
            Reduction::Max | Reduction::Min => one(rules::ordered_type(&dtypes)?),
            _ => one(numeric_type(&dtypes)?),
        }
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        outputs.push(reduced_shape(inputs[0].shape, &self.resolve(inputs)?, self.keep_dims));
        Ok(())
    }

    fn reads(&self, input: usize) -> Reads {
        steered_after_first(input)
    }

    fn stays_small(&self) -> bool {
        true
    }
}

/// The index of the largest or smallest element along an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ArgExtreme {
    /// Whether it looks for the largest.
    pub largest: bool,
    /// The axis.
    pub axis: i64,
    /// Whether the axis stays, with size 1.
    pub keep_dims: bool,
    /// Whether the last of equal elements wins, as opposed to the first.
    pub last: bool,
}

impl Operator for ArgExtreme {
    fn name(&self) -> &str {
        if self.largest { "ArgMax" } else { "ArgMin" }
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        numeric_type(inputs)?;
        one(DType::I64)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let shape = inputs[0].shape;
        let axis = rules::axis(self.axis, shape.len())?;
        ensure!(shape[axis] > 0, Invalid, "expected elements on axis {axis}, got shape {shape:?}");
        outputs.push(reduced_shape(shape, &[axis], self.keep_dims));
        Ok(())
    }
}

/// `(data, axis)` gives the running sums, products or the like along an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Accumulate {
    /// How two elements combine: `Add`, `Mul` or `LogAddExp`.
    pub combine: Binary,
    /// Whether each result leaves out its own element.
    pub exclusive: bool,
    /// Whether they run from the end.
    pub reverse: bool,
}

impl Operator for Accumulate {
    fn name(&self) -> &str {
        match self.combine {
            Binary::Add => "CumSum",
            Binary::Mul => "CumProd",
            _ => "LogCumSumExp",
        }
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        let is_known = matches!(self.combine, Binary::Add | Binary::Mul | Binary::LogAddExp);
        ensure!(is_known, Unsupported, "accumulating with {:?} is not supported", self.combine);
        self.combine.dtypes(&[data_then_indices(inputs, 2..=2)?[0]; 2])
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        rules::axis(inputs[1].integer()?, inputs[0].shape.len())?;
        give(outputs, inputs[0].shape)
    }

    fn reads(&self, input: usize) -> Reads {
        steered_after_first(input)
    }
}

/// The elements that are normalised together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Those along one axis.
    Along(i64),
    /// Those along this axis and all after it.
    From(i64),
}

impl Lane {
    /// The axes that a lane spans.
    pub fn axes(self, rank: usize) -> Result<Range<usize>> {
        match self {
            Self::Along(axis) => rules::axis(axis, rank).map(|axis| axis..axis + 1),
            Self::From(axis) => rules::axis(axis, rank).map(|axis| axis..rank),
        }
    }

    fn infer(self, input: &TensorInfo<'_>, outputs: &mut Shapes) -> Result {
        self.axes(input.shape.len())?;
        give(outputs, input.shape)
    }
}

/// Turns each lane into probabilities.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Softmax {
    /// The lanes.
    pub lane: Lane,
    /// Whether it gives their logarithms.
    pub log: bool,
}

impl Operator for Softmax {
    fn name(&self) -> &str {
        if self.log { "LogSoftmax" } else { "Softmax" }
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        one(float_type(inputs)?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        self.lane.infer(&inputs[0], outputs)
    }
}

/// Scales each lane to a mean square of 1: layer or RMS normalisation, without scale and bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalize {
    /// The lanes.
    pub lane: Lane,
    /// Whether the mean is subtracted first.
    pub center: bool,
    /// What is added to the mean square.
    pub epsilon: f32,
}

impl Operator for Normalize {
    fn name(&self) -> &str {
        if self.center { "LayerNorm" } else { "RmsNorm" }
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        one(float_type(inputs)?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        self.lane.infer(&inputs[0], outputs)
    }
}
