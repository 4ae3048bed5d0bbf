//! Joins elementwise operators to the conversions around them.

use stepwell_components::Result;

use super::{coding, converted, has};
use crate::ops::{Chain, Dequantize, Quantize, QuantizedChain};
use crate::rewrite::Editor;
use crate::{Graph, Node, ValueId};

/// Turns each chain or elementwise `f32` operator that reads from `Dequantize`, or that only
/// `Quantize` reads, into a [`QuantizedChain`].
pub fn fuse_quantized_chains(graph: &mut Graph) -> Result {
    if !has::<Dequantize>(graph) {
        return Ok(());
    }
    graph.rewrite(|editor, node| {
        let found = match node.op.is::<Quantize>() {
            true => with_result(editor, node),
            false => {
                with_inputs(editor, node).filter(|(op, _)| op.inputs.iter().any(Option::is_some))
            }
        };
        found.map(|(op, inputs)| editor.apply(op, &inputs)).transpose()
    })
}

fn with_inputs(editor: &Editor, node: &Node) -> Option<(QuantizedChain, Vec<ValueId>)> {
    if let Some(op) = node.op.downcast::<QuantizedChain>() {
        return Some((op.clone(), node.inputs.to_vec()));
    }
    let fits = editor.is_f32(node.outputs[0]) && node.inputs.len() <= QuantizedChain::MAX_INPUTS;
    let chain = Chain::of(&node.op).filter(|_| fits)?;
    let source = |&input| match converted::<Dequantize>(editor, input) {
        Some((codes, coding)) => (codes, Some(coding)),
        None => (input, None),
    };
    let (values, inputs) = node.inputs.iter().map(source).unzip();
    Some((QuantizedChain { chain, inputs, result: None }, values))
}

fn with_result(editor: &Editor, node: &Node) -> Option<(QuantizedChain, Vec<ValueId>)> {
    let reals = editor.producer(node.inputs[0]).filter(|_| editor.is_single_use(node.inputs[0]))?;
    let (op, inputs) = with_inputs(editor, reals)?;
    Some((QuantizedChain { result: Some(coding(editor, &node.inputs)?), ..op }, inputs))
}
