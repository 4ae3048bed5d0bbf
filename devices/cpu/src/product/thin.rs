//! A product with so few columns that its vectors run along the depth, as in the last layer of a
//! vocoder or of a segmentation network.

use stepwell_components::device::Stream;
use stepwell_components::kernel::Resize;

use super::{Run, Runs, Start, find_starts, into_passes};
use crate::InstructionSet;
use crate::head::Tail;
use crate::matrix::{Matrix, share};
use crate::nest::Nest;
use crate::simd::{Simd, SimdBase, SimdFloat, dispatch, for_each_vector, read, splat};

/// The rows that are summed together, which hides the latency of each sum.
const TILE_ROWS: usize = 4;

/// The rows that are computed before the tail takes them.
const BATCH_ROWS: usize = 128;

/// Whether a matrix of this depth and these columns is best multiplied so.
pub(super) fn suits(isa: InstructionSet, depth: usize, columns: usize) -> bool {
    (1..=isa.lanes() / 4).contains(&columns) && depth >= 16 * columns
}

/// Such a product of known sizes. Its right operand has each column contiguous.
pub(super) struct ThinProduct {
    isa: InstructionSet,
    depth: usize,
    starts: Nest,
    runs: Runs,
    nanos: usize,
    blocks: usize,
}

impl ThinProduct {
    pub(super) fn new(
        isa: InstructionSet,
        [depth, columns]: [usize; 2],
        starts: Nest,
        runs: &[Run],
    ) -> Self {
        let runs = into_passes(runs.iter().copied(), usize::MAX).remove(0);
        let nanos = (starts.rows() * starts.columns()).saturating_mul(columns * (depth / 64 + 2));
        Self { isa, depth, starts, runs, nanos, blocks: 1 }
    }

    pub(super) fn threaded(self, resize: &mut Resize<'_>, repeats: usize) -> Self {
        resize.report(self.nanos.saturating_mul(repeats));
        Self {
            blocks: resize.split(self.nanos, self.starts.rows() * self.starts.columns()),
            ..self
        }
    }

    /// As [`Product::run`](super::Product::run).
    #[expect(unsafe_code, reason = "threads write the rows of one result")]
    pub(super) fn run(
        &self,
        stream: &dyn Stream,
        operands: (&[f32], &[f32], Start<'_>),
        result: Matrix<'_>,
        (tail, origin): (&Tail<'_>, (usize, usize)),
    ) {
        stream.for_each_block::<()>(self.blocks, &mut [], |block, _| {
            let own = share(result.rows(), self.blocks, block);
            for top in own.clone().step_by(BATCH_ROWS) {
                let rows = top..own.end.min(top + BATCH_ROWS);
                let starts = &mut [0; BATCH_ROWS][..rows.len()];
                find_starts(&self.starts, rows.clone(), starts);
                // SAFETY: each row is in one block.
                let mut part = unsafe { result.shared_part(rows, 0..result.columns()) };
                let (starts, target) = (&*starts, &mut part);
                dispatch!(self.isa, simd => self.multiply(simd, operands, starts, target));
                tail.apply(origin.0 + top, origin.1, &mut part);
            }
        });
    }

    #[inline(always)]
    fn multiply<S: Simd>(
        &self,
        simd: S,
        (left, right, start): (&[f32], &[f32], Start<'_>),
        starts: &[usize],
        result: &mut Matrix<'_>,
    ) {
        for (top, starts) in (0..).step_by(TILE_ROWS).zip(starts.chunks(TILE_ROWS)) {
            for (column, weights) in right.chunks(self.depth).take(result.columns()).enumerate() {
                let mut sums = [splat(simd, 0.0); TILE_ROWS];
                for run in &self.runs {
                    let weights = &weights[run.depth..][..run.length];
                    // A short tile repeats its last row.
                    let rows: [_; TILE_ROWS] = std::array::from_fn(|row| {
                        &left[starts[row.min(starts.len() - 1)] + run.offset..][..run.length]
                    });
                    for_each_vector!(S, run.length, |at, count| {
                        let weight = read(simd, weights, at, count);
                        for (sum, row) in sums.iter_mut().zip(rows) {
                            *sum = read(simd, row, at, count).mul_add(weight, *sum);
                        }
                    });
                }
                for (row, sum) in (top..top + starts.len()).zip(sums) {
                    let value = &mut result.row(row)[column];
                    *value = sum.reduce_sum()
                        + match start {
                            Start::Zero => 0.0,
                            Start::Bias(bias) => bias[column],
                            Start::Existing => *value,
                        };
                }
            }
        }
    }
}
