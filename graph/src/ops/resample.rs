//! Resizing by interpolation.

use stepwell_components::op::{DTypes, Operator, Reads, Shapes, TensorInfo};
use stepwell_components::{DType, Dims, Result, ensure};

use super::rules::{self, arity, exact_type, index_types, one};
use super::view::steered_after_first;

/// Which neighbour a position between two elements takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Neighbour {
    /// The nearer, or the lower of two as near.
    HalfDown,
    /// The nearer, or the higher of two as near.
    HalfUp,
    /// The lower.
    Down,
    /// The higher.
    Up,
    /// The lower on an axis that grows, and the higher on one that shrinks.
    ByScale,
}

/// How the elements near a position are combined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interpolation {
    /// One is copied.
    Nearest(Neighbour),
    /// Two on each axis.
    Linear,
    /// Four on each axis, by Keys' kernel with this coefficient.
    Cubic(f32),
}

/// How a position of the output maps to one of the input. The names follow ONNX's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coordinates {
    /// Elements are cells, and the first cells share an edge.
    HalfPixel,
    /// The same, with the centres of the two axes in line.
    HalfPixelSymmetric,
    /// As `HalfPixel`, but a lone output takes the first input.
    PytorchHalfPixel,
    /// The centre of the output's cell, counted from the input's edge.
    TfHalfPixel,
    /// The first elements are in line, and so are the last.
    AlignCorners,
    /// The first elements are in line.
    Asymmetric,
    /// As `AlignCorners`, over a region. Positions outside the input give this value.
    Crop(f32),
}

/// How requested sizes are met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// Exactly.
    Stretch,
    /// With one scale, the largest that exceeds none.
    Within,
    /// With one scale, the smallest that reaches all.
    Around,
}

/// `(data, region, scales, sizes)`: ONNX's `Resize`. One of the scales and the sizes is empty.
/// The region has all starts and then all ends, and only [`Coordinates::Crop`] reads it.
#[derive(Clone, Debug, PartialEq)]
pub struct Resample {
    /// How elements are combined.
    pub interpolation: Interpolation,
    /// How positions map.
    pub coordinates: Coordinates,
    /// The axes that the other inputs describe. Empty means all.
    pub axes: Vec<i64>,
    /// How the sizes are met.
    pub fit: Fit,
    /// Whether the kernel widens on an axis that shrinks.
    pub antialias: bool,
    /// Whether taps outside the input are dropped, as opposed to repeating its edge.
    pub exclude_outside: bool,
}

/// One axis of a [`Resample`], for known sizes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AxisScale {
    /// Which axis.
    pub axis: usize,
    /// The size of the input.
    pub input: usize,
    /// The size of the output.
    pub output: usize,
    /// The scale, from which the output's size may be rounded.
    pub scale: f32,
    /// The start and the end of the region, as fractions of the axis.
    pub region: [f32; 2],
}

impl Coordinates {
    /// Where output number `index` lies in the input. It is worked out in `f32`, as the
    /// frameworks do, so that positions on a tie fall the same way.
    pub fn locate(self, axis: &AxisScale, index: usize) -> f32 {
        let (index, scale, [start, end]) = (index as f32, axis.scale, axis.region);
        let (input, output) = (axis.input as f32, axis.output as f32);
        let centre = (index + 0.5) / scale;
        match self {
            Self::PytorchHalfPixel | Self::AlignCorners if axis.output == 1 => 0.0,
            Self::Crop(_) if axis.output == 1 => 0.5 * (start + end) * (input - 1.0),
            Self::HalfPixel | Self::PytorchHalfPixel => centre - 0.5,
            Self::HalfPixelSymmetric => {
                input / 2.0 * (1.0 - output / (scale * input)) + centre - 0.5
            }
            Self::TfHalfPixel => centre,
            Self::AlignCorners => index * (input - 1.0) / (output - 1.0),
            Self::Asymmetric => index / scale,
            Self::Crop(_) => {
                start * (input - 1.0) + index * (end - start) * (input - 1.0) / (output - 1.0)
            }
        }
    }
}

impl Resample {
    /// Whether each element of the result is one of the input.
    pub fn only_copies(&self) -> bool {
        matches!(self.interpolation, Interpolation::Nearest(_))
            && !matches!(self.coordinates, Coordinates::Crop(_))
    }

    /// The axes that change.
    pub fn resolve(&self, inputs: &[TensorInfo<'_>]) -> Result<Vec<AxisScale>> {
        let shape = inputs[0].shape;
        let axes = match &self.axes[..] {
            [] => (0..shape.len()).collect(),
            listed => rules::axes(listed, shape.len())?,
        };
        let is_cropped = matches!(self.coordinates, Coordinates::Crop(_));
        let region: &[f32] = if is_cropped { inputs[1].value()?.as_slice()? } else { &[] };
        let count = axes.len();
        ensure!(
            region.is_empty() || region.len() == 2 * count,
            Invalid,
            "expected a region over {count} axes, got {region:?}"
        );
        let before: Dims = axes.iter().map(|&axis| shape[axis]).collect();
        let after = self.sizes_and_scales(&before, inputs)?;

        let mut changed = Vec::new();
        for (index, (axis, (output, scale))) in axes.into_iter().zip(after).enumerate() {
            let input = shape[axis];
            ensure!(input > 0 || output == 0, Invalid, "cannot resize an empty axis to {output}");
            let region =
                if region.is_empty() { [0.0, 1.0] } else { [region[index], region[count + index]] };
            if output != input || scale != 1.0 || region != [0.0, 1.0] {
                changed.push(AxisScale { axis, input, output, scale, region });
            }
        }
        Ok(changed)
    }

    fn sizes_and_scales(
        &self,
        before: &[usize],
        inputs: &[TensorInfo<'_>],
    ) -> Result<Vec<(usize, f32)>> {
        let scales: &[f32] = inputs[2].value()?.as_slice()?;
        let (sizes, count) = (rules::sizes(&inputs[3].integers()?)?, before.len());
        ensure!(
            [(count, 0), (0, count)].contains(&(scales.len(), sizes.len())),
            Invalid,
            "expected {count} scales or {count} sizes, got {scales:?} and {sizes:?}"
        );
        if sizes.is_empty() {
            let is_valid = |scale: &f32| scale.is_finite() && *scale > 0.0;
            ensure!(scales.iter().all(is_valid), Invalid, "expected scales over 0, got {scales:?}");
            let scaled = |(&size, &scale): (&usize, &f32)| ((size as f32 * scale) as usize, scale);
            return Ok(before.iter().zip(scales).map(scaled).collect());
        }
        let ratios = sizes.iter().zip(before).map(|(&to, &from)| to as f32 / from as f32);
        let scale = match self.fit {
            Fit::Stretch => return Ok(sizes.iter().copied().zip(ratios).collect()),
            Fit::Within => ratios.fold(f32::INFINITY, f32::min),
            Fit::Around => ratios.fold(0.0, f32::max),
        };
        Ok(before.iter().map(|&size| ((size as f32 * scale).round() as usize, scale)).collect())
    }
}

impl Operator for Resample {
    fn name(&self) -> &str {
        "Resize"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 4..=4)?;
        inputs[1..3].iter().try_for_each(|&dtype| exact_type(dtype, DType::F32).map(drop))?;
        index_types(&inputs[3..])?;
        one(inputs[0])
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let mut shape = Dims::from(inputs[0].shape);
        self.resolve(inputs)?.iter().for_each(|scaled| shape[scaled.axis] = scaled.output);
        outputs.push(shape);
        Ok(())
    }

    fn reads(&self, input: usize) -> Reads {
        steered_after_first(input)
    }
}
