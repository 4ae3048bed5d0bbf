//! Fills, ranges, random tensors and dropout.

use stepwell_components::{DType, Result};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Distribution, Random, Range};

use super::{Node, Table};

const UNIT: Distribution = Distribution::Uniform(0.0, 1.0);

pub(super) fn register(table: &mut Table<'_>) {
    for (value, shaped, like, beside) in [
        (0, "Zeros", "ZerosLike ZerosLikeExt", "NewZeros"),
        (1, "Ones", "OnesLike OnesLikeExt", "NewOnes"),
    ] {
        table
            .one(shaped, move |node| Ok(number(node, value)?.expand(node.list(0)?)))
            .one(like, move |node| Ok(number(node, value)?.expand(node.shape(0)?)))
            .one(beside, move |node| Ok(number(node, value)?.expand(node.list(1)?)));
    }
    table
        .one("FillV2 FillScalar FillTensor", |node| Ok(node.scalar(1)?.expand(node.list(0)?)))
        .one("FullLike", |node| Ok(node.scalar(1)?.expand(node.shape(0)?)))
        .one("Range Arange", |node| Ok(node.graph.apply(Range, &node.operands::<3>()?)))
        .one("Eye", |node| Ok(node.list(0)?.iota().unsqueeze(1).equal(node.list(1)?.iota())))
        .one("StandardNormal", |node| Ok(draw(Distribution::Normal(0.0, 1.0), node.list(0)?)))
        .one("UniformReal", |node| Ok(draw(UNIT, node.list(0)?)))
        .many("Dropout", |node| dropout(node, node.shape(0)?))
        .many("Dropout2D Dropout3D", |node| {
            let shape = node.shape(0)?;
            dropout(
                node,
                node.graph.list((shape.slice(0, 0, 2), shape.number(1).expand(shape.shape() - 2))),
            )
        })
        .one("DropoutGrad", |node| {
            let [dy, mask] = node.operands()?;
            Ok(dy * mask * keep_scale(node.float("keep_prob")?))
        });
}

fn number<'c>(node: &Node<'c>, value: i64) -> Result<Expr<'c>> {
    Ok(node.graph.scalar(value).cast(node.dtype()?))
}

/// The numbers come from the session's seed. MindSpore's own sequence is not reproduced.
fn draw(distribution: Distribution, shape: Expr<'_>) -> Expr<'_> {
    let sequence = shape.graph().with_builder(|builder| builder.graph().value_count()) as u64;
    shape.apply(Random { distribution, dtype: DType::F32, seed: None, sequence })
}

fn keep_scale(keep: f64) -> f64 {
    if keep > 0.0 { 1.0 / keep } else { 0.0 }
}

/// The result and the mask, with one draw for each element of `shape`.
fn dropout<'c>(node: &Node<'c>, shape: Expr<'c>) -> Result<Vec<Expr<'c>>> {
    let (x, keep) = (node.operand(0)?, node.float((1, "keep_prob"))?);
    let mask = super::activations::step(keep - draw(UNIT, shape)).cast(x.dtype());
    Ok(vec![x * mask * keep_scale(keep), mask.expand(node.shape(0)?)])
}
