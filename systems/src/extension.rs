//! How users' systems join a step.

use std::fmt::Display;
use std::sync::Arc;

use bevy_ecs::prelude::*;
use bevy_ecs::schedule::ScheduleConfigs;
use bevy_ecs::system::{RunSystemError, ScheduleSystem, SystemParam};
use stepwell_components::entities::Shape;
use stepwell_components::memory::Address;
use stepwell_components::{DType, Layout, Result, TensorView, catch_panic, error};

use crate::actors::Owner;
use crate::runtime::Runtime;

/// The stages of a step, in order.
#[derive(SystemSet, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    /// Checks and binds the inputs, and finds the first segment's plan. Once a step.
    Prepare,
    /// Infers the shapes that changed. This and the next three fire whenever a segment's plan
    /// changes, and under the pipeline once for each window of its kernels.
    Infer,
    /// Lets each changed kernel pick its variant, layouts, workspace and block count.
    Resize,
    /// Turns lifetimes into addresses.
    Allocate,
    /// Points each kernel's tasks at those addresses.
    Record,
    /// Runs the tasks. This and the next fire for each segment or window, in each iteration.
    Launch,
    /// Reads steering values, turns loops, and finds the next segment's plan.
    Route,
    /// Hands the outputs over. Once a step.
    Collect,
    /// Counts the step. State is committed after every system of this stage has succeeded.
    Count,
}

impl Stage {
    /// Before the stage's own systems.
    pub const fn before(self) -> Position {
        Position { stage: self, rank: 0 }
    }

    /// After the stage's own systems, and after those that were added in it.
    pub const fn after(self) -> Position {
        Position { stage: self, rank: 2 }
    }
}

/// Where a system runs. A [`Stage`] itself stands for right after that stage's own systems.
/// Systems at one position run in the order in which they were added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub(crate) stage: Stage,
    rank: u8,
}

impl From<Stage> for Position {
    fn from(stage: Stage) -> Self {
        Self { stage, rank: 1 }
    }
}

/// What an added system returns: nothing, or a result whose error fails the step.
pub trait Outcome: 'static {
    /// The message of the failure, if it is one.
    fn failure(self) -> Option<String>;
}

impl Outcome for () {
    fn failure(self) -> Option<String> {
        None
    }
}

impl<E: Display + 'static> Outcome for Result<(), E> {
    fn failure(self) -> Option<String> {
        self.err().map(|error| error.to_string())
    }
}

type Factory = dyn Fn(&mut World) -> ScheduleConfigs<ScheduleSystem> + Send + Sync;

/// A user's system, from which each session makes its own instance.
#[derive(Clone)]
pub struct AddedSystem {
    pub(crate) position: Position,
    name: &'static str,
    make: Arc<Factory>,
}

impl AddedSystem {
    /// Wraps `system` so that its failure or panic fails the step with its name, and so that it
    /// is skipped once the step has failed. Bevy would do neither.
    pub fn new<S, Out, Marker>(position: impl Into<Position>, system: S) -> Self
    where
        S: IntoSystem<(), Out, Marker> + Clone + Send + Sync + 'static,
        Out: Outcome,
    {
        let name = std::any::type_name::<S>();
        let make = move |world: &mut World| {
            let mut system = IntoSystem::into_system(system.clone());
            system.initialize(world);
            let wrapper = move |world: &mut World| {
                if world.resource::<Runtime>().failure.is_some() {
                    return;
                }
                let outcome = catch_panic(|| match system.run((), world) {
                    Ok(outcome) => {
                        outcome.failure().map_or(Ok(()), |message| Err(error!(System, "{message}")))
                    }
                    Err(RunSystemError::Skipped(_)) => Ok(()),
                    Err(RunSystemError::Failed(error)) => {
                        Err(error!(System, "{}", error.to_string().trim_end()))
                    }
                });
                if let Err(error) = outcome {
                    world
                        .resource_mut::<Runtime>()
                        .fail(error.context(format_args!("system '{name}'")));
                }
            };
            wrapper.into_configs()
        };
        Self { position: position.into(), name, make: Arc::new(make) }
    }

    pub(crate) fn instantiate(&self, world: &mut World) -> Result<ScheduleConfigs<ScheduleSystem>> {
        catch_panic(|| Ok((self.make)(world)))
            .map_err(|error| error.context(format_args!("system '{}'", self.name)))
    }
}

/// Lets a system read tensors.
#[derive(SystemParam)]
pub struct Tensors<'w, 's> {
    runtime: Res<'w, Runtime>,
    tensors: Query<'w, 's, TensorParts>,
}

pub(crate) type TensorParts =
    (&'static DType, &'static Shape, &'static Layout, &'static Address, &'static Owner);

impl Tensors<'_, '_> {
    /// The shape of `tensor` in this step. There is none before the step reaches the tensor's
    /// segment, or if its branch is not taken.
    pub fn shape(&self, tensor: Entity) -> Option<&[usize]> {
        let (_, shape, _, _, owner) = self.tensors.get(tensor).ok()?;
        shape.get().filter(|_| self.runtime.has_reached(owner.0))
    }

    /// What the memory of `tensor` holds now. That is its value for an input, a constant, and
    /// once launched an output or a pinned tensor. The memory of others is soon reused.
    pub fn view(&self, tensor: Entity) -> Option<TensorView<'_>> {
        view(&self.runtime, self.tensors.get(tensor).ok()?)
    }
}

pub(crate) fn view<'a>(
    runtime: &'a Runtime,
    (&dtype, shape, layout, &address, owner): (&DType, &'a Shape, &'a Layout, &Address, &Owner),
) -> Option<TensorView<'a>> {
    let shape = shape.get().filter(|_| runtime.has_reached(owner.0))?;
    TensorView::strided(dtype, shape, layout.explicit_strides(), runtime.memory.read(address).ok()?)
        .ok()
}
