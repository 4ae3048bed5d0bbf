//! Copies of one rectangle, in the order and with the instructions that suit its strides.

use std::sync::LazyLock;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::InstructionSet;
use crate::matrix::Matrix;
use crate::nest::Grid;
use crate::simd::bytes::{BLOCK_BYTES, Block, interleave_blocks};
use crate::simd::{Floats, MAX_LANES, Simd, SimdBase, dispatch, read, splat, write};

/// A row with fewer elements than this is short.
const SHORT: usize = 8;

/// The rows that a copy finishes together, so that their cache lines are filled while they stay.
const BAND: usize = 64;

/// Work that is exact, as a copy is, may use the fastest set whichever the kernels were given.
pub(crate) static FASTEST: LazyLock<InstructionSet> = LazyLock::new(InstructionSet::default);

/// Copies `rows` by `columns` elements.
#[inline]
pub(crate) fn copy_rectangle<T: Pod>(
    (source, from): (&[T], Grid),
    (target, to): (&mut [T], Grid),
    rows: usize,
    columns: usize,
) {
    if from.across <= 1 && (columns >= SHORT || rows <= SHORT) {
        return copy_rows((source, from), (target, to), rows, columns);
    }
    rearrange((source, from), (target, to), rows, columns);
}

fn rearrange<T: Pod>(
    (source, from): (&[T], Grid),
    (target, to): (&mut [T], Grid),
    rows: usize,
    columns: usize,
) {
    let transposes = from.down == 1 && from.across > 1 && to.across == 1 && rows >= SHORT;
    if transposes && to.down == columns && matches!(columns, 2..=4 | 8) {
        let target = &mut target[to.first..][..rows * columns];
        dispatch!(FASTEST, _simd => match columns {
            2 => interleave::<T, 2>((source, from), target),
            3 => interleave::<T, 3>((source, from), target),
            4 => interleave::<T, 4>((source, from), target),
            _ => interleave::<T, 8>((source, from), target),
        });
    } else if columns < SHORT && rows > SHORT {
        // Rows this short cost more to start than to copy, so it goes down the columns.
        for top in (0..rows).step_by(BAND) {
            let (from, to) = (from.at(top, 0).transposed(), to.at(top, 0).transposed());
            copy_rows((source, from), (target, to), columns, BAND.min(rows - top));
        }
    } else if transposes && size_of::<T>() == 4 {
        let target =
            &mut Matrix::strided(cast_slice_mut(&mut target[to.first..]), [rows, columns], to.down);
        transpose_floats(*FASTEST, (cast_slice(source), from), target);
    } else if transposes && size_of::<T>() < 4 {
        let side = BLOCK_BYTES / size_of::<T>();
        let (height, width) = (rows - rows % side, columns - columns % side);
        let sides = ((cast_slice(source), from), (cast_slice_mut(target), to));
        dispatch!(FASTEST, simd => transpose_narrow::<_, T>(simd, sides.0, sides.1, height, width));
        copy_rows((source, from.at(0, width)), (target, to.at(0, width)), height, columns - width);
        copy_rows((source, from.at(height, 0)), (target, to.at(height, 0)), rows - height, columns);
    } else {
        let width = if rows >= SHORT && from.across > 4 { BAND } else { BAND * BAND / 4 };
        for left in (0..columns).step_by(width) {
            let (from, to) = (from.at(0, left), to.at(0, left));
            copy_rows((source, from), (target, to), rows, width.min(columns - left));
        }
    }
}

/// Copies `N` contiguous columns to dense rows. The compiler turns the loop into shuffles.
#[inline(always)]
fn interleave<T: Pod, const N: usize>((source, from): (&[T], Grid), target: &mut [T]) {
    let rows = target.as_chunks_mut::<N>().0;
    let mut columns = [&source[..0]; N];
    for (index, column) in columns.iter_mut().enumerate() {
        *column = &source[from.at(0, index).first..][..rows.len()];
    }
    for row in 0..rows.len() {
        for column in 0..N {
            rows[row][column] = columns[column][row];
        }
    }
}

/// Copies every `N`th element, from the first on. The compiler turns the loop into shuffles.
#[inline(always)]
fn pick_every<T: Pod, const N: usize>(source: &[T], target: &mut [T]) {
    let Some((last, others)) = target.split_last_mut() else { return };
    *last = source[others.len() * N];
    for (to, group) in others.iter_mut().zip(source.as_chunks::<N>().0) {
        *to = group[0];
    }
}

/// Fills `target` from contiguous columns, a square of vectors at a time.
pub(crate) fn transpose_floats(
    isa: InstructionSet,
    source: (&[f32], Grid),
    target: &mut Matrix<'_>,
) {
    dispatch!(isa, simd => transpose(simd, source, target));
}

