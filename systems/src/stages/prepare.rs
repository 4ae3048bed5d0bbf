//! Prepare: checks the inputs, gives them their shapes, and finds the first segment's plan.

use bevy_ecs::prelude::*;
use stepwell_components::memory::Address;
use stepwell_components::port::{Dim, Port};
use stepwell_components::{Result, bail};

use super::route::Router;
use crate::actors::{DataPrepare, LoopCount, Slotted};
use crate::runtime::{Given, Present, Runtime};

pub(super) fn prepare(
    mut runtime: ResMut<'_, Runtime>,
    actors: Query<'_, '_, &DataPrepare>,
    mut counts: Query<'_, '_, &mut LoopCount>,
    mut router: Router<'_, '_>,
) {
    prepare_step(&mut runtime, &actors, &mut counts, &mut router);
}

#[inline]
pub(super) fn prepare_step(
    runtime: &mut Runtime,
    actors: &Query<'_, '_, &DataPrepare>,
    counts: &mut Query<'_, '_, &mut LoopCount>,
    router: &mut Router<'_, '_>,
) {
    runtime.attempt(|runtime| {
        if let Some(wanted) = runtime.new_call {
            let mut count = counts.get_mut(runtime.loop_count).present()?;
            (count.current, count.wanted) = (0, wanted);
        }
        runtime.interrupt.check()?;
        let inputs = &actors.get(runtime.data_prepare).present()?.inputs;
        for (((port, tensor), given), state) in
            inputs.iter().zip(&runtime.given).zip(&runtime.states.by_input)
        {
            if state.is_none() {
                let Some(dtype) = given.dtype else {
                    bail!(Invalid, "input '{}' ({port}) is missing", port.name)
                };
                port.check(dtype, given.shape.dims())?;
                let address = Address::start_of(tensor.slot, runtime.memory.capacity(tensor.slot));
                router.set(tensor.entity, given.shape.get(), &given.layout, address)?;
            }
        }
        prepare_states(runtime, inputs, router)?;
        (runtime.cursor, runtime.draw.turn) = (0, 0);
        router.advance(runtime)
    });
}

#[inline]
fn prepare_states(
    runtime: &mut Runtime,
    inputs: &[(Port, Slotted)],
    router: &mut Router<'_, '_>,
) -> Result {
    for state in &mut runtime.states.all {
        if state.shape.is_none() {
            state.stage_zeros(&mut runtime.memory, |name| {
                size_named(name, inputs, &runtime.given)
            })?;
        }
        let shape = state.shape.as_deref().unwrap_or_default();
        router.set(state.input.entity, Some(shape), &state.layout(shape), state.address(shape)?)?;
    }
    Ok(())
}

/// The size that a given input has where it declares the dimension `name`.
fn size_named(name: &str, inputs: &[(Port, Slotted)], given: &[Given]) -> Option<usize> {
    let given = inputs.iter().zip(given).filter(|(_, given)| given.dtype.is_some());
    let mut dims =
        given.flat_map(|((port, _), given)| port.dims.iter().flatten().zip(given.shape.dims()));
    dims.find_map(|(dim, &size)| matches!(dim, Dim::Named(own) if **own == *name).then_some(size))
}
