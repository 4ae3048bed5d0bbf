//! Losses and their gradients.

use stepwell_components::{DType, Result};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Binary, GatherElements, Lane, Reduction, Softmax, Unary};

use super::activations::{sigmoid, softplus};
use super::{Node, Table};

/// What keeps the logarithms and the quotients of binary cross-entropy finite.
const TINY: f64 = 1e-12;

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("SparseSoftmaxCrossEntropyWithLogits", sparse_entropy)
        .many("SoftmaxCrossEntropyWithLogits", |node| {
            let [logits, targets] = node.operands()?;
            let logs = softmax(logits, true);
            Ok(vec![-(logs * targets).sum(-1).squeeze(-1), logs.exp() - targets])
        })
        .many("NLLLoss", |node| {
            let (labels, weights) = classes(node, 1, 4)?;
            let picked = node.graph.apply(GatherElements(1), &[node.operand(0)?, labels]);
            let (losses, total) =
                ((-picked * weights).when(!!weights, 0), weights.reduce_all(Reduction::Sum));
            let loss = match reduction(node, 3)? {
                "none" => losses.squeeze(1),
                "mean" => losses.reduce_all(Reduction::Sum) / total,
                _ => losses.reduce_all(Reduction::Sum),
            };
            Ok(vec![loss, total])
        })
        .one("NLLLossGrad", |node| {
            let (dy, (labels, weights)) = (node.operand(1)?.reshape([-1, 1]), classes(node, 2, 6)?);
            let dy = if reduction(node, 5)? == "mean" { dy / node.operand(4)? } else { dy };
            Ok(dy.zeros(node.shape(0)?).scatter(
                1,
                labels,
                (-dy * weights).when(!!weights, 0),
                None,
            ))
        })
        .one("MSELossExt", |node| reduced(node, difference(node, 0)?.square(), 2))
        .one("MSELossGradExt", |node| chain(node, 0, difference(node, 1)? * 2.0, 3))
        .one("L1LossExt", |node| reduced(node, difference(node, 0)?.abs(), 2))
        .one("L1LossBackwardExt", |node| chain(node, 0, difference(node, 1)?.apply(Unary::Sign), 3))
        .one("SmoothL1Loss", |node| {
            let (distance, beta) = (difference(node, 0)?.abs(), node.float((2, "beta"))?);
            let near = distance.square() * (0.5 / beta);
            reduced(node, near.when(distance.less(beta), distance - 0.5 * beta), 3)
        })
        .one("SmoothL1LossGrad", |node| {
            chain(node, 2, (difference(node, 0)? / node.float((3, "beta"))?).max(-1).min(1), 4)
        })
        .one("KLDivLoss", |node| {
            let [logs, targets] = node.operands()?;
            reduced(node, (targets * (targets.log() - logs)).when(targets.greater(0), 0), 2)
        })
        .one("KLDivLossGrad", |node| chain(node, 0, -node.operand(2)?.max(0), 3));
    binary_entropies(table);
}

fn binary_entropies(table: &mut Table<'_>) {
    table
        .one("BinaryCrossEntropy", |node| {
            let [x, targets] = node.operands()?;
            let losses = -(targets * (x + TINY).log() + (1.0 - targets) * (1.0 - x + TINY).log());
            reduced(node, weighted(node, losses, 2)?, 3)
        })
        .one("BinaryCrossEntropyGrad", |node| {
            let [x, targets] = node.operands()?;
            chain(node, 2, weighted(node, (x - targets) / (x * (1.0 - x)).max(TINY), 3)?, 4)
        })
        .binary("SigmoidCrossEntropyWithLogits", |x, targets| softplus(x) - x * targets)
        .one("SigmoidCrossEntropyWithLogitsGrad", |node| {
            node.operands().map(|[x, targets, dy]| (sigmoid(x) - targets) * dy)
        })
        .one("BCEWithLogitsLoss", |node| {
            let [x, targets] = node.operands()?;
            let losses = (1.0 - targets) * softplus(x) + weighted(node, targets, 3)? * softplus(-x);
            reduced(node, weighted(node, losses, 2)?, 4)
        })
        .one("BinaryCrossEntropyWithLogitsBackward", |node| {
            let [_, x, targets] = node.operands()?;
            let slope = (1.0 - targets) * sigmoid(x) - weighted(node, targets, 4)? * sigmoid(-x);
            chain(node, 0, weighted(node, slope, 3)?, 5)
        });
}

fn softmax(logits: Expr<'_>, log: bool) -> Expr<'_> {
    logits.apply(Softmax { lane: Lane::Along(-1), log })
}

/// Labels as a column. As an index, a negative one would count from the end.
fn column(labels: Expr<'_>) -> Expr<'_> {
    labels.require(labels.at_least(0), "a label is negative").reshape([-1, 1])
}

fn sparse_entropy<'c>(node: &Node<'c>) -> Result<Expr<'c>> {
    let (logs, labels) = (softmax(node.operand(0)?, true), column(node.tensor(1)?));
    if !node.flag("is_grad")? {
        return Ok(-node
            .graph
            .apply(GatherElements(1), &[logs, labels])
            .reduce_all(Reduction::Mean));
    }
    let (batch, ones) =
        (node.shape(0)?.at(0, 0).cast(logs.dtype()), logs.number(-1).expand(labels.shape()));
    Ok(logs.exp().scatter(1, labels, ones, Some(Binary::Add)) / batch)
}

/// The labels at `position` as a column, and their weights from the next input. An ignored label
/// becomes class 0 with weight 0.
fn classes<'c>(node: &Node<'c>, position: usize, ignored: usize) -> Result<(Expr<'c>, Expr<'c>)> {
    let labels = node.tensor_as(position, DType::I64)?.reshape([-1, 1]);
    let counts = !labels.equal(node.float_or((ignored, "ignore_index"), -100.0)? as i64);
    let labels = column(labels.when(counts, 0));
    Ok((labels, node.operand(position + 1)?.gather(0, labels).when(counts, 0)))
}

fn difference<'c>(node: &Node<'c>, first: usize) -> Result<Expr<'c>> {
    Ok(node.operand(first)? - node.operand(first + 1)?)
}

fn weighted<'c>(node: &Node<'c>, x: Expr<'c>, weights: usize) -> Result<Expr<'c>> {
    Ok(node.optional(weights)?.map_or(x, |weights| x * weights))
}

fn reduction(node: &Node<'_>, position: usize) -> Result<&'static str> {
    node.option((position, "reduction"), &["sum", "mean", "none", "batchmean"])
}

/// What a sum of `losses` is divided by.
fn divisor<'c>(reduction: &str, losses: Expr<'c>) -> Expr<'c> {
    let count = match reduction {
        "mean" => losses.shape().reduce_all(Reduction::Prod),
        "batchmean" => losses.shape().at(0, 0),
        _ => losses.number(1),
    };
    count.cast(losses.dtype())
}

fn reduced<'c>(node: &Node<'c>, losses: Expr<'c>, position: usize) -> Result<Expr<'c>> {
    Ok(match reduction(node, position)? {
        "none" => losses,
        reduction => losses.reduce_all(Reduction::Sum) / divisor(reduction, losses),
    })
}

/// The gradient through a reduction, from the input `dy` and the `slope` of each element's loss.
fn chain<'c>(node: &Node<'c>, dy: usize, slope: Expr<'c>, position: usize) -> Result<Expr<'c>> {
    Ok(slope * (node.operand(dy)? / divisor(reduction(node, position)?, slope)))
}
