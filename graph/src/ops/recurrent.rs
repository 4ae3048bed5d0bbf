//! Recurrent layers.

use stepwell_components::op::{DTypes, Operator, Shapes, TensorInfo};
use stepwell_components::{DType, Result};

use super::rules::{self, arity, exact_shape, float_type, give};

/// Which way a recurrent layer reads its sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the start.
    Forward,
    /// From the end.
    Reverse,
    /// Both ways, with separate weights.
    Both,
}

impl Direction {
    /// The number of passes over the sequence.
    pub fn passes(self) -> usize {
        if self == Self::Both { 2 } else { 1 }
    }
}

/// `(x, w, r, bias, h, c)` gives `(y, h, c)`, in ONNX's time-major shapes and gate order. The
/// bias and the initial `h` and `c` may be scalars, which stand for every element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lstm(pub Direction);

impl Operator for Lstm {
    fn name(&self) -> &str {
        "LSTM"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 6..=6)?;
        Ok(DTypes::from_elem(float_type(inputs)?, 3))
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (x, r, passes) = (inputs[0].shape, inputs[2].shape, self.0.passes());
        rules::rank("an input", x, 3..=3)?;
        rules::rank("recurrent weights", r, 3..=3)?;
        let (time, batch, hidden) = (x[0], x[1], r[2]);
        let state = [passes, batch, hidden];
        exact_shape("weights", inputs[1].shape, &[passes, 4 * hidden, x[2]])?;
        exact_shape("recurrent weights", r, &[passes, 4 * hidden, hidden])?;
        let optional =
            [("a bias", &[passes, 8 * hidden][..]), ("a state", &state), ("a cell", &state)];
        for (input, (what, expected)) in inputs[3..].iter().zip(optional) {
            if !input.shape.is_empty() {
                exact_shape(what, input.shape, expected)?;
            }
        }
        give(outputs, &[time, passes, batch, hidden])?;
        give(outputs, &state)?;
        give(outputs, &state)
    }
}
