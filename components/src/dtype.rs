//! Element types.

use std::fmt;

use bevy_ecs::component::Component;
use bytemuck::{CheckedBitPattern, NoUninit};
use half::{bf16, f16};

/// A Rust type that tensors can hold.
pub trait Element: NoUninit + CheckedBitPattern + Send + Sync {
    /// The tag of this type.
    const DTYPE: DType;
}

macro_rules! dtypes {
    ($($variant:ident: $type:ident),+) => {
        /// The type of a tensor's elements.
        #[derive(Component, Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant),+
        }

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Bytes in one element.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),+
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => stringify!($type)),+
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
    I8: i8, I16: i16, I32: i32, I64: i64, U8: u8, U16: u16, U32: u32, U64: u64
}

impl DType {
    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// Whether this is a signed or unsigned integer type.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, Self::Bool)
    }
}

/// Evaluates `$body` with `$T` naming the Rust type of a [`DType`]. Booleans are `u8`.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@arms $dtype, $T, $body,
            F32: f32, F64: f64, F16: $crate::f16, BF16: $crate::bf16, Bool: u8,
            I8: i8, I16: i16, I32: i32, I64: i64, U8: u8, U16: u16, U32: u32, U64: u64)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident: $type:ty),+) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $type;
                $body
            })+
        }
    };
}
