//! Tensors that are stored as GGUF's blocks of 32 elements.

use stepwell_components::op::{DTypes, Operator, Shapes, TensorInfo};
use stepwell_components::{DType, Result, byte_size, ensure};

use super::rules::{arity, exact_shape, exact_type, give, one};

/// The layout of a block. The names are GGUF's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GgufFormat {
    /// A scale, and codes of 4 bits around 8.
    Q4_0,
    /// A scale, an offset, and codes of 4 bits.
    Q4_1,
    /// A scale, and codes of 5 bits around 16.
    Q5_0,
    /// A scale, an offset, and codes of 5 bits.
    Q5_1,
    /// A scale, and signed bytes.
    Q8_0,
    /// A scale, a sum, and signed bytes.
    Q8_1,
    /// A scale, and codes of 4 bits that pick from a table.
    Iq4Nl,
    /// A power of two, and floats of 4 bits.
    Mxfp4,
}

impl GgufFormat {
    /// The elements in a block.
    pub const ELEMENTS: usize = 32;

    /// The bytes in a block.
    pub fn bytes(self) -> usize {
        match self {
            Self::Mxfp4 => 17,
            Self::Q4_0 | Self::Iq4Nl => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q8_1 => 36,
        }
    }
}

/// Decodes a vector of bytes to `f32`.
#[derive(Clone, Debug, PartialEq)]
pub struct DecodeGguf {
    /// The layout of each block.
    pub format: GgufFormat,
    /// The shape of the result.
    pub shape: Vec<usize>,
}

impl Operator for DecodeGguf {
    fn name(&self) -> &str {
        "DequantizePacked"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        let fits = self.shape.last().is_some_and(|last| last.is_multiple_of(GgufFormat::ELEMENTS));
        ensure!(fits, Invalid, "shape {:?} does not end in whole blocks", self.shape);
        exact_type(inputs[0], DType::U8).and(one(DType::F32))
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let blocks = byte_size(DType::U8, &self.shape)? / GgufFormat::ELEMENTS;
        exact_shape("blocks", inputs[0].shape, &[blocks * self.format.bytes()])?;
        give(outputs, &self.shape)
    }
}
