//! The few operations on vectors that a product's tile takes.
//!
//! `fearless_simd` uses AVX-512 only with Ice Lake's extensions. Earlier Xeons multiply twice as fast
//! with it too, so there the tile has a token of its own, and every other kernel uses AVX2.

use super::{
    Floats, Simd, SimdBase, SimdFloat, at_least, at_most, load, panel_vectors, splat, store,
};

/// A token that proves that its instructions exist.
pub(crate) trait Arithmetic: Copy {
    type Vector: Copy;

    const LANES: usize;

    /// As [`panel_vectors`].
    fn panel_vectors(self) -> usize;

    fn splat(self, value: f32) -> Self::Vector;

    /// # Safety
    /// As for [`load`].
    unsafe fn load(self, from: *const f32, count: usize) -> Self::Vector;

    /// # Safety
    /// As for [`store`].
    unsafe fn store(self, vector: Self::Vector, to: *mut f32, count: usize);

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// `a * b + c`
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// `x` within these bounds. A NaN stays.
    fn clip(self, x: Self::Vector, bounds: [f32; 2]) -> Self::Vector;

    /// The `bf16` in the low half of each lane, and those in the high half.
    fn unpair(self, pairs: Self::Vector) -> [Self::Vector; 2];
}

impl<S: Simd> Arithmetic for S {
    type Vector = Floats<S>;

    const LANES: usize = Floats::<S>::LEN;

    #[inline(always)]
    fn panel_vectors(self) -> usize {
        panel_vectors(self)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats<S> {
        splat(self, value)
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32, count: usize) -> Floats<S> {
        // SAFETY: the caller's promise.
        unsafe { load(self, from, count) }
    }

    #[inline(always)]
    unsafe fn store(self, vector: Floats<S>, to: *mut f32, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { store(self, vector, to, count) }
    }

    #[inline(always)]
    fn add(self, a: Floats<S>, b: Floats<S>) -> Floats<S> {
        a + b
    }

    #[inline(always)]
    fn mul_add(self, a: Floats<S>, b: Floats<S>, c: Floats<S>) -> Floats<S> {
        a.mul_add(b, c)
    }

    #[inline(always)]
    fn clip(self, x: Floats<S>, [low, high]: [f32; 2]) -> Floats<S> {
        at_most(self, at_least(self, x, low), high)
    }

    #[inline(always)]
    fn unpair(self, pairs: Floats<S>) -> [Floats<S>; 2] {
        let bits = pairs.to_bits();
        [Floats::<S>::from_bits(bits << 16), Floats::<S>::from_bits(bits & 0xFFFF_0000)]
    }
}

/// As [`dispatch!`](super::dispatch), with the widest token that has [`Arithmetic`].
macro_rules! dispatch_tile {
    ($isa:expr, $token:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::InstructionSet { wide: Some($token), .. } => $token.vectorize(#[inline(always)] move || $body),
            isa => $crate::simd::dispatch!(isa, $token => $body),
        }
    };
}
pub(crate) use dispatch_tile;
