//! Loop nests over several strided operands, with the axes that can be merged merged.

use std::ops::Range;

use smallvec::SmallVec;
use stepwell_components::op::TensorInfo;
use stepwell_components::{Dims, elements};

/// Where the elements of a rectangle are.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// The offset of the first.
    pub first: usize,
    /// The distance between two rows.
    pub down: usize,
    /// The distance between two columns.
    pub across: usize,
}

impl Grid {
    /// Rows of `columns` elements that follow each other.
    #[inline]
    pub fn dense(columns: usize) -> Self {
        Self { first: 0, down: columns, across: 1 }
    }

    /// The same grid from this row and column on.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        let offset = row.wrapping_mul(self.down).wrapping_add(column.wrapping_mul(self.across));
        Self { first: self.first.wrapping_add(offset), ..self }
    }

    /// The same elements, with rows and columns swapped.
    #[inline]
    pub fn transposed(self) -> Self {
        Self { down: self.across, across: self.down, ..self }
    }
}

/// A walk over a shape as planes of rows of columns.
///
/// Strides are in elements. Arithmetic on them wraps, so a negative one is its two's complement.
#[derive(Clone, Debug)]
pub struct Nest {
    /// Outermost first. There are at least two.
    sizes: Dims,
    strides: SmallVec<Dims, 3>,
}

impl Nest {
    /// Walks the axes of `shape` that `order` lists, outermost first.
    #[inline]
    pub fn new(shape: &[usize], order: &[usize], operands: &[Dims]) -> Self {
        let mut nest =
            Self { sizes: Dims::new(), strides: operands.iter().map(|_| Dims::new()).collect() };
        for &axis in order.iter().filter(|&&axis| shape[axis] != 1) {
            let size = shape[axis];
            let continues = |(merged, strides): (&Dims, &Dims)| {
                merged.last() == Some(&strides[axis].wrapping_mul(size))
            };
            let merges = !nest.sizes.is_empty() && nest.strides.iter().zip(operands).all(continues);
            let outer = if merges { nest.sizes.pop().unwrap_or(1) } else { 1 };
            nest.sizes.push(outer * size);
            for (merged, strides) in nest.strides.iter_mut().zip(operands) {
                merged.truncate(nest.sizes.len() - 1);
                merged.push(strides[axis]);
            }
        }
        while nest.sizes.len() < 2 {
            nest.sizes.insert(0, 1);
            nest.strides.iter_mut().for_each(|strides| strides.insert(0, 0));
        }
        nest
    }

