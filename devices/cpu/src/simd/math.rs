//! Elementary functions on vectors. Each passes NaN on, and is within a few units in the last
//! place unless it says otherwise.
//!
//! The polynomials are minimax fits on the stated intervals, highest degree first.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, LOG2_E};

use super::{
    Floats, Select, Simd, SimdBase, SimdFloat, SimdMask, at_least, at_most, is_portable, splat,
};

/// Adding this to a small float leaves it rounded to an integer, held in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// The same, with the bias of an exponent.
const BIASED: f32 = ROUNDER + 127.0;

/// The parts of ln(2). The first has so few bits that its product with an exponent is exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: Floats<S>, coefficients: [f32; N]) -> Floats<S> {
    let mut sum = splat(simd, coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// 2 to the power of the integer that was rounded by adding [`BIASED`]. It is 0 for -127.
#[inline(always)]
fn power_of_two<S: Simd>(rounded: Floats<S>) -> Floats<S> {
    Floats::<S>::from_bits(rounded.to_bits() << 23)
}

/// `2^x` on [-1/2, 1/2].
#[expect(clippy::approx_constant, reason = "a fitted coefficient, not ln(2)")]
const EXP2: [f32; 6] = [0.001_326_473_5, 0.009_671_518, 0.055_507_34, 0.240_222_42, 0.693_147, 1.0];

/// `2^x` for `x` from -126 to 127.
#[inline(always)]
fn exp2_in_range<S: Simd>(simd: S, x: Floats<S>) -> Floats<S> {
    let rounded = x + BIASED;
    polynomial(simd, x - (rounded - BIASED), EXP2) * power_of_two::<S>(rounded)
}

/// `e^x`. Results under 3e-38 are 0.
#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: Floats<S>) -> Floats<S> {
    // On [-ln(2)/2, ln(2)/2], and doubled so that the power of two cannot overflow first.
    const TWICE: [f32; 7] =
        [0.002_762_922, 0.016_737_435, 0.083_336_78, 0.333_330_42, 0.999_999_9, 2.0, 2.0];

    let rounded = x.mul_add(LOG2_E, BIASED - 1.0);
    let whole = rounded - (BIASED - 1.0);
    let rest = whole.mul_add(-LN_2[1], whole.mul_add(-LN_2[0], x));
    let result = polynomial(simd, rest, TWICE) * power_of_two::<S>(rounded);
    let result = x.simd_gt(88.73).select(splat(simd, f32::INFINITY), result);
    x.simd_lt(-86.6).select(splat(simd, 0.0), result)
}

/// `e^x` for `x` up to 0, to an absolute error of 2e-7. Results under 8e-39 are 0.
#[inline(always)]
pub(crate) fn exp_of_negative<S: Simd>(simd: S, x: Floats<S>) -> Floats<S> {
    let x = at_least(simd, x, -88.0);
    let rounded = x.mul_add(LOG2_E, BIASED);
    let fraction = x.mul_add(LOG2_E, splat(simd, BIASED) - rounded);
    polynomial(simd, fraction, EXP2) * power_of_two::<S>(rounded)
}

#[inline(always)]
pub(crate) fn relu<S: Simd>(simd: S, x: Floats<S>) -> Floats<S> {
    at_least(simd, x, 0.0)
}

#[inline(always)]
pub(crate) fn max<S: Simd>(a: Floats<S>, b: Floats<S>) -> Floats<S> {
    (a.simd_lt(b) | b.is_nan()).select(b, a)
}

#[inline(always)]
pub(crate) fn min<S: Simd>(a: Floats<S>, b: Floats<S>) -> Floats<S> {
    (b.simd_lt(a) | b.is_nan()).select(b, a)
}

/// `scale * sigmoid(x)`
#[inline(always)]
pub(crate) fn gated<S: Simd>(simd: S, scale: Floats<S>, x: Floats<S>) -> Floats<S> {
    /// What `LOG2_E` lacks.
    const REST: f32 = (std::f64::consts::LOG2_E - LOG2_E as f64) as f32;
    // The shorter way needs multiply-adds that round once.
    if is_portable(simd) {
        return scale / (exp(simd, -x) + 1.0);
    }
    // The lower bound makes the power infinite.
    let x = at_most(simd, at_least(simd, x, -88.8), 30.0);
    let rounded = x.mul_add(-LOG2_E, BIASED);
    let fraction = x.mul_add(-REST, x.mul_add(-LOG2_E, splat(simd, BIASED) - rounded));
    scale / polynomial(simd, fraction, EXP2).mul_add(power_of_two::<S>(rounded), 1.0)
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(simd: S, x: Floats<S>) -> Floats<S> {
    gated(simd, splat(simd, 1.0), x)
}

#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: Floats<S>) -> Floats<S> {
    // tanh(x) / x in x^2, for |x| up to 0.55.
    const NEAR: [f32; 6] =
        [-0.006_282_427, 0.021_077_728, -0.053_853_85, 0.133_326_01, -0.333_333_2, 1.0];
    let size = x.abs();
    let far = splat(simd, 1.0) - splat(simd, 2.0) / (exp(simd, size + size) + 1.0);
    size.simd_lt(0.55).select(x * polynomial(simd, x * x, NEAR), far.copysign(x))
}

