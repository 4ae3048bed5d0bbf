//! Operators that are an ordinary one between a dequantisation and a quantisation.

use stepwell_components::op::Op;
use stepwell_components::{Result, ensure};
use stepwell_graph::ValueId;
use stepwell_graph::ops::{Binary, Concat, Lane, Reduction, Softmax, Unary, Where};

use super::{real_input, requantize};
use crate::onnx::node::required;
use crate::onnx::operators::{Node, Table, pool};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("QLinearAdd", |node| wrap(node, Binary::Add, &[0, 3], 6))
        .one("QLinearMul", |node| wrap(node, Binary::Mul, &[0, 3], 6))
        .one("QLinearSigmoid", |node| wrap(node, Unary::Sigmoid, &[0], 3))
        .one("QLinearLeakyRelu", |node| {
            wrap(node, Unary::LeakyRelu(node.float("alpha")?.unwrap_or(0.01)), &[0], 3)
        })
        .one("QLinearGlobalAveragePool", |node| pooled(node, pool::global(Reduction::Mean)))
        .one("QLinearAveragePool", |node| {
            let op = pool::average(node)?;
            pooled(node, op)
        })
        .one("QLinearSoftmax", |node| {
            let axis = node.int("axis")?.unwrap_or(-1);
            let is_old = required("opset", node.int("opset")?)? < 13;
            let lane = if is_old { Lane::From(axis) } else { Lane::Along(axis) };
            wrap(node, Softmax { lane, log: false }, &[0], 3)
        })
        .one("QLinearConcat", |node| {
            let parts: Vec<usize> =
                (2..).step_by(3).take_while(|&at| node.optional(at).is_some()).collect();
            wrap(node, Concat(required("axis", node.int("axis")?)?), &parts, 0)
        })
        .one("QLinearWhere", |node| {
            let inputs = [node.input(0)?, real_input(node, 1)?, real_input(node, 4)?];
            let chosen = node.apply(Where, &inputs)?;
            requantize(node, chosen, 7, node.dtype(node.input(1)?))
        });
}

/// Applies `op` to the inputs at `operands`. The result's scale is input `scale`.
fn wrap(
    node: Node<'_, '_, '_>,
    op: impl Into<Op>,
    operands: &[usize],
    scale: usize,
) -> Result<ValueId> {
    let inputs =
        operands.iter().map(|&first| real_input(node, first)).collect::<Result<Vec<_>>>()?;
    let result = node.apply(op, &inputs)?;
    requantize(node, result, scale, node.dtype(node.input(operands[0])?))
}

fn pooled(node: Node<'_, '_, '_>, op: impl Into<Op>) -> Result<ValueId> {
    ensure!(!node.flag("channels_last", false)?, Unsupported, "channels_last is not supported");
    wrap(node, op, &[0], 3)
}
