//! The extreme elements along an axis.

use stepwell_components::op::{DTypes, Operator, Reads, Shapes, TensorInfo};
use stepwell_components::{DType, Dims, Result, ensure};

use super::rules::{self, data_then_indices, numeric_type};
use super::view::steered_after_first;

/// `(data, count)` gives `(values, indices)`: the most extreme elements along an axis, in order.
/// Of equal elements the earlier comes first, and NaN counts as the largest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TopK {
    /// The axis.
    pub axis: i64,
    /// Whether it takes the largest, as opposed to the smallest.
    pub largest: bool,
}

impl Operator for TopK {
    fn name(&self) -> &str {
        "TopK"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 2..=2)?;
        Ok(DTypes::from([numeric_type(&inputs[..1])?, DType::I64]))
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (mut shape, count) = (Dims::from(inputs[0].shape), inputs[1].integer()?);
        let axis = rules::axis(self.axis, shape.len())?;
        let size = std::mem::replace(&mut shape[axis], count as usize);
        ensure!((0..=size as i64).contains(&count), Invalid, "cannot take {count} of {size}");
        outputs.extend([shape.clone(), shape]);
        Ok(())
    }

    fn reads(&self, input: usize) -> Reads {
        steered_after_first(input)
    }
}
