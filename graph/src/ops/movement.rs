//! Operators that join, pad or generate tensors without arithmetic on their elements.

use smallvec::SmallVec;
use stepwell_components::op::{DTypes, Operator, Reads, Shapes, TensorInfo};
use stepwell_components::{DType, Result, elements, ensure, error};

use super::rules::{
    self, arity, data_then_indices, give, index_types, numeric_type, one, same_type,
};
use super::view::steered_after_first;

/// Joins its inputs along an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Concat(pub i64);

impl Operator for Concat {
    fn name(&self) -> &str {
        "Concat"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        one(same_type(inputs)?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let first = inputs[0].shape;
        let axis = rules::axis(self.0, first.len())?;
        give(outputs, first)?;
        for TensorInfo { shape, .. } in &inputs[1..] {
            let agrees = |other: usize| other == axis || shape[other] == first[other];
            let fits = shape.len() == first.len() && (0..first.len()).all(agrees);
            ensure!(
                fits,
                Invalid,
                "expected shapes that differ only on axis {axis}, got {first:?} and {shape:?}"
            );
            outputs[0][axis] = outputs[0][axis].saturating_add(shape[axis]);
        }
        Ok(())
    }

    fn stays_small(&self) -> bool {
        true
    }
}

/// A [`Concat`] whose first input is carried state that already lies at the start of the output,
/// in the layout that [grows](stepwell_components::Layout::growing) along the axis.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Append(pub i64);

impl Operator for Append {
    fn name(&self) -> &str {
        "Append"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        Concat(self.0).dtypes(inputs)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        Concat(self.0).infer(inputs, outputs)
    }

    fn reads(&self, input: usize) -> Reads {
        if input == 0 { Reads::Shape } else { Reads::Data }
    }
}

/// What [`Pad`] fills with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PadMode {
    /// The given value.
    Constant,
    /// The mirror image, without repeating the edge.
    Reflect,
    /// The edge.
    Edge,
    /// The other end.
    Wrap,
}

/// `(data, pads, value, axes)` adds elements at both ends of each axis, or removes them where a
/// pad is negative. The pads list all starts, then all ends. The axes may be left out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pad(pub PadMode);

impl Pad {
    /// The elements added before and after each axis.
    pub fn resolve(inputs: &[TensorInfo<'_>]) -> Result<SmallVec<(i64, i64), 4>> {
        let (rank, pads) = (inputs[0].shape.len(), inputs[1].integers()?);
        let axes = match inputs.get(3) {
            Some(axes) => rules::axes(&axes.integers()?, rank)?,
            None => (0..rank).collect(),
        };
        ensure!(
            pads.len() == 2 * axes.len(),
            Invalid,
            "expected {} pads, got {pads:?}",
            2 * axes.len()
        );
        let mut resolved: SmallVec<_, _> = std::iter::repeat_n((0, 0), rank).collect();
        for (index, &axis) in axes.iter().enumerate() {
            resolved[axis] = (pads[index], pads[axes.len() + index]);
        }
        Ok(resolved)
    }
}

impl Operator for Pad {
    fn name(&self) -> &str {
        "Pad"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 3..=4)?;
        index_types(&inputs[1..2]).and(index_types(&inputs[3..]))?;
        one(same_type(&[inputs[0], inputs[2]])?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (shape, value, pads) = (inputs[0].shape, inputs[2].shape, Self::resolve(inputs)?);
        ensure!(
            elements(value) == 1,
            Invalid,
            "expected one value to pad with, got shape {value:?}"
        );
        let size = |(&size, &(before, after)): (&usize, &(i64, i64))| {
            let kept = (size as i64).checked_add(before.min(0))?.checked_add(after.min(0))?;
            let padded = (size as i64).checked_add(before)?.checked_add(after)?;
            let has_source = self.0 == PadMode::Constant || kept > 0 || padded == 0;
            usize::try_from(padded).ok().filter(|_| has_source)
        };
        let padded: Option<_> = shape.iter().zip(&pads).map(size).collect();
        outputs
            .push(padded.ok_or_else(|| error!(Invalid, "cannot pad shape {shape:?} by {pads:?}"))?);
        Ok(())
    }

    fn reads(&self, input: usize) -> Reads {
        if matches!(input, 0 | 2) { Reads::Data } else { Reads::Value }
    }
}

/// `(data, repeats)` lays copies of the data side by side, so many along each axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tile;

impl Operator for Tile {
    fn name(&self) -> &str {
        "Tile"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 2..=2)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (shape, repeats) = (inputs[0].shape, rules::sizes(&inputs[1].integers()?)?);
        ensure!(
            repeats.len() == shape.len(),
            Invalid,
            "repeats {repeats:?} do not fit shape {shape:?}"
        );
        outputs.push(
            shape.iter().zip(repeats).map(|(size, count)| size.saturating_mul(count)).collect(),
        );
        Ok(())
    }

    fn reads(&self, input: usize) -> Reads {
        steered_after_first(input)
    }
}

/// `(start, limit, delta)` counts from the start towards the limit, which it excludes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range;

impl Operator for Range {
    fn name(&self) -> &str {
        "Range"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 3..=3)?;
        one(numeric_type(inputs)?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        for TensorInfo { shape, .. } in inputs {
            ensure!(elements(shape) == 1, Invalid, "expected a scalar, got shape {shape:?}");
        }
        let real = |index: usize| -> Result<f64> { Ok(inputs[index].value()?.view().to_f64()?[0]) };
        let span = match inputs[0].dtype.is_float() {
            true => real(1)? - real(0)?,
            false => (i128::from(inputs[1].integer()?) - i128::from(inputs[0].integer()?)) as f64,
        };
        let count = (span / real(2)?).ceil();
        ensure!(
            count.is_finite(),
            Invalid,
            "a range of {span} in steps of {} has no length",
            real(2)?
        );
        give(outputs, &[count as usize])
    }

    fn reads(&self, _: usize) -> Reads {
        Reads::Value
    }
}

/// The sizes of a run of the input's axes, as `i64`. The bounds are clamped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShapeOf {
    /// The first axis.
    pub start: i64,
    /// The axis after the last.
    pub end: i64,
}

impl ShapeOf {
    /// The whole shape.
    pub const ALL: Self = Self { start: 0, end: i64::MAX };

    /// The sizes that it gives for `shape`.
    pub fn select<'a>(&self, shape: &'a [usize]) -> &'a [usize] {
        let rank = shape.len() as i64;
        let bound = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
        shape.get(bound(self.start)..bound(self.end)).unwrap_or_default()
    }
}

impl Operator for ShapeOf {
    fn name(&self) -> &str {
        "Shape"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        one(DType::I64)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        give(outputs, &[self.select(inputs[0].shape).len()])
    }

    fn reads(&self, _: usize) -> Reads {
        Reads::Shape
    }

    fn stays_small(&self) -> bool {
        true
    }
}
