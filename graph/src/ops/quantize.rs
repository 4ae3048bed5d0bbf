//! Conversions between real numbers and codes, where `real = (code - zero) * scale`.

use stepwell_components::op::{DTypes, Operator, Shapes, TensorInfo};
use stepwell_components::{DType, Dims, Result, elements, ensure};

use super::Chain;
use super::elementwise::infer_broadcast;
use super::rules::{self, arity, exact_shape, exact_type, expect_type, give, one, same_type};

/// Which elements share a scale. If there is only one scale, all do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Granularity {
    /// The axis along which the scale changes.
    pub axis: i64,
    /// The positions on that axis that share one, in which case it changes on the other axes
    /// too. With 0, there is one scale for each position.
    pub block: usize,
}

impl Granularity {
    /// The axis, unless `(data, scale, zero)` have one scale for the whole tensor.
    pub fn resolve(&self, inputs: &[TensorInfo<'_>]) -> Result<Option<usize>> {
        let (shape, scale, zero) = (inputs[0].shape, inputs[1].shape, inputs[2].shape);
        if elements(zero) != 1 {
            exact_shape("zero points", zero, scale)?;
        }
        if elements(scale) == 1 {
            return Ok(None);
        }
        let (axis, mut expected) = (rules::axis(self.axis, shape.len())?, Dims::from(shape));
        match self.block {
            0 => expected = Dims::from(&shape[axis..=axis]),
            block => expected[axis] = shape[axis].div_ceil(block),
        }
        exact_shape("scales", scale, &expected).map(|()| Some(axis))
    }
}

fn is_code(dtype: DType) -> bool {
    dtype == DType::F32 || dtype.integer_range().is_some() && dtype.size() <= 2
}

/// `(data, scale, zero)` gives codes of the zero's type. Integers are rounded to even and
/// saturated. Codes of `f32` are left as they are, to be cast to a narrow float.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quantize(pub Granularity);

impl Operator for Quantize {
    fn name(&self) -> &str {
        "QuantizeLinear"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 3..=3)?;
        exact_type(same_type(&inputs[..2])?, DType::F32)?;
        one(expect_type(inputs[2], is_code, "codes of up to 16 bits")?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        self.0.resolve(inputs).and(give(outputs, inputs[0].shape))
    }
}

/// `(codes, scale, zero)` gives `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Dequantize(pub Granularity);

impl Operator for Dequantize {
    fn name(&self) -> &str {
        "DequantizeLinear"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 3..=3)?;
        let dtype = same_type(&[inputs[0], inputs[2]])?;
        expect_type(dtype, |dtype| is_code(dtype) || dtype == DType::I32, "codes")?;
        one(exact_type(inputs[1], DType::F32)?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        self.0.resolve(inputs).and(give(outputs, inputs[0].shape))
    }
}

/// Gives `(codes, scale, zero)`, with codes of `u8` that span the data and 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DynamicQuantize;

impl Operator for DynamicQuantize {
    fn name(&self) -> &str {
        "DynamicQuantizeLinear"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        Ok(DTypes::from([DType::U8, exact_type(inputs[0], DType::F32)?, DType::U8]))
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        [inputs[0].shape, &[], &[]].into_iter().try_for_each(|shape| give(outputs, shape))
    }
}

/// One constant scale and zero for a whole tensor of `u8` or `i8`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Coding {
    /// Whether the codes are `i8`.
    pub is_signed: bool,
    /// The scale.
    pub scale: f32,
    /// The bits of the zero.
    pub zero: u8,
}

impl Coding {
    fn dtype(coding: &Option<Self>) -> DType {
        coding.map_or(DType::F32, |coding| if coding.is_signed { DType::I8 } else { DType::U8 })
    }
}

/// A chain that dequantises some of its inputs and may quantise its result, all in one pass.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizedChain {
    /// The chain.
    pub chain: Chain,
    /// How each input is coded, unless it is `f32`.
    pub inputs: Vec<Option<Coding>>,
    /// The same for the result.
    pub result: Option<Coding>,
}

impl QuantizedChain {
    /// The most inputs that it can have.
    pub const MAX_INPUTS: usize = 3;
}

impl Operator for QuantizedChain {
    fn name(&self) -> &str {
        "QuantizedChain"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=Self::MAX_INPUTS)?;
        let fits = self.inputs.iter().map(Coding::dtype).eq(inputs.iter().copied());
        ensure!(fits, Invalid, "inputs of {inputs:?} do not fit {self:?}");
        self.chain.dtypes(&[DType::F32; Self::MAX_INPUTS][..inputs.len()])?;
        one(Coding::dtype(&self.result))
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        infer_broadcast(inputs, outputs)
    }
}
