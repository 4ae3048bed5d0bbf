//! Carried state: inputs that the previous step's outputs supply.
//!
//! A step reads the state's slot and writes the output's. Nothing changes until the commit, which
//! swaps the two, or for an appended cache only takes the new length. So a failed step leaves the
//! state as it was.

use stepwell_components::memory::{Address, Memory, Slot};
use stepwell_components::port::{Dim, Port};
use stepwell_components::program::{Carry, CarryMode, Program, TensorId};
use stepwell_components::{Buffer, Dims, Layout, Result, TensorView, byte_size, ensure};

use crate::actors::Slotted;

/// An appended cache starts with room for this many positions, up to [`FIRST_ROOM_BYTES`]. The
/// room is untouched pages, so it costs nothing until it is used.
const FIRST_ROOM: usize = 4096;
const FIRST_ROOM_BYTES: usize = 64 << 20;

/// One carried input.
pub(crate) struct State {
    pub carry: Carry,
    pub port: Port,
    pub input: Slotted,
    pub output: Slotted,
    /// None until it is first set.
    pub shape: Option<Dims>,
    /// Whether an output that is carried once has been.
    is_kept: bool,
    /// What the running step's own value displaced.
    displaced: Option<(Buffer, Option<Dims>, bool)>,
}

impl State {
    fn growing_axis(&self, rank: usize) -> Option<usize> {
        let CarryMode::Append(axis) = self.carry.mode else { return None };
        usize::try_from(if axis < 0 { axis + rank as i64 } else { axis })
            .ok()
            .filter(|&axis| axis < rank)
    }

    pub(crate) fn layout(&self, shape: &[usize]) -> Layout {
        self.growing_axis(shape.len()).map_or(Layout::DENSE, |axis| Layout::growing(shape, axis))
    }

    pub(crate) fn address(&self, shape: &[usize]) -> Result<Address> {
        Ok(Address::start_of(self.input.slot, byte_size(self.port.dtype, shape)?))
    }

    /// The capacity to allocate for `bytes` of a state like `shape`.
    fn capacity(&self, memory: &Memory, shape: &[usize], bytes: usize) -> usize {
        let Some(axis) = self.growing_axis(shape.len()) else { return bytes };
        let others =
            shape.iter().enumerate().filter(|&(other, _)| other != axis).map(|(_, &size)| size);
        let first = others
            .fold(FIRST_ROOM * self.port.dtype.size(), usize::saturating_mul)
            .min(FIRST_ROOM_BYTES);
        // Under a memory limit, one cache must not take the room of the others.
        (2 * bytes)
            .max(first.min(memory.headroom(self.input.slot) / 256))
            .min(memory.headroom(self.input.slot))
            .max(bytes)
    }

    /// Replaces the state with zeros of `shape`, in a way that [`States::roll_back`] can undo.
    fn displace(&mut self, memory: &mut Memory, shape: &[usize]) -> Result<Address> {
        let address = self.address(shape)?;
        memory.bring_home(address.slot)?;
        let old = (
            memory.replace(address.slot, Buffer::default()),
            self.shape.take(),
            std::mem::take(&mut self.is_kept),
        );
        self.displaced.get_or_insert(old);
        memory.reallocate(address.slot, self.capacity(memory, shape, address.bytes), 0)?;
        self.shape = Some(Dims::from(shape));
        Ok(address)
    }

    /// Replaces the state with a copy of `value`, until the next commit or roll-back.
    pub(crate) fn stage(&mut self, memory: &mut Memory, value: TensorView<'_>) -> Result {
        self.port.check(value.dtype(), value.shape())?;
        let address = self.displace(memory, value.shape())?;
        value.copy_to(&self.layout(value.shape()), memory.write(address)?);
        Ok(())
    }

    /// Starts from zeros. An open dimension is 0 if the state grows along it, else the size that
    /// `named` knows for its name, else 1.
    pub(crate) fn stage_zeros(
        &mut self,
        memory: &mut Memory,
        named: impl Fn(&str) -> Option<usize>,
    ) -> Result {
        let name = &self.port.name;
        ensure!(
            self.port.dims.is_some(),
            Invalid,
            "state '{name}' has no declared shape: give it a first value"
        );
        let dims = self.port.dims.as_deref().unwrap_or_default();
        let size = |(axis, dim): (usize, &Dim)| match dim {
            Dim::Fixed(size) => *size,
            _ if self.growing_axis(dims.len()) == Some(axis) => 0,
            Dim::Named(name) => named(name).unwrap_or(1),
            Dim::Any => 1,
        };
        let shape: Dims = dims.iter().enumerate().map(size).collect();
        self.displace(memory, &shape).map(drop)
    }

    /// Whether the commit will take the step's output.
    pub(crate) fn takes_output(&self) -> bool {
        !self.is_kept
    }

    /// Makes the step's output, of `shape`, the state.
    #[inline]
    pub(crate) fn commit(&mut self, memory: &mut Memory, shape: &[usize]) {
        if self.takes_output() {
            memory.swap(self.input.slot, self.output.slot);
            let own = self.shape.get_or_insert_default();
            own.clear();
            own.extend(shape);
            self.is_kept = self.carry.mode == CarryMode::Once;
        }
        self.displaced = None;
    }

    /// Accepts the staged value. One that is carried once then counts as kept if `is_kept`.
    pub(crate) fn settle(&mut self, is_kept: bool) {
        (self.displaced, self.is_kept) = (None, is_kept && self.carry.mode == CarryMode::Once);
    }

    pub(crate) fn reset(&mut self, memory: &mut Memory) {
        memory.replace(self.input.slot, Buffer::default());
        (self.shape, self.is_kept) = (None, false);
    }
}

/// All carried inputs of a session.
pub(crate) struct States {
    pub all: Vec<State>,
    /// For each input, its position in `all`.
    pub by_input: Vec<Option<usize>>,
    /// The same for each output.
    pub by_output: Vec<Option<usize>>,
}

impl States {
    pub(crate) fn new(program: &Program, slotted: impl Fn(TensorId) -> Slotted) -> Self {
        let (mut by_input, mut by_output) =
            (vec![None; program.inputs.len()], vec![None; program.outputs.len()]);
        let state = |(position, &carry): (usize, &Carry)| {
            (by_input[carry.input], by_output[carry.output]) = (Some(position), Some(position));
            let (port, input) = program.inputs[carry.input].clone();
            let (input, output) = (slotted(input), slotted(program.outputs[carry.output].1));
            State { carry, port, input, output, shape: None, is_kept: false, displaced: None }
        };
        let all = program.carries.iter().enumerate().map(state).collect();
        Self { all, by_input, by_output }
    }

    /// If `slot` holds an appended cache, makes room for `bytes` in it and returns true.
    pub(crate) fn grow(&self, memory: &mut Memory, slot: Slot, bytes: usize) -> Result<bool> {
        let Some(state) = self.all.iter().find(|state| state.input.slot == slot) else {
            return Ok(false);
        };
        let shape = state.shape.as_deref().unwrap_or_default();
        memory.reallocate(
            slot,
            state.capacity(memory, shape, bytes),
            state.address(shape)?.bytes,
        )?;
        Ok(true)
    }

    /// Puts back what staged values displaced.
    pub(crate) fn roll_back(&mut self, memory: &mut Memory) {
        for state in &mut self.all {
            if let Some((buffer, shape, is_kept)) = state.displaced.take() {
                memory.replace(state.input.slot, buffer);
                (state.shape, state.is_kept) = (shape, is_kept);
            }
        }
    }
}
