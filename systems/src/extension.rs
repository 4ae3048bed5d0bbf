//! How users' systems join a step.

use std::any::Any;
use std::fmt::Display;
use std::sync::Arc;

use bevy_ecs::component::ComponentId;
use bevy_ecs::prelude::*;
use bevy_ecs::system::{RunSystemError, SystemInput};
use stepwell_components::entities::SourceNode;
use stepwell_components::{Error, Result, catch_panic, error};

use crate::runtime::Runtime;
use crate::stage::Position;
use crate::watch::{Launch, WatchedNode};

/// What an added system returns: nothing, or a result whose error fails the step.
pub trait Outcome: 'static {
    /// Turns it into the step's result. Stepwell's own errors keep their kind and their node.
    fn into_result(self) -> Result;
}

impl Outcome for () {
    fn into_result(self) -> Result {
        Ok(())
    }
}

impl<E: Display + 'static> Outcome for Result<(), E> {
    fn into_result(self) -> Result {
        self.map_err(|failure| {
            let own = (&failure as &dyn Any).downcast_ref::<Error>();
            own.cloned().unwrap_or_else(|| error!(System, "{failure}"))
        })
    }
}

/// A function that can be added as a system: its first parameter is `Input` unless that is `()`,
/// and the rest are Bevy's system parameters. Each session runs a clone of its own.
pub trait AddedSystem<Input: SystemInput, Out, Marker>:
    IntoSystem<Input, Out, Marker> + Clone + Send + Sync + 'static
{
}

impl<S, Input: SystemInput, Out, Marker> AddedSystem<Input, Out, Marker> for S where
    S: IntoSystem<Input, Out, Marker> + Clone + Send + Sync + 'static
{
}

/// A system, whatever its outcome's type.
trait Run<Input: SystemInput>: Send + Sync {
    fn call(&mut self, input: Input::Inner<'_>, world: &mut World) -> Result;
}

impl<S: System<Out: Outcome>> Run<S::In> for S {
    #[inline]
    fn call(&mut self, input: <S::In as SystemInput>::Inner<'_>, world: &mut World) -> Result {
        match self.run(input, world) {
            Ok(outcome) => outcome.into_result(),
            Err(RunSystemError::Skipped(_)) => Ok(()),
            Err(RunSystemError::Failed(error)) => {
                Err(error!(System, "{}", error.to_string().trim_end()))
            }
        }
    }
}

/// A user's system in one world. Bevy would go on after its failure or panic, and not name it.
pub(crate) struct Instance<Input> {
    name: Arc<str>,
    system: Box<dyn Run<Input>>,
}

impl<Input: SystemInput> Instance<Input> {
    #[inline]
    pub(crate) fn try_run(&mut self, input: Input::Inner<'_>, world: &mut World) -> Result {
        catch_panic(|| self.system.call(input, world)).map_err(|error| named(error, &self.name))
    }

    /// Runs the system, unless the step has failed. An error or a panic fails the step.
    #[inline]
    pub(crate) fn run(&mut self, input: Input::Inner<'_>, world: &mut World) {
        if world.resource::<Runtime>().failure.is_none()
            && let Err(error) = self.try_run(input, world)
        {
            world.resource_mut::<Runtime>().fail(error);
        }
    }
}

fn named(error: Error, system: &str) -> Error {
    error.context(format_args!("system '{system}'"))
}

type Factory<Input> = Arc<dyn Fn(&mut World) -> Result<Instance<Input>> + Send + Sync>;

fn factory<Input: SystemInput + 'static, Out: Outcome, Marker>(
    system: impl AddedSystem<Input, Out, Marker>,
) -> Factory<Input> {
    named_factory(std::any::type_name_of_val(&system).into(), system)
}

fn named_factory<Input: SystemInput + 'static, Out: Outcome, Marker>(
    name: Arc<str>,
    system: impl AddedSystem<Input, Out, Marker>,
) -> Factory<Input> {
    Arc::new(move |world| {
        let instantiate = || {
            let mut system = Box::new(IntoSystem::into_system(system.clone()));
            system.initialize(world);
            Ok(Instance { name: Arc::clone(&name), system })
        };
        catch_panic(instantiate).map_err(|error| named(error, &name))
    })
}

/// Registers the component that marks a watcher's kernels.
type Marking = fn(&mut World) -> ComponentId;
type Choice = Arc<dyn Fn(&SourceNode) -> bool + Send + Sync>;

/// The users' systems, from which each session makes its own instances.
#[derive(Clone, Default)]
pub struct Extensions {
    pub(crate) in_stages: Vec<(Position, Factory<()>)>,
    pub(crate) before_launch: Vec<(Marking, Factory<In<Entity>>)>,
    pub(crate) after_launch: Vec<(Marking, Factory<In<Launch>>)>,
    pub(crate) after_node: Vec<(Choice, Factory<In<WatchedNode>>)>,
    pub(crate) on_failure: Vec<Factory<InMut<'static, Error>>>,
}

impl Extensions {
    /// Adds a system that runs at `position`, and that errors call `name`.
    pub fn in_stage<Out: Outcome, M>(
        &mut self,
        name: &str,
        position: Position,
        system: impl AddedSystem<(), Out, M>,
    ) {
        self.in_stages.push((position, named_factory(name.into(), system)));
    }

    /// Adds one that runs before the launch of each kernel that has a `C`.
    pub fn before_launch<C: Component, Out: Outcome, M>(
        &mut self,
        system: impl AddedSystem<In<Entity>, Out, M>,
    ) {
        self.before_launch.push((World::register_component::<C>, factory(system)));
    }

    /// Adds one that runs after it.
    pub fn after_launch<C: Component, Out: Outcome, M>(
        &mut self,
        system: impl AddedSystem<In<Launch>, Out, M>,
    ) {
        self.after_launch.push((World::register_component::<C>, factory(system)));
    }

    /// Adds one that runs after each of the model's nodes that passes `choose`.
    pub fn after_node<Out: Outcome, M>(
        &mut self,
        choose: impl Fn(&SourceNode) -> bool + Send + Sync + 'static,
        system: impl AddedSystem<In<WatchedNode>, Out, M>,
    ) {
        self.after_node.push((Arc::new(choose), factory(system)));
    }

    /// Adds one that runs when a step has failed.
    pub fn on_failure<Out: Outcome, M>(
        &mut self,
        system: impl AddedSystem<InMut<'static, Error>, Out, M>,
    ) {
        self.on_failure.push(factory(system));
    }

    pub(crate) fn is_empty(&self) -> bool {
        let Self { in_stages, before_launch, after_launch, after_node, on_failure } = self;
        in_stages.is_empty()
            && before_launch.is_empty()
            && after_launch.is_empty()
            && after_node.is_empty()
            && on_failure.is_empty()
    }

    /// Whether any system runs after nodes.
    pub fn watches_nodes(&self) -> bool {
        !self.after_node.is_empty()
    }

    /// The numbers of those that run after `node`.
    pub fn watchers_of(&self, node: &SourceNode) -> Vec<usize> {
        (0..self.after_node.len()).filter(|&watcher| (self.after_node[watcher].0)(node)).collect()
    }
}
