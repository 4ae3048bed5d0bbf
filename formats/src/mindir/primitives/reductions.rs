//! Sums, extremes, moments and orderings along axes.

use stepwell_components::{Result, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Accumulate, ArgExtreme, Binary, Reduce, ReduceAxes, Reduction, TopK};

use super::{Node, Table};

pub(super) fn register(table: &mut Table<'_>) {
    for (names, reduction) in [
        ("SumExt", Reduction::Sum),
        ("ReduceMean MeanExt", Reduction::Mean),
        ("ReduceProd ProdExt", Reduction::Prod),
        ("ReduceMax Max ReduceAny", Reduction::Max),
        ("ReduceMin Min ReduceAll", Reduction::Min),
    ] {
        table.one(names, move |node| reduce(node, node.operand(0)?, reduction, [1, 2]));
    }
    for (largest, index, both, values_first) in [
        (true, "Argmax ArgMaxExt", "ArgMaxWithValue", "MaxDim"),
        (false, "Argmin ArgMinExt", "ArgMinWithValue", "MinDim"),
    ] {
        table
            .one(index, move |node| {
                Ok(extremes(node, largest, node.operator().ends_with("Ext") && node.flag(2)?)?[0])
            })
            .many(both, move |node| {
                Ok(extremes(node, largest, node.flag((2, "keep_dims"))?)?.into())
            })
            .many(values_first, move |node| {
                extremes(node, largest, node.flag(2)?).map(|[index, value]| vec![value, index])
            });
    }
    for (name, combine) in [("CumSum", Binary::Add), ("CumProd", Binary::Mul)] {
        table.one(name, move |node| {
            let op = Accumulate {
                combine,
                exclusive: node.flag((2, "exclusive"))?,
                reverse: node.flag((3, "reverse"))?,
            };
            Ok(node.graph.apply(op, &[node.operand(0)?, node.tensor(1)?]))
        });
    }
    table
        .one("ReduceSum", |node| {
            let axes = if node.flag((3, "skip_mode"))? {
                ReduceAxes::Listed
            } else {
                ReduceAxes::ListedOrAll
            };
            let op =
                Reduce { reduction: Reduction::Sum, axes, keep_dims: node.flag((2, "keep_dims"))? };
            Ok(node.graph.apply(op, &[node.operand(0)?, listed_axes(node, 1)?]))
        })
        .one("CumsumExt", |node| Ok(node.operand(0)?.cumsum(node.int(1)?)))
        .one("Var", variance)
        .one("Std", |node| variance(node).map(Expr::sqrt))
        .one("LinalgVectorNorm Norm", |node| {
            let (x, order) = (node.operand(0)?.abs(), node.float(1)?);
            ensure!(order > 0.0, Unsupported, "a norm of order {order} is not supported");
            if order.is_infinite() {
                return reduce(node, x, Reduction::Max, [2, 3]);
            }
            let total = reduce(node, x.binary(Binary::Pow, order), Reduction::Sum, [2, 3])?;
            Ok(if order == 2.0 { total.sqrt() } else { total.binary(Binary::Pow, 1.0 / order) })
        })
        .many("TopK", |node| top(node, TopK { axis: -1, largest: true }, node.list(1)?))
        .many("TopkExt", |node| {
            top(node, TopK { axis: node.int(2)?, largest: node.flag(3)? }, node.list(1)?)
        })
        .many("Sort SortExt", |node| {
            let op = TopK { axis: node.int((1, "axis"))?, largest: node.flag((2, "descending"))? };
            top(node, op, node.operand(0)?.dim(op.axis))
        });
}

fn listed_axes<'c>(node: &Node<'c>, position: usize) -> Result<Expr<'c>> {
    if node.has(position) { node.list(position) } else { Ok(node.graph.list([0; 0])) }
}

fn combine<'c>(x: Expr<'c>, reduction: Reduction, axes: Expr<'c>, keep_dims: bool) -> Expr<'c> {
    x.graph().apply(Reduce { reduction, axes: ReduceAxes::ListedOrAll, keep_dims }, &[x, axes])
}

/// Reduces `x`, given the positions of the axes and of whether they stay.
fn reduce<'c>(
    node: &Node<'c>,
    x: Expr<'c>,
    reduction: Reduction,
    [axes, keep]: [usize; 2],
) -> Result<Expr<'c>> {
    Ok(combine(x, reduction, listed_axes(node, axes)?, node.flag((keep, "keep_dims"))?))
}

/// The index and the value of each extreme. With no axis, that of the whole tensor.
fn extremes<'c>(node: &Node<'c>, largest: bool, keep_dims: bool) -> Result<[Expr<'c>; 2]> {
    let (x, key) = (node.tensor(0)?, (1, "axis"));
    ensure!(node.has(key) || !keep_dims, Unsupported, "keeping every axis is not supported");
    let (x, axis) = if node.has(key) { (x, node.int(key)?) } else { (x.flatten(), 0) };
    let reduction = if largest { Reduction::Max } else { Reduction::Min };
    let index = x.apply(ArgExtreme { largest, axis, keep_dims, last: false });
    Ok([index, combine(x, reduction, node.graph.list(axis), keep_dims)])
}

fn variance<'c>(node: &Node<'c>) -> Result<Expr<'c>> {
    let x = node.operand(0)?;
    let mean = combine(x, Reduction::Mean, listed_axes(node, 1)?, true);
    let [all, lanes] = [x, mean].map(|tensor| tensor.shape().reduce_all(Reduction::Prod));
    let count = (all / lanes).cast(x.dtype()) - node.operand(2)?;
    Ok(reduce(node, (x - mean).square(), Reduction::Sum, [1, 3])? / count)
}

fn top<'c>(node: &Node<'c>, op: TopK, count: Expr<'c>) -> Result<Vec<Expr<'c>>> {
    let inputs = [node.operand(0)?.id(), count.id()];
    let results = node.graph.with_builder(|builder| builder.apply_many(op, &inputs))?;
    Ok(results.into_iter().map(|id| node.graph.value(id)).collect())
}
