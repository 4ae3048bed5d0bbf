//! A summary of a tensor's values.

use std::fmt;

use crate::{Result, TensorView};

/// Counts of a tensor's elements, and the range of those that are finite.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TensorStatistics {
    /// All elements.
    pub count: usize,
    /// Those that are NaN.
    pub nan: usize,
    /// Those that are negative infinity.
    pub negative_inf: usize,
    /// Those that are positive infinity.
    pub positive_inf: usize,
    /// Finite ones below zero.
    pub negative: usize,
    /// Finite ones above zero.
    pub positive: usize,
    /// Zeros.
    pub zero: usize,
    /// The least finite element.
    pub min: Option<f64>,
    /// The greatest.
    pub max: Option<f64>,
    /// Their mean.
    pub mean: Option<f64>,
    /// The root of the sum of their squares.
    pub l2_norm: f64,
}

impl TensorStatistics {
    /// Summarises `tensor`.
    pub fn of(tensor: TensorView<'_>) -> Result<Self> {
        let values = tensor.to_f64()?;
        let count = |test: fn(f64) -> bool| values.iter().filter(|&&value| test(value)).count();
        let finite = || values.iter().copied().filter(|value| value.is_finite());
        let finite_count = finite().count();
        Ok(Self {
            count: values.len(),
            nan: count(f64::is_nan),
            negative_inf: count(|value| value == f64::NEG_INFINITY),
            positive_inf: count(|value| value == f64::INFINITY),
            negative: count(|value| value.is_finite() && value < 0.0),
            positive: count(|value| value.is_finite() && value > 0.0),
            zero: count(|value| value == 0.0),
            min: finite().reduce(f64::min),
            max: finite().reduce(f64::max),
            mean: (finite_count > 0).then(|| finite().sum::<f64>() / finite_count as f64),
            l2_norm: finite().fold(0.0, |sum, value| sum + value * value).sqrt(),
        })
    }

    /// Whether no element is NaN or infinite.
    pub fn is_finite(&self) -> bool {
        self.nan + self.negative_inf + self.positive_inf == 0
    }
}

impl fmt::Display for TensorStatistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let range = [("min", self.min), ("max", self.max), ("mean", self.mean)];
        let range =
            range.iter().filter_map(|&(name, value)| Some(format!("{name} {:?}", value? as f32)));
        let counts = [
            (self.zero, "zero"),
            (self.nan, "NaN"),
            (self.negative_inf, "-inf"),
            (self.positive_inf, "+inf"),
        ];
        let counts = counts.iter().filter(|(count, _)| *count > 0);
        let parts: Vec<_> =
            range.chain(counts.map(|(count, name)| format!("{count} {name}"))).collect();
        f.write_str(&if parts.is_empty() { "empty".into() } else { parts.join(", ") })
    }
}
