//! Launch: runs the tasks of the current plan.

use std::time::Instant;

use bevy_ecs::prelude::*;
use stepwell_components::Result;
use stepwell_components::entities::Origin;
use stepwell_components::task::{Context, Tasks};

use super::infer::{blame, for_each_kernel};
use super::route::RoutedTensors;
use crate::actors::{LoopEntrance, Segment};
use crate::plan::Plan;
use crate::runtime::{Present, Runtime};

type Kernels<'a, 'w, 's> = (&'a Query<'w, 's, &'static Tasks>, &'a Query<'w, 's, &'static Origin>);

pub(super) fn launch(
    mut runtime: ResMut<'_, Runtime>,
    mut segments: Query<'_, '_, &mut Segment>,
    (tasks, origins): (Query<'_, '_, &'static Tasks>, Query<'_, '_, &'static Origin>),
    (mut loops, mut tensors): (Query<'_, '_, &mut LoopEntrance>, RoutedTensors<'_, '_>),
) {
    runtime.attempt(|runtime| {
        let mut segment = segments.get_mut(runtime.segment).present()?;
        let (start, first) = (runtime.pipeline.clock.map(|_| Instant::now()), runtime.launched);
        runtime.launched = segment.plan.launches.len();
        run_plan(runtime, &segment.plan, first, (&tasks, &origins))?;
        if let Some(start) = start {
            segment.timing.launch += start.elapsed();
        }

        // A loop whose shapes have settled needs no more planning or routing.
        if let Some(actor) =
            segment.turns_inside.filter(|_| segment.plan.is_complete && !runtime.is_watched)
        {
            let actor = loops.get_mut(actor).present()?.into_inner();
            let mut is_settled = actor
                .hand_on_shapes(&mut tensors)
                .map_err(|error| actor.def.origin.blame(error))?;
            while is_settled {
                actor.turn(runtime).map_err(|error| actor.def.origin.blame(error))?;
                is_settled = !actor.ended;
                if is_settled {
                    run_plan(runtime, &segment.plan, 0, (&tasks, &origins))?;
                }
            }
        }
        Ok(())
    });
}

/// Runs the launches from number `first` on.
#[inline]
fn run_plan(
    runtime: &mut Runtime,
    plan: &Plan,
    mut first: usize,
    kernels: Kernels<'_, '_, '_>,
) -> Result {
    for (range, fork, members) in &plan.forks {
        run_in_turn(runtime, &plan.launches[first..range.start], kernels)?;
        let context = Context { stream: &*runtime.stream, draw: runtime.draw };
        let outcome = fork.run(&mut runtime.memory, &context, || runtime.interrupt.check());
        outcome.map_err(|(position, error)| blame(kernels.1, members[position], error))?;
        runtime.statistics.forks += 1;
        first = range.end;
    }
    run_in_turn(runtime, &plan.launches[first..], kernels)
}

#[inline]
fn run_in_turn(
    runtime: &mut Runtime,
    launches: &[Entity],
    (tasks, origins): Kernels<'_, '_, '_>,
) -> Result {
    let Runtime { memory, stream, interrupt, draw, .. } = runtime;
    let context = Context { stream: &**stream, draw: *draw };
    for_each_kernel(launches, origins, |kernel| {
        interrupt.check()?;
        tasks.get(kernel).present()?.run(memory, &context)
    })
}