    /// The size of each merged axis and its stride in `operand`, outermost first.
    #[inline]
    pub fn axes(&self, operand: usize) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.sizes.iter().copied().zip(self.strides[operand].iter().copied())
    }

    /// The length of a row.
    #[inline]
    pub fn columns(&self) -> usize {
        self.sizes[self.sizes.len() - 1]
    }

    /// The rows of all planes together.
    #[inline]
    pub fn rows(&self) -> usize {
        self.sizes[..self.sizes.len() - 1].iter().product()
    }

    /// The distance between two elements of a row of `operand`.
    #[inline]
    pub fn column_stride(&self, operand: usize) -> usize {
        self.strides[operand][self.sizes.len() - 1]
    }

    /// The distance between two rows of a plane of `operand`.
    #[inline]
    pub fn row_stride(&self, operand: usize) -> usize {
        self.strides[operand][self.sizes.len() - 2]
    }

    /// The stride of `operand`, if the whole walk is one row.
    #[inline]
    pub fn as_line(&self, operand: usize) -> Option<usize> {
        (self.rows() == 1).then(|| self.column_stride(operand))
    }

    /// Where row number `row` of `operand` starts.
    #[inline]
    pub fn row_offset(&self, operand: usize, mut row: usize) -> usize {
        let (sizes, strides) = (&self.sizes[..self.sizes.len() - 1], &self.strides[operand]);
        let mut offset = 0usize;
        for axis in (1..sizes.len()).rev() {
            offset = offset.wrapping_add((row % sizes[axis]).wrapping_mul(strides[axis]));
            row /= sizes[axis];
        }
        offset.wrapping_add(row.wrapping_mul(strides[0]))
    }

    /// Where element number `index` of `operand` is.
    #[inline]
    pub fn offset(&self, operand: usize, index: usize) -> usize {
        let (row, column) = (index / self.columns(), index % self.columns());
        self.row_offset(operand, row).wrapping_add(column.wrapping_mul(self.column_stride(operand)))
    }

    /// The plane of `operand`, from element number `index` on.
    #[inline]
    pub fn grid(&self, operand: usize, index: usize) -> Grid {
        Grid {
            first: self.offset(operand, index),
            down: self.row_stride(operand),
            across: self.column_stride(operand),
        }
    }

    /// Calls `visit(grids, rows, columns)` for each plane of the first two operands, which start
    /// at `firsts`. Unlike [`for_each_patch`](Self::for_each_patch), it never divides.
    #[inline]
    pub fn for_each_plane(
        &self,
        mut firsts: [usize; 2],
        mut visit: impl FnMut([Grid; 2], usize, usize),
    ) {
        let (outer, strides) = (self.sizes.len() - 2, [&self.strides[0][..], &self.strides[1][..]]);
        // No more axes of 2 or more can make a size.
        let mut position = [0; usize::BITS as usize];
        'planes: while !self.sizes.contains(&0) {
            let grid = |at: usize| Grid {
                first: firsts[at],
                down: strides[at][outer],
                across: strides[at][outer + 1],
            };
            visit([grid(0), grid(1)], self.sizes[outer], self.sizes[outer + 1]);
            for axis in (0..outer).rev() {
                let next =
                    if position[axis] + 1 < self.sizes[axis] { position[axis] + 1 } else { 0 };
                let moved = next.wrapping_sub(std::mem::replace(&mut position[axis], next));
                for (first, strides) in firsts.iter_mut().zip(strides) {
                    *first = first.wrapping_add(moved.wrapping_mul(strides[axis]));
                }
                if next > 0 {
                    continue 'planes;
                }
            }
            break;
        }
    }

    /// Cuts a range of elements into rectangles, and calls `visit(first, rows, columns)` for
    /// each. One has whole rows of one plane, or part of one row.
    #[inline]
    pub fn for_each_patch(
        &self,
        elements: Range<usize>,
        mut visit: impl FnMut(usize, usize, usize),
    ) {
        let (width, height) = (self.columns(), self.sizes[self.sizes.len() - 2]);
        let mut first = elements.start;
        while first < elements.end {
            let (row, column, left) = (first / width, first % width, elements.end - first);
            let (rows, columns) = if column > 0 || left < width {
                (1, left.min(width - column))
            } else {
                ((left / width).min(height - row % height), width)
            };
            visit(first, rows, columns);
            first += rows * columns;
        }
    }
}

/// Cuts `rows` by `columns` into tiles of at most `size` elements, each whole rows or part of one.
/// Gives the top, left, height and width of each.
#[inline]
pub fn tiles(rows: usize, columns: usize, size: usize) -> impl Iterator<Item = [usize; 4]> {
    let (width, height) = (columns.min(size), (size / columns).max(1));
    (0..rows).step_by(height).flat_map(move |top| {
        let tile = move |left| [top, left, height.min(rows - top), width.min(columns - left)];
        (0..columns).step_by(width).map(tile)
    })
}

/// The axes of a rank, in row-major order.
pub fn in_order(rank: usize) -> Dims {
    (0..rank).collect()
}

/// The axes of an image with the channels innermost.
pub fn channels_last(rank: usize) -> Dims {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// The order in which to lay out a result of `shape`: that of its first full-size input, so that
/// a channels-last tensor stays so and can be overwritten in place.
pub fn result_order(shape: &[usize], inputs: &[TensorInfo<'_>]) -> Dims {
    let is_full = |input: &&TensorInfo<'_>| {
        input.shape == shape && input.layout.extent(shape) >= elements(shape)
    };
    inputs
        .iter()
        .find(is_full)
        .map_or_else(|| in_order(shape.len()), |input| input.layout.order(shape))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merges_axes_only_where_every_operand_allows() {
        let (dense, per_row) = (Dims::from([12, 4, 1]), Dims::from([3, 1, 0]));
        let nest = Nest::new(&[2, 3, 4], &[0, 1, 2], &[dense, per_row]);
        assert_eq!((nest.rows(), nest.columns()), (6, 4));
        assert_eq!((nest.offset(0, 23), nest.offset(1, 23)), (23, 5));
    }

    #[test]
    fn patches_cover_a_range_without_crossing_planes() {
        let nest = Nest::new(&[2, 3, 4], &[0, 1, 2], &[Dims::from([100, 10, 1])]);
        let mut patches = Vec::new();
        nest.for_each_patch(2..22, |first, rows, columns| patches.push((first, rows, columns)));
        assert_eq!(patches, [(2, 1, 2), (4, 2, 4), (12, 2, 4), (20, 1, 2)]);
    }
}
