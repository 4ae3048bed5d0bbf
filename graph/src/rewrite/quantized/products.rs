//! Turns a product with dequantised weights into one that reads their codes.

use std::sync::Arc;

use stepwell_components::{DType, Result, Tensor};

use super::converted;
use crate::ops::{BlockMatMul, Conv, Dequantize, Granularity, IntegerProduct, MatMul, Transpose};
use crate::rewrite::Editor;
use crate::{Node, ValueId};

/// A constant that is dequantised.
struct Weights {
    /// The codes, scales and zeros.
    values: [ValueId; 3],
    tensors: [Arc<Tensor>; 3],
    /// The axis of the codes along which the scale changes, if it does.
    axis: Option<usize>,
    block: usize,
    /// Whether the product reads the matrix transposed.
    is_transposed: bool,
}

impl Weights {
    fn find(editor: &Editor, value: ValueId) -> Option<Self> {
        let swaps = |op: &Transpose| op.permutation(2).is_ok_and(|axes| axes[..] == [1, 0]);
        let transposed = editor.made_by::<Transpose>(value).filter(|(op, _)| swaps(op));
        let (&Dequantize(granularity @ Granularity { block, .. }), inputs) =
            editor.made_by(transposed.map_or(value, |(_, inputs)| inputs[0]))?;
        let values: [ValueId; 3] = inputs.try_into().ok()?;
        let [codes, scales, zeros] = values.map(|value| editor.graph().constant(value).cloned());
        let tensors = [codes?, scales?, zeros?];
        let axis =
            granularity.resolve(&tensors.each_ref().map(|tensor| (&**tensor).into())).ok()?;
        Some(Self { values, tensors, axis, block, is_transposed: transposed.is_some() })
    }

    /// Whether they are bytes with one scale, or one for each position on `axis`.
    fn suit_integers(&self, axis: usize) -> bool {
        matches!(self.tensors[0].dtype(), DType::U8 | DType::I8)
            && self.axis.is_none_or(|own| own == axis && self.block == 0)
    }
}

pub(super) fn fuse(editor: &mut Editor, node: &Node) -> Result<Option<ValueId>> {
    let conv = node.op.downcast::<Conv>();
    let is_product = conv.is_some() || node.op.is::<MatMul>();
    let Some(weights) = is_product.then(|| Weights::find(editor, node.inputs[1])).flatten() else {
        return Ok(None);
    };
    let shape = weights.tensors[0].shape();
    let (op, fits) = match conv {
        Some(conv) => {
            let fits = !weights.is_transposed && !IntegerProduct::is_narrow(conv, shape);
            (IntegerProduct::Conv(conv.clone()), fits && weights.suit_integers(0))
        }
        None if shape.len() != 2 => return Ok(None),
        None if weights.block > 0 => return by_blocks(editor, node.inputs[0], &weights),
        None => {
            (IntegerProduct::MatMul, weights.suit_integers(usize::from(!weights.is_transposed)))
        }
    };
    let Some((a, coding)) = converted::<Dequantize>(editor, node.inputs[0]).filter(|_| fits) else {
        return Ok(None);
    };
    let dtype = editor.graph().value(a).dtype;
    let a_zero = editor.constant(Tensor::from_bytes(dtype, &[], &[coding.zero])?);
    let a_scale = editor.constant(Tensor::scalar(coding.scale));
    let bias = node.inputs.get(2).copied().unwrap_or_else(|| editor.constant(Tensor::scalar(0f32)));
    let [mut b, b_scale, b_zero] = weights.values;
    if weights.is_transposed {
        b = editor.apply(Transpose::Matrices, &[b])?;
    }
    editor.apply(op, &[a, b, a_zero, b_zero, a_scale, b_scale, bias]).map(Some)
}

/// Packs a matrix whose blocks run along its depth.
fn by_blocks(editor: &mut Editor, left: ValueId, weights: &Weights) -> Result<Option<ValueId>> {
    let ([codes, scales, zeros], down) = (&weights.tensors, usize::from(weights.is_transposed));
    let (dtype, depth, columns) = (codes.dtype(), codes.shape()[down], codes.shape()[1 - down]);
    let op = BlockMatMul { bits: dtype.bits(), block: weights.block, depth, rounds_input: false };
    let fits =
        weights.axis == Some(down) && op.block.is_multiple_of(16) && op.block <= depth.min(1 << 16);
    let Some(range) = dtype.integer_range().filter(|_| fits && dtype.size() == 1) else {
        return Ok(None);
    };
    // Signed codes and their zeros move up together.
    let unsigned = |byte: u8| byte.wrapping_sub(*range.start() as u8);
    let place = |length: usize, column: usize, row: usize| match weights.is_transposed {
        true => column * length + row,
        false => row * columns + column,
    };
    let (blocks, length) = (op.blocks(), op.block / 8 * op.bits);
    let mut packed = Tensor::zeros(DType::U8, &[columns, blocks, length])?;
    for (column, bytes) in packed.bytes_mut().chunks_mut(blocks * length).enumerate() {
        for row in 0..depth {
            let code = unsigned(codes.bytes()[place(depth, column, row)]);
            bytes[row * op.bits / 8] |= code << (row * op.bits % 8);
        }
    }
    let by_columns = |value: &dyn Fn(usize) -> f32| {
        let values = (0..columns * blocks).map(|at| value(place(blocks, at / blocks, at % blocks)));
        Tensor::new(&[columns, blocks], &values.collect::<Vec<_>>())
    };
    let scales = scales.as_slice::<f32>()?;
    let zeros = match zeros.bytes() {
        &[zero] => Tensor::scalar(f32::from(unsigned(zero))),
        zeros => by_columns(&|at| unsigned(zeros[at]).into())?,
    };
    let [codes, scales, zeros] =
        [packed, by_columns(&|at| scales[at])?, zeros].map(|it| editor.constant(it));
    editor.apply(op, &[left, codes, scales, zeros]).map(Some)
}
