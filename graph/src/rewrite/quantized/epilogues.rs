//! Moves the cast, scaling, bias and quantisation that follow an integer product into it.

use stepwell_components::{DType, Result, Tensor};

use super::coding;
use crate::ops::{Binary, Cast, DynamicQuantize, IntegerProduct, Quantize};
use crate::rewrite::Editor;
use crate::{Node, ValueId};

/// Where a product has its scales and its bias.
const SCALES: std::ops::Range<usize> = 4..6;
const BIAS: usize = 6;

type Product = (IntegerProduct, Vec<ValueId>);

pub(super) fn absorb(editor: &mut Editor, node: &Node) -> Result<Option<ValueId>> {
    let found = if node.op.downcast() == Some(&Cast(DType::F32)) {
        product(editor, node.inputs[0], IntegerProduct::SUMS).map(|(op, mut inputs)| {
            inputs.extend([1f32, 1.0, 0.0].map(|value| editor.constant(Tensor::scalar(value))));
            (op, inputs)
        })
    } else if node.op.is::<Quantize>() && coding(editor, &node.inputs).is_some() {
        product(editor, node.inputs[0], IntegerProduct::REALS)
            .map(|(op, inputs)| (op, [&inputs, &node.inputs[1..]].concat()))
    } else if let Some(&op) = node.op.downcast() {
        let (a, b) = (node.inputs[0], node.inputs[1]);
        combined(editor, op, a, b).or_else(|| combined(editor, op, b, a))
    } else {
        None
    };
    found.map(|(op, inputs)| editor.apply(op, &inputs)).transpose()
}

/// The product of `count` inputs that makes `value`, if nothing else reads that.
fn product(editor: &Editor, value: ValueId, count: usize) -> Option<Product> {
    let (op, inputs) = editor.made_by::<IntegerProduct>(value)?;
    (inputs.len() == count && editor.is_single_use(value)).then(|| (op.clone(), inputs.to_vec()))
}

/// The MatMul that makes `value`, with `operand` as its scales or its bias.
fn combined(editor: &Editor, op: Binary, value: ValueId, operand: ValueId) -> Option<Product> {
    let (kind, mut inputs) = product(editor, value, IntegerProduct::REALS)?;
    let (&[_, columns], IntegerProduct::MatMul) =
        (editor.graph().constant(inputs[1])?.shape(), &kind)
    else {
        return None;
    };
    let is_row = |value| {
        let shape = editor.graph().constant(value).map(|constant| constant.shape());
        matches!(shape, Some([] | [1])) || shape == Some(&[columns])
    };
    let is_scalar = |value| {
        let is_dynamic = |node: &Node| node.op.is::<DynamicQuantize>();
        editor.producer(value).is_some_and(is_dynamic) || editor.scalar(value, 1).is_some()
    };
    let is_unscaled = inputs[SCALES].iter().all(|&scale| editor.scalar(scale, 0) == Some(1.0));
    match op {
        _ if editor.scalar(inputs[BIAS], 0) != Some(0.0) => return None,
        Binary::Add if is_row(operand) => inputs[BIAS] = operand,
        Binary::Mul if is_unscaled => {
            let [a, b] =
                editor.operands(operand, Binary::Mul).unwrap_or([inputs[SCALES.start], operand]);
            let scales = [[a, b], [b, a]].into_iter().find(|&[a, b]| is_scalar(a) && is_row(b))?;
            inputs[SCALES].copy_from_slice(&scales);
        }
        _ => return None,
    }
    Some((kind, inputs))
}
