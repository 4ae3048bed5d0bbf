//! Count: counts the step, and then commits it or takes it back.

use bevy_ecs::prelude::*;

use super::offload;
use super::route::RoutedTensors;
use crate::actors::LoopCount;
use crate::runtime::{Present, Runtime};

/// Counts the step, so that the end-of-step hooks after it see it counted.
pub(super) fn count(mut runtime: ResMut<'_, Runtime>, mut counts: Query<'_, '_, &mut LoopCount>) {
    count_step(&mut runtime, &mut counts);
}

#[inline]
pub(super) fn count_step(runtime: &mut Runtime, counts: &mut Query<'_, '_, &mut LoopCount>) {
    runtime.attempt(|runtime| {
        let count = counts.get_mut(runtime.loop_count).present()?.into_inner();
        (count.current, count.total, count.provisional) =
            (count.current + 1, count.total + 1, true);
        Ok(())
    });
}

/// The one point where a step changes what outlives it. It is the last system, and the only one
/// that also runs after a failure.
pub(super) fn commit(
    mut runtime: ResMut<'_, Runtime>,
    mut counts: Query<'_, '_, &mut LoopCount>,
    mut tensors: RoutedTensors<'_, '_>,
) {
    commit_step(&mut runtime, &mut counts, &mut tensors);
}

#[inline]
pub(super) fn commit_step(
    runtime: &mut Runtime,
    counts: &mut Query<'_, '_, &mut LoopCount>,
    tensors: &mut RoutedTensors<'_, '_>,
) {
    runtime.attempt(|runtime| {
        // Every check comes before the first change.
        if runtime.memory.accelerator().is_some() {
            offload::confirm(runtime, !counts.get(runtime.loop_count).present()?.goes_again())?;
        }
        for state in runtime.states.all.iter().filter(|state| state.takes_output()) {
            let [_, (shape, ..)] =
                tensors.get_many([state.input.entity, state.output.entity]).present()?;
            state
                .port
                .check(state.port.dtype, shape.dims())
                .map_err(|error| error.context("cannot carry the output"))?;
        }
        for state in &mut runtime.states.all {
            let [(mut shape, mut layout, _, mut address), output] =
                tensors.get_many_mut([state.input.entity, state.output.entity]).present()?;
            if state.takes_output() {
                shape.set(output.0.get());
                address.bytes = output.3.bytes;
                layout.set_if_neq(output.1.clone());
            }
            state.commit(&mut runtime.memory, shape.dims());
        }
        runtime.draw.step = runtime.draw.step.wrapping_add(1);
        Ok(())
    });

    let has_failed = runtime.failure.is_some();
    if let Ok(mut count) = counts.get_mut(runtime.loop_count)
        && std::mem::take(&mut count.provisional)
        && has_failed
    {
        (count.current, count.total) = (count.current - 1, count.total - 1);
    }
    if has_failed {
        runtime.pipeline.finish();
        runtime.states.roll_back(&mut runtime.memory);
    }
}
