//! Copies between strided layouts.

use std::ops::Range;
use std::sync::LazyLock;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use stepwell_components::kernel::Resize;
use stepwell_components::task::Io;
use stepwell_components::{Dims, Layout, Result, elements};

use crate::InstructionSet;
use crate::nest::{Grid, Nest};
use crate::simd::{Floats, MAX_LANES, Simd, SimdBase, dispatch, read, splat, write};

/// Evaluates `$body` with `$T` naming the unsigned integer of `$size` bytes.
macro_rules! with_size {
    ($size:expr, $T:ident => $body:expr) => {
        match $size {
            1 => {
                type $T = u8;
                $body
            }
            2 => {
                type $T = u16;
                $body
            }
            4 => {
                type $T = u32;
                $body
            }
            _ => {
                type $T = u64;
                $body
            }
        }
    };
}
pub(crate) use with_size;

/// A row with fewer elements than this is short.
const SHORT: usize = 8;

/// The rows that a copy finishes together, so that their cache lines are filled while they stay.
const BAND: usize = 64;

/// The least that a block copies, in elements.
const GRAIN: usize = 16;

/// One side of a copy: the offset of its first element, and its strides.
pub(crate) struct Side(pub usize, pub Dims);

/// A copy of one box of elements.
#[derive(Clone, Debug)]
pub(crate) struct BoxCopy {
    nest: Nest,
    from: usize,
    to: usize,
    count: usize,
}

impl BoxCopy {
    /// It walks in the order of the target, whose strides must not be negative.
    pub(crate) fn new(shape: &[usize], from: Side, to: Side) -> Self {
        let order = Layout::strided(shape, &to.1).order(shape);
        let nest = Nest::new(shape, &order, &[from.1, to.1]);
        Self { nest, from: from.0, to: to.0, count: elements(shape) }
    }

    /// The estimated time for elements of `size` bytes.
    pub(crate) fn nanos(&self, size: usize) -> usize {
        if self.nest.column_stride(0) <= 1 { self.count * size / 32 } else { self.count / 2 }
    }

    pub(crate) fn run<T: Pod>(&self, source: &[T], target: &mut [T]) {
        self.run_part(source, target, 0..self.count, 0);
    }

    /// Copies some of the elements, to a `target` that lacks its first `skipped`.
    fn run_part<T: Pod>(&self, source: &[T], target: &mut [T], part: Range<usize>, skipped: usize) {
        self.nest.for_each_patch(part, |first, rows, columns| {
            let (mut from, mut to) = (self.nest.grid(0, first), self.nest.grid(1, first));
            (from.first, to.first) =
                (from.first.wrapping_add(self.from), to.first + self.to - skipped);
            copy_rectangle((source, from), (target, to), rows, columns);
        });
    }
}

/// Copies `rows` by `columns` elements, in the order that suits their strides.
pub(crate) fn copy_rectangle<T: Pod>(
    (source, from): (&[T], Grid),
    (target, to): (&mut [T], Grid),
    rows: usize,
    columns: usize,
) {
    if columns < SHORT && rows > SHORT {
        // Rows this short cost more to start than to copy, so it goes down the columns.
        for top in (0..rows).step_by(BAND) {
            let (from, to) = (from.at(top, 0).transposed(), to.at(top, 0).transposed());
            copy_rows((source, from), (target, to), columns, BAND.min(rows - top));
        }
    } else if from.down == 1
        && from.across > 1
        && to.across == 1
        && rows >= SHORT
        && size_of::<T>() == 4
    {
        // A copy is exact, so it may use the fastest set whichever the kernels were given.
        static FASTEST: LazyLock<InstructionSet> = LazyLock::new(InstructionSet::default);
        let (source, target) = ((cast_slice(source), from), (cast_slice_mut(target), to));
        dispatch!(FASTEST, simd => transpose(simd, source, target, rows, columns));
    } else {
        let width = if from.across > 1 && rows >= SHORT { BAND } else { columns.max(1) };
        for left in (0..columns).step_by(width) {
            copy_rows(
                (source, from.at(0, left)),
                (target, to.at(0, left)),
                rows,
                width.min(columns - left),
            );
        }
    }
}

