//! Products of quantised operands.

use stepwell_components::op::{DTypes, Operator, Shapes, TensorInfo, Work};
use stepwell_components::{DType, Dims, Result, elements, ensure};

use super::rules::{self, arity, exact_shape, exact_type, expect_type, one, same_type};
use super::{Conv, MatMul};

/// A product of 8-bit codes, less their zero points, that is summed exactly. How many inputs it
/// has says how far it goes:
///
/// - `(a, b, a zero, b zero)` gives the sums, as `i32`.
/// - With `(a scale, b scale, bias)` after those, it gives `f32`. A bias of `i32` is added to the
///   sums, and one of `f32` to the scaled sums.
/// - With `(scale, zero)` after those, it quantises that to the zero's type.
///
/// The zero and the scale of `b`, and the bias, are each one number or one for each column or
/// output channel. The others are one number.
#[derive(Clone, Debug, PartialEq)]
pub enum IntegerProduct {
    /// As [`MatMul`]. Each matrix of a stack may have its own columns of zeros and scales.
    MatMul,
    /// As [`Conv`]. The padding holds `a`'s zero.
    Conv(Conv),
}

impl IntegerProduct {
    /// The number of inputs if it gives sums.
    pub const SUMS: usize = 4;
    /// The number of inputs if it gives `f32`.
    pub const REALS: usize = 7;
    /// The number of inputs if it gives codes.
    pub const CODES: usize = 9;

    /// Whether `conv` has groups, with so few terms in a sum that integers would gain nothing.
    /// `f32` then holds each sum exactly.
    pub fn is_narrow(conv: &Conv, weights: &[usize]) -> bool {
        conv.groups > 1 && elements(weights.get(1..).unwrap_or_default()) <= 64
    }
}

impl Operator for IntegerProduct {
    fn name(&self) -> &str {
        if *self == Self::MatMul { "MatMulInteger" } else { "ConvInteger" }
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        let count = inputs.len();
        let is_known = matches!(count, Self::SUMS | Self::REALS | Self::CODES);
        ensure!(is_known, Invalid, "expected 4, 7 or 9 inputs, got {count}");
        if let Self::Conv(conv) = self {
            conv.dtypes(&[DType::F32; 2])?;
        }
        let byte = |dtype| expect_type(dtype, |d| matches!(d, DType::U8 | DType::I8), "u8 or i8");
        for (index, &dtype) in inputs.iter().enumerate() {
            match index {
                0 | 1 | 8 => byte(dtype),
                2 | 3 => same_type(&[inputs[index - 2], dtype]),
                6 if dtype == DType::I32 => Ok(dtype),
                _ => exact_type(dtype, DType::F32),
            }?;
        }
        one(*inputs.get(8).unwrap_or(if count == Self::SUMS { &DType::I32 } else { &DType::F32 }))
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (right, mut stacked) = (inputs[1].shape, Dims::from(inputs[1].shape));
        let columns = match self {
            Self::Conv(conv) => conv.infer(&inputs[..2], outputs).map(|()| right[0])?,
            Self::MatMul => {
                MatMul.infer(&inputs[..2], outputs)?;
                stacked[right.len().saturating_sub(2)] = 1;
                stacked[right.len() - 1]
            }
        };
        for (index, &TensorInfo { shape, .. }) in inputs.iter().enumerate().skip(2) {
            let is_row = elements(shape) == columns && shape.last() == Some(&columns);
            let is_stack = *self == Self::MatMul && shape == &stacked[..];
            ensure!(
                elements(shape) == 1 || matches!(index, 3 | 5 | 6) && (is_row || is_stack),
                Unsupported,
                "scales or zero points of shape {shape:?} are not supported for {columns} columns"
            );
        }
        Ok(())
    }

    fn work(&self, inputs: &[TensorInfo<'_>], outputs: &[TensorInfo<'_>]) -> Work {
        match self {
            Self::MatMul => MatMul.work(inputs, outputs),
            Self::Conv(conv) => conv.work(inputs, outputs),
        }
    }
}

/// `(a, codes, scales, zeros)` multiplies rows of `f32` by a matrix of unsigned codes, in which
/// each block of a column has its own scale and zero.
///
/// The codes are `[columns, blocks, bytes]` of `u8`, low bits first. The scales and the zeros are
/// `[columns, blocks]` of `f32`, and the zeros may be one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockMatMul {
    /// The bits of a code: 2, 4 or 8.
    pub bits: usize,
    /// The codes in a block, a multiple of 16 up to 65,536.
    pub block: usize,
    /// The length of a column.
    pub depth: usize,
    /// Whether each block of a row may be rounded to 8 bits first, which is faster.
    pub rounds_input: bool,
}

impl BlockMatMul {
    /// The blocks in a column.
    pub fn blocks(&self) -> usize {
        self.depth.div_ceil(self.block)
    }

    /// Checks the shapes of the codes, the scales and the zeros, and gives the number of columns.
    pub fn columns(&self, [codes, scales, zeros]: [&[usize]; 3]) -> Result<usize> {
        rules::rank("codes", codes, 3..=3)?;
        exact_shape("codes", codes, &[codes[0], self.blocks(), self.block / 8 * self.bits])?;
        exact_shape("scales", scales, &codes[..2])?;
        if elements(zeros) != 1 {
            exact_shape("zero points", zeros, scales)?;
        }
        Ok(codes[0])
    }
}

impl Operator for BlockMatMul {
    fn name(&self) -> &str {
        "MatMulNBits"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 4..=4)?;
        let Self { bits, block, .. } = *self;
        let is_known = matches!(bits, 2 | 4 | 8)
            && (16..=1 << 16).contains(&block)
            && block.is_multiple_of(16);
        ensure!(is_known, Unsupported, "blocks of {block} codes of {bits} bits are not supported");
        exact_type(inputs[1], DType::U8)?;
        one(exact_type(same_type(&[inputs[0], inputs[2], inputs[3]])?, DType::F32)?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let shape = [self.depth, self.columns([1, 2, 3].map(|index| inputs[index].shape))?];
        MatMul.infer(&[inputs[0], TensorInfo::dense(DType::F32, &shape)], outputs)
    }

    fn work(&self, inputs: &[TensorInfo<'_>], outputs: &[TensorInfo<'_>]) -> Work {
        MatMul.work(inputs, outputs)
    }
}
