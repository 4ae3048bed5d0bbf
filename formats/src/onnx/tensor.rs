//! ONNX's tensors and their types.

use std::path::Path;

use bytemuck::{Pod, cast_slice};
use stepwell_components::{DType, Result, Tensor, elements, ensure, error};
use stepwell_graph::ops::rules::sizes;

use super::node::required;
use super::proto;
use crate::packing::{packed_size, unpack};
use crate::{external, stream};

/// ONNX's number for a type.
pub fn type_code(dtype: DType) -> i32 {
    match dtype {
        DType::F32 => 1,
        DType::U8 => 2,
        DType::I8 => 3,
        DType::U16 => 4,
        DType::I16 => 5,
        DType::I32 => 6,
        DType::I64 => 7,
        DType::Bool => 9,
        DType::F16 => 10,
        DType::F64 => 11,
        DType::U32 => 12,
        DType::U64 => 13,
        DType::BF16 => 16,
        DType::F8E4M3 => 17,
        DType::F8E4M3Uz => 18,
        DType::F8E5M2 => 19,
        DType::F8E5M2Uz => 20,
        DType::U4 => 21,
        DType::I4 => 22,
        DType::F4E2M1 => 23,
        DType::F8E8M0 => 24,
        DType::U2 => 25,
        DType::I2 => 26,
        DType::F6E2M3 => 27,
        DType::F6E3M2 => 28,
    }
}

/// The type with ONNX's number `code`.
pub fn dtype(code: i64) -> Result<DType> {
    let found = DType::ALL.iter().copied().find(|&dtype| i64::from(type_code(dtype)) == code);
    found.ok_or_else(|| match code {
        8 => error!(Unsupported, "strings are not supported"),
        14 | 15 => error!(Unsupported, "complex numbers are not supported"),
        _ => error!(Format, "{code} is not an element type"),
    })
}

/// Reads a tensor of the file at `owner`, if it came from one.
pub(super) fn read(tensor: &proto::Tensor, owner: Option<&Path>) -> Result<Tensor> {
    let (dtype, shape) = (dtype(tensor.dtype.into())?, sizes(&tensor.dims)?);
    let mut result = if tensor.location == 1 {
        read_external(tensor, dtype, &shape, owner)?
    } else if !tensor.raw.is_empty() {
        stream::tensor(dtype, &shape, &tensor.raw)?
    } else {
        let bytes = match dtype {
            DType::F32 => low_bytes(&tensor.floats, dtype),
            DType::F64 => low_bytes(&tensor.doubles, dtype),
            DType::I64 => low_bytes(&tensor.int64s, dtype),
            DType::U32 | DType::U64 => low_bytes(&tensor.uint64s, dtype),
            _ => low_bytes(&tensor.int32s, dtype),
        };
        // Only elements of 6 bits have an entry each.
        if dtype.bits() == 6 {
            Tensor::from_bytes(dtype, &shape, &bytes)?
        } else {
            unpack(dtype, &shape, &bytes)?
        }
    };
    if dtype == DType::Bool {
        result.bytes_mut().iter_mut().for_each(|flag| *flag = u8::from(*flag != 0));
    }
    Ok(result)
}

/// Reads a sparse tensor as a dense one.
pub(super) fn read_sparse(sparse: &proto::SparseTensor, owner: Option<&Path>) -> Result<Tensor> {
    let part = |name, part: &Option<_>| read(required(name, part.as_ref())?, owner);
    let (values, indices) = (part("values", &sparse.values)?, part("indices", &sparse.indices)?);
    let (shape, size) = (sizes(&sparse.dims)?, values.dtype().size());
    let mut dense = Tensor::zeros(values.dtype(), &shape)?;
    let (flat, coordinates) = ([elements(&shape)], indices.integers()?);
    let axes = if indices.shape().len() == 2 && !shape.is_empty() { &shape[..] } else { &flat };
    let fits = coordinates.len() == elements(values.shape()) * axes.len();
    ensure!(fits, Format, "indices {:?} do not fit values {:?}", indices.shape(), values.shape());
    for (row, value) in coordinates.chunks(axes.len()).zip(values.bytes().chunks(size)) {
        let number = row.iter().zip(axes).try_fold(0, |number, (&at, &length)| {
            Some(number * length + usize::try_from(at).ok().filter(|&at| at < length)?)
        });
        let number = number.ok_or_else(|| error!(Format, "index {row:?} is outside {shape:?}"))?;
        dense.bytes_mut()[number * size..][..size].copy_from_slice(value);
    }
    Ok(dense)
}

/// As many of the low bytes of each value as `dtype` has.
fn low_bytes<T: Pod>(values: &[T], dtype: DType) -> Vec<u8> {
    cast_slice::<T, u8>(values)
        .chunks_exact(size_of::<T>())
        .flat_map(|value| &value[..dtype.size()])
        .copied()
        .collect()
}

fn read_external(
    tensor: &proto::Tensor,
    dtype: DType,
    shape: &[usize],
    owner: Option<&Path>,
) -> Result<Tensor> {
    let entry =
        |key| tensor.external.iter().find(|entry| entry.key == key).map(|entry| &entry.value[..]);
    let number = |key| {
        entry(key)
            .map(|text| text.parse::<u64>().map_err(|_| error!(Format, "its {key} is '{text}'")))
            .transpose()
    };
    let location =
        entry("location").ok_or_else(|| error!(Format, "its external data has no location"))?;
    let (offset, bytes) = (number("offset")?.unwrap_or(0), packed_size(dtype, shape)? as u64);
    let length = number("length")?.filter(|&length| length > 0).unwrap_or(bytes);
    ensure!(
        length == bytes,
        Format,
        "{dtype} {shape:?} needs {bytes} bytes, but its length is {length}"
    );
    let data = external::read(owner, location, offset, bytes)?;
    if dtype.bits() < 8 {
        unpack(dtype, shape, &data)
    } else {
        Tensor::from_buffer(dtype, shape, data)
    }
}
