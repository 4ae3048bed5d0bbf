//! Products and conversions of 8-bit integers.

use std::mem::transmute_copy;

use super::math::ROUNDER;
use super::{Bytes, Floats, Simd, SimdBase, SimdFloat, SimdIntWiden, SimdNarrow};
#[cfg(target_arch = "x86_64")]
use super::{Level, x86};

/// A vector of `i32`, with as many lanes as [`Floats`].
pub(crate) type Words<S> = <S as Simd>::i32s;

// The ways in which [`dot`] can work, as constants that code can be compiled for.
/// One instruction.
pub(crate) const VNNI: u8 = 0;
/// Three, of which the first adds pairs of products in 16 bits.
pub(crate) const PAIRS: u8 = 1;
/// The even bytes and the odd ones are widened and multiplied apart.
pub(crate) const HALVES: u8 = 2;

/// As [`dispatch!`](super::dispatch), with the constant `$way` for [`dot`]. `$pairs_fit` promises
/// that the sum of two neighbouring products always fits in 16 bits.
macro_rules! dispatch_dot {
    ($isa:expr, $pairs_fit:expr, $simd:ident, $way:ident => $body:expr) => {{
        use $crate::simd::{Token, bytes::work};
        match $isa.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512($simd) => $simd.vectorize(work!($way = VNNI => $body)),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($simd) if is_x86_feature_detected!("avxvnni") => {
                let work = work!($way = VNNI => $body);
                // SAFETY: the token and the guard prove that the instructions exist.
                unsafe { $crate::simd::bytes::with_avx_vnni(work) }
            }
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($simd) if $pairs_fit => $simd.vectorize(work!($way = PAIRS => $body)),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($simd) => $simd.vectorize(work!($way = HALVES => $body)),
            #[cfg(target_arch = "aarch64")]
            Token::Neon($simd) => $simd.vectorize(work!($way = HALVES => $body)),
            Token::Portable($simd) => work!($way = HALVES => $body)(),
        }
    }};
}

/// One arm of that, as a closure.
macro_rules! work {
    ($way:ident = $chosen:ident => $body:expr) => {{
        const $way: u8 = $crate::simd::bytes::$chosen;
        $crate::simd::bytes::once(
            #[inline(always)]
            move || $body,
        )
    }};
}
pub(crate) use {dispatch_dot, work};

/// Makes a closure `FnOnce` alone. Any other is called through a shim, which need not be inlined.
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
/// `WAY` is the constant that [`dispatch_dot!`] gave with `simd`.
#[inline(always)]
pub(crate) unsafe fn dot<S: Simd, const WAY: u8>(
    simd: S,
    sums: Words<S>,
    a: Words<S>,
    b: Words<S>,
) -> Words<S> {
    // SAFETY: in each arm, the vectors are of the intrinsic's size, and the caller promises it.
    unsafe {
        match simd.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) if WAY == VNNI => {
                let [sums, a, b] = [transmute_copy(&sums), transmute_copy(&a), transmute_copy(&b)];
                return transmute_copy(&x86::_mm512_dpbusd_epi32(sums, a, b));
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) if WAY == VNNI => {
                let [sums, a, b] = [transmute_copy(&sums), transmute_copy(&a), transmute_copy(&b)];
                return transmute_copy(&x86::_mm256_dpbusd_avx_epi32(sums, a, b));
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) if WAY == PAIRS => {
                let pairs = x86::_mm256_maddubs_epi16(transmute_copy(&a), transmute_copy(&b));
                let quads = x86::_mm256_madd_epi16(pairs, x86::_mm256_set1_epi16(1));
                return sums + transmute_copy::<_, Words<S>>(&quads);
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
