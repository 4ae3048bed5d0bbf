//! The CUDA device's runtime.

use std::sync::Arc;

use stepwell_components::accelerator::{Accelerator, RawStream};
use stepwell_components::device::{DeviceRuntime, GraphId, PreparedWeights, SerialStream, Stream};
use stepwell_components::{Buffer, Result};

use crate::gpu::Gpu;
use crate::session::Session;

/// Whether NVIDIA's driver and compiler can be loaded. This opens no GPU, so a process may still
/// fork.
#[expect(unsafe_code, reason = "loads libraries")]
pub fn is_installed() -> bool {
    // SAFETY: loading them has no precondition.
    unsafe { cudarc::driver::sys::is_culib_present() && cudarc::nvrtc::sys::is_culib_present() }
}

/// One NVIDIA GPU.
pub struct CudaRuntime(Arc<Gpu>);

impl CudaRuntime {
    /// Opens GPU number `id`, or says what is missing.
    pub fn new(id: u32) -> Result<Self> {
        Ok(Self(Arc::new(Gpu::open(id)?)))
    }
}

impl DeviceRuntime for CudaRuntime {
    fn describe(&self) -> String {
        self.0.context.describe()
    }

    /// The host's side of the arena, whose pages are touched only if a system writes to a tensor.
    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Buffer::zeroed(bytes)
    }

    fn stream(&self, _: Option<usize>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(SerialStream))
    }

    fn accelerator(&self, stream: Option<RawStream>) -> Result<Option<Arc<dyn Accelerator>>> {
        Ok(Some(Arc::new(Session::open(&self.0, stream)?)))
    }

    /// Its kernels read weights as they are.
    fn weights(&self, _: GraphId) -> Arc<PreparedWeights> {
        Arc::default()
    }

    fn clear_graph(&self, _: GraphId) {
        self.0.sweep();
    }
}
