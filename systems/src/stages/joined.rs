//! Systems that do the work of several stages, for when no added system comes between those. Each
//! system costs a step about 20 ns, and so does each schedule.

use bevy_ecs::prelude::*;

use super::collect::copy_outputs;
use super::count::{CommittedTensors, commit, count_step};
use super::launch::Launcher;
use super::prepare::prepare_step;
use crate::actors::{DataPrepare, LoopCount};
use crate::runtime::{Phase, Runtime};

pub(super) fn prepare_and_launch(
    actors: Query<'_, '_, &DataPrepare>,
    mut counts: Query<'_, '_, &mut LoopCount>,
    mut launcher: Launcher<'_, '_>,
) {
    prepare_step(&mut launcher.runtime, &actors, &mut counts, &mut launcher.router);
    launch_and_route(launcher);
}

/// Goes on for as long as each segment has its plan.
#[inline]
pub(super) fn launch_and_route(mut launcher: Launcher<'_, '_>) {
    while matches!(launcher.runtime.phase, Phase::Launch) && launcher.runtime.failure.is_none() {
        launcher.finish(true);
        launcher.router.leave(&mut launcher.runtime);
    }
}

pub(super) fn collect_and_count(
    mut runtime: ResMut<'_, Runtime>,
    mut counts: Query<'_, '_, &mut LoopCount>,
    tensors: CommittedTensors<'_, '_>,
) {
    copy_outputs(&mut runtime, &tensors.as_readonly());
    count_step(&mut runtime, &mut counts);
}

pub(super) fn collect_count_and_commit(
    mut runtime: ResMut<'_, Runtime>,
    mut counts: Query<'_, '_, &mut LoopCount>,
    tensors: CommittedTensors<'_, '_>,
) {
    copy_outputs(&mut runtime, &tensors.as_readonly());
    count_step(&mut runtime, &mut counts);
    commit(runtime, counts, tensors);
}
