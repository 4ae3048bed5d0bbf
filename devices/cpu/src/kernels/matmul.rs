//! MatMul.
#![expect(unsafe_code, reason = "threads write the matrices of one batch")]

use std::sync::Arc;

use stepwell_components::device::SerialStream;
use stepwell_components::kernel::Resize;
use stepwell_components::op::TensorInfo;
use stepwell_components::{Dims, Layout, Result, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::rules::broadcast_strides;

use crate::InstructionSet;
use crate::head::{Head, Launch, Plan};
use crate::matrix::{Matrix, share};
use crate::nest::{Nest, in_order};
use crate::product::{Axis, Packed, Packing, Rows, Run, Start, Stowed, VaryingProduct, unpacked};
use crate::simd::{Simd, dispatch};
use crate::weights::matrix_packing;

struct MatMulHead {
    isa: InstructionSet,
    /// The right operand, if it is one constant matrix.
    weights: Option<Arc<Packed>>,
    is_stowed: bool,
}

pub(super) fn head(isa: InstructionSet, request: &KernelRequest<'_>) -> Result<Box<dyn Head>> {
    let constant = request.constants[1]
        .and_then(|tensor| Some((&**tensor, matrix_packing(isa, tensor.shape())?)));
    let is_stowed = constant.is_some_and(|(tensor, _)| Stowed::of(tensor).is_some());
    let weights = constant.map(|constant| Packed::shared(isa, request, constant, Rows::Contiguous));
    Ok(Box::new(MatMulHead { isa, weights: weights.transpose()?, is_stowed }))
}

/// An operand as a stack of matrices.
struct Stack {
    batch: Dims,
    batch_strides: Dims,
    /// The length and the stride of the rows, then of the columns.
    axes: [(usize, usize); 2],
}

impl Stack {
    /// A vector gets an axis of size 1 at position `missing`.
    fn new(tensor: &TensorInfo<'_>, missing: usize) -> Option<Self> {
        let (mut batch, mut batch_strides) = (Dims::from(tensor.shape), tensor.strides());
        if batch.len() == 1 {
            batch.insert(missing, 1);
            batch_strides.insert(missing, 0);
        }
        let columns = (batch.pop()?, batch_strides.pop()?);
        let rows = (batch.pop()?, batch_strides.pop()?);
        Some(Self { batch, batch_strides, axes: [rows, columns] })
    }

    fn packing(&self, isa: InstructionSet) -> Packing {
        let [depth, columns] = self.axes.map(|(length, stride)| Axis::strided(length, stride));
        Packing::new(isa, depth, columns)
    }

    fn strides_over(&self, batch: &[usize]) -> Dims {
        broadcast_strides(&self.batch, &self.batch_strides, batch.len())
    }
}

/// Takes input `index` with its last axis contiguous, and returns it as it will then lie.
pub(super) fn with_contiguous_rows<'a>(resize: &mut Resize<'a>, index: usize) -> TensorInfo<'a> {
    let input = resize.accept(index);
    if input.shape.last() == Some(&1) || input.strides().last() == Some(&1) {
        return *input;
    }
    resize.require(index, Layout::DENSE);
    TensorInfo::dense(input.dtype, input.shape)
}

impl Head for MatMulHead {
    fn kept_input(&self) -> Option<usize> {
        self.is_stowed.then_some(1)
    }

