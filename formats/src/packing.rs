//! Elements of under 8 bits. Files hold them as one run of bits, lowest first; tensors give each
//! a byte.

use std::borrow::Cow;

use stepwell_components::{DType, Result, Tensor, byte_size, ensure};

/// The bytes that a file needs for a tensor.
pub(crate) fn packed_size(dtype: DType, shape: &[usize]) -> Result<usize> {
    let bytes = byte_size(dtype, shape)?;
    Ok((bytes as u128 * dtype.bits().min(8) as u128).div_ceil(8) as usize)
}

/// The tensor whose elements a file holds as `bytes`.
pub(crate) fn unpack(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor> {
    let bits = dtype.bits();
    if bits >= 8 {
        return Tensor::from_bytes(dtype, shape, bytes);
    }
    let (needed, given) = (packed_size(dtype, shape)?, bytes.len());
    ensure!(given == needed, Format, "{dtype} {shape:?} needs {needed} bytes, got {given}");
    let mut tensor = Tensor::zeros(dtype, shape)?;
    for (index, element) in tensor.bytes_mut().iter_mut().enumerate() {
        let (byte, shift) = (index * bits / 8, index * bits % 8);
        let pair = u16::from_le_bytes([bytes[byte], bytes.get(byte + 1).copied().unwrap_or(0)]);
        *element = dtype.wrap((pair >> shift) as u8);
    }
    Ok(tensor)
}

/// The elements of `tensor` as a file holds them.
pub(crate) fn pack(tensor: &Tensor) -> Cow<'_, [u8]> {
    let (bits, elements) = (tensor.dtype().bits(), tensor.bytes());
    if bits >= 8 {
        return elements.into();
    }
    let mut bytes = vec![0; (elements.len() * bits).div_ceil(8)];
    for (index, &element) in elements.iter().enumerate() {
        let (byte, shift) = (index * bits / 8, index * bits % 8);
        let pair = (u16::from(element) % (1 << bits)) << shift;
        bytes[byte..].iter_mut().zip(pair.to_le_bytes()).for_each(|(byte, part)| *byte |= part);
    }
    bytes.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_are_packed_from_the_lowest_bit() {
        let cases: [(DType, &[u8], &[u8]); 3] = [
            (DType::I4, &[1, -2i8 as u8, 7], &[0xe1, 0x07]),
            (DType::U2, &[0, 1, 2, 3, 1], &[0xe4, 0x01]),
            (DType::F6E2M3, &[0x01, 0x3f, 0x10, 0x21], &[0xc1, 0x0f, 0x85]),
        ];
        for (dtype, elements, packed) in cases {
            let tensor = Tensor::from_bytes(dtype, &[elements.len()], elements).unwrap();
            assert_eq!(*pack(&tensor), *packed);
            assert_eq!(unpack(dtype, tensor.shape(), packed).unwrap(), tensor);
        }
    }
}
