//! Operators that slide a window over the axes after batch and channel.

use smallvec::SmallVec;
use stepwell_components::op::{DTypes, Operator, Shapes, TensorInfo, Work};
use stepwell_components::{DType, Result, ensure, error};

use super::rules::{self, arity, exact_shape, float_type, numeric_type, one};

/// No stride, dilation, pad or window may be larger, so that arithmetic on them cannot overflow.
const MAX_ATTRIBUTE: usize = 1 << 24;

/// How the input is padded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Padding {
    /// All starts, then all ends. An empty list means none.
    Explicit(Vec<usize>),
    /// Enough to keep `size / stride` positions, with the odd element at the end.
    SameUpper,
    /// The same, with the odd element at the start.
    SameLower,
}

impl Default for Padding {
    fn default() -> Self {
        Self::Explicit(Vec::new())
    }
}

/// How a window moves. Empty lists mean 1 on every axis.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Window {
    /// The distance between two positions.
    pub strides: Vec<usize>,
    /// The distance between two taps.
    pub dilations: Vec<usize>,
    /// The padding.
    pub padding: Padding,
}

/// A window along one axis, for known sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AxisWindow {
    /// The size of the input.
    pub input: usize,
    /// The size of the output.
    pub output: usize,
    /// The number of taps.
    pub taps: usize,
    /// The distance between two positions.
    pub stride: usize,
    /// The distance between two taps.
    pub dilation: usize,
    /// The padding at the start.
    pub before: usize,
    /// The padding at the end.
    pub after: usize,
}

impl AxisWindow {
    /// Whether each position reads just the input at that position.
    pub fn is_pointwise(&self) -> bool {
        (self.taps, self.stride, self.before, self.output) == (1, 1, 0, self.input)
    }

    /// An axis of size 1 that changes nothing.
    pub const UNIT: Self =
        Self { input: 1, output: 1, taps: 1, stride: 1, dilation: 1, before: 0, after: 0 };

    /// The distance from the first tap to past the last.
    #[inline]
    pub fn span(&self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }
}

type Windows = SmallVec<AxisWindow, 3>;

impl Window {
    /// The windows with explicit padding only, and no output size yet.
    fn spread(&self, input: &[usize], taps: &[usize]) -> Result<Windows> {
        let rank = taps.len();
        rules::rank("an input", input, rank + 2..=rank + 2)?;
        let pads = if let Padding::Explicit(pads) = &self.padding { &pads[..] } else { &[] };
        let valid = |list: &[usize], count, least| {
            (list.is_empty() || list.len() == count)
                && list.iter().all(|value| (least..=MAX_ATTRIBUTE).contains(value))
        };
        let steps = [taps, &self.strides, &self.dilations].iter().all(|list| valid(list, rank, 1));
        ensure!(
            steps && valid(pads, 2 * rank, 0),
            Invalid,
            "{self:?} does not fit a kernel of {taps:?}"
        );
        let count = taps.iter().copied().fold(1, usize::saturating_mul);
        ensure!(
            count <= MAX_ATTRIBUTE,
            Unsupported,
            "a kernel of {taps:?} has over {MAX_ATTRIBUTE} taps"
        );
        let window = |axis: usize| AxisWindow {
            input: input[axis + 2],
            output: 0,
            taps: taps[axis],
            stride: self.strides.get(axis).copied().unwrap_or(1),
            dilation: self.dilations.get(axis).copied().unwrap_or(1),
            before: pads.get(axis).copied().unwrap_or(0),
            after: pads.get(rank + axis).copied().unwrap_or(0),
        };
        Ok((0..rank).map(window).collect())
    }

    fn share_padding(&self, window: &mut AxisWindow, total: usize) {
        window.before =
            if self.padding == Padding::SameUpper { total / 2 } else { total - total / 2 };
        window.after = total - window.before;
    }

