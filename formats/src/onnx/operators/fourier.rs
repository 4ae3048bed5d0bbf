//! Fourier transforms.

use stepwell_components::Result;
use stepwell_graph::ValueId;
use stepwell_graph::ops::{Binary, Dft, Frames, Reshape, ShapeOf};

use super::{Node, Table};

pub(super) fn register(table: &mut Table<'_>) {
    table.one("DFT", dft).one("STFT", stft);
}

fn dft(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let op =
        Dft { inverse: node.flag("inverse", false)?, one_sided: node.flag("onesided", false)? };
    let axis = if node.opset() < 20 { node.int("axis")?.unwrap_or(1) } else { -2 };
    let axis = node.optional(2).unwrap_or_else(|| node.builder.scalar(axis));
    let inputs: Vec<_> = [node.input(0)?, axis].into_iter().chain(node.optional(1)).collect();
    node.apply(op, &inputs)
}

fn stft(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let (signals, window) = (node.input(0)?, node.optional(2));
    let length = match (node.optional(3), window) {
        (Some(length), _) => length,
        (_, Some(window)) => node.apply(ShapeOf::ALL, &[window])?,
        _ => node.apply(ShapeOf { start: 1, end: 2 }, &[signals])?,
    };
    let mut frames = node.apply(Frames, &[signals, node.input(1)?, length])?;
    if let Some(window) = window {
        let column = node.builder.integers(&[-1, 1]);
        let window = node.apply(Reshape::To, &[window, column])?;
        frames = node.apply(Binary::Mul, &[frames, window])?;
    }
    let axis = node.builder.scalar(2i64);
    node.apply(Dft { inverse: false, one_sided: node.flag("onesided", true)? }, &[frames, axis])
}
