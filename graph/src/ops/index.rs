//! Operators that pick elements by index. An index out of range fails the step.

use stepwell_components::op::{DTypes, Operator, Shapes, TensorInfo, Work};
use stepwell_components::{DType, Result, bail, ensure};

use super::Binary;
use super::rules::{self, arity, data_then_indices, give, index_types, one, same_type};

/// `(data, indices)` takes whole slices along an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gather(pub i64);

impl Operator for Gather {
    fn name(&self) -> &str {
        "Gather"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 2..=2)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (data, indices) = (inputs[0].shape, inputs[1].shape);
        let axis = rules::axis(self.0, data.len())?;
        outputs
            .push(data[..axis].iter().chain(indices).chain(&data[axis + 1..]).copied().collect());
        Ok(())
    }

    fn stays_small(&self) -> bool {
        true
    }

    /// Only what is taken from the data is read.
    fn work(&self, inputs: &[TensorInfo<'_>], outputs: &[TensorInfo<'_>]) -> Work {
        Work::traffic(self, &[outputs[0], inputs[1]], outputs)
    }
}

/// `(data, indices)` takes one element for each index, which replaces its coordinate on an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GatherElements(pub i64);

impl Operator for GatherElements {
    fn name(&self) -> &str {
        "GatherElements"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 2..=2)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (data, indices) = (inputs[0].shape, inputs[1].shape);
        let axis = rules::axis(self.0, data.len())?;
        let within = |other: usize| other == axis || indices[other] <= data[other];
        let fits = indices.len() == data.len() && (0..data.len()).all(within);
        ensure!(fits, Invalid, "indices of shape {indices:?} do not fit data of shape {data:?}");
        give(outputs, indices)
    }
}

/// The shape of the slices that `indices`, whose last axis holds coordinates, picks from `data`.
fn picked_shape(data: &[usize], indices: &[usize], batch: usize) -> Result<Vec<usize>> {
    match indices.split_last() {
        Some((&depth, outer))
            if batch <= outer.len()
                && batch + depth <= data.len()
                && outer[..batch] == data[..batch] =>
        {
            Ok([outer, &data[batch + depth..]].concat())
        }
        _ => bail!(Invalid, "indices of shape {indices:?} do not fit data of shape {data:?}"),
    }
}

/// `(data, indices)` takes slices by their leading coordinates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GatherNd {
    /// The leading axes that the data and the indices share.
    pub batch_axes: usize,
}

impl Operator for GatherNd {
    fn name(&self) -> &str {
        "GatherND"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 2..=2)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        give(outputs, &picked_shape(inputs[0].shape, inputs[1].shape, self.batch_axes)?)
    }
}

/// `(data, indices, updates)` replaces the slices that [`GatherNd`] would take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScatterNd {
    /// How an element and its update combine, if the update does not replace it.
    pub combine: Option<Binary>,
}

fn scatter_dtypes(inputs: &[DType], combine: Option<Binary>) -> Result<DTypes> {
    arity(inputs, 3..=3)?;
    index_types(&inputs[1..2])?;
    let operands = [inputs[0], inputs[2]];
    combine.map_or_else(|| one(same_type(&operands)?), |op| op.dtypes(&operands))
}

impl Operator for ScatterNd {
    fn name(&self) -> &str {
        "ScatterND"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        scatter_dtypes(inputs, self.combine)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let picked = picked_shape(inputs[0].shape, inputs[1].shape, 0)?;
        rules::exact_shape("updates", inputs[2].shape, &picked)?;
        give(outputs, inputs[0].shape)
    }
}

/// `(data, indices, updates)` replaces the elements that [`GatherElements`] would take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScatterElements {
    /// The axis that the indices are coordinates on.
    pub axis: i64,
    /// How an element and its update combine, if the update does not replace it.
    pub combine: Option<Binary>,
}

impl Operator for ScatterElements {
    fn name(&self) -> &str {
        "ScatterElements"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        scatter_dtypes(inputs, self.combine)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        GatherElements(self.axis).infer(inputs, &mut Shapes::new())?;
        rules::exact_shape("updates", inputs[2].shape, inputs[1].shape)?;
        give(outputs, inputs[0].shape)
    }
}
