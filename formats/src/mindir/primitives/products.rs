//! Matrix products and biases.

use stepwell_components::Result;
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::Transpose;

use super::arithmetic::scaled;
use super::{Node, Table, channels_first, span};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .binary("MatMulExt BatchMatMulExt Mm", |a, b| a.matmul(b))
        .one("MatMul BatchMatMul", |node| {
            let operand = |position, flag| {
                let (matrix, flag) = (node.operand(position)?, node.flag((position + 2, flag))?);
                Ok::<_, stepwell_components::Error>(if flag { transposed(matrix) } else { matrix })
            };
            Ok(operand(0, "transpose_a")?.matmul(operand(1, "transpose_b")?))
        })
        .one("Dense", |node| {
            let product = node.operands().map(|[x, weights]| x.matmul(transposed(weights)))?;
            Ok(node.optional(2)?.map_or(product, |bias| product + bias))
        })
        .one("Addmm Baddbmm", |node| {
            let [x, a, b] = node.operands()?;
            Ok(scaled(node, a.matmul(b), 4)? + scaled(node, x, 3)?)
        })
        .one("BiasAdd", |node| {
            channels_first(node, (2, "format"))?;
            Ok(node.operand(0)? + per_channel(node.operand(1)?, node.rank(0)?))
        })
        .one("BiasAddGrad", |node| {
            channels_first(node, (1, "format"))?;
            sum_per_channel(node, node.operand(0)?)
        });
}

/// Swaps the last two axes.
pub(super) fn transposed(x: Expr<'_>) -> Expr<'_> {
    x.apply(Transpose::Matrices)
}

/// Lines a vector up with the channels of a tensor of `rank` axes.
pub(super) fn per_channel(vector: Expr<'_>, rank: i64) -> Expr<'_> {
    if rank > 2 { vector.unsqueeze(&span(1, rank - 1)[..]) } else { vector }
}

/// Every axis of the node's first input but that of the channels.
pub(super) fn beside_channels(node: &Node<'_>) -> Result<Vec<i64>> {
    Ok([vec![0], span(2, node.rank(0)?)].concat())
}

/// The vector of the sums of `x`, which has the rank of the node's first input.
pub(super) fn sum_per_channel<'c>(node: &Node<'c>, x: Expr<'c>) -> Result<Expr<'c>> {
    Ok(x.sum(&beside_channels(node)?[..]).flatten())
}
