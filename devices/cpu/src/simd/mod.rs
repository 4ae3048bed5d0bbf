//! The SIMD layer: the only module that names `fearless_simd` or an instruction set.
//!
//! A vector routine is generic over [`Simd`] and entered through [`dispatch!`]. Everything that
//! it calls on vectors, closures included, must be `#[inline(always)]`: code that is not inlined
//! is compiled without the instruction set, and runs fifty times slower with no other symptom.
#![expect(unsafe_code, reason = "vector loads and stores through raw pointers")]

pub(crate) mod arithmetic;
pub(crate) mod bytes;
#[cfg(target_arch = "x86_64")]
mod foundation;
pub(crate) mod halves;
pub(crate) mod math;

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

pub(crate) use fearless_simd::prelude::*;
use fearless_simd::{Fallback, Level};
use stepwell_components::{Error, Result, error};

use self::arithmetic::{Arithmetic, dispatch_tile};

/// A vector of `f32` of the instruction set's own width.
pub(crate) type Floats<S> = <S as Simd>::f32s;

/// The most lanes in any [`Floats`].
pub(crate) const MAX_LANES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    Portable(Fallback),
}

/// An instruction set that this machine has. The default is the fastest.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet {
    pub(crate) token: Token,
    /// What products use instead, on a processor whose AVX-512 is too early for the token.
    #[cfg(target_arch = "x86_64")]
    pub(crate) wide: Option<foundation::Foundation>,
}

/// Evaluates `$body` with `$simd` bound to the token of an [`InstructionSet`].
macro_rules! with_token {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa.token {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Token::Neon($simd) => $body,
            $crate::simd::Token::Portable($simd) => $body,
        }
    };
}

/// As [`with_token!`], in a function that is compiled for that instruction set.
macro_rules! dispatch {
    ($isa:expr, $simd:ident => $body:expr) => {
        $crate::simd::with_token!($isa, $simd => $simd.vectorize(#[inline(always)] move || $body))
    };
}
pub(crate) use {dispatch, with_token};

impl InstructionSet {
    /// Every set that this machine has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> + Clone {
        let level = Level::new();
        let native = [
            #[cfg(target_arch = "x86_64")]
            level.as_avx512().map(Token::Avx512).map(Self::of),
            #[cfg(target_arch = "x86_64")]
            level
                .as_avx2()
                .zip(foundation::Foundation::detect())
                .map(|(simd, wide)| Self { token: Token::Avx2(simd), wide: Some(wide) }),
            #[cfg(target_arch = "x86_64")]
            level.as_avx2().map(Token::Avx2).map(Self::of),
            #[cfg(target_arch = "aarch64")]
            level.as_neon().map(Token::Neon).map(Self::of),
            Some(Self::of(Token::Portable(Fallback::new()))),
        ];
        native.into_iter().flatten()
    }

    fn of(token: Token) -> Self {
        Self {
            token,
            #[cfg(target_arch = "x86_64")]
            wide: None,
        }
    }

    /// The same, with products that are no wider than the other kernels.
    pub(crate) fn uniform(self) -> Self {
        Self::of(self.token)
    }

    /// The `f32` lanes in a vector of a product's tile, and the columns in its panel.
    pub(crate) fn tile_sizes(self) -> (usize, usize) {
        fn of<A: Arithmetic>(token: A) -> (usize, usize) {
            (A::LANES, A::LANES * token.panel_vectors())
        }
        dispatch_tile!(self, token => of(token))
    }

    /// The `f32` lanes in a vector.
    pub(crate) fn lanes(self) -> usize {
        fn of<S: Simd>(_: S) -> usize {
            Floats::<S>::LEN
        }
        with_token!(self, simd => of(simd))
    }

    /// Whether it is the plain code that any machine runs.
    pub(crate) fn is_portable(self) -> bool {
        with_token!(self, simd => is_portable(simd))
    }

    /// Whether vector additions run beside multiply-adds instead of in their place, as they do on
    /// AMD's processors from Zen 3 on.
    pub(crate) fn has_spare_adders(self) -> bool {
        self.lanes() >= 8 && self.lanes() == self.tile_sizes().0 && amd_family() >= ZEN_3_AND_4
    }

    /// Whether the caches deliver operands fast enough for both. With AVX2, they do from Zen 5 on.
    pub(crate) fn feeds_spare_adders(self) -> bool {
        self.has_spare_adders() && (self.lanes() == 16 || amd_family() > ZEN_3_AND_4)
    }

    /// The columns in a panel of the kernels that have no tile of that kind.
    pub(crate) fn panel_width(self) -> usize {
        self.lanes() * with_token!(self, simd => panel_vectors(simd))
    }
}

const ZEN_3_AND_4: u32 = 0x19;

/// The processor's family if AMD made it, and otherwise 0.
fn amd_family() -> u32 {
    static FAMILY: LazyLock<u32> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        {
            let (vendor, version) = (x86::__cpuid(0), x86::__cpuid(1).eax);
            let name = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
            if name.as_flattened() == b"AuthenticAMD" {
                return (version >> 8 & 0xF) + (version >> 20 & 0xFF);
            }
        }
        0
    });
    *FAMILY
}

