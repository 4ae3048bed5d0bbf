//! Interpolation and adaptive means. They act on each spatial axis apart, which gives their
//! gradients one form.

use stepwell_components::{Result, Tensor, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Coordinates, Fit, Interpolation, Neighbour, Resample};

use super::convolution::spatial_axes;
use super::products::transposed;
use super::{Node, Table, span};

/// Reads how a primitive interpolates, from the inputs that start at the given position.
type Method = fn(&Node<'_>, usize) -> Result<(Interpolation, Coordinates)>;

pub(super) fn register(table: &mut Table<'_>) {
    let upsample_nearest: Method = |node, first| {
        check_scales(node, first)?;
        Ok((Interpolation::Nearest(Neighbour::Down), Coordinates::Asymmetric))
    };
    let upsample_linear: Method = |node, first| {
        check_scales(node, first)?;
        Ok((Interpolation::Linear, coordinates(node.flag(first + 1)?, true)))
    };
    let methods: [(&str, &str, usize, Method); 4] = [
        (
            "ResizeNearestNeighbor ResizeNearestNeighborV2",
            "ResizeNearestNeighborGrad ResizeNearestNeighborV2Grad",
            2,
            nearest,
        ),
        ("ResizeBilinearV2", "ResizeBilinearGrad", 2, |node, first| {
            Ok((Interpolation::Linear, coordinates(node.flag(first)?, node.flag(first + 1)?)))
        }),
        (
            "UpsampleNearest1D UpsampleNearest2D",
            "UpsampleNearest1DGrad UpsampleNearest2DGrad",
            3,
            upsample_nearest,
        ),
        (
            "UpsampleLinear1D UpsampleBilinear2D",
            "UpsampleLinear1DGrad UpsampleBilinear2DGrad",
            3,
            upsample_linear,
        ),
    ];
    for (forward, backward, first, method) in methods {
        table
            .one(forward, move |node| {
                let (x, count) = (node.operand(0)?, spatial_axes(node, 0)?);
                let sizes = match node.has(1) {
                    true => node.list(1)?,
                    false => x.dims_after(1) * node.graph.list(&whole_scales(node, 2)?[..]),
                };
                Ok(resize(x, count, sizes, method(node, 2)?))
            })
            .one(backward, move |node| {
                let (dy, count, method) =
                    (node.operand(0)?, spatial_axes(node, 0)?, method(node, first)?);
                let shape = if node.operator() == "ResizeBilinearGrad" {
                    node.shape(1)?
                } else {
                    node.list(1)?
                };
                Ok(adjoint(dy, shape, count, |lines, axis| {
                    resize(lines, 1, dy.dim(axis as i64 + 2), method)
                }))
            });
    }
    table
        .one("AdaptiveAvgPool2D AdaptiveAvgPool2DExt", |node| adaptive_mean(node, 2))
        .one("AdaptiveAvgPool1D", |node| adaptive_mean(node, 1))
        .one("AdaptiveAvgPool2DGrad", |node| Ok(adaptive_gradient(node.operand(0)?, node.list(1)?)))
        .one("AdaptiveAvgPool2DGradExt", |node| {
            Ok(adaptive_gradient(node.operand(0)?, node.shape(1)?))
        });
}

/// Applies `along` to the last axis of `x`, and to the one before it, and so on for `count`.
fn each_axis<'c>(
    x: Expr<'c>,
    count: usize,
    along: impl Fn(Expr<'c>, usize) -> Expr<'c>,
) -> Expr<'c> {
    (0..count).rev().fold(x, |x, axis| match count - axis {
        1 => along(x, axis),
        2 => transposed(along(transposed(x), axis)),
        _ => along(x.transpose([0, 1, 4, 3, 2]), axis).transpose([0, 1, 4, 3, 2]),
    })
}

