//! Floating-point formats of 8 bits or fewer.

use crate::DType;

/// Which codes of a format are not finite numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Specials {
    /// The top exponent holds the infinities and NaN, as in IEEE 754.
    Ieee,
    /// The largest magnitude is NaN.
    TopIsNan,
    /// The code of negative zero is NaN.
    NegativeZeroIsNan,
    /// Every code is a finite number.
    None,
}

/// How a number between two powers of two becomes a [`DType::F8E8M0`]. The other formats always
/// round to the nearest, and ties to even.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rounding {
    /// Away from zero.
    #[default]
    Up,
    /// Towards zero.
    Down,
    /// To the nearest, and ties up.
    Nearest,
}

/// A floating-point format whose codes fit in the low bits of a byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Minifloat {
    exponent_bits: u32,
    /// With none, the format is a bare power of two that has no sign and no zero.
    mantissa_bits: u32,
    bias: i32,
    specials: Specials,
}

impl Minifloat {
    /// The format of `dtype`, if it is a narrow float.
    pub const fn of(dtype: DType) -> Option<Self> {
        let (exponent_bits, mantissa_bits, bias, specials) = match dtype {
            DType::F8E4M3 => (4, 3, 7, Specials::TopIsNan),
            DType::F8E4M3Uz => (4, 3, 8, Specials::NegativeZeroIsNan),
            DType::F8E5M2 => (5, 2, 15, Specials::Ieee),
            DType::F8E5M2Uz => (5, 2, 16, Specials::NegativeZeroIsNan),
            DType::F8E8M0 => (8, 0, 127, Specials::TopIsNan),
            DType::F6E2M3 => (2, 3, 1, Specials::None),
            DType::F6E3M2 => (3, 2, 3, Specials::None),
            DType::F4E2M1 => (2, 1, 1, Specials::None),
            _ => return None,
        };
        Some(Self { exponent_bits, mantissa_bits, bias, specials })
    }

    /// The bit above the magnitude.
    fn sign(self) -> u32 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    /// The code of the largest finite number.
    fn top(self) -> u32 {
        match self.specials {
            Specials::Ieee => self.sign() - (1 << self.mantissa_bits) - 1,
            Specials::TopIsNan => self.sign() - 2,
            Specials::NegativeZeroIsNan | Specials::None => self.sign() - 1,
        }
    }

    /// The number that `code` stands for. Bits above the format's are ignored.
    pub fn decode(self, code: u8) -> f64 {
        let (code, steps) = (u32::from(code), 1 << self.mantissa_bits);
        let (is_negative, magnitude) = (code & self.sign() != 0, code % self.sign());
        let (exponent, mantissa) = ((magnitude / steps) as i32, magnitude % steps);
        let fraction = f64::from(mantissa) / f64::from(steps);
        let value = match self.specials {
            Specials::Ieee if magnitude == self.top() + 1 => f64::INFINITY,
            Specials::NegativeZeroIsNan if is_negative && magnitude == 0 => f64::NAN,
            _ if magnitude > self.top() => f64::NAN,
            _ if exponent == 0 && steps > 1 => fraction * power_of_two(1 - self.bias),
            _ => (1.0 + fraction) * power_of_two(exponent - self.bias),
        };
        if is_negative { -value } else { value }
    }

    /// The code for `value`. What is too large becomes the largest number if `saturate` is set or
    /// the format has nothing else, and otherwise infinity or NaN. A format with no NaN gives zero
    /// for one, of the opposite sign.
    pub fn encode(self, value: f64, saturate: bool, rounding: Rounding) -> u8 {
        let sign = if value.is_sign_negative() { self.sign() } else { 0 };
        let nan = match self.specials {
            Specials::Ieee => sign | (self.sign() - 2),
            Specials::TopIsNan => sign | (self.sign() - 1),
            Specials::NegativeZeroIsNan => self.sign(),
            Specials::None => sign ^ self.sign(),
        };
        let magnitude = self.round(value.abs(), rounding);
        let code = match self.specials {
            _ if value.is_nan() => nan,
            Specials::NegativeZeroIsNan if magnitude == 0 => 0,
            _ if magnitude <= self.top() => sign | magnitude,
            Specials::Ieee if !saturate => sign | (self.top() + 1),
            Specials::TopIsNan | Specials::NegativeZeroIsNan if !saturate => nan,
            _ => sign | self.top(),
        };
        code as u8
    }

    /// The code of a magnitude, as if the exponent had no upper limit.
    fn round(self, magnitude: f64, rounding: Rounding) -> u32 {
        let least = i32::from(self.mantissa_bits > 0) - self.bias;
        let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023).clamp(least, 256);
        let steps = magnitude * power_of_two(self.mantissa_bits as i32 - exponent);
        let steps = match (self.mantissa_bits, rounding) {
            (0, Rounding::Up) => steps.ceil() - 1.0,
            (0, Rounding::Down) => steps.floor() - 1.0,
            (0, Rounding::Nearest) => steps.round() - 1.0,
            _ => steps.round_ties_even(),
        };
        (((exponent - least) as u32) << self.mantissa_bits).saturating_add(steps as u32)
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_number_of_every_format_keeps_its_code() {
        for &dtype in DType::ALL {
            let Some(format) = Minifloat::of(dtype) else { continue };
            for code in (0..1u32 << dtype.bits()).map(|code| code as u8) {
                let value = format.decode(code);
                let again = format.encode(value, false, Rounding::Nearest);
                assert!(again == code || value.is_nan() && format.decode(again).is_nan());
            }
        }
    }

    #[test]
    fn infinity_saturates_to_the_largest_number() {
        for (dtype, largest) in [
            (DType::F8E4M3, 448.0),
            (DType::F8E4M3Uz, 240.0),
            (DType::F8E5M2, 57344.0),
            (DType::F8E5M2Uz, 57344.0),
            (DType::F8E8M0, 2f64.powi(127)),
            (DType::F6E2M3, 7.5),
            (DType::F6E3M2, 28.0),
            (DType::F4E2M1, 6.0),
        ] {
            let format = Minifloat::of(dtype).unwrap();
            assert_eq!(format.decode(format.encode(f64::INFINITY, true, Rounding::Up)), largest);
        }
    }
}
