//! Slices and splits, and the gradients of slices.

use stepwell_components::{Result, Tensor, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{ScatterNd, SplitPart, Transpose};

use super::{Node, Table, axis, span};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("StridedSlice", |node| {
            let slicing = Slicing::read(node, node.rank(0)?, 1)?;
            let part = slicing.take(node.operand(0)?);
            let part =
                if slicing.dropped.is_empty() { part } else { part.squeeze(&slicing.dropped[..]) };
            Ok(if slicing.added.is_empty() { part } else { part.unsqueeze(&slicing.added[..]) })
        })
        .one("StridedSliceGrad", |node| {
            Ok(Slicing::read(node, node.length(1)? as i64, 2)?
                .put_back(node.operand(0)?, node.list(1)?))
        })
        .one("Slice", |node| {
            let (x, starts, sizes) = (node.operand(0)?, node.list(1)?, node.list(2)?);
            Ok(x.slice([0; 0], starts, (starts + sizes).when(sizes.at_least(0), i64::MAX)))
        })
        .one("SliceGrad", |node| {
            let (dy, starts) = (node.operand(0)?, node.list(2)?);
            Ok(dy.pad(dy.rank().iota(), (starts, node.shape(1)? - starts - dy.shape()), 0))
        })
        .one("SliceExt SliceExtView", |node| {
            Ok(node.operand(0)?.slice_by(node.int(1)?, node.list(2)?, node.list(3)?, node.list(4)?))
        })
        .one("Narrow NarrowView", |node| {
            let (x, axis) = (node.operand(0)?, node.int(1)?);
            Ok(x.slice(axis, node.list(2)?, i64::MAX).slice(axis, 0, node.list(3)?))
        })
        .one("SelectExtView", |node| Ok(node.operand(0)?.gather(node.int(1)?, node.tensor(2)?)))
        .many("Split", |node| split(node, node.int((1, "axis"))?, None))
        .many("SplitWithSize SplitWithSizeView", |node| {
            split(node, node.int(2)?, Some(node.list(1)?))
        })
        .many("Chunk ChunkView", |node| {
            let size = node.operand(0)?.dim(node.int(2)?).div_ceil(node.list(1)?);
            pieces(node, size)
        })
        .many("SplitTensor SplitTensorView", |node| pieces(node, node.list(1)?))
        .many("Unstack UnstackExtView", |node| {
            let axis = node.int((1, "axis"))?;
            Ok(split(node, axis, None)?.iter().map(|part| part.squeeze(axis)).collect())
        });
}

fn split<'c>(node: &Node<'c>, axis: i64, sizes: Option<Expr<'c>>) -> Result<Vec<Expr<'c>>> {
    let (inputs, parts): (Vec<_>, _) =
        ([node.operand(0)?].into_iter().chain(sizes).collect(), node.result_count()?);
    Ok((0..parts)
        .map(|index| node.graph.apply(SplitPart { axis, index, parts }, &inputs))
        .collect())
}

/// Splits into parts of `size`, and a last one of the rest.
fn pieces<'c>(node: &Node<'c>, size: Expr<'c>) -> Result<Vec<Expr<'c>>> {
    let (axis, whole) = (node.int(2)?, node.result_count()? as i64 - 1);
    let sizes = (size.expand(whole), node.operand(0)?.dim(axis) - size * whole);
    split(node, axis, Some(node.graph.list(sizes)))
}

/// A Python subscript, which MindSpore writes as a start, an end and a step for each entry, and
/// masks that say which entries are something else.
struct Slicing<'c> {
    axes: Vec<i64>,
    starts: Expr<'c>,
    ends: Expr<'c>,
    steps: Vec<i64>,
    /// The axes of the input that an integer picks from, and the new axes of the result.
    dropped: Vec<i64>,
    added: Vec<i64>,
}

