//! What a Stepwell world holds, and the traits that operators and devices implement.
//!
//! This crate has no systems. Memory safety rests on two of its modules: [`memory`] keeps
//! writable slots disjoint, and [`task`] checks every operand against them. Whatever the rest of
//! the engine or a user's system does to a component, a kernel gets valid slices or an error.

pub mod accelerator;
#[cfg(feature = "ndarray")]
mod arrays;
mod buffer;
pub mod device;
mod dtype;
pub mod entities;
mod error;
mod evaluate;
pub mod kernel;
mod layout;
mod machine;
pub mod memory;
mod minifloat;
pub mod op;
#[cfg(all(target_os = "linux", not(miri)))]
mod pages;
pub mod port;
pub mod program;
pub mod queue;
pub mod tap;
pub mod task;
mod tensor;
mod value;

pub use buffer::{ALIGNMENT, Buffer};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result, catch_panic};
pub use evaluate::evaluate;
pub use half::{bf16, f16};
pub use layout::{Dims, Layout, MAX_RANK, byte_size, dense_strides, elements};
pub use machine::machine_bytes;
pub use minifloat::{Minifloat, Rounding};
pub use tensor::{Integers, Storage, Tensor, TensorMut, TensorView};
pub use value::Value;
