//! What a loop's entrance and exit do. Values pass from one iteration to the next by a swap of
//! slots, so a loop needs the same memory however often it turns.

use stepwell_components::memory::Address;
use stepwell_components::{Dims, Layout, Result, TensorView, byte_size, ensure};

use super::route::{RoutedTensors, set};
use crate::actors::{LoopEntrance, Slotted};
use crate::runtime::{Present, Runtime};

fn describe(tensors: &RoutedTensors<'_, '_>, tensor: Slotted) -> Result<(Dims, Address)> {
    let (shape, _, _, address) = tensors.get(tensor.entity).present()?;
    Ok((Dims::from(shape.dims()), *address))
}

/// Gives `tensor` the shape of something dense that is, or will be, in its slot.
fn show(
    tensors: &mut RoutedTensors<'_, '_>,
    tensor: Slotted,
    dims: &[usize],
    bytes: usize,
) -> Result<bool> {
    set(tensors, tensor.entity, Some(dims), &Layout::DENSE, Address::start_of(tensor.slot, bytes))
}

/// The bytes of a tensor that must have one element of that size.
#[inline]
fn scalar<const BYTES: usize>(
    runtime: &Runtime,
    what: &str,
    address: Address,
) -> Result<[u8; BYTES]> {
    let bytes = runtime.memory.read(address)?;
    ensure!(
        bytes.len() == BYTES,
        Invalid,
        "expected one element as the {what}, got {}",
        bytes.len() / BYTES
    );
    Ok(std::array::from_fn(|index| bytes[index]))
}

/// Copies a tensor, which a caller may have given strided, densely to `target`.
fn copy(
    runtime: &mut Runtime,
    tensors: &RoutedTensors<'_, '_>,
    source: Slotted,
    target: Address,
) -> Result {
    let (shape, layout, _, &address) = tensors.get(source.entity).present()?;
    let (from, to) = runtime.memory.read_and_write(address, target)?;
    TensorView::strided(source.dtype, shape.dims(), layout.explicit_strides(), from)?
        .copy_to(&Layout::DENSE, to);
    Ok(())
}

impl LoopEntrance {
    /// Starts the loop. Returns whether its body runs.
    pub(super) fn enter(
        &mut self,
        runtime: &mut Runtime,
        tensors: &mut RoutedTensors<'_, '_>,
    ) -> Result<bool> {
        let def = &self.def;
        if let Some(branch) = def.guard
            && !tensors.get(branch.gate.entity).present()?.2.takes(branch.when)
        {
            let results = def
                .carried
                .iter()
                .map(|carried| carried.result)
                .chain(def.scanned.iter().map(|scanned| scanned.result));
            for result in results {
                set(
                    tensors,
                    result.entity,
                    None,
                    &Layout::DENSE,
                    Address::start_of(result.slot, 0),
                )?;
            }
            return Ok(false);
        }
        for carried in &def.carried {
            let (dims, _) = describe(tensors, carried.initial)?;
            let target =
                Address::start_of(carried.current.slot, byte_size(carried.current.dtype, &dims)?);
            runtime.reserve(target.slot, target.bytes)?;
            copy(runtime, tensors, carried.initial, target)?;
            show(tensors, carried.current, &dims, target.bytes)?;
        }
        runtime.reserve(def.iteration.slot, size_of::<i64>())?;
        show(tensors, def.iteration, &[], size_of::<i64>())?;

        self.trips =
            i64::from_ne_bytes(scalar(runtime, "trip count", describe(tensors, def.trips)?.1)?);
        let enters = scalar(runtime, "condition", describe(tensors, def.enter)?.1)? != [0];
        self.finished = 0;
        self.begin_iteration(runtime, enters)?;
        self.finish_if_ended(runtime, tensors)
    }

    /// Ends an iteration, unless Launch has turned the loop to its end. Returns whether the body
    /// runs again.
    pub(super) fn exit(
        &mut self,
        runtime: &mut Runtime,
        tensors: &mut RoutedTensors<'_, '_>,
    ) -> Result<bool> {
        if !self.ended {
            self.hand_on_shapes(tensors)?;
            self.turn(runtime)?;
        }
        self.finish_if_ended(runtime, tensors)
    }

    /// Gives the next iteration the shapes that this one made, and notes where its results are.
    /// Returns whether the shapes are the ones that it had.
    pub(super) fn hand_on_shapes(&mut self, tensors: &mut RoutedTensors<'_, '_>) -> Result<bool> {
        self.again = describe(tensors, self.def.again)?.1;
        for (scanned, element) in self.def.scanned.iter().zip(&mut self.elements) {
            let (dims, address) = describe(tensors, scanned.element)?;
            let first = &element.0;
            ensure!(
                self.finished == 0 || dims == *first,
                Invalid,
                "expected to stack shape {first:?}, got {dims:?}"
            );
            *element = (dims, address);
        }
        let mut is_settled = true;
        for carried in &self.def.carried {
            let (dims, address) = describe(tensors, carried.next)?;
            is_settled &= !show(tensors, carried.current, &dims, address.bytes)?;
        }
        Ok(is_settled)
    }

    /// Moves an iteration's results to where the next one, or the loop's end, expects them.
    #[inline]
    pub(super) fn turn(&mut self, runtime: &mut Runtime) -> Result {
        let again = scalar(runtime, "condition", self.again)? != [0];
        for (scanned, &(_, element)) in self.def.scanned.iter().zip(&self.elements) {
            let target = Address {
                slot: scanned.result.slot,
                offset: self.finished as usize * element.bytes,
                bytes: element.bytes,
            };
            if runtime.memory.capacity(target.slot) < target.end() {
                let doubled = (2 * target.offset).min(runtime.memory.headroom(target.slot));
                runtime.memory.reallocate(target.slot, doubled.max(target.end()), target.offset)?;
            }
            let (from, to) = runtime.memory.read_and_write(element, target)?;
            to.copy_from_slice(from);
        }
        self.def
            .carried
            .iter()
            .for_each(|carried| runtime.memory.swap(carried.current.slot, carried.next.slot));
        self.finished += 1;
        self.begin_iteration(runtime, again)
    }

    #[inline]
    fn begin_iteration(&mut self, runtime: &mut Runtime, condition: bool) -> Result {
        self.ended = !condition || self.finished >= self.trips;
        runtime.draw.turn += 1;
        let number =
            runtime.memory.write(Address::start_of(self.def.iteration.slot, size_of::<i64>()))?;
        number.copy_from_slice(&self.finished.to_ne_bytes());
        runtime.interrupt.check()
    }

    /// Gives the results their shapes if the loop has ended. Returns whether it goes on instead.
    fn finish_if_ended(
        &mut self,
        runtime: &mut Runtime,
        tensors: &mut RoutedTensors<'_, '_>,
    ) -> Result<bool> {
        if !self.ended {
            return Ok(true);
        }
        for carried in &self.def.carried {
            let (dims, address) = describe(tensors, carried.current)?;
            runtime.memory.swap(carried.current.slot, carried.result.slot);
            show(tensors, carried.result, &dims, address.bytes)?;
        }
        for (scanned, (dims, _)) in self.def.scanned.iter().zip(&self.elements) {
            let element = if self.finished > 0 { &dims[..] } else { &scanned.declared };
            let dims: Dims =
                [self.finished as usize].into_iter().chain(element.iter().copied()).collect();
            show(tensors, scanned.result, &dims, byte_size(scanned.result.dtype, &dims)?)?;
        }
        Ok(false)
    }
}
