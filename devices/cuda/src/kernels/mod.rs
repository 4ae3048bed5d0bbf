//! The kernels, by family. Each `.rs` file writes the arguments of the `.cu` file of its name.

mod attention;
mod cell;
mod conv;
mod copy;
mod formula;
mod head;
mod lanes;
mod map;
mod pool;
mod product;
mod reduce;
mod resample;

use stepwell_components::{DType, Result, ensure};
use stepwell_graph::{Backend, rewrite};

use crate::Precision;

const FLOATS: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F64];

/// The threads of a block, in the kernels that give each thread elements of its own.
const THREADS: usize = 256;

/// About as many blocks of those as a large GPU runs at once.
const RESIDENT_BLOCKS: usize = 1024;

/// The CUDA device's kernels and rewrites.
pub fn backend(precision: Precision) -> Backend {
    let mut backend = Backend::accelerator();
    copy::register(&mut backend);
    map::register(&mut backend);
    head::register(&mut backend, precision);
    reduce::register(&mut backend);
    backend.add_kernel(attention::kernel).add_kernel(pool::kernel).add_kernel(resample::kernel);
    backend.add_kernel(move |op, request| cell::kernel(precision, op, request));
    backend.add_rewrite(|graph| rewrite::fuse_chains(graph, &FLOATS));
    backend.add_rewrite(|graph| rewrite::fuse_tails(graph, &FLOATS, head::takes_tail));
    backend
}

/// `dtype`, if it passes `test`. Otherwise the node is left to the CPU.
fn supported(dtype: DType, test: impl Fn(DType) -> bool) -> Result<DType> {
    ensure!(test(dtype) && !dtype.is_narrow(), Unsupported, "CUDA has no kernel for it on {dtype}");
    Ok(dtype)
}

/// The unsigned type with which elements of `dtype` are moved.
fn bits_of(dtype: DType) -> DType {
    match dtype.size() {
        1 => DType::U8,
        2 => DType::U16,
        4 => DType::U32,
        _ => DType::U64,
    }
}

#[cfg(test)]
mod tests;
