//! Operators that make a tensor from a few numbers.

use std::f64::consts::{LN_10, TAU};

use stepwell_components::{DType, Result, Tensor, error};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Range, Unary};

use super::{Composed, Table};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .compose("Constant", constant)
        .compose("ConstantOfShape", |node| {
            let value = node.tensor("value")?.unwrap_or_else(|| Tensor::scalar(0f32));
            Ok(node.graph.constant(value.reshape(&[])?).expand(node.input(0)?))
        })
        .formula("Range", |node| {
            node.ignore(&["stash_type"]);
            Ok(node.graph.apply(Range, &node.inputs::<3>()?))
        })
        .compose("EyeLike", |node| {
            let x = node.input(0)?;
            let ones = (x.positions(1) - x.positions(0)).equal(node.int_or("k", 0)?);
            Ok(ones.cast(node.dtype_or("dtype", x.dtype())?))
        })
        .compose("HannWindow", |node| window(node, &[0.5, -0.5]))
        .compose("HammingWindow", |node| match node.opset() {
            ..29 => window(node, &[25.0 / 46.0, -21.0 / 46.0]),
            _ => {
                let (alpha, beta) = (node.float_or("alpha", 0.54)?, node.float_or("beta", 0.46)?);
                window(node, &[alpha.into(), (-beta).into()])
            }
        })
        .compose("BlackmanWindow", |node| window(node, &[0.42, -0.5, 0.08]))
        .compose("MelWeightMatrix", mel_weights);
}

fn constant(node: Composed<'_>) -> Result<Expr<'_>> {
    let forms = [
        node.tensor("value")?,
        node.sparse_tensor("sparse_value")?,
        node.float("value_float")?.map(Tensor::scalar),
        node.int("value_int")?.map(Tensor::scalar),
        node.floats("value_floats")?.map(Tensor::vector),
        node.ints("value_ints")?.map(Tensor::vector),
    ];
    let tensor = forms.into_iter().flatten().next();
    Ok(node.graph.constant(tensor.ok_or_else(|| error!(Unsupported, "strings are not supported"))?))
}

/// A sum of cosines, with a weight for each harmonic.
fn window<'c>(node: Composed<'c>, weights: &[f64]) -> Result<Expr<'c>> {
    let size = node.input(0)?.cast(DType::F64);
    let angles = size.iota() * TAU / (size - i64::from(!node.flag("periodic", true)?));
    let harmonics = (1..).zip(&weights[1..]);
    let sum = harmonics.fold(angles.number(weights[0]), |sum, (harmonic, &weight): (i64, _)| {
        sum + (angles * harmonic).apply(Unary::Cos) * weight
    });
    Ok(sum.cast(node.dtype_or("output_datatype", DType::F32)?))
}

/// A triangle for each band, between edges that are evenly spaced in mels.
fn mel_weights<'c>(node: Composed<'c>) -> Result<Expr<'c>> {
    let [bands, length, rate, lowest, highest] = node.inputs()?.map(|x| x.cast(DType::F64));
    let mels = |hertz: Expr<'c>| (hertz / 700).apply(Unary::Log1p) * (2595.0 / LN_10);
    let edges = (bands + 2).iota() * ((mels(highest) - mels(lowest)) / (bands + 2)) + mels(lowest);
    let edges =
        ((edges * (LN_10 / 2595.0)).apply(Unary::Expm1) * 700 * (length + 1) / rate).floor();
    let [left, peak, right] =
        [(0, -2), (1, -1), (2, i64::MAX)].map(|(start, end)| edges.slice(0, start, end));
    let bins = ((length / 2).floor() + 1).iota().unsqueeze(1);
    let slope = ((bins - left) / (peak - left).max(1)).min((right - bins) / (right - peak).max(1));
    let weights = bins.number(1).when(bins.equal(peak), slope.max(0));
    Ok(weights.cast(node.dtype_or("output_datatype", DType::F32)?))
}
