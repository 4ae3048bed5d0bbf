//! The module `stepwell._native`: what must be native in the Python package. `_native.pyi`
//! documents it, and the package's own modules add what need not be.

mod arrays;
mod callbacks;
mod dlpack;
mod engine;
mod errors;
mod gil;
mod interrupt;
mod pool;
mod profile;
mod session;
mod spares;
mod step;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::callbacks::Step;
    #[pymodule_export]
    use crate::engine::{Engine, Model};
    #[pymodule_export]
    use crate::pool::SessionPool;
    #[pymodule_export]
    use crate::profile::Profile;
    #[pymodule_export]
    use crate::session::Session;

    #[pyo3::pyfunction]
    fn has_cuda() -> bool {
        stepwell::cuda::is_installed()
    }

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