impl Default for InstructionSet {
    fn default() -> Self {
        Self::available().next().expect("the portable set is always available")
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) if self.wide.is_some() => "avx512f",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => "neon",
            Token::Portable(_) => "portable",
        })
    }
}

impl FromStr for InstructionSet {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::available().find(|set| set.to_string() == name).ok_or_else(|| {
            let names: Vec<String> = Self::available().map(|set| set.to_string()).collect();
            error!(
                Device,
                "this machine has no instruction set '{name}', only {}",
                names.join(", ")
            )
        })
    }
}

#[inline(always)]
pub(crate) fn is_portable<S: Simd>(_: S) -> bool {
    std::any::TypeId::of::<S>() == std::any::TypeId::of::<Fallback>()
}

/// The vectors in a row of a panel: six rows of them must fit in the registers, of which AVX-512
/// and NEON have 32 and the others 16.
#[inline(always)]
pub(crate) fn panel_vectors<S: Simd>(_: S) -> usize {
    if Floats::<S>::LEN == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
}

#[inline(always)]
pub(crate) fn splat<S: Simd>(simd: S, value: f32) -> Floats<S> {
    Floats::<S>::splat(simd, value)
}

/// Loads the first `count` lanes, and zeros the rest. `count` may be the whole vector.
///
/// # Safety
/// `count` is at most the number of lanes, and that many floats are readable at `from`.
#[inline(always)]
pub(crate) unsafe fn load<S: Simd>(simd: S, from: *const f32, count: usize) -> Floats<S> {
    let lanes = Floats::<S>::LEN;
    if count == lanes {
        // SAFETY: the caller promises `count` floats.
        return Floats::<S>::from_slice(simd, unsafe { std::slice::from_raw_parts(from, lanes) });
    }
    let mut padded = [0.0; MAX_LANES];
    // SAFETY: each arm reads `count` floats, and a token proves that its instructions exist.
    unsafe {
        match simd.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => x86::_mm512_storeu_ps(
                padded.as_mut_ptr(),
                x86::_mm512_maskz_loadu_ps(!(!0 << count), from),
            ),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => x86::_mm256_storeu_ps(
                padded.as_mut_ptr(),
                x86::_mm256_maskload_ps(from, first_lanes(count)),
            ),
            _ => (0..lanes)
                .filter(|&lane| lane < count)
                .for_each(|lane| padded[lane] = *from.add(lane)),
        }
    }
    Floats::<S>::from_slice(simd, &padded[..lanes])
}

/// Stores the first `count` lanes. `count` may be the whole vector.
///
/// # Safety
/// `count` is at most the number of lanes, and that many floats are writable at `to`.
#[inline(always)]
pub(crate) unsafe fn store<S: Simd>(simd: S, vector: Floats<S>, to: *mut f32, count: usize) {
    let (lanes, from) = (Floats::<S>::LEN, vector.as_slice().as_ptr());
    // SAFETY: each arm writes `count` floats, and a token proves that its instructions exist.
    unsafe {
        match simd.level() {
            _ if count == lanes => to.copy_from_nonoverlapping(from, lanes),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => {
                x86::_mm512_mask_storeu_ps(to, !(!0 << count), x86::_mm512_loadu_ps(from))
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => {
                x86::_mm256_maskstore_ps(to, first_lanes(count), x86::_mm256_loadu_ps(from))
            }
            _ => (0..lanes)
                .filter(|&lane| lane < count)
                .for_each(|lane| *to.add(lane) = *from.add(lane)),
        }
    }
}

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn first_lanes(count: usize) -> x86::__m256i {
    const WINDOW: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&WINDOW[8 - count..][..8]))
}

/// Loads `count` lanes from `slice[at..]`.
#[inline(always)]
pub(crate) fn read<S: Simd>(simd: S, slice: &[f32], at: usize, count: usize) -> Floats<S> {
    let count = count.min(Floats::<S>::LEN);
    // SAFETY: the slice has `count` floats.
    unsafe { load(simd, slice[at..][..count].as_ptr(), count) }
}

