//! The engine: what is registered once, and applies to every model that it loads.

use std::marker::PhantomData;
use std::sync::Arc;

use ahash::AHashMap;
use bevy_ecs::prelude::{Component, Entity, In, InMut, World};
use stepwell_components::entities::SourceNode;
use stepwell_components::{Error, Result, catch_panic, error};
use stepwell_cpu::InstructionSet;
use stepwell_graph::{Backend, Graph};
use stepwell_systems::{AddedSystem, Extensions, Launch, Outcome, Position, WatchedNode};

use crate::{Model, RuntimeManager};

/// Adds behaviour to an engine. Any function that takes `&mut Engine` is one.
pub trait Plugin {
    /// Registers the plugin's systems, operators or devices.
    fn build(self, engine: &mut Engine);
}

impl<F: FnOnce(&mut Engine)> Plugin for F {
    fn build(self, engine: &mut Engine) {
        self(engine);
    }
}

type Rewrite = Arc<dyn Fn(&mut Graph) -> Result + Send + Sync>;
type Setup = Arc<dyn Fn(&mut World) + Send + Sync>;

/// Plugins, operators and devices. A model keeps what its engine had when it was loaded.
#[derive(Clone)]
pub struct Engine {
    runtimes: Arc<RuntimeManager>,
    #[cfg(feature = "onnx")]
    pub(crate) readers: Arc<stepwell_formats::Readers>,
    backends: AHashMap<String, Arc<Backend>>,
    pub(crate) extensions: Extensions,
    pub(crate) rewrites: Vec<Rewrite>,
    pub(crate) setups: Vec<Setup>,
}

impl Engine {
    /// An engine with the built-in operators, and the CPU's fastest instruction set.
    pub fn new() -> Self {
        let mut engine = Self {
            runtimes: Arc::clone(RuntimeManager::global()),
            #[cfg(feature = "onnx")]
            readers: Arc::new(stepwell_formats::Readers::standard()),
            backends: AHashMap::new(),
            extensions: Extensions::default(),
            rewrites: Vec::new(),
            setups: Vec::new(),
        };
        *engine.backend(stepwell_cpu::NAME) = stepwell_cpu::backend(InstructionSet::default());
        #[cfg(feature = "cuda")]
        let engine = engine.with_cuda_precision(Default::default());
        engine
    }

    /// Adds a plugin.
    ///
    /// ```
    /// use stepwell::bevy_ecs::prelude::*;
    /// use stepwell::world::LoopCount;
    /// use stepwell::{Engine, Stage};
    ///
    /// fn stop_after_ten(mut count: Single<&mut LoopCount>) {
    ///     if count.current() == 10 {
    ///         count.stop();
    ///     }
    /// }
    ///
    /// let engine = Engine::new().with_plugin(|engine: &mut Engine| {
    ///     engine.add_system(Stage::Count, stop_after_ten);
    /// });
    /// ```
    pub fn with_plugin(mut self, plugin: impl Plugin) -> Self {
        plugin.build(&mut self);
        self
    }

    /// Uses `runtimes` in place of the process's manager.
    pub fn with_runtimes(self, runtimes: Arc<RuntimeManager>) -> Self {
        Self { runtimes, ..self }
    }

    /// Replaces the CPU's kernels, added ones too, by the built-in ones for `isa`.
    pub fn with_instruction_set(mut self, isa: InstructionSet) -> Self {
        *self.backend(stepwell_cpu::NAME) = stepwell_cpu::backend(isa);
        self
    }

    /// Replaces the CUDA device's kernels, added ones too, by the built-in ones for `precision`.
    #[cfg(feature = "cuda")]
    pub fn with_cuda_precision(mut self, precision: stepwell_cuda::Precision) -> Self {
        *self.backend(stepwell_cuda::NAME) = stepwell_cuda::backend(precision);
        self
    }

    /// Adds a system to every session, each with its own instance. If it returns an error or
    /// panics, the step fails with its name. The same holds for the other kinds of system.
    pub fn add_system<Out: Outcome, Marker>(
        &mut self,
        position: impl Into<Position>,
        system: impl AddedSystem<(), Out, Marker>,
    ) -> &mut Self {
        self.add_named_system(std::any::type_name_of_val(&system), position, system)
    }

