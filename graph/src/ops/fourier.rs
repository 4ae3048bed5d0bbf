//! Fourier transforms. The last axis of a signal has size 1 if it is real, and 2 if it is complex.

use stepwell_components::op::{DTypes, Operator, Reads, Shapes, TensorInfo};
use stepwell_components::{DType, Dims, Result, elements, ensure};

use super::rules::{self, data_then_indices, float_type, give, one};
use super::view::steered_after_first;

/// The tables of a longer transform would take gigabytes.
const MAX_LENGTH: i64 = 1 << 24;

/// `(signal, axis, length)`: the discrete Fourier transform. The length may be left out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dft {
    /// Whether it goes from a spectrum to a signal.
    pub inverse: bool,
    /// Whether the spectrum is the first half of that of a real signal.
    pub one_sided: bool,
}

impl Dft {
    /// The axis, and the length of the transform.
    pub fn resolve(&self, inputs: &[TensorInfo<'_>]) -> Result<(usize, usize)> {
        let shape = inputs[0].shape;
        let axis = rules::axis(inputs[1].integer()?, shape.len())?;
        let is_signal = axis + 1 < shape.len() && matches!(shape.last(), Some(1 | 2));
        ensure!(is_signal, Invalid, "shape {shape:?} is not that of signals along axis {axis}");
        let length = match inputs.get(2) {
            Some(length) => length.integer()?,
            None if self.inverse && self.one_sided => 2 * (shape[axis] as i64 - 1),
            None => shape[axis] as i64,
        };
        ensure!(length > 0, Invalid, "a transform cannot have length {length}");
        ensure!(length <= MAX_LENGTH, Unsupported, "length {length} is over {MAX_LENGTH}");
        Ok((axis, length as usize))
    }
}

impl Operator for Dft {
    fn name(&self) -> &str {
        "DFT"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 2..=3)?;
        one(float_type(&inputs[..1])?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (mut shape, (axis, length)) = (Dims::from(inputs[0].shape), self.resolve(inputs)?);
        let last = shape.len() - 1;
        (shape[axis], shape[last]) = match (self.one_sided, self.inverse) {
            (false, _) => (length, 2),
            (true, false) => (length / 2 + 1, 2),
            (true, true) => (length, 1),
        };
        give(outputs, &shape)
    }

    fn reads(&self, input: usize) -> Reads {
        steered_after_first(input)
    }
}

/// `(signals, step, length)` shows `[batch, time, parts]` as `[batch, frames, length, parts]`,
/// with frames that start a step apart. Real signals may lack the last axis, as PyTorch exports
/// them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frames;

impl Operator for Frames {
    fn name(&self) -> &str {
        "Frames"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 3..=3)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (shape, step, length) = (inputs[0].shape, inputs[1].integer()?, inputs[2].integer()?);
        rules::rank("signals", shape, 2..=3)?;
        ensure!(
            step > 0 && (1..=shape[1] as i64).contains(&length),
            Invalid,
            "cannot cut shape {shape:?} into frames of {length} that are {step} apart"
        );
        let frames = (shape[1] - length as usize) / step as usize + 1;
        give(outputs, &[shape[0], frames, length as usize, elements(&shape[2..])])
    }

    fn reads(&self, input: usize) -> Reads {
        steered_after_first(input)
    }
}
