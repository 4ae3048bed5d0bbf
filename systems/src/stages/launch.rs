//! Launch: runs the tasks of the current plan.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bevy_ecs::prelude::*;
use bevy_ecs::system::SystemParam;
use stepwell_components::entities::Origin;
use stepwell_components::memory::Memory;
use stepwell_components::queue::{Batch, Queue};
use stepwell_components::task::{Context, Tasks};
use stepwell_components::{Result, catch_panic};

use super::infer::blame;
use super::offload;
use super::route::Router;
use crate::actors::Segment;
use crate::brevity::BRIEF_NANOS;
use crate::executor::Executor;
use crate::plan::{Plan, PlannedFork};
use crate::rows::Members;
use crate::runtime::{Present, Runtime};

/// The kernels' tasks. Unlike `Rows`, this never allocates, however many tables there are.
pub(super) struct Kernels<'a, 'w, 's> {
    first_table: (Members<'a>, &'a [Tasks]),
    tasks: &'a Query<'w, 's, (Entity, &'static Tasks)>,
    origins: &'a Query<'w, 's, &'static Origin>,
}

impl<'a, 'w, 's> Kernels<'a, 'w, 's> {
    #[inline]
    fn new(
        tasks: &'a Query<'w, 's, (Entity, &'static Tasks)>,
        origins: &'a Query<'w, 's, &'static Origin>,
    ) -> Result<Self> {
        let (entities, column) = tasks.contiguous_iter().present()?.next().unwrap_or_default();
        Ok(Self { first_table: (Members::new(entities), column), tasks, origins })
    }

    pub(super) fn origin(&self, kernel: Entity) -> Result<&Origin> {
        self.origins.get(kernel).present()
    }

    #[inline(always)]
    pub(super) fn tasks(&self, kernel: Entity) -> Result<&Tasks> {
        let (members, tasks) = self.first_table;
        match members.guess(kernel) {
            Some(row) => Ok(&tasks[row]),
            None => self.tasks.get(kernel).map(|(_, tasks)| tasks).present(),
        }
    }
}

/// What it takes to run a plan.
#[derive(SystemParam)]
pub(crate) struct Launcher<'w, 's> {
    pub runtime: ResMut<'w, Runtime>,
    tasks: Query<'w, 's, (Entity, &'static Tasks)>,
    origins: Query<'w, 's, &'static Origin>,
    pub router: Router<'w, 's>,
}

pub(super) fn launch(mut launcher: Launcher<'_, '_>) {
    launcher.finish(true);
}

impl Launcher<'_, '_> {
    /// Runs the plan's launches that have not yet, up to number `end`.
    pub(crate) fn run_until(&mut self, end: usize) {
        self.runtime.attempt(|runtime| {
            let mut segment = self.router.segments.get_mut(runtime.segment).present()?;
            advance(runtime, &mut segment, end, &Kernels::new(&self.tasks, &self.origins)?)
        });
    }

