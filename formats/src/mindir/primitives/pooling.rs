//! Pools over windows, and their gradients.

use stepwell_components::{Result, bail, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{ArgMaxPool, Binary, Padding, Pool, Pooling, Window};

use super::convolution::{classic_padding, per_axis, spatial_axes};
use super::resizing::adjoint;
use super::{Node, Table, channels_first};

/// Reads a pool's settings. Those that are inputs start at the given position.
type Settings = fn(&Node<'_>, usize) -> Result<Pool>;

pub(super) fn register(table: &mut Table<'_>) {
    // The gradients find each largest element again, since the masks of some primitives are opaque.
    let largest: [(&str, &str, usize, Settings); 5] = [
        ("MaxPool", "MaxPoolGrad", 2, classic),
        ("MaxPool3D", "MaxPool3DGrad", 2, volume),
        ("MaxPoolWithArgmaxV2", "MaxPoolGradWithArgmaxV2", 1, |node, _| {
            with_indices(node, "kernel_size")
        }),
        ("MaxPool3DWithArgmax", "MaxPool3DGradWithArgmax", 1, |node, _| {
            with_indices(node, "ksize")
        }),
        (
            "MaxPoolWithMask MaxPoolWithIndices",
            "MaxPoolGradWithMask MaxPoolGradWithIndices",
            1,
            listed_largest,
        ),
    ];
    for (forward, backward, dy, settings) in largest {
        table
            .many(forward, move |node| Ok(pool_largest(node.operand(0)?, settings(node, 1)?)))
            .one(backward, move |node| route_back(node, node.operand(0)?, dy, settings(node, 3)?));
    }
    table
        .many("AdaptiveMaxPool2D", |node| {
            Ok(pool_largest(node.operand(0)?, adaptive(&node.sizes(0)?, &node.result_sizes()?)?))
        })
        .one("AdaptiveMaxPool2DGrad", |node| {
            route_back(node, node.operand(1)?, 0, adaptive(&node.sizes(1)?, &node.sizes(0)?)?)
        })
        .one("AvgPool", |node| {
            Ok(node.operand(0)?.apply(Pool { pooling: Pooling::Mean, ..classic(node, 1)? }))
        })
        .one("AvgPoolGrad", |node| {
            Ok(spread(
                node.operand(2)?,
                node.shape(0)?,
                &Pool { pooling: Pooling::Mean, ..classic(node, 3)? },
            ))
        })
        .one("AvgPool3D", |node| {
            Ok(node.operand(0)?.apply(mean(
                node,
                volume(node, 0)?,
                "count_include_pad",
                "divisor_override",
            )?))
        })
        .one("AvgPool3DGrad", |node| {
            let pool = mean(node, volume(node, 0)?, "count_include_pad", "divisor_override")?;
            Ok(spread(node.operand(1)?, node.list(0)?, &pool))
        })
        .one("AvgPool2D", |node| Ok(node.operand(0)?.apply(listed_mean(node, 1)?)))
        .one("AvgPool2DGrad", |node| {
            Ok(spread(node.operand(0)?, node.shape(1)?, &listed_mean(node, 2)?))
        });
}

fn largest(taps: Vec<usize>, window: Window, round_up: bool) -> Pool {
    Pool { pooling: Pooling::Max, taps, window, round_up }
}

fn classic(node: &Node<'_>, first: usize) -> Result<Pool> {
    channels_first(node, (first + 3, "format"))?;
    let (strides, padding) = (
        per_axis(node, (first + 1, "strides"), 2)?,
        classic_padding(node, (first + 2, "pad_mode"), "pad", 2)?,
    );
    Ok(largest(
        per_axis(node, (first, "kernel_size"), 2)?,
        Window { strides, padding, ..Window::default() },
        false,
    ))
}

fn volume(node: &Node<'_>, _: usize) -> Result<Pool> {
    let (strides, padding) =
        (per_axis(node, "strides", 3)?, classic_padding(node, "pad_mode", "pad_list", 3)?);
    Ok(largest(
        per_axis(node, "kernel_size", 3)?,
        Window { strides, padding, ..Window::default() },
        node.flag("ceil_mode")?,
    ))
}

fn with_indices(node: &Node<'_>, taps: &'static str) -> Result<Pool> {
    let count = spatial_axes(node, 0)?;
    let [taps, strides, pads, dilations] =
        [taps, "strides", "pads", "dilation"].map(|name| per_axis(node, name, count));
    let window = Window {
        strides: strides?,
        dilations: dilations?,
        padding: Padding::Explicit(pads?.repeat(2)),
    };
    Ok(largest(taps?, window, node.flag("ceil_mode")?))
}

/// The taps, the strides and the pads of a function-style pool, whose strides may be left out.
fn listed(node: &Node<'_>, first: usize) -> Result<Pool> {
    let (taps, pads) = (per_axis(node, first, 2)?, per_axis(node, first + 2, 2)?);
    let strides = if node.has(first + 1) { per_axis(node, first + 1, 2)? } else { taps.clone() };
    Ok(largest(
        taps,
        Window { strides, padding: Padding::Explicit(pads.repeat(2)), ..Window::default() },
        false,
    ))
}

fn listed_largest(node: &Node<'_>, first: usize) -> Result<Pool> {
    let mut pool = listed(node, first)?;
    (pool.window.dilations, pool.round_up) = (per_axis(node, first + 3, 2)?, node.flag(first + 4)?);
    Ok(pool)
}

fn listed_mean(node: &Node<'_>, first: usize) -> Result<Pool> {
    mean(
        node,
        Pool { round_up: node.flag(first + 3)?, ..listed(node, first)? },
        first + 4,
        first + 5,
    )
}

fn mean<K: Into<super::Key>>(
    node: &Node<'_>,
    pool: Pool,
    counts_padding: K,
    divisor: K,
) -> Result<Pool> {
    ensure!(!node.flag(divisor)?, Unsupported, "a divisor of one's own is not supported");
    let is_padded = node.flag(counts_padding)? && pool.window.padding != Padding::SameUpper;
    Ok(Pool { pooling: if is_padded { Pooling::PaddedMean } else { Pooling::Mean }, ..pool })
}

/// The windows of an adaptive pool, if they are all of one size.
fn adaptive(input: &[i64], output: &[i64]) -> Result<Pool> {
    let ([_, _, height, width], [_, _, rows, columns]) = (input, output) else {
        bail!(Unsupported, "expected a batch of images, got shape {input:?}")
    };
    let divides = |size: i64, parts: i64| size > 0 && parts > 0 && size % parts == 0;
    let is_even = divides(*height, *rows) && divides(*width, *columns);
    ensure!(is_even, Unsupported, "windows that take {input:?} to {output:?} differ in size");
    let taps = vec![(height / rows) as usize, (width / columns) as usize];
    Ok(largest(taps.clone(), Window { strides: taps, ..Window::default() }, false))
}

/// The largest elements, and where each is in its channel.
fn pool_largest(x: Expr<'_>, pool: Pool) -> Vec<Expr<'_>> {
    let indices = x.apply(ArgMaxPool { pool: pool.clone(), column_major: false });
    vec![x.apply(pool), indices % x.dims_after(1).product()]
}

/// Adds each element of the input `dy` where its window's largest was in `x`.
fn route_back<'c>(node: &Node<'c>, x: Expr<'c>, dy: usize, pool: Pool) -> Result<Expr<'c>> {
    let (indices, dy) = (x.apply(ArgMaxPool { pool, column_major: false }), node.operand(dy)?);
    let zeros = dy.zeros(x.shape().product());
    Ok(zeros.scatter(0, indices.flatten(), dy.flatten(), Some(Binary::Add)).reshape(x.shape()))
}

/// The gradient of a mean, which is one along each spatial axis in turn.
fn spread<'c>(dy: Expr<'c>, shape: Expr<'c>, pool: &Pool) -> Expr<'c> {
    let (count, window) = (pool.taps.len(), &pool.window);
    adjoint(dy, shape, count, |lines, axis| {
        let padding = match &window.padding {
            Padding::Explicit(pads) => {
                Padding::Explicit(pads.iter().skip(axis).step_by(count).copied().collect())
            }
            same => same.clone(),
        };
        let window = Window { strides: vec![window.strides[axis]], padding, ..Window::default() };
        lines.apply(Pool { taps: vec![pool.taps[axis]], window, ..*pool })
    })
}
