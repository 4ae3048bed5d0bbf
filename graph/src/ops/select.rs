//! Operators whose result has a size that depends on the data.
//!
//! None has a shape that is unknown when it launches. Each counts its results in a scalar, which
//! then steers another kernel, so a data-dependent shape is an ordinary cut between segments.

use stepwell_components::op::{DTypes, Operator, Reads, Shapes, TensorInfo};
use stepwell_components::{DType, Dims, Result, elements, ensure};

use super::rules::{self, arity, data_then_indices, exact_type, give, one, ordered_type};
use super::view::steered_after_first;

/// Counts the elements that are not zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CountNonZero;

impl Operator for CountNonZero {
    fn name(&self) -> &str {
        "CountNonZero"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        ordered_type(inputs)?;
        one(DType::I64)
    }

    fn infer(&self, _: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        give(outputs, &[])
    }
}

/// `(data, count)` gives the coordinates of the elements that are not zero, one row an axis.
/// The count comes from [`CountNonZero`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NonZero;

impl Operator for NonZero {
    fn name(&self) -> &str {
        "NonZero"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        ordered_type(&data_then_indices(inputs, 2..=2)?)?;
        one(DType::I64)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        give(outputs, &[inputs[0].shape.len(), rules::sizes(&[inputs[1].integer()?])?[0]])
    }

    fn reads(&self, input: usize) -> Reads {
        steered_after_first(input)
    }
}

/// Finds the distinct slices along an axis. It gives `(firsts, inverse, counts, count)`: where
/// each distinct slice first occurs, which of them each slice is, how often each occurs, and how
/// many there are. Only the first `count` of the firsts and the counts mean anything.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unique {
    /// The axis.
    pub axis: i64,
    /// Whether the slices are in ascending order, as opposed to that of their first occurrence.
    pub sorted: bool,
}

impl Operator for Unique {
    fn name(&self) -> &str {
        "Unique"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        ordered_type(inputs)?;
        Ok([DType::I64; 4].into())
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let slices = inputs[0].shape[rules::axis(self.axis, inputs[0].shape.len())?];
        outputs.extend([slices, slices, slices, 1].map(|size| Dims::from([size])));
        Ok(())
    }
}

/// `(boxes, scores, most per class, overlap threshold, score threshold)` keeps the best of each
/// group of overlapping boxes. It gives `(selected, count)`: rows of batch, class and box, of
/// which only the first `count` mean anything.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NonMaxSuppression {
    /// Whether a box is its centre and size, as opposed to two corners.
    pub centered: bool,
}

impl Operator for NonMaxSuppression {
    fn name(&self) -> &str {
        "NonMaxSuppression"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 5..=5)?;
        for (index, &dtype) in inputs.iter().enumerate() {
            exact_type(dtype, if index == 2 { DType::I64 } else { DType::F32 })?;
        }
        Ok([DType::I64; 2].into())
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let scores = inputs[1].shape;
        rules::rank("scores", scores, 3..=3)?;
        rules::exact_shape("boxes", inputs[0].shape, &[scores[0], scores[2], 4])?;
        for TensorInfo { shape, .. } in &inputs[3..] {
            ensure!(elements(shape) == 1, Invalid, "expected one threshold, got shape {shape:?}");
        }
        let most = inputs[2].integer()?.clamp(0, scores[2] as i64) as usize;
        give(outputs, &[scores[0] * scores[1] * most, 3])?;
        give(outputs, &[1])
    }

    fn reads(&self, input: usize) -> Reads {
        if input == 2 { Reads::Value } else { Reads::Data }
    }
}
