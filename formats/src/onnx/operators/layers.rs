//! Softmax and convolutions.

use stepwell_components::{Result, bail};
use stepwell_graph::ops::rules::sizes;
use stepwell_graph::ops::{Conv, ConvTranspose, Lane, Padding, Softmax, Window};

use super::Table;
use crate::onnx::Attributes;

pub(super) fn register(table: &mut Table<'_>) {
    for (name, log) in [("Softmax", false), ("LogSoftmax", true)] {
        table.one(name, move |node| {
            let axis = node.int("axis")?;
            // Before opset 13 the input is seen as a matrix that is cut at the axis.
            let lane = if node.opset() < 13 {
                Lane::From(axis.unwrap_or(1))
            } else {
                Lane::Along(axis.unwrap_or(-1))
            };
            node.forward(Softmax { lane, log })
        });
    }
    table
        .one("Conv", |node| {
            let (window, groups) = convolution(node)?;
            node.forward(Conv { window, groups })
        })
        .one("ConvTranspose", |node| {
            let (window, groups) = convolution(node)?;
            let (output_padding, output_shape) =
                (size_list(node, "output_padding")?, size_list(node, "output_shape")?);
            node.forward(ConvTranspose { window, groups, output_padding, output_shape })
        });
}

pub(super) fn size_list(node: &Attributes<'_>, name: &str) -> Result<Vec<usize>> {
    Ok(sizes(node.ints(name)?.unwrap_or_default()).map_err(|error| error.context(name))?.into_vec())
}

pub(super) fn window(node: &Attributes<'_>) -> Result<Window> {
    let pads = size_list(node, "pads")?;
    let padding = match node.text("auto_pad")?.unwrap_or_default() {
        "" | "NOTSET" => Padding::Explicit(pads),
        "VALID" => Padding::default(),
        "SAME_UPPER" => Padding::SameUpper,
        "SAME_LOWER" => Padding::SameLower,
        other => bail!(Format, "'{other}' is not a kind of padding"),
    };
    Ok(Window {
        strides: size_list(node, "strides")?,
        dilations: size_list(node, "dilations")?,
        padding,
    })
}

pub(super) fn convolution(node: &Attributes<'_>) -> Result<(Window, usize)> {
    // The weights have the same sizes.
    node.ignore(&["kernel_shape"]);
    Ok((window(node)?, sizes(&[node.int("group")?.unwrap_or(1)])?[0]))
}
