//! The geometry that convolutions and pools share. Images are channels-last, and have up to
//! three spatial axes.

use std::ops::Range;

use stepwell_components::kernel::Resize;
use stepwell_components::{Layout, Result, ensure};
use stepwell_graph::ops::AxisWindow;

use crate::nest::channels_last;

/// The windows along depth, height and width.
#[derive(Clone, Copy)]
pub(super) struct Geometry(pub [AxisWindow; 3]);

impl Geometry {
    /// Axes that are not there become leading ones of size 1.
    pub(super) fn new(windows: &[AxisWindow]) -> Result<Self> {
        ensure!(
            windows.len() <= 3,
            Unsupported,
            "windows have at most 3 axes, not {}",
            windows.len()
        );
        let mut all = [AxisWindow::UNIT; 3];
        all[3 - windows.len()..].copy_from_slice(windows);
        Ok(Self(all))
    }

    /// The same windows with input and output exchanged, as a transposed convolution has them.
    pub(super) fn reversed(self) -> Self {
        Self(self.0.map(|window| AxisWindow {
            input: window.output,
            output: window.input,
            ..window
        }))
    }

    pub(super) fn taps(&self) -> usize {
        self.0.iter().map(|window| window.taps).product()
    }

    pub(super) fn output_pixels(&self) -> usize {
        self.0.iter().map(|window| window.output).product()
    }

    /// The window of each output pixel, from number `first` of the batch on.
    #[inline(always)]
    pub(super) fn windows_from(&self, first: usize) -> impl Iterator<Item = Placed<'_>> {
        let [depth, height, width] = self.0.map(|window| window.output);
        let mut at = [
            first / width / height / depth,
            first / width / height % depth,
            first / width % height,
            first % width,
        ];
        std::iter::repeat_with(move || {
            let placed = Placed { geometry: self, image: at[0], position: [at[1], at[2], at[3]] };
            let mut axis = 3;
            at[axis] += 1;
            while axis > 0 && at[axis] == self.0[axis - 1].output {
                (at[axis], axis) = (0, axis - 1);
                at[axis] += 1;
            }
            placed
        })
    }
}

/// The taps at output `position` that fall in `range`, which counts from the start of the padding.
#[inline(always)]
pub(super) fn taps_within(
    window: &AxisWindow,
    position: usize,
    range: Range<usize>,
) -> Range<usize> {
    let origin = position * window.stride;
    if origin >= range.start && origin + window.span() <= range.end {
        return 0..window.taps;
    }
    let first_at =
        |bound: usize| bound.saturating_sub(origin).div_ceil(window.dilation).min(window.taps);
    first_at(range.start)..first_at(range.end)
}

/// The window of one output pixel.
#[derive(Clone, Copy)]
pub(super) struct Placed<'a> {
    geometry: &'a Geometry,
    image: usize,
    position: [usize; 3],
}

impl Placed<'_> {
    /// Calls `visit(pixel, tap)` for each tap that falls on the input. Pixels count through the batch.
    #[inline(always)]
    pub(super) fn for_each_tap(&self, mut visit: impl FnMut(usize, usize)) {
        let (windows, position) = (&self.geometry.0, self.position);
        let inside = |axis: usize| {
            let window = &windows[axis];
            taps_within(window, position[axis], window.before..window.before + window.input)
        };
        let advance = |axis: usize, (pixel, number): (usize, usize), tap: usize| {
            let window = &windows[axis];
            let coordinate = position[axis] * window.stride + tap * window.dilation - window.before;
            (pixel * window.input + coordinate, number * window.taps + tap)
        };
        let (layers, lines, columns) = (inside(0), inside(1), inside(2));
        for layer in layers {
            let layer = advance(0, (self.image, 0), layer);
            for line in lines.clone() {
                let line = advance(1, layer, line);
                for column in columns.clone() {
                    let (pixel, tap) = advance(2, line, column);
                    visit(pixel, tap);
                }
            }
        }
    }

    /// The number of taps on the input, or on the input and its padding.
    #[inline(always)]
    pub(super) fn count(&self, with_padding: bool) -> usize {
        let count = |(window, position): (&AxisWindow, usize)| {
            let end = window.before + window.input;
            taps_within(
                window,
                position,
                if with_padding { 0..end + window.after } else { window.before..end },
            )
            .len()
        };
        self.geometry.0.iter().zip(self.position).map(count).product()
    }
}

/// Takes input 0 packed, with its channels innermost.
pub(super) fn require_channels_last(resize: &mut Resize<'_>) {
    let shape = resize.input(0).shape;
    resize.require(0, Layout::packed(shape, &channels_last(shape.len())));
}
