//! Checks that type and shape rules share.

use std::ops::RangeInclusive;

use stepwell_components::op::{DTypes, Shapes};
use stepwell_components::{DType, Dims, Error, Result, bail, ensure, error};

/// Checks the number of inputs.
pub fn arity(inputs: &[DType], allowed: RangeInclusive<usize>) -> Result {
    let (count, (least, most)) = (inputs.len(), allowed.into_inner());
    ensure!(count >= least, Invalid, "expected at least {least} inputs, got {count}");
    ensure!(count <= most, Invalid, "expected at most {most} inputs, got {count}");
    Ok(())
}

/// The one type that all `inputs` have.
pub fn same_type(inputs: &[DType]) -> Result<DType> {
    arity(inputs, 1..=usize::MAX)?;
    match inputs.iter().find(|&&dtype| dtype != inputs[0]) {
        Some(other) => bail!(Invalid, "expected inputs of one type, got {} and {other}", inputs[0]),
        None => Ok(inputs[0]),
    }
}

/// Checks that `dtype` passes `test`, which `expected` describes.
pub fn expect_type(dtype: DType, test: impl Fn(DType) -> bool, expected: &str) -> Result<DType> {
    ensure!(test(dtype), Invalid, "expected {expected}, got {dtype}");
    Ok(dtype)
}

/// The one floating-point type that all `inputs` have.
pub fn float_type(inputs: &[DType]) -> Result<DType> {
    expect_type(same_type(inputs)?, DType::is_float, "a floating-point type")
}

/// The one numeric type that all `inputs` have.
pub fn numeric_type(inputs: &[DType]) -> Result<DType> {
    expect_type(
        same_type(inputs)?,
        |dtype| dtype.is_float() || dtype.is_integer(),
        "a numeric type",
    )
}

/// The one type, numeric or boolean, that all `inputs` have.
pub fn ordered_type(inputs: &[DType]) -> Result<DType> {
    expect_type(same_type(inputs)?, |dtype| !dtype.is_narrow(), "a numeric type or bool")
}

/// Checks that `dtype` is `expected`.
pub fn exact_type(dtype: DType, expected: DType) -> Result<DType> {
    ensure!(dtype == expected, Invalid, "expected {expected}, got {dtype}");
    Ok(dtype)
}

/// Checks that all `inputs` can be indices or sizes.
pub fn index_types(inputs: &[DType]) -> Result {
    let is_index = |dtype| matches!(dtype, DType::I32 | DType::I64);
    inputs.iter().try_for_each(|&dtype| expect_type(dtype, is_index, "i32 or i64").map(drop))
}

/// The type rule of an operator that keeps the type of its first input, and takes only indices
/// after it.
pub fn data_then_indices(inputs: &[DType], allowed: RangeInclusive<usize>) -> Result<DTypes> {
    arity(inputs, allowed)?;
    index_types(&inputs[1..])?;
    one(inputs[0])
}

/// The types of a node with one output.
pub fn one(dtype: DType) -> Result<DTypes> {
    Ok(DTypes::from([dtype]))
}

/// Pushes the shape of an output.
#[inline]
pub fn give(outputs: &mut Shapes, shape: &[usize]) -> Result {
    outputs.push(Dims::new());
    if let Some(dims) = outputs.last_mut() {
        shape.iter().for_each(|&size| dims.push(size));
    }
    Ok(())
}

/// Resolves an axis that may count from the end.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    position(axis, rank)
        .ok_or_else(|| error!(Invalid, "axis {axis} is out of range for rank {rank}"))
}

/// Resolves an index that may count from the end, if it is in range.
#[inline]
pub fn position(index: i64, length: usize) -> Option<usize> {
    let resolved = if index < 0 { index.wrapping_add(length as i64) } else { index };
    usize::try_from(resolved).ok().filter(|&resolved| resolved < length)
}

/// The error for an index that has no [`position`].
#[cold]
pub fn out_of_range(index: i64, size: usize) -> Error {
    error!(Invalid, "index {index} is out of range for an axis of size {size}")
}

/// The error for a division of integers by zero.
#[cold]
pub fn division_by_zero() -> Error {
    error!(Invalid, "an integer is divided by zero")
}

/// Resolves a list of distinct axes.
pub fn axes(listed: &[i64], rank: usize) -> Result<Dims> {
    let mut resolved = Dims::new();
    for &listed_axis in listed {
        let next = axis(listed_axis, rank)?;
        ensure!(!resolved.contains(&next), Invalid, "axes {listed:?} repeat an axis");
        resolved.push(next);
    }
    Ok(resolved)
}

/// Checks that a list of integers holds sizes.
pub fn sizes(values: &[i64]) -> Result<Dims> {
    let size = |&value| usize::try_from(value).ok();
    let sizes: Option<Dims> = values.iter().map(size).collect();
    sizes.ok_or_else(|| error!(Invalid, "expected sizes of 0 or more, got {values:?}"))
}

/// Checks the rank of a shape.
pub fn rank(what: &str, shape: &[usize], allowed: RangeInclusive<usize>) -> Result {
    let (least, most) = allowed.clone().into_inner();
    let more = if most > least { " or more" } else { "" };
    let fits = allowed.contains(&shape.len());
    ensure!(fits, Invalid, "expected {what} of rank {least}{more}, got shape {shape:?}");
    Ok(())
}

/// Checks a whole shape.
pub fn exact_shape(what: &str, shape: &[usize], expected: &[usize]) -> Result {
    ensure!(shape == expected, Invalid, "expected {what} of shape {expected:?}, got {shape:?}");
    Ok(())
}

/// Widens `shape` so that `other` broadcasts to it, by NumPy's rules.
#[inline]
pub fn broadcast(shape: &mut Dims, other: &[usize]) -> Result {
    let clash = |(&a, &b): (&usize, &usize)| a != b && a != 1 && b != 1;
    let clashes = shape.iter().rev().zip(other.iter().rev()).any(clash);
    ensure!(!clashes, Invalid, "expected shapes that broadcast, got {shape:?} and {other:?}");
    if let Some(missing @ 1..) = other.len().checked_sub(shape.len()) {
        shape.splice(..0, other[..missing].iter().copied());
    }
    for (size, &wanted) in shape.iter_mut().rev().zip(other.iter().rev()) {
        *size = if *size == 1 { wanted } else { *size };
    }
    Ok(())
}

/// The strides with which a tensor is read when it is broadcast to `rank` axes.
pub fn broadcast_strides(shape: &[usize], strides: &[usize], rank: usize) -> Dims {
    let own = shape.iter().zip(strides).map(|(&size, &stride)| if size == 1 { 0 } else { stride });
    std::iter::repeat_n(0, rank - shape.len()).chain(own).collect()
}