impl<'c> Slicing<'c> {
    /// Reads it from the inputs at `first` and after, for a tensor of `rank` axes.
    fn read(node: &Node<'c>, rank: i64, first: usize) -> Result<Self> {
        let listed_steps = node.ints(first + 2)?;
        ensure!(listed_steps.len() < 64, Unsupported, "a subscript has over 63 entries");
        let mut masks = [0; 5];
        let names =
            ["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"];
        for ((mask, position), name) in masks.iter_mut().zip(first + 3..).zip(names) {
            *mask = node.int((position, name))?;
        }
        let flags = |entry: i64| masks.map(|mask| mask >> entry & 1 == 1);
        let entries = span(0, listed_steps.len() as i64);
        let named = entries
            .iter()
            .filter(|&&entry| !matches!(flags(entry), [_, _, true, ..] | [_, _, _, true, _]));
        let skipped = (rank - named.count() as i64).max(0);

        let (mut axes, mut picked, mut steps, mut dropped, mut added) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut next = 0;
        for (entry, step) in entries.into_iter().zip(listed_steps) {
            match flags(entry) {
                [_, _, true, ..] => next += skipped,
                [_, _, _, true, _] => added.push(next + added.len() as i64 - dropped.len() as i64),
                [.., is_integer] => {
                    dropped.extend(is_integer.then_some(next));
                    steps.push(if is_integer { 1 } else { step });
                    axes.push(axis(next, rank)?);
                    picked.push(entry);
                    next += 1;
                }
            }
        }

        let graph = node.graph;
        let marked = |mask: usize| {
            graph.constant(Tensor::vector(&Vec::from_iter(
                picked.iter().map(|&entry| flags(entry)[mask]),
            )))
        };
        let edges = |forward, backward| {
            graph.list(
                &Vec::from_iter(
                    steps.iter().map(|&step| if step > 0 { forward } else { backward }),
                )[..],
            )
        };
        let given =
            |position| node.list(position).map(|list| list.gather(0, graph.list(&picked[..])));
        let (starts, ends, is_integer) = (given(first)?, given(first + 1)?, marked(4));
        let after = (starts + 1).when(!starts.equal(-1), i64::MAX);
        Ok(Self {
            starts: starts.when(is_integer.max(!marked(0)), edges(0, -1)),
            ends: after.when(is_integer, edges(i64::MAX, i64::MIN).when(marked(1), ends)),
            axes,
            steps,
            dropped,
            added,
        })
    }

    fn take(&self, x: Expr<'c>) -> Expr<'c> {
        x.slice_by(&self.axes[..], self.starts, self.ends, &self.steps[..])
    }

    /// A tensor of `shape` that has `part` where the slice is, and zeros elsewhere.
    fn put_back(&self, part: Expr<'c>, shape: Expr<'c>) -> Expr<'c> {
        let graph = part.graph();
        let mut whole = part.reshape(self.take(part.zeros(shape)).shape());
        let (mut before, mut after) = (vec![graph.list([0; 0])], Vec::new());
        for ((entry, &axis), &step) in (0..).zip(&self.axes).zip(&self.steps) {
            let item = |list: Expr<'c>, index: i64| list.slice(0, index, index + 1);
            let size = item(shape, axis);
            let mut taken =
                size.iota().slice_by(0, item(self.starts, entry), item(self.ends, entry), step);
            if step != 1 {
                let lines = whole.around(axis);
                let zeros = part.zeros((size, lines.dim(0), lines.dim(2)));
                let inputs = [zeros, taken.unsqueeze(1), lines.apply(Transpose::FirstTo(1))];
                let spread =
                    graph.apply(ScatterNd { combine: None }, &inputs).apply(Transpose::FirstTo(1));
                whole = spread.reshape((whole.dims_before(axis), size, whole.dims_after(axis)));
                taken = size.iota();
            }
            let first = item(taken, 0).sum(0);
            before.push(first);
            after.push(size - first - taken.shape());
        }
        whole.pad(&self.axes[..], graph.concat(0, &[before, after].concat()), 0)
    }
}
