//! The triangles of matrices.

use stepwell_components::op::{DTypes, Operator, Shapes, TensorInfo};
use stepwell_components::{DType, Result, elements, ensure};

use super::rules::{self, arity, exact_type, give, one};

/// `(matrices, diagonal)` zeros what lies on one side of a diagonal, which counts up from the
/// main one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Triangle {
    /// Whether it keeps what is above.
    pub upper: bool,
}

impl Operator for Triangle {
    fn name(&self) -> &str {
        "Trilu"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 2..=2)?;
        exact_type(inputs[1], DType::I64).and(one(inputs[0]))
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (shape, diagonal) = (inputs[0].shape, inputs[1].shape);
        rules::rank("matrices", shape, 2..=usize::MAX)?;
        ensure!(elements(diagonal) == 1, Invalid, "expected one diagonal, got shape {diagonal:?}");
        give(outputs, shape)
    }
}
