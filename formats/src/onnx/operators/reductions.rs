//! Operators that combine the elements along some axes.

use stepwell_components::Result;
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Accumulate, ArgExtreme, Binary, Reduce, ReduceAxes, Reduction};

use super::activations::real;
use super::{Composed, Table};

pub(super) fn register(table: &mut Table<'_>) {
    use Reduction::{Max, Mean, Min, Prod, Sum};
    for reduction in [Sum, Mean, Prod, Max, Min] {
        table.compose(&format!("Reduce{reduction:?}"), move |node| {
            let axes_since = if reduction == Sum { 13 } else { 18 };
            Ok(Reducer::read(node, axes_since)?.apply(reduction, node.input(0)?))
        });
    }
    for (name, largest) in [("ArgMax", true), ("ArgMin", false)] {
        table.one(name, move |node| {
            let (axis, keep_dims) = (node.int_or("axis", 0)?, node.flag("keepdims", true)?);
            let last = node.flag("select_last_index", false)?;
            node.forward(ArgExtreme { largest, axis, keep_dims, last })
        });
    }
    for (name, combine) in [("CumSum", Binary::Add), ("CumProd", Binary::Mul)] {
        table.formula(name, move |node| {
            let (exclusive, reverse) =
                (node.flag("exclusive", false)?, node.flag("reverse", false)?);
            Ok(node.graph.apply(Accumulate { combine, exclusive, reverse }, &node.inputs::<2>()?))
        });
    }
    table
        .formula("ReduceL1", |node| sum(node, node.input(0)?.abs()))
        .formula("ReduceSumSquare", |node| sum(node, node.input(0)?.square()))
        .formula("ReduceL2", |node| Ok(sum(node, real(node.input(0)?).square())?.sqrt()))
        .formula("ReduceLogSum", |node| Ok(sum(node, real(node.input(0)?))?.log()))
        .formula("ReduceLogSumExp", |node| {
            let (x, reducer) = (real(node.input(0)?), Reducer::read(node, 18)?);
            let peak = Reducer { keep_dims: true, ..reducer }.apply(Max, x);
            let shift = peak.when(peak.abs().less(f64::INFINITY), 0);
            let logs = reducer.apply(Sum, (x - shift).exp()).log();
            Ok(logs + shift.reshape(logs.shape()))
        })
        .formula("LogCumSumExp", |node| {
            Ok(node.input(0)?.accumulate(Binary::LogAddExp, node.int_or("axis", 0)?))
        });
}

/// The axes that a node reduces.
#[derive(Clone, Copy)]
struct Reducer<'c> {
    list: Option<Expr<'c>>,
    axes: ReduceAxes,
    keep_dims: bool,
}

impl<'c> Reducer<'c> {
    /// The list is an attribute before opset `since`, and an input from then.
    fn read(node: Composed<'c>, since: i64) -> Result<Self> {
        let list = match node.opset() < since {
            true => node.ints("axes")?.map(|axes| node.graph.list(axes)),
            false => node.optional(1),
        };
        let is_literal = node.flag("noop_with_empty_axes", false)?;
        let axes = if is_literal { ReduceAxes::Listed } else { ReduceAxes::ListedOrAll };
        Ok(Self { list, axes, keep_dims: node.flag("keepdims", true)? })
    }

    fn apply(self, reduction: Reduction, x: Expr<'c>) -> Expr<'c> {
        let inputs: Vec<_> = [x].into_iter().chain(self.list).collect();
        x.graph().apply(Reduce { reduction, axes: self.axes, keep_dims: self.keep_dims }, &inputs)
    }
}

fn sum<'c>(node: Composed<'c>, terms: Expr<'c>) -> Result<Expr<'c>> {
    Ok(Reducer::read(node, 18)?.apply(Reduction::Sum, terms))
}
