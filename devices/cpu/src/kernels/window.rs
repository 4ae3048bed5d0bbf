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

    /// The window of output pixel number `first` of the batch.
    #[inline(always)]
    pub(super) fn window(&self, first: usize) -> Placed<'_> {
        let [depth, height, width] = self.0.map(|window| window.output);
        let position = [first / width / height % depth, first / width % height, first % width];
        let inside = std::array::from_fn(|axis| taps_on_input(&self.0[axis], position[axis]));
        Placed { geometry: self, image: first / width / height / depth, position, inside }
    }
}

/// The taps at output `position` that fall on the input.
#[inline(always)]
pub(super) fn taps_on_input(window: &AxisWindow, position: usize) -> Range<usize> {
    taps_within(window, position, window.before..window.before + window.input)
}

/// The taps at output `position` that fall in `range`, which counts from the start of the padding.
#[inline(always)]
fn taps_within(window: &AxisWindow, position: usize, range: Range<usize>) -> Range<usize> {
    let origin = position * window.stride;
    if origin >= range.start && origin + window.span() <= range.end {
        return 0..window.taps;
    }
    let first_at =
        |bound: usize| bound.saturating_sub(origin).div_ceil(window.dilation).min(window.taps);
    first_at(range.start)..first_at(range.end)
}

/// The window of one output pixel.
pub(super) struct Placed<'a> {
    geometry: &'a Geometry,
    image: usize,
    position: [usize; 3],
    /// The taps of each axis that fall on the input.
    inside: [Range<usize>; 3],
}

impl Placed<'_> {
    /// Moves on by `count` pixels, at most to the start of the next line.
    #[inline(always)]
    pub(super) fn advance(&mut self, mut count: usize) {
        for (axis, window) in self.geometry.0.iter().enumerate().rev() {
            let next = self.position[axis] + count;
            (self.position[axis], count) = if next < window.output { (next, 0) } else { (0, 1) };
            self.inside[axis] = taps_on_input(window, self.position[axis]);
            if count == 0 {
                return;
            }
        }
        self.image += 1;
    }

    /// The distance in the input between two taps of a line.
    #[inline(always)]
    pub(super) fn dilation(&self) -> usize {
        self.geometry.0[2].dilation
    }

    /// Calls `visit(pixel, taps)` for each line of taps on the input, with the pixel of its first.
    /// Pixels count through the batch.
    #[inline(always)]
    pub(super) fn for_each_line(&self, mut visit: impl FnMut(usize, Range<usize>)) {
        let (windows, [layers, lines, columns]) = (&self.geometry.0, self.inside.clone());
        let descend = |axis: usize, (pixel, number): (usize, usize), tap: usize| {
            let window = &windows[axis];
            let coordinate =
                self.position[axis] * window.stride + tap * window.dilation - window.before;
            (pixel * window.input + coordinate, number * window.taps + tap)
        };
        for layer in layers.filter(|_| !columns.is_empty()) {
            let layer = descend(0, (self.image, 0), layer);
            for line in lines.clone() {
                let (pixel, tap) = descend(2, descend(1, layer, line), columns.start);
                visit(pixel, tap..tap + columns.len());
            }
        }
    }

    /// Calls `visit(pixel, tap)` for each tap on the input.
    #[inline(always)]
    pub(super) fn for_each_tap(&self, mut visit: impl FnMut(usize, usize)) {
        self.for_each_line(
            #[inline(always)]
            |pixel, taps| {
                for (index, tap) in taps.enumerate() {
                    visit(pixel + index * self.dilation(), tap);
                }
            },
        );
    }

    /// The distance in the input between the windows of this pixel and the next, if the next
    /// `count` are in one line and have all the taps of its last axis.
    #[inline(always)]
    pub(super) fn shift_over(&self, count: usize) -> Option<usize> {
        let (window, first) = (&self.geometry.0[2], self.position[2]);
        let last = first + count - 1;
        let is_inside = first * window.stride >= window.before
            && last * window.stride + window.span() <= window.before + window.input;
        (is_inside && last < window.output).then_some(window.stride)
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
