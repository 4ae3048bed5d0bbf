//! Loss functions.

use stepwell_components::{DType, Result};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{GatherElements, Lane, Reduction, Softmax};

use super::{Composed, Table};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .formula("NegativeLogLikelihoodLoss", |node| negative_likelihood(node, node.input(0)?))
        .compose_many("SoftmaxCrossEntropyLoss", |node| {
            let scores = node.input(0)?;
            let logs = scores.widen().apply(Softmax { lane: Lane::Along(1), log: true });
            Ok([negative_likelihood(node, logs)?, logs].map(|x| x.cast(scores.dtype())).into())
        });
}

fn negative_likelihood<'c>(node: Composed<'c>, logs: Expr<'c>) -> Result<Expr<'c>> {
    let labels = node.input(1)?.cast(DType::I64);
    let is_kept = node.int("ignore_index")?.map(|ignored| !labels.equal(ignored));
    let kept = |x: Expr<'c>| is_kept.map_or(x, |is_kept| x.when(is_kept, 0));
    let labels = kept(labels);
    let picked = node.graph.apply(GatherElements(1), &[logs, labels.unsqueeze(1)]).squeeze(1);
    let weights = match node.optional(2) {
        Some(weights) => weights.widen().gather(0, labels),
        None => logs.number(1).expand(labels.shape()),
    };
    let (losses, total) = (kept(-picked * weights), |x: Expr<'c>| x.reduce_all(Reduction::Sum));
    let ways = [("mean", Some(Reduction::Mean)), ("sum", Some(Reduction::Sum)), ("none", None)];
    Ok(match node.choice("reduction", &ways)? {
        Some(Reduction::Mean) => total(losses) / total(kept(weights)),
        Some(_) => total(losses),
        None => losses,
    })
}
