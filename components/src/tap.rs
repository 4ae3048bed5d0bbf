//! How the values of a model's own nodes stay visible through compilation.

use std::fmt;

use crate::entities::{Name, SourceNode};
use crate::op::{DTypes, Effect, Operator, Shapes, TensorInfo};
use crate::{DType, Result};

/// Whether a node reads or writes a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// It reads it.
    Input,
    /// It writes it.
    Output,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Input => "input",
            Self::Output => "output",
        })
    }
}

/// An input or an output of a node, as the model has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodePort {
    /// Which of the two it is.
    pub side: Side,
    /// Its position among those.
    pub slot: usize,
    /// The name of its tensor.
    pub name: Name,
}

/// Reads the operands of a watched node, and computes nothing. Being read by it keeps them from
/// being fused away or overwritten, and its launch is when the watcher runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Tap {
    /// The number of the watcher that it is for.
    pub watcher: usize,
    /// The node.
    pub node: SourceNode,
    /// What each of the tap's inputs is to that node.
    pub ports: Vec<NodePort>,
}

impl Operator for Tap {
    fn name(&self) -> &str {
        "Tap"
    }

    fn dtypes(&self, _: &[DType]) -> Result<DTypes> {
        Ok(DTypes::new())
    }

    fn infer(&self, _: &[TensorInfo<'_>], _: &mut Shapes) -> Result {
        Ok(())
    }

    fn effect(&self) -> Effect {
        Effect::WritesState
    }
}
