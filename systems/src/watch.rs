//! Launch for a session that has watchers: it pauses at their kernels, and runs the kernels in
//! between as it would without them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bevy_ecs::component::ComponentId;
use bevy_ecs::prelude::*;
use bevy_ecs::system::SystemState;
use stepwell_components::Result;
use stepwell_components::entities::{Name, SourceNode};
use stepwell_components::tap::{NodePort, Side, Tap};

use crate::actors::Segment;
use crate::extension::{Extensions, Instance};
use crate::runtime::Runtime;
use crate::stages::launch::Launcher;

/// A launch that has finished.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// Its kernel.
    pub kernel: Entity,
    /// When it began.
    pub start: Instant,
    /// How long it took, not counting any watcher. An accelerator measures this itself.
    pub elapsed: Duration,
}

/// A node of the model that a system watches. It is also a component of the kernel that keeps
/// the node's operands in memory.
#[derive(Component, Clone, Debug)]
pub struct WatchedNode {
    tap: Arc<(Tap, Vec<Entity>)>,
}

/// An input or an output of a [`WatchedNode`].
#[derive(Clone, Copy, Debug)]
pub struct NodeOperand<'a> {
    /// Which of the two it is.
    pub side: Side,
    /// Its position among those.
    pub slot: usize,
    /// Its name in the model.
    pub name: &'a Name,
    /// The tensor that holds it.
    pub tensor: Entity,
}

impl WatchedNode {
    pub(crate) fn new(tap: Tap, tensors: Vec<Entity>) -> Self {
        Self { tap: Arc::new((tap, tensors)) }
    }

    /// Its name and operator.
    pub fn source(&self) -> &SourceNode {
        &self.tap.0.node
    }

    /// Its inputs, then its outputs, without those that nothing depends on.
    pub fn operands(&self) -> impl Iterator<Item = NodeOperand<'_>> {
        let (tap, tensors) = &*self.tap;
        tap.ports.iter().zip(tensors).map(|(&NodePort { side, slot, ref name }, &tensor)| {
            NodeOperand { side, slot, name, tensor }
        })
    }

    /// Its inputs.
    pub fn inputs(&self) -> impl Iterator<Item = NodeOperand<'_>> {
        self.operands().filter(|operand| operand.side == Side::Input)
    }

    /// Its outputs.
    pub fn outputs(&self) -> impl Iterator<Item = NodeOperand<'_>> {
        self.operands().filter(|operand| operand.side == Side::Output)
    }
}

/// One session's watchers.
pub(crate) struct Watchers {
    before: Vec<(ComponentId, Instance<In<Entity>>)>,
    after: Vec<(ComponentId, Instance<In<Launch>>)>,
    of_nodes: Vec<Instance<In<WatchedNode>>>,
    /// The components that make a kernel watched.
    marks: Vec<ComponentId>,
    launcher: SystemState<Launcher<'static, 'static>>,
}

impl Watchers {
    /// Instantiates the watchers among `extensions`, if there are any.
    pub(crate) fn new(world: &mut World, extensions: &Extensions) -> Result<Option<Self>> {
        let Extensions { before_launch, after_launch, after_node, .. } = extensions;
        let before = before_launch.iter().map(|(mark, make)| Ok((mark(world), make(world)?)));
        let before: Vec<_> = before.collect::<Result<_>>()?;
        let after = after_launch.iter().map(|(mark, make)| Ok((mark(world), make(world)?)));
        let after: Vec<_> = after.collect::<Result<_>>()?;
        let of_nodes = after_node.iter().map(|(_, make)| make(world)).collect::<Result<_>>()?;

        let mut marks: Vec<_> = before.iter().map(|&(mark, _)| mark).collect();
        marks.extend(after.iter().map(|&(mark, _)| mark));
        marks.extend(extensions.watches_nodes().then(|| world.register_component::<WatchedNode>()));
        let launcher = (!marks.is_empty()).then(|| SystemState::new(world));
        Ok(launcher.map(|launcher| Self { before, after, of_nodes, marks, launcher }))
    }

    /// The stage's work.
    pub(crate) fn launch(&mut self, world: &mut World) {
        let mut may_turn = true;
        while let Some((position, kernel)) = self.next_watched(world) {
            let is_marked = |world: &World, mark| {
                world.get_entity(kernel).is_ok_and(|kernel| kernel.contains_id(mark))
            };
            may_turn = false;
            self.with_launcher(world, |mut launcher| launcher.run_until(position));
            for (mark, system) in &mut self.before {
                if is_marked(world, *mark) {
                    system.run(kernel, world);
                }
            }
            let is_timed = self.after.iter().any(|&(mark, _)| is_marked(world, mark));
            let timed = self.with_launcher(world, |mut launcher| {
                let progress = &mut launcher.runtime.progress;
                (progress.is_timed, progress.elapsed) = (is_timed, None);
                let start = Instant::now();
                launcher.run_until(position + 1);
                let (on_host, progress) = (start.elapsed(), &mut launcher.runtime.progress);
                progress.is_timed = false;
                Launch { kernel, start, elapsed: progress.elapsed.unwrap_or(on_host) }
            });
            let Some(launch) = timed else { return };
            for (mark, system) in &mut self.after {
                if is_marked(world, *mark) {
                    system.run(launch, world);
                }
            }
            if let Some(node) = world.get::<WatchedNode>(kernel)
                && let Some(system) = self.of_nodes.get_mut(node.tap.0.watcher)
            {
                system.run(node.clone(), world);
            }
        }
        self.with_launcher(world, |mut launcher| launcher.finish(may_turn));
    }

    fn with_launcher<T>(
        &mut self,
        world: &mut World,
        work: impl FnOnce(Launcher<'_, '_>) -> T,
    ) -> Option<T> {
        self.launcher.get_mut(world).ok().map(work)
    }

    /// The next of the plan's launches that is watched, and its position among them.
    fn next_watched(&self, world: &World) -> Option<(usize, Entity)> {
        let runtime =
            world.get_resource::<Runtime>().filter(|runtime| runtime.failure.is_none())?;
        let launches = world.get::<Segment>(runtime.segment)?.launches();
        let mut passed = None;
        let is_watched = |&(_, kernel): &(usize, Entity)| {
            // Most kernels share an archetype, so one that had no mark is not asked again.
            let archetype = world.entities().get_spawned(kernel).ok().map(|at| at.archetype_id);
            archetype.is_some_and(|archetype| {
                passed.replace(archetype) != Some(archetype)
                    && self.marks.iter().any(|&mark| world.archetypes()[archetype].contains(mark))
            })
        };
        launches.iter().copied().enumerate().skip(runtime.launched).find(is_watched)
    }
}
