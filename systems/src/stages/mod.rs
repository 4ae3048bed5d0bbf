//! The built-in systems, one module a stage, and the schedules that hold them.

mod allocate;
mod collect;
mod count;
pub(crate) mod infer;
mod joined;
pub(crate) mod launch;
mod loops;
pub(crate) mod offload;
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

/// A system of a step.
enum Part {
    /// That of a stage.
    Own(Stage),
    Commit,
    Other(ScheduleConfigs<ScheduleSystem>),
}

impl Schedules {
    pub(crate) fn new(world: &mut World, extensions: &Extensions) -> Result<Self> {
        use Part::{Commit, Own};
        use Stage::*;
        let mut watchers = Watchers::new(world, extensions)?;
        let mut parts = |stages: &[Stage]| {
            let mut parts = Vec::new();
            for &stage in stages {
                let mut at = |position| added(world, extensions, position);
                parts.extend(at(stage.before())?.into_iter().map(Part::Other));
                parts.push(watchers.take_if(|_| stage == Launch).map_or(
                    Own(stage),
                    |mut watchers| {
                        Part::Other((move |world: &mut World| watchers.launch(world)).in_set(stage))
                    },
                ));
                parts.extend(
                    at(stage.into())?.into_iter().map(|system| Part::Other(system.in_set(stage))),
                );
                parts.extend(at(stage.after())?.into_iter().map(Part::Other));
            }
            Ok::<_, stepwell_components::Error>(parts)
        };
        let (mut begin, plan) = (parts(&[Prepare])?, parts(&[Infer, Resize, Allocate, Record])?);
        let (launch, mut end) = (parts(&[Launch, Route])?, parts(&[Collect, Count])?);
        end.push(Commit);
        if let ([.., Own(Prepare)], [Own(Launch), Own(Route)]) = (&begin[..], &launch[..]) {
            begin.extend([Own(Launch), Own(Route)]);
            if let [Own(Collect), Own(Count), Commit] = end[..] {
                begin.extend([Own(Collect), Own(Count), Commit]);
            }
        }
        let [begin, plan, launch, end] =
            [begin, plan, launch, end].map(|parts| schedule(world, parts));
        Ok(Self { begin: begin?, plan: plan?, launch: launch?, end: end? })
    }
}

/// Chains `parts`, and joins the neighbours that can be.
fn schedule(world: &mut World, mut parts: Vec<Part>) -> Result<Schedule> {
    use Part::{Commit, Other, Own};
    use Stage::*;
    let mut systems = Vec::new();
    while !parts.is_empty() {
        let (count, system) = match parts[..] {
            [Own(Prepare), Own(Launch), Own(Route), Own(Collect), Own(Count), Commit] => {
                (6, joined::whole_step.into_configs())
            }
            [Own(Prepare), Own(Launch), Own(Route), ..] => {
                (3, joined::prepare_and_launch.into_configs())
            }
            [Own(Launch), Own(Route)] if systems.is_empty() => {
                (2, joined::launch_and_route.into_configs())
            }
            [Own(Collect), Own(Count), Commit] => {
                (3, joined::collect_count_and_commit.into_configs())
            }
            [Own(Collect), Own(Count), ..] => (2, joined::collect_and_count.into_configs()),
            _ => match parts.remove(0) {
                Own(stage) => (0, built_in(stage).in_set(stage)),
                Commit => (0, count::commit.into_configs()),
                Other(system) => (0, system),
            },
        };
        parts.drain(..count);
        systems.push(system);
    }
    let mut schedule = serial_schedule();
    let chain = systems.into_iter().reduce(|first, then| (first, then).chain());
    schedule.add_systems(chain.expect("there are stages"));
    schedule.initialize(world).map_err(|error| error!(System, "{error}"))?;
    Ok(schedule)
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
