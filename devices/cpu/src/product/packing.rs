//! The right operand of a product, rearranged into panels that the inner loop reads in order.

use std::ops::Range;
use std::sync::Arc;

use stepwell_components::{Buffer, DType, Result, byte_size};
use stepwell_graph::KernelRequest;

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

/// The widest panel of any instruction set.
const MAX_PANEL: usize = 64;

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
        Self {
            depth,
            columns,
            matrices: (1, 0),
            lanes: isa.lanes(),
            width: isa.panel_width(),
            is_paired: false,
        }
    }

    /// The same for `count` matrices that lie one after another.
    pub(crate) fn repeated(self, count: usize) -> Self {
        Self { matrices: (count, self.depth.length * self.columns.length), ..self }
    }

    /// The same at half the size, if every value of `source` is exactly a `bf16`, as in a model
    /// that was trained in that type and exported wider. It serves only products of one run.
    pub(crate) fn narrowed_for(self, source: &[f32]) -> Self {
        let is_narrow = |values: &[f32]| {
            values.iter().fold(0, |bits, value| bits | value.to_bits()) & 0xFFFF == 0
        };
        Self {
            is_paired: self.depth.length.is_multiple_of(2) && source.chunks(1024).all(is_narrow),
            ..self
        }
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
                    _ => self.gather((source, first), left..left + count, panel),
                }
                if count < width {
                    panel.chunks_exact_mut(width).for_each(|row| row[count..].fill(0.0));
                }
            }
        }
    }

    /// Fills `panel`, but for its padding, from `columns` of the matrix that starts at `first`.
    fn gather(&self, (source, first): (&[f32], usize), columns: Range<usize>, panel: &mut [f32]) {
        let (count, width) = (columns.len(), self.padded_width(columns.start));
        let (mut offsets, mut second) = ([0; MAX_PANEL], [0.0; MAX_PANEL]);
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

    pub(crate) fn to_buffer(self, source: &[f32]) -> Result<Buffer> {
        let mut buffer = Buffer::zeroed(byte_size(DType::F32, &[self.length()])?)?;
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
