//! Operators whose result has a size that depends on the data.

use stepwell_components::Result;
use stepwell_graph::ValueId;
use stepwell_graph::ops::{
    CountNonZero, Gather, NonMaxSuppression, NonZero, Reshape, Slice, Unique,
};

use super::{Node, Table};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("NonZero", |node| non_zero(node, node.input(0)?))
        .one("Compress", |node| {
            let ((data, axis), coordinates) = (along_axis(node)?, non_zero(node, node.input(1)?)?);
            let indices = flatten(node, coordinates)?;
            node.apply(Gather(axis), &[data, indices])
        })
        .many("Unique", unique)
        .one("NonMaxSuppression", suppress);
}

fn non_zero(node: Node<'_, '_, '_>, data: ValueId) -> Result<ValueId> {
    let count = node.apply(CountNonZero, &[data])?;
    node.apply(NonZero, &[data, count])
}

fn flatten(node: Node<'_, '_, '_>, data: ValueId) -> Result<ValueId> {
    let shape = node.builder.integers(&[-1]);
    node.apply(Reshape::To, &[data, shape])
}

/// The data and the axis to work along. Without an axis, the data is flattened.
fn along_axis(node: Node<'_, '_, '_>) -> Result<(ValueId, i64)> {
    match node.int("axis")? {
        Some(axis) => Ok((node.input(0)?, axis)),
        None => Ok((flatten(node, node.input(0)?)?, 0)),
    }
}

fn first_rows(node: Node<'_, '_, '_>, data: ValueId, count: ValueId) -> Result<ValueId> {
    let start = node.builder.integers(&[0]);
    node.apply(Slice, &[data, start, count])
}

fn unique(node: Node<'_, '_, '_>) -> Result<Vec<ValueId>> {
    let ((data, axis), sorted) = (along_axis(node)?, node.flag("sorted", true)?);
    let found = node.builder.apply_many(Unique { axis, sorted }, &[data])?;
    let (firsts, counts) =
        (first_rows(node, found[0], found[3])?, first_rows(node, found[2], found[3])?);
    Ok(vec![node.apply(Gather(axis), &[data, firsts])?, firsts, found[1], counts])
}

fn suppress(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let inputs = [
        node.input(0)?,
        node.input(1)?,
        node.optional(2).unwrap_or_else(|| node.builder.scalar(0i64)),
        node.optional(3).unwrap_or_else(|| node.builder.scalar(0f32)),
        node.optional(4).unwrap_or_else(|| node.builder.scalar(f32::NEG_INFINITY)),
    ];
    let centered = node.flag("center_point_box", false)?;
    let found = node.builder.apply_many(NonMaxSuppression { centered }, &inputs)?;
    first_rows(node, found[0], found[1])
}
