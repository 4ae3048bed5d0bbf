//! Activation functions.

use stepwell_components::{DType, Result};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::Unary;

use super::{Composed, Table};
use crate::onnx::Attributes;

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("LeakyRelu", |node| node.forward(Unary::LeakyRelu(node.float_or("alpha", 0.01)?)))
        .one("HardSigmoid", |node| {
            let (alpha, beta) = (node.float_or("alpha", 0.2)?, node.float_or("beta", 0.5)?);
            node.forward(Unary::HardSigmoid(alpha, beta))
        })
        .one("HardSwish", |node| node.forward(Unary::HardSwish))
        .one("Gelu", |node| node.forward(gelu(node)?))
        .compose("PRelu", |node| {
            let [x, slope] = node.inputs()?;
            Ok(x.apply(Unary::Relu) + x.min(0) * slope)
        })
        .formula("Elu", |node| Ok(elu(node.input(0)?, node.float_or("alpha", 1.0)?)))
        .formula("Selu", |node| {
            let alpha = node.float_or("alpha", 1.673_263_2)?;
            Ok(elu(node.input(0)?, alpha) * node.float_or("gamma", 1.050_701)?)
        })
        .formula("Celu", |node| {
            let (x, alpha) = (node.input(0)?, node.float_or("alpha", 1.0)?);
            Ok(x.max(0) + (x.min(0) / alpha).apply(Unary::Expm1) * alpha)
        })
        .formula("Softsign", |node| node.input(0).map(|x| x / (x.abs() + 1)))
        .formula("Mish", |node| node.input(0).map(|x| x * x.apply(Unary::Softplus).tanh()))
        .formula("ThresholdedRelu", |node| {
            let x = node.input(0)?;
            Ok(x.when(x.greater(node.float_or("alpha", 1.0)?), 0))
        })
        .formula("Shrink", shrink)
        .formula("Swish", |node| Ok(swish(node.input(0)?, node.float_or("alpha", 1.0)?)))
        .formula("SwiGLU", |node| {
            Ok(swish(node.input(0)?, node.float_or("alpha", 1.0)?) * node.input(1)?)
        })
        .formula("GeGLU", |node| Ok(node.input(0)?.apply(gelu(&node)?) * node.input(1)?));
}

fn gelu(node: &Attributes<'_>) -> Result<Unary> {
    node.choice("approximate", &[("none", Unary::Gelu), ("tanh", Unary::GeluTanh)])
}

fn elu(x: Expr<'_>, alpha: f32) -> Expr<'_> {
    x.max(0) + x.min(0).apply(Unary::Expm1) * alpha
}

/// `x * sigmoid(alpha * x)`
pub(super) fn swish(x: Expr<'_>, alpha: f32) -> Expr<'_> {
    if alpha == 1.0 { x.apply(Unary::Silu) } else { x * (x * alpha).apply(Unary::Sigmoid) }
}

/// `x`, as `f64` if it is of integers, for formulas that have fractions in them.
pub(super) fn real(x: Expr<'_>) -> Expr<'_> {
    if x.dtype().is_integer() { x.cast(DType::F64) } else { x }
}

fn shrink(node: Composed<'_>) -> Result<Expr<'_>> {
    let (bias, limit) = (node.float_or("bias", 0.0)?, node.float_or("lambd", 0.5)?);
    let x = real(node.input(0)?);
    Ok((x + bias).when(x.less(-limit), (x - bias).when(x.greater(limit), 0)))
}
