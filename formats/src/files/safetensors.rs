//! The safetensors format.

use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use stepwell_components::{DType, Error, Result, Tensor, error};

use crate::packing::{pack, unpack};

fn stored_type(dtype: DType) -> Option<Dtype> {
    Some(match dtype {
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::U8 => Dtype::U8,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::F8E4M3 => Dtype::F8_E4M3,
        DType::F8E4M3Uz => Dtype::F8_E4M3FNUZ,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::F8E5M2Uz => Dtype::F8_E5M2FNUZ,
        DType::F8E8M0 => Dtype::F8_E8M0,
        DType::F4E2M1 => Dtype::F4,
        // The format has no narrow integers, and does not say how it packs 6 bits.
        DType::F6E2M3 | DType::F6E3M2 | DType::I4 | DType::U4 | DType::I2 | DType::U2 => {
            return None;
        }
    })
}

fn convert(error: SafeTensorError) -> Error {
    match error {
        SafeTensorError::IoError(error) => error.into(),
        error => error!(Format, "not a safetensors file: {error}"),
    }
}

pub(super) fn read(bytes: &[u8]) -> Result<Vec<(String, Tensor)>> {
    let mut entries = SafeTensors::deserialize(bytes).map_err(convert)?.tensors();
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    let read = |(name, view): (String, TensorView<'_>)| {
        let dtype =
            DType::ALL.iter().copied().find(|&dtype| stored_type(dtype) == Some(view.dtype()));
        let dtype = dtype.ok_or_else(|| {
            error!(Unsupported, "'{name}': type {} is not supported", view.dtype())
        })?;
        Ok((name, unpack(dtype, view.shape(), view.data())?))
    };
    entries.into_iter().map(read).collect()
}

pub(super) fn write(path: &Path, tensors: &[(&str, &Tensor)]) -> Result {
    let packed: Vec<_> = tensors.iter().map(|(_, tensor)| pack(tensor)).collect();
    let mut views = Vec::new();
    for (&(name, tensor), bytes) in tensors.iter().zip(&packed) {
        let dtype = stored_type(tensor.dtype()).ok_or_else(|| {
            error!(Unsupported, "'{name}': safetensors has no {}", tensor.dtype())
        })?;
        let view = TensorView::new(dtype, tensor.shape().to_vec(), bytes);
        views.push((name, view.map_err(convert)?));
    }
    // The library writes a file beside the target, and renames it.
    safetensors::serialize_to_file(views, None, path).map_err(convert)
}
