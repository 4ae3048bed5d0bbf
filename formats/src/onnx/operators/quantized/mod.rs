//! Quantised operators, ONNX's own and those that ONNX Runtime's tools write.

mod blocks;
mod products;
mod wrapped;

use stepwell_components::{DType, Minifloat, Result, Rounding, Tensor, bail, ensure};
use stepwell_graph::ValueId;
use stepwell_graph::ops::rules::sizes;
use stepwell_graph::ops::{
    DecodeGguf, Dequantize, DynamicQuantize, GgufFormat, Granularity, Narrow, Quantize,
};

use super::layers::size_list;
use super::{Node, Table};
use crate::onnx::node::required;
use crate::onnx::tensor::dtype;

pub(super) fn register(table: &mut Table<'_>) {
    register_conversions(table);
    table.many("DynamicQuantizeLinear", |node| {
        Ok(node.builder.apply_many(DynamicQuantize, &[node.input(0)?])?.into_vec())
    });
    table.one("DequantizePacked", dequantize_packed);
    products::register(table);

    let table = &mut table.domain("com.microsoft");
    register_conversions(table);
    blocks::register(table);
    products::register_microsoft(table);
    wrapped::register(table);
}

fn register_conversions(table: &mut Table<'_>) {
    table.one("QuantizeLinear", quantize_linear).one("DequantizeLinear", |node| {
        let (granularity, scale) = (granularity(node)?, node.input(1)?);
        let result = output_type(node)?.unwrap_or(node.dtype(scale));
        let reals = dequantize(node, granularity, node.input(0)?, (scale, node.optional(2)))?;
        node.cast(reals, result)
    });
}

fn granularity(node: Node<'_, '_, '_>) -> Result<Granularity> {
    let block = sizes(&[node.int("block_size")?.unwrap_or(0)])?[0];
    Ok(Granularity { axis: node.int("axis")?.unwrap_or(1), block })
}

fn output_type(node: Node<'_, '_, '_>) -> Result<Option<DType>> {
    node.int("output_dtype")?.filter(|&code| code != 0).map(dtype).transpose()
}

/// The zero point, or a 0 of `dtype` if none is given.
fn or_zero(node: Node<'_, '_, '_>, zero: Option<ValueId>, dtype: DType) -> Result<ValueId> {
    zero.map_or_else(|| Ok(node.builder.constant(Tensor::zeros(dtype, &[])?)), Ok)
}

/// The type that stands for codes of `dtype` in arithmetic.
fn working_type(dtype: DType) -> DType {
    if Minifloat::of(dtype).is_some() { DType::F32 } else { dtype }
}

fn quantize_linear(node: Node<'_, '_, '_>) -> Result<ValueId> {
    // The division is in `f32`, which is at least as precise.
    node.ignore(&["precision"]);
    let (granularity, saturate) = (granularity(node)?, node.flag("saturate", true)?);
    let (wanted, zero) = (output_type(node)?, node.optional(2));
    let to = zero.map(|zero| node.dtype(zero)).or(wanted).unwrap_or(DType::U8);
    ensure!(wanted.is_none_or(|wanted| wanted == to), Format, "the zero point is of another type");
    let zero = or_zero(node, zero, to)?;
    let zero = node.cast(zero, working_type(to))?;
    let [data, scale] = [node.input(0)?, node.input(1)?].map(|value| node.cast(value, DType::F32));
    let codes = node.apply(Quantize(granularity), &[data?, scale?, zero])?;
    match Minifloat::of(to) {
        Some(_) => node.apply(Narrow { to, saturate, rounding: Rounding::Nearest }, &[codes]),
        None => Ok(codes),
    }
}

fn dequantize_packed(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let format = match required("format", node.text("format")?)? {
        "gguf:q4_0" => GgufFormat::Q4_0,
        "gguf:q4_1" => GgufFormat::Q4_1,
        "gguf:q5_0" => GgufFormat::Q5_0,
        "gguf:q5_1" => GgufFormat::Q5_1,
        "gguf:q8_0" => GgufFormat::Q8_0,
        "gguf:q8_1" => GgufFormat::Q8_1,
        "gguf:iq4_nl" => GgufFormat::Iq4Nl,
        "gguf:mxfp4" => GgufFormat::Mxfp4,
        other => bail!(Unsupported, "format '{other}' is not supported"),
    };
    let (shape, result) = (size_list(node, "shape")?, output_type(node)?.unwrap_or(DType::F32));
    let reals = node.forward(DecodeGguf { format, shape })?;
    node.cast(reals, result)
}

fn dequantize(
    node: Node<'_, '_, '_>,
    granularity: Granularity,
    codes: ValueId,
    (scale, zero): (ValueId, Option<ValueId>),
) -> Result<ValueId> {
    let zero = or_zero(node, zero, node.dtype(codes))?;
    let [codes, zero] =
        [codes, zero].map(|value| node.cast(value, working_type(node.dtype(value))));
    let scale = node.cast(scale, DType::F32)?;
    node.apply(Dequantize(granularity), &[codes?, scale, zero?])
}

/// The real numbers that input `first` and the scale and zero point after it stand for.
fn real_input(node: Node<'_, '_, '_>, first: usize) -> Result<ValueId> {
    let coding = (node.input(first + 1)?, node.optional(first + 2));
    dequantize(node, Granularity::default(), node.input(first)?, coding)
}

/// `reals` as codes of `dtype`, with input `first` as their scale and the next as their zero point.
fn requantize(
    node: Node<'_, '_, '_>,
    reals: ValueId,
    first: usize,
    dtype: DType,
) -> Result<ValueId> {
    let scale = node.cast(node.input(first)?, DType::F32)?;
    let zero = or_zero(node, node.optional(first + 1), dtype)?;
    node.apply(Quantize::default(), &[reals, scale, zero])
}
