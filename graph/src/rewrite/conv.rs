//! Absorbs a constant scale or shift of each channel, as batch normalisation leaves them, into
//! the weights and bias of the convolution before it.

use stepwell_components::{Result, Tensor, elements};

use super::Editor;
use crate::ops::{Binary, Conv, Reshape};
use crate::{Node, ValueId};

pub(super) fn absorb_affine(editor: &mut Editor, node: &Node) -> Result<Option<ValueId>> {
    let (Some(&op @ (Binary::Add | Binary::Mul)), &[a, b]) = (node.op.downcast(), &node.inputs[..])
    else {
        return Ok(None);
    };
    let found = [(a, b), (b, a)].into_iter().find_map(|(result, operand)| {
        let (conv, inputs) =
            editor.made_by::<Conv>(result).filter(|_| editor.is_single_use(result))?;
        let (weights, bias) = (inputs[1], inputs.get(2).copied());
        let shape = weight_shape(editor, weights)?;
        let vector = per_channel(editor, operand, shape)?;
        bias.is_none_or(|bias| is_fixed(editor, bias))
            .then(|| (conv.clone(), inputs[0], weights, bias, vector, shape.len()))
    });
    let Some((conv, input, mut weights, bias, vector, rank)) = found else { return Ok(None) };

    // These nodes have only constant inputs, so the next folding removes them.
    let mut reshaped = |rank: usize| {
        let shape: Vec<i64> = (0..rank).map(|axis| if axis == 0 { -1 } else { 1 }).collect();
        let shape = editor.constant(Tensor::vector(&shape));
        editor.apply(Reshape::To, &[vector, shape])
    };
    let (flat, column) = (reshaped(1)?, reshaped(rank)?);
    if op == Binary::Mul {
        weights = editor.apply(op, &[weights, column])?;
    }
    let bias = match bias {
        Some(bias) => Some(editor.apply(op, &[bias, flat])?),
        None => (op == Binary::Add).then_some(flat),
    };
    let inputs: Vec<ValueId> = [input, weights].into_iter().chain(bias).collect();
    editor.apply(conv, &inputs).map(Some)
}

/// Whether `value` is a constant, or will be folded to one.
fn is_fixed(editor: &Editor, value: ValueId) -> bool {
    editor.graph().constant(value).is_some() || editor.is_new(value)
}

/// The shape of constant weights, also after this rule has scaled them.
fn weight_shape(editor: &Editor, mut weights: ValueId) -> Option<&[usize]> {
    while editor.is_new(weights) {
        weights = editor.operands::<_, 2>(weights, Binary::Mul)?[0];
    }
    Some(editor.graph().constant(weights)?.shape()).filter(|shape| shape.len() >= 3)
}

/// The constant behind `operand`, if that has one element for each output channel.
fn per_channel(editor: &Editor, operand: ValueId, weights: &[usize]) -> Option<ValueId> {
    let (channels, rank) = (weights[0], weights.len());
    if let Some([vector, like]) = editor.operands(operand, Reshape::PerChannel) {
        let (_, inputs) = editor.made_by::<Conv>(like)?;
        let fits = editor.graph().constant(vector)?.shape() == [channels];
        return (fits && weight_shape(editor, inputs[1])? == weights).then_some(vector);
    }
    let shape = editor.graph().constant(operand)?.shape();
    let channel_axis = shape.len().checked_sub(rank - 1).filter(|&axis| axis <= 1)?;
    (shape[channel_axis] == channels && elements(shape) == channels).then_some(operand)
}
