//! Keeps the last launches, for the error of a step that fails.

use std::collections::VecDeque;
use std::fmt;

use bevy_ecs::prelude::*;

use crate::extend::Dims;
use crate::world::{Address, Inputs, LoopCount, Name, Op, Operand, Outputs, Shape};
use crate::{DType, Engine, Error, Plugin};

/// Keeps each session's last launches in a [`LaunchRing`], and lists them in the error of a step
/// that fails.
#[derive(Clone, Copy, Debug)]
pub struct Recorder {
    /// How many launches to keep. The default is 16.
    pub capacity: usize,
}

impl Default for Recorder {
    fn default() -> Self {
        Self { capacity: 16 }
    }
}

impl Plugin for Recorder {
    fn build(self, engine: &mut Engine) {
        let ring = LaunchRing { capacity: self.capacity, launches: VecDeque::new() };
        engine.add_setup(move |world| world.insert_resource(ring.clone())).on_failure(attach);
        engine.watch::<Op>().before_launch(record);
    }
}

/// The launches that a [`Recorder`] has kept.
#[derive(Resource, Clone, Debug)]
pub struct LaunchRing {
    capacity: usize,
    launches: VecDeque<LaunchRecord>,
}

impl LaunchRing {
    /// The launches, oldest first. After a kernel fails, it is the last.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &LaunchRecord> {
        self.launches.iter()
    }
}

/// One launch, as it was about to begin.
#[derive(Clone, Debug)]
pub struct LaunchRecord {
    /// The steps that had finished.
    pub step: u64,
    /// The kernel's name.
    pub kernel: Name,
    /// Its operator.
    pub op: Op,
    /// What it read, then what it wrote.
    pub operands: Vec<OperandRecord>,
    /// How many of those it read.
    pub inputs: usize,
}

/// One tensor of a [`LaunchRecord`].
#[derive(Clone, Debug)]
pub struct OperandRecord {
    /// Its element type.
    pub dtype: DType,
    /// Its shape.
    pub shape: Dims,
    /// Its memory.
    pub address: Address,
}

impl fmt::Display for LaunchRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}, '{}' ({}):", self.step, self.kernel, self.op.name())?;
        for (index, OperandRecord { dtype, shape, address }) in self.operands.iter().enumerate() {
            let lead = match index {
                _ if index == self.inputs => " ->",
                0 => "",
                _ => ",",
            };
            write!(f, "{lead} {dtype} {shape:?} at {address}")?;
        }
        Ok(())
    }
}

fn record(
    In(kernel): In<Entity>,
    mut ring: ResMut<'_, LaunchRing>,
    count: Single<'_, '_, &LoopCount>,
    kernels: Query<'_, '_, (&Name, &Op, &Inputs, &Outputs)>,
    tensors: Query<'_, '_, (&DType, &Shape, &Address)>,
) {
    let (Ok((name, op, inputs, outputs)), 1..) = (kernels.get(kernel), ring.capacity) else {
        return;
    };
    let describe = |operand: &Operand| {
        let (&dtype, shape, &address) = tensors.get(operand.tensor).ok()?;
        Some(OperandRecord { dtype, shape: Dims::from(shape.dims()), address })
    };
    // The oldest record gives up its storage.
    let oldest = (ring.launches.len() == ring.capacity).then(|| ring.launches.pop_front());
    let mut operands = oldest.flatten().map(|oldest| oldest.operands).unwrap_or_default();
    operands.clear();
    operands.extend(inputs.0.iter().chain(&outputs.0).filter_map(describe));
    let (step, kernel, op, inputs) = (count.total(), name.clone(), op.clone(), inputs.0.len());
    ring.launches.push_back(LaunchRecord { step, kernel, op, operands, inputs });
}

fn attach(InMut(error): InMut<'_, Error>, ring: Res<'_, LaunchRing>) {
    if !ring.launches.is_empty() {
        error.add_note("the last launches, oldest first:");
        ring.iter().for_each(|launch| error.add_note(format_args!("  {launch}")));
    }
}
