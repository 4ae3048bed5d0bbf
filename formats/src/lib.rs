//! Readers and writers: ONNX and MindIR models, and the files that tensors are kept in.
#![forbid(unsafe_code)]

#[cfg(feature = "onnx")]
mod external;
pub mod files;
mod impostors;
#[cfg(feature = "onnx")]
mod metered;
#[cfg(feature = "mindir")]
pub mod mindir;
#[cfg(feature = "onnx")]
pub mod onnx;
mod packing;
#[cfg(feature = "onnx")]
mod readers;
#[cfg(feature = "onnx")]
mod stream;
#[cfg(feature = "onnx")]
mod unknown;

#[cfg(feature = "onnx")]
pub use readers::Readers;

const _: () = assert!(cfg!(target_endian = "little"), "tensor data is read as little-endian");
