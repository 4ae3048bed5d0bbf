//! Weights of 2, 4 or 8 bits that are packed into bytes and scaled block by block.

use std::sync::Arc;

use stepwell_components::{DType, Result, Tensor, ensure, error};
use stepwell_graph::ValueId;
use stepwell_graph::ops::rules::{self, sizes};
use stepwell_graph::ops::{Binary, BlockMatMul, Concat, Gather, Granularity, Reshape, ShapeOf};

use super::dequantize;
use crate::onnx::node::required;
use crate::onnx::operators::{Node, Table};

pub(super) fn register(table: &mut Table<'_>) {
    table.one("MatMulNBits", matmul).one("GatherBlockQuantized", gather);
}

fn size(node: Node<'_, '_, '_>, name: &str, default: Option<i64>) -> Result<usize> {
    Ok(sizes(&[required(name, node.int(name)?.or(default))?])?[0])
}

fn bits(node: Node<'_, '_, '_>) -> Result<usize> {
    let bits = size(node, "bits", Some(4))?;
    ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "codes of {bits} bits are not supported");
    Ok(bits)
}

fn weight(node: Node<'_, '_, '_>, index: usize) -> Result<Arc<Tensor>> {
    (node.builder.settle(node.input(index)?))
        .ok_or_else(|| error!(Unsupported, "input {index} is supported only as a constant"))
}

/// The zero points of input `index`, which are packed row by row, as one byte each in `shape`.
/// Without them, the zero is the middle code.
fn zero_points(
    node: Node<'_, '_, '_>,
    index: usize,
    bits: usize,
    shape: &[usize],
) -> Result<Tensor> {
    if node.optional(index).is_none() {
        return Ok(Tensor::scalar(1u8 << (bits - 1)));
    }
    let (packed, length) = (weight(node, index)?, shape.last().map_or(1, |&last| last.max(1)));
    let rows = packed.as_slice::<u8>()?.chunks_exact(length.div_ceil(8 / bits));
    let code =
        |row: &[u8], at: usize| row[at * bits / 8] >> (at * bits % 8) & (u8::MAX >> (8 - bits));
    let codes: Vec<u8> = rows.flat_map(|row| (0..length).map(move |at| code(row, at))).collect();
    Tensor::new(shape, &codes)
}

fn matmul(node: Node<'_, '_, '_>) -> Result<ValueId> {
    // The levels between allow less precision than `f32`, and never ask for it.
    let rounds_input = node.int("accuracy_level")? == Some(4);
    ensure!(
        !node.flag("weight_prepacked", false)?,
        Unsupported,
        "CUDA's layouts are not supported"
    );
    ensure!(node.optional(4).is_none(), Unsupported, "group indices are not supported");
    let (depth, columns) = (size(node, "K", None)?, size(node, "N", None)?);
    let op = BlockMatMul {
        bits: bits(node)?,
        block: size(node, "block_size", None)?.max(1),
        depth,
        rounds_input,
    };
    let shape = [columns, op.blocks()];

    // The kernel packs constants, so these are made here, whether or not the graph is optimised.
    let reals = |tensor: &Tensor, shape: &[usize]| {
        let values: Vec<f32> = tensor.view().to_f64()?.into_iter().map(|x| x as f32).collect();
        Tensor::new(if tensor.shape().is_empty() { &[] } else { shape }, &values)
    };
    let zeros = match node.optional(3).is_some_and(|zeros| node.dtype(zeros).is_float()) {
        true => reals(&*weight(node, 3)?, &shape)?,
        false => reals(&zero_points(node, 3, op.bits, &shape)?, &shape)?,
    };
    let (codes, scales) = (weight(node, 1)?, reals(&*weight(node, 2)?, &shape)?);
    ensure!(
        codes.shape().first() == Some(&columns),
        Unsupported,
        "expected {columns} columns of codes"
    );
    let (data, [scales, zeros]) =
        (node.input(0)?, [scales, zeros].map(|it| node.builder.constant(it)));
    let inputs = [node.cast(data, DType::F32)?, node.input(1)?, scales, zeros];
    let mut product = node.apply(op, &inputs)?;
    if let Some(bias) = node.optional(5) {
        let bias = node.cast(bias, DType::F32)?;
        product = node.apply(Binary::Add, &[product, bias])?;
    }
    node.cast(product, node.dtype(data))
}

/// Gathers the codes, scales and zero points, and dequantises only those.
fn gather(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let (table, scales, bits) = (weight(node, 0)?, weight(node, 2)?, bits(node)?);
    let rank = table.shape().len();
    let [along, across] = [("gather_axis", 0), ("quantize_axis", 1)]
        .map(|(name, default)| rules::axis(node.int(name)?.unwrap_or(default), rank));
    let (along, across, block) = (along?, across?, size(node, "block_size", Some(128))?);
    ensure!(along < across && block > 0, Unsupported, "only blocks on a later axis are supported");

    let is_packed = table.dtype() == DType::U8;
    let zeros = match is_packed {
        true => {
            Some(zero_points(node, 3, bits, scales.shape())?).map(|it| node.builder.constant(it))
        }
        false => node.optional(3),
    };
    let (indices, has_zeros) = (node.input(1)?, node.optional(3).is_some());
    let take = |node: Node<'_, '_, '_>, data| node.apply(Gather(along as i64), &[data, indices]);
    let (codes, own_scales) = (take(node, node.input(0)?)?, take(node, node.input(2)?)?);
    let zeros =
        zeros.map(|zeros| if has_zeros { take(node, zeros) } else { Ok(zeros) }).transpose()?;
    let codes = if is_packed && bits < 8 {
        unpack(node, codes, bits, table.shape()[rank - 1])?
    } else {
        codes
    };
    let granularity = Granularity { axis: across as i64 - rank as i64, block };
    let reals = dequantize(node, granularity, codes, (own_scales, zeros))?;
    node.cast(reals, scales.dtype())
}

/// Spreads the codes in each of the `length` bytes on the last axis over bytes of their own.
fn unpack(node: Node<'_, '_, '_>, packed: ValueId, bits: usize, length: usize) -> Result<ValueId> {
    let places: Vec<u8> = (0..8).step_by(bits).map(|shift| 1 << shift).collect();
    let (last, base) = (node.builder.integers(&[-1]), node.builder.scalar(1u8 << bits));
    let mut codes = node.apply(Reshape::Unsqueeze, &[packed, last])?;
    let size = node.builder.integers(&[(length * places.len()) as i64]);
    for (op, operand) in
        [(Binary::Div, node.builder.constant(Tensor::vector(&places))), (Binary::Mod, base)]
    {
        codes = node.apply(op, &[codes, operand])?;
    }
    let leading = node.apply(ShapeOf { start: 0, end: -1 }, &[packed])?;
    let shape = node.apply(Concat(0), &[leading, size])?;
    node.apply(Reshape::ToLiteral, &[codes, shape])
}
