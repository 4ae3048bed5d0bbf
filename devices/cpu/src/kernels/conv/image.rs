//! The input of a convolution as its product reads it: in place, or copied with its padding.

use std::ops::Range;

use stepwell_components::device::Stream;
use stepwell_components::kernel::Resize;
use stepwell_components::{DType, Dims, Layout, Result, byte_size, elements};
use stepwell_graph::ops::AxisWindow;

use crate::copy::copy_rectangle;
use crate::kernels::window::taps_on_input;
use crate::nest::{Grid, Nest, channels_last, in_order};
use crate::product::Run;

/// The taps along one axis that reach the input from some position. The others add only zeros.
fn live_taps(window: &AxisWindow) -> Range<usize> {
    let first = taps_on_input(window, window.output - 1).start;
    first..taps_on_input(window, 0).end.max(first)
}

pub(crate) struct Image {
    strides: Dims,
    /// The padding that is left out at the start of each spatial axis, since no live tap reads it.
    skipped: Dims,
    padding: Option<Padding>,
}

/// A channels-last copy of the input, within zeros.
struct Padding {
    /// The shape and the strides of the input.
    input: (Dims, Dims),
    shape: Dims,
    /// The zeros at the start of each axis.
    lead: Dims,
    blocks: usize,
}

impl Image {
    /// Input 0, which lies with the strides `from`.
    pub(crate) fn new(resize: &mut Resize<'_>, from: Dims, windows: &[AxisWindow]) -> Result<Self> {
        let input = Dims::from(resize.input(0).shape);
        let (mut shape, mut lead, mut skipped) = (input.clone(), Dims::from([0; 2]), Dims::new());
        for (size, window) in shape[2..].iter_mut().zip(windows) {
            let taps = live_taps(window);
            let skip = (taps.start * window.dilation).min(window.before);
            let reach = (window.output - 1) * window.stride
                + taps.end.saturating_sub(1) * window.dilation
                + 1;
            *size = reach.max(window.before + window.input) - skip;
            lead.push(window.before - skip);
            skipped.push(skip);
        }
        if shape == input && (shape[1] == 1 || from[1] == 1) {
            return Ok(Self { strides: from, skipped, padding: None });
        }
        let length = byte_size(DType::F32, &shape)? / size_of::<f32>();
        let strides = Layout::packed(&shape, &channels_last(shape.len())).strides(&shape);
        let blocks = resize.split(length / 8, length / shape[1].max(1));
        let padding = Padding { input: (input, from), shape, lead, blocks };
        Ok(Self { strides, skipped, padding: Some(padding) })
    }

    /// The floats of workspace that [`get`](Self::get) takes.
    pub(crate) fn workspace(&self) -> usize {
        self.padding.as_ref().map_or(0, |padding| elements(&padding.shape))
    }

    /// Where the window of each output pixel of `images` starts.
    pub(crate) fn starts(&self, images: usize, windows: &[AxisWindow]) -> Nest {
        let sizes: Dims =
            [images].into_iter().chain(windows.iter().map(|window| window.output)).collect();
        let steps =
            windows.iter().zip(&self.strides[2..]).map(|(window, stride)| window.stride * stride);
        let strides = [self.strides[0]].into_iter().chain(steps).collect();
        Nest::new(&sizes, &in_order(sizes.len()), &[strides])
    }

    /// One run of `channels` for each live tap.
    pub(crate) fn runs(&self, windows: &[AxisWindow], channels: usize) -> Vec<Run> {
        let mut runs = vec![Run { offset: 0, depth: 0, length: channels }];
        for ((window, stride), skipped) in windows.iter().zip(&self.strides[2..]).zip(&self.skipped)
        {
            let spread = |run: Run| {
                live_taps(window).map(move |tap| Run {
                    offset: run.offset + (tap * window.dilation - skipped) * stride,
                    depth: run.depth * window.taps + tap * channels,
                    length: channels,
                })
            };
            runs = runs.into_iter().flat_map(spread).collect();
        }
        runs
    }

    pub(crate) fn get<'a>(
        &self,
        stream: &dyn Stream,
        input: &'a [f32],
        workspace: &'a mut [f32],
    ) -> &'a [f32] {
        let Some(padding) = &self.padding else { return input };
        let (copy, channels) = (&mut workspace[..self.workspace()], padding.shape[1]);
        let width = padding.shape[padding.shape.len() - 1];
        stream.for_each_run(padding.blocks, copy, channels, |first, mut pixels| {
            let (mut line, mut left) = (first / width, first % width);
            while !pixels.is_empty() {
                let length = pixels.len().min((width - left) * channels);
                padding.fill(input, (line, left), pixels.split_off_mut(..length).expect("it fits"));
                (line, left) = (line + 1, 0);
            }
        });
        copy
    }
}

impl Padding {
    /// Fills the `pixels` of line number `line` of the copy, from number `left` on.
    fn fill(&self, input: &[f32], (mut line, left): (usize, usize), pixels: &mut [f32]) {
        let ((sizes, strides), last) = (&self.input, self.shape.len() - 1);
        let mut first = 0;
        for axis in (2..last).rev().chain([0]) {
            let position = (line % self.shape[axis]).wrapping_sub(self.lead[axis]);
            if position >= sizes[axis] {
                return pixels.fill(0.0);
            }
            (first, line) = (first + position * strides[axis], line / self.shape[axis]);
        }
        let (channels, lead) = (sizes[1], self.lead[last]);
        let [start, end] =
            [lead, lead + sizes[last]].map(|x| x.saturating_sub(left).min(pixels.len() / channels));
        pixels[..start * channels].fill(0.0);
        pixels[end * channels..].fill(0.0);
        if start < end {
            let from =
                Grid { first, down: strides[last], across: strides[1] }.at(left + start - lead, 0);
            let to = &mut pixels[start * channels..end * channels];
            if from.down == channels && (from.across == 1 || channels == 1) {
                to.copy_from_slice(&input[from.first..][..to.len()]);
            } else {
                copy_rectangle((input, from), (to, Grid::dense(channels)), end - start, channels);
            }
        }
    }
}
