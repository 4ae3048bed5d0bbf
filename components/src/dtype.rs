//! Element types.

use std::fmt;
use std::ops::RangeInclusive;

use bevy_ecs::component::Component;
use bytemuck::{CheckedBitPattern, NoUninit};
use half::{bf16, f16};

/// A Rust type that tensors can hold.
pub trait Element: NoUninit + CheckedBitPattern + Send + Sync {
    /// The tag of this type.
    const DTYPE: DType;
}

macro_rules! dtypes {
    (
        $($variant:ident: $type:ident),+;
        $($(#[$about:meta])* $narrow:ident: $name:literal, $bits:literal;)+
    ) => {
        /// The type of a tensor's elements.
        ///
        /// The [narrow](Self::is_narrow) types have no Rust type. Each element takes one byte: an
        /// integer as the `i8` or `u8` of the same value, and a float as its code in the low bits.
        #[derive(Component, Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant,)+
            $($(#[$about])* $narrow,)+
        }

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant,)+ $(Self::$narrow,)+];

            /// Bytes that one element takes in a tensor.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)+
                    _ => 1,
                }
            }

            /// Bits that one element takes in a file.
            pub const fn bits(self) -> usize {
                match self {
                    $(Self::$narrow => $bits,)+
                    _ => 8 * self.size(),
                }
            }

            /// Whether this is a float of 8 bits or fewer, or an integer of 4 or fewer. These can
            /// be moved, cast and quantised, but have no arithmetic.
            pub const fn is_narrow(self) -> bool {
                matches!(self, $(Self::$narrow)|+)
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => stringify!($type),)+
                    $(Self::$narrow => $name,)+
                })
            }
        }

        $(impl Element for $type {
            const DTYPE: DType = DType::$variant;
        })+
    };
}

dtypes! {
    F32: f32, F64: f64, F16: f16, BF16: bf16, Bool: bool,
    I8: i8, I16: i16, I32: i32, I64: i64, U8: u8, U16: u16, U32: u32, U64: u64;
    /// A float of 4 exponent and 3 mantissa bits, with no infinity.
    F8E4M3: "f8e4m3fn", 8;
    /// A float of 4 exponent and 3 mantissa bits, with no infinity and no negative zero.
    F8E4M3Uz: "f8e4m3fnuz", 8;
    /// A float of 5 exponent and 2 mantissa bits.
    F8E5M2: "f8e5m2", 8;
    /// A float of 5 exponent and 2 mantissa bits, with no infinity and no negative zero.
    F8E5M2Uz: "f8e5m2fnuz", 8;
    /// A power of two, or NaN.
    F8E8M0: "f8e8m0", 8;
    /// A finite float of 2 exponent and 3 mantissa bits.
    F6E2M3: "f6e2m3", 6;
    /// A finite float of 3 exponent and 2 mantissa bits.
    F6E3M2: "f6e3m2", 6;
    /// A finite float of 2 exponent bits and 1 mantissa bit.
    F4E2M1: "f4e2m1", 4;
    /// An integer from -8 to 7.
    I4: "i4", 4;
    /// An integer from 0 to 15.
    U4: "u4", 4;
    /// An integer from -2 to 1.
    I2: "i2", 2;
    /// An integer from 0 to 3.
    U2: "u2", 2;
}

impl DType {
    /// Whether this is a floating-point type that is not narrow.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// Whether this is a float of 16 bits.
    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether this is a signed or unsigned integer type that is not narrow.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !self.is_narrow() && !matches!(self, Self::Bool)
    }

    /// The values of an integer type, narrow or not.
    pub const fn integer_range(self) -> Option<RangeInclusive<i128>> {
        let count = 1 << self.bits();
        match self {
            Self::I2 | Self::I4 | Self::I8 | Self::I16 | Self::I32 | Self::I64 => {
                Some(-count / 2..=count / 2 - 1)
            }
            Self::U2 | Self::U4 | Self::U8 | Self::U16 | Self::U32 | Self::U64 => {
                Some(0..=count - 1)
            }
            _ => None,
        }
    }

    /// The element of a narrow type that has the low bits of `byte`.
    #[inline]
    pub const fn wrap(self, byte: u8) -> u8 {
        let spare = 8usize.saturating_sub(self.bits());
        match self {
            Self::I4 | Self::I2 => (((byte << spare) as i8) >> spare) as u8,
            _ => (byte << spare) >> spare,
        }
    }
}

/// Evaluates `$body` with `$T` naming the Rust type of a [`DType`]. Booleans are `u8`, and narrow
/// types are the byte that holds them.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@arms $dtype, $T, $body,
            F32: f32, F64: f64, F16: $crate::f16, BF16: $crate::bf16,
            I8 | I4 | I2: i8, I16: i16, I32: i32, I64: i64, U16: u16, U32: u32, U64: u64,
            U8 | U4 | U2 | Bool | F8E4M3 | F8E4M3Uz | F8E5M2 | F8E5M2Uz | F8E8M0 | F6E2M3 | F6E3M2
                | F4E2M1: u8)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($($variant:ident)|+: $type:ty),+) => {
        match $dtype {
            $($($crate::DType::$variant)|+ => {
                type $T = $type;
                $body
            })+
        }
    };
}
