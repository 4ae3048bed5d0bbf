//! Operators that make, reshape, join or index tensors.

use stepwell_components::{DType, Result, Tensor, bail, ensure, error};
use stepwell_graph::ValueId;
use stepwell_graph::ops::{
    Binary, Compare, Concat, Distribution, Expand, Gather, GatherElements, GatherNd, Identity, Pad,
    PadMode, Tile, Where,
};
use stepwell_graph::ops::{
    Random, Range, Reduce, ReduceAxes, Reduction, Reshape, ScatterNd, ShapeOf, Slice, SplitPart,
    Transpose,
};

use super::{Node, Table};
use crate::onnx::node::required;
use crate::onnx::tensor::dtype;

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("Constant", constant)
        .one("ConstantOfShape", |node| {
            let value = node.tensor("value")?.unwrap_or_else(|| Tensor::scalar(0f32));
            let value = node.builder.constant(value.reshape(&[])?);
            node.apply(Expand, &[value, node.input(0)?])
        })
        .one("Range", range)
        .one("Shape", |node| {
            node.forward(ShapeOf {
                start: node.int("start")?.unwrap_or(0),
                end: node.int("end")?.unwrap_or(i64::MAX),
            })
        })
        .one("Size", |node| {
            let shape = node.forward(ShapeOf::ALL)?;
            node.apply(
                Reduce {
                    reduction: Reduction::Prod,
                    axes: ReduceAxes::ListedOrAll,
                    keep_dims: false,
                },
                &[shape],
            )
        })
        .one("Identity", |node| node.forward(Identity))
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
        .one("Pad", pad)
        .one("Gather", |node| node.forward(Gather(node.int("axis")?.unwrap_or(0))))
        .one("GatherElements", |node| node.forward(GatherElements(node.int("axis")?.unwrap_or(0))))
        .one("GatherND", |node| {
            let batch_axes = usize::try_from(node.int("batch_dims")?.unwrap_or(0));
            node.forward(GatherNd {
                batch_axes: batch_axes.map_err(|_| error!(Format, "batch_dims is negative"))?,
            })
        })
        .one("ScatterND", |node| match node.text("reduction")?.unwrap_or("none") {
            "none" => node.forward(ScatterNd),
            other => bail!(Unsupported, "reduction '{other}' is not supported"),
        });
    for (name, is_normal, is_like) in [
        ("RandomNormal", true, false),
        ("RandomNormalLike", true, true),
        ("RandomUniform", false, false),
        ("RandomUniformLike", false, true),
    ] {
        table.one(name, move |node| random(node, is_normal, is_like));
    }
}

fn constant(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let forms = [
        node.tensor("value")?,
        node.float("value_float")?.map(Tensor::scalar),
        node.int("value_int")?.map(Tensor::scalar),
        node.floats("value_floats")?.map(Tensor::vector),
        node.ints("value_ints")?.map(Tensor::vector),
    ];
    let tensor = forms.into_iter().flatten().next();
    Ok(node.builder.constant(
        tensor.ok_or_else(|| error!(Unsupported, "only dense numeric constants are supported"))?,
    ))
}

/// Narrow floats count in `f32`, as the default `stash_type` asks.
fn range(node: Node<'_, '_, '_>) -> Result<ValueId> {
    node.ignore(&["stash_type"]);
    let result = node.dtype(node.input(0)?);
    let working = if matches!(result, DType::F16 | DType::BF16) { DType::F32 } else { result };
    let bounds = node
        .inputs_from(0)?
        .into_iter()
        .map(|bound| node.cast(bound, working))
        .collect::<Result<Vec<_>>>()?;
    let range = node.apply(Range, &bounds)?;
    node.cast(range, result)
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
    let mode = match node.text("mode")?.unwrap_or("constant") {
        "constant" => PadMode::Constant,
        "reflect" => PadMode::Reflect,
        "edge" => PadMode::Edge,
        "wrap" => PadMode::Wrap,
        other => bail!(Format, "'{other}' is not a mode"),
    };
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
    let data = node.input(0)?;
    let [zero, one] = [0i64, 1].map(|value| node.builder.scalar(value));
    let mut positions = |axis: i64| {
        let size = node.apply(
            ShapeOf { start: axis, end: if axis == -1 { i64::MAX } else { axis + 1 } },
            &[data],
        )?;
        node.apply(Range, &[zero, size, one])
    };
    let (rows, columns, axis) = (positions(-2)?, positions(-1)?, node.builder.integers(&[1]));
    let rows = node.apply(Reshape::Unsqueeze, &[rows, axis])?;
    let (offsets, diagonal) =
        (node.apply(Binary::Sub, &[columns, rows])?, node.optional(1).unwrap_or(zero));
    let ordered = if node.flag("upper", true)? { [diagonal, offsets] } else { [offsets, diagonal] };
    let (is_kept, nothing) = (node.apply(Compare::LessOrEqual, &ordered)?, node.number(0.0, data)?);
    node.apply(Where, &[is_kept, data, nothing])
}

fn random(node: Node<'_, '_, '_>, is_normal: bool, is_like: bool) -> Result<ValueId> {
    let (first, second) = if is_normal { ("mean", "scale") } else { ("low", "high") };
    let (first, second) = (node.float(first)?.unwrap_or(0.0), node.float(second)?.unwrap_or(1.0));
    let distribution = if is_normal {
        Distribution::Normal(first, second)
    } else {
        Distribution::Uniform(first, second)
    };
    let (shape, default) = match is_like {
        true => (node.forward(ShapeOf::ALL)?, node.dtype(node.input(0)?)),
        false => (node.builder.integers(required("shape", node.ints("shape")?)?), DType::F32),
    };
    let dtype = node.int("dtype")?.map_or(Ok(default), dtype)?;
    let (seed, sequence) = (
        node.float("seed")?.map(|seed| seed.to_bits().into()),
        node.builder.graph().nodes().len() as u64,
    );
    node.apply(Random { distribution, dtype, seed, sequence }, &[shape])
}
