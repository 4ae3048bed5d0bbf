//! Collect: copies to the caller's buffers the outputs that no kernel could write there, which
//! are inputs, constants, repeats, loop results and carried state. It also brings outputs from an
//! accelerator.

use bevy_ecs::prelude::*;
use stepwell_components::memory::Address;
use stepwell_components::{Layout, Result, TensorView, byte_size};

use super::route::RoutedTensors;
use crate::actors::Slotted;
use crate::runtime::{Present, Runtime};

pub(super) fn collect(mut runtime: ResMut<'_, Runtime>, tensors: RoutedTensors<'_, '_>) {
    copy_outputs(&mut runtime, &tensors);
}

#[inline]
pub(super) fn copy_outputs(runtime: &mut Runtime, tensors: &RoutedTensors<'_, '_>) {
    runtime.attempt(|runtime| {
        for &index in &runtime.copied_outputs {
            let returned = &runtime.returned[index];
            let tensor = source(runtime, index);
            let (shape, layout, _, &address) = tensors.get(tensor.entity).present()?;
            let target = Address::start_of(returned.loan, byte_size(tensor.dtype, shape.dims())?);
            if runtime.memory.capacity(target.slot) < target.bytes {
                return Err(runtime.too_small(target.slot, target.bytes));
            }
            let (from, to) = runtime.memory.read_and_write(address, target)?;
            TensorView::strided(tensor.dtype, shape.dims(), layout.explicit_strides(), from)?
                .copy_to(&Layout::DENSE, to);
        }
        if runtime.memory.accelerator().is_some() { deliver(runtime, tensors) } else { Ok(()) }
    });
}

/// The tensor that holds output number `index`.
fn source(runtime: &Runtime, index: usize) -> Slotted {
    let state = runtime.states.by_output[index].map(|state| &runtime.states.all[state]);
    let kept = state.filter(|state| !state.takes_output());
    kept.map_or(runtime.returned[index].tensor, |kept| kept.input)
}

/// Carried state stays where it is until it is read, and so does all else in a call of many steps.
#[cold]
fn deliver(runtime: &mut Runtime, tensors: &RoutedTensors<'_, '_>) -> Result {
    for index in 0..runtime.returned.len() {
        let (loan, tensor) = (runtime.returned[index].loan, source(runtime, index));
        if runtime.memory.is_lent(loan) {
            let shape = tensors.get(tensor.entity).present()?.0;
            runtime.memory.deliver(loan, byte_size(tensor.dtype, shape.dims())?)?;
        } else if runtime.states.by_output[index].is_none() && runtime.new_call == Some(1) {
            runtime.memory.bring_home(tensor.slot)?;
        }
    }
    Ok(())
}
