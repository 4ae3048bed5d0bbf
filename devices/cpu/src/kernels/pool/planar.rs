//! Pools over images whose lines are contiguous. The lines under a window are combined into one
//! padded line, and then its neighbouring elements are.

use stepwell_components::kernel::Resize;
use stepwell_components::{Result, elements};
use stepwell_graph::ops::{AxisWindow, Pooling};

use super::{combine, identity};
use crate::InstructionSet;
use crate::kernels::window::taps_on_input;
use crate::parts::for_each_part;
use crate::simd::{Floats, MAX_LANES, Simd, SimdBase, dispatch, for_each_vector, read, write};

/// The lines that are combined before any is read again, by which time their stores are done.
const BATCH: usize = 16;

/// Whether lines are long enough to fill vectors, and not mostly padding.
pub(super) fn suits(line: &AxisWindow) -> bool {
    line.output >= 4 && padded_length(line) <= 2 * line.input + 8 * MAX_LANES
}

/// What whole vectors of outputs read.
fn padded_length(line: &AxisWindow) -> usize {
    let reach = line.output.next_multiple_of(MAX_LANES) * line.stride + line.span();
    reach.max(line.before + line.input).next_multiple_of(MAX_LANES)
}

/// What a mean along one axis divides by at `position`.
#[inline(always)]
fn divisor(pooling: Pooling, window: &AxisWindow, position: usize) -> f32 {
    let padded =
        AxisWindow { input: window.before + window.input + window.after, before: 0, ..*window };
    match pooling {
        Pooling::Max | Pooling::Sum => 1.0,
        Pooling::Mean => taps_on_input(window, position).len() as f32,
        Pooling::PaddedMean => taps_on_input(&padded, position).len() as f32,
    }
}

pub(super) fn launch(
    isa: InstructionSet,
    resize: &mut Resize<'_>,
    pooling: Pooling,
    windows: [AxisWindow; 3],
    nanos: usize,
) -> Result {
    let (line, length) = (windows[2], padded_length(&windows[2]));
    let lines = elements(resize.output(0).shape) / line.output;
    let blocks = resize.split(nanos, lines);
    let share = lines.div_ceil(blocks);
    let room = (BATCH.min(share) + 1) * length;
    resize.workspace::<f32>(blocks * room)?;
    resize.launch(move |io| {
        let (output, workspace) = (io.output::<f32>(), io.workspace::<f32>());
        let parts = output.chunks_mut(share * line.output).zip(workspace.chunks_mut(room));
        let planes = &Planes { input: io.input(0), pooling, windows, length };
        for_each_part(io.stream(), parts.enumerate(), |(block, (output, workspace))| {
            let first = block * share;
            match pooling {
                Pooling::Max => {
                    dispatch!(isa, simd => planes.pool::<_, true>(simd, first, output, workspace))
                }
                _ => {
                    dispatch!(isa, simd => planes.pool::<_, false>(simd, first, output, workspace))
                }
            }
        });
        Ok(())
    })
}

struct Planes<'a> {
    input: &'a [f32],
    pooling: Pooling,
    windows: [AxisWindow; 3],
    /// Of a padded line.
    length: usize,
}

