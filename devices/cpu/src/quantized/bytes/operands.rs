//! A MatMul or a convolution, as products of rows of bytes with packed matrices.

use stepwell_components::kernel::Resize;
use stepwell_components::op::TensorInfo;
use stepwell_components::{DType, Dims, Layout, Result, byte_size, dense_strides, elements};
use stepwell_graph::kernels::Side;
use stepwell_graph::ops::rules::broadcast_strides;
use stepwell_graph::ops::{Conv, IntegerProduct};

use super::packing::{Packing, QUAD};
use crate::InstructionSet;
use crate::copy::BoxCopy;
use crate::nest::{Nest, channels_last, in_order};

/// The packing of one matrix of a dense right operand, and the number of them.
pub(super) fn packing(
    isa: InstructionSet,
    op: &IntegerProduct,
    right: &TensorInfo<'_>,
) -> Option<(Packing, usize)> {
    let (taps, axes, count) = match (op, right.shape) {
        (IntegerProduct::MatMul, &[depth]) => (1, [(depth, 1), (1, 1)], 1),
        (IntegerProduct::MatMul, &[ref batch @ .., depth, columns]) => {
            (1, [(depth, columns), (columns, 1)], elements(batch))
        }
        (&IntegerProduct::Conv(Conv { groups, .. }), &[columns, channels, ref taps @ ..]) => {
            let taps = elements(taps);
            (taps, [(channels, taps), (columns / groups, channels * taps)], groups)
        }
        _ => return None,
    };
    Some((Packing::new(isa, right.dtype, taps, axes), count))
}

/// The left operand as the product reads it: unsigned, with its rows made of whole words.
pub(super) struct Left {
    /// The copy into the workspace, unless it is read in place.
    copy: Option<BoxCopy>,
    /// In bytes.
    pub length: usize,
    has_padding: bool,
    is_signed: bool,
}

impl Left {
    /// Input 0 of `shape` and `strides` is wanted at `corner` of a dense tensor of `padded`.
    fn new(
        dtype: DType,
        (shape, strides): (&[usize], Dims),
        padded: &[usize],
        corner: &[usize],
    ) -> Result<Self> {
        let (length, to) = (byte_size(DType::U8, padded)?, dense_strides(padded));
        let (has_padding, is_signed) = (shape != padded, dtype == DType::I8);
        let is_ready = !has_padding && !is_signed && Layout::strided(shape, &strides).is_dense();
        let first = corner.iter().zip(&to).map(|(at, stride)| at * stride).sum();
        let copy = || BoxCopy::new(shape, Side(0, strides), Side(first, to));
        Ok(Self { copy: (!is_ready).then(copy), length, has_padding, is_signed })
    }

    /// The bytes of workspace that [`get`](Self::get) takes.
    pub(super) fn workspace(&self) -> usize {
        self.copy.as_ref().map_or(0, |_| self.length)
    }

    /// The operand and its zero, which the padding holds.
    pub(super) fn get<'a>(
        &self,
        input: &'a [u8],
        zero: u8,
        workspace: &'a mut [u8],
    ) -> (&'a [u8], u8) {
        let Some(copy) = &self.copy else { return (input, zero) };
        let (target, flip) = (&mut workspace[..self.length], if self.is_signed { 0x80 } else { 0 });
        if self.has_padding {
            target.fill(zero);
        }
        copy.run(input, target);
        if self.is_signed {
            target.iter_mut().for_each(|byte| *byte ^= flip);
        }
        (target, zero ^ flip)
    }
}

/// The products that make a result. All have the same sizes.
pub(super) struct Operands {
    pub left: Left,
    /// Its elements are the starts of the rows.
    pub starts: Nest,
    /// Where each run of a row is, from its start, and the words in one.
    pub runs: (Dims, usize),
    /// For each product, if there may be several: where its left operand starts, the number of its right operand, and the
    /// first row and column of its result.
    pub products: Option<Nest>,
    /// The axes of the result, outermost first, and how many of the last make a row.
    pub order: (Dims, usize),
}