    /// As [`add_system`](Self::add_system), with the name that errors give it.
    pub fn add_named_system<Out: Outcome, Marker>(
        &mut self,
        name: &str,
        position: impl Into<Position>,
        system: impl AddedSystem<(), Out, Marker>,
    ) -> &mut Self {
        self.extensions.in_stage(name, position.into(), system);
        self
    }

    /// Starts adding systems around the launches of the kernels that have a `C`: a component of
    /// your own to choose some, or [`Op`](crate::world::Op) for all. A kernel may stand for several
    /// nodes, and a view has no launch.
    pub fn watch<C: Component>(&mut self) -> Watch<'_, C> {
        Watch { extensions: &mut self.extensions, marker: PhantomData }
    }

    /// Adds a system that runs after each of the model's nodes that passes `choose`, while all its
    /// inputs and outputs are in memory. Such a node is not fused with others.
    pub fn after_node<Out: Outcome, Marker>(
        &mut self,
        choose: impl Fn(&SourceNode) -> bool + Send + Sync + 'static,
        system: impl AddedSystem<In<WatchedNode>, Out, Marker>,
    ) -> &mut Self {
        self.extensions.after_node(choose, system);
        self
    }

    /// Adds a system that runs when a step has failed, and may add to its error.
    pub fn on_failure<Out: Outcome, Marker>(
        &mut self,
        system: impl AddedSystem<InMut<'static, Error>, Out, Marker>,
    ) -> &mut Self {
        self.extensions.on_failure(system);
        self
    }

    /// Adds a rewrite that sees each graph as it was read, before the built-in ones. Those of a
    /// device, which come last, are added to its [`backend`](Self::backend).
    pub fn add_rewrite(
        &mut self,
        rewrite: impl Fn(&mut Graph) -> Result + Send + Sync + 'static,
    ) -> &mut Self {
        self.rewrites.push(Arc::new(rewrite));
        self
    }

    /// Calls `setup` on each session's world once it is spawned, to add resources and components.
    pub fn add_setup(&mut self, setup: impl Fn(&mut World) + Send + Sync + 'static) -> &mut Self {
        self.setups.push(Arc::new(setup));
        self
    }

    /// The kernels and rewrites of the devices called `name`, to add to.
    pub fn backend(&mut self, name: &str) -> &mut Backend {
        Arc::make_mut(self.backends.entry(name.into()).or_default())
    }

    /// The manager of device runtimes.
    pub fn runtimes(&self) -> &Arc<RuntimeManager> {
        &self.runtimes
    }

    /// Makes a model of a graph.
    pub fn model(&self, mut graph: Graph) -> Model {
        // Whatever cannot be stowed stays as it is, and compiling reports what is wrong with it.
        let _ = catch_panic(|| self.find_backend(stepwell_cpu::NAME)?.stow(&mut graph));
        Model::new(self.clone(), graph)
    }

    pub(crate) fn find_backend(&self, name: &str) -> Result<&Backend> {
        self.backends
            .get(name)
            .map(Arc::as_ref)
            .ok_or_else(|| error!(Device, "the engine has no kernels for '{name}'"))
    }
}

impl Default for Engine {
    fn default() -> Self {
        Self::new()
    }
}

/// Adds systems around the launches of the kernels that have a `C`. See [`Engine::watch`].
pub struct Watch<'a, C> {
    extensions: &'a mut Extensions,
    marker: PhantomData<C>,
}

impl<C: Component> Watch<'_, C> {
    /// Adds a system that is given each such kernel just before its launch.
    pub fn before_launch<Out: Outcome, Marker>(
        self,
        system: impl AddedSystem<In<Entity>, Out, Marker>,
    ) -> Self {
        self.extensions.before_launch::<C, _, _>(system);
        self
    }

    /// Adds a system that is given each such launch when it has finished. An input that the
    /// kernel overwrote in place then holds the result.
    pub fn after_launch<Out: Outcome, Marker>(
        self,
        system: impl AddedSystem<In<Launch>, Out, Marker>,
    ) -> Self {
        self.extensions.after_launch::<C, _, _>(system);
        self
    }
}
