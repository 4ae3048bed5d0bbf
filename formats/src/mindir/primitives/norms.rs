//! Batch, layer, group and RMS normalisation, and their gradients.

use stepwell_components::Result;
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Lane, Normalize};

use super::activations::step;
use super::products::{beside_channels, per_channel, sum_per_channel};
use super::{Key, Node, Table, axis, channels_first, span};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .many("BatchNorm", |node| {
            channels_first(node, (8, "format"))?;
            let epsilon = node.float((6, "epsilon"))?;
            let [y, mean, variance] = batch_norm(node, epsilon, (7, "momentum"))?;
            Ok(vec![y, mean, variance, mean, variance])
        })
        .many("BatchNormGrad", |node| {
            channels_first(node, (8, "format"))?;
            let rate = rate(node.operand(4)?, node.float((7, "epsilon"))?);
            batch_gradients(node, node.operand(3)?, rate, node.flag((6, "is_training"))?)
        })
        .many("BatchNormExt", |node| {
            let [y, mean, variance] = batch_norm(node, node.float(7)?, 6)?;
            Ok(vec![y, mean, rate(variance, node.float(7)?)])
        })
        .many("BatchNormGradExt", |node| {
            batch_gradients(node, node.operand(5)?, node.operand(6)?, node.flag(7)?)
        })
        .many("LayerNorm", |node| {
            let first = axis(node.int((3, "begin_norm_axis"))?, node.rank(0)?)?;
            Ok(layer_norm(node, first, 1, node.float((5, "epsilon"))?)?.into())
        })
        .many("LayerNormGrad", |node| {
            let ([x, dy, variance, mean, scale], rank) = (node.operands()?, node.rank(0)?);
            let first = axis(node.int((5, "begin_norm_axis"))?, rank)?;
            let shared = axis(node.int((6, "begin_params_axis"))?, rank)?;
            let rate = rate(variance, node.float_or("epsilon", 1e-12)?);
            Ok(layer_gradients([dy, (x - mean) * rate, rate, scale], [shared, first, rank]))
        })
        .many("LayerNormExt", |node| {
            let (first, epsilon) = (node.rank(0)? - node.length(1)? as i64, node.float(4)?);
            let [y, mean, variance] = layer_norm(node, axis(first, node.rank(0)?)?, 2, epsilon)?;
            Ok(vec![y, mean, rate(variance, epsilon)])
        })
        .many("LayerNormGradExt", |node| {
            let ([dy, x], mean, rate, rank) =
                (node.operands()?, node.operand(3)?, node.operand(4)?, node.rank(0)?);
            let (first, scale) = (
                axis(rank - node.length(2)? as i64, rank)?,
                node.optional(5)?.unwrap_or(x.number(1)),
            );
            Ok(layer_gradients([dy, (x - mean) * rate, rate, scale], [first, first, rank]))
        })
        .many("GroupNorm", group_norm)
        .many("GroupNormGrad", group_gradients)
        .many("RmsNorm", |node| {
            let ([x, scale], epsilon, lanes) =
                (node.operands()?, node.float((2, "epsilon"))?, span(-node.rank(1)?, 0));
            let op = Normalize {
                lane: Lane::From(-node.rank(1)?),
                center: false,
                epsilon: epsilon as f32,
            };
            Ok(vec![x.apply(op) * scale, rate(x.square().mean(&lanes[..]), epsilon)])
        })
        .many("RmsNormGrad", |node| {
            let ([dy, x, rate, scale], rank) = (node.operands()?, node.rank(0)?);
            let (unit, scaled, first) = (x * rate, dy * scale, rank - node.rank(3)?);
            let by_input = (scaled - unit * (scaled * unit).mean(&span(first, rank)[..])) * rate;
            Ok(vec![by_input, sum_before(dy * unit, first)])
        })
        .one("L2Normalize", |node| {
            Ok(node.operand(0)? / length(node)?.max(node.float("epsilon")?.sqrt()))
        })
        .one("L2NormalizeGrad", |node| {
            let ([_, y, dy], length, least) =
                (node.operands()?, length(node)?, node.float("epsilon")?.sqrt());
            let along = (dy * y).sum(node.list("axis")?) * step(length - least);
            Ok((dy - y * along) / length.max(least))
        });
}

/// What scales a tensor of this variance to a variance of 1.
fn rate(variance: Expr<'_>, epsilon: f64) -> Expr<'_> {
    1.0 / (variance + epsilon).sqrt()
}

/// The mean and the variance along `axes`, which stay with size 1.
fn moments<'c>(x: Expr<'c>, axes: &[i64]) -> [Expr<'c>; 2] {
    let mean = x.mean(axes);
    [mean, (x - mean).square().mean(axes)]
}

/// The gradient by a norm's input, from that by `unit`, which is the input normalised along `axes`.
fn through_norm<'c>(dy: Expr<'c>, unit: Expr<'c>, rate: Expr<'c>, axes: &[i64]) -> Expr<'c> {
    (dy - dy.mean(axes) - unit * (dy * unit).mean(axes)) * rate
}

/// The sums over the axes before `first`, without those axes.
fn sum_before(x: Expr<'_>, first: i64) -> Expr<'_> {
    let axes = &span(0, first)[..];
    if first > 0 { x.sum(axes).squeeze(axes) } else { x }
}

/// How many elements each channel of the node's first input has.
fn channel_size<'c>(node: &Node<'c>) -> Result<Expr<'c>> {
    let sizes = node.shape(0)?.gather(0, node.graph.list(&beside_channels(node)?[..]));
    Ok(sizes.product().cast(node.dtype()?))
}

