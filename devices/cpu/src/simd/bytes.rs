//! Products and conversions of 8-bit integers.

use std::mem::transmute_copy;

use super::math::ROUNDER;
use super::{Bytes, Floats, Simd, SimdBase, SimdFloat, SimdIntWiden, SimdNarrow};
#[cfg(target_arch = "x86_64")]
use super::{Level, x86};

/// A vector of `i32`, with as many lanes as [`Floats`].
pub(crate) type Words<S> = <S as Simd>::i32s;

/// As [`dispatch!`](super::dispatch), with the constant `$vnni` for [`dot`].
macro_rules! dispatch_dot {
    ($isa:expr, $simd:ident, $vnni:ident => $body:expr) => {
        match $isa.token {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx512($simd) => {
                const $vnni: bool = true;
                $simd.vectorize(
                    #[inline(always)]
                    move || $body,
                )
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx2($simd) if is_x86_feature_detected!("avxvnni") => {
                const $vnni: bool = true;
                let work = $crate::simd::bytes::once(
                    #[inline(always)]
                    move || $body,
                );
                // SAFETY: the token and the guard prove that the instructions exist.
                unsafe { $crate::simd::bytes::with_avx_vnni(work) }
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx2($simd) => {
                const $vnni: bool = false;
                $simd.vectorize(
                    #[inline(always)]
                    move || $body,
                )
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Token::Neon($simd) => {
                const $vnni: bool = false;
                $simd.vectorize(
                    #[inline(always)]
                    move || $body,
                )
            }
            $crate::simd::Token::Portable($simd) => {
                const $vnni: bool = false;
                $body
            }
        }
    };
}
pub(crate) use dispatch_dot;

/// Makes a closure `FnOnce` alone. Any other is called through a shim, which need not be inlined.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn once<R, F: FnOnce() -> R>(work: F) -> F {
    work
}

/// Compiles `work` for all that the AVX2 token stands for, and AVX-VNNI.
#[cfg(target_arch = "x86_64")]
#[target_feature(
    enable = "avxvnni,avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,fxsr,lzcnt,movbe,popcnt,xsave"
)]
pub(crate) fn with_avx_vnni<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Adds to each lane the four products of its unsigned bytes in `a` and its signed bytes in `b`.
/// Every form is exact, and wraps around.
///
/// # Safety
/// `VNNI` is false, or the constant that [`dispatch_dot!`] gave with `simd`.
#[inline(always)]
pub(crate) unsafe fn dot<S: Simd, const VNNI: bool>(
    simd: S,
    sums: Words<S>,
    a: Words<S>,
    b: Words<S>,
) -> Words<S> {
    // SAFETY: in each arm, the vectors are of the intrinsic's size, and the caller promises it.
    unsafe {
        match simd.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) if VNNI => {
                let [sums, a, b] = [transmute_copy(&sums), transmute_copy(&a), transmute_copy(&b)];
                return transmute_copy(&x86::_mm512_dpbusd_epi32(sums, a, b));
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) if VNNI => {
                let [sums, a, b] = [transmute_copy(&sums), transmute_copy(&a), transmute_copy(&b)];
                return transmute_copy(&x86::_mm256_dpbusd_avx_epi32(sums, a, b));
            }
            _ => {}
        }
    }
    let a: S::u16s = a.bitcast();
    let [even, odd] = [(a & 0xFF).bitcast(), (a >> 8).bitcast()];
    sums + (half_dot::<S>(even, b, 0) + half_dot::<S>(odd, b, 1))
}

/// Two of the products of [`dot`]: those of the even bytes if `half` is 0, and else of the odd ones.
/// `a` has just those bytes, each in 16 bits.
#[inline(always)]
pub(crate) fn half_dot<S: Simd>(a: Words<S>, b: Words<S>, half: usize) -> Words<S> {
    let (a, b): (S::i16s, S::i16s) = (a.bitcast(), b.bitcast());
    a.pairwise_dot_product(if half == 0 { b << 8 } else { b } >> 8)
}

/// `x`, rounded to even and clamped, in the low bits of each lane. NaN gives the lower bound.
#[inline(always)]
pub(crate) fn round<S: Simd>(x: Floats<S>, [low, high]: [f32; 2]) -> Words<S> {
    (x.max_precise(low).min(high) + ROUNDER).to_bits().bitcast()
}

/// The low byte of each lane, in order.
#[inline(always)]
pub(crate) fn low_bytes<S: Simd>([a, b, c, d]: [Words<S>; 4]) -> S::u8s {
    a.narrow(b).narrow(c.narrow(d)).bitcast()
}

/// The bytes in a [`Block`].
pub(crate) const BLOCK_BYTES: usize = 16;

/// The vector of bytes that every instruction set has.
pub(crate) type Block<S> = fearless_simd::u8x16<S>;

/// Takes elements of `size` bytes, 1 or 2, from `a` and `b` in turn.
#[inline(always)]
pub(crate) fn interleave_blocks<S: Simd>(
    size: usize,
    a: Block<S>,
    b: Block<S>,
) -> (Block<S>, Block<S>) {
    if size == 1 {
        return a.interleave(b);
    }
    let (low, high) =
        a.bitcast::<fearless_simd::u16x8<S>>().interleave(b.bitcast::<fearless_simd::u16x8<S>>());
    (low.bitcast(), high.bitcast())
}
