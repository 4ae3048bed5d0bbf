//! Collect: copies to the caller's buffers the outputs that no kernel could write there, which
//! are inputs, constants, repeats, loop results and carried state.

use bevy_ecs::prelude::*;
use stepwell_components::entities::Shape;
use stepwell_components::memory::Address;
use stepwell_components::{Layout, TensorView, byte_size};

use crate::runtime::{Present, Runtime};

pub(super) fn collect(
    mut runtime: ResMut<'_, Runtime>,
    tensors: Query<'_, '_, (&Shape, &Layout, &Address)>,
) {
    copy_outputs(&mut runtime, &tensors);
}

#[inline]
pub(super) fn copy_outputs(
    runtime: &mut Runtime,
    tensors: &Query<'_, '_, (&Shape, &Layout, &Address)>,
) {
    runtime.attempt(|runtime| {
        for &index in &runtime.copied_outputs {
            let returned = &runtime.returned[index];
            let state = runtime.states.by_output[index].map(|state| &runtime.states.all[state]);
            let tensor = state
                .filter(|state| !state.takes_output())
                .map_or(returned.tensor, |kept| kept.input);
            let (shape, layout, &address) = tensors.get(tensor.entity).present()?;
            let target = Address::start_of(returned.loan, byte_size(tensor.dtype, shape.dims())?);
            if runtime.memory.capacity(target.slot) < target.bytes {
                return Err(runtime.too_small(target.slot, target.bytes));
            }
            let (from, to) = runtime.memory.read_and_write(address, target)?;
            TensorView::strided(tensor.dtype, shape.dims(), layout.explicit_strides(), from)?
                .copy_to(&Layout::DENSE, to);
        }
        Ok(())
    });
}
