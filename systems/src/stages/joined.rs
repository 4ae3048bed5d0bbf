//! Systems that do the work of several stages, for when no added system comes between those. Each
//! system costs a step about 20 ns, and so does each schedule.

use bevy_ecs::prelude::*;

use super::collect::copy_outputs;
use super::count::{commit_step, count_step};
use super::launch::Launcher;
use super::prepare::prepare_step;
use super::route::RoutedTensors;
use crate::actors::{DataPrepare, LoopCount};
use crate::runtime::{Phase, Runtime};

/// Every stage of a step that has all its plans. Any other step stops where it needs one.
pub(super) fn whole_step(
    actors: Query<'_, '_, &DataPrepare>,
    mut counts: Query<'_, '_, &mut LoopCount>,
    mut launcher: Launcher<'_, '_>,
) {
    prepare_step(&mut launcher.runtime, &actors, &mut counts, &mut launcher.router);
    launch_planned(&mut launcher);
    let runtime = &mut *launcher.runtime;
    if runtime.phase == Phase::End || runtime.failure.is_some() {
        end_step(runtime, &mut counts, &mut launcher.router.tensors);
        runtime.phase = Phase::Done;
    }
}

pub(super) fn prepare_and_launch(
    actors: Query<'_, '_, &DataPrepare>,
    mut counts: Query<'_, '_, &mut LoopCount>,
    mut launcher: Launcher<'_, '_>,
) {
    prepare_step(&mut launcher.runtime, &actors, &mut counts, &mut launcher.router);
    launch_planned(&mut launcher);
}

pub(super) fn launch_and_route(mut launcher: Launcher<'_, '_>) {
    launch_planned(&mut launcher);
}

pub(super) fn collect_and_count(
    mut runtime: ResMut<'_, Runtime>,
    mut counts: Query<'_, '_, &mut LoopCount>,
    tensors: RoutedTensors<'_, '_>,
) {
    copy_outputs(&mut runtime, &tensors);
    count_step(&mut runtime, &mut counts);
}

pub(super) fn collect_count_and_commit(
    mut runtime: ResMut<'_, Runtime>,
    mut counts: Query<'_, '_, &mut LoopCount>,
    mut tensors: RoutedTensors<'_, '_>,
) {
    end_step(&mut runtime, &mut counts, &mut tensors);
}

/// Goes on for as long as each segment has its plan.
#[inline]
fn launch_planned(launcher: &mut Launcher<'_, '_>) {
    while launcher.runtime.phase == Phase::Launch && launcher.runtime.failure.is_none() {
        launcher.finish(true);
        launcher.router.leave(&mut launcher.runtime);
    }
}

#[inline]
fn end_step(
    runtime: &mut Runtime,
    counts: &mut Query<'_, '_, &mut LoopCount>,
    tensors: &mut RoutedTensors<'_, '_>,
) {
    copy_outputs(runtime, tensors);
    count_step(runtime, counts);
    commit_step(runtime, counts, tensors);
}
