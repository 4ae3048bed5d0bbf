//! Readers and writers: ONNX models, and the files that tensors are kept in.

pub mod files;
pub mod onnx;
mod packing;
mod stream;

const _: () = assert!(cfg!(target_endian = "little"), "tensor data is read as little-endian");
