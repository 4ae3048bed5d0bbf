//! Operators that rearrange the pixels of images.

use stepwell_components::{DType, Result, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::Binary;

use super::{Composed, Table};
use crate::onnx::node::required;

pub(super) fn register(table: &mut Table<'_>) {
    table
        .compose("DepthToSpace", |node| {
            let (x, block, is_depth_first) = blocks(node)?;
            let ([batch, height, width], depth) =
                ([0, 2, 3].map(|axis| x.dim(axis)), x.dim(1) / (block * block));
            let spread = match is_depth_first {
                true => x
                    .reshape((batch, block, block, depth, height, width))
                    .transpose([0, 3, 4, 1, 5, 2]),
                false => x
                    .reshape((batch, depth, block, block, height, width))
                    .transpose([0, 1, 4, 2, 5, 3]),
            };
            Ok(spread.reshape((batch, depth, height * block, width * block)))
        })
        .compose("SpaceToDepth", |node| {
            let (x, block, is_depth_first) = blocks(node)?;
            let [height, width] = [2, 3].map(|axis| x.dim(axis) / block);
            let order = if is_depth_first { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
            let cut = x.reshape((x.dims_before(2), height, block, width, block)).transpose(order);
            Ok(cut.reshape((x.dim(0), x.dim(1) * (block * block), height, width)))
        })
        .compose("CenterCropPad", |node| {
            let [x, sizes] = node.inputs()?;
            let axes =
                node.ints("axes")?.map_or_else(|| x.rank().iota(), |axes| node.graph.list(axes));
            let growth = sizes.cast(DType::I64) - x.shape().gather(0, axes);
            Ok(x.pad(axes, (growth / 2, growth - growth / 2), 0))
        })
        .compose("MaxUnpool", unpool)
        .formula("Col2Im", fold_columns);
}

fn blocks(node: Composed<'_>) -> Result<(Expr<'_>, i64, bool)> {
    let is_depth_first = node.choice("mode", &[("DCR", true), ("CRD", false)])?;
    Ok((node.input(0)?, node.count("blocksize", None)?, is_depth_first))
}

/// How a window moves, as lists with an element for each spatial axis.
pub(super) struct Steps<'c> {
    pub strides: Expr<'c>,
    pub dilations: Expr<'c>,
    pub before: Expr<'c>,
    pub after: Expr<'c>,
}

impl<'c> Steps<'c> {
    /// Reads the attributes of a window that has `taps`.
    pub fn read(node: Composed<'c>, taps: Expr<'c>) -> Result<Self> {
        let list = |name, least, length: Expr<'c>| {
            let Some(values) = node.ints(name)? else {
                return Ok(node.graph.scalar(least).expand(length));
            };
            let is_valid = values.iter().all(|value| (least..=1 << 24).contains(value));
            ensure!(is_valid, Format, "'{name}' cannot be {values:?}");
            Ok(node.graph.list(values).reshape(length))
        };
        let (axes, pads) = (taps.shape(), list("pads", 0, taps.shape() * 2)?);
        Ok(Self {
            strides: list("strides", 1, axes)?,
            dilations: list("dilations", 1, axes)?,
            before: pads.slice(0, 0, axes),
            after: pads.slice(0, axes, i64::MAX),
        })
    }
}

fn unpool(node: Composed<'_>) -> Result<Expr<'_>> {
    let [x, indices] = node.inputs()?;
    let taps = node.graph.list(required("kernel_shape", node.ints("kernel_shape")?)?);
    let Steps { strides, before, after, .. } = Steps::read(node, taps)?;
    let sizes = (x.dims_after(1) - 1) * strides + taps - before - after;
    let shape = node.optional(2).unwrap_or_else(|| node.graph.list((x.dims_before(2), sizes)));
    Ok(x.zeros(shape.product()).scatter(0, indices.flatten(), x.flatten(), None).reshape(shape))
}

/// Adds each column to the place in the padded image that its window covers.
fn fold_columns(node: Composed<'_>) -> Result<Expr<'_>> {
    let [columns, image, taps] = node.inputs()?;
    let Steps { strides, dilations, before, after } = Steps::read(node, taps)?;
    let (padded, reach, axes) =
        (image + before + after, (taps - 1) * dilations, image.shape().iota());
    let (places, corner) = (padded.product().iota().reshape(padded), axes.zeros(axes.shape()));
    let of_taps = places.slice_by(axes, corner, reach + 1, dilations).flatten();
    let of_windows = places.slice_by(axes, corner, (padded - reach).max(0), strides).flatten();
    let targets = (of_taps.unsqueeze(1) + of_windows).reshape(taps.product() * columns.dim(2));

    let planes = node.graph.list((columns.dim(0), columns.dim(1) / taps.product()));
    let updates = columns.reshape((planes, targets.shape()));
    let zeros = columns.zeros((planes, padded.product()));
    let sums = zeros.scatter(2, targets.expand(updates.shape()), updates, Some(Binary::Add));
    Ok(sums.reshape((planes, padded)).pad(axes + 2, (-before, -after), 0))
}
