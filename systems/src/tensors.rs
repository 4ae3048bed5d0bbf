//! What added systems can do with tensors. Every access is checked against the memory table.

use bevy_ecs::prelude::*;
use bevy_ecs::system::SystemParam;
use bytemuck::Pod;
use stepwell_components::entities::Shape;
use stepwell_components::memory::Address;
use stepwell_components::{
    DType, Dims, Element, Layout, Result, Tensor, TensorView, ensure, error,
};

use crate::actors::{DataPrepare, Owner};
use crate::runtime::Runtime;

pub(crate) type Parts<'a> = (&'a DType, &'a Shape, &'a Layout, &'a Address, &'a Owner);

#[derive(SystemParam)]
struct Ports<'w, 's> {
    actors: Query<'w, 's, &'static DataPrepare>,
}

impl Ports<'_, '_> {
    fn find(&self, runtime: &Runtime, name: &str) -> Result<Entity> {
        let inputs = self.actors.iter().flat_map(|actor| &actor.inputs);
        let outputs = runtime.program.outputs.iter().zip(&runtime.returned);
        let mut ports = inputs
            .map(|(port, tensor)| (port, tensor))
            .chain(outputs.map(|((port, _), returned)| (port, &returned.tensor)));
        let found = ports.find(|(port, _)| *port.name == *name).map(|(_, tensor)| tensor.entity);
        found.ok_or_else(|| error!(Invalid, "no input, output or pinned tensor is called '{name}'"))
    }
}

/// Lets a system read tensors.
#[derive(SystemParam)]
pub struct Tensors<'w, 's> {
    runtime: Res<'w, Runtime>,
    tensors: Query<'w, 's, Parts<'static>>,
    ports: Ports<'w, 's>,
}

impl Tensors<'_, '_> {
    /// The model's input or output, or the pinned tensor, called `name`.
    pub fn find(&self, name: &str) -> Result<Entity> {
        self.ports.find(&self.runtime, name)
    }

    /// The shape of `tensor` in this step. There is none before the step reaches the tensor's
    /// segment, or if its branch is not taken.
    pub fn shape(&self, tensor: Entity) -> Option<&[usize]> {
        let (_, shape, _, _, owner) = self.tensors.get(tensor).ok()?;
        shape.get().filter(|_| self.runtime.has_reached(owner.0))
    }

    /// What the memory of `tensor` holds now. That is its value for an input, a constant, an
    /// operand of the node or kernel that is being watched, and once launched an output or a
    /// pinned tensor. The memory of others is soon reused. On an accelerator this waits for a copy.
    pub fn view(&self, tensor: Entity) -> Result<TensorView<'_>> {
        let parts = self.tensors.get(tensor).ok();
        parts.and_then(|parts| view(&self.runtime, parts)).unwrap_or_else(|| Err(no_value()))
    }

    /// A copy of the same, which does not hold up an accelerator.
    pub fn snapshot(&self, tensor: Entity) -> Result<Snapshot> {
        let (&dtype, _, layout, &address, _) = self.tensors.get(tensor).map_err(|_| no_value())?;
        let shape = Dims::from(self.shape(tensor).ok_or_else(no_value)?);
        let Some(delivery) = self.runtime.memory.snapshot(address)? else {
            let copy = self.view(tensor)?.to_tensor();
            return Ok(Snapshot(Box::new(|| copy)));
        };
        let layout = layout.clone();
        Ok(Snapshot(Box::new(move || {
            TensorView::strided(dtype, &shape, layout.explicit_strides(), &delivery()?)?.to_tensor()
        })))
    }

    /// Waits until the kernels that have been launched have run, and fails if one did.
    pub fn wait(&self) -> Result {
        self.runtime.memory.accelerator().map_or(Ok(()), |accelerator| accelerator.wait())
    }
}

/// A copy of a tensor that may still be on its way from an accelerator.
pub struct Snapshot(Box<dyn FnOnce() -> Result<Tensor> + Send>);

impl Snapshot {
    /// Waits for it, on any thread.
    pub fn wait(self) -> Result<Tensor> {
        self.0()
    }
}

/// Lets a system read and write tensors. Later kernels read what it wrote, and so does any other
/// tensor that is a view of the same memory. The caller's inputs and constants are read-only.
#[derive(SystemParam)]
pub struct TensorsMut<'w, 's> {
    runtime: ResMut<'w, Runtime>,
    tensors: Query<'w, 's, Parts<'static>>,
    ports: Ports<'w, 's>,
}

impl TensorsMut<'_, '_> {
    /// As [`Tensors::find`].
    pub fn find(&self, name: &str) -> Result<Entity> {
        self.ports.find(&self.runtime, name)
    }

    /// As [`Tensors::view`].
    pub fn view(&self, tensor: Entity) -> Result<TensorView<'_>> {
        let parts = self.tensors.get(tensor).ok();
        parts.and_then(|parts| view(&self.runtime, parts)).unwrap_or_else(|| Err(no_value()))
    }

    /// Replaces the elements of `tensor` by `value`, which has its type and shape.
    pub fn write(&mut self, tensor: Entity, value: TensorView<'_>) -> Result {
        let old = self.view(tensor)?;
        let (expected, given) = ((old.dtype(), old.shape()), (value.dtype(), value.shape()));
        let describe = |(dtype, shape): (DType, &[usize])| format!("{dtype} {shape:?}");
        ensure!(
            expected == given,
            Invalid,
            "expected {}, got {}",
            describe(expected),
            describe(given)
        );
        value.copy_to(&old.layout(), self.bytes(tensor)?);
        Ok(())
    }

    /// The memory of `tensor` from its first element to its last, in the order of its `Layout`.
    pub fn elements<T: Element + Pod>(&mut self, tensor: Entity) -> Result<&mut [T]> {
        let dtype = self.view(tensor)?.dtype();
        ensure!(dtype == T::DTYPE, Invalid, "expected {}, got {dtype}", T::DTYPE);
        Ok(bytemuck::cast_slice_mut(self.bytes(tensor)?))
    }

    fn bytes(&mut self, tensor: Entity) -> Result<&mut [u8]> {
        let (_, _, _, &address, _) = self.tensors.get(tensor).map_err(|_| no_value())?;
        self.runtime.memory.write(address).map_err(|_| error!(Invalid, "the tensor is read-only"))
    }
}

#[cold]
fn no_value() -> stepwell_components::Error {
    error!(Invalid, "the entity is not a tensor that has a value in this step")
}

/// None if the step has not given the tensor a shape.
#[inline]
pub(crate) fn view<'a>(
    runtime: &'a Runtime,
    (&dtype, shape, layout, &address, owner): Parts<'a>,
) -> Option<Result<TensorView<'a>>> {
    let shape = shape.get().filter(|_| runtime.has_reached(owner.0))?;
    let bytes = runtime.memory.read(address);
    Some(
        bytes.and_then(|bytes| TensorView::strided(dtype, shape, layout.explicit_strides(), bytes)),
    )
}
