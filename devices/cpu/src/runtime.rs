//! The CPU's device runtime.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ahash::AHashMap;
use stepwell_components::device::{DeviceRuntime, GraphId, PreparedWeights, SerialStream, Stream};
use stepwell_components::{Buffer, Result, ensure};

use crate::InstructionSet;
use crate::workers::{self, PooledStream};

/// Host memory, streams on the process's worker pool, and each model's packed weights.
#[derive(Default)]
pub struct CpuRuntime {
    graphs: Mutex<AHashMap<GraphId, Arc<PreparedWeights>>>,
}

impl CpuRuntime {
    /// The runtime of CPU number `id`. There is only number 0.
    pub fn new(id: u32) -> Result<Self> {
        ensure!(id == 0, Device, "there is no cpu:{id}, only cpu:0");
        Ok(Self::default())
    }

    /// The number of models that it holds weights for.
    pub fn graph_count(&self) -> usize {
        self.graphs().len()
    }

    fn graphs(&self) -> MutexGuard<'_, AHashMap<GraphId, Arc<PreparedWeights>>> {
        self.graphs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl DeviceRuntime for CpuRuntime {
    fn describe(&self) -> String {
        let sets: Vec<String> = InstructionSet::available().map(|set| set.to_string()).collect();
        format!("{} threads; instruction sets: {}", workers::cores(), sets.join(", "))
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Buffer::lasting(bytes)
    }

    fn stream(&self, threads: Option<usize>) -> Result<Box<dyn Stream>> {
        Ok(match threads.unwrap_or_else(workers::cores) {
            0 | 1 => Box::new(SerialStream),
            threads => Box::new(PooledStream::new(threads)),
        })
    }

    fn weights(&self, graph: GraphId) -> Arc<PreparedWeights> {
        Arc::clone(self.graphs().entry(graph).or_default())
    }

    fn clear_graph(&self, graph: GraphId) {
        self.graphs().remove(&graph);
    }
}
