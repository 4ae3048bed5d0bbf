//! The CUDA device. NVIDIA's libraries are loaded when it is first opened, so that it builds, and
//! says what is missing, on any machine.
//!
//! Work passes through three forms. Resizing a kernel writes a `recipe`, which needs no GPU.
//! Launching a plan adds addresses, which gives a list of `commands`. The `session` issues that
//! list, or replays a CUDA graph that it has captured from it.

mod commands;
mod compiler;
mod driver;
mod gpu;
mod kernels;
mod libraries;
mod recipe;
mod runtime;
mod session;
mod source;

pub use kernels::backend;
pub use runtime::{CudaRuntime, is_installed};

/// The name that the CUDA runtime is registered under.
pub const NAME: &str = "cuda";

/// How large products and convolutions of `f32` multiply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// In `f32`.
    #[default]
    Full,
    /// On tensor cores, which round each factor to 11 significant bits.
    Tf32,
}
