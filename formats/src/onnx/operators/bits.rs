//! Operators on the bits of integers.

use stepwell_components::{DType, Result, Tensor, bail, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Binary, BitCast};

use super::{Composed, Table};
use crate::onnx::node::required;
use crate::onnx::tensor::dtype;

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("BitwiseAnd", |node| node.forward(Binary::BitAnd))
        .one("BitwiseOr", |node| node.forward(Binary::BitOr))
        .one("BitwiseXor", |node| node.forward(Binary::BitXor))
        .compose("BitwiseNot", |node| Ok(node.input(0)?.binary(Binary::BitXor, -1)))
        .one("BitShift", |node| {
            required("direction", node.text("direction")?)?;
            let ways = [("LEFT", Binary::ShiftLeft), ("RIGHT", Binary::ShiftRight)];
            node.forward(node.choice("direction", &ways)?)
        })
        .one("BitCast", |node| node.forward(BitCast(dtype(required("to", node.int("to")?)?)?)))
        .compose("Pack", pack)
        .compose("Unpack", unpack);
}

/// How codes are grouped: each group is one number, of which they are the digits.
struct Grouping<'c> {
    radix: i64,
    /// The codes in a group.
    size: i64,
    /// The bits of a group's number.
    bits: i64,
    /// The value of each digit's place, as a column.
    places: Expr<'c>,
}

fn grouping(node: Composed<'_>) -> Result<Grouping<'_>> {
    let (radix, size) = match (node.int("bits")?, node.int("radix")?, node.int("group_size")?) {
        (Some(bits @ 1..=8), None, None) => (1i64 << bits, 1),
        (None, Some(radix @ 2..=256), Some(size @ 1..=62)) => (radix, size),
        _ => bail!(Format, "it needs bits from 1 to 8, or a radix and a group_size"),
    };
    let Some(range) = radix.checked_pow(size as u32) else {
        bail!(Format, "{size} digits of radix {radix} do not fit in an i64")
    };
    let places: Vec<i64> = (0..size).map(|place| radix.pow(place as u32)).collect();
    let places = node.graph.constant(Tensor::new(&[places.len(), 1], &places)?);
    Ok(Grouping { radix, size, bits: i64::from((range - 1).ilog2()) + 1, places })
}

/// Reads axis 1, whose elements have `from` bits, as one run of bits, and cuts that into `count`
/// elements of `to` bits.
fn recut<'c>(fields: Expr<'c>, from: i64, to: i64, count: Expr<'c>) -> Expr<'c> {
    let (first_bits, spanned) = (count.iota() * to, (to + 2 * from - 2) / from);
    let (fields, skipped) = (fields.pad(1, [0, spanned], 0), (first_bits % from).unsqueeze(1));
    let part = |number: i64| fields.gather(1, first_bits / from + number);
    let join = |joined, number| joined | (part(number) << (number * from - skipped));
    (1..spanned).fold(part(0) >> skipped, join) & (i64::MAX >> (63 - to))
}

fn pack(node: Composed<'_>) -> Result<Expr<'_>> {
    let (x, axis) = (node.input(0)?, node.int_or("axis", -1)?);
    let (Grouping { size, bits, places, .. }, word) =
        (grouping(node)?, node.dtype_or("output_type", DType::U8)?);
    let (codes, word_bits) = (x.around(axis).cast(DType::I64), word_bits(word)?);
    let groups = codes.dim(1).div_ceil(size);
    let digits = codes.pad(1, (0, groups * size - codes.dim(1)), 0);
    let numbers = (digits.reshape((codes.dim(0), groups, size, codes.dim(2))) * places).sum(2);
    let count = (groups * bits).div_ceil(word_bits);
    let words = recut(numbers.squeeze(2), bits, word_bits, count).cast(word);
    Ok(words.reshape((x.dims_before(axis), count, x.dims_after(axis))))
}

fn unpack(node: Composed<'_>) -> Result<Expr<'_>> {
    let ([x, count], axis) = (node.inputs()?, node.int_or("axis", -1)?);
    let (Grouping { radix, size, bits, places }, word_bits) =
        (grouping(node)?, word_bits(x.dtype())?);
    let (words, count) = (x.around(axis).cast(DType::I64), count.reshape(1));
    let groups = count.div_ceil(size);
    let fits = (groups * bits).div_ceil(word_bits).equal(words.dim(1));
    let numbers =
        recut(words, word_bits, bits, groups.require(fits, "the count does not fit the words"));
    let digits = (numbers.unsqueeze(2) / places % radix).cast(DType::U8);
    let codes = digits.reshape((words.dim(0), groups * size, words.dim(2))).slice(1, 0, count);
    Ok(codes.reshape((x.dims_before(axis), count, x.dims_after(axis))))
}

fn word_bits(word: DType) -> Result<i64> {
    ensure!(
        matches!(word, DType::U8 | DType::U32),
        Format,
        "expected words of u8 or u32, got {word}"
    );
    Ok(word.bits() as i64)
}
