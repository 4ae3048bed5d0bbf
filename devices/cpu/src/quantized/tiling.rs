//! How a quantised product is cut into bands of rows and panels of columns, and shared out.
#![expect(unsafe_code, reason = "threads write interleaved parts of one result")]

use std::ops::Range;

use stepwell_components::device::Stream;
use stepwell_components::kernel::Resize;

use crate::matrix::{Matrix, share};
use crate::product::share_parts;

/// The most rows in a band.
pub(super) const BAND_ROWS: usize = 192;

/// The most bytes of the left operand in a band. They stay in the second-level cache while every
/// panel goes by.
const BAND_BYTES: usize = 256 << 10;

/// No band is thinner, unless there is only one. Each reads the whole right operand again.
const LEAST_ROWS: usize = 24;

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// The columns in a panel.
    width: usize,
    bands: usize,
    blocks: usize,
}

impl Tiling {
    /// For a result of `rows` by `columns` that takes `nanos`. A row of the left operand has
    /// `row_bytes`.
    pub(super) fn new(
        resize: &mut Resize<'_>,
        (rows, columns, width): (usize, usize, usize),
        row_bytes: usize,
        nanos: usize,
    ) -> Self {
        let (panels, most) = (columns.div_ceil(width), rows / LEAST_ROWS);
        let bands = rows.div_ceil((BAND_BYTES / row_bytes.max(1)).clamp(2 * LEAST_ROWS, BAND_ROWS));
        let (bands, blocks) = share_parts(resize, nanos, (rows, bands..=most.max(bands)), panels);
        Self { width, bands, blocks }
    }

    /// The number of shares that a workspace needs.
    pub(super) fn workers(&self, resize: &Resize<'_>) -> usize {
        resize.workers(self.blocks)
    }

    /// Calls `work(state, rows, columns, part, scratch)` for each part of `result`, where `state`
    /// is what `enter` made of those rows, and `scratch` is the worker's share of `workspace`.
    pub(super) fn run<T, B>(
        &self,
        stream: &dyn Stream,
        (result, workspace): (&mut Matrix<'_, T>, &mut [f32]),
        enter: impl Fn(Range<usize>) -> B + Sync,
        work: impl Fn(&B, Range<usize>, Range<usize>, Matrix<'_, T>, &mut [f32]) + Sync,
    ) where
        T: Send,
    {
        let (result, panels) = (&*result, result.columns().div_ceil(self.width));
        stream.for_each_block(self.blocks, workspace, |block, scratch| {
            let own = share(self.bands * panels, self.blocks, block);
            for band in own.start / panels..own.end.div_ceil(panels) {
                let rows = share(result.rows(), self.bands, band);
                let state = enter(rows.clone());
                for part in own.start.max(band * panels)..own.end.min((band + 1) * panels) {
                    let first = part % panels * self.width;
                    let columns = first..result.columns().min(first + self.width);
                    // SAFETY: each pair of a band and a panel is one part, which one block has.
                    let part = unsafe { result.shared_part(rows.clone(), columns.clone()) };
                    work(&state, rows.clone(), columns, part, scratch);
                }
            }
        });
    }
}

/// Cuts `rows` into the fewest runs of at most `most`, which differ by at most one.
#[inline(always)]
pub(super) fn even_runs(rows: usize, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let count = rows.div_ceil(most);
    let (each, extra) = (rows / count.max(1), rows % count.max(1));
    let start = move |index: usize| index * each + index.min(extra);
    (0..count).map(move |index| start(index)..start(index + 1))
}