/// The gradient, by an input of `shape`, of what is linear on each of the last `count` axes.
/// `forward` applies it for one of them to a batch of lines. On the lines of an identity matrix,
/// that gives its own matrix, whose transpose takes `dy` back.
pub(super) fn adjoint<'c>(
    dy: Expr<'c>,
    shape: Expr<'c>,
    count: usize,
    forward: impl Fn(Expr<'c>, usize) -> Expr<'c>,
) -> Expr<'c> {
    each_axis(dy, count, |dy, axis| {
        let positions = shape.at(0, axis as i64 - count as i64).iota();
        let identity = positions.unsqueeze(1).equal(positions).cast(dy.dtype());
        dy.matmul(transposed(forward(identity.unsqueeze(0), axis).squeeze(0)))
    })
}

fn coordinates(aligns_corners: bool, has_half_pixels: bool) -> Coordinates {
    match (aligns_corners, has_half_pixels) {
        (true, _) => Coordinates::AlignCorners,
        (_, true) => Coordinates::HalfPixel,
        _ => Coordinates::Asymmetric,
    }
}

fn nearest(node: &Node<'_>, first: usize) -> Result<(Interpolation, Coordinates)> {
    let (neighbour, coordinates) = match coordinates(node.flag(first)?, node.flag(first + 1)?) {
        Coordinates::AlignCorners => (Neighbour::HalfUp, Coordinates::AlignCorners),
        Coordinates::HalfPixel => (Neighbour::Down, Coordinates::TfHalfPixel),
        other => (Neighbour::Down, other),
    };
    Ok((Interpolation::Nearest(neighbour), coordinates))
}

/// Scales that are whole numbers say no more than the sizes do.
fn whole_scales(node: &Node<'_>, position: usize) -> Result<Vec<i64>> {
    let scales = node.floats(position)?;
    let is_whole = scales.iter().all(|scale| scale.fract() == 0.0);
    ensure!(is_whole, Unsupported, "scales of {scales:?} are not supported: give the size instead");
    Ok(scales.into_iter().map(|scale| scale as i64).collect())
}

fn check_scales(node: &Node<'_>, position: usize) -> Result {
    if node.has(position) { whole_scales(node, position).map(drop) } else { Ok(()) }
}

fn resize<'c>(
    x: Expr<'c>,
    count: usize,
    sizes: Expr<'c>,
    (interpolation, coordinates): (Interpolation, Coordinates),
) -> Expr<'c> {
    let axes = span(2, 2 + count as i64);
    let op = Resample {
        interpolation,
        coordinates,
        axes,
        fit: Fit::Stretch,
        antialias: false,
        exclude_outside: false,
    };
    let unused = x.graph().constant(Tensor::vector::<f32>(&[]));
    x.graph().apply(op, &[x, unused, unused, sizes])
}

/// The means of `parts` windows that cover the last axis. Neighbours overlap where they must.
fn window_means<'c>(x: Expr<'c>, size: Expr<'c>, parts: Expr<'c>) -> Expr<'c> {
    let (starts, ends) = (parts.iota() * size / parts, ((parts.iota() + 1) * size).div_ceil(parts));
    let is_inside = size.iota().unsqueeze(1).within(starts, ends);
    x.matmul(is_inside.cast(x.dtype()) / (ends - starts).cast(x.dtype()))
}

fn adaptive_mean<'c>(node: &Node<'c>, count: usize) -> Result<Expr<'c>> {
    let (x, shape, parts) = (node.operand(0)?, node.shape(0)?, node.ints((1, "output_size"))?);
    ensure!(parts.len() == count, Invalid, "expected {count} sizes, got {parts:?}");
    if parts.iter().all(|&parts| parts == 1) {
        return Ok(x.mean(&span(-(count as i64), 0)[..]));
    }
    Ok(each_axis(x, count, |x, axis| match parts[axis] {
        -1 => x,
        parts => window_means(x, shape.at(0, axis as i64 - count as i64), node.graph.scalar(parts)),
    }))
}

fn adaptive_gradient<'c>(dy: Expr<'c>, shape: Expr<'c>) -> Expr<'c> {
    adjoint(dy, shape, 2, |lines, axis| window_means(lines, lines.dim(-1), dy.dim(axis as i64 - 2)))
}
