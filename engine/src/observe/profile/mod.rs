//! The profiler: the systems that measure, and what they keep in the world.

mod arena;
mod page;
mod report;
mod table;
mod trace;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

pub use arena::ArenaBlock;
use bevy_ecs::change_detection::Tick;
use bevy_ecs::prelude::*;
pub use report::{KernelProfile, OperatorProfile, Profile, Span, Subject};

use super::{StageClock, StageTimes};
use crate::extend::{TensorInfo, Work};
use crate::world::{Inputs, Launch, Layout, Op, Operand, Outputs, Shape, Tasks};
use crate::{DType, Engine, Plugin, Stage, Statistics};

/// Times each stage and each launch. [`Profile::take`] collects the results.
///
/// Kernels are timed one at a time, so streams that would run side by side take turns.
#[derive(Clone, Copy, Debug)]
pub struct Profiler {
    /// How many of the latest stages and launches the timeline keeps. The totals count all of
    /// them. The default is 100,000.
    pub spans: usize,
}

impl Default for Profiler {
    fn default() -> Self {
        Self { spans: 100_000 }
    }
}

impl Plugin for Profiler {
    fn build(self, engine: &mut Engine) {
        StageClock.build(engine);
        for stage in Stage::ALL {
            let note = move |times: Res<'_, StageTimes>, mut timeline: ResMut<'_, Timeline>| {
                timeline.push(Timed::Stage(stage), times.latest());
            };
            engine.add_system(stage.after(), note);
        }
        engine.watch::<Totals>().after_launch(count_launch);
        engine.add_setup(move |world| {
            let kernels: Vec<_> =
                world.query_filtered::<Entity, With<Tasks>>().iter(world).collect();
            world.insert_batch(kernels.into_iter().map(|kernel| (kernel, Totals::default())));
            let (spans, counted) = Default::default();
            world.insert_resource(Timeline { capacity: self.spans, spans, counted });
        });
    }
}

#[derive(Clone, Copy)]
enum Timed {
    Stage(Stage),
    Kernel(Entity),
}

#[derive(Resource)]
struct Timeline {
    capacity: usize,
    spans: VecDeque<(Timed, Range<Instant>)>,
    /// The session's statistics when the last profile was taken.
    counted: Statistics,
}

impl Timeline {
    fn push(&mut self, timed: Timed, span: Range<Instant>) {
        self.spans.push_back((timed, span));
        if self.spans.len() > self.capacity {
            self.spans.pop_front();
        }
    }
}

/// What a kernel's launches add up to.
#[derive(Component, Default)]
struct Totals {
    launches: u64,
    time: Duration,
    work: Work,
    /// The work of one launch, and when the tasks that it holds for were recorded.
    each: Option<(Tick, Work)>,
}

type Kernel<'a> = (&'a Op, &'a Inputs, &'a Outputs, Ref<'a, Tasks>, &'a mut Totals);

fn count_launch(
    In(Launch { kernel, start, elapsed }): In<Launch>,
    mut timeline: ResMut<'_, Timeline>,
    mut kernels: Query<'_, '_, Kernel<'_>>,
    tensors: Query<'_, '_, (&DType, &Shape, &Layout)>,
) {
    let Ok((op, inputs, outputs, tasks, mut totals)) = kernels.get_mut(kernel) else { return };
    let describe = |operands: &[Operand]| -> Vec<TensorInfo<'_>> {
        let found = operands.iter().filter_map(|operand| tensors.get(operand.tensor).ok());
        found
            .map(|(&dtype, shape, layout)| TensorInfo {
                layout,
                ..TensorInfo::dense(dtype, shape.dims())
            })
            .collect()
    };
    let work = match totals.each {
        Some((recorded, work)) if recorded == tasks.last_changed() => work,
        _ => op.work(&describe(&inputs.0), &describe(&outputs.0)),
    };
    totals.each = Some((tasks.last_changed(), work));
    totals.launches += 1;
    totals.time += elapsed;
    totals.work += work;
    timeline.push(Timed::Kernel(kernel), start..start + elapsed);
}
