//! The layers of neural networks.

use stepwell_components::{Result, bail, ensure};
use stepwell_graph::ValueId;
use stepwell_graph::ops::rules::sizes;
use stepwell_graph::ops::{Binary, Conv, ConvTranspose, Expand, Lane, MatMul, Normalize, Padding};
use stepwell_graph::ops::{Reshape, ShapeOf, Softmax, Transpose, Unary, Window};

use super::{Node, Table};

pub(super) fn register(table: &mut Table<'_>) {
    for (name, log) in [("Softmax", false), ("LogSoftmax", true)] {
        table.one(name, move |node| {
            let axis = node.int("axis")?;
            // Before opset 13 the input is seen as a matrix that is cut at the axis.
            let lane = if node.opset() < 13 {
                Lane::From(axis.unwrap_or(1))
            } else {
                Lane::Along(axis.unwrap_or(-1))
            };
            node.forward(Softmax { lane, log })
        });
    }
    table
        .one("MatMul", |node| node.forward(MatMul))
        .one("Gemm", gemm)
        .one("Conv", |node| {
            let (window, groups) = convolution(node)?;
            node.forward(Conv { window, groups })
        })
        .one("ConvTranspose", |node| {
            let (window, groups) = convolution(node)?;
            let (output_padding, output_shape) =
                (size_list(node, "output_padding")?, size_list(node, "output_shape")?);
            node.forward(ConvTranspose { window, groups, output_padding, output_shape })
        })
        .one("BatchNormalization", batch_norm)
        .one("InstanceNormalization", |node| {
            let normalized = normalize(node, Lane::From(2), true)?;
            scale_channels(node, normalized, node.input(1)?, node.input(2)?)
        })
        .one("LayerNormalization", |node| layer_norm(node, true))
        .one("RMSNormalization", |node| layer_norm(node, false))
        .many("Dropout", dropout);
}

fn gemm(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let mut operand = |index, flag| match node.flag(flag, false)? {
        true => node.apply(Transpose::Matrices, &[node.input(index)?]),
        false => node.input(index),
    };
    let operands = [operand(0, "transA")?, operand(1, "transB")?];
    let (alpha, beta) = (node.float("alpha")?.unwrap_or(1.0), node.float("beta")?.unwrap_or(1.0));
    let product = node.apply(MatMul, &operands)?;
    let product = times(node, product, alpha)?;
    let Some(bias) = node.optional(2).filter(|_| beta != 0.0) else { return Ok(product) };
    let bias = times(node, bias, beta)?;
    node.apply(Binary::Add, &[product, bias])
}

fn times(node: Node<'_, '_, '_>, value: ValueId, factor: f32) -> Result<ValueId> {
    if factor == 1.0 {
        return Ok(value);
    }
    let factor = node.number(factor, value)?;
    node.apply(Binary::Mul, &[value, factor])
}

pub(super) fn size_list(node: Node<'_, '_, '_>, name: &str) -> Result<Vec<usize>> {
    Ok(sizes(node.ints(name)?.unwrap_or_default()).map_err(|error| error.context(name))?.into_vec())
}

pub(super) fn window(node: Node<'_, '_, '_>) -> Result<Window> {
    let pads = size_list(node, "pads")?;
    let padding = match node.text("auto_pad")?.unwrap_or_default() {
        "" | "NOTSET" => Padding::Explicit(pads),
        "VALID" => Padding::default(),
        "SAME_UPPER" => Padding::SameUpper,
        "SAME_LOWER" => Padding::SameLower,
        other => bail!(Format, "'{other}' is not a kind of padding"),
    };
    Ok(Window {
        strides: size_list(node, "strides")?,
        dilations: size_list(node, "dilations")?,
        padding,
    })
}

pub(super) fn convolution(node: Node<'_, '_, '_>) -> Result<(Window, usize)> {
    // The weights have the same sizes.
    node.ignore(&["kernel_shape"]);
    Ok((window(node)?, sizes(&[node.int("group")?.unwrap_or(1)])?[0]))
}

fn scale_channels(
    node: Node<'_, '_, '_>,
    mut value: ValueId,
    scale: ValueId,
    shift: ValueId,
) -> Result<ValueId> {
    let like = value;
    for (op, vector) in [(Binary::Mul, scale), (Binary::Add, shift)] {
        let vector = node.cast(vector, node.dtype(like))?;
        let aligned = node.apply(Reshape::PerChannel, &[vector, like])?;
        value = node.apply(op, &[value, aligned])?;
    }
    Ok(value)
}

fn batch_norm(node: Node<'_, '_, '_>) -> Result<ValueId> {
    node.ignore(&["momentum"]);
    ensure!(!node.flag("training_mode", false)?, Unsupported, "training mode is not supported");
    ensure!(
        node.flag("spatial", true)?,
        Unsupported,
        "statistics for each position are not supported"
    );
    let variance = node.input(4)?;
    let epsilon = node.number(node.float("epsilon")?.unwrap_or(1e-5), variance)?;
    let variance = node.apply(Binary::Add, &[variance, epsilon])?;
    let deviation = node.apply(Unary::Sqrt, &[variance])?;
    let scale = node.apply(Binary::Div, &[node.input(1)?, deviation])?;
    let scaled_mean = node.apply(Binary::Mul, &[node.input(3)?, scale])?;
    let shift = node.apply(Binary::Sub, &[node.input(2)?, scaled_mean])?;
    scale_channels(node, node.input(0)?, scale, shift)
}

fn normalize(node: Node<'_, '_, '_>, lane: Lane, center: bool) -> Result<ValueId> {
    node.apply(
        Normalize { lane, center, epsilon: node.float("epsilon")?.unwrap_or(1e-5) },
        &[node.input(0)?],
    )
}

fn layer_norm(node: Node<'_, '_, '_>, center: bool) -> Result<ValueId> {
    // The kernel's statistics are in `f32` or better.
    node.ignore(&["stash_type"]);
    let normalized = normalize(node, Lane::From(node.int("axis")?.unwrap_or(-1)), center)?;
    let scaled = node.apply(Binary::Mul, &[normalized, node.input(1)?])?;
    node.optional(2).map_or(Ok(scaled), |bias| node.apply(Binary::Add, &[scaled, bias]))
}

fn dropout(node: Node<'_, '_, '_>) -> Result<Vec<ValueId>> {
    node.ignore(&["ratio", "seed"]);
    let training = node.optional(2);
    let is_off = |flag| node.builder.settle(flag).is_some_and(|flag| flag.bytes() == [0]);
    ensure!(training.is_none_or(is_off), Unsupported, "training mode is not supported");
    let data = node.input(0)?;
    let kept = if node.opset() < 10 { node.number(1.0, data)? } else { node.builder.scalar(true) };
    let shape = node.apply(ShapeOf::ALL, &[data])?;
    Ok(vec![data, node.apply(Expand, &[kept, shape])?])
}
