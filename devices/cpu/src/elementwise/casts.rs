//! The casts whose usual form keeps a loop from being vectorised, written without branches.
#![expect(unsafe_code, reason = "a float that is known to fit converts with one instruction")]

const INFINITY: u32 = f32::INFINITY.to_bits();

/// What rebases the exponent of an `f16` to that of an `f32`.
const REBASE: u32 = (127 - 15) << 23;

/// The bits of `value` as an `f16`, rounded to even.
#[inline(always)]
pub(super) fn to_half(value: f32) -> u16 {
    let size = value.abs().to_bits();
    // The last place of a sum with a half is that of a subnormal `f16`.
    let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let normal = size.wrapping_sub(REBASE).wrapping_add(0xFFF + (size >> 13 & 1)) >> 13;
    let finite = if size < REBASE + (1 << 23) { subnormal } else { normal.min(0x7C00) };
    let magnitude = if size > INFINITY { 0x7E00 | size >> 13 & 0x3FF } else { finite };
    (magnitude | value.to_bits() >> 16 & 0x8000) as u16
}

/// The `f16` that has these bits.
#[inline(always)]
pub(super) fn from_half(bits: u16) -> f32 {
    let (size, sign) = (u32::from(bits) & 0x7FFF, u32::from(bits) >> 15 << 31);
    let subnormal = (size as i32 as f32 / 16_777_216.0).to_bits();
    let normal = if size < 0x7C00 { (size << 13) + REBASE } else { size << 13 | INFINITY };
    f32::from_bits(if size < 0x400 { subnormal } else { normal } | sign)
}

macro_rules! truncations {
    ($($name:ident: $type:ty),+) => {$(
        /// The same as `as`.
        #[inline(always)]
        pub(super) fn $name(value: f32) -> $type {
            let (low, high) = (<$type>::MIN as f32, -(<$type>::MIN as f32));
            // SAFETY: the number is finite, and within the type's range.
            let inside = unsafe { if value.abs() < high { value } else { 0.0 }.to_int_unchecked() };
            let above = if value <= low { <$type>::MIN } else { inside };
            if value >= high { <$type>::MAX } else { above }
        }
    )+};
}

truncations!(to_i32: i32, to_i64: i64);

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn they_agree_with_the_usual_forms() {
        for bits in 0..=u16::MAX {
            let (found, expected) = (from_half(bits), f16::from_bits(bits).to_f32());
            assert!(found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan());
        }
        // Every tie between two halves, and its neighbours.
        let near = |high: u32| [0, 1, 0xFFF].map(|low| f32::from_bits(high << 12 | low));
        for value in (0..1 << 20).flat_map(near) {
            assert_eq!(to_half(value), f16::from_f32(value).to_bits(), "{value:e}");
            assert_eq!((to_i32(value), to_i64(value)), (value as i32, value as i64));
        }
    }
}
