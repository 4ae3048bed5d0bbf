//! A model: a graph, and the programs compiled from it.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use ahash::AHashMap;
use stepwell_components::device::{Device, DeviceRuntime, GraphId};
use stepwell_components::entities::Name;
use stepwell_components::port::{Form, Port};
use stepwell_components::program::{Carry, Program};
use stepwell_components::{Error, Result, catch_panic, error};
use stepwell_graph::{Graph, Metadata, Target, Targets, Weight, lower, rewrite};

use crate::{Engine, Session, SessionOptions};

/// The most programs that a model keeps for future sessions.
const KEPT_PROGRAMS: usize = 8;

/// Everything besides the graph that a program depends on.
#[derive(Clone, PartialEq)]
pub(crate) struct Variant {
    pub device: Device,
    pub optimize: bool,
    pub pins: Vec<Name>,
    pub carries: Vec<Carry>,
    /// The weights that are inputs rather than constants, though no step updates them.
    pub thawed: Vec<usize>,
}

struct Compiled {
    variant: Variant,
    /// After the rewrites, which carries do not affect.
    graph: Arc<Graph>,
    program: Arc<Program>,
}

/// The positions of a model's inputs or outputs.
pub(crate) struct Ports {
    kind: &'static str,
    /// Those that the model lists, and after the inputs its weights.
    pub list: Vec<Port>,
    listed: usize,
    first_weight: usize,
    by_name: AHashMap<Name, usize>,
}

impl Ports {
    fn new<'a>(
        kind: &'static str,
        ports: impl Iterator<Item = &'a Port>,
        weights: &'a [Weight],
    ) -> Self {
        let list: Vec<Port> =
            ports.chain(weights.iter().map(|weight| &weight.port)).cloned().collect();
        let first_weight = list.len() - weights.len();
        Self {
            kind,
            listed: list[..first_weight].partition_point(|port| port.form != Form::Part),
            first_weight,
            by_name: list
                .iter()
                .enumerate()
                .rev()
                .map(|(index, port)| (port.name.clone(), index))
                .collect(),
            list,
        }
    }

    #[inline]
    pub(crate) fn listed(&self) -> &[Port] {
        &self.list[..self.listed]
    }

    /// The position of `name`. Callers mostly keep the model's order, so `likely` is tried first.
    #[inline]
    pub(crate) fn find(&self, name: &str, likely: usize) -> Result<usize> {
        if self.list.get(likely).is_some_and(|port| *port.name == *name) {
            return Ok(likely);
        }
        // Among a few names, lengths settle most comparisons before a hash would be ready.
        let found = match self.list.len() {
            ..=8 => self.list.iter().position(|port| *port.name == *name),
            _ => self.by_name.get(name).copied(),
        };
        found.ok_or_else(|| self.unknown(name))
    }

    #[cold]
    fn unknown(&self, name: &str) -> Error {
        let names: Vec<&str> = self.listed().iter().map(|port| &*port.name).collect();
        let kind = if self.first_weight < self.list.len() { "input or weight" } else { self.kind };
        error!(Invalid, "the model has no {kind} '{name}'; it has: {}", names.join(", "))
    }
}

pub(crate) struct Shared {
    pub engine: Engine,
    pub graph: Graph,
    pub inputs: Ports,
    pub outputs: Ports,
    /// The position among the inputs of the first weight that no step updates.
    pub first_fixed_weight: usize,
    id: GraphId,
    compiled: Mutex<Vec<Compiled>>,
}

impl Shared {
    /// The position among the inputs of the first weight.
    pub(crate) fn first_weight(&self) -> usize {
        self.inputs.first_weight
    }

    /// The weight that is input number `input`.
    pub(crate) fn weight(&self, input: usize) -> &Weight {
        &self.graph.weights()[input - self.inputs.first_weight]
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.engine.runtimes().clear_graph(self.id);
    }
}

/// A graph and its weights. Clones share them, and so do all of its sessions, on any thread.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Shared>);

