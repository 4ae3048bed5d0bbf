//! Operators that read images between their pixels.

use stepwell_components::{DType, Result};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Binary, Reduction, Transpose, Unary};

use super::images::Steps;
use super::{Composed, Table};
use crate::onnx::node::required;

pub(super) fn register(table: &mut Table<'_>) {
    table
        .formula("AffineGrid", affine_grid)
        .formula("GridSample", grid_sample)
        .formula("DeformConv", deformed_convolution)
        .formula("RoiAlign", align_regions)
        .formula("MaxRoiPool", pool_regions);
}

/// The pixels that make each of some samples, along a last axis, with their weights.
#[derive(Clone, Copy)]
struct Taps<'c> {
    /// Row-major numbers, which are negative for pixels outside the image.
    pixels: Expr<'c>,
    weights: Expr<'c>,
}

impl<'c> Taps<'c> {
    /// Taps at whole `coordinates` on an axis of `size`.
    fn new(coordinates: Expr<'c>, weights: Expr<'c>, size: Expr<'c>) -> Self {
        let is_inside = coordinates.within(0, size.cast(coordinates.dtype()));
        Self { pixels: coordinates.when(is_inside, -1).cast(DType::I64), weights }
    }

    /// The two whole coordinates around each of `at`, and their weights.
    fn linear(at: Expr<'c>) -> (Expr<'c>, Expr<'c>) {
        let at = at.unsqueeze(-1);
        let coordinates = at.floor() + at.number(2).iota();
        (coordinates, 1 - (at - coordinates).abs())
    }

    /// Every pair of these taps and those on the next axis, which has `size`.
    fn across(self, next: Self, size: Expr<'c>) -> Self {
        let (outer, inner) = (self.pixels.unsqueeze(-1), next.pixels.unsqueeze(-2));
        let pixels = (outer * size + inner).when(outer.min(inner).at_least(0), -1);
        let weights = self.weights.unsqueeze(-1) * next.weights.unsqueeze(-2);
        let shape = (pixels.dims_before(-2), pixels.dim(-2) * pixels.dim(-1));
        Self { pixels: pixels.reshape(shape), weights: weights.reshape(shape) }
    }

    /// The weighted pixels of `image`, with channels as one more axis.
    fn weigh(self, table: Pixels<'c>, image: Expr<'c>) -> Expr<'c> {
        let rows = (image * table.each + self.pixels).when(self.pixels.at_least(0), -1);
        table.rows.gather(0, rows) * self.weights.unsqueeze(-1)
    }
}

/// Images as a row of channels for each pixel, and then a row of zeros.
#[derive(Clone, Copy)]
struct Pixels<'c> {
    rows: Expr<'c>,
    /// The pixels of one image.
    each: Expr<'c>,
}

impl<'c> Pixels<'c> {
    fn of(images: Expr<'c>) -> Self {
        let (count, channels, each) =
            (images.dim(0), images.dim(1), images.dims_after(1).product());
        let rows = images.reshape((count, channels, each)).transpose([0, 2, 1]);
        Self { rows: rows.reshape((count * each, channels)).pad(0, [0, 1], 0), each }
    }
}