    fn resolve(&self, input: &[usize], taps: &[usize], round_up: bool) -> Result<Windows> {
        let mut windows = self.spread(input, taps)?;
        for window in &mut windows {
            if !matches!(self.padding, Padding::Explicit(_)) {
                window.output = window.input.div_ceil(window.stride);
                let reach = window.output.saturating_sub(1) * window.stride + window.span();
                self.share_padding(window, reach.saturating_sub(window.input));
                continue;
            }
            let padded = window.input + window.before + window.after;
            let slack = if round_up { window.stride - 1 } else { 0 };
            let room = (padded + slack).checked_sub(window.span());
            let room = room.ok_or_else(|| {
                error!(Invalid, "a window of {taps:?} does not fit in shape {input:?}")
            })?;
            window.output = room / window.stride + 1;
            // Rounding up never adds a window that starts in the padding at the end.
            if round_up && (window.output - 1) * window.stride >= window.input + window.before {
                window.output -= 1;
            }
        }
        Ok(windows)
    }
}

fn windowed_shape(
    batch: usize,
    channels: usize,
    windows: &Windows,
    outputs: &mut Shapes,
) -> Result {
    outputs.push([batch, channels].into_iter().chain(windows.iter().map(|w| w.output)).collect());
    Ok(())
}

fn conv_dtypes(inputs: &[DType], groups: usize) -> Result<DTypes> {
    arity(inputs, 2..=3)?;
    ensure!((1..=MAX_ATTRIBUTE).contains(&groups), Invalid, "cannot have {groups} groups");
    one(float_type(inputs)?)
}

