//! Products of 8-bit operands.

use stepwell_components::{DType, Result};
use stepwell_graph::ValueId;
use stepwell_graph::ops::{
    Binary, Conv, DynamicQuantize, Granularity, IntegerProduct, Transpose, Unary,
};

use super::{dequantize, or_zero, real_input, requantize};
use crate::onnx::operators::layers::convolution;
use crate::onnx::operators::{Node, Table};

const PER_CHANNEL: Granularity = Granularity { axis: 0, block: 0 };

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("MatMulInteger", |node| {
            let inputs = operands(node, [node.input(0)?, node.input(1)?], [2, 3])?;
            node.apply(IntegerProduct::MatMul, &inputs)
        })
        .one("ConvInteger", conv_integer)
        .one("QLinearMatMul", |node| linear(node, IntegerProduct::MatMul))
        .one("QLinearConv", linear_conv);
}

pub(super) fn register_microsoft(table: &mut Table<'_>) {
    table
        .one("MatMulIntegerToFloat", |node| {
            let operands = operands(node, [node.input(0)?, node.input(1)?], [4, 5])?;
            let inputs =
                scaled(node, operands, [node.input(2)?, node.input(3)?], node.optional(6))?;
            let product = node.apply(IntegerProduct::MatMul, &inputs)?;
            node.cast(product, node.dtype(node.input(2)?))
        })
        .one("DynamicQuantizeMatMul", |node| {
            let (a, b) =
                (node.builder.apply_many(DynamicQuantize, &[node.input(0)?])?, node.input(1)?);
            let operands = [a[0], b, a[2], or_zero(node, node.optional(3), node.dtype(b))?];
            let inputs = scaled(node, operands, [a[1], node.input(2)?], node.optional(4))?;
            node.apply(IntegerProduct::MatMul, &inputs)
        })
        .one("QGemm", gemm);
}

/// The two operands, and then their zero points, which are those inputs.
fn operands(
    node: Node<'_, '_, '_>,
    [a, b]: [ValueId; 2],
    zeros: [usize; 2],
) -> Result<[ValueId; 4]> {
    let mut zero = |operand, index| or_zero(node, node.optional(index), node.dtype(operand));
    Ok([a, b, zero(a, zeros[0])?, zero(b, zeros[1])?])
}

/// The inputs of a product that gives `f32`.
fn scaled(
    node: Node<'_, '_, '_>,
    operands: [ValueId; 4],
    scales: [ValueId; 2],
    bias: Option<ValueId>,
) -> Result<Vec<ValueId>> {
    let (mut inputs, bias) = (operands.to_vec(), or_zero(node, bias, DType::I32)?);
    for value in scales.into_iter().chain([bias]) {
        let is_real = node.dtype(value).is_float();
        inputs.push(if is_real { node.cast(value, DType::F32)? } else { value });
    }
    Ok(inputs)
}

/// QLinearMatMul and QLinearConv.
fn linear(node: Node<'_, '_, '_>, op: IntegerProduct) -> Result<ValueId> {
    let operands = operands(node, [node.input(0)?, node.input(3)?], [2, 5])?;
    let mut inputs = scaled(node, operands, [node.input(1)?, node.input(4)?], node.optional(8))?;
    inputs.extend([node.cast(node.input(6)?, DType::F32)?, node.input(7)?]);
    node.apply(op, &inputs)
}

/// The convolution, and whether it is better done on floats, given its weights.
fn conv(node: Node<'_, '_, '_>, weights: ValueId) -> Result<(Conv, bool)> {
    let (window, groups) = convolution(node)?;
    let (op, weights) = (Conv { window, groups }, node.builder.graph().constant(weights));
    let is_narrow = weights.is_some_and(|weights| IntegerProduct::is_narrow(&op, weights.shape()));
    Ok((op, is_narrow))
}

fn conv_integer(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let inputs @ [x, w, x_zero, w_zero] = operands(node, [node.input(0)?, node.input(1)?], [2, 3])?;
    let (op, is_narrow) = conv(node, w)?;
    if !is_narrow {
        return node.apply(IntegerProduct::Conv(op), &inputs);
    }
    // With as many scales as zero points.
    let [x, w] = [(x, x_zero), (w, w_zero)].map(|(codes, zero)| {
        let (real, nought) = (node.cast(zero, DType::F32)?, node.builder.scalar(0f32));
        let ones = node.apply(Binary::Pow, &[real, nought])?;
        dequantize(node, PER_CHANNEL, codes, (ones, Some(zero)))
    });
    let sums = node.apply(op, &[x?, w?])?;
    let sums = node.apply(Unary::Round, &[sums])?;
    node.cast(sums, DType::I32)
}

fn linear_conv(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let (weights, scales) = (node.input(3)?, node.input(4)?);
    let (op, is_narrow) = conv(node, weights)?;
    if !is_narrow {
        return linear(node, IntegerProduct::Conv(op));
    }
    let weights = dequantize(node, PER_CHANNEL, weights, (scales, node.optional(5)))?;
    let mut inputs = vec![real_input(node, 0)?, weights];
    if let Some(bias) = node.optional(8) {
        let scales = node.apply(Binary::Mul, &[node.input(1)?, scales])?;
        inputs.push(dequantize(node, PER_CHANNEL, bias, (scales, None))?);
    }
    let reals = node.apply(op, &inputs)?;
    requantize(node, reals, 6, DType::U8)
}

fn gemm(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let mut matrix = |index, flag| match node.flag(flag, false)? {
        true => node.apply(Transpose::Matrices, &[node.input(index)?]),
        false => node.input(index),
    };
    let matrices = [matrix(0, "transA")?, matrix(3, "transB")?];
    let alpha = node.builder.scalar(node.float("alpha")?.unwrap_or(1.0));
    let scales = [node.apply(Binary::Mul, &[node.input(1)?, alpha])?, node.input(4)?];
    let operands = operands(node, matrices, [2, 5])?;
    let mut inputs = scaled(node, operands, scales, node.optional(6))?;
    if let Some(scale) = node.optional(7) {
        inputs.extend([scale, or_zero(node, node.optional(8), node.dtype(matrices[0]))?]);
    }
    node.apply(IntegerProduct::MatMul, &inputs)
}
