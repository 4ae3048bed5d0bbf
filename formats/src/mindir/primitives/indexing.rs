//! Gathers and scatters, which are each other's gradients.

use stepwell_components::{DType, Result, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Binary, GatherElements, GatherNd, ScatterNd};

use super::arithmetic::scaled;
use super::{Node, Table};

const ADD: Option<Binary> = Some(Binary::Add);

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("Gather", |node| {
            ensure!(!node.flag((3, "batch_dims"))?, Unsupported, "batch axes are not supported");
            Ok(node.operand(0)?.gather(node.int(2)?, node.tensor(1)?))
        })
        .one("IndexSelect", |node| {
            Ok(node.operand(0)?.gather(node.int(1)?, node.tensor(2)?.flatten()))
        })
        .one("GatherD", |node| {
            Ok(node.graph.apply(GatherElements(node.int(1)?), &[node.operand(0)?, node.tensor(2)?]))
        })
        .one("GatherDGradV2", |node| {
            let dy = node.operand(3)?;
            Ok(dy.zeros(node.shape(0)?).scatter(node.int(1)?, node.tensor(2)?, dy, ADD))
        })
        .one("GatherNd GatherNdExt", |node| {
            Ok(node.graph.apply(GatherNd { batch_axes: 0 }, &[node.operand(0)?, node.tensor(1)?]))
        })
        .one("ScatterNd", |node| {
            let updates = node.operand(1)?;
            Ok(scatter_slices(updates.zeros(node.list(2)?), node.tensor(0)?, updates, ADD))
        })
        .one("TensorScatterUpdate", |node| {
            Ok(scatter_slices(node.operand(0)?, node.tensor(1)?, node.operand(2)?, None))
        })
        .one("TensorScatterAdd", |node| {
            Ok(scatter_slices(node.operand(0)?, node.tensor(1)?, node.operand(2)?, ADD))
        })
        .in_place_as("ScatterNdUpdate", "TensorScatterUpdate")
        .one("ScatterUpdate", |node| update_rows(node, None))
        .one("ScatterAdd", |node| update_rows(node, ADD))
        .one("TensorScatterElements", |node| {
            let combine = combination(node)?;
            Ok(node.operand(0)?.scatter(
                node.int((3, "axis"))?,
                node.tensor(1)?,
                node.operand(2)?,
                combine,
            ))
        })
        .one("Scatter ScatterValue", |node| scatter(node, combination(node)?))
        .one("ScatterAddExt", |node| scatter(node, ADD))
        .in_place_as("InplaceScatterSrc InplaceScatterValue", "Scatter")
        .in_place_as("InplaceScatterAdd", "ScatterAddExt")
        .one("IndexAddExt", |node| {
            let (axis, source) = (node.int(1)?, scaled(node, node.operand(3)?, 4)?);
            let indices = node.tensor(2)?.flatten().along(axis, source).expand(source.shape());
            Ok(node.operand(0)?.scatter(axis, indices, source, ADD))
        })
        .in_place("IndexAddExt")
        .one("UnsortedSegmentSum", |node| {
            let ids = node.tensor_as(1, DType::I64)?;
            sum_rows(node, ids, ids.less(0))
        })
        .one("Embedding", |node| {
            ensure!(!node.has(3), Unsupported, "a bound on the norm is not supported");
            Ok(node.operand(1)?.gather(0, node.tensor(0)?))
        })
        .one("EmbeddingDenseBackward", |node| {
            ensure!(!node.flag(4)?, Unsupported, "scaling by frequency is not supported");
            let (ids, rows) = (node.tensor_as(1, DType::I64)?, node.tensor(2)?);
            sum_rows(
                node,
                ids,
                if node.has(3) { ids.equal(node.tensor(3)? % rows) } else { ids.less(0) },
            )
        })
        .one("OneHot OneHotExt", |node| {
            let axis = node.int((4, "axis"))?;
            let indices = node.tensor_as(0, DType::I64)?.unsqueeze(axis);
            Ok(node
                .operand(2)?
                .when(indices.equal(node.list(1)?.iota().along(axis, indices)), node.operand(3)?))
        });
}

fn scatter_slices<'c>(
    x: Expr<'c>,
    indices: Expr<'c>,
    updates: Expr<'c>,
    combine: Option<Binary>,
) -> Expr<'c> {
    x.graph().apply(ScatterNd { combine }, &[x, indices, updates])
}

fn update_rows<'c>(node: &Node<'c>, combine: Option<Binary>) -> Result<Expr<'c>> {
    node.write(
        0,
        scatter_slices(node.operand(0)?, node.tensor(1)?.unsqueeze(-1), node.operand(2)?, combine),
    )
}

fn combination(node: &Node<'_>) -> Result<Option<Binary>> {
    Ok(if node.option((4, "reduction"), &["none", "add"])? == "add" { ADD } else { None })
}

/// The source may be a number, or larger than the indices.
fn scatter<'c>(node: &Node<'c>, combine: Option<Binary>) -> Result<Expr<'c>> {
    let (source, shape) = (node.operand(3)?, node.shape(2)?);
    let updates = if node.rank(3)? == 0 {
        source.expand(shape)
    } else {
        source.slice([0; 0], shape.zeros(shape.shape()), shape)
    };
    Ok(node.operand(0)?.scatter(node.int(1)?, node.tensor(2)?, updates, combine))
}

/// Adds the slices of input 0 to the rows that `ids` name, of as many as input 2 says. Those that
/// are `skipped` are added as zeros to the first.
fn sum_rows<'c>(node: &Node<'c>, ids: Expr<'c>, skipped: Expr<'c>) -> Result<Expr<'c>> {
    let (x, rank) = (node.operand(0)?, node.rank(1)?);
    let row = node.shape(0)?.slice(0, rank, i64::MAX);
    let kept = x.when((!skipped).reshape((ids.shape(), row.number(1).expand(row.shape()))), 0);
    Ok(scatter_slices(
        x.zeros((node.list(2)?, row)),
        ids.when(!skipped, 0).unsqueeze(-1),
        kept,
        ADD,
    ))
}
