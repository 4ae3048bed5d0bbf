//! NumPy's arrays and archives.

use std::io::{Read, Seek, Write};

use npyz::{Endianness, NpyHeader, Order, WriteOptions, WriterBuilder};
use stepwell_components::{DType, Dims, Layout, Result, Tensor, TensorView};
use stepwell_components::{bail, byte_size, catch_panic, ensure, error, machine_bytes};

/// NumPy's own limit on a header.
const MAX_HEADER_BYTES: usize = 10_000;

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

/// Takes the header off the front of `bytes`, within limits that its parser lacks: that allocates
/// whatever length is claimed, and takes time exponential in the nesting of brackets.
fn read_header(bytes: &mut &[u8]) -> Result<NpyHeader> {
    let (length, rest) = match bytes.strip_prefix(b"\x93NUMPY") {
        Some(&[1, _, a, b, ref rest @ ..]) => (u16::from_le_bytes([a, b]) as usize, rest),
        Some(&[_, _, a, b, c, d, ref rest @ ..]) => {
            (u32::from_le_bytes([a, b, c, d]) as usize, rest)
        }
        _ => bail!(Format, "not a NumPy array"),
    };
    ensure!(
        length <= MAX_HEADER_BYTES,
        Format,
        "a header of {length} bytes is over the limit of {MAX_HEADER_BYTES}"
    );
    // An array of numbers opens two: the dictionary and the shape.
    let brackets = rest.iter().take(length).filter(|byte| b"{[(".contains(byte)).count();
    ensure!(brackets <= 2, Format, "the array holds records, or its header is corrupt");
    // The parser multiplies the sizes, which panics in a build that checks for overflow.
    catch_panic(|| Ok(NpyHeader::from_reader(bytes)?))
        .map_err(|error| error!(Format, "not a NumPy array: {error}"))
}

pub(super) fn read_array(file: Vec<u8>) -> Result<Tensor> {
    let mut data = &file[..];
    let header = read_header(&mut data)?;
    let npyz::DType::Plain(described) = header.dtype() else {
        bail!(Unsupported, "the array holds records")
    };
    let code = Some(format!("{}{}", described.type_char().to_str(), described.size_field()));
    let dtype = DType::ALL.iter().copied().find(|&dtype| type_code(dtype) == code);
    let dtype =
        dtype.ok_or_else(|| error!(Unsupported, "NumPy's type '{described}' is not supported"))?;
    let shape: Dims =
        header.shape().iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect();

    let (expected, found) = (byte_size(dtype, &shape)?, data.len());
    ensure!(found >= expected, Format, "the array is cut short: {found} of {expected} bytes");
    let mut tensor = Tensor::from_bytes(dtype, &shape, &data[..expected])?;
    drop(file);
    if described.endianness() == Endianness::Big {
        tensor.bytes_mut().chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::C {
        return Ok(tensor);
    }
    let layout = Layout::packed(&shape, &(0..shape.len()).rev().collect::<Dims>());
    TensorView::strided(dtype, &shape, layout.explicit_strides(), tensor.bytes())?.to_tensor()
}

pub(super) fn read_archive(reader: impl Read + Seek) -> Result<Vec<(String, Tensor)>> {
    let malformed = |error| error!(Format, "not a NumPy archive: {error}");
    let mut archive = zip::ZipArchive::new(reader).map_err(malformed)?;
    let (count, mut total) = (archive.len(), 0u64);
    for index in 0..count {
        total = total.saturating_add(archive.by_index_raw(index).map_err(malformed)?.size());
    }
    // A small archive can unpack to any size, and an array is held twice while it is read.
    let most = machine_bytes() as u64 / 2;
    ensure!(total <= most, OutOfMemory, "it unpacks to {total} bytes, over the limit of {most}");
    let read = |index| {
        let entry = archive.by_index(index).map_err(malformed)?;
        let file = entry.name().map_err(malformed)?;
        let name = file.strip_suffix(".npy").unwrap_or(&file).to_owned();
        let tensor = unpack(entry.size(), entry).and_then(read_array);
        tensor.map_err(|error| error.context(&name)).map(|tensor| (name, tensor))
    };
    (0..count).map(read).collect()
}

/// The bytes of an archive's entry, which claims to have `size` of them. Reading more fails.
fn unpack(size: u64, mut entry: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let found = entry.read_to_end(&mut bytes)?;
    ensure!(found as u64 == size, Format, "it does not unpack to the {size} bytes that it claims");
    Ok(bytes)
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