impl Operands {
    pub(super) fn of_matmul(
        resize: &mut Resize<'_>,
        shape: &[usize],
        packing: &Packing,
    ) -> Result<Self> {
        let (input, right) = (resize.accept(0), resize.input(1).shape);
        let mut padded = Dims::from(input.shape);
        padded[input.shape.len() - 1] = packing.quads() * QUAD;
        let left = Left::new(input.dtype, (input.shape, input.strides()), &padded, &[])?;

        let [own, others] =
            [input.shape, right].map(|shape| &shape[..shape.len().saturating_sub(2)]);
        let (batch, depth) = (&shape[..own.len().max(others.len())], packing.quads() * QUAD);
        let rows = elements(&shape[batch.len()..]) / packing.columns.0;
        let spread = |sizes: &[usize], unit: usize| -> Dims {
            let strides: Dims = dense_strides(sizes).iter().map(|stride| stride * unit).collect();
            broadcast_strides(sizes, &strides, batch.len())
        };
        // With one right operand, the whole batch is one product.
        let products = (elements(others) != 1).then(|| {
            let strides = [
                spread(own, rows * depth),
                spread(others, 1),
                spread(batch, rows),
                spread(batch, 0),
            ];
            Nest::new(batch, &in_order(batch.len()), &strides)
        });
        let rows = if products.is_some() { rows } else { rows * elements(batch) };
        Ok(Self {
            left,
            starts: Nest::new(&[rows], &[0], &[Dims::from([depth])]),
            runs: (Dims::from([0]), packing.quads()),
            products,
            order: (in_order(shape.len()), usize::from(right.len() > 1)),
        })
    }

    /// The image is read as `[batch, positions.., group, channel]`.
    pub(super) fn of_conv(resize: &mut Resize<'_>, op: &Conv, packing: &Packing) -> Result<Self> {
        let (input, channels) = (resize.accept(0), packing.channels.0);
        let (windows, from) = (op.resolve(input.shape, resize.input(1).shape)?, input.strides());
        let arrange = |batch: usize, positions: &[usize], last: [usize; 2]| -> Dims {
            [&[batch], positions, &last].into_iter().flatten().copied().collect()
        };
        let each = |size: fn(&_) -> usize| -> Dims { windows.iter().map(size).collect() };
        let shape = arrange(input.shape[0], &input.shape[2..], [op.groups, channels]);
        let strides = arrange(from[0], &from[2..], [channels * from[1], from[1]]);
        let sizes = each(|window| window.before + window.input + window.after);
        let depth = channels.next_multiple_of(QUAD);
        let padded = arrange(input.shape[0], &sizes, [op.groups, depth]);
        let corner = arrange(0, &each(|window| window.before), [0, 0]);
        let left = Left::new(input.dtype, (&shape, strides), &padded, &corner)?;

        let (mut steps, mut runs, mut length) = (dense_strides(&padded), Dims::from([0]), depth);
        for (window, step) in windows.iter().zip(&mut steps[1..]).rev() {
            let gap = window.dilation * *step;
            if runs.len() == 1 && gap == length {
                length *= window.taps;
            } else {
                let shifted = |tap| runs.iter().map(move |run| run + tap * gap);
                runs = (0..window.taps).flat_map(shifted).collect();
            }
            *step = step.saturating_mul(window.stride);
        }
        let outputs = arrange(input.shape[0], &each(|window| window.output), [1, 1]);
        let per_group = [depth, 1, 0, packing.columns.0].map(|stride| Dims::from([stride]));
        Ok(Self {
            left,
            starts: Nest::new(&outputs, &in_order(outputs.len()), &[steps]),
            runs: (runs, length / QUAD),
            products: Some(Nest::new(&[op.groups], &[0], &per_group)),
            order: (channels_last(input.shape.len()), 1),
        })
    }
}
