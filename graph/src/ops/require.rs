//! Checks inside a graph.

use stepwell_components::op::{DTypes, Effect, Operator, Shapes, TensorInfo};
use stepwell_components::{DType, Result, bail};

use super::rules::{arity, exact_type, give, one};

/// `(data, condition)` copies the data, and fails the step with this message unless every element
/// of the condition holds. Like any kernel, it does not run if its result is empty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Require(pub &'static str);

impl Operator for Require {
    fn name(&self) -> &str {
        "Require"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 2..=2)?;
        exact_type(inputs[1], DType::Bool)?;
        one(inputs[0])
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        give(outputs, inputs[0].shape)
    }

    fn stays_small(&self) -> bool {
        true
    }
}

/// Fails, with this message, any step that takes the branch that it is on.
#[derive(Clone, Debug, PartialEq)]
pub struct Fail(pub String);

impl Operator for Fail {
    fn name(&self) -> &str {
        "Fail"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 0..=0)?;
        one(DType::Bool)
    }

    fn infer(&self, _: &[TensorInfo<'_>], _: &mut Shapes) -> Result {
        bail!(Invalid, "{}", self.0)
    }

    fn effect(&self) -> Effect {
        Effect::WritesState
    }
}
