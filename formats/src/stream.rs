//! Decodes a protobuf message as it is read, so that a model is never in memory twice.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use prost::bytes::{Buf, Bytes};
use prost::{DecodeError, Message};
use stepwell_components::{ALIGNMENT, Buffer, DType, Result, Storage, Tensor};

use crate::metered;
use crate::packing::unpack;

/// Fields of this many bytes are read straight into the memory that their tensor will keep.
const LARGE: usize = 64 << 10;

/// Where a model is.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    File(&'a Path),
    /// In memory, perhaps as a copy of a file.
    Bytes(&'a [u8], Option<&'a Path>),
}

impl<'a> Source<'a> {
    /// The path that its external data is beside.
    pub(crate) fn path(self) -> Option<&'a Path> {
        match self {
            Self::File(path) => Some(path),
            Self::Bytes(_, path) => path,
        }
    }

    /// Its message. The outer error is one of reading, or of memory.
    pub(crate) fn decode<M: Message + Default>(self) -> Result<Result<M, DecodeError>> {
        match self {
            Self::File(path) => decode_file(path),
            Self::Bytes(bytes, _) => decode(bytes, bytes.len()),
        }
    }
}

fn decode_file<M: Message + Default>(path: &Path) -> Result<Result<M, DecodeError>> {
    let mut file = File::open(path)?;
    let metadata = file.metadata()?;
    if let (true, Ok(length)) = (metadata.is_file(), metadata.len().try_into()) {
        return decode(file, length);
    }
    // A pipe does not know its length.
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    decode(&bytes[..], bytes.len())
}

/// The message in the next `length` bytes of `source`.
fn decode<M: Message + Default>(
    mut source: impl Read,
    length: usize,
) -> Result<Result<M, DecodeError>> {
    let mut stream =
        Stream { source: &mut source, unread: length, window: Vec::new(), at: 0, outcome: Ok(()) };
    stream.advance(0);
    let message = metered::decode(&mut stream);
    stream.outcome.and(message)
}

/// The tensor that a field of a decoded message holds. A large one keeps the field's memory.
pub(crate) fn tensor(dtype: DType, shape: &[usize], field: &Bytes) -> Result<Tensor> {
    if field.len() >= LARGE && field.as_ptr().addr().is_multiple_of(ALIGNMENT) && dtype.bits() >= 8
    {
        let tensor = Tensor::from_storage(dtype, shape, Arc::new(Field(field.clone())))?;
        if tensor.byte_size() == field.len() {
            return Ok(tensor);
        }
    }
    unpack(dtype, shape, field)
}

struct Field(Bytes);

impl Storage for Field {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// The decoder cannot be told of a failure, so after one it is given zeros, which it refuses.
struct Stream<'a> {
    source: &'a mut dyn Read,
    unread: usize,
    window: Vec<u8>,
    /// The next byte of the window. There is one, unless nothing is unread.
    at: usize,
    outcome: Result,
}

impl Stream<'_> {
    fn refill(&mut self) {
        self.window.clear();
        self.window.resize(self.unread.min(LARGE / 4), 0);
        (self.unread, self.at) = (self.unread - self.window.len(), 0);
        if self.outcome.is_ok() {
            self.outcome = self.source.read_exact(&mut self.window).map_err(Into::into);
        }
    }

    /// The next `length` bytes, which are more than a window has.
    fn read_large(&mut self, length: usize) -> Result<Buffer> {
        let mut buffer = Buffer::lasting(length)?;
        let (seen, rest) = buffer.split_at_mut(self.window.len() - self.at);
        seen.copy_from_slice(&self.window[self.at..]);
        self.source.read_exact(rest)?;
        Ok(buffer)
    }
}

impl Buf for Stream<'_> {
    #[inline]
    fn remaining(&self) -> usize {
        self.window.len() - self.at + self.unread
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        &self.window[self.at..]
    }

    #[inline]
    fn advance(&mut self, mut count: usize) {
        while count >= self.window.len() - self.at && self.unread > 0 {
            count -= self.window.len() - self.at;
            self.refill();
        }
        self.at += count;
    }

    fn copy_to_bytes(&mut self, length: usize) -> Bytes {
        if length < LARGE {
            let mut bytes = vec![0; length];
            self.copy_to_slice(&mut bytes);
            return bytes.into();
        }
        let buffer = self.read_large(length);
        self.unread = self.remaining() - length;
        let buffer = buffer.map_err(|error| self.outcome = Err(error)).unwrap_or_default();
        self.refill();
        Bytes::from_owner(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::onnx::proto;

    fn graph() -> proto::Graph {
        let weight = |length: usize| proto::Tensor {
            raw: (0..length).map(|at| (at % 251) as u8).collect(),
            name: "w".repeat(length % 30_011),
            ..Default::default()
        };
        let initializers = [3, LARGE - 1, LARGE, 0, 5 * LARGE + 7, 20_000, 2 * LARGE].map(weight);
        proto::Graph { initializers: initializers.into(), ..Default::default() }
    }

    #[test]
    fn fields_of_every_size_come_through() {
        let bytes = graph().encode_to_vec();
        assert!(decode::<proto::Graph>(&bytes[..], bytes.len()).unwrap().unwrap() == graph());
    }

    #[test]
    fn a_source_that_is_cut_short_is_an_error() {
        let bytes = graph().encode_to_vec();
        for length in (0..bytes.len()).step_by(9_973) {
            assert!(decode::<proto::Graph>(&bytes[..length], bytes.len()).is_err());
        }
    }
}
