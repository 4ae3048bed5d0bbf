//! The built-in systems, one module a stage, and the schedules that hold them.

mod allocate;
mod collect;
mod count;
pub(crate) mod infer;
pub(crate) mod launch;
mod loops;
mod prepare;
mod record;
pub(crate) mod resize;
mod route;

use bevy_ecs::prelude::*;
use bevy_ecs::schedule::{ScheduleConfigs, SingleThreadedExecutor};
use bevy_ecs::system::ScheduleSystem;
use stepwell_components::{Result, error};

use crate::extension::Extensions;
use crate::stage::{Position, Stage};
use crate::watch::Watchers;

/// The four parts of a step.
pub(crate) struct Schedules {
    pub begin: Schedule,
    pub plan: Schedule,
    pub launch: Schedule,
    pub end: Schedule,
}

impl Schedules {
    pub(crate) fn new(world: &mut World, extensions: &Extensions) -> Result<Self> {
        let mut watchers = Watchers::new(world, extensions)?;
        let mut build = |stages: &[Stage]| {
            let mut systems = Vec::new();
            for &stage in stages {
                let mut at = |position| added(world, extensions, position);
                let own = match watchers.take_if(|_| stage == Stage::Launch) {
                    Some(mut watchers) => {
                        (move |world: &mut World| watchers.launch(world)).into_configs()
                    }
                    None => built_in(stage),
                };
                let in_stage = [own].into_iter().chain(at(stage.into())?);
                systems.extend(at(stage.before())?);
                systems.extend(in_stage.map(|system| system.in_set(stage)));
                systems.extend(at(stage.after())?);
                if stage == Stage::Count {
                    systems.push(count::commit.into_configs());
                }
            }
            let mut schedule = serial_schedule();
            schedule.add_systems(
                systems
                    .into_iter()
                    .reduce(|first, then| (first, then).chain())
                    .expect("there are stages"),
            );
            schedule.initialize(world).map_err(|error| error!(System, "{error}"))?;
            Ok::<_, stepwell_components::Error>(schedule)
        };
        Ok(Self {
            begin: build(&[Stage::Prepare])?,
            plan: build(&[Stage::Infer, Stage::Resize, Stage::Allocate, Stage::Record])?,
            launch: build(&[Stage::Launch, Stage::Route])?,
            end: build(&[Stage::Collect, Stage::Count])?,
        })
    }
}

/// New instances of the users' systems at `position`.
fn added(
    world: &mut World,
    extensions: &Extensions,
    position: Position,
) -> Result<Vec<ScheduleConfigs<ScheduleSystem>>> {
    let mut systems = Vec::new();
    for (_, make) in extensions.in_stages.iter().filter(|(own, _)| *own == position) {
        let mut system = make(world)?;
        systems.push((move |world: &mut World| system.run((), world)).into_configs());
    }
    Ok(systems)
}

fn built_in(stage: Stage) -> ScheduleConfigs<ScheduleSystem> {
    match stage {
        Stage::Prepare => prepare::prepare.into_configs(),
        Stage::Infer => (infer::switch_plan, infer::infer_shapes).chain(),
        Stage::Resize => resize::resize.into_configs(),
        Stage::Allocate => allocate::allocate.into_configs(),
        Stage::Record => record::record.into_configs(),
        Stage::Launch => launch::launch.into_configs(),
        Stage::Route => route::route.into_configs(),
        Stage::Collect => collect::collect.into_configs(),
        Stage::Count => count::count.into_configs(),
    }
}

/// An empty schedule that runs on the calling thread, even in a host that turns on Bevy's
/// `multi_threaded` feature. Added systems apply their own commands.
pub(crate) fn serial_schedule() -> Schedule {
    let mut schedule = Schedule::default();
    schedule.set_executor(SingleThreadedExecutor::new()).set_apply_final_deferred(false);
    schedule
}
