//! Normalisations.

use stepwell_components::{DType, Result, bail, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Lane, Normalize, Reduce, ReduceAxes, Reduction, Reshape, Unary};

use super::{Composed, Table};
use crate::onnx::tensor::dtype;

/// The most channels in a window of `LRN`, which becomes a node for each.
const MOST_NEIGHBOURS: i64 = 1024;

pub(super) fn register(table: &mut Table<'_>) {
    table
        .compose_many("BatchNormalization", batch_norm)
        .formula("InstanceNormalization", |node| {
            let [x, scale, shift] = node.inputs()?;
            Ok(scale_channels(x.apply(normalize(node, Lane::From(2), true)?), scale, shift))
        })
        .formula("GroupNormalization", group_norm)
        .compose_many("LayerNormalization", |node| layer_norm(node, true))
        .compose_many("RMSNormalization", |node| layer_norm(node, false))
        // ONNX Runtime puts this one of its own in the default domain.
        .compose_many("SimplifiedLayerNormalization", |node| layer_norm(node, false))
        .formula("MeanVarianceNormalization", |node| {
            let (x, axes) = (node.input(0)?, node.ints("axes")?.unwrap_or(&[0, 2, 3]));
            let op = Reduce {
                reduction: Reduction::Mean,
                axes: ReduceAxes::ListedOrAll,
                keep_dims: true,
            };
            let mean = |x| node.graph.apply(op, &[x, node.graph.list(axes)]);
            let centered = x - mean(x);
            Ok(centered / (mean(centered.square()).sqrt() + node.float_or("epsilon", 1e-9)?))
        })
        .formula("LpNormalization", |node| {
            let (x, axis) = (node.input(0)?, node.int_or("axis", -1)?);
            let norm = match node.int_or("p", 2)? {
                1 => x.abs().sum(axis),
                2 => x.square().sum(axis).sqrt(),
                other => bail!(Format, "p is {other}, not 1 or 2"),
            };
            Ok(x / norm.number(1).when(norm.equal(0), norm))
        })
        .formula("LRN", local_response);
}

fn normalize(node: Composed<'_>, lane: Lane, center: bool) -> Result<Normalize> {
    Ok(Normalize { lane, center, epsilon: node.float_or("epsilon", 1e-5)? })
}

fn scale_channels<'c>(x: Expr<'c>, scale: Expr<'c>, shift: Expr<'c>) -> Expr<'c> {
    let aligned = |vector: Expr<'c>| x.graph().apply(Reshape::PerChannel, &[vector, x]);
    x * aligned(scale) + aligned(shift)
}

fn batch_norm(node: Composed<'_>) -> Result<Vec<Expr<'_>>> {
    let given = node.inputs::<5>()?;
    let (x, momentum) = (given[0].widen(), node.float_or("momentum", 0.9)?);
    let [_, scale, shift, mean, variance] = given.map(|input| input.cast(x.dtype()));
    let (epsilon, is_spatial) = (node.float_or("epsilon", 1e-5)?, node.flag("spatial", true)?);
    let normalized = |mean, variance| {
        let deviation: Expr<'_> = variance;
        let scale = scale / (deviation + epsilon).sqrt();
        let shift = shift - scale * mean;
        let result = if is_spatial { scale_channels(x, scale, shift) } else { x * scale + shift };
        result.cast(given[0].dtype())
    };
    // Before opset 14, asking for the statistics is what selects training.
    if !node.flag("training_mode", node.opset() < 14 && (1..5).any(|output| node.wants(output)))? {
        return Ok(vec![normalized(mean, variance)]);
    }
    let features = x.reshape((x.dim(0), mean.shape().product(), -1));
    let own_mean = features.mean([0, 2]);
    let own_variance = (features - own_mean).square().mean([0, 2]);
    let [own_mean, own_variance] = [own_mean, own_variance].map(|own| own.reshape(mean.shape()));
    let statistics = [
        mean * momentum + own_mean * (1.0 - momentum),
        variance * momentum + own_variance * (1.0 - momentum),
        own_mean,
        own_variance,
    ];
    let statistics = statistics.map(|statistic| statistic.cast(given[3].dtype()));
    Ok([&[normalized(own_mean, own_variance)], &statistics[..]].concat())
}

fn group_norm(node: Composed<'_>) -> Result<Expr<'_>> {
    node.ignore(&["stash_type"]);
    let ([x, scale, shift], groups) = (node.inputs()?, node.count("num_groups", None)?);
    let grouped = x.reshape((x.dim(0), groups, x.dim(1) / groups, x.dims_after(1)));
    let normalized = grouped.apply(normalize(node, Lane::From(2), true)?);
    // Opset 21 changed the scale and shift from one for each group to one for each channel.
    Ok(match node.opset() {
        ..21 => scale_channels(normalized, scale, shift).reshape(x.shape()),
        _ => scale_channels(normalized.reshape(x.shape()), scale, shift),
    })
}

/// The result, then the mean if it is subtracted, then the inverse deviation.
fn layer_norm(node: Composed<'_>, center: bool) -> Result<Vec<Expr<'_>>> {
    let ([x, scale], axis) = (node.inputs()?, node.int_or("axis", -1)?);
    let stash = node.int("stash_type")?.map_or(Ok(DType::F32), dtype)?;
    let (op, result_type) = (normalize(node, Lane::From(axis), center)?, scale.dtype());
    let scaled = x.widen().apply(op).cast(scale.widen().dtype()) * scale.widen();
    let result = node.optional(2).map_or(scaled, |shift| scaled + shift.widen());
    let mut results = vec![result.cast(result_type)];
    if node.output_count() > 1 {
        let (mean, inverse) = statistics(x.widen(), axis, op);
        results.extend(center.then_some(mean).into_iter().chain([inverse]).map(|x| x.cast(stash)));
    }
    Ok(results)
}

/// The mean and the inverse deviation that `op` uses on the axes from `axis` on.
pub(super) fn statistics(x: Expr<'_>, axis: i64, op: Normalize) -> (Expr<'_>, Expr<'_>) {
    let axes = x.rank().iota().slice(0, axis, i64::MAX);
    let mean = x.mean(axes);
    let centered = if op.center { x - mean } else { x };
    (mean, (centered.square().mean(axes) + op.epsilon).sqrt().apply(Unary::Reciprocal))
}

fn local_response(node: Composed<'_>) -> Result<Expr<'_>> {
    let (x, size) = (node.input(0)?, node.count("size", None)?);
    ensure!(size <= MOST_NEIGHBOURS, Unsupported, "its size is over {MOST_NEIGHBOURS}");
    let (squares, channels) = (x.square().pad(1, [(size - 1) / 2, size / 2], 0), x.dim(1));
    let shifted = |start| squares.slice(1, start, channels + start);
    let sum = (1..size).fold(shifted(0), |sum, start| sum + shifted(start));
    let base = sum * (node.float_or("alpha", 1e-4)? / size as f32) + node.float_or("bias", 1.0)?;
    Ok(x * (base.log() * -node.float_or("beta", 0.75)?).exp())
}