    fn plan(&self, resize: &mut Resize<'_>, shape: &[usize]) -> Result<Plan> {
        let (left, right) = (with_contiguous_rows(resize, 0), resize.accept(1));
        let row_axes = usize::from(right.shape.len() > 1);
        let (left, right) =
            Stack::new(&left, 0).zip(Stack::new(right, 1)).expect("the shape rule refuses scalars");
        let batch = &shape[..left.batch.len().max(right.batch.len())];
        let (packing, [(rows, row_stride), (depth, _)]) = (right.packing(self.isa), left.axes);
        let (columns, order) = (packing.columns.length, in_order(shape.len()));

        let items = Nest::new(
            batch,
            &in_order(batch.len()),
            &[left.strides_over(batch), right.strides_over(batch)],
        );
        let rows_per_matrix = rows * elements(batch) / elements(&right.batch);
        let has_contiguous_axis = depth > 0 && right.axes.iter().any(|&(_, stride)| stride == 1);
        if self.weights.is_none() && rows_per_matrix <= unpacked::MOST_ROWS && has_contiguous_axis {
            return Ok(Plan {
                order,
                row_axes,
                workspace: 0,
                run: few_rows(self.isa, resize, items, &left, &right),
            });
        }
        if elements(&right.batch) == 1 {
            // With one right operand, the whole batch is one product.
            let sizes: Dims = batch.iter().copied().chain([rows]).collect();
            let strides = left.strides_over(batch).into_iter().chain([row_stride]).collect();
            let starts = Nest::new(&sizes, &in_order(sizes.len()), &[strides]);
            let (whole, rows) = (Run { offset: 0, depth: 0, length: depth }, elements(&sizes));
            if let Some(weights) = &self.weights {
                let product = weights.times(starts, &[whole]).threaded(resize, 1);
                let workspace = product.workspace();
                let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
                    let (operands, result) =
                        ((io.input(0), 0, Start::Zero), Matrix::new(output, rows, columns));
                    product.run((io.stream(), workspace), operands, result, (tail, (0, 0)));
                };
                return Ok(Plan { order, row_axes, workspace, run: Box::new(run) });
            }
            let product = VaryingProduct::new(self.isa, packing, starts, rows).threaded(resize);
            let workspace = product.workspace();
            let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
                let (mut right, result) = (
                    product.prepare(io.input(1), &mut &mut *workspace),
                    Matrix::new(output, rows, columns),
                );
                right.run(io.stream(), io.input(0), result, (tail, (0, 0)));
            };
            return Ok(Plan { order, row_axes, workspace, run: Box::new(run) });
        }

        let (product, count) =
            (VaryingProduct::strided(self.isa, packing, (rows, row_stride), rows), elements(batch));
        let blocks = resize.split(product.nanos().saturating_mul(count), count);
        let workspace = product.workspace() * resize.workers(blocks);
        let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
            let (left, right, output) = (
                io.input::<f32>(0),
                io.input::<f32>(1),
                Matrix::new(output, count * rows, columns),
            );
            io.stream().for_each_block(blocks, workspace, |block, packed| {
                for item in share(count, blocks, block) {
                    // An operand with no depth is empty, whatever its strides say.
                    let [left, right] = [(left, 0), (right, 1)]
                        .map(|(data, at)| data.get(items.offset(at, item)..).unwrap_or_default());
                    let mut right = product.prepare(right, &mut &mut *packed);
                    // SAFETY: each item is in one block, and has rows of its own.
                    let result =
                        unsafe { output.shared_part(item * rows..(item + 1) * rows, 0..columns) };
                    right.run(&SerialStream, left, result, (tail, (item * rows, 0)));
                }
            });
        };
        Ok(Plan { order, row_axes, workspace, run: Box::new(run) })
    }
}

/// Multiplies each row by its matrix where that lies. `items` walks the pairs of matrices.
fn few_rows(
    isa: InstructionSet,
    resize: &mut Resize<'_>,
    items: Nest,
    left: &Stack,
    right: &Stack,
) -> Box<dyn Fn(Launch<'_>) + Send + Sync> {
    /// Blocks are runs of this many columns.
    const GRAIN: usize = 64;
    let ((rows, row_stride), [(depth, down), (columns, across)]) = (left.axes[0], right.axes);
    let count = items.rows() * items.columns() * rows * columns;
    let blocks = resize.split((count / 16).saturating_mul(depth), count / GRAIN);
    Box::new(move |Launch { io, output, tail, .. }| {
        io.stream().for_each_run(blocks, output, GRAIN, |grain, mut output| {
            let (mut row, mut column) = (grain * GRAIN / columns, grain * GRAIN % columns);
            while !output.is_empty() {
                let part =
                    output.split_off_mut(..output.len().min(columns - column)).expect("it fits");
                let factors = &io.input::<f32>(0)
                    [items.offset(0, row / rows) + row % rows * row_stride..][..depth];
                let matrix = &io.input::<f32>(1)[items.offset(1, row / rows) + column * across..];
                let result = &mut *part;
                dispatch!(isa, simd => match down {
                    1 => unpacked::by_columns(simd, factors, (matrix, across), result),
                    _ => unpacked::by_rows(simd, factors, (matrix, down), result),
                });
                let width = part.len();
                tail.apply(row, column, &mut Matrix::new(part, 1, width));
                (row, column) = (row + 1, 0);
            }
        });
    })
}
