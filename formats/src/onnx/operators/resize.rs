//! Resize, and Upsample before it.

use stepwell_components::{DType, Result, Tensor, bail};
use stepwell_graph::ValueId;
use stepwell_graph::ops::{Coordinates, Fit, Interpolation, Neighbour, Resample, Unary};

use super::{Node, Table};
use crate::onnx::node::required;

pub(super) fn register(table: &mut Table<'_>) {
    table.one("Upsample", scale).one("Resize", |node| match node.opset() {
        ..=10 => scale(node),
        _ => resize(node),
    });
}

fn interpolation(node: Node<'_, '_, '_>, rounding: Neighbour) -> Result<Interpolation> {
    let coefficient = node.float("cubic_coeff_a")?.unwrap_or(-0.75);
    Ok(match node.text("mode")?.unwrap_or("nearest") {
        "nearest" => Interpolation::Nearest(rounding),
        "linear" | "bilinear" => Interpolation::Linear,
        "cubic" => Interpolation::Cubic(coefficient),
        other => bail!(Format, "'{other}' is not a kind of interpolation"),
    })
}

/// The forms that have only scales.
fn scale(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let listed = node.floats("scales")?.map(|list| node.builder.constant(Tensor::vector(list)));
    let scales = required("scales", listed.or(node.optional(1)))?;
    let op = Resample {
        interpolation: interpolation(node, Neighbour::ByScale)?,
        coordinates: Coordinates::Asymmetric,
        axes: Vec::new(),
        fit: Fit::Stretch,
        antialias: false,
        exclude_outside: false,
    };
    resample(node, op, [None, Some(scales), None])
}

fn resize(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let rounding = match node.text("nearest_mode")?.unwrap_or("round_prefer_floor") {
        "round_prefer_floor" => Neighbour::HalfDown,
        "round_prefer_ceil" => Neighbour::HalfUp,
        "floor" => Neighbour::Down,
        "ceil" => Neighbour::Up,
        other => bail!(Format, "'{other}' is not a way to round"),
    };
    let outside = node.float("extrapolation_value")?.unwrap_or(0.0);
    let coordinates = match node.text("coordinate_transformation_mode")?.unwrap_or("half_pixel") {
        "half_pixel" => Coordinates::HalfPixel,
        "half_pixel_symmetric" => Coordinates::HalfPixelSymmetric,
        "pytorch_half_pixel" => Coordinates::PytorchHalfPixel,
        "tf_half_pixel_for_nn" => Coordinates::TfHalfPixel,
        "align_corners" => Coordinates::AlignCorners,
        "asymmetric" => Coordinates::Asymmetric,
        "tf_crop_and_resize" => Coordinates::Crop(outside),
        other => bail!(Format, "'{other}' is not a coordinate transformation"),
    };
    let fit = match node.text("keep_aspect_ratio_policy")?.unwrap_or("stretch") {
        "stretch" => Fit::Stretch,
        "not_larger" => Fit::Within,
        "not_smaller" => Fit::Around,
        other => bail!(Format, "'{other}' is not a policy for the aspect ratio"),
    };
    let op = Resample {
        interpolation: interpolation(node, rounding)?,
        coordinates,
        axes: node.ints("axes")?.unwrap_or_default().to_vec(),
        fit,
        antialias: node.flag("antialias", false)?,
        exclude_outside: node.flag("exclude_outside", false)?,
    };
    let region = node.optional(1).filter(|_| matches!(coordinates, Coordinates::Crop(_)));
    resample(node, op, [region, node.optional(2), node.optional(3)])
}

fn resample(
    node: Node<'_, '_, '_>,
    op: Resample,
    [region, scales, sizes]: [Option<ValueId>; 3],
) -> Result<ValueId> {
    let (data, none) = (node.input(0)?, node.builder.constant(Tensor::vector::<f32>(&[])));
    let region = node.cast(region.unwrap_or(none), DType::F32)?;
    let steering = [region, scales.unwrap_or(none), sizes.unwrap_or(node.builder.integers(&[]))];
    let dtype = node.dtype(data);
    if dtype.is_float() || op.only_copies() {
        return node.apply(op, &[&[data], &steering[..]].concat());
    }
    let real = node.cast(data, DType::F32)?;
    let result = node.apply(op, &[&[real], &steering[..]].concat())?;
    let rounded = node.apply(Unary::Round, &[result])?;
    node.cast(rounded, dtype)
}
