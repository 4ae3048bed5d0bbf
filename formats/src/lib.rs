//! Readers and writers: ONNX and MindIR models, and the files that tensors are kept in.

mod external;
pub mod files;
pub mod mindir;
pub mod onnx;
mod packing;
mod stream;
mod unknown;

const _: () = assert!(cfg!(target_endian = "little"), "tensor data is read as little-endian");