/// Stores `count` lanes at `slice[at..]`.
#[inline(always)]
pub(crate) fn write<S: Simd>(
    simd: S,
    vector: Floats<S>,
    slice: &mut [f32],
    at: usize,
    count: usize,
) {
    let count = count.min(Floats::<S>::LEN);
    // SAFETY: the slice has `count` floats.
    unsafe { store(simd, vector, slice[at..][..count].as_mut_ptr(), count) }
}

/// Runs `$body` with `$at` and `$count` for each vector of `$length` floats. The body is compiled
/// twice, so that `$count` is a constant everywhere but in the last, partial vector.
macro_rules! for_each_vector {
    ($S:ty, $length:expr, |$at:ident, $count:ident| $body:block) => {{
        let (length, lanes) = ($length, $crate::simd::Floats::<$S>::LEN);
        let mut $at = 0;
        while $at + lanes <= length {
            let $count = lanes;
            $body
            $at += lanes;
        }
        if $at < length {
            let $count = length % lanes;
            $body
        }
    }};
}
pub(crate) use for_each_vector;

/// `vector`, with `fill` in the lanes from `count` on.
#[inline(always)]
pub(crate) fn keep_first<S: Simd>(
    simd: S,
    vector: Floats<S>,
    count: usize,
    fill: f32,
) -> Floats<S> {
    if count == Floats::<S>::LEN {
        return vector;
    }
    S::mask32s::from_bitmask(simd, !(!0 << count)).select(vector, splat(simd, fill))
}

/// `x`, or `low` where that is greater. A NaN stays.
#[inline(always)]
pub(crate) fn at_least<S: Simd>(simd: S, x: Floats<S>, low: f32) -> Floats<S> {
    let low = splat(simd, low);
    // The x86 instruction gives its second operand unless the first compares greater.
    if cfg!(target_arch = "x86_64") && !is_portable(simd) {
        low.max(x)
    } else {
        x.simd_lt(low).select(low, x)
    }
}

/// `x`, or `high` where that is less. A NaN stays.
#[inline(always)]
pub(crate) fn at_most<S: Simd>(simd: S, x: Floats<S>, high: f32) -> Floats<S> {
    let high = splat(simd, high);
    if cfg!(target_arch = "x86_64") && !is_portable(simd) {
        high.min(x)
    } else {
        x.simd_gt(high).select(high, x)
    }
}

/// Adds `a * b` to `sum` in the register that `sum` has.
///
/// Where `a` and `b` are not needed afterwards, the compiler would write the result over one of
/// them, and a loop with many sums would then move or spill them all on each turn.
#[inline(always)]
pub(crate) fn accumulate<S: Simd>(simd: S, sum: &mut Floats<S>, a: Floats<S>, b: Floats<S>) {
    #[cfg(target_arch = "x86_64")]
    macro_rules! in_place {
        ($features:literal, $vector:ty, $class:ident) => {{
            #[inline]
            #[target_feature(enable = $features)]
            fn apply(mut sum: $vector, a: $vector, b: $vector) -> $vector {
                // SAFETY: it touches only these registers.
                unsafe {
                    std::arch::asm!(
                        "vfmadd231ps {}, {}, {}",
                        inout($class) sum,
                        in($class) a,
                        in($class) b,
                        options(nomem, nostack, preserves_flags),
                    );
                }
                sum
            }
            let sum = sum.as_mut_slice().as_mut_ptr().cast::<$vector>();
            let a = a.as_slice().as_ptr().cast::<$vector>();
            let b = b.as_slice().as_ptr().cast::<$vector>();
            // SAFETY: a token proves that its instructions exist, and its vectors are that wide.
            unsafe {
                let (a, b) = (a.read_unaligned(), b.read_unaligned());
                sum.write_unaligned(apply(sum.read_unaligned(), a, b));
            }
        }};
    }
    match simd.level() {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512(_) => in_place!("avx512f", x86::__m512, zmm_reg),
        #[cfg(target_arch = "x86_64")]
        Level::Avx2(_) => in_place!("avx2,fma", x86::__m256, ymm_reg),
        _ => *sum = a.mul_add(b, *sum),
    }
}

/// Asks for the line at `address`, which is about to be written. It may be invalid.
#[inline(always)]
pub(crate) fn prefetch_to_write(address: *const f32) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch never faults, and x86-64 processors without this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nostack, nomem, preserves_flags));
    }
    let _ = address;
}

/// Asks for the line at `address` to be brought into the second-level cache. It may be invalid.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        x86::_mm_prefetch::<{ x86::_MM_HINT_T1 }>(address.cast());
    }
    let _ = address;
}
