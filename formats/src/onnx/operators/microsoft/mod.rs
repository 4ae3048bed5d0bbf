//! The fused operators that ONNX Runtime's optimisers write, in the domain `com.microsoft`.
//!
//! Each is spelled out in the forms that this engine's own rewrites fuse again.

mod attention;

use stepwell_components::{DType, Result, bail};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Conv, Lane, Normalize, Transpose, Unary};

use super::activations::swish;
use super::layers::convolution;
use super::matrices::{gemm, times};
use super::norms::statistics;
use super::{Composed, Table};

pub(super) fn register(table: &mut Table<'_>) {
    let table = &mut table.domain("com.microsoft");
    attention::register(table);
    table
        .one("Gelu", |node| node.forward(Unary::Gelu))
        .formula("BiasGelu", |node| Ok((node.input(0)? + node.input(1)?).apply(Unary::Gelu)))
        .formula("FastGelu", |node| Ok(node.plus(node.input(0)?, 1).apply(Unary::GeluTanh)))
        .formula("QuickGelu", |node| Ok(swish(node.input(0)?, node.float_or("alpha", 1.702)?)))
        .formula("FusedMatMul", |node| {
            let product = operand(node, 0, "A")?.matmul(operand(node, 1, "B")?);
            Ok(times(product, node.float_or("alpha", 1.0)?))
        })
        .formula("FusedGemm", |node| {
            let parameters = [node.float("activation_alpha")?, node.float("activation_beta")?];
            activate(node, gemm(node)?, &parameters.into_iter().flatten().collect::<Vec<_>>())
        })
        .formula("FusedConv", |node| {
            let (window, groups) = convolution(&node)?;
            let inputs: Vec<_> = node.inputs::<2>()?.into_iter().chain(node.optional(2)).collect();
            let result = node.plus(node.graph.apply(Conv { window, groups }, &inputs), 3);
            activate(node, result, node.floats("activation_params")?.unwrap_or_default())
        })
        .compose_many("SkipLayerNormalization", |node| skip_norm(node, true))
        .compose_many("SkipSimplifiedLayerNormalization", |node| skip_norm(node, false))
        .compose_many("EmbedLayerNormalization", embed_norm);
}

fn operand<'c>(node: Composed<'c>, index: usize, letter: &str) -> Result<Expr<'c>> {
    let mut matrices = node.input(index)?;
    for (flag, op) in [("transBatch", Transpose::FirstTo(-2)), ("trans", Transpose::Matrices)] {
        if node.flag(&format!("{flag}{letter}"), false)? {
            matrices = matrices.apply(op);
        }
    }
    Ok(matrices)
}

fn activate<'c>(node: Composed<'c>, x: Expr<'c>, parameters: &[f32]) -> Result<Expr<'c>> {
    Ok(x.apply(match (node.text("activation")?.unwrap_or_default(), parameters) {
        ("", _) => return Ok(x),
        ("Relu", _) => Unary::Relu,
        ("Tanh", _) => Unary::Tanh,
        ("Sigmoid", _) => Unary::Sigmoid,
        ("Softplus", _) => Unary::Softplus,
        ("HardSwish", _) => Unary::HardSwish,
        ("LeakyRelu", &[slope, ..]) => Unary::LeakyRelu(slope),
        ("HardSigmoid", &[alpha, beta]) => Unary::HardSigmoid(alpha, beta),
        ("Clip", &[low, high]) => Unary::Clip(low, high),
        (other, _) => bail!(Unsupported, "activation '{other}' of {parameters:?} is not supported"),
    }))
}

fn normalization(node: Composed<'_>, center: bool) -> Result<Normalize> {
    Ok(Normalize { lane: Lane::From(-1), center, epsilon: node.float_or("epsilon", 1e-12)? })
}

/// The normalised sum, its mean and inverse deviation, and the sum.
fn skip_norm<'c>(node: Composed<'c>, center: bool) -> Result<Vec<Expr<'c>>> {
    let ([x, skip, scale], op) = (node.inputs()?, normalization(node, center)?);
    let plus = |x: Expr<'c>, term: Option<Expr<'c>>| term.map_or(x, |term| x + term.widen());
    // The bias comes first, so that it joins the product that made the input.
    let sum = plus(x.widen(), node.optional(if center { 4 } else { 3 })) + skip.widen();
    let result = plus(sum.apply(op) * scale.widen(), node.optional(3).filter(|_| center));
    let (mean, inverse) = statistics(sum, -1, op);
    let mean = if center { mean } else { mean.zeros(mean.shape()) };
    Ok(vec![
        result.cast(x.dtype()),
        mean.cast(DType::F32),
        inverse.cast(DType::F32),
        sum.cast(x.dtype()),
    ])
}

/// The normalised sum of embeddings, the length of each sequence, and the sum.
fn embed_norm(node: Composed<'_>) -> Result<Vec<Expr<'_>>> {
    node.ignore(&["mask_index_type"]);
    let (words, dtype) = (node.input(0)?, node.input(2)?.dtype());
    let embed = |table, ids| node.input(table).map(|table| table.gather(0, ids).widen());
    let mut sum =
        embed(2, words)? + embed(3, node.optional(8).unwrap_or_else(|| words.dim(1).iota()))?;
    if let Some(segments) = node.optional(1) {
        sum = sum + embed(4, segments)?;
    }
    let result = sum.apply(normalization(node, true)?) * node.input(5)?.widen();
    let result = node.optional(6).map_or(result, |shift| result + shift.widen());
    let lengths = match node.optional(7) {
        Some(mask) => mask.equal(1).cast(DType::I32).sum(1).squeeze(1),
        None => node.graph.scalar(0i32).expand(words.dim(0)),
    };
    Ok(vec![result.cast(dtype), lengths, sum.cast(dtype)])
}