impl Planes<'_> {
    /// Fills whole lines of the output, from number `first` on.
    #[inline(always)]
    fn pool<S: Simd, const MAX: bool>(
        &self,
        simd: S,
        first: usize,
        output: &mut [f32],
        workspace: &mut [f32],
    ) {
        let [depth, height, width] = &self.windows;
        let (scales, lines) = workspace.split_at_mut(self.length);
        for (position, scale) in scales[..if MAX { 0 } else { width.output }].iter_mut().enumerate()
        {
            *scale = divisor(self.pooling, width, position).recip();
        }
        lines.fill(identity(self.pooling));
        let (mut plane, mut z, mut y) = (
            first / height.output / depth.output,
            first / height.output % depth.output,
            first % height.output,
        );
        for batch in output.chunks_mut(BATCH * width.output) {
            let mut divisors = [1.0; BATCH];
            let used = lines.chunks_mut(self.length).take(batch.len() / width.output);
            for (line, count) in used.zip(&mut divisors) {
                self.down::<S, MAX>(simd, [plane, z, y], &mut line[width.before..][..width.input]);
                if !MAX {
                    *count = divisor(self.pooling, depth, z) * divisor(self.pooling, height, y);
                }
                (plane, z, y) = match (z + 1 < depth.output, y + 1 < height.output) {
                    (_, true) => (plane, z, y + 1),
                    (true, _) => (plane, z + 1, 0),
                    _ => (plane + 1, 0, 0),
                };
            }
            let sources = (&*lines, &*scales, &divisors);
            // With constants, the usual windows need no loop.
            match (width.taps, width.stride, width.dilation) {
                (2, 2, 1) => self.across::<S, MAX>(simd, [2, 2, 1], sources, batch),
                (3, 2, 1) => self.across::<S, MAX>(simd, [3, 2, 1], sources, batch),
                (taps, stride, gap) => {
                    self.across::<S, MAX>(simd, [taps, stride, gap], sources, batch)
                }
            }
        }
    }

    /// Combines the lines under the windows of output line `y` in layer `z` of a plane.
    #[inline(always)]
    fn down<S: Simd, const MAX: bool>(&self, simd: S, [plane, z, y]: [usize; 3], line: &mut [f32]) {
        let [depth, height, _] = &self.windows;
        let (layers, rows, width) = (taps_on_input(depth, z), taps_on_input(height, y), line.len());
        if layers.is_empty() || rows.is_empty() {
            return line.fill(identity(self.pooling));
        }
        let top = y * height.stride + rows.start * height.dilation - height.before;
        let gap = height.dilation * width;
        for tap in layers.clone() {
            let layer =
                plane * depth.input + z * depth.stride + tap * depth.dilation - depth.before;
            let source = &self.input[(layer * height.input + top) * width..];
            let is_first = tap == layers.start;
            match rows.len() {
                2 if is_first => combine_rows::<S, MAX>(simd, (source, gap), (2, true), line),
                3 if is_first => combine_rows::<S, MAX>(simd, (source, gap), (3, true), line),
                rows => combine_rows::<S, MAX>(simd, (source, gap), (rows, is_first), line),
            }
        }
    }

    /// Fills lines of results from padded lines, the scale of each column and each line's divisor.
    #[inline(always)]
    fn across<S: Simd, const MAX: bool>(
        &self,
        simd: S,
        [taps, stride, dilation]: [usize; 3],
        (lines, scales, divisors): (&[f32], &[f32], &[f32; BATCH]),
        output: &mut [f32],
    ) {
        let (width, lanes) = (self.windows[2].output, Floats::<S>::LEN);
        for (index, results) in output.chunks_mut(width).enumerate() {
            let scale = divisors[index].recip();
            for_each_vector!(S, width, |at, count| {
                let line = &lines[index * self.length + at * stride..]
                    [..lanes * stride + (taps - 1) * dilation];
                let mut result = spaced(simd, line, stride);
                for tap in 1..taps {
                    result =
                        combine::<S, MAX>(result, spaced(simd, &line[tap * dilation..], stride));
                }
                if !MAX {
                    result *= read(simd, scales, at, lanes) * scale;
                }
                write(simd, result, results, at, count);
            });
        }
    }
}

/// Combines `rows` lines that are `gap` apart into `line`, and with it unless they are the first.
#[inline(always)]
fn combine_rows<S: Simd, const MAX: bool>(
    simd: S,
    (source, gap): (&[f32], usize),
    (rows, is_first): (usize, bool),
    line: &mut [f32],
) {
    for_each_vector!(S, line.len(), |at, count| {
        let mut result = read(simd, source, at, count);
        for row in 1..rows {
            result = combine::<S, MAX>(result, read(simd, source, row * gap + at, count));
        }
        if !is_first {
            result = combine::<S, MAX>(result, read(simd, line, at, count));
        }
        write(simd, result, line, at, count);
    });
}

/// A vector of the elements that are `stride` apart.
#[inline(always)]
fn spaced<S: Simd>(simd: S, line: &[f32], stride: usize) -> Floats<S> {
    let lanes = Floats::<S>::LEN;
    match stride {
        1 => read(simd, line, 0, lanes),
        2 => read(simd, line, 0, lanes).unzip_low(read(simd, line, lanes, lanes)),
        _ => Floats::<S>::from_fn(
            simd,
            #[inline(always)]
            |lane| line[lane * stride],
        ),
    }
}
