//! The right operand of a product, rearranged into panels that the inner loop reads in order.

use std::ops::Range;
use std::sync::Arc;

use stepwell_components::{Buffer, DType, Result, byte_size};
use stepwell_graph::KernelRequest;

use super::{BLOCK, blocks};
use crate::InstructionSet;
use crate::copy::copy_rectangle;
use crate::nest::Grid;

/// Where the rows or the columns of a matrix are in a tensor: groups of `inner` indices that
/// are `inner_stride` apart, with the groups `outer_stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Axis {
    pub length: usize,
    inner: usize,
    inner_stride: usize,
    outer_stride: usize,
}

impl Axis {
    pub(crate) fn strided(length: usize, stride: usize) -> Self {
        Self::nested((1, 0), (length, stride))
    }

    /// Two axes of the tensor as one. Each is a length and a stride.
    pub(crate) fn nested(
        (outer, outer_stride): (usize, usize),
        (inner, inner_stride): (usize, usize),
    ) -> Self {
        Self { length: outer * inner, inner, inner_stride, outer_stride }
    }

    /// The distance between any two indices, if there is one.
    fn stride(&self) -> Option<usize> {
        (self.length == self.inner).then_some(self.inner_stride)
    }

    fn offset(&self, index: usize) -> usize {
        if index < self.inner {
            return index * self.inner_stride;
        }
        index / self.inner * self.outer_stride + index % self.inner * self.inner_stride
    }
}

/// How one or more matrices of a tensor are packed.
///
/// A panel holds some columns, padded with zeros to whole vectors, for each depth in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Packing {
    pub depth: Axis,
    pub columns: Axis,
    /// The number of matrices, and the distance between two in the tensor.
    matrices: (usize, usize),
    lanes: usize,
    /// The columns in each panel but the last.
    pub width: usize,
    /// Whether each float holds two successive depths as `bf16`, the first in its low half.
    pub is_paired: bool,
}

impl Packing {
    pub(crate) fn new(isa: InstructionSet, depth: Axis, columns: Axis) -> Self {
        let (lanes, width) = isa.tile_sizes();
        Self { depth, columns, matrices: (1, 0), lanes, width, is_paired: false }
    }

    /// The same for `count` matrices that lie one after another.
    pub(crate) fn repeated(self, count: usize) -> Self {
        Self { matrices: (count, self.depth.length * self.columns.length), ..self }
    }

    /// The same for other columns.
    pub(super) fn with_columns(self, columns: Axis) -> Self {
        Self { columns, ..self }
    }

    /// Whether each column of the one matrix is contiguous in the tensor.
    pub(crate) fn is_column_major(&self) -> bool {
        let [count, depth, _] = self.sizes();
        (count, self.depth.stride(), self.columns.stride()) == (1, Some(1), Some(depth))
    }

    /// Where the transpose of a tensor that is just one matrix has that matrix.
    pub(crate) fn in_transpose(self) -> Option<Self> {
        let [count, depth, columns] = self.sizes();
        let [down, across] = if self.is_column_major() { [columns, 1] } else { [1, depth] };
        let (depth, columns) = (Axis::strided(depth, down), Axis::strided(columns, across));
        (count == 1).then_some(Self { depth, columns, ..self })
    }

    /// The number of matrices, their depth and their columns.
    pub(crate) fn sizes(&self) -> [usize; 3] {
        [self.matrices.0, self.depth.length, self.columns.length]
    }

    /// The floats that hold `depth` rows of `columns`.
    pub(crate) fn floats(&self, depth: usize, columns: usize) -> usize {
        (depth >> usize::from(self.is_paired)) * columns
    }

    pub(crate) fn padded_columns(&self) -> usize {
        self.columns.length.next_multiple_of(self.lanes)
    }

    /// The floats in one packed matrix.
    pub(crate) fn matrix_length(&self) -> usize {
        self.floats(self.depth.length, self.padded_columns())
    }