    /// Runs the rest. Then, if it `may_turn`, a loop whose shapes have settled runs to its end,
    /// since that needs no more planning or routing.
    #[inline]
    pub(crate) fn finish(&mut self, may_turn: bool) {
        self.runtime.attempt(|runtime| {
            let segment = self.router.segments.get_mut(runtime.segment).present()?.into_inner();
            let (kernels, end) =
                (&Kernels::new(&self.tasks, &self.origins)?, segment.plan.launches.len());
            advance(runtime, segment, end, kernels)?;

            let may_turn = may_turn && segment.plan.is_complete && !runtime.is_watched;
            let Some(actor) = segment.turns_inside.filter(|_| may_turn) else { return Ok(()) };
            let actor = self.router.loops.get_mut(actor).present()?.into_inner();
            let mut is_settled = actor
                .hand_on_shapes(&mut self.router.tensors)
                .map_err(|error| actor.def.origin.blame(error))?;
            while is_settled {
                actor.turn(runtime).map_err(|error| actor.def.origin.blame(error))?;
                is_settled = !actor.ended;
                if is_settled {
                    run_plan(runtime, &segment.plan, 0..end, kernels)?;
                }
            }
            Ok(())
        });
    }
}

#[inline]
fn advance(
    runtime: &mut Runtime,
    segment: &mut Segment,
    end: usize,
    kernels: &Kernels<'_, '_, '_>,
) -> Result {
    let start = runtime.pipeline.clock.map(|_| Instant::now());
    let first = std::mem::replace(&mut runtime.launched, end);
    run_plan(runtime, &segment.plan, first..end, kernels)?;
    if let Some(start) = start {
        segment.timing.launch += start.elapsed();
    }
    Ok(())
}

/// Runs some of the launches. A fork that is not wholly among them runs in turn.
#[inline]
fn run_plan(
    runtime: &mut Runtime,
    plan: &Plan,
    Range { start: mut first, end }: Range<usize>,
    kernels: &Kernels<'_, '_, '_>,
) -> Result {
    if runtime.memory.accelerator().is_some() {
        offload::stage(&mut runtime.memory, plan, first > 0)?;
        if runtime.is_offloaded(plan.site) {
            return offload::launch(runtime, plan, first..end, kernels);
        }
    }
    let Runtime { executors, memory, interrupt, draw, statistics, .. } = runtime;
    let Executor { stream, queue, .. } = &executors[plan.site];
    if let Some(queue) = queue {
        let interrupt = interrupt.clone();
        let batch = Batch::new(Arc::clone(stream), *draw, move || interrupt.check());
        return enqueue(batch, &**queue, memory, &plan.launches[first..end], kernels);
    }
    let context = &Context { stream: &**stream, draw: *draw };
    if plan.nanos < BRIEF_NANOS && plan.forks.is_empty() {
        // Only cancellation is checked: reading a clock costs more than a small kernel.
        let launches = &plan.launches[first..end];
        return run_in_turn(launches, kernels, memory, context, || interrupt.token.check());
    }
    let check = || interrupt.check();
    for PlannedFork { launches: range, fork, members } in &plan.forks {
        if first <= range.start && range.end <= end {
            run_in_turn(&plan.launches[first..range.start], kernels, memory, context, check)?;
            let outcome = fork.run(memory, context, check);
            outcome
                .map_err(|(position, error)| blame(kernels.origins, members[position], error))?;
            statistics.forks += 1;
            first = range.end;
        }
    }
    run_in_turn(&plan.launches[first..end], kernels, memory, context, check)
}

#[inline(never)]
fn enqueue(
    batch: Batch,
    queue: &dyn Queue,
    memory: &mut Memory,
    launches: &[Entity],
    kernels: &Kernels<'_, '_, '_>,
) -> Result {
    let outcome = batch.launch(queue, memory, launches.iter().map(|&kernel| kernels.tasks(kernel)));
    outcome.map_err(|(position, error)| match launches.get(position) {
        Some(&kernel) => blame(kernels.origins, kernel, error),
        None => error,
    })
}

fn run_in_turn(
    mut launches: &[Entity],
    kernels: &Kernels<'_, '_, '_>,
    memory: &mut Memory,
    context: &Context<'_>,
    check: impl Fn() -> Result,
) -> Result {
    // Its arguments stay in registers, which those of a closure that may unwind do not.
    #[inline(never)]
    fn run(
        launches: &mut &[Entity],
        kernels: &Kernels<'_, '_, '_>,
        memory: &mut Memory,
        context: &Context<'_>,
        check: impl Fn() -> Result,
    ) -> Result {
        while let Some((&kernel, rest)) = launches.split_first() {
            check()?;
            kernels.tasks(kernel)?.run(memory, context)?;
            *launches = rest;
        }
        Ok(())
    }
    let outcome = catch_panic(|| run(&mut launches, kernels, memory, context, check));
    outcome.map_err(|error| blame(kernels.origins, launches[0], error))
}