/// The result, and the mean and the variance that it used. Training updates the running ones.
fn batch_norm<'c>(
    node: &Node<'c>,
    epsilon: f64,
    momentum: impl Into<Key>,
) -> Result<[Expr<'c>; 3]> {
    let (x, rank) = (node.operand(0)?, node.rank(0)?);
    let (scale, shift) =
        (node.optional(1)?.unwrap_or(x.number(1)), node.optional(2)?.unwrap_or(x.number(0)));
    if !node.flag((5, "is_training"))? {
        let (mean, variance) = (node.operand(3)?, node.operand(4)?);
        let scale = scale * rate(variance, epsilon);
        return Ok([
            x * per_channel(scale, rank) + per_channel(shift - mean * scale, rank),
            mean,
            variance,
        ]);
    }
    let [mean, variance] = moments(x, &beside_channels(node)?).map(Expr::flatten);
    let (count, momentum) = (channel_size(node)?, node.float(momentum)?);
    for (position, batch) in [(3, mean), (4, variance * (count / (count - 1.0).max(1)))] {
        if let Some(running) = node.optional(position)? {
            node.write(position, running * (1.0 - momentum) + batch * momentum)?;
        }
    }
    let scale = per_channel(scale * rate(variance, epsilon), rank);
    let shift = per_channel(shift.expand(mean.shape()), rank);
    Ok([(x - per_channel(mean, rank)) * scale + shift, mean, variance])
}

/// The gradients by the input, the scale and the shift. The first three inputs are `dy`, `x` and
/// the scale.
fn batch_gradients<'c>(
    node: &Node<'c>,
    mean: Expr<'c>,
    rate: Expr<'c>,
    trains: bool,
) -> Result<Vec<Expr<'c>>> {
    let ([dy, x], rank) = (node.operands()?, node.rank(0)?);
    let aligned = |vector| per_channel(vector, rank);
    let (centred, scale) =
        (x - aligned(mean), node.optional(2)?.map_or(rate, |scale| scale * rate));
    let (by_scale, by_shift) =
        (sum_per_channel(node, dy * centred)? * rate, sum_per_channel(node, dy)?);
    let count = channel_size(node)?;
    let dy = match trains {
        true => {
            dy - aligned(by_shift / count) - (x - aligned(mean)) * aligned(by_scale * rate / count)
        }
        false => dy,
    };
    Ok(vec![dy * aligned(scale), by_scale, by_shift])
}

/// Normalises the axes from `first` on. The shift is the input after the one at `scale`.
fn layer_norm<'c>(
    node: &Node<'c>,
    first: i64,
    scale: usize,
    epsilon: f64,
) -> Result<[Expr<'c>; 3]> {
    let (x, rank) = (node.operand(0)?, node.rank(0)?);
    let unit = x.apply(Normalize {
        lane: Lane::From(first - rank),
        center: true,
        epsilon: epsilon as f32,
    });
    let scaled = node.optional(scale)?.map_or(unit, |scale| unit * scale);
    let [mean, variance] = moments(x, &span(first, rank));
    Ok([node.optional(scale + 1)?.map_or(scaled, |shift| scaled + shift), mean, variance])
}

/// The scale is shared over the axes before `shared`, and those from `first` on are normalised.
fn layer_gradients<'c>(
    [dy, unit, rate, scale]: [Expr<'c>; 4],
    [shared, first, rank]: [i64; 3],
) -> Vec<Expr<'c>> {
    let by_input = through_norm(dy * scale, unit, rate, &span(first, rank));
    vec![by_input, sum_before(dy * unit, shared), sum_before(dy, shared)]
}

fn grouped(x: Expr<'_>, groups: i64) -> Expr<'_> {
    x.reshape((x.dim(0), groups, -1))
}

fn group_norm<'c>(node: &Node<'c>) -> Result<Vec<Expr<'c>>> {
    let (x, rank, epsilon) =
        (grouped(node.operand(0)?, node.int(1)?), node.rank(0)?, node.float(4)?);
    let unit = x.apply(Normalize { lane: Lane::From(2), center: true, epsilon: epsilon as f32 });
    let unit = unit.reshape(node.shape(0)?);
    let scaled = node.optional(2)?.map_or(unit, |scale| unit * per_channel(scale, rank));
    let y = node.optional(3)?.map_or(scaled, |shift| scaled + per_channel(shift, rank));
    let [mean, variance] = moments(x, &[2]).map(|moment| moment.squeeze(2));
    Ok(vec![y, mean, rate(variance, epsilon)])
}

fn group_gradients<'c>(node: &Node<'c>) -> Result<Vec<Expr<'c>>> {
    let ([dy, x, mean, rate], groups, shape) = (node.operands()?, node.int(5)?, node.shape(0)?);
    let (rank, rate) = (node.rank(0)?, rate.unsqueeze(2));
    let unit = (grouped(x, groups) - mean.unsqueeze(2)) * rate;
    let scaled = node.optional(4)?.map_or(dy, |scale| dy * per_channel(scale, rank));
    let by_input = through_norm(grouped(scaled, groups), unit, rate, &[2]).reshape(shape);
    Ok(vec![by_input, sum_per_channel(node, dy * unit.reshape(shape))?, sum_per_channel(node, dy)?])
}

fn length<'c>(node: &Node<'c>) -> Result<Expr<'c>> {
    Ok(node.operand(0)?.square().sum(node.list("axis")?).sqrt())
}
