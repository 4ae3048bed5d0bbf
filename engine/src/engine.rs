//! The engine: what is registered once, and applies to every model that it loads.

use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use ahash::AHashMap;
use bevy_ecs::prelude::{Component, Entity, In, InMut, World};
use stepwell_components::entities::SourceNode;
use stepwell_components::{Error, Result, catch_panic, error};
use stepwell_cpu::InstructionSet;
use stepwell_formats::mindir::MindirReader;
use stepwell_formats::onnx::OnnxReader;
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
    onnx: Arc<OnnxReader>,
    mindir: Arc<MindirReader>,
    backends: AHashMap<String, Arc<Backend>>,
    pub(crate) extensions: Extensions,
    pub(crate) rewrites: Vec<Rewrite>,
    pub(crate) setups: Vec<Setup>,
}

impl Engine {
    /// An engine with the built-in operators, and the CPU's fastest instruction set.
    pub fn new() -> Self {
        let (runtimes, onnx) =
            (Arc::clone(RuntimeManager::global()), Arc::new(OnnxReader::standard()));
        let mut engine = Self {
            runtimes,
            onnx,
            mindir: Arc::new(MindirReader::standard()),
            backends: AHashMap::new(),
            extensions: Extensions::default(),
            rewrites: Vec::new(),
            setups: Vec::new(),
        };
        *engine.backend(stepwell_cpu::NAME) = stepwell_cpu::backend(InstructionSet::default());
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

    /// Adds a system to every session, each with its own instance. If it returns an error or
    /// panics, the step fails with its name. The same holds for the other kinds of system.
    pub fn add_system<Out: Outcome, Marker>(
        &mut self,
        position: impl Into<Position>,
        system: impl AddedSystem<(), Out, Marker>,
    ) -> &mut Self {
        self.extensions.in_stage(position.into(), system);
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

    /// The ONNX reader, to add operators to.
    pub fn onnx(&mut self) -> &mut OnnxReader {
        Arc::make_mut(&mut self.onnx)
    }

    /// The MindIR reader, to add primitives to.
    pub fn mindir(&mut self) -> &mut MindirReader {
        Arc::make_mut(&mut self.mindir)
    }

    /// The manager of device runtimes.
    pub fn runtimes(&self) -> &Arc<RuntimeManager> {
        &self.runtimes
    }

    /// Reads an ONNX or MindIR model, with its external data.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        let path = path.as_ref();
        let is_mindir = MindirReader::recognizes_file(path);
        Ok(self.model(if is_mindir {
            self.mindir.read_file(path)
        } else {
            self.onnx.read_file(path)
        }?))
    }

    /// Reads an ONNX or MindIR model from memory.
    pub fn load_bytes(&self, bytes: &[u8]) -> Result<Model> {
        let is_mindir = MindirReader::recognizes(bytes);
        Ok(self.model(if is_mindir {
            self.mindir.read_bytes(bytes)
        } else {
            self.onnx.read_bytes(bytes)
        }?))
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