fn check_bias(inputs: &[TensorInfo<'_>], channels: usize) -> Result {
    inputs.get(2).map_or(Ok(()), |bias| exact_shape("a bias", bias.shape, &[channels]))
}

/// `(input, weights, bias)`: a convolution. The bias may be left out.
#[derive(Clone, Debug, PartialEq)]
pub struct Conv {
    /// How the window moves.
    pub window: Window,
    /// The number of independent groups of channels.
    pub groups: usize,
}

impl Conv {
    /// The window along each spatial axis.
    pub fn resolve(&self, input: &[usize], weights: &[usize]) -> Result<Windows> {
        rules::rank("weights", weights, 3..=usize::MAX)?;
        self.window.resolve(input, &weights[2..], false)
    }
}

impl Operator for Conv {
    fn name(&self) -> &str {
        "Conv"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        conv_dtypes(inputs, self.groups)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (input, weights, groups) = (inputs[0].shape, inputs[1].shape, self.groups);
        let windows = self.resolve(input, weights)?;
        let channels = weights[1].saturating_mul(groups);
        ensure!(input[1] == channels, Invalid, "expected {channels} channels, got shape {input:?}");
        ensure!(
            weights[0] % groups == 0,
            Invalid,
            "weights {weights:?} do not make {groups} groups"
        );
        check_bias(inputs, weights[0])?;
        windowed_shape(input[0], weights[0], &windows, outputs)
    }

    fn work(&self, inputs: &[TensorInfo<'_>], outputs: &[TensorInfo<'_>]) -> Work {
        Work::traffic(self, inputs, outputs)
            .with_sums(outputs[0].shape, inputs[1].shape[1..].iter().product())
    }
}

/// `(input, weights, bias)`: the transpose of a convolution. Its padding crops the output.
#[derive(Clone, Debug, PartialEq)]
pub struct ConvTranspose {
    /// How the window moves over the output.
    pub window: Window,
    /// The number of independent groups of channels.
    pub groups: usize,
    /// Elements added at the end of each spatial axis. Empty means none.
    pub output_padding: Vec<usize>,
    /// The spatial sizes of the output, which then decide the padding. May be empty.
    pub output_shape: Vec<usize>,
}

impl ConvTranspose {
    /// The window along each spatial axis.
    pub fn resolve(&self, input: &[usize], weights: &[usize]) -> Result<Windows> {
        rules::rank("weights", weights, 3..=usize::MAX)?;
        let mut windows = self.window.spread(input, &weights[2..])?;
        let explicit = matches!(self.window.padding, Padding::Explicit(_));
        let sizes = &self.output_shape[self.output_shape.len().saturating_sub(windows.len())..];
        for (axis, window) in windows.iter_mut().enumerate() {
            let extra = self.output_padding.get(axis).copied().unwrap_or(0);
            let reach =
                window.input.checked_sub(1).and_then(|last| last.checked_mul(window.stride));
            let full = reach.and_then(|reach| reach.checked_add(window.span())?.checked_add(extra));
            let same = (!explicit).then(|| window.input.saturating_mul(window.stride));
            let cropped = full.and_then(|full| match sizes.get(axis).copied().or(same) {
                Some(wanted) => {
                    self.window.share_padding(window, full.saturating_sub(wanted));
                    Some(wanted)
                }
                None => full.checked_sub(window.before + window.after),
            });
            window.output =
                cropped.ok_or_else(|| error!(Invalid, "shape {input:?} is too small"))?;
        }
        Ok(windows)
    }
}

impl Operator for ConvTranspose {
    fn name(&self) -> &str {
        "ConvTranspose"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        conv_dtypes(inputs, self.groups)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (input, weights, groups) = (inputs[0].shape, inputs[1].shape, self.groups);
        let windows = self.resolve(input, weights)?;
        ensure!(
            input[1] == weights[0],
            Invalid,
            "expected {} channels, got shape {input:?}",
            weights[0]
        );
        ensure!(
            weights[0] % groups == 0,
            Invalid,
            "weights {weights:?} do not make {groups} groups"
        );
        let channels = weights[1].saturating_mul(groups);
        check_bias(inputs, channels)?;
        windowed_shape(input[0], channels, &windows, outputs)
    }

    fn work(&self, inputs: &[TensorInfo<'_>], outputs: &[TensorInfo<'_>]) -> Work {
        Work::traffic(self, inputs, outputs)
            .with_sums(inputs[0].shape, inputs[1].shape[1..].iter().product())
    }
}

/// What [`Pool`] computes over a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// The largest element. Padding does not count.
    Max,
    /// The mean of the elements. Padding does not count.
    Mean,
    /// The mean, with padding counted as zeros.
    PaddedMean,
    /// The sum of the elements.
    Sum,
}

/// Combines each window of each channel.
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// How.
    pub pooling: Pooling,
    /// The number of taps on each axis.
    pub taps: Vec<usize>,
    /// How the window moves.
    pub window: Window,
    /// Whether a last window that only partly fits is kept.
    pub round_up: bool,
}

impl Pool {
    /// The window along each spatial axis.
    pub fn resolve(&self, input: &[usize]) -> Result<Windows> {
        self.window.resolve(input, &self.taps, self.round_up)
    }
}

impl Operator for Pool {
    fn name(&self) -> &str {
        match self.pooling {
            Pooling::Max => "MaxPool",
            Pooling::Mean | Pooling::PaddedMean => "AveragePool",
            Pooling::Sum => "SumPool",
        }
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        one(numeric_type(inputs)?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let input = inputs[0].shape;
        let windows = self.resolve(input)?;
        windowed_shape(input[0], input[1], &windows, outputs)
    }
}

/// Where the first of the largest elements of each window is, as an index into the whole input.
#[derive(Clone, Debug, PartialEq)]
pub struct ArgMaxPool {
    /// The windows.
    pub pool: Pool,
    /// Whether the spatial axes are counted with the first varying fastest.
    pub column_major: bool,
}

impl Operator for ArgMaxPool {
    fn name(&self) -> &str {
        "ArgMaxPool"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        self.pool.dtypes(inputs).and(one(DType::I64))
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        self.pool.infer(inputs, outputs)
    }
}
