//! Pools.

use stepwell_components::op::Op;
use stepwell_components::{DType, Result, ensure};
use stepwell_graph::ValueId;
use stepwell_graph::ops::{
    ArgMaxPool, Binary, Pool, Pooling, Reduce, ReduceAxes, Reduction, Unary,
};

use super::layers::{size_list, window};
use super::{Node, Table};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("GlobalAveragePool", |node| node.forward(global(Reduction::Mean)))
        .one("GlobalMaxPool", |node| node.forward(global(Reduction::Max)))
        .one("GlobalLpPool", |node| norm(node, global(Reduction::Sum)))
        .many("MaxPool", max_pool)
        .one("AveragePool", |node| {
            let op = average(node)?;
            node.forward(op)
        })
        .one("LpPool", |node| {
            let op = pool(node, Pooling::Sum)?;
            norm(node, op)
        });
}

pub(super) fn global(reduction: Reduction) -> Reduce {
    Reduce { reduction, axes: ReduceAxes::Spatial, keep_dims: true }
}

fn pool(node: Node<'_, '_, '_>, pooling: Pooling) -> Result<Pool> {
    let (taps, round_up) = (size_list(node, "kernel_shape")?, node.flag("ceil_mode", false)?);
    Ok(Pool { pooling, taps, window: window(node)?, round_up })
}

pub(super) fn average(node: Node<'_, '_, '_>) -> Result<Pool> {
    let counts_padding = node.flag("count_include_pad", false)?;
    pool(node, if counts_padding { Pooling::PaddedMean } else { Pooling::Mean })
}

fn max_pool(node: Node<'_, '_, '_>) -> Result<Vec<ValueId>> {
    let (pool, column_major) = (pool(node, Pooling::Max)?, node.flag("storage_order", false)?);
    let (data, dtype) = (node.input(0)?, node.dtype(node.input(0)?));
    let real = if dtype.size() == 1 { node.cast(data, DType::F32)? } else { data };
    let largest = node.apply(pool.clone(), &[real])?;
    let mut outputs = vec![node.cast(largest, dtype)?];
    if node.output_count() > 1 {
        outputs.push(node.apply(ArgMaxPool { pool, column_major }, &[real])?);
    }
    Ok(outputs)
}

/// The p-norm of each set of elements that `sum` adds up.
fn norm(node: Node<'_, '_, '_>, sum: impl Into<Op>) -> Result<ValueId> {
    let (data, power) = (node.input(0)?, node.int("p")?.unwrap_or(2));
    ensure!(power > 0, Format, "there is no norm with p = {power}");
    let raise = |node: Node<'_, '_, '_>, value, exponent: f32| match exponent {
        1.0 => Ok(value),
        2.0 => node.apply(Unary::Square, &[value]),
        0.5 => node.apply(Unary::Sqrt, &[value]),
        _ => node.number(exponent, value).and_then(|by| node.apply(Binary::Pow, &[value, by])),
    };
    let sizes = node.apply(Unary::Abs, &[data])?;
    let terms = raise(node, sizes, power as f32)?;
    let sums = node.apply(sum, &[terms])?;
    raise(node, sums, (power as f32).recip())
}
