//! Axes that are named by letters, as in Einstein's notation.

use stepwell_components::op::{DTypes, Operator, Shapes, TensorInfo};
use stepwell_components::{DType, Dims, Result, ensure};

use super::rules::data_then_indices;

/// A label for each axis of a tensor, apart from those that an ellipsis stands for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subscripts {
    /// The labels.
    pub labels: Vec<char>,
    /// The number of labels ahead of the ellipsis, if there is one.
    pub ellipsis: Option<usize>,
}

/// Shows a tensor with its axes in the order of other subscripts. A label that the input repeats
/// takes the diagonal. One that the input lacks becomes an axis of size 1, and one that the output
/// lacks is taken at index 0.
#[derive(Clone, Debug, PartialEq)]
pub struct Relabel {
    /// The subscripts of the input.
    pub from: Subscripts,
    /// Those of the output, with no label twice.
    pub to: Subscripts,
}

impl Relabel {
    /// The shape and the strides of the output.
    pub fn resolve(&self, input: &TensorInfo<'_>) -> Result<(Dims, Dims)> {
        let (shape, labels) = (input.shape, &self.from.labels);
        let is_open = self.from.ellipsis.is_some() && self.to.ellipsis.is_some();
        let fits = shape.len() == labels.len() || is_open && shape.len() > labels.len();
        ensure!(fits, Invalid, "subscripts {labels:?} do not fit shape {shape:?}");
        let mut axes: Vec<_> = shape.iter().copied().zip(input.strides()).collect();
        let first = self.from.ellipsis.unwrap_or(0).min(labels.len());
        let unnamed: Vec<_> = axes.drain(first..first + shape.len() - labels.len()).collect();

        let named = |wanted| labels.iter().zip(&axes).filter(move |&(label, _)| label == wanted);
        for (label, (size, _)) in labels.iter().zip(&axes) {
            let agrees = named(label).all(|(_, (other, _))| other == size);
            let is_shown = *size > 0 || self.to.labels.contains(label);
            ensure!(agrees && is_shown, Invalid, "subscript '{label}' does not fit {shape:?}");
        }
        let merge =
            |wanted| named(wanted).fold((1, 0), |(_, sum), (_, axis)| (axis.0, sum + axis.1));
        let mut shown: Vec<_> = self.to.labels.iter().map(merge).collect();
        let first = self.to.ellipsis.unwrap_or(0).min(shown.len());
        shown.splice(first..first, unnamed);
        Ok(shown.into_iter().unzip())
    }
}

impl Operator for Relabel {
    fn name(&self) -> &str {
        "Relabel"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        data_then_indices(inputs, 1..=1)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        outputs.push(self.resolve(&inputs[0])?.0);
        Ok(())
    }
}
