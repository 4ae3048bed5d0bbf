//! Operators that reshape, cut or join tensors.

use stepwell_components::{Result, ensure};
use stepwell_graph::ValueId;
use stepwell_graph::ops::{Concat, Expand, Pad, PadMode, Reduction, Reshape, ShapeOf, Slice};
use stepwell_graph::ops::{SplitPart, Tile, Transpose, Triangle};

use super::{Node, Table};
use crate::onnx::node::required;

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("Shape", |node| {
            node.forward(ShapeOf {
                start: node.int("start")?.unwrap_or(0),
                end: node.int("end")?.unwrap_or(i64::MAX),
            })
        })
        .compose("Size", |node| Ok(node.input(0)?.shape().reduce_all(Reduction::Prod)))
        .bundled("Identity", |node| Ok(vec![node.bundle(0)?]))
        .one("Reshape", |node| {
            node.forward(if node.flag("allowzero", false)? {
                Reshape::ToLiteral
            } else {
                Reshape::To
            })
        })
        .one("Flatten", |node| node.forward(Reshape::Flatten(node.int("axis")?.unwrap_or(1))))
        .one("Squeeze", |node| with_axes(node, Reshape::Squeeze))
        .one("Unsqueeze", |node| with_axes(node, Reshape::Unsqueeze))
        .one("Transpose", |node| {
            node.forward(
                node.ints("perm")?.map_or(Transpose::Reverse, |axes| Transpose::To(axes.to_vec())),
            )
        })
        .one("Expand", |node| node.forward(Expand))
        .one("Tile", |node| node.forward(Tile))
        .one("Trilu", triangle)
        .one("Slice", slice)
        .many("Split", split)
        .one("Concat", |node| node.forward(Concat(required("axis", node.int("axis")?)?)))
        .one("Pad", pad);
}

fn with_axes(node: Node<'_, '_, '_>, op: Reshape) -> Result<ValueId> {
    let inputs: Vec<ValueId> =
        [node.input(0)?].into_iter().chain(node.list("axes", 13, 1)?).collect();
    node.apply(op, &inputs)
}

fn slice(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let (starts, ends) = (
        required("starts", node.list("starts", 10, 1)?)?,
        required("ends", node.list("ends", 10, 2)?)?,
    );
    let axes = node.list("axes", 10, 3)?.unwrap_or_else(|| node.builder.integers(&[]));
    let inputs: Vec<ValueId> =
        [node.input(0)?, starts, ends, axes].into_iter().chain(node.optional(4)).collect();
    node.apply(Slice, &inputs)
}

fn split(node: Node<'_, '_, '_>) -> Result<Vec<ValueId>> {
    let (axis, parts) = (node.int("axis")?.unwrap_or(0), node.output_count());
    let declared = node.int("num_outputs")?;
    ensure!(
        declared.is_none_or(|count| count == parts as i64),
        Format,
        "num_outputs is not {parts}, the number of outputs"
    );
    let inputs: Vec<ValueId> =
        [node.input(0)?].into_iter().chain(node.list("split", 13, 1)?).collect();
    (0..parts).map(|index| node.apply(SplitPart { axis, index, parts }, &inputs)).collect()
}

fn pad(node: Node<'_, '_, '_>) -> Result<ValueId> {
    use PadMode::{Constant, Edge, Reflect, Wrap};
    let modes = [("constant", Constant), ("reflect", Reflect), ("edge", Edge), ("wrap", Wrap)];
    let mode = node.choice("mode", &modes)?;
    let (data, pads) = (node.input(0)?, required("pads", node.list("pads", 11, 1)?)?);
    let value = match node.optional(2) {
        Some(value) => value,
        None => node.number(node.float("value")?.unwrap_or(0.0), data)?,
    };
    let inputs: Vec<ValueId> = [data, pads, value].into_iter().chain(node.optional(3)).collect();
    node.apply(Pad(mode), &inputs)
}

/// Keeps the elements on one side of a diagonal of each matrix.
fn triangle(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let diagonal = node.optional(1).unwrap_or_else(|| node.builder.scalar(0i64));
    node.apply(Triangle { upper: node.flag("upper", true)? }, &[node.input(0)?, diagonal])
}