fn affine_grid(node: Composed<'_>) -> Result<Expr<'_>> {
    let ([theta, shape], corners) = (node.inputs()?, node.flag("align_corners", false)?);
    let sizes = shape.slice(0, 2, i64::MAX);
    // Each point's coordinates, from the last axis to the first.
    let lengths = sizes.slice_by(0, -1, i64::MIN, -1);
    let periods = node.graph.list((1, lengths)).accumulate(Binary::Mul, 0).slice(0, 0, -1);
    let indices = (sizes.product().iota().unsqueeze(1) / periods % lengths).cast(theta.dtype());
    let lengths = lengths.cast(theta.dtype());
    let points = match corners {
        true => indices * 2 / (lengths - 1).max(1) - 1,
        false => (indices * 2 + 1) / lengths - 1,
    };
    let moved = points.pad(1, [0, 1], 1).matmul(theta.apply(Transpose::Matrices));
    Ok(moved.reshape((theta.dim(0), sizes, sizes.shape())))
}

#[derive(Clone, Copy, PartialEq)]
enum Interpolation {
    Nearest,
    Linear,
    Cubic,
}

#[derive(Clone, Copy)]
enum Border {
    Zeros,
    Repeat,
    Reflect,
}

/// How `GridSample` turns coordinates from -1 to 1 into taps.
#[derive(Clone, Copy)]
struct Sampler {
    interpolation: Interpolation,
    border: Border,
    /// Whether -1 and 1 are the centres of the outer pixels, as opposed to their edges.
    corners: bool,
}

impl Sampler {
    fn taps<'c>(self, at: Expr<'c>, size: Expr<'c>) -> Taps<'c> {
        let length = size.cast(at.dtype());
        let at =
            if self.corners { (at + 1) / 2 * (length - 1) } else { ((at + 1) * length - 1) / 2 };
        let (coordinates, weights) = match self.interpolation {
            Interpolation::Nearest => {
                (at.round().unsqueeze(-1), at.number(1).expand((at.shape(), 1)))
            }
            Interpolation::Linear => Taps::linear(self.confine(at, length)),
            Interpolation::Cubic => cubic(at.unsqueeze(-1)),
        };
        Taps::new(self.confine(coordinates, length), weights, size)
    }

    fn confine<'c>(self, at: Expr<'c>, length: Expr<'c>) -> Expr<'c> {
        let inside = match self.border {
            Border::Zeros => return at,
            Border::Repeat => at,
            Border::Reflect => {
                let (edge, span) =
                    if self.corners { (0.0, (length - 1).max(1)) } else { (-0.5, length) };
                span - ((at - edge) % (span * 2) - span).abs() + edge
            }
        };
        inside.max(0).min(length - 1)
    }
}

/// The four whole coordinates around each of `at`, with the weights of Keys' cubic.
fn cubic(at: Expr<'_>) -> (Expr<'_>, Expr<'_>) {
    const A: f64 = -0.75;
    let coordinates = at.floor() - 1 + at.number(4).iota();
    let distance = (at - coordinates).abs();
    let near = ((A + 2.0) * distance - (A + 3.0)) * distance.square() + 1;
    let far = (((distance - 5) * distance + 8) * distance - 4) * A;
    (coordinates, near.when(distance.at_most(1), far))
}

fn grid_sample(node: Composed<'_>) -> Result<Expr<'_>> {
    use Interpolation::{Cubic, Linear, Nearest};
    let [linear, cubic] =
        if node.opset() < 20 { ["bilinear", "bicubic"] } else { ["linear", "cubic"] };
    let borders =
        [("zeros", Border::Zeros), ("border", Border::Repeat), ("reflection", Border::Reflect)];
    let sampler = Sampler {
        interpolation: node
            .choice("mode", &[(linear, Linear), ("nearest", Nearest), (cubic, Cubic)])?,
        border: node.choice("padding_mode", &borders)?,
        corners: node.flag("align_corners", false)?,
    };
    let ([x, grid], batch) = (node.inputs()?, node.input(0)?.dim(0));
    let dtype = if x.dtype().is_float() { x.dtype() } else { DType::F64 };
    let (table, sizes) = (Pixels::of(x.cast(dtype)), grid.shape().slice(0, 1, -1));
    let points = grid.cast(dtype).reshape((batch, sizes.product(), x.rank() - 2));
    let samples = x.by_rank(3..=5, &|rank| {
        // A point lists its coordinates from the last axis to the first.
        let along = |axis| sampler.taps(points.at(2, rank - 1 - axis), x.dim(axis));
        let taps = (3..rank).fold(along(2), |taps, axis| taps.across(along(axis), x.dim(axis)));
        taps.weigh(table, taps.pixels.positions(0)).sum(2).squeeze(2)
    });
    Ok(samples.transpose([0, 2, 1]).reshape((x.dims_before(2), sizes)))
}

/// Samples a column for each window, and multiplies those by the weights.
fn deformed_convolution(node: Composed<'_>) -> Result<Expr<'_>> {
    node.ignore(&["kernel_shape"]);
    let [x, weights, offsets] = node.inputs()?;
    let (groups, offset_groups) =
        (node.count("group", Some(1))?, node.count("offset_group", Some(1))?);
    let (batch, channels, taps) = (x.dim(0), x.dim(1), weights.dims_after(1));
    let Steps { strides, dilations, before, after } = Steps::read(node, taps)?;
    let sizes = (x.dims_after(1) + before + after - (taps - 1) * dilations - 1) / strides + 1;
    let (images, windows) = (batch * offset_groups, sizes.product());
    let table = Pixels::of(x.reshape((images, channels / offset_groups, x.dims_after(1))));
    let offsets = offsets.reshape((images, taps.product(), taps.shape(), windows));

    let samples = x.by_rank(3..=5, &|rank| {
        let along = |axis: i64| {
            let indices = |sizes| {
                let sizes: Expr<'_> = sizes;
                sizes.product().iota() / sizes.slice(0, axis + 1, i64::MAX).product()
                    % sizes.at(0, axis)
            };
            let usual = (indices(taps) * dilations.at(0, axis)).unsqueeze(1)
                + (indices(sizes) * strides.at(0, axis) - before.at(0, axis));
            let (coordinates, weights) = Taps::linear(usual.cast(x.dtype()) + offsets.at(2, axis));
            Taps::new(coordinates, weights, x.dim(axis + 2))
        };
        let taps =
            (1..rank - 2).fold(along(0), |taps, axis| taps.across(along(axis), x.dim(axis + 2)));
        taps.weigh(table, taps.pixels.positions(0)).sum(3).squeeze(3)
    });
    let scaled = |mask: Expr<'_>| node.graph.value(mask.id()).reshape((samples.dims_before(3), 1));
    let samples = node.optional(4).map_or(samples, |mask| samples * scaled(mask));
    let (filters, depth) = (weights.dim(0), channels / groups * taps.product());
    let columns = samples.transpose([0, 3, 1, 2]).reshape((batch, groups, depth, windows));
    let result = weights.reshape((groups, filters / groups, depth)).matmul(columns);
    let result = result.reshape((batch, filters, sizes));
    Ok(node.optional(3).map_or(result, |bias| result + bias.along(1, result)))
}

/// Stacks what `pool` gives for each region, since the work on one depends on its size.
fn each_region<'c>(
    x: Expr<'c>,
    regions: Expr<'c>,
    bins: [i64; 2],
    pool: impl FnOnce(Expr<'c>) -> Expr<'c>,
) -> Expr<'c> {
    let ([], [pooled]) =
        x.graph().repeat(regions.shape().at(0, 0), [], |number, []| ([], [pool(number)]));
    pooled.reshape((regions.dim(0), x.dim(1), bins))
}

fn align_regions(node: Composed<'_>) -> Result<Expr<'_>> {
    let [x, regions, images] = node.inputs()?;
    let bins = [node.count("output_height", Some(1))?, node.count("output_width", Some(1))?];
    let (ratio, is_mean) =
        (node.int_or("sampling_ratio", 0)?, node.choice("mode", &[("avg", true), ("max", false)])?);
    let is_centered = node.opset() >= 16
        && node.choice(
            "coordinate_transformation_mode",
            &[("half_pixel", true), ("output_half_pixel", false)],
        )?;
    let corners =
        regions * node.float_or("spatial_scale", 1.0)? - if is_centered { 0.5 } else { 0.0 };
    let (table, images) = (
        Pixels::of(x),
        images.require(images.within(0, x.dim(0)), "a batch index is out of range"),
    );

    Ok(each_region(x, regions, bins, |number| {
        // The taps of one axis, by bin and by sample within it.
        let along = |axis: usize| {
            let [start, end] = [1, 3].map(|y| corners.gather(0, number).at(0, y - axis as i64));
            let width = if is_centered { end - start } else { (end - start).max(1) } / bins[axis];
            let samples = if ratio > 0 { width.number(ratio) } else { width.ceil().max(0) };
            let firsts = start + width.number(bins[axis]).iota().unsqueeze(1) * width;
            let at = firsts + (samples.iota() + 0.5) * width / samples;
            let size = x.dim(axis as i64 + 2);
            let length = size.cast(at.dtype());
            let (coordinates, weights) = Taps::linear(at.max(0).min(length - 1));
            let is_near = (at.at_least(-1) & at.at_most(length)).unsqueeze(-1);
            Taps::new(coordinates.when(is_near, -1), weights, size)
        };
        let spread = |taps: Taps<'_>, axes: [i64; 2]| {
            let [pixels, weights] =
                [taps.pixels, taps.weights].map(|x| node.graph.value(x.id()).unsqueeze(axes));
            Taps { pixels, weights }
        };
        let taps = spread(along(0), [1, 3]).across(spread(along(1), [0, 2]), x.dim(3));
        let terms = taps.weigh(table, images.gather(0, number));
        let count = (terms.dim(2) * terms.dim(3)).cast(x.dtype());
        let pooled = match is_mean {
            true => terms.sum([2, 3, 4]) / count.max(1),
            false => terms.reduce(Reduction::Max, [2, 3, 4]).when(count.greater(0), 0),
        };
        pooled.squeeze([2, 3, 4]).transpose([2, 0, 1])
    }))
}

fn pool_regions(node: Composed<'_>) -> Result<Expr<'_>> {
    let [x, regions] = node.inputs()?;
    let bins =
        required("pooled_shape", node.ints("pooled_shape")?.and_then(|bins| bins.try_into().ok()))?;
    let scaled = regions.slice(1, 1, 5) * node.float_or("spatial_scale", 1.0)?;
    // Ties round away from zero.
    let corners = (scaled.abs() + 0.5).floor() * scaled.apply(Unary::Sign);

    Ok(each_region(x, regions, bins, |number| {
        let mut pooled = x.gather(0, regions.gather(0, number).at(0, 0).cast(DType::I64));
        let mut is_filled = node.graph.scalar(true);
        for axis in [0, 1] {
            let [start, end] = [1, 3].map(|y| corners.gather(0, number).at(0, y - axis));
            let width = (end - start + 1).max(1) / bins[axis as usize];
            let numbers = width.number(bins[axis as usize]).iota().unsqueeze(1);
            let (first, last) =
                ((numbers * width).floor() + start, ((numbers + 1) * width).ceil() + start);
            let is_covered = x.dim(axis + 2).iota().cast(x.dtype()).within(first, last);
            // The axis goes last, and its bins take its place.
            let lanes =
                pooled.transpose([0, 2, 1]).unsqueeze(2).when(is_covered, f64::NEG_INFINITY);
            pooled = lanes.reduce(Reduction::Max, 3).squeeze(3);
            is_filled = is_filled.unsqueeze(-1) & is_covered.reduce(Reduction::Max, 1).squeeze(1);
        }
        pooled.when(is_filled, 0)
    }))
}
