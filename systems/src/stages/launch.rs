//! Launch: runs the tasks of the current plan.

use std::time::Instant;

use bevy_ecs::prelude::*;
use stepwell_components::entities::Origin;
use stepwell_components::memory::Memory;
use stepwell_components::task::{Context, Tasks};
use stepwell_components::{Result, catch_panic};

use super::infer::blame;
use super::route::RoutedTensors;
use crate::actors::{LoopEntrance, Segment};
use crate::control::Interrupt;
use crate::plan::{Plan, PlannedFork};
use crate::rows::Members;
use crate::runtime::{Present, Runtime};

/// The kernels' tasks. Unlike `Rows`, this never allocates, however many tables there are.
struct Kernels<'a, 'w, 's> {
    first_table: (Members<'a>, &'a [Tasks]),
    tasks: &'a Query<'w, 's, (Entity, &'static Tasks)>,
    origins: &'a Query<'w, 's, &'static Origin>,
}

impl Kernels<'_, '_, '_> {
    #[inline(always)]
    fn tasks(&self, kernel: Entity) -> Result<&Tasks> {
        let (members, tasks) = self.first_table;
        match members.guess(kernel) {
            Some(row) => Ok(&tasks[row]),
            None => self.tasks.get(kernel).map(|(_, tasks)| tasks).present(),
        }
    }
}

pub(super) fn launch(
    mut runtime: ResMut<'_, Runtime>,
    mut segments: Query<'_, '_, &mut Segment>,
    (tasks, origins): (Query<'_, '_, (Entity, &'static Tasks)>, Query<'_, '_, &'static Origin>),
    (mut loops, mut tensors): (Query<'_, '_, &mut LoopEntrance>, RoutedTensors<'_, '_>),
) {
    runtime.attempt(|runtime| {
        let mut segment = segments.get_mut(runtime.segment).present()?;
        let (entities, column) = tasks.contiguous_iter().present()?.next().unwrap_or_default();
        let kernels = &Kernels {
            first_table: (Members::new(entities), column),
            tasks: &tasks,
            origins: &origins,
        };
        let (start, first) = (runtime.pipeline.clock.map(|_| Instant::now()), runtime.launched);
        runtime.launched = segment.plan.launches.len();
        run_plan(runtime, &segment.plan, first, kernels)?;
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
                    run_plan(runtime, &segment.plan, 0, kernels)?;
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
    kernels: &Kernels<'_, '_, '_>,
) -> Result {
    for PlannedFork { launches: range, fork, members } in &plan.forks {
        run_in_turn(runtime, &plan.launches[first..range.start], kernels)?;
        let context = Context { stream: &*runtime.stream, draw: runtime.draw };
        let outcome = fork.run(&mut runtime.memory, &context, || runtime.interrupt.check());
        outcome.map_err(|(position, error)| blame(kernels.origins, members[position], error))?;
        runtime.statistics.forks += 1;
        first = range.end;
    }
    run_in_turn(runtime, &plan.launches[first..], kernels)
}

fn run_in_turn(
    runtime: &mut Runtime,
    launches: &[Entity],
    kernels: &Kernels<'_, '_, '_>,
) -> Result {
    // Its arguments stay in registers, which those of a closure that may unwind do not.
    #[inline(never)]
    fn run(
        launches: &mut &[Entity],
        kernels: &Kernels<'_, '_, '_>,
        memory: &mut Memory,
        context: &Context<'_>,
        interrupt: &Interrupt,
    ) -> Result {
        while let Some((&kernel, rest)) = launches.split_first() {
            interrupt.check()?;
            kernels.tasks(kernel)?.run(memory, context)?;
            *launches = rest;
        }
        Ok(())
    }
    let Runtime { memory, stream, interrupt, draw, .. } = runtime;
    let (context, mut left) = (Context { stream: &**stream, draw: *draw }, launches);
    let outcome = catch_panic(|| run(&mut left, kernels, memory, &context, interrupt));
    outcome.map_err(|error| blame(kernels.origins, left[0], error))
}