    /// The floats in all of them.
    pub(crate) fn length(&self) -> usize {
        self.matrices.0 * self.matrix_length()
    }

    /// Matrix number `index` of those that were packed.
    pub(crate) fn matrix<'a>(&self, packed: &'a [f32], index: usize) -> &'a [f32] {
        &packed[index * self.matrix_length()..][..self.matrix_length()]
    }

    /// The padded width of the panel that starts at column `left`.
    pub(crate) fn padded_width(&self, left: usize) -> usize {
        self.width.min((self.columns.length - left).next_multiple_of(self.lanes))
    }

    pub(crate) fn pack(&self, source: &[f32], mut target: &mut [f32]) {
        for first in (0..self.matrices.0).map(|matrix| matrix * self.matrices.1) {
            for left in (0..self.columns.length).step_by(self.width) {
                let (count, width) =
                    (self.width.min(self.columns.length - left), self.padded_width(left));
                let panel = target
                    .split_off_mut(..self.floats(self.depth.length, width))
                    .expect("the target is too short");
                match (self.depth.stride(), self.columns.stride()) {
                    (Some(down), Some(across)) if !self.is_paired => {
                        let from = Grid { first, down, across }.at(0, left);
                        let to = (&mut *panel, Grid::dense(width));
                        copy_rectangle((source, from), to, self.depth.length, count);
                    }
                    _ => self.gather((source, first), left..left + count, (panel, width)),
                }
                if count < width {
                    panel.chunks_exact_mut(width).for_each(|row| row[count..].fill(0.0));
                }
            }
        }
    }

    /// Fills the start of each row of `panel` from `columns` of the matrix that starts at `first`.
    fn gather(
        &self,
        (source, first): (&[f32], usize),
        columns: Range<usize>,
        (panel, width): (&mut [f32], usize),
    ) {
        let count = columns.len();
        let (mut offsets, mut second) = ([0; BLOCK], [0.0; BLOCK]);
        let offsets = &mut offsets[..count];
        columns.zip(&mut *offsets).for_each(|(column, to)| *to = self.columns.offset(column));
        let contiguous = offsets.windows(2).all(|pair| pair[1] == pair[0] + 1);
        let read = |depth: usize, row: &mut [f32]| {
            let source = &source[first + self.depth.offset(depth)..];
            if contiguous {
                row[..count].copy_from_slice(&source[offsets[0]..][..count]);
            } else {
                row.iter_mut().zip(&*offsets).for_each(|(to, &offset)| *to = source[offset]);
            }
        };
        for (index, row) in panel.chunks_exact_mut(width).enumerate() {
            read(index << usize::from(self.is_paired), row);
            if self.is_paired {
                read(2 * index + 1, &mut second);
                for (low, high) in row.iter_mut().zip(&second) {
                    *low = f32::from_bits(low.to_bits() >> 16 | high.to_bits());
                }
            }
        }
    }

    /// Gives back some `columns` of one panel of `matrix`, as rows that are `pitch` apart.
    pub(super) fn unpack(
        &self,
        matrix: &[f32],
        columns: Range<usize>,
        (target, pitch): (&mut [f32], usize),
    ) {
        let left = columns.start - columns.start % self.width;
        let panel = &matrix[self.floats(self.depth.length, left) + columns.start - left..];
        for depth in 0..self.depth.length {
            let stored = &panel[self.floats(depth, self.padded_width(left))..];
            for (value, stored) in target[depth * pitch..][..columns.len()].iter_mut().zip(stored) {
                *value = match (self.is_paired, depth % 2) {
                    (false, _) => *stored,
                    (true, 0) => f32::from_bits(stored.to_bits() << 16),
                    (true, _) => f32::from_bits(stored.to_bits() & 0xFFFF_0000),
                };
            }
        }
    }

    /// Copies some columns of a matrix to the start of each row of [`BLOCK`] floats of `block`.
    pub(super) fn read_block(
        &self,
        source: &[f32],
        (matrix, columns): (usize, Range<usize>),
        block: &mut [f32],
        spare: &mut Vec<f32>,
    ) {
        let (first, depth, count) = (matrix * self.matrices.1, self.depth.length, columns.len());
        let from = |down, across| (source, Grid { first, down, across }.at(0, columns.start));
        match (self.depth.stride(), self.columns.stride()) {
            (Some(down), Some(across)) => {
                copy_rectangle(from(down, across), (block, Grid::dense(BLOCK)), depth, count);
            }
            // Each column is contiguous in another order, as in a convolution's filters.
            (None, Some(across)) if depth > 0 && self.depth.offset(depth - 1) == depth - 1 => {
                spare.resize(block.len(), 0.0);
                copy_rectangle(from(1, across), (spare, Grid::dense(BLOCK)), depth, count);
                for (index, row) in block.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
                    row.copy_from_slice(&spare[self.depth.offset(index) * BLOCK..][..BLOCK]);
                }
            }
            _ => self.gather((source, first), columns, (block, BLOCK)),
        }
    }

    /// Fills the tensor `target` from blocks that `read((matrix, columns), (block, pitch))` gives.
    pub(super) fn write_blocks(
        &self,
        target: &mut [f32],
        mut read: impl FnMut((usize, Range<usize>), (&mut [f32], usize)),
    ) {
        let ([count, depth, columns], mut block) = (self.sizes(), Vec::new());
        block.resize(depth * BLOCK, 0.0);
        for (matrix, columns) in
            (0..count).flat_map(|at| blocks(columns).map(move |some| (at, some)))
        {
            let (first, left, used) = (matrix * self.matrices.1, columns.start, columns.len());
            read((matrix, columns), (&mut block, BLOCK));
            let offsets: [_; BLOCK] = std::array::from_fn(|at| self.columns.offset(left + at));
            for (index, row) in block.as_chunks::<BLOCK>().0.iter().enumerate() {
                let target = &mut target[first + self.depth.offset(index)..];
                row[..used].iter().zip(offsets).for_each(|(&value, offset)| target[offset] = value);
            }
        }
    }

    pub(crate) fn to_buffer(self, source: &[f32]) -> Result<Buffer> {
        let mut buffer = Buffer::lasting(byte_size(DType::F32, &[self.length()])?)?;
        self.pack(source, bytemuck::cast_slice_mut(&mut buffer));
        Ok(buffer)
    }
}