#[inline(always)]
fn transpose<S: Simd>(simd: S, (source, from): (&[f32], Grid), target: &mut Matrix<'_>) {
    let (lanes, rows, columns) = (Floats::<S>::LEN, target.rows(), target.columns());
    for band in (0..rows).step_by(BAND) {
        for strip in (0..columns).step_by(BAND) {
            for top in (band..rows.min(band + BAND)).step_by(lanes) {
                for left in (strip..columns.min(strip + BAND)).step_by(lanes) {
                    let (height, width) = (lanes.min(rows - top), lanes.min(columns - left));
                    let source = (source, from.at(top, left));
                    let square = target.part(top..top + height, left..left + width);
                    // Whole squares get code of their own, with no test for each vector.
                    if [height, width] == [lanes; 2] {
                        transpose_square(simd, source, square, [lanes; 2]);
                    } else {
                        transpose_square(simd, source, square, [height, width]);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn transpose_square<S: Simd>(
    simd: S,
    (source, from): (&[f32], Grid),
    mut target: Matrix<'_>,
    [height, width]: [usize; 2],
) {
    let (lanes, mut square) = (Floats::<S>::LEN, [splat(simd, 0.0); MAX_LANES]);
    for (column, vector) in square[..lanes].iter_mut().enumerate() {
        if column < width {
            *vector = read(simd, source, from.at(0, column).first, height);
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
            write(simd, vector, target.row(row), 0, width);
        }
    }
}

/// The same for elements of 1 or 2 bytes, in whole squares of [`BLOCK_BYTES`] a row.
#[inline(always)]
fn transpose_narrow<S: Simd, T>(
    simd: S,
    (source, from): (&[u8], Grid),
    (target, to): (&mut [u8], Grid),
    rows: usize,
    columns: usize,
) {
    let (size, side) = (size_of::<T>(), BLOCK_BYTES / size_of::<T>());
    for band in (0..rows).step_by(BAND) {
        for left in (0..columns).step_by(side) {
            for top in (band..rows.min(band + BAND)).step_by(side) {
                let mut square = [Block::splat(simd, 0); BLOCK_BYTES];
                for (column, block) in square[..side].iter_mut().enumerate() {
                    let first = from.at(top, left + column).first * size;
                    *block = Block::from_slice(simd, &source[first..][..BLOCK_BYTES]);
                }
                for _ in 0..side.ilog2() {
                    let before = square;
                    for pair in 0..side / 2 {
                        (square[2 * pair], square[2 * pair + 1]) =
                            interleave_blocks(size, before[pair], before[pair + side / 2]);
                    }
                }
                for (row, block) in square[..side].iter().enumerate() {
                    let first = to.at(top + row, left).first * size;
                    block.store_slice(&mut target[first..][..BLOCK_BYTES]);
                }
            }
        }
    }
}

#[inline]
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
            (step @ 2..=4, 1) if columns >= BAND => pick(&source[from.first..], step, target),
            (_, 1) => target
                .iter_mut()
                .enumerate()
                .for_each(|(column, to)| *to = source[from.at(0, column).first]),
            _ => (0..columns)
                .for_each(|column| target[column * to.across] = source[from.at(0, column).first]),
        }
    }
}

fn pick<T: Pod>(source: &[T], step: usize, target: &mut [T]) {
    dispatch!(FASTEST, _simd => match step {
        2 => pick_every::<T, 2>(source, target),
        3 => pick_every::<T, 3>(source, target),
        _ => pick_every::<T, 4>(source, target),
    });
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
            let from = (cast_slice(&source), Grid::dense(rows).transposed());
            transpose_floats(
                isa,
                from,
                &mut Matrix::new(cast_slice_mut(&mut target), rows, columns),
            );
            assert!(
                (0..rows * columns)
                    .all(|index| target[index] == source[index % columns * rows + index / columns])
            );
        }
    }

    #[test]
    fn every_route_copies_the_same_elements() {
        fn check<T: Pod + PartialEq>(value: fn(usize) -> T) {
            let source: Vec<T> = (0..100_000).map(value).collect();
            for (rows, columns) in
                [(2, 1500), (3, 70), (70, 2), (70, 3), (70, 4), (70, 5), (70, 8), (83, 37)]
            {
                for (down, across) in [(1, rows), (1, rows + 3), (3 * columns, 2), (1, 0)] {
                    let (from, mut target) =
                        (Grid { first: 5, down, across }, vec![value(0); rows * columns]);
                    copy_rectangle(
                        (&source, from),
                        (&mut target, Grid::dense(columns)),
                        rows,
                        columns,
                    );
                    let expected = |at: usize| source[from.at(at / columns, at % columns).first];
                    assert!(target.iter().enumerate().all(|(at, found)| *found == expected(at)));
                }
            }
        }
        check(|at| (at % 251) as u8);
        check(|at| at as u16);
        check(|at| at as u32);
        check(|at| at as u64);
    }
}
