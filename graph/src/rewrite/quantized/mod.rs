//! Rewrites of quantised graphs. Exporters write an ordinary operator between `Dequantize` and
//! `Quantize`, and leave it to the runtime to work on the codes.

mod chains;
mod epilogues;
mod products;

pub use chains::fuse_quantized_chains;
use stepwell_components::op::Operator;
use stepwell_components::{DType, Result, Tensor};

use super::{Editor, simplify};
use crate::ops::{
    Coding, Dequantize, Gather, IntegerProduct, Quantize, Resample, Reshape, Slice, SplitPart,
    Transpose,
};
use crate::{Graph, Node, Target, ValueId};

/// Rewrites a graph that is simplified, but for its `Dequantize` nodes, and simplifies those too.
pub(super) fn rewrite(graph: &mut Graph, host: Target<'_>) -> Result {
    if has::<Dequantize>(graph) {
        graph.rewrite(move_codes)?;
        graph.rewrite(make_unsigned)?;
        graph.rewrite(products::fuse)?;
        simplify(graph, host)?;
    }
    if has::<IntegerProduct>(graph) {
        graph.rewrite(epilogues::absorb)?;
    }
    Ok(())
}

fn has<T: Operator>(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| node.op.is::<T>())
}

/// The coding that the inputs of a conversion give, if it is one for a whole tensor of bytes.
fn coding(editor: &Editor, inputs: &[ValueId]) -> Option<Coding> {
    let (scale, zero) = (editor.scalar(inputs[1], 1)?, editor.graph().constant(inputs[2])?);
    match (zero.dtype(), zero.bytes()) {
        (dtype @ (DType::U8 | DType::I8), &[zero]) => {
            Some(Coding { is_signed: dtype == DType::I8, scale, zero })
        }
        _ => None,
    }
}

/// The input and the coding of the conversion `T` that makes `value`.
fn converted<T: Operator>(editor: &Editor, value: ValueId) -> Option<(ValueId, Coding)> {
    let (_, inputs) = editor.made_by::<T>(value)?;
    Some((inputs[0], coding(editor, inputs)?))
}

/// Where `Quantize` undoes a `Dequantize`, with at most a move of elements between them, the codes
/// are moved instead.
fn move_codes(editor: &mut Editor, node: &Node) -> Result<Option<ValueId>> {
    let wanted = node.op.is::<Quantize>().then(|| coding(editor, &node.inputs)).flatten();
    // A scale near the ends of the range of floats does not give the codes back.
    let Some(wanted) = wanted.filter(|wanted| (1e-30..1e30).contains(&wanted.scale)) else {
        return Ok(None);
    };
    let codes = |value| converted::<Dequantize>(editor, value).filter(|found| found.1 == wanted);
    let only_moves = |Node { op, .. }: &&Node| {
        op.is::<Reshape>()
            || op.is::<Transpose>()
            || op.is::<Slice>()
            || op.is::<SplitPart>()
            || op.is::<Gather>()
            || op.downcast().is_some_and(Resample::only_copies)
    };
    let Some(between) = editor.producer(node.inputs[0]).filter(only_moves) else {
        return Ok(codes(node.inputs[0]).map(|found| found.0));
    };
    let Some((codes, _)) = codes(between.inputs[0]) else { return Ok(None) };
    let (op, inputs) = (between.op.clone(), [&[codes], &between.inputs[1..]].concat());
    editor.apply(op, &inputs).map(Some)
}

/// Products read `u8` in place, so a value that passes through `i8` gets codes 128 higher.
fn make_unsigned(editor: &mut Editor, node: &Node) -> Result<Option<ValueId>> {
    let signed = node.op.is::<Dequantize>().then(|| coding(editor, &node.inputs)).flatten();
    let found = signed
        .filter(|coding| coding.is_signed)
        .and_then(|coding| Some((coding, converted::<Quantize>(editor, node.inputs[0])?)));
    let Some((second, (reals, first))) = found else { return Ok(None) };
    let mut unsigned = |coding: Coding| {
        [Tensor::scalar(coding.scale), Tensor::scalar(coding.zero ^ 0x80)]
            .map(|it| editor.constant(it))
    };
    let (first, second) = (unsigned(first), unsigned(second));
    let codes = editor.apply(Quantize::default(), &[reals, first[0], first[1]])?;
    editor.apply(Dequantize::default(), &[codes, second[0], second[1]]).map(Some)
}
