//! What the profiler measured, apart from any world.

use std::cmp::Reverse;
use std::mem::take;
use std::time::Duration;

use ahash::AHashMap;
use bevy_ecs::prelude::*;

use super::{ArenaBlock, Timed, Timeline, Totals};
use crate::extend::Work;
use crate::observe::StageTimes;
use crate::world::{Inputs, Name, Op, Operand, Origin, Outputs, Shape};
use crate::{Result, Session, Stage, error};

/// The measurements of some steps. It displays as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The steps that finished.
    pub steps: u64,
    /// The time in each stage.
    pub stages: StageTimes,
    /// The kernels that were launched, slowest first.
    pub kernels: Vec<KernelProfile>,
    /// Times that a segment's plan was current or cached.
    pub plan_hits: u64,
    /// Times that one had to be made.
    pub plan_misses: u64,
    /// The latest stages and launches, in the order in which they ended.
    pub timeline: Vec<Span>,
    /// The arena under the current plans.
    pub arena: Vec<ArenaBlock>,
}

/// All launches of one kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelProfile {
    /// The name of its first node.
    pub name: Name,
    /// Its operator.
    pub operator: String,
    /// The model's nodes that it stands for.
    pub origin: Origin,
    /// The shapes of its inputs and outputs under the current plan, as text.
    pub shapes: String,
    /// How often it was launched.
    pub launches: u64,
    /// The time that they took.
    pub time: Duration,
    /// The work that they did.
    pub work: Work,
}

/// All launches of one operator.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OperatorProfile<'a> {
    /// Its name.
    pub operator: &'a str,
    /// How many kernels have it.
    pub kernels: usize,
    /// The time that they took.
    pub time: Duration,
    /// The work that they did.
    pub work: Work,
}

/// What a [`Span`] timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// One firing of a stage.
    Stage(Stage),
    /// One launch of the kernel at this position in [`Profile::kernels`].
    Kernel(usize),
}

/// A stretch of the timeline.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// What ran.
    pub subject: Subject,
    /// When it began, from the start of the timeline.
    pub start: Duration,
    /// How long it took.
    pub length: Duration,
}

impl Profile {
    /// Collects what a session's [`Profiler`](super::Profiler) has measured since this was last
    /// called, or since its world was spawned.
    pub fn take(session: &mut Session) -> Result<Self> {
        let (statistics, world) = (session.statistics(), session.world()?);
        let absent = || error!(Invalid, "the session's engine has no Profiler");
        let stages = take(&mut *world.get_resource_mut::<StageTimes>().ok_or_else(absent)?);
        let mut timeline = world.get_resource_mut::<Timeline>().ok_or_else(absent)?;
        let (spans, counted) =
            (take(&mut timeline.spans), std::mem::replace(&mut timeline.counted, statistics));

        let (entities, kernels): (Vec<Entity>, _) = take_kernels(world).into_iter().unzip();
        let positions: AHashMap<Entity, usize> = entities.into_iter().zip(0..).collect();
        let origin = spans.iter().map(|(_, span)| span.start).min();
        let timeline = spans.iter().filter_map(|(timed, span)| {
            let subject = match *timed {
                Timed::Stage(stage) => Subject::Stage(stage),
                Timed::Kernel(kernel) => Subject::Kernel(*positions.get(&kernel)?),
            };
            Some(Span { subject, start: span.start - origin?, length: span.end - span.start })
        });
        Ok(Self {
            steps: stages.firings(Stage::Count),
            stages,
            kernels,
            plan_hits: statistics.plan_hits - counted.plan_hits,
            plan_misses: statistics.plan_misses - counted.plan_misses,
            timeline: timeline.collect(),
            arena: super::arena::blocks(world),
        })
    }

    /// The time of all steps.
    pub fn total(&self) -> Duration {
        Stage::ALL.into_iter().map(|stage| self.stages.time(stage)).sum()
    }

    /// The time in kernels.
    pub fn compute(&self) -> Duration {
        self.kernels.iter().map(|kernel| kernel.time).sum()
    }

    /// The time in every stage but Launch.
    pub fn scheduling(&self) -> Duration {
        self.total() - self.stages.time(Stage::Launch)
    }

    /// The time in Launch between kernels, which is nearly all the profiler's own.
    pub fn observing(&self) -> Duration {
        self.stages.time(Stage::Launch).saturating_sub(self.compute())
    }

    /// The kernels' totals by operator, slowest first.
    pub fn operators(&self) -> Vec<OperatorProfile<'_>> {
        let mut by_name = AHashMap::<&str, OperatorProfile<'_>>::new();
        for kernel in &self.kernels {
            let totals = by_name.entry(&kernel.operator).or_default();
            totals.operator = &kernel.operator;
            totals.kernels += 1;
            totals.time += kernel.time;
            totals.work += kernel.work;
        }
        let mut operators: Vec<_> = by_name.into_values().collect();
        operators.sort_by_key(|totals| (Reverse(totals.time), totals.operator));
        operators
    }

    /// `time` shared out over the steps.
    pub(super) fn per_step(&self, time: Duration) -> Duration {
        time.div_f64(self.steps.max(1) as f64)
    }
}

fn take_kernels(world: &mut World) -> Vec<(Entity, KernelProfile)> {
    let mut totals = world.query::<(Entity, &mut Totals)>();
    let totals = totals.iter_mut(world).map(|(kernel, mut totals)| (kernel, take(&mut *totals)));
    let mut totals: Vec<_> = totals.filter(|(_, totals)| totals.launches > 0).collect();
    totals.sort_by_key(|(_, totals)| Reverse(totals.time));

    let mut kernels = world.query::<(&Name, &Op, &Origin, &Inputs, &Outputs)>();
    let shapes = |operands: &[Operand]| {
        let known = operands.iter().filter_map(|operand| world.get::<Shape>(operand.tensor)?.get());
        known.map(|dims| format!("{dims:?}")).collect::<Vec<_>>().join(" ")
    };
    let describe = |(entity, Totals { launches, time, work, .. })| {
        let (name, op, origin, inputs, outputs) = kernels.get(world, entity).ok()?;
        let (name, operator, origin) = (name.clone(), op.name().to_owned(), origin.clone());
        let shapes = format!("{} -> {}", shapes(&inputs.0), shapes(&outputs.0));
        Some((entity, KernelProfile { name, operator, origin, shapes, launches, time, work }))
    };
    totals.into_iter().filter_map(describe).collect()
}
