//! The operators that control flow and lowering are made of.

use stepwell_components::op::{DTypes, Op, Operator, Reads, Shapes, TensorInfo};
use stepwell_components::{DType, Result, bail};

use super::rules::{arity, exact_type, give, one, same_type};

/// Opens an `If`: turns its condition into the scalar that guards both sides.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gate;

impl Operator for Gate {
    fn name(&self) -> &str {
        "If"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        one(exact_type(inputs[0], DType::Bool)?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        inputs[0].integer()?;
        give(outputs, &[])
    }

    fn reads(&self, _: usize) -> Reads {
        Reads::Value
    }

    fn stays_small(&self) -> bool {
        true
    }
}

/// Closes an `If`: `(gate, if true, if false)` gives the value of the side that was taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Merge;

impl Merge {
    /// The input that holds the result.
    pub fn taken(inputs: &[TensorInfo<'_>]) -> Result<usize> {
        Ok(if inputs[0].integer()? != 0 { 1 } else { 2 })
    }
}

impl Operator for Merge {
    fn name(&self) -> &str {
        "Merge"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 3..=3)?;
        one(same_type(&inputs[1..])?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        give(outputs, inputs[Self::taken(inputs)?].shape)
    }

    fn reads(&self, input: usize) -> Reads {
        if input == 0 { Reads::Value } else { Reads::Data }
    }

    fn stays_small(&self) -> bool {
        true
    }
}

/// Opens a loop: `(trips, enter, initial...)` gives `(iteration, carried...)` to its body.
/// [`GraphBuilder::repeat`](crate::GraphBuilder::repeat) adds it, and it becomes an actor.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LoopEntrance;

impl Operator for LoopEntrance {
    fn name(&self) -> &str {
        "Loop"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 2..=usize::MAX)?;
        exact_type(inputs[1], DType::Bool)?;
        Ok([exact_type(inputs[0], DType::I64)?]
            .into_iter()
            .chain(inputs[2..].iter().copied())
            .collect())
    }

    fn infer(&self, _: &[TensorInfo<'_>], _: &mut Shapes) -> Result {
        bail!(Invalid, "a loop's shapes come from its actors")
    }
}

/// Closes a loop: `(iteration, again, carried..., scanned...)` gives its results.
#[derive(Clone, Debug, PartialEq)]
pub struct LoopExit {
    /// The shape of each scanned value, for a loop that never turns.
    pub(crate) declared: Vec<Vec<usize>>,
}

impl Operator for LoopExit {
    fn name(&self) -> &str {
        "LoopExit"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        exact_type(inputs[1], DType::Bool)?;
        Ok(DTypes::from(&inputs[2..]))
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        LoopEntrance.infer(inputs, outputs)
    }
}

pub(crate) fn is_loop(op: &Op) -> bool {
    op.is::<LoopEntrance>() || op.is::<LoopExit>()
}

/// Puts a tensor in a slot of its own, dense, where it outlives its segment. The copy is dropped
/// when the tensor can be computed there in the first place. Lowering adds it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Export;

impl Operator for Export {
    fn name(&self) -> &str {
        "Export"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=1)?;
        one(inputs[0])
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        give(outputs, inputs[0].shape)
    }
}

/// Writes a per-shape result to the device, for launched kernels to read. Lowering adds it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Publish;

impl Operator for Publish {
    fn name(&self) -> &str {
        "Publish"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        Export.dtypes(inputs)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        Export.infer(inputs, outputs)
    }

    fn reads(&self, _: usize) -> Reads {
        Reads::Value
    }
}

/// Copies a tensor between the host's memory and the device's. Lowering adds it, among the
/// device's kernels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transfer {
    /// To the device.
    Upload,
    /// To the host.
    Download,
}

impl Operator for Transfer {
    fn name(&self) -> &str {
        match self {
            Self::Upload => "Upload",
            Self::Download => "Download",
        }
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        Export.dtypes(inputs)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        Export.infer(inputs, outputs)
    }
}
