//! Primitives that rearrange, join, repeat and pad.

use stepwell_components::{Result, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Pad, PadMode, Reshape, Tile};

use super::products::transposed;
use super::{Node, Table, axis, span};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("Reshape View", |node| Ok(node.operand(0)?.reshape(node.list(1)?)))
        .unary("Flatten", |x| x.apply(Reshape::Flatten(1)))
        .one("FlattenExt", |node| {
            let x = node.operand(0)?;
            Ok(x.reshape((x.dims_before(node.int(1)?), -1, x.dims_after(node.int(2)?))))
        })
        .one("ExpandDims ExpandDimsView", |node| Ok(node.operand(0)?.unsqueeze(node.int(1)?)))
        .one("Squeeze", squeeze)
        .one("Transpose TransposeView", |node| match &node.ints(1)?[..] {
            [-1, -2] => node.operand(0).map(transposed),
            order => Ok(node.operand(0)?.transpose(order)),
        })
        .unary("TExt", transposed)
        .one("TransposeExtView", |node| {
            let (rank, mut order) = (node.rank(0)?, span(0, node.rank(0)?.max(1)));
            order.swap(axis(node.int(1)?, rank)? as usize, axis(node.int(2)?, rank)? as usize);
            Ok(node.operand(0)?.transpose(&order[..rank as usize]))
        })
        // A size of -1 keeps the input's, as 1 does.
        .one("BroadcastTo BroadcastToView", |node| {
            Ok(node.operand(0)?.expand(node.list((1, "shape"))?.abs()))
        })
        .one("ExpandAs", |node| Ok(node.operand(0)?.expand(node.shape(1)?)))
        .one("Tile Repeat", tile)
        .one("RepeatInterleaveInt", |node| {
            let x = node.operand(0)?;
            let (x, axis) = if node.has(2) { (x, node.int(2)?) } else { (x.flatten(), 0) };
            let repeats = node.list(1)?;
            Ok(x.gather(axis, (x.dim(axis) * repeats).iota() / repeats))
        })
        .one("Concat", |node| Ok(node.graph.concat(node.int((1, "axis"))?, &node.tensors(0)?)))
        .one("Stack StackExt", |node| {
            let axis = node.int((1, "axis"))?;
            let parts: Vec<_> = node.tensors(0)?.iter().map(|part| part.unsqueeze(axis)).collect();
            Ok(node.graph.concat(axis, &parts))
        })
        .one("ReverseV2", |node| {
            let axes = node.ints((1, "axis"))?;
            let [last, before_first] = [-1, i64::MIN].map(|index| vec![index; axes.len()]);
            Ok(node.operand(0)?.slice_by(&axes[..], &last[..], &before_first[..], &last[..]))
        })
        .one("Roll", roll)
        .one("Tril TrilExt", |node| triangle(node, |offsets, diagonal| offsets.at_most(diagonal)))
        .one("Triu", |node| triangle(node, |offsets, diagonal| offsets.at_least(diagonal)));
    pads(table);
}

/// Listed axes whose size is not 1 stay.
fn squeeze<'c>(node: &Node<'c>) -> Result<Expr<'c>> {
    let (x, mut axes) = (node.operand(0)?, node.ints((1, "axis"))?);
    if axes.is_empty() {
        return Ok(x.apply(Reshape::Squeeze));
    }
    if let Ok(sizes) = node.sizes(0) {
        let size = |listed| sizes.get(axis(listed, sizes.len() as i64).ok()? as usize);
        axes.retain(|&axis| size(axis).is_some_and(|&size| size.abs() == 1));
    }
    Ok(if axes.is_empty() { x } else { x.squeeze(&axes[..]) })
}

/// Gradients of sums repeat axes of size 1, which is a view.
fn tile<'c>(node: &Node<'c>) -> Result<Expr<'c>> {
    let (x, sizes, count) = (node.operand(0)?, node.sizes(0)?, node.length(1)?);
    let ones = |count: usize| vec![1; count];
    let repeats = node.graph.list((&ones(sizes.len().saturating_sub(count))[..], node.list(1)?));
    let stays = |(&size, &repeats): (&i64, &i64)| size == 1 || repeats == 1;
    if node.ints(1).is_ok_and(|repeats| sizes.iter().rev().zip(repeats.iter().rev()).all(stays)) {
        return Ok(x.expand(repeats));
    }
    let x = x.reshape((&ones(count.saturating_sub(sizes.len()))[..], node.shape(0)?));
    Ok(node.graph.apply(Tile, &[x, repeats]))
}

fn roll<'c>(node: &Node<'c>) -> Result<Expr<'c>> {
    let (x, shifts) = (node.operand(0)?, node.ints((1, "shift"))?);
    let axes = if node.has((2, "axis")) { node.ints((2, "axis"))? } else { Vec::new() };
    let (flat, axes) = if axes.is_empty() { (x.flatten(), vec![0]) } else { (x, axes) };
    ensure!(shifts.len() == axes.len(), Invalid, "shifts {shifts:?} do not fit axes {axes:?}");
    let rolled = axes.into_iter().zip(shifts).fold(flat, |x, (axis, shift)| {
        let cut = (x.dim(axis) - shift) % x.dim(axis).max(1);
        node.graph.concat(axis, &[x.slice(axis, cut, i64::MAX), x.slice(axis, 0, cut)])
    });
    Ok(rolled.reshape(x.shape()))
}

fn triangle<'c>(node: &Node<'c>, keeps: fn(Expr<'c>, i64) -> Expr<'c>) -> Result<Expr<'c>> {
    let (x, shape) = (node.operand(0)?, node.shape(0)?);
    let offsets = shape.at(0, -1).iota() - shape.at(0, -2).iota().unsqueeze(1);
    Ok(x.when(keeps(offsets, node.int((1, "diagonal"))?), 0))
}

fn pads(table: &mut Table<'_>) {
    table
        .one("Pad", |node| pad(node, PadMode::Constant, "paddings", false))
        .one("MirrorPad", |node| {
            node.option("mode", &["reflect"])?;
            pad(node, PadMode::Reflect, 1, false)
        })
        .one("PadV3", |node| {
            ensure!(
                node.flag("paddings_contiguous")?,
                Unsupported,
                "pads that are not in pairs are not supported"
            );
            let mode = match node.option("mode", &["constant", "reflect", "edge", "circular"])? {
                "constant" => PadMode::Constant,
                "reflect" => PadMode::Reflect,
                "edge" => PadMode::Edge,
                _ => PadMode::Wrap,
            };
            pad(node, mode, 1, true)
        })
        .one("ConstantPadND", |node| pad(node, PadMode::Constant, 1, true))
        .one("ReflectionPad1D ReflectionPad2D", |node| pad(node, PadMode::Reflect, 1, true))
        .one("ReplicationPad1D ReplicationPad2D", |node| pad(node, PadMode::Edge, 1, true));
}

/// The pads are a pair for each axis, from the first or else `from_last`.
fn pad<'c>(
    node: &Node<'c>,
    mode: PadMode,
    pads: impl Into<super::Key>,
    from_last: bool,
) -> Result<Expr<'c>> {
    let (x, pairs) = (node.operand(0)?, node.list(pads)?.reshape([-1, 2]));
    let axes = if from_last { -1 - pairs.dim(0).iota() } else { pairs.dim(0).iota() };
    let value = node.optional(2)?.unwrap_or(x.number(0));
    Ok(node.graph.apply(Pad(mode), &[x, transposed(pairs).flatten(), value, axes]))
}
