//! AVX-512 as Skylake has it.

use std::arch::x86_64::*;

use super::arithmetic::Arithmetic;

/// Proves that the processor has AVX-512's foundation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Foundation(());

impl Foundation {
    pub(super) fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx512f").then_some(Self(()))
    }

    /// Compiles `work` for it.
    #[inline(always)]
    pub(crate) fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the token proves that the instructions exist.
        unsafe { enabled(work) }
    }
}

impl Arithmetic for Foundation {
    type Vector = __m512;

    const LANES: usize = 16;

    #[inline(always)]
    fn panel_vectors(self) -> usize {
        4
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: the token proves that the instruction exists.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32, count: usize) -> __m512 {
        // SAFETY: as above, and it reads `count` floats.
        unsafe { _mm512_maskz_loadu_ps(!(!0u32 << count) as u16, from) }
    }

    #[inline(always)]
    unsafe fn store(self, vector: __m512, to: *mut f32, count: usize) {
        // SAFETY: as above, and it writes `count` floats.
        unsafe { _mm512_mask_storeu_ps(to, !(!0u32 << count) as u16, vector) }
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: the token proves that the instruction exists.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: as above.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn clip(self, x: __m512, [low, high]: [f32; 2]) -> __m512 {
        // SAFETY: as above. Each gives its second operand if either is NaN.
        unsafe { _mm512_min_ps(self.splat(high), _mm512_max_ps(self.splat(low), x)) }
    }

    #[inline(always)]
    fn unpair(self, pairs: __m512) -> [__m512; 2] {
        // SAFETY: as above.
        unsafe {
            let bits = _mm512_castps_si512(pairs);
            let (low, high) =
                (_mm512_slli_epi32::<16>(bits), _mm512_and_si512(bits, _mm512_set1_epi32(!0xFFFF)));
            [_mm512_castsi512_ps(low), _mm512_castsi512_ps(high)]
        }
    }
}
