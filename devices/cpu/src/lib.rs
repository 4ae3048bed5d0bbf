//! The CPU device: its runtime, its worker threads, and kernels that are written once over a
//! SIMD layer and compiled for each instruction set.

mod copy;
mod elementwise;
mod head;
mod kernels;
mod matrix;
mod parts;
mod product;
mod quantized;
mod runtime;
mod simd;
mod weights;
mod workers;

pub use runtime::CpuRuntime;
pub use simd::InstructionSet;
use stepwell_components::DType;
use stepwell_graph::kernels::nest;
use stepwell_graph::ops::Custom;
use stepwell_graph::{Backend, rewrite};

/// The name that the CPU runtime is registered under.
pub const NAME: &str = "cpu";

/// The CPU's kernels and rewrites, for one instruction set.
pub fn backend(isa: InstructionSet) -> Backend {
    let mut backend = Backend::default();
    elementwise::register(&mut backend, isa);
    kernels::register(&mut backend, isa);
    quantized::register(&mut backend, isa);
    backend.add_kernel(|op: &Custom, _| Ok(op.kernel()));
    backend.set_stow(move |graph| weights::stow(isa, graph));
    backend.add_rewrite(|graph| rewrite::fuse_chains(graph, &[DType::F32]));
    backend.add_rewrite(|graph| rewrite::fuse_tails(graph, &[DType::F32], kernels::takes_tail));
    backend.add_rewrite(rewrite::fuse_quantized_chains);
    backend
}
