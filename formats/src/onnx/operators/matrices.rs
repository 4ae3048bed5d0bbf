//! Products and determinants of matrices.

use stepwell_components::{DType, Result};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{
    ArgExtreme, CountNonZero, GatherElements, MatMul, NonZero, ScatterNd, Transpose,
};

use super::activations::real;
use super::{Composed, Table};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("MatMul", |node| node.forward(MatMul))
        .formula("Gemm", gemm)
        .formula("GroupedMatMul", grouped_product)
        .formula("Det", determinant);
}

/// Input `index`, with its matrices transposed if the attribute `flag` says so.
pub(super) fn operand<'c>(node: Composed<'c>, index: usize, flag: &str) -> Result<Expr<'c>> {
    let matrices = node.input(index)?;
    Ok(if node.flag(flag, false)? { matrices.apply(Transpose::Matrices) } else { matrices })
}

pub(super) fn times(value: Expr<'_>, factor: f32) -> Expr<'_> {
    if factor == 1.0 { value } else { value * factor }
}

pub(super) fn gemm<'c>(node: Composed<'c>) -> Result<Expr<'c>> {
    let product = operand(node, 0, "transA")?.matmul(operand(node, 1, "transB")?);
    let (alpha, beta) = (node.float_or("alpha", 1.0)?, node.float_or("beta", 1.0)?);
    let is_whole = alpha.fract() == 0.0 && beta.fract() == 0.0;
    let scaled = |x: Expr<'c>, factor: f32| match x.dtype().is_integer() && is_whole {
        true => x * factor as i64,
        false => times(real(x), factor),
    };
    let (product, bias) = (scaled(product, alpha), node.optional(2).filter(|_| beta != 0.0));
    Ok(bias.map_or(product, |bias| product + scaled(bias, beta)))
}

/// One product for each group, on the rows that picked it.
fn grouped_product(node: Composed<'_>) -> Result<Expr<'_>> {
    let ([x, _, choices], weights) = (node.inputs()?, operand(node, 1, "transB")?);
    let (graph, groups) = (node.graph, choices.cast(DType::I64).flatten());
    let groups = groups.require(groups.within(0, weights.dim(0)), "a group index is out of range");
    let zeros = x.zeros((groups.shape(), weights.dim(2)));
    let ([products], []) = graph.repeat(weights.shape().at(0, 0), [zeros], |group, [products]| {
        let is_picked = groups.equal(group);
        let picks = graph.apply(NonZero, &[is_picked, is_picked.apply(CountNonZero)]).squeeze(0);
        // A slice shows the group's weights where they lie.
        let own = weights.slice(0, group.reshape(1), group.reshape(1) + 1).squeeze(0);
        let rows = x.gather(0, picks / choices.dim(1)).matmul(own);
        let rows = node.optional(3).map_or(rows, |bias| rows + bias.gather(0, group));
        ([graph.apply(ScatterNd { combine: None }, &[products, picks.unsqueeze(1), rows])], [])
    });
    Ok(products.reshape((choices.shape(), weights.dim(2))))
}

/// Gaussian elimination with partial pivoting. Each turn leaves matrices that are one smaller.
fn determinant(node: Composed<'_>) -> Result<Expr<'_>> {
    let (x, graph) = (node.input(0)?, node.graph);
    let (count, size) = (x.dims_before(-2).product(), x.dim(-1));
    let initial = [x.reshape((count, size, size)), x.number(1).expand((count, 1, 1))];
    let ([_, product], []) = graph.repeat(size.squeeze(0), initial, |_, [rest, product]| {
        let largest = ArgExtreme { largest: true, axis: 1, keep_dims: true, last: false };
        let (best, rows) = (rest.slice(2, 0, 1).abs().apply(largest), rest.positions(1));
        let order = best.when(rows.equal(0), rows.when(!rows.equal(best), 0));
        let rest = graph.apply(GatherElements(1), &[rest, order.expand(rest.shape())]);
        let (top, others) = (rest.slice(1, 0, 1), rest.slice(1, 1, i64::MAX));
        let pivot = top.slice(2, 0, 1);
        let factors = (others.slice(2, 0, 1) / pivot).when(!pivot.equal(0), 0);
        let signed = pivot.when(best.equal(0), -pivot);
        ([(others - factors * top).slice(2, 1, i64::MAX), product * signed], [])
    });
    Ok(product.reshape(x.dims_before(-2)))
}