impl Model {
    pub(crate) fn new(engine: Engine, graph: Graph) -> Self {
        let (inputs, outputs) = (
            Ports::new("input", graph.inputs(), graph.weights()),
            Ports::new("output", graph.outputs(), &[]),
        );
        Self(Arc::new(Shared {
            first_fixed_weight: inputs.first_weight + graph.updates().len(),
            engine,
            graph,
            inputs,
            outputs,
            id: GraphId::unique(),
            compiled: Mutex::default(),
        }))
    }

    /// The inputs, in the model's order.
    #[inline]
    pub fn inputs(&self) -> &[Port] {
        self.0.inputs.listed()
    }

    /// The outputs, in the model's order.
    #[inline]
    pub fn outputs(&self) -> &[Port] {
        self.0.outputs.listed()
    }

    /// The input or weight called `name`.
    #[inline]
    pub fn input(&self, name: &str) -> Result<&Port> {
        Ok(&self.0.inputs.list[self.0.inputs.find(name, 0)?])
    }

    /// What the model's file says about it.
    pub fn metadata(&self) -> &Metadata {
        &self.0.graph.metadata
    }

    /// The named weights. Each session has its own copy of those that a step updates.
    ///
    /// A step can be given a weight like an input. One that is updated goes on from that value,
    /// and any other has it for that step. The first time, that compiles the model again.
    pub fn weights(&self) -> &[Weight] {
        self.0.graph.weights()
    }

    /// The graph as it was read or built.
    pub fn graph(&self) -> &Graph {
        &self.0.graph
    }

    /// What device runtimes know this model by.
    pub fn id(&self) -> GraphId {
        self.0.id
    }

    /// Opens a session with the default options. The first compiles the model.
    pub fn session(&self) -> Result<Session> {
        self.session_with(SessionOptions::default())
    }

    /// Opens a session.
    pub fn session_with(&self, options: SessionOptions) -> Result<Session> {
        Session::new(self.clone(), options)
    }

    /// The program of `variant`. Sessions that want it at once wait for one compilation.
    pub(crate) fn program(
        &self,
        variant: &Variant,
        devices: &[(Device, Arc<dyn DeviceRuntime>)],
    ) -> Result<Arc<Program>> {
        let mut compiled = self.0.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = compiled.iter().find(|compiled| compiled.variant == *variant) {
            return Ok(Arc::clone(&found.program));
        }
        let weights: Vec<_> =
            devices.iter().map(|(_, runtime)| runtime.weights(self.0.id)).collect();
        let target = |index: usize| -> Result<_> {
            let backend = self.0.engine.find_backend(&devices[index].0.name)?;
            Ok(Target { backend, weights: &weights[index] })
        };
        let targets = Targets {
            host: target(0)?,
            device: (devices.len() > 1).then(|| target(1)).transpose()?,
        };

        let is_similar = |other: &&Compiled| {
            Variant { carries: variant.carries.clone(), ..other.variant.clone() } == *variant
        };
        let graph = match compiled.iter().find(is_similar) {
            Some(similar) => Arc::clone(&similar.graph),
            None => Arc::new(catch_panic(|| self.rewritten(variant, targets))?),
        };
        let program =
            Arc::new(catch_panic(|| lower(Graph::clone(&graph), &variant.carries, targets))?);
        if compiled.len() == KEPT_PROGRAMS {
            compiled.remove(0);
        }
        compiled.push(Compiled { variant: variant.clone(), graph, program: Arc::clone(&program) });
        Ok(program)
    }

    fn rewritten(&self, variant: &Variant, targets: Targets<'_>) -> Result<Graph> {
        let (Shared { engine, graph, .. }, Targets { host, device }) = (&*self.0, targets);
        let mut graph = graph.clone();
        graph.freeze(&variant.thawed);
        variant.pins.iter().try_for_each(|name| graph.pin(name))?;
        if engine.extensions.watches_nodes() {
            graph.tap(|node| engine.extensions.watchers_of(node));
        }
        graph.widen(targets)?;
        if variant.optimize {
            engine.rewrites.iter().try_for_each(|rewrite| rewrite(&mut graph))?;
            rewrite::optimize(&mut graph, host)?;
            device.unwrap_or(host).backend.rewrite(&mut graph)?;
        }
        Ok(graph)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish()
    }
}