/// An input that a kernel reads packed: once at load if it is a constant, else on each launch.
#[derive(Clone)]
pub(crate) struct Weights(Option<Arc<Buffer>>);

impl Weights {
    /// Packs input `index` now if it is a constant for whose shape `packing` gives an answer.
    pub(crate) fn new(
        request: &KernelRequest<'_>,
        index: usize,
        packing: impl FnOnce(&[usize]) -> Option<Packing>,
    ) -> Result<Self> {
        let constant = request.constants[index];
        let Some((constant, packing)) =
            constant.and_then(|tensor| Some((tensor, packing(tensor.shape())?)))
        else {
            return Ok(Self(None));
        };
        let pack = || packing.to_buffer(constant.as_slice()?);
        request.weights.get_or_prepare(constant, packing, pack).map(Some).map(Self)
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.0.is_some()
    }

    /// The floats of workspace that [`get`](Self::get) takes.
    pub(crate) fn workspace(&self, packing: &Packing) -> usize {
        if self.is_packed() { 0 } else { packing.length() }
    }

    /// The packed form of `source`, made at the start of `workspace` if there is none yet.
    pub(crate) fn get<'a>(
        &'a self,
        packing: &Packing,
        source: &[f32],
        workspace: &mut &'a mut [f32],
    ) -> &'a [f32] {
        if let Some(packed) = &self.0 {
            return bytemuck::cast_slice(packed);
        }
        let target =
            workspace.split_off_mut(..packing.length()).expect("the workspace is too short");
        packing.pack(source, target);
        target
    }
}
