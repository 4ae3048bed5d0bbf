//! NumPy's arrays and archives.

use std::io::{Read, Seek, Write};

use npyz::{Endianness, NpyHeader, Order, WriteOptions, WriterBuilder};
use stepwell_components::{DType, Dims, Layout, Result, Tensor, TensorView};
use stepwell_components::{bail, byte_size, ensure, error};

/// NumPy's kind and size of a type. It has no `bf16` and no narrow types.
pub(super) fn type_code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        _ if dtype == DType::BF16 || dtype.is_narrow() => return None,
        DType::Bool => 'b',
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 'u',
        _ if dtype.is_float() => 'f',
        _ => 'i',
    };
    Some(format!("{kind}{}", dtype.size()))
}

pub(super) fn read_array(mut reader: impl Read) -> Result<Tensor> {
    let header = NpyHeader::from_reader(&mut reader)
        .map_err(|error| error!(Format, "not a NumPy array: {error}"))?;
    let npyz::DType::Plain(described) = header.dtype() else {
        bail!(Unsupported, "the array holds records")
    };
    let code = Some(format!("{}{}", described.type_char().to_str(), described.size_field()));
    let dtype = DType::ALL.iter().copied().find(|&dtype| type_code(dtype) == code);
    let dtype =
        dtype.ok_or_else(|| error!(Unsupported, "NumPy's type '{described}' is not supported"))?;
    let shape: Dims =
        header.shape().iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect();

    // The header's sizes are not trusted with an allocation.
    let (expected, mut bytes) = (byte_size(dtype, &shape)?, Vec::new());
    reader.take(expected as u64).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() == expected,
        Format,
        "the array is cut short: {} of {expected} bytes",
        bytes.len()
    );
    if described.endianness() == Endianness::Big {
        bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    let tensor = Tensor::from_bytes(dtype, &shape, &bytes)?;
    if header.order() == Order::C {
        return Ok(tensor);
    }
    let layout = Layout::packed(&shape, &(0..shape.len()).rev().collect::<Dims>());
    TensorView::strided(dtype, &shape, layout.explicit_strides(), tensor.bytes())?.to_tensor()
}

pub(super) fn read_archive(reader: impl Read + Seek) -> Result<Vec<(String, Tensor)>> {
    let malformed = |error| error!(Format, "not a NumPy archive: {error}");
    let mut archive = zip::ZipArchive::new(reader).map_err(malformed)?;
    let count = archive.len();
    let read = |index| {
        let entry = archive.by_index(index).map_err(malformed)?;
        let name = entry.name().strip_suffix(".npy").unwrap_or(entry.name()).to_owned();
        read_array(entry).map_err(|error| error.context(&name)).map(|tensor| (name, tensor))
    };
    (0..count).map(read).collect()
}

pub(super) fn write_array(writer: impl Write, tensor: &Tensor) -> Result {
    let code = type_code(tensor.dtype())
        .ok_or_else(|| error!(Unsupported, "NumPy has no {}", tensor.dtype()))?;
    let order = if tensor.dtype().size() == 1 { '|' } else { '<' };
    let dtype =
        npyz::DType::new_scalar(format!("{order}{code}").parse().expect("the code is valid"));
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    let options = WriteOptions::new_header_only().dtype(dtype).shape(&shape);
    Ok(options.writer(writer).write_header_only()?.write_all(tensor.bytes())?)
}