#[inline(always)]
pub(crate) fn erf<S: Simd>(simd: S, x: Floats<S>) -> Floats<S> {
    // erf(x) / x in x^2, for |x| up to 0.9.
    const NEAR: [f32; 6] = [
        -0.000_609_031_7,
        0.005_011_955,
        -0.026_778_905,
        0.112_821_41,
        -0.376_125_25,
        FRAC_2_SQRT_PI,
    ];
    // log2(1 - erf(x)) on [0.9, 4].
    const FAR: [f32; 7] = [
        0.000_238_898_49,
        -0.003_995_523_3,
        0.030_620_91,
        -0.147_189_72,
        -0.922_134_8,
        -1.625_326_9,
        -0.000_629_528_6,
    ];
    let size = x.abs();
    let far = splat(simd, 1.0) - exp2_in_range(simd, polynomial(simd, size.min(4.0), FAR));
    size.simd_ge(0.9).select(far.copysign(x), x * polynomial(simd, x * x, NEAR))
}

/// `x` times the normal distribution's function, to an absolute error of 2e-7 besides rounding.
#[inline(always)]
pub(crate) fn gelu<S: Simd>(simd: S, x: Floats<S>) -> Floats<S> {
    // log2 of the probability beyond x, on [0, 6].
    const TAIL: [f32; 8] = [
        4.871_625e-6,
        -2.128_362_6e-5,
        -0.000_532_731_3,
        0.007_569_701_4,
        -0.052_833_24,
        -0.459_103_02,
        -1.151_117_1,
        -0.999_999_76,
    ];
    let size = x.abs().min(6.0);
    (-size).mul_add(exp2_in_range(simd, polynomial(simd, size, TAIL)), relu(simd, x))
}

#[inline(always)]
pub(crate) fn gelu_tanh<S: Simd>(simd: S, x: Floats<S>) -> Floats<S> {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    const SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    gated(simd, x, x * (x * x).mul_add(SLOPE * 0.044_715, SLOPE))
}

/// The natural logarithm.
#[inline(always)]
pub(crate) fn log<S: Simd>(simd: S, x: Floats<S>) -> Floats<S> {
    // ln((1 + s) / (1 - s)) / s in s^2, for |s| up to 0.172.
    const SERIES: [f32; 4] = [0.298_722_18, 0.399_775_24, 0.666_667_76, 2.0];
    const FRACTION_BITS: u32 = (1 << 23) - 1;
    let is_subnormal = x.simd_lt(f32::MIN_POSITIVE);
    // The shift splits x into a power of two and a factor between 1 / sqrt(2) and sqrt(2).
    let bits = is_subnormal.select(x * 8_388_608.0, x).to_bits()
        + (1f32.to_bits() - FRAC_1_SQRT_2.to_bits());
    let factor = Floats::<S>::from_bits((bits & FRACTION_BITS) + FRAC_1_SQRT_2.to_bits());
    let biased = Floats::<S>::from_bits((bits >> 23) + ROUNDER.to_bits()) - ROUNDER;
    let exponent = biased - is_subnormal.select(splat(simd, 150.0), splat(simd, 127.0));
    let ratio = (factor - 1.0) / (factor + 1.0);
    let result = exponent.mul_add(
        LN_2[0],
        exponent.mul_add(LN_2[1], ratio * polynomial(simd, ratio * ratio, SERIES)),
    );
    let special = x
        .simd_lt(0.0)
        .select(splat(simd, f32::NAN), x.simd_eq(0.0).select(splat(simd, f32::NEG_INFINITY), x));
    (x.simd_gt(0.0) & x.simd_lt(f32::INFINITY)).select(result, special)
}

/// `ln(1 + x)` for finite `x`.
#[inline(always)]
pub(crate) fn log1p<S: Simd>(simd: S, x: Floats<S>) -> Floats<S> {
    // The quotient makes up for what rounding the sum loses.
    let sum = x + 1.0;
    sum.simd_eq(1.0).select(x, log(simd, sum) * (x / (sum - 1.0)))
}

#[inline(always)]
pub(crate) fn softplus<S: Simd>(simd: S, x: Floats<S>) -> Floats<S> {
    relu(simd, x) + log1p(simd, exp(simd, -x.abs()))
}

/// The sine of `x` plus `QUARTERS` right angles, to an absolute error of 2e-7.
#[inline(always)]
pub(crate) fn sine<S: Simd, const QUARTERS: u32>(simd: S, x: Floats<S>) -> Floats<S> {
    // sin(x) / x and cos(x) in x^2, for |x| up to pi / 4.
    const SINE: [f32; 4] = [-0.000_195_172_83, 0.008_332_178, -0.166_666_55, 1.0];
    const COSINE: [f32; 5] = [2.439_043_8e-5, -0.001_388_676_3, 0.041_666_623, -0.5, 1.0];
    // The parts of pi / 2. Up to `EXACT`, the first two have exact products with `whole`.
    const RIGHT_ANGLE: [f32; 3] = [201.0 / 128.0, 2029.0 / 4_194_304.0, 7.549_79e-8];
    const EXACT: f32 = 8192.0;
    let rounded = x.mul_add(FRAC_2_PI, ROUNDER);
    let (whole, quadrant) = (rounded - ROUNDER, rounded.to_bits() + QUARTERS);
    let rest = whole.mul_add(
        -RIGHT_ANGLE[2],
        whole.mul_add(-RIGHT_ANGLE[1], whole.mul_add(-RIGHT_ANGLE[0], x)),
    );
    let (even, odd) =
        (rest * polynomial(simd, rest * rest, SINE), polynomial(simd, rest * rest, COSINE));
    let mut result = Floats::<S>::from_bits(
        (quadrant & 1).simd_eq(0).select(even, odd).to_bits() ^ ((quadrant & 2) << 30),
    );
    if x.abs().simd_gt(EXACT).any_true() {
        for (result, &x) in
            result.as_mut_slice().iter_mut().zip(x.as_slice()).filter(|(_, x)| x.abs() > EXACT)
        {
            *result = if QUARTERS == 0 { x.sin() } else { x.cos() };
        }
    }
    result
}
