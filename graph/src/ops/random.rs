//! Random tensors.

use stepwell_components::op::{DTypes, Effect, Operator, Reads, Shapes, TensorInfo};
use stepwell_components::{DType, Result};

use super::rules::{self, data_then_indices, float_type, one};

/// What random numbers are drawn from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    /// A normal distribution with this mean and standard deviation.
    Normal(f32, f32),
    /// A uniform one from the first bound up to the second.
    Uniform(f32, f32),
}

/// `(shape)` draws a new tensor on each step and each iteration.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Random {
    /// What to draw from.
    pub distribution: Distribution,
    /// The type of the result.
    pub dtype: DType,
    /// A seed that replaces the session's.
    pub seed: Option<u64>,
    /// Tells this node's sequence from those of others with the same seed.
    pub sequence: u64,
}

impl Operator for Random {
    fn name(&self) -> &str {
        "Random"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 1..=1).and(rules::index_types(inputs))?;
        one(float_type(&[self.dtype])?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        outputs.push(rules::sizes(&inputs[0].integers()?)?);
        Ok(())
    }

    fn reads(&self, _: usize) -> Reads {
        Reads::Value
    }

    fn effect(&self) -> Effect {
        Effect::Random
    }
}
