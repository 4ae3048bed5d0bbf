//! Operators that compute each element from the same element of their broadcast inputs.

use stepwell_components::op::{DTypes, Operator, Shapes, TensorInfo};
use stepwell_components::{DType, Minifloat, Result, Rounding};

use super::rules::{
    arity, broadcast, exact_type, expect_type, float_type, give, numeric_type, one, ordered_type,
    same_type,
};

/// The shape rule of every elementwise operator.
#[inline]
pub(super) fn infer_broadcast(inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
    give(outputs, inputs[0].shape)?;
    let shape = &mut outputs[0];
    inputs[1..].iter().try_for_each(|input| broadcast(shape, input.shape))
}

macro_rules! elementwise_rules {
    () => {
        fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
            infer_broadcast(inputs, outputs)
        }

        fn stays_small(&self) -> bool {
            true
        }
    };
}

/// Declares an enum of operators that are named after their variants.
macro_rules! operator_enum {
    ($(#[$doc:meta])* $name:ident {
        $($(#[$about:meta])* $variant:ident $(($($field:ty),+))?,)+
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum $name {
            $($(#[$about])* $variant $(($($field),+))?,)+
        }

        impl $name {
            fn variant_name(&self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => stringify!($variant),)+
                }
            }
        }
    };
}

operator_enum! {
    /// A function of one number.
    Unary {
        /// `|x|`
        Abs,
        /// `-x`
        Neg,
        /// -1, 0 or 1.
        Sign,
        /// `max(x, 0)`
        Relu,
        /// `x * x`
        Square,
        /// `x`, times this slope if it is negative.
        LeakyRelu(f32),
        /// `clamp(alpha * x + beta, 0, 1)`, given `alpha` and `beta`.
        HardSigmoid(f32, f32),
        /// `x * clamp(x / 6 + 1 / 2, 0, 1)`
        HardSwish,
        /// `min(max(x, low), high)`, given `low` and `high`.
        Clip(f32, f32),
        /// `1 / (1 + exp(-x))`
        Sigmoid,
        /// `x * sigmoid(x)`
        Silu,
        /// `x * (1 + erf(x / sqrt(2))) / 2`
        Gelu,
        /// GELU, approximated with `tanh`.
        GeluTanh,
        /// `ln(1 + exp(x))`
        Softplus,
        /// The hyperbolic tangent.
        Tanh,
        /// The error function.
        Erf,
        /// `e` to the power `x`.
        Exp,
        /// The natural logarithm.
        Log,
        /// The square root.
        Sqrt,
        /// `1 / x`
        Reciprocal,
        /// The sine.
        Sin,
        /// The cosine.
        Cos,
        /// The tangent.
        Tan,
        /// The inverse sine.
        Asin,
        /// The inverse cosine.
        Acos,
        /// The inverse tangent.
        Atan,
        /// The hyperbolic sine.
        Sinh,
        /// The hyperbolic cosine.
        Cosh,
        /// The inverse hyperbolic sine.
        Asinh,
        /// The inverse hyperbolic cosine.
        Acosh,
        /// The inverse hyperbolic tangent.
        Atanh,
        /// `exp(x) - 1`, accurate near 0.
        Expm1,
        /// `ln(1 + x)`, accurate near 0.
        Log1p,
        /// Rounds down.
        Floor,
        /// Rounds up.
        Ceil,
        /// Rounds to the nearest integer, and ties to even.
        Round,
    }
}

impl Operator for Unary {
    fn name(&self) -> &str {
        self.variant_name()
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        match self {
            Self::Abs | Self::Neg | Self::Sign | Self::Relu | Self::Square => {
                one(numeric_type(inputs)?)
            }
            _ => one(float_type(inputs)?),
        }
    }

    elementwise_rules!();
}

operator_enum! {
    /// A function of two numbers of one type. Integers wrap around, and a division of integers
    /// by zero fails the step.
    Binary {
        /// `a + b`
        Add,
        /// `a - b`
        Sub,
        /// `a * b`
        Mul,
        /// `a / b`. Integers round towards zero.
        Div,
        /// `a` to the power `b`.
        Pow,
        /// The remainder, with the sign of `b`.
        Mod,
        /// The remainder, with the sign of `a`.
        Fmod,
        /// The larger, or NaN if either is.
        Max,
        /// The smaller, or NaN if either is.
        Min,
        /// `ln(exp(a) + exp(b))`
        LogAddExp,
        /// The bits that both have. It takes booleans too.
        BitAnd,
        /// The bits that either has. It takes booleans too.
        BitOr,
        /// The bits that only one has. It takes booleans too.
        BitXor,
        /// `a << b`, which is 0 if `b` is negative or too large.
        ShiftLeft,
        /// `a >> b`, which keeps only the sign of `a` if `b` is negative or too large.
        ShiftRight,
    }
}

impl Operator for Binary {
    fn name(&self) -> &str {
        self.variant_name()
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 2..=2)?;
        let dtype = ordered_type(inputs)?;
        one(match self {
            // On booleans, these two are `or` and `and`.
            Self::Max | Self::Min => dtype,
            Self::BitAnd | Self::BitOr | Self::BitXor => {
                expect_type(dtype, |dtype| !dtype.is_float(), "an integer type or bool")?
            }
            Self::ShiftLeft | Self::ShiftRight => {
                expect_type(dtype, DType::is_integer, "an integer type")?
            }
            Self::LogAddExp => float_type(inputs)?,
            _ => numeric_type(inputs)?,
        })
    }

    elementwise_rules!();
}

operator_enum! {
    /// A comparison of two values of one type, which gives booleans.
    Compare {
        /// `a == b`
        Equal,
        /// `a != b`
        NotEqual,
        /// `a < b`
        Less,
        /// `a <= b`
        LessOrEqual,
    }
}

impl Operator for Compare {
    fn name(&self) -> &str {
        self.variant_name()
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 2..=2)?;
        ordered_type(inputs)?;
        one(DType::Bool)
    }

    elementwise_rules!();
}

/// `(condition, a, b)` gives `a` where the condition holds, and `b` elsewhere.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Where;

impl Operator for Where {
    fn name(&self) -> &str {
        "Where"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 3..=3)?;
        exact_type(inputs[0], DType::Bool)?;
        one(same_type(&inputs[1..])?)
    }

    elementwise_rules!();
}

/// Converts to another type. Floats truncate and saturate on the way to integers.
/// One that a narrow integer cannot hold gives 0. To a narrow float, it is a saturating [`Narrow`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cast(pub DType);

impl Operator for Cast {
    fn name(&self) -> &str {
        "Cast"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        one(self.0)
    }

    elementwise_rules!();
}

/// Converts to a narrow float.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Narrow {
    /// The type of the result.
    pub to: DType,
    /// Whether what is too large becomes the largest number, as opposed to infinity or NaN.
    pub saturate: bool,
    /// How a power of two is chosen.
    pub rounding: Rounding,
}

impl Operator for Narrow {
    fn name(&self) -> &str {
        "Cast"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        one(expect_type(self.to, |dtype| Minifloat::of(dtype).is_some(), "a narrow float")?)
    }

    elementwise_rules!();
}

/// Reads the bits of each element as another type that has as many.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BitCast(pub DType);

impl Operator for BitCast {
    fn name(&self) -> &str {
        "BitCast"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        expect_type(inputs[0], |from| from.bits() == self.0.bits(), "a type of the same width")?;
        one(self.0)
    }

    elementwise_rules!();
}
