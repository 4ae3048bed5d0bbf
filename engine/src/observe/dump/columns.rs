//! The columns of `statistic.csv` that a dump can choose.

use serde::Deserialize;

use crate::Tensor;
use crate::observe::TensorStatistics;

/// A column of `statistic.csv`. The extremes, the mean and the norm leave out the elements
/// that are not finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Statistic {
    /// The greatest element.
    Max,
    /// The least.
    Min,
    /// The mean.
    Avg,
    /// The number of all elements.
    Count,
    /// How many are below zero, which MindSpore heads "Negative Zero Count".
    #[serde(rename = "negative zero count")]
    NegativeCount,
    /// How many are above zero.
    #[serde(rename = "positive zero count")]
    PositiveCount,
    /// How many are NaN.
    #[serde(rename = "nan count")]
    NanCount,
    /// How many are negative infinity.
    #[serde(rename = "negative inf count")]
    NegativeInfCount,
    /// How many are positive infinity.
    #[serde(rename = "positive inf count")]
    PositiveInfCount,
    /// How many are zero.
    #[serde(rename = "zero count")]
    ZeroCount,
    /// The root of the sum of squares.
    L2Norm,
    /// The MD5 digest of all the bytes.
    Md5,
}

impl Statistic {
    /// Every column, in MindSpore's order.
    pub const ALL: [Self; 12] = [
        Self::Max,
        Self::Min,
        Self::Avg,
        Self::Count,
        Self::NegativeCount,
        Self::PositiveCount,
        Self::NanCount,
        Self::NegativeInfCount,
        Self::PositiveInfCount,
        Self::ZeroCount,
        Self::L2Norm,
        Self::Md5,
    ];

    pub(super) fn heading(self) -> &'static str {
        match self {
            Self::Max => "Max Value",
            Self::Min => "Min Value",
            Self::Avg => "Avg Value",
            Self::Count => "Count",
            Self::NegativeCount => "Negative Zero Count",
            Self::PositiveCount => "Positive Zero Count",
            Self::NanCount => "NaN Count",
            Self::NegativeInfCount => "Negative Inf Count",
            Self::PositiveInfCount => "Positive Inf Count",
            Self::ZeroCount => "Zero Count",
            Self::L2Norm => "L2 Value",
            Self::Md5 => "MD5",
        }
    }

    pub(super) fn cell(self, tensor: &Tensor, statistics: &TensorStatistics) -> String {
        let real = |value: Option<f64>| value.map_or("null".into(), |value| format!("{value:?}"));
        match self {
            Self::Max => real(statistics.max),
            Self::Min => real(statistics.min),
            Self::Avg => real(statistics.mean),
            Self::Count => statistics.count.to_string(),
            Self::NegativeCount => statistics.negative.to_string(),
            Self::PositiveCount => statistics.positive.to_string(),
            Self::NanCount => statistics.nan.to_string(),
            Self::NegativeInfCount => statistics.negative_inf.to_string(),
            Self::PositiveInfCount => statistics.positive_inf.to_string(),
            Self::ZeroCount => statistics.zero.to_string(),
            Self::L2Norm => real(Some(statistics.l2_norm)),
            Self::Md5 => format!("{:x}", md5::compute(tensor.bytes())),
        }
    }
}
