//! Conversions between vectors and `f16`.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;

#[cfg(target_arch = "x86_64")]
use fearless_simd::Level;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Floats, MAX_LANES, Simd, SimdBase};

/// Loads a whole vector of `f16`.
///
/// # Safety
/// That many are readable at `from`.
#[inline(always)]
pub(crate) unsafe fn load_halves<S: Simd>(simd: S, from: *const f16) -> Floats<S> {
    let (lanes, mut wide) = (Floats::<S>::LEN, [0.0; MAX_LANES]);
    // SAFETY: each arm reads one vector, and a token proves that its instructions exist.
    unsafe {
        match simd.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => x86::_mm512_storeu_ps(
                wide.as_mut_ptr(),
                x86::_mm512_cvtph_ps(x86::_mm256_loadu_si256(from.cast())),
            ),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => x86::_mm256_storeu_ps(
                wide.as_mut_ptr(),
                x86::_mm256_cvtph_ps(x86::_mm_loadu_si128(from.cast())),
            ),
            _ => std::slice::from_raw_parts(from, lanes).convert_to_f32_slice(&mut wide[..lanes]),
        }
    }
    Floats::<S>::from_slice(simd, &wide[..lanes])
}

/// Rounds `vector` into the start of `to`, and returns what that now holds.
#[inline(always)]
pub(crate) fn write_halves<S: Simd>(simd: S, vector: Floats<S>, to: &mut [f16]) -> Floats<S> {
    let (from, to) = (vector.as_slice(), &mut to[..Floats::<S>::LEN]);
    // SAFETY: each arm converts one vector, and a token proves that its instructions exist.
    unsafe {
        match simd.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => x86::_mm256_storeu_si256(
                to.as_mut_ptr().cast(),
                x86::_mm512_cvtps_ph::<0>(x86::_mm512_loadu_ps(from.as_ptr())),
            ),
            _ => to.convert_from_f32_slice(from),
        }
        load_halves(simd, to.as_ptr())
    }
}
