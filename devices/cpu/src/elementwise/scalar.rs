//! What each elementwise operator means on one number of any type.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2};

use bytemuck::Pod;
use num_traits::AsPrimitive;
use stepwell_components::{bf16, f16};
use stepwell_graph::ops::{Binary, Unary};

/// An element type. Booleans are `u8`.
pub(crate) trait Number: Pod + PartialOrd + Send + Sync + AsPrimitive<f64> {
    const IS_REAL: bool;
    const ZERO: Self;
    const ONE: Self;
    /// The identity of `Max`.
    const LOWEST: Self;
    /// The identity of `Min`.
    const HIGHEST: Self;

    fn from_f64(value: f64) -> Self;

    /// Integers wrap around.
    fn from_index(index: usize) -> Self;

    fn unary(op: Unary, x: Self) -> Self;

    /// `None` for a division of integers by zero.
    fn binary(op: Binary, a: Self, b: Self) -> Option<Self>;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

fn real_unary(op: Unary, x: f64) -> f64 {
    match op {
        Unary::Abs => x.abs(),
        Unary::Neg => -x,
        Unary::Sign => {
            if x == 0.0 {
                0.0
            } else {
                x.signum()
            }
        }
        Unary::Relu => {
            if x < 0.0 {
                0.0
            } else {
                x
            }
        }
        Unary::Square => x * x,
        Unary::LeakyRelu(slope) => {
            if x < 0.0 {
                x * f64::from(slope)
            } else {
                x
            }
        }
        Unary::HardSigmoid(alpha, beta) => (x * f64::from(alpha) + f64::from(beta)).clamp(0.0, 1.0),
        Unary::HardSwish => x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
        Unary::Clip(low, high) => {
            real_binary(Binary::Min, real_binary(Binary::Max, x, low.into()), high.into())
        }
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Silu => x / (1.0 + (-x).exp()),
        Unary::Gelu => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
        Unary::GeluTanh => {
            0.5 * x * (1.0 + (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044_715 * x.powi(3))).tanh())
        }
        Unary::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::Tanh => x.tanh(),
        Unary::Erf => libm::erf(x),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sqrt => x.sqrt(),
        Unary::Reciprocal => x.recip(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tan => x.tan(),
        Unary::Asin => x.asin(),
        Unary::Acos => x.acos(),
        Unary::Atan => x.atan(),
        Unary::Sinh => x.sinh(),
        Unary::Cosh => x.cosh(),
        Unary::Asinh => libm::asinh(x),
        Unary::Acosh => libm::acosh(x),
        Unary::Atanh => libm::atanh(x),
        Unary::Expm1 => x.exp_m1(),
        Unary::Log1p => x.ln_1p(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
    }
}

#[inline(always)]
fn real_binary(op: Binary, a: f64, b: f64) -> f64 {
    match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Pow => a.powf(b),
        Binary::Fmod => a % b,
        Binary::LogAddExp if a == b => a + LN_2,
        Binary::LogAddExp => a.max(b) + (-(a - b).abs()).exp().ln_1p(),
        // The type rule keeps floats from these.
        Binary::BitAnd
        | Binary::BitOr
        | Binary::BitXor
        | Binary::ShiftLeft
        | Binary::ShiftRight => f64::NAN,
        Binary::Mod => match a % b {
            0.0 => 0f64.copysign(b),
            rest if (rest < 0.0) != (b < 0.0) => rest + b,
            rest => rest,
        },
        Binary::Max => {
            if a < b || b.is_nan() {
                b
            } else {
                a
            }
        }
        Binary::Min => {
            if b < a || b.is_nan() {
                b
            } else {
                a
            }
        }
    }
}

macro_rules! reals {
    ($($type:ty: $zero:expr, $one:expr;)+) => {$(
        impl Number for $type {
            const IS_REAL: bool = true;
            const ZERO: Self = $zero;
            const ONE: Self = $one;
            const LOWEST: Self = <$type>::NEG_INFINITY;
            const HIGHEST: Self = <$type>::INFINITY;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value.as_()
            }

            #[inline(always)]
            fn from_index(index: usize) -> Self {
                index.as_()
            }

            #[inline(always)]
            fn unary(op: Unary, x: Self) -> Self {
                real_unary(op, x.as_()).as_()
            }

            #[inline(always)]
            fn binary(op: Binary, a: Self, b: Self) -> Option<Self> {
                Some(real_binary(op, a.as_(), b.as_()).as_())
            }
        }
    )+};
}

reals! {
    f32: 0.0, 1.0;
    f64: 0.0, 1.0;
    f16: f16::ZERO, f16::ONE;
    bf16: bf16::ZERO, bf16::ONE;
}

/// A negative shift is as one that is too large.
fn shift(amount: i128) -> u32 {
    amount.try_into().unwrap_or(u32::MAX)
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Number for $type {
            const IS_REAL: bool = false;
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const LOWEST: Self = <$type>::MIN;
            const HIGHEST: Self = <$type>::MAX;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value.as_()
            }

            #[inline(always)]
            fn from_index(index: usize) -> Self {
                index.as_()
            }

            #[inline(always)]
            fn unary(op: Unary, x: Self) -> Self {
                match op {
                    Unary::Neg => x.wrapping_neg(),
                    Unary::Abs => if x < Self::ZERO { x.wrapping_neg() } else { x },
                    Unary::Sign => x.cmp(&0) as Self,
                    Unary::Relu => x.max(Self::ZERO),
                    Unary::Square => x.wrapping_mul(x),
                    _ => real_unary(op, x.as_()).as_(),
                }
            }

            #[inline(always)]
            fn binary(op: Binary, a: Self, b: Self) -> Option<Self> {
                Some(match op {
                    Binary::Add => a.wrapping_add(b),
                    Binary::Sub => a.wrapping_sub(b),
                    Binary::Mul => a.wrapping_mul(b),
                    Binary::Div | Binary::Mod | Binary::Fmod if b == 0 => return None,
                    Binary::Div => a.wrapping_div(b),
                    Binary::Fmod => a.wrapping_rem(b),
                    Binary::Mod => match a.wrapping_rem(b) {
                        rest if rest != 0 && (rest < Self::ZERO) != (b < Self::ZERO) => rest + b,
                        rest => rest,
                    },
                    Binary::Pow => match u32::try_from(i128::from(b)) {
                        Ok(exponent) => a.wrapping_pow(exponent),
                        Err(_) => real_binary(op, a.as_(), b.as_()).as_(),
                    },
                    Binary::Max => a.max(b),
                    Binary::Min => a.min(b),
                    Binary::LogAddExp => real_binary(op, a.as_(), b.as_()).as_(),
                    Binary::BitAnd => a & b,
                    Binary::BitOr => a | b,
                    Binary::BitXor => a ^ b,
                    Binary::ShiftLeft => a.unbounded_shl(shift(b.into())),
                    Binary::ShiftRight => a.unbounded_shr(shift(b.into())),
                })
            }
        }
    )+};
}

integers!(i8, i16, i32, i64, u8, u16, u32, u64);
