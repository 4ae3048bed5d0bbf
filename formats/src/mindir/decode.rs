//! MindIR's types, tensors and constants.

use std::path::Path;

use stepwell_components::{DType, Result, Tensor, bail, byte_size, ensure};
use stepwell_graph::ops::rules::sizes;

use super::memory::Sizes;
use super::proto::{self, kind};
use super::value::{Number, Value};
use crate::{external, stream};

/// Larger tensors are refused, so that no rule's work on their axes can grow or overflow.
const MAX_RANK: usize = 32;
const MAX_SIZE: i64 = 1 << 48;

/// The type that the file gives a node or an input.
#[derive(Clone, Debug)]
pub(super) enum Declared {
    /// A tensor, or a plain number as one of rank 0.
    Tensor(DType, Sizes),
    Tuple(Vec<Declared>),
    /// A tuple of so many plain numbers, such as a shape. A rule computes it as one vector.
    Numbers(usize),
    /// Anything else, such as a token or a tuple of open length.
    Other,
}

impl Declared {
    pub fn of(attribute: &proto::Attribute) -> Result<Self> {
        let is_open = attribute.sequence.as_ref().is_some_and(|info| info.has_open_length);
        let (items, is_number) =
            (&attribute.items, |item: &proto::Attribute| item.kind == kind::SCALAR);
        Ok(match (attribute.kind, attribute.tensors.first()) {
            (kind::TENSORS, Some(tensor)) => Self::of_tensor(tensor)?,
            (kind::SCALAR, Some(tensor)) => dtype(tensor.dtype)
                .map_or(Self::Other, |dtype| Self::Tensor(dtype, Some([].into()))),
            (kind::TUPLE | kind::LIST, _) if !is_open && items.iter().all(is_number) => {
                Self::Numbers(items.len())
            }
            (kind::TUPLE | kind::LIST, _) if !is_open => {
                Self::Tuple(items.iter().map(Self::of).collect::<Result<_>>()?)
            }
            _ => Self::Other,
        })
    }

    /// A size of -2 stands for an open rank.
    pub fn of_tensor(tensor: &proto::Tensor) -> Result<Self> {
        check_shape(tensor)?;
        let has_rank = tensor.dims.iter().all(|&size| size >= -1);
        Ok(Self::Tensor(dtype(tensor.dtype)?, has_rank.then(|| tensor.dims[..].into())))
    }
}

fn check_shape(tensor: &proto::Tensor) -> Result {
    ensure!(tensor.dims.len() <= MAX_RANK, Unsupported, "a tensor has over {MAX_RANK} axes");
    let fits = tensor.dims.iter().all(|&size| size <= MAX_SIZE);
    ensure!(fits, Unsupported, "shape {:?} has a size over {MAX_SIZE}", tensor.dims);
    Ok(())
}

fn dtype(code: i32) -> Result<DType> {
    Ok(match code {
        kind::FLOAT => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        kind::INT32 => DType::I32,
        kind::INT64 => DType::I64,
        kind::BOOL => DType::Bool,
        10 => DType::F16,
        kind::DOUBLE | 17 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        16 => DType::BF16,
        kind::TEXT => bail!(Unsupported, "tensors of strings are not supported"),
        14 | 15 => bail!(Unsupported, "complex numbers are not supported"),
        _ => bail!(Unsupported, "element type {code} is not supported"),
    })
}

/// Reads a tensor of the file at `owner`, if it came from one.
pub(super) fn tensor(tensor: &proto::Tensor, owner: Option<&Path>) -> Result<Tensor> {
    check_shape(tensor)?;
    let is_plain = tensor.compression == 0 && tensor.quantization.is_empty();
    ensure!(is_plain, Unsupported, "compressed and quantised weights are not supported");
    let (dtype, shape) = (dtype(tensor.dtype)?, sizes(&tensor.dims)?);
    let bytes = byte_size(dtype, &shape)? as u64;
    let length = tensor.external.as_ref().map_or(tensor.raw.len() as u64, |data| data.length);
    ensure!(length == bytes, Format, "{dtype} {shape:?} needs {bytes} bytes, but has {length}");
    let mut result = match &tensor.external {
        Some(proto::External { location, offset, .. }) => {
            Tensor::from_buffer(dtype, &shape, external::read(owner, location, *offset, bytes)?)?
        }
        None => stream::tensor(dtype, &shape, &tensor.raw)?,
    };
    if dtype == DType::Bool {
        result.bytes_mut().iter_mut().for_each(|flag| *flag = u8::from(*flag != 0));
    }
    Ok(result)
}

/// The value of a constant or of a primitive's attribute. `keep` takes the tensors in it.
pub(super) fn value(
    attribute: &proto::Attribute,
    keep: &mut impl FnMut(&proto::Tensor) -> Result<Value>,
) -> Result<Value> {
    let int = attribute.ints.first().copied().unwrap_or(attribute.int);
    let float = attribute.floats.first().copied().unwrap_or(attribute.float);
    let double = attribute.doubles.first().copied().unwrap_or(attribute.double);
    let text = attribute.texts.first().unwrap_or(&attribute.text);
    let mut all = |items: &[proto::Attribute]| -> Result<Vec<Value>> {
        items.iter().map(|item| value(item, keep)).collect()
    };
    Ok(match (attribute.kind, &attribute.tensors[..], &attribute.functor) {
        (kind::BOOL, ..) => Value::Number(Number::Bool(int != 0)),
        (2..=kind::INT64 | 12 | 13, ..) => Value::Number(Number::Int(int)),
        (kind::FLOAT, ..) => Value::Number(Number::Float(float.into())),
        (kind::DOUBLE, ..) => Value::Number(Number::Float(double)),
        (kind::TEXT, ..) => Value::Text(String::from_utf8_lossy(text).into()),
        (kind::TUPLE | kind::LIST, ..) => Value::tuple(all(&attribute.items)?)?,
        (kind::MEMORY_TOKEN | kind::IO_TOKEN, ..) => Value::Token,
        (kind::NONE, ..) => Value::None,
        (kind::FUNCTOR, _, Some(functor)) => {
            let name = Value::Text(functor.name[..].into());
            Value::tuple([vec![name], all(&functor.settings)?].concat())?
        }
        // A type is written as a scalar with no data. Rules take it from their node's own.
        (kind::TENSORS, [tensor], _) if tensor.raw.is_empty() && tensor.dims.is_empty() => {
            Value::Unusable("a type is used as a value".into())
        }
        (kind::TENSORS, [tensor], _) => keep(tensor)?,
        (kind, ..) => Value::Unusable(format!("constants of kind {kind} are not supported").into()),
    })
}
