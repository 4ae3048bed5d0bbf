//! The three linear maps of Toom-Cook convolution, which gives `M` outputs of a filter of
//! `N + 1 - M` taps from `N` multiplications.
//!
//! Both polynomials are evaluated at `N - 1` points and at infinity, multiplied there, and
//! interpolated back.

use crate::simd::{Floats, Simd, SimdFloat, splat};

/// Powers of two near 1 keep the maps on data exact, and the rounding errors small.
const POINTS: [f64; 7] = [0.0, 1.0, -1.0, 0.5, -2.0, 2.0, -0.5];

/// Row `j` has the coefficients of the product of `x - p` over all points `p` but number `j`.
pub(super) const fn input_map<const N: usize>() -> [[f32; N]; N] {
    let (mut map, mut row) = ([[0.0; N]; N], 0);
    while row < N {
        let (coefficients, mut point) = (&mut map[row], 0);
        coefficients[0] = 1.0;
        while point < N - 1 {
            let mut power = if point == row { 0 } else { N };
            while power > 0 {
                power -= 1;
                let lower = if power > 0 { coefficients[power - 1] } else { 0.0 };
                coefficients[power] = lower - POINTS[point] as f32 * coefficients[power];
            }
            point += 1;
        }
        row += 1;
    }
    map
}

/// Row `i` has each point to the power `i`. Only the last row has the value at infinity.
pub(super) const fn output_map<const N: usize, const M: usize>() -> [[f32; N]; M] {
    let (mut map, mut index) = ([[0.0; N]; M], 0);
    while index < M * (N - 1) {
        let (power, point) = (index / (N - 1), index % (N - 1));
        map[power][point] =
            if power == 0 { 1.0 } else { map[power - 1][point] * POINTS[point] as f32 };
        index += 1;
    }
    map[M - 1][N - 1] = 1.0;
    map
}

/// The weight of each of `taps` at point number `point` of `count`. It holds the divisions of
/// the interpolation, which are thus done once.
pub(super) fn filter_map(point: usize, count: usize, taps: usize) -> Vec<f64> {
    let finite = &POINTS[..count - 1];
    let Some(&own) = finite.get(point) else {
        return (0..taps).map(|tap| f64::from(tap + 1 == taps)).collect();
    };
    let divisor: f64 =
        finite.iter().filter(|&&other| other != own).map(|other| own - other).product();
    (0..taps).map(|tap| own.powi(tap as i32) / divisor).collect()
}

/// One row of a map times `values`. The map is a constant, so its zeros cost nothing.
#[inline(always)]
pub(super) fn combine<S: Simd, const N: usize>(
    simd: S,
    row: &[f32; N],
    values: &[Floats<S>; N],
) -> Floats<S> {
    let mut sum = splat(simd, -0.0);
    for (&coefficient, &value) in row.iter().zip(values) {
        if coefficient != 0.0 {
            sum = value.mul_add(coefficient, sum);
        }
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Output `i` must take input `i + k` through tap `k`, and nothing else.
    fn assert_convolves<const N: usize, const M: usize>() {
        let (inputs, outputs, taps) = (input_map::<N>(), output_map::<N, M>(), N + 1 - M);
        for (output, tap, input) in
            (0..M * taps * N).map(|at| (at % M, at / M % taps, at / M / taps))
        {
            let through = |point: usize| {
                f64::from(outputs[output][point] * inputs[point][input])
                    * filter_map(point, N, taps)[tap]
            };
            assert!(
                ((0..N).map(through).sum::<f64>() - f64::from(input == output + tap)).abs() < 1e-12
            );
        }
    }

    #[test]
    fn the_maps_compose_to_a_convolution() {
        assert_convolves::<6, 4>();
        assert_convolves::<8, 4>();
        assert_convolves::<7, 4>();
    }
}