/// Copies from contiguous columns to contiguous rows, a square of vectors at a time.
#[inline(always)]
fn transpose<S: Simd>(
    simd: S,
    (source, from): (&[f32], Grid),
    (target, to): (&mut [f32], Grid),
    rows: usize,
    columns: usize,
) {
    let lanes = Floats::<S>::LEN;
    for band in (0..rows).step_by(BAND) {
        for left in (0..columns).step_by(lanes) {
            for top in (band..rows.min(band + BAND)).step_by(lanes) {
                let (height, width) = (lanes.min(rows - top), lanes.min(columns - left));
                let mut square = [splat(simd, 0.0); MAX_LANES];
                for (column, vector) in square[..lanes].iter_mut().enumerate() {
                    if column < width {
                        *vector = read(simd, source, from.at(top, left + column).first, height);
                    }
                }
                // Each round moves one bit of an element's place from its lane to its vector.
                for _ in 0..lanes.ilog2() {
                    let before = square;
                    for pair in 0..lanes / 2 {
                        (square[2 * pair], square[2 * pair + 1]) =
                            before[pair].interleave(before[pair + lanes / 2]);
                    }
                }
                for (row, &vector) in square[..lanes].iter().enumerate() {
                    if row < height {
                        write(simd, vector, target, to.at(top + row, left).first, width);
                    }
                }
            }
        }
    }
}

fn copy_rows<T: Pod>(
    (source, from): (&[T], Grid),
    (target, to): (&mut [T], Grid),
    rows: usize,
    columns: usize,
) {
    for row in (0..rows).filter(|_| columns > 0) {
        let (from, target) =
            (from.at(row, 0), &mut target[to.at(row, 0).first..][..(columns - 1) * to.across + 1]);
        match (from.across, to.across) {
            (1, 1) => target.copy_from_slice(&source[from.first..][..columns]),
            (0, 1) => target.fill(source[from.first]),
            (_, 1) => target
                .iter_mut()
                .enumerate()
                .for_each(|(column, to)| *to = source[from.at(0, column).first]),
            _ => (0..columns)
                .for_each(|column| target[column * to.across] = source[from.at(0, column).first]),
        }
    }
}

/// Sets a task that reads input 0 as `shape` from `from`, and writes it to output 0 in `layout`,
/// which has no gaps.
pub(crate) fn launch_copy(
    resize: &mut Resize<'_>,
    shape: &[usize],
    from: Side,
    layout: &Layout,
) -> Result {
    let size = resize.accept(0).dtype.size();
    let copy = BoxCopy::new(shape, from, Side(0, layout.strides(shape)));
    let blocks = resize.split(copy.nanos(size), copy.count / GRAIN);
    let unit = if copy.nest.rows() >= blocks { copy.nest.columns() } else { GRAIN };
    resize.launch(move |io| {
        with_size!(size, T => {
            let (source, target) = (io.input::<T>(0), io.output::<T>());
            io.stream().for_each_run(blocks, target, unit, |first, run| {
                let (first, count) = (first * unit, run.len());
                copy.run_part(source, run, first..first + count, first);
            });
        });
        Ok(())
    })
}

/// The kernel of `Export`: it copies input 0 to the layout of output 0.
pub(crate) fn relayout(resize: &mut Resize<'_>) -> Result {
    let (input, layout) = (resize.accept(0), resize.output(0).layout);
    if input.layout != layout {
        return launch_copy(resize, input.shape, Side(0, input.strides()), layout);
    }
    resize.is_plain_copy();
    resize.launch(|io: &mut Io<'_>| {
        io.output::<u8>().copy_from_slice(io.input(0));
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_transposes_any_bits() {
        let (rows, columns) = (83, 37);
        // These are signalling NaNs, which arithmetic would change.
        let source: Vec<u32> =
            (0..rows * columns).map(|index| 0x7F80_0001 + index as u32).collect();
        for isa in InstructionSet::available() {
            let mut target = vec![0u32; rows * columns];
            let (from, to) = (
                (cast_slice(&source), Grid::dense(rows).transposed()),
                (cast_slice_mut(&mut target), Grid::dense(columns)),
            );
            dispatch!(isa, simd => transpose(simd, from, to, rows, columns));
            assert!(
                (0..rows * columns)
                    .all(|index| target[index] == source[index % columns * rows + index / columns])
            );
        }
    }
}
