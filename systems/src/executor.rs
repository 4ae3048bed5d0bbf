//! What a session keeps for each site that it runs kernels at.

use std::ops::Index;
use std::sync::Arc;

use stepwell_components::Result;
use stepwell_components::device::{DeviceRuntime, Stream};
use stepwell_components::kernel::{KernelMod, Resizer};
use stepwell_components::program::{Program, Site};
use stepwell_components::queue::Queue;

use crate::runtime::Settings;

/// How one site's kernels are resized and run.
pub(crate) struct Executor {
    pub stream: Arc<dyn Stream>,
    pub queue: Option<Box<dyn Queue>>,
    pub resizer: Resizer,
}

/// The host's executor, then the device's if there is one.
pub(crate) struct Executors(Vec<Executor>);

impl Executors {
    pub(crate) fn new(program: &Program, settings: &Settings) -> Result<Self> {
        let open = |((_, runtime), copy): (&(_, Arc<dyn DeviceRuntime>), &KernelMod)| {
            let stream: Arc<dyn Stream> = runtime.stream(settings.threads)?.into();
            let resizer = Resizer { copy: copy.clone(), threads: stream.threads() };
            Ok(Executor { stream, queue: runtime.queue()?, resizer })
        };
        settings.devices.iter().zip(&program.copies).map(open).collect::<Result<_>>().map(Self)
    }

    /// Whether a step would wait for a device's queue.
    pub(crate) fn has_queue(&self) -> bool {
        self.0.iter().any(|executor| executor.queue.is_some())
    }
}

impl Index<Site> for Executors {
    type Output = Executor;

    #[inline]
    fn index(&self, site: Site) -> &Executor {
        &self.0[site as usize]
    }
}
