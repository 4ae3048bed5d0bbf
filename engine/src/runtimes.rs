//! The registry of device runtimes.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use stepwell_components::device::{Device, DeviceRuntime, GraphId};
use stepwell_components::{Result, bail, ensure, error};
use stepwell_cpu::CpuRuntime;

type Factory = Box<dyn Fn(u32) -> Result<Arc<dyn DeviceRuntime>> + Send>;

#[derive(Default)]
struct Registry {
    factories: BTreeMap<String, Factory>,
    live: BTreeMap<Device, Arc<dyn DeviceRuntime>>,
}

impl Registry {
    fn get(&mut self, device: &Device) -> Result<Arc<dyn DeviceRuntime>> {
        if let Some(runtime) = self.live.get(device) {
            return Ok(Arc::clone(runtime));
        }
        let factory = self.factories.get(&*device.name).ok_or_else(|| {
            let names: Vec<&str> = self.factories.keys().map(String::as_str).collect();
            error!(Device, "no runtime is registered for {device}; there are: {}", names.join(", "))
        })?;
        let runtime = factory(device.id).map_err(|error| error.context(device))?;
        self.live.insert(device.clone(), Arc::clone(&runtime));
        Ok(runtime)
    }
}

/// Creates each device's runtime once, and shares it between threads.
///
/// Sessions hold their runtime, so releasing one only makes the manager forget it. The device is
/// freed when the last of those sessions ends.
pub struct RuntimeManager(Mutex<Registry>);

impl RuntimeManager {
    /// A manager of its own, with the built-in devices registered.
    pub fn new() -> Self {
        let manager = Self(Mutex::default());
        manager.register(stepwell_cpu::NAME, CpuRuntime::new).expect("the manager is empty");
        #[cfg(feature = "cuda")]
        manager.register(stepwell_cuda::NAME, stepwell_cuda::CudaRuntime::new).expect("it is new");
        manager
    }

    /// The one that engines use unless they are given another.
    pub fn global() -> &'static Arc<Self> {
        static GLOBAL: LazyLock<Arc<RuntimeManager>> = LazyLock::new(Arc::default);
        &GLOBAL
    }

    fn registry(&self) -> MutexGuard<'_, Registry> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Registers how to create the runtime of `name` with a given id. `create` runs under the
    /// manager's lock, so it must not call the manager. It is an error if the name is taken.
    pub fn register<R: DeviceRuntime>(
        &self,
        name: &str,
        create: impl Fn(u32) -> Result<R> + Send + 'static,
    ) -> Result {
        let factories = &mut self.registry().factories;
        ensure!(
            !factories.contains_key(name),
            Device,
            "a runtime is already registered as '{name}'"
        );
        factories.insert(name.into(), Box::new(move |id| Ok(Arc::new(create(id)?))));
        Ok(())
    }

    /// The registered names, in order.
    pub fn names(&self) -> Vec<String> {
        self.registry().factories.keys().cloned().collect()
    }

    /// The runtime of `device`, which is created on first use.
    pub fn get(&self, device: &Device) -> Result<Arc<dyn DeviceRuntime>> {
        self.registry().get(device)
    }

    /// As [`get`](Self::get), but it refuses to create a runtime while another is live.
    pub fn get_single(&self, device: &Device) -> Result<Arc<dyn DeviceRuntime>> {
        let mut registry = self.registry();
        match registry.live.keys().next() {
            Some(other) if !registry.live.contains_key(device) => {
                bail!(Device, "cannot open {device} alone: {other} is in use")
            }
            _ => registry.get(device),
        }
    }

    /// Forgets the runtime of `device`, if there is one. The next `get` creates another.
    pub fn release(&self, device: &Device) {
        // It is dropped after the lock, since that may take long or call the manager.
        let released = self.registry().live.remove(device);
        drop(released);
    }

    /// Forgets every runtime. The names stay registered.
    pub fn clear(&self) {
        let released = std::mem::take(&mut self.registry().live);
        drop(released);
    }

    /// Has every live runtime drop what it holds for `graph`. Dropping a model does this.
    pub fn clear_graph(&self, graph: GraphId) {
        let live: Vec<_> = self.registry().live.values().cloned().collect();
        live.iter().for_each(|runtime| runtime.clear_graph(graph));
    }
}

impl Default for RuntimeManager {
    fn default() -> Self {
        Self::new()
    }
}
